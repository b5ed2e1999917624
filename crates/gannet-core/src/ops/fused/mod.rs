//! The fused ops of neural networks, and what they share: the backward op, and half floats.

mod attention;
mod block;
mod cached;
mod channel_norm;
mod class_loss;
mod ctc;
mod loss;
mod moments;
mod norm;
mod overflow;
mod projected_loss;
mod rope;
mod rope_scaling;
mod scan;
mod soft_labels;
mod softmax;
mod window;

use std::sync::Arc;

use gannet_base::Lengths;
#[cfg(feature = "any-gpu")]
use gannet_gpu as gpu;
use gannet_kernels::{self as kernels, ArrayMut, ArrayRef, Layout};
use smallvec::SmallVec;

pub use attention::{Attention, AttentionOptions};
pub use block::FusedBlock;
pub use cached::{CachedAttention, Reserve, WriteCache};
pub use channel_norm::{ChannelNormBackward, Normalised, channel_norm};
pub use class_loss::{ClassLoss, CrossEntropyOptions};
pub use gannet_kernels::fused::norm::shrink_factor;
pub use loss::{Reduce, SquaredError};
pub use norm::Norm;
pub use overflow::{channel_scale, norm_scale, shrunk_to_square};
pub(crate) use overflow::{shrink_by, shrink_for};
pub use projected_loss::loss_in_chunks;
pub use rope::{RopeOptions, Rotate};
pub use rope_scaling::{RopeScaling, rope_slowing};
pub use scan::{GatedScan, GatedScanBackward};
pub use softmax::{Softmax, SoftmaxBackward};

use super::count::positions;
use super::{bit_set, is_set};
use crate::apply::{apply, apply_multi, apply_shared};
use crate::autograd::{Backward, Grad, Grads, Masking, map_each, pull_back, refs};
use crate::kernel::Kernel;
use crate::op::{Effects, Op, Outputs, Spec, Specs};
use crate::storage::{allocate, array_mut};
use crate::{Dtype, Result, Tensor};

/// An op with a backward kernel, which [`Gradient`] runs.
///
/// # Safety
/// That of [`Kernel`], for the backward kernel.
pub unsafe trait Fused: Op + Kernel + Clone + PartialEq {
    /// The backward op's name.
    const BACKWARD: &'static str;
    /// How many of its own outputs the backward kernel reads.
    const OUTPUTS_READ: usize = 0;

    /// Writes the gradients of the inputs whose bits are set in `wanted`, in order. `saved` is the inputs, then the
    /// outputs that are read.
    fn run_backward(&self, grad: ArrayRef, saved: &[ArrayRef], wanted: u8, out: &mut [ArrayMut]) -> kernels::Result;

    /// [`Self::run_backward`] on a GPU, as [`Kernel::run_on_gpu`].
    #[cfg(feature = "any-gpu")]
    fn run_backward_on_gpu(
        &self,
        _script: &mut gpu::Script,
        _grad: gpu::Array,
        _saved: &[gpu::Array],
        _wanted: u8,
        _out: &[gpu::Array],
    ) -> gpu::Result {
        Err(gpu::Error::NoKernel)
    }

    /// The layout of an input's gradient.
    fn gradient_layout(input: &Layout) -> Layout {
        input.packed()
    }

    /// [`Kernel::can_write`] for the backward kernel.
    fn backward_can_write(_layout: &Layout) -> bool {
        false
    }

    /// [`Kernel::can_overwrite`] for the backward kernel, whose input 0 is the gradient that arrived.
    fn backward_can_overwrite(_wanted: u8, _output: usize, _input: usize) -> bool {
        false
    }
}

/// The backward op of a [`Fused`] one. It takes the first output's gradient and what was saved.
#[derive(Debug, Clone, PartialEq)]
pub struct Gradient<F> {
    /// The forward op.
    pub of: F,
    /// One bit for each of its inputs whose gradient is an output.
    pub wanted: u8,
}

fn wanted_bits(cx: &Backward) -> u8 {
    bit_set(cx.wanted().iter().copied())
}

