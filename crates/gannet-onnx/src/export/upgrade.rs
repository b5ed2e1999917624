//! Nodes of older opsets, in the form that they have from the opset of an export on.

use gannet_core::ir::kernels::MAX_RANK;
use gannet_core::{Dtype, Result};

use super::draft::{Body, Draft, Node, Value, int, text};
use crate::kind::Kind;
use crate::program::{self, Attribute, Graph};

const REDUCTIONS: [&str; 9] = [
    "ReduceL1",
    "ReduceL2",
    "ReduceLogSum",
    "ReduceLogSumExp",
    "ReduceMax",
    "ReduceMean",
    "ReduceMin",
    "ReduceProd",
    "ReduceSumSquare",
];

/// The attributes that mean nothing to inference, and that later opsets lack.
const OBSOLETE: [&str; 4] = ["consumed_inputs", "is_test", "spatial", "broadcast"];

/// Fails unless every node of `graph` has a form in the opset of an export.
pub(super) fn check(graph: &Graph) -> Result<()> {
    let mut unfit = None;
    graph.each_node(&mut |node| {
        if unfit.is_none() && !has_later_form(node) {
            unfit = Some(fault!(Unsupported, "{node} of opset {} has no form in later ones", node.opset));
        }
    });
    unfit.map_or(Ok(()), Err)
}

fn has_later_form(node: &program::Node) -> bool {
    let is_narrow_tensor = |(_, attribute): (&str, &Attribute)| match attribute {
        Attribute::Tensor(value) => !matches!(value, program::Value::Tensor(_, Kind::Native(_))),
        _ => false,
    };
    if node.standard_attributes().any(is_narrow_tensor) {
        return false;
    }
    match &*node.op {
        "Scan" => node.opset >= 9,
        "GroupNormalization" => node.opset >= 21,
        "BatchNormalization" => {
            node.opset >= 14 || (node.outputs.len() <= 1 && node.flag("spatial", true).unwrap_or(false))
        }
        "Cast" | "Tile" | "Upsample" | "Dropout" | "PRelu" | "GRU" | "LSTM" | "RNN" => node.opset >= 7,
        "Concat" | "Pad" | "Split" | "Reshape" | "Selu" => node.opset >= 6,
        "Optional" => node.input(0).is_some(),
        _ => true,
    }
}

/// The attributes of `op` that have become its inputs after the first, and the opset since which they are.
fn became_inputs(op: &str) -> (&'static [&'static str], i64) {
    match op {
        "Slice" => (&["starts", "ends", "axes"], 10),
        "TopK" => (&["k"], 10),
        "Pad" => (&["pads", "value"], 11),
        "Clip" => (&["min", "max"], 11),
        "Dropout" => (&["ratio"], 12),
        "Squeeze" | "Unsqueeze" | "ReduceSum" => (&["axes"], 13),
        "Split" => (&["split"], 13),
        "Upsample" => (&["scales"], 9),
        _ if REDUCTIONS.contains(&op) => (&["axes"], 18),
        _ => (&[], 0),
    }
}

/// The attribute `name` of `old`, as an input of a node whose first one is `x`.
fn as_input(to: &Draft, old: &program::Node, name: &str, x: Value) -> Result<Value> {
    Ok(match old.attribute(name) {
        Some(Attribute::Ints(values)) if !values.is_empty() => to.ints(values),
        Some(&Attribute::Int(value)) => to.ints(&[value]),
        Some(Attribute::Floats(values)) => to.constant(&crate::host::list(values)?)?,
        Some(&Attribute::Float(value)) => to.node("CastLike", &[to.number(value.into(), Dtype::F32), x]),
        _ => to.absent(),
    })
}

/// Whether the `scales` of a resize are constants, of which each `holds`.
fn are_all(to: &Draft, scales: Value, holds: fn(f32) -> bool) -> bool {
    match &to.items()[scales.id].body {
        Body::Constant(scales) => scales.to_vec::<f32>().is_ok_and(|scales| scales.into_iter().all(holds)),
        _ => false,
    }
}

