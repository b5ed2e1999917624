//! `GroupQueryAttention`: causal attention that keeps its keys and values, with a length for each sequence.

use gannet_core::ops::fused::AttentionOptions;
use gannet_core::{Dtype, Result, Tensor};

use super::attention::{rotated_at, scale_of};
use super::reject_unsupported;
use crate::call::Call;
use crate::host::{number, positions};
use crate::operators::Operator::Several;
use crate::operators::attention::{join_heads, split_heads};
use crate::operators::shape::padded_with;
use crate::operators::{Table, along, cat, dims, length, plus, widened};

pub(super) const OPERATORS: Table = &[("GroupQueryAttention", Several(grouped_attention))];

/// The queries, and the new keys and values, head by head.
fn heads_of(call: &Call) -> Result<[Tensor; 3]> {
    let (heads, key_heads) = (call.count("num_heads", None)?, call.count("kv_num_heads", None)?);
    if call.has(1) {
        return Ok([
            split_heads(&call.tensor(0)?, heads)?,
            split_heads(&call.tensor(1)?, key_heads)?,
            split_heads(&call.tensor(2)?, key_heads)?,
        ]);
    }
    let all = split_heads(&call.tensor(0)?, heads + 2 * key_heads)?;
    Ok([all.narrow(1, 0, heads)?, all.narrow(1, heads, key_heads)?, all.narrow(1, heads + key_heads, key_heads)?])
}

fn grouped_attention(call: &Call) -> Result<Vec<Tensor>> {
    let unsupported_inputs = [(12, "k_scale"), (13, "v_scale"), (16, "query_seqlens")];
    reject_unsupported(call, &unsupported_inputs, &[("causal", 1), ("sliding_window_cache", 0), ("qk_output", 0)])?;
    let [mut q, mut k, v] = heads_of(call)?;
    for (x, index, own_epsilon) in [(&mut q, 14, "q_norm_epsilon"), (&mut k, 15, "k_norm_epsilon")] {
        if let Some(gain) = call.optional(index)? {
            *x = x.rms_norm_with(Some(&gain), call.float(own_epsilon, call.float("qk_norm_epsilon", 1e-6)?)?)?;
        }
    }
    let [_, _, count, _] = dims(&q)?;
    let total = length(call.read_one(6)?)?;
    // Each sequence's last position. Only in a first prompt can that be padded at its end.
    let last_positions = call.tensor(5)?.cast(Dtype::I64)?.flatten()?.unsqueeze(1)?;
    let starts =
        if count == total { last_positions.zeros_like()? } else { last_positions.add_scalar(1.0 - count as f64)? };
    let new_positions = starts.add(&positions(count, &q)?)?;
    if call.flag("do_rotary", false)? {
        let cos = call.tensor(7)?;
        let sin = call.tensor(8)?;
        let position_ids = call.optional(9)?.unwrap_or(new_positions.clone());
        let rotary_width = 2 * dims::<2>(&cos)?[1];
        let is_interleaved = call.flag("rotary_interleaved", false)?;
        for x in [&mut q, &mut k] {
            *x = rotated_at(x, [&cos, &sin], &position_ids, rotary_width, is_interleaved)?;
        }
    }

    let present = |index: usize, fresh: &Tensor| {
        let past = call.optional(index)?.map_or_else(|| fresh.narrow(2, 0, 0), Ok)?;
        let cache = padded_with(&past, 2, [0, total.saturating_sub(dims::<4>(&past)?[2]) as i64], 0.0)?;
        cache.scatter(2, &new_positions.unsqueeze(1)?.unsqueeze(3)?.broadcast_to(fresh.shape())?, fresh)
    };
    let (keys, values) = (present(3, &k)?, present(4, &v)?);
    let columns = positions(total, &q)?;
    let rows = new_positions.unsqueeze(1)?.unsqueeze(3)?;
    let mut visible = columns.le(&rows.minimum(&along(&last_positions, 0, 4)?)?)?;
    if let window @ 1.. = call.int("local_window_size", -1)? {
        visible = visible.and(&columns.gt(&rows.add_scalar(-window as f64)?)?)?;
    }
    let y = attend(call, [&q, &keys.narrow(2, 0, total)?, &values.narrow(2, 0, total)?], &visible)?;
    Ok(vec![join_heads(&y)?, keys, values])
}

fn attend(call: &Call, [q, k, v]: [&Tensor; 3], visible: &Tensor) -> Result<Tensor> {
    let [_, heads, _, width] = dims(q)?;
    let [_, key_heads, keys, _] = dims(k)?;
    let scale = scale_of(call, width)?;
    let cap = call.float("softcap", 0.0)?;
    let masked = |scores: &Tensor| visible.where_cond(scores, &number(f64::NEG_INFINITY, scores)?);
    let bias = call.optional(10)?.map(|bias| bias.narrow(-1, 0, keys)).transpose()?;
    // A sink is one more score, which has no value.
    let has_sink = call.has(11) || call.int("smooth_softmax", 0)? == 1;
    if cap <= 0.0 && !has_sink {
        let mask = bias.as_ref().map_or(Ok(visible.clone()), masked)?;
        return q.attention(k, v, Some(&mask), AttentionOptions::default().scale(scale));
    }
    let per_query_head = |x: &Tensor| widened(x)?.repeat_interleave(1, heads / key_heads.max(1));
    let raw = widened(q)?.matmul(&per_query_head(k)?.t()?)?.mul_scalar(scale)?;
    let capped = if cap > 0.0 { raw.div_scalar(cap)?.tanh()?.mul_scalar(cap)? } else { raw };
    let mut scores = masked(&plus(capped, bias.as_ref().map(widened).transpose()?.as_ref())?)?;
    if has_sink {
        let sinks = call.optional(11)?.map_or_else(|| number(0.0, &scores), |sinks| along(&widened(&sinks)?, 1, 4))?;
        scores = cat(&[scores.clone(), sinks.broadcast_to(&[&scores.shape()[..3], &[1]].concat())?], 3)?;
    }
    scores.softmax(3)?.narrow(3, 0, keys)?.matmul(&per_query_head(v)?)?.cast(q.dtype())
}
