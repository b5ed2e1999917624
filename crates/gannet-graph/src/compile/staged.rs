//! A function traced and planned for one signature: calling it with the meaning that eager code has.

use std::collections::{HashMap, HashSet};
use std::rc::Rc;
use std::sync::OnceLock;

use gannet_core::autograd::{Origin, origin};
use gannet_core::ir::{self, Action, Argument, Flag, Func, Function, Options, Spec, Trace, ValueId};
use gannet_core::{Result, Tensor, Var, ensure};

use super::segment::{Progress, Segment, Source, Split, Splitter, Write};
use super::tracking::Tracking;
use crate::{Graph, refs, rewrite};

pub(super) enum Outcome {
    Ran(Vec<Tensor>),
    /// Nothing has happened, since another thread got in between; the call has to start again.
    Stale,
    /// Nothing has happened; the function has to run eagerly.
    Declined,
}

pub(super) struct Staged {
    pub(super) func: Func,
    guards: Vec<(Flag, bool)>,
    /// The `Var`s that it uses, each with the spec that it was traced with.
    vars: Vec<(Var, Spec)>,
    /// Whether it runs a backward pass.
    differentiates: bool,
    /// The places in the gradient graph that such a pass has from outside.
    older: Vec<Tensor>,
    pub(super) splits: Vec<Split>,
    /// The rest of it, or why it has no plan.
    ending: Result<Ending, &'static str>,
    pub(super) graph: OnceLock<Graph>,
}

/// What follows the last split.
struct Ending {
    writes: Vec<Write>,
    switches: Vec<(Flag, bool)>,
    /// The values that the last segment gives.
    outputs: Vec<ValueId>,
    results: Vec<Returned>,
    plain: OnceLock<Segment>,
    /// The same, but giving also what backward passes read.
    saving: OnceLock<Segment>,
    tracking: Option<Tracking>,
}

/// Where a call finds one of its results.
enum Returned {
    /// At this place among the outputs of the last segment.
    Output(usize),
    /// It has the tensor already.
    Known(Source),
}

fn planned(place: &OnceLock<Segment>, plan: impl FnOnce() -> Result<Segment>) -> Result<&Segment> {
    if let Some(segment) = place.get() {
        return Ok(segment);
    }
    let segment = plan()?;
    Ok(place.get_or_init(|| segment))
}

impl Staged {
    /// Traces `function`, and takes `progress` as far as its last split.
    pub(super) fn new(inputs: &[&Tensor], function: &Function, progress: &mut Progress) -> Result<Self> {
        let arguments: Vec<_> = inputs.iter().map(|input| Argument::like(input)).collect();
        let mut trace_with = |rewriter: Option<ir::Rewriter>| {
            let splitter = Rc::new(Splitter {
                arguments: inputs.iter().map(|input| input.detach()).collect(),
                progress: std::mem::take(progress).into(),
                reached: 0.into(),
                refusal: None.into(),
            });
            let options = Options { observer: Some(splitter.clone()), rewriter, obstacles: None };
            let (trace, outcome) = ir::trace(&arguments, options, function);
            splitter.drop_unreached_splits();
            *progress = splitter.progress.take();
            let refusal = splitter.refusal.get();
            if refusal.is_some() { Ok((trace, refusal)) } else { outcome.map(|()| (trace, None)) }
        };
        let (mut trace, mut refusal) = trace_with(Some(rewrite::rewrite))?;
        // State that a function creates on first use and keeps is ordinary state the second time.
        if refusal.is_none() && keeps_own_vars(&trace)? {
            (trace, refusal) = trace_with(Some(rewrite::rewrite))?;
        }
        if refusal.is_none() && trace.needs_bypassed {
            (trace, refusal) = trace_with(None)?;
        }
        let ending = if let Some(reason) = refusal {
            Err(reason)
        } else if keeps_own_vars(&trace)? {
            Err("it makes and keeps a new Var on every call")
        } else if trace.uses_other_threads {
            Err("it has another thread use a Var")
        } else {
            Ending::new(&trace.func, progress)
        };
        let Trace { func, guards, differentiates, older, .. } = trace;
        let var = |&input: &ValueId| match &func.producer(input).action {
            Action::Read(var) => Some((var.clone(), func.specs[input])),
            _ => None,
        };
        let vars = func.inputs.iter().filter_map(var).collect();
        let older = if differentiates { older } else { Vec::new() };
        let splits = if ending.is_ok() { progress.splits.clone() } else { Vec::new() };
        Ok(Self { func, guards, vars, differentiates, older, splits, ending, graph: OnceLock::new() })
    }

