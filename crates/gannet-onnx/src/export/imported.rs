//! An imported model in an export. Its own nodes are written again, so that it keeps its meaning at every length.

use std::cell::RefCell;
use std::collections::HashMap;
use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};

use gannet_core::autograd::{Masking, refs};
use gannet_core::ir::base::{Length, Lengths};
use gannet_core::ir::{self, Argument, Op, Options, Outputs, Routine, Spec, Specs};
use gannet_core::{Device, Dtype, ErrorKind, Result, Tensor};

use super::draft::{self, Body, Declaration, Value, float, int, text};
use super::recorder::Recorder;
use super::{LEAST_EXAMPLE, message, upgrade};
use crate::kind::Kind;
use crate::model::Function;
use crate::program::{self, Attribute, Graph, Node, Slot};
use crate::proto::{AttributeProto, attribute_type};
use crate::rewrite::unpacked;
use crate::{Dimension, INTERNAL, Port, within};

/// A whole model as one op, on its inputs and then the values of its variables.
#[derive(Clone)]
pub(super) struct Imported {
    function: Function,
    op: &'static str,
    device: Device,
    outputs: Vec<Spec>,
}

/// The outputs of `function` on checked `inputs`, as one node of the trace of an export. Unless its nodes can all be
/// written again and its outputs be described, it is traced like other code, for which no axis may be open.
pub(crate) fn record(function: &Function, op: &'static str, device: Device, inputs: &[&Tensor]) -> Result<Vec<Tensor>> {
    let variables: Vec<_> = function.variables.iter().map(|(_, var)| var.get()).collect();
    let mut imported = Imported { function: function.clone(), op, device, outputs: Vec::new() };
    let operands = [inputs, &refs(&variables)].concat();
    match upgrade::check(&function.program.graph).and_then(|()| imported.describe_outputs(&operands)) {
        Ok(outputs) => imported.outputs = outputs,
        Err(error) if error.op() != INTERNAL => return Err(error),
        Err(error) if inputs.iter().any(|input| ir::spec(input).open.is_some()) => {
            let advice = "its dimensions cannot stay open in an export; close them with fix_dimension";
            return Err(within(op, advice, &error));
        }
        Err(_) => return imported.interpret(&operands),
    }
    Ok(ir::apply_multi(imported, &operands)?.into_vec())
}

/// A length that only running the model tells.
fn unknown_length(example: usize) -> Length {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    Length::named(&format!("output length #{}", NEXT.fetch_add(1, Ordering::Relaxed)), example)
}

/// The `declared` lengths of an output where they agree with its shape in the `example`, and unknown ones elsewhere.
fn confirmed_lengths(example: &[usize], declared: Option<Vec<Option<Length>>>) -> Lengths {
    let declared = declared.filter(|declared| declared.len() == example.len()).unwrap_or_default();
    let length = |(axis, &len): (usize, &usize)| match declared.get(axis) {
        Some(&Some(length)) if length.example() == len => length,
        _ => unknown_length(len),
    };
    example.iter().enumerate().map(length).collect()
}

impl Imported {
    fn interpret(&self, operands: &[&Tensor]) -> Result<Vec<Tensor>> {
        let (inputs, variables) = operands.split_at(self.function.program.inputs.len());
        self.function.interpret(self.op, self.device, inputs, variables)
    }

    /// What the model gives for operands with the lengths of the examples, unless that depends on values.
    fn example_outputs(&self, operands: &[&Tensor]) -> Result<Option<Vec<Spec>>> {
        let closed = |operand: &&Tensor| Argument { spec: Spec { open: None, ..*ir::spec(operand) }, tracked: false };
        let arguments: Vec<_> = operands.iter().map(closed).collect();
        let options = Options { obstacles: Some(Default::default()), ..Options::default() };
        match ir::trace(&arguments, options, &|operands| self.interpret(operands)) {
            (trace, Ok(())) => Ok(Some(trace.func.result_specs())),
            (_, Err(error)) if error.kind() == ErrorKind::Graph => Ok(None),
            (_, Err(error)) => Err(error),
        }
    }

