//! Variances, norms and `logsumexp`: sums of terms that are never stored.

use gannet_base::Lengths;
#[cfg(feature = "any-gpu")]
use gannet_gpu as gpu;
use gannet_kernels::map::compute_type;
use gannet_kernels::math::Function::{Exp, Log, Pow};
use gannet_kernels::reduce::{Fold, Term};
use gannet_kernels::{self as kernels, ArrayMut, ArrayRef, Layout};

use super::Reduction;
use super::elementwise::Formula;
use super::fused::shrink_for;
use crate::apply::{apply, composite};
use crate::autograd::{Backward, Grad, Grads, Masking};
use crate::ir::is_tracing;
use crate::kernel::Kernel;
use crate::op::{Op, Spec, Specs};
use crate::{Dtype, Result, Tensor};

/// The sum over some axes, which stay with length 1, of a term of each element of the first input and its centre in
/// the second. The centres broadcast to the output, and both are `F32` or `F64`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct SumOfTerms {
    name: &'static str,
    /// What is added up.
    pub term: Term,
    /// One bit per summed axis.
    pub axes: u8,
}

impl SumOfTerms {
    fn sum(&self) -> Reduction {
        Reduction { fold: Fold::Sum, axes: self.axes, keepdims: true }
    }

    #[track_caller]
    fn terms(&self, x: &Tensor, centre: &Tensor) -> Result<Tensor> {
        let formula = match self.term {
            Term::Abs => formula!("norm", |x, centre| (x - centre).abs()),
            Term::Square => formula!("variance", |x, centre| (x - centre) * (x - centre)),
            Term::Exp => formula!("logsumexp", |x, centre| (x - centre).call(Exp)),
        };
        formula.apply(&[x, centre], &[], centre.dtype())
    }
}

impl Op for SumOfTerms {
    fn name(&self) -> &'static str {
        self.name
    }

    fn kernel(&self) -> Option<&dyn Kernel> {
        Some(self)
    }

    fn shape(&self, _: usize, inputs: &[Lengths]) -> Option<Lengths> {
        Some(self.sum().reduced_shape(&inputs[0]))
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Option<Result<Vec<Tensor>>> {
        Some(self.terms(inputs[0], inputs[1]).and_then(|terms| Ok(vec![apply(self.sum(), &[&terms])?])))
    }

    fn masking(&self) -> Masking {
        Masking::Handles { needs_mask: true }
    }

    fn backward(&self, cx: &Backward) -> Result<Grads> {
        let x = cx.input(0)?;
        let centre = cx.input(1)?;
        let arrived = cx.mask_or_ones(0)?;
        let formula = match self.term {
            Term::Abs => formula!("norm_backward", |x, centre, g, mask| {
                (g * (x - centre).sign()).where_positive((x - centre).abs()).where_positive(mask)
            }),
            Term::Square => {
                formula!("variance_backward", |x, centre, g, mask| { (g * (2.0 * (x - centre))).where_positive(mask) })
            }
            Term::Exp => formula!("logsumexp_backward", |x, centre, g, mask| {
                x.eq(f64::NEG_INFINITY).select(0.0, g * (x - centre).call(Exp)).where_positive(mask)
            }),
        };
        let grad = formula.apply(&[&x, &centre, &cx.grad()?, &arrived], &[], centre.dtype())?;
        // An element of -∞ is left unmasked: it may be the logarithm of a zero, whose slope is not 0.
        let mask = || match self.term {
            Term::Abs => formula!("norm_backward", |x, centre, mask| mask.where_positive((x - centre).abs()))
                .apply(&[&x.detach(), &centre.detach(), &arrived], &[], arrived.dtype())
                .map(Some),
            Term::Square | Term::Exp => cx.mask().map(|mask| mask.broadcasted(&x.lengths())).transpose(),
        };
        cx.each(|input| {
            let spec = cx.spec(input);
            let fitted = |whole: &Tensor| whole.sum_as(spec)?.cast(spec.dtype);
            let gradient = if input == 0 { fitted(&grad)? } else { fitted(&grad)?.neg()? };
            let mask = if cx.wants_mask(input) { mask()? } else { None };
            Ok(Grad::masked(gradient, mask.as_ref().map(fitted).transpose()?))
        })
    }
}

// SAFETY: it promises nothing but to write its own outputs alone.
unsafe impl Kernel for SumOfTerms {
    fn relayout(&self, index: usize, input: &Layout) -> Option<Layout> {
        self.sum().relayout(index, input).filter(|_| index == 0)
    }

    fn infer(&self, inputs: &[&Spec]) -> Result<Specs> {
        self.sum().infer(inputs)
    }

    fn run(&self, inputs: &[ArrayRef], outputs: &mut [ArrayMut]) -> kernels::Result {
        kernels::reduce::sum_terms(self.term, inputs[0], inputs[1], self.axes, outputs[0].reborrow())
    }

