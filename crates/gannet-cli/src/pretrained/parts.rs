//! What the models share.
//!
//! A model is first built of blanks, which have shapes but no memory, and then takes the file's tensors as they are.

use std::path::Path;

use anyhow::Context;
use gannet::io::Archive;
use gannet::nn::{Embedding, KvCache, Layer, LayerNorm, Module, RmsNorm};
use gannet::{AttentionOptions, Dtype, Result, Tensor, Var};

pub(crate) fn blank(shape: &[usize]) -> Result<Var> {
    Tensor::scalar(0f32)?.broadcast_to(shape).map(Var::frozen)
}

pub(crate) fn table(rows: usize, width: usize) -> Result<Embedding> {
    blank(&[rows, width]).map(Embedding::from_parts)
}

pub(crate) fn layer_norm(width: usize, eps: f64) -> Result<LayerNorm> {
    let mut norm = LayerNorm::new(0)?;
    (norm.weight, norm.bias, norm.eps) = (blank(&[width])?, Some(blank(&[width])?), eps);
    Ok(norm)
}

pub(crate) fn rms_norm(width: usize, eps: f64) -> Result<RmsNorm> {
    let mut norm = RmsNorm::new(0)?;
    (norm.weight, norm.eps) = (blank(&[width])?, eps);
    Ok(norm)
}

/// Gives `model` its `weights`, frozen and ready for inference. Matrices of half floats stay so; all else is `f32`.
pub(crate) fn fill<M: Module>(model: M, mut weights: Archive, folder: &Path) -> anyhow::Result<M> {
    for x in weights.tensors.values_mut().filter(|x| x.dtype().is_float()) {
        if x.rank() != 2 || x.dtype() == Dtype::F64 {
            *x = x.cast(Dtype::F32)?;
        }
    }
    weights.share_with(&model).with_context(|| folder.display().to_string())?;
    model.freeze();
    model.eval();
    // What was in the file but is not needed waits in the pool.
    gannet::release_memory();
    Ok(model)
}

/// A linear layer on `f32` values whose weight may be of half floats.
#[derive(Module)]
pub struct Projection {
    /// `[in, out]`.
    pub weight: Var,
    /// `[out]`.
    pub bias: Option<Var>,
    /// A layer whose result is added, as in LoRA.
    pub adapter: Option<Box<dyn Layer>>,
}

impl Projection {
    pub(crate) fn blank(inputs: usize, outputs: usize, biased: bool) -> Result<Self> {
        Ok(Self {
            weight: blank(&[inputs, outputs])?,
            bias: biased.then(|| blank(&[outputs])).transpose()?,
            adapter: None,
        })
    }

    pub(crate) fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let y = x.linear_mixed(&self.weight.get(), self.bias.as_ref().map(Var::get).as_ref())?;
        match &self.adapter {
            Some(adapter) => y.add(&adapter.forward(x)?),
            None => Ok(y),
        }
    }
}

pub(crate) fn look_up(table: &Embedding, indices: &Tensor) -> Result<Tensor> {
    table.forward(indices)?.cast(Dtype::F32)
}

/// The output layer of a language model. If it is `tied`, that is the `embedding`, whose weight the file has as `name`;
/// but a file that has a different output layer as well means that one.
pub(crate) fn output_table(weights: &mut Archive, name: &str, embedding: &Embedding, tied: bool) -> Result<Embedding> {
    const HEAD: &str = "lm_head.weight";
    let own_table = || blank(embedding.weight.get().shape()).map(Embedding::from_parts);
    if !tied {
        return own_table();
    }
    if let (Some(input), Some(output)) = (weights.tensors.get(name), weights.tensors.get(HEAD)) {
        if !are_equal(input, output)? {
            return own_table();
        }
        weights.tensors.remove(HEAD);
    }
    Ok(embedding.clone())
}

fn are_equal(a: &Tensor, b: &Tensor) -> Result<bool> {
    Ok(a.shape() == b.shape() && a.dtype() == b.dtype() && a.eq(b)?.all(None, false)?.item()?)
}

/// The positions of `tokens`, `[batch, length]`, that follow those in `caches`.
pub(crate) fn positions(tokens: &Tensor, caches: &[KvCache]) -> Result<Tensor> {
    let own =
        Tensor::arange(0.0, tokens.shape().last().copied().unwrap_or(0) as f64, 1.0, Dtype::I64)?.to(tokens.device())?;
    caches.first().map_or(Ok(own.clone()), |cache| own.add(&cache.length()))
}

/// `[batch, length, heads * width]` as `[batch, heads, length, width]`.
pub(crate) fn split_heads(x: &Tensor, heads: usize) -> Result<Tensor> {
    let leading = x.shape().iter().take(2).map(|&len| len as isize);
    x.reshape(&leading.chain([heads as isize, -1]).collect::<Vec<_>>())?.swap_axes(1, 2)
}

/// Undoes [`split_heads`].
pub(crate) fn join_heads(x: &Tensor) -> Result<Tensor> {
    let [batch, heads, length, width] = x.dims()?;
    x.swap_axes(1, 2)?.reshape_to(&[batch, length, heads * width])
}

/// Causal attention, with the heads joined. Without a `scale` it has the usual one.
pub(crate) fn attend([q, k, v]: [Tensor; 3], scale: Option<f64>, cache: Option<&KvCache>) -> Result<Tensor> {
    let options = AttentionOptions::default().causal(true).scale(scale);
    join_heads(&cache.map_or_else(|| q.attention(&k, &v, None, options), |cache| cache.attend(&q, &k, &v, options))?)
}

/// Takes `prefix` off the names that have it, and drops those that end in one of `unneeded`.
pub(crate) fn read_weights(folder: &Path, prefix: &str, unneeded: &[&str]) -> Result<Archive> {
    gannet::io::load(folder)?.rename(|name| {
        let needed = !unneeded.iter().any(|end| name.ends_with(end));
        needed.then(|| name.strip_prefix(prefix).unwrap_or(name).into())
    })
}
