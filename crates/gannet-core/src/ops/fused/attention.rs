//! Scaled dot-product attention.

use gannet_base::Lengths;
#[cfg(feature = "any-gpu")]
use gannet_gpu::{self as gpu, ops::attention::Problem};
use gannet_kernels::attention::{self, Params};
use gannet_kernels::reduce::Fold;
use gannet_kernels::{self as kernels, ArrayMut, ArrayRef, Layout};
use smallvec::{SmallVec, smallvec};

use super::{Fused, Gradient, positions, window};
use crate::apply::apply;
use crate::autograd::{Backward, Grads};
use crate::ir::fixed_length;
use crate::kernel::Kernel;
use crate::op::{Op, Slot, Spec, Specs};
use crate::ops::{Count, Generator, half_of_factor, rounded_factor};
use crate::{Dtype, Result, Tensor};

/// The options of [`Tensor::attention`]. The default is not causal, and scales by `1 / sqrt(width)`.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
#[non_exhaustive]
pub struct AttentionOptions {
    /// Whether a query attends only to keys up to its own position, the last query being at the last key.
    pub causal: bool,
    /// The factor on each dot product, in place of `1 / sqrt(width)`.
    pub scale: Option<f64>,
    /// A sliding window: a query attends only to keys that are fewer than this many positions from it.
    pub window: Option<usize>,
}

impl AttentionOptions {
    /// Sets whether later keys are hidden.
    pub fn causal(self, causal: bool) -> Self {
        Self { causal, ..self }
    }

    /// Sets the factor on each dot product.
    pub fn scale(self, scale: impl Into<Option<f64>>) -> Self {
        Self { scale: scale.into(), ..self }
    }

    /// Sets the sliding window.
    pub fn window(self, window: impl Into<Option<usize>>) -> Self {
        Self { window: window.into(), ..self }
    }
}

/// Attention of queries, keys, values and, if given, a mask as large as the scores. Its second output, which has
/// no gradient, is each query's log-sum-exp.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Attention {
    /// How scores are made.
    pub params: Params,
    /// A half float that holds the queries, keys and values. A GPU may round the weights and gradients to it too.
    pub halves: Option<Dtype>,
}

/// `[batch, heads, length, width]` with each position's heads side by side in memory, as a projection has them.
pub(super) fn heads_side_by_side(shape: &[usize]) -> Layout {
    Layout::ordered(shape, &[0, 2, 1, 3]).expect("the shape has been checked")
}

fn four<L: Copy>(shape: &[L]) -> [L; 4] {
    shape.try_into().expect("the ranks have been checked")
}

/// `[batch, heads, queries, inner] @ [batch, key heads, inner, width]`.
#[track_caller]
fn shared_product(by_query: &Tensor, by_key: &Tensor) -> Result<Tensor> {
    let [batch, heads, queries, inner] = four(&by_query.lengths());
    let [_, key_heads, _, width] = four(&by_key.lengths());
    // The heads that share keys become the queries of one head.
    let stacked = by_query.reshaped(&[batch, key_heads, heads / key_heads * queries, inner])?;
    stacked.matmul(by_key)?.reshaped(&[batch, heads, queries, width])
}

/// The softmax of `scores`, or zeros where all are -∞; each query's largest score; and whether that is -∞.
#[track_caller]
fn weights_of(scores: &Tensor) -> Result<[Tensor; 3]> {
    let largest = scores.detach().folded(Fold::Max, 1 << 3, true)?;
    let fully_masked = largest.eq(&largest.splat_like(f64::NEG_INFINITY)?)?;
    let weights = scores.mask_fill(&fully_masked, 0.0)?.softmax(3)?.mask_fill(&fully_masked, 0.0)?;
    Ok([weights, largest, fully_masked])
}

