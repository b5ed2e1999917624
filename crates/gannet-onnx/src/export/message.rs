//! A draft as protobuf messages.

use std::collections::{BTreeSet, HashMap, HashSet};

use gannet_core::ir::{self, Spec};
use gannet_core::{Result, Tensor};

use super::domain;
use super::draft::{Body, Declaration, Draft, Item, Subgraph, Value};
use crate::proto::*;
use crate::{Dimension, INTERNAL, host};

/// The oldest opset that has `Gelu`. The operators that gannet writes mean the same in all later ones.
pub(super) const OPSET: i64 = 20;

/// The name of an input or output, and what is said of it.
type Port = (String, Declaration);

pub(super) fn opset(domain: &str, version: i64) -> OperatorSetIdProto {
    OperatorSetIdProto { domain: domain.into(), version }
}

/// The oldest version of the format that has `opset`.
fn ir_version(opset: i64) -> i64 {
    match opset {
        ..=20 => 9,
        21 | 22 => 10,
        23 => 11,
        24 => 12,
        25..=27 => 13,
        _ => 14,
    }
}

pub(super) fn model(draft: &Draft, inputs: &[Port], outputs: &[Port]) -> Result<ModelProto> {
    let names = |ports: &[Port]| ports.iter().map(|port| port.0.clone()).collect::<Vec<_>>();
    let mut graph = graph(draft, &names(inputs), &names(outputs), "value", true)?;
    let infos = |ports: &[Port]| ports.iter().map(|(name, declaration)| info(name, declaration)).collect();
    graph.input = infos(inputs);
    graph.output = infos(outputs);
    let mut foreign = BTreeSet::new();
    collect_foreign(&graph, &mut foreign);
    let domains: BTreeSet<_> = foreign.iter().map(|&(domain, _)| domain).collect();
    let version = OPSET.max(draft.least_opset.get());
    let own = foreign.iter().filter(|&&(name, _)| name == domain::NAME);
    let mut functions = own.filter_map(|(_, op)| domain::definition(op)).collect::<Result<Vec<_>>>()?;
    functions.iter_mut().for_each(|function| function.opset_import = vec![opset("", version)]);
    // Each other domain that gannet knows has one version.
    let others = domains.into_iter().map(|name| opset(name, domain::VERSION));
    Ok(ModelProto {
        ir_version: ir_version(version),
        producer_name: "gannet".into(),
        producer_version: env!("CARGO_PKG_VERSION").into(),
        opset_import: [opset("", version)].into_iter().chain(others).collect(),
        functions,
        graph: Some(graph),
        ..Default::default()
    })
}

/// Adds the domain and the name of each operator that is not a standard one.
fn collect_foreign<'a>(graph: &'a GraphProto, found: &mut BTreeSet<(&'a str, &'a str)>) {
    for node in &graph.node {
        if !node.domain.is_empty() {
            found.insert((&node.domain, &node.op_type));
        }
        for subgraph in node.attribute.iter().flat_map(|attribute| &attribute.g) {
            collect_foreign(subgraph, found);
        }
    }
}

