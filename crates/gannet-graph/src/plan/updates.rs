//! New values go into their `Var`s, and a run that fails leaves those as they were.
//!
//! So a step writes in place only if no later one can fail, or if what it replaces is first set aside to be put back.
//! Any other new value is copied in at the end.
//!
//! A GPU's kernels run on after one has failed. There a write to a `Var` looks for a failure first, and so does the
//! step that puts back what was set aside. A `Var` that cannot be written so is replaced, once the run has waited for
//! the GPU.

use std::cell::OnceCell;

use gannet_base::sort_by_number;
use gannet_core::Device;
use gannet_core::ir::{Effects, Spec};

use super::results::own_tensor;
use super::{OWN_EPOCH, Schedule, Step, Storage, Value, Work, gpus_of, kernel_of};

/// The buffer and the place of each of a step's inputs, sorted by buffer.
pub(super) struct Reads(Vec<(usize, usize)>);

pub(super) fn run(schedule: &mut Schedule) {
    if schedule.updates.is_empty() {
        return;
    }
    let targets = buffers_to_overwrite(schedule);
    let takes_back = schedule.writes_vars;
    if takes_back || schedule.buffers.iter().all(|buffer| buffer.spec.device == Device::Cpu) {
        postpone_writes(schedule);
    }
    let (producers, readers) = (schedule.producers(), schedule.readers());
    let mut ports = vec![0; schedule.buffers.len()];
    for (port, output) in schedule.steps.iter().flat_map(|step| step.outputs.iter().enumerate()) {
        ports[output.buffer] = port;
    }
    let reads: Vec<_> = schedule.steps.iter().map(|_| OnceCell::new()).collect();
    let last_fallible = schedule.steps.iter().rposition(can_fail).filter(|_| takes_back);
    let mut undone = Vec::new();
    for (place, target) in targets.into_iter().enumerate() {
        let Some(target) = target else { continue };
        let old = Value { buffer: target, spec: schedule.buffers[target].spec };
        let new = schedule.updates[place];
        let writer = producers[new.buffer].filter(|&position| {
            let (step, buffer) = (&schedule.steps[position], &schedule.buffers[new.buffer]);
            let is_free = match readers[target] {
                Some((_, last)) if last >= position => {
                    last == position
                        && step.can_overwrite(reads[position].get_or_init(|| step.reads()), ports[new.buffer], target)
                }
                _ => true,
            };
            let same_layout = new.spec == old.spec && buffer.bytes() == schedule.buffers[target].bytes();
            // A kernel refuses its operands before it writes, but a group finds a zero divisor as it goes.
            let is_last = last_fallible
                .is_none_or(|last| position > last || (position == last && is_all_or_nothing(step, target)));
            matches!(buffer.storage, Storage::Temporary) && same_layout && is_free && (is_last || can_undo(step, old))
        });
        if let Some(position) = writer {
            schedule.buffers[new.buffer].storage = Storage::Alias(target);
            if last_fallible.is_some_and(|last| position < last) {
                undone.push(position);
            }
        } else if new != old {
            schedule.steps.push(Step::copy(new, old, OWN_EPOCH));
        }
        schedule.updates[place] = old;
    }
    set_aside(schedule, undone);
}

/// For each written input its buffer, unless the new value cannot go there and replaces the tensor instead.
fn buffers_to_overwrite(schedule: &mut Schedule) -> Vec<Option<usize>> {
    let are_vars = schedule.writes_vars;
    let checking = gpus_of(schedule.steps.iter().filter(|step| are_vars && fails_late(step)).map(Step::device));
    // A routine may keep its inputs, or give them back as its outputs.
    let mut is_routine_input = vec![false; schedule.buffers.len()];
    let routines = schedule.steps.iter().filter(|step| matches!(step.work, Work::Routine(..)));
    routines.flat_map(|step| &step.inputs).for_each(|input| is_routine_input[input.buffer] = true);
    let mut targets = vec![None; schedule.updates.len()];
    for (target, is_routine_input) in is_routine_input.into_iter().enumerate() {
        let Storage::Written(place) = schedule.buffers[target].storage else { continue };
        let old = schedule.buffers[target].spec;
        let new = schedule.updates[place];
        let is_alike = (old.dtype, old.device, old.shape()) == (new.spec.dtype, new.spec.device, new.spec.shape());
        // A weight that was loaded transposed becomes row-major once, as in eager code, and is not turned round at each
        // step.
        let is_repacked = are_vars && !old.layout.is_contiguous() && schedule.is_whole_in_order(&new);
        let sees_all_failures = checking.iter().all(|&device| device == old.device);
        if !is_alike || !old.layout.is_dense() || is_routine_input || is_repacked || !sees_all_failures {
            if are_vars {
                schedule.awaited = gpus_of(schedule.awaited.iter().chain(&checking).copied().chain([old.device]));
            }
            schedule.updates[place] = own_tensor(schedule, new);
            continue;
        }
        targets[place] = Some(target);
        if matches!(schedule.buffers[new.buffer].storage, Storage::Written(_))
            && new != (Value { buffer: target, spec: old })
        {
            schedule.updates[place] = schedule.add_copy(new, old);
        }
    }
    targets
}

