//! The gamma function, its logarithm, and the derivatives of that.

use super::circular::{Angle, pi};
use super::exponential::{exp, exp_parts};
use super::fitted::{BERNOULLI, DIGAMMA_FAR, DIGAMMA_NEAR, DIGAMMA_ROOT, LOG_GAMMA_NEAR, STIRLING};
use super::lanes::Lanes;
use super::logarithm::{log_fine, log_parts, log1p};
use super::pair::Pair;
use super::power::ldexp;
use super::table::pick;
use super::{Mask, Real};

/// Where the asymptotic forms take over.
pub(super) const FAR: f64 = 3.0;

/// `log_gamma(x)` from 1 to [`FAR`], and `log_gamma(1 + x)` below 1.
#[inline(always)]
pub(super) fn log_gamma_near<R: Real>(x: R) -> Pair<R> {
    let low = x.below(1.0);
    let less_one = x - 1.0;
    let t = R::select(low, less_one, x - 2.0);
    Pair::product(t, R::select(low, x, less_one)) * LOG_GAMMA_NEAR.pair_at(t)
}

/// What Stirling's formula leaves out of `log_gamma(x)`, from [`FAR`] on.
#[inline(always)]
pub(super) fn stirling_rest<R: Real>(x: R) -> R {
    // The limit keeps the square from underflowing, which is slow.
    let inverse = x.at_most(1e18).recip();
    STIRLING.at(inverse * inverse) * inverse
}

/// `ln(2 pi) / 2`.
#[inline(always)]
pub(super) fn log_root_tau<R: Real>() -> Pair<R> {
    Pair::constant(0.918_938_533_204_672_8, -3.878_294_158_067_241_4e-17)
}

/// `log_gamma(x)` for a positive finite `x` with the logarithm `log`.
#[inline(always)]
fn log_gamma_parts<R: Real>(x: R, log: Pair<R>) -> Pair<R> {
    let zero = R::constant(0.0);
    let far = Pair { hi: log.hi - 1.0, lo: log.lo } * Pair::ordered_sum(x, R::constant(-0.5));
    let offset = Pair { hi: log_root_tau::<R>().hi - 0.5, lo: log_root_tau::<R>().lo + stirling_rest(x) };
    let shift = Pair::select(x.below(1.0), -log, Pair { hi: zero, lo: zero });
    Pair::select(x.below(FAR), log_gamma_near(x), far) + Pair::select(x.below(FAR), shift, offset)
}

/// `log_gamma(x)` for a positive finite `x`, with an absolute error so small that it can be exponentiated.
#[inline(always)]
fn log_gamma_fine<R: Real>(x: R) -> Pair<R> {
    outlined!(log_gamma_parts(x, log_fine(x)).renormalised())
}

/// Whether `x` is negative, and far enough from zero that `gamma(x)` is not just `1 / x`.
#[inline(always)]
fn is_reflected<R: Real>(x: R) -> R::Mask {
    x.lt(pick(-1e-9, -1e-18))
}

/// `gamma(x) gamma(-x)`, for `x` negative.
#[inline(always)]
fn reflection<R: Real>(x: R) -> Pair<R> {
    outlined!({ pi() / (Angle::from_half_turns(x).sin_cos().0.normalised() * -x) })
}

#[inline(always)]
pub fn log_gamma<R: Real>(x: R) -> R {
    let size = x.abs();
    let mut value = log_gamma_parts(size, log_parts(size).normalised()).value_or_overflow();
    if is_reflected(x).any() {
        let product = reflection(x);
        let reflected = log_fine(product.hi.abs()).nudged(product.lo / product.hi) - log_gamma_fine(size);
        value = R::select(is_reflected(x), reflected.value().except(x.round().eq(x), f64::INFINITY), value);
    }
    R::select(size.below(f64::INFINITY), value, size).except(size.is(0.0), f64::INFINITY)
}

#[inline(always)]
pub fn gamma<R: Real>(x: R) -> R {
    let size = x.abs().at_most(1000.0);
    let (factor, n) = exp_parts(log_gamma_fine(size));
    let mut value = factor.hi.scale(n);
    if is_reflected(x).any() {
        let reflected = ldexp((reflection(x) / factor).value(), -n).except(x.round().eq(x), f64::NAN);
        value = R::select(is_reflected(x), reflected, value);
    }
    R::select(is_reflected(-size), value, x.recip())
}

/// `digamma(x)` from 1 to [`FAR`], and `digamma(1 + x)` below 1.
#[inline(always)]
pub(super) fn digamma_near<R: Real>(x: R) -> Pair<R> {
    outlined!({
        let shift = R::constant(0.0).except(x.below(1.0), 1.0);
        let distance = Pair::sum(x, shift - DIGAMMA_ROOT.get::<R>(0)).nudged(-DIGAMMA_ROOT.get::<R>(1));
        distance * DIGAMMA_NEAR.pair_at(x + (shift - 2.0))
    })
}