fn info(name: &str, Declaration { code, shape }: &Declaration) -> ValueInfoProto {
    let shape = shape.as_ref().map(|shape| TensorShapeProto { dim: shape.iter().map(dimension).collect() });
    let kind = TypeProto { tensor_type: Some(TensorTypeProto { elem_type: *code, shape }) };
    ValueInfoProto { name: name.into(), kind: if *code == 0 { None } else { Some(kind) } }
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
    let undeclared = |name: &String| info(name, &Declaration::default());
    let (input, output) = (inputs.iter().map(undeclared).collect(), outputs.iter().map(undeclared).collect());
    let mut graph = GraphProto { name: "graph".into(), input, output, ..Default::default() };
    let items = draft.items();
    let live = draft.liveness();
    let mut known = HashMap::new();
    let mut names = name_values(draft, inputs, outputs, prefix);
    let mut scopes = vec![Vec::<NodeProto>::new(); 1 + draft.subgraphs.get()];
    let needed = || items.iter().enumerate().filter(|&(id, _)| live[id]);
    // A loader takes initializers for parameters, so where the function has some, only they are.
    let has_parameters = needed().any(|(_, item)| matches!(item.body, Body::Weight { trainable: true, .. }));
    for (id, item) in needed() {
        let (tensor, identity) = match &item.body {
            Body::Input | Body::Absent | Body::NextOutput => continue,
            Body::Node(node) => {
                let inputs = node.inputs.iter().map(|input| names[input.id].clone()).collect();
                let mut written = node_of(&node.op, inputs, &names[id]);
                let further = (id + 1..items.len()).take_while(|&next| matches!(items[next].body, Body::NextOutput));
                written.output.extend(further.map(|next| names[next].clone()));
                written.attribute.clone_from(&node.attributes);
                for subgraph in &node.subgraphs {
                    let nodes = std::mem::take(&mut scopes[subgraph.scope]);
                    written.attribute.push(subgraph_of(subgraph, nodes, &names, &names[id]));
                }
                scopes[item.scope].push(written);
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
            let attribute = vec![tensor_attribute("value", proto)];
            scopes[0].push(NodeProto { attribute, ..node_of("Constant", Vec::new(), &names[id]) });
        }
    }
    graph.node = scopes.swap_remove(0);
    for (Value { id, .. }, name) in draft.outputs.iter().zip(outputs).filter(|(value, name)| names[value.id] != **name)
    {
        graph.node.push(node_of("Identity", vec![names[*id].clone()], name));
    }
    Ok(graph)
}

/// The attribute for `subgraph` of the node that gives `owner`. Its outputs are copies, as they must be its own.
fn subgraph_of(subgraph: &Subgraph, mut nodes: Vec<NodeProto>, names: &[String], owner: &str) -> AttributeProto {
    let input = subgraph.inputs.iter().map(|(value, declaration)| info(&names[value.id], declaration)).collect();
    let mut output = Vec::new();
    for (place, (value, declaration)) in subgraph.outputs.iter().enumerate() {
        let name = format!("{owner}/{}/{place}", subgraph.name);
        nodes.push(node_of("Identity", vec![names[value.id].clone()], &name));
        output.push(info(&name, declaration));
    }
    let graph = GraphProto { name: subgraph.name.clone(), input, output, node: nodes, ..Default::default() };
    AttributeProto {
        name: subgraph.name.clone(),
        kind: attribute_type::GRAPH,
        g: Some(graph.into()),
        ..Default::default()
    }
}

pub(super) fn tensor_attribute(name: &str, tensor: TensorProto) -> AttributeProto {
    AttributeProto { name: name.into(), kind: attribute_type::TENSOR, t: Some(tensor.into()), ..Default::default() }
}

/// A name for each item, none of them twice.
fn name_values(draft: &Draft, inputs: &[String], outputs: &[String], prefix: &str) -> Vec<String> {
    let mut taken: HashSet<_> = inputs.iter().chain(outputs).cloned().collect();
    let output_of: HashMap<_, _> = draft.outputs.iter().map(|output| output.id).zip(outputs).collect();
    let name = |(id, item): (usize, &Item)| {
        let mut name = match (&item.body, output_of.get(&id)) {
            (Body::Input, _) if id < inputs.len() => return inputs[id].clone(),
            (Body::Absent, _) => return String::new(),
            (Body::Node(_) | Body::NextOutput, Some(&output)) => return output.clone(),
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
    let (domain, op_type) = op.rsplit_once('.').unwrap_or(("", op));
    NodeProto {
        input,
        output: vec![output.into()],
        op_type: op_type.into(),
        domain: domain.into(),
        ..Default::default()
    }
}

/// It borrows the elements of a packed tensor.
pub(super) fn tensor_of(tensor: &Tensor, name: &str) -> Result<TensorProto> {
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
