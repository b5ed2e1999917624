//! What only the CUDA runtime does. `tools/cuda/check` also counts the calls that these tests cause.

use conformance::evaluate::refs;
use gannet::nn::Linear;
use gannet::{
    AdamW, ConvOptions, Device, Dtype, ErrorKind, Generator, Reduce, Result, Tensor, compile, with_default_device,
};

use crate::support::{agree, agree_exactly, agree_within, assert_same, random, tracked, values};

/// The device under test if it is a CUDA card, or else a return from the test.
macro_rules! card {
    ($($result:expr)?) => {
        match device!($($result)?) {
            device @ Device::Cuda { .. } => device,
            device => {
                eprintln!("skipped: {device} is not a CUDA card");
                return $($result)?;
            }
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
fn a_training_step_never_waits() -> Result<()> {
    let device = card!(Ok(()));
    let model = with_default_device(device, || gannet::nn::Embedding::new(16, 16, &Generator::new(0)))?;
    let optimizer = AdamW::options(0.01).clip(1.0).build(&model)?;
    let step = |x: &[&Tensor]| {
        let tokens = x[0].to(device)?;
        Ok(vec![optimizer.step(model.logits(&model.forward(&tokens)?)?.cross_entropy(&tokens, Reduce::Mean)?)?])
    };
    let (compiled, mut losses) = (compile(step), Vec::new());
    for _ in 0..20 {
        let tokens = Generator::new(0).integers(&[8], 0, 16)?;
        losses.extend([step(&[&tokens])?.remove(0), compiled.call(&[&tokens])?.remove(0)]);
    }
    assert!(losses[39].sub(&losses[0])?.item::<f32>()? < 0.0);
    Ok(())
}

#[test]
fn elementwise_ops_move_16_bytes_where_they_can() {
    card!();
    for dtype in [Dtype::F32, Dtype::BF16, Dtype::U8, Dtype::I64] {
        // Rows that are aligned, a vector and a column that repeat, a transpose, and rows that are not aligned.
        let inputs = values(dtype, [&[264, 264], &[256], &[264, 1], &[256, 264]]);
        agree_exactly(dtype.name(), &inputs, |x| {
            let [aligned, shifted] = [8, 3].map(|first| x[0].narrow(1, first, 256));
            aligned?.maximum(&x[1])?.minimum(&x[2])?.maximum(&x[3].t()?)?.minimum(&shifted?)
        });
        agree_exactly("a ragged end", &values(dtype, [&[70_003]]), |x| x[0].cast(Dtype::F16)?.gt_scalar(0.5));
    }
    let trained = |device| -> Result<Tensor> {
        let weights = gannet::Var::new(random(&[70_003], Dtype::F32, 0).to(device)?);
        AdamW::new(&weights, 0.01)?.step(weights.get().exp()?.sum(None, false)?)?;
        Ok(weights.get())
    };
    assert_same("a step", card!(), &trained(card!()).unwrap(), &trained(Device::Cpu).unwrap(), false);
}

#[test]
fn rows_move_16_bytes_wherever_they_start() {
    card!();
    // A row for each warp, and one that is cut into parts.
    for (offset, [rows, width]) in [(0, [3, 132]), (1, [3, 132]), (0, [1, 16_396])] {
        agree(&format!("{rows} by {width} from {offset}"), &tracked(Dtype::F32, [&[rows, width], &[width]]), |x| {
            shifted(&x[0], offset)?.layer_norm_with(Some(&x[1]), None, 1e-5)?.log_softmax(1)
        });
    }
}

#[test]
fn odd_and_mixed_products_reach_the_library() {
    card!();
    agree("odd", &values(Dtype::BF16, [&[65, 67], &[67, 69]]), |x| x[0].matmul(&x[1]));
    agree("aligned", &values(Dtype::BF16, [&[16, 16], &[16, 16]]), |x| x[0].matmul(&x[1]));
    let mixed = [random(&[64, 64], Dtype::F32, 0), random(&[64, 64], Dtype::F16, 1)];
    agree("mixed", &mixed, |x| x[0].linear_mixed(&x[1], None));
    agree("residual", &values(Dtype::F32, [&[16, 16]]), |x| x[0].matmul(&x[0])?.add(&x[0]));
}

#[test]
fn a_convolution_of_many_pixels_takes_the_taller_tile() {
    card!();
    let inputs = values(Dtype::F16, [&[2, 8, 128, 130], &[16, 8, 1, 3]]);
    agree_within(2e-3, "tall", &inputs, |x| x[0].conv2d(&x[1], None, ConvOptions::default().padding([0, 1])));
}

#[test]
fn half_attention_and_convolutions_are_right() {
    card!();
    agree_within(1.6e-2, "attention", &tracked(Dtype::BF16, [&[1, 2, 20, 16]]), |x| {
        x[0].attention(&x[0].sin()?, &x[0].cos()?, None, Default::default())
    });
    agree_within(1.6e-2, "convolution", &values(Dtype::BF16, [&[1, 16, 6, 6], &[16, 16, 3, 3]]), |x| {
        x[0].conv2d(&x[1], None, ConvOptions::default())
    });
    agree_exactly("conversion", &values(Dtype::F32, [&[100]]), |x| x[0].cast(Dtype::BF16));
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
#[ignore = "it changes a setting of the whole process, so it runs alone"]
fn tf32_takes_convolutions_and_odd_products_to_tensor_cores() {
    card!();
    gannet::set_tf32(true);
    let options = ConvOptions::default().padding([1, 1]).stride([1, 2]);
    agree_within(2e-3, "convolution", &tracked(Dtype::F32, [&[2, 12, 9, 10], &[20, 12, 3, 3]]), |x| {
        x[0].conv2d(&x[1], None, options)
    });
    agree_within(2e-3, "product", &values(Dtype::F32, [&[65, 67], &[67, 69]]), |x| x[0].matmul(&x[1]));
    gannet::set_tf32(false);
}

#[test]
#[ignore = "it takes most of the card's memory, so it runs alone"]
fn idle_memory_of_many_sizes_does_not_overfill_a_card() {
    let gpu = card!();
    let memory = gannet::devices().into_iter().find(|info| info.device == gpu).unwrap().memory.unwrap();
    // Each size fits, but not beside the two before it.
    for tenths in [3, 4, 5, 6] {
        let piece = 1 << 22;
        let count = (memory / 10 * tenths / (8 * tenths * piece)) as usize;
        let take = |_| with_default_device(gpu, || Tensor::empty(&[(tenths * piece) as usize], Dtype::I64)).unwrap();
        drop((0..count).map(take).collect::<Vec<_>>());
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
