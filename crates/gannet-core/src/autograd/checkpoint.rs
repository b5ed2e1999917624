//! Activation checkpointing: computing again in the backward pass what would have been kept for it.

use std::sync::Arc;

use gannet_base::{Layout, Lengths};

use super::ancestry::{frontier, stand_in};
use super::node::{Edge, next_id};
use super::transform::{check_alike, map_each, refs};
use super::{Backward, Grad, Grads, Masking, is_recording, no_grad, record, track, will_record};
use crate::apply::apply;
use crate::context::Context;
use crate::ir::{self, Batch, Func, Region, RegionKind};
use crate::nan_check::Blame;
use crate::op::{Effects, Op, Outputs, Slot};
use crate::state::journal::{self, Journal};
use crate::{Result, Tensor};

const OP: &str = "checkpoint";

type Function = dyn Fn(&[&Tensor]) -> Result<Vec<Tensor>> + Send + Sync;

/// One call of a function. Its node's inputs are all the tracked tensors that the call used, however it got them.
struct Checkpoint {
    function: Box<Function>,
    arguments: Vec<Tensor>,
    journal: Journal,
    context: Context,
}

opaque_op!(Checkpoint);

/// Calls `f` on `inputs`, but keeps none of its intermediate results: a backward pass calls it again for them.
///
/// Gradients, of any order, reach everything tracked that `f` uses: its inputs, the tensors that it captures and
/// the [`Var`](crate::Var)s that it reads. The second call has the precision, the default device and the modules' modes
/// of the first. It finds in every `Var` what the first found, and its updates are discarded, so dropout draws the same
/// mask and running statistics move once. Apart from that, `f` must do the same each time, on the calling thread.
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
    if !is_recording() {
        f(inputs)
    } else if ir::is_tracing() {
        call_traced(&f, inputs)
    } else {
        call(Box::new(f), inputs)
    }
}

#[track_caller]
fn call(function: Box<Function>, inputs: &[&Tensor]) -> Result<Vec<Tensor>> {
    // The call is recorded only to learn what it depends on.
    let start = next_id();
    let (recorded, journal) = journal::write(|| function(inputs));
    let recorded = recorded?;
    let sources = frontier(&[&refs(&recorded), inputs].concat(), start);
    let mut outputs: Vec<_> = recorded.iter().map(Tensor::detach).collect();
    if recorded.iter().any(Tensor::requires_grad) {
        let op = Checkpoint {
            function,
            arguments: inputs.iter().copied().cloned().collect(),
            journal,
            context: Context::settled(),
        };
        let sources: Vec<_> = sources.into_iter().map(stand_in).collect();
        track(Arc::new(op), &refs(&sources), &mut outputs);
    }
    Ok(outputs)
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
        let changed =
            |what: &str| error!(Gradient, OP, "the function {what} when it ran again; it must do the same each time");
        let (_blame, start) = (Blame::nobody(), next_id());
        let again = || self.context.scope(|| (self.function)(&refs(&self.arguments)));
        let outputs = journal::replay(self.journal.clone(), again).ok_or_else(|| changed("used other Vars"))??;
        let cotangents = (0..cx.grads().len()).map(|port| cx.grad_of(port)).collect::<Result<Vec<_>>>()?;
        check_alike(OP, ["recomputed output", "first value"], &refs(&outputs), &refs(&cotangents))?;

        // Leaves that the function makes for itself are new each time, and correspond in order.
        let sources = frontier(&[refs(&outputs), refs(&self.arguments)].concat(), start);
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

/// In a trace the function is traced once, and the backward pass replays that.
#[track_caller]
fn call_traced(function: &ir::Function, inputs: &[&Tensor]) -> Result<Vec<Tensor>> {
    // A block that cannot be a region, as a shape in it depends on values, keeps its intermediate results.
    let Ok(region) = ir::region(OP, RegionKind::Block, &[], &[], &|_| function(inputs)) else {
        return function(inputs);
    };
    let count = region.result_count();
    let Region { func, captures, state, switches } = region;
    let mut outputs: Vec<_> = no_grad(|| func.call(&refs(&captures)))?.iter().map(Tensor::detach).collect();
    for (var, value) in state.iter().zip(outputs.drain(count..)) {
        var.replace(&value)?;
    }
    switches.iter().for_each(|(flag, value)| flag.set(*value));
    let results = &func.results[..count];
    if will_record(&refs(&captures)) && results.iter().any(|result| result.flows) {
        let block = Block(func.extract(&func.inputs, &[], results, 0..0).func);
        record(Arc::new(block), &refs(&captures), &mut outputs)?;
    }
    Ok(outputs)
}

/// A traced call of a function, whose inputs are all that it uses.
struct Block(Func);

opaque_op!(Block);

impl Op for Block {
    fn name(&self) -> &'static str {
        OP
    }

    fn regions(&self) -> Vec<&Func> {
        vec![&self.0]
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Option<Result<Vec<Tensor>>> {
        let behind_barriers = map_each(inputs, &|input| apply(Barrier, &[input]));
        Some(behind_barriers.and_then(|inputs| self.0.call(&refs(&inputs))))
    }

    fn masking(&self) -> Masking {
        Masking::Handles { needs_mask: true }
    }
}

/// Its input as it is. A plan neither merges what is computed from it with earlier work, nor moves it there.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Barrier;

impl Op for Barrier {
    fn name(&self) -> &'static str {
        "barrier"
    }

    fn view(&self, input: &Layout) -> Option<Layout> {
        Some(*input)
    }

    fn shape(&self, _: usize, inputs: &[Lengths]) -> Option<Lengths> {
        Some(inputs[0].clone())
    }

    fn effects(&self) -> Effects {
        Effects::None
    }

    fn is_always_recorded(&self) -> bool {
        true
    }

    fn batch(&self, batch: &Batch) -> Option<Result<Outputs>> {
        Some(batch.on_inputs(Self))
    }

    fn saves(&self, _: Slot, _: &[bool]) -> bool {
        false
    }

    fn masking(&self) -> Masking {
        Masking::Passes
    }

    fn backward(&self, cx: &Backward) -> Result<Grads> {
        cx.each(|_| cx.grad().map(Grad::Dense))
    }
}
