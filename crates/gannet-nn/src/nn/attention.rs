//! Multi-head attention.

use std::ops::Range;

use gannet_core::ops::fused::{AttentionOptions, RopeOptions};
use gannet_core::{Dtype, Generator, Result, Tensor, ensure, error, with_default_device};

use super::{Dropout, KvCache, Layer, Linear, Module, RmsNorm};

const OP: &str = "MultiHeadAttention";

/// Attention over `[batch, length, width]`, with projections to queries, keys and values and one back.
///
/// `P` is one [`Linear`] for all three, or an array or a `Vec` of separate ones, as most pretrained models have.
///
/// ```
/// use gannet::nn::{Linear, MultiHeadAttention};
/// use gannet::{Generator, randn_f32};
///
/// // Four heads of width 8 share two heads of keys and values, and see the latest 64 tokens.
/// let generator = Generator::new(0);
/// let to = |outputs| Linear::new(32, outputs, &generator);
/// let layer = MultiHeadAttention::from_parts([to(32)?, to(16)?, to(16)?], to(32)?, 4, 2)?.causal(true).window(64);
/// assert_eq!(layer.forward(&randn_f32(&[1, 5, 32], 0)?)?.shape(), [1, 5, 32]);
/// # gannet::Result::<()>::Ok(())
/// ```
#[derive(Debug, Clone, Module)]
#[non_exhaustive]
pub struct MultiHeadAttention<P = Linear> {
    /// Its outputs are the query heads, then the key heads, then the value heads.
    pub qkv: P,
    /// Maps the joined heads back to the width.
    pub out: Linear,
    /// Whether it is causal, its scale and its sliding window.
    #[module(skip)]
    pub options: AttentionOptions,
    /// How queries and keys are rotated by their positions, if they are.
    #[module(skip)]
    pub rotary: Option<RopeOptions>,
    /// On each head of the queries and of the keys, before they are rotated; none at first.
    pub norms: Option<[RmsNorm; 2]>,
    /// On the weights, which are then stored; none at first. It is left out when attending to a cache.
    pub dropout: Option<Dropout>,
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
}

impl<P: AsRef<[Linear]>> MultiHeadAttention<P> {
    /// A layer around projections that you made or loaded: one, or three.
    pub fn from_parts(qkv: P, out: Linear, heads: usize, key_heads: usize) -> Result<Self> {
        let options = AttentionOptions::default();
        let layer = Self { qkv, out, options, rotary: None, norms: None, dropout: None, heads, key_heads };
        layer.head_width()?;
        Ok(layer)
    }

    /// Sets whether a token attends only to itself and those before it.
    pub fn causal(self, causal: bool) -> Self {
        Self { options: self.options.causal(causal), ..self }
    }

    /// Sets the sliding window: a token attends only to those that are fewer than this many positions from it.
    pub fn window(self, window: impl Into<Option<usize>>) -> Self {
        Self { options: self.options.window(window), ..self }
    }

    /// Switches on rotary positions.
    pub fn rotary(self, options: RopeOptions) -> Self {
        Self { rotary: Some(options), ..self }
    }

    /// An empty cache for [`Self::forward_cached`], in the dtype of the weights, or `f32` for quantised ones, and on
    /// their device.
    pub fn cache(&self, batch: usize, capacity: usize) -> Result<KvCache> {
        let weight = &self.out.weight;
        self.cache_with_dtype(
            batch,
            capacity,
            if weight.quantized().is_some() { Dtype::F32 } else { weight.get().dtype() },
        )
    }

    /// [`Self::cache`] in another `dtype`.
    pub fn cache_with_dtype(&self, batch: usize, capacity: usize, dtype: Dtype) -> Result<KvCache> {
        let shape = [batch, self.key_heads, capacity, self.head_width()?];
        with_default_device(self.out.weight.get().device(), || KvCache::new(shape, dtype))
    }