impl Attention {
    #[track_caller]
    fn scores(&self, q: &Tensor, k: &Tensor, mask: Option<&Tensor>) -> Result<Tensor> {
        let (queries, keys) = (q.lengths()[2], k.lengths()[2]);
        let scores = shared_product(q, &k.t()?)?.mul_scalar(self.params.scale)?;
        let scores = match mask {
            Some(mask) if mask.dtype() == Dtype::Bool => scores.mask_fill(&mask.not()?, f64::NEG_INFINITY)?,
            Some(mask) => scores.add(mask)?,
            None => scores,
        };
        if !self.params.causal || scores.is_empty() {
            return Ok(scores);
        }
        let before = Count::Scalar(keys - queries).tensor("attention", Dtype::I64, scores.device())?;
        let own = positions("attention", queries, scores.device())?.add(&before)?.unsqueeze(1)?;
        scores.mask_fill(&positions("attention", keys, scores.device())?.gt(&own)?, f64::NEG_INFINITY)
    }

    fn definition(&self, q: &Tensor, k: &Tensor, v: &Tensor, mask: Option<&Tensor>) -> Result<Vec<Tensor>> {
        let scores = self.scores(q, k, mask)?;
        let [weights, largest, fully_masked] = weights_of(&scores)?;
        let out = shared_product(&weights, v)?;
        let terms = scores.detach().sub(&largest.mask_fill(&fully_masked, 0.0)?)?.exp()?;
        Ok(vec![out, terms.sum(Some(&[3]), true)?.log()?.add(&largest)?.squeeze(3)?])
    }
}

impl Op for Attention {
    fn name(&self) -> &'static str {
        "attention"
    }

    fn kernel(&self) -> Option<&dyn Kernel> {
        Some(self)
    }

    fn shape(&self, output: usize, inputs: &[Lengths]) -> Option<Lengths> {
        let mut shape = Lengths::from_slice(&inputs[0][..3]);
        if output == 0 {
            shape.push(inputs[2][3]);
        }
        Some(shape)
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Option<Result<Vec<Tensor>>> {
        Some(self.definition(inputs[0], inputs[1], inputs[2], inputs.get(3).copied()))
    }

    fn saves(&self, _: Slot, _: &[bool]) -> bool {
        true
    }

    fn backward(&self, cx: &Backward) -> Result<Grads> {
        // A mask's gradient is that of the scores, which the kernel never stores.
        if cx.wanted().get(3) == Some(&true) {
            return cx.through_decomposition();
        }
        // The kernel always gives the gradients of the queries, the keys and the values.
        Gradient { of: *self, wanted: 0b111 }.apply(cx)
    }
}

// SAFETY: it promises nothing but to write its own outputs alone.
unsafe impl Kernel for Attention {
    fn relayout(&self, _: usize, input: &Layout) -> Option<Layout> {
        // Only the log-sum-exp, on its way to the backward kernel, has three axes and has to be contiguous.
        (input.rank() == 3 && !input.is_contiguous()).then(|| input.packed())
    }

    fn infer(&self, inputs: &[&Spec]) -> Result<Specs> {
        let [batch, heads, queries, _] = four(inputs[0].shape());
        let dtype = inputs[0].dtype;
        let out = Spec::packed("attention", &[batch, heads, queries, inputs[2].shape()[3]], dtype)?;
        let log_sum_exp = Spec::packed("attention", &[batch, heads, queries], dtype)?;
        Ok(smallvec![Spec::new(dtype, heads_side_by_side(out.shape())), log_sum_exp])
    }

    fn run(&self, inputs: &[ArrayRef], outputs: &mut [ArrayMut]) -> kernels::Result {
        let (&[q, k, v, ref mask @ ..], [out, log_sum_exp]) = (inputs, outputs) else { unreachable!() };
        attention::forward(q, k, v, mask.first().copied(), self.params, out.reborrow(), log_sum_exp.reborrow())
    }

