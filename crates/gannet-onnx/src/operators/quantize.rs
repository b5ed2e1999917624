//! Quantised operators. They give the standard's results, computed in floats, so they are no faster than those.

use gannet_core::{Dtype, Result, Tensor};

use super::Operator::{Plain, Several, Values};
use super::conv::convolution;
use super::{Table, along, axis_of, expect_rank, length, plus, widened};
use crate::call::Call;
use crate::host::number;
use crate::kind::Kind;
use crate::program::Value;

pub(super) const OPERATORS: Table = &[
    ("QuantizeLinear", Values(quantize_linear)),
    ("DequantizeLinear", Plain(dequantize_linear)),
    ("DynamicQuantizeLinear", Several(dynamic_quantize)),
    ("MatMulInteger", Plain(|call| integer_product(call, [0, 2], [1, 3]))),
    ("ConvInteger", Plain(|call| integer_convolution(call, [0, 2], [1, 3]))),
    ("QLinearMatMul", Values(quantized_product)),
    ("QLinearConv", Values(quantized_convolution)),
];

/// Sums of this many products of bytes less their zero points stay below 2²⁴, so `f32` holds them exactly.
const EXACT_TERMS: usize = 256;

/// The scale or zero point at `index`, made to broadcast against `x`.
fn parameter(call: &Call, index: usize, x: &Tensor, dtype: Dtype) -> Result<Option<Tensor>> {
    let Some(given) = call.optional(index)? else { return Ok(None) };
    let (given, block) = (given.cast(dtype)?, length(call.int("block_size", 0)?)?);
    if given.numel() == 1 {
        return given.reshape(&[]).map(Some);
    }
    let axis = axis_of(call.int("axis", 1)?, x.rank())?;
    let len = x.shape()[axis];
    Ok(Some(match block {
        0 => along(&given, axis, x.rank())?,
        _ => given.repeat_interleave(axis as isize, block.min(len))?.narrow(axis as isize, 0, len)?,
    }))
}

/// `x`, which is already divided by its scale, as `kind`.
fn quantized(x: &Tensor, zero: Option<&Tensor>, kind: Kind, saturate: bool) -> Result<Value> {
    let tensor = match kind.range() {
        Some((least, greatest)) => plus(x.round()?, zero)?.clamp(least, greatest)?.cast(kind.dtype())?,
        None => kind.convert(&plus(x.clone(), zero)?, saturate)?,
    };
    Ok(Value::Tensor(tensor, kind))
}

fn quantize_linear(call: &Call) -> Result<Vec<Value>> {
    let kind =
        if call.has(2) { call.kind_at(2)? } else { call.kind("output_dtype")?.unwrap_or(Kind::Native(Dtype::U8)) };
    let precision = call.kind("precision")?.unwrap_or(call.kind_at(1)?).dtype();
    // Only from opset 23 on does the standard divide in half floats. ONNX Runtime divides in `f32`.
    let precision = if call.opset < 23 && precision.size_of() == 2 { Dtype::F32 } else { precision };
    let x = call.tensor(0)?.cast(precision)?;
    let scaled = widened(&x.div(&parameter(call, 1, &x, precision)?.expect("its type was read"))?)?;
    Ok(vec![quantized(&scaled, parameter(call, 2, &x, scaled.dtype())?.as_ref(), kind, call.flag("saturate", true)?)?])
}

fn dequantize_linear(call: &Call) -> Result<Tensor> {
    let (x, scale_kind) = (call.tensor(0)?.cast(Dtype::F32)?, call.kind_at(1)?);
    let centred = parameter(call, 2, &x, Dtype::F32)?.map_or(Ok(x.clone()), |zero| x.sub(&zero))?;
    let scale = parameter(call, 1, &x, Dtype::F32)?.expect("its type was read");
    centred.mul(&scale)?.cast(call.kind("output_dtype")?.unwrap_or(scale_kind).dtype())
}

fn dynamic_quantize(call: &Call) -> Result<Vec<Tensor>> {
    let x = call.tensor(0)?;
    let (all, zero) = (x.flatten()?, number(0.0, &x)?);
    let (low, high) = (all.amin(0, false)?.minimum(&zero)?, all.amax(0, false)?.maximum(&zero)?);
    let scale = high.sub(&low)?.div_scalar(255.0)?.mask_fill(&high.eq(&low)?, 1.0)?;
    let zero_point = low.div(&scale)?.neg()?.clamp(0.0, 255.0)?.round()?;
    let y = quantized(&x.div(&scale)?, Some(&zero_point), Kind::Native(Dtype::U8), true)?;
    Ok(vec![y.tensor()?.clone(), scale, zero_point.cast(Dtype::U8)?])
}

