//! Softmax and what is built on it alone.

use gannet_base::Lengths;
#[cfg(feature = "any-gpu")]
use gannet_gpu as gpu;
use gannet_kernels::fused::softmax;
use gannet_kernels::math::Function::Exp;
use gannet_kernels::reduce::Fold;
use gannet_kernels::{self as kernels, ArrayMut, ArrayRef, Dims, Layout};

use super::decomposed;
use crate::apply::apply;
use crate::autograd::{Backward, Grads};
use crate::ir::Batch;
use crate::kernel::Kernel;
use crate::op::{Op, Outputs, Slot, Spec, Specs};
use crate::{Result, Tensor, axis};

/// The softmax along an axis of an `F32` or `F64` tensor.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Softmax {
    /// The axis whose probabilities add up to 1.
    pub axis: usize,
    /// Whether their logarithms are the result.
    pub logarithm: bool,
}

/// A [`Softmax`] along an axis whose elements lie far apart, in passes that follow the memory instead of turning it
/// round.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
struct StridedSoftmax(Softmax);

/// From this many elements between neighbours on the axis, those passes fill vectors.
const LEAST_STRIDE: isize = 32;

/// The gradient of a [`Softmax`], from its result's gradient and its result.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct SoftmaxBackward(pub Softmax);

impl Softmax {
    /// The kernel's layout: row-major, but with the axis innermost.
    fn layout(&self, shape: &[usize]) -> Layout {
        let layout = if self.axis + 1 == shape.len() {
            Layout::contiguous(shape)
        } else {
            Layout::ordered(shape, &self.order(shape.len()))
        };
        layout.expect("it is the input's shape")
    }

    /// The axes of a tensor of `rank`, with its own last.
    fn order(&self, rank: usize) -> Dims {
        (0..rank).filter(|&axis| axis != self.axis).chain([self.axis]).collect()
    }

    /// The gradient of the result, as far as it is passed on.
    fn arrived(&self, cx: &Backward) -> Result<Tensor> {
        let grad = cx.grad()?;
        if self.logarithm {
            return Ok(grad);
        }
        // A masked logit passes nothing on, even of an infinite gradient. One that merely underflowed does.
        let unmasked = formula!("softmax_backward", |g, x| x.eq(f64::NEG_INFINITY).select(0.0, g));
        unmasked.apply(&[&grad, &cx.input(0)?.detach()], &[], grad.dtype())
    }

    fn sum(&self, x: &Tensor) -> Result<Tensor> {
        x.folded(Fold::Sum, 1 << self.axis, true)
    }
}

impl Op for Softmax {
    fn name(&self) -> &'static str {
        if self.logarithm { "log_softmax" } else { "softmax" }
    }

    fn kernel(&self) -> Option<&dyn Kernel> {
        Some(self)
    }

    fn shape(&self, _: usize, inputs: &[Lengths]) -> Option<Lengths> {
        Some(inputs[0].clone())
    }

    fn batch(&self, batch: &Batch) -> Option<Result<Outputs>> {
        Some(batch.on_inputs(Self { axis: self.axis + 1, ..*self }))
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Option<Result<Vec<Tensor>>> {
        decomposed(|| {
            let shifted = inputs[0].sub(&inputs[0].detach().folded(Fold::Max, 1 << self.axis, true)?)?;
            let terms = shifted.exp()?;
            if self.logarithm { shifted.sub(&self.sum(&terms)?.log()?) } else { terms.div(&self.sum(&terms)?) }
        })
    }

    fn saves(&self, slot: Slot, _: &[bool]) -> bool {
        slot == Slot::Output(0) || !self.logarithm
    }

    fn backward(&self, cx: &Backward) -> Result<Grads> {
        cx.each(|_| apply(SoftmaxBackward(*self), &[&self.arrived(cx)?, &cx.output(0)?]))
    }
}

impl Op for StridedSoftmax {
    fn name(&self) -> &'static str {
        self.0.name()
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Option<Result<Vec<Tensor>>> {
        let x = inputs[0];
        let dtype = inputs[0].dtype();
        decomposed(|| {
            let largest = x.detach().folded(Fold::Max, 1 << self.0.axis, true)?;
            let terms = formula!("softmax", |x, largest| (x - largest).call(Exp)).apply(&[x, &largest], &[], dtype)?;
            let total = self.0.sum(&terms)?;
            if !self.0.logarithm {
                return terms.mul(&total.reciprocal()?);
            }
            let formula = formula!("log_softmax", |x, largest, log| x - largest - log);
            formula.apply(&[x, &largest, &total.log()?], &[], dtype)
        })
    }

    fn saves(&self, slot: Slot, tracked: &[bool]) -> bool {
        self.0.saves(slot, tracked)
    }

    fn backward(&self, cx: &Backward) -> Result<Grads> {
        cx.each(|_| SoftmaxBackward(self.0).definition(&self.0.arrived(cx)?, &cx.output(0)?))
    }
}

// SAFETY: a row is read before, or as, it is written.
unsafe impl Kernel for Softmax {
    fn relayout(&self, _: usize, input: &Layout) -> Option<Layout> {
        let is_last = self.axis + 1 == input.rank();
        let ready =
            if is_last { input.is_contiguous() } else { input.permute(&self.order(input.rank())).is_contiguous() };
        (!ready).then(|| self.layout(input.shape()))
    }

