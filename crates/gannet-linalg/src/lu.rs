//! Gaussian elimination with partial pivoting.

use std::ops::Range;

use gannet_kernels::{ArrayMut, ArrayRef, Result};

use crate::batch::{Share, cost, for_shares, matrices};
use crate::matrix::{Mat, MatBuf, MatMut, middle};
use crate::product::subtract_product;
use crate::scalar::{Scalar, largest};
use crate::triangular::{self, Triangle};
use crate::{NOISE, Status, tiny};

/// Up to this many columns are copied out, to lie by columns, and eliminated one by one (`solve`).
const PANEL: usize = 16;

/// Factorises square matrices. The outputs are:
///
/// 1. The upper factor, with the lower one, whose diagonal is ones, beneath it.
/// 2. For each row of their product, the `I64` row of `a` that it is.
/// 3. The sign of that permutation, in the dtype of `a`.
/// 4. Whether the matrix is finite and not singular. A singular one is an error if it `must_succeed`.
pub fn lu(a: ArrayRef, must_succeed: bool, out: &mut [ArrayMut]) -> Result {
    let (count, shape @ [n, _]) = matrices(a);
    for_shares(count, cost(shape, n, 1), out, &|share| {
        if tiny::suits(a.dtype(), shape) {
            return tiny::lu(a, must_succeed, share);
        }
        by_scalar!(a.dtype(), factor_each(a, must_succeed, share))
    })
}

fn factor_each<T: Scalar>(a: ArrayRef, must_succeed: bool, mut share: Share) -> Result {
    let shape @ [n, _] = matrices(a).1;
    let (factors, orders) = (share.output::<T>(), share.output::<i64>());
    let (signs, flags) = (share.output::<T>(), share.output::<u8>());
    let (mut work, mut panel) = (MatBuf::new(shape)?, MatBuf::new([PANEL, n])?);
    for (at, input) in share.input::<T>(a, n * n).chunks_exact(n * n).enumerate() {
        let order = &mut orders[at * n..][..n];
        signs[at] = factorise(Mat::new(input, shape), &mut work, &mut panel, order)?;
        MatMut::new(&mut factors[at * n * n..], shape).copy_from(work.view());
        flags[at] = status_of(work.view()).check(share.items.start + at, must_succeed)?.into();
    }
    Ok(())
}

/// Solves `a @ out = b` without keeping the factors. A singular matrix is an error.
pub fn solve(a: ArrayRef, b: ArrayRef, out: &mut [ArrayMut]) -> Result {
    let (count, [n, k]) = matrices(b);
    for_shares(count, cost([n, n + k], n, 1), out, &|share| {
        if tiny::suits(a.dtype(), [n, k]) {
            return tiny::solve(a, b, share);
        }
        by_scalar!(a.dtype(), solve_each(a, b, share))
    })
}

fn solve_each<T: Scalar>(a: ArrayRef, b: ArrayRef, mut share: Share) -> Result {
    let shape @ [n, k] = matrices(b).1;
    let out = share.output::<T>();
    let mut work = MatBuf::new([n, n])?;
    let mut panel = MatBuf::new([PANEL, n])?;
    let mut order = vec![0; n];
    for (at, input) in share.input::<T>(a, n * n).chunks_exact(n * n).enumerate() {
        factorise(Mat::new(input, [n, n]), &mut work, &mut panel, &mut order)?;
        status_of(work.view()).check(share.items.start + at, true)?;
        let sides = Mat::new(&share.input::<T>(b, n * k)[at * n * k..], shape);
        let mut x = MatMut::new(&mut out[at * n * k..], shape);
        order.iter().enumerate().for_each(|(row, &source)| x.row(row).copy_from_slice(sides.row(source as usize)));
        for triangle in Triangle::OF_FACTORS {
            triangular::solve(work.view(), triangle, x.reborrow())?;
        }
    }
    Ok(())
}

/// Writes the factors of `a` to `work` and the `order` of their rows, and returns the sign of that.
fn factorise<T: Scalar>(a: Mat<T>, work: &mut MatBuf<T>, panel: &mut MatBuf<T>, order: &mut [i64]) -> Result<T> {
    order.iter_mut().zip(0..).for_each(|(slot, row)| *slot = row);
    work.view_mut().copy_from(a);
    let mut elimination = Elimination { matrix: work.view_mut(), panel: panel.view_mut(), order, sign: T::ONE };
    elimination.eliminate(0..a.rows())?;
    Ok(elimination.sign)
}

