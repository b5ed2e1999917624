//! The inverses of the error function and of the normal distribution.

use std::f64::consts::SQRT_2;

use super::fitted::{ERFINV_FAR, ERFINV_NEAR};
use super::lanes::Lanes;
use super::logarithm::log_parts;
use super::pair::{Pair, residual};
use super::table::pick;
use super::{Mask, Real};

/// `erfinv(x)` for `x` in `0..1`, given `1 - x^2` too, which keeps its digits where `x` rounds to 1.
#[inline(always)]
fn erfinv_parts<R: Real>(x: Pair<R>, gap: R) -> Pair<R> {
    let w = -log_parts(gap).normalised();
    let rise = w * ERFINV_NEAR.rest_at(2, w.hi);
    let near = (rise + ERFINV_NEAR.pair(0)) * x;
    let remote = w.hi.above(5.0);
    if !remote.any() {
        return near;
    }
    let root = w.hi.sqrt();
    let correction = (residual(-root, root, w.hi) + w.lo) / (root + root);
    Pair::select(remote, Pair { hi: root, lo: ERFINV_FAR.at(root.sqrt().recip() - 7.0 / 16.0) + correction }, near)
}

/// `value` where the smaller `tail` is positive, infinite where it is zero, and NaN otherwise.
#[inline(always)]
fn with_limits<R: Real>(tail: R, value: R) -> R {
    R::select(tail.above(0.0), value, R::constant(f64::NAN).except(tail.is(0.0), f64::INFINITY))
}

#[inline(always)]
pub fn erfinv<R: Real>(x: R) -> R {
    let size = x.abs();
    let value = erfinv_parts(Pair::exact(size), residual(-size, size, R::constant(1.0))).value();
    // The low half of a pair underflows here.
    let value = R::select(size.lt(pick(1e-30, 1e-290)), size * ERFINV_NEAR.get::<R>(0), value);
    with_limits(size.taken_from(1.0), value).or(x.sign_bit())
}

/// `erfcinv(tail)` for a `tail` up to 1.
#[inline(always)]
fn erfcinv_parts<R: Real>(tail: R) -> Pair<R> {
    erfinv_parts(Pair::ordered_sum(R::constant(1.0), -tail), (-tail).mul_add(tail, tail + tail))
}

#[inline(always)]
pub fn erfcinv<R: Real>(x: R) -> R {
    let tail = x.taken_from(2.0).min(x);
    with_limits(tail, erfcinv_parts(tail).value()).or(x.taken_from(1.0).sign_bit())
}

#[inline(always)]
pub fn inv_norm_cdf<R: Real>(p: R) -> R {
    let tail = p.taken_from(1.0).min(p);
    let value = erfcinv_parts(tail + tail) * Pair::constant(SQRT_2, -9.667_293_313_452_913e-17);
    with_limits(tail, value.value()).or((p - 0.5).sign_bit())
}
