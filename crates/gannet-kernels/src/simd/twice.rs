//! Two vectors worked as one, so that a long chain of dependent steps keeps the processor busy.

use std::ops::{Add, BitAnd, BitOr, Div, Mul, Neg, Not, Sub};

use super::{Mask, Real, Vector};

/// The lower lanes, then the upper.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Twice<V>(V, V);

impl<V> Twice<Twice<V>> {
    #[inline(always)]
    pub fn join([a, b, c, d]: [V; 4]) -> Self {
        Twice(Twice(a, b), Twice(c, d))
    }

    #[inline(always)]
    pub fn parts(self) -> [V; 4] {
        [self.0.0, self.0.1, self.1.0, self.1.1]
    }
}

/// Defines methods that apply the same method to each half.
macro_rules! halves {
    ($($name:ident($($arg:ident),*) -> $result:ty;)*) => {$(
        #[inline(always)]
        fn $name(self $(, $arg: Self)*) -> $result {
            Twice(self.0.$name($($arg.0),*), self.1.$name($($arg.1),*))
        }
    )*};
}

macro_rules! operator {
    ($($bound:ident: $name:ident $method:ident($($arg:ident)?);)*) => {$(
        impl<V: $bound> $name for Twice<V> {
            type Output = Self;
            halves! { $method($($arg)?) -> Self; }
        }
    )*};
    ($($name:ident<f64> $method:ident),*) => {$(
        impl<V: Real> $name<f64> for Twice<V> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: f64) -> Self {
                self.$method(Self::constant(other))
            }
        }
    )*};
}

operator! {
    Real: Add add(other);
    Real: Sub sub(other);
    Real: Mul mul(other);
    Real: Div div(other);
    Real: Neg neg();
    Mask: BitAnd bitand(other);
    Mask: BitOr bitor(other);
    Mask: Not not();
}
operator!(Add<f64> add, Sub<f64> sub, Mul<f64> mul);

impl<M: Mask> Mask for Twice<M> {
    #[inline(always)]
    fn any(self) -> bool {
        (self.0 | self.1).any()
    }
}

impl<V: Real> Real for Twice<V> {
    type Mask = Twice<V::Mask>;
    const DOUBLE: bool = V::DOUBLE;
    const FUSED: bool = V::FUSED;
    const SCALES_AT_ONCE: bool = V::SCALES_AT_ONCE;

    halves! {
        mul_add(factor, addend) -> Self;
        sqrt() -> Self;
        min(other) -> Self;
        max(other) -> Self;
        lt(other) -> Self::Mask;
        le(other) -> Self::Mask;
        eq(other) -> Self::Mask;
        and(other) -> Self;
        or(other) -> Self;
        xor(other) -> Self;
        shift_to_exponent() -> Self;
        shift_from_exponent() -> Self;
        round() -> Self;
        floor() -> Self;
        scale(exponent) -> Self;
        scale_normal(exponent) -> Self;
    }

    #[inline(always)]
    fn constant(value: f64) -> Self {
        Self(V::constant(value), V::constant(value))
    }

    #[inline(always)]
    fn from_bits(bits: u64) -> Self {
        Self(V::from_bits(bits), V::from_bits(bits))
    }

    #[inline(always)]
    fn select(mask: Self::Mask, if_set: Self, otherwise: Self) -> Self {
        Self(V::select(mask.0, if_set.0, otherwise.0), V::select(mask.1, if_set.1, otherwise.1))
    }

    #[inline(always)]
    fn scale_unless(self, vanishes: Self::Mask, exponent: Self) -> Self {
        Self(self.0.scale_unless(vanishes.0, exponent.0), self.1.scale_unless(vanishes.1, exponent.1))
    }

    #[inline(always)]
    fn split(self) -> (Self, Self) {
        let (lower, upper) = (self.0.split(), self.1.split());
        (Self(lower.0, upper.0), Self(lower.1, upper.1))
    }

    #[inline(always)]
    fn outlined<T>(f: impl FnOnce() -> T) -> T {
        V::outlined(f)
    }
}

impl<V: Vector> Vector for Twice<V> {
    type Elem = V::Elem;
    const LANES: usize = 2 * V::LANES;

    intrinsics! {
        fn splat(value: V::Elem) -> Self = Self(V::splat(value), V::splat(value));
        fn sum(self) -> V::Elem = (self.0 + self.1).sum();
        fn largest(self) -> V::Elem = self.0.max(self.1).largest();
        fn lane_numbers() -> Self = Self(V::lane_numbers(), V::lane_numbers() + V::LANES as f64);
        fn first_lanes(len: usize) -> Self::Mask = Twice(V::first_lanes(len), V::first_lanes(len.saturating_sub(V::LANES)));
    }
    intrinsics! {
        unsafe fn load(source: *const V::Elem) -> Self = Self(V::load(source), V::load(source.add(V::LANES)));
        unsafe fn store(self, destination: *mut V::Elem) -> () = {
            self.0.store(destination);
            self.1.store(destination.add(V::LANES))
        };
        unsafe fn load_partial(source: *const V::Elem, len: usize) -> Self = if len > V::LANES {
            Self(V::load(source), V::load_partial(source.add(V::LANES), len - V::LANES))
        } else {
            Self(V::load_partial(source, len), V::constant(0.0))
        };
        unsafe fn store_partial(self, destination: *mut V::Elem, len: usize) -> () = if len > V::LANES {
            self.0.store(destination);
            self.1.store_partial(destination.add(V::LANES), len - V::LANES)
        } else {
            self.0.store_partial(destination, len)
        };
    }
}
