//! What only the CUDA runtime does. `tools/cuda/check` also counts the calls that these tests cause.

use conformance::evaluate::refs;
use gannet::nn::Linear;
use gannet::{AdamW, Device, Dtype, ErrorKind, Generator, Reduce, Result, Tensor, compile, with_default_device};

use crate::support::{agree, assert_same, random};

/// The device under test if it is a CUDA card, or else a return from the test.
macro_rules! card {
    () => {
        match device!() {
            device @ Device::Cuda { .. } => device,
            device => return eprintln!("skipped: {device} is not a CUDA card"),
        }
    };
}

/// `x` as a view that starts `offset` elements into its memory.
fn shifted(x: &Tensor, offset: usize) -> Result<Tensor> {
    let padding = random(&[offset], x.dtype(), 0).to(x.device())?;
    let shape: Vec<_> = x.shape().iter().map(|&len| len as isize).collect();
    Tensor::cat(&[&padding, &x.flatten()?], 0)?.narrow(0, offset, x.numel())?.reshape(&shape)
}

fn layer(x: &[&Tensor]) -> Result<Vec<Tensor>> {
    Ok(vec![x[0].abs()?.linear(x[1], Some(x[2]))?.mul(x[2])?])
}

fn layer_inputs(dtype: Dtype, seed: u64) -> Vec<Tensor> {
    vec![random(&[24, 16], dtype, seed), random(&[16, 16], dtype, seed + 100), random(&[16], dtype, seed + 200)]
}

/// It reads no value, as the stand-in cannot run what a real NVRTC compiles.
#[test]
fn a_kernel_is_launched() {
    let device = card!();
    random(&[3], Dtype::F32, 0).to(device).unwrap().exp().unwrap();
    device.synchronize().unwrap();
}

#[test]
fn a_replay_follows_operands_that_move() {
    let (device, compiled) = (card!(), compile(layer));
    let run = |offset: usize| {
        let inputs = layer_inputs(Dtype::F32, offset as u64);
        let moved: Vec<_> = inputs.iter().map(|x| shifted(&x.to(device)?, offset)).collect::<Result<_>>()?;
        Ok((compiled.call(&refs(&moved))?, layer(&refs(&inputs))?, moved))
    };
    // All run before any is read, and all hold their memory.
    for (found, expected, _) in (1..9).map(run).collect::<Result<Vec<_>>>().unwrap() {
        assert_same("a replay", device, &found[0], &expected[0], false);
    }
}

#[test]
fn a_training_step_replays() {
    let losses = |device| {
        let inputs = [1, 2].map(|seed| random(&[8, 16], Dtype::F32, seed).to(device).unwrap());
        let model = with_default_device(device, || Linear::new(16, 16, &Generator::new(0)))?;
        let optimizer = AdamW::options(0.01).build(&model)?;
        let step =
            compile(|x: &[&Tensor]| Ok(vec![optimizer.step(model.forward(x[0])?.mse_loss(x[1], Reduce::Mean)?)?]));
        (0..40).map(|_| step.call(&[&inputs[0], &inputs[1]])?[0].item::<f32>()).collect::<Result<Vec<_>>>()
    };
    let (found, expected) = (losses(card!()).unwrap(), losses(Device::Cpu).unwrap());
    assert!(found[39] < 0.5 * found[0], "{found:?}");
    assert!(found.iter().zip(&expected).all(|(found, expected)| (found - expected).abs() < 1e-4), "{found:?}");
}

#[test]
fn products_take_any_alignment() {
    card!();
    for (dtype, offset) in [(Dtype::F32, 1), (Dtype::F16, 1), (Dtype::BF16, 2), (Dtype::BF16, 8), (Dtype::F64, 1)] {
        agree(&format!("{dtype} from {offset}"), &layer_inputs(dtype, 0), |x| {
            shifted(&x[0], offset)?.linear(&shifted(&x[1], offset)?, Some(&shifted(&x[2], offset)?))
        });
    }
}

#[test]
fn threads_share_a_card_and_a_graph() {
    let (device, compiled) = (card!(), &compile(layer));
    std::thread::scope(|scope| {
        for thread in 0..4 {
            scope.spawn(move || {
                for turn in 0..20 {
                    let inputs = layer_inputs(Dtype::F32, 20 * thread + turn);
                    let moved: Vec<_> = inputs.iter().map(|x| x.to(device).unwrap()).collect();
                    let found = [layer(&refs(&moved)), compiled.call(&refs(&moved))];
                    gannet::release_memory();
                    for found in found {
                        assert_same(
                            "a thread's",
                            device,
                            &found.unwrap()[0],
                            &layer(&refs(&inputs)).unwrap()[0],
                            false,
                        );
                    }
                }
            });
        }
    });
}

#[test]
fn uploads_outrun_their_staging_memory() {
    let device = card!();
    let values =
        [5, 1 << 20, 5_000_001, 3, 1_500_000, 1_500_001].map(|len| (0..len).map(|at| at ^ len).collect::<Vec<i32>>());
    let moved =
        values.each_ref().map(|values| Tensor::from_vec([values.len()], values.clone()).unwrap().to(device).unwrap());
    for (moved, values) in moved.iter().zip(&values) {
        assert!(moved.to_vec::<i32>().unwrap() == *values, "{} values", values.len());
    }
}

#[test]
fn each_card_has_its_own_context() {
    let (first, Ok(second)) = (card!(), "cuda:1".parse::<Device>()) else {
        return eprintln!("skipped: there is no second card");
    };
    let inputs = layer_inputs(Dtype::F32, 0);
    let mut moved = inputs.clone();
    for device in [first, second, first] {
        moved = moved.iter().map(|x| x.to(device).unwrap()).collect();
        assert_same("a layer", device, &layer(&refs(&moved)).unwrap()[0], &layer(&refs(&inputs)).unwrap()[0], false);
    }
}

#[test]
#[ignore = "it changes a setting of the whole process, so it runs alone"]
fn tf32_is_used_only_on_request() {
    let (device, near_one) = (card!(), 1.0 + 0.5f32.powi(13));
    let x = Tensor::from_vec([512, 512], vec![near_one; 512 * 512]).unwrap().to(device).unwrap();
    let identity = Tensor::eye(512, Dtype::F32).unwrap().to(device).unwrap();
    let compiled = compile(|x: &[&Tensor]| Ok(vec![x[0].matmul(x[1])?]));
    for allow in [false, true, false] {
        gannet::set_tf32(allow);
        for product in [x.matmul(&identity).unwrap(), compiled.call(&[&x, &identity]).unwrap().remove(0)] {
            // A card older than Ampere has no TF32.
            let found = product.to_vec::<f32>().unwrap()[0];
            assert!(found == near_one || (allow && found == 1.0), "{found} with TF32 {allow}");
        }
    }
}

#[test]
#[ignore = "it takes all of the card's memory, so it runs alone"]
fn a_full_card_is_an_error_and_recovers() {
    let (gpu, mut held) = (card!(), Vec::new());
    let take = |len: usize| with_default_device(gpu, || Tensor::empty(&[len], Dtype::F32));
    let error = loop {
        match take(1 << 27) {
            Ok(tensor) => held.push(tensor),
            Err(error) => break error,
        }
    };
    assert_eq!(error.kind(), ErrorKind::OutOfMemory, "{error}");
    drop(held);
    // Only memory that the pool gives back can hold another size.
    take(3 << 26).unwrap();
}
