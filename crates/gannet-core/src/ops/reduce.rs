//! Reductions over axes.

use gannet_base::dtype::is_half;
use gannet_base::{Length, Lengths};
#[cfg(feature = "any-gpu")]
use gannet_gpu as gpu;
use gannet_kernels::reduce::Fold;
use gannet_kernels::scan::Rule;
use gannet_kernels::{self as kernels, ArrayMut, ArrayRef, Dims, Layout};

use super::complex::{on_pairs, product_along};
use super::{bit_set, is_set};
use crate::apply::apply;
use crate::autograd::{Backward, Grads, Masking};
use crate::ir::Batch;
use crate::kernel::Kernel;
use crate::op::{Op, Outputs, Slot, Spec, Specs};
use crate::{Dtype, Result, Tensor, axis};

/// A fold over some axes. Half floats give `F32`, and sums and products of bytes or booleans `I64`. Equal extremes
/// share the gradient.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Reduction {
    /// How elements are combined.
    pub fold: Fold,
    /// One bit per folded axis.
    pub axes: u8,
    /// Whether the folded axes stay, with length 1.
    pub keepdims: bool,
}

/// The dtype of the sums and products of `dtype`.
pub(super) fn total_dtype(dtype: Dtype) -> Dtype {
    if matches!(dtype, Dtype::I8 | Dtype::U8 | Dtype::Bool) { Dtype::I64 } else { dtype }
}

impl Reduction {
    pub(super) fn folds(&self, axis: usize) -> bool {
        is_set(self.axes, axis)
    }

    /// The output's shape if the folded axes stay.
    fn kept_shape(&self, shape: &[Length]) -> Lengths {
        (0..shape.len()).map(|axis| if self.folds(axis) { Length::ONE } else { shape[axis] }).collect()
    }

    /// The output's shape.
    pub(super) fn reduced_shape(&self, shape: &[Length]) -> Lengths {
        if self.keepdims {
            return self.kept_shape(shape);
        }
        (0..shape.len()).filter(|&axis| !self.folds(axis)).map(|axis| shape[axis]).collect()
    }

    /// How many elements of `shape` go into each result.
    pub(super) fn count(&self, shape: &[Length]) -> Length {
        (0..shape.len()).filter(|&axis| self.folds(axis)).fold(Length::ONE, |count, axis| count * shape[axis])
    }

    /// Something shaped like the output, made to broadcast against an input of `shape`.
    #[track_caller]
    fn aligned(&self, result: Tensor, shape: &[Length]) -> Result<Tensor> {
        // Broadcasting restores leading axes by itself.
        let only_leading = self.axes & self.axes.wrapping_add(1) == 0;
        if self.keepdims || only_leading { Ok(result) } else { result.reshaped(&self.kept_shape(shape)) }
    }

    fn complex_product(&self, z: &Tensor) -> Result<Tensor> {
        let kept = (0..z.rank()).filter(|&axis| self.folds(axis)).try_fold(z.clone(), product_along)?;
        kept.reshaped(&self.reduced_shape(&z.lengths()))
    }

    /// For each element, the product of the others in its fold. Nothing is divided, so zeros are no special case.
    fn products_of_others(&self, x: &Tensor) -> Result<Tensor> {
        let mut others: Option<Tensor> = None;
        let mut rest = x.clone();
        for axis in (0..x.rank()).filter(|&axis| self.folds(axis) && !x.is_empty()) {
            let from_end = |reverse| rest.scanned(Rule::Product, axis, reverse)?.delayed(axis, reverse, 1.0);
            let along = from_end(false)?.mul(&from_end(true)?)?;
            others = Some(if let Some(others) = others { others.mul(&along)? } else { along });
            rest = rest.folded(Fold::Product, 1 << axis, true)?;
        }
        others.map_or_else(|| x.splat_like(1.0), Ok)
    }
}

