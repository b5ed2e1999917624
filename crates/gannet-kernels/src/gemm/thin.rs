//! Products of a few rows and a matrix, which is read once, in place and in memory order.

use super::{Matrix, Product, Words, dots, pack, pairs};
use crate::Result;
use crate::buffer::Scratch;
use crate::ranges::{spaced_stride, steps};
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
/// As for [`super::multiply`]; no size is 0; and the matrix's rows or columns are contiguous. If `words` are pairs,
/// they are those of a product that this is a block of, and [`pairs::view`] accepts the matrix.
pub(super) unsafe fn run<T: Float>(product: &Product<T>, flipped: bool, words: Words) -> Result {
    let Product { m, n, k, a, b, .. } = *product;
    let (rows, columns, few, matrix) = if flipped { (n, m, b.transposed(), a.transposed()) } else { (m, n, a, b) };
    let width = columns.next_multiple_of(MAX_LANES).min(SUMS >> rows.next_power_of_two().trailing_zeros());
    let stride = spaced_stride(k.min(DEPTH) / words.terms());
    let mut scratch = Scratch::<T>::new(rows * (2 * width + stride))?;
    let (totals, rest) = scratch.split_at_mut(rows * width);
    let (sums, factors) = rest.split_at_mut(rows * width);
    let factors = factors.as_mut_ptr();
    for block in steps(0, columns, width) {
        for terms in steps(0, k, DEPTH) {
            let target = if terms.start == 0 { &mut *totals } else { &mut *sums };
            let sweep = Sweep {
                rows,
                depth: terms.len() / words.terms(),
                columns: block.len(),
                factors: factors.cast_const(),
                factors_stride: stride,
                matrix: matrix.at(terms.start, block.start),
                sums: target.as_mut_ptr(),
                sums_stride: width,
            };
            // SAFETY: the caller's promise; `factors` and `target` have `rows` padded rows.
            unsafe {
                if block.start == 0 || k > DEPTH {
                    pack_factors(few.at(0, terms.start), words, &sweep, factors);
                }
                match words {
                    Words::Pairs => pairs::run_dots(&sweep),
                    Words::Floats if runs_down(matrix) => dots::run(&sweep),
                    Words::Floats => add_all_rows(&sweep),
                }
            }
            if terms.start > 0 {
                totals.iter_mut().zip(&*sums).for_each(|(total, &sum)| *total += sum);
            }
        }
        for (row, totals) in totals.chunks(width).enumerate() {
            let totals = &totals[..block.len()];
            // SAFETY: the caller's promise.
            unsafe {
                if flipped {
                    block.clone().zip(totals).for_each(|(column, &sum)| product.store(column, row, sum));
                } else {
                    store_row(&product.part(row..row + 1, block.clone()), totals);
                }
            }
        }
    }
    Ok(())
}

/// Copies the `few` rows of a sweep to `factors`.
///
/// # Safety
/// As for [`Words::pack_rows`].
unsafe fn pack_factors<T: Float>(few: Matrix, words: Words, sweep: &Sweep<T>, factors: *mut T) {
    let Sweep { rows, depth, factors_stride, .. } = *sweep;
    // SAFETY: the caller's promise.
    unsafe {
        match (words.rows_in_place::<T>(few), words) {
            (None, Words::Pairs) => words.pack_rows(few, rows, depth, factors, factors_stride),
            (in_place, _) => pack(in_place.unwrap_or(few), rows, depth, factors, factors_stride),
        }
    }
}

simd! {
    /// [`Product::store`] for all of a product of one row.
    unsafe fn store_row<T, V>(product: &Product<T>, sums: &[T]) {
        // SAFETY: the caller's promise.
        let (out, bias) = unsafe {
            let bias = (!product.bias.is_null()).then(|| std::slice::from_raw_parts(product.bias, sums.len()));
            (std::slice::from_raw_parts_mut(product.out, sums.len()), bias)
        };
        for at in (0..sums.len()).step_by(V::LANES) {
            let mut value = V::read(sums, at) * V::splat(product.alpha);
            if let Some(bias) = bias {
                value = value + V::read(bias, at);
            }
            if product.accumulate {
                value = V::read(out, at) + value;
            }
            value.write(out, at);
        }
    }
}

/// `sums = factors @ matrix`, where the rows of `sums` and `factors` are padded to whole vectors.
#[derive(Clone, Copy)]
pub(super) struct Sweep<T> {
    pub rows: usize,
    /// The words in a row of `factors`.
    pub depth: usize,
    pub columns: usize,
    pub factors: *const T,
    pub factors_stride: usize,
    pub matrix: Matrix,
    pub sums: *mut T,
    pub sums_stride: usize,
}

simd! {
    avx512: Always,
    unsafe fn add_all_rows<T, V>(sweep: &Sweep<T>) {
        // SAFETY: the caller's promise.
        unsafe { with_stored!(sweep.matrix.dtype, T, |S| add_rows::<V, S!()>(*sweep)) }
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
    let top = sweep.matrix.at(first, 0).address.cast::<S>();
    let pitch = sweep.matrix.row_stride;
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
