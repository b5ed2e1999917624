//! The forward pass for queries too few to fill a vector, as in decoding: each has a row of scores, a lane per key.

use std::ops::Range;

use super::Problem;
use super::block::{clear_rows, row, shift_for, weight};
use crate::buffer::Scratch;
use crate::gemm::{Matrix, Product, multiply};
use crate::math::log;
use crate::pool::{self, Shared};
use crate::ranges::steps;
use crate::simd::Float;
use crate::{Dtype, Result};

pub(super) const MOST: usize = 4;
/// With fewer heads than this in all, each one's keys are shared out too, in runs of at least this many.
const AMPLE_TASKS: usize = 64;
const FEWEST_KEYS: usize = 128;

/// The largest score of a query, and the sum of its weights relative to that.
type Scale<T> = [T; 2];

/// # Safety
/// The problem's arrays hold `T`, and its outputs are writable.
pub(super) unsafe fn run<T: Float>(problem: &Problem) -> Result {
    let Problem { queries, keys, value_width, .. } = *problem;
    let heads = problem.batch * problem.heads;
    let pieces = (AMPLE_TASKS / heads).min(keys / FEWEST_KEYS).max(1);
    let mut scales = Scratch::<Scale<T>>::new(heads * pieces * queries)?;
    let mut partials = Scratch::<T>::new(if pieces > 1 { scales.len() * value_width } else { 0 })?;
    let (shared_scales, shared_partials) = (Shared::new(scales.as_mut_ptr()), Shared::new(partials.as_mut_ptr()));
    let out_of = |head: usize| problem.out.head(head / problem.heads, head % problem.heads);
    pool::try_for_ranges(heads * pieces, problem.cost(queries) / pieces, |mut tasks| {
        let mut scores = Scratch::<T>::new(queries.saturating_mul(keys.div_ceil(pieces)))?;
        tasks.try_for_each(|task| {
            let partial =
                Matrix::new(shared_partials.get().wrapping_add(task * queries * value_width), value_width as isize, 1);
            let out = if pieces > 1 { partial } else { out_of(task) };
            // SAFETY: the caller's promise, and no other task has these results.
            unsafe {
                let scales = shared_scales.slice(task * queries, queries);
                attend(problem, task / pieces, pool::share(keys, pieces, task % pieces), &mut scores, out, scales)
            }
        })
    })?;
    let (scales, partials) = (&scales[..], &partials[..]);
    pool::for_ranges(heads * queries, pieces * (value_width + 16), |lines| {
        for (head, query) in lines.map(|line| (line / queries, line % queries)) {
            let first = head * pieces * queries + query;
            // SAFETY: the caller's promise, and no other task has this query.
            unsafe {
                let out = std::slice::from_raw_parts_mut(row::<T>(out_of(head), query), value_width);
                let partials = partials.get(first * value_width..).filter(|_| pieces > 1);
                *problem.log_sum_exp(head / problem.heads, head % problem.heads, query) =
                    join(&scales[first..], partials, [pieces, queries], out);
            }
        }
    });
    Ok(())
}