    fn infer(&self, inputs: &[&Spec]) -> Result<Specs> {
        Spec::new(inputs[0].dtype, self.layout(inputs[0].shape())).alone()
    }

    fn run(&self, inputs: &[ArrayRef], outputs: &mut [ArrayMut]) -> kernels::Result {
        softmax::forward(self.logarithm, inputs[0], inputs[0].shape()[self.axis], outputs[0].reborrow());
        Ok(())
    }

    #[cfg(feature = "any-gpu")]
    fn run_on_gpu(&self, script: &mut gpu::Script, inputs: &[gpu::Array], outputs: &[gpu::Array]) -> gpu::Result {
        gpu::ops::softmax::forward(script, self.logarithm, inputs[0], inputs[0].shape()[self.axis], outputs[0])
    }

    fn can_overwrite(&self, _: usize, _: usize) -> bool {
        true
    }
}

impl SoftmaxBackward {
    fn definition(&self, g: &Tensor, y: &Tensor) -> Result<Tensor> {
        if self.0.logarithm {
            let formula = formula!("log_softmax_backward", |g, y, total| g - total.chain(y.call(Exp)));
            return formula.apply(&[g, y, &self.0.sum(g)?], &[], g.dtype());
        }
        let formula = formula!("softmax_backward", |g, y, mean| (g - mean) * y);
        formula.apply(&[g, y, &self.0.sum(&y.mul(g)?)?], &[], g.dtype())
    }
}

impl Op for SoftmaxBackward {
    fn name(&self) -> &'static str {
        if self.0.logarithm { "log_softmax_backward" } else { "softmax_backward" }
    }

    fn kernel(&self) -> Option<&dyn Kernel> {
        Some(self)
    }

    fn shape(&self, _: usize, inputs: &[Lengths]) -> Option<Lengths> {
        Some(inputs[0].clone())
    }

    fn batch(&self, batch: &Batch) -> Option<Result<Outputs>> {
        Some(batch.on_repeated(Self(Softmax { axis: self.0.axis + 1, ..self.0 })))
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Option<Result<Vec<Tensor>>> {
        decomposed(|| self.definition(inputs[0], inputs[1]))
    }
}

// SAFETY: a row is read before, or as, it is written.
unsafe impl Kernel for SoftmaxBackward {
    fn relayout(&self, index: usize, input: &Layout) -> Option<Layout> {
        self.0.relayout(index, input)
    }

    fn infer(&self, inputs: &[&Spec]) -> Result<Specs> {
        self.0.infer(inputs)
    }

    fn run(&self, inputs: &[ArrayRef], outputs: &mut [ArrayMut]) -> kernels::Result {
        let width = inputs[0].shape()[self.0.axis];
        softmax::backward(self.0.logarithm, inputs[0], inputs[1], width, outputs[0].reborrow());
        Ok(())
    }

    #[cfg(feature = "any-gpu")]
    fn run_on_gpu(&self, script: &mut gpu::Script, inputs: &[gpu::Array], outputs: &[gpu::Array]) -> gpu::Result {
        let width = inputs[0].shape()[self.0.axis];
        gpu::ops::softmax::backward(script, self.0.logarithm, [inputs[0], inputs[1]], width, outputs[0])
    }

    fn can_overwrite(&self, _: usize, _: usize) -> bool {
        true
    }
}

impl Tensor {
    /// `exp(self)` over its sum along `axis`, without overflow. An element of -∞ gets 0, unless all are.
    ///
    /// ```
    /// let logits = gannet::Tensor::from_vec([3], vec![1000.0f32, 1000.0, f32::NEG_INFINITY])?;
    /// assert_eq!(logits.softmax(-1)?.to_vec::<f32>()?, [0.5, 0.5, 0.0]);
    /// # Ok::<(), gannet::Error>(())
    /// ```
    #[track_caller]
    pub fn softmax(&self, axis: isize) -> Result<Self> {
        self.wide_softmax("softmax", axis, false)?.cast(self.dtype())
    }

    /// The logarithm of [`Self::softmax`], without underflow.
    #[track_caller]
    pub fn log_softmax(&self, axis: isize) -> Result<Self> {
        self.wide_softmax("log_softmax", axis, true)?.cast(self.dtype())
    }

    /// The entropy of the distribution whose logits lie along the last axis. A logit of -∞ adds nothing.
    #[track_caller]
    pub fn categorical_entropy(&self) -> Result<Self> {
        let logs = self.wide_softmax("categorical_entropy", -1, true)?;
        let terms = formula!("categorical_entropy", |log| log.eq(f64::NEG_INFINITY).select(0.0, -log * log.call(Exp)));
        terms.apply(&[&logs], &[], logs.dtype())?.sum(Some(&[-1]), false)?.cast(self.dtype())
    }

    #[track_caller]
    fn wide_softmax(&self, op: &'static str, axis: isize, logarithm: bool) -> Result<Self> {
        self.expect_float(op)?;
        let op = Softmax { axis: axis::axis(op, self.sizes(), axis)?, logarithm };
        let x = self.widened()?;
        let is_strided =
            x.layout().is_dense() && x.layout().strides()[op.axis] >= LEAST_STRIDE && x.sizes()[op.axis] > 1;
        if is_strided && x.device().is_cpu() && !x.is_empty() {
            apply(StridedSoftmax(op), &[&x])
        } else {
            apply(op, &[&x])
        }
    }
}
