//! Reading and writing at positions that a tensor holds.
//!
//! Indices are `I64` or `I32`. One out of range is an `Index` error; negative ones count from the end, except where
//! they stand for classes or tokens.

use std::sync::Arc;

use gannet_base::length::{broadcast, product};
use gannet_base::{Length, Lengths};
use gannet_kernels::{self as kernels, ArrayMut, ArrayRef, Dims, Layout};
use smallvec::smallvec;

use super::count::positions;
use crate::apply::{apply, apply_multi, kernel_error};
use crate::autograd::{Backward, Grad, Grads, Masking};
use crate::ir::Batch;
use crate::kernel::Kernel;
use crate::op::{Effects, Op, Outputs, Slot, Spec, Specs};
use crate::{Dtype, Result, Tensor, axis, ir, storage};

/// More `f32` terms than this could meet in one place only with drift, so they are added in `f64`.
const MOST_SINGLE_TERMS: usize = 4096;
/// Narrower slices are added faster element by element than by sorting their positions.
const NARROWEST_SLICE: usize = 8;

/// The slices of the first input that the second, an `I64` tensor, names. Its axes take the place of `axis`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct IndexSelect {
    name: &'static str,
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
        let (table, index, axis) = (batch.inputs[0], batch.inputs[1], self.axis + 1);
        if !batch.mapped[1] {
            return apply(Self { axis, ..*self }, batch.inputs);
        }
        let (mut picked, mut along) = (table.lengths(), Lengths::from_elem(Length::ONE, table.rank()));
        picked[axis] = product(&batch.example_shape(1));
        (along[0], along[axis]) = (batch.size, picked[axis]);
        let found = table.gathered(self.name, axis, &index.reshaped(&along)?.stretched(&picked)?)?;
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
        let (index, mut shape) = (cx.input(1)?, cx.spec(0).lengths());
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
    fn run_on_gpu(
        &self,
        script: &mut gannet_gpu::Script,
        inputs: &[gannet_gpu::Array],
        outputs: &[gannet_gpu::Array],
    ) -> gannet_gpu::Result {
        gannet_gpu::ops::index::select(script, inputs[0], self.axis, inputs[1], self.wraps, outputs[0])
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

    fn batch(&self, batch: &Batch) -> Option<Result<Outputs>> {
        let (axis, index) = (self.axis + 1, batch.inputs[1]);
        let for_each = || batch.repeated(0).and_then(|x| apply_multi(Self { axis }, &[&x, index, &batch.repeated(2)?]));
        (!batch.mapped[1]).then(for_each)
    }

    fn saves(&self, slot: Slot, _: &[bool]) -> bool {
        slot == Slot::Input(1)
    }

    fn masking(&self) -> Masking {
        Masking::Selects
    }

    fn backward(&self, cx: &Backward) -> Result<Grads> {
        let (grad, index, axis) = (cx.grad()?, cx.input(1)?, self.axis);
        let mut shape = grad.lengths();
        let len = std::mem::replace(&mut shape[axis], index.lengths()[0]);
        cx.each(|input| match input {
            0 => apply(*self, &[&grad, &index, &grad.uniform_beside(&shape, 0.0)?]),
            _ if grad.is_empty() => grad.uniform_beside(&shape, 0.0),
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
    fn run_on_gpu(
        &self,
        script: &mut gannet_gpu::Script,
        inputs: &[gannet_gpu::Array],
        outputs: &[gannet_gpu::Array],
    ) -> gannet_gpu::Result {
        gannet_gpu::ops::index::scatter_slices(script, false, [inputs[0], inputs[1], inputs[2]], self.axis, outputs[0])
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

    fn batch(&self, batch: &Batch) -> Option<Result<Outputs>> {
        let (axis, index) = (self.axis + 1, batch.inputs[1]);
        let for_each = || batch.repeated(0).and_then(|x| apply_multi(Self { axis }, &[&x, index, &batch.repeated(2)?]));
        (!batch.mapped[1]).then(for_each)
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
    fn run_on_gpu(
        &self,
        script: &mut gannet_gpu::Script,
        inputs: &[gannet_gpu::Array],
        outputs: &[gannet_gpu::Array],
    ) -> gannet_gpu::Result {
        gannet_gpu::ops::index::scatter_slices(script, true, [inputs[0], inputs[1], inputs[2]], self.axis, outputs[0])
    }
}

/// The elements of the first input at the positions along `axis` that the second, an `I64` tensor, holds.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Gather {
    name: &'static str,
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
        let (grad, index) = (cx.grad()?, cx.input(1)?);
        let zeros = grad.uniform_beside(&cx.spec(0).lengths(), 0.0)?;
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
    fn run_on_gpu(
        &self,
        script: &mut gannet_gpu::Script,
        inputs: &[gannet_gpu::Array],
        outputs: &[gannet_gpu::Array],
    ) -> gannet_gpu::Result {
        gannet_gpu::ops::index::gather(script, inputs[0], self.axis, inputs[1], outputs[0])
    }
}

/// The reverse of [`Gather`]: the first input with each element of the third at its position in the second.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Scatter {
    name: &'static str,
    /// The axis that is indexed.
    pub axis: usize,
    /// Whether elements are added. Then the inputs are `I64`, or floats of 32 or 64 bits, the first no narrower.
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
        let (grad, index, axis) = (cx.grad()?, cx.input(1)?, self.axis);
        cx.each(|input| match (input, self.add) {
            (0, true) => Ok(grad.clone()),
            (0, false) => apply(*self, &[&grad, &index, &grad.uniform_beside(&index.lengths(), 0.0)?]),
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
    fn run_on_gpu(
        &self,
        script: &mut gannet_gpu::Script,
        inputs: &[gannet_gpu::Array],
        outputs: &[gannet_gpu::Array],
    ) -> gannet_gpu::Result {
        gannet_gpu::ops::index::scatter(script, self.add, [inputs[0], inputs[1], inputs[2]], self.axis, outputs[0])
    }
}

/// The indices of the true elements of a mask, once it is known how many there are.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
struct TrueIndices {
    name: &'static str,
    count: usize,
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
    fn run_on_gpu(
        &self,
        script: &mut gannet_gpu::Script,
        inputs: &[gannet_gpu::Array],
        outputs: &[gannet_gpu::Array],
    ) -> gannet_gpu::Result {
        gannet_gpu::ops::index::nonzero(script, inputs[0], outputs[0])
    }
}

/// Whether each element that `index` scatters into `shape` gives way to a later one.
fn overwritten(shape: &[Length], axis: usize, index: &Tensor) -> Result<Tensor> {
    if index.is_empty() {
        return index.cast(Dtype::Bool);
    }
    let turns = positions("scatter", index.lengths()[axis], index.device())?.along(axis, shape.len())?;
    let nobody = Tensor::uniform_view(shape, 0.0, Dtype::I64, index.device())?;
    nobody.scatter(axis as isize, index, &turns.stretched(&index.lengths())?)?.gather(axis as isize, index)?.ne(&turns)
}

/// A kernel is not asked for an empty result, so it could not report indices into an empty axis.
fn check_reachable(op: &'static str, shape: &[usize], axis: usize, index: &Layout) -> Result<()> {
    ensure!(shape[axis] > 0 || index.numel() == 0, Index, op, "axis {axis} of {shape:?} is empty, so no index fits it");
    Ok(())
}

fn check_slices(op: &'static str, axis: usize, [target, index, source]: [&Spec; 3]) -> Result<()> {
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

impl Tensor {
    /// The rows of this `[count, width]` table that `index` names, as `[..index.shape(), width]`. An index outside
    /// `0..count` is an error.
    ///
    /// ```
    /// use gannet::Tensor;
    /// let table = Tensor::from_vec([3, 2], vec![0f32, 1., 10., 11., 20., 21.])?;
    /// let rows = table.embedding(&Tensor::from_vec([2], vec![2i64, 0])?)?;
    /// assert_eq!(rows.to_vec::<f32>()?, [20., 21., 0., 1.]);
    /// # Ok::<(), gannet::Error>(())
    /// ```
    #[track_caller]
    pub fn embedding(&self, index: &Self) -> Result<Self> {
        self.rows_at("embedding", index)
    }

    /// Another name for [`Self::embedding`].
    #[track_caller]
    pub fn embedding_fused(&self, index: &Self) -> Result<Self> {
        self.rows_at("embedding_fused", index)
    }

    #[track_caller]
    fn rows_at(&self, op: &'static str, index: &Self) -> Result<Self> {
        ensure!(self.rank() == 2, Shape, op, "the table {:?} must have two axes", self.sizes());
        check_reachable(op, self.sizes(), 0, index.layout())?;
        apply(IndexSelect { name: op, axis: 0, wraps: false }, &[self, &index.as_index(op)?])
    }

    /// An `f32` tensor with a new last axis of length `depth`, which is 1 at each of these indices and else 0. An
    /// index outside `0..depth` is an error.
    #[track_caller]
    pub fn one_hot(&self, depth: usize) -> Result<Self> {
        let (op, index) = ("one_hot", self.as_index("one_hot")?);
        Spec::packed(op, &[self.sizes(), &[depth]].concat(), Dtype::F32)?;
        if self.is_empty() {
            return Self::filled(op, &[&self.lengths()[..], &[depth.into()]].concat(), 0.0, Dtype::F32, self.device());
        }
        ensure!(depth > 0, Index, op, "{:?}: no index fits a depth of 0", self.sizes());
        if !self.device().is_cpu() {
            // The table below, though only a view, may have more elements than a GPU counts.
            let classes = blame!(op, positions(op, depth.into(), self.device()));
            return Ok(blame!(op, classes.unsqueeze(1)?.rows_at(op, &index)?.eq(&classes)?.cast(Dtype::F32)));
        }
        Self::band(op, [depth, depth], 0..=0, Dtype::F32, self.device())?.rows_at(op, &index)
    }

    /// The slices of `axis` that the 1-D `index` names, in that order.
    #[track_caller]
    pub fn index_select(&self, axis: isize, index: &Self) -> Result<Self> {
        let op = "index_select";
        let axis = axis::axis(op, self.sizes(), axis)?;
        ensure!(index.rank() == 1, Shape, op, "the index {:?} must have one axis", index.sizes());
        check_reachable(op, self.sizes(), axis, index.layout())?;
        apply(IndexSelect { name: op, axis, wraps: true }, &[self, &index.as_index(op)?])
    }

    /// A copy with each slice of `source` along `axis` added at its position in the 1-D `index`. Duplicates add up.
    #[track_caller]
    pub fn index_add(&self, axis: isize, index: &Self, source: &Self) -> Result<Self> {
        let op = "index_add";
        let (axis, index) = (axis::axis(op, self.sizes(), axis)?, index.as_index(op)?);
        self.expect_number(op)?;
        check_slices(op, axis, [self, &index, source].map(storage::spec))?;
        if self.sizes()[axis + 1..].iter().product::<usize>() >= NARROWEST_SLICE {
            return apply(IndexAdd { axis }, &[self, &index, source]);
        }
        self.scatter_added(op, axis, &index.along(axis, self.rank())?.stretched(&source.lengths())?, source)
    }

    /// A copy with each slice of `source` along `axis` at its position in the 1-D `index`. Of duplicates the last
    /// stays, and only it gets a gradient.
    #[track_caller]
    pub fn index_copy(&self, axis: isize, index: &Self, source: &Self) -> Result<Self> {
        let op = "index_copy";
        apply(IndexCopy { axis: axis::axis(op, self.sizes(), axis)? }, &[self, &index.as_index(op)?, source])
    }

    /// One element for each of `index`, which replaces its position along `axis`: `x[i, index[i, j]]` for axis 1.
    /// `index` has as many axes as this tensor, and the others are no longer.
    #[track_caller]
    pub fn gather(&self, axis: isize, index: &Self) -> Result<Self> {
        self.gathered("gather", self.indexed_axis("gather", axis, index)?, &index.as_index("gather")?)
    }

    /// One element of `axis` for each position of the other axes, whose shape `index` has: `x[i, index[i]]` for
    /// axis 1 of a matrix.
    #[track_caller]
    pub fn take(&self, axis: isize, index: &Self) -> Result<Self> {
        let (op, shape) = ("take", self.sizes());
        let (axis, mut others) = (axis::axis(op, shape, axis)?, Dims::from_slice(shape));
        others.remove(axis);
        let given = index.sizes();
        ensure!(*given == *others, Shape, op, "axis {axis} of {shape:?} needs an index of {others:?}, not {given:?}");
        check_reachable(op, shape, axis, index.layout())?;
        self.gathered(op, axis, &index.as_index(op)?.unsqueeze(axis as isize)?)?.squeeze(axis as isize)
    }

    /// The reverse of [`Self::gather`]: a copy with each element of `source` where `index`, of the same shape, points.
    /// Of duplicates the last stays, and only it gets a gradient.
    #[track_caller]
    pub fn scatter(&self, axis: isize, index: &Self, source: &Self) -> Result<Self> {
        let (axis, index) = self.scatter_arguments("scatter", axis, index, source)?;
        apply(Scatter { name: "scatter", axis, add: false }, &[self, &index, source])
    }

    /// [`Self::scatter`], but adding. Duplicates add up.
    #[track_caller]
    pub fn scatter_add(&self, axis: isize, index: &Self, source: &Self) -> Result<Self> {
        self.expect_number("scatter_add")?;
        let (axis, index) = self.scatter_arguments("scatter_add", axis, index, source)?;
        self.scatter_added("scatter_add", axis, &index, source)
    }

    /// The indices of the elements that are not zero, in row-major order, as the rows of an `I64` matrix. Its shape
    /// depends on values, so it splits the plan of a compiled function.
    #[track_caller]
    pub fn nonzero(&self) -> Result<Self> {
        self.true_indices("nonzero")
    }

    /// The elements where the boolean `mask` is true, in row-major order along one axis. The two broadcast. Its shape
    /// depends on values, so it splits the plan of a compiled function.
    #[track_caller]
    pub fn masked_select(&self, mask: &Self) -> Result<Self> {
        let op = "masked_select";
        mask.expect_bool(op)?;
        axis::broadcast(op, self.sizes(), mask.sizes())?;
        let shape = broadcast(&self.lengths(), &mask.lengths());
        let positions = blame!(op, mask.stretched(&shape)?.flatten()?.true_indices(op)?.flatten());
        Ok(blame!(op, self.stretched(&shape)?.flatten()?.index_select(0, &positions)))
    }

    fn true_indices(&self, op: &'static str) -> Result<Self> {
        let mask = blame!(op, self.detach().cast(Dtype::Bool)?.to_contiguous());
        if !mask.device().is_cpu() || storage::symbol(&mask).is_some() {
            let count = ir::observe(op, &blame!(op, mask.sum(None, false)))?.item::<i64>()?;
            return apply(TrueIndices { name: op, count: count as usize }, &[&mask]);
        }
        let (array, failed) = (storage::array(op, &mask)?, |error| kernel_error(op, &[storage::spec(self)], error));
        let counts = kernels::index::count_true(array).map_err(failed)?;
        let mut indices =
            storage::allocate(op, &Spec::packed(op, &[counts[counts.len() - 1], self.rank()], Dtype::I64)?)?;
        kernels::index::nonzero(array, &counts, storage::array_mut(op, &mut indices)?).map_err(failed)?;
        Ok(indices)
    }

    /// [`Self::gather`] of checked arguments.
    #[track_caller]
    pub(crate) fn gathered(&self, op: &'static str, axis: usize, index: &Self) -> Result<Self> {
        apply(Gather { name: op, axis }, &[self, index])
    }

    /// [`Self::scatter_add`] of checked arguments.
    #[track_caller]
    fn scatter_added(&self, op: &'static str, axis: usize, index: &Self, source: &Self) -> Result<Self> {
        let terms = kernels::map::compute_type([self.dtype()]);
        // A GPU adds in a tree, which does not drift.
        let drifts = terms == Dtype::F32 && index.sizes()[axis] > MOST_SINGLE_TERMS && self.device().is_cpu();
        let total = if drifts { Dtype::F64 } else { terms };
        let (total, terms) = (blame!(op, self.cast(total)), blame!(op, source.cast(terms)));
        apply(Scatter { name: op, axis, add: true }, &[&total, index, &terms])?.cast(self.dtype())
    }

    #[track_caller]
    fn scatter_arguments(&self, op: &'static str, axis: isize, index: &Self, source: &Self) -> Result<(usize, Self)> {
        self.expect_same_dtype(op, source)?;
        let (axis, a, b) = (self.indexed_axis(op, axis, index)?, index.sizes(), source.sizes());
        ensure!(a == b, Shape, op, "the index {a:?} and the source {b:?} differ");
        Ok((axis, index.as_index(op)?))
    }

    /// The axis of a gather or scatter by `index`.
    fn indexed_axis(&self, op: &'static str, axis: isize, index: &Self) -> Result<usize> {
        let (shape, given) = (self.sizes(), index.sizes());
        let axis = axis::axis(op, shape, axis)?;
        ensure!(given.len() == shape.len(), Shape, op, "the index {given:?} must have as many axes as {shape:?}");
        let fits = (0..shape.len()).all(|other| other == axis || given[other] <= shape[other]);
        ensure!(fits, Shape, op, "the index {given:?} is longer than {shape:?} outside axis {axis}");
        check_reachable(op, shape, axis, index.layout())?;
        Ok(axis)
    }

    /// These indices as `I64`, or `op`'s error if they are not integers of 32 or 64 bits.
    #[track_caller]
    pub(crate) fn as_index(&self, op: &'static str) -> Result<Self> {
        let (shape, dtype) = (self.sizes(), self.dtype());
        ensure!(
            matches!(dtype, Dtype::I64 | Dtype::I32),
            Dtype,
            op,
            "the index {shape:?} is {dtype}, not i64 or i32; use cast"
        );
        Ok(blame!(op, self.cast(Dtype::I64)))
    }

    /// This 1-D tensor lying along one of `rank` axes.
    #[track_caller]
    pub(crate) fn along(&self, axis: usize, rank: usize) -> Result<Self> {
        let mut shape = Lengths::from_elem(Length::ONE, rank);
        shape[axis] = product(&self.lengths());
        self.reshaped(&shape)
    }
}
