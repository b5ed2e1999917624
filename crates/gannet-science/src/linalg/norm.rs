//! Norms of matrices.

use gannet_core::ir::composite;
use gannet_core::{Result, Tensor};

use super::matrices::{expect_matrices, on_host_single};
use super::spectral::singular_values;
use crate::support::widened;

/// Which norm [`matrix_norm`] gives.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum MatrixNorm {
    /// The root of the sum of the squared absolute values of all elements.
    Frobenius,
    /// The sum of the singular values.
    Nuclear,
    /// The largest singular value: the 2-norm.
    Spectral,
    /// The largest sum of absolute values in a column.
    One,
    /// The largest sum of absolute values in a row.
    Infinity,
}

/// A real norm of each matrix.
#[track_caller]
pub fn matrix_norm(a: &Tensor, norm: MatrixNorm) -> Result<Tensor> {
    let op = "matrix_norm";
    expect_matrices(op, a)?;
    let of_values = |p: f64| on_host_single(op, a, |a| singular_values(op, a)?.norm(Some(&[-1]), false, p));
    let of_sums = |axis: isize| largest_sum(&widened(a)?, axis)?.cast(a.real()?.dtype());
    composite(op, || match norm {
        MatrixNorm::Frobenius => a.norm(Some(&[-2, -1]), false, 2.0),
        MatrixNorm::Nuclear => of_values(1.0),
        MatrixNorm::Spectral => of_values(f64::INFINITY),
        MatrixNorm::One => of_sums(-2),
        MatrixNorm::Infinity => of_sums(-1),
    })
}

/// The largest sum of absolute values along `axis`, which is one of the last two.
pub(super) fn largest_sum(a: &Tensor, axis: isize) -> Result<Tensor> {
    a.norm(Some(&[axis]), false, 1.0)?.norm(Some(&[-1]), false, f64::INFINITY)
}
