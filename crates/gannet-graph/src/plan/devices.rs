//! Devices: steps are ordered so that each GPU gets as few, long scripts as the transfers between them allow.

use gannet_core::Device;

use super::{Home, Schedule, Step, Work};

impl Step {
    /// Where its outputs are.
    pub(super) fn device(&self) -> Device {
        self.outputs[0].spec.device
    }

    /// Whether it takes and gives whole tensors: a transfer, or a user's kernel on a GPU.
    pub(super) fn is_on_tensors(&self) -> bool {
        match &self.work {
            Work::Op(op) => op.destination().is_some(),
            work => matches!(work, Work::User(_)) && self.device() != Device::Cpu,
        }
    }

    /// Whether it is part of a script.
    pub(super) fn is_scripted(&self) -> bool {
        self.device() != Device::Cpu && !self.is_on_tensors()
    }
}

pub(super) fn run(schedule: &mut Schedule) {
    if schedule.buffers.iter().all(|buffer| buffer.spec.device == Device::Cpu) {
        return;
    }
    // The host acts in even rounds and scripts in odd ones; a step takes the first round in which it can run.
    let (mut ready, mut steps) = (vec![0usize; schedule.buffers.len()], Vec::new());
    for step in std::mem::take(&mut schedule.steps) {
        let earliest = step.inputs.iter().map(|input| ready[input.buffer]).max().unwrap_or(0);
        let round = earliest + usize::from((earliest % 2 == 1) != step.is_scripted());
        step.outputs.iter().for_each(|output| ready[output.buffer] = round);
        for value in step.inputs.iter().chain(&step.outputs).filter(|_| step.is_on_tensors()) {
            if let home @ Home::Temporary = &mut schedule.buffers[value.buffer].home {
                *home = Home::Fresh;
            }
        }
        steps.push((round, step));
    }
    steps.sort_by_key(|&(round, _)| round);
    schedule.steps = steps.into_iter().map(|(_, step)| step).collect();
}
