//! Running a function on symbols, to record it as a graph.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;

use gannet_core::autograd::{Origin, is_recording, origin};
use gannet_core::ir::{self, Op, Outputs, Spec, Symbol, Tracer};
use gannet_core::ops::MatMul;
use gannet_core::{Result, Tensor, Var, error};
use gannet_kernels::Layout;

use crate::graph::{Body, new_stamp};
use crate::{Function, Graph, NodeId, OpKind};

/// What a trace knows of one argument.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Argument {
    pub(crate) spec: Spec,
    pub(crate) tracked: bool,
}

impl Argument {
    pub(crate) fn like(tensor: &Tensor) -> Self {
        Self { spec: rebased(ir::spec(tensor)), tracked: tensor.requires_grad() }
    }
}

/// The same strides at the lowest offset, so that views of different parts of a tensor share a plan.
#[inline]
pub(crate) fn rebased(spec: &Spec) -> Spec {
    let layout = &spec.layout;
    if layout.is_contiguous() {
        return Spec { layout: layout.packed(), ..*spec };
    }
    let below = layout.axes().map(|(len, stride)| (len - 1) * stride.min(0).unsigned_abs()).sum();
    Spec { layout: Layout::strided(layout.shape(), layout.strides(), below).unwrap_or(*layout), ..*spec }
}

/// Whether [`rebased`] would turn `spec` into `model`.
#[inline]
pub(crate) fn is_like(spec: &Spec, model: &Spec) -> bool {
    let (a, b) = (&spec.layout, &model.layout);
    (spec.dtype, spec.device) == (model.dtype, model.device)
        && a.shape() == b.shape()
        && ((a.is_contiguous() && b.is_contiguous()) || a.strides() == b.strides())
}

/// What a trace does with `Var`s.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Vars {
    /// Reads become inputs, and writes become results.
    Staged,
    /// Reads give what they would outside the trace, and writes are errors.
    ReadOnly,
}

/// A `Var` that the function reads or writes.
pub(crate) struct Slot {
    pub(crate) var: Var,
    /// The input for its value before the call, unless the function made the `Var` itself.
    pub(crate) input: Option<NodeId>,
    pub(crate) trainable: bool,
    pub(crate) written: bool,
    current: Tensor,
}

pub(crate) type Guard = Box<dyn Fn() -> bool + Send + Sync>;

/// A function's graph, and all else that running it once on symbols showed.
#[derive(Default)]
pub(crate) struct Trace {
    id: u64,
    /// Its inputs are the arguments and then the `Var`s.
    pub(crate) graph: Graph,
    /// The spec of each input.
    pub(crate) input_specs: Vec<Spec>,
    /// Each result, and whether gradients flow through it.
    pub(crate) results: Vec<(NodeId, bool)>,
    pub(crate) slots: Vec<Slot>,
    /// The final value of each slot that has an input and is written, by its place in `slots`.
    pub(crate) updates: Vec<(usize, NodeId)>,
    pub(crate) guards: Vec<Guard>,
    /// Whether a shape depended on values, so that the trace is incomplete.
    pub(crate) gave_up: bool,
    /// Whether the function ran a backward pass.
    pub(crate) differentiates: bool,
    /// Whether it used a tracked tensor from outside.
    pub(crate) captures_tracked: bool,
    /// Whether gradients flow in a way that the graph does not show, as through a user's own backward.
    pub(crate) hidden_derivatives: bool,
    slot_of: HashMap<u64, usize>,
    /// The leaf that each tracked input is, by node.
    leaves: HashMap<usize, u64>,
}

struct Recorder {
    trace: RefCell<Trace>,
    vars: Vars,
    first_own_var: u64,
    outer: Option<Rc<dyn Tracer>>,
}

/// Runs `function` on symbols. What was recorded is returned even if it fails, as that may say why.
pub(crate) fn try_trace(arguments: &[Argument], vars: Vars, function: &Function) -> (Trace, Result<()>) {
    let mut trace = Trace { id: new_stamp(), ..Trace::default() };
    trace.graph.traced = true;
    let symbols: Vec<_> = arguments.iter().map(|argument| trace.add_input(None, argument).1).collect();
    let recorder =
        Recorder { trace: RefCell::new(trace), vars, first_own_var: ir::next_var_id(), outer: ir::current_tracer() };
    let recorder = Rc::new(recorder);
    let results = ir::with_tracer(recorder.clone(), || function(&symbols));
    let mut trace = recorder.trace.take();
    let outcome = results.and_then(|results| trace.finish(&results, vars));
    (trace, outcome)
}

