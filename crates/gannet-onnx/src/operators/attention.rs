//! Attention, its linear relatives, and rotary positions.

use gannet_core::ops::fused::AttentionOptions;
use gannet_core::{Dtype, Result, Tensor};

use super::Operator::{Plain, Several};
use super::index::take_slices;
use super::shape::padded_with;
use super::{Table, along, cat, dims, expect_rank, plus, product, repeated, reshaped, stack, unflattened, widened};
use crate::call::Call;
use crate::host::{number, positions};

pub(super) const OPERATORS: Table = &[
    ("Attention", Several(attention)),
    ("LinearAttention", Several(linear_attention)),
    ("RotaryEmbedding", Plain(rotary_embedding)),
];

/// `[batch, length, heads * width]` as `[batch, heads, length, width]`.
pub(super) fn split_heads(x: &Tensor, heads: usize) -> Result<Tensor> {
    unflattened(x, 2, &[heads, dims::<3>(x)?[2] / heads])?.swap_axes(1, 2)
}

pub(super) fn join_heads(x: &Tensor) -> Result<Tensor> {
    let [batch, heads, length, width] = dims(x)?;
    reshaped(&x.swap_axes(1, 2)?, &[batch, length, product(&[heads, width])])
}

/// The input at `index` with its heads apart, of which the attribute `count` tells unless they already are.
fn with_heads(call: &Call, index: usize, count: &str) -> Result<Tensor> {
    let x = call.tensor(index)?;
    if x.rank() == 4 { Ok(x) } else { split_heads(&x, call.count(count, None)?) }
}

/// Which keys each query may see by their positions alone, unless that is all.
fn visible(call: &Call, q: &Tensor, keys: usize, past: usize, is_causal: bool) -> Result<Option<Tensor>> {
    let queries = q.shape()[2];
    let columns = positions(keys, q)?;
    let valid = call.optional(6)?.map(|lengths| along(&lengths.cast(Dtype::I64)?, 0, 4)).transpose()?;
    let left = call.int("left_window_size", -1)?;
    let right = if is_causal { 0 } else { call.int("right_window_size", -1)? };
    let mut conditions = Vec::from_iter(valid.as_ref().map(|valid| columns.lt(valid)).transpose()?);
    if left >= 0 || right >= 0 {
        let offset = match valid.filter(|_| !call.has(4)) {
            Some(valid) => valid.add_scalar(-(queries as f64))?,
            None => number(past as f64, &columns)?,
        };
        let ahead = columns.sub(&positions(queries, q)?.unsqueeze(1)?.add(&offset)?)?;
        conditions.extend((left >= 0).then(|| ahead.ge(&number(-left as f64, &ahead)?)).transpose()?);
        conditions.extend((right >= 0).then(|| ahead.le(&number(right as f64, &ahead)?)).transpose()?);
    }
    conditions.into_iter().map(Ok).reduce(|a, b| a?.and(&b?)).transpose()
}

/// What to add to the scores for the node's mask and for `visible`.
fn score_bias(call: &Call, q: &Tensor, keys: usize, visible: Option<Tensor>) -> Result<Option<Tensor>> {
    let hide = |bias: &Tensor, seen: &Tensor| seen.where_cond(bias, &number(f64::NEG_INFINITY, bias)?);
    let mut bias = None;
    if let Some(mask) = call.optional(3)? {
        expect_rank(&mask, 1)?;
        let mask = if mask.dtype() == Dtype::Bool { hide(&number(0.0, q)?, &mask)? } else { mask.cast(q.dtype())? };
        let short = keys.saturating_sub(mask.shape()[mask.rank() - 1]);
        bias = Some(padded_with(&mask, mask.rank() - 1, [0, short as i64], f64::NEG_INFINITY)?);
    }
    match visible {
        Some(visible) => hide(&bias.map_or_else(|| number(0.0, q), Ok)?, &visible).map(Some),
        None => Ok(bias),
    }
}

