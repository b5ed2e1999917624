//! A loaded model: functions inlined, nodes in order, and names replaced by slots.

use std::fmt;
use std::sync::Arc;

use gannet_core::{Result, Tensor};

use crate::Port;
use crate::kind::Kind;
use crate::operators::Operator;

/// Numbers a value. All the graphs of a program count together, so a subgraph reads an outer value by its slot.
pub(crate) type Slot = usize;

#[derive(Clone)]
pub(crate) enum Value {
    Tensor(Tensor, Kind),
    Sequence(Arc<Vec<Value>>),
    /// An input that was left out, or an optional without content.
    Nothing,
}

impl From<Tensor> for Value {
    fn from(tensor: Tensor) -> Self {
        let kind = Kind::Native(tensor.dtype());
        Self::Tensor(tensor, kind)
    }
}

impl Value {
    pub(crate) fn typed(&self) -> Result<(&Tensor, Kind)> {
        match self {
            Self::Tensor(tensor, kind) => Ok((tensor, *kind)),
            Self::Sequence(_) => Err(fault!(Format, "a sequence stands where a tensor must")),
            Self::Nothing => Err(fault!(Format, "a tensor that is needed is missing")),
        }
    }

    pub(crate) fn tensor(&self) -> Result<&Tensor> {
        Ok(self.typed()?.0)
    }

    /// `tensor` with this value's element type, if it has the dtype for that.
    pub(crate) fn lend_kind(&self, tensor: Tensor) -> Value {
        match *self {
            Self::Tensor(_, kind) if kind.dtype() == tensor.dtype() => Self::Tensor(tensor, kind),
            _ => tensor.into(),
        }
    }
}

#[derive(Clone)]
pub(crate) enum Attribute {
    Int(i64),
    Float(f32),
    Text(String),
    Tensor(Value),
    Graph(Graph),
    Ints(Vec<i64>),
    Floats(Vec<f32>),
    Texts(Vec<String>),
}

#[derive(Clone)]
pub(crate) struct Node {
    /// Its own name, or else that of its first output.
    pub(crate) label: String,
    /// The operator's name, which outside the default domain starts with that of its domain.
    pub(crate) op: String,
    pub(crate) operator: Operator,
    /// The version of its domain that the model imports.
    pub(crate) opset: i64,
    pub(crate) attributes: Vec<(String, Attribute)>,
    pub(crate) inputs: Vec<Option<Slot>>,
    pub(crate) outputs: Vec<Option<Slot>>,
    /// The values that nothing reads after it.
    pub(crate) last_uses: Vec<Slot>,
}

#[derive(Clone, Default)]
pub(crate) struct Graph {
    pub(crate) inputs: Vec<Slot>,
    pub(crate) nodes: Vec<Node>,
    pub(crate) outputs: Vec<Slot>,
    /// What it declares of its inputs and outputs.
    pub(crate) input_ports: Vec<Port>,
    pub(crate) output_ports: Vec<Port>,
}

#[derive(Clone)]
pub(crate) struct Program {
    pub(crate) graph: Arc<Graph>,
    /// For each slot, its value if that is known at load.
    pub(crate) constants: Vec<Option<Value>>,
    pub(crate) inputs: Vec<Port>,
    pub(crate) outputs: Vec<Port>,
}

impl Node {
    pub(crate) fn input(&self, index: usize) -> Option<Slot> {
        *self.inputs.get(index)?
    }

    /// The slot of the first output, if the node has no other.
    pub(crate) fn sole_output(&self) -> Option<Slot> {
        self.outputs.split_first().filter(|(_, rest)| rest.iter().all(Option::is_none)).and_then(|(first, _)| *first)
    }

    pub(crate) fn subgraphs(&self) -> impl Iterator<Item = &Graph> {
        self.attributes
            .iter()
            .filter_map(|entry| if let Attribute::Graph(graph) = &entry.1 { Some(graph) } else { None })
    }

    pub(crate) fn subgraphs_mut(&mut self) -> impl Iterator<Item = &mut Graph> {
        let attributes = self.attributes.iter_mut();
        attributes.filter_map(|entry| if let Attribute::Graph(graph) = &mut entry.1 { Some(graph) } else { None })
    }

    /// Calls `visit` for each use of a value by this node or in its subgraphs.
    pub(crate) fn each_read(&self, visit: &mut dyn FnMut(Slot)) {
        self.inputs.iter().flatten().for_each(|&slot| visit(slot));
        self.subgraphs().for_each(|graph| graph.each_read(visit));
    }

    /// The attributes that the file gave it. The names of those that a rewrite adds have a space.
    pub(crate) fn standard_attributes(&self) -> impl Iterator<Item = (&str, &Attribute)> {
        self.attributes.iter().filter(|entry| !entry.0.contains(' ')).map(|(name, attribute)| (&**name, attribute))
    }

    pub(crate) fn attribute(&self, name: &str) -> Option<&Attribute> {
        self.attributes.iter().find(|entry| entry.0 == name).map(|entry| &entry.1)
    }

