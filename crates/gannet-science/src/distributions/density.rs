//! The pieces that log densities are written with.
//!
//! The textbook forms subtract logarithms of gamma functions, which for large parameters are far larger than what is left. So
//! each is written with [`log_gamma_density`], where that cancellation is done on paper (Loader, 2000).

use std::f64::consts::TAU;

use gannet_core::ir::kernels::map::Expr;
use gannet_core::ir::kernels::math::Function::{Log, Log1p, LogGamma};

/// From here on, five terms of Stirling's series give every digit.
const MIN_SHAPE_FOR_STIRLING: f64 = 15.0;

/// The coefficients of Stirling's series, for the powers 1, 3, 5, 7 and 9 of the shape's reciprocal.
const STIRLING: [f64; 5] = [1.0 / 12.0, -1.0 / 360.0, 1.0 / 1260.0, -1.0 / 1680.0, 1.0 / 1188.0];

/// The log density at `y` of the gamma distribution of shape `a` and rate 1.
pub(super) fn log_gamma_density<'b>(a: Expr<'b>, y: Expr<'b>) -> Expr<'b> {
    let plain = (a - 1.0).chain(y.call(Log)) - y - a.call(LogGamma);
    let excess = (y - a) / a;
    let log_ratio = excess.abs().lt(0.5).select(excess.call(Log1p), (y / a).call(Log));
    let square = 1.0 / (a * a);
    let [terms @ .., last] = STIRLING;
    let series = terms.into_iter().rfold(a.constant(last), |sum, term| sum * square + term) / a;
    let large = (a - 1.0) * log_ratio - (y - a) - (a.call(Log) + TAU.ln()) * 0.5 - series;
    y.eq(f64::INFINITY).select(f64::NEG_INFINITY, a.ge(MIN_SHAPE_FOR_STIRLING).select(large, plain))
}

/// The log probability of `k` successes in `n` trials.
pub(super) fn log_binomial<'b>(k: Expr<'b>, n: Expr<'b>, p: Expr<'b>) -> Expr<'b> {
    log_gamma_density(k + 1.0, n * p) + log_gamma_density(n - k + 1.0, n * (1.0 - p)) - log_gamma_density(n + 1.0, n)
}

/// Whether `x` is above 0 and finite.
pub(super) fn is_positive(x: Expr) -> Expr {
    x.gt(0.0) * x.lt(f64::INFINITY)
}

/// Whether `x` is a number, but not a whole one from 0 on.
pub(super) fn is_outside_counts(x: Expr) -> Expr {
    x.lt(0.0).maximum(x.gt(x.floor())).maximum(x.eq(f64::INFINITY))
}

/// `density`, but -∞ where its argument `is_outside` the support, and NaN unless its parameters `are_valid`.
pub(super) fn guarded<'b>(are_valid: Expr<'b>, is_outside: Expr<'b>, density: Expr<'b>) -> Expr<'b> {
    are_valid.select(is_outside.select(f64::NEG_INFINITY, density), f64::NAN)
}
