//! Two sums over the middle axis of `[outer, len, inner]` in one pass over memory: the statistics of batch and group
//! norms, and what their derivatives need.

use crate::buffer::Scratch;
use crate::pool::{self, Shared};
use crate::ranges::steps;
use crate::simd::{Float, Vector, load_some, prefetch_vector, store_some, vectors};
use crate::{ArrayMut, ArrayRef, Result};

/// The elements of a piece, which is summed in its own type and read twice while it is in cache.
const PIECE: usize = 4096;
/// The fewest rows in a piece, so that the pieces' results are small beside the input.
const FEWEST_ROWS: usize = 64;
/// The most columns in a task.
const COLUMNS: usize = 512;
/// The most columns whose pieces are added up side by side.
const JOINED: usize = 16;

/// The mean and the population variance of the dense `x`, whose shape in memory order is `shape` and not empty.
pub fn mean_and_variance(x: ArrayRef, shape: [usize; 3], out: [ArrayMut; 2]) -> Result {
    by_float!(x.dtype(), run(x, None, shape, out))
}

/// The sums of `weights` and of `weights * (x - centres)`. `weights` lies as `x` does, and `centres` as the outputs.
pub fn weighted_sums(x: ArrayRef, [weights, centres]: [ArrayRef; 2], shape: [usize; 3], out: [ArrayMut; 2]) -> Result {
    by_float!(x.dtype(), run(x, Some([weights, centres]), shape, out))
}

/// Some rows and columns of `x`. Without weights, the centres are found, and each element's weight is its distance
/// from its centre.
struct Piece<T> {
    x: *const T,
    weights: Option<*const T>,
    rows: usize,
    columns: usize,
    /// From one row to the next.
    stride: usize,
    centres: *mut T,
    sums: [*mut T; 2],
}

fn run<T: Float>(
    x: ArrayRef,
    given: Option<[ArrayRef; 2]>,
    [outer, len, inner]: [usize; 3],
    out: [ArrayMut; 2],
) -> Result {
    let x = x.as_slice::<T>();
    let out = out.map(|out| out.into_slice::<T>());
    let given = given.map(|arrays| arrays.map(|array| array.as_slice::<T>()));
    let fits = |[weights, centres]: [&[T]; 2]| weights.len() == x.len() && centres.len() == outer * inner;
    assert!(
        x.len() == outer * len * inner && out.iter().all(|out| out.len() == outer * inner) && given.is_none_or(fits)
    );
    let height = if inner == 1 { PIECE } else { (PIECE / inner).clamp(FEWEST_ROWS, 4 * FEWEST_ROWS) };
    let (pieces, strips) = (len.div_ceil(height), inner.div_ceil(COLUMNS));
    let results = outer * pieces * inner;
    let mut partials = Scratch::<T>::new(3 * results)?;
    let shared = Shared::new(partials.as_mut_ptr());
    pool::for_ranges(outer * pieces * strips, 2 * height.min(len) * inner.min(COLUMNS) + 64, |tasks| {
        for task in tasks {
            let (line, column) = (task / strips, task % strips * COLUMNS);
            let (slab, row) = (line / pieces, line % pieces * height);
            let start = (slab * len + row) * inner + column;
            let result = |part| shared.get().wrapping_add(part * results + line * inner + column);
            let piece = Piece {
                x: x[start..].as_ptr(),
                weights: given.map(|[weights, _]| weights[start..].as_ptr()),
                rows: height.min(len - row),
                columns: COLUMNS.min(inner - column),
                stride: inner,
                centres: given.map_or(result(0), |[_, centres]| centres[slab * inner + column..].as_ptr().cast_mut()),
                sums: [result(1), result(2)],
            };
            // SAFETY: the piece lies inside the arrays, and its results are this task's; given centres are only read.
            unsafe { sum_piece(&piece) };
        }
    });

    let partials = &partials[..];
    let out = out.map(|out| Shared::new(out.as_mut_ptr()));
    let groups = inner.div_ceil(JOINED);
    pool::for_ranges(outer * groups, 8 * pieces * inner.min(JOINED) + 32, |tasks| {
        for (slab, column) in tasks.map(|task| (task / groups, task % groups * JOINED)) {
            let first = slab * pieces * inner + column;
            let count = JOINED.min(inner - column);
            let parts = [0, 1, 2].map(|part| &partials[part * results + first..]);
            // SAFETY: the places lie inside both outputs, and are this task's.
            let out = out.map(|out| unsafe { out.slice(slab * inner + column, count) });
            join_pieces(parts, [len, height, inner], given.is_none(), out);
        }
    });
    Ok(())
}