/// [`try_trace`] for callers that have no use for a failed trace.
pub(crate) fn trace(arguments: &[Argument], vars: Vars, function: &Function) -> Result<Trace> {
    let (trace, outcome) = try_trace(arguments, vars, function);
    outcome.map(|()| trace)
}

/// The outputs of `op` on `inputs`, exactly as eager code would lay them out.
fn kind_of(op: &dyn Op, inputs: &[&Tensor]) -> OpKind {
    match (op.name(), inputs) {
        ("add", [a, b]) if a.shape() == b.shape() => OpKind::Add,
        ("relu", [_]) => OpKind::ReLU,
        (_, [_, _]) if op.downcast::<MatMul>().is_some() => OpKind::MatMul,
        _ => OpKind::Other,
    }
}

impl Trace {
    /// The spec of each result.
    pub(crate) fn specs(&self) -> Vec<Spec> {
        self.results.iter().map(|&(id, _)| self.spec(id)).collect()
    }

    /// The dtype and layout of a node's value.
    pub(crate) fn spec(&self, id: NodeId) -> Spec {
        match &self.graph.nodes[id.index].body {
            Body::Op { spec, .. } | Body::Port(Some(spec)) => *spec,
            Body::Constant(value) => *ir::spec(value),
            _ => self.input_specs[self.graph.inputs().partition_point(|&input| input < id)],
        }
    }

    fn symbol(&self, id: NodeId, spec: &Spec) -> Tensor {
        ir::symbolic(Symbol { trace: self.id, value: id.index }, spec)
    }

    /// A new input for an argument, or for the value of `var`.
    fn add_input(&mut self, var: Option<&Var>, &Argument { spec, tracked }: &Argument) -> (NodeId, Tensor) {
        let name = if var.is_some() { "var" } else { "input" };
        let id = self.graph.push(
            (OpKind::Input, name),
            Body::Input(Vec::new()),
            Vec::new(),
            (spec.shape(), Some(spec.dtype)),
        );
        self.input_specs.push(spec);
        let mut symbol = self.symbol(id, &spec);
        if tracked {
            symbol = var.map_or_else(|| symbol.with_requires_grad(), |var| ir::leaf_of(var, &symbol));
        }
        if let Origin::Leaf(leaf) = origin(&symbol) {
            self.leaves.insert(id.index, leaf);
        }
        (id, symbol)
    }

    /// The node that `tensor` stands for, and whether gradients flow from it to that node.
    fn node_of(&mut self, tensor: &Tensor, vars: Vars) -> Result<(NodeId, bool)> {
        let node = match ir::symbol(tensor) {
            Some(symbol) if symbol.trace == self.id => &self.graph.nodes[symbol.value],
            // A trace that is replayed at once may hold the symbols of the one around it.
            Some(_) if vars == Vars::Staged => {
                return Err(error!(Graph, "compile", "a tensor from another trace was used; pass it as an argument"));
            }
            _ => {
                self.captures_tracked |= tensor.requires_grad();
                return Ok((self.graph.constant(tensor), tensor.requires_grad()));
            }
        };
        let producer = if let Body::Port(_) = node.body { &self.graph.nodes[node.inputs[0].index] } else { node };
        let flows = match origin(tensor) {
            Origin::Untracked => false,
            Origin::Leaf(leaf) => self.leaves.get(&node.id.index) == Some(&leaf),
            Origin::Op(tracked) => {
                self.hidden_derivatives |= !matches!(&producer.body, Body::Op { op, .. } if Arc::ptr_eq(op, tracked));
                true
            }
        };
        Ok((node.id, flows))
    }

    fn finish(&mut self, results: &[Tensor], vars: Vars) -> Result<()> {
        self.results = results.iter().map(|result| self.node_of(result, vars)).collect::<Result<_>>()?;
        for place in 0..self.slots.len() {
            if let Slot { input: Some(_), written: true, current, .. } = &self.slots[place] {
                let value = self.node_of(&current.detach(), vars)?.0;
                self.updates.push((place, value));
            }
        }
        let outputs = self.results.iter().map(|result| result.0).chain(self.updates.iter().map(|update| update.1));
        Ok(outputs.into_iter().try_for_each(|id| self.graph.set_output_node(id))?)
    }
}

