//! Products of a few rows and a matrix, which is read once, in place and in memory order.

use super::blocked::steps;
use super::{Matrix, Product, pack};
use crate::Result;
use crate::buffer::Scratch;
use crate::simd::{Float, MAX_LANES, Stored, Vector, with_stored};

/// The most rows for which reading the matrix, not arithmetic, is the cost.
const FEW: usize = 4;
/// Terms summed apart before they join the total, so that long sums do not drift.
const DEPTH: usize = 4096;
/// Sums held at once, for all rows together; they stay in the L1 cache.
const SUMS: usize = 4096;
/// Lines of the matrix that are read side by side; twice as many rows where registers allow (`gemv`).
const STREAMS: usize = 8;

/// Whether `rows` by `k` times `matrix`, of `k` rows, can be done well by this method.
#[inline]
pub(super) fn suits(rows: usize, k: usize, matrix: Matrix) -> bool {
    rows <= FEW && if runs_down(matrix) { k >= 16 * rows } else { matrix.column_stride == 1 }
}

#[inline]
fn runs_down(matrix: Matrix) -> bool {
    matrix.row_stride == 1
}

/// Computes `product`, whose few lines are its rows or, if `flipped`, its columns.
///
/// # Safety
/// As for [`super::multiply`]; no size is 0; and the product is part of one that [`suits`].
pub(super) unsafe fn run<T: Float>(product: &Product<T>, flipped: bool) -> Result {
    let Product { m, n, k, a, b, .. } = *product;
    let (rows, columns, few, matrix) = if flipped { (n, m, b.transposed(), a.transposed()) } else { (m, n, a, b) };
    let width = columns.next_multiple_of(MAX_LANES).min(SUMS >> rows.next_power_of_two().trailing_zeros());
    let depth = k.next_multiple_of(MAX_LANES).min(DEPTH);
    let mut scratch = Scratch::<T>::new(rows * (2 * width + depth))?;
    let (totals, rest) = scratch.split_at_mut(rows * width);
    let (sums, factors) = rest.split_at_mut(rows * width);
    for block in steps(0, columns, width) {
        for terms in steps(0, k, DEPTH) {
            let target = if terms.start == 0 { &mut *totals } else { &mut *sums };
            // SAFETY: the caller's promise; `factors` and `target` have `rows` padded rows.
            unsafe {
                if block.start == 0 || k > DEPTH {
                    pack(few.at(0, terms.start), rows, terms.len(), factors.as_mut_ptr(), depth);
                }
                sweep(&Sweep {
                    rows,
                    depth: terms.len(),
                    columns: block.len(),
                    factors: factors.as_ptr(),
                    factors_stride: depth,
                    matrix: matrix.at(terms.start, block.start),
                    sums: target.as_mut_ptr(),
                    sums_stride: width,
                });
            }
            if terms.start > 0 {
                totals.iter_mut().zip(&*sums).for_each(|(total, &sum)| *total += sum);
            }
        }
        let product = *product;
        for row in 0..rows {
            let line = block.clone().zip(&totals[row * width..]);
            // SAFETY: the caller's promise.
            unsafe {
                match flipped {
                    true => line.for_each(|(column, &sum)| product.store(column, row, sum)),
                    false => line.for_each(|(column, &sum)| product.store(row, column, sum)),
                }
            }
        }
    }
    Ok(())
}

/// `sums = factors @ matrix`, where the rows of `sums` and `factors` are padded to whole vectors.
#[derive(Clone, Copy)]
struct Sweep<T> {
    rows: usize,
    depth: usize,
    columns: usize,
    factors: *const T,
    factors_stride: usize,
    matrix: Matrix,
    sums: *mut T,
    sums_stride: usize,
}

simd! {
    avx512: Always,
    unsafe fn sweep<T, V>(sweep: &Sweep<T>) {
        // SAFETY: the caller's promise.
        unsafe {
            with_stored!(sweep.matrix.dtype, T, |S| match runs_down(sweep.matrix) {
                true => dot_columns::<V, S!()>(*sweep),
                false => add_rows::<V, S!()>(*sweep),
            })
        }
    }
}

/// # Safety
/// The sweep's memory is valid, and its matrix has contiguous rows of `S`.
#[inline(always)]
unsafe fn add_rows<V: Vector, S: Stored<V::Elem>>(sweep: Sweep<V::Elem>) {
    let mut first = 0;
    // SAFETY: the caller's promise.
    unsafe {
        sweep.sums.write_bytes(0, sweep.rows * sweep.sums_stride);
        while const { size_of::<V>() == 64 } && first + 2 * STREAMS <= sweep.depth {
            add_some_rows::<V, S, { 2 * STREAMS }>(sweep, first);
            first += 2 * STREAMS;
        }
        while first + STREAMS <= sweep.depth {
            add_some_rows::<V, S, STREAMS>(sweep, first);
            first += STREAMS;
        }
        for first in first..sweep.depth {
            add_some_rows::<V, S, 1>(sweep, first);
        }
    }
}