    #[cfg(feature = "any-gpu")]
    fn run_on_gpu(&self, script: &mut gpu::Script, inputs: &[gpu::Array], outputs: &[gpu::Array]) -> gpu::Result {
        gpu::ops::statistics::sum_terms(script, self.term, [inputs[0], inputs[1]], self.axes, outputs[0])
    }
}

/// `sqrt(sum / count)`, with a slope of 0 where that is 0.
fn root_mean() -> &'static Formula {
    formula!("sqrt", |sum; count| (sum.eq(0.0).select(0.0, sum) / count).sqrt())
}

/// Only eager code on the CPU can look at the `F32` or `F64` elements without splitting a plan or waiting.
pub(crate) fn is_known_to_be_finite(x: &Tensor) -> bool {
    if is_tracing() || !x.device().is_cpu() {
        return false;
    }
    match x.dtype() {
        Dtype::F64 => x.as_slice::<f64>().is_ok_and(|values| values.iter().all(|value| value.is_finite())),
        _ => x.as_slice::<f32>().is_ok_and(|values| values.iter().all(|value| value.is_finite())),
    }
}

impl Reduction {
    /// Another fold of the same axes of `x`, which stay. Half floats give `F32`.
    #[track_caller]
    fn kept(&self, fold: Fold, x: &Tensor) -> Result<Tensor> {
        apply(Self { fold, keepdims: true, ..*self }, &[x])
    }

    /// A result that has kept its axes, as the user asked for it.
    #[track_caller]
    fn finished(&self, kept: &Tensor, dtype: Dtype) -> Result<Tensor> {
        kept.cast(dtype)?.reshaped(&self.reduced_shape(&kept.lengths()))
    }
}

impl Tensor {
    /// The population variance over `axes`, or over all if `None`: the mean squared distance from the mean. It is ∞ if
    /// the sum of those squares overflows.
    ///
    /// ```
    /// let x = gannet::Tensor::from_vec([2, 2], vec![1f32, 3., 10., 10.])?;
    /// assert_eq!(x.variance(Some(&[1]), false)?.to_vec::<f32>()?, [1., 0.]);
    /// # Ok::<(), gannet::Error>(())
    /// ```
    #[track_caller]
    pub fn variance(&self, axes: Option<&[isize]>, keepdims: bool) -> Result<Self> {
        self.variance_as("variance", formula!("variance", |squares; count| squares / count), axes, keepdims)
    }

    /// The square root of [`Self::variance`]. Where it is 0, so is its gradient.
    #[track_caller]
    pub fn stddev(&self, axes: Option<&[isize]>, keepdims: bool) -> Result<Self> {
        let op = "stddev";
        let stddev = self.variance_as(op, root_mean(), axes, keepdims)?;
        // The squares of `f16` cannot overflow their `f32` sum.
        if self.dtype() == Dtype::F16 || is_known_to_be_finite(&stddev.widened()?) {
            return Ok(stddev);
        }
        let kept = self.detach().variance_as(op, root_mean(), axes, true)?;
        let factor = shrink_for(&kept.widened()?)?.cast(stddev.dtype())?;
        let shrunk = self.mul(&factor.cast(self.dtype())?)?.variance_as(op, root_mean(), axes, keepdims)?;
        shrunk.div(&factor.reshaped(&shrunk.lengths())?)
    }

    #[track_caller]
    fn variance_as(
        &self,
        op: &'static str,
        finish: &'static Formula,
        axes: Option<&[isize]>,
        keepdims: bool,
    ) -> Result<Self> {
        if self.dtype().is_complex() {
            let of_parts =
                composite(op, || self.real()?.variance(axes, keepdims)?.add(&self.imag()?.variance(axes, keepdims)?))?;
            return finish.apply(&[&of_parts], &[1.0], of_parts.dtype());
        }
        self.expect_float(op)?;
        let sum = self.reduction(op, Fold::Sum, axes, keepdims)?;
        let count = sum.count(&self.lengths());
        let mean = blame!(op, sum.kept(Fold::Sum, self)?.div_count(count));
        let squares = apply(SumOfTerms { name: op, term: Term::Square, axes: sum.axes }, &[self, &mean])?;
        // An open count cannot be a formula's parameter.
        let (squares, count) =
            if count.is_open() { (squares.div_count(count)?, 1) } else { (squares, count.example()) };
        sum.finished(&finish.apply(&[&squares], &[count as f64], squares.dtype())?, self.dtype())
    }