fn attention(call: &Call) -> Result<Vec<Tensor>> {
    let q = with_heads(call, 0, "q_num_heads")?;
    let cached = |index| {
        let fresh = with_heads(call, index, "kv_num_heads")?;
        call.optional(index + 3)?.map_or(Ok(fresh.clone()), |past| cat(&[past, fresh], 2))
    };
    let (k, v) = (cached(1)?, cached(2)?);
    let [_, heads, queries, width] = dims(&q)?;
    let [_, key_heads, keys, _] = dims(&k)?;
    let past = if call.has(4) { dims::<4>(&call.tensor(4)?)?[2] } else { 0 };
    let scale = call.float("scale", 1.0 / (width.max(1) as f64).sqrt())?;
    let cap = call.float("softcap", 0.0)?;
    let is_causal = call.flag("is_causal", false)?;
    let needs_scores = cap > 0.0 || call.wants(3);
    // The kernel skips later keys by itself, if the last query is at the last key.
    let skips = is_causal && !needs_scores && !call.has(6) && past + queries == keys;
    let bias = score_bias(call, &q, keys, visible(call, &q, keys, past, is_causal && !skips)?)?;
    let finish = |y: Tensor| if call.tensor(0)?.rank() == 3 { join_heads(&y) } else { Ok(y) };
    if !needs_scores {
        let y = q.attention(
            &k,
            &v.cast(q.dtype())?,
            bias.as_ref(),
            AttentionOptions::default().scale(scale).causal(skips),
        )?;
        return Ok(vec![finish(y)?, k, v]);
    }
    let wide = widened(&q)?;
    let per_query_head = |x: &Tensor| x.cast(wide.dtype())?.repeat_interleave(1, heads / key_heads.max(1));
    let raw = wide.matmul(&per_query_head(&k)?.t()?)?.mul_scalar(scale)?;
    let capped = if cap > 0.0 { raw.div_scalar(cap)?.tanh()?.mul_scalar(cap)? } else { raw.clone() };
    let biased = plus(capped.clone(), bias.as_ref().map(widened).transpose()?.as_ref())?;
    let blind = biased.eq(&number(f64::NEG_INFINITY, &wide)?)?.all(Some(&[3]), true)?;
    let weights = biased.mask_fill(&blind, 0.0)?.softmax(3)?.mask_fill(&blind, 0.0)?;
    let y = weights.matmul(&per_query_head(&v)?)?.cast(q.dtype())?;
    let mode = call.int("qk_matmul_output_mode", 0)?;
    let shown = [raw, capped, biased, weights].into_iter().nth(mode as usize);
    let shown = shown.ok_or_else(|| fault!(Unsupported, "qk_matmul_output_mode is {mode}"))?;
    Ok(vec![finish(y)?, k, v, shown.cast(q.dtype())?])
}

