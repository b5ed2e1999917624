//! Attention to rows of a cache, each of its own length.

use super::{Params, Problem, forward};
use crate::{ArrayMut, ArrayRef, Dtype, Error, Layout, Result, pool};

/// The keys and values that a batch of queries attends to.
#[derive(Clone, Copy)]
pub struct Cached<'a> {
    /// `[rows, Hk, capacity, D]`.
    pub keys: ArrayRef<'a>,
    /// Likewise.
    pub values: ArrayRef<'a>,
    /// The row of each item of the batch.
    pub rows: &'a [i64],
    /// How many keys each item has. Its last query is at the last of them.
    pub lengths: &'a [i64],
    /// A query sees only keys that are fewer than this many positions from it.
    pub window: Option<usize>,
}

/// [`forward()`](super::forward()) for each item of the batch on its own keys, so that its result does not depend on the
/// other items. A row or a length that the cache does not have is an error.
pub fn forward_cached(q: ArrayRef, cached: Cached, params: Params, out: ArrayMut, log_sum_exp: ArrayMut) -> Result {
    let (batch, room) = (q.shape()[0], cached.keys.shape());
    assert!([cached.rows.len(), cached.lengths.len()] == [batch; 2], "each item needs a row and a length");
    for (indices, len) in [(cached.rows, room[0]), (cached.lengths, room[2] + 1)] {
        if let Some(&index) = indices.iter().find(|&&index| !(0..len as i64).contains(&index)) {
            return Err(Error::Index { index, len });
        }
    }
    let results = [out.view(), log_sum_exp.view()];
    // SAFETY: the results are borrowed exclusively, and each item is given to one call.
    let attend = |item: usize| unsafe { attend_item(q, cached, params, results, item) };
    // Within a task, an item's own tasks run one after another.
    if batch >= 2 * pool::threads() { pool::try_run(batch, attend) } else { (0..batch).try_for_each(attend) }
}

/// # Safety
/// This item's part of the `results` is writable, and the caller's alone.
unsafe fn attend_item(q: ArrayRef, cached: Cached, params: Params, results: [ArrayRef; 2], item: usize) -> Result {
    let (heads, queries) = (q.shape()[1], q.shape()[2]);
    let (row, length) = (cached.rows[item] as usize, cached.lengths[item] as usize);
    let window = cached.window.unwrap_or(usize::MAX);
    let keys = length.min(window.saturating_add(queries - 1));
    let [k, v] = [cached.keys, cached.values].map(|x| x.layout().slice(0, row, 1, 1).slice(2, length - keys, keys, 1));
    let [own_q, out, log_sum_exp] = [q, results[0], results[1]].map(|x| x.layout().slice(0, item, 1, 1));

    // Whether a key is seen depends only on its distance, so each query's row of the mask is the last one, shifted.
    let has_mask = keys > window || (!params.causal && queries > window);
    let distances = if has_mask { 0..keys + queries - 1 } else { 0..0 };
    let band: Vec<u8> = distances.map(|place| u8::from((place + 1).abs_diff(keys) < window)).collect();
    let shifted = Layout::strided(&[1, heads, queries, keys], &[0, 0, -1, 1], queries - 1).filter(|_| has_mask);
    let mask = shifted.as_ref().map(|layout| ArrayRef::new(&band, Dtype::Bool, layout));

    let (k, v) = (cached.keys.with_layout(&k), cached.values.with_layout(&v));
    let (out, log_sum_exp) = (results[0].with_layout(&out), results[1].with_layout(&log_sum_exp));
    let problem = Problem::new(q.with_layout(&own_q), k, v, mask, params, out, log_sum_exp);
    assert!(problem.out.has_whole_rows(), "the output's rows have gaps");
    // SAFETY: the problem's shapes are checked, and the caller vouches for its outputs.
    unsafe { if q.dtype() == Dtype::F32 { forward::run::<f32>(problem) } else { forward::run::<f64>(problem) } }
}
