//! A model being written: ONNX nodes and constants, each after what it reads.
//!
//! Whatever may depend on the length of an axis is a constant input, never an attribute, so that it can be replaced.

use std::cell::{Cell, Ref, RefCell};

use gannet_core::{Dtype, Result, Tensor};

use crate::proto::{AttributeProto, attribute_type, data_type};

/// An item of a draft, by its position.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Value {
    pub(super) id: usize,
    pub(super) dtype: Dtype,
}

#[derive(Clone, PartialEq)]
pub(super) struct Node {
    /// The operator, with `gannet.` before one of that domain.
    pub(super) op: &'static str,
    pub(super) inputs: Vec<Value>,
    pub(super) attributes: Vec<AttributeProto>,
}

#[derive(Clone)]
pub(super) enum Body {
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
    /// The second output of the node before it.
    Second,
}

#[derive(Clone)]
pub(super) struct Item {
    pub(super) body: Body,
    pub(super) dtype: Dtype,
    /// Known where the item stands for a tensor of the function.
    pub(super) shape: Option<Vec<usize>>,
    /// The op that it is a part of.
    pub(super) origin: &'static str,
}

#[derive(Default)]
pub(super) struct Draft {
    items: RefCell<Vec<Item>>,
    pub(super) outputs: Vec<Value>,
    pub(super) origin: Cell<&'static str>,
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
        items.push(Item { body, dtype, shape: None, origin: self.origin.get() });
        Value { id: items.len() - 1, dtype }
    }

    /// Appends an item of another draft. `moved` holds the value here of each earlier item there.
    pub(super) fn copy(&self, item: &Item, moved: &[Value]) -> Value {
        let (mut item, mut items) = (item.clone(), self.items.borrow_mut());
        if let Body::Node(node) = &mut item.body {
            node.inputs.iter_mut().for_each(|input| *input = moved[input.id]);
        }
        let value = Value { id: items.len(), dtype: item.dtype };
        items.push(item);
        value
    }

    pub(super) fn set_shape(&self, value: Value, shape: &[usize]) {
        self.items.borrow_mut()[value.id].shape = Some(shape.into());
    }

    pub(super) fn set_body(&mut self, id: usize, body: Body) {
        self.items.get_mut()[id].body = body;
    }

    /// A draft of `outputs` and only what they need.
    pub(super) fn pruned(&self, outputs: &[Value]) -> Self {
        let (items, mut pruned) = (self.items(), Self::default());
        let mut live: Vec<_> = items.iter().map(|item| matches!(item.body, Body::Input)).collect();
        outputs.iter().for_each(|output| live[output.id] = true);
        for (id, item) in items.iter().enumerate().rev() {
            match &item.body {
                Body::Node(node) if live[id] => node.inputs.iter().for_each(|input| live[input.id] = true),
                Body::Second if live[id] => live[id - 1] = true,
                _ => {}
            }
        }
        let mut moved = Vec::with_capacity(items.len());
        for (item, live) in items.iter().zip(live) {
            moved.push(if live { pruned.copy(item, &moved) } else { Value { id: usize::MAX, dtype: item.dtype } });
        }
        pruned.outputs = outputs.iter().map(|output| moved[output.id]).collect();
        pruned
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
        self.push(Body::Node(Node { op, inputs: inputs.into(), attributes: attributes.into() }), dtype)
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
        self.push(Body::Second, dtype)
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
        self.set_shape(stored, distinct.shape());
        Ok(if distinct.shape() == tensor.shape() { stored } else { self.expand(stored, tensor.shape()) })
    }

    pub(super) fn cast(&self, x: Value, dtype: Dtype) -> Value {
        match self.generic {
            _ if x.dtype == dtype => x,
            Some(model) if dtype == model.dtype => self.typed("CastLike", &[x, model], &[], dtype),
            _ => self.typed("Cast", &[x], &[int("to", data_type::of(dtype).into())], dtype),
        }
    }

    pub(super) fn reshape(&self, x: Value, shape: &[usize]) -> Value {
        let x = self.producer(x, "Reshape").map_or(x, |earlier| earlier.inputs[0]);
        self.node_with("Reshape", &[x, self.sizes(shape)], &[int("allowzero", 1)])
    }

    pub(super) fn expand(&self, x: Value, shape: &[usize]) -> Value {
        self.node("Expand", &[x, self.sizes(shape)])
    }

    pub(super) fn transpose(&self, x: Value, order: &[usize]) -> Value {
        let (x, order) = match self.producer(x, "Transpose") {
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
