//! The inner loops of products, written once for all kinds of [`Dots`].
//!
//! One row takes its codes straight from their planes. More rows share codes that have been widened to bytes. Both add a
//! stretch's groups in order, and then its bases.
//!
//! Every function needs the instructions of its `D`, and the memory that its argument describes.

#![allow(clippy::needless_range_loop, reason = "these indices name registers")]

use std::mem::MaybeUninit;

use super::dots::Dots;
use super::factors::Factors;
use super::scales::{self, Widened};
use super::stretch::{QUADS, place_in_plane, with_planes};
use super::{Encoding, GROUP, PANEL, Panels, STRETCH, VECTOR_BYTES, Values};
use crate::simd::{Cache, LINE, Real, Vector, prefetch};

/// The most panels that a sweep covers.
pub(super) const MOST_PANELS: usize = 3;
/// How far ahead one row fetches its codes (`decode_smollm2_q4_0`).
const LEAD_BYTES: usize = 4096;

/// What turns an encoding's codes into unsigned bytes.
#[derive(Clone, Copy)]
pub(super) struct Codes {
    pub encoding: Encoding,
    /// The values with their offset, if they come from a table.
    table: Option<[u8; 16]>,
}

impl Codes {
    pub fn of(encoding: Encoding) -> Self {
        let offset = encoding.values.offset();
        let table = match encoding.values {
            Values::Offset(_) => None,
            Values::Table(table) => Some(table.map(|value| value.cast_unsigned().wrapping_add(offset))),
        };
        Self { encoding, table }
    }

    /// The `BITS` of [`Dots`] for them.
    pub fn bits(&self) -> u32 {
        if self.table.is_some() { 8 } else { class_of(self.encoding.bits as usize) }
    }
}

const fn class_of(bits: usize) -> u32 {
    match bits {
        ..=4 => 4,
        5..=7 => 7,
        _ => 8,
    }
}

/// A quad of a group whose planes begin at `group`, as bytes. With `BITS` of 8, narrower codes go through `table`.
#[inline(always)]
unsafe fn quad_of<D: Dots, const LOW: usize, const HIGH: usize, const BITS: u32>(
    group: *const u8,
    quad: usize,
    table: &[u8; 16],
) -> D::Words {
    // SAFETY: the caller's promise.
    unsafe {
        let (vector, shift) = place_in_plane(quad, LOW);
        let low = D::load(group.add(vector * VECTOR_BYTES));
        if LOW == 8 {
            return low;
        }
        let low = D::and(D::shift(low, -(shift as i32)), D::splat(((1 << LOW) - 1) * 0x0101_0101));
        if HIGH == 0 {
            return if BITS == 8 { D::look_up(table, low) } else { low };
        }
        let (vector, shift) = place_in_plane(quad, HIGH);
        let high = D::shift(D::load(group.add((LOW + vector) * VECTOR_BYTES)), LOW as i32 - shift as i32);
        D::add(low, D::and(high, D::splat((((1 << HIGH) - 1) << LOW) * 0x0101_0101)))
    }
}

/// One row times one panel.
pub(super) struct Row<'a> {
    pub panels: &'a Panels,
    pub codes: &'a Codes,
    pub memory: *const u8,
    /// One for each stretch.
    pub factors: &'a [Factors],
}

#[inline(always)]
pub(super) unsafe fn row<D: Dots, const VECTORS: usize>(row: &Row) -> [f32; PANEL] {
    // SAFETY: the caller's promise.
    unsafe {
        match &row.codes.table {
            Some(table) => row_of::<D, VECTORS, 4, 0, 8>(row, table),
            None => with_planes!(row.codes.encoding, |LOW, HIGH| {
                row_of::<D, VECTORS, LOW, HIGH, { class_of(LOW + HIGH) }>(row, &[0; 16])
            }),
        }
    }
}

