//! Bessel functions of any whole order, by recurrence from orders 0 and 1 or from Debye's expansion.

use std::f64::consts::FRAC_2_PI;

use super::Real;
use super::bessel::{Kinds, cylinder, with_y_limits};
use super::circular::Angle;
use super::fitted::{ATAN, DEBYE};
use super::lanes::Lanes;
use super::logarithm::log;
use super::power::{ldexp, rcbrt};
use super::table::pick;

/// The highest order for which recurrence from 0 is always used.
const LOW_ORDER: f64 = 200.0;
/// Debye's expansion holds for orders up to `x - MARGIN cbrt(x)`.
const MARGIN: f64 = 40.0;
/// More than the steps from there to where the functions leave the range of `f64`, for any order below `2^31`.
const MOST_STEPS: u32 = 200_000;

/// Both kinds at an `x` well above the order; `angle` is `x` in radians.
#[inline(always)]
fn debye<R: Real>(order: R, x: R, angle: Angle<R>) -> Kinds<R> {
    outlined!({
        let root = (x - order).sqrt() * (x + order).sqrt();
        let inverse = root.recip();
        let close = root.lt(order);
        let cotangent = order * inverse;
        let mut coefficients = DEBYE.of::<R>();
        let mut power = R::constant(1.0);
        let mut sums = [R::constant(1.0), R::constant(0.0)];
        for k in 1..=6 {
            let (own, rest) = coefficients.split_at(k + 1);
            let mut term = R::constant(0.0);
            for &coefficient in own {
                term = term.mul_add(-cotangent * cotangent, R::constant(coefficient));
            }
            (coefficients, power) = (rest, power * if k % 2 == 0 { -inverse } else { inverse });
            sums[k % 2] = term.mul_add(power, sums[k % 2]);
        }
        // The phase is `root - order acos(order / x) - pi / 4`, arranged so that nothing cancels.
        let ratio = R::select(close, root / order, cotangent);
        let bend = ratio * ratio * ratio * ATAN.at(ratio * ratio);
        let (sin, cos) =
            Angle::from_radians(order * R::select(close, -bend, ratio + bend - order / (root + x))).sin_cos();
        let zero = R::constant(0.0);
        let turned = Angle { quarters: (angle.quarters - order.wrapped(4.0)).except(close, 0.0), ..angle };
        let carrier = Angle { rest: turned.rest.scaled(R::constant(1.0).except(close, 0.0)), ..turned };
        let (carrier_sin, carrier_cos) = carrier.less_an_eighth(0.0, zero).sin_cos();
        let (sin, cos) = (
            sin.value() * carrier_cos.value() + cos.value() * carrier_sin.value(),
            cos.value() * carrier_cos.value() - sin.value() * carrier_sin.value(),
        );
        let amplitude = (inverse * FRAC_2_PI).sqrt();
        Kinds { j: (sums[0] * cos + sums[1] * sin) * amplitude, y: (sums[0] * sin - sums[1] * cos) * amplitude }
    })
}

/// Whether the first kind surely underflows and the second overflows.
#[inline(always)]
fn out_of_range<R: Real>(n: R, x: R) -> R::Mask {
    let tanh = ((n - x) * (n + x)).sqrt() / n;
    let exponent = R::select(tanh.below(0.1), tanh * tanh * tanh * (1.0 / 3.0), log((tanh + 1.0) * (n / x)) - tanh);
    n.above(LOW_ORDER) & (n * exponent).gt(pick(120.0, 760.0))
}

/// `jn(n + 1, x) / jn(n, x)` in the `wanted` lanes, where `x <= n`, by continued fraction.
#[inline(always)]
fn next_ratio<R: Real>(n: R, x: R, cbrt: R, wanted: R::Mask) -> R {
    let first = n + cbrt.affine(8.0, 8.0).round().except(!wanted, 0.0);
    let [_, ratio] = R::repeat(
        MOST_STEPS,
        first.gt(n),
        [first, R::constant(0.0)],
        #[inline(always)]
        |going, [k, ratio]| ((k - 1.0).gt(n), [k - 1.0, R::select(going, x / (-x).mul_add(ratio, k + k), ratio)]),
    );
    ratio
}

