//! The one decoder, which each family of language models configures.

mod adapters;
mod gpt2;
mod llama;
mod rotary;
mod save;

use std::sync::Arc;

use gannet_core::autograd::checkpoint;
use gannet_core::ir::dense_value;
use gannet_core::ops::fused::{CrossEntropyOptions, Reduce, RopeScaling};
use gannet_core::{Device, Dtype, Generator, Result, Tensor, ensure};

pub(crate) use self::adapters::with_base;
use crate::Source;
use crate::block::{Block, Norm, dropped, positions, rows};
use crate::config::Config;

use crate::hub::{CONFIG, Files};
use crate::nn::{Dropout, Embedding, KvCache, Module};
use crate::weights::{Origin, Weights};

/// The target that no loss counts, as in transformers.
pub(crate) const IGNORED: i64 = -100;

/// The network of a language model: Llama, Mistral, Qwen2, Qwen3, Gemma 3 or GPT-2.
///
/// It is loaded in evaluation mode. Matrices of half floats and quantised ones stay so in memory, and it computes in `f32`.
#[derive(Debug, Clone, Module)]
pub struct Decoder {
    #[module(rename = "")]
    layers: Layers,
    /// Whether a backward pass computes each block again, which saves most of its memory. Also called activation checkpointing.
    pub gradient_checkpointing: bool,
    generator: Generator,
    #[module(skip)]
    provenance: Arc<Provenance>,
}

/// What a family's loader makes.
#[derive(Debug, Clone, Module)]
pub(crate) struct Layers {
    tokens: Embedding,
    /// The factor on the tokens' vectors.
    token_scale: f64,
    positions: Option<Embedding>,
    dropout: Option<Dropout>,
    pub blocks: Vec<Block>,
    pub norm: Norm,
    head: Embedding,
    /// What the logits approach, through a tanh.
    pub logit_cap: Option<f64>,
    pub context: usize,
    #[module(skip)]
    pub heads: Heads,
}

/// The heads of each block's attention.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Heads {
    pub count: usize,
    pub key_value_count: usize,
    pub width: usize,
}

/// Where a model came from, which is what saving it takes.
#[derive(Debug, Clone)]
struct Provenance {
    /// A whole path, or a name on the hub.
    name: String,
    commit: Option<String>,
    config: Config,
    origins: Vec<Origin>,
    unused: Vec<String>,
    /// Whether adapters have been added into the file's weights.
    is_merged: bool,
}

impl Decoder {
    /// Loads a model from its folder or its GGUF file, or LoRA adapters in PEFT's format with the model that they name.
    pub fn load(source: impl Into<Source>) -> Result<Self> {
        with_base("Decoder::load", &source.into(), Self::read)
    }

    /// The model's `config.json`, if it is of a known family.
    pub(crate) fn configuration(files: &Files) -> Result<Config> {
        let config = match files.gguf()? {
            Some(file) => file.config()?,
            None => files.config(CONFIG)?,
        };
        config.choice("model_type", None, &[&["gpt2"][..], &llama::FAMILY].concat())?;
        config.refuse_variants(true)?;
        config.refuse_other_than(&serde_json::json!({"is_encoder_decoder": false}))?;
        Ok(config)
    }

    pub(crate) fn read(base: &Files, adapters: Option<&Files>) -> Result<Self> {
        let config = Self::configuration(base)?;
        let kind = config.text("model_type")?.unwrap_or_default();
        let weights = match base.gguf()? {
            Some(file) => Weights::new(file.weights(&config)?, file.path.clone())?,
            None => Weights::read(base)?,
        };
        let (layers, backbone) = match kind {
            "gpt2" => (gpt2::load(&config, &weights)?, gpt2::BACKBONE),
            _ => (llama::load(kind, &config, &weights)?, llama::BACKBONE),
        };
        crate::pages::pack_into_huge_pages(layers.parameters())?;
        let (name, commit) = base.address()?;
        let unused = weights.finish(backbone)?;
        let provenance = Provenance { name, commit, config, origins: weights.origins(), unused, is_merged: false };
        let mut decoder =
            Self { layers, gradient_checkpointing: false, generator: weights.generator, provenance: provenance.into() };
        if let Some(adapters) = adapters {
            decoder.read_adapters(adapters)?;
        }
        decoder.eval();
        Ok(decoder)
    }

    /// The most tokens that it can see.
    pub fn context(&self) -> usize {
        self.layers.context
    }

    /// How many tokens it has logits for.
    pub fn vocabulary_size(&self) -> usize {
        rows(&self.layers.head)
    }

    /// The names of its file's tensors that are no part of it, such as those of a value head.
    pub fn unused_weights(&self) -> &[String] {
        &self.provenance.unused
    }

