//! Arithmetic and rounding. Operands broadcast from the right, and integers wrap.

use gannet_kernels::map::Expr;
use gannet_kernels::math::Function::{Fmod, Pow};

use super::Typing::{Analytic, Reals};
use crate::apply::apply_in_place;
use crate::storage::is_unique;
use crate::{Result, Tensor};

elementwise! {
    /// `self + other`, broadcast.
    ///
    /// ```
    /// use gannet::Tensor;
    ///
    /// let (column, row) = (Tensor::from_vec([2, 1], vec![10, 20])?, Tensor::from_vec([2], vec![1, 2])?);
    /// assert_eq!(column.add(&row)?.to_vec::<i32>()?, [11, 12, 21, 22]);
    /// # Ok::<(), gannet::Error>(())
    /// ```
    Numbers fn add(x, other) = x + other;
    /// `self - other`, broadcast.
    Numbers fn sub(x, other) = x - other;
    /// `self * other`, broadcast.
    Numbers fn mul(x, other) = x * other;
    /// `self / other`, broadcast. For integers see [`Self::floor_div`].
    Analytic fn div(x, other) = x / other;
    /// The larger of each pair, or NaN if either is. Equal values share the gradient.
    Reals fn maximum(x, other) = x.maximum(other);
    /// The smaller of each pair, or NaN if either is. Equal values share the gradient.
    Reals fn minimum(x, other) = x.minimum(other);
    /// `self` to the power `exponent`, broadcast.
    Analytic fn pow(x, exponent) = x.call_with(Pow, &[exponent]);

    /// `self + scalar`.
    Numbers fn add_scalar(x; scalar) = x + scalar;
    /// `self * scalar`.
    Numbers fn mul_scalar(x; scalar) = x * scalar;
    /// `self / scalar`.
    Analytic fn div_scalar(x; scalar) = x / scalar;

    /// `-self`.
    Numbers fn neg(x) = -x;
    /// `self * self`.
    Numbers fn square(x) = x * x;
    /// The square root.
    Analytic fn sqrt(x) = x.sqrt();
    /// `1 / sqrt(self)`.
    Analytic fn rsqrt(x) = 1.0 / x.sqrt();
    /// `1 / self`.
    Analytic fn reciprocal(x) = 1.0 / x;

    /// Rounds down.
    Reals fn floor(x) = x.floor();
    /// Rounds up.
    Reals fn ceil(x) = x.ceil();
    /// Rounds to the nearest whole number, halves to even.
    Reals fn round(x) = x.round();
    /// Rounds toward zero.
    Reals fn trunc(x) = x.trunc();
}

/// C's remainder of `a / b`, and whether Python's differs from it by one `b`.
fn remainder<'b>(a: Expr<'b>, b: Expr<'b>) -> (Expr<'b>, Expr<'b>) {
    let remainder = a.call_with(Fmod, &[b]);
    (remainder, (remainder * b.sign()).lt(0.0))
}

impl Tensor {
    /// The absolute value, which is real for a complex number. Its gradient at 0 is 0.
    #[inline(never)]
    #[track_caller]
    pub fn abs(&self) -> Result<Self> {
        if self.dtype().is_complex() {
            return Ok(blame!("abs", self.real()?.hypot(&self.imag()?)));
        }
        formula!("abs", |x| x.abs()).checked(Reals, &[self], &[])
    }

    /// -1, 0 or 1, and NaN for NaN. For a complex number it is `self / self.abs()`, or 0.
    #[inline(never)]
    #[track_caller]
    pub fn sign(&self) -> Result<Self> {
        if self.dtype().is_complex() {
            let size = self.abs()?;
            let direction = formula!("sign", |z, size| size.eq(0.0).select(0.0, z / size));
            return direction.apply(&[self, &size], &[], self.dtype());
        }
        formula!("sign", |x| x.sign()).checked(Reals, &[self], &[])
    }

    /// The quotient rounded down, as Python's `//`. An integer divisor of zero is an error.
    #[track_caller]
    pub fn floor_div(&self, other: &Self) -> Result<Self> {
        let formula = if self.dtype().is_float() {
            formula!("floor_div", |a, b| {
                let (remainder, adjust) = remainder(a, b);
                b.eq(0.0).select(a / b, (a - remainder) / b - adjust).round()
            })
        } else {
            formula!("floor_div", |a, b| a / b)
        };
        formula.checked(Reals, &[self, other], &[])
    }

    /// The remainder with the sign of `other`, as Python's `%`. An integer divisor of zero is an error.
    #[track_caller]
    pub fn rem(&self, other: &Self) -> Result<Self> {
        let formula = if self.dtype().is_float() {
            formula!("rem", |a, b| {
                let (remainder, adjust) = remainder(a, b);
                adjust.select(remainder + b, remainder)
            })
        } else {
            formula!("rem", |a, b| a - a / b * b)
        };
        formula.checked(Reals, &[self, other], &[])
    }

    /// `self` to the power `exponent`.
    #[track_caller]
    pub fn pow_scalar(&self, exponent: f64) -> Result<Self> {
        let formula = match exponent {
            2.0 => formula!("pow_scalar", |x| x * x),
            3.0 => formula!("pow_scalar", |x| x * x * x),
            0.5 => formula!("pow_scalar", |x| x.sqrt()),
            -0.5 => formula!("pow_scalar", |x| 1.0 / x.sqrt()),
            -1.0 => formula!("pow_scalar", |x| 1.0 / x),
            _ => formula!("pow_scalar", |x; exponent| x.call_with(Pow, &[exponent])),
        };
        formula.checked(Analytic, &[self], &[exponent])
    }

    /// Limits each value to `min..=max`; an infinite bound is none. NaN stays NaN. The gradient at a bound is 0.
    #[track_caller]
    pub fn clamp(&self, min: f64, max: f64) -> Result<Self> {
        ensure!(!min.is_nan() && !max.is_nan(), Domain, "clamp", "{:?}: a bound of {min}..={max} is NaN", self.sizes());
        let bound =
            |bound: f64| if self.dtype().is_float() { bound } else { bound.clamp(i64::MIN as f64, i64::MAX as f64) };
        formula!("clamp", |x; min, max| {
            let raised = x.le(min).select(min, x);
            raised.ge(max).select(max, raised)
        })
        .checked(Reals, &[self], &[bound(min), bound(max)])
    }

    /// The sum of two tensors of one shape and dtype, in the storage of either if nothing else holds it.
    #[track_caller]
    pub(crate) fn add_reusing(self, other: Self) -> Result<Self> {
        let (mut total, other) = if is_unique(&self) { (self, other) } else { (other, self) };
        let op = formula!("add", |a, b| a + b).op(&[], total.dtype());
        apply_in_place(op, std::slice::from_mut(&mut total), &[&other])?;
        Ok(total)
    }
}