#[inline(always)]
unsafe fn row_of<D: Dots, const VECTORS: usize, const LOW: usize, const HIGH: usize, const BITS: u32>(
    row: &Row,
    table: &[u8; 16],
) -> [f32; PANEL] {
    let encoding = row.codes.encoding;
    let is_halved = encoding.group() < GROUP;
    let mut memory = row.memory;
    let mut totals = [D::Floats::constant(0.0); VECTORS];
    let mut widened = MaybeUninit::<Widened>::uninit();
    let widened = widened.as_mut_ptr();
    // SAFETY: the caller's promise; a scale or a base is read only after it has been written.
    unsafe {
        for (stretch, factors) in row.factors.iter().enumerate() {
            let terms = row.panels.terms(stretch);
            let head_bytes = encoding.head(terms).size();
            prefetch(Cache::First, memory.wrapping_add(LEAD_BYTES), head_bytes);
            scales::widen::<f32>(encoding, memory, terms, widened);
            memory = memory.add(head_bytes);
            let mut group = 0;
            for first in (0..terms).step_by(GROUP) {
                prefetch(Cache::First, memory.wrapping_add(LEAD_BYTES), (LOW + HIGH) * VECTOR_BYTES);
                let mut sums = [D::splat(0); VECTORS];
                for half in 0..2 {
                    for quad in half * QUADS / 2..(half + 1) * QUADS / 2 {
                        let own = D::splat(factors.codes.as_ptr().add(first + 4 * quad).cast::<i32>().read());
                        for vector in 0..VECTORS {
                            let codes = quad_of::<D, LOW, HIGH, BITS>(memory.add(4 * D::LANES * vector), quad, table);
                            sums[vector] = D::dot::<BITS>(sums[vector], codes, own);
                        }
                    }
                    if half == 0 && !is_halved {
                        continue;
                    }
                    let start = D::splat(*factors.starts.get_unchecked(group));
                    let own_scale = D::Floats::splat(*factors.scales.get_unchecked(group));
                    for vector in 0..VECTORS {
                        let sum = D::to_floats(D::add(D::settle::<BITS>(sums[vector]), start)) * own_scale;
                        totals[vector] =
                            sum.mul_add(lanes_of::<D>(&raw const (*widened).scales, group, vector), totals[vector]);
                        sums[vector] = D::splat(0);
                    }
                    group += 1;
                }
                memory = memory.add((LOW + HIGH) * VECTOR_BYTES);
            }
            if !encoding.has_bases() {
                continue;
            }
            for group in 0..group {
                let total = D::Floats::splat(*factors.totals.get_unchecked(group));
                for vector in 0..VECTORS {
                    totals[vector] =
                        total.mul_add(lanes_of::<D>(&raw const (*widened).bases, group, vector), totals[vector]);
                }
            }
        }
    }
    let mut lanes = [0.0; PANEL];
    for vector in 0..VECTORS {
        totals[vector].write(&mut lanes, vector * D::LANES);
    }
    lanes
}

/// A `vector` of the scales or the bases of a `group`.
#[inline(always)]
unsafe fn lanes_of<D: Dots>(groups: *const [[f32; PANEL]; 16], group: usize, vector: usize) -> D::Floats {
    // SAFETY: the caller's promise.
    unsafe { D::Floats::load(groups.cast::<f32>().add(group * PANEL + vector * D::LANES)) }
}

/// The codes of one stretch of one panel, into a byte each.
pub(super) struct Widening<'a> {
    pub codes: &'a Codes,
    pub planes: *const u8,
    pub terms: usize,
    pub out: *mut u8,
}

#[inline(always)]
pub(super) unsafe fn widen<D: Dots>(widening: &Widening) {
    // SAFETY: the caller's promise.
    unsafe {
        match &widening.codes.table {
            Some(table) => widen_of::<D, 4, 0, 8>(widening, table),
            None => with_planes!(widening.codes.encoding, |LOW, HIGH| widen_of::<D, LOW, HIGH, 7>(widening, &[0; 16])),
        }
    }
}

#[inline(always)]
unsafe fn widen_of<D: Dots, const LOW: usize, const HIGH: usize, const BITS: u32>(
    widening: &Widening,
    table: &[u8; 16],
) {
    for group in 0..widening.terms / GROUP {
        for lanes in (0..VECTOR_BYTES).step_by(4 * D::LANES) {
            // SAFETY: the caller's promise.
            unsafe {
                let planes = widening.planes.add(group * (LOW + HIGH) * VECTOR_BYTES + lanes);
                let mut quads = [D::splat(0); QUADS];
                for quad in 0..QUADS {
                    quads[quad] = quad_of::<D, LOW, HIGH, BITS>(planes, quad, table);
                }
                for quad in 0..QUADS {
                    let place = widening.out.add((group * QUADS + quad) * VECTOR_BYTES + lanes);
                    place.cast::<D::Words>().write_unaligned(quads[quad]);
                }
            }
        }
    }
}

