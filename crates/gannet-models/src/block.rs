//! The one transformer block, of which each family uses some parts.

use gannet_core::ir::dense_shape;
use gannet_core::{Dtype, Result, Tensor};

use crate::config::Config;
use crate::nn::{Dropout, Embedding, LayerNorm, Linear, Module, MultiHeadAttention, RmsNorm};

pub(crate) type Attention = MultiHeadAttention<Vec<Linear>>;
pub(crate) type Activation = fn(&Tensor) -> Result<Tensor>;

/// The activation that `config` names at `key`.
pub(crate) fn activation(config: &Config, key: &str, default: &str) -> Result<Activation> {
    let known = ["gelu", "gelu_new", "gelu_pytorch_tanh", "gelu_fast", "relu", "silu", "swish"];
    Ok(match config.choice(key, Some(default), &known)? {
        "gelu" => Tensor::gelu_erf,
        "relu" => Tensor::relu,
        "silu" | "swish" => Tensor::silu,
        _ => Tensor::gelu,
    })
}

pub(crate) fn dropped(dropout: &Option<Dropout>, x: Tensor) -> Result<Tensor> {
    match dropout {
        Some(dropout) => dropout.forward(&x),
        None => Ok(x),
    }
}

#[derive(Debug, Clone, Module)]
pub(crate) enum Norm {
    Layer(LayerNorm),
    Rms(RmsNorm),
}

impl Norm {
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        match self {
            Self::Layer(norm) => norm.forward(x),
            Self::Rms(norm) => norm.forward(x),
        }
    }

    /// What a model with this norm computes in: `f32`, unless all of it has been converted.
    pub fn dtype(&self) -> Dtype {
        match self {
            Self::Layer(norm) => norm.weight.get().dtype(),
            Self::Rms(norm) => norm.weight.get().dtype(),
        }
    }
}

fn normed(norm: &Option<Norm>, x: Tensor) -> Result<Tensor> {
    match norm {
        Some(norm) => norm.forward(&x),
        None => Ok(x),
    }
}

/// A layer whose result is added to its input, with norms wherever the family has them.
#[derive(Debug, Clone, Module)]
pub(crate) struct Residual<L> {
    input_norm: Option<Norm>,
    #[module(rename = "")]
    pub layer: L,
    pub output_norm: Option<Norm>,
    dropout: Option<Dropout>,
    sum_norm: Option<Norm>,
}

impl<L> Residual<L> {
    pub fn pre_norm(norm: Norm, layer: L, dropout: Option<Dropout>) -> Self {
        Self { input_norm: Some(norm), layer, output_norm: None, dropout, sum_norm: None }
    }

    pub fn post_norm(layer: L, dropout: Option<Dropout>, norm: Norm) -> Self {
        Self { input_norm: None, layer, output_norm: None, dropout, sum_norm: Some(norm) }
    }

    /// `apply` runs the layer.
    pub fn forward(&self, x: &Tensor, apply: impl FnOnce(&L, &Tensor) -> Result<Tensor>) -> Result<Tensor> {
        let input = normed(&self.input_norm, x.clone())?;
        let result = normed(&self.output_norm, apply(&self.layer, &input)?)?;
        normed(&self.sum_norm, x.add(&dropped(&self.dropout, result)?)?)
    }
}

/// `down(activation(up(x)))`, or with a gate `down(activation(gate(x)) * up(x))`.
#[derive(Debug, Clone, Module)]
pub(crate) struct FeedForward {
    pub gate: Option<Linear>,
    pub up: Linear,
    #[module(skip)]
    pub activation: Activation,
    pub hidden_dropout: Option<Dropout>,
    pub down: Linear,
}

impl FeedForward {
    pub fn new(up: Linear, activation: Activation, down: Linear) -> Self {
        Self { gate: None, up, activation, hidden_dropout: None, down }
    }

    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let hidden = match &self.gate {
            Some(gate) => (self.activation)(&gate.forward(x)?)?.mul(&self.up.forward(x)?)?,
            None => (self.activation)(&self.up.forward(x)?)?,
        };
        self.down.forward(&dropped(&self.hidden_dropout, hidden)?)
    }
}

#[derive(Debug, Clone, Module)]
pub(crate) struct Block {
    pub attention: Residual<Attention>,
    pub mlp: Residual<FeedForward>,
}

impl Block {
    /// `attention_mask` is false at padding.
    pub fn forward(&self, x: &Tensor, attention_mask: Option<&Tensor>) -> Result<Tensor> {
        let x = self.attention.forward(x, |attention, x| match attention_mask {
            Some(attention_mask) => attention.forward_padded(x, attention_mask),
            None => attention.forward(x),
        })?;
        self.feed_forward(&x)
    }

    /// [`Self::forward`] for the first token alone, `[batch, 1, width]`, in a block that has its norms after its sums.
    pub fn forward_first(&self, x: &Tensor, attention_mask: &Tensor) -> Result<Tensor> {
        let mask = attention_mask.unsqueeze(1)?.unsqueeze(1)?;
        let first = x.narrow(1, 0, 1)?;
        self.feed_forward(&self.attention.forward(&first, |layer, first| layer.forward_cross(first, x, Some(&mask)))?)
    }

    pub fn feed_forward(&self, x: &Tensor) -> Result<Tensor> {
        self.mlp.forward(x, FeedForward::forward)
    }

    pub fn linear_layers(&mut self) -> impl Iterator<Item = &mut Linear> {
        let attention = &mut self.attention.layer;
        let mlp = &mut self.mlp.layer;
        attention.qkv.iter_mut().chain([&mut attention.out]).chain(&mut mlp.gate).chain([&mut mlp.up, &mut mlp.down])
    }
}

/// The position of each of `tokens`, `[batch, length]`, in rows that begin at `starts` or at 0.
pub(crate) fn positions(tokens: &Tensor, starts: Option<&Tensor>) -> Result<Tensor> {
    let own = tokens.dim(-1)?.arange(Dtype::I64)?.to(tokens.device())?;
    match starts {
        Some(starts) => starts.unsqueeze(1)?.add(&own),
        None => Ok(own),
    }
}

/// How many tokens or positions `table` has a vector for.
pub(crate) fn rows(table: &Embedding) -> usize {
    dense_shape(&table.weight).first().copied().unwrap_or(0)
}