impl Op for Reduction {
    fn name(&self) -> &'static str {
        match self.fold {
            Fold::Sum => "sum",
            Fold::Product => "prod",
            Fold::Max => "amax",
            Fold::Min => "amin",
        }
    }

    fn kernel(&self) -> Option<&dyn Kernel> {
        Some(self)
    }

    fn shape(&self, _: usize, inputs: &[Lengths]) -> Option<Lengths> {
        Some(self.reduced_shape(&inputs[0]))
    }

    fn on_complex(&self, inputs: &[&Tensor]) -> Option<Result<Tensor>> {
        match self.fold {
            Fold::Sum => Some(on_pairs(*self, inputs)),
            Fold::Product => Some(self.complex_product(inputs[0])),
            Fold::Max | Fold::Min => None,
        }
    }

    fn batch(&self, batch: &Batch) -> Option<Result<Outputs>> {
        Some(batch.on_repeated(Self { axes: self.axes << 1, ..*self }))
    }

    fn saves(&self, slot: Slot, _: &[bool]) -> bool {
        match self.fold {
            Fold::Sum => false,
            Fold::Product => slot == Slot::Input(0),
            Fold::Max | Fold::Min => true,
        }
    }

    fn masking(&self) -> Masking {
        match self.fold {
            Fold::Sum => Masking::Passes,
            Fold::Product => Masking::Ends,
            Fold::Max | Fold::Min => Masking::Selects,
        }
    }

    fn backward(&self, cx: &Backward) -> Result<Grads> {
        let shape = &cx.spec(0).lengths();
        let grad = self.aligned(cx.grad()?, shape)?;
        let dtype = cx.spec(0).dtype;
        cx.each(|_| match self.fold {
            Fold::Sum => grad.cast(dtype)?.broadcasted(shape),
            Fold::Product => self.products_of_others(&cx.input(0)?.widened()?)?.mul(&grad)?.cast(dtype),
            Fold::Max | Fold::Min => {
                let x = cx.input(0)?.detach();
                let extreme = self.aligned(cx.output(0)?.detach(), shape)?;
                let hits = formula!("extreme_backward", |x, extreme| x.eq(extreme) + x.ne(x));
                let hits = hits.apply(&[&x, &extreme], &[], dtype)?;
                let share = grad.div(&apply(Self { fold: Fold::Sum, keepdims: true, ..*self }, &[&hits])?)?;
                let formula = formula!("extreme_backward", |hits, share| share.where_positive(hits));
                formula.apply(&[&hits, &share], &[], dtype)
            }
        })
    }
}

// SAFETY: it promises nothing but to write its own outputs alone.
unsafe impl Kernel for Reduction {
    fn relayout(&self, _: usize, input: &Layout) -> Option<Layout> {
        // Gaps are skipped as the kernel reads; repeats and reversals are not.
        let needs_copy = !input.is_contiguous() && input.axes().any(|(len, stride)| len > 1 && stride <= 0);
        needs_copy.then(|| input.packed_in_order())
    }

    fn infer(&self, inputs: &[&Spec]) -> Result<Specs> {
        let Spec { dtype, layout: input, .. } = *inputs[0];
        let shape: Dims =
            (0..input.rank()).map(|axis| if self.folds(axis) { 1 } else { input.shape()[axis] }).collect();
        let mut layout = Layout::ordered(&shape, &input.memory_order()).expect("it is no larger than the input's");
        if !self.keepdims {
            layout = layout.permute(&(0..shape.len()).filter(|&axis| !self.folds(axis)).collect::<Dims>());
        }
        let dtype = match (dtype, self.fold) {
            _ if is_half(dtype) => Dtype::F32,
            (_, Fold::Sum | Fold::Product) => total_dtype(dtype),
            (_, Fold::Max | Fold::Min) => dtype,
        };
        Spec::new(dtype, if layout.is_contiguous() { layout.packed() } else { layout }).alone()
    }

    fn run(&self, inputs: &[ArrayRef], outputs: &mut [ArrayMut]) -> kernels::Result {
        kernels::reduce::reduce(self.fold, inputs[0], self.axes, outputs[0].reborrow())
    }

    #[cfg(feature = "any-gpu")]
    fn run_on_gpu(&self, script: &mut gpu::Script, inputs: &[gpu::Array], outputs: &[gpu::Array]) -> gpu::Result {
        gpu::ops::reduce::reduce(script, self.fold, inputs[0], self.axes, outputs[0])
    }
}

/// The largest or smallest element of one axis, or where it first is. The gradient goes to that one alone.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Extreme {
    /// A [`Fold::Max`] or [`Fold::Min`] of one axis that is not empty.
    pub reduction: Reduction,
    /// Whether the output is the position.
    pub position: bool,
}

impl Extreme {
    fn axis(&self) -> usize {
        self.reduction.axes.trailing_zeros() as usize
    }
}

