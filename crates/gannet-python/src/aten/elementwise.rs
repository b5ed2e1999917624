//! Elementwise operators that need more than a method of `Tensor`, and PyTorch's promotion of dtypes.

use std::cmp::Ordering;

use gannet_core::ir::kernels::math::Function::{Fmod, GeluErfSlope, GeluSlope};
use gannet_core::{Dtype, Result, Tensor};

use super::call::{Call, unsupported, working_dtype};
use super::{Number, shapes};

/// The dtype in which arithmetic that gives the call's result is done. Booleans count as 0 and 1.
pub fn arithmetic_dtype(call: &Call) -> Dtype {
    if call.dtype() == Dtype::Bool { Dtype::U8 } else { working_dtype(call.dtype()) }
}

/// What decides between two operands' dtypes first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Category {
    Bool,
    Integer,
    Float,
}

/// What decides within a category.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Priority {
    Number,
    TensorWithoutAxes,
    Tensor,
}

fn category(dtype: Dtype) -> Category {
    match dtype {
        Dtype::Bool => Category::Bool,
        _ if dtype.is_float() => Category::Float,
        _ => Category::Integer,
    }
}

/// The narrowest dtype that holds both, of one category.
fn wider(a: Dtype, b: Dtype) -> Dtype {
    if a.size_of() != b.size_of() {
        std::cmp::max_by_key(a, b, |dtype| dtype.size_of())
    } else if a == b {
        a
    } else if a.is_float() {
        Dtype::F32
    } else {
        Dtype::I32
    }
}

fn dtype_and_priority(call: &Call, place: usize) -> Result<(Dtype, Priority)> {
    if let Some(tensor) = call.optional_tensor(place) {
        return Ok((tensor.dtype(), if tensor.rank() > 0 { Priority::Tensor } else { Priority::TensorWithoutAxes }));
    }
    let dtype = match call.number(place)? {
        Number::Bool(_) => Dtype::Bool,
        Number::Int(_) => Dtype::I64,
        Number::Float(_) => Dtype::F32,
    };
    Ok((dtype, Priority::Number))
}

/// The dtype in which the first two arguments are compared.
pub fn promoted_dtype(call: &Call) -> Result<Dtype> {
    let (first, first_priority) = dtype_and_priority(call, 0)?;
    let (second, second_priority) = dtype_and_priority(call, 1)?;
    Ok(match (category(first), first_priority).cmp(&(category(second), second_priority)) {
        Ordering::Greater => first,
        Ordering::Less => second,
        Ordering::Equal => wider(first, second),
    })
}

/// The first operand, and the second times the third.
fn terms(call: &Call) -> Result<[Tensor; 2]> {
    let dtype = arithmetic_dtype(call);
    let second = call.operand(1, dtype)?;
    let scaled = if call.float(2)? == 1.0 { second } else { second.mul(&call.operand(2, dtype)?)? };
    Ok([call.operand(0, dtype)?, scaled])
}

pub fn add(call: &Call) -> Result<Tensor> {
    let [first, second] = terms(call)?;
    shapes::joined_slices(&first, &second).unwrap_or_else(|| first.add(&second))
}

pub fn sub(call: &Call) -> Result<Tensor> {
    let [first, second] = terms(call)?;
    first.sub(&second)
}

pub fn div_rounded(call: &Call) -> Result<Tensor> {
    let dtype = arithmetic_dtype(call);
    let (a, b) = (call.operand(0, dtype)?, call.operand(1, dtype)?);
    match call.text(2) {
        None => a.div(&b),
        Some("floor") => a.floor_div(&b),
        // PyTorch rounds a quotient of half floats before it truncates that.
        Some(_) if dtype.is_float() => a.div(&b)?.cast(call.dtype())?.trunc(),
        Some(_) => a.sub(&fmod(&a, &b)?)?.floor_div(&b),
    }
}

/// The remainder with the sign of `a`.
pub fn fmod(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    if a.dtype().is_float() {
        return formula!("fmod", |a, b| a.call_with(Fmod, &[b])).apply(&[a, b], &[], a.dtype());
    }
    let without_overshoot =
        formula!("fmod", |floored, a, b| (floored.sign() * a.sign()).lt(0.0).select(floored - b, floored));
    without_overshoot.apply(&[&a.rem(b)?, a, b], &[], a.dtype())
}

pub fn pow_scalar(call: &Call) -> Result<Tensor> {
    let x = call.operand(0, arithmetic_dtype(call))?;
    let exponent = call.float(1)?;
    match exponent {
        1.0 => Ok(x),
        2.0 => x.square(),
        _ => x.pow_scalar(exponent),
    }
}

/// PyTorch's is 0 for NaN.
pub fn sign(x: &Tensor) -> Result<Tensor> {
    formula!("sign", |x| x.gt(0.0) - x.lt(0.0)).apply(&[x], &[], x.dtype())
}

pub fn clamp(call: &Call) -> Result<Tensor> {
    let dtype = arithmetic_dtype(call);
    let mut x = call.operand(0, dtype)?;
    if let Some(least) = call.optional_operand(1, dtype)? {
        x = x.maximum(&least)?;
    }
    if let Some(most) = call.optional_operand(2, dtype)? {
        x = x.minimum(&most)?;
    }
    Ok(x)
}

pub fn bitwise_not(call: &Call) -> Result<Tensor> {
    if call.dtype() == Dtype::Bool { call.tensor(0)?.not() } else { call.tensor(0)?.bit_not() }
}

pub fn elu(call: &Call) -> Result<Tensor> {
    let x = call.widened(0)?;
    let alpha = call.float(1)?;
    let scale = call.float(2)?;
    let input_scale = call.float(3)?;
    let negative = x.mul_scalar(input_scale)?.expm1()?.mul_scalar(alpha * scale)?;
    x.gt_scalar(0.0)?.where_cond(&x.mul_scalar(scale)?, &negative)
}

fn is_tanh_form(call: &Call, place: usize) -> Result<bool> {
    match call.text(place) {
        Some("tanh") => Ok(true),
        Some("none") => Ok(false),
        _ => Err(unsupported("this approximation")),
    }
}

pub fn gelu(call: &Call) -> Result<Tensor> {
    if is_tanh_form(call, 1)? { call.widened(0)?.gelu() } else { call.widened(0)?.gelu_erf() }
}

pub fn gelu_backward(call: &Call) -> Result<Tensor> {
    let formula = if is_tanh_form(call, 2)? {
        formula!("gelu_backward", |grad, x| grad * x.call(GeluSlope))
    } else {
        formula!("gelu_erf_backward", |grad, x| grad * x.call(GeluErfSlope))
    };
    formula.apply(&[call.tensor(0)?, call.tensor(1)?], &[], call.dtype())
}

pub fn threshold_backward(call: &Call) -> Result<Tensor> {
    let (grad, x) = (call.tensor(0)?, call.tensor(1)?);
    // A plan knows this form as a ReLU's gradient.
    if call.float(2)? == 0.0 {
        return formula!("relu_backward", |grad, x| grad.where_positive(x)).apply(&[grad, x], &[], call.dtype());
    }
    grad.mask_fill(&x.le(&call.operand(2, x.dtype())?)?, 0.0)
}
