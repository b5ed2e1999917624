//! Language models, and running them a token at a time.

use std::path::Path;
use std::sync::Arc;

use gannet::nn::{Embedding, KvCache, Module};
use gannet::{Compiled, Dtype, Result, Tensor, compile, no_grad};

use crate::config::Config;
use crate::{Gpt2, Llama, llama};

/// What a [`LanguageModel`]'s caches have to hold.
#[derive(Debug, Clone, Copy)]
pub struct Sizes {
    /// The attention layers.
    pub layers: usize,
    /// The heads of keys and values in each.
    pub key_heads: usize,
    /// The width of a head.
    pub head_width: usize,
    /// The most tokens that the model can see.
    pub context: usize,
    /// The setting in `config.json` that says so.
    pub context_setting: &'static str,
}

/// A model that predicts each token from those before it. It computes in `f32`, whatever its weights are.
pub trait LanguageModel: Module + Send + Sync {
    /// What its caches have to hold.
    fn sizes(&self) -> Sizes;

    /// The last layer's `[batch, length, width]` for `tokens`, `[batch, length]`. `caches` is empty, or has one for
    /// each layer with the tokens so far, to which these are added.
    fn hidden(&self, tokens: &Tensor, caches: &[KvCache]) -> Result<Tensor>;

    /// The vector by which each token is predicted.
    fn output(&self) -> &Embedding;

    /// Maps `[.., width]` to `[.., vocabulary]`.
    fn logits(&self, hidden: &Tensor) -> Result<Tensor> {
        hidden.linear_mixed(&self.output().weight.get().t()?, None)
    }
}

/// Loads the model of the GPT-2 or Llama family in `folder`.
pub fn load_language_model(folder: &Path) -> anyhow::Result<Arc<dyn LanguageModel>> {
    Ok(match Config::of_model(folder)?.choice("model_type", None, &[&["gpt2"][..], &llama::FAMILY].concat())? {
        "gpt2" => Arc::new(Gpt2::load(folder)?),
        _ => Arc::new(Llama::load(folder)?),
    })
}

/// A model with the keys and values of one text.
pub struct Decoder {
    caches: Vec<KvCache>,
    step: Compiled<'static>,
}

impl Decoder {
    /// A decoder for up to `capacity` tokens.
    pub fn new(model: Arc<dyn LanguageModel>, capacity: usize) -> Result<Self> {
        let Sizes { layers, key_heads, head_width, .. } = model.sizes();
        let cache = |_| KvCache::new([1, key_heads, capacity, head_width], Dtype::F32);
        let caches = (0..layers).map(cache).collect::<Result<Vec<_>>>()?;
        let shared = caches.clone();
        let step = compile(move |tokens| {
            no_grad(|| Ok(vec![model.logits(&model.hidden(tokens[0], &shared)?.select(1, -1)?)?.squeeze(0)?]))
        });
        Ok(Self { caches, step })
    }

    /// Adds `tokens` to the text, and returns the logits of the next.
    pub fn feed(&self, tokens: &[i64]) -> Result<Tensor> {
        Ok(self.step.call(&[&Tensor::from_slice(&[1, tokens.len()], tokens)?])?.remove(0))
    }

    /// Starts a new text.
    pub fn clear(&self) -> Result<()> {
        self.caches.iter().try_for_each(KvCache::clear)
    }
}