/// Attends to some `keys` of one of all heads as if there were no others.
///
/// # Safety
/// As for [`run`]; `out` is this task's; and `scores` has a row of these keys for each query.
unsafe fn attend<T: Float>(
    problem: &Problem,
    head: usize,
    keys: Range<usize>,
    scores: &mut [T],
    out: Matrix,
    scales: &mut [Scale<T>],
) -> Result {
    let Problem { queries, width, value_width, .. } = *problem;
    let item = head / problem.heads;
    let head = head % problem.heads;
    let len = keys.len();
    let [k, v] = [problem.k, problem.v].map(|heads| heads.head(item, head / problem.group()).at(keys.start, 0));
    // SAFETY: the caller's promise.
    unsafe {
        let dots = Product::new(
            [queries, width, len],
            problem.q.head(item, head),
            k.transposed(),
            scores.as_mut_ptr(),
            len as isize,
        );
        multiply(&Product { alpha: T::from_f64(problem.params.scale), ..dots })?;
        for (query, scale) in scales.iter_mut().enumerate() {
            let seen = problem.keys_seen_before(query + 1).clamp(keys.start, keys.end) - keys.start;
            let (seen, unseen) = scores[query * len..][..len].split_at_mut(seen);
            *scale = softmax(seen, problem.mask.map(|mask| mask.head(item, head).at(query, keys.start)));
            unseen.fill(T::ZERO);
        }
        let weights = Matrix::new(scores.as_ptr(), len as isize, 1);
        multiply(&Product::new([queries, len, value_width], weights, v, row::<T>(out, 0), out.row_stride))?;
        for (query, _) in scales.iter().enumerate().filter(|(_, scale)| scale[1] == T::ZERO) {
            clear_rows::<T>(out, query..query + 1, value_width);
        }
    }
    Ok(())
}

simd! {
    /// A query's log-sum-exp from the scales of its pieces, which lie `apart`. Their rows of `partials`, if there are
    /// several, are mixed into `out`.
    fn join<T, V>(scales: &[Scale<T>], partials: Option<&[T]>, counts: [usize; 2], out: &mut [T]) -> T {
        let [pieces, apart] = counts;
        let scales = || scales.iter().step_by(apart).take(pieces);
        let peak = scales().fold(V::constant(f64::NEG_INFINITY), |peak, scale| V::splat(scale[0]).max(peak));
        let share = |scale: &Scale<T>| weight(V::splat(scale[0]) - shift_for(peak)) * V::splat(scale[1]);
        let total = scales().fold(V::constant(0.0), |total, scale| total + share(scale));
        if let Some(partials) = partials {
            out.fill(T::ZERO);
            for (piece, scale) in scales().enumerate() {
                let part = &partials[piece * apart * out.len()..][..out.len()];
                let factor = V::select(total.eq(V::constant(0.0)), total, share(scale) / total);
                for at in (0..out.len()).step_by(V::LANES) {
                    V::read(part, at).mul_add(factor, V::read(out, at)).write(out, at);
                }
            }
        }
        let mut log_sum_exp = [T::ZERO];
        (peak + log(total)).write(&mut log_sum_exp, 0);
        log_sum_exp[0]
    }
}

simd! {
    /// Masks a row of scores by the first row of `mask`, turns it into weights, and returns their scale.
    unsafe fn softmax<T, V>(scores: &mut [T], mask: Option<Matrix>) -> Scale<T> {
        let nothing = T::from_f64(f64::NEG_INFINITY);
        if let Some(Matrix { address, dtype, column_stride, .. }) = mask {
            for (score, key) in scores.iter_mut().zip(0..) {
                // SAFETY: the mask has an entry for each score.
                unsafe {
                    if dtype != Dtype::Bool {
                        *score += *address.cast::<T>().offset(key * column_stride);
                    } else if *address.offset(key * column_stride) == 0 {
                        *score = nothing;
                    }
                }
            }
        }
        let nothing = V::splat(nothing);
        let len = scores.len();
        let vectors = || steps(0, len, V::LANES).map(|lanes| lanes.start);
        let peak = V::splat(vectors().fold(nothing, |peak, at| V::read_or(scores, at, nothing).max(peak)).largest());
        let mut totals = V::constant(0.0);
        for at in vectors() {
            let weights = weight(V::read_or(scores, at, nothing) - shift_for(peak));
            weights.write(scores, at);
            totals = totals + weights;
        }
        let total = V::splat(totals.sum());
        let inverse = V::select(total.eq(V::constant(0.0)), total, V::constant(1.0) / total);
        for at in vectors() {
            (V::read(scores, at) * inverse).write(scores, at);
        }
        [peak.largest(), totals.sum()]
    }
}
