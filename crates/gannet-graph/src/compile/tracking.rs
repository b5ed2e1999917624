//! Gradients through the results of a planned call.
//!
//! A call is one node of the gradient graph. Where one result is computed from another it is a node for each such
//! level, so that a gradient can be asked for the earlier result too.

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use gannet_base::dtype::is_differentiable;
use gannet_core::autograd::{self, Backward, Grads, Masking, is_recording};
use gannet_core::ir::{self, Action, Func, Op, Operand, ValueId};
use gannet_core::{Result, Tensor, Var};

use super::segment::{Source, Write};
use crate::memo::Memo;
use crate::refs;
use crate::subroutine::Subroutine;
use crate::transform::grad::{self, Pullback, Request, pull_back, values_to_save};

/// A function whose results have more levels runs eagerly, since each level takes a pass over all of it.
const MOST_LEVELS: usize = 32;

pub(super) struct Tracking {
    /// The inputs that are taken before the call.
    before: Vec<Input>,
    /// The leaves that the call leaves in `Var`s, where results flow to those.
    after: Vec<(ValueId, Var)>,
    levels: Vec<Arc<Level>>,
    /// The value of each result, if gradients flow from it.
    results: Vec<Option<ValueId>>,
    /// If gradients flow only to values that the call replaces, as in a training step, their `Var`s.
    only_replaced: Option<Vec<Var>>,
    /// Until a backward pass has come, a call saves nothing for one.
    has_been_differentiated: Arc<AtomicBool>,
}

struct Input {
    value: ValueId,
    source: Source,
    /// Whether gradients flow to it.
    flows: bool,
}

/// Results of which none is computed from another, as a function of inputs and earlier results.
struct Level {
    func: Func,
    /// The values of the whole function that its inputs and results are.
    inputs: Vec<ValueId>,
    outputs: Vec<ValueId>,
    /// What its derivatives read, by its own numbers and by those of the whole.
    saved: Vec<ValueId>,
    saved_in_whole: Vec<ValueId>,
    /// Computes those, for a call that did not save them.
    saver: Subroutine,
    pullbacks: Memo<Request, Arc<Pullback>>,
}

/// The reads of written `Var`s that give the leaves which the call leaves in them.
fn last_rereads(func: &Func, writes: &[Write]) -> Vec<(ValueId, Var)> {
    let written: HashMap<_, _> = writes.iter().map(|write| (ir::var_id(&write.var), write.new)).collect();
    let reread = |node: &ir::Node| match &node.action {
        Action::Reread(var) => {
            let new = *written.get(&ir::var_id(var))?;
            (new == node.results.start || new == node.operands[0].value).then(|| (node.results.start, var.clone()))
        }
        _ => None,
    };
    func.nodes.iter().filter_map(reread).collect()
}

/// For each value, the most tracked results that lie on a way from it back to a source, itself included; `None` if
/// gradients flow from it to none.
fn depths(func: &Func, is_source: &dyn Fn(ValueId) -> bool) -> Vec<Option<usize>> {
    let results: HashSet<_> = func.results.iter().filter(|result| result.flows).map(|result| result.value).collect();
    let mut depths = vec![None; func.specs.len()];
    for node in &func.nodes {
        let beneath =
            node.operands.iter().filter(|operand| operand.flows).map(|operand| depths[operand.value]).max().flatten();
        for value in node.results.clone().filter(|&value| is_differentiable(func.specs[value].dtype)) {
            depths[value] = if is_source(value) {
                Some(0)
            } else {
                beneath.map(|depth| depth + usize::from(results.contains(&value)))
            };
        }
    }
    depths
}

impl Tracking {
    /// `None` if no result is tracked. The error says why the function has to run eagerly.
    pub(super) fn new(func: &Func, writes: &[Write]) -> Result<Option<Self>, &'static str> {
        if !func.results.iter().any(|result| result.flows) {
            return Ok(None);
        }
        let mut after = last_rereads(func, writes);
        let rereads: HashSet<_> = after.iter().map(|(value, _)| *value).collect();
        let depths = depths(func, &|value| func.producer(value).is_input() || rereads.contains(&value));
        let tracked = |result: &Operand| (result.flows && depths[result.value].is_some()).then_some(result.value);
        let results: Vec<_> = func.results.iter().map(tracked).collect();
        let Some(deepest) = results.iter().flatten().filter_map(|&value| depths[value]).max() else { return Ok(None) };
        if deepest > MOST_LEVELS {
            return Err("it returns a long chain of tracked results, each computed from the last; use scan");
        }

        let mut given: Vec<_> = after.iter().map(|(value, _)| *value).collect();
        // Whether gradients flow to each value that is taken from outside.
        let mut taken: HashMap<_, _> = results.iter().flatten().map(|&value| (value, true)).collect();
        let mut levels = Vec::new();
        for depth in 1..=deepest {
            let mut seen = HashSet::new();
            let is_here = |&value: &ValueId| depths[value] == Some(depth) && seen.insert(value);
            let level = Level::new(func, &given, results.iter().flatten().copied().filter(is_here).collect());
            if level.func.any_op(&|op| op.is_opaque()) {
                return Err("its results are tracked through an op with a backward of its own; call it inside no_grad");
            }
            let flowing = level.func.nodes.iter().flat_map(|node| &node.operands).filter(|operand| operand.flows);
            let flowing: HashSet<_> = flowing.map(|operand| operand.value).collect();
            for (own, &value) in level.func.inputs.iter().zip(&level.inputs) {
                *taken.entry(value).or_default() |= flowing.contains(own);
            }
            given.extend(&level.outputs);
            levels.push(Arc::new(level));
        }
        let input = |&value: &ValueId| {
            Some(Input { value, source: Source::of_input(func, value)?, flows: *taken.get(&value)? })
        };
        let before: Vec<_> = func.inputs.iter().filter_map(input).collect();
        after.retain(|(value, _)| taken.contains_key(value));

