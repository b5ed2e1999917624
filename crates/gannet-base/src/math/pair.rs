//! Numbers held as the sum of two floats, for the steps in which one rounding would be too many.

use std::ops::{Add, Div, Mul, Neg, Sub};

use super::Real;
use super::lanes::Lanes;

/// `hi + lo`, with `lo` much the smaller. Operations leave their results unnormalised.
#[derive(Clone, Copy)]
pub(super) struct Pair<R> {
    pub hi: R,
    pub lo: R,
}

impl<R: Real> Pair<R> {
    #[inline(always)]
    pub fn exact(hi: R) -> Self {
        // Adding negative zero changes nothing, so the compiler drops it.
        Self { hi, lo: R::constant(-0.0) }
    }

    /// The constant `hi + lo`.
    #[inline(always)]
    pub fn constant(hi: f64, lo: f64) -> Self {
        Self { hi: R::constant(hi), lo: R::constant(if R::DOUBLE { lo } else { hi - f64::from(hi as f32) }) }
    }

    #[inline(always)]
    pub fn ln_2() -> Self {
        Self::constant(std::f64::consts::LN_2, 2.319_046_813_846_299_6e-17)
    }

    #[inline(always)]
    pub fn sum(a: R, b: R) -> Self {
        let hi = a + b;
        let from_b = hi - a;
        Self { hi, lo: (a - (hi - from_b)) + (b - from_b) }
    }

    /// The exact sum, if `large` is zero or has no smaller an exponent than `small`.
    #[inline(always)]
    pub fn ordered_sum(large: R, small: R) -> Self {
        let hi = large + small;
        Self { hi, lo: (large - hi) + small }
    }

    #[inline(always)]
    pub fn product(a: R, b: R) -> Self {
        let hi = a * b;
        if R::FUSED {
            return Self { hi, lo: a.mul_add(b, -hi) };
        }
        let upper_half = R::from_bits(u64::MAX << if R::DOUBLE { 27 } else { 12 });
        let (a_hi, b_hi) = (a.and(upper_half), b.and(upper_half));
        let (a_lo, b_lo) = (a - a_hi, b - b_hi);
        Self { hi, lo: a_hi * b_hi - hi + a_hi * b_lo + a_lo * b_hi + a_lo * b_lo }
    }

    #[inline(always)]
    pub fn select(mask: R::Mask, if_set: Self, otherwise: Self) -> Self {
        Self { hi: R::select(mask, if_set.hi, otherwise.hi), lo: R::select(mask, if_set.lo, otherwise.lo) }
    }

    #[inline(always)]
    pub fn value(self) -> R {
        self.hi + self.lo
    }

    /// The same number with `lo` below half an ulp of `hi`.
    #[inline(always)]
    pub fn normalised(self) -> Self {
        Self::ordered_sum(self.hi, self.lo)
    }

    /// [`Self::normalised`] after a cancellation that may have left `hi` the smaller half.
    #[inline(always)]
    pub fn renormalised(self) -> Self {
        Self::sum(self.hi, self.lo)
    }

    /// [`Self::value`], even if `hi` has overflowed and left `lo` meaningless.
    #[inline(always)]
    pub fn value_or_overflow(self) -> R {
        R::select(self.hi.abs().below(f64::INFINITY), self.value(), self.hi)
    }

    /// The product with a power of two.
    #[inline(always)]
    pub fn scaled(self, factor: R) -> Self {
        Self { hi: self.hi * factor, lo: self.lo * factor }
    }

    /// The significand and the exponent of a positive finite number.
    #[inline(always)]
    pub fn split(self) -> (Self, R) {
        let (hi, exponent) = self.hi.split();
        (Self { hi, lo: self.lo / self.hi * hi }, exponent)
    }

    /// Negated in the lanes where `sign`, which is a zero, is negative.
    #[inline(always)]
    pub fn flipped(self, sign: R) -> Self {
        Self { hi: self.hi.xor(sign), lo: self.lo.xor(sign) }
    }

    /// With `small` added to the low half.
    #[inline(always)]
    pub fn nudged(self, small: R) -> Self {
        Self { hi: self.hi, lo: self.lo + small }
    }
}

/// `a * b + c` where the sum cancels, with no error from the product whether or not the processor fuses the two.
#[inline(always)]
pub(super) fn residual<R: Real>(a: R, b: R, c: R) -> R {
    if R::FUSED {
        return a.mul_add(b, c);
    }
    let product = Pair::product(a, b);
    (product.hi + c) + product.lo
}

macro_rules! operator {
    ($($name:ident $method:ident($a:ident, $b:ident: $other:ty) $body:block)*) => {$(
        impl<R: Real> $name<$other> for Pair<R> {
            type Output = Self;

            #[inline(always)]
            fn $method($a, $b: $other) -> Self $body
        }
    )*};
}

operator! {
    Add add(self, other: R) { Self::sum(self.hi, other).nudged(self.lo) }
    Add add(self, other: Pair<R>) { Self::sum(self.hi, other.hi).nudged(self.lo + other.lo) }
    Sub sub(self, other: Pair<R>) { self + -other }
    Mul mul(self, other: R) {
        let Self { hi, lo } = Self::product(self.hi, other);
        Self { hi, lo: self.lo.mul_add(other, lo) }
    }
    Mul mul(self, other: Pair<R>) {
        let Self { hi, lo } = Self::product(self.hi, other.hi);
        Self { hi, lo: self.lo.mul_add(other.hi, self.hi.mul_add(other.lo, lo)) }
    }
    Div div(self, other: Pair<R>) {
        let inverse = R::constant(1.0) / other.hi;
        let hi = self.hi * inverse;
        Self { hi, lo: (-hi).mul_add(other.lo, residual(-hi, other.hi, self.hi) + self.lo) * inverse }
    }
}

impl<R: Real> Neg for Pair<R> {
    type Output = Self;

    #[inline(always)]
    fn neg(self) -> Self {
        Self { hi: -self.hi, lo: -self.lo }
    }
}
