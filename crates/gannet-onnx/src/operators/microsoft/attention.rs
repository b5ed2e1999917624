//! Attention with its projections or its bias, and rotary positions.

use gannet_core::ops::fused::AttentionOptions;
use gannet_core::{Dtype, Result, Tensor};

use super::reject_unsupported;
use crate::call::Call;
use crate::host::{number, positions};
use crate::operators::Operator::{Plain, Several};
use crate::operators::attention::{join_heads, rotated, split_heads};
use crate::operators::index::take_slices;
use crate::operators::integer::integer_product;
use crate::operators::{Table, along, cat, dims, lengths, plus, reshaped, stack};

pub(super) const OPERATORS: Table = &[
    ("Attention", Several(attention)),
    ("QAttention", Several(quantized_attention)),
    ("MultiHeadAttention", Several(multi_head_attention)),
    ("RotaryEmbedding", Plain(rotary_embedding)),
];

/// The factor on the scores of heads of this `width`.
pub(super) fn scale_of(call: &Call, width: usize) -> Result<f64> {
    let scale = call.float("scale", 0.0)?;
    Ok(if scale == 0.0 { 1.0 / (width.max(1) as f64).sqrt() } else { scale })
}

/// Which `keys` a `mask` shows, on the axes of the scores. It has flags, or for each sequence its end and perhaps its
/// start.
fn visible_keys(mask: &Tensor, batch: usize, keys: usize) -> Result<Tensor> {
    let columns = positions(keys, mask)?;
    let mask = mask.cast(Dtype::I64)?;
    let bound = |first: usize| along(&mask.narrow(0, first, batch)?, 0, 4);
    match *mask.shape() {
        [len] if len == batch => columns.lt(&bound(0)?),
        [len] if len == 2 * batch => columns.lt(&bound(0)?)?.and(&columns.ge(&bound(batch)?)?),
        [_, _] => mask.gt_scalar(0.0)?.unsqueeze(1)?.unsqueeze(1),
        [_, _, _] => mask.gt_scalar(0.0)?.unsqueeze(1),
        _ => Err(fault!(Unsupported, "a mask of {:?} for {batch} sequences is not supported", mask.shape())),
    }
}

/// Attention with its heads joined, under the node's key padding `mask` and attention `bias` if it has them.
fn attend(call: &Call, [q, k, v]: [&Tensor; 3], [mask, bias]: [Option<Tensor>; 2]) -> Result<Tensor> {
    let [batch, _, _, width] = dims(q)?;
    let [_, _, keys, _] = dims(k)?;
    let as_bias = |mask: Tensor| {
        let filter = number(call.float("mask_filter_value", -10_000.0)?, q)?;
        visible_keys(&mask, batch, keys)?.where_cond(&number(0.0, q)?, &filter)
    };
    let bias = bias.map(|bias| bias.cast(q.dtype())).transpose()?;
    let bias = match mask.map(as_bias).transpose()? {
        Some(of_mask) => Some(plus(of_mask, bias.as_ref())?),
        None => bias,
    };
    let options = AttentionOptions::default().scale(scale_of(call, width)?).causal(call.flag("unidirectional", false)?);
    join_heads(&q.attention(k, v, bias.as_ref(), options)?)
}

/// Self-attention of queries, keys and values that lie side by side. `past` has the earlier keys above the values.
fn attend_projected(
    call: &Call,
    all: &Tensor,
    past: Option<Tensor>,
    extras: [Option<Tensor>; 2],
) -> Result<Vec<Tensor>> {
    reject_unsupported(call, &[], &[("do_rotary", 0), ("past_present_share_buffer", 0)])?;
    let heads = call.count("num_heads", None)?;
    let [_, _, width] = dims(all)?;
    let widths = call.ints("qkv_hidden_sizes")?.map_or(Ok(vec![width / 3; 3]), lengths)?;
    let fits = widths.len() == 3 && widths.iter().try_fold(0usize, |sum, &own| sum.checked_add(own)) == Some(width);
    require!(fits, Shape, "queries, keys and values of {widths:?} do not make a width of {width}");
    let part = |index: usize| {
        let fresh = split_heads(&all.narrow(2, widths[..index].iter().sum(), widths[index])?, heads)?;
        match past.as_ref().filter(|_| index > 0) {
            Some(past) => cat(&[past.select(0, index as isize - 1)?, fresh], 2),
            None => Ok(fresh),
        }
    };
    let (q, k, v) = (part(0)?, part(1)?, part(2)?);
    let mut outputs = vec![attend(call, [&q, &k, &v], extras)?];
    if call.wants(1) {
        outputs.push(stack(&[k, v], 0)?);
    }
    Ok(outputs)
}

