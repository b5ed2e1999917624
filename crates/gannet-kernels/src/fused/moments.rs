//! Two sums over the middle axis of `[outer, len, inner]` in one pass over memory: the statistics of batch and group
//! norms, and what their derivatives need.

use crate::buffer::Scratch;
use crate::image::{load_some, store_some, vectors};
use crate::pool::{self, Shared};
use crate::simd::{Float, Vector, prefetch_vector};
use crate::{ArrayMut, ArrayRef, Result};

/// The elements of a piece, which is summed in its own type and read twice while it is in cache.
const PIECE: usize = 4096;
/// The fewest rows in a piece, so that the pieces' results are small beside the input.
const FEWEST_ROWS: usize = 32;
/// The most columns in a task.
const COLUMNS: usize = 512;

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
    let (x, out) = (x.as_slice::<T>(), out.map(|out| out.into_slice::<T>()));
    let given = given.map(|arrays| arrays.map(|array| array.as_slice::<T>()));
    let fits = |[weights, centres]: [&[T]; 2]| weights.len() == x.len() && centres.len() == outer * inner;
    assert!(
        x.len() == outer * len * inner && out.iter().all(|out| out.len() == outer * inner) && given.is_none_or(fits)
    );
    let height = if inner == 1 { PIECE } else { (PIECE / inner).clamp(FEWEST_ROWS, 8 * FEWEST_ROWS) };
    let (pieces, strips) = (len.div_ceil(height), inner.div_ceil(COLUMNS));
    let results = outer * pieces * inner;
    let mut partials = Scratch::<T>::new(3 * results)?;
    let shared = Shared::new(partials.as_mut_ptr());
    pool::for_ranges(outer * pieces * strips, 2 * height.min(len) * inner.min(COLUMNS) + 64, |tasks| {
        for task in tasks {
            let (line, column) = (task / strips, task % strips * COLUMNS);
            let (slab, row) = (line / pieces, line % pieces * height);
            let (start, result) = ((slab * len + row) * inner + column, |part| {
                shared.get().wrapping_add(part * results + line * inner + column)
            });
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

    let (partials, out) = (&partials[..], out.map(|out| Shared::new(out.as_mut_ptr())));
    pool::for_ranges(outer * inner, 24 * pieces, |places| {
        for place in places {
            let first = place / inner * pieces * inner + place % inner;
            let part = |part: usize, piece: usize| partials[part * results + first + piece * inner].to_f64();
            let mut totals = [0.0; 2];
            for piece in 0..pieces {
                // The pieces' sums are moved from their own centres to that of the first.
                let shift = if given.is_some() { 0.0 } else { part(0, piece) - part(0, 0) };
                let rows = height.min(len - piece * height) as f64;
                totals[0] += part(1, piece) + rows * shift;
                totals[1] +=
                    part(2, piece) + if given.is_some() { 0.0 } else { shift * (2.0 * part(1, piece) + rows * shift) };
            }
            if given.is_none() {
                let [offset, square] = totals.map(|total| total / len as f64);
                let variance = square - offset * offset;
                totals = [part(0, 0) + offset, if variance < 0.0 { 0.0 } else { variance }];
            }
            // SAFETY: the place lies inside both outputs, and is this task's.
            (0..2).for_each(|side| unsafe { *out[side].get().add(place) = T::from_f64(totals[side]) });
        }
    });
    Ok(())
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
        let (zero, ahead) = (V::constant(0.0), rows * stride);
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
