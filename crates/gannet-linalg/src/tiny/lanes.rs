//! Eight matrices at once, with an element of each in the lanes of one vector.

use std::ops::{Add, Div, Mul, Neg, Sub};

use crate::matrix::{Mat, MatMut};
use crate::scalar::{Scalar, keep_chunks_apart, normalising};

/// The matrices of a group.
pub(super) const LANES: usize = 8;
/// The most rows or columns that they have.
pub(super) const SIDE: usize = 8;

/// `f32` or `f64`.
pub(super) trait Real: Scalar + PartialOrd {
    fn sqrt(self) -> Self;
    fn abs(self) -> Self;
}

macro_rules! real {
    ($($type:ty),*) => {$(
        impl Real for $type {
            #[inline(always)]
            fn sqrt(self) -> Self {
                <$type>::sqrt(self)
            }

            #[inline(always)]
            fn abs(self) -> Self {
                <$type>::abs(self)
            }
        }
    )*};
}

real!(f32, f64);

/// No lane ever depends on another.
#[derive(Clone, Copy)]
#[repr(C, align(32))]
pub(super) struct Lanes<T>(pub [T; LANES]);

// SAFETY: it is floats, of 32 or 64 bytes in all, and so has no padding.
unsafe impl<T: Real> bytemuck::Zeroable for Lanes<T> {}
// SAFETY: as above.
unsafe impl<T: Real> bytemuck::Pod for Lanes<T> {}

/// The rows of a group's matrices.
pub(super) type Group<T> = [[Lanes<T>; SIDE]; SIDE];

/// A [`Lanes`] with `$value` in each `$lane`.
macro_rules! each {
    ($lane:ident => $value:expr) => {{
        let mut lanes = [T::ZERO; LANES];
        for $lane in 0..LANES {
            lanes[$lane] = $value;
        }
        Lanes(lanes)
    }};
}

impl<T: Real> Lanes<T> {
    pub const ZERO: Self = Self([T::ZERO; LANES]);
    pub const ONE: Self = Self([T::ONE; LANES]);

    #[inline(always)]
    pub fn of(value: f64) -> Self {
        Self([T::real(value); LANES])
    }

    #[inline(always)]
    pub fn sqrt(self) -> Self {
        each!(lane => self.0[lane].sqrt())
    }

    #[inline(always)]
    pub fn abs(self) -> Self {
        each!(lane => self.0[lane].abs())
    }

    /// `yes` where this is greater than `other`, and else `no`.
    #[inline(always)]
    pub fn if_above(self, other: Self, yes: Self, no: Self) -> Self {
        each!(lane => if self.0[lane] > other.0[lane] { yes.0[lane] } else { no.0[lane] })
    }

    /// The larger, or `other` if either is NaN.
    #[inline(always)]
    pub fn max(self, other: Self) -> Self {
        self.if_above(other, self, other)
    }

    /// This, negated where `model` is negative.
    #[inline(always)]
    pub fn signed_as(self, model: Self) -> Self {
        Self::ZERO.if_above(model, -self, self)
    }

    /// Exchanges `a` and `b` where this is greater than `other`.
    #[inline(always)]
    pub fn swap_if_above(self, other: Self, a: &mut Self, b: &mut Self) {
        (*a, *b) = (self.if_above(other, *b, *a), self.if_above(other, *a, *b));
    }

    /// The power of two that brings this size near 1, as far as the type and its reciprocals go.
    #[inline(always)]
    pub fn normalising(self) -> Self {
        let least = T::SMALLEST_SQUARE * T::EPSILON;
        each!(lane => T::real(normalising(self.0[lane].re()).max(least).min(1.0 / least)))
    }

    /// Whether any lane is not zero.
    #[inline(always)]
    pub fn any(self) -> bool {
        self.0 != [T::ZERO; LANES]
    }
}

macro_rules! operators {
    ($($operator:ident $method:ident $function:path),*) => {$(
        impl<T: Real> $operator for Lanes<T> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                each!(lane => $function(self.0[lane], other.0[lane]))
            }
        }
    )*};
}

operators!(Add add T::add, Sub sub T::sub, Mul mul T::mul, Div div T::over);

impl<T: Real> Neg for Lanes<T> {
    type Output = Self;

