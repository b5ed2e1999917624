//! The regularised incomplete gamma functions and their derivatives.

use super::dual::Dual;
use super::exponential::{exp, exp_parts, expm1};
use super::gamma::log_gamma_near;
use super::incomplete::{LARGE_SHAPE, MOST_TERMS, continued_fraction, exp_excess, log_kernel, matters, tail_integral};
use super::lanes::Lanes;
use super::logarithm::{log, log1p};
use super::pair::Pair;
use super::power::ldexp;
use super::{Mask, Real};

/// The lanes in which both arguments are positive and finite, and those in which there is no value at all.
#[inline(always)]
fn domain<R: Real>(a: R, x: R) -> (R::Mask, R::Mask) {
    let inside = a.is_positive_finite() & x.is_positive_finite();
    let zero = R::constant(0.0);
    (inside, !(a.ge(zero) & x.ge(zero)) | (!inside & a.eq(x)))
}

/// The sum over `k` of `x^k / ((a + 1) .. (a + k))`, in the `wanted` lanes.
#[inline(always)]
fn lower_series<const SLOPE: bool, R: Real>(a: Dual<R>, x: R, wanted: R::Mask) -> Dual<R> {
    let (zero, one) = (R::constant(0.0), R::constant(1.0));
    let [.., value, slope] = R::repeat(
        MOST_TERMS,
        wanted,
        [one, one, zero, one, zero],
        #[inline(always)]
        |wanted, [k, term, term_slope, value, slope]| {
            let next = Dual { value: term, slope: term_slope } * ((a + k).recip() * x);
            let term = Dual::select(wanted, next, Dual::constant(0.0));
            let sum = Dual { value, slope } + term;
            (wanted & matters::<SLOPE, R>(term, sum), [k + 1.0, term.value, term.slope, sum.value, sum.slope])
        },
    );
    Dual { value, slope }
}

/// The tail that converges quickly, with its derivative in `a`, and the lanes in which that is the lower one.
#[inline(always)]
fn near_tail<const SLOPE: bool, R: Real>(a: R, x: R, inside: R::Mask) -> (Dual<R>, R::Mask) {
    let lower = x.lt(a.at_least(1.0));
    let large = a.above(LARGE_SHAPE);
    let (shape, excess) = (Dual { value: a, slope: R::constant(1.0) }, Dual { value: x - a, slope: R::constant(-1.0) });
    let fraction = continued_fraction::<SLOPE, R>(
        excess + R::constant(1.0),
        inside & !lower & !large,
        #[inline(always)]
        |n| ((shape + -n) * n, excess + n.affine(2.0, 1.0)),
    );
    let ratio = Dual::select(lower, lower_series::<SLOPE, R>(shape, x, inside & lower & !large), fraction * shape);
    // The variable is the distance from `x` on a logarithmic scale.
    let ratio = Dual::where_set(
        large,
        #[inline(always)]
        || {
            tail_integral(
                excess.value.abs(),
                x,
                #[inline(always)]
                |u| {
                    let v = u.negated_if(lower);
                    let value = exp(-excess.value.abs().mul_add(u, x * exp_excess(v)));
                    Dual { value, slope: value * v }
                },
            ) * shape
        },
        ratio,
    );
    let kernel = log_kernel(a, Pair::exact(x), Pair::exact(R::constant(1.0)));
    let (factor, n) = exp_parts(kernel.value.renormalised());
    let tail = Dual { value: factor.hi, slope: factor.hi * kernel.slope } * ratio;
    let vanishes = kernel.value.hi.below(-1400.0);
    (
        Dual::select(vanishes, Dual::constant(0.0), Dual { value: ldexp(tail.value, n), slope: ldexp(tail.slope, n) }),
        lower,
    )
}

#[inline(always)]
fn near_tail_value<R: Real>(a: R, x: R, inside: R::Mask) -> (R, R::Mask) {
    outlined!({
        let (tail, lower) = near_tail::<false, R>(a, x, inside);
        (tail.value.at_most(1.0), lower)
    })
}

#[inline(always)]
pub fn gammainc<R: Real>(a: R, x: R) -> R {
    let (inside, undefined) = domain(a, x);
    let (tail, lower) = near_tail_value(a, x, inside);
    let value = R::select(lower, tail, tail.taken_from(1.0));
    R::select(inside, value, R::constant(0.0).except(x.gt(a), 1.0)).except(undefined, f64::NAN)
}

#[inline(always)]
pub fn gammaincc<R: Real>(a: R, x: R) -> R {
    let (inside, undefined) = domain(a, x);
    let (tail, lower) = near_tail_value(a, x, inside);
    let mut value = R::select(lower, tail.taken_from(1.0), tail);
    // For a small shape the lower tail is nearly 1, so the upper comes from the logarithm of the lower.
    let small = lower & a.below(1.0);
    if small.any() {
        let mut series = R::constant(0.0);
        for k in (1..=if R::DOUBLE { 18 } else { 10 }).rev() {
            series = (series + (a + f64::from(k)).recip()) * (x * (-1.0 / f64::from(k)));
        }
        let log_lower = a.mul_add(log(x), log1p(a * series) - log_gamma_near(a).value());
        value = R::select(small, -expm1(log_lower), value);
    }
    R::select(inside, value, R::constant(1.0).except(x.gt(a), 0.0)).except(undefined, f64::NAN)
}

#[inline(always)]
pub fn gammainc_slope<R: Real>(a: R, x: R) -> R {
    let (inside, undefined) = domain(a, x);
    // The slope has a limit at a shape of zero.
    let (a, inside) = (a.at_least(R::MIN_NORMAL), inside | (a.is(0.0) & x.is_positive_finite()));
    let (tail, lower) = near_tail::<true, R>(a, x, inside);
    tail.slope.negated_if(!lower).except(!inside, 0.0).except(undefined, f64::NAN)
}

#[inline(always)]
pub fn gamma_density<R: Real>(a: R, x: R) -> R {
    let (inside, undefined) = domain(a, x);
    let (top, high) = a.split();
    let (bottom, low) = x.split();
    let (factor, n) = exp_parts(
        (log_kernel(a, Pair::exact(x), Pair::exact(R::constant(1.0))).value + Pair::ln_2() * (high - low))
            .renormalised(),
    );
    let edge = density_at_zero(a, R::constant(1.0)).except(!x.is(0.0), 0.0);
    R::select(inside, ldexp(factor.hi * top / bottom, n), edge).except(undefined, f64::NAN)
}

/// The limit at zero of a density that goes as `x^(a - 1)`, which is `flat` when `a` is 1.
#[inline(always)]
pub(super) fn density_at_zero<R: Real>(a: R, flat: R) -> R {
    flat.except(a.below(1.0), f64::INFINITY).except(a.above(1.0), 0.0)
}
