//! A draft as protobuf messages.

use std::collections::{BTreeSet, HashMap, HashSet};

use gannet_core::ir::{self, Spec};
use gannet_core::{Result, Tensor};

use super::domain;
use super::draft::{Body, Draft, Value};
use crate::proto::*;
use crate::{Dimension, INTERNAL, host};

/// The oldest opset that has `Gelu`, and the version of the format that goes with it.
const OPSET: i64 = 20;
const IR_VERSION: i64 = 9;

/// The name and shape of an input or output.
type Port = (String, Vec<Dimension>);

pub(super) fn opset(domain: &str, version: i64) -> OperatorSetIdProto {
    OperatorSetIdProto { domain: domain.into(), version }
}

pub(super) fn standard_opset() -> OperatorSetIdProto {
    opset("", OPSET)
}

pub(super) fn model(draft: &Draft, inputs: &[Port], outputs: &[Port]) -> Result<ModelProto> {
    let names = |ports: &[Port]| ports.iter().map(|port| port.0.clone()).collect::<Vec<_>>();
    let mut graph = graph(draft, &names(inputs), &names(outputs), "value", true)?;
    let input_dtypes = draft.items().iter().take(inputs.len()).map(|item| item.dtype).collect::<Vec<_>>();
    let dtypes = input_dtypes.into_iter().chain(draft.outputs.iter().map(|output| output.dtype));
    for ((info, (_, shape)), dtype) in
        graph.input.iter_mut().chain(&mut graph.output).zip(inputs.iter().chain(outputs)).zip(dtypes)
    {
        let shape = Some(TensorShapeProto { dim: shape.iter().map(dimension).collect() });
        info.kind = Some(TypeProto { tensor_type: Some(TensorTypeProto { elem_type: data_type::of(dtype), shape }) });
    }
    let own: BTreeSet<_> =
        graph.node.iter().filter(|node| node.domain == domain::NAME).map(|node| &*node.op_type).collect();
    let own_opset = (!own.is_empty()).then(|| opset(domain::NAME, domain::VERSION));
    Ok(ModelProto {
        ir_version: IR_VERSION,
        producer_name: "gannet".into(),
        producer_version: env!("CARGO_PKG_VERSION").into(),
        opset_import: [standard_opset()].into_iter().chain(own_opset).collect(),
        functions: own.into_iter().filter_map(domain::definition).collect::<Result<_>>()?,
        graph: Some(graph),
        ..Default::default()
    })
}

fn dimension(dimension: &Dimension) -> DimensionProto {
    match dimension {
        Dimension::Fixed(len) => DimensionProto { dim_value: Some(*len as i64), dim_param: None },
        Dimension::Named(name) => DimensionProto { dim_value: None, dim_param: Some(name.clone()) },
        Dimension::Free => DimensionProto::default(),
    }
}

/// What makes two constants the same.
#[derive(PartialEq, Eq, Hash)]
enum Identity {
    Ints(Vec<i64>),
    Number(u64, i32),
    Memory(usize, Box<Spec>),
}

