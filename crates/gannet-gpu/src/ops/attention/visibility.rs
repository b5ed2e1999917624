//! Which keys each query sees, and so which lines a group has to sweep.

use std::ops::Range;

use gannet_kernels::Dtype;

use super::{Problem, minus_infinity};
use crate::ir::{self, Buffer, Value};

/// One matrix of queries and its keys, as a group that owns some lines of either meets them.
pub(super) struct Visibility {
    /// The matrix of keys and of values.
    pub(super) key_batch: Value,
    /// The other lines that the group's can meet, within its part of them.
    pub(super) swept: Range<Value>,
    /// How many keys are in use, and how many queries each head has.
    keys: Value,
    queries: Value,
    /// The query heads that share a key head.
    sharing: Value,
    /// A query sees a key if `key + causal_offset <= query + keys`.
    causal_offset: Value,
    /// The window, if it can hide a key.
    window: Option<Value>,
}

impl Visibility {
    /// For a group that has the lines `own` of the matrix `batch`, which are keys if it `owns_keys`.
    pub(super) fn new(problem: &Problem, owns_keys: bool, batch: Value, own: Range<Value>, part: Range<Value>) -> Self {
        let (count, capacity) = (problem.q.shape()[2], problem.k.shape()[2]);
        let window = problem.cached.and_then(|cached| cached.window).filter(|&window| window < capacity.max(count));
        let [queries, sharing, capacity] = [count, problem.sharing(), capacity].map(ir::size);
        let (keys, key_batch) = problem.cached.map_or((capacity, batch), |cached| {
            let key_heads = ir::size(problem.k.shape()[1]);
            let of_item = |numbers| Buffer::new(numbers).load(batch / key_heads).to(ir::Type::U32);
            let row = of_item(cached.rows).min(ir::size(problem.k.shape()[0] - 1));
            (of_item(cached.lengths).min(capacity), row * key_heads + batch % key_heads)
        });
        let causal_offset = ir::size(if problem.params.causal { count } else { 0 });
        let window = window.map(ir::size);
        let saturating_sub = |a: Value, b: Value| a.max(b) - b;
        let visible = if owns_keys {
            saturating_sub(own.start + causal_offset, keys) * sharing..queries * sharing
        } else {
            let first =
                window.map_or(0.into(), |window| saturating_sub(own.start / sharing + keys + 1, queries + window));
            first..saturating_sub((own.end - 1) / sharing + keys + 1, causal_offset).min(keys)
        };
        let swept = part.start.max(visible.start)..part.end.min(visible.end);
        Self { key_batch, swept, keys, queries, sharing, causal_offset, window }
    }

    /// What [`Self::sees`] needs to know of the query in `row`.
    pub(super) fn horizon(&self, row: Value) -> Value {
        row / self.sharing + self.keys
    }

    /// Whether neither causality nor the window hides `key` from a query.
    pub(super) fn sees(&self, horizon: Value, key: Value) -> Value {
        let is_near = self.window.map_or(true.into(), |window| {
            (key + self.queries + window).gt(horizon) & (key + self.queries).lt(horizon + window)
        });
        (key + self.causal_offset).le(horizon) & is_near
    }

    /// Whether it is sure that the queries from `first_row` on see all keys up to `last_key`.
    pub(super) fn sees_all(&self, first_row: Value, last_key: Value) -> Value {
        if self.window.is_some() { false.into() } else { self.sees(self.horizon(first_row), last_key) }
    }
}

/// `score` under its element of a mask of some dtype, or -∞ if that hides it or it is not `seen`.
pub(super) fn masked(score: Value, seen: Value, mask: Option<(Dtype, Value)>) -> Value {
    let (seen, score) = match mask {
        Some((Dtype::Bool, attends)) => (seen & attends.ne(0), score),
        Some((_, added)) => (seen, score.pin() + added),
        None => (seen, score),
    };
    seen.select(score, minus_infinity(score.ty))
}
