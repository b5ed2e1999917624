//! What the tracer does when an op is applied, a backward pass begins, or values are needed.

use std::panic::Location;
use std::rc::Rc;
use std::sync::Arc;

use gannet_base::length::{self, OpenShape};

use super::func::{Action, ValueId};
use super::region::RegionKind;
use super::tracer::{Shared, Tracer, current, is_tracing, untraced};
use super::{note_constants, pin};
use crate::apply::output_specs;
use crate::autograd::{self, Edge};
use crate::op::{Effects, Op, Outputs, Spec};
use crate::storage::{spec, symbol};
use crate::{Error, Result, Tensor, context, nan_check};

/// Is shown the result of each recorded op, and may compute it in a better way.
pub type Rewriter = fn(&Tensor) -> Result<Option<Rewrite>>;

/// What a [`Rewriter`] gives.
pub struct Rewrite {
    /// The same values, tracked as the first result was.
    pub result: Tensor,
    /// The intermediate results that it no longer depends on.
    pub bypassed: Vec<Tensor>,
}

/// Whether `op` on `inputs` is for a tracer to record, and not to run.
pub(crate) fn records(op: &dyn Op, inputs: &[&Tensor]) -> bool {
    if inputs.iter().any(|input| symbol(input).is_some()) {
        return true;
    }
    note_constants(inputs);
    is_tracing() && op.is_always_recorded()
}

fn escaped(op: &'static str) -> Error {
    error!(Graph, op, "a traced tensor was used outside its function or thread; return it instead")
}

/// Notes an op that needs no decomposition, and returns its outputs as symbols.
#[track_caller]
pub(crate) fn record(op: Arc<dyn Op>, inputs: &[&Tensor]) -> Result<Outputs> {
    let innermost = current().ok_or_else(|| escaped(op.name()))?;
    let shared = &innermost.shared;
    let line = nan_check::line();
    let mut specs = output_specs(&*op, inputs)?;
    if shared.options.obstacles.is_some() && op.routine().is_none() {
        open_shapes(&*op, inputs, &mut specs);
    }
    let effects = if op.routine().is_some() { op.effects().max(Effects::CanFail) } else { op.effects() };
    let tracer = innermost.outermost_for(effects, inputs);
    let mut outputs = tracer.define(Action::Op(op.clone()), &tracer.operands(inputs, line)?, &specs, line);
    // The indices of a backward pass have been checked by the forward one.
    let least_required = if shared.backward_passes.get() > 0 { Effects::Observed } else { Effects::CanFail };
    let own = tracer.recording.borrow().func.nodes.len() - 1;
    let require = |is_required| tracer.recording.borrow_mut().func.nodes[own].is_required = is_required;
    require(op.effects() >= least_required);
    let computes = op.kernel().is_some() && op.view(&spec(inputs[0]).layout).is_none();
    let checks_nan = nan_check::checks_nan();
    if checks_nan && computes {
        nan_check::check(op.name(), inputs, &outputs)?;
    }
    if autograd::will_record(inputs) {
        autograd::track(op, inputs, &mut outputs);
        tracer.note_edges(&outputs);
    }
    if let [output] = &mut outputs[..]
        && !checks_nan
        && innermost.rewrite(output)?
    {
        // What took its place fails where it would have.
        require(false);
    }
    Ok(outputs)
}

/// Gives `specs` the shapes that the rule of `op` finds for open axes.
#[track_caller]
fn open_shapes(op: &dyn Op, inputs: &[&Tensor], specs: &mut [Spec]) {
    let shapes: Vec<_> = inputs.iter().map(|input| input.lengths()).collect();
    for (output, spec) in specs.iter_mut().enumerate() {
        // A rule and a kernel can differ where an open length is 1 for the example.
        let shape = op.shape(output, &shapes).filter(|shape| length::examples(shape)[..] == *spec.shape());
        spec.open = shape.as_deref().and_then(OpenShape::of);
        if shape.is_none()
            && let Some(open) = shapes.iter().find(|shape| length::any_open(shape))
        {
            pin(open);
        }
    }
}

/// Notes that `outputs`, which were computed in parts, have the derivative of `op`, and makes them new symbols.
#[track_caller]
pub(crate) fn attach(op: Arc<dyn Op>, inputs: &[&Tensor], outputs: &mut [Tensor]) -> Result<()> {
    let innermost = current().ok_or_else(|| escaped(op.name()))?;
    let line = Location::caller();
    let all: Vec<_> = inputs.iter().copied().chain(&*outputs).collect();
    let tracer = innermost.outermost_for(Effects::None, &all);
    let operands = tracer.operands(&all, line)?;
    let spec_of = |operand: &super::Operand| tracer.recording.borrow().func.specs[operand.value];
    let specs: Vec<_> = operands[inputs.len()..].iter().map(spec_of).collect();
    outputs.swap_with_slice(&mut tracer.define(Action::Derivative(op.clone()), &operands, &specs, line));
    autograd::track(op, inputs, outputs);
    tracer.note_edges(outputs);
    Ok(())
}

impl Tracer {
    /// Shows the `output` of an op to the rewriter, if there is one. It is true if that has replaced it.
    fn rewrite(&self, output: &mut Tensor) -> Result<bool> {
        let shared = &self.shared;
        let Some(rewriter) = shared.options.rewriter else { return Ok(false) };
        // A mapped function may be the parts of the very op that a rewrite would make. It is shown once it is batched.
        if shared.backward_passes.get() > 0 || self.chain().any(|tracer| tracer.kind == Some(RegionKind::Map)) {
            return Ok(false);
        }
        let _exact = context::exact();
        let Some(Rewrite { result, bypassed }) = rewriter(output)? else { return Ok(false) };
        shared.bypassed.borrow_mut().extend(bypassed.iter().flat_map(|tensor| &tensor.edge).map(Edge::id));
        *output = result;
        Ok(true)
    }

