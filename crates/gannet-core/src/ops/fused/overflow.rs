//! Sums of squares that overflow. A quotient by their root would be 0, which would pass for a result.

use gannet_kernels::fused::norm::shrink_factor;

use crate::{Result, Tensor};

/// A factor for the numbers whose squares have these sums: 1, or less where a sum has overflowed.
#[track_caller]
pub(crate) fn shrink_for(sums: &Tensor) -> Result<Tensor> {
    shrink_by(sums, shrink_factor(sums.dtype()))
}

/// 1, or `shrink` where a sum has overflowed.
#[track_caller]
pub(crate) fn shrink_by(sums: &Tensor, shrink: f64) -> Result<Tensor> {
    let factor = formula!("shrink", |sum; shrink| sum.lt(f64::INFINITY).select(1.0, shrink));
    factor.apply(&[&sums.detach()], &[shrink], sums.dtype())
}

/// The float `x` times a factor, and that factor: 1, or less where the squares over `axes` overflow.
#[track_caller]
pub fn shrunk_to_square(x: &Tensor, axes: Option<&[isize]>) -> Result<[Tensor; 2]> {
    let x = x.widened()?;
    let factor = shrink_for(&x.detach().square()?.sum(axes, true)?)?;
    Ok([x.mul(&factor)?, factor])
}

/// `1 / sqrt(mean(x²) + eps)` over `axes`, which stay.
#[track_caller]
pub fn norm_scale(x: &Tensor, axes: &[isize], eps: f64) -> Result<Tensor> {
    let [shrunk, factor] = shrunk_to_square(x, Some(axes))?;
    scale_of_shrunk([&shrunk, &factor], axes, eps)?.mul(&factor)
}

/// What normalises the first result of [`shrunk_to_square`].
#[track_caller]
pub(super) fn scale_of_shrunk([shrunk, factor]: [&Tensor; 2], axes: &[isize], eps: f64) -> Result<Tensor> {
    let eps = factor.mul_scalar(eps)?.mul(factor)?;
    shrunk.square()?.mean(Some(axes), true)?.add(&eps)?.rsqrt()
}

/// `1 / sqrt(variance + eps)`, or NaN for a variance that has overflowed.
#[track_caller]
pub fn channel_scale(variance: &Tensor, eps: f64) -> Result<Tensor> {
    let scale = formula!("rsqrt", |variance; eps| {
        variance.lt(f64::INFINITY).select(1.0 / (variance + eps).sqrt(), f64::NAN)
    });
    scale.apply(&[variance], &[eps], variance.dtype())
}
