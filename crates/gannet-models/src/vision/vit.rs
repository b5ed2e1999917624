//! The Vision Transformer (Dosovitskiy and others, 2020).

use gannet_core::ops::ConvOptions;
use gannet_core::{Dim, Result, Tensor, Var, ensure};

use crate::block::{Attention, Block, FeedForward, Norm, Residual, activation, dropped};
use crate::config::Config;
use crate::nn::{Conv2d, Dropout, LayerNorm, Module};
use crate::weights::Weights;

/// The parts of a block's names that transformers has changed, as they are and as they were.
const RENAMED: [(&str, &str); 7] = [
    ("vit.layers.", "vit.encoder.layer."),
    ("attention.q_proj", "attention.attention.query"),
    ("attention.k_proj", "attention.attention.key"),
    ("attention.v_proj", "attention.attention.value"),
    ("attention.o_proj", "attention.output.dense"),
    ("mlp.fc1", "intermediate.dense"),
    ("mlp.fc2", "output.dense"),
];

#[derive(Debug, Clone, Module)]
pub(super) struct Vit {
    patches: Conv2d,
    class_token: Var,
    positions: Var,
    dropout: Option<Dropout>,
    pub blocks: Vec<Block>,
    norm: LayerNorm,
    /// The height and the width of its pictures.
    size: [usize; 2],
}

impl Vit {
    pub fn load(config: &Config, weights: &Weights) -> Result<Self> {
        weights.ensure_prefix("vit.", &["classifier."])?;
        weights.ignore(&[".pooler.dense.weight", ".pooler.dense.bias", ".mask_token"])?;
        weights
            .rename(|name| Some(RENAMED.iter().fold(name.into(), |name: String, (new, old)| name.replace(new, old))))?;
        let width = config.size("hidden_size", None)?;
        let hidden = config.size("intermediate_size", None)?;
        let heads = config.heads("num_attention_heads", None, width)?;
        let eps = config.number("layer_norm_eps", Some(1e-12))?;
        let dropout = |key| weights.dropout(config.probability(key, 0.0)?);
        let block = |index: usize| {
            let at = |name: &str| format!("vit.encoder.layer.{index}.{name}");
            let linear = |name: &str, sizes| weights.linear(&at(name), sizes, true);
            let norm = |name: &str| weights.layer_norm(&at(name), width, eps).map(Norm::Layer);
            let to_heads = |name| {
                weights.linear(
                    &at(&format!("attention.attention.{name}")),
                    [width, width],
                    config.flag("qkv_bias", true)?,
                )
            };
            let qkv = vec![to_heads("query")?, to_heads("key")?, to_heads("value")?];
            let mut attention =
                Attention::from_parts(qkv, linear("attention.output.dense", [width, width])?, heads, heads)?;
            attention.dropout = dropout("attention_probs_dropout_prob")?;
            let up = linear("intermediate.dense", [width, hidden])?;
            let down = linear("output.dense", [hidden, width])?;
            let mlp = FeedForward::new(up, activation(config, "hidden_act", "gelu")?, down);
            Ok(Block {
                attention: Residual::pre_norm(norm("layernorm_before")?, attention, dropout("hidden_dropout_prob")?),
                mlp: Residual::pre_norm(norm("layernorm_after")?, mlp, dropout("hidden_dropout_prob")?),
            })
        };
        let size = sides(config, "image_size", 224)?;
        let patch = sides(config, "patch_size", 16)?;
        let channels = config.size("num_channels", Some(3))?;
        let options = ConvOptions::default().stride(patch);
        let patches = |generator: &_| Conv2d::new(channels, width, patch, options, generator);
        let count = (size[0] / patch[0]) * (size[1] / patch[1]);
        Ok(Self {
            patches: weights.take("vit.embeddings.patch_embeddings.projection", patches)?,
            class_token: weights.tensor("vit.embeddings.cls_token", &[1, 1, width])?,
            positions: weights.tensor("vit.embeddings.position_embeddings", &[1, count + 1, width])?,
            dropout: dropout("hidden_dropout_prob")?,
            blocks: (0..config.layers("num_hidden_layers", weights.count())?).map(block).collect::<Result<_>>()?,
            norm: weights.layer_norm("vit.layernorm", width, eps)?,
            size,
        })
    }

    pub fn width(&self) -> usize {
        self.norm.weight.get().numel()
    }

    /// The class token's last vector.
    pub fn forward(&self, pictures: &Tensor) -> Result<Tensor> {
        let shape = pictures.shape_dims();
        let [height, width] = self.size;
        let fits = shape.len() == 4 && [shape[2].known(), shape[3].known()] == self.size.map(Some);
        ensure!(fits, Shape, "ImageModel", "the pictures are {shape:?}, not [batch, channels, {height}, {width}]");
        let patches = self.patches.forward(pictures)?.permute(&[0, 2, 3, 1])?;
        let grid = patches.shape_dims();
        let patches = patches.reshape_dims(&[grid[0], grid[1] * grid[2], grid[3]])?;
        let class_tokens = self.class_token.get().broadcast_dims(&[grid[0], Dim::from(1), grid[3]])?;
        let x = dropped(&self.dropout, Tensor::cat(&[&class_tokens, &patches], 1)?.add(&self.positions.get())?)?;
        self.norm.forward(&self.blocks.iter().try_fold(x, |x, block| block.forward(&x, None))?.select(1, 0)?)
    }
}

/// A height and a width, or one number for both.
fn sides(config: &Config, key: &str, default: usize) -> Result<[usize; 2]> {
    match config.sizes(key)?.as_deref() {
        None => Ok([default; 2]),
        Some(&[side]) => Ok([side; 2]),
        Some(&[height, width]) => Ok([height, width]),
        Some(_) => Err(config.error(&format!("{key} is not a height and a width"))),
    }
}