/// The nodes of `draft`, whose inputs are its first items. Values without a name of their own get `prefix` and a
/// number. Without `initializers`, as in a function, all constants are nodes.
pub(super) fn graph(
    draft: &Draft,
    inputs: &[String],
    outputs: &[String],
    prefix: &str,
    initializers: bool,
) -> Result<GraphProto> {
    let info = |name: &String| ValueInfoProto { name: name.clone(), kind: None };
    let (input, output) = (inputs.iter().map(info).collect(), outputs.iter().map(info).collect());
    let mut graph = GraphProto { name: "graph".into(), input, output, ..Default::default() };
    let (items, mut known) = (draft.items(), HashMap::new());
    let mut names = name_values(draft, inputs, outputs, prefix);
    // A loader takes initializers for parameters, so where the function has some, only they are.
    let has_parameters = items.iter().any(|item| matches!(item.body, Body::Weight { trainable: true, .. }));
    for (id, item) in items.iter().enumerate() {
        let (tensor, identity) = match &item.body {
            Body::Input | Body::Absent => continue,
            Body::Second => {
                graph.node.last_mut().expect("it follows its node").output.push(names[id].clone());
                continue;
            }
            Body::Node(node) => {
                let input = node.inputs.iter().map(|input| names[input.id].clone()).collect();
                graph
                    .node
                    .push(NodeProto { attribute: node.attributes.clone(), ..node_of(node.op, input, &names[id]) });
                continue;
            }
            Body::Ints(values) => (host::list(values)?, Some(Identity::Ints(values.clone()))),
            Body::Number(value) => {
                let identity = Identity::Number(value.to_bits(), data_type::of(item.dtype));
                (host::scalar(*value)?.cast(item.dtype)?, Some(identity))
            }
            Body::Constant(tensor) => {
                let address = ir::array(INTERNAL, tensor)?.address().addr();
                (tensor.clone(), Some(Identity::Memory(address, Box::new(*ir::spec(tensor)))))
            }
            Body::Weight { tensor, .. } => (tensor.clone(), None),
        };
        if let Some(first) = identity.map(|identity| *known.entry(identity).or_insert(id)).filter(|&first| first != id)
        {
            names[id] = names[first].clone();
            continue;
        }
        let is_parameter = matches!(item.body, Body::Weight { trainable: true, .. });
        let could_pass_for_one = has_parameters && item.dtype.is_float() && tensor.rank() > 0;
        let proto = tensor_of(&tensor, &names[id])?;
        if initializers && (is_parameter || !could_pass_for_one) {
            graph.initializer.push(proto);
        } else {
            let (name, kind, t) = ("value".into(), attribute_type::TENSOR, Some(Box::new(proto)));
            let attribute = vec![AttributeProto { name, kind, t, ..Default::default() }];
            graph.node.push(NodeProto { attribute, ..node_of("Constant", Vec::new(), &names[id]) });
        }
    }
    for (Value { id, .. }, name) in draft.outputs.iter().zip(outputs).filter(|(value, name)| names[value.id] != **name)
    {
        graph.node.push(node_of("Identity", vec![names[*id].clone()], name));
    }
    Ok(graph)
}

/// A name for each item, none of them twice.
fn name_values(draft: &Draft, inputs: &[String], outputs: &[String], prefix: &str) -> Vec<String> {
    let mut taken: HashSet<_> = inputs.iter().chain(outputs).cloned().collect();
    let output_of: HashMap<_, _> = draft.outputs.iter().map(|output| output.id).zip(outputs).collect();
    let name = |(id, item): (usize, &super::draft::Item)| {
        let mut name = match (&item.body, output_of.get(&id)) {
            (Body::Input, _) => return inputs[id].clone(),
            (Body::Absent, _) => return String::new(),
            (Body::Node(_) | Body::Second, Some(&output)) => return output.clone(),
            (Body::Weight { name: Some(name), .. }, _) if !name.is_empty() => name.clone(),
            _ => format!("{prefix}_{id}"),
        };
        while !taken.insert(name.clone()) {
            name.push('_');
        }
        name
    };
    draft.items().iter().enumerate().map(name).collect()
}

fn node_of(op: &str, input: Vec<String>, output: &str) -> NodeProto {
    let (domain, op_type) = op.split_once('.').unwrap_or(("", op));
    NodeProto {
        input,
        output: vec![output.into()],
        op_type: op_type.into(),
        domain: domain.into(),
        ..Default::default()
    }
}

/// It borrows the elements of a packed tensor.
fn tensor_of(tensor: &Tensor, name: &str) -> Result<TensorProto> {
    struct Packed(Tensor);
    impl AsRef<[u8]> for Packed {
        fn as_ref(&self) -> &[u8] {
            ir::array(INTERNAL, &self.0).map_or(&[], |array| array.as_bytes())
        }
    }
    Ok(TensorProto {
        name: name.into(),
        dims: tensor.shape().iter().map(|&len| len as i64).collect(),
        data_type: data_type::of(tensor.dtype()),
        raw_data: Some(Bytes::from_owner(Packed(tensor.to_contiguous()?))),
        ..Default::default()
    })
}
