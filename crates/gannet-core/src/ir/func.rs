//! A function as nodes in static single assignment form.

use std::ops::Range;
use std::sync::Arc;

use gannet_base::dtype::is_differentiable;
use smallvec::SmallVec;

use crate::nan_check::Line;
use crate::op::{Effects, Op, Spec};
use crate::state::Flag;
use crate::{Tensor, Var};

/// A value of a [`Func`], by its number.
pub type ValueId = usize;

/// A use of a value.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Operand {
    /// What is used.
    pub value: ValueId,
    /// Whether gradients flow back through this use.
    pub flows: bool,
}

impl Operand {
    /// A use that passes no gradient.
    pub fn detached(value: ValueId) -> Self {
        Self { value, flows: false }
    }
}

/// What a node does.
#[derive(Clone)]
pub enum Action {
    /// An input that the caller gives.
    Argument,
    /// An input: what the `Var` holds before the call.
    Read(Var),
    /// An input: a tracked tensor from outside.
    Captured(Tensor),
    /// A tensor that is part of the function.
    Constant(Tensor),
    /// Applies an op.
    Op(Arc<dyn Op>),
    /// Gives values that were computed in parts the derivative of one op. The operands are that op's inputs and then
    /// the values, and the results are the values again.
    Derivative(Arc<dyn Op>),
    /// The value that was written to a trainable `Var`, as the new leaf that reading it gives.
    Reread(Var),
    /// Leaves its operand in the `Var` when the call succeeds.
    Write(Var),
    /// Leaves the flag so when the call succeeds: the effect of `freeze`, `train` or `eval`.
    Switch(Flag, bool),
}

/// One step of a [`Func`].
#[derive(Clone)]
pub struct Node {
    /// What it does.
    pub action: Action,
    /// The earlier values that it uses.
    pub operands: SmallVec<[Operand; 3]>,
    /// The values that it defines.
    pub results: Range<ValueId>,
    /// Whether it must run even if nothing uses its results.
    pub is_required: bool,
    /// The user's line that applied it.
    pub line: Line,
}

/// Nodes in an order in which they can run. Its ops are pure: state comes in by reads and goes out by writes.
#[derive(Clone, Default)]
pub struct Func {
    /// The steps.
    pub nodes: Vec<Node>,
    /// What is known of each value. Layouts are those that eager code would give.
    pub specs: Vec<Spec>,
    /// The place in `nodes` of each value's node.
    pub producers: Vec<usize>,
    /// The values that come from outside, in the order in which a call takes them.
    pub inputs: Vec<ValueId>,
    /// What it returns.
    pub results: Vec<Operand>,
}

impl Node {
    /// Whether its result comes from outside.
    pub fn is_input(&self) -> bool {
        matches!(self.action, Action::Argument | Action::Read(_) | Action::Captured(_))
    }

    /// The operand that `result` is, if the node only gives values a place in the gradient graph.
    pub fn alias_of(&self, result: ValueId) -> Option<ValueId> {
        let is_alias = matches!(self.action, Action::Derivative(_) | Action::Reread(_));
        is_alias.then(|| self.operands[self.operands.len() - (self.results.end - result)].value)
    }
}

impl Func {
    /// Appends a node, and returns its results.
    pub(super) fn push(&mut self, action: Action, operands: &[Operand], specs: &[Spec], line: Line) -> Range<ValueId> {
        let results = self.specs.len()..self.specs.len() + specs.len();
        self.specs.extend_from_slice(specs);
        self.producers.resize(results.end, self.nodes.len());
        let node = Node { action, operands: operands.into(), results: results.clone(), is_required: false, line };
        if node.is_input() {
            self.inputs.push(results.start);
        }
        self.nodes.push(node);
        results
    }

    /// The node that defines `value`.
    pub fn producer(&self, value: ValueId) -> &Node {
        &self.nodes[self.producers[value]]
    }

    /// The value whose memory `value` is, or is a view of.
    pub fn base_of(&self, mut value: ValueId) -> ValueId {
        loop {
            let node = self.producer(value);
            value = match (&node.action, &node.operands[..]) {
                (Action::Op(op), [input]) if op.view(&self.specs[input.value].layout).is_some() => input.value,
                _ => match node.alias_of(value) {
                    Some(same) => same,
                    None => return value,
                },
            };
        }
    }

    /// The spec of each input.
    pub fn input_specs(&self) -> Vec<Spec> {
        self.inputs.iter().map(|&input| self.specs[input]).collect()
    }

    /// The spec of each result.
    pub fn result_specs(&self) -> Vec<Spec> {
        self.results.iter().map(|result| self.specs[result.value]).collect()
    }

    /// The most that any of its ops can do, and at least allocating.
    pub fn effects(&self) -> Effects {
        let of = |node: &Node| if let Action::Op(op) = &node.action { op.effects() } else { Effects::None };
        self.nodes.iter().map(of).fold(Effects::Allocates, Effects::max)
    }

    /// Whether it, or a region in it, has an op or a derivative of which `holds` is true.
    pub fn any_op(&self, holds: &dyn Fn(&dyn Op) -> bool) -> bool {
        self.nodes.iter().any(|node| match &node.action {
            Action::Op(op) | Action::Derivative(op) => {
                holds(&**op) || op.regions().iter().any(|func| func.any_op(holds))
            }
            _ => false,
        })
    }

    /// Whether each value is computed from one of the marked inputs.
    pub fn dependents(&self, inputs: &[bool]) -> Vec<bool> {
        self.propagate(inputs, false)
    }

    /// Whether gradients flow from each value to one of the marked inputs.
    pub fn tracked(&self, inputs: &[bool]) -> Vec<bool> {
        self.propagate(inputs, true)
    }

    /// Whether gradients flow from each result to one of the marked inputs.
    pub fn tracked_results(&self, inputs: &[bool]) -> Vec<bool> {
        let tracked = self.tracked(inputs);
        self.results.iter().map(|result| result.flows && tracked[result.value]).collect()
    }

    fn propagate(&self, inputs: &[bool], only_flows: bool) -> Vec<bool> {
        let mut marks = vec![false; self.specs.len()];
        self.inputs.iter().zip(inputs).for_each(|(&input, &mark)| marks[input] = mark);
        for node in &self.nodes {
            if node.operands.iter().any(|operand| marks[operand.value] && (operand.flows || !only_flows)) {
                for value in node.results.clone() {
                    marks[value] = !only_flows || is_differentiable(self.specs[value].dtype);
                }
            }
        }
        marks
    }
}
