//! A model being written: ONNX nodes and constants, each after what it reads.

use std::borrow::Cow;
use std::cell::{Cell, Ref, RefCell};

use gannet_core::{Dtype, Result, Tensor};

use crate::Dimension;
use crate::proto::{AttributeProto, attribute_type, data_type};

/// An item of a draft, by its position.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Value {
    pub(super) id: usize,
    /// Between the nodes of an imported model it is not known, and means nothing.
    pub(super) dtype: Dtype,
}

#[derive(Clone, Default)]
pub(super) struct Node {
    /// The operator, after its domain and a dot unless that is the standard one.
    pub(super) op: Cow<'static, str>,
    pub(super) inputs: Vec<Value>,
    pub(super) attributes: Vec<AttributeProto>,
    pub(super) subgraphs: Vec<Subgraph>,
}

/// What a graph says of an input or an output.
#[derive(Clone, Default)]
pub(super) struct Declaration {
    /// ONNX's code for the element type, or 0.
    pub(super) code: i32,
    pub(super) shape: Option<Vec<Dimension>>,
}

/// An attribute that is a graph. Its nodes are the items of its scope.
#[derive(Clone)]
pub(super) struct Subgraph {
    pub(super) name: String,
    pub(super) scope: usize,
    pub(super) inputs: Vec<(Value, Declaration)>,
    pub(super) outputs: Vec<(Value, Declaration)>,
}

pub(super) enum Body {
    /// An input of the model or of a subgraph.
    Input,
    /// An optional input of a node that is left out.
    Absent,
    /// A constant vector.
    Ints(Vec<i64>),
    /// A constant of rank 0.
    Number(f64),
    /// In main memory.
    Constant(Tensor),
    /// The value of a `Var`, in main memory.
    Weight {
        tensor: Tensor,
        name: Option<String>,
        trainable: bool,
    },
    Node(Node),
    /// A further output of the last node before it.
    NextOutput,
}

pub(super) struct Item {
    pub(super) body: Body,
    pub(super) dtype: Dtype,
    /// The graph that it is in, where 0 is the main one. Constants are all written there.
    pub(super) scope: usize,
}

#[derive(Default)]
pub(super) struct Draft {
    items: RefCell<Vec<Item>>,
    pub(super) outputs: Vec<Value>,
    /// The graph that new items are in.
    pub(super) scope: Cell<usize>,
    /// How many subgraphs have been begun.
    pub(super) subgraphs: Cell<usize>,
    /// The opset that its imported nodes need.
    pub(super) least_opset: Cell<i64>,
    /// In the body of a function, which serves every dtype, the input whose type `F64` stands for.
    pub(super) generic: Option<Value>,
}

pub(super) fn int(name: &str, value: i64) -> AttributeProto {
    AttributeProto { name: name.into(), kind: attribute_type::INT, i: Some(value), ..Default::default() }
}

pub(super) fn ints(name: &str, values: &[usize]) -> AttributeProto {
    AttributeProto { name: name.into(), kind: attribute_type::INTS, ints: signed(values), ..Default::default() }
}

pub(super) fn float(name: &str, value: f32) -> AttributeProto {
    AttributeProto { name: name.into(), kind: attribute_type::FLOAT, f: Some(value), ..Default::default() }
}

pub(super) fn text(name: &str, value: &str) -> AttributeProto {
    AttributeProto { name: name.into(), kind: attribute_type::STRING, s: Some(value.into()), ..Default::default() }
}

fn signed(values: &[usize]) -> Vec<i64> {
    values.iter().map(|&value| value as i64).collect()
}

