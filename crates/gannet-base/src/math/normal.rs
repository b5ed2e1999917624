//! The error function and the normal distribution.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, LOG2_E};

use super::exponential::{exp_parts, exp2_rough};
use super::fitted::{ERF_FAR, ERF_NEAR, ERFCX, GELU_SLOPE, GELU_TAIL};
use super::lanes::Lanes;
use super::logarithm::{log_parts, log1p_plus};
use super::pair::Pair;
use super::table::pick;
use super::{Mask, Real};

const DENSITY_AT_ZERO: f64 = 0.398_942_280_401_432_7;

#[inline(always)]
pub fn erf<R: Real>(x: R) -> R {
    let size = pick::<R>(4.0, 6.0).min(x.abs());
    let near = ERF_NEAR.at(size * size).mul_add(size, size);
    let far = exp2_rough(ERF_FAR.at(if R::DOUBLE { size - 1.0 } else { size })).taken_from(1.0);
    R::select(size.above(1.0), far, near).or(x.sign_bit())
}

/// `erfcx(x)` for `x` from 0 to 1e30.
#[inline(always)]
fn erfcx_parts<R: Real>(x: Pair<R>) -> Pair<R> {
    outlined!({ ERFCX.pair_at((x.hi - 3.0) / (x.hi + 3.0)) / (x + R::constant(11.0 / 16.0)) })
}

/// `exp(-rate x^2)` for a `rate` that is a power of two, as a factor and a power of two.
#[inline(always)]
fn bell_parts<R: Real>(x: R, rate: f64) -> (Pair<R>, R) {
    exp_parts(Pair::product(x, x * -rate))
}

/// `exp(size^2 / 2)` times the probability that a standard normal variable exceeds `size`.
#[inline(always)]
fn scaled_tail<R: Real>(size: R) -> Pair<R> {
    erfcx_parts(Pair::constant(FRAC_1_SQRT_2, -4.833_646_656_726_457e-17) * size.at_most(1e30)).scaled(R::constant(0.5))
}

/// The probability that a standard normal variable exceeds `size`, and `exp(-size^2 / 2)`, both still to be scaled by
/// the power of two that comes third.
#[inline(always)]
fn tail_parts<R: Real>(size: R) -> (Pair<R>, R, R) {
    let (bell, n) = bell_parts(size, 0.5);
    (scaled_tail(size) * bell, bell.hi, n)
}

/// `tail 2^n` in the `direct` lanes, and what it lacks of `whole` in the others.
#[inline(always)]
fn tail_or_rest<R: Real>(direct: R::Mask, tail: Pair<R>, n: R, whole: f64) -> R {
    let small = -tail.scaled(n.at_least(-60.0).power_of_two());
    let rest = Pair::ordered_sum(R::constant(whole), small.hi).nudged(small.lo).value();
    R::select(direct, tail.value().scale_down(n.except(!direct, 0.0)), rest)
}

#[inline(always)]
pub fn erfc<R: Real>(x: R) -> R {
    let (bell, n) = bell_parts(x, 1.0);
    tail_or_rest(x.above(0.0), erfcx_parts(Pair::exact(x.abs().at_most(30.0))) * bell, n, 2.0)
}

#[inline(always)]
pub fn erfcx<R: Real>(x: R) -> R {
    let right = erfcx_parts(Pair::exact(x.abs().at_most(1e30)));
    let mut value = R::select(x.above(1e30), R::constant(FRAC_2_SQRT_PI / 2.0) / x, right.value());
    if x.below(0.0).any() {
        let (bell, n) = bell_parts(x, -1.0);
        let left = bell - right.scaled((-n - 1.0).at_least(-60.0).power_of_two());
        value = R::select(x.below(0.0), left.value().scale(n + 1.0), value);
    }
    value
}

#[inline(always)]
pub fn norm_cdf<R: Real>(x: R) -> R {
    let (tail, _, n) = tail_parts(x.abs());
    tail_or_rest(x.below(0.0), tail, n, 1.0)
}

#[inline(always)]
pub fn log_norm_cdf<R: Real>(x: R) -> R {
    let scaled = scaled_tail(x.abs());
    let (tail, _, n) = tail_parts(x.abs());
    // Beyond the limit in `scaled_tail`, the square outweighs the logarithm altogether.
    let left = log_parts(scaled.hi).nudged(scaled.lo / scaled.hi) + Pair::product(x, x * -0.5);
    let tail = tail.normalised();
    let above = tail.hi.scale_down(n);
    let rounding = tail.lo.scale_unless(n.below(-40.0), n);
    let right = log1p_plus(-above, R::constant(0.0), rounding / (above - 1.0)).copysign(-above);
    R::select(x.below(0.0), left.value_or_overflow(), right)
}