    #[cfg(feature = "any-gpu")]
    fn run_on_gpu(&self, script: &mut gpu::Script, inputs: &[gpu::Array], outputs: &[gpu::Array]) -> gpu::Result {
        gpu::ops::attention::forward(script, &Problem::new(inputs, self.params, self.halves), outputs[0], outputs[1])
    }

    fn half_factor(&self, index: usize) -> Option<Dtype> {
        self.halves.filter(|_| index < 3)
    }
}

// SAFETY: the backward kernel writes each row of a gradient by its strides, and nothing between.
unsafe impl Fused for Attention {
    const BACKWARD: &'static str = "attention_backward";
    const OUTPUTS_READ: usize = 2;

    fn run_backward(&self, grad: ArrayRef, saved: &[ArrayRef], _: u8, out: &mut [ArrayMut]) -> kernels::Result {
        let (&[q, k, v, ref mask @ .., y, log_sum_exp], [dq, dk, dv]) = (saved, out) else { unreachable!() };
        let (dq, dk, dv) = (dq.reborrow(), dk.reborrow(), dv.reborrow());
        attention::backward(q, k, v, mask.first().copied(), self.params, y, log_sum_exp, grad, dq, dk, dv)
    }

    #[cfg(feature = "any-gpu")]
    fn run_backward_on_gpu(
        &self,
        script: &mut gpu::Script,
        grad: gpu::Array,
        saved: &[gpu::Array],
        _: u8,
        out: &[gpu::Array],
    ) -> gpu::Result {
        let (&[ref inputs @ .., y, log_sum_exp], &[dq, dk, dv]) = (saved, out) else { unreachable!() };
        let problem = Problem::new(inputs, self.params, self.halves);
        gpu::ops::attention::backward(script, &problem, [y, log_sum_exp], grad, [dq, dk, dv])
    }

    fn backward_can_write(layout: &Layout) -> bool {
        layout.strides()[3] == 1
    }

    fn gradient_layout(input: &Layout) -> Layout {
        if input.strides()[1] < input.strides()[2] { heads_side_by_side(input.shape()) } else { input.packed() }
    }
}

impl Tensor {
    /// `softmax(scale · self @ keysᵀ + mask) @ values`, in memory that grows with the lengths, not their product.
    ///
    /// All three are `[batch, heads, length, width]`. Keys and values may have fewer heads, which neighbouring query
    /// heads then share. `mask` broadcasts to `[batch, heads, queries, keys]`, and is either boolean (true attends)
    /// or added; a tracked one gets its gradient, at the price of storing the scores. A query with nothing to attend
    /// to gives zeros. Joining the result's heads with `swap_axes(1, 2)` and `reshape` copies nothing.
    ///
    /// ```
    /// use gannet::{AttentionOptions, Dtype, from_slice_f32, zeros};
    ///
    /// // With equal scores, each position gets the mean of the values up to its own.
    /// let (q, v) = (zeros(&[1, 1, 2, 1], Dtype::F32)?, from_slice_f32(&[2.0, 4.0], &[1, 1, 2, 1])?);
    /// assert_eq!(q.attention(&q, &v, None, AttentionOptions::default().causal(true))?.to_vec_f32()?, [2.0, 3.0]);
    /// # Ok::<(), gannet::Error>(())
    /// ```
    #[track_caller]
    pub fn attention(
        &self,
        keys: &Self,
        values: &Self,
        mask: Option<&Self>,
        options: AttentionOptions,
    ) -> Result<Self> {
        let (op, mask) = self.checked_attention("attention", [keys, values], mask, options)?;
        if let Some(width) = options.window {
            let [q, k, v] = [self, keys, values].map(Self::widened);
            return window::attend([&q?, &k?, &v?], mask.as_ref(), width, options)?.cast(self.dtype());
        }
        let mut inputs: SmallVec<[Self; 4]> =
            smallvec![rounded_factor(self)?, rounded_factor(keys)?, rounded_factor(values)?];
        inputs.extend(mask);
        let inputs = inputs.iter().collect::<SmallVec<[_; 4]>>();
        let out = if inputs[..3].iter().any(|input| input.is_empty()) {
            let outputs = op.definition(inputs[0], inputs[1], inputs[2], inputs.get(3).copied());
            outputs.map_err(|error| error.in_op("attention"))?.swap_remove(0)
        } else {
            apply(op, &inputs)?
        };
        out.cast(self.dtype())
    }

