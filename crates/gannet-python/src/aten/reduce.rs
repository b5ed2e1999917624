//! Reductions, scans, softmax and sorting.

use gannet_core::ops::fused::{Softmax, SoftmaxBackward};
use gannet_core::{Dtype, Result, Tensor, ir};

use super::call::{Call, unsupported, working_dtype};
use super::shapes::at_least_1d;

type OverAxes = fn(&Tensor, Option<&[isize]>, bool) -> Result<Tensor>;
type OverAxis = fn(&Tensor, isize, bool) -> Result<Tensor>;

/// The first argument in the dtype of the result, which PyTorch rounds it to first.
fn in_result_dtype(call: &Call) -> Result<Tensor> {
    at_least_1d(call.operand(0, call.dtype())?.cast(working_dtype(call.dtype()))?)
}

/// The axes at `place`. Where none are listed, they are all.
fn axes(call: &Call, place: usize, x: &Tensor) -> Result<Vec<isize>> {
    let listed = call.integers(place)?;
    Ok(if listed.is_empty() { (0..x.rank() as isize).collect() } else { listed })
}

pub fn over_axes(call: &Call, reduce: OverAxes) -> Result<Tensor> {
    let x = in_result_dtype(call)?;
    reduce(&x, Some(&axes(call, 1, &x)?), true)?.reshape_to(call.shape())
}

pub fn any(call: &Call) -> Result<Tensor> {
    let x = at_least_1d(call.operand(0, Dtype::Bool)?)?;
    // Here alone, an empty list means no axes.
    let is_each_alone = call.is_given(1) && call.integers::<isize>(1)?.is_empty();
    let result = if is_each_alone { x } else { x.any(Some(&axes(call, 1, &x)?), true)? };
    result.reshape_to(call.shape())
}

/// The first argument, with booleans as numbers.
fn ordered(call: &Call) -> Result<Tensor> {
    let x = call.tensor(0)?;
    at_least_1d(if x.dtype() == Dtype::Bool { x.cast(Dtype::U8)? } else { x.clone() })
}

pub fn extreme(call: &Call, reduce: OverAxis) -> Result<Tensor> {
    let x = ordered(call)?;
    axes(call, 1, &x)?.into_iter().rev().try_fold(x, |x, axis| reduce(&x, axis, true))?.reshape_to(call.shape())
}

pub fn position(call: &Call, reduce: OverAxis) -> Result<Tensor> {
    let found = match call.optional_integer(1)? {
        Some(axis) => reduce(&ordered(call)?, axis, true)?,
        None => reduce(&ordered(call)?.flatten()?, 0, true)?,
    };
    found.reshape_to(call.shape())
}

pub fn extreme_and_position(call: &Call, value: OverAxis, position: OverAxis) -> Result<Vec<Option<Tensor>>> {
    let x = ordered(call)?;
    let axis = call.integer(1)?;
    call.reshaped([value(&x, axis, true)?, position(&x, axis, true)?])
}

pub fn variance_and_mean(call: &Call) -> Result<Vec<Option<Tensor>>> {
    spread_and_mean(call, Tensor::variance, |correction| correction)
}

/// Not the root of a variance, which overflows long before this does.
pub fn stddev_and_mean(call: &Call) -> Result<Vec<Option<Tensor>>> {
    spread_and_mean(call, Tensor::stddev, f64::sqrt)
}

/// `factor_for` turns what corrects the population's variance into what corrects its `spread`.
fn spread_and_mean(
    call: &Call,
    spread: fn(&Tensor, Option<&[isize]>, bool) -> Result<Tensor>,
    factor_for: fn(f64) -> f64,
) -> Result<Vec<Option<Tensor>>> {
    let x = in_result_dtype(call)?;
    let axes = axes(call, 1, &x)?;
    let mean = x.mean(Some(&axes), true)?;
    let count = x.numel().checked_div(mean.numel()).unwrap_or(0) as f64;
    let correction = if call.is_given(2) { call.float(2)? } else { 1.0 };
    let mut spread = spread(&x, Some(&axes), true)?;
    if correction != 0.0 {
        spread = spread.mul_scalar(factor_for(count / (count - correction).max(0.0)))?;
    }
    call.reshaped([spread, mean])
}

pub fn norm(call: &Call) -> Result<Tensor> {
    let x = in_result_dtype(call)?;
    x.norm(Some(&axes(call, 2, &x)?), true, call.float(1)?)?.reshape_to(call.shape())
}

/// An op that keeps the shape, along the axis that is the second argument.
pub fn along(call: &Call, op: fn(&Tensor, isize) -> Result<Tensor>) -> Result<Tensor> {
    op(&in_result_dtype(call)?, call.integer(1)?)?.reshape_to(call.shape())
}

/// A softmax that is 0 where all scores are -∞.
pub fn safe_softmax(call: &Call) -> Result<Tensor> {
    let scores = in_result_dtype(call)?;
    let axis = call.integer(1)?;
    let is_all_masked = scores.amax(axis, true)?.eq_scalar(f64::NEG_INFINITY)?;
    scores.softmax(axis)?.mask_fill(&is_all_masked, 0.0)?.reshape_to(call.shape())
}

pub fn softmax_backward(call: &Call, logarithm: bool) -> Result<Tensor> {
    let dtype = working_dtype(call.tensor(1)?.dtype());
    let (grad, result) = (at_least_1d(call.operand(0, dtype)?)?, at_least_1d(call.operand(1, dtype)?)?);
    if grad.shape() != result.shape() || !dtype.is_float() {
        return Err(unsupported("a gradient that is unlike its softmax"));
    }
    let softmax = Softmax { axis: call.axis(2, grad.rank())?, logarithm };
    ir::apply(SoftmaxBackward(softmax), &[&grad, &result])?.reshape_to(call.shape())
}

/// The axis and the direction are at `first` and after.
pub fn sort(call: &Call, first: usize) -> Result<Vec<Option<Tensor>>> {
    call.reshaped(ordered(call)?.sort(call.integer(first)?, call.flag(first + 1))?.into())
}

pub fn topk(call: &Call) -> Result<Vec<Option<Tensor>>> {
    let x = ordered(call)?;
    let count = call.integer(1)?;
    let axis = call.integer(2)?;
    if call.flag(3) {
        return call.reshaped(x.topk(axis, count)?.into());
    }
    let (values, positions) = x.sort(axis, false)?;
    call.reshaped([values.narrow(axis, 0, count)?, positions.narrow(axis, 0, count)?])
}
