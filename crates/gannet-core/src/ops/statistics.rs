//! Variances, norms and `logsumexp`.

use gannet_kernels::map::compute_type;
use gannet_kernels::math::Function::{Log, Pow};
use gannet_kernels::reduce::{Fold, Term};

use super::elementwise::Formula;
use super::fused::{shrink_by, shrink_for};
use super::{Reduction, SumOfTerms};
use crate::apply::{apply, composite};
use crate::ir::is_tracing;
use crate::{Dtype, Result, Tensor};

/// Its square is less than one over any count, so it makes a sum of squares fit if their mean does.
const SHRINK_TO_MEAN: f64 = 1.0 / (1u64 << 32) as f64;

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
    /// The population variance over `axes`, or over all if `None`: the mean squared distance from the mean.
    ///
    /// ```
    /// let x = gannet::Tensor::from_vec([2, 2], vec![1f32, 3., 10., 10.])?;
    /// assert_eq!(x.variance(Some(&[1]), false)?.to_vec::<f32>()?, [1., 0.]);
    /// # Ok::<(), gannet::Error>(())
    /// ```
    #[track_caller]
    pub fn variance(&self, axes: Option<&[isize]>, keepdims: bool) -> Result<Self> {
        let op = "variance";
        if self.dtype().is_complex() {
            return composite(op, || {
                self.real()?.variance(axes, keepdims)?.add(&self.imag()?.variance(axes, keepdims)?)
            });
        }
        let sum = self.reduction(op, Fold::Sum, axes, keepdims)?;
        let count = sum.count(&self.lengths());
        let [mean, squares] = self.mean_and_squares(op, sum)?;
        if is_known_to_be_finite(&squares) {
            return sum.finished(&squares.div_count(count)?, self.dtype());
        }
        // A smaller factor would make the gradient of the last quotient overflow.
        let factor = shrink_by(&squares, SHRINK_TO_MEAN)?;
        let shrunk = SumOfTerms::shrunk_squares(op, sum.axes, [self, &mean, &factor, &squares])?;
        sum.finished(&shrunk.div_count(count)?.div(&factor.square()?)?, self.dtype())
    }

    /// [`Self::variance`] over `axes`, which stay. It is not finite if the sum of the squares overflows.
    #[track_caller]
    pub(super) fn plain_variance(&self, axes: &[isize]) -> Result<Self> {
        self.variance_as("variance", formula!("variance", |squares; count| squares / count), Some(axes), true)
    }

    /// The square root of [`Self::variance`]. Where it is 0, so is its gradient.
    #[track_caller]
    pub fn stddev(&self, axes: Option<&[isize]>, keepdims: bool) -> Result<Self> {
        let op = "stddev";
        if self.dtype().is_complex() {
            return composite(op, || {
                let parts = [self.real()?.stddev(axes, keepdims)?, self.imag()?.stddev(axes, keepdims)?];
                Self::complex(&parts[0], &parts[1])?.abs()
            });
        }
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
        let sum = self.reduction(op, Fold::Sum, axes, keepdims)?;
        let count = sum.count(&self.lengths());
        let [_, squares] = self.mean_and_squares(op, sum)?;
        // An open count cannot be a formula's parameter.
        let (squares, count) =
            if count.is_open() { (squares.div_count(count)?, 1) } else { (squares, count.example()) };
        sum.finished(&finish.apply(&[&squares], &[count as f64], squares.dtype())?, self.dtype())
    }

    /// The mean over the axes of `sum`, which stay, and the sum of the squared distances from it.
    #[track_caller]
    fn mean_and_squares(&self, op: &'static str, sum: Reduction) -> Result<[Self; 2]> {
        self.expect_float(op)?;
        let mean = blame!(op, sum.kept(Fold::Sum, self)?.div_count(sum.count(&self.lengths())));
        let squares = apply(SumOfTerms::new(op, Term::Square, sum.axes), &[self, &mean])?;
        Ok([mean, squares])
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
        let terms = |term| SumOfTerms::new(op, term, sum.axes);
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
        // The squares of `f16` cannot overflow their `f32` sum.
        if self.dtype() == Dtype::F16 || is_known_to_be_finite(&sums) {
            return root(&sums);
        }
        let factor = shrink_for(&sums)?;
        root(&SumOfTerms::shrunk_squares("norm", squares.axes, [self, zero, &factor, &sums])?)?.div(&factor)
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
        let sum = apply(SumOfTerms::new(op, Term::Exp, max.axes), &[self, &shift])?;
        let result = formula!("logsumexp", |sum, shift| sum.call(Log) + shift).apply(&[&sum, &shift], &[], dtype)?;
        max.finished(&result, self.dtype())
    }
}
