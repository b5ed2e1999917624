//! What lies behind a tensor in the recorded graph.

use std::collections::BinaryHeap;
use std::sync::Arc;

use gannet_base::sort_by_number;
use smallvec::SmallVec;

use super::node::{Edge, Kind, Node};
use crate::Tensor;

/// The nodes behind `roots` whose ids are at least `oldest`, newest first, each once.
pub(super) fn newest_first<'a>(roots: &mut dyn Iterator<Item = &'a Edge>, oldest: u64) -> Vec<&'a Arc<Node>> {
    struct ById<'a>(u64, &'a Arc<Node>);
    impl Ord for ById<'_> {
        fn cmp(&self, other: &Self) -> std::cmp::Ordering {
            self.0.cmp(&other.0)
        }
    }
    impl PartialOrd for ById<'_> {
        fn partial_cmp(&self, other: &Self) -> Option<std::cmp::Ordering> {
            Some(self.cmp(other))
        }
    }
    impl PartialEq for ById<'_> {
        fn eq(&self, other: &Self) -> bool {
            self.0 == other.0
        }
    }
    impl Eq for ById<'_> {}

    let by_id = |edge: &'a Edge| ById(edge.node.id, &edge.node);
    let (mut heap, mut nodes) = (BinaryHeap::with_capacity(16), Vec::<&Arc<Node>>::with_capacity(16));
    heap.extend(roots.map(by_id));
    while let Some(ById(id, node)) = heap.pop().filter(|next| next.0 >= oldest) {
        // All of a node's users are newer, so its entries come off the heap together.
        if nodes.last().is_none_or(|last| last.id != id) {
            nodes.push(node);
            node.inputs.iter().flat_map(|input| &input.edge).for_each(|edge| heap.push(by_id(edge)));
        }
    }
    nodes
}

/// How many ops were recorded on the way to `tensor`.
pub fn recorded_ops(tensor: &Tensor) -> usize {
    newest_first(&mut tensor.edge.iter(), 0).into_iter().filter(|node| !matches!(node.kind, Kind::Leaf(_))).count()
}

/// The leaves behind `root`, oldest first.
pub(super) fn leaves(root: &Edge) -> Vec<Tensor> {
    let leaf = |node: &Arc<Node>| match node.kind {
        Kind::Leaf(_) => {
            Some(Tensor { value: node.outputs[0].saved.clone()?, edge: Some(Edge { node: node.clone(), port: 0 }) })
        }
        Kind::Op(..) => None,
    };
    newest_first(&mut [root].into_iter(), 0).into_iter().rev().filter_map(leaf).collect()
}

/// Whether `tensors` depend on a leaf, or on anything recorded before `first`.
pub(super) fn reaches_outside(tensors: &[Tensor], first: &Edge) -> bool {
    let roots = tensors.iter().flat_map(|x| &x.edge);
    let is_older = |edge: &Edge| edge.node.id < first.node.id;
    let leads_out = |node: &Arc<Node>| {
        matches!(node.kind, Kind::Leaf(_)) || node.inputs.iter().flat_map(|input| &input.edge).any(is_older)
    };
    roots.clone().any(is_older) || newest_first(&mut roots.clone(), first.node.id).into_iter().any(leads_out)
}

/// Whether `tensor` was computed from one of `sources`.
pub(super) fn depends_on(tensor: &Tensor, sources: &[Tensor]) -> bool {
    let ids = || sources.iter().flat_map(|source| &source.edge).map(|edge| edge.node.id);
    let nodes = newest_first(&mut tensor.edge.iter(), ids().min().unwrap_or(u64::MAX));
    nodes.iter().any(|node| ids().any(|id| id == node.id))
}

/// Where the ops recorded from `start` on, behind `tensors`, meet leaves and older ops: oldest first, each once.
pub(super) fn frontier(tensors: &[&Tensor], start: u64) -> Vec<Edge> {
    let roots = tensors.iter().flat_map(|tensor| &tensor.edge);
    let inner = newest_first(&mut roots.clone(), start).into_iter().flat_map(|node| &node.inputs);
    let outer = |edge: &&Edge| edge.node.id < start || edge.is_leaf();
    let mut edges: Vec<_> = roots.chain(inner.flat_map(|input| &input.edge)).filter(outer).cloned().collect();
    sort_by_number(&mut edges, |edge| edge.port as u64);
    sort_by_number(&mut edges, |edge| edge.node.id);
    edges.dedup_by_key(|edge| edge.key());
    edges
}

/// A place in the graph, without the values that are there.
pub(super) fn stand_in(edge: Edge) -> Tensor {
    Tensor { edge: Some(edge), ..Tensor::placeholder() }
}

/// Where the graph behind `tensors` meets what was recorded before `start`.
pub(crate) fn older_than(tensors: &[Tensor], start: u64) -> Vec<Tensor> {
    frontier(&tensors.iter().collect::<Vec<_>>(), start)
        .into_iter()
        .filter(|edge| edge.id() < start)
        .map(stand_in)
        .collect()
}

/// Whether `tensors` were computed from one of the leaves with these ids that is no `Var`'s.
pub(crate) fn reaches_plain_leaf(tensors: &[&Tensor], leaves: &[u64]) -> bool {
    let oldest = leaves.iter().copied().min().unwrap_or(u64::MAX);
    let nodes = newest_first(&mut tensors.iter().flat_map(|tensor| &tensor.edge), oldest);
    nodes.iter().any(|node| node.inputs.is_empty() && node.var().is_none() && leaves.contains(&node.id))
}

/// The place of one of `reads`, which are values of `Var`s, if an earlier value of its `Var` went into `tensor`.
pub fn find_replaced(tensor: &Tensor, reads: &[&Tensor]) -> Option<usize> {
    struct Read {
        var: u64,
        leaf: u64,
        place: usize,
    }

    let mut current = SmallVec::<[Read; 16]>::new();
    for (place, read) in reads.iter().enumerate() {
        if let Some(Edge { node, .. }) = &read.edge
            && let Some(var) = node.var()
        {
            current.push(Read { var, leaf: node.id, place });
        }
    }
    sort_by_number(&mut current, |read| read.var);
    newest_first(&mut tensor.edge.iter(), 0).into_iter().find_map(|node| {
        let read = &current[current.binary_search_by_key(&node.var()?, |read| read.var).ok()?];
        (node.id < read.leaf).then_some(read.place)
    })
}
