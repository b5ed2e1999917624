//! The ops that move single elements.

use std::sync::Arc;

use gannet_base::{Length, Lengths};
#[cfg(feature = "any-gpu")]
use gannet_gpu as gpu;
use gannet_kernels::{self as kernels, ArrayMut, ArrayRef, Layout};

use crate::apply::apply;
use crate::autograd::{Backward, Grads, Masking};
use crate::ir::Batch;
use crate::kernel::Kernel;
use crate::op::{Effects, Op, Outputs, Slot, Spec, Specs};
use crate::ops::complex::apply_to_pairs;
use crate::ops::count::positions;
use crate::{Dtype, Result, Tensor};

/// The elements of the first input at the positions along `axis` that the second, an `I64` tensor, holds.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Gather {
    pub(super) name: &'static str,
    /// The axis that is indexed.
    pub axis: usize,
}

impl Op for Gather {
    fn name(&self) -> &'static str {
        self.name
    }

    fn kernel(&self) -> Option<&dyn Kernel> {
        Some(self)
    }

    fn shape(&self, _: usize, inputs: &[Lengths]) -> Option<Lengths> {
        Some(inputs[1].clone())
    }

    fn effects(&self) -> Effects {
        Effects::CanFail
    }

    fn on_complex(&self, inputs: &[&Tensor]) -> Option<Result<Tensor>> {
        Some(on_indexed_pairs(Arc::new(*self), inputs))
    }

    fn batch(&self, batch: &Batch) -> Option<Result<Outputs>> {
        Some(batch.on_repeated(Self { axis: self.axis + 1, ..*self }))
    }

    fn saves(&self, slot: Slot, _: &[bool]) -> bool {
        slot == Slot::Input(1)
    }

    fn masking(&self) -> Masking {
        Masking::Selects
    }

    fn backward(&self, cx: &Backward) -> Result<Grads> {
        let grad = cx.grad()?;
        let index = cx.input(1)?;
        let zeros = grad.new_splat(&cx.spec(0).lengths(), 0.0)?;
        cx.each(|_| zeros.scatter_added("scatter_add", self.axis, &index, &grad))
    }
}

// SAFETY: it promises nothing but to write its own outputs alone.
unsafe impl Kernel for Gather {
    fn relayout(&self, _: usize, _: &Layout) -> Option<Layout> {
        None
    }

    fn infer(&self, inputs: &[&Spec]) -> Result<Specs> {
        Spec::new(inputs[0].dtype, inputs[1].layout.packed()).alone()
    }

    fn run(&self, inputs: &[ArrayRef], outputs: &mut [ArrayMut]) -> kernels::Result {
        kernels::index::gather(inputs[0], self.axis, inputs[1], outputs[0].reborrow())
    }

    #[cfg(feature = "any-gpu")]
    fn run_on_gpu(&self, script: &mut gpu::Script, inputs: &[gpu::Array], outputs: &[gpu::Array]) -> gpu::Result {
        gpu::ops::index::gather(script, inputs[0], self.axis, inputs[1], outputs[0])
    }
}

/// The reverse of [`Gather`]: the first input with each element of the third at its position in the second.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Scatter {
    pub(super) name: &'static str,
    /// The axis that is indexed.
    pub axis: usize,
    /// Whether elements are added. Then the first input and the third are both `I64`, `F32` or `F64`.
    pub add: bool,
}

impl Op for Scatter {
    fn name(&self) -> &'static str {
        self.name
    }

    fn kernel(&self) -> Option<&dyn Kernel> {
        Some(self)
    }

    fn shape(&self, _: usize, inputs: &[Lengths]) -> Option<Lengths> {
        Some(inputs[0].clone())
    }

    fn effects(&self) -> Effects {
        Effects::CanFail
    }

    fn on_complex(&self, inputs: &[&Tensor]) -> Option<Result<Tensor>> {
        Some(on_indexed_pairs(Arc::new(*self), inputs))
    }

    fn batch(&self, batch: &Batch) -> Option<Result<Outputs>> {
        Some(batch.on_repeated(Self { axis: self.axis + 1, ..*self }))
    }

    fn saves(&self, slot: Slot, _: &[bool]) -> bool {
        slot == Slot::Input(1)
    }

    fn masking(&self) -> Masking {
        if self.add { Masking::Passes } else { Masking::Selects }
    }

    fn backward(&self, cx: &Backward) -> Result<Grads> {
        let grad = cx.grad()?;
        let index = cx.input(1)?;
        let axis = self.axis;
        cx.each(|input| match (input, self.add) {
            (0, true) => Ok(grad.clone()),
            (0, false) => apply(*self, &[&grad, &index, &grad.new_splat(&index.lengths(), 0.0)?]),
            (_, true) => grad.cast(cx.spec(2).dtype)?.gathered("gather", axis, &index),
            _ => grad.gathered("gather", axis, &index)?.mask_fill(&overwritten(&grad.lengths(), axis, &index)?, 0.0),
        })
    }
}

