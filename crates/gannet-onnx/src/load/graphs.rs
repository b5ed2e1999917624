//! Resolving names, attributes and functions.

use std::collections::{BTreeSet, HashMap};

use gannet_core::Result;

use super::tensors::Reader;
use super::{Loaded, domain_of, open_inputs, order, qualified_name};
use crate::operators::{self, DEFAULT_DOMAIN};
use crate::program::{Attribute, Graph, Node, Slot, Value};
use crate::proto::{
    AttributeProto, FunctionProto, GraphProto, Message, ModelProto, NodeProto, OperatorSetIdProto, attribute_type,
};
use crate::{INTERNAL, Port, within};

/// How deep subgraphs and calls of functions may be nested, together.
const DEEPEST: usize = 24;
/// The size to which functions may be expanded, in bytes of the file plus [`NODE_BYTES`] for each node.
const LARGEST_EXPANSION: usize = 1 << 26;
const NODE_BYTES: usize = 128;

/// The names that one graph or function defines, and what else its nodes can see.
struct Scope<'a, 'o> {
    /// An input of a function that its caller left out has no slot.
    names: HashMap<&'a str, Option<Slot>>,
    outer: Option<&'o Scope<'a, 'o>>,
    context: &'o Context<'a>,
    depth: usize,
}

/// What all the graphs of the model's body, or of one call of a function, have in common.
struct Context<'a> {
    opsets: HashMap<&'a str, i64>,
    /// In a function, the attributes of the call.
    arguments: Option<HashMap<&'a str, &'a AttributeProto>>,
}

impl<'a> Scope<'a, '_> {
    fn find(&self, name: &str) -> Result<Option<Slot>> {
        let found = std::iter::successors(Some(self), |scope| scope.outer).find_map(|scope| scope.names.get(name));
        match found {
            _ if name.is_empty() => Ok(None),
            Some(&slot) => Ok(slot),
            None => Err(fault!(Format, "{name:?} is used, but no node, input or initializer defines it")),
        }
    }

    /// The attribute itself, or the argument that it refers to, if the call has one.
    fn resolve(&self, attribute: &'a AttributeProto) -> Option<&'a AttributeProto> {
        match &*attribute.ref_attr_name {
            "" => Some(attribute),
            name => self.context.arguments.as_ref()?.get(name).copied(),
        }
    }
}

fn versions(opsets: &[OperatorSetIdProto]) -> impl Iterator<Item = (&str, i64)> {
    opsets.iter().map(|opset| (domain_of(&opset.domain), opset.version))
}

struct Loader<'a> {
    functions: HashMap<[&'a str; 3], &'a FunctionProto>,
    opsets: HashMap<&'a str, i64>,
    reader: Reader<'a>,
    constants: Vec<Option<Value>>,
    unsupported: BTreeSet<String>,
    expansion: usize,
}

pub(super) fn load<'a>(model: &'a ModelProto, proto: &'a GraphProto, reader: Reader<'a>) -> Result<Loaded> {
    let functions = model.functions.iter().map(|each| ([domain_of(&each.domain), &each.name, &each.overload], each));
    let context = Context { opsets: versions(&model.opset_import).collect(), arguments: None };
    let mut loader = Loader {
        functions: functions.collect(),
        opsets: context.opsets.clone(),
        reader,
        constants: Vec::new(),
        unsupported: BTreeSet::new(),
        expansion: 0,
    };
    let mut scope = Scope { names: HashMap::new(), outer: None, context: &context, depth: 0 };
    let graph = loader.graph(proto, &mut scope)?;
    let unsupported = Vec::from_iter(loader.unsupported);
    require!(unsupported.is_empty(), Unsupported, "these operators are not supported: {}", unsupported.join(", "));
    for (info, is_input) in
        open_inputs(proto).map(|info| (info, true)).chain(proto.output.iter().map(|info| (info, false)))
    {
        let place = format!("{} {:?}", if is_input { "input" } else { "output" }, info.name);
        let is_tensor = info.kind.as_ref().is_none_or(|kind| kind.tensor_type.is_some());
        require!(
            is_tensor,
            Unsupported,
            "{place} is not a tensor; sequences, maps and optionals are not supported there"
        );
        if is_input {
            Port::of(info).kind().map_err(|error| within(INTERNAL, place, &error))?;
        }
    }
    let names = proto.initializer.iter().map(|tensor| &tensor.name);
    Ok(Loaded {
        graph,
        constants: loader.constants,
        initializers: names.filter_map(|name| Some((name.clone(), scope.find(name).ok()??))).collect(),
        inputs: open_inputs(proto).map(Port::of).collect(),
        outputs: proto.output.iter().map(Port::of).collect(),
    })
}

