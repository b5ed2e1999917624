//! Which frequency each position of a spectrum holds.

use gannet_core::ir::{composite, fixed_length};
use gannet_core::{Dtype, Result, Tensor, ensure};

use super::transform::checked_axes;
use crate::support::{lengths, table};

/// The frequencies of [`fft`](super::fft) for `len` samples that lie `spacing` apart, in cycles per unit: 0, the positive ones,
/// and then the negative ones from the lowest up.
#[track_caller]
pub fn fftfreq(len: usize, spacing: f64, dtype: Dtype) -> Result<Tensor> {
    frequencies("fftfreq", len, spacing, dtype, || {
        let negative = len / 2;
        let others = len.div_ceil(2);
        let ascending = Tensor::arange(-(negative as f64), others as f64, 1.0, Dtype::F64)?;
        ascending.roll(0, -(negative as isize))
    })
}

/// The same for [`rfft`](super::rfft).
#[track_caller]
pub fn rfftfreq(len: usize, spacing: f64, dtype: Dtype) -> Result<Tensor> {
    frequencies("rfftfreq", len, spacing, dtype, || Tensor::arange(0.0, (len / 2 + 1) as f64, 1.0, Dtype::F64))
}

#[track_caller]
fn frequencies(
    op: &'static str,
    len: usize,
    spacing: f64,
    dtype: Dtype,
    cycles: impl FnOnce() -> Result<Tensor>,
) -> Result<Tensor> {
    ensure!(len > 0 && spacing != 0.0, Domain, op, "{len} samples that lie {spacing} apart have no frequencies");
    table(op, dtype, || cycles()?.div_scalar(len as f64 * spacing))
}

/// A spectrum with its frequencies in ascending order along `axes`, so that 0 is in the middle.
#[track_caller]
pub fn fftshift(x: &Tensor, axes: &[isize]) -> Result<Tensor> {
    shifted("fftshift", x, axes, 1)
}

/// The inverse of [`fftshift`].
#[track_caller]
pub fn ifftshift(x: &Tensor, axes: &[isize]) -> Result<Tensor> {
    shifted("ifftshift", x, axes, -1)
}

#[track_caller]
fn shifted(op: &'static str, x: &Tensor, axes: &[isize], direction: isize) -> Result<Tensor> {
    let shift = |x: Tensor, axis: usize| {
        let half = fixed_length(lengths(&x)[axis]) / 2;
        x.roll(axis as isize, direction * half as isize)
    };
    composite(op, || checked_axes(op, x, axes)?.into_iter().try_fold(x.clone(), shift))
}