    /// [`Self::attention`] with dropout on its weights, which are stored: its memory grows with the lengths' product.
    #[track_caller]
    pub fn attention_with_dropout(
        &self,
        keys: &Self,
        values: &Self,
        mask: Option<&Self>,
        options: AttentionOptions,
        probability: f64,
        generator: &Generator,
    ) -> Result<Self> {
        if probability == 0.0 {
            return self.attention(keys, values, mask, options);
        }
        let name = "attention_with_dropout";
        let (op, mut mask) = self.checked_attention(name, [keys, values], mask, options)?;
        if let Some(width) = options.window {
            mask = Some(window::whole_mask(self, keys, mask.as_ref(), width)?);
        }
        let [weights, ..] = weights_of(&op.scores(&self.widened()?, &keys.widened()?, mask.as_ref())?)?;
        let kept = blame!(name, weights.dropout(probability, generator));
        shared_product(&kept, &values.widened()?)?.cast(self.dtype())
    }

    /// The op for these queries, and the mask in the dtype of the scores and stretched to them.
    #[track_caller]
    fn checked_attention(
        &self,
        op: &'static str,
        [keys, values]: [&Self; 2],
        mask: Option<&Self>,
        options: AttentionOptions,
    ) -> Result<(Attention, Option<Self>)> {
        let (q, k, v) = (self.sizes(), keys.sizes(), values.sizes());
        self.expect_float(op)?;
        self.expect_same_dtype(op, keys)?;
        self.expect_same_dtype(op, values)?;
        let wrong = |cause: &str| error!(Shape, op, "queries {q:?}, keys {k:?} and values {v:?}: {cause}");
        let require = |holds: bool, cause: &str| if holds { Ok(()) } else { Err(wrong(cause)) };
        require([q, k, v].iter().all(|shape| shape.len() == 4), "each must be [batch, heads, length, width]")?;
        require(k[..3] == v[..3], "keys and values must agree in batch, heads and length")?;
        require(q[0] == k[0] && q[3] == k[3], "queries and keys must agree in batch and width")?;
        require(q[1].is_multiple_of(k[1]), "the query heads must be a multiple of the key heads")?;
        let scale = match options.scale {
            Some(scale) => scale,
            None => 1.0 / (fixed_length(self.lengths()[3]).max(1) as f64).sqrt(),
        };
        ensure!(scale.is_finite(), Domain, op, "queries {q:?}: the scale is {scale}");
        ensure!(options.window != Some(0), Domain, op, "queries {q:?}: a window of 0 holds no key");
        let checked =
            Attention { params: Params { causal: options.causal, scale }, halves: half_of_factor(self.dtype()) };
        let Some(mask) = mask else { return Ok((checked, None)) };

        let (given, dtype) = (mask.sizes(), mask.dtype());
        let fix = "make it Bool, true where a query attends, as with mask.cast(Dtype::Bool); a float mask is added \
                   to the scores";
        ensure!(dtype == Dtype::Bool || dtype.is_float(), Dtype, op, "the mask {given:?} is {dtype}; {fix}");
        if dtype.is_float() {
            self.expect_same_dtype(op, mask)?;
        }
        let scores = [q[0], q[1], q[2], k[2]];
        let fits = mask.layout().broadcast_to(&scores).is_some();
        ensure!(fits, Shape, op, "a mask of {given:?} does not broadcast to the scores, {scores:?}");
        let mut scores = self.lengths();
        scores[3] = keys.lengths()[2];
        Ok((checked, Some(mask.widened()?.broadcasted(&scores)?)))
    }
}