impl Op for Extreme {
    fn name(&self) -> &'static str {
        match self.reduction.fold {
            Fold::Max if self.position => "argmax",
            Fold::Min if self.position => "argmin",
            _ => self.reduction.name(),
        }
    }

    fn kernel(&self) -> Option<&dyn Kernel> {
        Some(self)
    }

    fn shape(&self, _: usize, inputs: &[Lengths]) -> Option<Lengths> {
        Some(self.reduction.reduced_shape(&inputs[0]))
    }

    fn batch(&self, batch: &Batch) -> Option<Result<Outputs>> {
        let reduction = Reduction { axes: self.reduction.axes << 1, ..self.reduction };
        Some(batch.on_repeated(Self { reduction, ..*self }))
    }

    fn masking(&self) -> Masking {
        Masking::Selects
    }

    fn backward(&self, cx: &Backward) -> Result<Grads> {
        let x = cx.input(0)?.detach();
        let place = apply(Self { reduction: Reduction { keepdims: true, ..self.reduction }, position: true }, &[&x])?;
        let zeros = x.splat_like(0.0)?;
        cx.each(|_| {
            zeros.scatter(self.axis() as isize, &place, &cx.grad()?.cast(x.dtype())?.reshaped(&place.lengths())?)
        })
    }
}

// SAFETY: it promises nothing but to write its own outputs alone.
unsafe impl Kernel for Extreme {
    fn relayout(&self, index: usize, input: &Layout) -> Option<Layout> {
        if self.position {
            (!input.is_dense()).then(|| input.packed_in_order())
        } else {
            self.reduction.relayout(index, input)
        }
    }

    fn infer(&self, inputs: &[&Spec]) -> Result<Specs> {
        self.reduction.infer(&[&Spec { dtype: if self.position { Dtype::I64 } else { inputs[0].dtype }, ..*inputs[0] }])
    }

    fn run(&self, inputs: &[ArrayRef], outputs: &mut [ArrayMut]) -> kernels::Result {
        if self.position {
            kernels::reduce::locate(self.reduction.fold, inputs[0], self.axis(), outputs[0].reborrow())
        } else {
            self.reduction.run(inputs, outputs)
        }
    }

    #[cfg(feature = "any-gpu")]
    fn run_on_gpu(&self, script: &mut gpu::Script, inputs: &[gpu::Array], outputs: &[gpu::Array]) -> gpu::Result {
        if self.position {
            gpu::ops::statistics::locate(script, self.reduction.fold, inputs[0], self.axis(), outputs[0])
        } else {
            self.reduction.run_on_gpu(script, inputs, outputs)
        }
    }
}

impl Tensor {
    /// The sum over `axes`, or over all if `None`. An empty sum is 0. `I8`, `U8` and `Bool` give `I64`; wider integers
    /// keep their dtype and wrap.
    #[track_caller]
    pub fn sum(&self, axes: Option<&[isize]>, keepdims: bool) -> Result<Self> {
        apply(self.reduction("sum", Fold::Sum, axes, keepdims)?, &[self])?.cast(total_dtype(self.dtype()))
    }

    /// The mean over `axes`, or over all if `None`. An empty mean is NaN.
    #[track_caller]
    pub fn mean(&self, axes: Option<&[isize]>, keepdims: bool) -> Result<Self> {
        self.expect_differentiable("mean")?;
        let sum = self.reduction("mean", Fold::Sum, axes, keepdims)?;
        blame!("mean", apply(sum, &[self])).div_count(sum.count(&self.lengths()))?.cast(self.dtype())
    }

    /// The product over `axes`, or over all if `None`. An empty product is 1. Its dtype is as for [`Self::sum`].
    #[track_caller]
    pub fn prod(&self, axes: Option<&[isize]>, keepdims: bool) -> Result<Self> {
        apply(self.reduction("prod", Fold::Product, axes, keepdims)?, &[self])?.cast(total_dtype(self.dtype()))
    }

    /// Whether any element over `axes`, or over all if `None`, is true or not zero.
    #[track_caller]
    pub fn any(&self, axes: Option<&[isize]>, keepdims: bool) -> Result<Self> {
        let axes = axis::axis_set("any", self.sizes(), axes)?;
        Ok(blame!("any", self.cast(Dtype::Bool)?.folded(Fold::Max, axes, keepdims)))
    }

