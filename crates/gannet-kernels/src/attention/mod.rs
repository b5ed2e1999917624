//! Scaled dot-product attention that never stores its scores.
//!
//! A block of queries meets one block of keys at a time. The block's scores are held transposed, with a row per key
//! and a lane per query, so that the softmax needs no sum across lanes and the keys need no packing.

mod backward;
mod block;
mod cached;
mod few_queries;
mod forward;
mod problem;

pub use cached::{Cached, forward_cached};
use problem::{Heads, Problem};

use crate::{ArrayMut, ArrayRef, Dtype, Result};

/// How scores are made.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Params {
    /// Whether a query attends only to keys up to its own position, the last query being at the last key.
    pub causal: bool,
    /// The factor on each dot product.
    pub scale: f64,
}

/// `out = softmax(scale * q @ kᵀ + mask) @ v`, in `F32` or `F64`.
///
/// `q` is `[B, H, Lq, D]`, `k` is `[B, Hk, Lk, D]` and `v` is `[B, Hk, Lk, Dv]`, at any strides; `H / Hk` neighbouring
/// heads share their keys and values, which may be half floats beside `F32`. `mask` is `[B, H, Lq, Lk]`, either `Bool` (true attends) or added. `out` is
/// `[B, H, Lq, Dv]` with a last stride of 1, and `log_sum_exp` is contiguous `[B, H, Lq]`. A query with nothing to attend
/// to gets zeros, and a `log_sum_exp` of -∞. Panics if the shapes or dtypes do not fit.
pub fn forward(
    q: ArrayRef,
    k: ArrayRef,
    v: ArrayRef,
    mask: Option<ArrayRef>,
    params: Params,
    out: ArrayMut,
    log_sum_exp: ArrayMut,
) -> Result {
    let problem = Problem::new(q, k, v, mask, params, out.view(), log_sum_exp.view());
    assert!(problem.out.has_whole_rows(), "the output's rows have gaps");
    // SAFETY: the problem's shapes are checked, and its outputs are borrowed exclusively.
    unsafe { if q.dtype() == Dtype::F32 { forward::run::<f32>(problem) } else { forward::run::<f64>(problem) } }
}

/// The gradients of [`forward`], given its results and the gradient `d_out` of `out`, which may have any strides.
///
/// `dq`, `dk` and `dv` have the shapes of `q`, `k` and `v` and a last stride of 1, and are overwritten.
#[allow(clippy::too_many_arguments)]
pub fn backward(
    q: ArrayRef,
    k: ArrayRef,
    v: ArrayRef,
    mask: Option<ArrayRef>,
    params: Params,
    out: ArrayRef,
    log_sum_exp: ArrayRef,
    d_out: ArrayRef,
    dq: ArrayMut,
    dk: ArrayMut,
    dv: ArrayMut,
) -> Result {
    let problem = Problem::new(q, k, v, mask, params, out, log_sum_exp);
    assert!([k.dtype(), v.dtype()] == [q.dtype(); 2], "the backward pass widens nothing");
    let [d_out, dq, dk, dv] =
        [(d_out, out), (dq.view(), q), (dk.view(), k), (dv.view(), v)].map(|(gradient, value)| {
            assert!(gradient.shape() == value.shape() && gradient.dtype() == value.dtype(), "a gradient does not fit");
            Heads::new(gradient)
        });
    assert!([dq, dk, dv].iter().all(Heads::has_whole_rows), "a gradient's rows have gaps");
    let gradients = backward::Gradients { d_out, dq, dk, dv };
    // SAFETY: the shapes are checked, and `dq`, `dk` and `dv` are borrowed exclusively.
    unsafe {
        match q.dtype() {
            Dtype::F32 => backward::run::<f32>(&problem, &gradients),
            _ => backward::run::<f64>(&problem, &gradients),
        }
    }
}

#[cfg(test)]
mod tests;
