//! Plans that are more than kernels of the CPU, as stages: such a kernel, a routine, or a script for a GPU.
//!
//! Routines and scripts take and give tensors. Each is made by the stage that writes it, and let go after its last use.

#[cfg(feature = "any-gpu")]
use gannet_core::ir::gpu::Writes;
use gannet_core::{Device, Result};

#[cfg(feature = "any-gpu")]
use super::script::{Part, Scripted};
use super::{AFTER_RUN, Schedule, Step, Storage, Work};

pub(super) enum Task {
    /// The step at this position.
    Step(usize),
    #[cfg(feature = "any-gpu")]
    Script(Box<Scripted>),
}

pub(super) struct Stage {
    pub(super) task: Task,
    /// The passed buffers that it is the first to use, and the last.
    pub(super) begins: Vec<usize>,
    pub(super) ends: Vec<usize>,
}

impl Step {
    /// Where its outputs are.
    pub(super) fn device(&self) -> Device {
        self.outputs[0].spec.device
    }

    fn is_routine(&self) -> bool {
        matches!(self.work, Work::Routine(..))
    }

    fn is_scripted(&self) -> bool {
        self.device() != Device::Cpu && !self.is_routine()
    }
}

/// Gives routines their tensors, and orders the steps so that each GPU gets as few, long scripts as can be.
pub(super) fn order(schedule: &mut Schedule) {
    for step in schedule.steps.iter().filter(|step| step.is_routine()) {
        for value in step.inputs.iter().chain(&step.outputs) {
            if let storage @ Storage::Temporary = &mut schedule.buffers[value.buffer].storage {
                *storage = Storage::Passed;
            }
        }
    }
    if !schedule.steps.iter().any(Step::is_scripted) {
        return;
    }
    // The host acts in even rounds and scripts in odd ones; a step takes the first round in which it can run.
    let mut ready = vec![0usize; schedule.buffers.len()];
    let mut steps = Vec::new();
    let (mut epoch, mut first_round, mut last_round) = (0, 0, 0);
    for step in std::mem::take(&mut schedule.steps) {
        if step.epoch != epoch {
            epoch = step.epoch;
            first_round = last_round;
        }
        let earliest = step.inputs.iter().map(|input| ready[input.buffer]).fold(first_round, usize::max);
        let is_for_scripts = earliest % 2 == 1;
        let round = if is_for_scripts == step.is_scripted() { earliest } else { earliest + 1 };
        step.outputs.iter().for_each(|output| ready[output.buffer] = round);
        last_round = last_round.max(round);
        steps.push((round, step));
    }
    gannet_base::sort_by_number(&mut steps, |&(round, _)| round as u64);
    schedule.steps = steps.into_iter().map(|(_, step)| step).collect();
}

/// Divides the steps into stages, unless all are kernels of the CPU. A temporary on a GPU that one script does not hold
/// from first to last is passed as a tensor.
pub(super) fn divide(schedule: &mut Schedule) -> Result<()> {
    if !schedule.steps.iter().any(|step| step.is_routine() || step.is_scripted()) {
        return Ok(());
    }
    let together = |a: &Step, b: &Step| a.is_scripted() && b.is_scripted() && a.device() == b.device();
    let mut spans = vec![None; schedule.buffers.len()];
    let mut from_routine = vec![false; schedule.buffers.len()];
    for (stage, steps) in schedule.steps.chunk_by(together).enumerate() {
        for value in steps.iter().flat_map(|step| step.inputs.iter().chain(&step.outputs)) {
            spans[value.buffer].get_or_insert((stage, stage)).1 = stage;
        }
        steps[0].outputs.iter().for_each(|output| from_routine[output.buffer] |= steps[0].is_routine());
    }
    for (buffer, span) in schedule.buffers.iter_mut().zip(&spans) {
        let is_shared = span.is_some_and(|(first, last)| first != last);
        if matches!(buffer.storage, Storage::Temporary) && buffer.spec.device != Device::Cpu && is_shared {
            buffer.storage = Storage::Passed;
        }
    }

    schedule.from_routine = from_routine;
    let (mut stages, mut position) = (Vec::new(), 0);
    for steps in schedule.steps.chunk_by(together) {
        let task = match steps[0].is_scripted() {
            #[cfg(feature = "any-gpu")]
            true => Task::Script(Box::new(Scripted::new(schedule, Part::Steps(position..position + steps.len()))?)),
            _ => Task::Step(position),
        };
        stages.push(Stage { task, begins: Vec::new(), ends: Vec::new() });
        position += steps.len();
    }
    let readers = schedule.readers();
    let last_stage = stages.len() - 1;
    for (buffer, span) in spans.into_iter().enumerate() {
        if !matches!(schedule.buffers[buffer].storage, Storage::Passed) {
            continue;
        }
        let (first, last) = span.unwrap_or((last_stage, last_stage));
        if !schedule.from_routine[buffer] {
            stages[first].begins.push(buffer);
        }
        if readers[buffer].is_none_or(|(_, reader)| reader != AFTER_RUN) {
            stages[last].ends.push(buffer);
        }
    }
    #[cfg(feature = "any-gpu")]
    for device in schedule.undoing_gpus() {
        let undo = Scripted::new(schedule, Part::Undo(device, AFTER_RUN, Writes::IfFailed))?;
        stages.push(Stage { task: Task::Script(Box::new(undo)), begins: Vec::new(), ends: Vec::new() });
    }
    schedule.stages = stages;
    Ok(())
}

impl Schedule {
    /// The most that passed tensors, scripts and inner plans take at one time.
    pub(super) fn peak_of_stages(&self) -> usize {
        let bytes = |buffer: usize| self.buffers[buffer].bytes();
        let (mut held, mut peak) = (0usize, 0);
        for stage in &self.stages {
            held = stage.begins.iter().fold(held, |held, &buffer| held.saturating_add(bytes(buffer)));
            let working = match &stage.task {
                &Task::Step(position) => {
                    let step = &self.steps[position];
                    let made = step.outputs.iter().filter(|_| step.is_routine());
                    held = made.fold(held, |held, output| held.saturating_add(bytes(output.buffer)));
                    step.inner_plans().iter().map(|plan| plan.peak_memory()).max().unwrap_or(0)
                }
                #[cfg(feature = "any-gpu")]
                Task::Script(script) => script.scratch_bytes(),
            };
            peak = peak.max(held.saturating_add(working));
            held = stage.ends.iter().fold(held, |held, &buffer| held.saturating_sub(bytes(buffer)));
        }
        peak
    }
}
