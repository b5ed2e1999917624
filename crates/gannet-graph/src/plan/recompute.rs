//! A cheap function of one large value is computed again where it is needed, if that value is kept until then anyway.
//!
//! So the input of an activation after a norm, and the `silu` of a gate, are neither written nor kept for a backward pass.

use gannet_core::Device;
use gannet_core::ir::Effects;

use super::fuse::map_of;
use super::{Home, Schedule, Step, Value, Work};

/// Smaller values cost little to keep.
const LARGE_BYTES: usize = 256 << 10;
/// That of a `silu`, or of a few steps of arithmetic.
const HIGHEST_COST: usize = 8;
/// How often a value may be computed again.
const MOST_COPIES: usize = 2;

pub(super) fn run(schedule: &mut Schedule) {
    let chosen = choose(schedule);
    let mut originals: Vec<Option<Step>> = schedule.buffers.iter().map(|_| None).collect();
    // The copies that the current run of elementwise steps has made.
    let mut fresh = Vec::<(usize, usize)>::new();
    for mut step in std::mem::take(&mut schedule.steps) {
        if map_of(&step).is_none() {
            fresh.clear();
        }
        for input in &mut step.inputs {
            let Some(original) = &originals[input.buffer] else { continue };
            if !fresh.iter().any(|copy| copy.0 == input.buffer) {
                let output = schedule.add_buffer(Home::Temporary, original.outputs[0].spec);
                schedule.steps.push(repeated(original, output));
                fresh.push((input.buffer, output.buffer));
            }
            input.buffer = fresh.iter().find(|copy| copy.0 == input.buffer).map_or(input.buffer, |copy| copy.1);
        }
        let output = step.outputs[0];
        if chosen[output.buffer] {
            originals[output.buffer] = Some(repeated(&step, output));
            fresh.push((output.buffer, output.buffer));
        }
        schedule.steps.push(step);
    }
}

fn repeated(step: &Step, output: Value) -> Step {
    let Work::Op(op) = &step.work else { unreachable!("only elementwise ops are chosen") };
    Step { work: Work::Op(op.clone()), inputs: step.inputs.clone(), outputs: vec![output], epoch: step.epoch }
}

/// Whether each buffer is to be computed again.
fn choose(schedule: &Schedule) -> Vec<bool> {
    let (readers, steps) = (schedule.readers(), &schedule.steps);
    // For each buffer, the run of elementwise steps that last used it, and how many later ones than its own have.
    let (mut uses, mut run) = (vec![(0, 0usize); schedule.buffers.len()], 0);
    for step in steps {
        let is_elementwise = map_of(step).is_some();
        run += usize::from(!is_elementwise);
        for input in &step.inputs {
            let (last, copies) = &mut uses[input.buffer];
            let more = if is_elementwise { usize::from(*last != run) } else { usize::MAX };
            (*last, *copies) = (run, copies.saturating_add(more));
        }
        step.outputs.iter().for_each(|output| uses[output.buffer].0 = run);
    }
    let mut chosen = vec![false; schedule.buffers.len()];
    for step in steps.iter().filter(|step| step.device() == Device::Cpu && step.effects() == Effects::None) {
        let (Some(map), output) = (map_of(step), step.outputs[0].buffer) else { continue };
        let Some((_, last)) = readers[output].filter(|&(_, last)| last != usize::MAX) else { continue };
        let bytes = schedule.buffers[output].bytes();
        let large: Vec<_> =
            step.inputs.iter().map(|x| x.buffer).filter(|&x| 16 * schedule.buffers[x].bytes() > bytes).collect();
        let is_kept = |input: usize| !chosen[input] && readers[input].is_some_and(|(_, until)| until >= last);
        chosen[output] = bytes >= LARGE_BYTES
            && (1..=MOST_COPIES).contains(&uses[output].1)
            && map.formula.program().cost() <= HIGHEST_COST
            && steps[last].epoch == step.epoch
            && matches!(large[..], [input] if is_kept(input) && schedule.buffers[input].bytes() <= bytes);
    }
    chosen
}
