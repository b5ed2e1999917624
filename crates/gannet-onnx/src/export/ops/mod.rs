//! Each op as ONNX nodes. One that has no rule here is written as its decomposition.

mod convolution;
mod elementwise;
mod fused;
mod image;
mod quantized;
mod science;
mod shape;

use gannet_core::autograd::{Barrier, refs};
use gannet_core::ir::base::{Length, Lengths};
use gannet_core::ir::kernels::fused::norm::shrink_factor;
use gannet_core::ir::kernels::map::compute_type;
use gannet_core::ir::kernels::random::{Continuous, Standard};
use gannet_core::ir::kernels::reduce::Fold;
use gannet_core::ir::kernels::scan::Rule;
use gannet_core::ir::kernels::window::Sampling;
use gannet_core::ir::{self, Op, Spec};
use gannet_core::ops::elementwise::Map;
use gannet_core::ops::fused::{Attention, GatedScan, Norm, Softmax};
use gannet_core::ops::quantized::{Dequantize, QuantizedProduct};
use gannet_core::ops::update::GlobalNorm;
use gannet_core::ops::*;
use gannet_core::{Dtype, Result, Tensor};
use gannet_graph::{Branch, Loop};
use gannet_science::ops::{Fourier, Kind, Primitive};

pub(super) use elementwise::program;

use super::control;
use super::draft::{Value, int, text};
use super::imported::Imported;
use super::recorder::Recorder;
use crate::proto::data_type;

fn lengths(x: &Tensor) -> Lengths {
    ir::spec(x).lengths()
}

/// The lengths of a batch of images.
fn image_lengths(x: &Tensor) -> [Length; 4] {
    std::array::from_fn(|axis| lengths(x)[axis])
}

fn reshaped(x: &Tensor, shape: &[Length]) -> Result<Tensor> {
    ir::apply(View::Reshape(shape.into()), &[x])
}

fn broadcast(x: &Tensor, shape: &[Length]) -> Result<Tensor> {
    ir::apply(View::Broadcast(shape.into()), &[x])
}

