//! The method for small and middling products of `f32` or `f64`, which packs as little as it can.
//!
//! A slab of `b` is packed into panels that stay in the L2 cache while bands of `a` pass by; each
//! panel stays in the L1 cache while it meets the rows of a band; and tiles fetch what the next pass will read.

use std::ops::Range;

use super::product::{Finished, Product};
use super::tile::{Strip, lanes, panel_width};
use super::{Ahead, Matrix, Words, pack, thin};
use crate::Result;
use crate::buffer::Scratch;
use crate::ranges::{even_step, spaced_stride, steps};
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
/// Those are taken as dot products if each has this many terms.
const TERMS_PER_FEW_COLUMN: usize = 32;
/// With fewer rows in `a`, packing `b` is not repaid.
const PACKED_FROM_ROWS: usize = 8;
/// A transposed `a` of up to this many elements stays in the L1 cache, and is read in place.
const SMALL_A: usize = 1024;
/// The most rows and terms of a product that is a single strip, with nothing packed or fetched ahead.
const ONE_STRIP_ROWS: usize = 32;
const ONE_STRIP_TERMS: usize = 64;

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
        let slab = k.min(runs * depth);
        let room = bytes / size_of::<T>();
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
    unsafe { product.add_bias_if_accumulating() };
    let is_small = m <= ONE_STRIP_ROWS && k <= ONE_STRIP_TERMS && n > FEW_COLUMNS && n <= panel_width::<T>();
    if !(is_small && padded::<T>(n) == n && b.column_stride == 1) {
        // SAFETY: the caller's promise.
        return unsafe { in_passes(product, finished) };
    }
    // SAFETY: the caller's promise.
    unsafe { Strip::of(product).run() };
    if let Some(finished) = finished {
        finished(0..m, 0..n);
    }
    Ok(())
}

/// `len` rounded up to whole vectors.
#[inline(always)]
fn padded<T: Float>(len: usize) -> usize {
    (len + lanes::<T>() - 1) & !(lanes::<T>() - 1)
}

/// # Safety
/// As for [`run`]. A product that accumulates gets no bias.
unsafe fn in_passes<T: Float>(product: &Product<T>, finished: Finished) -> Result {
    let walk = Walk::new(product);
    let operands = Operands::new(product, &walk)?;
    let mut upcoming = Some(walk.pass(0, 0, 0, 0));
    while let Some(pass) = upcoming {
        upcoming = walk.after(&pass);
        // SAFETY: the caller's promise, and the passes come in the order of the walk.
        unsafe { run_pass(&operands, &pass, upcoming.as_ref())? };
        if let Some(finished) = finished.filter(|_| pass.terms.end == product.k) {
            finished(pass.rows, pass.columns);
        }
    }
    Ok(())
}

/// Multiplies a band by each panel of a slab, and meanwhile fetches what the `next` pass reads.
///
/// # Safety
/// As for [`in_passes`], and the passes before this one have run.
#[inline(always)]
unsafe fn run_pass<T: Float>(operands: &Operands<T>, pass: &Pass, next: Option<&Pass>) -> Result {
    let product = operands.product;
    let Pass { rows, terms, .. } = pass;
    let width = panel_width::<T>();
    let mut ahead = Ahead::new();
    if let Some(next) = next {
        ahead.push(product.a.at(next.rows.start, next.terms.start), next.rows.len(), next.terms.len());
    }
    // SAFETY: the caller's promise.
    let a = unsafe { operands.band(pass) };
    let accumulate = product.accumulate || terms.start > 0;
    for columns in steps(pass.columns.start, pass.columns.end, width) {
        let next_panel = if columns.end < pass.columns.end {
            Some((pass, columns.end))
        } else {
            next.map(|next| (next, next.columns.start))
        };
        // Only a first band reads `b` itself.
        if let Some((Pass { rows, terms, .. }, column)) = next_panel
            && rows.start == 0
        {
            ahead.push(product.b.at(terms.start, column), terms.len(), width.min(product.n - column));
        }
        let b = product.b.at(terms.start, columns.start);
        let part = Product { k: terms.len(), a, b, accumulate, ..product.part(rows.clone(), columns.clone()) };
        if suits_dots(product, &part) {
            // The order of the sums follows the strides, so it must not depend on whether `a` was transposed.
            let a = if product.a.column_stride == 1 { a } else { product.a.at(rows.start, terms.start) };
            let bias = if accumulate { std::ptr::null() } else { part.bias };
            // SAFETY: the caller's promise, and the rows or the columns of `a` are contiguous.
            unsafe { thin::run(&Product { a, bias, ..part }, true, Words::Floats)? };
        } else {
            // SAFETY: the caller's promise.
            unsafe {
                let (b, copy) = operands.panel(pass, columns);
                Strip::of(&Product { b, ..part }).run_with(&mut ahead, copy);
            }
        }
    }
    Ok(())
}