fn linear_attention(call: &Call) -> Result<Vec<Tensor>> {
    let (query_heads, key_heads) = (call.count("q_num_heads", None)?, call.count("kv_num_heads", None)?);
    let heads = if call.int("v_num_heads", 0)? == 0 { key_heads } else { call.count("v_num_heads", None)? };
    let split = |index, heads| split_heads(&call.tensor(index)?.cast(Dtype::F32)?, heads);
    let shared = |x: Tensor| x.repeat_interleave(1, heads / key_heads);
    let q = shared(split(0, query_heads)?)?;
    let k = shared(split(1, key_heads)?)?;
    let v = split(2, heads)?;
    let [batch, readers, steps, key_width] = dims(&q)?;
    let [.., value_width] = dims::<4>(&v)?;
    let rule = call.choice("update_rule", &["gated_delta", "linear", "gated", "delta"])?;
    let decay = rule.starts_with("gated").then(|| split(4, heads)?.exp()).transpose()?;
    let rate = rule.ends_with("delta").then(|| split(5, dims::<3>(&call.tensor(5)?)?[2].max(1))).transpose()?;
    let shape = [batch, heads, key_width, value_width];
    let past = call.optional(3)?;
    let dtype = call.kind_at(0)?.dtype();
    let scale = call.float("scale", 0.0)?;
    let state_dtype = past.as_ref().map_or(dtype, Tensor::dtype);
    let mut state = past.map_or_else(|| repeated(0.0, &shape, &q), |past| past.cast(Dtype::F32))?;
    require!(state.shape() == shape, Shape, "the past state is {:?}, not {shape:?}", state.shape());
    let q = unflattened(
        &q.mul_scalar(if scale == 0.0 { 1.0 / (key_width as f64).sqrt() } else { scale })?,
        1,
        &[heads, readers / heads],
    )?;
    let mut outputs = vec![repeated(0.0, &[batch, readers, 0, value_width], &q)?];
    let mut states = vec![repeated(0.0, &[batch, 0, heads, key_width, value_width], &q)?];
    call.interpreter.iterate(steps as u64)?;
    for step in 0..steps {
        let now = |x: &Tensor| x.narrow(2, step, 1);
        let (key, mut update) = (now(&k)?, now(&v)?);
        if let Some(decay) = &decay {
            state = state.mul(&now(decay)?.t()?)?;
        }
        if let Some(rate) = &rate {
            update = update.sub(&key.matmul(&state)?)?.mul(&now(rate)?)?;
        }
        state = state.add(&key.t()?.mul(&update)?)?;
        outputs.push(reshaped(&q.select(3, step as isize)?.matmul(&state)?, &[batch, readers, 1, value_width])?);
        states.extend(call.wants(2).then(|| state.unsqueeze(1)).transpose()?);
    }
    Ok(vec![
        join_heads(&cat(&outputs, 2)?)?.cast(dtype)?,
        state.cast(state_dtype)?,
        cat(&states, 1)?.cast(state_dtype)?,
    ])
}

fn rotary_embedding(call: &Call) -> Result<Tensor> {
    let x = with_heads(call, 0, "num_heads")?;
    let width = x.shape()[3];
    let rotary_width =
        if call.int("rotary_embedding_dim", 0)? == 0 { width } else { call.count("rotary_embedding_dim", None)? };
    let table = |index| {
        let table = call.tensor(index)?;
        expect_rank(&table, 2)?;
        call.optional(3)?.map_or(Ok(table.clone()), |places| take_slices(&table, 0, &places))
    };
    let y = rotated(&x, [&table(1)?, &table(2)?], rotary_width, call.flag("interleaved", false)?)?;
    if call.tensor(0)?.rank() == 3 { join_heads(&y) } else { Ok(y) }
}

/// `[batch, heads, length, width]` with the first `rotary_width` of each head rotated by each token's cosines and
/// sines.
pub(super) fn rotated(x: &Tensor, tables: [&Tensor; 2], rotary_width: usize, is_interleaved: bool) -> Result<Tensor> {
    let [cos, sin] = tables.map(|table| table.narrow(-1, 0, rotary_width / 2)?.unsqueeze(-3));
    let cos = cos?;
    let sin = sin?;
    let width = x.shape()[3];
    // The two numbers of a pair are neighbours, or half the rotary width apart.
    let (pair_axis, pairs) = if is_interleaved { (4, [rotary_width / 2, 2]) } else { (3, [2, rotary_width / 2]) };
    let pairs = unflattened(&x.narrow(3, 0, rotary_width)?, 3, &pairs)?;
    let (a, b) = (pairs.select(pair_axis, 0)?, pairs.select(pair_axis, 1)?);
    let pairs = stack(&[a.mul(&cos)?.sub(&b.mul(&sin)?)?, a.mul(&sin)?.add(&b.mul(&cos)?)?], pair_axis as usize)?;
    let y = reshaped(&pairs, &[&x.shape()[..3], &[rotary_width]].concat())?;
    if rotary_width == width { Ok(y) } else { cat(&[y, x.narrow(3, rotary_width, width - rotary_width)?], 3) }
}
