//! The backward pass, which makes each block's weights again from the scores and their log-sum-exp.

use std::ops::Range;

use super::block::{
    Block, KEYS, QUERIES, SCORES, Scorer, blocks, clear_rows, padded, readable, row, shift_for, weight, with_areas,
};
use super::{Heads, Problem};
use crate::Result;
use crate::buffer::Scratch;
use crate::gemm::{Ahead, Matrix, pack};
use crate::math::log;
use crate::pool::{self, Shared};
use crate::ranges::steps;
use crate::simd::Float;

/// With fewer heads of keys than this in all, each one's queries are shared out too.
const AMPLE_TASKS: usize = 64;
/// The fewest units in a piece, beside which its own sums cost little.
const FEWEST_UNITS: usize = 8;
/// A log-sum-exp beyond this has lost too many bits of the sum to normalise weights by itself.
const COARSE: f64 = 128.0;

pub(super) struct Gradients {
    pub d_out: Heads,
    pub dq: Heads,
    pub dk: Heads,
    pub dv: Heads,
}

/// What the softmax's derivative needs to know of each query of a block.
#[repr(C, align(64))]
struct Rows<T> {
    shifts: [T; QUERIES],
    /// The part of the log-sum-exp that rounding has dropped from the shift.
    remainders: [T; QUERIES],
    /// `d_out · out`.
    deltas: [T; QUERIES],
    /// If not, one block holds all the keys, and gives the deltas more cheaply than `out` does.
    has_deltas: bool,
}

/// # Safety
/// The arrays hold `T` and have the problem's shapes, and `dq`, `dk` and `dv` are writable.
pub(super) unsafe fn run<T: Float>(problem: &Problem, gradients: &Gradients) -> Result {
    let Problem { keys, key_heads, width, value_width, .. } = *problem;
    let shared_heads = problem.batch * key_heads;
    if shared_heads == 0 {
        return Ok(());
    }
    // A unit is a block of one head's queries. Those that share keys are dealt into pieces, by the shape alone, and
    // each piece after the first sums its `dk` and `dv` apart.
    let per_head = problem.queries.div_ceil(QUERIES);
    let units = problem.group() * per_head;
    let pieces = (AMPLE_TASKS / shared_heads).min(units / FEWEST_UNITS).max((2 / shared_heads).min(units / 2)).max(1);
    let partial_len = keys.saturating_mul(width + value_width);
    let mut partials = Scratch::<T>::new(partial_len.saturating_mul(shared_heads * (pieces - 1)))?;
    let partials = Shared::new(partials.as_mut_ptr());
    let targets = |shared: usize, piece: usize| match piece {
        0 => [gradients.dk, gradients.dv].map(|heads| heads.head(shared / key_heads, shared % key_heads)),
        _ => {
            let dk = partials.get().wrapping_add((shared * (pieces - 1) + piece - 1) * partial_len);
            [Matrix::new(dk, width as isize, 1), Matrix::new(dk.wrapping_add(keys * width), value_width as isize, 1)]
        }
    };
    let (room, value_room) = (padded(width), padded(value_width));
    let panel = value_width * QUERIES;
    let areas = [
        Scorer::<T>::area(problem),
        panel,
        SCORES.max(panel),
        SCORES,
        QUERIES * room,
        QUERIES * value_room,
        KEYS * room,
    ];
    let cost = problem.cost(3 * problem.queries * problem.group() / pieces);
    pool::try_for_ranges(shared_heads * pieces, cost, |tasks| {
        with_areas(areas, |areas| {
            for task in tasks {
                let (shared, piece) = (task / pieces, task % pieces);
                let item = shared / key_heads;
                let first_head = shared % key_heads * problem.group();
                let [dk, dv] = targets(shared, piece);
                let mut written = false;
                // SAFETY: the caller's promise; no other task has these targets or these queries.
                unsafe {
                    // Dealt to and fro, the pieces get equal work under causality.
                    let dealt = |round: usize| {
                        round * pieces + if round.is_multiple_of(2) { piece } else { pieces - 1 - piece }
                    };
                    for unit in (0..).map(dealt).take_while(|&unit| unit < units) {
                        // The last queries come first: they see every key, so they can overwrite the targets.
                        let first = QUERIES * (per_head - 1 - unit / problem.group());
                        let queries = first..problem.queries.min(first + QUERIES);
                        if !written {
                            clear_rows::<T>(dk, problem.keys_seen_before(queries.end)..keys, width);
                            clear_rows::<T>(dv, problem.keys_seen_before(queries.end)..keys, value_width);
                        }
                        let unit = Unit {
                            item,
                            head: first_head + unit % problem.group(),
                            queries,
                            dk,
                            dv,
                            accumulate: written,
                        };
                        unit.run::<T>(problem, gradients, areas);
                        written = true;
                    }
                    if !written {
                        clear_rows::<T>(dk, 0..keys, width);
                        clear_rows::<T>(dv, 0..keys, value_width);
                    }
                }
            }
            Ok(())
        })
    })?;
    if pieces > 1 {
        pool::for_ranges(shared_heads * keys, pieces * (width + value_width), |lines| {
            for (shared, key) in lines.map(|line| (line / keys, line % keys)) {
                for (which, width) in [width, value_width].into_iter().enumerate() {
                    // SAFETY: every piece has this row, and no other task touches it.
                    let line = |piece| unsafe {
                        std::slice::from_raw_parts_mut(row::<T>(targets(shared, piece)[which], key), width)
                    };
                    (1..pieces)
                        .for_each(|piece| line(0).iter_mut().zip(line(piece)).for_each(|(sum, term)| *sum += *term));
                }
            }
        });
    }
    Ok(())
}

