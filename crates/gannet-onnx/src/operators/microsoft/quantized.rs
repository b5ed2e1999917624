//! Operators on bytes with scales and zero points. Products run in integers, and the rest in floats.

use gannet_core::{Dtype, Result, Tensor};

use super::standard;
use crate::call::Call;
use crate::operators::Operator::{Plain, Several, Values};
use crate::operators::integer::{as_column, centred, integer_product};
use crate::operators::quantize::{dequantize_linear, dynamically_quantized, quantize_linear, quantized};
use crate::operators::{Table, axis_of, cat, dims, expect_rank, moved, plus, product, reshaped};
use crate::program::Value;

pub(super) const OPERATORS: Table = &[
    ("QuantizeLinear", Values(quantize_linear)),
    ("DequantizeLinear", Plain(dequantize_linear)),
    ("DynamicQuantizeMatMul", Plain(dynamic_product)),
    ("MatMulIntegerToFloat", Plain(scaled_product)),
    ("DynamicQuantizeLSTM", Several(quantized_lstm)),
    ("QGemm", Values(quantized_gemm)),
    ("QLinearAdd", Values(|call| binary(call, Tensor::add))),
    ("QLinearMul", Values(|call| binary(call, Tensor::mul))),
    ("QLinearSigmoid", Values(|call| quantized_output(call, &dequantized_input(call, 0)?.sigmoid()?, 3))),
    ("QLinearLeakyRelu", Values(leaky_relu)),
    ("QLinearSoftmax", Values(softmax)),
    ("QLinearAveragePool", Values(|call| pooled(call, "AveragePool"))),
    ("QLinearGlobalAveragePool", Values(|call| pooled(call, "GlobalAveragePool"))),
    ("QLinearWhere", Values(select)),
    ("QLinearConcat", Values(concatenate)),
];

/// What the bytes at `index` stand for, with their scale and their zero point in the next two inputs.
fn dequantized_input(call: &Call, index: usize) -> Result<Tensor> {
    centred(&call.tensor(index)?, call.optional(index + 2)?, Dtype::F32)?.mul(&call.tensor(index + 1)?.reshape(&[])?)
}

/// `y` in bytes, with the scale at `index` and the zero point after it. Without that they are like the first input's.
fn quantized_output(call: &Call, y: &Tensor, index: usize) -> Result<Vec<Value>> {
    let zero = call.optional(index + 1)?.map(|zero| zero.cast(Dtype::F32)?.reshape(&[])).transpose()?;
    let kind = call.kind_at(if zero.is_some() { index + 1 } else { 0 })?;
    Ok(vec![quantized(&y.div(&call.tensor(index)?.reshape(&[])?)?, zero.as_ref(), kind, true)?])
}

fn binary(call: &Call, op: fn(&Tensor, &Tensor) -> Result<Tensor>) -> Result<Vec<Value>> {
    quantized_output(call, &op(&dequantized_input(call, 0)?, &dequantized_input(call, 3)?)?, 6)
}

fn dynamic_product(call: &Call) -> Result<Tensor> {
    let [a, scale, zero] = dynamically_quantized(&call.tensor(0)?)?;
    let y = integer_product(call, &a, Some(zero), Dtype::F32)?.mul(&scale.mul(&call.tensor(2)?)?)?;
    plus(y, call.optional(4)?.as_ref())
}

fn scaled_product(call: &Call) -> Result<Tensor> {
    let sums = integer_product(call, &call.tensor(0)?, call.optional(4)?, Dtype::F32)?;
    let a_scale = call.tensor(2)?;
    let scale = as_column(a_scale.cast(Dtype::F32)?)?.mul(&call.tensor(3)?.cast(Dtype::F32)?)?;
    plus(sums.mul(&scale)?.cast(a_scale.dtype())?, call.optional(6)?.as_ref())
}

/// Its inputs and its state stay floats here, where ONNX Runtime rounds them to bytes at each step.
fn quantized_lstm(call: &Call) -> Result<Vec<Tensor>> {
    // The scales are at `scale_index`, and the zero points after them.
    let weight = |index: usize, scale_index: usize| {
        let bytes = call.tensor(index)?;
        let [directions, _, _] = dims(&bytes)?;
        let per_direction = |x: Tensor| reshaped(&x, &[directions, 1, x.numel() / directions.max(1)]);
        let zeros = per_direction(call.tensor(scale_index + 1)?)?;
        let scales = per_direction(call.tensor(scale_index)?)?;
        centred(&bytes, Some(zeros), Dtype::F32)?.mul(&scales)?.t()
    };
    let mut inputs = vec![call.optional(0)?, Some(weight(1, 8)?), Some(weight(2, 10)?)];
    for index in 3..8 {
        inputs.push(call.optional(index)?);
    }
    standard(call, "LSTM", inputs)
}

fn quantized_gemm(call: &Call) -> Result<Vec<Value>> {
    let a = if call.flag("transA", false)? { call.tensor(0)?.t()? } else { call.tensor(0)? };
    let bias = call.optional(6)?.map(|bias| bias.cast(Dtype::F32)).transpose()?;
    let sums = plus(integer_product(call, &a, call.optional(2)?, Dtype::F32)?, bias.as_ref())?;
    let y = sums.mul(&call.tensor(1)?.mul(&call.tensor(4)?)?.mul_scalar(call.float("alpha", 1.0)?)?)?;
    if call.has(7) { quantized_output(call, &y, 7) } else { Ok(vec![y.into()]) }
}

fn select(call: &Call) -> Result<Vec<Value>> {
    let y = call.tensor(0)?.where_cond(&dequantized_input(call, 1)?, &dequantized_input(call, 4)?)?;
    quantized_output(call, &y, 7)
}

fn leaky_relu(call: &Call) -> Result<Vec<Value>> {
    let x = dequantized_input(call, 0)?;
    quantized_output(call, &x.lt_scalar(0.0)?.where_cond(&x.mul_scalar(call.float("alpha", 0.01)?)?, &x)?, 3)
}

fn softmax(call: &Call) -> Result<Vec<Value>> {
    let x = dequantized_input(call, 0)?;
    let axis = axis_of(call.int("axis", -1)?, x.rank())?;
    // Before opset 13 it is over all the axes from that one on.
    let joined = [&x.shape()[..axis], &[product(&x.shape()[axis..])]].concat();
    let rows = if call.int("opset", 13)? < 13 { reshaped(&x, &joined)? } else { x.clone() };
    quantized_output(call, &reshaped(&rows.softmax(axis as isize)?, x.shape())?, 3)
}

fn pooled(call: &Call, operator: &str) -> Result<Vec<Value>> {
    let x = dequantized_input(call, 0)?;
    expect_rank(&x, 3)?;
    let channels = if call.flag("channels_last", false)? { x.rank() - 1 } else { 1 };
    let y = standard(call, operator, [Some(moved(&x, channels, 1)?)])?.remove(0);
    quantized_output(call, &moved(&y, 1, channels)?, 3)
}

fn concatenate(call: &Call) -> Result<Vec<Value>> {
    // After the output's scale and zero point, each part comes with its own.
    let firsts = (2..call.values.len().max(3)).step_by(3);
    let parts = firsts.map(|index| dequantized_input(call, index)).collect::<Result<Vec<_>>>()?;
    quantized_output(call, &cat(&parts, axis_of(call.int("axis", 0)?, parts[0].rank())?)?, 0)
}
