//! A function traced and planned for one signature: calling it with the meaning that eager code has.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use gannet_core::autograd::{self, Backward, Grads, Masking, Origin, is_recording, origin};
use gannet_core::ir::{self, Op};
use gannet_core::{Result, Tensor, Var, ensure};

use crate::plan::{Schedule, State};
use crate::tracer::{self, Argument, Slot, Trace, Vars, is_like};
use crate::{Function, Graph, print, replay};

pub(crate) enum Outcome {
    Ran(Vec<Tensor>),
    /// Nothing has happened; the function has to run eagerly.
    Declined,
}

pub(crate) struct Staged {
    trace: Trace,
    /// How many of its inputs come before the `Var`s.
    arguments: usize,
    /// The plan, or why there is none.
    schedule: Result<Schedule, &'static str>,
    /// Whether gradients flow through any result.
    tracked: bool,
    /// Set once a backward pass has come through: it runs the function again, so planning it first would be waste.
    differentiated: AtomicBool,
}

impl Staged {
    pub(crate) fn new(arguments: &[Argument], function: &Function) -> Result<Self> {
        let (mut trace, mut outcome) = tracer::try_trace(arguments, Vars::Staged, function);
        // State that a function creates on first use and keeps is ordinary state the second time.
        if outcome.is_ok() && kept_own_vars(&trace)? {
            (trace, outcome) = tracer::try_trace(arguments, Vars::Staged, function);
        }
        if !trace.gave_up {
            outcome?;
        }
        let trains = trace.slots.iter().any(|slot| slot.input.is_some() && slot.written && slot.trainable);
        let flows = is_recording() && trace.results.iter().any(|result| result.1);
        let obstacle = if trace.gave_up {
            Some("a shape in it depends on values")
        } else if kept_own_vars(&trace)? {
            Some("it makes and keeps a new Var on every call")
        } else if flows && trace.captures_tracked {
            Some("its results are tracked and it captures a tracked tensor; use a Var, or call it inside no_grad")
        } else if flows && trains && arguments.iter().any(|argument| argument.tracked) {
            Some("it updates trainable Vars and returns results that depend on tracked arguments; detach them")
        } else if flows && !trains && trace.hidden_derivatives {
            Some("its results are tracked through an op with a backward of its own; call it inside no_grad")
        } else {
            None
        };
        let schedule = match obstacle {
            Some(reason) => Err(reason),
            None => Ok(Schedule::new(&trace, arguments.len())?),
        };
        Ok(Self {
            trace,
            arguments: arguments.len(),
            schedule,
            tracked: flows && !trains,
            differentiated: AtomicBool::new(false),
        })
    }

    /// The slots that are inputs, in order, each with the spec that it was traced with.
    fn slots(&self) -> impl Iterator<Item = (&Slot, &ir::Spec)> {
        let slots = self.trace.slots.iter().filter(|slot| slot.input.is_some());
        slots.zip(&self.trace.input_specs[self.arguments..])
    }

    /// Whether the state that the trace depended on is unchanged.
    pub(crate) fn still_holds(&self) -> bool {
        let unchanged = |(slot, spec): (&Slot, _)| {
            slot.trainable == ir::is_trainable(&slot.var)
                && ir::inspect_var(&slot.var, |value| is_like(ir::spec(value), spec))
        };
        self.trace.guards.iter().all(|guard| guard()) && self.slots().all(unchanged)
    }