/// The status of one pivot, given the sum of the sizes of the terms that were subtracted to give it.
#[inline(always)]
pub(crate) fn pivot_status<T: Scalar>(pivot: f64, terms: f64) -> Status {
    if !(pivot + terms).is_finite() {
        Status::NotFinite
    } else if pivot <= NOISE * T::EPSILON * terms {
        Status::Singular
    } else {
        Status::Fine
    }
}

fn status_of<T: Scalar>(factors: Mat<T>) -> Status {
    let (n, mut status) = (factors.rows(), Status::Fine);
    // No multiplier is much larger than 1, so few pivots are small enough to need their terms added up.
    let mut bound = 0.0;
    for k in 0..n {
        let pivot = factors.get(k, k).size();
        if pivot_status::<T>(pivot, 2.0 * bound) != Status::Fine {
            match pivot_status::<T>(pivot, (0..k).map(|j| factors.get(k, j).size() * factors.get(j, k).size()).sum()) {
                Status::Fine => {}
                Status::NotFinite => return Status::NotFinite,
                fault => status = fault,
            }
        }
        bound += largest(&factors.row(k)[k..]);
    }
    status
}

struct Elimination<'a, T> {
    matrix: MatMut<'a, T>,
    panel: MatMut<'a, T>,
    order: &'a mut [i64],
    sign: T,
}

impl<T: Scalar> Elimination<'_, T> {
    /// Eliminates beneath the diagonal in `columns`. Rows are exchanged whole, but no other column is updated.
    fn eliminate(&mut self, columns: Range<usize>) -> Result {
        if columns.len() <= PANEL {
            self.eliminate_panel(columns);
            return Ok(());
        }
        let half = middle(columns.len());
        let n = self.matrix.rows();
        self.eliminate(columns.start..columns.start + half)?;
        let [corner, mut right, below, rest] =
            self.matrix.reborrow().part(columns.start..n, columns.clone()).quarters(half);
        triangular::solve(corner.view(), Triangle { upper: false, unit: true }, right.reborrow())?;
        subtract_product(rest, below.view(), right.view())?;
        self.eliminate(columns.start + half..columns.end)
    }

    fn eliminate_panel(&mut self, columns: Range<usize>) {
        let rows = columns.start..self.matrix.rows();
        let mut panel = self.panel.reborrow().part(0..columns.len(), 0..rows.len());
        panel.copy_from(self.matrix.view().part(rows.clone(), columns.clone()).transposed());
        for (row, pivot) in columns.clone().zip(eliminate_columns(&mut panel)) {
            if columns.start + pivot != row {
                let [a, b] = self.matrix.two_rows(row, columns.start + pivot);
                a.swap_with_slice(b);
                self.order.swap(row, columns.start + pivot);
                self.sign = -self.sign;
            }
        }
        self.matrix.reborrow().part(rows, columns).copy_from(panel.view().transposed());
    }
}

vectorised! {
    /// Eliminates in the columns that are the rows of `panel`, and returns where each pivot was found.
    fn eliminate_columns<T: Scalar>(panel: &mut MatMut<T>) -> [usize; PANEL] {
        let mut pivots = [0; PANEL];
        for step in 0..panel.rows() {
            let candidates = &panel.row(step)[step..];
            let size = largest(candidates);
            pivots[step] = step + candidates.iter().position(|value| value.size() == size).unwrap_or(0);
            for column in 0..panel.rows() {
                panel.row(column).swap(step, pivots[step]);
            }
            let (pivot, below) = panel.row(step)[step..].split_first_mut().expect("the diagonal is in the panel");
            if *pivot != T::ZERO {
                for value in below {
                    *value = value.over(*pivot);
                }
            }
            for later in step + 1..panel.rows() {
                let [source, target] = panel.two_rows(step, later);
                let factor = -target[step];
                for (target, source) in target[step + 1..].iter_mut().zip(&source[step + 1..]) {
                    *target = source.mul_add::<FUSED>(factor, *target);
                }
            }
        }
        pivots
    }
}