// SAFETY: the first input is only copied to the output, which is skipped if they are one.
unsafe impl Kernel for Scatter {
    fn can_overwrite(&self, _: usize, input: usize) -> bool {
        input == 0
    }

    fn relayout(&self, _: usize, _: &Layout) -> Option<Layout> {
        None
    }

    fn infer(&self, inputs: &[&Spec]) -> Result<Specs> {
        Spec::new(inputs[0].dtype, inputs[0].layout.packed()).alone()
    }

    fn run(&self, inputs: &[ArrayRef], outputs: &mut [ArrayMut]) -> kernels::Result {
        kernels::index::scatter(self.add, [inputs[0], inputs[1], inputs[2]], self.axis, outputs[0].reborrow())
    }

    #[cfg(feature = "any-gpu")]
    fn run_on_gpu(&self, script: &mut gpu::Script, inputs: &[gpu::Array], outputs: &[gpu::Array]) -> gpu::Result {
        gpu::ops::index::scatter(script, self.add, [inputs[0], inputs[1], inputs[2]], self.axis, outputs[0])
    }
}

/// [`apply_to_pairs`] for an op whose second input has an index for each element, and so needs one for each part.
fn on_indexed_pairs(op: Arc<dyn Op>, inputs: &[&Tensor]) -> Result<Tensor> {
    let index = inputs[1].unsqueeze(-1)?.broadcasted(&[&inputs[1].lengths()[..], &[2.into()]].concat())?;
    apply_to_pairs(op, &[&[inputs[0], &index], &inputs[2..]].concat())
}

/// The indices of the true elements of a mask, once it is known how many there are.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct TrueIndices {
    pub(super) name: &'static str,
    pub(super) count: usize,
}

impl Op for TrueIndices {
    fn name(&self) -> &'static str {
        self.name
    }

    fn kernel(&self) -> Option<&dyn Kernel> {
        Some(self)
    }

    fn effects(&self) -> Effects {
        Effects::CanFail
    }
}

// SAFETY: it promises nothing but to write its own outputs alone.
unsafe impl Kernel for TrueIndices {
    fn infer(&self, inputs: &[&Spec]) -> Result<Specs> {
        Spec::packed(self.name, &[self.count, inputs[0].layout.rank()], Dtype::I64)?.alone()
    }

    fn run(&self, inputs: &[ArrayRef], outputs: &mut [ArrayMut]) -> kernels::Result {
        let counts = kernels::index::count_true(inputs[0])?;
        if counts[counts.len() - 1] != self.count {
            return Err(kernels::Error::Domain("the number of true elements is not the one that was traced"));
        }
        kernels::index::nonzero(inputs[0], &counts, outputs[0].reborrow())
    }

    #[cfg(feature = "any-gpu")]
    fn run_on_gpu(&self, script: &mut gpu::Script, inputs: &[gpu::Array], outputs: &[gpu::Array]) -> gpu::Result {
        gpu::ops::index::nonzero(script, inputs[0], outputs[0])
    }
}

/// Whether each element that `index` scatters into `shape` gives way to a later one.
pub(super) fn overwritten(shape: &[Length], axis: usize, index: &Tensor) -> Result<Tensor> {
    if index.is_empty() {
        return index.cast(Dtype::Bool);
    }
    let turns = positions("scatter", index.lengths()[axis], index.device())?.along(axis, shape.len())?;
    let zeros = Tensor::splat(shape, 0.0, Dtype::I64, index.device())?;
    let last_turns = zeros.scatter(axis as isize, index, &turns.broadcasted(&index.lengths())?)?;
    last_turns.gather(axis as isize, index)?.ne(&turns)
}
