//! Stack, memory and work grow no faster than the job. Work is counted in bytes taken from the pool, never in time.

use gannet::nn::Linear;
use gannet::{AdamW, Dtype, Generator, Reduce, Result, Tensor, backward, grad, grad_tracked, no_grad, zero_grad};
use gannet_core::autograd::recorded_ops;
use gannet_kernels::buffer::usage;
use gannet_kernels::settings::with_threads;

fn leaf(shape: &[usize], dtype: Dtype) -> Result<Tensor> {
    Ok(Generator::new(shape.len() as u64).uniform(shape, 0.1, 0.9, dtype)?.with_requires_grad())
}

fn on_a_small_stack(f: fn() -> Result<()>) -> Result<()> {
    std::thread::Builder::new().stack_size(256 << 10).spawn(f).unwrap().join().unwrap()
}

#[test]
fn a_million_ops_are_differentiated_and_dropped_on_a_small_stack() -> Result<()> {
    on_a_small_stack(|| {
        let x = Tensor::from_vec([1], vec![0.5])?.with_requires_grad();
        let mut y = x.clone();
        for _ in 0..250_000 {
            y = y.add(&x)?.unsqueeze(0)?.abs()?.squeeze(0)?;
        }
        assert_eq!(recorded_ops(&y), 1_000_000);
        assert_eq!(grad(&y, &[&x])?[0].item::<f64>()?, 250_001.0);
        Ok(())
    })
}

#[test]
fn deep_views_and_deep_gradient_graphs_need_little_stack_too() -> Result<()> {
    on_a_small_stack(|| {
        let x = Tensor::ones(&[20_001], Dtype::F64)?.with_requires_grad();
        let last = (0..20_000).try_fold(x.clone(), |rest, _| rest.slice(&[(Some(1), None, None)]))?;
        assert_eq!(grad(&last, &[&x])?[0].to_vec::<f64>()?[19_999..], [0.0, 1.0]);

        let x = Tensor::scalar(1.0)?.with_requires_grad();
        let power = (1..20_000).try_fold(x.clone(), |power, _| power.mul(&x))?;
        let slope = grad_tracked(&power, &[&x])?.remove(0);
        assert_eq!(backward(&slope)?[0].1.item::<f64>()?, 20_000.0 * 19_999.0);
        Ok(())
    })
}

type Part = fn(&Tensor, usize) -> Result<Tensor>;

fn index(shape: &[usize], position: usize) -> Result<Tensor> {
    Tensor::full(shape, position as f64, Dtype::I64)
}

/// The bytes that the backward pass takes after a loop has read each of the `count` rows of a tensor with `part`.
fn backward_bytes(count: usize, dtype: Dtype, part: Part) -> Result<u64> {
    let x = leaf(&[count, 16], dtype)?;
    let add_row = |total: Tensor, row| total.add(&part(&x, row)?.reshape(&[16])?);
    let loss = (0..count).try_fold(Tensor::zeros(&[16], dtype)?, add_row)?.sum(None, false)?;
    let before = usage().taken;
    let gradient = with_threads(1, || grad(&loss, &[&x]))?.remove(0);
    let bytes = usage().taken - before;
    assert!(gradient.cast(Dtype::F32)?.to_vec::<f32>()?.iter().all(|&slope| slope == 1.0));
    Ok(bytes)
}

#[test]
fn a_loop_over_parts_has_a_linear_backward_pass() -> Result<()> {
    let parts: [(&str, Part); 11] = [
        ("select", |x, row| x.select(0, row as isize)),
        ("narrow", |x, row| x.narrow(0, row, 1)),
        ("slice", |x, row| x.slice(&[(Some(row as isize), Some(row as isize + 1), None), (None, None, Some(-1))])),
        ("split", |x, row| Ok(x.split(0, &[row, 1, x.shape()[0] - row - 1])?.swap_remove(1))),
        ("select after transpose", |x, row| x.t()?.select(1, row as isize)),
        ("select after flip", |x, row| x.flip(&[0])?.select(0, row as isize)),
        ("narrow after flatten", |x, row| x.flatten()?.narrow(0, 16 * row, 16)),
        ("embedding", |x, row| x.embedding(&index(&[], row)?)),
        ("embedding_fused", |x, row| x.embedding_fused(&index(&[1, 1], row)?)),
        ("index_select", |x, row| x.index_select(0, &index(&[1], row)?)),
        ("index_select after transpose", |x, row| x.t()?.index_select(1, &index(&[1], row)?)),
    ];
    for (turn, (name, part)) in parts.into_iter().enumerate() {
        let dtype = [Dtype::F32, Dtype::BF16][turn % 2];
        let (short, long) = (backward_bytes(1000, dtype, part)?, backward_bytes(10_000, dtype, part)?);
        assert!(long <= 15 * short, "{name}: {short} bytes for 1,000 rows, but {long} for 10,000");
    }
    Ok(())
}

#[test]
fn a_result_that_cannot_fit_is_refused_before_any_work() -> Result<()> {
    let (x, before) = (Tensor::ones(&[2, 3], Dtype::U8)?, usage().taken);
    assert_eq!(x.tile(&[128; 8]).unwrap_err().kind(), gannet::ErrorKind::OutOfMemory);
    assert_eq!(usage().taken, before);
    Ok(())
}

