//! Cross-entropy against a probability for each class.

use super::{CrossEntropyOptions, Reduce};
use crate::{Result, Tensor};

/// Whether `target` has a probability for each of the `logits`.
pub(super) fn are_given(logits: &Tensor, target: &Tensor) -> bool {
    target.dtype().is_float() && target.sizes() == logits.sizes()
}

#[track_caller]
pub(super) fn cross_entropy(
    op: &'static str,
    logits: &Tensor,
    target: &Tensor,
    reduce: Reduce,
    options: CrossEntropyOptions,
) -> Result<Tensor> {
    logits.row_width(op)?;
    logits.expect_same_dtype(op, target)?;
    let shape = logits.sizes();
    let smoothing = options.label_smoothing;
    ensure!(options.ignore_index.is_none(), Domain, op, "{shape:?}: probabilities have no index to ignore");
    let mut target = target.widened()?;
    if smoothing != 0.0 {
        let even = smoothing / crate::ir::fixed_length(logits.lengths()[logits.rank() - 1]) as f64;
        target = target.mul_scalar(1.0 - smoothing)?.add_scalar(even)?;
    }
    let logs = logits.widened()?.log_softmax(-1)?;
    // A class that is ruled out, and is given no probability, costs nothing.
    let logs = logs.mask_fill(&logs.is_inf()?.and(&target.eq_scalar(0.0)?)?, 0.0)?;
    let losses = logs.mul(&target)?.sum(Some(&[-1]), false)?.neg()?;
    match reduce {
        Reduce::Mean => losses.mean(None, false)?,
        Reduce::Sum => losses.sum(None, false)?,
        Reduce::None => losses,
    }
    .cast(logits.dtype())
}