impl<'a> Loader<'a> {
    fn define(&mut self, scope: &mut Scope<'a, '_>, name: &'a str, constant: Option<Value>) -> Result<Slot> {
        let slot = self.constants.len();
        self.constants.push(constant);
        require!(
            name.is_empty() || scope.names.insert(name, Some(slot)).is_none(),
            Format,
            "{name:?} is defined twice"
        );
        Ok(slot)
    }

    /// Counts a part of the file that a call of a function repeats.
    fn expand(&mut self, bytes: usize) -> Result<()> {
        self.expansion += bytes;
        require!(self.expansion <= LARGEST_EXPANSION, Format, "its functions expand to more than 64 MiB");
        Ok(())
    }

    fn graph(&mut self, proto: &'a GraphProto, scope: &mut Scope<'a, '_>) -> Result<Graph> {
        require!(proto.sparse_initializer.is_empty(), Unsupported, "sparse initializers are not supported");
        for tensor in &proto.initializer {
            let value = self.reader.read(tensor)?;
            self.define(scope, &tensor.name, Some(value))?;
        }
        let inputs = open_inputs(proto).map(|input| self.define(scope, &input.name, None)).collect::<Result<_>>()?;
        let mut nodes = Vec::new();
        self.nodes(&proto.node, scope, &mut nodes)?;
        let output = |name: &str| scope.find(name)?.ok_or_else(|| fault!(Format, "output {name:?} has no value"));
        let outputs = proto.output.iter().map(|info| output(&info.name)).collect::<Result<_>>()?;
        let input_ports = open_inputs(proto).map(Port::of).collect();
        let output_ports = proto.output.iter().map(Port::of).collect();
        Ok(Graph { inputs, nodes: order::sorted(nodes)?, outputs, input_ports, output_ports })
    }

    fn nodes(&mut self, protos: &'a [NodeProto], scope: &mut Scope<'a, '_>, nodes: &mut Vec<Node>) -> Result<()> {
        require!(
            scope.depth <= DEEPEST,
            Format,
            "subgraphs and functions are recursive, or nested more than {DEEPEST} deep"
        );
        for name in protos.iter().flat_map(|proto| &proto.output).filter(|name| !name.is_empty()) {
            self.define(scope, name, None)?;
        }
        protos.iter().try_for_each(|proto| self.node(proto, scope, nodes))
    }

    fn node(&mut self, proto: &'a NodeProto, scope: &Scope<'a, '_>, nodes: &mut Vec<Node>) -> Result<()> {
        let op = qualified_name(proto);
        let domain = domain_of(&proto.domain);
        let label = [&proto.name].into_iter().chain(&proto.output).find(|name| !name.is_empty()).unwrap_or(&proto.name);
        let slots = |names: &[String]| names.iter().map(|name| scope.find(name)).collect::<Result<Vec<_>>>();
        let (inputs, outputs) = (slots(&proto.input)?, slots(&proto.output)?);
        if scope.context.arguments.is_some() {
            self.expand(NODE_BYTES)?;
        }
        let opset = scope.context.opsets.get(domain).or(self.opsets.get(domain)).copied();
        let built_in = operators::find(domain, &proto.op_type);
        let is_too_new = built_in.is_some_and(|(_, newest)| opset > Some(newest));
        // A file may define an operator as a function for those who lack it.
        if let Some(&function) = self.functions.get(&[domain, &proto.op_type, &proto.overload])
            && (built_in.is_none() || is_too_new)
        {
            return self.inline(function, proto, scope, [&inputs, &outputs], nodes);
        }
        let mut attributes = Vec::new();
        // No operator has an attribute with a space in its name, and a file must not pass for a rewrite.
        for written in proto.attribute.iter().filter(|written| !written.name.contains(' ')) {
            let Some(attribute) = scope.resolve(written) else { continue };
            if !written.ref_attr_name.is_empty() {
                self.expand(attribute.encoded_len())?;
            }
            match self.attribute(attribute, scope)? {
                Some(value) => attributes.push((written.name.clone(), value)),
                None if op == "Constant" => drop(self.unsupported.insert(format!("{op} with {}", written.name))),
                None => {}
            }
        }
        let Some((operator, newest)) = built_in else {
            self.unsupported.insert(op);
            return Ok(());
        };
        let opset = opset.ok_or_else(|| fault!(Format, "it uses {op}, but imports no opset of {domain}"))?;
        require!(!is_too_new, Unsupported, "it needs opset {opset} of {domain}, and the newest supported is {newest}");
        let node =
            Node { label: label.clone(), op, operator, opset, attributes, inputs, outputs, last_uses: Vec::new() };
        if domain == DEFAULT_DOMAIN && node.attribute("broadcast").and(node.attribute("axis")).is_some() {
            self.unsupported.insert(format!("{} with the broadcasting of opsets before 7", node.op));
        }
        nodes.push(node);
        Ok(())
    }

