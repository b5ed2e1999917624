//! One block of queries against one block of keys: its shape under causality, its scores and its products.

use std::ops::Range;

use super::Problem;
use crate::gemm::{Ahead, Matrix, Product, Strip, lanes, pack, panel_width};
use crate::math::exp2_rough;
use crate::ranges::steps;
use crate::simd::{Float, Vector};
use crate::{Dtype, Result};

/// The most queries in a block, and the stride of its rows of scores.
pub(super) const QUERIES: usize = 64;
/// The most keys in a block.
pub(super) const KEYS: usize = 64;
/// The elements in a block of scores.
pub(super) const SCORES: usize = KEYS * QUERIES;
/// Causality is followed in steps of this many queries, a multiple of every vector's lanes.
pub(super) const STAIR: usize = 16;

/// Keys that the same queries, those from `first_query` on, are the first to see. Positions are within the block.
#[derive(Clone, Default)]
pub(super) struct Stair {
    pub first_query: usize,
    pub keys: Range<usize>,
}

pub(super) struct Block {
    pub queries: Range<usize>,
    pub keys: Range<usize>,
    /// Under causality, the last key that query 0 sees; each later query sees one more.
    diagonal: Option<isize>,
    stairs: [Stair; QUERIES / STAIR],
    stair_count: usize,
}

/// The blocks that `queries` attend to, in order.
#[inline]
pub(super) fn blocks(problem: &Problem, queries: Range<usize>) -> impl Iterator<Item = Block> {
    steps(0, problem.keys_seen_before(queries.end), KEYS).map(move |keys| Block::new(problem, queries.clone(), keys))
}

impl Block {
    fn new(problem: &Problem, queries: Range<usize>, keys: Range<usize>) -> Self {
        let mut stairs = <[Stair; _]>::default();
        let mut stair_count = 0;
        let mut seen = 0;
        for step in steps(queries.start, queries.end, STAIR) {
            let end = problem.keys_seen_before(step.end).clamp(keys.start, keys.end) - keys.start;
            if end > seen {
                stairs[stair_count] = Stair { first_query: step.start - queries.start, keys: seen..end };
                (stair_count, seen) = (stair_count + 1, end);
            }
        }
        let diagonal = (queries.start + problem.keys) as isize - (problem.queries + keys.start) as isize;
        Self { queries, keys, diagonal: problem.params.causal.then_some(diagonal), stairs, stair_count }
    }

    #[inline]
    pub(super) fn stairs(&self) -> &[Stair] {
        &self.stairs[..self.stair_count]
    }

    /// Runs of queries, each with the number of keys for which it has scores.
    #[inline]
    pub(super) fn runs(&self) -> impl Iterator<Item = (Range<usize>, usize)> {
        let ends = self.stairs()[1..].iter().map(|stair| stair.first_query).chain([self.queries.len()]);
        self.stairs().iter().zip(ends).map(|(stair, end)| (stair.first_query..end, stair.keys.end))
    }

    /// Asks for the keys and values that follow this block's: the head's next ones, or else the next head's first.
    pub(super) fn fetch_next(&self, problem: &Problem, item: usize, head: usize, ahead: &mut Ahead) {
        let (next, first) = if self.keys.end < problem.keys_seen_before(self.queries.end) {
            (Some((item, head)), self.keys.end)
        } else {
            (problem.next_head(item, head).filter(|_| problem.queries <= QUERIES), 0)
        };
        let Some((item, head)) = next else { return };
        let shared = head / problem.group();
        let keys = KEYS.min(problem.keys - first);
        ahead.push(problem.v.head(item, shared).at(first, 0), keys, problem.value_width);
        ahead.push(problem.k.head(item, shared).at(first, 0), keys, problem.width);
        if first == 0 {
            ahead.push(problem.q.head(item, head), problem.queries, problem.width);
        }
    }

    /// `scores[key][query] = alpha * keyed[key] · panel[..][query]`, for `keyed` of `width` columns from the block's first key.
    ///
    /// # Safety
    /// `keyed` has the block's keys, `panel` has `width` rows of [`QUERIES`], and `scores` has [`SCORES`] elements.
    pub(super) unsafe fn dot<T: Float>(
        &self,
        keyed: Matrix,
        width: usize,
        panel: *const T,
        alpha: T,
        scores: *mut T,
        ahead: &mut Ahead,
    ) {
        let end = self.queries.len().next_multiple_of(lanes::<T>());
        for Stair { first_query, keys } in self.stairs() {
            let b = Matrix::new(panel.wrapping_add(*first_query), QUERIES as isize, 1);
            let out = scores.wrapping_add(keys.start * QUERIES + first_query);
            let sizes = [keys.len(), width, end - first_query];
            let product = Product::new(sizes, keyed.at(keys.start, 0), b, out, QUERIES as isize);
            // SAFETY: the caller's promise.
            unsafe { in_place(&Product { alpha, ..product }, ahead) };
        }
    }