/// The outputs of `op` on `x`, which are like `outputs`.
pub(super) fn write(to: &Recorder, op: &dyn Op, x: &[Tensor], outputs: &[Spec]) -> Result<Vec<Value>> {
    let out = &outputs[0];
    macro_rules! rules {
        ($($pattern:pat = $type:ty $(, if $condition:expr)? => $outputs:expr;)*) => {$(
            if let Some($pattern) = op.downcast::<$type>() $(&& $condition)? {
                return Ok($outputs.into());
            }
        )*};
    }
    let along = |axis: usize| [int("axis", axis as i64)];
    rules! {
        map = Map => [elementwise::map(to, map, x, out)?];
        view = View, if out.dtype.is_complex() => [to.value(&on_each_part(view, &refs(x))?)?];
        whole = Assemble, if out.dtype.is_complex() => [to.value(&on_each_part(whole, &refs(x))?)?];
        _ = Reinterpret => to.values(x)?;
        fourier = Fourier, if matches!(fourier.kind, Kind::Forward | Kind::Inverse) => [science::fourier(to, fourier, &x[0])?];
        primitive = Primitive => science::factorisation(to, primitive, x, outputs)?;
        view = View => [shape::view(to, view, &x[0])?];
        whole = Assemble => [shape::assemble(to, whole, x)?];
        _ = MatMul => [product(to, x, out.dtype)?];
        product = QuantizedProduct => [quantized::product(to, product, x)?];
        rows = Dequantize => [quantized::rows(to, *rows, x)?];
        reduction = Reduction => [reduce(to, reduction, &x[0], out.dtype)?];
        extreme = Extreme, if !extreme.position => [reduce(to, &extreme.reduction, &x[0], out.dtype)?];
        extreme = Extreme => [position(to, &extreme.reduction, &x[0])?];
        sort = ArgSort => [order(to, sort, &x[0])?];
        scan = Scan => [to.cast(running(to, scan, x)?, out.dtype)];
        _ = GatedScan => [to.node("gannet.GatedScan", &to.values(x)?)];
        select = IndexSelect => [to.node_with("Gather", &to.values(x)?, &along(select.axis))];
        gather = Gather => [to.node_with("GatherElements", &to.values(x)?, &along(gather.axis))];
        scatter = Scatter => [shape::scatter(to, scatter.axis, scatter.add, [&x[0], &x[1], &x[2]])?];
        copy = IndexCopy => [shape::scatter_slices(to, copy.axis, false, [&x[0], &x[1], &x[2]])?];
        add = IndexAdd => [shape::scatter_slices(to, add.axis, true, [&x[0], &x[1], &x[2]])?];
        convolution = Convolution => convolution::convolution(to, convolution, x)?;
        pool = MaxPool => image::max_pool(to, pool, x)?;
        resample = Resample, if !matches!(resample.samplings[0], Sampling::Filtered(_)) => [image::resample(to, resample, &x[0])?];
        softmax = Softmax => [to.node_with(if softmax.logarithm { "LogSoftmax" } else { "Softmax" }, &to.values(x)?, &along(softmax.axis))];
        // ONNX's layer norm takes its statistics in `f32`.
        norm = Norm, if norm.params.centred && out.dtype == Dtype::F32 => [fused::layer_norm(to, norm, x)?];
        norm = Norm, if !norm.params.centred => [fused::rms_norm(to, norm, x)?];
        attention = Attention => fused::attention(to, attention, x)?;
        dropout = Dropout, if x[1].rank() == 1 => [to.node("gannet.Dropout", &[to.value(&x[0])?, to.value(&x[1])?, to.number(dropout.p, Dtype::F64)])];
        draw = Draw, if x[0].rank() == 1 => [random(to, draw, x)?];
        count = Count => [counted(to, *count)?];
        _ = GlobalNorm => [global_norm(to, x, out.dtype)?];
        _ = Transfer => to.values(x)?;
        _ = Barrier => to.values(x)?;
        looping = Loop => control::write_loop(to, looping, x, outputs)?;
        branch = Branch => control::branch(to, branch, x, outputs)?;
        model = Imported => model.write(to, x)?;
    }
    let missing = || fault!(Unsupported, "{} has no form in ONNX", op.name());
    to.values(&op.decompose(&x.iter().collect::<Vec<_>>()).ok_or_else(missing)??)
}

fn counted(to: &Recorder, count: Count) -> Result<Value> {
    match count {
        Count::Scalar(length) => to.count(length),
        Count::Range(length) => Ok(to.range(to.count(Length::ZERO)?, to.count(length)?)),
    }
}

/// Like the kernel, it also sums the squares in larger units, in case they overflow.
fn global_norm(to: &Recorder, x: &[Tensor], dtype: Dtype) -> Result<Value> {
    let shrink = shrink_factor(dtype);
    let mut plain = Tensor::zeros(&[], dtype)?;
    let mut shrunk = plain.clone();
    for x in x {
        let x = x.cast(dtype)?;
        plain = plain.add(&x.square()?.sum(None, false)?)?;
        shrunk = shrunk.add(&x.mul_scalar(shrink)?.square()?.sum(None, false)?)?;
    }
    let fits = plain.lt_scalar(f64::INFINITY)?;
    to.value(&fits.where_cond(&plain.sqrt()?, &shrunk.sqrt()?.div_scalar(shrink)?)?)
}

fn product(to: &Recorder, x: &[Tensor], dtype: Dtype) -> Result<Value> {
    let product = to.node("MatMul", &[to.value_as(&x[0], dtype)?, to.value_as(&x[1], dtype)?]);
    x.get(2).map_or(Ok(product), |bias| Ok(to.node("Add", &[product, to.value_as(bias, dtype)?])))
}