/// The first or the `second` kind, for a whole `n >= 0` and a positive finite `x`.
#[inline(always)]
fn of_order<R: Real>(second: bool, n: R, x: R) -> R {
    outlined!({
        // Near zero the functions are powers of `x`, so most of its exponent can wait until the end.
        let lift = (pick::<R>(-16.0, -40.0) - x.split().1).at_least(0.0).except(n.is(0.0), 0.0);
        let x = ldexp(x, lift);
        let angle = Angle::from_radians(x);
        let cbrt = rcbrt(x).recip();
        let (lower, upper) = (cylinder::<0, R>(x, angle), cylinder::<1, R>(x, angle));
        let start = n.min(cbrt.mul_add(R::constant(-MARGIN), x).floor());
        let jumps = n.above(LOW_ORDER) & start.above(0.0);
        let gone = out_of_range(n, x);
        let [k, lower_j, lower_y, upper_j, upper_y] = R::where_set(
            jumps,
            #[inline(always)]
            || {
                let (lower, upper) = (debye(start, x, angle), debye(start + 1.0, x, angle));
                [start, lower.j, lower.y, upper.j, upper.y]
            },
            [R::constant(0.0), lower.j, lower.y, upper.j, upper.y],
        );
        // Upward recurrence loses the first kind once the order passes `x`. There it comes from the Wronskian.
        let indirect = x.le(n);
        let (lower, upper) = if second {
            (lower_y, upper_y)
        } else {
            (R::select(indirect, lower_y, lower_j), R::select(indirect, upper_y, upper_j))
        };
        let live = !gone & x.above(0.0) & x.below(f64::INFINITY);
        let [_, lower, upper, exponent] = R::repeat(
            MOST_STEPS,
            k.lt(n) & live,
            [k, lower, upper, n * lift],
            #[inline(always)]
            |going, [k, lower, upper, exponent]| {
                let k = k + 1.0;
                let next = ((k + k) / x).mul_add(upper, -lower);
                let large = going & upper.abs().above(1e18);
                let shrink = R::constant(1.0).except(large, 1.0 / (1u64 << 60) as f64);
                let (lower, upper) = (R::select(going, upper * shrink, lower), R::select(going, next * shrink, upper));
                (k.lt(n) & live, [k, lower, upper, R::select(large, exponent + 60.0, exponent)])
            },
        );
        if second {
            return ldexp(lower, exponent).except(gone, f64::NEG_INFINITY);
        }
        let wronskian = next_ratio(n, x, cbrt, indirect & live).mul_add(lower, -upper) * x;
        R::select(indirect, ldexp(R::constant(FRAC_2_PI) / wronskian, -exponent), lower).except(gone, 0.0)
    })
}

/// Negative orders follow the usual reflection, which derivatives need.
#[inline(always)]
pub fn jn<R: Real>(order: R, x: R) -> R {
    let at_zero = R::constant(0.0).except(order.is(0.0), 1.0);
    let value = R::select(x.is(0.0), at_zero, of_order(false, order.abs(), x.abs()));
    let sign = x.xor(order).sign_bit().except(!order.is_odd(), 0.0);
    value.except(x.abs().is(f64::INFINITY), 0.0).xor(sign).except(order.is_nan() | x.is_nan(), f64::NAN)
}

#[inline(always)]
pub fn yn<R: Real>(order: R, x: R) -> R {
    let value = with_y_limits(x, of_order(true, order.abs(), x));
    value.negated_if(order.below(0.0) & order.is_odd()).except(order.is_nan() | x.is_nan(), f64::NAN)
}
