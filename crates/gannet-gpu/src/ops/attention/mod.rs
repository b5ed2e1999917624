//! Scaled dot-product attention that never stores its scores.
//!
//! A group owns a block of lines, and sweeps over the blocks that they meet: it makes a square of scores in registers,
//! turns them into weights, and adds their product with a third operand to its sums. The heads that share keys count
//! as further queries of one head. Each gradient has a sweep of its own, so that no two groups add to one element.

mod backward;
mod forward;
mod reserve;
mod sweep;
mod tensor;
mod visibility;

pub use backward::backward;
pub use forward::forward;
use gannet_kernels::Dtype;
use gannet_kernels::attention::Params;
use gannet_kernels::map::compute_type;
pub use reserve::reserve;

use super::gemm::{Digit, Matrices};
use crate::Array;
use crate::ir::{Type, Value};

/// The inputs of attention, shaped as for the CPU's kernel. None is empty. They are `F64`, or `F32` and half floats.
#[derive(Clone, Copy)]
pub struct Problem {
    /// The queries.
    pub q: Array,
    /// The keys.
    pub k: Array,
    /// The values.
    pub v: Array,
    /// `Bool`, where true attends, or added to the scores.
    pub mask: Option<Array>,
    /// Which keys each item attends to, if they are those of a cache. The backward pass takes none.
    pub cached: Option<Cached>,
    /// How scores are made.
    pub params: Params,
    /// A half float that holds the queries, keys and values, and to which the other factors may be rounded.
    pub halves: Option<Dtype>,
}

/// The part of a cache that each item of a batch attends to. Its keys and values may be half floats.
#[derive(Clone, Copy)]
pub struct Cached {
    /// An `I64` for each item: its row.
    pub rows: Array,
    /// Likewise: how many keys of that row are in use.
    pub lengths: Array,
    /// A query sees only keys that are fewer than this many positions from it.
    pub window: Option<usize>,
}

impl Problem {
    /// Attention of the queries, keys, values and, if there is one, the mask in `inputs`.
    pub fn new(inputs: &[Array], params: Params, halves: Option<Dtype>) -> Self {
        Self { q: inputs[0], k: inputs[1], v: inputs[2], mask: inputs.get(3).copied(), cached: None, params, halves }
    }

    fn ty(&self) -> Type {
        Type::of(self.q.dtype)
    }

    /// The dtype of sums and results.
    fn dtype(&self) -> Dtype {
        compute_type([self.q.dtype])
    }

    /// The query heads that share a key head.
    fn sharing(&self) -> usize {
        self.q.shape()[1] / self.k.shape()[1]
    }

    /// An array with the queries' first three axes, as a matrix for each key head. A row is a query in one head.
    fn by_query(&self, array: Array) -> Matrices {
        let (axes, sharing): (Vec<_>, _) = (array.layout.axes().map(Digit::plain).collect(), self.sharing());
        let key_head = Digit::plain((axes[1].len / sharing, axes[1].stride * sharing as isize));
        Matrices::new(array, 0, [&[axes[0], key_head], &[axes[2], Digit { len: sharing, ..axes[1] }], &axes[3..]], None)
    }
}

/// The number of parts of a sweep over so many `lines`, which is at most `wanted`, and the lines in each: whole blocks.
fn split_sweep(lines: usize, block: usize, wanted: usize) -> (usize, usize) {
    const MOST_PARTS: usize = 256;
    const FEWEST_BLOCKS_IN_PART: usize = 2;
    let parts = wanted.min(lines / (FEWEST_BLOCKS_IN_PART * block)).clamp(1, MOST_PARTS);
    let span = lines.div_ceil(parts).next_multiple_of(block);
    (lines.div_ceil(span), span)
}

fn minus_infinity(ty: Type) -> Value {
    Value::constant(f64::NEG_INFINITY, ty)
}

/// The larger, where `b` is not NaN. Infinities are safe, unlike in [`Value::max`].
fn larger(a: Value, b: Value) -> Value {
    a.gt(b).select(a, b)
}

/// What to subtract from scores that are at most `top`, which is -∞ for a query with nothing to attend to.
fn level(top: Value) -> Value {
    top.eq(f64::NEG_INFINITY).select(Value::constant(0.0, top.ty), top)
}

/// `exp(score - level)`, which is at most about 1.
fn weight(score: Value, level: Value) -> Value {
    let (below, least) = (score - level, if score.ty == Type::F32 { -87.0 } else { -708.0 });
    let counts = below.ge(least);
    let zero = Value::constant(0.0, score.ty);
    counts.select((below * std::f64::consts::LOG2_E).quick_exp2(), below.is_nan().select(below, zero))
}