/// Whether it can leave a failure on a GPU, for a later read to report.
fn fails_late(step: &Step) -> bool {
    let follows_a_failure = matches!(&step.work, Work::Op(op) if !kernel_of(op).fails_alone_on_gpu());
    step.device() != Device::Cpu && step.effects() >= Effects::CanFail && !follows_a_failure
}

fn can_fail(step: &Step) -> bool {
    let is_on_host = step.device() == Device::Cpu;
    matches!(step.work, Work::Routine(..)) || (is_on_host && step.effects() > Effects::None) || fails_late(step)
}

/// Whether `step` has not touched `target` if it fails.
fn is_all_or_nothing(step: &Step, target: usize) -> bool {
    !can_fail(step) || step.inputs.first().is_some_and(|&first| first.buffer == target && can_undo(step, first))
}

fn can_undo(step: &Step, old: Value) -> bool {
    matches!(&step.work, Work::Op(op) if step.inputs[0] == old && kernel_of(op).overwritten().is_some())
}

/// Moves to the end each step that makes a new value and leads to nothing that can fail, with all that it leads to.
fn postpone_writes(schedule: &mut Schedule) {
    let (mut is_update, mut is_needed) = (vec![false; schedule.buffers.len()], vec![false; schedule.buffers.len()]);
    schedule.updates.iter().for_each(|update| is_update[update.buffer] = true);
    let mut must_stay = vec![false; schedule.steps.len()];
    for (step, must_stay) in schedule.steps.iter().zip(&mut must_stay).rev() {
        *must_stay = can_fail(step) || step.outputs.iter().any(|output| is_needed[output.buffer]);
        step.inputs.iter().for_each(|input| is_needed[input.buffer] |= *must_stay);
    }
    let mut is_late = vec![false; schedule.buffers.len()];
    let mut late = Vec::new();
    for (step, must_stay) in std::mem::take(&mut schedule.steps).into_iter().zip(must_stay) {
        let writes = step.outputs.iter().any(|output| is_update[output.buffer]);
        if !must_stay && (writes || step.inputs.iter().any(|input| is_late[input.buffer])) {
            step.outputs.iter().for_each(|output| is_late[output.buffer] = true);
            late.push(step);
        } else {
            schedule.steps.push(step);
        }
    }
    schedule.steps.extend(late);
}

/// Puts before each of the steps at `positions` one that saves what it will overwrite.
fn set_aside(schedule: &mut Schedule, mut positions: Vec<usize>) {
    sort_by_number(&mut positions, |&position| position as u64);
    let mut positions = positions.into_iter().peekable();
    for (position, step) in std::mem::take(&mut schedule.steps).into_iter().enumerate() {
        if positions.next_if_eq(&position).is_some()
            && let Work::Op(op) = &step.work
        {
            let (source, others) = step.inputs.split_last().expect("it has inputs");
            let saved =
                schedule.add_buffer(Storage::Temporary, Spec { layout: source.spec.layout.packed(), ..source.spec });
            let reader = kernel_of(op).overwritten().expect("it can be undone");
            schedule.steps.push(Step { work: Work::Op(reader), inputs: others.to_vec(), outputs: vec![saved], ..step });
            let undo = Step {
                work: Work::Op(op.clone()),
                inputs: [others, &[saved]].concat(),
                outputs: vec![others[0]],
                ..step
            };
            // That runs in a script of its own.
            for input in undo.inputs.iter().filter(|input| input.spec.device != Device::Cpu) {
                if let storage @ Storage::Temporary = &mut schedule.buffers[input.buffer].storage {
                    *storage = Storage::Passed;
                }
            }
            schedule.undo.push((schedule.steps.len(), undo));
        }
        schedule.steps.push(step);
    }
}

impl Step {
    pub(super) fn reads(&self) -> Reads {
        let mut reads: Vec<_> = self.inputs.iter().enumerate().map(|(index, input)| (input.buffer, index)).collect();
        sort_by_number(&mut reads, |read| read.0 as u64);
        Reads(reads)
    }

    /// Whether the output at `port` may lie in `buffer`, given this step's `reads`.
    pub(super) fn can_overwrite(&self, Reads(reads): &Reads, port: usize, buffer: usize) -> bool {
        let output = &self.outputs[port].spec;
        let in_order = |input: &Spec| {
            let (a, b) = (&input.layout, &output.layout);
            input.dtype == output.dtype && a.is_contiguous() && (a.offset(), a.numel()) == (0, b.numel())
        };
        let from_buffer = &reads[reads.partition_point(|read| read.0 < buffer)..];
        from_buffer.iter().take_while(|read| read.0 == buffer).all(|&(_, index)| {
            let input = &self.inputs[index].spec;
            match &self.work {
                Work::Op(op) => input == output && kernel_of(op).can_overwrite(port, index),
                Work::Fused(group) => in_order(input) && group.rotations.iter().all(|rotated| rotated.0 != index),
                Work::Epilogue { arity, .. } => port > 0 && index >= *arity && in_order(input),
                Work::Reduce { .. } => port + 1 < self.outputs.len() && in_order(input),
                Work::Copy | Work::Routine(..) => false,
            }
        })
    }
}
