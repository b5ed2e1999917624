//! Writing a traced function into a draft.
//!
//! It is written while its trace is still open, from the outputs back. So a rule for an op may apply other ops, whose
//! nodes are then written in turn.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;

use gannet_core::autograd::{no_grad, refs};
use gannet_core::ir::base::dtype::part_type;
use gannet_core::ir::base::{Length, Lengths};
use gannet_core::ir::{self, Action, Context, Func, Node, Obstacles, Spec, Symbol, ValueId};
use gannet_core::ops::to_parts;
use gannet_core::{Device, Dtype, Result, Tensor, Var};

use super::draft::{Body, Declaration, Draft, Subgraph, Value};
use super::imported::Imported;
use super::lengths::{KnownLengths, name_of};
use super::ops;
use crate::proto::data_type;
use crate::{Dimension, INTERNAL};

pub(super) struct Recorder<'a> {
    pub(super) draft: Draft,
    obstacles: &'a Obstacles,
    weight_names: &'a HashMap<u64, String>,
    /// The item for each value of the trace that has been written.
    written: RefCell<HashMap<ValueId, Value>>,
    /// The number of the trace.
    trace: u64,
    /// The values before this one have been searched for imported models.
    searched: Cell<ValueId>,
    pub(super) lengths: RefCell<KnownLengths>,
}

impl std::ops::Deref for Recorder<'_> {
    type Target = Draft;

    fn deref(&self) -> &Draft {
        &self.draft
    }
}

/// A model has no devices, so ops are written as if everything were in main memory.
fn on_host(tensor: &Tensor) -> Result<Tensor> {
    match ir::symbol(tensor) {
        Some(symbol) => Ok(ir::symbolic(symbol, &ir::spec(tensor).on(Device::Cpu))),
        None => tensor.detach().to(Device::Cpu),
    }
}

/// The shape that a value like `spec` has in a file, where complex numbers are pairs.
pub(super) fn stored_shape(spec: &Spec) -> Lengths {
    let mut shape = spec.lengths();
    if spec.dtype.is_complex() {
        shape.push(2.into());
    }
    shape
}

/// What a graph says of a value like `spec`. An open length is declared by its name only if that is one of `names`.
pub(super) fn declared(spec: &Spec, names: &[&str]) -> Declaration {
    let dimension = |&len: &Length| match name_of(len) {
        Some(name) if names.contains(&&*name) => Dimension::Named(name),
        _ if len.is_open() => Dimension::Free,
        _ => Dimension::Fixed(len.example()),
    };
    Declaration {
        code: data_type::of(part_type(spec.dtype)),
        shape: Some(stored_shape(spec).iter().map(dimension).collect()),
    }
}

impl<'a> Recorder<'a> {
    /// The draft of the function that is being traced, with these `inputs` and `outputs`.
    pub(super) fn draft(
        inputs: &[&Tensor],
        outputs: &[Tensor],
        obstacles: &'a Obstacles,
        weight_names: &'a HashMap<u64, String>,
    ) -> Result<Draft> {
        let _plain = Context { device: Some(Device::Cpu), ..Context::DEFAULT }.enter();
        // Only a symbol tells the number of the trace.
        let placeholder = ir::with_new_input(&Spec::packed(INTERNAL, &[], Dtype::Bool)?);
        let trace = placeholder.as_ref().and_then(ir::symbol).map_or(0, |symbol| symbol.trace);
        let mut recorder = Self {
            draft: Draft::default(),
            obstacles,
            weight_names,
            written: RefCell::default(),
            trace,
            searched: Cell::default(),
            lengths: RefCell::default(),
        };
        for input in inputs {
            let value = recorder.push(Body::Input, part_type(input.dtype()));
            recorder.bind(input, value);
            recorder.name_axes(ir::spec(input), value);
        }
        recorder.draft.outputs = no_grad(|| recorder.results(outputs))?;
        Ok(recorder.draft)
    }

    fn bind(&self, symbol: &Tensor, value: Value) {
        if let Some(symbol) = ir::symbol(symbol) {
            self.written.borrow_mut().insert(symbol.value, value);
        }
    }

    /// `value` as a tensor, so that an op can be written partly in other ops.
    pub(super) fn tensor(&self, value: Value, shape: &[Length]) -> Result<Tensor> {
        let spec = Spec::packed_open(INTERNAL, shape, value.dtype)?;
        let tensor = ir::with_new_input(&spec).ok_or_else(|| fault!(Graph, "its trace has ended"))?;
        self.bind(&tensor, value);
        Ok(tensor)
    }

    /// The item that `tensor` stands for, which is written now if it has not been.
    pub(super) fn value(&self, tensor: &Tensor) -> Result<Value> {
        let Some(Symbol { trace, value }) = ir::symbol(tensor) else {
            return self.constant(&to_parts(&tensor.detach().to(Device::Cpu)?)?);
        };
        require!(trace == self.trace, Graph, "a tensor from another trace was used; pass it as an input");
        self.written_value(value)
    }

