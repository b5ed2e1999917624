//! Some rows times a matrix whose columns are contiguous, as a weight of PyTorch's is. The matrix is read once, where it
//! lies, and each result is a dot product along the lanes.
//!
//! A result has the same bits whichever rows are beside its own, so a text is decoded alike alone and in a batch.

use super::thin::Sweep;
use super::tile::{Arithmetic, Plain, has_32_registers};
use crate::simd::{Cache, Float, LINE, MAX_LANES, Stored, Vector, group, prefetch, with_stored, zip};

/// With more rows, packing the matrix is repaid.
const MOST_ROWS: usize = 32;
/// With fewer terms, adding up the lanes would show.
const FEWEST_TERMS: usize = 128;
/// The columns of a tile.
const COLUMNS: usize = 4;
/// How far past a tile's columns the matrix is fetched (`decode_smollm2_bf16`).
const LEAD_BYTES: usize = 2048;

/// Whether `rows` rows of `terms` terms multiply a matrix with contiguous columns best where it lies.
#[inline]
pub fn reads_columns_in_place(rows: usize, terms: usize) -> bool {
    rows <= MOST_ROWS && terms >= FEWEST_TERMS
}

simd! {
    avx512: Always,
    /// # Safety
    /// The sweep's memory is valid, and its matrix has contiguous columns.
    pub(super) unsafe fn run<T, V>(sweep: &Sweep<T>) {
        // SAFETY: the caller's promise.
        unsafe { with_stored!(sweep.matrix.dtype, T, |S| cover::<V, Plain, S!()>(*sweep)) }
    }
}

/// Walks through the memory of later columns, spread evenly over the time that the present ones take.
struct Fetcher {
    next: *const u8,
    step: usize,
}

/// # Safety
/// As for [`run`], and the matrix holds `S`.
#[inline(always)]
pub(super) unsafe fn cover<V: Vector, A: Arithmetic<V>, S: Stored<V::Elem>>(sweep: Sweep<V::Elem>) {
    let tallest = if has_32_registers::<V>() { 6 } else { 3 };
    let pitch = sweep.matrix.column_stride;
    let tile_bytes = COLUMNS * sweep.depth * size_of::<S>();
    let tiles = sweep.rows / tallest + (sweep.rows % tallest).count_ones() as usize;
    // Columns with gaps between them are left to the processor.
    let step = if pitch == sweep.depth as isize { (V::LANES * size_of::<S>()).div_ceil(tiles) } else { 0 };
    for first in (0..sweep.columns).step_by(COLUMNS) {
        let left = sweep.matrix.at(0, first).address.cast::<S>();
        // A tile that passes the last column reads that one again.
        let last = sweep.columns - 1 - first;
        let columns = [0, 1, 2, 3].map(|column: usize| left.wrapping_offset(column.min(last) as isize * pitch));
        let mut fetcher = Fetcher { next: left.cast::<u8>().wrapping_add(tile_bytes + LEAD_BYTES), step };
        let mut row = 0;
        while row < sweep.rows {
            let (rest, place) = (sweep.rows - row, [row, first]);
            // SAFETY: the caller's promise; each tile has at most `rest` rows.
            row += unsafe {
                if const { has_32_registers::<V>() } && rest >= 6 {
                    tile::<V, A, S, 6>(&sweep, place, columns, &mut fetcher)
                } else if const { has_32_registers::<V>() } && rest >= 4 {
                    tile::<V, A, S, 4>(&sweep, place, columns, &mut fetcher)
                } else if const { !has_32_registers::<V>() } && rest >= 3 {
                    tile::<V, A, S, 3>(&sweep, place, columns, &mut fetcher)
                } else if rest >= 2 {
                    tile::<V, A, S, 2>(&sweep, place, columns, &mut fetcher)
                } else {
                    tile::<V, A, S, 1>(&sweep, place, columns, &mut fetcher)
                }
            };
        }
    }
}

/// Computes `ROWS` by [`COLUMNS`] sums from `place` on, and returns `ROWS`.
///
/// # Safety
/// As for [`cover`], and the sweep has these rows and `columns`.
#[inline(always)]
#[allow(clippy::needless_range_loop)]
unsafe fn tile<V: Vector, A: Arithmetic<V>, S: Stored<V::Elem>, const ROWS: usize>(
    sweep: &Sweep<V::Elem>,
    [first_row, first_column]: [usize; 2],
    columns: [*const S; COLUMNS],
    fetcher: &mut Fetcher,
) -> usize {
    let mut sums = [[V::constant(0.0); COLUMNS]; ROWS];
    let rows = sweep.factors.wrapping_add(first_row * sweep.factors_stride);
    let whole = sweep.depth - sweep.depth % V::LANES;
    let mut factors = [V::constant(0.0); ROWS];
    // SAFETY: the caller's promise; the rows of the factors and of the sums are padded to whole vectors.
    unsafe {
        for at in (0..whole).step_by(V::LANES) {
            let lines = const { (COLUMNS * V::LANES * size_of::<S>()).div_ceil(LINE) };
            for _ in 0..lines {
                prefetch(Cache::First, fetcher.next, 1);
                fetcher.next = fetcher.next.wrapping_add(fetcher.step * (COLUMNS / lines));
            }
            for row in 0..ROWS {
                factors[row] = V::load(rows.add(row * sweep.factors_stride + at));
            }
            for column in 0..COLUMNS {
                let terms = S::load::<V>(columns[column].add(at));
                for row in 0..ROWS {
                    sums[row][column] = A::add_product(sums[row][column], factors[row], terms);
                }
            }
        }
        if whole < sweep.depth {
            let len = sweep.depth - whole;
            for row in 0..ROWS {
                factors[row] = V::load_partial(rows.add(row * sweep.factors_stride + whole), len);
            }
            for column in 0..COLUMNS {
                let terms = S::load_partial::<V>(columns[column].add(whole), len);
                for row in 0..ROWS {
                    sums[row][column] = A::add_product(sums[row][column], factors[row], terms);
                }
            }
        }
        for row in 0..ROWS {
            let place = sweep.sums.add((first_row + row) * sweep.sums_stride + first_column);
            place.cast::<[V::Elem; COLUMNS]>().write(lane_sums(sums[row]));
        }
    }
    ROWS
}

/// The sum of each vector's lanes. Four at once take fewer shuffles.
#[inline(always)]
fn lane_sums<V: Vector>([a, b, c, d]: [V; COLUMNS]) -> [V::Elem; COLUMNS] {
    if const { group::<V>() != COLUMNS } {
        return [a.sum(), b.sum(), c.sum(), d.sum()];
    }
    let (even, odd) = (zip(a, c), zip(b, d));
    let (low, high) = zip(even.0 + even.1, odd.0 + odd.1);
    let mut lanes = [V::Elem::ZERO; MAX_LANES];
    (low + high).write(&mut lanes, 0);
    let mut len = V::LANES;
    while len > COLUMNS {
        len /= 2;
        for lane in 0..len {
            lanes[lane] += lanes[len + lane];
        }
    }
    [lanes[0], lanes[1], lanes[2], lanes[3]]
}