    /// The outermost tracer that can record an op with `effects` on `inputs`, so that it runs as seldom as it can.
    fn outermost_for(&self, effects: Effects, inputs: &[&Tensor]) -> &Self {
        let keeps = |tracer: &&Self| {
            let lets_go = match tracer.kind {
                Some(RegionKind::Loop) => effects < Effects::CanFail,
                Some(RegionKind::Map) => true,
                Some(RegionKind::Block) | None => false,
            };
            let is_own = |input: &&Tensor| symbol(input).is_some_and(|symbol| symbol.trace == tracer.id);
            !lets_go || tracer.parent.is_none() || inputs.iter().any(is_own)
        };
        self.chain().find(keeps).unwrap_or(self)
    }
}

/// An op that has been recorded, with its inputs as they were given to it.
pub struct Producer {
    /// The op.
    pub op: Arc<dyn Op>,
    /// They are tracked if gradients flow to them from the tensor that was asked about.
    pub inputs: Vec<Tensor>,
}

/// The op whose first output `tensor` is, if that has been traced and has not become a leaf since.
pub fn producer(tensor: &Tensor) -> Option<Producer> {
    let innermost = current()?;
    let (tracer, value) = innermost.owner_of(tensor)?;
    let recording = tracer.recording.borrow();
    let node = recording.func.producer(value);
    let Action::Op(op) = &node.action else { return None };
    let has_become_leaf = tensor.edge.as_ref().is_some_and(|edge| recording.edges[value] != Some(edge.id()));
    if value != node.results.start || has_become_leaf {
        return None;
    }
    let input = |(index, operand): (usize, &super::Operand)| Tensor {
        edge: tensor.edge.as_ref().and_then(|edge| edge.of_input(index)),
        ..tracer.tensor_of(&recording.func, operand.value)
    };
    Some(Producer { op: op.clone(), inputs: node.operands.iter().enumerate().map(input).collect() })
}

/// Whether two tensors are one value, at one place in the gradient graph.
pub fn is_same_value(a: &Tensor, b: &Tensor) -> bool {
    let is_same = Arc::ptr_eq(&a.value, &b.value) || (symbol(a).is_some() && symbol(a) == symbol(b));
    is_same && a.edge.as_ref().map(Edge::key) == b.edge.as_ref().map(Edge::key)
}

/// The untracked elements of `tensor`, for `op`, whose shape or course depends on them. A compiled function runs as far
/// as this point, and the rest of its trace holds for these elements alone.
pub fn observe(op: &'static str, tensor: &Tensor) -> Result<Tensor> {
    if symbol(tensor).is_none() {
        return Ok(tensor.detach());
    }
    let innermost = current().ok_or_else(|| escaped(op))?;
    let whole = innermost.owner_of(tensor).filter(|(tracer, _)| tracer.kind.is_none());
    let (Some((tracer, value)), Some(observer)) = (whole, &innermost.shared.options.observer) else {
        let fix = "use where_cond or a mask";
        return Err(error!(Graph, op, "its shape depends on values, so it cannot be a node of a graph; {fix}"));
    };
    let recording = tracer.recording.borrow();
    if let Some(known) = recording.observed.get(&value) {
        return Ok(known.clone());
    }
    let is_alive = |&value: &ValueId| recording.symbols[value].strong_count() > 0;
    let alive: Vec<_> = (0..recording.symbols.len()).filter(is_alive).collect();
    let elements = untraced(&|| observer.observe(&recording.func, value, &alive))?;
    drop(recording);
    tracer.recording.borrow_mut().observed.insert(value, elements.clone());
    Ok(elements)
}

/// Ends a trace as `op`, for a `reason` why it is not worth finishing. A compiled function then runs eagerly.
pub fn give_up(op: &'static str, reason: &'static str) -> Error {
    if let Some(observer) = current().and_then(|tracer| tracer.shared.options.observer.clone()) {
        observer.give_up(reason);
    }
    error!(Graph, op, "it cannot be traced, because {reason}")
}

/// A backward pass that is under way in a trace.
pub(crate) struct InBackward(Rc<Shared>);

impl Drop for InBackward {
    fn drop(&mut self) {
        self.0.backward_passes.update(|passes| passes - 1);
    }
}

/// Notes that a backward pass from `outputs` to `targets` begins.
pub(crate) fn enter_backward(outputs: &[&Tensor], targets: &[&Tensor]) -> Option<InBackward> {
    let innermost = current()?;
    let shared = &innermost.shared;
    shared.differentiates.set(true);
    shared.note_targets(targets);
    shared.targets.borrow_mut().extend(targets.iter().filter(|target| symbol(target).is_none()).copied().cloned());
    // The arguments of a loop's body are leaves here, though earlier steps may have made them from a target.
    for tracer in innermost.chain().filter(|tracer| tracer.kind == Some(RegionKind::Loop)) {
        let is_outside = |edge: &Edge| edge.id() < tracer.first_own_node || edge.is_of_var();
        if targets.iter().flat_map(|target| &target.edge).any(is_outside) {
            let recording = tracer.recording.borrow();
            let arguments: Vec<_> = recording.func.inputs.iter().filter_map(|&input| recording.edges[input]).collect();
            if autograd::reaches_plain_leaf(outputs, &arguments) {
                tracer.refusal.set(Some("a gradient in it would flow back into earlier steps"));
            }
        }
    }
    shared.backward_passes.update(|passes| passes + 1);
    Some(InBackward(shared.clone()))
}