impl<F: Fused> Gradient<F> {
    /// The forward op's [`Op::backward`].
    fn apply(self, cx: &Backward) -> Result<Grads> {
        let wanted = self.wanted;
        let saved = saved_operands(cx, F::OUTPUTS_READ)?;
        Ok(by_input(apply_multi(self, &saved.iter().collect::<SmallVec<[_; 8]>>())?, wanted))
    }
}

/// The outputs of a [`Gradient`], each at the place of its input among the `wanted`.
fn by_input(outputs: Outputs, wanted: u8) -> Grads {
    let mut outputs = outputs.into_iter();
    let inputs = (u8::BITS - wanted.leading_zeros()) as usize;
    (0..inputs).map(|input| if is_set(wanted, input) { outputs.next().map(Grad::Dense) } else { None }).collect()
}

/// The shape of an output of a [`Gradient`]: that of the input which it is for.
fn gradient_shape(wanted: u8, output: usize, inputs: &[Lengths]) -> Option<Lengths> {
    let saved = &inputs[1..];
    let input = (0..saved.len()).filter(|&input| is_set(wanted, input)).nth(output)?;
    Some(saved[input].clone())
}

/// The specs of the outputs of a [`Gradient`], each in the layout that `layout_for` gives for its input.
fn gradient_specs(wanted: u8, inputs: &[&Spec], layout_for: fn(&Layout) -> Layout) -> Specs {
    let saved = inputs[1..].iter().enumerate().filter(|&(index, _)| is_set(wanted, index));
    saved.map(|(_, input)| Spec::new(input.dtype, layout_for(&input.layout))).collect()
}

/// The inputs of a [`Gradient`]. The outputs are cut off, because its decomposition computes them again.
fn saved_operands(cx: &Backward, outputs: usize) -> Result<SmallVec<[Tensor; 4]>> {
    let mut operands = SmallVec::new();
    operands.push(cx.grad()?);
    for input in 0..cx.wanted().len() {
        operands.push(cx.input(input)?);
    }
    for output in 0..outputs {
        operands.push(cx.output(output)?.detach());
    }
    Ok(operands)
}

impl<F: Fused> Op for Gradient<F> {
    fn name(&self) -> &'static str {
        F::BACKWARD
    }

    fn kernel(&self) -> Option<&dyn Kernel> {
        Some(self)
    }

    fn shape(&self, output: usize, inputs: &[Lengths]) -> Option<Lengths> {
        gradient_shape(self.wanted, output, inputs)
    }

    fn effects(&self) -> Effects {
        self.of.effects()
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Option<Result<Vec<Tensor>>> {
        Some(pulled_back(&self.of, inputs[0], &inputs[1..inputs.len() - F::OUTPUTS_READ], self.wanted))
    }
}

// SAFETY: it passes on the promises of `Fused`.
unsafe impl<F: Fused> Kernel for Gradient<F> {
    fn can_write(&self, layout: &Layout) -> bool {
        F::backward_can_write(layout)
    }

    fn relayout(&self, index: usize, input: &Layout) -> Option<Layout> {
        self.of.relayout(index.saturating_sub(1), input)
    }

    fn half_factor(&self, index: usize) -> Option<Dtype> {
        self.of.half_factor(index.saturating_sub(1))
    }

    fn infer(&self, inputs: &[&Spec]) -> Result<Specs> {
        Ok(gradient_specs(self.wanted, inputs, F::gradient_layout))
    }

    fn run(&self, inputs: &[ArrayRef], outputs: &mut [ArrayMut]) -> kernels::Result {
        self.of.run_backward(inputs[0], &inputs[1..], self.wanted, outputs)
    }

    #[cfg(feature = "any-gpu")]
    fn run_on_gpu(&self, script: &mut gpu::Script, inputs: &[gpu::Array], outputs: &[gpu::Array]) -> gpu::Result {
        self.of.run_backward_on_gpu(script, inputs[0], &inputs[1..], self.wanted, outputs)
    }