    /// The attribute `name`, if there is one, which `pick` must recognise as `what`.
    fn typed<'a, T>(&'a self, name: &str, what: &str, pick: fn(&'a Attribute) -> Option<T>) -> Result<Option<T>> {
        let wrong = || fault!(Format, "attribute {name} is not {what}");
        self.attribute(name).map(|attribute| pick(attribute).ok_or_else(wrong)).transpose()
    }

    pub(crate) fn optional_int(&self, name: &str) -> Result<Option<i64>> {
        self.typed(name, "an integer", |given| if let Attribute::Int(value) = given { Some(*value) } else { None })
    }

    pub(crate) fn int(&self, name: &str, default: i64) -> Result<i64> {
        Ok(self.optional_int(name)?.unwrap_or(default))
    }

    pub(crate) fn flag(&self, name: &str, default: bool) -> Result<bool> {
        Ok(self.int(name, default.into())? != 0)
    }

    /// An attribute that counts something, from 1 up.
    pub(crate) fn count(&self, name: &str, default: Option<usize>) -> Result<usize> {
        match self.optional_int(name)? {
            Some(count) => bounded(name, count, 1),
            None => default.ok_or_else(|| missing(name)),
        }
    }

    pub(crate) fn optional_float(&self, name: &str) -> Result<Option<f64>> {
        self.typed(
            name,
            "a float",
            |given| if let Attribute::Float(value) = given { Some((*value).into()) } else { None },
        )
    }

    pub(crate) fn float(&self, name: &str, default: f64) -> Result<f64> {
        Ok(self.optional_float(name)?.unwrap_or(default))
    }

    pub(crate) fn text<'a>(&'a self, name: &str, default: &'a str) -> Result<&'a str> {
        let text =
            self.typed(name, "a string", |given| if let Attribute::Text(text) = given { Some(&**text) } else { None });
        Ok(text?.unwrap_or(default))
    }

    /// A string attribute that must be one of `choices`, the first of which is its default.
    pub(crate) fn choice(&self, name: &str, choices: &[&'static str]) -> Result<&'static str> {
        let given = self.text(name, choices[0])?;
        let found = choices.iter().copied().find(|&choice| choice == given);
        found.ok_or_else(|| fault!(Unsupported, "{name} is {given:?}, which is none of {}", choices.join(", ")))
    }

    pub(crate) fn ints(&self, name: &str) -> Result<Option<&[i64]>> {
        self.typed(
            name,
            "a list of integers",
            |given| if let Attribute::Ints(list) = given { Some(&**list) } else { None },
        )
    }

    /// `len` sizes, each at least `least`, which is also their default.
    pub(crate) fn sizes(&self, name: &str, len: usize, least: usize) -> Result<Vec<usize>> {
        let Some(given) = self.ints(name)?.filter(|given| !given.is_empty()) else { return Ok(vec![least; len]) };
        require!(given.len() == len, Shape, "{name} has {} values, not {len}", given.len());
        given.iter().map(|&size| bounded(name, size, least)).collect()
    }

    pub(crate) fn floats(&self, name: &str) -> Result<Option<&[f32]>> {
        self.typed(
            name,
            "a list of floats",
            |given| if let Attribute::Floats(list) = given { Some(&**list) } else { None },
        )
    }

    pub(crate) fn texts(&self, name: &str) -> Result<Option<&[String]>> {
        self.typed(
            name,
            "a list of strings",
            |given| if let Attribute::Texts(list) = given { Some(&**list) } else { None },
        )
    }

    pub(crate) fn subgraph(&self, name: &str) -> Result<&Graph> {
        let graph =
            self.typed(name, "a graph", |given| if let Attribute::Graph(graph) = given { Some(graph) } else { None });
        graph?.ok_or_else(|| missing(name))
    }

    /// The element type that the attribute `name` gives, unless it is absent or 0.
    pub(crate) fn kind(&self, name: &str) -> Result<Option<Kind>> {
        self.optional_int(name)?.filter(|&code| code != 0).map(Kind::from_code).transpose()
    }
}

pub(crate) fn missing(name: &str) -> gannet_core::Error {
    fault!(Format, "{name} is missing")
}

/// `size`, if it is from `least` to 2³¹ - 1, so that the product of two cannot overflow.
pub(crate) fn bounded(name: &str, size: i64, least: usize) -> Result<usize> {
    require!(
        (least as i64..=i32::MAX.into()).contains(&size),
        Domain,
        "{name} is {size}, not from {least} to 2^31 - 1"
    );
    Ok(size as usize)
}

impl fmt::Display for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} node {:?}", self.op, self.label)
    }
}

impl Graph {
    /// Calls `visit` for each use of a value in this graph, as an operand or an output.
    pub(crate) fn each_read(&self, visit: &mut dyn FnMut(Slot)) {
        self.nodes.iter().for_each(|node| node.each_read(visit));
        self.outputs.iter().for_each(|&slot| visit(slot));
    }

    /// Calls `visit` for each node, also those of subgraphs.
    pub(crate) fn each_node(&self, visit: &mut dyn FnMut(&Node)) {
        for node in &self.nodes {
            visit(node);
            node.subgraphs().for_each(|graph| graph.each_node(visit));
        }
    }
}
