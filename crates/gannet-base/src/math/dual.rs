//! Numbers that carry their derivative with respect to one parameter.

use std::ops::{Add, Mul, Neg, Sub};

use super::Real;
use super::lanes::Lanes;

#[derive(Clone, Copy)]
pub(super) struct Dual<R> {
    pub value: R,
    pub slope: R,
}

impl<R: Real> Dual<R> {
    #[inline(always)]
    pub fn constant(value: f64) -> Self {
        Self { value: R::constant(value), slope: R::constant(0.0) }
    }

    #[inline(always)]
    pub fn select(mask: R::Mask, if_set: Self, otherwise: Self) -> Self {
        Self {
            value: R::select(mask, if_set.value, otherwise.value),
            slope: R::select(mask, if_set.slope, otherwise.slope),
        }
    }

    /// `f()` in the lanes of the mask, and `otherwise` in the rest; `f` is skipped if there are none.
    #[inline(always)]
    pub fn where_set(mask: R::Mask, f: impl FnOnce() -> Self, otherwise: Self) -> Self {
        let [value, slope] = R::where_set(
            mask,
            #[inline(always)]
            || {
                let Self { value, slope } = f();
                [value, slope]
            },
            [otherwise.value, otherwise.slope],
        );
        Self { value, slope }
    }

    #[inline(always)]
    pub fn recip(self) -> Self {
        let value = self.value.recip();
        Self { value, slope: -self.slope * value * value }
    }
}

macro_rules! operator {
    ($($name:ident $method:ident($a:ident $(, $b:ident: $other:ty)?) = $value:expr, $slope:expr;)*) => {$(
        impl<R: Real> $name$(<$other>)? for Dual<R> {
            type Output = Self;

            #[inline(always)]
            fn $method($a $(, $b: $other)?) -> Self {
                Self { value: $value, slope: $slope }
            }
        }
    )*};
}

operator! {
    Neg neg(self) = -self.value, -self.slope;
    Add add(self, other: R) = self.value + other, self.slope;
    Add add(self, other: Dual<R>) = self.value + other.value, self.slope + other.slope;
    Sub sub(self, other: Dual<R>) = self.value - other.value, self.slope - other.slope;
    Mul mul(self, other: R) = self.value * other, self.slope * other;
    Mul mul(self, other: Dual<R>) = self.value * other.value, self.slope.mul_add(other.value, self.value * other.slope);
}
