//! A model's whole life, on a target with no threads, clock or files.

use gannet::data::{Loader, LoaderOptions};
use gannet::nn::{Linear, Module};
use gannet::onnx::{Export, LoadOptions, Model};
use gannet::{
    AdamW, BlockFormat, Generator, QuantizedMatrix, Reduce, Result, Tensor, compile, io, profile, randn_f32,
    set_threads,
};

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

/// A model for `x[1:]`, which exporters end at the largest 64-bit number.
fn slice_to_the_end() -> Vec<u8> {
    let field = |number: u8, content: &[u8]| [&[number << 3 | 2, content.len() as u8], content].concat();
    let ints = |name: &[u8], value: &[u8]| field(5, &[field(1, name), field(8, value), vec![0xa0, 1, 7]].concat());
    let (starts, ends) = (ints(b"starts", &[1]), ints(b"ends", b"\xff\xff\xff\xff\xff\xff\xff\xff\x7f"));
    let node = [field(1, b"x"), field(2, b"y"), field(4, b"Slice"), starts, ends].concat();
    let floats = |name: &[u8]| [field(1, name), field(2, &field(1, &[8, 1]))].concat();
    let graph = [field(1, &node), field(11, &floats(b"x")), field(12, &floats(b"y"))].concat();
    [vec![8, 4], field(7, &graph), field(8, &[16, 9])].concat()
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

    let (layer, hidden) = (Linear::new(256, 20, generator)?, randn_f32(&[5, 256], 2)?);
    for &format in BlockFormat::ALL {
        let weight = QuantizedMatrix::new(&layer.weight.get().t()?, format)?.t();
        let (together, alone) = (weight.linear(&hidden, None)?, weight.linear(&hidden.select(0, 4)?, None)?);
        let gap: f32 = together.sub(&hidden.matmul(&weight.dequantize()?)?)?.abs()?.max_all()?.item()?;
        assert!(
            gap < 0.02 && alone.to_vec::<f32>()? == together.select(0, 4)?.to_vec::<f32>()?,
            "{format} is off by {gap}"
        );
    }

    let sliced = Model::from_bytes(&slice_to_the_end(), LoadOptions::default())?.call(&[&x])?;
    assert_eq!(sliced[0].shape(), [1023, 4]);

    assert!(io::save_npy("x.npy", &x).is_err() && io::load_npy("x.npy").is_err());
    for shape in [&[1 << 29][..], &[1 << 30], &[1 << 16, 1 << 16], &[usize::MAX, 2]] {
        assert!(randn_f32(shape, 0).is_err(), "{shape:?} does not fit in 32 bits");
    }
    Ok(format!("the loss went from {before} to {after}, and the export is within {gap}"))
}