/// A block of one head's queries, and where its share of `dk` and `dv` goes.
struct Unit {
    item: usize,
    head: usize,
    queries: Range<usize>,
    dk: Matrix,
    dv: Matrix,
    accumulate: bool,
}

impl Unit {
    /// # Safety
    /// As for [`run`]; the targets and these rows of `dq` are this task's; and the areas are as `run` sizes them.
    unsafe fn run<T: Float>(&self, problem: &Problem, gradients: &Gradients, areas: [*mut T; 7]) {
        let [scorer_area, d_out_panel, weights, slopes, q_spare, d_out_spare, k_spare] = areas;
        let &Self { item, head, .. } = self;
        let &Problem { width, value_width, .. } = problem;
        let (queries, len) = (self.queries.clone(), self.queries.len());
        let [k, v] = [problem.k, problem.v].map(|heads| heads.head(item, head / problem.group()));
        let [q, out, d_out, dq] = [problem.q, problem.out, gradients.d_out, gradients.dq]
            .map(|heads| heads.head(item, head).at(queries.start, 0));
        let mut rows = Rows {
            shifts: [T::ZERO; QUERIES],
            remainders: [T::ZERO; QUERIES],
            deltas: [T::ZERO; QUERIES],
            has_deltas: false,
        };
        // SAFETY: the caller's promise.
        unsafe {
            let scorer = Scorer::new(problem, item, head, queries.clone(), scorer_area);
            let log_sum_exp = std::slice::from_raw_parts(problem.log_sum_exp::<T>(item, head, queries.start), len);
            pack(d_out.transposed(), value_width, len, d_out_panel, QUERIES);
            rows.has_deltas = problem.keys_seen_before(queries.end) > KEYS;
            let delta_terms = if rows.has_deltas { value_width } else { 0 };
            pack(out.transposed(), delta_terms, len, weights, QUERIES);
            if prepare(&mut rows, log_sum_exp, d_out_panel, weights, delta_terms) {
                let mut totals = [T::ZERO; QUERIES];
                for block in blocks(problem, queries.clone()) {
                    scorer.score(&block, weights, &mut Ahead::new());
                    recount(&block, weights, &mut totals, &mut rows);
                }
            }
            let (q, d_out) = (readable(q, len, width, q_spare), readable(d_out, len, value_width, d_out_spare));
            let mut unseeing = len;
            for block in blocks(problem, queries) {
                let [k, v, dk, dv] = [k, v, self.dk, self.dv].map(|matrix| matrix.at(block.keys.start, 0));
                let ahead = &mut Ahead::new();
                if let Some((item, head)) = problem.next_head(item, head).filter(|_| problem.queries <= QUERIES) {
                    ahead.push(gradients.d_out.head(item, head), len, value_width);
                }
                block.fetch_next(problem, item, head, ahead);
                if block.keys.start == 0 {
                    ahead.push(dq, len, width);
                }
                ahead.push(dk, block.keys.len(), width);
                ahead.push(dv, block.keys.len(), value_width);
                scorer.score(&block, weights, ahead);
                block.dot(v, value_width, d_out_panel, T::ONE, slopes, ahead);
                differentiate(&block, &rows, T::from_f64(problem.params.scale), weights, slopes);
                block.sum_over_queries(weights, d_out, value_width, dv, self.accumulate, ahead);
                block.sum_over_queries(slopes, q, width, dk, self.accumulate, ahead);
                block.sum_over_keys(slopes, readable(k, block.keys.len(), width, k_spare), width, dq, ahead);
                unseeing = unseeing.min(block.stairs()[0].first_query);
            }
            clear_rows::<T>(dq, 0..unseeing, width);
        }
    }
}

