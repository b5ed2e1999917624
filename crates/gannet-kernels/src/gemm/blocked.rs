//! The method for small and middling products of `f32` or `f64`, which packs as little as it can.
//!
//! A slab of `b` is packed into panels that stay in the L2 cache while bands of `a` pass by; each
//! panel stays in the L1 cache while it meets the rows of a band; and tiles fetch what the next pass will read.

use std::ops::Range;

use super::product::{Finished, Product};
use super::tile::{Strip, lanes, panel_width};
use super::{Ahead, Matrix, pack, thin};
use crate::Result;
use crate::buffer::Scratch;
use crate::simd::Float;

/// The terms of a slab, and the longest run of them that is summed in registers.
const DEPTH: usize = 256;
/// The largest panel: two thirds of the L1 cache. It halves the depth for 512-bit vectors.
const PANEL_BYTES: usize = 32 << 10;
/// The largest packed slab of `b` (`gemm_1024`); twice as large if `a` has to be copied again for each.
const SLAB_BYTES: usize = 256 << 10;
/// Rows of `a` that meet each panel in turn; twice as many if `a` is transposed, so that its lines are long
/// (`train_gpt`).
const BAND: usize = 96;
/// So many columns left over after the last panel would waste most lanes of a tile.
const FEW_COLUMNS: usize = 2;

/// The size of the nearly equal pieces, each a multiple of `unit` and at most `most`, that cover `len`.
#[inline]
pub(super) fn even_step(len: usize, most: usize, unit: usize) -> usize {
    if len <= most { len } else { len.div_ceil(len.div_ceil(most)).next_multiple_of(unit) }
}

/// Ranges of `step` that cover `start..end`; unlike `step_by`, it costs no division.
#[inline]
pub(crate) fn steps(mut start: usize, end: usize, step: usize) -> impl Iterator<Item = Range<usize>> {
    std::iter::from_fn(move || {
        let range = start..end.min(start + step);
        start = range.end;
        (!range.is_empty()).then_some(range)
    })
}

/// An axis of the product, and the steps in which it is walked.
#[derive(Clone, Copy)]
struct Axis {
    len: usize,
    step: usize,
}

impl Axis {
    fn from(self, start: usize) -> Range<usize> {
        start..self.len.min(start + self.step)
    }
}

/// One band of `a`, over one run of terms, times the panels of one slab.
#[derive(Clone)]
struct Pass {
    columns: Range<usize>,
    slab: Range<usize>,
    rows: Range<usize>,
    terms: Range<usize>,
}

/// The order of the passes: the axes from the outermost loop to the innermost.
struct Walk {
    columns: Axis,
    slab: Axis,
    rows: Axis,
    terms: Axis,
}

impl Walk {
    fn new<T: Float>(product: &Product<T>) -> Self {
        let Product { m, n, k, a, .. } = *product;
        // Cuts a length into steps, though a little more than `most` costs less than a second, short step.
        let step =
            |len: usize, most: usize, unit| if len <= most + most / 3 { len } else { even_step(len, most, unit) };
        let runs = if panel_width::<T>() * size_of::<T>() * DEPTH > PANEL_BYTES { 2 } else { 1 };
        let depth = step(k, DEPTH / runs, 16);
        let band = step(m, if a.column_stride == 1 { BAND } else { 2 * BAND }, 24);
        let bytes = if a.column_stride == 1 { SLAB_BYTES } else { 2 * SLAB_BYTES };
        let (slab, room) = (k.min(runs * depth), bytes / size_of::<T>());
        let width =
            if slab.saturating_mul(n) <= room { n } else { even_step(n, (room / slab).next_multiple_of(64), 64) };
        let axis = |len, step| Axis { len, step };
        Self { columns: axis(n, width), slab: axis(k, slab), rows: axis(m, band), terms: axis(k, depth) }
    }

    fn pass(&self, column: usize, slab: usize, row: usize, term: usize) -> Pass {
        Pass {
            columns: self.columns.from(column),
            slab: self.slab.from(slab),
            rows: self.rows.from(row),
            terms: self.terms.from(term),
        }
    }

    fn after(&self, Pass { columns, slab, rows, terms }: &Pass) -> Option<Pass> {
        if terms.end < slab.end {
            Some(self.pass(columns.start, slab.start, rows.start, terms.end))
        } else if rows.end < self.rows.len {
            Some(self.pass(columns.start, slab.start, rows.end, slab.start))
        } else if slab.end < self.slab.len {
            Some(self.pass(columns.start, slab.end, 0, slab.end))
        } else {
            (columns.end < self.columns.len).then(|| self.pass(columns.end, 0, 0, 0))
        }
    }
}