impl Recorder {
    fn slot(&self, var: &Var) -> usize {
        if let Some(&place) = self.trace.borrow().slot_of.get(&ir::var_id(var)) {
            return place;
        }
        let (stored, mut trace) = (ir::stored_untracked(var), self.trace.borrow_mut());
        let trainable = ir::is_trainable(var);
        let (input, current) = if ir::var_id(var) >= self.first_own_var {
            (None, if trainable { ir::leaf_of(var, &stored) } else { stored })
        } else {
            let (id, symbol) = trace.add_input(Some(var), &Argument { tracked: trainable, ..Argument::like(&stored) });
            (Some(id), symbol)
        };
        let place = trace.slots.len();
        trace.slots.push(Slot { var: var.clone(), input, trainable, written: false, current });
        trace.slot_of.insert(ir::var_id(var), place);
        place
    }

    fn is_outside(&self, var: &Var) -> bool {
        self.vars == Vars::ReadOnly && ir::var_id(var) < self.first_own_var
    }
}

impl Tracer for Recorder {
    fn record(&self, op: &Arc<dyn Op>, inputs: &[&Tensor]) -> Result<Outputs> {
        let (specs, mut trace) = (ir::output_specs(&**op, inputs)?, self.trace.borrow_mut());
        let (mut operands, mut flows) = (Vec::with_capacity(inputs.len()), Vec::with_capacity(inputs.len()));
        for &input in inputs {
            let untracked = (!is_recording() && input.requires_grad()).then(|| input.detach());
            let (id, flow) = trace.node_of(untracked.as_ref().unwrap_or(input), self.vars)?;
            operands.push(id);
            flows.push(flow);
        }
        let body = Body::Op { op: op.clone(), spec: specs[0], flows };
        let first = trace.graph.push(
            (kind_of(&**op, inputs), op.name()),
            body,
            operands,
            (specs[0].shape(), Some(specs[0].dtype)),
        );
        let mut outputs = Outputs::new();
        for (port, spec) in specs.iter().enumerate() {
            let id = if port == 0 {
                first
            } else {
                trace.graph.push_port(first, port, Some(*spec), (spec.shape(), Some(spec.dtype)))
            };
            outputs.push(trace.symbol(id, spec));
        }
        Ok(outputs)
    }

    fn read(&self, var: &Var) -> Tensor {
        if self.is_outside(var) {
            return self.outer.as_ref().map_or_else(|| ir::stored_value(var), |outer| outer.read(var));
        }
        let place = self.slot(var);
        self.trace.borrow().slots[place].current.clone()
    }

    fn write(&self, var: &Var, value: Tensor) -> Result<()> {
        if self.is_outside(var) {
            let fix = "update it, or draw random numbers, outside and pass the result in";
            return Err(error!(Graph, "vmap", "a mapped function cannot update {var:?}; {fix}"));
        }
        let place = self.slot(var);
        let slot = &mut self.trace.borrow_mut().slots[place];
        // As in eager code, storing the value that is there already keeps its leaf.
        let is_same = ir::symbol(&value).is_some() && ir::symbol(&value) == ir::symbol(&slot.current);
        if !is_same {
            slot.current = if slot.trainable { ir::leaf_of(var, &value) } else { value };
            slot.written = true;
        }
        Ok(())
    }

    fn guard(&self, still_holds: Guard) {
        match &self.outer {
            Some(outer) if self.vars == Vars::ReadOnly => outer.guard(still_holds),
            _ => self.trace.borrow_mut().guards.push(still_holds),
        }
    }

    fn give_up(&self) {
        self.trace.borrow_mut().gave_up = true;
    }

    fn custom_op(&self, name: &'static str) -> Result<()> {
        self.outer.as_ref().map_or(Ok(()), |outer| outer.custom_op(name))
    }

    fn differentiating(&self, inputs: &[&Tensor]) {
        self.outer.as_ref().inspect(|outer| outer.differentiating(&[]));
        let mut trace = self.trace.borrow_mut();
        trace.differentiates = true;
        trace.captures_tracked |= inputs.iter().any(|input| input.requires_grad() && ir::symbol(input).is_none());
    }
}