impl Draft {
    pub(super) fn items(&self) -> Ref<'_, Vec<Item>> {
        self.items.borrow()
    }

    pub(super) fn push(&self, body: Body, dtype: Dtype) -> Value {
        let mut items = self.items.borrow_mut();
        items.push(Item { body, dtype, scope: self.scope.get() });
        Value { id: items.len() - 1, dtype }
    }

    /// Whether the outputs need each item.
    pub(super) fn liveness(&self) -> Vec<bool> {
        let items = self.items();
        let mut live = vec![false; items.len()];
        self.outputs.iter().for_each(|output| live[output.id] = true);
        for (id, item) in items.iter().enumerate().rev() {
            match &item.body {
                Body::Node(node) if live[id] => {
                    let inner = node.subgraphs.iter().flat_map(|subgraph| &subgraph.outputs).map(|output| &output.0);
                    node.inputs.iter().chain(inner).for_each(|used| live[used.id] = true);
                }
                Body::NextOutput if live[id] => live[id - 1] = true,
                _ => {}
            }
        }
        live
    }

    /// Adds a node, and returns its outputs, which are of `dtypes`.
    pub(super) fn multi_output(&self, node: Node, dtypes: &[Dtype]) -> Vec<Value> {
        let mut outputs = Vec::new();
        let mut body = Body::Node(node);
        for &dtype in dtypes {
            outputs.push(self.push(body, dtype));
            body = Body::NextOutput;
        }
        outputs
    }

    /// The node that gives `value`, if it is one of `op`.
    pub(super) fn producer(&self, value: Value, op: &str) -> Option<Node> {
        match &self.items()[value.id].body {
            Body::Node(node) if node.op == op => Some(node.clone()),
            _ => None,
        }
    }

    pub(super) fn typed(
        &self,
        op: &'static str,
        inputs: &[Value],
        attributes: &[AttributeProto],
        dtype: Dtype,
    ) -> Value {
        let node = Node { op: op.into(), inputs: inputs.into(), attributes: attributes.into(), subgraphs: Vec::new() };
        self.push(Body::Node(node), dtype)
    }

    /// A node with the dtype of its first input.
    pub(super) fn node_with(&self, op: &'static str, inputs: &[Value], attributes: &[AttributeProto]) -> Value {
        self.typed(op, inputs, attributes, inputs[0].dtype)
    }

    pub(super) fn node(&self, op: &'static str, inputs: &[Value]) -> Value {
        self.node_with(op, inputs, &[])
    }

    /// The second output of the node that has just been added.
    pub(super) fn second(&self, dtype: Dtype) -> Value {
        self.push(Body::NextOutput, dtype)
    }

    /// A node that gives booleans.
    pub(super) fn test(&self, op: &'static str, inputs: &[Value]) -> Value {
        self.typed(op, inputs, &[], Dtype::Bool)
    }

    pub(super) fn choose(&self, test: Value, if_true: Value, if_false: Value) -> Value {
        self.typed("Where", &[test, if_true, if_false], &[], if_true.dtype)
    }

    pub(super) fn absent(&self) -> Value {
        self.push(Body::Absent, Dtype::F32)
    }

    pub(super) fn ints(&self, values: &[i64]) -> Value {
        self.push(Body::Ints(values.into()), Dtype::I64)
    }

    pub(super) fn sizes(&self, values: &[usize]) -> Value {
        self.ints(&signed(values))
    }

    pub(super) fn number(&self, value: f64, dtype: Dtype) -> Value {
        let number = self.push(Body::Number(value), dtype);
        self.generic.map_or(number, |model| self.node("CastLike", &[number, model]))
    }

    /// A tensor in main memory. What a broadcast view repeats is stored once.
    pub(super) fn constant(&self, tensor: &Tensor) -> Result<Value> {
        let repeats = |axis: &usize| tensor.strides()[*axis] == 0 && tensor.shape()[*axis] > 1;
        let narrow = |part: Tensor, axis: usize| part.narrow(axis as isize, 0, 1);
        let distinct = (0..tensor.rank()).filter(repeats).try_fold(tensor.detach(), narrow)?;
        let stored = self.push(Body::Constant(distinct.clone()), tensor.dtype());
        Ok(if distinct.shape() == tensor.shape() {
            stored
        } else {
            self.node("Expand", &[stored, self.sizes(tensor.shape())])
        })
    }

    pub(super) fn cast(&self, x: Value, dtype: Dtype) -> Value {
        match self.generic {
            _ if x.dtype == dtype => x,
            Some(model) if dtype == model.dtype => self.typed("CastLike", &[x, model], &[], dtype),
            _ => self.typed("Cast", &[x], &[int("to", data_type::of(dtype).into())], dtype),
        }
    }

    pub(super) fn transpose(&self, x: Value, order: &[usize]) -> Value {
        let (x, order) = match self.producer(x, "Transpose").filter(|earlier| earlier.attributes.len() == 1) {
            Some(earlier) => {
                (earlier.inputs[0], order.iter().map(|&a| earlier.attributes[0].ints[a] as usize).collect())
            }
            None => (x, order.to_vec()),
        };
        if order.is_sorted() { x } else { self.node_with("Transpose", &[x], &[ints("perm", &order)]) }
    }

    /// The integers from `start` up to `end`, both of rank 0.
    pub(super) fn range(&self, start: Value, end: Value) -> Value {
        self.node("Range", &[start, end, self.number(1.0, Dtype::I64)])
    }
}