    /// `out[query] += Σ weights[key][query] * keyed[key]`, overwriting instead in the first block of keys.
    ///
    /// # Safety
    /// `weights` is a block of scores; `keyed` has the block's keys and is [`readable`]; `out` has its queries.
    pub(super) unsafe fn sum_over_keys<T: Float>(
        &self,
        weights: *const T,
        keyed: Matrix,
        width: usize,
        out: Matrix,
        ahead: &mut Ahead,
    ) {
        for (queries, keys) in self.runs() {
            let a = Matrix::new(weights.wrapping_add(queries.start), 1, QUERIES as isize);
            let product = Product::new([queries.len(), keys, width], a, keyed, row(out, queries.start), out.row_stride);
            // SAFETY: the caller's promise.
            unsafe { in_place::<T>(&Product { accumulate: self.keys.start > 0, ..product }, ahead) };
        }
    }

    /// `out[key] += Σ weights[key][query] * queried[query]`, overwriting instead unless `accumulate`.
    ///
    /// # Safety
    /// `weights` is a block of scores; `queried` has the block's queries and is [`readable`]; `out` has its keys.
    pub(super) unsafe fn sum_over_queries<T: Float>(
        &self,
        weights: *const T,
        queried: Matrix,
        width: usize,
        out: Matrix,
        accumulate: bool,
        ahead: &mut Ahead,
    ) {
        for Stair { first_query, keys } in self.stairs() {
            let a = Matrix::new(weights.wrapping_add(keys.start * QUERIES + first_query), QUERIES as isize, 1);
            let sizes = [keys.len(), self.queries.len() - first_query, width];
            let product = Product::new(sizes, a, queried.at(*first_query, 0), row(out, keys.start), out.row_stride);
            // SAFETY: the caller's promise.
            unsafe { in_place::<T>(&Product { accumulate, ..product }, ahead) };
        }
    }
}

#[inline]
pub(super) fn row<T>(matrix: Matrix, index: usize) -> *mut T {
    matrix.at(index, 0).address.cast_mut().cast()
}

/// # Safety
/// The rows are writable.
pub(super) unsafe fn clear_rows<T: Float>(matrix: Matrix, rows: Range<usize>, width: usize) {
    // SAFETY: the caller's promise.
    rows.for_each(|index| unsafe { row::<T>(matrix, index).write_bytes(0, width) });
}

/// Computes a product without a bias whose `b` is [`readable`].
///
/// # Safety
/// As for [`Strip::run`].
#[inline(always)]
unsafe fn in_place<T: Float>(product: &Product<T>, ahead: &mut Ahead) {
    for columns in steps(0, product.n, panel_width::<T>()) {
        // SAFETY: the caller's promise.
        unsafe { Strip::of(&product.part(0..product.m, columns)).run_with(ahead, None) };
    }
}

/// `source` if tiles can read its rows as whole vectors, else a copy in `spare`.
///
/// # Safety
/// `source` has that size, and `spare` has room for it in rows of [`padded`] length.
#[inline]
pub(super) unsafe fn readable<T: Float>(source: Matrix, rows: usize, width: usize, spare: *mut T) -> Matrix {
    if source.dtype == T::DTYPE && source.column_stride == 1 && width & (lanes::<T>() - 1) == 0 {
        return source;
    }
    // SAFETY: the caller's promise.
    unsafe { pack(source, rows, width, spare, padded(width)) };
    Matrix::new(spare, padded(width) as isize, 1)
}

#[inline]
pub(super) fn padded(width: usize) -> usize {
    width.next_multiple_of(STAIR)
}

/// Splits scratch space into parts of the given lengths, each a multiple of [`STAIR`], and hands them to `work`.
#[inline]
pub(super) fn with_areas<T: Float, const N: usize>(
    lens: [usize; N],
    work: impl FnOnce([*mut T; N]) -> Result,
) -> Result {
    let mut scratch = crate::buffer::Scratch::<T>::new(lens.iter().fold(0, |sum, &len| len.saturating_add(sum)))?;
    let mut next = scratch.as_mut_ptr();
    work(lens.map(|len| {
        let area = next;
        next = next.wrapping_add(len);
        area
    }))
}

/// What turns a block into scores: one head's keys and mask, and its queries packed as a panel.
pub(super) struct Scorer<'a, T> {
    problem: &'a Problem,
    k: Matrix,
    mask: Option<Matrix>,
    panel: *const T,
    spare: *mut T,
}

impl<'a, T: Float> Scorer<'a, T> {
    /// The scratch space that [`Self::new`] needs.
    pub(super) fn area(problem: &Problem) -> usize {
        let for_mask = if problem.mask.is_some() { 2 * SCORES } else { 0 };
        let for_keys = if problem.k.dtype() == T::DTYPE { 0 } else { KEYS * padded(problem.width) };
        problem.width * QUERIES + for_mask.max(for_keys)
    }