    /// Self-attention.
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.forward_masked(x, None)
    }

    /// Self-attention under a `mask`, as [`Tensor::attention`] takes it.
    #[track_caller]
    pub fn forward_masked(&self, x: &Tensor, mask: Option<&Tensor>) -> Result<Tensor> {
        self.attend(self.project(x, None)?, mask)
    }

    /// Self-attention that ignores padding. `attention_mask` is `Bool` and `[batch, length]`: true at the tokens, and
    /// so the opposite of PyTorch's `key_padding_mask`.
    #[track_caller]
    pub fn forward_padded(&self, x: &Tensor, attention_mask: &Tensor) -> Result<Tensor> {
        let (shape, dtype) = (attention_mask.shape_dims(), attention_mask.dtype());
        let fits = shape.len() == 2 && dtype == Dtype::Bool;
        ensure!(fits, Shape, OP, "the attention mask is {shape:?} {dtype}, not [batch, length] bool");
        self.forward_masked(x, Some(&attention_mask.unsqueeze(1)?.unsqueeze(1)?))
    }

    /// Self-attention of tokens that follow those in `cache`, to which they are added.
    #[track_caller]
    pub fn forward_cached(&self, x: &Tensor, cache: &KvCache) -> Result<Tensor> {
        self.forward_cached_at(x, cache, &cache.lengths()?)
    }

    /// [`Self::forward_cached`] with the position of each row's first token in `starts`, as [`Tensor::rope_at`] takes
    /// it. In a compiled function, layers that are given the same tensor find their angles once.
    #[track_caller]
    pub fn forward_cached_at(&self, x: &Tensor, cache: &KvCache, starts: &Tensor) -> Result<Tensor> {
        let [q, k, v] = self.project(x, Some(starts))?;
        self.join(&cache.attend(&q, &k, &v, self.options)?)
    }

    /// Attention from `x` to another sequence, which gives the keys and values.
    #[track_caller]
    pub fn forward_cross(&self, x: &Tensor, context: &Tensor, mask: Option<&Tensor>) -> Result<Tensor> {
        let [k, v] = self.keys_and_values(context, None)?;
        self.attend([self.queries(x, None)?, k, v], mask)
    }

    /// Makes `cache` hold the keys and values of `context`, for [`Self::forward_cross_cached`]. To leave out padding at
    /// the rows' ends, [`truncate`](KvCache::truncate) it.
    #[track_caller]
    pub fn cache_context(&self, context: &Tensor, cache: &KvCache) -> Result<()> {
        let [k, v] = self.keys_and_values(context, None)?;
        cache.clear()?;
        cache.append(&k, &v)
    }

    /// [`Self::forward_cross`] to the context in `cache`, which is not projected again.
    #[track_caller]
    pub fn forward_cross_cached(&self, x: &Tensor, cache: &KvCache) -> Result<Tensor> {
        let is_plain = self.rotary.is_none() && !self.options.causal && self.options.window.is_none();
        ensure!(is_plain, Unsupported, OP, "a cached context gives the queries no positions, which this layer needs");
        self.join(&cache.attend_stored(&self.queries(x, None)?, self.options)?)
    }

    fn head_width(&self) -> Result<usize> {
        head_width(self.qkv.as_ref(), self.heads, self.key_heads)
    }

    #[track_caller]
    fn project(&self, x: &Tensor, starts: Option<&Tensor>) -> Result<[Tensor; 3]> {
        let (heads, key_heads) = (self.heads, self.key_heads);
        let ([joined], None) = (self.qkv.as_ref(), &self.norms) else {
            let queries = self.queries(x, starts)?;
            let [keys, values] = self.keys_and_values(x, starts)?;
            return Ok([queries, keys, values]);
        };
        // One product and one rotation serve all the heads.
        let all = split_heads(&joined.forward(x)?, heads + 2 * key_heads)?;
        let v = all.narrow(1, heads + key_heads, key_heads)?;
        let rotated =
            if self.rotary.is_some() { self.rotate(all.narrow(1, 0, heads + key_heads)?, starts)? } else { all };
        Ok([rotated.narrow(1, 0, heads)?, rotated.narrow(1, heads, key_heads)?, v])
    }

    #[track_caller]
    fn queries(&self, x: &Tensor, starts: Option<&Tensor>) -> Result<Tensor> {
        let queries = self.part(x, 0, 0..self.heads)?;
        let normed = if let Some([norm, _]) = &self.norms { norm.forward(&queries)? } else { queries };
        self.rotate(normed, starts)
    }

    #[track_caller]
    fn keys_and_values(&self, x: &Tensor, starts: Option<&Tensor>) -> Result<[Tensor; 2]> {
        let middle = self.heads + self.key_heads;
        let keys = self.part(x, 1, self.heads..middle)?;
        let keys = if let Some([_, norm]) = &self.norms { norm.forward(&keys)? } else { keys };
        Ok([self.rotate(keys, starts)?, self.part(x, 2, middle..middle + self.key_heads)?])
    }

    /// The projection of `x` to the queries, keys or values, which are these among all the `heads`.
    #[track_caller]
    fn part(&self, x: &Tensor, which: usize, heads: Range<usize>) -> Result<Tensor> {
        let width = self.head_width()?;
        let projected = match self.qkv.as_ref() {
            [joined] => joined.forward_part(x, Some(heads.start * width..heads.end * width))?,
            separate => separate[which].forward(x)?,
        };
        split_heads(&projected, heads.len())
    }

    #[track_caller]
    fn rotate(&self, x: Tensor, starts: Option<&Tensor>) -> Result<Tensor> {
        match (self.rotary, starts) {
            (None, _) => Ok(x),
            (Some(options), None) => x.rope(options),
            (Some(options), Some(starts)) => x.rope_at(starts, options),
        }
    }

    #[track_caller]
    fn attend(&self, [q, k, v]: [Tensor; 3], mask: Option<&Tensor>) -> Result<Tensor> {
        let mixed = match self.dropout.as_ref().and_then(Dropout::if_training) {
            Some((probability, generator)) => {
                q.attention_with_dropout(&k, &v, mask, self.options, probability, generator)
            }
            None => q.attention(&k, &v, mask, self.options),
        };
        self.join(&mixed?)
    }

    #[track_caller]
    fn join(&self, mixed: &Tensor) -> Result<Tensor> {
        let shape = mixed.shape_dims();
        self.out.forward(&mixed.swap_axes(1, 2)?.reshape_dims(&[shape[0], shape[2], shape[1] * shape[3]])?)
    }
}

impl AsRef<[Self]> for Linear {
    fn as_ref(&self) -> &[Self] {
        std::slice::from_ref(self)
    }
}

impl<P: AsRef<[Linear]> + Module + Send + Sync> Layer for MultiHeadAttention<P> {
    #[track_caller]
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        Self::forward(self, x)
    }
}

/// The width of each head that the projections `qkv` give.
fn head_width(qkv: &[Linear], heads: usize, key_heads: usize) -> Result<usize> {
    let all = all_heads(heads, key_heads)?;
    let sizes = qkv.iter().map(|layer| layer.sizes(OP)).collect::<Result<Vec<_>>>()?;
    let width = match sizes[..] {
        [[_, outputs]] if outputs.is_multiple_of(all) => outputs / all,
        [[_, q], [_, k], [_, v]] if k == v && k.is_multiple_of(key_heads) => {
            let width = k / key_heads;
            if width.checked_mul(heads) == Some(q) { width } else { 0 }
        }
        _ => 0,
    };
    ensure!(width > 0, Shape, OP, "projections of {sizes:?} do not make {all} equal heads");
    Ok(width)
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
