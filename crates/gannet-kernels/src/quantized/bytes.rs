//! Exact products of bytes less their zero points, as ONNX's quantised operators take them.

use std::ops::Range;

use super::PANEL;
use super::dots::Kernels;
use super::tiles::{ByteSweep, MOST_PANELS};
use crate::Result;
use crate::buffer::Scratch;
use crate::gemm::Block;
use crate::pool::{self, Shared};
use crate::ranges::steps;
use crate::simd::{Cache, prefetch};

/// The terms of a panel of bytes are padded to a multiple of this.
pub const BYTE_DEPTH: usize = 8;
/// The rows that are finished together, so that their epilogue finds them in the cache (`onnx_minilm_int8`).
const BLOCK_ROWS: usize = 48;
/// The terms that the pool counts as one unit of work.
const TERMS_PER_UNIT: usize = 32;

/// `out[i, j] = Σ (a[i, k] - a_zero[i]) * (b[k, j] - b_zero[j])`, which wraps.
#[derive(Clone, Copy)]
pub struct ByteProduct<'a> {
    /// `[rows, terms]`.
    pub a: &'a [u8],
    /// Whether those bytes are signed.
    pub is_signed: bool,
    /// The terms of a sum, of which there are some.
    pub terms: usize,
    /// One for all rows, or one for each.
    pub a_zeros: &'a [i32],
    /// Unsigned, as panels without heads: `[columns / 16, terms / 4, 16, 4]`, padded with any bytes.
    pub b: &'a [u8],
    /// One for each column.
    pub b_zeros: &'a [i32],
    /// The sum of each column of `b`, less its zero point in each term.
    pub b_sums: &'a [i32],
    /// Whether `out` gets the bits of the nearest `f32`.
    pub gives_floats: bool,
    /// As for [`gemm::Options`](crate::gemm::Options::epilogue).
    pub epilogue: Option<&'a (dyn Fn(Block) + Sync)>,
}

/// Computes `product` into the row-major `out`.
pub fn multiply_bytes(product: ByteProduct, out: &mut [i32]) -> Result {
    multiply_bytes_by(Kernels::best(), product, out)
}

pub(super) fn multiply_bytes_by(kernels: &'static Kernels, product: ByteProduct, out: &mut [i32]) -> Result {
    let ByteProduct { a, b, terms, .. } = product;
    let rows = a.len() / terms;
    let columns = product.b_sums.len();
    let depth = terms.next_multiple_of(BYTE_DEPTH);
    let panels = columns.div_ceil(PANEL);
    assert!(b.len() == panels * PANEL * depth && product.b_zeros.len() == columns && out.len() == rows * columns);
    let sweeps = panels.div_ceil(kernels.panels);
    let width = kernels.panels * PANEL;
    let out = Shared::new(out.as_mut_ptr());
    let cost = (rows.min(BLOCK_ROWS) + PANEL) * width * depth / TERMS_PER_UNIT;
    pool::try_for_ranges(rows.div_ceil(BLOCK_ROWS) * sweeps, cost, |items| {
        let mut factors = Scratch::<i8>::new(BLOCK_ROWS * depth)?;
        let mut sums = Scratch::<i32>::new(BLOCK_ROWS * width)?;
        for block in items.start / sweeps..items.end.div_ceil(sweeps) {
            let own_rows = block * BLOCK_ROWS..rows.min((block + 1) * BLOCK_ROWS);
            let mut corrections = [[0; 2]; BLOCK_ROWS];
            take_rows::<f32>(&product, own_rows.clone(), &mut factors, &mut corrections);
            let own = items.start.saturating_sub(block * sweeps)..sweeps.min(items.end - block * sweeps);
            let own_columns = own.start * width..columns.min(own.end * width);
            for swept in steps(own_columns.start, own_columns.end, width) {
                // A sweep that passes the last panel reads that one again.
                let panel = |place: usize| b[(swept.start / PANEL + place).min(panels - 1) * PANEL * depth..].as_ptr();
                let sweep = ByteSweep {
                    panels: std::array::from_fn::<_, MOST_PANELS, _>(panel),
                    depth,
                    rows: own_rows.len().next_multiple_of(2),
                    factors: factors.as_ptr(),
                    sums: sums.as_mut_ptr(),
                };
                let first = out.get().wrapping_add(own_rows.start * columns + swept.start);
                // The lines for the results arrive while the sweep computes.
                for row in 0..own_rows.len() {
                    prefetch(
                        Cache::Second,
                        first.wrapping_add(row * columns).cast::<u8>(),
                        size_of::<i32>() * swept.len(),
                    );
                }
                // SAFETY: the processor has the kernels, all lies inside its slice, and this part of `out` is this task's.
                unsafe {
                    (kernels.sweep_bytes)(&sweep);
                    let flip = if kernels.is_signed { 128 } else { 0 };
                    finish::<f32>(&product, &sums, [width, flip], &corrections[..own_rows.len()], swept, first);
                }
            }
            if let Some(epilogue) = product.epilogue {
                epilogue(Block { batch: 0, rows: own_rows, columns: own_columns });
            }
        }
        Ok(())
    })
}

simd! {
    /// Copies `rows` of `a` as signed bytes, padded with zeros. Each gets the sum of those, and what they lack of their values.
    fn take_rows<T, V>(product: &ByteProduct, rows: Range<usize>, factors: &mut [i8], corrections: &mut [[i32; 2]]) {
        let (terms, flip) = (product.terms, if product.is_signed { 0 } else { 0x80 });
        let lines = factors.chunks_exact_mut(terms.next_multiple_of(BYTE_DEPTH));
        for ((row, line), correction) in rows.zip(lines).zip(corrections) {
            let mut sum = 0i32;
            for (factor, &byte) in line.iter_mut().zip(&product.a[row * terms..][..terms]) {
                *factor = (byte ^ flip).cast_signed();
                sum = sum.wrapping_add((*factor).into());
            }
            line[terms..].fill(0);
            *correction = [sum, i32::from(flip).wrapping_sub(product.a_zeros[row % product.a_zeros.len()])];
        }
    }
}

simd! {
    /// Takes the zero points out of rows of `width` `sums`, in which the codes counted as `flip` less.
    ///
    /// # Safety
    /// These `columns` are writable in as many rows from `out` on as there are `corrections`.
    unsafe fn finish<T, V>(
        product: &ByteProduct,
        sums: &[i32],
        sizes: [usize; 2],
        corrections: &[[i32; 2]],
        columns: Range<usize>,
        out: *mut i32,
    ) {
        let [width, flip] = sizes;
        let (zeros, column_sums) = (&product.b_zeros[columns.clone()], &product.b_sums[columns.clone()]);
        for (row, (sums, &[row_sum, lack])) in sums.chunks_exact(width).zip(corrections).enumerate() {
            // SAFETY: the caller's promise.
            let out = unsafe { std::slice::from_raw_parts_mut(out.add(row * product.b_sums.len()), columns.len()) };
            for (((out, &sum), &zero), &column_sum) in out.iter_mut().zip(sums).zip(zeros).zip(column_sums) {
                let shifts = (flip as i32).wrapping_sub(zero).wrapping_mul(row_sum).wrapping_add(lack.wrapping_mul(column_sum));
                let sum = sum.wrapping_add(shifts);
                *out = if product.gives_floats { (sum as f32).to_bits().cast_signed() } else { sum };
            }
        }
    }
}