/// # Safety
/// As for [`super::multiply`]; no size is 0; and the operands hold `T`.
#[inline]
pub(super) unsafe fn run<T: Float>(product: &Product<T>, finished: Finished) -> Result {
    let Product { m, n, k, b, .. } = *product;
    // SAFETY: the caller's promise.
    unsafe {
        product.add_bias_if_accumulating();
        let is_one_strip = m <= 32 && k <= 64 && (3..=panel_width::<T>()).contains(&n) && n & (lanes::<T>() - 1) == 0;
        if !(is_one_strip && b.column_stride == 1) {
            return in_passes(product, finished);
        }
        Strip::of(product).run();
    }
    finished.inspect(|finished| finished(0..m, 0..n));
    Ok(())
}

/// # Safety
/// As for [`run`]. A product that accumulates gets no bias.
unsafe fn in_passes<T: Float>(product: &Product<T>, finished: Finished) -> Result {
    let Product { m, n, k, a, b, .. } = *product;
    let (lanes, width, walk) = (lanes::<T>(), panel_width::<T>(), Walk::new(product));
    let padded = |len: usize| (len + lanes - 1) & !(lanes - 1);
    let has_plain_rows = b.column_stride == 1;
    let is_aligned = ((b.address.addr() / size_of::<T>()) | b.row_stride as usize) & (lanes - 1) == 0;
    let b_in_place = has_plain_rows && (m < 8 || (b.row_stride.unsigned_abs() <= width && is_aligned));
    // Read across its rows, `a` would cost a cache line for each term of each tile.
    let copies_a = a.column_stride != 1 && n > width + FEW_COLUMNS && m * k > 1024;
    // With a single band each panel is used once, so all can share one place that stays in the L1 cache.
    let one_band = walk.rows.step == m;
    let panels_len = if one_band { walk.terms.step * width } else { walk.slab.step * padded(walk.columns.step) };
    let band_stride = walk.terms.step.next_multiple_of(16) | 16;
    let mut scratch = match b_in_place && padded(n) == n && !copies_a {
        true => None,
        false => Some(Scratch::<T>::new(panels_len + if copies_a { padded(walk.rows.step) * band_stride } else { 0 })?),
    };
    let panels = scratch.as_mut().map_or(std::ptr::null_mut(), |scratch| scratch.as_mut_ptr());

    // SAFETY: the caller's promise; the scratch area has room for every panel of a slab and for one band.
    unsafe {
        let mut upcoming = Some(walk.pass(0, 0, 0, 0));
        while let Some(pass) = upcoming {
            upcoming = walk.after(&pass);
            let (Pass { columns: block, slab, rows, terms }, mut ahead) = (pass, Ahead::new());
            if let Some(next) = &upcoming {
                ahead.push(a.at(next.rows.start, next.terms.start), next.rows.len(), next.terms.len());
            }
            let mut a = a.at(rows.start, terms.start);
            if copies_a {
                pack(a, rows.len(), terms.len(), panels.add(panels_len), band_stride);
                a = Matrix::new(panels.add(panels_len), band_stride as isize, 1);
            }
            for columns in steps(block.start, block.end, width) {
                let next_panel = match &upcoming {
                    _ if columns.end < block.end => (rows.start == 0).then_some((&terms, columns.end)),
                    Some(next) if next.rows.start == 0 => Some((&next.terms, next.columns.start)),
                    _ => None,
                };
                if let Some((terms, first)) = next_panel {
                    ahead.push(b.at(terms.start, first), terms.len(), width.min(n - first));
                }
                let accumulate = product.accumulate || terms.start > 0;
                let part = Product { k: terms.len(), a, accumulate, ..product.part(rows.clone(), columns.clone()) };
                if columns.len() < lanes.min(FEW_COLUMNS + 1)
                    && terms.len() >= 32 * columns.len()
                    && (product.a.column_stride == 1 || product.a.row_stride == 1)
                {
                    let bias = if accumulate { std::ptr::null() } else { part.bias };
                    // The order of the sums follows the strides, so it must not depend on whether `a` was transposed.
                    let a = if product.a.column_stride == 1 { a } else { product.a.at(rows.start, terms.start) };
                    thin::run(
                        &Product { a, b: b.at(terms.start, columns.start), bias, ..part },
                        true,
                        super::Words::Floats,
                    )?;
                    continue;
                }
                let (mut b, mut copy, stride) = (b.at(terms.start, columns.start), None, padded(columns.len()));
                if !b_in_place || stride != columns.len() {
                    let at =
                        (terms.start - slab.start) * padded(block.len()) + (columns.start - block.start) * terms.len();
                    let panel = panels.add(if one_band { 0 } else { at });
                    if rows.start == 0 && has_plain_rows && m >= 8 && stride == columns.len() {
                        copy = Some(panel);
                    } else {
                        if rows.start == 0 {
                            pack(b, terms.len(), columns.len(), panel, stride);
                        }
                        b = Matrix::new(panel, stride as isize, 1);
                    }
                }
                Strip::of(&Product { b, ..part }).run_with(&mut ahead, copy);
            }
            if let Some(finished) = finished.filter(|_| terms.end == k) {
                finished(rows, block);
            }
        }
    }
    Ok(())
}