fn attention(call: &Call) -> Result<Vec<Tensor>> {
    let all = call.tensor(0)?.linear(&call.tensor(1)?, call.optional(2)?.as_ref())?;
    attend_projected(call, &all, call.optional(4)?, [call.optional(3)?, call.optional(5)?])
}

fn quantized_attention(call: &Call) -> Result<Vec<Tensor>> {
    let sums = integer_product(call, &call.tensor(0)?, call.optional(6)?, Dtype::F32)?;
    let bias = call.tensor(2)?;
    let scale = call.tensor(3)?.cast(Dtype::F32)?.mul(&call.tensor(4)?.cast(Dtype::F32)?)?;
    let all = sums.mul(&scale)?.cast(bias.dtype())?.add(&bias)?;
    attend_projected(call, &all, call.optional(8)?, [call.optional(5)?, None])
}

fn multi_head_attention(call: &Call) -> Result<Vec<Tensor>> {
    reject_unsupported(call, &[(8, "past_sequence_length"), (9, "cache_indirection")], &[])?;
    let heads = call.count("num_heads", None)?;
    // The queries may hold the keys and values too, or the keys the values, on a fourth of five axes.
    let apart = |x: &Tensor, index: isize| x.select(3, index)?.swap_axes(1, 2);
    let mut parts = match (call.tensor(0)?, call.optional(1)?, call.optional(2)?) {
        (all, None, None) if all.rank() == 5 => [apart(&all, 0)?, apart(&all, 1)?, apart(&all, 2)?],
        (q, Some(both), None) if both.rank() == 5 => [split_heads(&q, heads)?, apart(&both, 0)?, apart(&both, 1)?],
        (q, Some(k), Some(v)) if k.rank() == 4 => [split_heads(&q, heads)?, k, v],
        (q, ..) => {
            [split_heads(&q, heads)?, split_heads(&call.tensor(1)?, heads)?, split_heads(&call.tensor(2)?, heads)?]
        }
    };
    if let Some(bias) = call.optional(3)? {
        // Keys and values that come head by head have their bias already.
        let biased = if call.optional(1)?.is_some_and(|k| k.rank() == 4) { 1 } else { 3 };
        let mut start = 0;
        for part in &mut parts[..biased] {
            let [_, heads, _, width] = dims(part)?;
            *part = part.add(&reshaped(&bias.narrow(0, start, heads * width)?, &[heads, 1, width])?)?;
            start += heads * width;
        }
    }
    let [q, k, v] = parts;
    let after_past = |index, fresh: Tensor| match call.optional(index)? {
        Some(past) => cat(&[past, fresh], 2),
        None => Ok(fresh),
    };
    let (k, v) = (after_past(6, k)?, after_past(7, v)?);
    Ok(vec![attend(call, [&q, &k, &v], [call.optional(4)?, call.optional(5)?])?, k, v])
}

/// `[batch, heads, length, width]` rotated by the rows of two tables at `position_ids`, which are `[batch, length]` or
/// `[1, length]`.
pub(super) fn rotated_at(
    x: &Tensor,
    tables: [&Tensor; 2],
    position_ids: &Tensor,
    rotary_width: usize,
    is_interleaved: bool,
) -> Result<Tensor> {
    let [cos, sin] = tables.map(|table| take_slices(table, 0, position_ids));
    rotated(x, [&cos?, &sin?], rotary_width, is_interleaved)
}

fn rotary_embedding(call: &Call) -> Result<Tensor> {
    reject_unsupported(call, &[], &[("is_packed_batching", 0)])?;
    require!(call.float("scale", 1.0)? == 1.0, Unsupported, "scale is supported only as 1");
    let input = call.tensor(0)?;
    let position_ids = call.tensor(1)?.cast(Dtype::I64)?;
    let (cos, sin) = (call.tensor(2)?, call.tensor(3)?);
    let [_, pairs] = dims(&cos)?;
    let x = match call.int("num_heads", 0)? {
        _ if input.rank() == 4 => input.clone(),
        0 => split_heads(&input, (dims::<3>(&input)?[2] / (2 * pairs).max(1)).max(1))?,
        _ => split_heads(&input, call.count("num_heads", None)?)?,
    };
    let [_, _, length, width] = dims(&x)?;
    let rotary_width =
        if call.int("rotary_embedding_dim", 0)? == 0 { width } else { call.count("rotary_embedding_dim", None)? };
    // One number is the position of the first token.
    let position_ids = if position_ids.rank() < 2 {
        positions(length, &x)?.add(&position_ids.reshape(&[1, 1])?)?
    } else {
        position_ids
    };
    let y = rotated_at(&x, [&cos, &sin], &position_ids, rotary_width, call.flag("interleaved", false)?)?;
    if input.rank() == 3 { join_heads(&y) } else { Ok(y) }
}