    /// Whether every element over `axes`, or over all if `None`, is true or not zero.
    #[track_caller]
    pub fn all(&self, axes: Option<&[isize]>, keepdims: bool) -> Result<Self> {
        let axes = axis::axis_set("all", self.sizes(), axes)?;
        Ok(blame!("all", self.cast(Dtype::Bool)?.folded(Fold::Min, axes, keepdims)))
    }

    /// The largest element along `axis`, or NaN if one is. The first of equals gets the gradient. An empty axis is an
    /// error.
    #[track_caller]
    pub fn amax(&self, axis: isize, keepdims: bool) -> Result<Self> {
        self.extreme("amax", Fold::Max, axis, keepdims, false)
    }

    /// [`Self::amax`] for the smallest.
    #[track_caller]
    pub fn amin(&self, axis: isize, keepdims: bool) -> Result<Self> {
        self.extreme("amin", Fold::Min, axis, keepdims, false)
    }

    /// [`Self::amax`] over all axes.
    #[track_caller]
    pub fn max_all(&self) -> Result<Self> {
        ensure!(self.size() > 0, Shape, "max_all", "{:?} has no elements", self.sizes());
        self.flatten()?.extreme("max_all", Fold::Max, 0, false, false).map_err(|error| error.in_op("max_all"))
    }

    /// [`Self::amin`] over all axes.
    #[track_caller]
    pub fn min_all(&self) -> Result<Self> {
        ensure!(self.size() > 0, Shape, "min_all", "{:?} has no elements", self.sizes());
        self.flatten()?.extreme("min_all", Fold::Min, 0, false, false).map_err(|error| error.in_op("min_all"))
    }

    /// The `I64` position along `axis` of the first largest element, or of the first NaN. An empty axis is an error.
    #[track_caller]
    pub fn argmax(&self, axis: isize, keepdims: bool) -> Result<Self> {
        self.extreme("argmax", Fold::Max, axis, keepdims, true)
    }

    /// [`Self::argmax`] for the smallest.
    #[track_caller]
    pub fn argmin(&self, axis: isize, keepdims: bool) -> Result<Self> {
        self.extreme("argmin", Fold::Min, axis, keepdims, true)
    }

    #[track_caller]
    fn extreme(&self, op: &'static str, fold: Fold, axis: isize, keepdims: bool, position: bool) -> Result<Self> {
        let reduction = self.reduction(op, fold, Some(&[axis]), keepdims)?;
        let shape = self.sizes();
        ensure!(reduction.count(&self.lengths()).example() > 0, Shape, op, "axis {axis} of {shape:?} is empty");
        apply(Extreme { reduction, position }, &[self])?.cast(if position { Dtype::I64 } else { self.dtype() })
    }

    pub(super) fn reduction(
        &self,
        op: &'static str,
        fold: Fold,
        axes: Option<&[isize]>,
        keepdims: bool,
    ) -> Result<Reduction> {
        Ok(Reduction { fold, axes: axis::axis_set(op, self.sizes(), axes)?, keepdims })
    }

    /// A [`Reduction`] of any dtype, which the result keeps.
    #[track_caller]
    pub(crate) fn folded(&self, fold: Fold, axes: u8, keepdims: bool) -> Result<Self> {
        apply(Reduction { fold, axes, keepdims }, &[self])?.cast(self.dtype())
    }

    /// Undoes a broadcast from `shape`, by summing.
    #[track_caller]
    pub(crate) fn sum_to(&self, shape: &[Length]) -> Result<Self> {
        let own = self.lengths();
        let added = self.rank() - shape.len();
        let is_stretched = |axis: usize| {
            shape[axis - added].example() != own[axis].example()
                || (shape[axis - added] == Length::ONE && own[axis] != Length::ONE)
        };
        let axes = bit_set((0..self.rank()).map(|axis| axis < added || is_stretched(axis)));
        if axes == 0 { self.reshaped(shape) } else { self.folded(Fold::Sum, axes, added == 0)?.reshaped(shape) }
    }

    /// [`Self::sum_to`] the shape of `model`.
    #[inline]
    #[track_caller]
    pub(crate) fn sum_as(&self, model: &Spec) -> Result<Self> {
        if crate::storage::spec(self).has_shape_of(model) { Ok(self.clone()) } else { self.sum_to(&model.lengths()) }
    }
}
