//! Some rows times a matrix whose columns are contiguous, as a weight of PyTorch's is. The product is turned round, so
//! that the matrix is read once, where it lies, and the few rows become the one panel.

use super::{Ahead, Matrix, Product, Strip, Words, panel_width, steps};
use crate::Result;
use crate::buffer::Scratch;
use crate::simd::Float;

/// With more rows, packing the matrix is repaid.
const MOST_ROWS: usize = 32;
/// Columns of the matrix that are read side by side: those of one tile, so that each is a long stream.
const STREAMS: usize = 8;
/// With fewer terms, storing the sums one by one would show.
const FEWEST_TERMS: usize = 128;

#[inline]
pub(super) fn suits<T>(product: &Product<T>) -> bool {
    let Product { m, n, k, b, .. } = *product;
    m <= MOST_ROWS && b.row_stride == 1 && k >= FEWEST_TERMS && n >= 4 * m
}

/// # Safety
/// As for [`super::multiply`]; no size is 0; and `words` are those of a product that this is a block of.
pub(super) unsafe fn run<T: Float>(product: &Product<T>, words: Words) -> Result {
    let Product { m, n, k, a, b, .. } = *product;
    let (depth, run, width) = (k / words.terms(), words.depth(), panel_width::<T>());
    let padded = m.min(width).next_multiple_of(super::lanes::<T>());
    let mut scratch = Scratch::<T>::new(m.div_ceil(width) * (depth + STREAMS) * padded + STREAMS * run)?;
    let (copies, rest) = scratch.split_at_mut(STREAMS * run);
    let (sums, panels) = rest.split_at_mut(m.div_ceil(width) * STREAMS * padded);
    for (rows, panel) in steps(0, m, width).zip(panels.chunks_mut(depth * padded)) {
        // SAFETY: the caller's promise, and the panel has room.
        unsafe { words.pack_panel(a.at(rows.start, 0).transposed(), depth, rows.len(), panel.as_mut_ptr(), padded) };
    }
    for columns in steps(0, n, STREAMS) {
        for terms in steps(0, depth, run) {
            let (lines, mut ahead) = (b.at(terms.start * words.terms(), columns.start).transposed(), Ahead::new());
            // Two runs ahead, in these columns or in the next ones.
            let later = terms.start + 2 * run;
            let next = if later < depth {
                b.at(later * words.terms(), columns.start)
            } else {
                b.at((later - depth) / run * run % depth * words.terms(), columns.end)
            };
            ahead.push(next, run * words.terms(), STREAMS);
            let lines = words.rows_in_place::<T>(lines).unwrap_or_else(|| {
                // SAFETY: the caller's promise, and there is room for a run of each column.
                unsafe { words.pack_rows(lines, columns.len(), terms.len(), copies.as_mut_ptr(), run) };
                Matrix::new(copies.as_ptr(), run as isize, 1)
            });
            for (panel, rows) in steps(0, m, width).enumerate() {
                let b = Matrix::new(panels[(panel * depth + terms.start) * padded..].as_ptr(), padded as isize, 1);
                let out = sums[panel * STREAMS * padded..].as_mut_ptr();
                let part = Product::new([columns.len(), terms.len(), rows.len()], lines, b, out, padded as isize);
                // SAFETY: the caller's promise; the panel has been packed, and the sums have room.
                unsafe { words.run(&Strip::of(&Product { accumulate: terms.start > 0, ..part }), &mut ahead) };
            }
        }
        for (rows, sums) in steps(0, m, width).zip(sums.chunks(STREAMS * padded)) {
            for (place, row) in rows.enumerate() {
                // SAFETY: the caller's promise.
                columns
                    .clone()
                    .zip(sums.chunks(padded))
                    .for_each(|(column, sums)| unsafe { product.store(row, column, sums[place]) });
            }
        }
    }
    Ok(())
}