#[inline(always)]
pub fn gaussian<R: Real>(x: R) -> R {
    let (bell, n) = bell_parts(x, 1.0);
    bell.hi.scale_down(n)
}

#[inline(always)]
pub fn norm_pdf<R: Real>(x: R) -> R {
    let (bell, n) = bell_parts(x, 0.5);
    (bell.hi * DENSITY_AT_ZERO).scale_down(n)
}

/// `exp(x^2)` would magnify the rounding error of a quantile `x` by `2 x^2`; this does not.
#[inline(always)]
pub fn inverse_gaussian<R: Real>(x: R, tail: R) -> R {
    erfcx_parts(Pair::exact(x.abs().at_most(30.0))).value() / tail
}

#[inline(always)]
pub fn log_norm_cdf_slope<R: Real>(x: R) -> R {
    let scaled = scaled_tail(x.abs()).value();
    let (bell, n) = bell_parts(x, 0.5);
    let tail = scaled * bell.hi * n.at_least(-60.0).power_of_two();
    let left = R::select(x.below(-1e30), -x, R::constant(DENSITY_AT_ZERO) / scaled);
    R::select(x.below(0.0), left, (bell.hi * DENSITY_AT_ZERO / tail.taken_from(1.0)).scale_down(n))
}

/// With `h(-1, x)` the normal density and each `h(order, x)` the integral of the one before from `x` on, this is
/// `h(order, x) / h(order - 1, x)`. Derivatives of `erfcx` and `log_norm_cdf` are products of these.
#[inline(always)]
pub fn tail_ratio<R: Real>(order: R, x: R) -> R {
    let mut inverse = log_norm_cdf_slope(-x);
    let mut value = R::constant(f64::NAN);
    for k in 1..=MOST_RATIOS {
        let k = f64::from(k);
        let ratio = (inverse - x) * (1.0 / k);
        value = R::select(order.is(k), ratio, value);
        if !order.above(k).any() {
            break;
        }
        inverse = ratio.recip();
    }
    // To the right that recurrence cancels, and the same one run backwards converges.
    let right = x.above(2.0);
    if right.any() {
        let depth = if R::DOUBLE { 72 } else { 16 };
        let inverse = x.recip();
        let one = R::constant(1.0);
        let weight = inverse.at_least(1e-12) * inverse.at_least(1e-12);
        let mut upper = one;
        let mut lower = ((order + (f64::from(depth) + 0.5)).mul_add(weight, one * 0.25)).sqrt() + 0.5;
        for k in (1..=depth).rev() {
            (upper, lower) = (lower, ((order + f64::from(k)) * weight).mul_add(upper, lower));
        }
        value = R::select(right, upper / lower * inverse, value);
    }
    value
}

const MOST_RATIOS: u32 = 32;

/// In `f32`, GELU's tail is taken as zero from here on: it is below 1e-8, and its slope below 4e-8.
const GELU_END: f64 = 6.0;

#[inline(always)]
pub fn gelu_erf<R: Real>(x: R) -> R {
    if R::DOUBLE {
        let (tail, _, n) = tail_parts(x.abs());
        return x.at_least(0.0) - (tail.value() * x.abs().at_most(40.0)).scale_down(n);
    }
    let size = x.abs().except(x.abs().above(GELU_END), 0.0);
    (-size).mul_add(exp2_rough(GELU_TAIL.at(size)), x.at_least(0.0))
}

#[inline(always)]
pub fn gelu_erf_slope<R: Real>(x: R) -> R {
    let on_the_left = if R::DOUBLE {
        let (tail, bell, n) = tail_parts(x.abs());
        (x.abs().at_most(40.0) * -DENSITY_AT_ZERO).mul_add(bell, tail.value()).scale_down(n)
    } else {
        let size = x.abs().at_most(GELU_END);
        (GELU_SLOPE.at(size) * exp2_rough(size * (-0.5 * LOG2_E) * size)).except(x.abs().above(GELU_END), 0.0)
    };
    R::select(x.above(0.0), on_the_left.taken_from(1.0), on_the_left)
}