    /// Whether the state that the trace depended on is unchanged.
    pub(super) fn still_holds(&self) -> bool {
        self.guards.iter().all(|(flag, value)| flag.stored() == *value)
            && self.vars.iter().all(|(var, spec)| ir::inspect_var(var, |value| ir::spec(value).is_like(spec)))
    }

    pub(super) fn reason_to_run_eagerly(&self, inputs: &[&Tensor]) -> Option<&'static str> {
        match &self.ending {
            Err(reason) => Some(reason),
            Ok(_) if self.has_dependent_inputs(inputs) => {
                Some("it takes gradients, and a tracked argument may depend on other tracked tensors; detach it")
            }
            Ok(_) => None,
        }
    }

    /// The trace took each tracked tensor from outside for a leaf of its own. Whether that matters, and is untrue.
    fn has_dependent_inputs(&self, inputs: &[&Tensor]) -> bool {
        if !self.differentiates || (self.older.is_empty() && !inputs.iter().any(|input| input.requires_grad())) {
            return false;
        }
        let state: Vec<_> = self.vars.iter().map(|(var, _)| ir::stored_value(var)).collect();
        let mut leaves = HashSet::new();
        inputs.iter().copied().chain(&self.older).chain(&state).any(|tensor| match origin(tensor) {
            Origin::Untracked => false,
            Origin::Leaf(leaf) => !leaves.insert(leaf),
            Origin::Op => true,
        })
    }

    /// The last segment, as the next call will run it.
    pub(super) fn last_segment(&self) -> Result<Option<&Segment>> {
        let Ok(ending) = &self.ending else { return Ok(None) };
        self.segment(ending, ending.tracking.as_ref().filter(|tracking| tracking.has_been_differentiated())).map(Some)
    }

    fn segment<'a>(&self, ending: &'a Ending, saving: Option<&Tracking>) -> Result<&'a Segment> {
        planned(if saving.is_some() { &ending.saving } else { &ending.plain }, || {
            let saved = saving.iter().flat_map(|tracking| tracking.saved_values());
            let outputs = ending.outputs.iter().copied().chain(saved).collect();
            Segment::new(&self.func, &self.splits, outputs, &ending.writes)
        })
    }

    /// The memory of its constants, as the id and the bytes of each, and roughly the bytes that it holds beside those.
    /// `None` if that is not known.
    pub(super) fn memory_held(&self) -> Option<(HashMap<usize, usize>, usize)> {
        let ending = self.ending.as_ref().ok().filter(|ending| self.splits.is_empty() && ending.tracking.is_none())?;
        let (described, planned) = ending.plain.get()?.schedule.memory_held()?;
        let traced = self.func.nodes.iter().filter_map(|node| match &node.action {
            Action::Constant(tensor) | Action::Captured(tensor) => Some(tensor),
            _ => None,
        });
        let memory =
            |tensor: &Tensor| (ir::memory_id(tensor), ir::spec(tensor).layout.extent() * tensor.dtype().size_of());
        let bytes = described + 2 * (size_of_val(&self.func.nodes[..]) + size_of_val(&self.func.specs[..]));
        Some((traced.chain(planned).map(memory).collect(), bytes))
    }

    /// Whether it could be replayed op by op, as a whole, with no harm to state.
    pub(super) fn is_pure(&self) -> bool {
        self.splits.is_empty() && self.ending.as_ref().is_ok_and(|end| end.writes.is_empty() && end.switches.is_empty())
    }

    /// Its results from its ops applied one by one. It is [pure](Self::is_pure).
    pub(super) fn replay(&self, arguments: &[&Tensor]) -> Result<Vec<Tensor>> {
        let sources = self.func.inputs.iter().filter_map(|&input| Source::of_input(&self.func, input));
        let inputs: Vec<_> = sources.map(|source| source.fetch(arguments, &HashMap::new())).collect();
        self.func.returning(&self.func.results).call(&refs(&inputs))
    }

    /// Runs what follows the last split.
    pub(super) fn finish(&self, arguments: &[&Tensor], progress: &Progress) -> Result<Outcome> {
        let (Ok(ending), None) = (&self.ending, self.reason_to_run_eagerly(arguments)) else {
            return Ok(Outcome::Declined);
        };
        let tracking = ending.tracking.as_ref().filter(|tracking| tracking.can_be_asked());
        let saving = tracking.filter(|tracking| tracking.has_been_differentiated());
        let segment = self.segment(ending, saving)?;
        let before = tracking.map(|tracking| tracking.inputs_before(arguments));
        if segment.uses_state() {
            ir::note_untraced_access(&[]);
        }
        let Some(mut outputs) = segment.run(arguments, progress)? else { return Ok(Outcome::Stale) };
        let saved = saving.map(|_| outputs.split_off(ending.outputs.len()));
        let result = |result: &Returned| match result {
            Returned::Output(place) => outputs[*place].clone(),
            Returned::Known(source) => source.fetch(arguments, &progress.known).detach(),
        };
        let mut results: Vec<_> = ending.results.iter().map(result).collect();
        if let Some((tracking, before)) = tracking.zip(before) {
            tracking.attach(before, saved, &mut results)?;
        }
        ending.switches.iter().for_each(|(flag, value)| flag.set(*value));
        Ok(Outcome::Ran(results))
    }
}

