//! Losses of scores along the last axis against one right class per row.

use gannet_base::Lengths;
#[cfg(feature = "any-gpu")]
use gannet_gpu as gpu;
use gannet_kernels::fused::class_loss::{self, Batch, Params, Total};
use gannet_kernels::{self as kernels, ArrayMut, ArrayRef};
use smallvec::smallvec;

use super::{Fused, Gradient, Reduce, apply_float, decomposed, positions, saved_operands, soft_labels};
use crate::apply::apply;
use crate::autograd::{Backward, Grad, Grads, Masking, refs};
use crate::kernel::Kernel;
use crate::op::{Effects, Op, Spec, Specs};
use crate::{Dtype, Result, Tensor};

/// The options of [`Tensor::cross_entropy_with`]. The default ignores no target and does not smooth.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
#[non_exhaustive]
pub struct CrossEntropyOptions {
    /// The target whose rows add nothing to the loss and do not count in its mean.
    pub ignore_index: Option<i64>,
    /// The share of each target, from 0 to 1, that is spread evenly over all the classes.
    pub label_smoothing: f64,
}

impl CrossEntropyOptions {
    /// Sets the target that is ignored.
    pub fn ignore_index(self, index: impl Into<Option<i64>>) -> Self {
        Self { ignore_index: index.into(), ..self }
    }

    /// Sets the share of each target that is spread over all the classes.
    pub fn label_smoothing(self, label_smoothing: f64) -> Self {
        Self { label_smoothing, ..self }
    }
}

/// A loss of scores, `I64` targets and, if given, a weight per row. Only the scores have a gradient.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct ClassLoss {
    pub(super) name: &'static str,
    /// Which loss.
    pub params: Params,
}

fn batch<'a>(inputs: &[ArrayRef<'a>]) -> Batch<'a> {
    Batch { scores: inputs[0], targets: inputs[1], weights: inputs.get(2).copied() }
}

impl ClassLoss {
    pub(super) fn cross_entropy(name: &'static str, reduce: Reduce) -> Self {
        let total = match reduce {
            Reduce::Mean => Total::Mean,
            Reduce::Sum => Total::Sum,
            Reduce::None => Total::None,
        };
        Self { name, params: Params { logits: true, ignored: None, smoothing: 0.0, total } }
    }

    #[cfg(feature = "any-gpu")]
    fn on_gpu(&self, inputs: &[gpu::Array]) -> gpu::ops::class_loss::ClassLoss {
        let scores = inputs[0];
        let targets = inputs[1];
        let weights = inputs.get(2).copied();
        gpu::ops::class_loss::ClassLoss { params: self.params, scores, targets, weights }
    }

    #[track_caller]
    fn checked(self, scores: &Tensor, target: &Tensor, weights: Option<&Tensor>) -> Result<Tensor> {
        scores.row_width(self.name)?;
        let target = self.checked_targets(scores.sizes(), target)?;
        let Some(weights) = weights else { return apply_float(self, &[scores, &target]) };
        scores.expect_operand(self.name, "the mask", weights, target.sizes())?;
        apply_float(self, &[scores, &target, &weights.detach()])
    }

    /// The targets as `I64`, for scores of `shape`.
    #[track_caller]
    pub(super) fn checked_targets(&self, shape: &[usize], target: &Tensor) -> Result<Tensor> {
        let op = self.name;
        let given = target.sizes();
        let dtype = target.dtype();
        let rows = &shape[..shape.len() - 1];
        ensure!(given == rows, Shape, op, "the classes of {shape:?} lie last, so targets are {rows:?}, not {given:?}");
        let whole = matches!(dtype, Dtype::I64 | Dtype::I32);
        ensure!(whole, Dtype, op, "the targets {given:?} are {dtype}, not class numbers in i64 or i32; use cast");
        target.cast(Dtype::I64)
    }

    /// The same with `options`, for an input of `shape`.
    pub(super) fn with_options(self, shape: &[usize], options: CrossEntropyOptions) -> Result<Self> {
        let smoothing = options.label_smoothing;
        let valid = (0.0..=1.0).contains(&smoothing);
        ensure!(valid, Domain, self.name, "{shape:?}: label_smoothing is {smoothing}, not from 0 to 1");
        Ok(Self { params: Params { ignored: options.ignore_index, smoothing, ..self.params }, ..self })
    }

