//! The backward pass.

use std::collections::HashMap;
use std::sync::Arc;

use gannet_base::sort_by_number;
use smallvec::SmallVec;

use super::ancestry::newest_first;
use super::mask::{Arrivals, Masked, Masking};
use super::no_grad;
use super::node::{Edge, Kind, Node};
use super::rule::{Backward, Grad, Grads};
use crate::ops::View;
use crate::{Result, Tensor, context, ir};

/// A node from which an input can be reached, and the gradients that have arrived at its outputs.
struct Pending {
    id: u64,
    node: Arc<Node>,
    arrivals: SmallVec<[Arrivals; 1]>,
}

fn find(pending: &[Pending], edge: &Edge) -> Option<usize> {
    pending.binary_search_by_key(&edge.node.id, |entry| entry.id).ok()
}

/// What has arrived at `edge`, if an input can be reached from it.
fn arrivals_at<'a>(pending: &'a [Pending], edge: &Option<Edge>) -> Option<&'a Arrivals> {
    let edge = edge.as_ref()?;
    Some(&pending[find(pending, edge)?].arrivals[edge.port])
}

/// The gradient of `Σ output · cotangent` for each of `inputs`; `None` where none arrives, or the input is not
/// tracked. The results have any layout, and are tracked if recording is on.
///
/// Each node is let go once it is done, so a graph that only `outputs` held is freed as the pass goes.
pub fn gradients(outputs: Vec<(Tensor, Tensor)>, inputs: &[&Tensor]) -> Result<Vec<Option<Tensor>>> {
    let mut results = vec![None; inputs.len()];
    Pass { inputs, wants_masks: &[], start: 0 }.run(unmasked(outputs), &|id| id, &mut |index, total| {
        results[index] = Some(total.gradient);
        Ok(())
    })?;
    Ok(results)
}

/// Takes the gradient of the input at an index.
pub type Receiver<'a> = dyn FnMut(usize, Tensor) -> Result<()> + 'a;

/// [`gradients`], each handed to `receive` as soon as nothing more can be added to it.
pub fn gradients_as_ready(outputs: Vec<(Tensor, Tensor)>, inputs: &[&Tensor], receive: &mut Receiver) -> Result<()> {
    let mut oldest_user = HashMap::new();
    for node in newest_first(&mut outputs.iter().flat_map(|(output, _)| &output.edge), 0) {
        let leaves = node.inputs.iter().flat_map(|input| &input.edge).filter(|edge| edge.is_leaf());
        oldest_user.extend(leaves.map(|leaf| (leaf.node.id, node.id)));
    }
    let due = |id| oldest_user.get(&id).map_or(id, |user| user - 1);
    let pass = Pass { inputs, wants_masks: &[], start: 0 };
    pass.run(unmasked(outputs), &due, &mut |index, total| receive(index, total.gradient))
}

/// [`gradients`] for a derivative rule: cotangents may have masks, and so may the gradients marked in `wants_masks`.
pub fn pull(outputs: Vec<(Tensor, Grad)>, inputs: &[&Tensor], wants_masks: &[bool]) -> Result<Grads> {
    Pass { inputs, wants_masks, start: 0 }.for_rule(outputs.into())
}

/// Outputs with their cotangents.
pub(super) type Seeds = SmallVec<[(Tensor, Grad); 1]>;

fn unmasked(outputs: Vec<(Tensor, Tensor)>) -> Seeds {
    outputs.into_iter().map(|(output, cotangent)| (output, Grad::Dense(cotangent))).collect()
}

/// What one backward pass is to find.
pub(super) struct Pass<'a> {
    pub inputs: &'a [&'a Tensor],
    /// Whether each input's mask is wanted. It may be empty.
    pub wants_masks: &'a [bool],
    /// Only ops recorded from here on are passed through. Older inputs count as independent of each other.
    pub start: u64,
}

