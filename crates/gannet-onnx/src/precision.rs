//! Half floats between nodes.
//!
//! A chain of arithmetic on half floats runs in `f32` and rounds once, at its end, as on ONNX Runtime's CPU. Otherwise
//! the squares in a spelled-out norm would overflow at 256. Within a chain, a value has the half type as its kind and
//! an `f32` tensor. A plan fuses the casts with the arithmetic.

use gannet_core::{Dtype, Result};

use crate::kind::Kind;
use crate::program::{Node, Value};

/// The operators that compute in `f32`. All their float inputs and outputs have one type, but for an exponent.
#[rustfmt::skip]
const ARITHMETIC: &[&str] = &[
    "Add", "Sub", "Mul", "Div", "Pow", "Sum", "Mean", "Max", "Min", "Clip", "Where",
    "Abs", "Neg", "Sqrt", "Reciprocal", "Exp", "Log",
    "ReduceSum", "ReduceMean", "ReduceProd", "ReduceL1", "ReduceL2", "ReduceSumSquare", "ReduceMax", "ReduceMin",
    "Softmax", "LogSoftmax", "LpNormalization", "GlobalAveragePool",
];

/// The operators that neither start a chain nor end it.
const VIEWS: &[&str] = &["Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Slice", "Shape"];

fn float_type(value: &Value) -> Option<Dtype> {
    match *value {
        Value::Tensor(_, Kind::Native(dtype)) if dtype.is_float() => Some(dtype),
        _ => None,
    }
}

fn half_type(value: &Value) -> Option<Dtype> {
    float_type(value).filter(|dtype| matches!(dtype, Dtype::F16 | Dtype::BF16))
}

/// Gives `inputs` the precision in which `node` takes them. Returns their half type if the node is part of a chain.
pub(crate) fn prepare(node: &Node, inputs: &mut [Value]) -> Result<Option<Dtype>> {
    let Some(half) = inputs.iter().find_map(half_type) else { return Ok(None) };
    if VIEWS.contains(&&*node.op) {
        return Ok(half_type(&inputs[0]));
    }
    let is_chained = if node.op == "Pow" {
        half_type(&inputs[0]).is_some()
    } else {
        ARITHMETIC.contains(&&*node.op) && inputs.iter().filter_map(float_type).all(|dtype| dtype == half)
    };
    for input in inputs {
        if let (Some(own), Value::Tensor(tensor, _)) = (half_type(input), input) {
            *tensor = tensor.cast(if is_chained { Dtype::F32 } else { own })?;
        }
    }
    Ok(if is_chained { Some(half) } else { None })
}

/// Gives the `f32` outputs of a node in a chain their `half` type, without rounding them.
pub(crate) fn defer_rounding(outputs: &mut [Value], half: Dtype) {
    for output in outputs {
        if let Value::Tensor(_, kind @ Kind::Native(Dtype::F32)) = output {
            *kind = Kind::Native(half);
        }
    }
}

/// `value` with the precision of its type.
pub(crate) fn rounded(value: Value) -> Result<Value> {
    match half_type(&value) {
        Some(half) => Ok(value.tensor()?.cast(half)?.into()),
        None => Ok(value),
    }
}
