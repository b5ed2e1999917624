//! BERT (Devlin and others, 2018) as a sentence encoder, such as MiniLM.

use std::path::Path;

use gannet::nn::{Embedding, LayerNorm, Module};
use gannet::{AttentionOptions, Dtype, Result, Tensor};
use serde_json::json;

use crate::config::Config;
use crate::parts::{self, Projection, join_heads, layer_norm, look_up, positions, split_heads, table};

/// The parts of the file's names, and ours.
const NAMES: [(&str, &str); 9] = [
    ("embeddings.LayerNorm", "norm"),
    ("encoder.layer", "blocks"),
    ("attention.self.", ""),
    ("attention.output.dense", "mix"),
    ("attention.output.LayerNorm", "norm1"),
    ("intermediate.dense", "up"),
    ("output.dense", "down"),
    ("output.LayerNorm", "norm2"),
    ("_embeddings.", "s."),
];

/// An encoder of the BERT family.
#[derive(Module)]
pub struct Bert {
    words: Embedding,
    positions: Embedding,
    token_types: Embedding,
    norm: LayerNorm,
    blocks: Vec<Block>,
    heads: usize,
}

#[derive(Module)]
struct Block {
    query: Projection,
    key: Projection,
    value: Projection,
    mix: Projection,
    norm1: LayerNorm,
    up: Projection,
    down: Projection,
    norm2: LayerNorm,
}

impl Bert {
    /// Loads the model in `folder`, frozen and without its heads.
    pub fn load(folder: &Path) -> anyhow::Result<Self> {
        let config = Config::of_model(folder)?;
        config.choice("model_type", None, &["bert"])?;
        config.choice("hidden_act", Some("gelu"), &["gelu"])?;
        config.choice("position_embedding_type", Some("absolute"), &["absolute"])?;
        config.refuse_variants(false)?;
        config.refuse_other_than(&json!({"is_decoder": false}))?;
        let weights = parts::read_weights(folder, "bert.", &[".position_ids"])?.rename(|name| {
            let ours = NAMES.iter().fold(name.to_owned(), |name, (old, new)| name.replace(old, new));
            let ours = ours.trim_start_matches("embeddings.").replace(".gamma", ".weight").replace(".beta", ".bias");
            (name.starts_with("embeddings.") || name.starts_with("encoder.")).then_some(ours)
        })?;
        let weights = weights.transpose(|name| name.starts_with("blocks."))?;
        let (width, hidden) = (config.size("hidden_size", None)?, config.size("intermediate_size", None)?);
        let (eps, layers) =
            (config.number("layer_norm_eps", Some(1e-12))?, config.layers("num_hidden_layers", weights.tensors.len())?);
        let (square, norm) = (|| Projection::blank(width, width, true), || layer_norm(width, eps));
        let block = |_| {
            let (up, down) = (Projection::blank(width, hidden, true)?, Projection::blank(hidden, width, true)?);
            Ok(Block {
                query: square()?,
                key: square()?,
                value: square()?,
                mix: square()?,
                norm1: norm()?,
                up,
                down,
                norm2: norm()?,
            })
        };
        let model = Self {
            words: table(config.size("vocab_size", None)?, width)?,
            positions: table(config.size("max_position_embeddings", None)?, width)?,
            token_types: table(config.size("type_vocab_size", Some(2))?, width)?,
            norm: norm()?,
            blocks: (0..layers).map(block).collect::<Result<_>>()?,
            heads: config.heads("num_attention_heads", None, width)?,
        };
        parts::fill(model, weights, folder)
    }

    /// The last layer's `[batch, length, width]` for `tokens`, `[batch, length]`. `present` is false at padding.
    pub fn forward(&self, tokens: &Tensor, present: &Tensor) -> Result<Tensor> {
        let kind = look_up(&self.token_types, &Tensor::scalar(0i64)?.to(tokens.device())?)?;
        let place = look_up(&self.positions, &positions(tokens, &[])?)?;
        let mut x = self.norm.forward(&look_up(&self.words, tokens)?.add(&place.add(&kind)?)?)?;
        let mask = present.unsqueeze(1)?.unsqueeze(1)?;
        for block in &self.blocks {
            let heads = |projection: &Projection| split_heads(&projection.forward(&x)?, self.heads);
            let (q, k, v) = (heads(&block.query)?, heads(&block.key)?, heads(&block.value)?);
            let mixed = join_heads(&q.attention(&k, &v, Some(&mask), AttentionOptions::default())?)?;
            x = block.norm1.forward(&x.add(&block.mix.forward(&mixed)?)?)?;
            x = block.norm2.forward(&x.add(&block.down.forward(&block.up.forward(&x)?.gelu_erf()?)?)?)?;
        }
        Ok(x)
    }

    /// A vector of length 1 for each sentence: the direction of its tokens' mean.
    pub fn embed(&self, tokens: &Tensor, present: &Tensor) -> Result<Tensor> {
        let sums =
            self.forward(tokens, present)?.mul(&present.cast(Dtype::F32)?.unsqueeze(-1)?)?.sum(Some(&[1]), false)?;
        sums.div(&sums.norm(Some(&[1]), true, 2.0)?)
    }
}
