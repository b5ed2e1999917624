//! The operators of `com.microsoft`, which ONNX Runtime's optimiser, quantisers and model builder write.

mod attention;
mod blocks;
mod fused;
mod grouped;
mod quantized;

pub(crate) use blocks::{pack_blocks, packed_fields, unpacked_blocks};

use gannet_core::{Result, Tensor};

use super::{DEFAULT_DOMAIN, Table, find};
use crate::call::Call;
use crate::program::Value;

pub(crate) const DOMAIN: &str = "com.microsoft";

pub(super) const TABLES: &[Table] = &[
    super::norm::MICROSOFT_OPERATORS,
    attention::OPERATORS,
    grouped::OPERATORS,
    fused::OPERATORS,
    quantized::OPERATORS,
    blocks::OPERATORS,
];

/// What the standard's operator `name` gives on these `inputs`, with the node's attributes.
fn standard(call: &Call, name: &str, inputs: impl IntoIterator<Item = Option<Tensor>>) -> Result<Vec<Tensor>> {
    let values = inputs.into_iter().map(|input| input.map_or(Value::Nothing, Value::from)).collect();
    let (operator, _) = find(DEFAULT_DOMAIN, name).expect("it is a standard operator");
    let outputs = operator.run(&Call { node: call.node, values, interpreter: call.interpreter })?;
    outputs.iter().map(|output| output.tensor().cloned()).collect()
}

/// Fails if the node has one of these inputs, or one of these attributes at other than its usual value.
fn reject_unsupported(call: &Call, inputs: &[(usize, &str)], attributes: &[(&str, i64)]) -> Result<()> {
    for (index, name) in inputs {
        require!(!call.has(*index), Unsupported, "its input {name} is not supported");
    }
    for &(name, usual) in attributes {
        require!(call.int(name, usual)? == usual, Unsupported, "{name} is supported only as {usual}");
    }
    Ok(())
}