/// `ln x - digamma(x)` from [`FAR`] on, given `1 / x`.
#[inline(always)]
pub(super) fn digamma_shortfall<R: Real>(inverse: R) -> R {
    let held = inverse.at_least(1e-18);
    DIGAMMA_FAR.at(held * held).mul_add(held, R::constant(0.5)) * inverse
}

#[inline(always)]
pub fn digamma<R: Real>(x: R) -> R {
    let size = x.abs();
    let negative = x.below(0.0);
    let inverse = Pair::exact(R::constant(1.0)) / Pair::exact(size);
    let base =
        Pair::select(size.below(FAR), digamma_near(size), log_parts(size).nudged(-digamma_shortfall(inverse.hi)));
    // This steps down to `digamma(x)` for a small positive `x`, and up to `digamma(1 - x)` for a negative one.
    let step = R::constant(0.0).except(negative, 1.0) - R::constant(0.0).except(size.below(1.0), 1.0);
    let mut sum = base + inverse.scaled(step);
    if negative.any() {
        let (sin, cos) = Angle::from_half_turns(x).sin_cos();
        sum = Pair::select(negative, sum - pi() * cos.normalised() / sin.normalised(), sum);
    }
    let value = R::select(x.below(f64::INFINITY), sum.value(), x).except(negative & x.round().eq(x), f64::NAN);
    R::select(size.lt(pick(1e-9, 1e-18)), -x.recip(), value)
}

/// `(x / (x + k))^s` for a whole `s >= 2`.
#[inline(always)]
fn decay<R: Real>(s: R, x: R, k: R) -> R {
    let ratio = x / (x + k);
    let small = ratio * ratio * ratio.except(s.is(2.0), 1.0);
    if s.above(3.0).any() { R::select(s.above(3.0), exp(-s * log1p(k / x)), small) } else { small }
}

/// `x^s zeta(s, x)`: a sum of terms up to where the Euler-Maclaurin formula holds or the rest is negligible.
#[inline(always)]
fn scaled_zeta<R: Real>(s: R, x: R) -> R {
    let enough = s + if R::DOUBLE { 8.0 } else { 3.0 };
    let zero = R::constant(0.0);
    let [hi, lo, k, term] = R::repeat(
        50,
        x.lt(enough),
        [zero, zero, zero, R::constant(1.0)],
        #[inline(always)]
        |short, [hi, lo, k, term]| {
            let sum = Pair { hi, lo } + term.except(!short, 0.0);
            let k = R::select(short, k + 1.0, k);
            ((x + k).lt(enough), [sum.hi, sum.lo, k, R::select(short, decay(s, x, k), term)])
        },
    );
    let z = x + k;
    let weights = BERNOULLI.of::<R>();
    let inverse = z.recip();
    let mut series = R::constant(0.0);
    for (j, &weight) in weights.iter().enumerate().rev() {
        let rise = s + (2 * j + 1) as f64;
        series = series.mul_add((rise * inverse) * ((rise + 1.0) * inverse), R::constant(weight));
    }
    let rest = z / (s - 1.0) + series.mul_add(s * inverse, R::constant(0.5));
    (Pair { hi, lo } + (term * rest).except(z.lt(enough), 0.0)).value()
}

/// For an order from 1 on. A negative `x` takes three sums: to the right of zero, to the left, and past `x`.
#[inline(always)]
pub fn polygamma<R: Real>(order: R, x: R) -> R {
    let s = order + 1.0;
    let negative = x.below(0.0);
    let whole = x.round().eq(x);
    let log_factorial = log_gamma_fine(s);
    let sign = R::constant(1.0).except(s.is_odd(), -1.0);
    let right = R::select(negative, x - x.floor(), x);
    let left = x.ceil() - x;
    let mut total = R::constant(0.0);
    for part in 0..3 {
        let (start, weight) = [(right, sign), (left, R::constant(1.0)), (x.taken_from(1.0), R::constant(-1.0))][part];
        let cancels = negative & s.is_odd() & right.eq(left);
        let counts = [!cancels, negative & !cancels, negative][part];
        let start = start.except(!counts, 1.0);
        let (significand, exponent) = scaled_zeta(s, start).split();
        // The sum's own power of two goes into the exponential, whose range is limited.
        let (factor, n) = exp_parts((log_factorial - log_fine(start) * s + Pair::ln_2() * exponent).renormalised());
        total = total + (ldexp(factor.hi * significand, n) * weight).except(!counts, 0.0);
        if !negative.any() {
            break;
        }
    }
    // If the sums on both sides overflow, the nearer pole wins.
    let total = R::select(total.is_nan(), sign.except(left.lt(right), 1.0) * f64::INFINITY, total);
    let pole = R::select(x.is(0.0) & !x.has_minus(), sign, R::constant(1.0).except(negative & s.is_odd(), f64::NAN));
    R::select(whole & !x.above(0.0), pole * f64::INFINITY, total)
        .except(x.is(f64::INFINITY), 0.0)
        .except(x.is_nan() | x.is(f64::NEG_INFINITY) | !order.ge(R::constant(1.0)), f64::NAN)
}