    fn describe_outputs(&self, operands: &[&Tensor]) -> Result<Vec<Spec>> {
        let program = &self.function.program;
        let examples = self.example_outputs(operands)?;
        let is_open = operands.iter().any(|operand| ir::spec(operand).open.is_some());
        let mut named = HashMap::new();
        for (port, input) in program.inputs.iter().zip(operands) {
            for (dimension, len) in port.shape.iter().flatten().zip(ir::spec(input).lengths()) {
                if let Dimension::Named(name) = dimension {
                    named.entry(name).or_insert(len);
                }
            }
        }
        let length_of = |dimension: &Dimension| match dimension {
            Dimension::Fixed(len) => Some(Length::from(*len)),
            Dimension::Named(name) => named.get(name).copied(),
            Dimension::Free => None,
        };
        let mut specs = Vec::new();
        for (index, port) in program.outputs.iter().enumerate() {
            let declared: Option<Vec<_>> = port.shape.as_ref().map(|shape| shape.iter().map(length_of).collect());
            let example = examples.as_ref().map(|examples| &examples[index]);
            let (dtype, lengths): (_, Lengths) = match (example, port.dtype, declared) {
                (Some(example), ..) if !is_open => (example.dtype, example.lengths()),
                (Some(example), _, declared) => (example.dtype, confirmed_lengths(example.shape(), declared)),
                (None, Some(dtype), Some(declared)) => {
                    let or_unknown = |len: Option<Length>| len.unwrap_or_else(|| unknown_length(LEAST_EXAMPLE));
                    (dtype, declared.into_iter().map(or_unknown).collect())
                }
                _ => return Err(fault!(Graph, "output {:?} declares no shape, and it depends on values", port.name)),
            };
            specs.push(Spec::packed_open(INTERNAL, &lengths, dtype)?.on(self.device));
        }
        Ok(specs)
    }

    /// Writes its nodes on `operands`, and returns its outputs.
    pub(super) fn write(&self, to: &Recorder, operands: &[Tensor]) -> Result<Vec<Value>> {
        let Function { program, variables, .. } = &self.function;
        let writer = Writer { to, constants: &program.constants, slots: RefCell::default() };
        let mut given = to.values(operands)?;
        for (value, port) in given.iter_mut().zip(&program.inputs) {
            *value = writer.narrowed(*value, port.kind()?);
        }
        let slots = program.graph.inputs.iter().copied().chain(variables.iter().map(|variable| variable.0));
        writer.slots.borrow_mut().extend(slots.zip(given));
        let mut outputs = writer.graph(&program.graph)?;
        for ((value, port), spec) in outputs.iter_mut().zip(&program.outputs).zip(&self.outputs) {
            *value = match port.kind() {
                Ok(Kind::Native(_)) => to.typed("Identity", &[*value], &[], spec.dtype),
                _ => to.typed("Cast", &[*value], &[int("to", Kind::Native(spec.dtype).code().into())], spec.dtype),
            };
            to.name_axes(spec, *value);
        }
        Ok(outputs)
    }
}

impl PartialEq for Imported {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

impl fmt::Debug for Imported {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.op)
    }
}

impl Op for Imported {
    fn name(&self) -> &'static str {
        self.op
    }

    fn routine(&self) -> Option<&dyn Routine> {
        Some(self)
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Option<Result<Vec<Tensor>>> {
        Some(self.interpret(inputs))
    }

    fn masking(&self) -> Masking {
        Masking::Handles { needs_mask: true }
    }
}

impl Routine for Imported {
    fn specs(&self, _: &[&Spec]) -> Result<Specs> {
        Ok(self.outputs.iter().copied().collect())
    }

    fn call(&self, inputs: &[&Tensor]) -> Result<Outputs> {
        self.interpret(inputs).map(Outputs::from)
    }
}