impl Ending {
    fn new(func: &Func, progress: &Progress) -> Result<Self, &'static str> {
        let mut reads = HashMap::new();
        let mut writes = Vec::new();
        let mut switches = Vec::new();
        for node in &func.nodes {
            match &node.action {
                Action::Read(var) => {
                    reads.insert(ir::var_id(var), node.results.start);
                }
                Action::Write(var) => {
                    writes.push(Write { var: var.clone(), old: reads[&ir::var_id(var)], new: node.operands[0].value });
                }
                Action::Switch(flag, value) => switches.push((flag.clone(), *value)),
                _ => {}
            }
        }
        let (mut outputs, mut results) = (Vec::new(), Vec::new());
        for result in &func.results {
            // A `Var` may have changed by the time that the results are gathered.
            let given = Source::of_input(func, result.value).filter(|source| !matches!(source, Source::Var(_)));
            if let Some(source) = given {
                results.push(Returned::Known(source));
            } else if progress.known.contains_key(&result.value) {
                results.push(Returned::Known(Source::Earlier(result.value)));
            } else {
                results.push(Returned::Output(outputs.len()));
                outputs.push(result.value);
            }
        }
        let tracking = Tracking::new(func, &writes)?;
        Ok(Self { writes, switches, outputs, results, plain: OnceLock::new(), saving: OnceLock::new(), tracking })
    }
}

/// Whether a `Var` that the function made outlives the call.
fn keeps_own_vars(trace: &Trace) -> Result<bool> {
    let mut is_any_kept = false;
    for var in trace.own_vars.iter().filter(|var| !ir::is_sole_handle(var)) {
        let is_traced = ir::symbol(&ir::stored_untracked(var)).is_some();
        let fix = "make it outside, and set it inside";
        ensure!(!is_traced, Graph, "compile", "the function keeps a new Var made from a traced tensor; {fix}");
        is_any_kept = true;
    }
    Ok(is_any_kept)
}
