//! Multi-head attention, and the transformer block around it.

use gannet_core::ops::fused::{AttentionOptions, RopeOptions};
use gannet_core::{Generator, Result, Tensor, Var, ensure, error};

use super::{Dropout, KvCache, LayerNorm, Linear, Module};

const OP: &str = "MultiHeadAttention";

/// Attention over `[batch, length, width]`, with one projection to queries, keys and values and one back.
#[derive(Debug, Clone, Module)]
#[non_exhaustive]
pub struct MultiHeadAttention {
    /// Its outputs are the query heads, then the key heads, then the value heads.
    pub qkv: Linear,
    /// Maps the joined heads back to the width.
    pub out: Linear,
    /// Whether it is causal, and its scale.
    #[module(skip)]
    pub options: AttentionOptions,
    /// How queries and keys are rotated by their positions, if they are.
    #[module(skip)]
    pub rotary: Option<RopeOptions>,
    heads: usize,
    key_heads: usize,
}

impl MultiHeadAttention {
    /// A layer whose `heads` divide `width`. It is not causal, and knows no positions.
    pub fn new(width: usize, heads: usize, generator: &Generator) -> Result<Self> {
        Self::grouped(width, heads, heads, generator)
    }

    /// A layer in which neighbouring query heads share one of `key_heads` heads of keys and values.
    pub fn grouped(width: usize, heads: usize, key_heads: usize, generator: &Generator) -> Result<Self> {
        ensure!(heads > 0 && width.is_multiple_of(heads), Shape, OP, "{heads} heads do not divide the width {width}");
        let outputs = (width / heads).saturating_mul(all_heads(heads, key_heads)?);
        Self::from_parts(
            Linear::new(width, outputs, generator)?,
            Linear::new(width, width, generator)?,
            heads,
            key_heads,
        )
    }

    /// A layer around projections that you made or loaded.
    pub fn from_parts(qkv: Linear, out: Linear, heads: usize, key_heads: usize) -> Result<Self> {
        let layer = Self { qkv, out, options: AttentionOptions::default(), rotary: None, heads, key_heads };
        layer.head_width()?;
        Ok(layer)
    }

    /// Sets whether a token attends only to itself and those before it.
    pub fn causal(self, causal: bool) -> Self {
        Self { options: self.options.causal(causal), ..self }
    }

    /// Switches on rotary positions.
    pub fn rotary(self, options: RopeOptions) -> Self {
        Self { rotary: Some(options), ..self }
    }

    /// An empty cache for [`Self::forward_cached`].
    pub fn cache(&self, batch: usize, capacity: usize) -> Result<KvCache> {
        KvCache::new([batch, self.key_heads, capacity, self.head_width()?], self.qkv.weight.get().dtype())
    }

    /// Self-attention.
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.forward_masked(x, None)
    }

    /// Self-attention under a `mask`, as [`Tensor::attention`] takes it.
    #[track_caller]
    pub fn forward_masked(&self, x: &Tensor, mask: Option<&Tensor>) -> Result<Tensor> {
        let [q, k, v] = self.project(x, None)?;
        self.join(&q.attention(&k, &v, mask, self.options)?)
    }

    /// Self-attention of tokens that follow those in `cache`, to which they are added.
    #[track_caller]
    pub fn forward_cached(&self, x: &Tensor, cache: &KvCache) -> Result<Tensor> {
        let [q, k, v] = self.project(x, Some(cache))?;
        self.join(&cache.attend(&q, &k, &v, self.options)?)
    }

    /// Attention from `x` to another sequence, which gives the keys and values.
    #[track_caller]
    pub fn forward_cross(&self, x: &Tensor, context: &Tensor, mask: Option<&Tensor>) -> Result<Tensor> {
        let (width, weight, bias) = (self.head_width()?, self.qkv.weight.get(), self.qkv.bias.as_ref().map(Var::get));
        let part = |input: &Tensor, first: usize, heads: usize| {
            let columns = |whole: &Tensor| whole.narrow(-1, first * width, heads * width);
            let bias = bias.as_ref().map(columns).transpose()?;
            split_heads(&input.linear(&columns(&weight)?, bias.as_ref())?, heads)
        };
        let (q, kv) = (part(x, 0, self.heads)?, part(context, self.heads, 2 * self.key_heads)?);
        let (k, v) = (kv.narrow(1, 0, self.key_heads)?, kv.narrow(1, self.key_heads, self.key_heads)?);
        self.join(&self.rotate(q, None)?.attention(&self.rotate(k, None)?, &v, mask, self.options)?)
    }

    fn head_width(&self) -> Result<usize> {
        let (weight, all) = (self.qkv.weight.get(), all_heads(self.heads, self.key_heads)?);
        match *weight.shape() {
            [_, outputs] if outputs > 0 && outputs.is_multiple_of(all) => Ok(outputs / all),
            ref shape => Err(error!(Shape, OP, "a projection of {shape:?} does not make {all} equal heads")),
        }
    }

    #[track_caller]
    fn project(&self, x: &Tensor, cache: Option<&KvCache>) -> Result<[Tensor; 3]> {
        let (heads, key_heads) = (self.heads, self.key_heads);
        let all = split_heads(&self.qkv.forward(x)?, heads + 2 * key_heads)?;
        let v = all.narrow(1, heads + key_heads, key_heads)?;
        let turned =
            if self.rotary.is_some() { self.rotate(all.narrow(1, 0, heads + key_heads)?, cache)? } else { all };
        Ok([turned.narrow(1, 0, heads)?, turned.narrow(1, heads, key_heads)?, v])
    }

    #[track_caller]
    fn rotate(&self, x: Tensor, cache: Option<&KvCache>) -> Result<Tensor> {
        match (self.rotary, cache) {
            (None, _) => Ok(x),
            (Some(options), None) => x.rope(options),
            (Some(options), Some(cache)) => x.rope_at(&cache.length(), options),
        }
    }

    #[track_caller]
    fn join(&self, mixed: &Tensor) -> Result<Tensor> {
        let shape = mixed.shape_dims();
        self.out.forward(&mixed.swap_axes(1, 2)?.reshape_dims(&[shape[0], shape[2], shape[1] * shape[3]])?)
    }
}

fn all_heads(heads: usize, key_heads: usize) -> Result<usize> {
    let fit = heads > 0 && heads.is_multiple_of(key_heads);
    ensure!(fit, Shape, OP, "{heads} heads cannot share {key_heads} key heads equally");
    Ok(key_heads.saturating_mul(2).saturating_add(heads))
}

/// `[batch, length, heads * width]` as `[batch, heads, length, width]`.
#[track_caller]
fn split_heads(x: &Tensor, heads: usize) -> Result<Tensor> {
    let &[batch, length, width] = &x.shape_dims()[..] else {
        return Err(error!(Shape, OP, "the input has {} axes, not [batch, length, width]", x.rank()));
    };
    x.reshape_dims(&[batch, length, heads.into(), width / heads])?.swap_axes(1, 2)
}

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
        let width = attention.qkv.weight.get().shape().first().copied().unwrap_or(0);
        let hidden = width.saturating_mul(4);
        let (up, down) = (Linear::new(width, hidden, generator)?, Linear::new(hidden, width, generator)?);
        Self::from_parts(attention, up, down)
    }

    /// A block around layers that you made or loaded, with new norms.
    pub fn from_parts(attention: MultiHeadAttention, up: Linear, down: Linear) -> Result<Self> {
        let norm = || LayerNorm::new(up.weight.get().shape().first().copied().unwrap_or(0));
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

layers!(MultiHeadAttention, TransformerBlock);