/// Copies the nodes of an imported model into a draft.
struct Writer<'a> {
    to: &'a Recorder<'a>,
    constants: &'a [Option<program::Value>],
    slots: RefCell<HashMap<Slot, Value>>,
}

impl Writer<'_> {
    /// `value` in the type `kind`, which its dtype may only hold.
    fn narrowed(&self, value: Value, kind: Kind) -> Value {
        match kind {
            Kind::Native(_) => value,
            _ => self.to.node_with("Cast", &[value], &[int("to", kind.code().into())]),
        }
    }

    fn constant(&self, constant: &program::Value) -> Result<Value> {
        let (tensor, kind) = constant.typed()?;
        Ok(self.narrowed(self.to.value(tensor)?, kind))
    }

    fn value(&self, slot: Slot) -> Result<Value> {
        if let Some(&known) = self.slots.borrow().get(&slot) {
            return Ok(known);
        }
        self.constant(self.constants[slot].as_ref().unwrap_or(&program::Value::Nothing))
    }

    fn graph(&self, graph: &Graph) -> Result<Vec<Value>> {
        for node in &graph.nodes {
            let outputs = self.node(node).map_err(|error| within(INTERNAL, node, &error))?;
            let used = node.outputs.iter().zip(outputs).filter_map(|(slot, value)| Some(((*slot)?, value)));
            self.slots.borrow_mut().extend(used);
        }
        graph.outputs.iter().map(|&slot| self.value(slot)).collect()
    }

    fn node(&self, node: &Node) -> Result<Vec<Value>> {
        let mut written = draft::Node { op: node.op.clone().into(), ..Default::default() };
        for slot in &node.inputs {
            written.inputs.push(slot.map_or_else(|| Ok(self.to.absent()), |slot| self.value(slot))?);
        }
        for (index, original) in unpacked(node, self.constants)? {
            written.inputs.resize_with(written.inputs.len().max(index + 1), || self.to.absent());
            written.inputs[index] = self.constant(&original)?;
        }
        for (name, attribute) in node.standard_attributes() {
            match attribute {
                Attribute::Graph(graph) => written.subgraphs.push(self.to.subgraph(name, &|| self.subgraph(graph))?),
                _ => written.attributes.push(attribute_of(name, attribute)?),
            }
        }
        upgrade::write(self.to, node, written)
    }

    fn subgraph(&self, graph: &Graph) -> Result<[Vec<(Value, Declaration)>; 2]> {
        let inputs: Vec<_> = graph.inputs.iter().map(|_| self.to.push(Body::Input, Dtype::F32)).collect();
        self.slots.borrow_mut().extend(graph.inputs.iter().copied().zip(inputs.clone()));
        let declared = |values: Vec<Value>, ports: &[Port]| {
            let declaration =
                |port: &Port| Declaration { code: port.kind().map_or(0, Kind::code), shape: port.shape.clone() };
            values.into_iter().zip(ports.iter().map(declaration)).collect()
        };
        Ok([declared(inputs, &graph.input_ports), declared(self.graph(graph)?, &graph.output_ports)])
    }
}

fn attribute_of(name: &str, attribute: &Attribute) -> Result<AttributeProto> {
    let of = |kind: i32| AttributeProto { name: name.into(), kind, ..Default::default() };
    Ok(match attribute {
        Attribute::Int(value) => int(name, *value),
        Attribute::Float(value) => float(name, *value),
        Attribute::Text(value) => text(name, value),
        Attribute::Ints(values) => AttributeProto { ints: values.clone(), ..of(attribute_type::INTS) },
        Attribute::Floats(values) => AttributeProto { floats: values.clone(), ..of(attribute_type::FLOATS) },
        Attribute::Texts(values) => AttributeProto {
            strings: values.iter().map(|value| value.clone().into()).collect(),
            ..of(attribute_type::STRINGS)
        },
        Attribute::Tensor(value) => message::tensor_attribute(name, message::tensor_of(value.tensor()?, "")?),
        Attribute::Graph(_) => of(attribute_type::GRAPH),
    })
}
