//! Arithmetic and rounding. Operands broadcast from the right, and integers wrap.

use gannet_kernels::map::Expr;
use gannet_kernels::math::Function::{Fmod, Pow};

use super::Typing::{Floats, Numbers};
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
    Floats fn div(x, other) = x / other;
    /// The larger of each pair, or NaN if either is. Equal values share the gradient.
    Numbers fn maximum(x, other) = x.maximum(other);
    /// The smaller of each pair, or NaN if either is. Equal values share the gradient.
    Numbers fn minimum(x, other) = x.minimum(other);
    /// `self` to the power `exponent`, broadcast.
    Floats fn pow(x, exponent) = x.call_with(Pow, &[exponent]);

    /// `self + scalar`.
    Numbers fn add_scalar(x; scalar) = x + scalar;
    /// `self * scalar`.
    Numbers fn mul_scalar(x; scalar) = x * scalar;
    /// `self / scalar`.
    Floats fn div_scalar(x; scalar) = x / scalar;

    /// `-self`.
    Numbers fn neg(x) = -x;
    /// The absolute value. Its gradient at 0 is 0.
    Numbers fn abs(x) = x.abs();
    /// -1, 0 or 1, and NaN for NaN.
    Numbers fn sign(x) = x.sign();
    /// `self * self`.
    Numbers fn square(x) = x * x;
    /// The square root.
    Floats fn sqrt(x) = x.sqrt();
    /// `1 / sqrt(self)`.
    Floats fn rsqrt(x) = 1.0 / x.sqrt();
    /// `1 / self`.
    Floats fn reciprocal(x) = 1.0 / x;

    /// Rounds down.
    Numbers fn floor(x) = x.floor();
    /// Rounds up.
    Numbers fn ceil(x) = x.ceil();
    /// Rounds to the nearest whole number, halves to even.
    Numbers fn round(x) = x.round();
    /// Rounds toward zero.
    Numbers fn trunc(x) = x.trunc();
}

/// C's remainder of `a / b`, and whether Python's differs from it by one `b`.
fn remainder<'b>(a: Expr<'b>, b: Expr<'b>) -> (Expr<'b>, Expr<'b>) {
    let remainder = a.call_with(Fmod, &[b]);
    (remainder, (remainder * b.sign()).lt(0.0))
}

impl Tensor {
    /// The quotient rounded down, as Python's `//`. An integer divisor of zero is an error.
    #[track_caller]
    pub fn floor_div(&self, other: &Self) -> Result<Self> {
        let formula = match self.dtype().is_float() {
            true => formula!("floor_div", |a, b| {
                let (remainder, adjust) = remainder(a, b);
                b.eq(0.0).select(a / b, (a - remainder) / b - adjust).round()
            }),
            false => formula!("floor_div", |a, b| a / b),
        };
        formula.checked(Numbers, &[self, other], &[])
    }

    /// The remainder with the sign of `other`, as Python's `%`. An integer divisor of zero is an error.
    #[track_caller]
    pub fn rem(&self, other: &Self) -> Result<Self> {
        let formula = match self.dtype().is_float() {
            true => formula!("rem", |a, b| {
                let (remainder, adjust) = remainder(a, b);
                adjust.select(remainder + b, remainder)
            }),
            false => formula!("rem", |a, b| a - a / b * b),
        };
        formula.checked(Numbers, &[self, other], &[])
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
        formula.checked(Floats, &[self], &[exponent])
    }

    /// Limits each value to `min..=max`; an infinite bound is none. NaN stays NaN. The gradient at a bound is 0.
    #[track_caller]
    pub fn clamp(&self, min: f64, max: f64) -> Result<Self> {
        ensure!(!min.is_nan() && !max.is_nan(), Domain, "clamp", "{:?}: a bound of {min}..={max} is NaN", self.sizes());
        let bound = |bound: f64| if self.dtype().is_float() { bound } else { bound.clamp(f64::MIN, f64::MAX) };
        formula!("clamp", |x; min, max| {
            let raised = x.le(min).select(min, x);
            raised.ge(max).select(max, raised)
        })
        .checked(Numbers, &[self], &[bound(min), bound(max)])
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
