//! The method for large products and for half floats. A slab of `b` is packed to fill half of the L2 cache, and bands of
//! `a`, packed at most once, pass by. Where many tasks would each pack the same operand, they share a [`Packed`] copy.

use std::ops::Range;

use gannet_base::dtype::is_half;

use super::product::Sink;
use super::{Ahead, Matrix, Product, Strip, Words, panel_width};
use crate::buffer::Scratch;
use crate::pool::{self, Shared};
use crate::ranges::{even_step, spaced_stride, steps};
use crate::simd::Float;
use crate::{Result, host};

/// The words of a slab's columns: with as many columns as the cache then holds, `a` and the sums move least.
const SLAB_DEPTH: usize = 512;
/// Rows of `a` that meet each panel in turn.
const BAND: usize = 48;
/// With a single band, `b` is only streamed: a slab is then this small and this shallow, so that its rows are long.
const STREAMED_BYTES: usize = 128 << 10;
const STREAMED_DEPTH: usize = 64;
/// With up to this many rows, a weight of half floats comes in slabs of this width, each of which is fetched while the one
/// before it is multiplied (`prefill_smollm2_bf16`).
const PROMPT_ROWS: usize = 512;
const PROMPT_SLAB_WIDTH: usize = 128;
/// The rows of `a` or the columns of `b`, and the words of each, that one task packs for all.
const PACKED_LINES: usize = 128;
const PACKED_DEPTH: usize = SLAB_DEPTH / 4;
/// The most that a task keeps of its packed rows of `a`, and of sums that wait for further slabs.
const KEPT_BYTES: usize = 2 << 20;

/// The operands of one product that have been packed for all its tasks.
pub(super) struct Packed<T> {
    rows: Option<Scratch<T>>,
    panels: Option<Scratch<T>>,
}

/// Where a task finds its first row and its first panel in a [`Packed`].
#[derive(Clone, Copy, Default)]
pub(super) struct Ready<'a, T> {
    rows: Option<&'a [T]>,
    panels: Option<&'a [T]>,
}

/// A matrix that tasks may read.
struct Operand(Matrix);

// SAFETY: it is only read.
unsafe impl Sync for Operand {}

impl<T: Float> Packed<T> {
    /// Packs on the pool `a` if it `shares_a` and that has to be packed, and `b` if it `shares_b`.
    ///
    /// # Safety
    /// The product's operands are readable, and it has these `words`.
    pub(super) unsafe fn new(product: &Product<T>, words: Words, [shares_a, shares_b]: [bool; 2]) -> Result<Self> {
        let Product { m, n, k, .. } = *product;
        let [a, b] = &[product.a, product.b].map(Operand);
        let depth = k / words.terms();
        let mut packed = Self { rows: None, panels: None };
        if shares_a && words.rows_in_place::<T>(a.0).is_none() {
            let stride = spaced_stride(depth);
            let first = Shared::new(packed.rows.insert(Scratch::new(m * stride)?).as_mut_ptr());
            for_packed_blocks(m, depth, PACKED_LINES * SLAB_DEPTH, &|rows, run| {
                let from = a.0.at(rows.start, run.start * words.terms());
                let to = first.get().wrapping_add(rows.start * stride + run.start);
                // SAFETY: the caller's promise, and this block is this task's.
                unsafe { words.pack_rows(from, rows.len(), run.len(), to, stride) };
            });
        }
        if shares_b {
            let width = panel_width::<T>();
            let first =
                Shared::new(packed.panels.insert(Scratch::new(n.next_multiple_of(width) * depth)?).as_mut_ptr());
            for_packed_blocks(n, depth, PACKED_LINES * SLAB_DEPTH / 2, &|columns, run| {
                let from = b.0.at(run.start * words.terms(), columns.start);
                let to = first.get().wrapping_add(columns.start * depth + run.start * width);
                // SAFETY: the caller's promise, and this block is this task's.
                unsafe { words.pack_panels(from, run.len(), columns.len(), to, depth * width) };
            });
        }
        Ok(packed)
    }

    /// For the block from `row` and `column` on, which begins a panel, in a product of `depth` words.
    pub(super) fn at(&self, row: usize, column: usize, depth: usize) -> Ready<'_, T> {
        let rows = self.rows.as_ref().map(|rows| &rows[row * spaced_stride(depth)..]);
        Ready { rows, panels: self.panels.as_ref().map(|panels| &panels[column * depth..]) }
    }
}

