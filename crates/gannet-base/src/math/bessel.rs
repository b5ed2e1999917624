//! Bessel functions of orders 0 and 1.

use std::f64::consts::{FRAC_1_PI, FRAC_1_SQRT_2, FRAC_2_PI, PI};

use super::circular::Angle;
use super::exponential::exp;
use super::fitted::{I0_FAR, I0_NEAR, I1_FAR, I1_NEAR};
use super::fitted::{J0_NEAR, J1_NEAR, MODULUS_0, MODULUS_1, PHASE_0, PHASE_1, Y0_NEAR, Y1_NEAR};
use super::lanes::Lanes;
use super::logarithm::log_parts;
use super::pair::Pair;
use super::table::pick;
use super::{Mask, Real};

/// The functions of the first and the second kind.
#[derive(Clone, Copy)]
pub(super) struct Kinds<R> {
    pub j: R,
    pub y: R,
}

/// Both kinds of order `ORDER` at a positive finite `x`, which is `angle` in radians.
#[inline(always)]
pub(super) fn cylinder<const ORDER: usize, R: Real>(x: R, angle: Angle<R>) -> Kinds<R> {
    let inverse = x.recip();
    let zero = R::constant(0.0);
    // The limit keeps powers of the reciprocal from underflowing, which is slow.
    let u = inverse.at_least(1e-18);
    let modulus = ([MODULUS_0, MODULUS_1][ORDER].at(u - 0.25) * u).mul_add(u, two_over_pi::<R>().lo) + FRAC_2_PI;
    let amplitude = (modulus / x).sqrt();
    let (sin, cos) = angle.less_an_eighth(ORDER as f64, [PHASE_0, PHASE_1][ORDER].at(u - 0.25) * u).sin_cos();

    let square = Pair::product(x, x);
    let (z, series) = (square.hi, [J0_NEAR, J1_NEAR][ORDER]);
    let bend = square * Pair::ordered_sum(series.get(0), series.rest_at(1, z) * z);
    let reduced = Pair::ordered_sum(R::constant([1.0, 0.5][ORDER]), bend.hi).nudged(bend.lo);
    let regular = log_parts(x).normalised() * reduced + [Y0_NEAR, Y1_NEAR][ORDER].at(z);
    let (j, y) = if ORDER == 0 {
        (reduced.value(), (regular * two_over_pi()).value())
    } else {
        let pole = -(two_over_pi() / Pair::exact(x));
        let y = (regular * two_over_pi() * x + pole).value();
        ((reduced * x).value(), R::select(x.below(1e-18), (zero - FRAC_2_PI) / x, y))
    };
    Kinds {
        j: R::select(x.below(2.0), j, cos.hi.mul_add(amplitude, cos.lo * amplitude)),
        y: R::select(x.below(2.0), y, sin.hi.mul_add(amplitude, sin.lo * amplitude)),
    }
}

#[inline(always)]
fn two_over_pi<R: Real>() -> Pair<R> {
    Pair::constant(FRAC_2_PI, -3.935_735_335_036_497e-17)
}

/// `value` where `x` is positive and finite, and the limits of the second kind elsewhere.
#[inline(always)]
pub(super) fn with_y_limits<R: Real>(x: R, value: R) -> R {
    value.except(x.is(f64::INFINITY), 0.0).except(x.is(0.0), f64::NEG_INFINITY).except(x.below(0.0), f64::NAN)
}

#[inline(always)]
fn first_kind<const ORDER: usize, R: Real>(x: R) -> R {
    cylinder::<ORDER, R>(x.abs(), Angle::from_radians(x.abs())).j.except(x.abs().is(f64::INFINITY), 0.0)
}

#[inline(always)]
pub fn j0<R: Real>(x: R) -> R {
    first_kind::<0, R>(x)
}

#[inline(always)]
pub fn j1<R: Real>(x: R) -> R {
    first_kind::<1, R>(x).xor(x.sign_bit())
}

#[inline(always)]
pub fn y0<R: Real>(x: R) -> R {
    with_y_limits(x, cylinder::<0, R>(x, Angle::from_radians(x)).y)
}

#[inline(always)]
pub fn y1<R: Real>(x: R) -> R {
    with_y_limits(x, cylinder::<1, R>(x, Angle::from_radians(x)).y)
}

/// The scaled modified function of order `ORDER` at `x >= 0`.
#[inline(always)]
fn modified<const ORDER: usize, R: Real>(x: R) -> R {
    // The series runs in the rounded square, so the first-order effect of that rounding is taken back.
    let held = x.at_most(8.0);
    let one = R::constant(1.0);
    let square = Pair::product(held, held);
    let series = [I0_NEAR, I1_NEAR][ORDER].at(square.hi);
    let near = series.mul_add(square.lo / (held + 1.0 + ORDER as f64) * 0.5, series) * exp(-held) * [one, x][ORDER];
    R::select(x.below(8.0), near, [I0_FAR, I1_FAR][ORDER].at(x.recip() - 0.0625) / x.sqrt())
}

#[inline(always)]
pub fn i0e<R: Real>(x: R) -> R {
    modified::<0, R>(x.abs())
}

#[inline(always)]
pub fn i1e<R: Real>(x: R) -> R {
    modified::<1, R>(x.abs()).or(x.sign_bit())
}

/// The mean over `t` of `(1 - cos t)^order exp(-|x| (1 - cos t))`: up to its sign, a derivative of `i0e`.
///
/// The differences of `i0e` and `i1e` that give the same numbers cancel ever more as `x` grows.
#[inline(always)]
pub fn i0e_moment<R: Real>(order: R, x: R) -> R {
    let size = x.abs();
    let near = size.lt(order.mul_add(pick(1.5, 2.5), pick(10.0, 20.0)));
    let mut front = R::select(near, exp(size * -2.0), R::constant(FRAC_1_SQRT_2 * FRAC_1_PI * PI.sqrt()) / size.sqrt());
    for k in 0..MOST_MOMENTS {
        let k = f64::from(k);
        if !order.above(k).any() {
            break;
        }
        let step = R::select(near, R::constant((2.0 * k + 1.0) / (k + 1.0)), R::constant(k + 0.5) / size);
        front = R::select(order.above(k), front * step, front);
    }
    // Kummer's series near the origin, and its asymptotic form far from it. Every term is positive.
    let [_, sum, _] = R::repeat(
        400,
        !size.below(0.0),
        [R::constant(1.0), R::constant(1.0), R::constant(0.0)],
        #[inline(always)]
        |_, [term, sum, j]| {
            let top = R::select(near, size * 2.0, order + (j + 0.5)) * (j + 0.5);
            let term = term * (top / (R::select(near, order + (j + 1.0), size * 2.0) * (j + 1.0)));
            let sum = sum + term;
            let matters = term.gt(sum * R::NEGLIGIBLE) & (near | (order + j).lt(size * 2.0));
            (matters, [term.except(!matters, 0.0), sum, j + 1.0])
        },
    );
    (front * sum).except(order.below(0.0) | order.above(f64::from(MOST_MOMENTS)), f64::NAN)
}

const MOST_MOMENTS: u32 = 32;