/// Before opset 11, a nearest resize rounded down along axes that grow and up along those that shrink. A later one has
/// one rounding for all axes, so this writes `node` for each in turn.
fn nearest_resize_in_steps(to: &Draft, mut node: Node, scales: Value, dtypes: &[Dtype]) -> Vec<Value> {
    let number = |value| to.number(value, Dtype::F32);
    if !are_all(to, scales, |scale| scale <= 1.0) {
        // A resize that changes no length is skipped, whatever its scales. So the axes that will shrink are doubled
        // while the others grow, and then halved.
        let shrinks = to.node("Less", &[scales, number(1.0)]);
        for [if_shrinking, otherwise] in [[number(2.0), scales], [number(0.5), number(1.0)]] {
            node.inputs[2] = to.node("Where", &[shrinks, if_shrinking, otherwise]);
            node.inputs[0] = to.multi_output(node.clone(), &[Dtype::F32])[0];
        }
        node.inputs[2] = to.node("Min", &[scales, number(1.0)]);
    }
    node.attributes.retain(|attribute| attribute.name != "nearest_mode");
    node.attributes.push(text("nearest_mode", "ceil"));
    to.multi_output(node, dtypes)
}

/// Adds `node`, which is `old` as its own opset has it, and returns its outputs.
pub(super) fn write(to: &Draft, old: &program::Node, mut node: Node) -> Result<Vec<Value>> {
    let dtypes = vec![Dtype::F32; old.outputs.len()];
    if old.op.contains('.') {
        return Ok(to.multi_output(node, &dtypes));
    }
    to.least_opset.update(|least| least.max(old.opset));
    node.attributes.retain(|attribute| !OBSOLETE.contains(&&*attribute.name));
    let Some(&x) = node.inputs.first() else { return Ok(to.multi_output(node, &dtypes)) };
    let (names, since) = became_inputs(&old.op);
    if old.opset < since && node.inputs.len() == 1 {
        node.attributes.retain(|attribute| !names.contains(&&*attribute.name));
        let given = names.iter().rposition(|name| old.attribute(name).is_some()).map_or(0, |last| last + 1);
        for name in &names[..given] {
            node.inputs.push(as_input(to, old, name, x)?);
        }
    }
    let mut set = |attribute: crate::proto::AttributeProto| {
        node.attributes.retain(|other| other.name != attribute.name);
        node.attributes.push(attribute);
    };
    match (&*old.op, old.opset) {
        ("Softmax" | "LogSoftmax" | "Hardmax", ..13) if old.int("axis", 1)? != -1 => {
            // These took all the axes from theirs on as one.
            let rows = match usize::try_from(old.int("axis", 1)?) {
                Ok(axis) => to.node("Reshape", &[x, to.ints(&[vec![0; axis.min(MAX_RANK)], vec![-1]].concat())]),
                Err(_) => to.node_with("Flatten", &[x], &node.attributes),
            };
            let along_last = to.multi_output(Node { inputs: vec![rows], attributes: Vec::new(), ..node }, &dtypes)[0];
            return Ok(vec![to.node_with("Reshape", &[along_last, to.node("Shape", &[x])], &[int("allowzero", 1)])]);
        }
        ("Split", ..18) if old.input(1).is_none() && old.ints("split")?.is_none_or(<[i64]>::is_empty) => {
            set(int("num_outputs", dtypes.len() as i64));
            node.inputs.truncate(1);
        }
        ("Scatter", _) => node.op = "ScatterElements".into(),
        ("Upsample", _) | ("Resize", ..11) => {
            set(text("coordinate_transformation_mode", "asymmetric"));
            set(text("nearest_mode", "floor"));
            node.op = "Resize".into();
            node.inputs.insert(1, to.absent());
            if old.text("mode", "nearest")? == "nearest"
                && let Some(&scales) = node.inputs.get(2)
                && !are_all(to, scales, |scale| scale >= 1.0)
            {
                return Ok(nearest_resize_in_steps(to, node, scales, &dtypes));
            }
        }
        ("RoiAlign", ..16) => set(text("coordinate_transformation_mode", "output_half_pixel")),
        ("GridSample", ..20) => set(text("mode", old.text("mode", "linear")?.trim_start_matches("bi"))),
        ("DFT", ..20) => {
            node.attributes.retain(|attribute| attribute.name != "axis");
            node.inputs.resize(2, to.absent());
            node.inputs.push(to.number(old.int("axis", 1)? as f64, Dtype::I64));
        }
        _ => {}
    }
    Ok(to.multi_output(node, &dtypes))
}