    #[inline(always)]
    fn neg(self) -> Self {
        each!(lane => -self.0[lane])
    }
}

/// A group of zeros.
#[inline(always)]
pub(super) fn zeros<T: Real>() -> Group<T> {
    [[Lanes::ZERO; SIDE]; SIDE]
}

/// Reads the group that starts at matrix `first`. That one stands in for any that are missing.
#[inline(always)]
pub(super) fn load<T: Real>(matrices: &[T], first: usize, [rows, columns]: [usize; 2], group: &mut Group<T>) {
    let len = rows * columns;
    let count = LANES.min(matrices.len() / (rows * columns) - first);
    let elements = bytemuck::cast_slice_mut(group.as_flattened_mut());
    MatMut::spaced(elements, [len, count], LANES)
        .copy_from(Mat::new(&matrices[first * len..], [count, len]).transposed());
    let elements = group.as_flattened_mut();
    if count < LANES {
        elements[..len]
            .iter_mut()
            .for_each(|element| *element = each!(lane => element.0[if lane < count { lane } else { 0 }]));
    }
    // They lie without gaps, and are spread out from the end.
    for row in (1..rows).rev() {
        for column in (0..columns).rev() {
            elements[row * SIDE + column] = elements[row * columns + column];
            keep_chunks_apart();
        }
    }
}

/// Writes as many of a group's matrices as there are from `first` on. The group is spoilt.
#[inline(always)]
pub(super) fn store<T: Real>(
    group: &mut [[Lanes<T>; SIDE]],
    [rows, columns]: [usize; 2],
    matrices: &mut [T],
    first: usize,
) {
    let len = rows * columns;
    let count = LANES.min(matrices.len() / (rows * columns) - first);
    let elements = group.as_flattened_mut();
    for row in 1..rows {
        for column in 0..columns {
            elements[row * columns + column] = elements[row * SIDE + column];
            keep_chunks_apart();
        }
    }
    let packed = Mat::spaced(bytemuck::cast_slice(elements), [len, count], LANES);
    MatMut::new(&mut matrices[first * len..], [count, len]).copy_from(packed.transposed());
}

/// The largest magnitude in each matrix, or NaN if it is not finite.
#[inline(always)]
pub(super) fn largest<T: Real>(rows: &[[Lanes<T>; SIDE]], columns: usize) -> Lanes<T> {
    let (mut size, mut not_finite) = (Lanes::ZERO, Lanes::ZERO);
    for row in rows {
        for &value in &row[..columns] {
            size = value.abs().max(size);
            not_finite = not_finite + value * Lanes::ZERO;
        }
    }
    size + not_finite
}

#[inline(always)]
pub(super) fn scale<T: Real>(rows: &mut [[Lanes<T>; SIDE]], columns: usize, factor: Lanes<T>) {
    for row in rows {
        for value in &mut row[..columns] {
            *value = *value * factor;
        }
    }
}

#[inline(always)]
pub(super) fn set_identity<T: Real>(group: &mut Group<T>, [rows, columns]: [usize; 2]) {
    for (row, values) in group[..rows].iter_mut().enumerate() {
        for (column, value) in values[..columns].iter_mut().enumerate() {
            *value = if row == column { Lanes::ONE } else { Lanes::ZERO };
        }
    }
}

#[inline(always)]
pub(super) fn dot<T: Real>(a: &[Lanes<T>], b: &[Lanes<T>]) -> Lanes<T> {
    let mut sum = Lanes::ZERO;
    for (&a, &b) in a.iter().zip(b) {
        sum = sum + a * b;
    }
    sum
}

/// Replaces each matrix by its symmetric part, and returns its largest magnitude and the largest asymmetry.
#[inline(always)]
pub(super) fn symmetrise<T: Real>(group: &mut Group<T>, n: usize) -> [Lanes<T>; 2] {
    let size = largest(&group[..n], n);
    let mut asymmetry = Lanes::ZERO;
    let half = Lanes::of(0.5);
    for row in 0..n {
        for column in 0..row {
            let (below, above) = (group[row][column], group[column][row]);
            asymmetry = (below - above).abs().max(asymmetry);
            group[row][column] = below * half + above * half;
            group[column][row] = group[row][column];
        }
    }
    [size, asymmetry]
}
