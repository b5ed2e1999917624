//! The forward pass, with a softmax that is corrected as each block of keys arrives.

use std::ops::Range;

use super::block::{
    Block, KEYS, QUERIES, SCORES, Scorer, blocks, padded, readable, row, shift_for, weight, with_areas,
};
use super::{Problem, few_queries};
use crate::gemm::{Ahead, Matrix};
use crate::math::log;
use crate::ranges::steps;
use crate::simd::Float;
use crate::{Result, pool};

/// The running softmax of a block of queries.
#[repr(C, align(64))]
struct Running<T> {
    peaks: [T; QUERIES],
    /// Sums of weights relative to the peaks.
    totals: [T; QUERIES],
}

/// # Safety
/// The problem's arrays hold `T`, and its outputs are writable.
pub(super) unsafe fn run<T: Float>(mut problem: Problem) -> Result {
    if problem.batch == 0 || problem.heads == 0 || problem.queries == 0 {
        return Ok(());
    }
    problem.stack_shared_heads();
    let problem = &problem;
    if problem.queries <= few_queries::MOST {
        // SAFETY: the caller's promise.
        return unsafe { few_queries::run::<T>(problem) };
    }
    let per_head = problem.queries.div_ceil(QUERIES);
    let value_room = padded(problem.value_width);
    let cost = problem.cost(problem.queries.min(QUERIES));
    pool::try_for_ranges(problem.batch * problem.heads * per_head, cost, |units| {
        with_areas([Scorer::<T>::area(problem), SCORES, QUERIES * value_room, KEYS * value_room], |areas| {
            for unit in units {
                let (head, turn) = (unit / per_head, unit % per_head);
                // Early and late blocks alternate, so that under causality equal shares are equal work.
                let first = QUERIES * if turn % 2 == 0 { turn / 2 } else { per_head - 1 - turn / 2 };
                let queries = first..problem.queries.min(first + QUERIES);
                // SAFETY: the caller's promise, and no other unit has these queries.
                unsafe { attend::<T>(problem, head / problem.heads, head % problem.heads, queries, areas) };
            }
            Ok(())
        })
    })
}

/// # Safety
/// As for [`run`]; these queries' results are this task's; and the areas have the sizes that `run` gives them.
unsafe fn attend<T: Float>(problem: &Problem, item: usize, head: usize, queries: Range<usize>, areas: [*mut T; 4]) {
    let [scorer_area, scores, sums, spare] = areas;
    let width = problem.value_width;
    let v = problem.v.head(item, head / problem.group());
    let sums = Matrix::new(sums, padded(width) as isize, 1);
    let out = problem.out.head(item, head).at(queries.start, 0);
    let mut running = Running { peaks: [T::from_f64(f64::NEG_INFINITY); QUERIES], totals: [T::ZERO; QUERIES] };
    // SAFETY: the caller's promise.
    unsafe {
        let scorer = Scorer::new(problem, item, head, queries.clone(), scorer_area);
        for block in blocks(problem, queries.clone()) {
            let ahead = &mut Ahead::new();
            scorer.score(&block, scores, ahead);
            weigh(&block, scores, &mut running, sums, width);
            block.sum_over_keys(
                scores,
                readable(v.at(block.keys.start, 0), block.keys.len(), width, spare),
                width,
                sums,
                ahead,
            );
        }
        let log_sum_exp = std::slice::from_raw_parts_mut(problem.log_sum_exp(item, head, queries.start), queries.len());
        normalise(&mut running, sums, width, out, log_sum_exp);
    }
}

simd! {
    /// Turns scores into weights relative to the new peaks, and brings the earlier `sums` of values to those peaks.
    unsafe fn weigh<T, V>(block: &Block, scores: *mut T, running: &mut Running<T>, sums: Matrix, width: usize) {
        let mut corrections = [T::ONE; QUERIES];
        for (queries, keys) in block.runs() {
            for lanes in steps(queries.start, queries.end, V::LANES) {
                let at = lanes.start;
                let earlier = V::read(&running.peaks, lanes.start);
                // SAFETY: the block has scores for these keys and lanes.
                unsafe {
                    let score = |key: usize| scores.add(key * QUERIES + at);
                    let mut peaks = [earlier; 4];
                    for four in 0..keys / 4 {
                        for (step, peak) in peaks.iter_mut().enumerate() {
                            *peak = V::load(score(4 * four + step)).max(*peak);
                        }
                    }
                    (keys & !3..keys).for_each(|key| peaks[0] = V::load(score(key)).max(peaks[0]));
                    let peak = peaks[0].max(peaks[1]).max(peaks[2].max(peaks[3]));
                    let shift = shift_for(peak);
                    let mut total = V::constant(0.0);
                    for key in 0..keys {
                        let weight = weight(V::load(score(key)) - shift);
                        weight.store(score(key));
                        total = total + weight;
                    }
                    let correction = weight(earlier - shift);
                    V::read(&running.totals, at).mul_add(correction, total).write(&mut running.totals, at);
                    peak.write(&mut running.peaks, at);
                    correction.write(&mut corrections, at);
                }
            }
        }
        if block.keys.start > 0 {
            for (query, &correction) in corrections[..block.queries.len()].iter().enumerate() {
                for columns in steps(0, width, V::LANES) {
                    // SAFETY: `sums` has a padded row for each query.
                    unsafe {
                        let at = row::<T>(sums, query).add(columns.start);
                        (V::load(at) * V::splat(correction)).store(at);
                    }
                }
            }
        }
    }
}

simd! {
    unsafe fn normalise<T, V>(running: &mut Running<T>, sums: Matrix, width: usize, out: Matrix, log_sum_exp: &mut [T]) {
        let mut inverses = [T::ZERO; QUERIES];
        for lanes in steps(0, log_sum_exp.len(), V::LANES) {
            let total = V::read(&running.totals, lanes.start);
            (V::read(&running.peaks, lanes.start) + log(total)).write(log_sum_exp, lanes.start);
            (V::constant(1.0) / total).write(&mut inverses, lanes.start);
        }
        for (query, &inverse) in inverses[..log_sum_exp.len()].iter().enumerate() {
            // SAFETY: `sums` has a padded row for each query, and `out` has a row of `width`.
            unsafe {
                let from = row::<T>(sums, query);
                let to = std::slice::from_raw_parts_mut(row::<T>(out, query), width);
                if running.totals[query] == T::ZERO {
                    to.fill(T::ZERO);
                    continue;
                }
                for columns in steps(0, width, V::LANES) {
                    (V::load(from.add(columns.start)) * V::splat(inverse)).write(to, columns.start);
                }
            }
        }
    }
}