simd! {
    /// Adds up, for at most [`JOINED`] columns, the sums of pieces of `height` rows, which lie `stride` apart. With
    /// `has_own_centres`, it gives the mean and the variance of all `len` rows.
    fn join_pieces<T, V>(parts: [&[T]; 3], shape: [usize; 3], has_own_centres: bool, out: [&mut [T]; 2]) {
        let [centres, firsts, seconds] = parts;
        let [len, height, stride] = shape;
        let [first_out, second_out] = out;
        let count = first_out.len().min(JOINED);
        let mut totals = [[0f64; JOINED]; 2];
        for (piece, rows) in steps(0, len, height).enumerate() {
            let [own, firsts, seconds] = [centres, firsts, seconds].map(|part| &part[piece * stride..][..count]);
            let centres = &centres[..count];
            let rows = rows.len() as f64;
            for column in 0..count {
                let (mut first, mut second) = (firsts[column].to_f64(), seconds[column].to_f64());
                if has_own_centres {
                    // The sums are moved from their own centre to that of the first piece.
                    let shift = own[column].to_f64() - centres[column].to_f64();
                    (first, second) = (first + rows * shift, second + shift * (2.0 * first + rows * shift));
                }
                totals[0][column] += first;
                totals[1][column] += second;
            }
        }
        for column in 0..count {
            let mut sums = totals.each_ref().map(|totals| totals[column]);
            if has_own_centres {
                let [offset, square] = sums.map(|sum| sum / len as f64);
                let variance = square - offset * offset;
                sums = [centres[column].to_f64() + offset, if variance < 0.0 { 0.0 } else { variance }];
            }
            [first_out[column], second_out[column]] = sums.map(T::from_f64);
        }
    }
}

/// The sums of `term(0)`, `term(1)` and so on.
#[inline(always)]
fn total<V: Vector>(count: usize, term: impl Fn(usize) -> [V; 2]) -> [V; 2] {
    let mut sums = [[V::constant(0.0); 2]; 4];
    for four in 0..count / 4 {
        for (chain, sums) in sums.iter_mut().enumerate() {
            let [a, b] = term(4 * four + chain);
            *sums = [sums[0] + a, sums[1] + b];
        }
    }
    for index in count & !3..count {
        let [a, b] = term(index);
        sums[0] = [sums[0][0] + a, sums[0][1] + b];
    }
    let [a, b, c, d] = sums;
    [(a[0] + b[0]) + (c[0] + d[0]), (a[1] + b[1]) + (c[1] + d[1])]
}

simd! {
    /// # Safety
    /// The piece's memory is valid, and nothing else touches its results.
    unsafe fn sum_piece<T, V>(piece: &Piece<T>) {
        let &Piece { x, weights, rows, columns, stride, centres, sums } = piece;
        let zero = V::constant(0.0);
        let ahead = rows * stride;
        // A single column lies along the lanes, and else each lane has a column.
        let is_single = stride == 1;
        let (count, step) = if is_single { (rows / V::LANES, V::LANES) } else { (rows, stride) };
        for (column, left) in vectors::<V>(columns) {
            let (left, tail) = if is_single { (V::LANES, rows % V::LANES) } else { (left, 0) };
            // SAFETY: the caller's promise; only `left` lanes of a vector, and `tail` of the last, are read.
            unsafe {
                let fetched = |array: *const T, at: usize, left: usize| {
                    prefetch_vector::<V>(array.wrapping_add(column + at + ahead));
                    load_some::<V>(array.add(column + at), left)
                };
                macro_rules! sum {
                    ($term:expr) => {{
                        let term = $term;
                        let mut totals = total::<V>(count, |index| term(index * step, left));
                        if is_single {
                            let last: [V; 2] = term(count * step, tail);
                            let whole = |side: usize| V::splat((totals[side] + V::select(V::first_lanes(tail), last[side], zero)).sum());
                            totals = [whole(0), whole(1)];
                        }
                        totals
                    }};
                }
                let kept = if is_single { 1 } else { left };
                let totals = if let Some(weights) = weights {
                    let centre = if is_single { V::splat(*centres) } else { load_some(centres.add(column), left) };
                    sum!(|at, left| {
                        let weight = fetched(weights, at, left);
                        [weight, weight * (fetched(x, at, left) - centre)]
                    })
                } else {
                    let centre = sum!(|at, left| [fetched(x, at, left), zero])[0] / V::constant(rows as f64);
                    store_some(centre, centres.add(column), kept);
                    sum!(|at: usize, left| {
                        let distance = load_some::<V>(x.add(column + at), left) - centre;
                        [distance, distance * distance]
                    })
                };
                store_some(totals[0], sums[0].add(column), kept);
                store_some(totals[1], sums[1].add(column), kept);
            }
        }
    }
}
