//! PyTorch's fused attention for the CPU. Its two passes share what gannet's do: the output and its log-sum-exp.

use gannet_core::autograd::refs;
use gannet_core::ir::kernels::attention::Params;
use gannet_core::ops::fused::{Attention, Gradient};
use gannet_core::{Dtype, Result, Tensor, ir};

use super::call::{Call, unsupported};

/// The op and its inputs. The queries, keys and values begin at `first`, and the dropout, causality, mask and scale at
/// `options`.
fn problem(call: &Call, first: usize, options: usize) -> Result<(Attention, Vec<Tensor>)> {
    let (q, k, v) = (call.widened(first)?, call.widened(first + 1)?, call.widened(first + 2)?);
    let [batch, heads, queries, width] = q.dims()?;
    let [_, key_heads, keys, _] = k.dims()?;
    let fits =
        k.shape() == [batch, key_heads, keys, width] && v.shape() == k.shape() && heads.is_multiple_of(key_heads);
    if !fits || q.numel() == 0 || k.numel() == 0 || [&k, &v].iter().any(|x| x.dtype() != q.dtype()) {
        return Err(unsupported("attention on these shapes"));
    }
    let [dropout_at, causal_at, mask_at, scale_at] = [0, 1, 2, 3].map(|offset| options + offset);
    if call.flag(dropout_at) {
        return Err(unsupported("dropout inside attention"));
    }
    let mut causal = call.flag(causal_at);
    let mut mask = call.optional_operand(mask_at, q.dtype())?;
    // PyTorch aligns the first query with the first key, and gannet the last with the last.
    if causal && queries != keys {
        let later = Tensor::full(&[queries, keys], f64::NEG_INFINITY, q.dtype())?.triu(1)?;
        mask = Some(match mask {
            Some(mask) => mask.add(&later)?,
            None => later,
        });
        causal = false;
    }
    let scale = if call.is_given(scale_at) { call.float(scale_at)? } else { (width as f64).sqrt().recip() };
    if !scale.is_finite() || call.optional_tensor(mask_at).is_some_and(|mask| mask.dtype() == Dtype::Bool) {
        return Err(unsupported("this scale or mask"));
    }
    let mut inputs = vec![q, k, v];
    if let Some(mask) = mask {
        inputs.push(mask.broadcast_to(&[batch, heads, queries, keys])?);
    }
    Ok((Attention { params: Params { causal, scale }, halves: None }, inputs))
}

pub fn forward(call: &Call) -> Result<Vec<Option<Tensor>>> {
    let (op, inputs) = problem(call, 0, 3)?;
    let outputs = ir::apply_multi(op, &refs(&inputs))?;
    // PyTorch has 0 for a query that attends to nothing.
    let log_sum_exp = outputs[1].mask_fill(&outputs[1].eq_scalar(f64::NEG_INFINITY)?, 0.0)?;
    call.reshaped([outputs[0].clone(), log_sum_exp])
}

pub fn backward(call: &Call) -> Result<Vec<Option<Tensor>>> {
    let (op, inputs) = problem(call, 1, 6)?;
    let (shape, dtype) = (inputs[0].shape(), inputs[0].dtype());
    let grad = call.operand(0, dtype)?.broadcast_to(shape)?;
    let output = call.operand(4, dtype)?.broadcast_to(shape)?;
    let log_sum_exp = call.operand(5, dtype)?.broadcast_to(&shape[..3])?;
    let operands = [&[&grad][..], &refs(&inputs), &[&output, &log_sum_exp]].concat();
    // A bit each for the queries, the keys and the values.
    let gradients = ir::apply_multi(Gradient { of: op, wanted: 0b111 }, &operands)?;
    Ok(gradients.into_iter().map(Some).collect())
}
