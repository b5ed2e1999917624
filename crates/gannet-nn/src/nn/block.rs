//! The transformer block.

use gannet_core::ir::dense_shape;
use gannet_core::{Generator, Result, Tensor};

use super::{Dropout, KvCache, LayerNorm, Linear, Module, MultiHeadAttention};

/// Attention and then a two-layer network, each after a layer norm and added to its input, as in GPT-2.
#[derive(Debug, Clone, Module)]
#[non_exhaustive]
pub struct TransformerBlock {
    /// Before the attention.
    pub norm1: LayerNorm,
    /// The attention.
    pub attention: MultiHeadAttention,
    /// Before the network.
    pub norm2: LayerNorm,
    /// The network's first layer, at first four times as wide as the block.
    pub up: Linear,
    /// Its activation, at first [`Tensor::gelu_erf`].
    #[module(skip)]
    pub activation: fn(&Tensor) -> Result<Tensor>,
    /// Its second layer.
    pub down: Linear,
    /// On both results before they are added; none at first.
    pub dropout: Option<Dropout>,
}

impl TransformerBlock {
    /// A block around `attention`, whose width it takes.
    pub fn new(attention: MultiHeadAttention, generator: &Generator) -> Result<Self> {
        let width = dense_shape(&attention.qkv.weight).first().copied().unwrap_or(0);
        let hidden = width.saturating_mul(4);
        let (up, down) = (Linear::new(width, hidden, generator)?, Linear::new(hidden, width, generator)?);
        Self::from_parts(attention, up, down)
    }

    /// A block around layers that you made or loaded, with new norms.
    pub fn from_parts(attention: MultiHeadAttention, up: Linear, down: Linear) -> Result<Self> {
        let norm = || LayerNorm::new(dense_shape(&up.weight).first().copied().unwrap_or(0));
        Ok(Self { norm1: norm()?, attention, norm2: norm()?, up, activation: Tensor::gelu_erf, down, dropout: None })
    }

    /// Keeps the shape `[batch, length, width]`.
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.forward_masked(x, None)
    }

    /// With [`MultiHeadAttention::forward_masked`].
    #[track_caller]
    pub fn forward_masked(&self, x: &Tensor, mask: Option<&Tensor>) -> Result<Tensor> {
        let mixed = self.attention.forward_masked(&self.norm1.forward(x)?, mask)?;
        self.finish(x, mixed)
    }

    /// With [`MultiHeadAttention::forward_cached`].
    #[track_caller]
    pub fn forward_cached(&self, x: &Tensor, cache: &KvCache) -> Result<Tensor> {
        let mixed = self.attention.forward_cached(&self.norm1.forward(x)?, cache)?;
        self.finish(x, mixed)
    }

    #[track_caller]
    fn finish(&self, x: &Tensor, mixed: Tensor) -> Result<Tensor> {
        let x = self.add(x, mixed)?;
        let hidden = (self.activation)(&self.up.forward(&self.norm2.forward(&x)?)?)?;
        self.add(&x, self.down.forward(&hidden)?)
    }

    #[track_caller]
    fn add(&self, x: &Tensor, branch: Tensor) -> Result<Tensor> {
        match &self.dropout {
            Some(dropout) => x.add(&dropout.forward(&branch)?),
            None => x.add(&branch),
        }
    }
}

layers!(TransformerBlock);
