//! The logarithm and the functions built on it.

use std::f64::consts::{self, SQRT_2};

use super::Real;
use super::exponential::exp;
use super::fitted::{LN_2, LOG, LOG_FINE};
use super::lanes::Lanes;
use super::pair::Pair;

/// `f` and a whole `n` with `x = 2^n (1 + f)` and `1 + f` within a factor `sqrt 2` of 1.
#[inline(always)]
fn reduce<R: Real>(x: R) -> (R, R) {
    let (significand, n) = x.split();
    let high = significand.above(SQRT_2);
    (R::select(high, significand * 0.5, significand) - 1.0, R::select(high, n + 1.0, n))
}

/// `value` where `x` is positive and finite, and the logarithm of `x` elsewhere.
#[inline(always)]
pub(super) fn with_log_limits<R: Real>(x: R, value: R) -> R {
    R::select(x.below(f64::INFINITY), value, x).except(x.is(0.0), f64::NEG_INFINITY).except(x.below(0.0), f64::NAN)
}

#[inline(always)]
pub fn log<R: Real>(x: R) -> R {
    let (f, n) = reduce(x);
    let small = (f * f).mul_add(LOG.at(f).mul_add(f, R::constant(-0.5)), n * LN_2.get::<R>(1));
    with_log_limits(x, n.mul_add(LN_2.get(0), small + f))
}

/// `ln(1 + f) + n ln 2`.
#[inline(always)]
fn assemble<R: Real>(f: R, n: R) -> Pair<R> {
    let square = Pair::product(f, f);
    let head = Pair::ordered_sum(f, square.hi * -0.5);
    let rest =
        (square.hi * f).mul_add(LOG.at(f), n.mul_add(LN_2.get(1), square.lo.mul_add(R::constant(-0.5), head.lo)));
    Pair::ordered_sum(n * LN_2.get::<R>(0), head.hi).nudged(rest)
}

/// The logarithm of a positive finite number, good to a quarter of an ulp; `lo` may reach a twentieth of `hi`.
#[inline(always)]
pub(super) fn log_parts<R: Real>(x: R) -> Pair<R> {
    let (f, n) = reduce(x);
    assemble(f, n)
}

/// The logarithm of a positive finite number with ten bits to spare, so that it can be multiplied and exponentiated.
#[inline(always)]
pub(super) fn log_fine<R: Real>(x: R) -> Pair<R> {
    log_fine_doubled(x, R::constant(-0.0))
}

/// [`log_fine`] of `x 2^doublings`.
#[inline(always)]
pub(super) fn log_fine_doubled<R: Real>(x: R, doublings: R) -> Pair<R> {
    outlined!({
        let (f, n) = reduce(x);
        let n = n + doublings;
        let s = Pair::exact(f) / Pair::ordered_sum(R::constant(2.0), f);
        let square = s * s;
        let series = LOG_FINE.pair_at(square.hi);
        let odd = square * s * series;
        let head = Pair::ordered_sum(s.hi * 2.0, odd.hi);
        let rest = n.mul_add(LN_2.get(1), s.lo.mul_add(R::constant(2.0), odd.lo) + head.lo);
        Pair::ordered_sum(n * LN_2.get::<R>(0), head.hi).nudged(rest).normalised()
    })
}

#[inline(always)]
pub fn log2<R: Real>(x: R) -> R {
    with_log_limits(
        x,
        (log_parts(x).normalised() * Pair::constant(consts::LOG2_E, 2.035_527_374_093_103_3e-17)).value(),
    )
}

#[inline(always)]
pub fn log10<R: Real>(x: R) -> R {
    with_log_limits(x, (log_parts(x).normalised() * Pair::constant(consts::LOG10_E, 1.098_319_650_216_765e-17)).value())
}

/// `ln(1 + x) + doublings ln 2 + small`, rounded once.
#[inline(always)]
pub(super) fn log1p_plus<R: Real>(x: R, doublings: R, small: R) -> R {
    outlined!({
        let sum = Pair::sum(x, R::constant(1.0));
        let (f, n) = reduce(sum.hi);
        // Near zero `x` is itself the reduced argument. Far out, the correction would only underflow.
        let direct = n.is(0.0);
        let correction = (sum.lo / sum.hi.at_most(1e30)).except(direct, 0.0) + small;
        with_log_limits(sum.hi, assemble(R::select(direct, x, f), n + doublings).nudged(correction).value())
    })
}

#[inline(always)]
pub fn log1p<R: Real>(x: R) -> R {
    log1p_plus(x, R::constant(0.0), R::constant(0.0)).or(x.sign_bit())
}

#[inline(always)]
pub fn softplus<R: Real>(x: R) -> R {
    x.at_least(0.0) + log1p(exp(-x.abs()))
}

/// `ln(1 + excess)`, or `ln(2 x)` where `x` is so large that the excess may have overflowed.
#[inline(always)]
fn area<R: Real>(x: R, excess: R) -> R {
    let huge = x.above(1e18);
    log1p_plus(R::select(huge, x, excess), R::constant(0.0).except(huge, 1.0), R::constant(0.0))
}

#[inline(always)]
pub fn asinh<R: Real>(x: R) -> R {
    let size = x.abs();
    let square = x * x;
    area(size, size + square / ((square + 1.0).sqrt() + 1.0)).or(x.sign_bit())
}

#[inline(always)]
pub fn acosh<R: Real>(x: R) -> R {
    let over = x - 1.0;
    area(x, over + over.mul_add(over, over + over).sqrt()).except(x.below(1.0), f64::NAN)
}

#[inline(always)]
pub fn atanh<R: Real>(x: R) -> R {
    let (size, twice) = (x.abs(), x.abs() * 2.0);
    (log1p(twice.mul_add(size / size.taken_from(1.0), twice)) * 0.5).or(x.sign_bit()).except(size.above(1.0), f64::NAN)
}
