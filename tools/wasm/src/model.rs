//! A model's whole life, on a target with no threads, clock or files.

use gannet::data::{Loader, LoaderOptions};
use gannet::nn::{Linear, Module};
use gannet::onnx::{Export, LoadOptions, Model};
use gannet::{AdamW, Generator, Reduce, Result, Tensor, compile, io, profile, randn_f32, set_threads};

#[derive(Module)]
struct Mlp {
    hidden: Linear,
    out: Linear,
}

impl Mlp {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.out.forward(&self.hidden.forward(x)?.gelu_erf()?)
    }
}

pub fn check() -> crate::Report {
    // More threads than can be had must leave the work to the caller.
    set_threads(4)?;
    let generator = &Generator::new(0);
    let mlp = Mlp { hidden: Linear::new(4, 256, generator)?, out: Linear::new(256, 1, generator)? };
    let optimizer = AdamW::new(&mlp, 0.01)?;
    let loss = |x: &Tensor, y: &Tensor| mlp.forward(x)?.mse_loss(y, Reduce::Mean);
    let step = compile(|batch| Ok(vec![optimizer.step(loss(batch[0], batch[1])?)?]));

    let x = randn_f32(&[1024, 4], 1)?;
    let y = x.abs()?.sum(Some(&[1]), true)?;
    let loader = Loader::from_tensors(&[&x, &y], LoaderOptions::new(256).prefetch(2))?;
    let before: f32 = loss(&x, &y)?.item()?;
    for _ in 0..300 {
        let batch = loader.next_batch()?;
        profile(|| step.call(&[&batch[0], &batch[1]])).0?;
    }
    let after: f32 = loss(&x, &y)?.item()?;
    assert!(after < before / 100.0, "the loss went from {before} to {after}");

    let exported = Export::function(|x| Ok(vec![mlp.forward(x[0])?]), &[&x]).to_bytes()?;
    let loaded = Model::from_bytes(&exported, LoadOptions::default())?.call(&[&x])?.remove(0);
    let gap: f32 = loaded.sub(&mlp.forward(&x)?)?.abs()?.flatten()?.amax(0, false)?.item()?;
    assert!(gap < 1e-4, "the loaded model is off by {gap}");

    assert!(io::save_npy("x.npy", &x).is_err() && io::load_npy("x.npy").is_err());
    for shape in [&[1 << 29][..], &[1 << 30], &[1 << 16, 1 << 16], &[usize::MAX, 2]] {
        assert!(randn_f32(shape, 0).is_err(), "{shape:?} does not fit in 32 bits");
    }
    Ok(format!("the loss went from {before} to {after}, and the export is within {gap}"))
}
