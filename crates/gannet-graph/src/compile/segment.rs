//! A traced function in segments. Each but the last ends where a shape or a branch depends on values, changes nothing,
//! and hands on what the rest may need.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use gannet_core::ir::{self, Action, Func, Observer, Operand, Taken, ValueId};
use gannet_core::{Result, Tensor, Var, ensure};
use smallvec::SmallVec;

use crate::plan::{Role, Schedule};

/// A function with more splits runs eagerly, since each new course of them is traced and planned.
pub(super) const MOST_SPLITS: usize = 64;
/// More elements than this are not expected to come again.
const MOST_REMEMBERED: usize = 64;

/// Where a segment finds a value.
pub(super) enum Source {
    Argument(usize),
    Var(Var),
    Tensor(Tensor),
    /// An earlier segment has computed it.
    Earlier(ValueId),
}

impl Source {
    /// That of an input of `func`, whose arguments come first.
    pub(super) fn of_input(func: &Func, value: ValueId) -> Option<Self> {
        match &func.producer(value).action {
            Action::Argument => Some(Self::Argument(value)),
            Action::Read(var) => Some(Self::Var(var.clone())),
            Action::Captured(tensor) => Some(Self::Tensor(tensor.clone())),
            _ => None,
        }
    }

    /// The tensor that it names, tracked if it can be.
    pub(super) fn fetch(&self, arguments: &[&Tensor], known: &HashMap<ValueId, Tensor>) -> Tensor {
        match self {
            &Self::Argument(place) => arguments[place].clone(),
            Self::Var(var) => ir::stored_leaf(var),
            Self::Tensor(tensor) => tensor.clone(),
            Self::Earlier(value) => known[value].clone(),
        }
    }
}

/// A `Var` that a function writes, with the value that it reads there and the one that it leaves.
pub(super) struct Write {
    pub(super) var: Var,
    pub(super) old: ValueId,
    pub(super) new: ValueId,
}

pub(super) struct Segment {
    pub(super) schedule: Schedule,
    /// The plan's arguments.
    sources: Vec<Source>,
    written: Vec<Var>,
    /// The values that it gives.
    outputs: Vec<ValueId>,
    /// How many nodes had been traced where it ends.
    end: usize,
}

/// A segment, and the elements that its last output had when the rest was traced.
#[derive(Clone)]
pub(super) struct Split {
    pub(super) segment: Arc<Segment>,
    /// `None` if they were too many to keep.
    outcome: Option<Arc<[u8]>>,
}

/// How far one call has come.
#[derive(Default)]
pub(super) struct Progress {
    pub(super) splits: Vec<Split>,
    /// The outputs of those.
    pub(super) known: HashMap<ValueId, Tensor>,
    /// The generation in which they found each `Var`, by its id.
    generations: HashMap<u64, u64>,
}

impl Segment {
    /// The segment after `splits` that gives `outputs`, and makes the `writes` of new values over what was read.
    pub(super) fn new(func: &Func, splits: &[Split], outputs: Vec<ValueId>, writes: &[Write]) -> Result<Self> {
        let earlier: Vec<_> = splits.iter().flat_map(|split| &split.segment.outputs).copied().collect();
        let nodes: Range<usize> = splits.last().map_or(0, |split| split.segment.end)..func.nodes.len();
        let results = outputs.iter().copied().chain(writes.iter().map(|write| write.new));
        let old_values: Vec<_> = writes.iter().map(|write| write.old).collect();
        let part = func.extract(&old_values, &earlier, &results.map(Operand::detached).collect::<Vec<_>>(), nodes);
        let source = |&value: &ValueId| Source::of_input(func, value).unwrap_or(Source::Earlier(value));
        let sources: Vec<_> = part.inputs[writes.len()..].iter().map(source).collect();
        let mut roles = vec![Role::Written; writes.len()];
        roles.extend(
            sources.iter().map(|source| if let Source::Var(_) = source { Role::Steady } else { Role::Argument }),
        );
        let written = writes.iter().map(|write| write.var.clone()).collect();
        Ok(Self { schedule: Schedule::new(&part.func, &roles)?, sources, written, outputs, end: func.nodes.len() })
    }

    /// Its outputs; `None`, with nothing changed, if another thread has got in between.
    pub(super) fn run(&self, arguments: &[&Tensor], progress: &Progress) -> Result<Option<Vec<Tensor>>> {
        self.run_and_note(arguments, progress, &mut |_, _| {})
    }

