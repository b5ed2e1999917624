//! Lane-wise arithmetic: the vocabulary in which mathematical functions are written once for every back end.

use std::ops::{Add, BitAnd, BitOr, Div, Mul, Neg, Not, Sub};

/// One truth value per lane.
pub trait Mask: Copy + BitAnd<Output = Self> + BitOr<Output = Self> + Not<Output = Self> {
    /// Whether any lane is set. A function may use this only to skip work, never to change a lane's value.
    fn any(self) -> bool;
}

/// Lanes of `f32` or of `f64`. An `f64` on the right of an operator is rounded to the lanes' type.
#[expect(missing_docs, reason = "the rest are the float methods of the same names")]
pub trait Real:
    Copy
    + Add<Output = Self>
    + Sub<Output = Self>
    + Mul<Output = Self>
    + Div<Output = Self>
    + Neg<Output = Self>
    + Add<f64, Output = Self>
    + Sub<f64, Output = Self>
    + Mul<f64, Output = Self>
{
    type Mask: Mask;

    /// Whether the lanes are `f64`.
    const DOUBLE: bool;
    /// Whether [`Self::mul_add`] rounds once.
    const FUSED: bool;
    /// Whether [`Self::scale`] is one instruction, and so no slower than [`Self::scale_normal`].
    const SCALES_AT_ONCE: bool = false;
    /// The stored bits of the significand.
    const FRACTION_BITS: u32 = if Self::DOUBLE { 52 } else { 23 };
    /// What the stored exponent exceeds the true one by.
    const BIAS: f64 = if Self::DOUBLE { 1023.0 } else { 127.0 };
    /// The number from which on all values are whole.
    const WHOLE: f64 = (1u64 << Self::FRACTION_BITS) as f64;
    /// The smallest normal number.
    const MIN_NORMAL: f64 = if Self::DOUBLE { f64::MIN_POSITIVE } else { f32::MIN_POSITIVE as f64 };

    fn constant(value: f64) -> Self;

    /// `self * factor + addend`.
    fn mul_add(self, factor: Self, addend: Self) -> Self;
    fn sqrt(self) -> Self;
    /// `self` if it is less than `other`, else `other`: so a NaN in `other` is kept and one in `self` is not.
    fn min(self, other: Self) -> Self;
    /// `self` if it is greater than `other`, else `other`: so a NaN in `other` is kept and one in `self` is not.
    fn max(self, other: Self) -> Self;

    fn lt(self, other: Self) -> Self::Mask;
    fn le(self, other: Self) -> Self::Mask;
    fn eq(self, other: Self) -> Self::Mask;
    fn select(mask: Self::Mask, if_set: Self, otherwise: Self) -> Self;

    fn and(self, other: Self) -> Self;
    fn or(self, other: Self) -> Self;
    fn xor(self, other: Self) -> Self;
    /// The bits shifted left by `FRACTION_BITS`.
    fn shift_to_exponent(self) -> Self;
    /// The bits shifted right by `FRACTION_BITS`, with zeros coming in.
    fn shift_from_exponent(self) -> Self;

    /// Lanes with the given bits; `f32` takes the low half.
    fn from_bits(bits: u64) -> Self;

    /// Calls `f`, which must be `#[inline(always)]`, in a function of its own that has this type's instructions.
    #[inline(never)]
    fn outlined<T>(f: impl FnOnce() -> T) -> T {
        f()
    }

    /// `f()` in the lanes of the mask and `otherwise` in the rest; `f` is skipped if there are none.
    #[inline(always)]
    fn where_set<const N: usize>(mask: Self::Mask, f: impl FnOnce() -> [Self; N], otherwise: [Self; N]) -> [Self; N] {
        let mut values = otherwise;
        if mask.any() {
            for (value, chosen) in values.iter_mut().zip(f()) {
                *value = Self::select(mask, chosen, *value);
            }
        }
        values
    }

    /// Replaces `going` and `state` by `step` of them while any lane is going, at most `most` times.
    #[inline(always)]
    fn repeat<const N: usize>(
        most: u32,
        mut going: Self::Mask,
        mut state: [Self; N],
        step: impl Fn(Self::Mask, [Self; N]) -> (Self::Mask, [Self; N]),
    ) -> [Self; N] {
        for _ in 0..most {
            if !going.any() {
                break;
            }
            (going, state) = step(going, state);
        }
        state
    }

    #[inline(always)]
    fn gt(self, other: Self) -> Self::Mask {
        other.lt(self)
    }

    #[inline(always)]
    fn ge(self, other: Self) -> Self::Mask {
        other.le(self)
    }

    #[inline(always)]
    fn is_nan(self) -> Self::Mask {
        !self.eq(self)
    }

    #[inline(always)]
    fn sign_bit(self) -> Self {
        self.and(Self::constant(-0.0))
    }

    #[inline(always)]
    fn abs(self) -> Self {
        self.and(Self::from_bits(if Self::DOUBLE { u64::MAX >> 1 } else { (u32::MAX >> 1) as u64 }))
    }

    #[inline(always)]
    fn copysign(self, sign: Self) -> Self {
        self.abs().or(sign.sign_bit())
    }

    /// The square root of a positive normal number, within one unit in the last place.
    #[inline(always)]
    fn quick_sqrt(self) -> Self {
        self.sqrt()
    }

    /// The nearest whole number, halves to even.
    #[inline(always)]
    fn round(self) -> Self {
        self.round_by_adding()
    }

    /// [`Self::round`] without an instruction for it.
    #[inline(always)]
    fn round_by_adding(self) -> Self {
        let size = self.abs();
        Self::select(size.lt(Self::constant(Self::WHOLE)), (size + Self::WHOLE - Self::WHOLE).or(self.sign_bit()), self)
    }

    #[inline(always)]
    fn floor(self) -> Self {
        let nearest = self.round();
        Self::select(nearest.gt(self), nearest - 1.0, nearest)
    }

    #[inline(always)]
    fn ceil(self) -> Self {
        -(-self).floor()
    }

    #[inline(always)]
    fn trunc(self) -> Self {
        self.abs().floor().or(self.sign_bit())
    }

    /// `2^self`, for a whole `self` that gives a normal number.
    #[inline(always)]
    fn power_of_two(self) -> Self {
        (self + (Self::WHOLE + Self::BIAS)).shift_to_exponent()
    }

    /// `self * 2^exponent` rounded once, for `self` near 1 and a whole `exponent` within `2 * (BIAS - 2)` of zero.
    #[inline(always)]
    fn scale(self, exponent: Self) -> Self {
        let half = exponent.mul_add(Self::constant(0.5), Self::constant(1.5 * Self::WHOLE)) - 1.5 * Self::WHOLE;
        self * half.power_of_two() * (exponent - half).power_of_two()
    }

    /// [`Self::scale`] where `2^exponent` is a normal number.
    #[inline(always)]
    fn scale_normal(self, exponent: Self) -> Self {
        self * exponent.power_of_two()
    }

    /// [`Self::scale`], but zero at full speed in the lanes of the mask, whatever they hold.
    #[inline(always)]
    fn scale_unless(self, vanishes: Self::Mask, exponent: Self) -> Self {
        let zero = Self::constant(0.0);
        Self::select(vanishes, zero, self).scale(Self::select(vanishes, zero, exponent))
    }

    /// The significand in `[1, 2)` and the exponent of a positive finite number, which may be subnormal.
    #[inline(always)]
    fn split(self) -> (Self, Self) {
        let subnormal = self.lt(Self::constant(Self::MIN_NORMAL));
        let normal = Self::select(subnormal, self * Self::WHOLE, self);
        let stored = normal.shift_from_exponent().or(Self::constant(Self::WHOLE)) - (Self::WHOLE + Self::BIAS);
        let significand = normal.and(Self::from_bits((1 << Self::FRACTION_BITS) - 1)).or(Self::constant(1.0));
        (significand, Self::select(subnormal, stored - f64::from(Self::FRACTION_BITS), stored))
    }
}
