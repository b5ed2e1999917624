//! The exponential and the functions built on it alone.

use std::f64::consts::LOG2_E;

use super::fitted::{EXP, EXP2, EXP2_ROUGH, LN_2, SINH};
use super::lanes::Lanes;
use super::pair::Pair;
use super::table::pick;
use super::{Mask, Real};

/// A whole `n`, and `x - n ln 2` as an exact part and a small correction.
#[inline(always)]
fn reduce<R: Real>(x: R) -> (R, Pair<R>) {
    let n = x.rounded_product(LOG2_E);
    (n, Pair { hi: n.mul_add(-LN_2.get::<R>(0), x), lo: n * -LN_2.get::<R>(1) })
}

/// A whole `n`, and `x - n ln 2`.
#[inline(always)]
fn reduce_rounded<R: Real>(x: R) -> (R, R) {
    let (n, r) = reduce(x);
    (n, n.mul_add(-LN_2.get::<R>(1), r.hi))
}

/// `exp(x)` as a factor near 1 and a power of two.
#[inline(always)]
fn exp_split<R: Real>(x: R) -> (R, R) {
    let (n, r) = reduce_rounded(x);
    let one = R::constant(1.0);
    (EXP.at(r).mul_add(r, one).mul_add(r, one), n)
}

#[inline(always)]
pub fn exp<R: Real>(x: R) -> R {
    // Where the results are normal numbers, both ways of scaling are exact.
    if !R::SCALES_AT_ONCE && !(!x.abs().lt(pick(86.0, 700.0))).any() {
        let (factor, n) = exp_split(x);
        return factor.scale_normal(n);
    }
    let (factor, n) = exp_split(pick::<R>(89.0, 710.0).min(x));
    // An underflow would cost a microcode assist.
    factor.scale_unless(x.lt(pick(-104.0, -745.2)), n)
}

/// `exp(x)` as a factor near 1, good to a quarter of an ulp, and a power of two that `scale` accepts.
#[inline(always)]
pub(super) fn exp_parts<R: Real>(x: Pair<R>) -> (Pair<R>, R) {
    outlined!({
        let limit = pick::<R>(170.0, 1400.0);
        let (n, r) = reduce(limit.min((-limit).max(x.hi)));
        let correction = r.lo + R::select(x.hi.abs().lt(limit), x.lo, R::constant(0.0));
        let rounded = r.hi + correction;
        let factor =
            Pair::ordered_sum(R::constant(1.0), r.hi).nudged((rounded * rounded).mul_add(EXP.at(rounded), correction));
        (factor.normalised(), n)
    })
}

#[inline(always)]
pub fn exp2<R: Real>(x: R) -> R {
    let vanishes = x.lt(pick(-150.0, -1075.0));
    let x = pick::<R>(129.0, 1025.0).min(x);
    let n = x.rounded_product(1.0);
    EXP2.at(x - n).mul_add(x - n, R::constant(1.0)).scale_unless(vanishes, n)
}

/// `2^x` to about two ulps, where that is a normal number.
#[inline(always)]
pub fn exp2_rough<R: Real>(x: R) -> R {
    let n = x.rounded_product(1.0);
    EXP2_ROUGH.at(x - n).mul_add(x - n, R::constant(1.0)).scale_normal(n)
}

#[inline(always)]
pub fn expm1<R: Real>(x: R) -> R {
    let (n, r) = reduce(pick::<R>(89.0, 710.0).min(x).at_least(-40.0));
    let rounded = r.value();
    let head = r.hi + (-n.at_most(100.0)).power_of_two().taken_from(1.0);
    (head + (rounded * rounded).mul_add(EXP.at(rounded), r.lo)).scale(n).or(x.sign_bit())
}

/// `exp(|x|) / 2`, which overflows later than `exp`.
#[inline(always)]
fn half_exp<R: Real>(x: R) -> R {
    let (factor, n) = exp_split(pick::<R>(90.0, 711.0).min(x.abs()));
    factor.scale(n - 1.0)
}

#[inline(always)]
pub fn sinh<R: Real>(x: R) -> R {
    let size = x.abs();
    let half = half_exp(x);
    let square = x * x;
    let near = (size * square).mul_add(SINH.at(square), size);
    R::select(size.below(1.0), near, half - R::constant(0.25) / half).or(x.sign_bit())
}

#[inline(always)]
pub fn cosh<R: Real>(x: R) -> R {
    let half = half_exp(x);
    half + R::constant(0.25) / half
}

#[inline(always)]
pub fn tanh<R: Real>(x: R) -> R {
    let (n, r) = reduce_rounded(x.abs().at_most(20.0) * 2.0);
    let power = n.power_of_two();
    let grown = (r * r).mul_add(EXP.at(r), r).mul_add(power, power - 1.0);
    (grown / (grown + 2.0)).or(x.sign_bit())
}

#[inline(always)]
pub fn sigmoid<R: Real>(x: R) -> R {
    let small = exp(-x.abs());
    small.except(x.above(0.0), 1.0) / (small + 1.0)
}

/// The tanh form of GELU is `x sigmoid(GELU_LINEAR x + GELU_CUBIC x^3)`.
const GELU_LINEAR: f64 = 1.595_769_121_605_730_8;
const GELU_CUBIC: f64 = GELU_LINEAR * 0.044715;

/// `x` held within the range where the gate's odds are a normal number, the odds against it, and the lanes below.
#[inline(always)]
fn gelu_odds<R: Real>(x: R) -> (R, R, R::Mask) {
    let limit = pick::<R>(9.9, 21.0);
    let held = limit.min((-limit).max(x));
    (held, exp2_rough((held * held).affine(-GELU_CUBIC * LOG2_E, -GELU_LINEAR * LOG2_E) * held), x.lt(-limit))
}

#[inline(always)]
pub fn gelu<R: Real>(x: R) -> R {
    let (_, odds, shut) = gelu_odds(x);
    (x / (odds + 1.0)).except(shut, 0.0)
}

#[inline(always)]
pub fn gelu_slope<R: Real>(x: R) -> R {
    let (x, odds, shut) = gelu_odds(x);
    let gate = (odds + 1.0).recip();
    let steepness = (x * x).affine(3.0 * GELU_CUBIC, GELU_LINEAR) * x;
    ((odds * gate).mul_add(steepness, R::constant(1.0)) * gate).except(shut, 0.0)
}
