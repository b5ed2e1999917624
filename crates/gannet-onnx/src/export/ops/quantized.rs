//! Quantised matrices, as the floats that they stand for. Every runtime has those.

use gannet_core::ir::{self, Action};
use gannet_core::ops::quantized::{Dequantize, QuantizedProduct};
use gannet_core::{Device, Result, Tensor};

use crate::export::draft::Value;
use crate::export::recorder::Recorder;

/// All the rows of the matrix that `op` reads from `words`.
fn floats(op: Dequantize, words: &Tensor) -> Result<Tensor> {
    let producer = ir::symbol(words).and_then(|symbol| ir::node_of(symbol.value));
    let words = match producer.map(|(node, ..)| node.action) {
        None => words.clone(),
        Some(Action::Read(var) | Action::Reread(var)) => ir::stored_untracked(&var),
        Some(Action::Constant(words) | Action::Captured(words)) => words,
        Some(_) => {
            return Err(fault!(
                Unsupported,
                "a quantised matrix that is neither a weight nor a constant has no form in ONNX; dequantize the module"
            ));
        }
    };
    ir::untraced(&|| op.range(&words.to(Device::Cpu)?, 0..op.0.rows))
}

pub(super) fn rows(to: &Recorder, op: Dequantize, x: &[Tensor]) -> Result<Value> {
    Ok(to.node("Gather", &[to.value(&floats(op, &x[0])?)?, to.value(&x[1])?]))
}

pub(super) fn product(to: &Recorder, op: &QuantizedProduct, x: &[Tensor]) -> Result<Value> {
    to.value(&x[0].linear(&floats(Dequantize(op.panels), &x[1])?.t()?, x.get(2))?)
}
