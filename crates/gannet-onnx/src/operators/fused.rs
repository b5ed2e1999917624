//! What the nodes that the loader fuses do. Each gives `None` if its operands do not fit after all.

use gannet_core::ops::fused::AttentionOptions;
use gannet_core::{Dtype, Result, Tensor};

use super::norm::normalise;
use super::{axis_of, plus};
use crate::call::Call;
use crate::host::{known_number, number};
use crate::kind::Kind;
use crate::program::Node;

/// The attribute that holds the nodes which a fused node replaces.
pub(crate) const PARTS: &str = "parts";

fn parts<'a>(call: &'a Call, op: &'a str) -> Result<impl Iterator<Item = &'a Node>> {
    Ok(call.subgraph(PARTS)?.nodes.iter().filter(move |node| node.op == op))
}

/// The input at `index`, if it is one known number that adds no axes to a tensor of `rank`.
fn scalar(call: &Call, index: usize, rank: usize) -> Option<f64> {
    known_number(call.value(index).ok()?.tensor().ok().filter(|tensor| tensor.rank() <= rank)?)
}

pub(crate) fn unary(call: &Call, function: fn(&Tensor) -> Result<Tensor>) -> Result<Option<Tensor>> {
    let x = call.tensor(0)?;
    // A constant of rank 1 would give a scalar an axis.
    (x.rank() > 0).then(|| function(&x)).transpose()
}

pub(crate) fn linear(call: &Call) -> Result<Option<Tensor>> {
    let (x, weight, bias) = (call.tensor(0)?, call.tensor(1)?, call.tensor(2)?);
    (weight.rank() == 2 && bias.shape() == &weight.shape()[1..]).then(|| x.linear(&weight, Some(&bias))).transpose()
}

pub(crate) fn layer_norm(call: &Call) -> Result<Option<Tensor>> {
    norm(call, true)
}

pub(crate) fn rms_norm(call: &Call) -> Result<Option<Tensor>> {
    norm(call, false)
}

/// The inputs are `x`, the gain, the bias, epsilon, and the axes of the two means.
fn norm(call: &Call, centres: bool) -> Result<Option<Tensor>> {
    let (x, mut firsts) = (call.tensor(0)?, Vec::new());
    for mean in parts(call, "ReduceMean")? {
        let operand = (4..6).find(|&index| mean.input(1).is_some() && call.input(index) == mean.input(1));
        let axes =
            operand.map_or_else(|| Ok(mean.ints("axes")?.unwrap_or_default().to_vec()), |index| call.read(index))?;
        let axes = super::axes_of(&axes, x.rank())?;
        let is_trailing = !axes.is_empty() && axes.iter().all(|&axis| axis >= x.rank() - axes.len());
        firsts.push((is_trailing && mean.flag("keepdims", true)?).then(|| x.rank() - axes.len()));
    }
    firsts.dedup();
    let (&[Some(axis)], Some(epsilon)) = (&firsts[..], scalar(call, 3, x.rank())) else { return Ok(None) };
    let (gain, bias) = (call.optional(1)?, call.optional(2)?);
    let is_typed = gain.as_ref().is_none_or(|gain| gain.dtype() == x.dtype());
    is_typed.then(|| normalise(&x, axis, [gain.as_ref(), bias.as_ref()], epsilon, centres)).transpose()
}

/// The inputs of fused attention that follow the queries, the transposed keys and the values.
mod operand {
    pub(super) const QUERY_FACTOR: usize = 3;
    pub(super) const KEY_FACTOR: usize = 4;
    pub(super) const FACTOR: usize = 5;
    pub(super) const DIVISOR: usize = 6;
    /// Added to the scores, as is `BIAS`.
    pub(super) const MASK: usize = 7;
    /// Where scores stay. Its opposite is `HIDE`, and `FILL` replaces the scores that are hidden.
    pub(super) const KEEP: usize = 8;
    pub(super) const HIDE: usize = 9;
    pub(super) const FILL: usize = 10;
    pub(super) const BIAS: usize = 11;
}

/// A fill below this gets no weight beside any score that is kept.
const NEGLIGIBLE_SCORE: f64 = -1e30;

/// The product of the inputs at `index` and `factor`, as a tensor and a number. Either input may be the number.
fn factored(call: &Call, index: usize, factor: usize) -> Result<(Tensor, f64)> {
    let own = call.tensor(index)?;
    let Some(other) = call.optional(factor)? else { return Ok((own, 1.0)) };
    match (scalar(call, factor, own.rank()), scalar(call, index, other.rank())) {
        (Some(number), _) => Ok((own, number)),
        (None, Some(number)) => Ok((other, number)),
        (None, None) => Ok((own.mul(&other)?, 1.0)),
    }
}

