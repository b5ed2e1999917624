//! Batches of matrices so small that choosing tiles for each would take longer than its arithmetic.

use super::{Matrix, Product, pack};
use crate::ranges::steps;
use crate::simd::{Float, MAX_LANES};

/// The longest side of a small matrix.
const SIDE: usize = MAX_LANES;
/// Rows that share each load of `b`.
const ROWS: usize = 4;

/// Whether a batch of such products is best left to [`run`].
#[inline]
pub(super) fn suits<T: Float>(product: &Product<T>) -> bool {
    let Product { m, n, k, a, b, alpha, accumulate, .. } = *product;
    m.max(n).max(k) <= SIDE && k > 0 && a.dtype == T::DTYPE && b.dtype == T::DTYPE && alpha == T::ONE && !accumulate
}

simd! {
    avx512: Always,
    /// Computes `count` products, from `first` on, whose `a`, `b` and `out` each lie a step further on.
    ///
    /// # Safety
    /// As for [`super::multiply`] on each; they are not empty, and are what this method [`suits`].
    pub(super) unsafe fn run<T, V>(first: &Product<T>, item_steps: [isize; 3], count: usize) {
        let Product { m, n, k, mut a, mut b, mut out, out_stride, bias, .. } = *first;
        let zero = V::constant(0.0);
        let mut spare = std::mem::MaybeUninit::<[T; SIDE * SIDE]>::uninit();
        let spare = spare.as_mut_ptr().cast::<T>();
        for _ in 0..count {
            // SAFETY: the caller's promise; `spare` has room for `b` in whole vectors; and rows past the last are
            // read as that one and never written.
            unsafe {
                let mut panel = b;
                if b.column_stride != 1 {
                    pack(b, k, n, spare, SIDE);
                    panel = Matrix::new(spare, SIDE as isize, 1);
                }
                for columns in steps(0, n, V::LANES) {
                    for rows in steps(0, m, ROWS) {
                        let line = |row: usize| a.address.cast::<T>().offset((rows.start + row).min(m - 1) as isize * a.row_stride);
                        let lines = [line(0), line(1), line(2), line(3)];
                        let len = columns.len();
                        let mut sums = [zero; ROWS];
                        for term in 0..k as isize {
                            let values = V::load_partial(panel.address.cast::<T>().offset(term * panel.row_stride).add(columns.start), len);
                            for (sum, line) in sums.iter_mut().zip(lines) {
                                *sum = V::splat(*line.offset(term * a.column_stride)).mul_add(values, *sum);
                            }
                        }
                        for (row, sum) in (rows.start..).zip(sums).filter(|&(row, _)| row < m) {
                            let sum = if bias.is_null() { sum } else { sum + V::load_partial(bias.add(columns.start), len) };
                            sum.store_partial(out.offset(row as isize * out_stride).add(columns.start), len);
                        }
                    }
                }
            }
            let next = |matrix: Matrix, step| Matrix { address: matrix.address.cast::<T>().wrapping_offset(step).cast(), ..matrix };
            (a, b, out) = (next(a, item_steps[0]), next(b, item_steps[1]), out.wrapping_offset(item_steps[2]));
        }
    }
}
