//! Reductions, running totals, softmax and losses.

use gannet_core::{Dtype, Result, Tensor};

use super::Operator::{Computes, Plain, Several};
use super::index::take_slices;
use super::shape::{as_matrix, padded_with};
use super::{Table, along, axes_of, axis_of, expect_rank, nearest, repeated, reshaped, signed, widened};
use crate::call::Call;
use crate::host::{number, positions};
use crate::kind::Kind;

pub(super) const OPERATORS: Table = &[
    ("ReduceSum", Computes(|call| reduce(call, sum))),
    ("ReduceProd", Computes(|call| reduce(call, |x, axes| x.prod(Some(axes), true)))),
    ("ReduceMean", Computes(|call| reduce(call, |x, axes| as_float(x)?.mean(Some(axes), true)))),
    ("ReduceL1", Computes(|call| reduce(call, |x, axes| sum(&x.abs()?, axes)))),
    ("ReduceL2", Computes(|call| reduce(call, |x, axes| as_float(x)?.norm(Some(axes), true, 2.0)))),
    ("ReduceSumSquare", Computes(|call| reduce(call, |x, axes| sum(&widened(x)?.square()?, axes)))),
    ("ReduceLogSum", Computes(|call| reduce(call, |x, axes| sum(&as_float(x)?, axes)?.log()))),
    ("ReduceLogSumExp", Computes(|call| reduce(call, log_sum_exp))),
    ("ReduceMax", Computes(|call| reduce(call, |x, axes| extreme(x, axes, call.kind_at(0)?, true)))),
    ("ReduceMin", Computes(|call| reduce(call, |x, axes| extreme(x, axes, call.kind_at(0)?, false)))),
    ("ArgMax", Plain(|call| position_of(call, Tensor::argmax))),
    ("ArgMin", Plain(|call| position_of(call, Tensor::argmin))),
    ("CumSum", Computes(|call| running(call, Tensor::cumsum, 0.0))),
    ("CumProd", Computes(|call| running(call, Tensor::cumprod, 1.0))),
    ("LogCumSumExp", Plain(|call| call.tensor(0)?.logcumsumexp(nearest(call.int("axis", 0)?)))),
    ("Softmax", Plain(|call| over_classes(call, Tensor::softmax))),
    ("LogSoftmax", Plain(|call| over_classes(call, Tensor::log_softmax))),
    ("Hardmax", Plain(|call| over_classes(call, hardmax))),
    ("NegativeLogLikelihoodLoss", Plain(|call| negative_log_likelihood(call, &call.tensor(0)?))),
    ("SoftmaxCrossEntropyLoss", Several(cross_entropy)),
];

fn sum(x: &Tensor, axes: &[isize]) -> Result<Tensor> {
    x.sum(Some(axes), true)
}

fn as_float(x: &Tensor) -> Result<Tensor> {
    if x.dtype().is_float() { widened(x) } else { x.cast(Dtype::F64) }
}

/// Applies `fold`, which keeps the axes that it is given, as the node asks.
fn reduce(call: &Call, fold: impl Fn(&Tensor, &[isize]) -> Result<Tensor>) -> Result<Tensor> {
    let x = call.tensor(0)?;
    let mut axes = axes_of(&call.ints_from(1, "axes")?.unwrap_or_default(), x.rank())?;
    if axes.is_empty() && !call.flag("noop_with_empty_axes", false)? {
        axes = (0..x.rank()).collect();
    }
    let folded = fold(&x, &signed(&axes))?.cast(x.dtype())?;
    let others: Vec<_> = (0..x.rank()).filter(|axis| !axes.contains(axis)).map(|axis| x.shape()[axis]).collect();
    if call.flag("keepdims", true)? { Ok(folded) } else { reshaped(&folded, &others) }
}

fn log_sum_exp(x: &Tensor, axes: &[isize]) -> Result<Tensor> {
    axes.iter().try_fold(as_float(x)?, |x, &axis| x.logsumexp(axis, true))
}

