//! The standard's quantised operators.

use gannet_core::{Dtype, Result, Tensor};

use super::Operator::{Plain, Several, Values};
use super::integer::{as_column, integer_convolution, integer_product};
use super::{Table, along, axis_of, length, plus, widened};
use crate::call::Call;
use crate::host::number;
use crate::kind::Kind;
use crate::program::Value;

pub(super) const OPERATORS: Table = &[
    ("QuantizeLinear", Values(quantize_linear)),
    ("DequantizeLinear", Plain(dequantize_linear)),
    ("DynamicQuantizeLinear", Several(|call| Ok(dynamically_quantized(&call.tensor(0)?)?.into()))),
    ("MatMulInteger", Plain(|call| integer_product(call, &call.tensor(0)?, call.optional(2)?, sum_type(call)?))),
    ("ConvInteger", Plain(|call| integer_convolution(call, sum_type(call)?))),
    ("QLinearMatMul", Values(quantized_product)),
    ("QLinearConv", Values(quantized_convolution)),
];

/// The attribute of a product of integers whose one reader casts it to `f32`.
pub(crate) const GIVES_FLOATS: &str = "gives floats";

fn sum_type(call: &Call) -> Result<Dtype> {
    Ok(if call.flag(GIVES_FLOATS, false)? { Dtype::F32 } else { Dtype::I32 })
}

/// The scale or zero point at `index`, made to broadcast against `x`.
fn parameter(call: &Call, index: usize, x: &Tensor, dtype: Dtype) -> Result<Option<Tensor>> {
    let Some(given) = call.optional(index)? else { return Ok(None) };
    let given = given.cast(dtype)?;
    let block = length(call.int("block_size", 0)?)?;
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
pub(super) fn quantized(x: &Tensor, zero: Option<&Tensor>, kind: Kind, saturate: bool) -> Result<Value> {
    let tensor = match kind.range() {
        Some((least, greatest)) => plus(x.round()?, zero)?.clamp(least, greatest)?.cast(kind.dtype())?,
        None => kind.convert(&plus(x.clone(), zero)?, saturate)?,
    };
    Ok(Value::Tensor(tensor, kind))
}

pub(super) fn quantize_linear(call: &Call) -> Result<Vec<Value>> {
    let kind =
        if call.has(2) { call.kind_at(2)? } else { call.kind("output_dtype")?.unwrap_or(Kind::Native(Dtype::U8)) };
    let precision = call.kind("precision")?.unwrap_or(call.kind_at(1)?).dtype();
    // Only from opset 23 on does the standard divide in half floats. ONNX Runtime divides in `f32`.
    let precision = if call.opset < 23 && precision.size_of() == 2 { Dtype::F32 } else { precision };
    let x = call.tensor(0)?.cast(precision)?;
    let scaled = widened(&x.div(&parameter(call, 1, &x, precision)?.expect("its type was read"))?)?;
    Ok(vec![quantized(&scaled, parameter(call, 2, &x, scaled.dtype())?.as_ref(), kind, call.flag("saturate", true)?)?])
}

pub(super) fn dequantize_linear(call: &Call) -> Result<Tensor> {
    let x = call.tensor(0)?.cast(Dtype::F32)?;
    let scale_kind = call.kind_at(1)?;
    let centred = parameter(call, 2, &x, Dtype::F32)?.map_or(Ok(x.clone()), |zero| x.sub(&zero))?;
    let scale = parameter(call, 1, &x, Dtype::F32)?.expect("its type was read");
    centred.mul(&scale)?.cast(call.kind("output_dtype")?.unwrap_or(scale_kind).dtype())
}

/// `x` in unsigned bytes over its whole range, with their scale and their zero point.
pub(super) fn dynamically_quantized(x: &Tensor) -> Result<[Tensor; 3]> {
    let all = x.flatten()?;
    let zero = number(0.0, x)?;
    let low = all.amin(0, false)?.minimum(&zero)?;
    let high = all.amax(0, false)?.maximum(&zero)?;
    let scale = high.sub(&low)?.div_scalar(255.0)?.mask_fill(&high.eq(&low)?, 1.0)?;
    let zero_point = low.div(&scale)?.neg()?.clamp(0.0, 255.0)?.round()?;
    let y = quantized(&x.div(&scale)?, Some(&zero_point), Kind::Native(Dtype::U8), true)?;
    Ok([y.tensor()?.clone(), scale, zero_point.cast(Dtype::U8)?])
}

/// `sums` times `scale`, quantised by the inputs at 6 and 7.
fn requantized(call: &Call, sums: &Tensor, scale: &Tensor) -> Result<Vec<Value>> {
    let single = |index| call.tensor(index)?.cast(Dtype::F32)?.reshape(&[]);
    let scaled = sums.mul(&scale.div(&single(6)?)?)?;
    Ok(vec![quantized(&scaled, Some(&single(7)?), call.kind_at(7)?, true)?])
}

fn quantized_product(call: &Call) -> Result<Vec<Value>> {
    let scale = as_column(call.tensor(1)?.cast(Dtype::F32)?)?.mul(&call.tensor(4)?.cast(Dtype::F32)?)?;
    requantized(call, &integer_product(call, &call.tensor(0)?, call.optional(2)?, Dtype::F32)?, &scale)
}

fn quantized_convolution(call: &Call) -> Result<Vec<Value>> {
    let sums = integer_convolution(call, Dtype::F32)?;
    let per_channel = |x: Tensor| along(&x.cast(Dtype::F32)?, 1, sums.rank());
    let scale = per_channel(call.tensor(1)?.mul(&call.tensor(4)?)?)?;
    requantized(call, &plus(sums.clone(), call.optional(8)?.map(per_channel).transpose()?.as_ref())?, &scale)
}
