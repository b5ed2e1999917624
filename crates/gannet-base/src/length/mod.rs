//! The lengths of axes: numbers, or formulas in the names of open axes.

mod formula;

use std::fmt;
use std::ops::{Add, Div, Mul, Sub};

use smallvec::SmallVec;

pub use formula::{Factor, OpenShape, Term};

use crate::{Dims, MAX_RANK};
use formula::Formula;

/// A length or a position. One that is open has a formula, and the value of that for the example being traced.
///
/// Two are equal only if they are so whatever the names stand for. Arithmetic saturates.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Length {
    example: isize,
    formula: Option<Formula>,
}

/// A shape whose axes may be open.
pub type Lengths = SmallVec<[Length; MAX_RANK]>;

impl Length {
    /// The number 0.
    pub const ZERO: Self = Self::number(0);
    /// The number 1.
    pub const ONE: Self = Self::number(1);

    /// A length that is not open.
    #[inline]
    pub const fn number(value: isize) -> Self {
        Self { example: value, formula: None }
    }

    /// The open length of this name.
    pub fn named(name: &str, example: usize) -> Self {
        Self::of_factor(Factor::Name(name.into()), Self::from(example).example)
    }

    /// Whether it depends on a name.
    #[inline]
    pub fn is_open(self) -> bool {
        self.formula.is_some()
    }

    /// Its value for the example, or 0 if that is negative. Whatever depends on this holds for the example alone.
    #[inline]
    pub fn example(self) -> usize {
        self.example.max(0) as usize
    }

    /// [`Self::example`] with its sign.
    #[inline]
    pub fn signed_example(self) -> isize {
        self.example
    }

    /// The terms that it is the sum of.
    pub fn terms(self) -> Vec<Term> {
        match self.formula {
            Some(formula) => formula.terms(),
            None => formula::collected(vec![Term { coefficient: self.example, factors: Vec::new() }]),
        }
    }

    /// The smaller of the two.
    #[inline]
    pub fn min(self, other: Self) -> Self {
        match self.is_at_most(other) {
            Some(true) => self,
            Some(false) => other,
            None => Self::of_factor(Factor::Min(self, other), self.example.min(other.example)),
        }
    }

    /// The larger of the two.
    #[inline]
    pub fn max(self, other: Self) -> Self {
        match self.is_at_most(other) {
            Some(true) => other,
            Some(false) => self,
            None => Self::of_factor(Factor::Max(self, other), self.example.max(other.example)),
        }
    }

    /// The quotient of a length that is not negative, rounded up.
    pub fn div_ceil(self, divisor: usize) -> Self {
        if self.is_open() { (self + (divisor - 1)) / divisor } else { self.example().div_ceil(divisor).into() }
    }

    /// True if it never exceeds `other`, and false if `other` never exceeds it.
    #[inline]
    fn is_at_most(self, other: Self) -> Option<bool> {
        if !self.is_open() && !other.is_open() {
            return Some(self.example <= other.example);
        }
        if (other - self).is_never_negative() {
            Some(true)
        } else if (self - other).is_never_negative() {
            Some(false)
        } else {
            None
        }
    }

    fn is_never_negative(self) -> bool {
        self.terms().iter().all(|term| term.coefficient > 0 && term.factors.iter().all(Factor::is_never_negative))
    }

    fn of_factor(factor: Factor, example: isize) -> Self {
        Self::of_terms(vec![Term { coefficient: 1, factors: vec![factor] }], example)
    }

    fn of_terms(terms: Vec<Term>, example: isize) -> Self {
        let terms = formula::collected(terms);
        let is_open = terms.iter().any(|term| !term.factors.is_empty());
        Self { example, formula: is_open.then(|| Formula::of(terms)) }
    }

    /// The result of `on_terms`, which for plain numbers is just `example`.
    #[inline]
    fn combined(self, other: Self, example: isize, on_terms: fn(Self, Self) -> Vec<Term>) -> Self {
        if self.is_open() || other.is_open() {
            Self::of_terms(on_terms(self, other), example)
        } else {
            Self::number(example)
        }
    }
}

impl From<usize> for Length {
    #[inline]
    fn from(len: usize) -> Self {
        Self::number(len.min(isize::MAX as usize) as isize)
    }
}