impl Pass<'_> {
    /// The gradients as a derivative rule returns them.
    pub(super) fn for_rule(&self, outputs: Seeds) -> Result<Grads> {
        let mut results: Grads = self.inputs.iter().map(|_| None).collect();
        self.run(outputs, &|id| id, &mut |index, total| {
            results[index] = Some(total.into());
            Ok(())
        })?;
        Ok(results)
    }

    /// An input's gradient is complete once all nodes newer than `due` of its own node are done.
    fn run(
        &self,
        outputs: Seeds,
        due: &dyn Fn(u64) -> u64,
        receive: &mut dyn FnMut(usize, Masked) -> Result<()>,
    ) -> Result<()> {
        let _exact = context::exact();
        let in_trace = || ir::enter_backward(&outputs.iter().map(|seed| &seed.0).collect::<Vec<_>>(), self.inputs);
        let _in_backward = ir::is_tracing().then(in_trace);
        let mut targets: SmallVec<[Target; 4]> = (self.inputs.iter().enumerate())
            .filter_map(|(index, input)| input.edge.as_ref().map(|edge| Target { due: edge.node.id, edge, index }))
            .collect();
        sort_by_number(&mut targets, |target| target.due);
        let mut pending = self.nodes_on_the_way(&outputs, &targets);
        for (output, cotangent) in outputs {
            if let Some(edge) = &output.edge {
                deliver(&mut pending, edge, cotangent, None, "backward")?;
            }
        }

        targets.iter_mut().for_each(|target| target.due = due(target.due));
        sort_by_number(&mut targets, |target| target.due);
        while let Some(&Pending { id, .. }) = pending.last() {
            while let Some(&Target { edge, index, .. }) = targets.last().filter(|target| target.due >= id) {
                targets.pop();
                if let Some(entry) = find(&pending, edge)
                    && let Some(total) = pending[entry].arrivals[edge.port].total(edge.spec())?
                {
                    receive(index, total)?;
                }
            }
            if let Some(newest) = pending.pop()
                && id >= self.start
            {
                pass_through(newest, &mut pending)?;
            }
        }
        Ok(())
    }

    /// The nodes between `outputs` and `targets`, oldest first. The targets are sorted by their nodes.
    fn nodes_on_the_way(&self, outputs: &Seeds, targets: &[Target]) -> Vec<Pending> {
        let Some(oldest) = targets.first().map(|target| target.due) else { return Vec::new() };
        let mut nodes = newest_first(&mut outputs.iter().flat_map(|(output, _)| &output.edge), oldest.max(self.start));
        if oldest < self.start {
            nodes.extend(targets.iter().rev().filter(|target| target.due < self.start).map(|target| &target.edge.node));
            nodes.dedup_by_key(|node| node.id);
        }
        let mut pending: Vec<Pending> = Vec::with_capacity(nodes.len());
        let mut later_targets = targets;
        for node in nodes.into_iter().rev() {
            let (mut leads_on, mut wanted_beneath) = (false, false);
            for beneath in node.inputs.iter().filter_map(|input| arrivals_at(&pending, &input.edge)) {
                leads_on = true;
                wanted_beneath |= beneath.wants_mask();
            }
            let mut wants_mask = match &node.kind {
                Kind::Op(op, _) if leads_on && node.id >= self.start => match op.masking() {
                    Masking::Ends => false,
                    Masking::Passes | Masking::Selects => wanted_beneath,
                    Masking::Handles { needs_mask } => wanted_beneath || needs_mask,
                },
                _ => false,
            };
            while let Some((target, rest)) = later_targets.split_first().filter(|(target, _)| target.due <= node.id) {
                later_targets = rest;
                if target.due == node.id {
                    leads_on = true;
                    wants_mask |= self.wants_masks.get(target.index) == Some(&true);
                }
            }
            if leads_on {
                let arrivals = node.outputs.iter().map(|_| Arrivals::new(wants_mask)).collect();
                pending.push(Pending { id: node.id, node: node.clone(), arrivals });
            }
        }
        pending
    }
}

/// An input whose gradient is asked for.
#[derive(Clone, Copy)]
struct Target<'a> {
    due: u64,
    edge: &'a Edge,
    index: usize,
}