/// # Safety
/// As for [`add_rows`], and the matrix has `COUNT` rows from `first` on.
#[inline(always)]
unsafe fn add_some_rows<V: Vector, S: Stored<V::Elem>, const COUNT: usize>(sweep: Sweep<V::Elem>, first: usize) {
    let (top, pitch) = (sweep.matrix.at(first, 0).address.cast::<S>(), sweep.matrix.row_stride);
    for columns in steps(0, sweep.columns, V::LANES) {
        // SAFETY: the caller's promise.
        unsafe {
            let lines = load_lines::<V, S, COUNT>(top.add(columns.start), pitch, columns.len());
            for row in 0..sweep.rows {
                let factors = sweep.factors.add(row * sweep.factors_stride + first);
                let mut sum = V::splat(*factors) * lines[0];
                for (line, &values) in lines.iter().enumerate().skip(1) {
                    sum = V::splat(*factors.add(line)).mul_add(values, sum);
                }
                let total = sweep.sums.add(row * sweep.sums_stride + columns.start);
                (V::load(total) + sum).store(total);
            }
        }
    }
}

/// # Safety
/// `len <= V::LANES` elements are readable at each of `COUNT` places `pitch` apart.
#[inline(always)]
unsafe fn load_lines<V: Vector, S: Stored<V::Elem>, const COUNT: usize>(
    first: *const S,
    pitch: isize,
    len: usize,
) -> [V; COUNT] {
    let mut lines = [V::constant(0.0); COUNT];
    // SAFETY: the caller's promise.
    unsafe {
        if len == V::LANES {
            for (line, values) in lines.iter_mut().enumerate() {
                *values = S::load(first.offset(line as isize * pitch));
            }
        } else {
            for (line, values) in lines.iter_mut().enumerate() {
                *values = S::load_partial(first.offset(line as isize * pitch), len);
            }
        }
    }
    lines
}

/// # Safety
/// The sweep's memory is valid, and its matrix has contiguous columns of `S`.
#[inline(always)]
unsafe fn dot_columns<V: Vector, S: Stored<V::Elem>>(sweep: Sweep<V::Elem>) {
    let mut first = 0;
    // SAFETY: the caller's promise.
    unsafe {
        if const { size_of::<V>() == 64 } && sweep.columns >= 2 * STREAMS {
            // Columns far apart make long streams, which prefetch best (`decode_distilgpt2`). An odd distance keeps
            // them in different cache sets.
            let apart = (sweep.columns / (2 * STREAMS) - 1) | 1;
            for first in 0..apart {
                dot_some_columns::<V, S, { 2 * STREAMS }>(sweep, first, apart);
            }
            first = 2 * STREAMS * apart;
        }
        while first + STREAMS <= sweep.columns {
            dot_some_columns::<V, S, STREAMS>(sweep, first, 1);
            first += STREAMS;
        }
        for first in first..sweep.columns {
            dot_some_columns::<V, S, 1>(sweep, first, 1);
        }
    }
}

/// # Safety
/// As for [`dot_columns`], and the matrix has `COUNT` columns, `apart` from each other, from `first` on.
#[inline(always)]
unsafe fn dot_some_columns<V: Vector, S: Stored<V::Elem>, const COUNT: usize>(
    sweep: Sweep<V::Elem>,
    first: usize,
    apart: usize,
) {
    let (left, pitch) = (sweep.matrix.at(0, first).address.cast::<S>(), sweep.matrix.column_stride * apart as isize);
    for row in 0..sweep.rows {
        let mut sums = [V::constant(0.0); COUNT];
        // SAFETY: the caller's promise.
        unsafe {
            let factors = sweep.factors.add(row * sweep.factors_stride);
            for terms in steps(0, sweep.depth, V::LANES) {
                let at = factors.add(terms.start);
                let factor = if terms.len() == V::LANES { V::load(at) } else { V::load_partial(at, terms.len()) };
                let lines = load_lines::<V, S, COUNT>(left.add(terms.start), pitch, terms.len());
                for line in 0..COUNT {
                    sums[line] = factor.mul_add(lines[line], sums[line]);
                }
            }
            for (line, sum) in sums.iter().enumerate() {
                *sweep.sums.add(row * sweep.sums_stride + first + line * apart) = sum.sum();
            }
        }
    }
}