/// Calls `pack` on the pool with blocks, of this `cost` each, that cover so many `lines` of `depth` words.
fn for_packed_blocks(lines: usize, depth: usize, cost: usize, pack: &(dyn Fn(Range<usize>, Range<usize>) + Sync)) {
    let runs = depth.div_ceil(PACKED_DEPTH);
    pool::for_ranges(lines.div_ceil(PACKED_LINES) * runs, cost, |blocks| {
        for block in blocks {
            let line = block / runs * PACKED_LINES;
            let word = block % runs * PACKED_DEPTH;
            pack(line..lines.min(line + PACKED_LINES), word..depth.min(word + PACKED_DEPTH));
        }
    });
}

/// How a task's block is walked. Only `run`, which the whole product decides, touches the order of its sums.
struct Walk {
    words: Words,
    /// The words summed in registers, and those of a slab.
    run: usize,
    slab_depth: usize,
    slab_width: usize,
    fetches_slabs: bool,
}

impl Walk {
    fn new<T: Float>(product: &Product<T>, words: Words, is_streamed: bool) -> Self {
        let depth = product.k / words.terms();
        let longest = if is_streamed { STREAMED_DEPTH } else { words.depth() };
        let run = if depth <= longest + longest / 3 { depth } else { even_step(depth, longest, 16) };
        let slab_depth = if is_streamed { run } else { depth.min(run * (SLAB_DEPTH / words.depth())) };
        let bytes = if is_streamed { STREAMED_BYTES } else { host::second_cache_bytes() / 2 };
        let fetches_slabs = product.m <= PROMPT_ROWS && product.b.row_stride == 1 && is_half(product.b.dtype);
        let widest =
            if fetches_slabs { PROMPT_SLAB_WIDTH } else { (bytes / size_of::<T>() / slab_depth).next_multiple_of(64) };
        Self { words, run, slab_depth, slab_width: even_step(product.n, widest, 64), fetches_slabs }
    }
}

/// Whether a whole product has so few rows that reading `b` is its cost.
pub(super) fn is_streamed<T>(product: &Product<T>) -> bool {
    product.m <= BAND && product.b.column_stride == 1
}

