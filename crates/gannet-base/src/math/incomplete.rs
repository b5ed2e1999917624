//! What the incomplete gamma and beta functions share.
//!
//! Each is a kernel such as `x^a exp(-x) / gamma(a + 1)` times a sum, a continued fraction or an integral. The kernel
//! is taken in Loader's saddle-point form, in which large parameters do not cancel.

use super::Real;
use super::dual::Dual;
use super::fitted::{EXP, LEGENDRE};
use super::gamma::{FAR, digamma_near, digamma_shortfall, log_gamma_near, log_root_tau, stirling_rest};
use super::lanes::Lanes;
use super::logarithm::{log_fine, log_fine_doubled};
use super::pair::Pair;
use super::table::pick;

/// Above this shape, series converge slowly and the density is so nearly Gaussian that quadrature is exact.
pub(super) const LARGE_SHAPE: f64 = 1500.0;
/// More terms than any series or continued fraction needs below [`LARGE_SHAPE`].
pub(super) const MOST_TERMS: u32 = 600;

/// A logarithm, and its derivative with respect to the shape.
#[derive(Clone, Copy)]
pub(super) struct LogKernel<R> {
    pub value: Pair<R>,
    pub slope: R,
}

/// The kernel at its peak: `ln(a^a exp(-a) / gamma(a + 1))`.
#[inline(always)]
pub(super) fn log_peak<R: Real>(a: R) -> LogKernel<R> {
    outlined!({
        let log = log_fine(a);
        let inverse = a.recip();
        let low = a.below(1.0);
        let near = log * Pair::sum(a, R::constant(-1.0).except(low, 0.0)) - log_gamma_near(a) + -a;
        let far = -(log.scaled(R::constant(0.5)) + log_root_tau().nudged(stirling_rest(a)));
        let near_slope = (log - digamma_near(a)).value() - inverse.except(low, 0.0);
        LogKernel {
            value: Pair::select(a.below(FAR), near, far),
            slope: R::select(a.below(FAR), near_slope, digamma_shortfall(inverse) - inverse),
        }
    })
}

/// `ln(x^a exp(-x) / gamma(a + 1))` at `x = total * part`, a product that may underflow.
#[inline(always)]
pub(super) fn log_kernel<R: Real>(a: R, total: Pair<R>, part: Pair<R>) -> LogKernel<R> {
    outlined!({
        let x = total * part;
        let (bottom, low) = a.split();
        let (whole, high) = total.split();
        let (fraction, drop) = part.split();
        let ratio = (whole * fraction / Pair::exact(bottom)).normalised();
        let log_ratio = log_fine_doubled(ratio.hi, high + drop - low).nudged(ratio.lo / ratio.hi).renormalised();
        let excess = (x + -a).renormalised();
        let fall = (log_ratio * a - excess).renormalised();
        let share = excess.hi / a;
        // So close to the peak even pairs cancel, and two terms of a series are enough.
        let close = Pair::exact(excess.hi * share * share.affine(1.0 / 3.0, -0.5));
        let fall = Pair::select(share.abs().lt(pick(1e-4, 1e-8)), close, fall);
        // An overflow leaves NaN, which this replaces too.
        let fall = Pair::select(fall.hi.above(-1e4), fall, Pair::exact(R::constant(-1e4)));
        let peak = log_peak(a);
        LogKernel { value: peak.value + fall, slope: peak.slope + log_ratio.hi }
    })
}

/// Whether adding `step` still changes `sum`, or with `SLOPE` its derivative.
#[inline(always)]
pub(super) fn matters<const SLOPE: bool, R: Real>(step: Dual<R>, sum: Dual<R>) -> R::Mask {
    let value = step.value.abs().gt(sum.value.abs() * R::NEGLIGIBLE);
    if SLOPE { value | step.slope.abs().gt(sum.slope.abs() * R::NEGLIGIBLE) } else { value }
}

/// `1 / (first + p(1) / (q(1) + p(2) / (q(2) + ..)))` in the `wanted` lanes, by Steed's method; `terms` gives `(p, q)`.
#[inline(always)]
pub(super) fn continued_fraction<const SLOPE: bool, R: Real>(
    first: Dual<R>,
    wanted: R::Mask,
    terms: impl Fn(R) -> (Dual<R>, Dual<R>),
) -> Dual<R> {
    let Dual { value, slope } = first.recip();
    let [.., value, slope] = R::repeat(
        MOST_TERMS,
        wanted,
        [R::constant(1.0), value, slope, value, slope, value, slope],
        #[inline(always)]
        |wanted, [n, state @ ..]| {
            let (ratio, step) = (Dual { value: state[0], slope: state[1] }, Dual { value: state[2], slope: state[3] });
            let (p, q) = terms(n);
            let carried = p * ratio;
            let ratio = (q + carried).recip();
            let step = Dual::select(wanted, -(carried * ratio) * step, Dual::constant(0.0));
            let sum = Dual { value: state[4], slope: state[5] } + step;
            let state = [n + 1.0, ratio.value, ratio.slope, step.value, step.slope, sum.value, sum.slope];
            (wanted & matters::<SLOPE, R>(step, sum), state)
        },
    );
    Dual { value, slope }
}

/// `exp(v) - 1 - v`, for `|v| <= ln(2) / 2`.
#[inline(always)]
pub(super) fn exp_excess<R: Real>(v: R) -> R {
    v * v * EXP.at(v)
}

/// The integral over `u > 0` of an `integrand` close to `exp(-rate u - curvature u^2 / 2)`.
#[inline(always)]
pub(super) fn tail_integral<R: Real>(rate: R, curvature: R, integrand: impl Fn(R) -> Dual<R>) -> Dual<R> {
    let fall = if R::DOUBLE { 42.0 } else { 20.0 };
    let width = curvature.sqrt();
    let steepness = (rate / width).at_most(1e9);
    let end =
        R::constant(2.0 * fall) / (steepness + steepness.mul_add(steepness, R::constant(2.0 * fall)).sqrt()) / width;
    let mut sum = Dual::constant(0.0);
    for point in LEGENDRE.of::<R>().chunks_exact(2) {
        sum = sum + integrand(end * point[0]) * R::constant(point[1]);
    }
    sum * end
}