impl<L: Into<Length>> Add<L> for Length {
    type Output = Self;

    #[inline]
    fn add(self, other: L) -> Self {
        let other = other.into();
        self.combined(other, self.example.saturating_add(other.example), formula::sum)
    }
}

impl<L: Into<Length>> Sub<L> for Length {
    type Output = Self;

    #[inline]
    fn sub(self, other: L) -> Self {
        let other = other.into();
        self.combined(other, self.example.saturating_sub(other.example), formula::difference)
    }
}

impl<L: Into<Length>> Mul<L> for Length {
    type Output = Self;

    #[inline]
    fn mul(self, other: L) -> Self {
        let other = other.into();
        self.combined(other, self.example.saturating_mul(other.example), formula::product)
    }
}

/// It rounds down, and gives 0 for a divisor of 0.
impl<L: Into<Length>> Div<L> for Length {
    type Output = Self;

    #[inline]
    fn div(self, divisor: L) -> Self {
        let divisor = divisor.into();
        // Euclidean division rounds down only for a positive divisor.
        let dividend = self.example.saturating_mul(divisor.example.signum());
        let example = dividend.checked_div_euclid(divisor.example.saturating_abs()).unwrap_or(0);
        self.combined(divisor, example, formula::quotient)
    }
}

impl fmt::Debug for Length {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.formula {
            Some(formula) => formula.fmt(f),
            None => self.example.fmt(f),
        }
    }
}

/// A shape that is not open.
pub fn fixed(shape: &[usize]) -> Lengths {
    let mut lengths = Lengths::new();
    shape.iter().for_each(|&len| lengths.push(len.into()));
    lengths
}

/// A shape as it is for the example.
pub fn examples(lengths: &[Length]) -> Dims {
    let mut shape = Dims::new();
    lengths.iter().for_each(|len| shape.push(len.example()));
    shape
}

/// The product of `lengths`.
pub fn product(lengths: &[Length]) -> Length {
    lengths.iter().fold(Length::ONE, |product, &len| product * len)
}

/// Whether any of `lengths` is open.
pub fn any_open(lengths: &[Length]) -> bool {
    lengths.iter().any(|len| len.is_open())
}

/// The shape to which two shapes broadcast, if they are known to.
pub fn broadcast(a: &[Length], b: &[Length]) -> Lengths {
    let (long, short) = if a.len() >= b.len() { (a, b) } else { (b, a) };
    let mut shape = Lengths::from_slice(long);
    for (len, &other) in shape.iter_mut().rev().zip(short.iter().rev()) {
        if *len == Length::ONE || (len.is_open() && !other.is_open() && other != Length::ONE) {
            *len = other;
        } else if len.is_open() && other.is_open() {
            // Either may turn out to be 1.
            *len = (*len).max(other);
        }
    }
    shape
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn formulas_that_agree_for_all_lengths_are_equal() {
        let (batch, length) = (Length::named("batch", 3), Length::named("length", 10));
        assert_eq!(batch * length * 8 / (batch * 2), length * 4);
        assert_eq!((length + 1) * (length - 1) + 1, length * length);
        assert_eq!(length + 5 - length, Length::number(5));
        assert_eq!(length.min(length + batch), length);
        assert_eq!((length - 1).max(Length::ZERO).max(Length::ZERO), (length - 1).max(Length::ZERO));
        assert_ne!(length, Length::number(10));
        assert_ne!(length / 2 * 2, length);
    }

    #[test]
    fn quotients_round_down_for_either_sign() {
        for (dividend, divisor, quotient) in [(7, 2, 3), (-7, 2, -4), (7, -2, -4), (-7, -2, 3), (7, 0, 0)] {
            assert_eq!(Length::number(dividend) / Length::number(divisor), Length::number(quotient));
        }
    }

    #[test]
    fn they_print_as_they_are_written() {
        let length = Length::named("length", 10);
        let count = (length - 3) / 2 + 1;
        assert_eq!((format!("{count:?}"), count.example()), ("(length - 3) / 2 + 1".into(), 4));
        assert_eq!(format!("{:?}", length.min(128.into()) * 2), "2 * min(length, 128)");
    }
}
