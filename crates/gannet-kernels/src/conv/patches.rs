//! The two operands of a convolution seen as a matrix product, made a cache-sized block at a time.

use std::ops::Range;

use super::problem::{Problem, clipped};
use crate::gemm::pack;
use crate::simd::{Float, Vector, load_some, vectors};

/// The distance between the rows of patches of `terms`. A row has a vector to spare, and is an odd number of cache
/// lines long if it is not short, so that rows fall in different sets of the cache.
pub(super) fn patch_stride(terms: usize) -> usize {
    let stride = (terms + 15).next_multiple_of(16);
    if stride > 64 { stride | 16 } else { stride }
}

/// The pieces of `terms` that each lie in one run of `run`: the run's number, and the part of it.
#[inline(always)]
fn pieces(terms: Range<usize>, run: usize) -> impl Iterator<Item = (usize, Range<usize>)> {
    (terms.start / run..terms.end.div_ceil(run))
        .map(move |index| (index, terms.start.saturating_sub(index * run)..run.min(terms.end - index * run)))
}

simd! {
    avx512: Always,
    /// Writes, for each of `pixels`, a row of the source's values that `terms` multiply.
    ///
    /// # Safety
    /// The source is readable, and `patches` has room for the rows, which are a [`patch_stride`] apart.
    pub(super) unsafe fn gather<T, V>(
        problem: &Problem<T>,
        group: usize,
        pixels: Range<usize>,
        terms: Range<usize>,
        patches: *mut T,
        stride: usize,
    ) {
        let [down, across] = problem.axes;
        let source = problem.source;
        // Taps that are neighbours in memory are copied as one, which matters when there are few channels.
        let joined = if across.dilation == 1 && problem.groups == 1 { across.taps } else { 1 };
        let lines = problem.lines(pixels);
        let step = across.stride * source.pixel_stride;
        let mut column = patches;
        for (run, part) in pieces(terms, joined * problem.inputs) {
            let tap_row = run * joined / across.taps;
            let tap = run * joined % across.taps;
            let len = part.len();
            let interior = across.interior(tap..tap + joined);
            let start = across.position(0, tap) * source.pixel_stride as isize + (group * problem.inputs + part.start) as isize;
            for line in lines.clone() {
                let patch = |x: usize| column.wrapping_add((line.before + x - line.xs.start) * stride);
                // SAFETY: the caller's promise. Stores overrun a piece by less than a vector, into the next piece,
                // which is written later, or into the spare room.
                unsafe {
                    let Some(y) = down.inside(line.y, tap_row) else {
                        line.xs.clone().for_each(|x| copy_clipped::<V>(patches, 0, 0, len, patch(x)));
                        continue;
                    };
                    let row = source.at(line.image, y, 0);
                    let inside = clipped(&line.xs, &interior);
                    for x in (line.xs.start..inside.start).chain(inside.end..line.xs.end) {
                        copy_clipped::<V>(row, source.row_stride, start + (x * step) as isize, len, patch(x));
                    }
                    let from = row.wrapping_offset(start + (inside.start * step) as isize);
                    let to = patch(inside.start);
                    for (at, left) in vectors::<V>(len) {
                        for x in 0..inside.len() {
                            load_some::<V>(from.add(x * step + at), left).store(to.add(x * stride + at));
                        }
                    }
                }
            }
            column = column.wrapping_add(len);
        }
    }
}

/// Copies `len` elements from `start` on in a row of `row_len`, with zeros for those outside it.
///
/// # Safety
/// The row is readable, and `to` has room for `len` elements and all but one of a vector.
#[inline(always)]
unsafe fn copy_clipped<V: Vector>(row: *const V::Elem, row_len: usize, start: isize, len: usize, to: *mut V::Elem) {
    let first = start.max(0);
    let end = (start + len as isize).min(row_len as isize);
    // SAFETY: the caller's promise.
    unsafe {
        for (at, _) in vectors::<V>(len) {
            // This keeps the short loop from becoming a call.
            std::hint::black_box(());
            V::constant(0.0).store(to.add(at));
        }
        for (at, left) in vectors::<V>((end - first).max(0) as usize) {
            load_some::<V>(row.offset(first).add(at), left).store(to.offset(first - start).add(at));
        }
    }
}

impl<T: Float> Problem<T> {
    /// The blocks of weights that hold `terms`, from output `column` on, each with its number of rows.
    pub(super) fn weight_blocks(
        &self,
        group: usize,
        terms: Range<usize>,
        column: usize,
    ) -> impl Iterator<Item = (crate::gemm::Matrix, usize)> {
        let [down, across] = self.axes;
        let tap_stride = self.input_stride.wrapping_mul(self.inputs as isize);
        let is_one_matrix =
            across.tap_stride == tap_stride && down.tap_stride == tap_stride.wrapping_mul(across.taps as isize);
        pieces(terms, if is_one_matrix { self.terms() } else { self.inputs }).map(move |(tap, part)| {
            (self.filter(group, tap / across.taps, tap % across.taps).at(part.start, column), part.len())
        })
    }

    /// Packs the weights of `terms` and `columns` as a panel with rows `stride` apart.
    ///
    /// # Safety
    /// The weights are readable, and `panel` has room for the rows in whole vectors.
    pub(super) unsafe fn pack_weights(
        &self,
        group: usize,
        terms: Range<usize>,
        columns: Range<usize>,
        mut panel: *mut T,
        stride: usize,
    ) {
        for (block, rows) in self.weight_blocks(group, terms, columns.start) {
            // SAFETY: the caller's promise.
            unsafe { pack(block, rows, columns.len(), panel, stride) };
            panel = panel.wrapping_add(rows * stride);
        }
    }
}
