//! Cholesky's factorisation. It works on the rows of the transposed factor, which are contiguous.

use gannet_kernels::{ArrayMut, ArrayRef, Result};

use crate::batch::{Share, cost, for_parts, for_shares, matrices};
use crate::hermitian::hermitian_part;
use crate::matrix::{Mat, MatBuf, MatMut, middle};
use crate::product::subtract_product;
use crate::scalar::Scalar;
use crate::triangular::{Triangle, solve};
use crate::{NOISE, Status, tiny};

/// Up to this many rows are eliminated one by one.
const UNBLOCKED: usize = 32;
/// The rows of the triangle that one task updates (`cholesky`).
const BAND: usize = 64;

/// Writes the lower factors of `a`, by columns, and whether each matrix has one. A matrix without one is an error if it
/// `must_succeed`, and otherwise gets the identity. One that is not finite gets NaN in place of the error.
pub fn cholesky(a: ArrayRef, must_succeed: bool, out: &mut [ArrayMut]) -> Result {
    let (count, shape @ [n, _]) = matrices(a);
    for_shares(count, cost(shape, n, 1), out, &|share| {
        if tiny::suits(a.dtype(), shape) {
            return tiny::cholesky(a, must_succeed, share);
        }
        by_scalar!(a.dtype(), factor_each(a, must_succeed, share))
    })
}

/// Replaces the transposed `factor` of matrix `index` if its `status` is a fault, and returns whether it is fine.
pub(crate) fn finish_factor<T: Scalar>(
    status: Status,
    index: usize,
    must_succeed: bool,
    factor: &mut [T],
    n: usize,
) -> Result<u8> {
    let is_fine = status.check(index, must_succeed)?;
    if !is_fine && must_succeed {
        (0..n).for_each(|row| factor[row * n..][row..n].fill(T::new(f64::NAN, f64::NAN)));
    } else if !is_fine {
        MatMut::new(factor, [n, n]).set_identity();
    }
    Ok(is_fine.into())
}

fn factor_each<T: Scalar>(a: ArrayRef, must_succeed: bool, mut share: Share) -> Result {
    let shape @ [n, _] = matrices(a).1;
    let inputs = share.input::<T>(a, n * n);
    let factors = share.output::<T>();
    let flags = share.output::<u8>();
    for (at, (input, factor)) in inputs.chunks_exact(n * n).zip(factors.chunks_exact_mut(n * n)).enumerate() {
        let mut status = hermitian_part(Mat::new(input, shape), MatMut::new(factor, shape))?.0;
        if status == Status::Fine {
            eliminate(MatMut::new(factor, shape))?;
            let pivots = factor.iter().zip(input).step_by(n + 1);
            if !pivots.into_iter().all(|(root, given)| is_positive::<T>(root.re(), given.re())) {
                status = Status::Indefinite;
            }
        }
        (0..n).for_each(|row| factor[row * n..][..row].fill(T::ZERO));
        flags[at] = finish_factor(status, share.items.start + at, must_succeed, factor, n)?;
    }
    Ok(())
}

/// Whether the `root` of a pivot is more than the rounding of the diagonal element that was `given`. NaN is not.
#[inline(always)]
pub(crate) fn is_positive<T: Scalar>(root: f64, given: f64) -> bool {
    root * root > NOISE * T::EPSILON * given
}

/// Replaces the upper triangle by `u`, where `uᴴ u` is the matrix. A negative pivot leaves NaN.
fn eliminate<T: Scalar>(mut a: MatMut<T>) -> Result {
    let n = a.rows();
    if n <= UNBLOCKED {
        eliminate_rows(&mut a);
        return Ok(());
    }
    let [mut corner, mut right, _, mut rest] = a.quarters(middle(n));
    eliminate(corner.reborrow())?;
    solve(corner.view().adjoint(), Triangle { upper: false, unit: false }, right.reborrow())?;
    subtract_gram(rest.reborrow(), right.view())?;
    eliminate(rest)
}

/// Subtracts `xᴴ x` from the upper triangle, and from some of what lies just below it.
fn subtract_gram<T: Scalar>(mut out: MatMut<T>, x: Mat<T>) -> Result {
    let (n, mut bands) = (out.rows(), Vec::new());
    for first in (0..n).step_by(BAND) {
        let width = BAND.min(n - first);
        let (band, rest) = out.split_columns(width);
        bands.push((first..first + width, band.part(0..first + width, 0..width)));
        out = rest;
    }
    // Tall and short bands alternate, so that each thread's share is as much work.
    let mut mixed = Vec::with_capacity(bands.len());
    while let Some(band) = bands.pop() {
        mixed.push(band);
        bands.reverse();
    }
    let mut turned = MatBuf::new([n, x.rows()])?;
    turned.view_mut().copy_from(x.adjoint());
    let turned = turned.view();
    for_parts(mixed, |(columns, band)| {
        subtract_product(band, turned.part(0..columns.end, 0..x.rows()), x.part(0..x.rows(), columns))
    })
}

vectorised! {
    fn eliminate_rows<T: Scalar>(a: &mut MatMut<T>) {
        for pivot in 0..a.rows() {
            let row = &mut a.row(pivot)[pivot..];
            let root = T::real(row[0].re().sqrt());
            row[0] = root;
            for value in &mut row[1..] {
                *value = value.over(root);
            }
            for later in pivot + 1..a.rows() {
                let [source, target] = a.two_rows(pivot, later);
                let factor = -source[later].conj();
                for (target, source) in target[later..].iter_mut().zip(&source[later..]) {
                    *target = source.mul_add::<FUSED>(factor, *target);
                }
            }
        }
    }
}
