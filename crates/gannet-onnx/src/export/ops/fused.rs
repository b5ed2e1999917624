//! Norms and attention, in forms that gannet and other runtimes fuse again.

use gannet_core::ir::base::Length;
use gannet_core::ir::{self, fixed_length};
use gannet_core::ops::View;
use gannet_core::ops::fused::{Attention, Norm};
use gannet_core::{Dtype, Result, Tensor};

use super::lengths;
use crate::export::draft::{Value, float, int};
use crate::export::recorder::Recorder;

pub(super) fn layer_norm(to: &Recorder, norm: &Norm, x: &[Tensor]) -> Result<Value> {
    let mut inputs = to.values(x)?;
    if !norm.gain {
        inputs.insert(1, to.expand(to.number(1.0, x[0].dtype()), &lengths(&x[0])[x[0].rank() - 1..])?);
    }
    Ok(to.node_with("LayerNormalization", &inputs, &[float("epsilon", norm.params.eps as f32)]))
}

pub(super) fn rms_norm(to: &Recorder, norm: &Norm, inputs: &[Tensor]) -> Result<Value> {
    let x = to.value(&inputs[0])?;
    let mean = to.node("ReduceMean", &[to.node("Mul", &[x, x]), to.ints(&[-1])]);
    let root = to.node("Sqrt", &[to.node("Add", &[mean, to.number(norm.params.eps, x.dtype)])]);
    let mut affine = [("Mul", norm.gain), ("Add", norm.bias)].into_iter().filter(|step| step.1).zip(&inputs[1..]);
    affine.try_fold(to.node("Div", &[x, root]), |y, ((op, _), operand)| Ok(to.node(op, &[y, to.value(operand)?])))
}

/// The result, and each query's log-sum-exp.
pub(super) fn attention(to: &Recorder, Attention { params, .. }: &Attention, x: &[Tensor]) -> Result<Vec<Value>> {
    let dtype = x[0].dtype();
    let group_size = fixed_length(lengths(&x[0])[1] / lengths(&x[1])[1]);
    let keys = x[1].repeat_interleave(1, group_size)?.t()?;
    let values = x[2].repeat_interleave(1, group_size)?;
    let products = to.node("MatMul", &[to.value(&x[0])?, to.value(&keys)?]);
    let mut scores = to.node("Mul", &[products, to.number(params.scale, dtype)]);
    let zero = to.number(0.0, dtype);
    let hidden = to.number(f64::NEG_INFINITY, dtype);
    let last = to.ints(&[-1]);

    let given = x.get(3).map(|mask| to.value(&before_broadcast(mask))).transpose()?;
    let causal = if params.causal { Some(causal(to, lengths(&x[0])[2], lengths(&x[1])[2])?) } else { None };
    let mask = match (given, causal) {
        (Some(given), Some(causal)) if given.dtype == Dtype::Bool => Some(to.node("And", &[given, causal])),
        (Some(given), Some(causal)) => Some(to.choose(causal, given, hidden)),
        (given, causal) => given.or(causal),
    };
    // A query that is blind to every key is let see them all, and its result is then replaced by zeros.
    let mut blind = None;
    if let Some(mask) = mask {
        let best = to.node("ReduceMax", &[to.cast(mask, dtype), last]);
        let is_blind = to.test("Equal", &[best, if mask.dtype == Dtype::Bool { zero } else { hidden }]);
        scores = match mask.dtype {
            Dtype::Bool => to.choose(to.node("Or", &[mask, is_blind]), scores, hidden),
            _ => to.node("Add", &[scores, to.choose(is_blind, zero, mask)]),
        };
        blind = Some(is_blind);
    }
    let mixed = to.node("MatMul", &[to.node_with("Softmax", &[scores], &[int("axis", -1)]), to.value(&values)?]);
    let unless_blind = |instead: Value, value: Value| blind.map_or(value, |blind| to.choose(blind, instead, value));
    let log_sum_exp = unless_blind(hidden, to.node("ReduceLogSumExp", &[scores, last]));
    Ok(vec![unless_blind(zero, mixed), to.node("Squeeze", &[log_sum_exp, last])])
}

/// A mask as it was before it was repeated to the size of the scores, if it had an axis for the keys.
fn before_broadcast(mask: &Tensor) -> Tensor {
    match ir::producer(mask) {
        Some(made) if matches!(made.op.downcast(), Some(View::Broadcast(_))) && made.inputs[0].rank() > 0 => {
            made.inputs[0].clone()
        }
        _ => mask.clone(),
    }
}

/// Whether each query may see each key, the last query being at the last key.
fn causal(to: &Recorder, queries: Length, keys: Length) -> Result<Value> {
    let (first, own, end) = (to.count(Length::ZERO)?, to.count(keys - queries)?, to.count(keys)?);
    Ok(to.test("LessOrEqual", &[to.range(first, end), to.node("Unsqueeze", &[to.range(own, end), to.ints(&[1])])]))
}