    /// # Safety
    /// The problem has those queries, and [`Self::area`] elements at `area` are this scorer's while it lives.
    pub(super) unsafe fn new(
        problem: &'a Problem,
        item: usize,
        head: usize,
        queries: Range<usize>,
        area: *mut T,
    ) -> Self {
        let q = problem.q.head(item, head).at(queries.start, 0);
        // SAFETY: the caller's promise.
        unsafe { pack(q.transposed(), problem.width, queries.len(), area, QUERIES) };
        let k = problem.k.head(item, head / problem.group());
        let mask = problem.mask.map(|mask| mask.head(item, head));
        Self { problem, k, mask, panel: area, spare: area.wrapping_add(problem.width * QUERIES) }
    }

    /// Writes the block's scores, with -∞ for the pairs that do not attend.
    ///
    /// # Safety
    /// The block has this scorer's queries, and `scores` has [`SCORES`] elements.
    pub(super) unsafe fn score(&self, block: &Block, scores: *mut T, ahead: &mut Ahead) {
        let scale = T::from_f64(self.problem.params.scale);
        // SAFETY: the caller's promise; `spare` has room for the widened keys, and with a mask for two blocks.
        unsafe {
            let mut keys = self.k.at(block.keys.start, 0);
            if keys.dtype != T::DTYPE {
                keys = readable(keys, block.keys.len(), self.problem.width, self.spare);
            }
            block.dot(keys, self.problem.width, self.panel, scale, scores, ahead);
            if let Some(mask) = self.mask {
                apply_mask(block, mask.at(block.queries.start, block.keys.start), self.spare, scores);
            }
            if let Some(diagonal) = block.diagonal.filter(|&diagonal| diagonal + 1 < block.keys.len() as isize) {
                hide_future(block, diagonal, scores);
            }
        }
    }
}

simd! {
    /// `mask` starts at the block's first query and key, and `spare` has room for two blocks of scores.
    unsafe fn apply_mask<T, V>(block: &Block, mask: Matrix, spare: *mut T, scores: *mut T) {
        let (selects, shared) = (mask.dtype == Dtype::Bool, mask.row_stride == 0);
        let (rows, keys) = (if shared { 1 } else { block.queries.len() }, block.keys.len());
        // SAFETY: the caller's promise.
        unsafe {
            let mut mask = mask;
            if selects {
                let numbers = spare.add(SCORES);
                for query in 0..rows {
                    let from = row::<u8>(mask, query);
                    let to = std::slice::from_raw_parts_mut(numbers.add(query * KEYS), keys);
                    let number = |truth: u8| if truth == 0 { T::ZERO } else { T::ONE };
                    if mask.column_stride == 1 {
                        to.iter_mut().zip(std::slice::from_raw_parts(from, keys)).for_each(|(to, &from)| *to = number(from));
                    } else {
                        to.iter_mut().zip(0..).for_each(|(to, key)| *to = number(*from.offset(key * mask.column_stride)));
                    }
                }
                mask = Matrix::new(numbers, KEYS as isize, 1);
            }
            if !shared {
                pack(mask.transposed(), keys, rows, spare, QUERIES);
            }
            for (queries, keys) in block.runs() {
                for lanes in steps(queries.start, queries.end, V::LANES) {
                    for key in 0..keys {
                        let at = key * QUERIES + lanes.start;
                        let entry = if shared {
                            V::splat(*mask.address.cast::<T>().offset(key as isize * mask.column_stride))
                        } else {
                            V::load(spare.add(at))
                        };
                        let score = V::load(scores.add(at));
                        let hidden = entry.eq(V::constant(0.0));
                        let masked = if selects { V::select(hidden, V::constant(f64::NEG_INFINITY), score) } else { score + entry };
                        masked.store(scores.add(at));
                    }
                }
            }
        }
    }
}

simd! {
    unsafe fn hide_future<T, V>(block: &Block, diagonal: isize, scores: *mut T) {
        for (queries, keys) in block.runs() {
            for lanes in steps(queries.start, queries.end, V::LANES) {
                let last_seen = diagonal + lanes.start as isize;
                for key in (last_seen + 1).max(0) as usize..keys {
                    let too_early = V::first_lanes((key as isize - last_seen) as usize);
                    // SAFETY: the block has scores for these keys and lanes.
                    unsafe {
                        let at = scores.add(key * QUERIES + lanes.start);
                        V::select(too_early, V::constant(f64::NEG_INFINITY), V::load(at)).store(at);
                    }
                }
            }
        }
    }
}

/// What to take from scores before `exp`, given their peak: nothing if all are -∞, so that they give 0, not NaN.
#[inline(always)]
pub(super) fn shift_for<V: Vector>(peak: V) -> V {
    V::select(peak.eq(V::constant(f64::NEG_INFINITY)), V::constant(0.0), peak)
}

/// `exp` of a score less its shift. Weights too small to matter become 0, as subnormal ones would slow the products.
#[inline(always)]
pub(super) fn weight<V: Vector>(shifted: V) -> V {
    let floor = V::constant(if V::DOUBLE { -600.0 } else { -60.0 });
    V::select(shifted.lt(floor), V::constant(0.0), exp2_rough(floor.max(shifted) * std::f64::consts::LOG2_E))
}