        let replaced: HashMap<_, _> = writes.iter().map(|write| (write.old, &write.var)).collect();
        let flowing = before.iter().filter(|input| input.flows);
        let only_replaced =
            flowing.map(|input| replaced.get(&input.value).copied().cloned()).collect::<Option<Vec<_>>>();
        let only_replaced = only_replaced.filter(|_| !after.iter().any(|(value, _)| taken[value]));
        Ok(Some(Self { before, after, levels, results, only_replaced, has_been_differentiated: Arc::default() }))
    }

    /// Whether anyone could ask for a gradient through the next call's results. If not, they are left untracked, so
    /// that the old values of a training step need not be kept.
    pub(super) fn can_be_asked(&self) -> bool {
        self.only_replaced.as_ref().is_none_or(|vars| vars.iter().any(ir::is_leaf_in_use))
    }

    pub(super) fn has_been_differentiated(&self) -> bool {
        self.has_been_differentiated.load(Ordering::Relaxed)
    }

    /// The values that backward passes read.
    pub(super) fn saved_values(&self) -> impl Iterator<Item = ValueId> {
        self.levels.iter().flat_map(|level| &level.saved_in_whole).copied()
    }

    /// The inputs as they are before the call.
    pub(super) fn inputs_before(&self, arguments: &[&Tensor]) -> HashMap<ValueId, Tensor> {
        let input = |Input { value, source, flows }: &Input| match source {
            Source::Var(var) if !flows => (*value, ir::stored_untracked(var)),
            _ if !flows => (*value, source.fetch(arguments, &HashMap::new()).detach()),
            _ => (*value, source.fetch(arguments, &HashMap::new())),
        };
        self.before.iter().map(input).collect()
    }

    /// Tracks `results`, given the inputs from before the call and perhaps the [`Self::saved_values`].
    pub(super) fn attach(
        &self,
        mut tracked: HashMap<ValueId, Tensor>,
        saved: Option<Vec<Tensor>>,
        results: &mut [Tensor],
    ) -> Result<()> {
        tracked.extend(self.after.iter().map(|(value, var)| (*value, ir::stored_leaf(var))));
        for (value, result) in self.results.iter().zip(&*results) {
            if let Some(value) = *value {
                tracked.entry(value).or_insert_with(|| result.clone());
            }
        }
        let mut saved = saved.map(Vec::into_iter);
        for level in &self.levels {
            let saved = saved.as_mut().map(|saved| saved.take(level.saved.len()).collect());
            let call =
                Call { level: level.clone(), saved, has_been_differentiated: self.has_been_differentiated.clone() };
            let mut outputs: Vec<_> = level.outputs.iter().map(|value| tracked[value].clone()).collect();
            let inputs: Vec<_> = level.inputs.iter().map(|value| &tracked[value]).collect();
            autograd::record(Arc::new(call), &inputs, &mut outputs)?;
            tracked.extend(level.outputs.iter().copied().zip(outputs));
        }
        for (value, result) in self.results.iter().zip(results) {
            if let Some(value) = value {
                *result = tracked[value].clone();
            }
        }
        Ok(())
    }
}

impl Level {
    fn new(whole: &Func, given: &[ValueId], outputs: Vec<ValueId>) -> Self {
        let results: Vec<_> = outputs.iter().map(|&value| Operand { value, flows: true }).collect();
        let ir::Part { func, inputs, origins } = whole.extract(&[], given, &results, 0..0);
        let saved = values_to_save(&func);
        let for_saver: Vec<_> = saved.iter().copied().map(Operand::detached).collect();
        let saver = Subroutine::new(func.extract(&func.inputs, &[], &for_saver, 0..0).func);
        let saved_in_whole = saved.iter().map(|&value| origins[value]).collect();
        Self { func, inputs, outputs, saved, saved_in_whole, saver, pullbacks: Memo::default() }
    }
}

/// One level of a planned call in the gradient graph.
struct Call {
    level: Arc<Level>,
    saved: Option<Vec<Tensor>>,
    has_been_differentiated: Arc<AtomicBool>,
}

impl PartialEq for Call {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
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
        Some(self.level.func.call(inputs))
    }

    fn masking(&self) -> Masking {
        Masking::Handles { needs_mask: true }
    }

    fn backward(&self, cx: &Backward) -> Result<Grads> {
        // Whoever watches this pass has to see each of its ops.
        if is_recording() || ir::is_tracing() || ir::checks_nan() {
            return cx.through_decomposition();
        }
        self.has_been_differentiated.store(true, Ordering::Relaxed);
        let level = &self.level;
        let request = Request::of(cx, 0);
        let make = || Ok((request.clone(), Arc::new(pull_back(&level.func, &request, &level.saved)?)));
        let pullback = level.pullbacks.get(|known| *known == request, make)?;
        let saved = self.saved.clone().map_or_else(|| level.saver.run(&refs(&cx.inputs()?)), Ok)?;
        let given = |&source: &grad::Source| match source {
            grad::Source::Saved(place) => Ok(saved[place].clone()),
            // The pass was traced for a gradient that repeats no elements, which some kernels need to be fast.
            grad::Source::Gradient(port) => {
                let gradient = cx.grad_of(port)?;
                if ir::spec(&gradient).layout.is_broadcast() { gradient.to_contiguous() } else { Ok(gradient) }
            }
            _ => grad::cotangent(cx, source),
        };
        let arguments = pullback.sources.iter().map(given).collect::<Result<Vec<_>>>()?;
        Ok(grad::gradients(&pullback.found, &pullback.body.run(&refs(&arguments))?))
    }
}
