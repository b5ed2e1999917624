//! The ops that move whole slices along an axis.

use std::sync::Arc;

use gannet_base::length::product;
use gannet_base::{Length, Lengths};
#[cfg(feature = "any-gpu")]
use gannet_gpu as gpu;
use gannet_kernels::{self as kernels, ArrayMut, ArrayRef, Dims, Layout};
use smallvec::smallvec;

use crate::apply::{apply, apply_shared};
use crate::autograd::{Backward, Grad, Grads, Masking};
use crate::ir::Batch;
use crate::kernel::Kernel;
use crate::op::{Effects, Op, Outputs, Slot, Spec, Specs};
use crate::ops::complex::on_pairs;
use crate::{Dtype, Result, Tensor, axis, ir};

use super::check_reachable;
use super::elements::overwritten;

/// The slices of the first input that the second, an `I64` tensor, names. Its axes take the place of `axis`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct IndexSelect {
    pub(super) name: &'static str,
    /// The axis that is indexed.
    pub axis: usize,
    /// Whether negative indices count from the end; if not, they are errors.
    pub wraps: bool,
}

impl IndexSelect {
    fn for_each(&self, batch: &Batch) -> Result<Tensor> {
        if !batch.mapped[0] {
            return ir::with_axis_first(&apply(*self, batch.inputs)?, self.axis as isize);
        }
        let table = batch.inputs[0];
        let index = batch.inputs[1];
        let axis = self.axis + 1;
        if !batch.mapped[1] {
            return apply(Self { axis, ..*self }, batch.inputs);
        }
        let mut picked = table.lengths();
        let mut along = Lengths::from_elem(Length::ONE, table.rank());
        picked[axis] = product(&batch.example_shape(1));
        (along[0], along[axis]) = (batch.size, picked[axis]);
        let found = table.gathered(self.name, axis, &index.reshaped(&along)?.broadcasted(&picked)?)?;
        found.reshaped(&batch.with_examples(&self.selected(&batch.example_shape(0), &batch.example_shape(1)))?)
    }

    fn selected(&self, table: &[Length], index: &[Length]) -> Lengths {
        Lengths::from_slice(&[&table[..self.axis], index, &table[self.axis + 1..]].concat())
    }
}

impl Op for IndexSelect {
    fn name(&self) -> &'static str {
        self.name
    }

    fn kernel(&self) -> Option<&dyn Kernel> {
        Some(self)
    }

    fn shape(&self, _: usize, inputs: &[Lengths]) -> Option<Lengths> {
        Some(self.selected(&inputs[0], &inputs[1]))
    }

    fn effects(&self) -> Effects {
        Effects::CanFail
    }

    fn on_complex(&self, inputs: &[&Tensor]) -> Option<Result<Tensor>> {
        Some(on_pairs(*self, inputs))
    }

    fn batch(&self, batch: &Batch) -> Option<Result<Outputs>> {
        // A gather would count negative indices from the end.
        (self.wraps || batch.mapped.contains(&false)).then(|| Ok(smallvec![self.for_each(batch)?]))
    }

    fn saves(&self, slot: Slot, _: &[bool]) -> bool {
        slot == Slot::Input(1)
    }

    fn masking(&self) -> Masking {
        Masking::Selects
    }

    fn backward(&self, cx: &Backward) -> Result<Grads> {
        let index = cx.input(1)?;
        let mut shape = cx.spec(0).lengths();
        shape[self.axis] = product(&index.lengths());
        cx.each(|_| {
            Ok(Grad::Indexed { axis: self.axis, index: index.flatten()?, source: cx.grad()?.reshaped(&shape)? })
        })
    }
}

// SAFETY: it promises nothing but to write its own outputs alone.
unsafe impl Kernel for IndexSelect {
    fn relayout(&self, _: usize, _: &Layout) -> Option<Layout> {
        None
    }

    fn infer(&self, inputs: &[&Spec]) -> Result<Specs> {
        let mut shape = Dims::from_slice(inputs[0].shape());
        shape.remove(self.axis);
        shape.insert_from_slice(self.axis, inputs[1].shape());
        Spec::packed(self.name, &shape, inputs[0].dtype)?.alone()
    }

    fn run(&self, inputs: &[ArrayRef], outputs: &mut [ArrayMut]) -> kernels::Result {
        kernels::index::select_slices(inputs[0], self.axis, inputs[1], self.wraps, outputs[0].reborrow())
    }

    #[cfg(feature = "any-gpu")]
    fn run_on_gpu(&self, script: &mut gpu::Script, inputs: &[gpu::Array], outputs: &[gpu::Array]) -> gpu::Result {
        gpu::ops::index::select(script, inputs[0], self.axis, inputs[1], self.wraps, outputs[0])
    }
}

/// The first input with each slice of the third at its position in the second, a 1-D `I64` tensor.
///
/// It can overwrite its first input, so through `update_vars` it costs only the slices written. That update leaves
/// the slot as it was if a position is out of range.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct IndexCopy {
    /// The axis that is indexed.
    pub axis: usize,
}

