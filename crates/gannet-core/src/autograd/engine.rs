//! The backward pass.

use std::collections::{BinaryHeap, HashMap};
use std::sync::Arc;

use smallvec::SmallVec;

use super::node::{Edge, Kind, Node};
use super::rule::{Backward, Grad};
use super::sum::Sum;
use crate::ops::View;
use crate::{Result, Tensor};

/// The nodes behind `roots` whose ids are at least `oldest`, newest first, each once.
fn newest_first<'a>(roots: impl Iterator<Item = &'a Edge>, oldest: u64) -> Vec<&'a Arc<Node>> {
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
    newest_first(tensor.edge.iter(), 0).into_iter().filter(|node| !matches!(node.kind, Kind::Leaf(_))).count()
}

/// The leaves behind `root`, oldest first.
pub(super) fn leaves(root: &Edge) -> Vec<Tensor> {
    let leaf = |node: &Arc<Node>| match node.kind {
        Kind::Leaf(_) => {
            Some(Tensor { value: node.outputs[0].saved.clone()?, edge: Some(Edge { node: node.clone(), port: 0 }) })
        }
        Kind::Op(..) => None,
    };
    newest_first([root].into_iter(), 0).into_iter().rev().filter_map(leaf).collect()
}

/// Whether `tensors` depend on a leaf, or on anything recorded before `first`.
pub(super) fn reaches_outside(tensors: &[Tensor], first: &Edge) -> bool {
    let (roots, is_older) = (tensors.iter().flat_map(|x| &x.edge), |edge: &Edge| edge.node.id < first.node.id);
    let leads_out = |node: &Arc<Node>| {
        matches!(node.kind, Kind::Leaf(_)) || node.inputs.iter().flat_map(|input| &input.edge).any(is_older)
    };
    roots.clone().any(is_older) || newest_first(roots, first.node.id).into_iter().any(leads_out)
}

/// Whether `tensor` was computed from one of `sources`.
pub(super) fn depends_on(tensor: &Tensor, sources: &[Tensor]) -> bool {
    let ids = || sources.iter().flat_map(|source| &source.edge).map(|edge| edge.node.id);
    let nodes = newest_first(tensor.edge.iter(), ids().min().unwrap_or(u64::MAX));
    nodes.iter().any(|node| ids().any(|id| id == node.id))
}

/// Where the ops recorded from `start` on, behind `tensors`, meet leaves and older ops: oldest first, each once.
pub(super) fn frontier<'a>(tensors: impl Iterator<Item = &'a Tensor> + Clone, start: u64) -> Vec<Edge> {
    let roots = tensors.flat_map(|tensor| &tensor.edge);
    let inner = newest_first(roots.clone(), start).into_iter().flat_map(|node| &node.inputs);
    let outer = |edge: &&Edge| edge.node.id < start || edge.is_leaf();
    let mut edges: Vec<_> = roots.chain(inner.flat_map(|input| &input.edge)).filter(outer).cloned().collect();
    edges.sort_unstable_by_key(Edge::key);
    edges.dedup_by_key(|edge| edge.key());
    edges
}

/// A node from which an input can be reached, and the gradients that have arrived at its outputs.
struct Pending {
    id: u64,
    node: Arc<Node>,
    sums: SmallVec<[Sum; 1]>,
}

fn find(pending: &[Pending], edge: &Edge) -> Option<usize> {
    pending.binary_search_by_key(&edge.node.id, |entry| entry.id).ok()
}

/// The gradient of `Σ output · cotangent` for each of `inputs`; `None` where none arrives, or the input is not
/// tracked. The results have any layout, and are tracked if recording is on.
///
/// Each node is let go once it is done, so a graph that only `outputs` held is freed as the pass goes.
pub fn gradients(outputs: Vec<(Tensor, Tensor)>, inputs: &[&Tensor]) -> Result<Vec<Option<Tensor>>> {
    crate::trace::current().inspect(|tracer| tracer.differentiating(inputs));
    gradients_within(outputs, inputs, 0)
}

/// Takes the gradient of the input at an index.
pub type Receiver<'a> = dyn FnMut(usize, Tensor) -> Result<()> + 'a;

/// [`gradients`], each handed to `receive` as soon as nothing more can be added to it.
pub fn gradients_as_ready(outputs: Vec<(Tensor, Tensor)>, inputs: &[&Tensor], receive: &mut Receiver) -> Result<()> {
    crate::trace::current().inspect(|tracer| tracer.differentiating(inputs));
    let mut oldest_user = HashMap::new();
    for node in newest_first(outputs.iter().flat_map(|(output, _)| &output.edge), 0) {
        let leaves = node.inputs.iter().flat_map(|input| &input.edge).filter(|edge| edge.is_leaf());
        oldest_user.extend(leaves.map(|leaf| (leaf.node.id, node.id)));
    }
    walk(outputs, inputs, 0, &|id| oldest_user.get(&id).map_or(id, |user| user - 1), receive)
}

