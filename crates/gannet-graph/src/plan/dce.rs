//! Dead code: a step that nothing depends on, or that has no elements to write, is dropped unless it has effects.

use gannet_core::ir::Effects;

use super::{Schedule, Work};

pub(super) fn run(schedule: &mut Schedule) {
    let mut live = vec![false; schedule.buffers.len()];
    schedule.results.iter().chain(&schedule.updates).for_each(|value| live[value.buffer] = true);
    schedule.steps.reverse();
    schedule.steps.retain(|step| {
        let mut filled = step.outputs.iter().filter(|output| output.spec.layout.numel() > 0).peekable();
        // As in eager code, no kernel is run for outputs that are all empty.
        let would_run = filled.peek().is_some() || matches!(step.work, Work::Routine(..));
        let needed = would_run && (step.effects() >= Effects::CanFail || filled.any(|output| live[output.buffer]));
        step.inputs.iter().for_each(|input| live[input.buffer] |= needed);
        needed
    });
    schedule.steps.reverse();
}