/// Some rows times one stretch of some panels.
pub(super) struct Sweep<'a> {
    pub codes: &'a Codes,
    pub terms: usize,
    /// For each panel, its codes as bytes.
    pub bytes: [*const u8; MOST_PANELS],
    /// One for each panel.
    pub widened: *const Widened,
    /// An even number of rows.
    pub factors: &'a [Factors],
    /// What it adds to: for each row, the lanes of all the panels. It is aligned for vectors.
    pub sums: *mut f32,
    /// For each panel, where the stretch that comes next begins.
    pub next: [*const u8; MOST_PANELS],
}

/// Walks through the memory of the next stretch, spread evenly over the groups of a sweep.
struct Fetcher {
    at: usize,
    step: usize,
    lines: usize,
}

/// Where each vector of a tile begins, given that for each panel.
#[inline(always)]
fn vectors_of<D: Dots, const VECTORS: usize>(panels: [*const u8; MOST_PANELS], offset: usize) -> [*const u8; VECTORS] {
    let mut vectors = [panels[0]; VECTORS];
    for vector in 0..VECTORS {
        let lane = vector * D::LANES;
        vectors[vector] = panels[lane / PANEL].wrapping_add(offset + lane % PANEL * 4);
    }
    vectors
}

#[inline(always)]
pub(super) unsafe fn sweep<D: Dots, const ROWS: usize, const VECTORS: usize>(sweep: &Sweep) {
    // SAFETY: the caller's promise.
    unsafe {
        match sweep.codes.bits() {
            4 if D::TELLS_WIDTHS && !D::IS_SIGNED => sweep_of::<D, 4, ROWS, VECTORS>(sweep),
            4 | 7 if D::TELLS_WIDTHS => sweep_of::<D, 7, ROWS, VECTORS>(sweep),
            _ => sweep_of::<D, 8, ROWS, VECTORS>(sweep),
        }
    }
}

#[inline(always)]
unsafe fn sweep_of<D: Dots, const BITS: u32, const ROWS: usize, const VECTORS: usize>(sweep: &Sweep) {
    let (encoding, rows) = (sweep.codes.encoding, sweep.factors.len());
    let groups = sweep.terms / encoding.group();
    let share = encoding.stretch_bytes(STRETCH).div_ceil(groups * rows.div_ceil(ROWS));
    let mut fetcher = Fetcher { at: 0, step: share.min(LINE), lines: share.div_ceil(LINE) };
    let mut row = 0;
    // SAFETY: the caller's promise.
    unsafe {
        while row < rows {
            row += if rows - row >= ROWS {
                tile::<D, BITS, ROWS, VECTORS>(sweep, row, groups, &mut fetcher)
            } else {
                tile::<D, BITS, 2, VECTORS>(sweep, row, groups, &mut fetcher)
            };
        }
    }
}

/// Adds the stretch to the sums of `ROWS` rows from `first_row` on, and returns `ROWS`.
#[inline(always)]
unsafe fn tile<D: Dots, const BITS: u32, const ROWS: usize, const VECTORS: usize>(
    sweep: &Sweep,
    first_row: usize,
    groups: usize,
    fetcher: &mut Fetcher,
) -> usize {
    let group_len = sweep.codes.encoding.group();
    let width = VECTORS * D::LANES;
    let in_panel = PANEL / D::LANES;
    // SAFETY: the caller's promise.
    unsafe {
        let factors = sweep.factors.as_ptr().add(first_row);
        let totals = sweep.sums.add(first_row * width);
        let (bytes, next, widened) = (sweep.bytes, sweep.next, sweep.widened);
        for group in 0..groups {
            for _ in 0..fetcher.lines {
                for panel in 0..width / PANEL {
                    prefetch(Cache::Second, next[panel].wrapping_add(fetcher.at), 1);
                }
                fetcher.at += fetcher.step;
            }
            let mut starts = [D::splat(0); ROWS];
            for row in 0..ROWS {
                starts[row] = D::splat(*(*factors.add(row)).starts.get_unchecked(group));
            }
            let mut sums = [[D::splat(0); VECTORS]; ROWS];
            if D::HAS_PLAIN_SUMS {
                for row in 0..ROWS {
                    sums[row] = [starts[row]; VECTORS];
                }
            }
            let (mut term, end) = (group * group_len, (group + 1) * group_len);
            loop {
                let codes = vectors_of::<D, VECTORS>(bytes, term * PANEL);
                D::dot_tile::<BITS, ROWS, VECTORS>(
                    &mut sums,
                    codes,
                    factors.cast::<i8>().add(term),
                    size_of::<Factors>(),
                );
                term += 8;
                if term == end {
                    break;
                }
            }
            D::settle_tile::<BITS, ROWS, VECTORS>(&mut sums);
            let mut scales = [D::Floats::constant(0.0); VECTORS];
            for vector in 0..VECTORS {
                scales[vector] =
                    lanes_of::<D>(&raw const (*widened.add(vector / in_panel)).scales, group, vector % in_panel);
            }
            for row in 0..ROWS {
                let own_scale = D::Floats::splat(*(*factors.add(row)).scales.get_unchecked(group));
                for vector in 0..VECTORS {
                    let sum =
                        if D::HAS_PLAIN_SUMS { sums[row][vector] } else { D::add(sums[row][vector], starts[row]) };
                    let term = D::to_floats(sum) * own_scale;
                    let place = totals.add(row * width + vector * D::LANES).cast::<D::Floats>();
                    if D::HAS_ROOM_FOR_TOTALS {
                        *place = term.mul_add(scales[vector], *place);
                    } else {
                        // Left to itself, the compiler would move them to registers, and then spill them.
                        place.write_volatile(term.mul_add(scales[vector], place.read_volatile()));
                    }
                }
            }
        }
        if sweep.codes.encoding.has_bases() {
            add_bases::<D, ROWS, VECTORS>(factors, widened, groups, totals);
        }
    }
    ROWS
}