    /// The `p`-norm of the elements over `axes`, or over all if `None`. With `p` of 0 it counts those that are not 0;
    /// with ±∞ it is the largest or smallest magnitude. Its gradient at 0 is 0.
    #[track_caller]
    pub fn norm(&self, axes: Option<&[isize]>, keepdims: bool, p: f64) -> Result<Self> {
        let op = "norm";
        let shape = self.sizes();
        if self.dtype().is_complex() {
            return blame!(op, self.abs()).norm(axes, keepdims, p);
        }
        self.expect_float(op)?;
        let sum = self.reduction(op, Fold::Sum, axes, keepdims)?;
        ensure!(!p.is_nan(), Domain, op, "{shape:?}: p is NaN");
        let dtype = compute_type([self.dtype()]);
        let zero = Self::splat(&[], 0.0, dtype, self.device())?;
        let terms = |term| SumOfTerms { name: op, term, axes: sum.axes };
        let norm = match p {
            0.0 => blame!(op, sum.kept(Fold::Sum, &formula!("norm", |x| x.ne(0.0)).apply(&[self], &[], self.dtype())?)),
            1.0 => apply(terms(Term::Abs), &[self, &zero])?,
            2.0 => self.euclidean_norm(terms(Term::Square), &zero)?,
            _ if p > 0.0 && self.is_empty() => apply(terms(Term::Abs), &[self, &zero])?,
            _ => blame!(op, self.abs()?.norm_of_magnitudes(sum, p)),
        };
        sum.finished(&norm, self.dtype())
    }

    #[track_caller]
    fn euclidean_norm(&self, squares: SumOfTerms, zero: &Self) -> Result<Self> {
        let root = |sums: &Self| root_mean().apply(&[sums], &[1.0], sums.dtype());
        let sums = apply(squares, &[self, zero])?;
        // The squares of `f16` cannot overflow their `f32` sum, and the factor would be 0 as an `f16`.
        if self.dtype() == Dtype::F16 || is_known_to_be_finite(&sums) {
            return root(&sums);
        }
        let factor = shrink_for(&sums)?;
        let shrunk = self.mul(&factor.cast(self.dtype())?)?;
        root(&apply(squares, &[&shrunk, zero])?)?.div(&factor)
    }

    #[track_caller]
    fn norm_of_magnitudes(&self, sum: Reduction, p: f64) -> Result<Self> {
        let extreme = sum.kept(if p > 0.0 { Fold::Max } else { Fold::Min }, self)?;
        if p.is_infinite() {
            return Ok(extreme);
        }
        // In units of the magnitude that matters most, no power overflows and not all underflow.
        let (unit, dtype) = (extreme.detach(), extreme.dtype());
        let unit =
            formula!("norm", |x| (x.gt(0.0) * x.lt(f64::INFINITY)).select(x, 1.0)).apply(&[&unit], &[], dtype)?;
        let powers = formula!("norm", |x, unit; p| (x / unit).call_with(Pow, &[p]));
        // The powers of half floats are twice their size, so they are taken a half at a time.
        let longest = (0..self.rank()).filter(|&axis| sum.folds(axis)).max_by_key(|&axis| self.sizes()[axis]);
        let parts = match longest.filter(|&axis| dtype != self.dtype() && !self.lengths()[axis].is_open()) {
            Some(axis) => self.split(axis as isize, &[self.sizes()[axis] / 2, self.sizes()[axis].div_ceil(2)])?,
            None => vec![self.clone()],
        };
        let mut total = sum.kept(Fold::Sum, &powers.apply(&[&parts[0], &unit], &[p], dtype)?)?;
        if let Some(second) = parts.get(1) {
            total = total.add(&sum.kept(Fold::Sum, &powers.apply(&[second, &unit], &[p], dtype)?)?)?;
        }
        let root = formula!("norm", |sum, unit; root| sum.eq(0.0).select(0.0, sum).call_with(Pow, &[root]) * unit);
        root.apply(&[&total, &unit], &[1.0 / p], dtype)
    }

    /// `log(sum(exp(x)))` along `axis`, without overflow. It is -∞, with a gradient of 0, if all the elements are or
    /// there are none.
    #[track_caller]
    pub fn logsumexp(&self, axis: isize, keepdims: bool) -> Result<Self> {
        let op = "logsumexp";
        self.expect_float(op)?;
        let max = self.reduction(op, Fold::Max, Some(&[axis]), keepdims)?;
        // The result does not depend on the shift, so no gradient need pass through it.
        let largest = blame!(op, max.kept(Fold::Max, &self.detach()));
        let dtype = largest.dtype();
        let shift =
            formula!("logsumexp", |x| x.abs().lt(f64::INFINITY).select(x, 0.0)).apply(&[&largest], &[], dtype)?;
        let sum = apply(SumOfTerms { name: op, term: Term::Exp, axes: max.axes }, &[self, &shift])?;
        let result = formula!("logsumexp", |sum, shift| sum.call(Log) + shift).apply(&[&sum, &shift], &[], dtype)?;
        max.finished(&result, self.dtype())
    }
}