    pub(super) fn values<'t>(&self, tensors: impl IntoIterator<Item = &'t Tensor>) -> Result<Vec<Value>> {
        tensors.into_iter().map(|tensor| self.value(tensor)).collect()
    }

    /// The value as `dtype`.
    pub(super) fn value_as(&self, tensor: &Tensor, dtype: Dtype) -> Result<Value> {
        Ok(self.cast(self.value(tensor)?, dtype))
    }

    /// [`Self::values`] for the results of a function.
    fn results(&self, tensors: &[Tensor]) -> Result<Vec<Value>> {
        // Any later node may need a length that only an imported model's output has.
        while let Some((node, ..)) = ir::node_of(self.searched.get()) {
            self.searched.set(node.results.end);
            if matches!(&node.action, Action::Op(op) if op.downcast::<Imported>().is_some()) {
                self.written_value(node.results.start)?;
            }
        }
        self.values(tensors)
    }

    /// Writes `wanted` after all that it is computed from. A chain can be too long for recursion.
    fn written_value(&self, wanted: ValueId) -> Result<Value> {
        let is_missing = |value: &ValueId| !self.written.borrow().contains_key(value);
        let mut pending = vec![wanted];
        while let Some(value) = pending.pop() {
            if !is_missing(&value) {
                continue;
            }
            let Some((node, operands, specs)) = ir::node_of(value) else { continue };
            // A node that only passes values on needs just those, which are its last operands.
            let unused = if node.alias_of(value).is_some() { operands.len() - specs.len() } else { 0 };
            let used = &operands[unused..];
            let symbols = used.iter().rev().filter_map(ir::symbol);
            let missing: Vec<_> = symbols.map(|symbol| symbol.value).filter(is_missing).collect();
            if missing.is_empty() {
                let values = self.write(&node, used, &specs)?;
                self.written.borrow_mut().extend(node.results.zip(values));
            } else {
                pending.push(value);
                pending.extend(missing);
            }
        }
        self.written.borrow().get(&wanted).copied().ok_or_else(|| fault!(Graph, "an op gave too few outputs"))
    }

    fn write(&self, node: &Node, operands: &[Tensor], specs: &[Spec]) -> Result<Vec<Value>> {
        match &node.action {
            Action::Op(op) => {
                let inputs = operands.iter().map(on_host).collect::<Result<Vec<_>>>()?;
                let was_pinned = self.obstacles.pinned.get().is_some();
                let values = ops::write(self, &**op, &inputs, specs)?;
                // The op whose rule fixed a length is to blame, and not those that the rule went on to apply.
                if !was_pinned && let Some((lengths, _)) = self.obstacles.pinned.get() {
                    let op = op.name();
                    let line = node.line;
                    let fix = "close that dimension with fix_dimension";
                    return Err(fault!(
                        Unsupported,
                        "{op} at {line} has no form in ONNX while {lengths} is open; {fix}"
                    ));
                }
                Ok(values)
            }
            Action::Read(var) => Ok(vec![self.weight(var)?]),
            Action::Constant(tensor) | Action::Captured(tensor) => self.values([tensor]),
            Action::Derivative(_) | Action::Reread(_) => self.values(operands),
            Action::Argument | Action::Write(_) | Action::Switch(..) => Ok(Vec::new()),
        }
    }

    fn weight(&self, var: &Var) -> Result<Value> {
        let name = self.weight_names.get(&ir::var_id(var)).cloned();
        let tensor = to_parts(&ir::stored_untracked(var))?;
        let trainable = var.is_trainable() && tensor.dtype().is_float();
        Ok(self.push(Body::Weight { tensor: tensor.to(Device::Cpu)?, name, trainable }, tensor.dtype()))
    }

    /// The attribute `name`, with the inputs and outputs that `write` gives and the nodes that it adds.
    pub(super) fn subgraph(
        &self,
        name: &str,
        write: &dyn Fn() -> Result<[Vec<(Value, Declaration)>; 2]>,
    ) -> Result<Subgraph> {
        self.subgraphs.update(|count| count + 1);
        let scope = self.subgraphs.get();
        let lengths = self.lengths.borrow().clone();
        let outer = self.scope.replace(scope);
        let [inputs, outputs] = write()?;
        self.scope.set(outer);
        self.lengths.replace(lengths);
        Ok(Subgraph { name: name.into(), scope, inputs, outputs })
    }

    /// The results of `func` on `inputs`, each with its declaration.
    pub(super) fn call(&self, func: &Func, inputs: &[Tensor]) -> Result<Vec<(Value, Declaration)>> {
        let results = func.call(&refs(inputs))?;
        let declarations = results.iter().map(|result| declared(ir::spec(result), &[]));
        Ok(self.results(&results)?.into_iter().zip(declarations).collect())
    }
}