fn reduce(to: &Recorder, &Reduction { fold, axes, keepdims }: &Reduction, x: &Tensor, dtype: Dtype) -> Result<Value> {
    let axes: Vec<_> = (0..x.rank()).filter(|axis| axes >> axis & 1 == 1).collect();
    if axes.is_empty() {
        return to.value_as(x, dtype);
    }
    let op = match fold {
        Fold::Sum => "ReduceSum",
        Fold::Product => "ReduceProd",
        Fold::Max => "ReduceMax",
        Fold::Min => "ReduceMin",
    };
    // Not every reduction takes the narrow types.
    let wide = if dtype == Dtype::Bool { dtype } else { compute_type([dtype]) };
    let reduced = to.node_with(op, &[to.value_as(x, wide)?, to.sizes(&axes)], &[int("keepdims", keepdims.into())]);
    Ok(to.cast(reduced, dtype))
}

fn position(to: &Recorder, &Reduction { fold, axes, keepdims }: &Reduction, x: &Tensor) -> Result<Value> {
    let attributes = [int("axis", axes.trailing_zeros().into()), int("keepdims", keepdims.into())];
    let x = to.value_as(x, compute_type([x.dtype()]))?;
    Ok(to.typed(if fold == Fold::Max { "ArgMax" } else { "ArgMin" }, &[x], &attributes, Dtype::I64))
}

fn order(to: &Recorder, sort: &ArgSort, x: &Tensor) -> Result<Value> {
    let attributes = [int("axis", sort.axis as i64), int("largest", sort.descending.into())];
    to.node_with("TopK", &[to.value(x)?, to.length(sort.count)?], &attributes);
    Ok(to.second(Dtype::I64))
}

fn running(to: &Recorder, &Scan { rule, axis, reverse }: &Scan, x: &[Tensor]) -> Result<Value> {
    let x = x.iter().map(|x| x.cast(compute_type([x.dtype()]))).collect::<Result<Vec<_>>>()?;
    let op = match rule {
        Rule::Sum => {
            let inputs = [to.value(&x[0])?, to.number(axis as f64, Dtype::I64)];
            return Ok(to.node_with("CumSum", &inputs, &[int("reverse", reverse.into())]));
        }
        Rule::Product => "gannet.CumProd",
        Rule::LogSumExp => "gannet.LogCumSumExp",
        Rule::Linear => "gannet.LinearScan",
    };
    // These run forward along the first axis.
    let (axis, flipped) = (axis as isize, if reverse { &[0][..] } else { &[] });
    let turned = x.iter().map(|x| x.swap_axes(0, axis)?.flip(flipped)).collect::<Result<Vec<_>>>()?;
    let states = to.tensor(to.node(op, &to.values(&turned)?), &lengths(&turned[0]))?;
    to.value(&states.flip(flipped)?.swap_axes(0, axis)?)
}

fn random(to: &Recorder, draw: &Draw, x: &[Tensor]) -> Result<Value> {
    let state = to.value(&x[0])?;
    let shape = to.shape(&draw.shape)?;
    Ok(match draw.distribution {
        Distribution::Categorical => to.node("gannet.RandomCategorical", &[state, to.value(&x[1])?]),
        Distribution::Permutation => to.node("gannet.RandomPermutation", &[state, shape]),
        Distribution::Integers(low, high) => to.node("gannet.RandomIntegers", &[state, shape, to.ints(&[low, high])]),
        Distribution::Continuous(Continuous { standard, scale, shift, limits: [least, most] }) => {
            let (name, low, high) = match standard {
                Standard::Uniform => ("uniform", 0.0, 1.0),
                Standard::Normal => ("normal", f64::NEG_INFINITY, f64::INFINITY),
                Standard::Truncated(low, high) => ("truncated_normal", low, high),
            };
            let settings = [low, high, scale, shift, least, most].map(|setting| to.number(setting, Dtype::F64));
            let attributes = [text("distribution", name), int("dtype", data_type::of(draw.dtype).into())];
            to.typed("gannet.RandomFloats", &[&[state, shape][..], &settings].concat(), &attributes, draw.dtype)
        }
    })
}