    fn can_overwrite(&self, output: usize, input: usize) -> bool {
        F::backward_can_overwrite(self.wanted, output, input)
    }
}

/// The gradients of `op`'s decomposition for the inputs in `wanted`.
fn pulled_back(op: &dyn Op, grad: &Tensor, inputs: &[&Tensor], wanted: u8) -> Result<Vec<Tensor>> {
    let wanted: Vec<_> = (0..inputs.len()).map(|input| is_set(wanted, input)).collect();
    let decompose = |inputs: &[&Tensor]| op.decompose(inputs).expect("a fused op has a decomposition");
    let grads = pull_back(inputs, &wanted, &[Some(grad.clone())], &decompose)?;
    let mut dense = Vec::new();
    for (index, grad) in grads.into_iter().enumerate().filter(|&(index, _)| wanted[index]) {
        dense.push(grad.map_or_else(|| inputs[index].splat_like(0.0), Ok)?);
    }
    Ok(dense)
}

/// An op on half floats, as one autodiff node: it computes in `f32` and rounds its first output once.
#[derive(Debug)]
struct InF32(Arc<dyn Op>);

impl PartialEq for InF32 {
    fn eq(&self, other: &Self) -> bool {
        self.0.same_as(&*other.0)
    }
}

impl Op for InF32 {
    fn name(&self) -> &'static str {
        self.0.name()
    }

    fn masking(&self) -> Masking {
        match self.0.masking() {
            Masking::Ends => Masking::Ends,
            _ => Masking::Handles { needs_mask: true },
        }
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Option<Result<Vec<Tensor>>> {
        decomposed(|| {
            let wide = map_each(inputs, &Tensor::widened)?;
            apply_shared(self.0.clone(), &refs(&wide))?[0].cast(inputs[0].dtype())
        })
    }
}

/// Applies an op whose kernel has no half form, and returns its first output in the first input's dtype.
#[inline]
#[track_caller]
fn apply_float(op: impl Op, inputs: &[&Tensor]) -> Result<Tensor> {
    match inputs[0].dtype() {
        Dtype::F32 | Dtype::F64 => apply(op, inputs),
        _ => apply(InF32(Arc::new(op)), inputs),
    }
}

/// The result of [`Op::decompose`] for an op with one output.
fn decomposed(output: impl FnOnce() -> Result<Tensor>) -> Option<Result<Vec<Tensor>>> {
    Some(output().map(|output| vec![output]))
}

/// The `F64` vector of `value(0)`, `value(1)` and so on.
fn tabulate(op: &'static str, len: usize, value: impl Fn(usize) -> f64) -> Result<Tensor> {
    let mut table = allocate(op, &Spec::packed(op, &[len], Dtype::F64)?)?;
    array_mut(op, &mut table)?.into_slice().iter_mut().enumerate().for_each(|(index, slot)| *slot = value(index));
    Ok(table)
}

impl Tensor {
    /// The length of the last axis of a float tensor, or `op`'s error.
    #[inline]
    fn row_width(&self, op: &'static str) -> Result<usize> {
        self.expect_float(op)?;
        self.sizes().last().copied().ok_or_else(|| error!(Shape, op, "it works along the last axis, but [] has none"))
    }

    /// The width of a float `[batch, time, width]` tensor, or `op`'s error.
    fn sequence_width(&self, op: &'static str) -> Result<usize> {
        ensure!(self.rank() == 3, Shape, op, "{:?} is not [batch, time, width]", self.sizes());
        self.row_width(op)
    }

    /// Fails as `op` unless `other`, which plays `role`, has this tensor's dtype and the given shape.
    #[inline]
    fn expect_operand(&self, op: &'static str, role: &str, other: &Self, shape: &[usize]) -> Result<()> {
        let (own, given) = (self.sizes(), other.sizes());
        ensure!(given == shape, Shape, op, "for an input of {own:?}, {role} must be {shape:?}, not {given:?}");
        self.expect_same_dtype(op, other)
    }
}

#[cfg(test)]
mod tests;
