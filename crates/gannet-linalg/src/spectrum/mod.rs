//! Eigenvalues of tridiagonal matrices and singular values of bidiagonal ones, always in `f64`.
//!
//! Vectors come from dividing and conquering, after Cuppen and after Gu and Eisenstat. They are the rows of matrices.

mod basis;
mod secular;
pub(crate) mod singular;
pub(crate) mod symmetric;

use gannet_kernels::Result;

use crate::batch::for_parts;
use crate::matrix::{Mat, MatMut};
use crate::scalar::Scalar;

/// What is at most this share of a problem's size is dropped from it.
const NEGLIGIBLE: f64 = 2.0 * f64::EPSILON;
/// The sizes of problem whose halves are best left to a thread each. Larger halves use all threads by themselves.
const FORKED: std::ops::Range<usize> = 64..600;

/// A real matrix with a diagonal and the one above it, which a symmetric one also has below.
pub(crate) struct Band {
    /// It ends as the eigenvalues or singular values, in no order.
    pub diagonal: Vec<f64>,
    /// It is as long, and ends in a zero.
    pub beside: Vec<f64>,
}

impl Band {
    pub fn zeros(n: usize) -> Self {
        Self { diagonal: vec![0.0; n], beside: vec![0.0; n] }
    }
}

/// The positions of `values`, from that of the smallest.
pub(crate) fn ascending(values: &[f64]) -> Vec<usize> {
    let mut order: Vec<_> = (0..values.len()).collect();
    order.sort_by(|&a, &b| values[a].total_cmp(&values[b]));
    order
}

/// Copies the rows of `vectors` in this `order`, cut or padded with zeros to the width of `out`.
pub(crate) fn copy_vectors<T: Scalar>(vectors: Mat<f64>, order: &[usize], mut out: MatMut<T>) {
    for (row, &index) in order.iter().enumerate() {
        let (own, padding) = out.row(row).split_at_mut(order.len());
        own.iter_mut().zip(vectors.row(index)).for_each(|(slot, &value)| *slot = T::real(value));
        padding.fill(T::ZERO);
    }
}

/// Solves both `halves` of a problem of this `size`.
fn solve_halves<H: Send>(size: usize, halves: [H; 2], solve: impl Fn(H) -> Result + Sync) -> Result {
    if FORKED.contains(&size) { for_parts(halves, solve) } else { halves.into_iter().try_for_each(solve) }
}

/// `(a, b) = (cos a + sin b, cos b - sin a)`.
#[inline(always)]
fn rotate([a, b]: [&mut [f64]; 2], cos: f64, sin: f64) {
    for (a, b) in a.iter_mut().zip(b) {
        (*a, *b) = (cos * *a + sin * *b, cos * *b - sin * *a);
    }
}