    pub(crate) fn reason_to_run_eagerly(&self, inputs: &[&Tensor]) -> Option<&'static str> {
        if let Err(reason) = self.schedule {
            return Some(reason);
        }
        if self.differentiated.load(Ordering::Relaxed) {
            return Some("its results are differentiated outside it; compile the backward pass with it");
        }
        (self.trace.differentiates && inputs.iter().any(|input| input.requires_grad()) && self.is_entangled(inputs))
            .then_some("it takes gradients, and a tracked argument may depend on other tracked tensors; detach it")
    }

    /// The trace took each tracked argument for a leaf of its own. Whether that is untrue of `inputs`.
    fn is_entangled(&self, inputs: &[&Tensor]) -> bool {
        let state: Vec<_> = self.slots().map(|(slot, _)| ir::stored_value(&slot.var)).collect();
        let mut leaves = std::collections::HashSet::new();
        self.trace.captures_tracked
            || inputs.iter().copied().chain(&state).any(|tensor| match origin(tensor) {
                Origin::Untracked => false,
                Origin::Leaf(leaf) => !leaves.insert(leaf),
                Origin::Op(_) => true,
            })
    }

    pub(crate) fn call(self: Arc<Self>, inputs: &[&Tensor]) -> Result<Outcome> {
        let (Ok(schedule), None) = (&self.schedule, self.reason_to_run_eagerly(inputs)) else {
            return Ok(Outcome::Declined);
        };
        let before: Vec<_> =
            self.slots().filter(|_| self.tracked).map(|(slot, _)| ir::stored_value(&slot.var)).collect();
        let read: Vec<_> =
            self.slots().filter(|(slot, _)| !slot.written).map(|(slot, _)| ir::stored_untracked(&slot.var)).collect();
        let written: Vec<&Var> = self.trace.updates.iter().map(|&(place, _)| &self.trace.slots[place].var).collect();
        let ran = ir::modify_vars("compile", &written, |written| schedule.run(inputs, State { read: &read, written }))?;
        let Some(mut results) = ran else { return Ok(Outcome::Declined) };
        if self.tracked {
            let mut tracked = results.clone();
            let flows: Vec<_> = self.trace.results.iter().map(|result| result.1).collect();
            autograd::record(
                Arc::new(Call(self.clone())),
                &inputs.iter().copied().chain(&before).collect::<Vec<_>>(),
                &mut tracked,
            );
            results
                .iter_mut()
                .zip(tracked)
                .zip(flows)
                .filter(|(_, flows)| *flows)
                .for_each(|((result, tracked), _)| *result = tracked);
        }
        Ok(Outcome::Ran(results))
    }
}

/// Whether a `Var` that the function made outlives the call.
fn kept_own_vars(trace: &Trace) -> Result<bool> {
    let mut kept = false;
    for slot in trace.slots.iter().filter(|slot| slot.input.is_none() && !ir::is_sole_handle(&slot.var)) {
        let traced = ir::symbol(&ir::stored_untracked(&slot.var)).is_some();
        ensure!(
            !traced,
            Graph,
            "compile",
            "the function keeps a new Var made from a traced tensor; make it outside, and set it inside"
        );
        kept = true;
    }
    Ok(kept)
}

/// A planned call in the autodiff graph. Its backward pass runs the traced ops again, eagerly.
struct Call(Arc<Staged>);

impl PartialEq for Call {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl fmt::Debug for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Call")
    }
}

impl Op for Call {
    fn name(&self) -> &'static str {
        "compile"
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Option<Result<Vec<Tensor>>> {
        let (trace, inputs) = (&self.0.trace, inputs.iter().copied().cloned().collect::<Vec<_>>());
        let values = replay::evaluate(&trace.graph, &inputs, None);
        Some(values.map(|values| trace.results.iter().map(|result| values[result.0.index].clone()).collect()))
    }

    fn masking(&self) -> Masking {
        Masking::Handles { needs_mask: true }
    }

    fn backward(&self, cx: &Backward) -> Result<Grads> {
        self.0.differentiated.store(true, Ordering::Relaxed);
        cx.through_decomposition()
    }
}

/// The optimised steps that a compiled function or a graph runs for one signature. It prints as text, and as
/// Graphviz through [`Self::to_dot`].
#[derive(Clone)]
pub struct Plan(pub(crate) Arc<Staged>);

impl Plan {
    fn schedule(&self) -> &Schedule {
        self.0.schedule.as_ref().expect("a Plan is made only of a function that has one")
    }

    /// The graph before optimisation, one node per op. Its inputs are the arguments and then the `Var`s.
    pub fn graph(&self) -> &Graph {
        &self.0.trace.graph
    }

    /// The bytes that a run needs for intermediate values and results together. Arguments, `Var`s, constants and
    /// kernels' working space are not counted.
    pub fn peak_memory(&self) -> usize {
        self.schedule().peak_memory()
    }

    /// How many kernels a run starts.
    pub fn num_steps(&self) -> usize {
        self.schedule().num_steps()
    }

    /// The steps in Graphviz's language.
    pub fn to_dot(&self) -> String {
        print::dot(&self.schedule().lines())
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        print::text(&self.schedule().lines(), f)
    }
}

impl fmt::Debug for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Plan({} steps, {} bytes)", self.num_steps(), self.peak_memory())
    }
}
