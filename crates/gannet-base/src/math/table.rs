//! Lists of constants with one version for each precision, and their use as polynomials.

use super::Real;
use super::pair::Pair;

/// As a polynomial, the constant term comes first.
#[derive(Clone, Copy)]
pub(super) struct Table {
    pub single: &'static [f64],
    pub double: &'static [f64],
}

impl Table {
    #[inline(always)]
    pub fn of<R: Real>(self) -> &'static [f64] {
        if R::DOUBLE { self.double } else { self.single }
    }

    #[inline(always)]
    pub fn get<R: Real>(self, index: usize) -> R {
        R::constant(self.of::<R>()[index])
    }

    /// The numbers at `index` and after it, as the halves of one.
    #[inline(always)]
    pub fn pair<R: Real>(self, index: usize) -> Pair<R> {
        Pair { hi: self.get(index), lo: self.get(index + 1) }
    }

    #[inline(always)]
    pub fn at<R: Real>(self, x: R) -> R {
        self.rest_at(0, x)
    }

    /// The polynomial whose constant term, the largest by far, is stored as a pair.
    #[inline(always)]
    pub fn pair_at<R: Real>(self, x: R) -> Pair<R> {
        Pair::ordered_sum(self.get(0), self.rest_at(2, x).mul_add(x, self.get(1)))
    }

    /// The polynomial whose constant term is the number at `first`.
    #[inline(always)]
    pub fn rest_at<R: Real>(self, first: usize, x: R) -> R {
        let terms = self.of::<R>();
        let mut at = terms.len() - 1;
        let mut sum = R::constant(terms[at]);
        // A long chain would wait on its own latency, so all but its last steps run as two.
        if at >= first + 10 {
            let square = x * x;
            let mut lower = R::constant(terms[at - 1]);
            at -= 1;
            while at >= first + 4 {
                sum = sum.mul_add(square, R::constant(terms[at - 1]));
                lower = lower.mul_add(square, R::constant(terms[at - 2]));
                at -= 2;
            }
            sum = sum.mul_add(x, lower);
        }
        while at > first {
            at -= 1;
            sum = sum.mul_add(x, R::constant(terms[at]));
        }
        sum
    }
}

/// The number meant for the precision of `R`.
#[inline(always)]
pub(super) fn pick<R: Real>(single: f64, double: f64) -> R {
    R::constant(if R::DOUBLE { double } else { single })
}