    /// The weight of each row, which is 0 if the row is ignored.
    pub(super) fn weights(&self, dtype: Dtype, targets: &Tensor, given: Option<&Tensor>) -> Result<Tensor> {
        let device = targets.device();
        let weights =
            given.map_or_else(|| Tensor::splat(&targets.lengths(), 1.0, dtype, device), |w| Ok(w.detach()))?;
        let Some(ignored) = self.params.ignored else { return Ok(weights) };
        weights.mask_fill(&targets.eq(&Tensor::converted(self.name, ignored, Dtype::I64, device)?)?, 0.0)
    }

    /// The mask of the scores' gradient, if any of them may take no part.
    fn mask(&self, cx: &Backward) -> Result<Option<Tensor>> {
        let inputs = cx.inputs()?;
        let scores = &inputs[0];
        let targets = &inputs[1];
        let given = inputs.get(2);
        let reads_whole_rows = self.params.logits || self.params.smoothing != 0.0;
        if reads_whole_rows && given.is_none() && self.params.ignored.is_none() && cx.mask().is_none() {
            return Ok(None);
        }
        let weights = self.weights(scores.dtype(), targets, given)?;
        let counted = formula!("class_loss_backward", |weight, mask| mask.where_positive(weight.abs()));
        let rows = counted.apply(&[&weights, &cx.mask_or_ones(0)?], &[], scores.dtype())?.unsqueeze(-1)?;
        if reads_whole_rows {
            return rows.broadcasted(&scores.lengths()).map(Some);
        }
        rows.mask_fill(&self.other_classes(scores, targets)?, 0.0).map(Some)
    }

    /// Whether each of the scores is not that of its row's target.
    fn other_classes(&self, scores: &Tensor, targets: &Tensor) -> Result<Tensor> {
        positions(self.name, scores.lengths()[scores.rank() - 1], scores.device())?.ne(&targets.unsqueeze(-1)?)
    }

    fn definition(&self, scores: &Tensor, targets: &Tensor, given: Option<&Tensor>) -> Result<Tensor> {
        let Params { logits, smoothing, total, .. } = self.params;
        let mut weights = self.weights(scores.dtype(), targets, given)?;
        let skipped = weights.eq(&weights.splat_like(0.0)?)?;
        let scores = scores.mask_fill(&skipped.unsqueeze(-1)?, 0.0)?;
        let logs = if logits { scores.log_softmax(-1)? } else { scores };
        let others = self.other_classes(&logs, targets)?;
        let mut likelihoods = logs.mask_fill(&others, 0.0)?.sum(Some(&[-1]), false)?;
        if smoothing != 0.0 {
            let even = logs.mean(Some(&[-1]), false)?.mul_scalar(smoothing)?;
            likelihoods = likelihoods.mul_scalar(1.0 - smoothing)?.add(&even)?;
        }
        if total == Total::Mean {
            let sizes = weights.abs()?.sum(None, false)?;
            if given.is_none() {
                return likelihoods.mask_fill(&skipped, 0.0)?.sum(None, false)?.div(&sizes)?.neg();
            }
            weights = weights.div(&sizes)?.mask_fill(&skipped, 0.0)?;
        }
        let losses = likelihoods.mul(&weights)?.neg()?;
        if total == Total::None { Ok(losses) } else { losses.sum(None, false) }
    }
}

impl Op for ClassLoss {
    fn name(&self) -> &'static str {
        self.name
    }

    fn kernel(&self) -> Option<&dyn Kernel> {
        Some(self)
    }

    fn shape(&self, _: usize, inputs: &[Lengths]) -> Option<Lengths> {
        Some(if self.params.total == Total::None { inputs[1].clone() } else { Lengths::new() })
    }

    fn effects(&self) -> Effects {
        Effects::CanFail
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Option<Result<Vec<Tensor>>> {
        decomposed(|| self.definition(inputs[0], inputs[1], inputs.get(2).copied()))
    }

    fn masking(&self) -> Masking {
        Masking::Handles { needs_mask: false }
    }

    fn backward(&self, cx: &Backward) -> Result<Grads> {
        let operands = saved_operands(cx, 0)?;
        let gradient = apply(Gradient { of: *self, wanted: 1 }, &refs(&operands))?;
        let mask = if cx.wants_mask(0) { self.mask(cx)? } else { None };
        Ok(smallvec![Some(Grad::masked(gradient, mask))])
    }
}

