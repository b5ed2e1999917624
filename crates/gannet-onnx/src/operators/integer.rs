//! Exact products and convolutions of bytes less their zero points.
//!
//! One matrix of bytes, or a filter without groups, goes to the integer kernels. The rest is computed in floats that are
//! wide enough to be exact.

use gannet_core::ir::kernels::Layout;
use gannet_core::ops::quantized::ByteMatrix;
use gannet_core::{Dtype, Result, Tensor};

use super::conv::convolution;
use super::window::{Slide, slides};
use super::{along, cat, expect_rank, lengths, moved, product, reshaped, signed};
use crate::call::Call;
use crate::host;
use crate::kind::Kind;
use crate::program::{Attribute, Node, Value};

/// Sums of this many products of bytes less their zero points stay below 2²⁴, so `f32` holds them exactly.
const EXACT_TERMS: usize = 256;

/// The attributes of a node whose weight has become the panels of a [`ByteMatrix`]: the rest of that, the weight's shape,
/// and whether it was signed.
const ZEROS: &str = "packed zeros";
const SUMS: &str = "packed sums";
const SHAPE: &str = "packed shape";
const IS_SIGNED: &str = "packed from signed";

/// Which inputs of a product of integers are its weight and that weight's zero points.
fn weight_inputs(node: &Node) -> Option<[usize; 2]> {
    Some(match node.op.trim_start_matches("com.microsoft.") {
        "MatMulInteger" | "ConvInteger" | "DynamicQuantizeMatMul" => [1, 3],
        "QLinearMatMul" | "QLinearConv" | "QGemm" => [3, 5],
        "MatMulIntegerToFloat" => [1, 5],
        "QAttention" => [1, 7],
        _ => return None,
    })
}

/// The order in which the axes of a weight of this `rank` make `[terms, columns]`, if they can.
fn matrix_order(node: &Node, rank: usize) -> Option<Vec<usize>> {
    if node.op.contains("Conv") {
        if rank <= 2 || node.int("group", 1).ok()? != 1 {
            return None;
        }
        return Some((2..rank).chain([1, 0]).collect());
    }
    if rank != 2 {
        return None;
    }
    Some(if node.flag("transB", false).ok()? { vec![1, 0] } else { vec![0, 1] })
}

fn bytes_in(value: &Value) -> Option<&Tensor> {
    match value {
        Value::Tensor(tensor, Kind::Native(Dtype::I8 | Dtype::U8)) if tensor.numel() > 0 => Some(tensor),
        _ => None,
    }
}

/// The `weight` of `node` for the integer kernels, if they can take it.
fn packed(node: &Node, weight: &Value, zeros: Option<&Tensor>) -> Result<Option<ByteMatrix>> {
    let Some(weight) = bytes_in(weight) else { return Ok(None) };
    let Some(order) = matrix_order(node, weight.rank()) else { return Ok(None) };
    let columns = weight.shape()[order[order.len() - 1]];
    let zeros = zeros.map_or_else(|| host::number(0.0, weight), |zeros| zeros.to(weight.device()))?;
    if zeros.numel() != 1 && zeros.shape() != [columns] {
        return Ok(None);
    }
    let matrix = reshaped(&weight.permute(&signed(&order))?, &[weight.numel() / columns, columns])?;
    ByteMatrix::new(&matrix, &zeros).map(Some)
}

/// Packs the weight of `node` for good, if it and its zero points are among the `constants`. It returns the place of that
/// input, and what is to stand there.
pub(crate) fn pack_weight(node: &mut Node, constants: &[Option<Value>]) -> Option<(usize, Value)> {
    let [index, zero_index] = weight_inputs(node)?;
    let weight = constants[node.input(index)?].as_ref()?;
    let zeros = match node.input(zero_index) {
        Some(slot) => Some(constants[slot].as_ref()?.tensor().ok()?),
        None => None,
    };
    let matrix = packed(node, weight, zeros).ok()??;
    let bytes = bytes_in(weight)?;
    node.attributes.extend([
        (ZEROS.into(), Attribute::Tensor(matrix.zeros.into())),
        (SUMS.into(), Attribute::Tensor(matrix.sums.into())),
        (SHAPE.into(), Attribute::Ints(bytes.shape().iter().map(|&len| len as i64).collect())),
        (IS_SIGNED.into(), Attribute::Int((bytes.dtype() == Dtype::I8).into())),
    ]);
    Some((index, matrix.panels.into()))
}

