//! The regularised incomplete beta function and its derivatives.

use super::Real;
use super::dual::Dual;
use super::exponential::{exp, exp_parts};
use super::incomplete::{LARGE_SHAPE, continued_fraction, exp_excess, log_kernel, log_peak, tail_integral};
use super::incomplete_gamma::density_at_zero;
use super::lanes::Lanes;
use super::logarithm::log1p;
use super::pair::Pair;
use super::power::ldexp;

/// The lanes strictly inside the domain, and those in which there is no value at all.
#[inline(always)]
fn domain<R: Real>(a: R, b: R, x: R) -> (R::Mask, R::Mask) {
    let defined = a.above(0.0) & b.above(0.0) & x.ge(R::constant(0.0)) & x.le(R::constant(1.0));
    let inside = defined & (a + b).below(f64::INFINITY) & x.above(0.0) & x.below(1.0);
    (inside, !defined | a.min(b).is(f64::INFINITY))
}

/// The logarithm of `x^a y^b gamma(a + b + 1) / (gamma(a + 1) gamma(b + 1))`, and its derivatives in `a` and `b`.
#[inline(always)]
fn log_binomial<R: Real>(a: R, b: R, x: Pair<R>, y: Pair<R>) -> (Pair<R>, R, R) {
    outlined!({
        let total = Pair::sum(a, b);
        let left = log_kernel(a, total, x);
        let right = log_kernel(b, total, y);
        let whole = log_peak(total.hi);
        (left.value + right.value - whole.value, left.slope - whole.slope, right.slope - whole.slope)
    })
}

/// The tail that converges quickly, with its derivative along `seed`, and the lanes in which that is the lower one.
#[inline(always)]
fn near_tail<const SLOPE: bool, R: Real>(a: R, b: R, x: R, seed: [f64; 2], inside: R::Mask) -> (Dual<R>, R::Mask) {
    let (a, b) = (Dual { value: a, slope: R::constant(seed[0]) }, Dual { value: b, slope: R::constant(seed[1]) });
    let (x, y) = (Pair::exact(x), Pair::ordered_sum(R::constant(1.0), -x));
    let shortfall = (y * a.value - x * b.value).value();
    // The split lies a little off the mean, so that the fraction starts well even for a tiny shape.
    let lower = shortfall.gt((x.hi - y.hi) * 0.5);
    let (a, b) = (Dual::select(lower, a, b), Dual::select(lower, b, a));
    let (x, y) = (Pair::select(lower, x, y), Pair::select(lower, y, x));
    let (log, slope_a, slope_b) = log_binomial(a.value, b.value, x, y);

    let x = x.hi;
    let y = y.hi;
    let one = R::constant(1.0);
    let total = a + b;
    let shortfall = Dual { value: shortfall.negated_if(!lower), slope: a.slope * y - b.slope * x };
    let large = a.value.min(b.value).above(LARGE_SHAPE);
    // DiDonato and Morris's form of the fraction, which stays accurate when one shape is huge.
    let ratio = continued_fraction::<SLOPE, R>(
        (shortfall + one) * (a + one).recip(),
        inside & !large,
        #[inline(always)]
        |n| {
            let inverse = (a + n.affine(2.0, -1.0)).recip();
            let pull = (b + -n) * x * inverse * n;
            let rise = Dual::select(n.is(1.0), Dual::constant(1.0), a + (n - 1.0));
            let drift = (a + n) * (a + n.affine(2.0, 1.0)).recip() * (shortfall + n.mul_add(y + 1.0, one));
            (pull * (rise * inverse) * ((total + (n - 1.0)) * x), pull + drift + n)
        },
    );
    // The variable is the distance from `x` on the scale of log odds.
    let ratio = Dual::where_set(
        large,
        #[inline(always)]
        || {
            tail_integral(
                shortfall.value,
                total.value * x * y,
                #[inline(always)]
                |u| {
                    let bend = log1p(y.mul_add(exp_excess(x * u), x * exp_excess(-y * u)));
                    let value = exp(-shortfall.value.mul_add(u, total.value * bend));
                    Dual { value, slope: value * -shortfall.slope.mul_add(u, bend) }
                },
            ) * a
        },
        ratio,
    );
    let (factor, n) = exp_parts(log.renormalised());
    let share = b.value / total.value;
    let front = Dual { value: share, slope: (b.slope * a.value - a.slope * b.value) / total.value / total.value };
    let tail =
        Dual { value: factor.hi, slope: factor.hi * a.slope.mul_add(slope_a, b.slope * slope_b) } * front * ratio;
    let vanishes = log.hi.below(-1400.0);
    (
        Dual::select(vanishes, Dual::constant(0.0), Dual { value: ldexp(tail.value, n), slope: ldexp(tail.slope, n) }),
        lower,
    )
}

#[inline(always)]
pub fn betainc<R: Real>(a: R, b: R, x: R) -> R {
    let (inside, undefined) = domain(a, b, x);
    let (tail, lower) = near_tail::<false, R>(a, b, x, [0.0, 0.0], inside);
    let value = R::select(lower, tail.value.at_most(1.0), tail.value.at_most(1.0).taken_from(1.0));
    let edge = R::constant(0.0).except(x.gt((b / a + 1.0).recip()) | x.is(1.0), 1.0);
    R::select(inside, value, edge).except(undefined, f64::NAN)
}

#[inline(always)]
fn slope_along<R: Real>(a: R, b: R, x: R, seed: [f64; 2]) -> R {
    let (inside, undefined) = domain(a, b, x);
    let (tail, lower) = outlined!(near_tail::<true, R>(a, b, x, seed, inside));
    tail.slope.negated_if(!lower).except(!inside, 0.0).except(undefined, f64::NAN)
}

#[inline(always)]
pub fn betainc_slope_a<R: Real>(a: R, b: R, x: R) -> R {
    slope_along(a, b, x, [1.0, 0.0])
}

#[inline(always)]
pub fn betainc_slope_b<R: Real>(a: R, b: R, x: R) -> R {
    slope_along(a, b, x, [0.0, 1.0])
}

#[inline(always)]
pub fn beta_density<R: Real>(a: R, b: R, x: R) -> R {
    let (inside, undefined) = domain(a, b, x);
    let y = Pair::ordered_sum(R::constant(1.0), -x);
    let (top, high) = (a.min(b) * (a.max(b) / (a + b))).split();
    let (bottom, low) = (x * y.hi).split();
    let (factor, n) = exp_parts((log_binomial(a, b, Pair::exact(x), y).0 + Pair::ln_2() * (high - low)).renormalised());
    let edge = R::select(x.is(0.0), density_at_zero(a, b), density_at_zero(b, a).except(!x.is(1.0), 0.0));
    R::select(inside, ldexp(factor.hi * top / bottom, n), edge).except(undefined, f64::NAN)
}