// SAFETY: it promises nothing but to write its own outputs alone.
unsafe impl Kernel for ClassLoss {
    fn infer(&self, inputs: &[&Spec]) -> Result<Specs> {
        let shape = if self.params.total == Total::None { inputs[1].shape() } else { &[] };
        Spec::packed(self.name, shape, inputs[0].dtype)?.alone()
    }

    fn run(&self, inputs: &[ArrayRef], outputs: &mut [ArrayMut]) -> kernels::Result {
        class_loss::forward(self.params, batch(inputs), outputs[0].reborrow())
    }

    #[cfg(feature = "any-gpu")]
    fn run_on_gpu(&self, script: &mut gpu::Script, inputs: &[gpu::Array], outputs: &[gpu::Array]) -> gpu::Result {
        self.on_gpu(inputs).forward(script, outputs[0])
    }
}

// SAFETY: a row of scores is read before, or as, its gradient is written.
unsafe impl Fused for ClassLoss {
    const BACKWARD: &'static str = "class_loss_backward";

    fn run_backward(&self, grad: ArrayRef, saved: &[ArrayRef], _: u8, out: &mut [ArrayMut]) -> kernels::Result {
        class_loss::backward(self.params, grad, batch(saved), out[0].reborrow())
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
        self.on_gpu(saved).backward(script, grad, out[0])
    }

    fn backward_can_overwrite(_: u8, _: usize, input: usize) -> bool {
        input == 1
    }
}

impl Tensor {
    /// `-log_softmax(self)[target]`, for logits `[.., classes]` and `I64` or `I32` targets `[..]`. A target outside
    /// `0..classes` is an `Index` error. A float target of the logits' shape is soft labels: each class's probability.
    ///
    /// ```
    /// use gannet::{Dtype, Reduce, Tensor};
    /// let (logits, target) = (Tensor::zeros(&[2, 4], Dtype::F64)?, Tensor::from_vec([2], vec![0i64, 3])?);
    /// assert!((logits.cross_entropy(&target, Reduce::Mean)?.item::<f64>()? - 4f64.ln()).abs() < 1e-12);
    /// # Ok::<(), gannet::Error>(())
    /// ```
    #[track_caller]
    pub fn cross_entropy(&self, target: &Self, reduce: Reduce) -> Result<Self> {
        self.cross_entropy_as("cross_entropy", target, reduce, CrossEntropyOptions::default())
    }

    /// [`Self::cross_entropy`] with a target to ignore, or smoothed labels.
    #[track_caller]
    pub fn cross_entropy_with(&self, target: &Self, reduce: Reduce, options: CrossEntropyOptions) -> Result<Self> {
        self.cross_entropy_as("cross_entropy_with", target, reduce, options)
    }

    #[track_caller]
    fn cross_entropy_as(
        &self,
        op: &'static str,
        target: &Self,
        reduce: Reduce,
        options: CrossEntropyOptions,
    ) -> Result<Self> {
        let loss = ClassLoss::cross_entropy(op, reduce).with_options(self.sizes(), options)?;
        if soft_labels::are_given(self, target) {
            return soft_labels::cross_entropy(op, self, target, reduce, options).map_err(|error| error.in_op(op));
        }
        loss.checked(self, target, None)
    }

    /// `-self[target]`: [`Self::cross_entropy`] for scores that are log-probabilities already.
    #[track_caller]
    pub fn nll_loss(&self, target: &Self, reduce: Reduce) -> Result<Self> {
        let mut op = ClassLoss::cross_entropy("nll_loss", reduce);
        op.params.logits = false;
        op.checked(self, target, None)
    }

    /// `Σ mask · cross_entropy / Σ |mask|`, as one autodiff node. Weights may be negative; a row of weight 0 ignores
    /// its target, and all zeros give 0. `mask` has the logits' dtype and gets no gradient.
    #[track_caller]
    pub fn masked_ce(&self, targets: &Self, mask: &Self) -> Result<Self> {
        ClassLoss::cross_entropy("masked_ce", Reduce::Mean).checked(self, targets, Some(mask))
    }

    /// The log-probability of each of `actions` `[..]` under the logits `[.., classes]`.
    #[track_caller]
    pub fn categorical_log_prob(&self, actions: &Self) -> Result<Self> {
        ClassLoss::cross_entropy("categorical_log_prob", Reduce::None).checked(self, actions, None)?.neg()
    }
}