impl Op for IndexCopy {
    fn name(&self) -> &'static str {
        "index_copy"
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
        Some(on_pairs(*self, inputs))
    }

    fn batch(&self, batch: &Batch) -> Option<Result<Outputs>> {
        with_shared_index(Arc::new(Self { axis: self.axis + 1 }), batch)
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
        let axis = self.axis;
        let mut shape = grad.lengths();
        let len = std::mem::replace(&mut shape[axis], index.lengths()[0]);
        cx.each(|input| match input {
            0 => apply(*self, &[&grad, &index, &grad.new_splat(&shape, 0.0)?]),
            _ if grad.is_empty() => grad.new_splat(&shape, 0.0),
            _ => {
                let overwritten = overwritten(&[len], 0, &index)?.along(axis, grad.rank())?;
                grad.index_select(axis as isize, &index)?.mask_fill(&overwritten, 0.0)
            }
        })
    }
}

// SAFETY: the first input is only copied to the output, which is skipped if they are one.
unsafe impl Kernel for IndexCopy {
    fn relayout(&self, _: usize, _: &Layout) -> Option<Layout> {
        None
    }

    fn infer(&self, inputs: &[&Spec]) -> Result<Specs> {
        // No method has checked the inputs of an update.
        check_slices(self.name(), self.axis, [inputs[0], inputs[1], inputs[2]])?;
        let Spec { dtype, layout, .. } = *inputs[0];
        Spec::new(dtype, layout.packed_in_order()).alone()
    }

    fn run(&self, inputs: &[ArrayRef], outputs: &mut [ArrayMut]) -> kernels::Result {
        kernels::index::copy_slices([inputs[0], inputs[1], inputs[2]], self.axis, outputs[0].reborrow())
    }

    #[cfg(feature = "any-gpu")]
    fn run_on_gpu(&self, script: &mut gpu::Script, inputs: &[gpu::Array], outputs: &[gpu::Array]) -> gpu::Result {
        gpu::ops::index::scatter_slices(script, false, [inputs[0], inputs[1], inputs[2]], self.axis, outputs[0])
    }

    fn can_overwrite(&self, _: usize, input: usize) -> bool {
        input == 0
    }

    fn overwritten(&self) -> Option<Arc<dyn Op>> {
        Some(Arc::new(IndexSelect { name: self.name(), axis: self.axis, wraps: true }))
    }
}

/// [`IndexCopy`], but adding.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct IndexAdd {
    /// The axis that is indexed.
    pub axis: usize,
}

impl Op for IndexAdd {
    fn name(&self) -> &'static str {
        "index_add"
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
        Some(on_pairs(*self, inputs))
    }

    fn batch(&self, batch: &Batch) -> Option<Result<Outputs>> {
        with_shared_index(Arc::new(Self { axis: self.axis + 1 }), batch)
    }

    fn saves(&self, slot: Slot, tracked: &[bool]) -> bool {
        slot == Slot::Input(1) && tracked[2]
    }

    fn masking(&self) -> Masking {
        Masking::Passes
    }

    fn backward(&self, cx: &Backward) -> Result<Grads> {
        cx.each(|input| if input == 0 { cx.grad() } else { cx.grad()?.index_select(self.axis as isize, &cx.input(1)?) })
    }
}

// SAFETY: the first input is only copied to the output, which is skipped if they are one.
unsafe impl Kernel for IndexAdd {
    fn can_overwrite(&self, _: usize, input: usize) -> bool {
        input == 0
    }

    fn relayout(&self, index: usize, input: &Layout) -> Option<Layout> {
        (index == 2 && !input.is_contiguous()).then(|| input.packed())
    }

    fn infer(&self, inputs: &[&Spec]) -> Result<Specs> {
        Spec::new(inputs[0].dtype, inputs[0].layout.packed()).alone()
    }

    fn run(&self, inputs: &[ArrayRef], outputs: &mut [ArrayMut]) -> kernels::Result {
        kernels::index::add_slices([inputs[0], inputs[1], inputs[2]], self.axis, outputs[0].reborrow())
    }

    #[cfg(feature = "any-gpu")]
    fn run_on_gpu(&self, script: &mut gpu::Script, inputs: &[gpu::Array], outputs: &[gpu::Array]) -> gpu::Result {
        gpu::ops::index::scatter_slices(script, true, [inputs[0], inputs[1], inputs[2]], self.axis, outputs[0])
    }
}

/// [`Op::batch`] for an `op` that writes slices, if all examples write to the same positions.
fn with_shared_index(op: Arc<dyn Op>, batch: &Batch) -> Option<Result<Outputs>> {
    let for_all = || apply_shared(op, &[&batch.repeated(0)?, batch.inputs[1], &batch.repeated(2)?]);
    (!batch.mapped[1]).then(for_all)
}

pub(super) fn check_slices(op: &'static str, axis: usize, [target, index, source]: [&Spec; 3]) -> Result<()> {
    let (shape, positions, given) = (target.shape(), index.shape(), source.shape());
    axis::axis(op, shape, axis as isize)?;
    ensure!(index.dtype == Dtype::I64, Dtype, op, "the index {positions:?} is {}, not i64; use cast", index.dtype);
    let (a, b) = (target.dtype, source.dtype);
    ensure!(a == b, Dtype, op, "{shape:?} is {a} but {given:?} is {b}; cast one of them");
    ensure!(positions.len() == 1, Shape, op, "the index {positions:?} must have one axis");
    let mut wanted = Dims::from_slice(shape);
    wanted[axis] = positions[0];
    let count = positions[0];
    ensure!(*given == *wanted, Shape, op, "{count} slices of axis {axis} of {shape:?} are {wanted:?}, not {given:?}");
    check_reachable(op, shape, axis, &index.layout)
}