/// Whether the kernel computes what the softmax and the casts around it would.
fn is_plain_softmax(call: &Call, rank: usize) -> Result<bool> {
    let softmax = parts(call, "Softmax")?.next().expect("the pattern has one");
    let axis = axis_of(softmax.int("axis", if softmax.opset < 13 { 1 } else { -1 })?, rank)?;
    let dtype = call.kind_at(0)?.dtype();
    for cast in parts(call, "Cast")? {
        // The kernel computes in `F32` or wider, so casts through that change nothing.
        let to = cast.kind("to")?;
        if to != Some(Kind::Native(dtype)) && !(to == Some(Kind::Native(Dtype::F32)) && dtype.size_of() == 2) {
            return Ok(false);
        }
    }
    Ok(axis == rank - 1)
}

/// Whether any of `flags` is true, or can be in a later run of the plan.
fn may_be_true(flags: &Tensor) -> Result<bool> {
    Ok(known_number(&flags.any(None, false)?) != Some(0.0))
}

/// The kernel gives zeros to a blind query, which is one with no key to attend to. The nodes may give it otherwise.
pub(crate) fn attention(call: &Call) -> Result<Option<Tensor>> {
    let (q, query_factor) = factored(call, 0, operand::QUERY_FACTOR)?;
    let (k, key_factor) = factored(call, 1, operand::KEY_FACTOR)?;
    let (k, v, rank) = (k.t()?, call.tensor(2)?, q.rank());
    let is_alike = |x: &Tensor| x.rank() == rank && x.shape()[..rank - 2] == q.shape()[..rank - 2] && x.numel() > 0;
    if !((2..=4).contains(&rank) && is_alike(&k) && is_alike(&v) && is_plain_softmax(call, rank)?) {
        return Ok(None);
    }
    let mut scale = query_factor * key_factor;
    for (index, power) in [(operand::FACTOR, 1), (operand::DIVISOR, -1)].into_iter().filter(|entry| call.has(entry.0)) {
        let Some(number) = scalar(call, index, rank) else { return Ok(None) };
        scale *= number.powi(power);
    }
    let attend = |mask: Option<&Tensor>| {
        let with_heads = |x: &Tensor| (rank..4).try_fold(x.clone(), |x, _| x.unsqueeze(0));
        let options = AttentionOptions::default().scale(scale);
        let y = with_heads(&q)?.attention(&with_heads(&k)?, &with_heads(&v)?, mask, options)?;
        (rank..4).try_fold(y, |y, _| y.squeeze(0))
    };
    let zeroes_nan = parts(call, "IsNaN")?.next().is_some();

    if call.has(operand::FILL) {
        let fill = scalar(call, operand::FILL, rank).filter(|&fill| fill < NEGLIGIBLE_SCORE);
        let keep = call.optional(operand::KEEP)?.map_or_else(|| call.tensor(operand::HIDE)?.not(), Ok)?;
        let Some(fill) = fill.filter(|_| keep.rank() <= rank && keep.dtype() == Dtype::Bool) else { return Ok(None) };
        // Unlike an added mask, a boolean one also hides a score that is huge or NaN.
        let y = attend(Some(&keep))?;
        let blind = keep.any(Some(&[-1]), true)?.not()?;
        if (zeroes_nan && fill.is_infinite()) || !may_be_true(&blind)? {
            return Ok(Some(y));
        }
        // Equal finite scores give equal weights.
        let instead = if fill.is_finite() { v.mean(Some(&[-2]), true)? } else { number(f64::NAN, &y)? };
        return blind.where_cond(&instead, &y).map(Some);
    }

    let Some(mask) = call.optional(operand::MASK)? else { return attend(None).map(Some) };
    let mut mask = plus(mask, call.optional(operand::BIAS)?.as_ref())?;
    if mask.rank() > rank || mask.dtype() != q.dtype() {
        return Ok(None);
    }
    if !zeroes_nan {
        // Marking the mask, which layers share, is cheaper than marking each result.
        let blind = mask.detach().amax(-1, true)?.is_finite()?.not()?;
        if may_be_true(&blind)? {
            mask = mask.mask_fill(&blind, f64::NAN)?;
        }
    }
    attend(Some(&mask)).map(Some)
}