    /// `None` for the types that no supported operator reads.
    fn attribute(&mut self, proto: &'a AttributeProto, scope: &Scope<'a, '_>) -> Result<Option<Attribute>> {
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        Ok(Some(match (proto.kind, &proto.t, &proto.g) {
            (attribute_type::FLOAT, ..) => Attribute::Float(proto.f.unwrap_or(0.0)),
            (attribute_type::INT, ..) => Attribute::Int(proto.i.unwrap_or(0)),
            (attribute_type::STRING, ..) => Attribute::Text(text(proto.s.as_deref().unwrap_or_default())),
            (attribute_type::FLOATS, ..) => Attribute::Floats(proto.floats.clone()),
            (attribute_type::INTS, ..) => Attribute::Ints(proto.ints.clone()),
            (attribute_type::STRINGS, ..) => Attribute::Texts(proto.strings.iter().map(|bytes| text(bytes)).collect()),
            (attribute_type::TENSOR, Some(tensor), _) => Attribute::Tensor(self.reader.read(tensor)?),
            (attribute_type::GRAPH, _, Some(graph)) => {
                let (context, depth) = (scope.context, scope.depth + 1);
                Attribute::Graph(
                    self.graph(graph, &mut Scope { names: HashMap::new(), outer: Some(scope), context, depth })?,
                )
            }
            (9..=14, ..) => return Ok(None),
            (kind, ..) => return Err(fault!(Format, "attribute {:?} has type {kind} and no such value", proto.name)),
        }))
    }

    /// Appends the nodes of `function` as `call` applies it.
    fn inline(
        &mut self,
        function: &'a FunctionProto,
        call: &'a NodeProto,
        caller: &Scope<'a, '_>,
        [inputs, outputs]: [&[Option<Slot>]; 2],
        nodes: &mut Vec<Node>,
    ) -> Result<()> {
        self.expand(function.encoded_len())?;
        let fits = inputs.len() <= function.input.len() && outputs.len() <= function.output.len();
        require!(fits, Format, "a call of the function {:?} has too many inputs or outputs", function.name);
        let defaults = function.attribute_proto.iter().map(|attribute| (&*attribute.name, attribute));
        let given = call.attribute.iter().filter_map(|attribute| Some((&*attribute.name, caller.resolve(attribute)?)));
        let arguments = Some(defaults.chain(given).collect());
        let context = Context { opsets: versions(&function.opset_import).collect(), arguments };
        let names =
            function.input.iter().enumerate().map(|(index, name)| (&**name, inputs.get(index).copied().flatten()));
        let mut scope = Scope { names: names.collect(), outer: None, context: &context, depth: caller.depth + 1 };
        self.nodes(&function.node, &mut scope, nodes)?;
        for (name, &output) in function.output.iter().zip(outputs) {
            nodes.push(Node {
                label: name.clone(),
                op: "Identity".into(),
                operator: operators::IDENTITY,
                opset: 1,
                attributes: Vec::new(),
                inputs: vec![scope.find(name)?],
                outputs: vec![output],
                last_uses: Vec::new(),
            });
        }
        Ok(())
    }
}
