//! Rows of floats times the transpose of a quantised matrix.

use std::mem::MaybeUninit;
use std::ops::Range;

use super::dots::Kernels;
use super::factors::{self, Factors, Needs};
use super::scales::{self, Widened};
use super::tiles::{Codes, MOST_PANELS, Row, Sweep, Widening};
use super::{GROUP, PANEL, Panels, STRETCH};
use crate::Result;
use crate::buffer::Scratch;
use crate::gemm::Block;
use crate::pool::{self, Shared};
use crate::ranges::steps;

/// The 8-bit digits that hold all of an `f32` beside the largest of its group.
const EXACT_DIGITS: usize = 3;
/// The most rows whose sums are kept while their stretches go by.
const MOST_ROWS: usize = 264;
/// So many rows are whole tiles of any height.
const WHOLE_TILES: usize = 12;
/// Threads take rows of their own if each gets this many, which repay widening the codes once more.
const FEWEST_OWN_ROWS: usize = 96;
/// The columns that are finished between two calls of an epilogue.
const REPORTED_COLUMNS: usize = 384;
/// What the pool counts as one unit of work: bytes that are read, or terms that are added.
const BYTES_PER_UNIT: usize = 2;
const TERMS_PER_UNIT: usize = 24;

/// `out = x @ matrix.t() + bias`.
#[derive(Clone, Copy)]
pub struct Product<'a> {
    /// The matrix's sizes.
    pub panels: Panels,
    /// Its memory.
    pub memory: &'a [u8],
    /// Rows of as many terms as the matrix has columns.
    pub x: &'a [f32],
    /// One for each row of the matrix.
    pub bias: Option<&'a [f32]>,
    /// Whether `x` keeps all its bits, for three times the arithmetic.
    pub is_exact: bool,
    /// As for [`gemm::Options`](crate::gemm::Options::epilogue).
    pub epilogue: Option<&'a (dyn Fn(Block) + Sync)>,
}

/// Computes `product` into the row-major `out`.
pub fn multiply(product: Product, out: &mut [f32]) -> Result {
    multiply_by(Kernels::best(), product, out)
}

pub(super) fn multiply_by(kernels: &'static Kernels, product: Product, out: &mut [f32]) -> Result {
    let Product { panels, memory, x, bias, .. } = product;
    let rows = out.len().checked_div(panels.rows).unwrap_or(0);
    let fits = memory.len() == panels.count() * panels.panel_bytes() && memory.as_ptr().cast::<u32>().is_aligned();
    assert!(fits && x.len() == rows * panels.columns && bias.is_none_or(|bias| bias.len() == panels.rows));
    let digits = if product.is_exact { EXACT_DIGITS } else { 1 };
    let codes = Codes::of(panels.encoding);
    let lines = if rows * digits == 1 { 1 } else { (rows * digits).next_multiple_of(2) };
    let mut factors = Scratch::<Factors>::new(panels.stretches() * lines)?;

    let flip = if kernels.is_signed && codes.bits() == 8 { 128 } else { 0 };
    let offset = i32::from(panels.encoding.values.offset()) - flip;
    round_rows(
        product,
        Needs { is_halved: panels.encoding.group() < GROUP, offset },
        [rows, digits, lines],
        &mut factors,
    );
    let job =
        Job { product, kernels, codes, factors: &factors, rows, digits, lines, out: Shared::new(out.as_mut_ptr()) };
    if lines == 1 {
        pool::for_ranges(panels.count(), panels.panel_bytes() / BYTES_PER_UNIT, |own| job.one_row(own));
        return Ok(());
    }
    job.many_rows()
}

/// Fills `factors`, which are `[stretches, lines]`. A line that only pads them keeps whatever it holds.
fn round_rows(product: Product, needs: Needs, [rows, digits, lines]: [usize; 3], factors: &mut [Factors]) {
    let columns = product.panels.columns;
    let factors = Shared::new(factors.as_mut_ptr());
    pool::for_ranges(rows, 3 * digits * columns, |own| {
        for row in own {
            for (stretch, values) in product.x[row * columns..][..columns].chunks(STRETCH).enumerate() {
                // SAFETY: these lines lie inside `factors`, and belong to this row alone.
                factors::round::<f32>(values, needs, unsafe { factors.slice(stretch * lines + row * digits, digits) });
            }
        }
    });
}

struct Job<'a> {
    product: Product<'a>,
    kernels: &'static Kernels,
    codes: Codes,
    factors: &'a [Factors],
    rows: usize,
    digits: usize,
    /// One for each digit of each row, and an even number unless there is just one.
    lines: usize,
    out: Shared<f32>,
}

/// One stretch of each panel of a sweep, in the form that the tiles read.
#[repr(C, align(64))]
struct Room {
    bytes: [[u8; STRETCH * PANEL]; MOST_PANELS],
    widened: [Widened; MOST_PANELS],
}