/// Applies the derivative of one node to what has arrived there, and delivers the results to the older ones.
fn pass_through(Pending { node, arrivals, .. }: Pending, older: &mut [Pending]) -> Result<()> {
    let Kind::Op(op, line) = &node.kind else { return Ok(()) };
    let _blame = crate::nan_check::Blame::derivative_of(&**op, line);
    let (mut wanted, mut wants_masks) = (SmallVec::<[bool; 8]>::new(), SmallVec::<[bool; 8]>::new());
    for input in &node.inputs {
        let beneath = arrivals_at(older, &input.edge);
        wanted.push(beneath.is_some());
        wants_masks.push(beneath.is_some_and(Arrivals::wants_mask));
    }
    if !wanted.contains(&true) {
        return Ok(());
    }
    if let (Some(view), Some(edge)) = (op.downcast::<View>(), &node.inputs[0].edge)
        && let Some(windows) = arrivals[0].windows_through(view, edge.spec())
    {
        return windows.into_iter().try_for_each(|(window, mask)| deliver(older, edge, window, mask, op.name()));
    }
    let (mut grads, mut masks) = (SmallVec::<[Option<Tensor>; 2]>::new(), SmallVec::<[Option<Tensor>; 2]>::new());
    for (arrived, output) in arrivals.into_iter().zip(&node.outputs) {
        let (gradient, mask) = arrived.into_total(&output.spec)?;
        grads.push(gradient);
        masks.push(mask);
    }
    if grads.iter().all(Option::is_none) {
        return Ok(());
    }
    let cx =
        Backward { node: &node, op: &**op, grads: &grads, masks: &masks, wanted: &wanted, wants_masks: &wants_masks };
    let results = op.backward(&cx)?;
    let routed = if wants_masks.contains(&true) { route_masks(&cx)? } else { Vec::new() };
    let mut routed = routed.into_iter();
    // With these gone, a gradient that was passed straight on can be added to in place.
    drop((grads, masks));
    for ((grad, input), wanted) in results.into_iter().zip(&node.inputs).zip(wanted) {
        let mask = routed.next().flatten();
        if wanted && let (Some(grad), Some(edge)) = (grad, &input.edge) {
            deliver(older, edge, grad, mask, op.name())?;
        }
    }
    Ok(())
}

/// The masks of the inputs of an op that only routes gradients: its derivative, applied to the masks of its outputs.
fn route_masks(cx: &Backward) -> Result<Vec<Option<Grad>>> {
    match cx.op.masking() {
        Masking::Selects => {}
        Masking::Passes if cx.masks.iter().any(Option::is_some) => {}
        _ => return Ok(Vec::new()),
    }
    let mut masks = Vec::with_capacity(cx.grads.len());
    for (port, gradient) in cx.grads.iter().enumerate() {
        masks.push(if gradient.is_some() { Some(cx.mask_or_ones(port)?) } else { None });
    }
    Ok(no_grad(|| cx.op.backward(&Backward { grads: &masks, wanted: cx.wants_masks, ..*cx }))?.into_vec())
}

fn deliver(pending: &mut [Pending], edge: &Edge, grad: Grad, mask: Option<Grad>, op: &'static str) -> Result<()> {
    let spec = edge.spec();
    let (grad, mask) = match grad {
        Grad::Masked { gradient, mask } => (Grad::Dense(gradient), Some(Grad::Dense(mask))),
        other => (other, mask),
    };
    if let Grad::Dense(grad) = &grad {
        let (shape, dtype) = (grad.sizes(), grad.dtype());
        ensure!(
            shape == spec.shape(),
            Shape,
            op,
            "a gradient of {shape:?} was given for a tensor of {:?}",
            spec.shape()
        );
        ensure!(dtype == spec.dtype, Dtype, op, "a gradient in {dtype} was given for a tensor in {}", spec.dtype);
    }
    find(pending, edge).map_or(Ok(()), |entry| pending[entry].arrivals[edge.port].add(grad, mask, spec))
}