/// [`gradients`] through only the ops recorded from `start` on. Older inputs count as independent of each other.
pub(super) fn gradients_within(
    outputs: Vec<(Tensor, Tensor)>,
    inputs: &[&Tensor],
    start: u64,
) -> Result<Vec<Option<Tensor>>> {
    let mut results = vec![None; inputs.len()];
    walk(outputs, inputs, start, &|id| id, &mut |index, gradient| {
        results[index] = Some(gradient);
        Ok(())
    })?;
    Ok(results)
}

/// The pass itself. An input's gradient is complete once all nodes newer than `due` of its own node are done.
fn walk(
    outputs: Vec<(Tensor, Tensor)>,
    inputs: &[&Tensor],
    start: u64,
    due: &dyn Fn(u64) -> u64,
    receive: &mut Receiver,
) -> Result<()> {
    let mut targets: SmallVec<[(u64, &Edge, usize); 4]> = (inputs.iter().enumerate())
        .filter_map(|(index, input)| input.edge.as_ref().map(|edge| (edge.node.id, edge, index)))
        .collect();
    targets.sort_by_key(|target| target.0);
    let Some(&(oldest, ..)) = targets.first() else { return Ok(()) };

    let mut nodes = newest_first(outputs.iter().flat_map(|(output, _)| &output.edge), oldest.max(start));
    if oldest < start {
        let mut older: Vec<_> = inputs.iter().flat_map(|x| &x.edge).map(|x| &x.node).filter(|x| x.id < start).collect();
        older.sort_unstable_by_key(|node| std::cmp::Reverse(node.id));
        older.dedup_by_key(|node| node.id);
        nodes.extend(older);
    }
    let mut pending: Vec<Pending> = Vec::with_capacity(nodes.len());
    for node in nodes.into_iter().rev() {
        let leads_on = || node.inputs.iter().flat_map(|input| &input.edge).any(|edge| find(&pending, edge).is_some());
        if targets.binary_search_by_key(&node.id, |target| target.0).is_ok() || leads_on() {
            let sums = node.outputs.iter().map(|_| Sum::default()).collect();
            pending.push(Pending { id: node.id, node: node.clone(), sums });
        }
    }
    for (output, cotangent) in outputs {
        if let Some(edge) = &output.edge {
            deliver(&mut pending, edge, Grad::Dense(cotangent), "backward")?;
        }
    }

    targets.iter_mut().for_each(|target| target.0 = due(target.0));
    targets.sort_by_key(|target| target.0);
    while let Some(&Pending { id, .. }) = pending.last() {
        while let Some(&(_, edge, index)) = targets.last().filter(|target| target.0 >= id) {
            targets.pop();
            if let Some(entry) = find(&pending, edge)
                && let Some(total) = pending[entry].sums[edge.port].total(edge.spec())?
            {
                receive(index, total.clone())?;
            }
        }
        let Some(Pending { node, sums, .. }) = pending.pop() else { break };
        let (Kind::Op(op, line), true) = (&node.kind, id >= start) else { continue };
        let _blame = crate::nan_check::Blame::derivative_of(&**op, line);
        let wanted: SmallVec<[bool; 8]> = node
            .inputs
            .iter()
            .map(|input| input.edge.as_ref().is_some_and(|edge| find(&pending, edge).is_some()))
            .collect();
        if !wanted.contains(&true) {
            continue;
        }
        if let (Some(view), Some(edge)) = (op.downcast::<View>(), &node.inputs[0].edge)
            && let Some(windows) = sums[0].windows_through(view, edge.spec())
        {
            windows.into_iter().try_for_each(|window| deliver(&mut pending, edge, window, op.name()))?;
            continue;
        }
        let mut arrived = SmallVec::<[Option<Tensor>; 2]>::new();
        for (sum, output) in sums.into_iter().zip(&node.outputs) {
            arrived.push(sum.into_total(&output.spec)?);
        }
        if arrived.iter().all(Option::is_none) {
            continue;
        }
        let grads = op.backward(&Backward { node: &node, op: &**op, grads: &arrived, wanted: &wanted })?;
        // With these gone, a gradient that was passed straight on can be added to in place.
        drop(arrived);
        for ((grad, input), wanted) in grads.into_iter().zip(&node.inputs).zip(wanted) {
            if let (Some(grad), Some(edge), true) = (grad, &input.edge, wanted) {
                deliver(&mut pending, edge, grad, op.name())?;
            }
        }
    }
    Ok(())
}

fn deliver(pending: &mut [Pending], edge: &Edge, grad: Grad, op: &'static str) -> Result<()> {
    let spec = edge.spec();
    if let Grad::Dense(grad) = &grad {
        let (shape, dtype) = (grad.shape(), grad.dtype());
        ensure!(
            shape == spec.shape(),
            Shape,
            op,
            "a gradient of {shape:?} was given for a tensor of {:?}",
            spec.shape()
        );
        ensure!(dtype == spec.dtype, Dtype, op, "a gradient in {dtype} was given for a tensor in {}", spec.dtype);
    }
    find(pending, edge).map_or(Ok(()), |entry| pending[entry].sums[edge.port].add(grad, spec))
}
