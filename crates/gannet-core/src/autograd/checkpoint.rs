//! Activation checkpointing: computing again in the backward pass what would have been kept for it.

use std::sync::Arc;

use super::ancestry::frontier;
use super::node::{Edge, next_id};
use super::transform::{check_alike, refs};
use super::{Backward, Grads, Masking, is_recording, record, with_recording};
use crate::journal::{self, Journal};
use crate::nan_check::Blame;
use crate::op::{Op, Slot};
use crate::{Result, Tensor};

const OP: &str = "checkpoint";

type Function = dyn Fn(&[&Tensor]) -> Result<Vec<Tensor>> + Send + Sync;

/// One call of a function. Its node's inputs are all the tracked tensors that the call used, however it got them.
struct Checkpoint {
    function: Box<Function>,
    arguments: Vec<Tensor>,
    journal: Journal,
}

opaque_op!(Checkpoint);

/// Calls `f` on `inputs`, but keeps none of its intermediate results: a backward pass calls it again for them.
///
/// Gradients, of any order, reach everything tracked that `f` uses: its inputs, the tensors that it captures and
/// the [`Var`](crate::Var)s that it reads. The second call finds in every `Var` what the first found, and its
/// updates are discarded, so dropout draws the same mask and running statistics move once. Apart from that, `f`
/// must do the same each time, on the calling thread.
///
/// ```
/// use gannet::{Generator, Tensor, Var, checkpoint, grad};
///
/// let (weight, generator) = (Var::new(Tensor::scalar(3.0)?), Generator::new(0));
/// let shared = weight.clone();
/// let block = move |x: &[&Tensor]| Ok(vec![x[0].mul(&shared.get())?.tanh()?.dropout(0.1, &generator)?]);
/// let y = checkpoint(block, &[&Tensor::from_vec([2], vec![0.1, 0.2])?])?;
/// assert!(grad(&y[0].sum(None, false)?, &[&weight.get()])?[0].item::<f64>()? > 0.0);
/// # Ok::<(), gannet::Error>(())
/// ```
#[track_caller]
pub fn checkpoint(
    f: impl Fn(&[&Tensor]) -> Result<Vec<Tensor>> + Send + Sync + 'static,
    inputs: &[&Tensor],
) -> Result<Vec<Tensor>> {
    if is_recording() { call(Box::new(f), inputs) } else { f(inputs) }
}

#[track_caller]
fn call(function: Box<Function>, inputs: &[&Tensor]) -> Result<Vec<Tensor>> {
    // The call is recorded only to learn what it depends on.
    let start = next_id();
    let (recorded, journal) = journal::write(|| function(inputs));
    let recorded = recorded?;
    let sources = frontier(recorded.iter().chain(inputs.iter().copied()), start);
    let mut outputs: Vec<_> = recorded.iter().map(Tensor::detach).collect();
    if recorded.iter().any(Tensor::requires_grad) {
        let op = Checkpoint { function, arguments: inputs.iter().copied().cloned().collect(), journal };
        record(Arc::new(op), &refs(&sources.into_iter().map(stand_in).collect::<Vec<_>>()), &mut outputs);
    }
    Ok(outputs)
}

/// A place in the graph, without the values that are there.
fn stand_in(edge: Edge) -> Tensor {
    Tensor { edge: Some(edge), ..Tensor::placeholder() }
}

impl Op for Checkpoint {
    fn name(&self) -> &'static str {
        OP
    }

    fn saves(&self, _: Slot, _: &[bool]) -> bool {
        false
    }

    fn masking(&self) -> Masking {
        Masking::Handles { needs_mask: true }
    }

    fn backward(&self, cx: &Backward) -> Result<Grads> {
        let changed = |what: &str| error!(Gradient, OP, "the function {what} when it ran again; did a mode change?");
        let (_blame, start) = (Blame::nobody(), next_id());
        let again = || with_recording(true, || (self.function)(&refs(&self.arguments)));
        let outputs = journal::replay(self.journal.clone(), again).ok_or_else(|| changed("used other Vars"))??;
        let cotangents = (0..cx.grads().len()).map(|port| cx.grad_of(port)).collect::<Result<Vec<_>>>()?;
        check_alike(OP, ["recomputed output", "first value"], &refs(&outputs), &refs(&cotangents))?;

        // Leaves that the function makes for itself are new each time, and correspond in order.
        let sources = frontier(outputs.iter().chain(&self.arguments), start);
        let (older, made) = sources.split_at(sources.partition_point(|edge| edge.node.id < start));
        let (mut made, mut targets) = (made.iter(), Vec::new());
        for (input, &wanted) in cx.node.inputs.iter().zip(cx.wanted()) {
            let same = input.edge.as_ref().filter(|edge| older.binary_search_by_key(&edge.key(), Edge::key).is_ok());
            let source = same.or_else(|| made.next()).ok_or_else(|| changed("used other tracked tensors"))?;
            targets.push(if wanted { stand_in(source.clone()) } else { Tensor::placeholder() });
        }
        if targets.len() != sources.len() || made.next().is_some() {
            return Err(changed("used other tracked tensors"));
        }

        cx.through(outputs, &targets, start)
    }
}