/// What [`pack_weight`] has made of the weight of `node`, whose `panels` are given, and its shape.
fn packed_before(node: &Node, panels: &Tensor) -> Result<Option<(ByteMatrix, Vec<usize>)>> {
    let Some(shape) = node.ints(SHAPE)? else { return Ok(None) };
    let (Some(Attribute::Tensor(zeros)), Some(Attribute::Tensor(sums))) = (node.attribute(ZEROS), node.attribute(SUMS))
    else {
        return Ok(None);
    };
    let zeros = zeros.tensor()?.to(panels.device())?;
    let sums = sums.tensor()?.to(panels.device())?;
    Ok(Some((ByteMatrix { panels: panels.clone(), zeros, sums }, lengths(shape)?)))
}

/// The reverse of [`pack_weight`].
pub(crate) fn unpacked_weight(node: &Node, constants: &[Option<Value>]) -> Result<Option<(usize, Value)>> {
    let Some([index, _]) = weight_inputs(node) else { return Ok(None) };
    let Some(panels) = node.input(index).and_then(|slot| constants[slot].as_ref()) else { return Ok(None) };
    let Some((matrix, shape)) = packed_before(node, panels.tensor()?)? else { return Ok(None) };
    let order = matrix_order(node, shape.len()).expect("it was packed");
    let unsigned = matrix.unsigned(product(&shape) / matrix.zeros.numel())?;
    let bytes = if node.flag(IS_SIGNED, false)? { unsigned.add_scalar(128.0)?.cast(Dtype::I8)? } else { unsigned };
    let in_order = reshaped(&bytes, &order.iter().map(|&axis| shape[axis]).collect::<Vec<_>>())?;
    let weight = in_order.permute(&signed(&Layout::inverse_order(&order)))?;
    Ok(Some((index, weight.into())))
}

/// The node's weight for the integer kernels with its shape, if they can take it.
fn weight_of(call: &Call) -> Result<Option<(ByteMatrix, Vec<usize>)>> {
    let [index, zero_index] = weight_inputs(call).expect("it is a product of integers");
    let weight = call.tensor(index)?;
    if let Some(known) = packed_before(call, &weight)? {
        return Ok(Some(known));
    }
    let matrix = packed(call, &call.value(index)?.lend_kind(weight.clone()), call.optional(zero_index)?.as_ref())?;
    Ok(matrix.map(|matrix| (matrix, weight.shape().into())))
}

/// `x - zero` as `dtype`.
pub(super) fn centred(x: &Tensor, zero: Option<Tensor>, dtype: Dtype) -> Result<Tensor> {
    let x = x.cast(dtype)?;
    let Some(zero) = zero else { return Ok(x) };
    let zero = if zero.numel() == 1 { zero.reshape(&[])? } else { zero };
    x.sub(&zero.cast(dtype)?)
}

/// A vector of scales or zero points as a column, so that it has one for each row. Anything else stays as it is.
pub(super) fn as_column(x: Tensor) -> Result<Tensor> {
    if x.rank() == 1 && x.numel() > 1 { x.unsqueeze(1) } else { Ok(x) }
}

fn expect_bytes(x: &Tensor) -> Result<()> {
    require!(matches!(x.dtype(), Dtype::I8 | Dtype::U8), Dtype, "the input is {}, but the weight is bytes", x.dtype());
    Ok(())
}

/// The product of `a` and the node's weight, each less its zero points, as `I32` or `F32`.
pub(super) fn integer_product(call: &Call, a: &Tensor, a_zeros: Option<Tensor>, dtype: Dtype) -> Result<Tensor> {
    expect_rank(a, 1)?;
    let a_zeros = a_zeros.map(as_column).transpose()?;
    let Some((matrix, shape)) = weight_of(call)? else { return product_in_floats(call, a, a_zeros, dtype) };
    expect_bytes(a)?;
    let (rows, terms) = a.shape().split_at(a.rank() - 1);
    require!(
        terms[0] == product(&shape) / matrix.zeros.numel(),
        Shape,
        "the inner sizes of {:?} and {shape:?} differ",
        a.shape()
    );
    let a_zeros = match a_zeros {
        Some(zeros) if zeros.numel() != 1 => zeros.broadcast_to(&[rows, &[1]].concat())?,
        Some(zero) => zero,
        None => host::number(0.0, a)?,
    };
    matrix.multiply(a, &a_zeros, dtype)
}