    /// The logits of the token after each of `tokens`: from `[batch, length]` to `[batch, length, vocabulary]`. Rows of
    /// different lengths are padded at their ends.
    pub fn forward(&self, tokens: &Tensor) -> Result<Tensor> {
        self.logits(&self.hidden(tokens)?)
    }

    /// The last layer's `[batch, length, width]`.
    pub fn hidden(&self, tokens: &Tensor) -> Result<Tensor> {
        let mut x = self.embed(tokens, None)?;
        for block in &self.layers.blocks {
            x = if self.gradient_checkpointing {
                let block = block.clone();
                checkpoint(move |x| Ok(vec![block.forward(x[0], None)?]), &[&x])?.remove(0)
            } else {
                block.forward(&x, None)?
            };
        }
        self.layers.norm.forward(&x)
    }

    /// Maps what [`Self::hidden`] gives to `[.., vocabulary]`.
    pub fn logits(&self, hidden: &Tensor) -> Result<Tensor> {
        let logits = self.layers.head.logits(hidden)?;
        match self.layers.logit_cap {
            Some(cap) => logits.div_scalar(cap)?.tanh()?.mul_scalar(cap),
            None => Ok(logits),
        }
    }

    /// The cross-entropy of `targets` under the logits of `hidden`, which are never all stored. A target of -100 does not
    /// count. Each target is the token that follows its position.
    pub fn loss(&self, hidden: &Tensor, targets: &Tensor, reduce: Reduce) -> Result<Tensor> {
        let options = CrossEntropyOptions::default().ignore_index(IGNORED);
        if self.layers.logit_cap.is_some() {
            return self.logits(hidden)?.cross_entropy_with(targets, reduce, options);
        }
        hidden.linear_cross_entropy(&dense_value(&self.layers.head.weight)?.t()?, None, targets, reduce, options)
    }

    /// An empty cache for each block, for [`Self::forward_cached`].
    pub fn caches(&self, batch: usize, capacity: usize, dtype: Dtype) -> Result<Vec<KvCache>> {
        self.layers.blocks.iter().map(|block| block.attention.layer.cache_with_dtype(batch, capacity, dtype)).collect()
    }

    /// The logits, `[batch, vocabulary]`, after `tokens` that follow those in `caches`, to which they are added.
    pub fn forward_cached(&self, tokens: &Tensor, caches: &[KvCache]) -> Result<Tensor> {
        let given = caches.len();
        let blocks = self.layers.blocks.len();
        ensure!(given == blocks, Shape, "Decoder::forward_cached", "{given} caches were given for {blocks} blocks");
        let starts = caches[0].lengths()?;
        let mut x = self.embed(tokens, Some(&starts))?;
        for (index, (block, cache)) in self.layers.blocks.iter().zip(caches).enumerate() {
            x = block.attention.forward(&x, |attention, x| attention.forward_cached_at(x, cache, &starts))?;
            // Only the last token's result is wanted of the last block.
            if index + 1 == blocks {
                x = x.select(1, -1)?;
            }
            x = block.feed_forward(&x)?;
        }
        self.logits(&self.layers.norm.forward(&x)?)
    }

    fn embed(&self, tokens: &Tensor, starts: Option<&Tensor>) -> Result<Tensor> {
        ensure!(tokens.rank() == 2, Shape, "Decoder", "the tokens are {:?}, not [batch, length]", tokens.shape_dims());
        let Layers { token_scale, dropout, .. } = &self.layers;
        let mut x = self.layers.tokens.forward(tokens)?.cast(self.dtype())?;
        if *token_scale != 1.0 {
            x = x.mul_scalar(*token_scale)?;
        }
        if let Some(table) = &self.layers.positions {
            x = x.add(&table.forward(&positions(tokens, starts)?)?.cast(self.dtype())?)?;
        }
        dropped(dropout, x)
    }

    pub(crate) fn layers(&self) -> &Layers {
        &self.layers
    }

    pub(crate) fn config(&self) -> &Config {
        &self.provenance.config
    }

    pub(crate) fn origins(&self) -> &[Origin] {
        &self.provenance.origins
    }

    pub(crate) fn dtype(&self) -> Dtype {
        self.layers.norm.dtype()
    }

    pub(crate) fn device(&self) -> Device {
        self.layers.tokens.weight.get().device()
    }

    pub(crate) fn generator(&self) -> &Generator {
        &self.generator
    }

    /// Whether a prompt of `len` tokens gives the same in pieces. Dynamic rotary scaling looks at a call's last position.
    pub(crate) fn can_split(&self, len: usize) -> bool {
        let mut scalings = self.layers.blocks.iter().filter_map(|block| block.attention.layer.rotary);
        !scalings.any(|rotary| matches!(rotary.scaling, RopeScaling::Dynamic { context, .. } if len > context))
    }
}
