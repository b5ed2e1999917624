//! Models from a few lines of text, such as `y = Conv x w : pads=[1,1] auto_pad=NOTSET`.

use gannet_onnx::proto::*;

/// An attribute whose type its text shows: `1`, `0.5`, `[1,2]`, `[0.5,2]`, `@of_the_caller`, or else a string.
fn attribute(text: &str) -> AttributeProto {
    let (name, value) = text.split_once('=').unwrap();
    let mut attribute = AttributeProto { name: name.into(), ..Default::default() };
    if let Some(reference) = value.strip_prefix('@') {
        attribute.ref_attr_name = reference.into();
    } else if let Some(list) = value.strip_prefix('[') {
        let items = list.trim_end_matches(']').split(',');
        if list.contains('.') {
            (attribute.kind, attribute.floats) = (attribute_type::FLOATS, items.map(|x| x.parse().unwrap()).collect())
        } else {
            (attribute.kind, attribute.ints) = (attribute_type::INTS, items.map(|x| x.parse().unwrap()).collect())
        }
    } else if let Ok(int) = value.parse() {
        (attribute.kind, attribute.i) = (attribute_type::INT, Some(int));
    } else if let Ok(float) = value.parse() {
        (attribute.kind, attribute.f) = (attribute_type::FLOAT, Some(float));
    } else {
        (attribute.kind, attribute.s) = (attribute_type::STRING, Some(value.into()));
    }
    attribute
}

/// A node for each line, where `_` is an input or output that is left out and a literal input becomes a constant.
pub fn nodes(text: &str) -> Vec<NodeProto> {
    let mut nodes = Vec::new();
    for line in text.split(['\n', ';']).filter(|line| !line.trim().is_empty()) {
        let (call, attributes) = line.split_once(" : ").unwrap_or((line, ""));
        let (outputs, call) = call.split_once(" = ").unwrap();
        let names =
            |text: &str| text.split_whitespace().map(|name| name.trim_matches('_').to_owned()).collect::<Vec<_>>();
        let (output, mut input) = (names(outputs), names(call));
        let op = input.remove(0);
        for (index, name) in
            input.iter_mut().enumerate().filter(|(_, name)| name.starts_with(|c: char| "-[0123456789".contains(c)))
        {
            let mut value = attribute(&format!("value={name}"));
            value.name =
                ["", "value_float", "value_int", "", "", "", "value_floats", "value_ints"][value.kind as usize].into();
            *name = format!("{}.{index}", output[0]);
            nodes.push(NodeProto {
                op_type: "Constant".into(),
                output: vec![name.clone()],
                attribute: vec![value],
                ..Default::default()
            });
        }
        let (domain, op_type) = op.rsplit_once('.').map_or(("".into(), op.clone()), |(a, b)| (a.into(), b.into()));
        let attribute = attributes.split_whitespace().map(attribute).collect();
        nodes.push(NodeProto { input, output, op_type, domain, attribute, ..Default::default() });
    }
    nodes
}

/// `name`, or `name:type`, or `name:type:length,length`, where the type is ONNX's code.
fn value_info(text: &str) -> ValueInfoProto {
    let mut parts = text.split(':');
    let (name, code) = (parts.next().unwrap().into(), parts.next());
    let dimension = |text: &str| DimensionProto {
        dim_value: text.parse().ok(),
        dim_param: text.parse::<i64>().err().map(|_| text.into()),
    };
    let shape =
        parts.next().map(|shape| TensorShapeProto { dim: shape.split_terminator(',').map(dimension).collect() });
    let kind =
        code.map(|code| TypeProto { tensor_type: Some(TensorTypeProto { elem_type: code.parse().unwrap(), shape }) });
    ValueInfoProto { name, kind }
}

pub fn graph(inputs: &str, text: &str, outputs: &str) -> GraphProto {
    let infos = |text: &str| text.split_whitespace().map(value_info).collect();
    GraphProto { node: nodes(text), input: infos(inputs), output: infos(outputs), ..Default::default() }
}

/// `graph` with `subgraph` as the attribute `name` of its last node.
pub fn with_subgraph(mut graph: GraphProto, name: &str, subgraph: GraphProto) -> GraphProto {
    let attribute = AttributeProto {
        name: name.into(),
        kind: attribute_type::GRAPH,
        g: Some(subgraph.into()),
        ..Default::default()
    };
    graph.node.last_mut().unwrap().attribute.push(attribute);
    graph
}

pub fn floats(name: &str, dims: &[i64], values: &[f32]) -> TensorProto {
    let raw_data = Some(values.iter().flat_map(|value| value.to_le_bytes()).collect());
    TensorProto { name: name.into(), dims: dims.into(), data_type: data_type::FLOAT, raw_data, ..Default::default() }
}

pub fn model(graph: GraphProto, opset: i64) -> ModelProto {
    let opset_import = vec![OperatorSetIdProto { domain: String::new(), version: opset }];
    ModelProto { ir_version: 10, graph: Some(graph), opset_import, ..Default::default() }
}
