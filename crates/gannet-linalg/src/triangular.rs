//! Solving triangular systems.

use gannet_kernels::{ArrayMut, ArrayRef, Result};

use crate::batch::{Share, cost, for_parts, for_shares, matrices};
use crate::matrix::{Mat, MatMut, middle};
use crate::product::subtract_product;
use crate::scalar::Scalar;
use crate::{Status, tiny};

/// Up to this many rows are solved by substitution, and more through products.
const SUBSTITUTED: usize = 16;
/// The right sides that one task solves for (`cholesky`, `solve`).
const STRIP: usize = 128;

/// Which part of a matrix is read.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Triangle {
    /// Whether it is the part above the diagonal, not that below.
    pub upper: bool,
    /// Whether the diagonal is taken to be ones.
    pub unit: bool,
}

impl Triangle {
    /// The two of an elimination's factors, in the order in which a solve takes them.
    pub(crate) const OF_FACTORS: [Self; 2] = [Self { upper: false, unit: true }, Self { upper: true, unit: false }];
}

/// Solves `a @ out = b` for `a` of `[..batch, n, n]`, which may lie by columns, and `b` of `[..batch, n, k]`. A zero on
/// the diagonal is an error if it `must_succeed`.
pub fn solve_triangular(
    a: ArrayRef,
    triangle: Triangle,
    must_succeed: bool,
    b: ArrayRef,
    out: &mut [ArrayMut],
) -> Result {
    let (count, shape @ [n, _]) = matrices(b);
    let is_tiny = tiny::suits(a.dtype(), shape);
    for_shares(count, cost(shape, n, 1), out, &|mut share| {
        if must_succeed && !triangle.unit {
            by_scalar!(a.dtype(), check_diagonals(a, n, &share))?;
        }
        if is_tiny {
            tiny::solve_triangular(a, triangle, b, &mut share);
            return Ok(());
        }
        by_scalar!(a.dtype(), solve_each(a, triangle, b, share))
    })
}

fn check_diagonals<T: Scalar>(a: ArrayRef, n: usize, share: &Share) -> Result {
    for (index, matrix) in share.items.clone().zip(share.input::<T>(a, n * n).chunks_exact(n * n)) {
        if matrix.iter().step_by(n + 1).any(|&value| value == T::ZERO) {
            Status::Singular.check(index, true)?;
        }
    }
    Ok(())
}

fn solve_each<T: Scalar>(a: ArrayRef, triangle: Triangle, b: ArrayRef, mut share: Share) -> Result {
    let shape @ [n, k] = matrices(b).1;
    let out = share.output::<T>();
    out.copy_from_slice(share.input(b, n * k));
    for (stored, x) in share.input(a, n * n).chunks_exact(n * n).zip(out.chunks_exact_mut(n * k)) {
        let stored = Mat::new(stored, [n, n]);
        solve(if a.layout().is_contiguous() { stored } else { stored.transposed() }, triangle, MatMut::new(x, shape))?;
    }
    Ok(())
}

/// Replaces the right sides in `x` by the solutions.
pub(crate) fn solve<T: Scalar>(a: Mat<T>, triangle: Triangle, mut x: MatMut<T>) -> Result {
    let mut strips = Vec::new();
    // Each strip would have to turn a transposed matrix round again.
    let width = if a.strides()[1] == 1 { STRIP } else { 2 * STRIP };
    while x.columns() >= 2 * width && x.rows() > SUBSTITUTED {
        let (strip, rest) = x.split_columns(width);
        strips.push(strip);
        x = rest;
    }
    if strips.is_empty() {
        return by_halves(a, triangle, x);
    }
    strips.push(x);
    for_parts(strips, |strip| by_halves(a, triangle, strip))
}

fn by_halves<T: Scalar>(a: Mat<T>, triangle: Triangle, mut x: MatMut<T>) -> Result {
    let n = x.rows();
    if n <= SUBSTITUTED {
        substitute(a, triangle, &mut x);
        return Ok(());
    }
    let (top, bottom) = x.split_rows(middle(n));
    let mut halves = [(0..middle(n), top), (middle(n)..n, bottom)];
    if triangle.upper {
        halves.reverse();
    }
    let [(first, mut solved), (second, mut rest)] = halves;
    by_halves(a.part(first.clone(), first.clone()), triangle, solved.reborrow())?;
    subtract_product(rest.reborrow(), a.part(second.clone(), first), solved.view())?;
    by_halves(a.part(second.clone(), second), triangle, rest)
}

vectorised! {
    fn substitute<T: Scalar>(a: Mat<T>, triangle: Triangle, x: &mut MatMut<T>) {
        let n = x.rows();
        let mut factors = [[T::ZERO; SUBSTITUTED]; SUBSTITUTED];
        for (row, factors) in factors.iter_mut().enumerate().take(n) {
            for column in if triangle.upper { row..n } else { 0..row + 1 } {
                factors[column] = if row == column { a.get(row, row) } else { -a.get(row, column) };
            }
        }
        let mut done = substitute_from::<T, 32, FUSED>(0, &factors, triangle, x);
        done = substitute_from::<T, 8, FUSED>(done, &factors, triangle, x);
        substitute_from::<T, 1, FUSED>(done, &factors, triangle, x);
    }
}

/// Solves for columns from `start` on, `WIDTH` at a time, and returns the first that is left. Off the diagonal, the
/// `factors` are negated.
#[inline(always)]
fn substitute_from<T: Scalar, const WIDTH: usize, const FUSED: bool>(
    mut start: usize,
    factors: &[[T; SUBSTITUTED]; SUBSTITUTED],
    triangle: Triangle,
    x: &mut MatMut<T>,
) -> usize {
    let n = x.rows();
    let mut solved = [[T::ZERO; WIDTH]; SUBSTITUTED];
    while start + WIDTH <= x.columns() {
        for step in 0..n {
            let row = if triangle.upper { n - 1 - step } else { step };
            let place: &mut [T; WIDTH] = x.row(row)[start..].first_chunk_mut().expect("it has these columns");
            let mut values = *place;
            for earlier in 0..step {
                let known = if triangle.upper { n - 1 - earlier } else { earlier };
                for lane in 0..WIDTH {
                    values[lane] = solved[known][lane].mul_add::<FUSED>(factors[row][known], values[lane]);
                }
            }
            if !triangle.unit {
                for value in &mut values {
                    *value = value.over(factors[row][row]);
                }
            }
            (solved[row], *place) = (values, values);
        }
        start += WIDTH;
    }
    start
}