simd! {
    /// Fills in shifts and deltas from panels of `width` rows, and says whether a shift is too coarse.
    unsafe fn prepare<T, V>(rows: &mut Rows<T>, log_sum_exp: &[T], d_out: *const T, out: *const T, width: usize) -> bool {
        use crate::simd::Mask;
        let mut coarse = false;
        for lanes in steps(0, log_sum_exp.len(), V::LANES) {
            let shift = shift_for(V::read(log_sum_exp, lanes.start));
            let mut delta = V::constant(0.0);
            for at in (0..width).map(|row| row * QUERIES + lanes.start) {
                // SAFETY: the panels' rows are padded to whole vectors.
                delta = unsafe { V::load(d_out.add(at)).mul_add(V::load(out.add(at)), delta) };
            }
            shift.write(&mut rows.shifts, lanes.start);
            delta.write(&mut rows.deltas, lanes.start);
            coarse |= shift.abs().gt(V::constant(COARSE)).any();
        }
        coarse
    }
}

simd! {
    /// Adds the block's weights to `totals`, whose logarithms become the remainders.
    unsafe fn recount<T, V>(block: &Block, scores: *const T, totals: &mut [T; QUERIES], rows: &mut Rows<T>) {
        for (queries, keys) in block.runs() {
            for lanes in steps(queries.start, queries.end, V::LANES) {
                let (shift, mut total) = (V::read(&rows.shifts, lanes.start), V::read(totals, lanes.start));
                for key in 0..keys {
                    // SAFETY: the block has scores for these keys and lanes.
                    total = total + weight(unsafe { V::load(scores.add(key * QUERIES + lanes.start)) } - shift);
                }
                total.write(totals, lanes.start);
                shift_for(log(total)).write(&mut rows.remainders, lanes.start);
            }
        }
    }
}

simd! {
    /// Turns scores into weights, and the weights' gradients in `slopes` into those of the unscaled dot products.
    unsafe fn differentiate<T, V>(block: &Block, rows: &Rows<T>, scale: T, scores: *mut T, slopes: *mut T) {
        for (queries, keys) in block.runs() {
            for lanes in steps(queries.start, queries.end, V::LANES) {
                let (shift, remainder) = (V::read(&rows.shifts, lanes.start), V::read(&rows.remainders, lanes.start));
                let places = (0..keys).map(|key| key * QUERIES + lanes.start);
                let zero = V::constant(0.0);
                let (mut weighted, mut total) = (zero, zero);
                // SAFETY: the block has scores and slopes for these keys and lanes.
                unsafe {
                    for at in places.clone() {
                        let weight = weight(V::load(scores.add(at)) - shift - remainder);
                        weight.store(scores.add(at));
                        weighted = weight.mul_add(V::load(slopes.add(at)), weighted);
                        total = total + weight;
                    }
                    // The shift's rounding keeps the total from 1, and the difference below would magnify that.
                    let mean = weighted / V::select(total.eq(zero), V::constant(1.0), total);
                    let delta = if rows.has_deltas { V::read(&rows.deltas, lanes.start) } else { mean };
                    for at in places {
                        ((V::load(slopes.add(at)) - delta) * V::splat(scale) * V::load(scores.add(at))).store(slopes.add(at));
                    }
                }
            }
        }
    }
}