/// Whether a `part` of `product` has so few columns that they are best taken as dot products.
#[inline(always)]
fn suits_dots<T: Float>(product: &Product<T>, part: &Product<T>) -> bool {
    part.n < lanes::<T>().min(FEW_COLUMNS + 1)
        && part.k >= TERMS_PER_FEW_COLUMN * part.n
        && (product.a.column_stride == 1 || product.a.row_stride == 1)
}

/// Where the passes of a product read its operands: in place, or from copies.
struct Operands<'a, T> {
    product: &'a Product<T>,
    b_in_place: bool,
    /// With a single band each panel is used once, so all can share one place that stays in the L1 cache.
    has_one_band: bool,
    /// Room for every panel of a slab.
    panels: *mut T,
    /// Room for a band of `a` and the stride of its rows, if it is copied.
    band: Option<(*mut T, usize)>,
    _room: Option<Scratch<T>>,
}

impl<'a, T: Float> Operands<'a, T> {
    #[inline(always)]
    fn new(product: &'a Product<T>, walk: &Walk) -> Result<Self> {
        let Product { m, n, k, a, b, .. } = *product;
        let width = panel_width::<T>();
        let is_aligned = ((b.address.addr() / size_of::<T>()) | b.row_stride as usize) & (lanes::<T>() - 1) == 0;
        let is_like_a_panel = b.row_stride.unsigned_abs() <= width && is_aligned;
        let b_in_place = b.column_stride == 1 && (m < PACKED_FROM_ROWS || is_like_a_panel);
        // Read across its rows, `a` would cost a cache line for each term of each tile.
        let copies_a = a.column_stride != 1 && n > width + FEW_COLUMNS && m * k > SMALL_A;
        let has_one_band = walk.rows.step == m;

        let panels_len =
            if has_one_band { walk.terms.step * width } else { walk.slab.step * padded::<T>(walk.columns.step) };
        let band_stride = spaced_stride(walk.terms.step);
        let band_len = if copies_a { padded::<T>(walk.rows.step) * band_stride } else { 0 };
        let copies_nothing = b_in_place && padded::<T>(n) == n && !copies_a;
        let mut room = if copies_nothing { None } else { Some(Scratch::<T>::new(panels_len + band_len)?) };
        let panels = room.as_mut().map_or(std::ptr::null_mut(), |room| room.as_mut_ptr());
        let band = if copies_a { Some((panels.wrapping_add(panels_len), band_stride)) } else { None };
        Ok(Self { product, b_in_place, has_one_band, panels, band, _room: room })
    }

    /// The rows of `a` that a pass multiplies.
    ///
    /// # Safety
    /// As for [`run_pass`].
    #[inline(always)]
    unsafe fn band(&self, Pass { rows, terms, .. }: &Pass) -> Matrix {
        let source = self.product.a.at(rows.start, terms.start);
        let Some((copy, stride)) = self.band else { return source };
        // SAFETY: the caller's promise, and there is room for a band.
        unsafe { pack(source, rows.len(), terms.len(), copy, stride) };
        Matrix::new(copy, stride as isize, 1)
    }

    /// The panel of these `columns`, and where its strip is to copy it to for the later bands.
    ///
    /// # Safety
    /// As for [`run_pass`].
    #[inline(always)]
    unsafe fn panel(&self, pass: &Pass, columns: Range<usize>) -> (Matrix, Option<*mut T>) {
        let Pass { columns: block, slab, rows, terms } = pass;
        let source = self.product.b.at(terms.start, columns.start);
        let stride = padded::<T>(columns.len());
        let is_whole = stride == columns.len();
        if self.b_in_place && is_whole {
            return (source, None);
        }
        let offset =
            (terms.start - slab.start) * padded::<T>(block.len()) + (columns.start - block.start) * terms.len();
        let panel = self.panels.wrapping_add(if self.has_one_band { 0 } else { offset });
        if rows.start == 0 {
            if is_whole && source.column_stride == 1 && self.product.m >= PACKED_FROM_ROWS {
                return (source, Some(panel));
            }
            // SAFETY: the caller's promise, and there is room for this panel.
            unsafe { pack(source, terms.len(), columns.len(), panel, stride) };
        }
        (Matrix::new(panel, stride as isize, 1), None)
    }
}
