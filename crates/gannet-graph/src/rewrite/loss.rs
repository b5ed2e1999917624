//! A cross-entropy of so many logits, straight from a linear layer, that they are better not stored.

use gannet_core::ops::elementwise::Map;
use gannet_core::ops::fused::{ClassLoss, loss_in_chunks};
use gannet_core::ops::{MatMul, View};
use gannet_core::{Dtype, Tensor};

use super::{Expr, Fused};

/// What `logits` is a reshaped or widened form of, with the same rows.
fn original(logits: &Tensor) -> Option<Tensor> {
    let expr = Expr::of(logits);
    let is_widening = |(map, inputs): &(Map, Vec<Tensor>)| {
        map.is_cast() && inputs.len() == 1 && (inputs[0].dtype(), map.dtype) == (Dtype::BF16, Dtype::F32)
    };
    let mut inputs = match expr.made_by() {
        Some((View::Reshape(_), inputs)) => inputs,
        _ => expr.made_by().filter(is_widening)?.1,
    };
    let source = inputs.swap_remove(0);
    (source.shape().last() == logits.shape().last()).then_some(source)
}

pub(super) fn fuse(expr: &Expr) -> Option<Fused> {
    let (loss, inputs) = expr.made_by::<ClassLoss>().filter(|_| expr.tensor().is_some_and(|loss| loss.rank() == 0))?;
    let [logits, targets] = &inputs[..] else { return None };
    let product = std::iter::successors(Some(logits.clone()), original).last()?;
    let (MatMul, operands) = Expr::of(&product).made_by()?;
    let (x, weight) = (&operands[0], &operands[1]);
    if weight.rank() != 2 || x.dtype() != weight.dtype() {
        return None;
    }
    let result = loss_in_chunks(loss, [x, weight, targets], operands.get(2)).ok()??;
    Some(Fused { result, operands })
}
