//! Small lane-wise idioms that the functions share.

use super::Real;

pub(super) trait Lanes: Real {
    /// The share of a sum below which a term changes nothing.
    const NEGLIGIBLE: f64 = 0.125 / Self::WHOLE;

    #[inline(always)]
    fn is_positive_finite(self) -> Self::Mask {
        self.above(0.0) & self.below(f64::INFINITY)
    }

    #[inline(always)]
    fn below(self, limit: f64) -> Self::Mask {
        self.lt(Self::constant(limit))
    }

    #[inline(always)]
    fn above(self, limit: f64) -> Self::Mask {
        self.gt(Self::constant(limit))
    }

    #[inline(always)]
    fn is(self, value: f64) -> Self::Mask {
        self.eq(Self::constant(value))
    }

    /// Keeps NaN.
    #[inline(always)]
    fn at_most(self, limit: f64) -> Self {
        Self::constant(limit).min(self)
    }

    /// Keeps NaN.
    #[inline(always)]
    fn at_least(self, limit: f64) -> Self {
        Self::constant(limit).max(self)
    }

    /// `value` in the lanes of the mask, and `self` in the others.
    #[inline(always)]
    fn except(self, mask: Self::Mask, value: f64) -> Self {
        Self::select(mask, Self::constant(value), self)
    }

    #[inline(always)]
    fn negated_if(self, mask: Self::Mask) -> Self {
        Self::select(mask, -self, self)
    }

    /// Whether the sign bit is set, which tells the two zeros apart.
    #[inline(always)]
    fn has_minus(self) -> Self::Mask {
        Self::constant(1.0).or(self.sign_bit()).below(0.0)
    }

    /// `self * factor + addend`.
    #[inline(always)]
    fn affine(self, factor: f64, addend: f64) -> Self {
        self.mul_add(Self::constant(factor), Self::constant(addend))
    }

    /// `value - self`.
    #[inline(always)]
    fn taken_from(self, value: f64) -> Self {
        Self::constant(value) - self
    }

    #[inline(always)]
    fn recip(self) -> Self {
        Self::constant(1.0) / self
    }

    /// The whole number nearest to `self * factor`, which must be below a quarter of `WHOLE`.
    #[inline(always)]
    fn rounded_product(self, factor: f64) -> Self {
        self.affine(factor, 1.5 * Self::WHOLE) - 1.5 * Self::WHOLE
    }

    /// `scale` for a `self` below 64, spared the slow underflow where the result is surely zero.
    #[inline(always)]
    fn scale_down(self, exponent: Self) -> Self {
        self.scale_unless(exponent.below(-Self::BIAS - f64::from(Self::FRACTION_BITS) - 6.0), exponent)
    }

    /// What is left after taking away the nearest multiple of `period`, a power of two. Exact.
    #[inline(always)]
    fn wrapped(self, period: f64) -> Self {
        (self * (1.0 / period)).round().mul_add(Self::constant(-period), self)
    }

    #[inline(always)]
    fn is_odd(self) -> Self::Mask {
        self.wrapped(2.0).abs().is(1.0)
    }
}

impl<R: Real> Lanes for R {}