    fn run_and_note(
        &self,
        arguments: &[&Tensor],
        progress: &Progress,
        note: &mut dyn FnMut(&Var, u64),
    ) -> Result<Option<Vec<Tensor>>> {
        let mut held = SmallVec::<[(Tensor, u64); 8]>::new();
        for source in &self.sources {
            held.push(match source {
                &Source::Argument(place) => (arguments[place].detach(), 0),
                Source::Var(var) => {
                    let (value, generation) = ir::stored_generation(var);
                    note(var, generation);
                    (value, generation)
                }
                Source::Tensor(tensor) => (tensor.detach(), 0),
                Source::Earlier(value) => (progress.known[value].clone(), 0),
            });
        }
        for preparation in self.schedule.preparations() {
            let place = preparation.argument;
            let (value, generation) = &held[preparation.argument];
            let Source::Var(var) = &self.sources[place] else { return Ok(None) };
            if !self.schedule.takes(place, value) {
                return Ok(None);
            }
            let copy = ir::prepared(var, (value, *generation), preparation.part_of(value), preparation.layout)?;
            held.push((copy, 0));
        }
        let given: SmallVec<[&Tensor; 8]> = held.iter().map(|(tensor, _)| tensor).collect();
        if self.written.is_empty() {
            return self.schedule.run(&given, &mut []);
        }
        let written: SmallVec<[&Var; 32]> = self.written.iter().collect();
        let mut taken = Taken::of(&written);
        let has_changed = |(place, var): (usize, &&Var)| {
            progress.generations.get(&ir::var_id(var)).is_some_and(|&seen| seen != taken.generation(place))
        };
        if !progress.generations.is_empty() && written.iter().enumerate().any(has_changed) {
            return Ok(None);
        }
        self.schedule.run(&given, &mut taken.state)
    }

    pub(super) fn uses_state(&self) -> bool {
        !self.written.is_empty() || self.sources.iter().any(|source| matches!(source, Source::Var(_)))
    }
}

impl Split {
    /// Whether the rest of a function that was traced after `other` holds after this too.
    pub(super) fn has_outcome_of(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.segment, &other.segment) && self.outcome.is_some() && self.outcome == other.outcome
    }
}

impl Progress {
    /// Runs the next segment, which is not the last. It is false if another thread has got in between.
    pub(super) fn advance(&mut self, segment: &Arc<Segment>, arguments: &[&Tensor]) -> Result<bool> {
        let mut seen = Vec::new();
        let outputs =
            segment.run_and_note(arguments, self, &mut |var, generation| seen.push((ir::var_id(var), generation)))?;
        let Some(outputs) = outputs else { return Ok(false) };
        for (var, generation) in seen {
            self.generations.entry(var).or_insert(generation);
        }
        let observed = outputs.last().expect("a split has a value that it waits for");
        let outcome = if observed.numel() <= MOST_REMEMBERED {
            let on_host = ir::moved("compile", &observed.to_contiguous()?, gannet_core::Device::Cpu)?;
            Some(ir::array("compile", &on_host)?.as_bytes().into())
        } else {
            None
        };
        self.known.extend(segment.outputs.iter().copied().zip(outputs));
        self.splits.push(Split { segment: segment.clone(), outcome });
        Ok(true)
    }
}

/// Runs the segments of a function while it is being traced, except for those that the call has run already.
pub(super) struct Splitter {
    pub(super) arguments: Vec<Tensor>,
    pub(super) progress: RefCell<Progress>,
    /// How many splits the trace has reached.
    pub(super) reached: Cell<usize>,
    /// Why the function gets no plan, if the trace has shown that.
    pub(super) refusal: Cell<Option<&'static str>>,
}

impl Splitter {
    /// Forgets what the call has run beyond the point that the trace has reached.
    pub(super) fn drop_unreached_splits(&self) {
        let progress = &mut *self.progress.borrow_mut();
        for split in progress.splits.split_off(self.reached.get()) {
            for value in &split.segment.outputs {
                progress.known.remove(value);
            }
        }
    }
}

impl Observer for Splitter {
    fn observe(&self, func: &Func, value: ValueId, alive: &[ValueId]) -> Result<Tensor> {
        let is_here =
            |split: &Split| split.segment.end == func.nodes.len() && split.segment.outputs.last() == Some(&value);
        if !self.progress.borrow().splits.get(self.reached.get()).is_some_and(is_here) {
            self.drop_unreached_splits();
            let progress = &mut *self.progress.borrow_mut();
            let mut is_handed_on = vec![false; func.specs.len()];
            alive.iter().for_each(|&alive| is_handed_on[func.base_of(alive)] = true);
            let is_new = |&other: &ValueId| {
                let is_computed = matches!(func.producer(other).action, Action::Op(_));
                is_handed_on[other] && is_computed && other != value && !progress.known.contains_key(&other)
            };
            let outputs = (0..func.specs.len()).filter(is_new).chain([value]).collect();
            let segment = Arc::new(Segment::new(func, &progress.splits, outputs, &[])?);
            let has_run =
                progress.splits.len() < MOST_SPLITS && progress.advance(&segment, &crate::refs(&self.arguments))?;
            if !has_run {
                self.give_up("too many of its shapes or branches depend on values");
            }
            ensure!(has_run, Graph, "compile", "the function cannot be split here");
        }
        self.reached.update(|reached| reached + 1);
        Ok(self.progress.borrow().known[&value].clone())
    }

    fn give_up(&self, reason: &'static str) {
        self.refusal.set(Some(reason));
    }
}
