//! What the nodes that the loader fuses do. Each gives `None` if its operands do not fit after all.

use gannet_core::ops::fused::AttentionOptions;
use gannet_core::{Dtype, Result, Tensor};

use super::norm::normalise;
use super::{axis_of, plus, repeated};
use crate::call::Call;
use crate::host::known_number;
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

/// The inputs are the queries, the transposed keys and the values; a factor on the queries, one on the keys, one on the
/// scores and a divisor of those; a mask to add; where to keep or to hide scores, with what replaces those hidden;
/// and a bias to add with the mask.
pub(crate) fn attention(call: &Call) -> Result<Option<Tensor>> {
    let mut scale = 1.0;
    let mut scaled = |index: usize, factor: usize| {
        // Either operand of a product may be the number.
        let Some(other) = call.optional(factor)? else { return call.tensor(index) };
        let own = call.tensor(index)?;
        match (scalar(call, factor, own.rank()), scalar(call, index, other.rank())) {
            (None, None) => own.mul(&other),
            (of_other, of_own) => {
                scale *= of_other.or(of_own).unwrap_or(1.0);
                Ok(if of_other.is_some() { own } else { other })
            }
        }
    };
    let (q, k, v) = (scaled(0, 3)?, scaled(1, 4)?.t()?, call.tensor(2)?);
    let rank = q.rank();
    for (index, power) in [(5, 1), (6, -1)].into_iter().filter(|entry| call.has(entry.0)) {
        let Some(number) = scalar(call, index, rank) else { return Ok(None) };
        scale *= number.powi(power);
    }
    let softmax = parts(call, "Softmax")?.next().expect("the pattern has one");
    let is_last = axis_of(softmax.int("axis", if softmax.opset < 13 { 1 } else { -1 })?, rank)? == rank - 1;
    // The kernel computes in `F32` or wider, so casts through that change nothing.
    let casts = parts(call, "Cast")?.map(|cast| Ok(cast.kind("to")?.map(Kind::dtype))).collect::<Result<Vec<_>>>()?;
    let is_wide = casts.iter().all(|&to| to == Some(q.dtype()) || (to == Some(Dtype::F32) && q.dtype().size_of() == 2));
    let is_alike = [&k, &v].iter().all(|x| x.rank() == rank && x.shape()[..rank - 2] == q.shape()[..rank - 2]);
    if !((2..=4).contains(&rank) && is_last && is_wide && is_alike) {
        return Ok(None);
    }
    let mut mask = call.optional(7)?.map(|mask| plus(mask, call.optional(11)?.as_ref())).transpose()?;
    if call.has(10) {
        // Added to a score, so low a number absorbs it, as if it had replaced it.
        let Some(fill) = scalar(call, 10, rank).filter(|&fill| fill < -1e30) else { return Ok(None) };
        let hidden = if call.has(8) { call.tensor(8)?.not()? } else { call.tensor(9)? };
        mask = Some(repeated(0.0, &[], &q)?.mask_fill(&hidden, fill)?);
    }
    if mask.as_ref().is_some_and(|mask| mask.rank() > rank || mask.dtype() != q.dtype()) {
        return Ok(None);
    }
    let with_heads = |x: &Tensor| (rank..4).try_fold(x.clone(), |x, _| x.unsqueeze(0));
    let options = AttentionOptions::default().scale(scale);
    let y = with_heads(&q)?.attention(&with_heads(&k)?, &with_heads(&v)?, mask.as_ref(), options)?;
    (rank..4).try_fold(y, |y, _| y.squeeze(0)).map(Some)
}