/// # Safety
/// As for [`super::multiply`], and no size is 0. `words`, `is_streamed` and `ready` are those of a product that this is
/// a block of.
pub(super) unsafe fn run<T: Float>(
    product: &Product<T>,
    words: Words,
    is_streamed: bool,
    ready: Ready<T>,
    sink: Sink<T>,
) -> Result {
    let Product { m, n, k, a, b, .. } = *product;
    let walk = Walk::new(product, words, is_streamed);
    let depth = k / words.terms();
    let width = panel_width::<T>();
    let stride = spaced_stride(depth);
    let given_rows =
        ready.rows.map(|rows| Matrix::new(rows.as_ptr(), stride as isize, 1)).or(words.rows_in_place::<T>(a));
    let is_staged = matches!(sink, Sink::Staged(_));
    let sums_stride = spaced_stride(walk.slab_width);
    let keeps_sums = is_staged && walk.slab_depth < depth;
    let kept_per_row = if given_rows.is_none() { stride } else { 0 }.max(if keeps_sums { sums_stride } else { 0 });
    let height = even_step(m, (KEPT_BYTES / size_of::<T>() / kept_per_row.max(1)).max(8 * BAND), BAND);
    let band = even_step(height, BAND, 6);
    let mut own_rows = Scratch::<T>::new(if given_rows.is_none() { height * stride } else { 0 })?;
    let mut own_panels = Scratch::<T>::new(if ready.panels.is_none() {
        walk.slab_width.next_multiple_of(width) * walk.slab_depth
    } else {
        0
    })?;
    let mut stage = Scratch::<T>::new(if keeps_sums { height } else { band * usize::from(is_staged) } * sums_stride)?;

    for block in steps(0, m, height) {
        let rows = match given_rows {
            Some(rows) => rows.at(block.start, 0),
            None => {
                // SAFETY: the caller's promise, and there is room for the block's rows.
                unsafe { words.pack_rows(a.at(block.start, 0), block.len(), depth, own_rows.as_mut_ptr(), stride) };
                Matrix::new(own_rows.as_ptr(), stride as isize, 1)
            }
        };
        for columns in steps(0, n, walk.slab_width) {
            for terms in steps(0, depth, walk.slab_depth) {
                let source = b.at(terms.start * words.terms(), columns.start);
                let (panels, apart) = match ready.panels {
                    Some(panels) => (panels[columns.start * depth + terms.start * width..].as_ptr(), depth * width),
                    None => {
                        // SAFETY: the caller's promise, and there is room for a slab.
                        unsafe {
                            words.pack_panels(
                                source,
                                terms.len(),
                                columns.len(),
                                own_panels.as_mut_ptr(),
                                terms.len() * width,
                            )
                        };
                        (own_panels.as_ptr(), terms.len() * width)
                    }
                };
                for own in steps(0, block.len(), band) {
                    let placed = block.start + own.start..block.start + own.end;
                    let mut part =
                        Product { a: rows.at(own.start, terms.start), ..product.part(placed.clone(), columns.clone()) };
                    if is_staged {
                        let out = stage[if keeps_sums { own.start * sums_stride } else { 0 }..].as_mut_ptr();
                        part = Product { out, out_stride: sums_stride as isize, accumulate: false, ..part };
                    }
                    let mut ahead = Ahead::new();
                    if own.end < block.len() {
                        ahead.push(rows.at(own.end, terms.start), band.min(block.len() - own.end), terms.len());
                    }
                    if walk.fetches_slabs && ready.panels.is_none() {
                        walk.fetch_share_of_next_slab(
                            product,
                            [terms.clone(), columns.clone()],
                            own.clone(),
                            block.len(),
                            &mut ahead,
                        );
                    } else if is_streamed && own.end == block.len() {
                        ahead.push(
                            source.at(terms.len() * words.terms(), 0),
                            terms.len() * words.terms(),
                            columns.len(),
                        );
                    }
                    // SAFETY: the caller's promise; the rows and the panels have been packed.
                    unsafe { walk.multiply(&part, terms.clone(), panels, apart, &mut ahead) };
                    if terms.end == depth {
                        // SAFETY: these sums are finished, and this task's.
                        unsafe { sink.take(&part, placed, columns.clone()) };
                    }
                }
            }
        }
    }
    Ok(())
}

impl Walk {
    /// Asks for as much of the slab after this one as the `band` is of all `rows`.
    #[inline]
    fn fetch_share_of_next_slab<T>(
        &self,
        product: &Product<T>,
        [terms, columns]: [Range<usize>; 2],
        band: Range<usize>,
        rows: usize,
        ahead: &mut Ahead,
    ) {
        let depth = product.k / self.words.terms();
        let [term, column] = if terms.end < depth { [terms.end, columns.start] } else { [0, columns.end] };
        let width = self.slab_width.min(product.n - column);
        let share = width * band.start / rows..width * band.end / rows;
        let len = self.slab_depth.min(depth - term) * self.words.terms();
        if !share.is_empty() {
            ahead.push(product.b.at(term * self.words.terms(), column + share.start), len, share.len());
        }
    }

    /// Adds these `terms` to a band's sums. Its `a` is rows of words from the first of those on.
    ///
    /// # Safety
    /// As for [`run`], and there are panels of these terms for all its columns, `apart` from each other.
    unsafe fn multiply<T: Float>(
        &self,
        band: &Product<T>,
        terms: Range<usize>,
        panels: *const T,
        apart: usize,
        ahead: &mut Ahead,
    ) {
        let width = panel_width::<T>();
        if terms.start == 0 {
            // SAFETY: the caller's promise.
            unsafe { band.add_bias_if_accumulating() };
        }
        for (panel, columns) in steps(0, band.n, width).enumerate() {
            for run in steps(0, terms.len(), self.run) {
                let b = Matrix::new(panels.wrapping_add(panel * apart + run.start * width), width as isize, 1);
                let accumulate = band.accumulate || terms.start + run.start > 0;
                let part = Product {
                    k: run.len(),
                    a: band.a.at(0, run.start),
                    b,
                    accumulate,
                    ..band.part(0..band.m, columns.clone())
                };
                // SAFETY: the caller's promise.
                unsafe { self.words.run(&Strip::of(&part), ahead) };
            }
        }
    }
}