impl Job<'_> {
    /// The outputs that these `panels` give.
    fn columns(&self, panels: Range<usize>) -> Range<usize> {
        panels.start * PANEL..self.product.panels.rows.min(panels.end * PANEL)
    }

    fn report(&self, rows: Range<usize>, panels: Range<usize>) {
        if let Some(epilogue) = self.product.epilogue {
            epilogue(Block { batch: 0, rows, columns: self.columns(panels) });
        }
    }

    fn one_row(&self, own: Range<usize>) {
        let (panels, size) = (&self.product.panels, self.product.panels.panel_bytes());
        for panel in own.clone() {
            let memory = self.product.memory[panel * size..].as_ptr();
            // SAFETY: the processor has the kernels, the panel is whole, and its outputs are this task's.
            unsafe {
                let sums = (self.kernels.row)(&Row { panels, codes: &self.codes, memory, factors: self.factors });
                store::<f32>(self, 0..1, self.columns(panel..panel + 1), &sums, PANEL);
            }
        }
        self.report(0..1, own);
    }

    fn many_rows(&self) -> Result {
        let (panels, width) = (&self.product.panels, self.kernels.panels * PANEL);
        let blocks = (self.lines / FEWEST_OWN_ROWS).min(pool::threads()).max(self.lines.div_ceil(MOST_ROWS)).max(1);
        let block_rows = self.rows.div_ceil(blocks).max(1).next_multiple_of(WHOLE_TILES);
        let sweeps = panels.count().div_ceil(self.kernels.panels);
        let arithmetic = block_rows.min(self.rows) * self.digits * width * panels.columns / TERMS_PER_UNIT;
        let cost = arithmetic + self.kernels.panels * panels.panel_bytes() / BYTES_PER_UNIT;
        pool::try_for_ranges(self.rows.div_ceil(block_rows) * sweeps, cost, |items| {
            let mut sums = Scratch::<f32>::new(block_rows * self.digits * width)?;
            for block in items.start / sweeps..items.end.div_ceil(sweeps) {
                let rows = block * block_rows..self.rows.min((block + 1) * block_rows);
                let own = items.start.saturating_sub(block * sweeps)..sweeps.min(items.end - block * sweeps);
                let end = panels.count().min(own.end * self.kernels.panels);
                for reported in steps(own.start * self.kernels.panels, end, REPORTED_COLUMNS / PANEL) {
                    for swept in steps(reported.start, reported.end, self.kernels.panels) {
                        self.sweep(rows.clone(), swept, &mut sums);
                    }
                    self.report(rows.clone(), reported);
                }
            }
            Ok(())
        })
    }

    /// Computes these `rows` of what these `panels` give, which are this task's.
    fn sweep(&self, rows: Range<usize>, panels: Range<usize>, sums: &mut [f32]) {
        let (all, width) = (&self.product.panels, self.kernels.panels * PANEL);
        let (encoding, size) = (all.encoding, all.panel_bytes());
        let lines = rows.start * self.digits..(rows.end * self.digits).next_multiple_of(2);
        let sums = &mut sums[..lines.len() * width];
        sums.fill(0.0);
        let mut room = MaybeUninit::<Room>::uninit();
        let room = room.as_mut_ptr();
        for stretch in 0..all.stretches() {
            let terms = all.terms(stretch);
            let offset = stretch * encoding.stretch_bytes(STRETCH);
            let ahead = if stretch + 1 < all.stretches() {
                encoding.stretch_bytes(STRETCH)
            } else {
                panels.len() * size - offset
            };
            let (mut bytes, mut next) = ([std::ptr::null(); MOST_PANELS], [std::ptr::null(); MOST_PANELS]);
            // SAFETY: the processor has the kernels, the panels are whole, and the tiles read only what is written here.
            unsafe {
                let widened = (&raw mut (*room).widened).cast::<Widened>();
                for place in 0..self.kernels.panels {
                    // A sweep that passes the last panel reads that one again.
                    let head =
                        self.product.memory.as_ptr().add((panels.start + place).min(panels.end - 1) * size + offset);
                    scales::widen::<f32>(encoding, head, terms, widened.add(place));
                    next[place] = head.wrapping_add(ahead);
                    bytes[place] = head.add(encoding.head(terms).size());
                    if encoding.bits < 8 {
                        let out = (&raw mut (*room).bytes[place]).cast::<u8>();
                        (self.kernels.widen)(&Widening { codes: &self.codes, planes: bytes[place], terms, out });
                        bytes[place] = out;
                    }
                }
                let factors = &self.factors[stretch * self.lines..][lines.clone()];
                let sums = sums.as_mut_ptr();
                (self.kernels.sweep)(&Sweep { codes: &self.codes, terms, bytes, widened, factors, sums, next });
            }
        }
        // SAFETY: they are this task's.
        unsafe { store::<f32>(self, rows, self.columns(panels), sums, width) };
    }
}

simd! {
    /// Writes a block of the output from lines of `width` `sums`, one for each digit of each of its `rows`.
    ///
    /// # Safety
    /// No other task has that block, and `T` is `f32`.
    unsafe fn store<T, V>(job: &Job, rows: Range<usize>, columns: Range<usize>, sums: &[f32], width: usize) {
        let sums: &[T] = bytemuck::cast_slice(sums);
        let bias: Option<&[T]> = job.product.bias.map(|bias| bytemuck::cast_slice(&bias[columns.clone()]));
        for (row, sums) in rows.zip(sums.chunks(job.digits * width)) {
            // SAFETY: the caller's promise, and they lie inside the output.
            let out = unsafe { job.out.slice(row * job.product.panels.rows + columns.start, columns.len()) };
            for at in (0..columns.len()).step_by(V::LANES) {
                let total = (1..job.digits).fold(V::read(sums, at), |total, digit| total + V::read(sums, digit * width + at));
                bias.map_or(total, |bias| total + V::read(bias, at)).write(bytemuck::cast_slice_mut(out), at);
            }
        }
    }
}
