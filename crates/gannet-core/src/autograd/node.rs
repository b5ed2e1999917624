//! The recorded graph.

use std::panic::Location;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use gannet_base::dtype::is_differentiable;
use smallvec::{SmallVec, smallvec};

use crate::op::{Op, Slot, Spec};
use crate::storage::{Value, symbol};
use crate::{Result, Tensor};

/// One output of a node.
#[derive(Clone)]
pub(crate) struct Edge {
    pub(super) node: Arc<Node>,
    pub(super) port: usize,
}

/// A leaf, or one application of an op. Saved values carry no edges, so nodes are all that a drop has to walk.
pub(super) struct Node {
    /// Greater than that of every node that this one depends on.
    pub(super) id: u64,
    pub(super) kind: Kind,
    pub(super) inputs: SmallVec<[Input; 3]>,
    pub(super) outputs: SmallVec<[Output; 1]>,
}

pub(super) enum Kind {
    Leaf(Leaf),
    /// With the line that applied it.
    Op(Arc<dyn Op>, &'static Location<'static>),
}

#[derive(Default)]
pub(super) struct Leaf {
    /// What `backward` has added up.
    accumulator: Mutex<Option<Tensor>>,
    /// The id of the `Var` that this is, or was, the value of.
    var: Option<u64>,
}

pub(super) struct Input {
    pub(super) edge: Option<Edge>,
    pub(super) saved: Option<Arc<Value>>,
}

pub(super) struct Output {
    pub(super) spec: Spec,
    pub(super) saved: Option<Arc<Value>>,
}

pub(crate) fn next_id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

impl Node {
    /// The id of the `Var` whose value this leaf is, or was.
    pub(super) fn var(&self) -> Option<u64> {
        match &self.kind {
            Kind::Leaf(leaf) => leaf.var,
            Kind::Op(..) => None,
        }
    }
}

impl Edge {
    pub(super) fn leaf(tensor: &Tensor, var: Option<u64>) -> Self {
        let outputs = smallvec![Output { spec: tensor.value.spec, saved: Some(tensor.value.clone()) }];
        let kind = Kind::Leaf(Leaf { var, ..Leaf::default() });
        let node = Node { id: next_id(), kind, inputs: SmallVec::new(), outputs };
        Self { node: Arc::new(node), port: 0 }
    }

    pub(crate) fn is_leaf(&self) -> bool {
        matches!(self.node.kind, Kind::Leaf(_))
    }

    /// Whether a single node lies between here and the leaves.
    #[cfg(test)]
    pub(crate) fn follows_leaves(&self) -> bool {
        !self.is_leaf() && self.node.inputs.iter().flat_map(|input| &input.edge).all(Self::is_leaf)
    }

    /// Whether this is the only way to reach a leaf.
    pub(crate) fn is_sole_leaf(&self) -> bool {
        self.is_leaf() && Arc::strong_count(&self.node) == 1
    }

    /// Whether a gradient would be lost with this leaf: a graph holds it, or `backward` has added to it.
    pub(crate) fn is_in_use(&self) -> bool {
        !self.is_sole_leaf() || self.accumulator().is_some_and(|total| total.is_some())
    }

    /// The id of its node.
    pub(crate) fn id(&self) -> u64 {
        self.node.id
    }

    /// Whether it is, or was, the leaf of a `Var`.
    pub(crate) fn is_of_var(&self) -> bool {
        self.node.var().is_some()
    }

    /// Where gradients go on to for an input of its op.
    pub(crate) fn of_input(&self, index: usize) -> Option<Self> {
        self.node.inputs.get(index)?.edge.clone()
    }

    /// Tells it from other edges, and sorts older ones first.
    pub(crate) fn key(&self) -> (u64, usize) {
        (self.node.id, self.port)
    }

    pub(super) fn spec(&self) -> &Spec {
        &self.node.outputs[self.port].spec
    }

    pub(super) fn accumulator(&self) -> Option<MutexGuard<'_, Option<Tensor>>> {
        match &self.node.kind {
            Kind::Leaf(leaf) => Some(leaf.accumulator.lock().unwrap_or_else(PoisonError::into_inner)),
            Kind::Op(..) => None,
        }
    }
}

/// How a tensor came to be tracked.
#[derive(Clone, Copy)]
pub enum Origin {
    /// It is not.
    Untracked,
    /// It is the leaf with this number, which no other has.
    Leaf(u64),
    /// It is a result of an op.
    Op,
}

/// How `tensor` came to be tracked.
#[inline]
pub fn origin(tensor: &Tensor) -> Origin {
    match tensor.edge.as_ref().map(|edge| (edge.node.id, &edge.node.kind)) {
        None => Origin::Untracked,
        Some((id, Kind::Leaf(_))) => Origin::Leaf(id),
        Some((_, Kind::Op(..))) => Origin::Op,
    }
}

/// Tracks the float `outputs`, however they were computed, as results of `op` on `inputs`.
#[track_caller]
pub fn record(op: Arc<dyn Op>, inputs: &[&Tensor], outputs: &mut [Tensor]) -> Result<()> {
    if inputs.iter().copied().chain(&*outputs).any(|tensor| symbol(tensor).is_some()) {
        return crate::ir::attach(op, inputs, outputs);
    }
    track(op, inputs, outputs);
    Ok(())
}

/// [`record`] unknown to any tracer. It saves what the op's derivative asks for.
#[track_caller]
pub(crate) fn track(op: Arc<dyn Op>, inputs: &[&Tensor], outputs: &mut [Tensor]) {
    if !outputs.iter().any(|output| is_differentiable(output.dtype())) {
        return;
    }
    let tracked: SmallVec<[bool; 8]> = inputs.iter().map(|input| input.requires_grad()).collect();
    let save = |slot: Slot, tensor: &Tensor| op.saves(slot, &tracked).then(|| tensor.value.clone());
    let input = |(i, x): (usize, &&Tensor)| Input { edge: x.edge.clone(), saved: save(Slot::Input(i), x) };
    let output = |(i, y): (usize, &Tensor)| Output { spec: y.value.spec, saved: save(Slot::Output(i), y) };
    let node = Arc::new(Node {
        id: next_id(),
        inputs: inputs.iter().enumerate().map(input).collect(),
        outputs: outputs.iter().enumerate().map(output).collect(),
        kind: Kind::Op(op, crate::nan_check::line()),
    });
    if let [output] = outputs {
        output.edge = Some(Edge { node, port: 0 });
        return;
    }
    for (port, output) in outputs.iter_mut().enumerate().filter(|(_, output)| is_differentiable(output.dtype())) {
        output.edge = Some(Edge { node: node.clone(), port });
    }
}

impl Drop for Node {
    /// Loops where the compiler's drop would recurse, as chains can be millions of nodes long.
    fn drop(&mut self) {
        let mut pending = SmallVec::<[Arc<Node>; 8]>::new();
        let take_edges = |node: &mut Node, pending: &mut SmallVec<_>| {
            pending.extend(node.inputs.iter_mut().filter_map(|input| Some(input.edge.take()?.node)));
        };
        take_edges(self, &mut pending);
        // An op that holds the user's code may hold its inputs too, and must not be the last to let go of them.
        self.kind = Kind::Leaf(Leaf::default());
        while let Some(node) = pending.pop() {
            if let Some(mut node) = Arc::into_inner(node) {
                take_edges(&mut node, &mut pending);
            }
        }
    }
}
