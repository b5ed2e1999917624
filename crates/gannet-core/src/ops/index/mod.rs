//! Reading and writing at positions that a tensor holds.
//!
//! Indices are `I64` or `I32`. One out of range is an `Index` error; negative ones count from the end, except where
//! they stand for classes or tokens.

mod aggregate;
mod elements;
mod slices;

use gannet_base::length::{broadcast, product};
use gannet_base::{Length, Lengths};
use gannet_kernels::index::NARROWEST_SLICE;
use gannet_kernels::{self as kernels, Dims, Layout};

use super::count::{Count, positions};
use crate::apply::{apply, composite, kernel_error};
use crate::op::Spec;
use crate::{Dtype, Result, Tensor, axis, ir, storage};
pub use aggregate::Aggregate;
use elements::TrueIndices;
pub use elements::{Gather, Scatter};
use slices::check_slices;
pub use slices::{IndexAdd, IndexCopy, IndexSelect};

/// A kernel is not asked for an empty result, so it could not report indices into an empty axis.
fn check_reachable(op: &'static str, shape: &[usize], axis: usize, index: &Layout) -> Result<()> {
    ensure!(shape[axis] > 0 || index.numel() == 0, Index, op, "axis {axis} of {shape:?} is empty, so no index fits it");
    Ok(())
}

/// `index` as `I64` positions in `0..len`. One outside is `op`'s error, though a negative one counts from the end if it
/// `wraps`.
pub fn checked_positions(op: &'static str, index: &Tensor, len: usize, wraps: bool) -> Result<Tensor> {
    index.checked_positions(op, len.into(), wraps)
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
        let op = "one_hot";
        let index = self.as_index("one_hot")?;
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

    /// The slices of `axis` that `index` names, in that order. The axes of `index` take the place of `axis`.
    #[track_caller]
    pub fn index_select(&self, axis: isize, index: &Self) -> Result<Self> {
        let op = "index_select";
        let axis = axis::axis(op, self.sizes(), axis)?;
        check_reachable(op, self.sizes(), axis, index.layout())?;
        apply(IndexSelect { name: op, axis, wraps: true }, &[self, &index.as_index(op)?])
    }

    /// What NumPy writes as `x[rows, columns]`: one tensor of positions for each of the first axes. They broadcast
    /// together, and their shape takes the place of those axes.
    ///
    /// ```
    /// use gannet::Tensor;
    /// let x = Tensor::from_vec([2, 3], vec![0, 1, 2, 10, 11, 12])?;
    /// let (rows, columns) = (Tensor::from_vec([2, 1], vec![1, 0])?, Tensor::from_vec([2], vec![0, -1])?);
    /// assert_eq!(x.index(&[&rows, &columns])?.to_vec::<i32>()?, [10, 12, 0, 2]);
    /// # Ok::<(), gannet::Error>(())
    /// ```
    #[track_caller]
    pub fn index(&self, indices: &[&Self]) -> Result<Self> {
        let op = "index";
        let shape = self.lengths();
        let count = indices.len();
        ensure!(count <= shape.len(), Shape, op, "{count} indices were given for {:?}", self.sizes());
        composite(op, || {
            let mut flat = Self::splat(&[], 0.0, Dtype::I64, self.device())?;
            for (index, &len) in indices.iter().zip(&shape) {
                let index = index.checked_positions(op, len, true)?;
                flat = flat.mul(&Count::Scalar(len).tensor(op, Dtype::I64, self.device())?)?.add(&index)?;
            }
            self.reshaped(&[&[product(&shape[..count])], &shape[count..]].concat())?.index_select(0, &flat)
        })
    }

    /// These indices as positions in `0..len`. One outside is an error, though a negative one counts from the end if it
    /// `wraps`.
    pub(crate) fn checked_positions(&self, op: &'static str, len: Length, wraps: bool) -> Result<Self> {
        let index = self.as_index(op)?;
        check_reachable(op, &[len.example()], 0, index.layout())?;
        let zeros = apply(IndexSelect { name: op, axis: 0, wraps }, &[&index.new_splat(&[len], 0.0)?, &index])?;
        let len = Count::Scalar(len).tensor(op, Dtype::I64, index.device())?;
        let formula = formula!("index", |index, zeros, len| index + index.lt(0.0).select(len, zeros));
        formula.apply(&[&index, &zeros, &len], &[], Dtype::I64)
    }

    /// A copy with each slice of `source` along `axis` added at its position in the 1-D `index`. Duplicates add up.
    #[track_caller]
    pub fn index_add(&self, axis: isize, index: &Self, source: &Self) -> Result<Self> {
        let op = "index_add";
        let axis = axis::axis(op, self.sizes(), axis)?;
        let index = index.as_index(op)?;
        self.expect_number(op)?;
        check_slices(op, axis, [self, &index, source].map(storage::spec))?;
        if self.sizes()[axis + 1..].iter().product::<usize>() >= NARROWEST_SLICE {
            return apply(IndexAdd { axis }, &[self, &index, source]);
        }
        self.scatter_added(op, axis, &index.along(axis, self.rank())?.broadcasted(&source.lengths())?, source)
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
        let op = "take";
        let shape = self.sizes();
        let axis = axis::axis(op, shape, axis)?;
        let mut others = Dims::from_slice(shape);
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
        let positions = blame!(op, mask.broadcasted(&shape)?.flatten()?.true_indices(op)?.flatten());
        Ok(blame!(op, self.broadcasted(&shape)?.flatten()?.index_select(0, &positions)))
    }

    fn true_indices(&self, op: &'static str) -> Result<Self> {
        let mask = blame!(op, self.detach().cast(Dtype::Bool)?.to_contiguous());
        if !mask.device().is_cpu() || storage::symbol(&mask).is_some() {
            let count = ir::observe(op, &blame!(op, mask.sum(None, false)))?.item::<i64>()?;
            return apply(TrueIndices { name: op, count: count as usize }, &[&mask]);
        }
        let array = storage::array(op, &mask)?;
        let failed = |error| kernel_error(op, &[storage::spec(self)], error);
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
        let terms = if self.dtype().is_complex() { self.dtype() } else { kernels::map::compute_type([self.dtype()]) };
        let (total, terms) = (blame!(op, self.cast(terms)), blame!(op, source.cast(terms)));
        apply(Scatter { name: op, axis, add: true }, &[&total, index, &terms])?.cast(self.dtype())
    }

    #[track_caller]
    fn scatter_arguments(&self, op: &'static str, axis: isize, index: &Self, source: &Self) -> Result<(usize, Self)> {
        self.expect_same_dtype(op, source)?;
        let axis = self.indexed_axis(op, axis, index)?;
        let a = index.sizes();
        let b = source.sizes();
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