/// The largest or smallest element. Of none, that is the least or the greatest value of the type.
pub(super) fn extreme(x: &Tensor, axes: &[isize], kind: Kind, largest: bool) -> Result<Tensor> {
    if x.dtype() == Dtype::Bool {
        return if largest { x.any(Some(axes), true) } else { x.all(Some(axes), true) };
    }
    let (least, greatest) = kind.range().unwrap_or((f64::NEG_INFINITY, f64::INFINITY));
    axes.iter().try_fold(x.clone(), |x, &axis| match x.shape()[axis as usize] {
        0 => padded_with(&x, axis as usize, [0, 1], if largest { least } else { greatest }),
        _ if largest => x.amax(axis, true),
        _ => x.amin(axis, true),
    })
}

fn position_of(call: &Call, find: fn(&Tensor, isize, bool) -> Result<Tensor>) -> Result<Tensor> {
    let x = call.tensor(0)?;
    let keeps = call.flag("keepdims", true)?;
    let axis = axis_of(call.int("axis", 0)?, x.rank())?;
    if call.flag("select_last_index", false)? {
        find(&x.flip(&[axis as isize])?, axis as isize, keeps)?.neg()?.add_scalar(x.shape()[axis] as f64 - 1.0)
    } else {
        find(&x, axis as isize, keeps)
    }
}

fn running(call: &Call, scan: fn(&Tensor, isize) -> Result<Tensor>, neutral: f64) -> Result<Tensor> {
    let x = call.tensor(0)?;
    let axis = axis_of(call.read_one(1)?, x.rank())?;
    let flips = if call.flag("reverse", false)? { vec![axis as isize] } else { Vec::new() };
    let shift = i64::from(call.flag("exclusive", false)? && x.numel() > 0);
    let terms = padded_with(&x.flip(&flips)?, axis, [shift, -shift], neutral)?;
    scan(&terms, axis as isize)?.cast(x.dtype())?.flip(&flips)
}

/// Before opset 13, the classes are all the axes from `axis` on.
fn over_classes(call: &Call, function: fn(&Tensor, isize) -> Result<Tensor>) -> Result<Tensor> {
    let x = call.tensor(0)?;
    let axis = axis_of(call.int("axis", if call.opset < 13 { 1 } else { -1 })?, x.rank())?;
    if call.opset >= 13 || axis == x.rank() - 1 {
        return function(&x, axis as isize);
    }
    reshaped(&function(&as_matrix(&x, axis)?, 1)?, x.shape())
}

fn hardmax(x: &Tensor, axis: isize) -> Result<Tensor> {
    let classes = along(&positions(x.shape()[axis as usize], x)?, axis as usize, x.rank())?;
    x.argmax(axis, true)?.eq(&classes)?.cast(x.dtype())
}

fn negative_log_likelihood(call: &Call, log_probabilities: &Tensor) -> Result<Tensor> {
    expect_rank(log_probabilities, 2)?;
    let scores = widened(log_probabilities)?;
    let target = call.tensor(1)?.cast(Dtype::I64)?;
    let ignored = match call.optional_int("ignore_index")? {
        Some(class) => target.eq(&crate::host::scalar(class)?.to(target.device())?)?,
        None => target.ne(&target)?,
    };
    // Lookups would count a negative class from the end.
    let target = target.mask_fill(&target.lt(&number(0.0, &target)?)?, f64::INFINITY)?.mask_fill(&ignored, 0.0)?;
    let weights = match call.optional(2)? {
        Some(weights) => take_slices(&widened(&weights)?.flatten()?, 0, &target)?,
        None => repeated(1.0, target.shape(), &scores)?,
    };
    let losses = scores.take(1, &target)?.neg()?.mul(&weights)?.mask_fill(&ignored, 0.0)?;
    let loss = match call.choice("reduction", &["mean", "sum", "none"])? {
        "mean" => losses.sum(None, false)?.div(&weights.mask_fill(&ignored, 0.0)?.sum(None, false)?)?,
        "sum" => losses.sum(None, false)?,
        _ => losses,
    };
    loss.cast(log_probabilities.dtype())
}

fn cross_entropy(call: &Call) -> Result<Vec<Tensor>> {
    let log_probabilities = call.tensor(0)?.log_softmax(1)?;
    Ok(vec![negative_log_likelihood(call, &log_probabilities)?, log_probabilities])
}