/// The input at `index` as `F32`, which applies to the rows of a matrix if it is a list.
fn per_row(call: &Call, index: usize) -> Result<Option<Tensor>> {
    let upright = |x: Tensor| if x.rank() == 1 && x.numel() > 1 { x.unsqueeze(1) } else { Ok(x) };
    call.optional(index)?.map(|x| upright(x.cast(Dtype::F32)?)).transpose()
}

/// `x - zero` as `dtype`.
pub(crate) fn centred(x: &Tensor, zero: Option<Tensor>, dtype: Dtype) -> Result<Tensor> {
    let zero = zero.map(|zero| if zero.numel() == 1 { zero.reshape(&[]) } else { Ok(zero) }).transpose()?;
    zero.map_or_else(|| x.cast(dtype), |zero| x.cast(dtype)?.sub(&zero.cast(dtype)?))
}

/// The `I32` product of two inputs, each given with the place of its zero point.
fn integer_product(call: &Call, [left, left_zero]: [usize; 2], [right, right_zero]: [usize; 2]) -> Result<Tensor> {
    let a = centred(&call.tensor(left)?, per_row(call, left_zero)?, Dtype::F32)?;
    let b = centred(&call.tensor(right)?, call.optional(right_zero)?, Dtype::F32)?;
    expect_rank(&a, 1)?;
    expect_rank(&b, 1)?;
    if matches!(call.kind_at(left)?, Kind::Float(_)) {
        return a.matmul(&b);
    }
    let (inner, rows) = (a.shape()[a.rank() - 1], b.rank().saturating_sub(2));
    require!(b.shape()[rows] == inner, Shape, "the inner sizes of {:?} and {:?} differ", a.shape(), b.shape());
    let part = |start: usize| {
        let len = EXACT_TERMS.min(inner - start);
        a.narrow(-1, start, len)?.matmul(&b.narrow(rows as isize, start, len)?)?.cast(Dtype::I32)
    };
    let end = if a.numel() == 0 || b.numel() == 0 { 0 } else { inner };
    (EXACT_TERMS..end).step_by(EXACT_TERMS).try_fold(part(0)?, |total, start| total.add(&part(start)?))
}

/// In `F64`, whose rounding errors are far below one.
fn integer_convolution(
    call: &Call,
    [input, input_zero]: [usize; 2],
    [filter, filter_zero]: [usize; 2],
) -> Result<Tensor> {
    let (x, weight) = (centred(&call.tensor(input)?, call.optional(input_zero)?, Dtype::F64)?, call.tensor(filter)?);
    let zeros = call.optional(filter_zero)?.map(|zeros| along(&zeros, 0, weight.rank())).transpose()?;
    convolution(call, &x, &centred(&weight, zeros, Dtype::F64)?, None)?.round()?.cast(Dtype::I32)
}

/// `sums` times `scale`, quantised by the inputs at 6 and 7.
fn requantized(call: &Call, sums: &Tensor, scale: &Tensor) -> Result<Vec<Value>> {
    let single = |index| call.tensor(index)?.cast(Dtype::F32)?.reshape(&[]);
    let scaled = sums.cast(Dtype::F32)?.mul(&scale.div(&single(6)?)?)?;
    Ok(vec![quantized(&scaled, Some(&single(7)?), call.kind_at(7)?, true)?])
}

fn quantized_product(call: &Call) -> Result<Vec<Value>> {
    let left_scale = per_row(call, 1)?.ok_or_else(|| crate::program::missing("input 1"))?;
    requantized(call, &integer_product(call, [0, 2], [3, 5])?, &left_scale.mul(&call.tensor(4)?.cast(Dtype::F32)?)?)
}

fn quantized_convolution(call: &Call) -> Result<Vec<Value>> {
    let sums = integer_convolution(call, [0, 2], [3, 5])?;
    let per_channel = |x: Tensor| along(&x, 1, sums.rank());
    let scale = per_channel(call.tensor(1)?.mul(&call.tensor(4)?)?.cast(Dtype::F32)?)?;
    requantized(call, &plus(sums.clone(), call.optional(8)?.map(per_channel).transpose()?.as_ref())?, &scale)
}
