//! Moving elements around an axis.

use gannet_base::{Length, Lengths};
use gannet_kernels::copy::{Rotation, rotate};
use gannet_kernels::{self as kernels, ArrayMut, ArrayRef, Layout};

use super::complex::on_pairs;
use crate::apply::apply;
use crate::autograd::{Backward, Grads, Masking};
use crate::ir::Batch;
use crate::kernel::Kernel;
use crate::op::{Effects, Op, Outputs, Slot, Spec, Specs};
use crate::{Result, Tensor, axis};

/// The op of [`Tensor::roll`]. A plan lets the elementwise ops that follow read its input instead.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Roll {
    axis: usize,
    shift: isize,
}

impl Roll {
    /// What it does to the memory of a contiguous input that is not empty.
    pub fn rotation(&self, input: &Layout) -> Rotation {
        let len = input.shape()[self.axis];
        let inner = if len == 1 { 1 } else { input.strides()[self.axis].unsigned_abs() };
        let moved = self.shift.rem_euclid(len as isize) as usize;
        Rotation { period: len * inner, first: (len - moved) % len * inner }
    }

    fn definition(&self, x: &Tensor) -> Result<Tensor> {
        let len = x.lengths()[self.axis];
        let shift = Length::number(self.shift);
        let moved = if len.is_open() {
            shift - shift / len.max(Length::ONE) * len
        } else {
            Length::number(self.shift.checked_rem_euclid(len.signed_example()).unwrap_or(0))
        };
        let last = x.stepped(self.axis, len - moved, moved, 1)?;
        Tensor::cat(&[&last, &x.stepped(self.axis, Length::ZERO, len - moved, 1)?], self.axis as isize)
    }
}

impl Op for Roll {
    fn name(&self) -> &'static str {
        "roll"
    }

    fn kernel(&self) -> Option<&dyn Kernel> {
        Some(self)
    }

    fn shape(&self, _: usize, inputs: &[Lengths]) -> Option<Lengths> {
        Some(inputs[0].clone())
    }

    fn effects(&self) -> Effects {
        Effects::None
    }

    fn on_complex(&self, inputs: &[&Tensor]) -> Option<Result<Tensor>> {
        Some(on_pairs(*self, inputs))
    }

    fn batch(&self, batch: &Batch) -> Option<Result<Outputs>> {
        Some(batch.on_inputs(Self { axis: self.axis + 1, ..*self }))
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Option<Result<Vec<Tensor>>> {
        Some(self.definition(inputs[0]).map(|rolled| vec![rolled]))
    }

    fn saves(&self, _: Slot, _: &[bool]) -> bool {
        false
    }

    fn masking(&self) -> Masking {
        Masking::Passes
    }

    fn backward(&self, cx: &Backward) -> Result<Grads> {
        cx.each(|_| apply(Self { shift: -self.shift, ..*self }, &[&cx.grad()?]))
    }
}

// SAFETY: it promises nothing but to write its own outputs alone.
unsafe impl Kernel for Roll {
    fn infer(&self, inputs: &[&Spec]) -> Result<Specs> {
        Spec::new(inputs[0].dtype, inputs[0].layout.packed()).alone()
    }

    fn run(&self, inputs: &[ArrayRef], outputs: &mut [ArrayMut]) -> kernels::Result {
        rotate(inputs[0], self.rotation(inputs[0].layout()), outputs[0].reborrow());
        Ok(())
    }
}

impl Tensor {
    /// A copy with the elements moved `shift` places along `axis`; those that leave one end enter at the other.
    #[track_caller]
    pub fn roll(&self, axis: isize, shift: isize) -> Result<Self> {
        let op = Roll { axis: axis::axis("roll", self.sizes(), axis)?, shift };
        // The parts need no packed copy first, and no shift has to be negated for them.
        let suits_kernel = self.is_contiguous() && self.device().is_cpu() && shift != isize::MIN;
        let rolled = if suits_kernel { apply(op, &[self]) } else { op.definition(self) };
        rolled.map_err(|error| error.in_op("roll"))
    }
}