fn product_in_floats(call: &Call, a: &Tensor, a_zeros: Option<Tensor>, dtype: Dtype) -> Result<Tensor> {
    let [index, zero_index] = weight_inputs(call).expect("it is a product of integers");
    let is_integer = !a.dtype().is_float();
    let b = call.tensor(index)?;
    expect_rank(&b, 1)?;
    let b = if call.flag("transB", false)? { b.t()? } else { b };
    let b = centred(&b, call.optional(zero_index)?, Dtype::F32)?;
    let a = centred(a, a_zeros, Dtype::F32)?;
    if !is_integer {
        return a.matmul(&b);
    }
    let inner = a.shape()[a.rank() - 1];
    let rows = b.rank().saturating_sub(2);
    require!(b.shape()[rows] == inner, Shape, "the inner sizes of {:?} and {:?} differ", a.shape(), b.shape());
    let part = |start: usize| {
        let len = EXACT_TERMS.min(inner - start);
        a.narrow(-1, start, len)?.matmul(&b.narrow(rows as isize, start, len)?)
    };
    if inner <= EXACT_TERMS || a.numel() == 0 || b.numel() == 0 {
        return part(0)?.cast(dtype);
    }
    let mut total = part(0)?.cast(Dtype::I32)?;
    for start in (EXACT_TERMS..inner).step_by(EXACT_TERMS) {
        total = total.add(&part(start)?.cast(Dtype::I32)?)?;
    }
    total.cast(dtype)
}

/// The convolution of the node's first input with its weight, each less its zero points, as `I32` or `F32`.
pub(super) fn integer_convolution(call: &Call, dtype: Dtype) -> Result<Tensor> {
    let (x, zero) = (call.tensor(0)?, call.optional(2)?);
    let Some((matrix, shape)) = weight_of(call)? else { return convolution_in_floats(call, &x, zero, dtype) };
    expect_bytes(&x)?;
    require!(
        x.rank() == shape.len() && x.shape()[1] == shape[1],
        Shape,
        "{:?} does not fit a weight of {shape:?}",
        x.shape()
    );
    let zero = zero.map_or_else(|| host::number(0.0, &x), |zero| zero.reshape(&[])?.cast(x.dtype()))?;
    let mut patches = moved(&x, 1, x.rank() - 1)?;
    // From the last axis on, so that the taps come to lie in row-major order.
    for (axis, slide) in slides(call, &x.shape()[2..], &shape[2..])?.iter().enumerate().rev() {
        call.interpreter.iterate(slide.taps as u64)?;
        patches = with_taps(&patches, axis + 1, slide, &zero)?;
    }
    moved(&matrix.multiply(&patches, &zero, dtype)?, x.rank() - 1, 1)
}

fn convolution_in_floats(call: &Call, x: &Tensor, zero: Option<Tensor>, dtype: Dtype) -> Result<Tensor> {
    let [index, zero_index] = weight_inputs(call).expect("it is a convolution of integers");
    let weight = call.tensor(index)?;
    // Some methods of convolution round, by far less than a half in the type that is chosen.
    let is_depthwise = weight.shape().get(1) == Some(&1) && product(&weight.shape()[2..]) <= EXACT_TERMS;
    let wide = if is_depthwise { Dtype::F32 } else { Dtype::F64 };
    let zeros = call.optional(zero_index)?.map(|zeros| along(&zeros, 0, weight.rank())).transpose()?;
    let sums = convolution(call, &centred(x, zero, wide)?, &centred(&weight, zeros, wide)?, None)?;
    sums.round()?.cast(dtype)
}

/// `x` with the windows of `slide` along `axis`, and each window's taps side by side along the last axis.
fn with_taps(x: &Tensor, axis: usize, slide: &Slide, padding: &Tensor) -> Result<Tensor> {
    let edge = |len: usize| padding.broadcast_to(&[&x.shape()[..axis], &[len], &x.shape()[axis + 1..]].concat());
    let padded = if slide.before + slide.after == 0 {
        x.clone()
    } else {
        cat(&[edge(slide.before)?, x.clone(), edge(slide.after)?], axis)?
    };
    let tap = |tap: usize| {
        let mut ranges = vec![(None, None, None); axis + 1];
        let first = tap * slide.dilation;
        let end = first + (slide.count * slide.stride).saturating_sub(slide.stride - 1);
        ranges[axis] = (Some(first as isize), Some(end as isize), Some(slide.stride as isize));
        padded.slice(&ranges)
    };
    if slide.taps == 1 { tap(0) } else { cat(&(0..slide.taps).map(tap).collect::<Result<Vec<_>>>()?, x.rank() - 1) }
}