/// Checks that this thread holds as many bytes after many steps as after a few.
fn assert_flat(name: &str, mut step: impl FnMut() -> Result<()>) -> Result<()> {
    let mut held_after = |steps: usize| {
        with_threads(1, || (0..steps).try_for_each(|_| step())).map(|()| usage().taken.wrapping_sub(usage().returned))
    };
    assert_eq!(held_after(5)?, held_after(100)?, "{name}");
    Ok(())
}

struct Network(Vec<Linear>);

impl Network {
    fn new() -> Result<Self> {
        let generator = Generator::new(1);
        Ok(Self(vec![Linear::new(24, 96, &generator)?, Linear::new(96, 10, &generator)?]))
    }

    fn loss(&self, seed: u64) -> Result<Tensor> {
        let generator = Generator::new(seed);
        let hidden = self.0[0].forward(&generator.normal(&[300, 24], 0.0, 1.0, Dtype::F32)?)?.layer_norm(1e-5)?;
        let logits = self.0[1].forward(&hidden.gelu()?.dropout(0.1, &generator)?)?;
        logits.cross_entropy(&generator.integers(&[300], 0, 10)?, Reduce::Mean)
    }
}

#[test]
fn memory_stays_flat_in_training_and_evaluation() -> Result<()> {
    let network = Network::new()?;
    let optimizer = AdamW::new(&network.0, 1e-3)?;
    let mut total = Tensor::scalar(0f32)?;
    assert_flat("training, with a running loss", || {
        total = total.add(&optimizer.step(network.loss(0)?)?)?;
        Ok(())
    })?;
    assert_flat("evaluation", || network.loss(0)?.item::<f32>().map(drop))?;
    assert_flat("evaluation, with a running loss", || {
        total = no_grad(|| total.add(&network.loss(0)?))?;
        Ok(())
    })?;

    let x = leaf(&[40, 40], Dtype::F32)?;
    let loss = |x: &Tensor| x.matmul(x)?.tanh()?.exp()?.softmax(-1)?.square()?.sum(None, false);
    assert_flat("accumulating", || backward(&loss(&x)?).map(drop))?;
    assert_flat("clearing", || backward(&loss(&x)?).map(|_| zero_grad(&[&x])))?;
    assert_flat("a gradient penalty", || backward(&loss(&grad_tracked(&loss(&x)?, &[&x])?[0])?).map(drop))?;
    let mut weight = x.clone();
    assert_flat("descent by hand", || {
        let gradient = grad(&loss(&weight)?, &[&weight])?.remove(0);
        weight = no_grad(|| weight.sub(&gradient))?.with_requires_grad();
        Ok(())
    })
}

#[test]
fn eight_threads_share_one_model() -> Result<()> {
    let network = Network::new()?;
    let optimizer = AdamW::new(&network.0, 1e-3)?;
    let gradients = |seed: u64| -> Result<Vec<Vec<f32>>> {
        optimizer.gradients(network.loss(seed)?)?.iter().flatten().map(Tensor::to_vec).collect()
    };
    let alone = (0..8).map(gradients).collect::<Result<Vec<_>>>()?;
    assert!(alone[0].len() == 4 && alone[0] != alone[1]);
    std::thread::scope(|scope| {
        for (seed, expected) in (0..).zip(&alone) {
            scope.spawn(move || (0..10).for_each(|_| assert_eq!(&gradients(seed).unwrap(), expected)));
        }
    });

    // Readers see whole tensors while a writer trains.
    std::thread::scope(|scope| {
        for seed in 1..8 {
            let loss = |seed| network.loss(seed).unwrap().item::<f32>().unwrap();
            scope.spawn(move || (0..10).for_each(|_| assert!((1.0..4.0).contains(&loss(seed)))));
        }
        (0..10).try_for_each(|_| optimizer.step(network.loss(0)?).map(drop))
    })
}

#[test]
fn fused_ops_are_one_node_however_long_the_sequence() -> Result<()> {
    for (dtype, len) in [(Dtype::F32, 1), (Dtype::F32, 300), (Dtype::F64, 7), (Dtype::BF16, 7), (Dtype::F16, 7)] {
        let [x, y, wa, square, gain] = [&[2, len, 4][..], &[len, 4], &[5, 4], &[4, 4], &[4]].map(|s| leaf(s, dtype));
        let (x, y, wa, square, gain) = (x?, y?, wa?, square?, gain?);
        let (targets, mask) = (index(&[len], 3)?, Tensor::ones(&[len], dtype)?);
        let results = [
            x.gated_scan(&x)?,
            x.rms_norm(1e-5)?,
            y.masked_ce(&targets, &mask)?,
            square.embedding_fused(&index(&[2, len], 3)?)?,
            x.fused_block(&wa, &square, &square, &square, &square, &gain, &gain, &gain, &gain, 1e-5)?,
        ];
        assert_eq!(results.each_ref().map(recorded_ops), [1; 5], "{dtype}, length {len}");
    }
    Ok(())
}