#[inline(always)]
unsafe fn add_bases<D: Dots, const ROWS: usize, const VECTORS: usize>(
    factors: *const Factors,
    widened: *const Widened,
    groups: usize,
    totals: *mut f32,
) {
    let totals = totals.cast::<[[D::Floats; VECTORS]; ROWS]>();
    let in_panel = PANEL / D::LANES;
    // SAFETY: the caller's promise; a vector is its lanes in a row.
    unsafe {
        let mut sums = totals.read_unaligned();
        for group in 0..groups {
            let mut bases = [D::Floats::constant(0.0); VECTORS];
            for vector in 0..VECTORS {
                bases[vector] =
                    lanes_of::<D>(&raw const (*widened.add(vector / in_panel)).bases, group, vector % in_panel);
            }
            for row in 0..ROWS {
                let total = D::Floats::splat(*(*factors.add(row)).totals.get_unchecked(group));
                for vector in 0..VECTORS {
                    sums[row][vector] = total.mul_add(bases[vector], sums[row][vector]);
                }
            }
        }
        totals.write_unaligned(sums);
    }
}

/// Some rows of signed bytes times some panels of unsigned ones, which have no heads.
pub(super) struct ByteSweep {
    pub panels: [*const u8; MOST_PANELS],
    /// A multiple of 8.
    pub depth: usize,
    /// An even number.
    pub rows: usize,
    /// `[rows, depth]`.
    pub factors: *const i8,
    /// What it writes: for each row, the lanes of all the panels.
    pub sums: *mut i32,
}

#[inline(always)]
pub(super) unsafe fn sweep_bytes<D: Dots, const ROWS: usize, const VECTORS: usize>(sweep: &ByteSweep) {
    let mut row = 0;
    // SAFETY: the caller's promise.
    unsafe {
        while row < sweep.rows {
            row += if sweep.rows - row >= ROWS {
                byte_tile::<D, ROWS, VECTORS>(sweep, row)
            } else {
                byte_tile::<D, 2, VECTORS>(sweep, row)
            };
        }
    }
}

#[inline(always)]
unsafe fn byte_tile<D: Dots, const ROWS: usize, const VECTORS: usize>(sweep: &ByteSweep, first_row: usize) -> usize {
    let ByteSweep { panels, depth, .. } = *sweep;
    // SAFETY: the caller's promise; a vector is its lanes in a row.
    unsafe {
        let factors = sweep.factors.add(first_row * depth);
        let mut sums = [[D::splat(0); VECTORS]; ROWS];
        for octet in 0..depth / 8 {
            let codes = vectors_of::<D, VECTORS>(panels, 2 * octet * VECTOR_BYTES);
            D::dot_tile::<8, ROWS, VECTORS>(&mut sums, codes, factors.add(8 * octet), depth);
        }
        D::settle_tile::<8, ROWS, VECTORS>(&mut sums);
        sweep.sums.add(first_row * VECTORS * D::LANES).cast::<[[D::Words; VECTORS]; ROWS]>().write_unaligned(sums);
    }
    ROWS
}
