//! A cheap function of one large value is computed again where it is needed, if that value is kept until then anyway.
//!
//! So an activation after a norm, and the `silu` of a gate, are neither written nor kept for a backward pass.

use std::collections::HashMap;

use gannet_core::Device;
use gannet_core::ir::Effects;

use super::fuse::map_of;
use super::{AFTER_RUN, Schedule, Step, Storage, Value, Work};

/// Smaller values cost little to keep.
const LARGE_BYTES: usize = 256 << 10;
/// That of a `silu`, or of a few steps of arithmetic.
const HIGHEST_COST: usize = 8;
/// A norm and its activation.
const LONGEST_RECIPE: usize = 2;
/// An input counts as small, like a gain or a bias, if the value is at least this many times its size.
const SMALL_INPUT_RATIO: usize = 16;
/// How often a value may be computed again.
const MOST_COPIES: usize = 2;

pub(super) fn run(schedule: &mut Schedule) {
    let recipes = choose(schedule);
    // For each buffer, the copy of it that the current run of elementwise steps has made.
    let mut copies = HashMap::new();
    for mut step in std::mem::take(&mut schedule.steps) {
        if map_of(&step).is_none() {
            copies.clear();
        }
        for input in step.inputs.iter_mut().filter(|input| !recipes[input.buffer].is_empty()) {
            input.buffer = *copies.entry(input.buffer).or_insert_with(|| repeat(schedule, &recipes[input.buffer]));
        }
        for output in step.outputs.iter().filter(|output| !recipes[output.buffer].is_empty()) {
            copies.insert(output.buffer, output.buffer);
        }
        schedule.steps.push(step);
    }
}

/// Appends the steps of `recipe`, each of which reads the one before, and returns the last one's buffer.
fn repeat(schedule: &mut Schedule, recipe: &[Step]) -> usize {
    let (mut original, mut copy) = (usize::MAX, usize::MAX);
    for step in recipe {
        let mut again = repeated(step, schedule.add_buffer(Storage::Temporary, step.outputs[0].spec));
        again.inputs.iter_mut().filter(|input| input.buffer == original).for_each(|input| input.buffer = copy);
        (original, copy) = (step.outputs[0].buffer, again.outputs[0].buffer);
        schedule.steps.push(again);
    }
    copy
}

fn repeated(step: &Step, output: Value) -> Step {
    let Work::Op(op) = &step.work else { unreachable!("only elementwise ops are chosen") };
    Step { work: Work::Op(op.clone()), inputs: step.inputs.clone(), outputs: vec![output], epoch: step.epoch }
}

/// For each buffer, how many runs of elementwise steps read it after its own; `usize::MAX` if any other step does.
fn copies_needed(schedule: &Schedule) -> Vec<usize> {
    let mut copies = vec![0usize; schedule.buffers.len()];
    let mut last_run = vec![0; schedule.buffers.len()];
    let mut run = 0;
    for step in &schedule.steps {
        let is_elementwise = map_of(step).is_some();
        if !is_elementwise {
            run += 1;
        }
        for &Value { buffer, .. } in &step.inputs {
            if !is_elementwise {
                copies[buffer] = usize::MAX;
            } else if last_run[buffer] != run {
                copies[buffer] = copies[buffer].saturating_add(1);
            }
            last_run[buffer] = run;
        }
        step.outputs.iter().for_each(|output| last_run[output.buffer] = run);
    }
    copies
}

/// For each buffer, the steps that compute it again; none if it is kept.
fn choose(schedule: &Schedule) -> Vec<Vec<Step>> {
    let readers = schedule.readers();
    let steps = &schedule.steps;
    let copies = copies_needed(schedule);
    let producers = schedule.producers();
    let mut recipes = readers.iter().map(|_| Vec::new()).collect::<Vec<_>>();
    for step in steps {
        let output = step.outputs[0].buffer;
        let Some((_, last)) = readers[output].filter(|&(_, last)| last != AFTER_RUN) else { continue };
        let bytes = schedule.buffers[output].bytes();
        if bytes < LARGE_BYTES || !(1..=MOST_COPIES).contains(&copies[output]) {
            continue;
        }
        let mut recipe = Vec::new();
        let mut next = Some(step);
        while let Some(step) = next.filter(|step| step.device() == Device::Cpu && step.effects() == Effects::None) {
            let Some(map) = map_of(step).filter(|_| step.epoch == steps[last].epoch) else { break };
            let is_large = |&buffer: &usize| SMALL_INPUT_RATIO * schedule.buffers[buffer].bytes() > bytes;
            let large: Vec<_> = step.inputs.iter().map(|input| input.buffer).filter(is_large).collect();
            let &[source] = &large[..] else { break };
            let is_cheap = map.formula.program().cost() <= HIGHEST_COST && recipe.len() < LONGEST_RECIPE;
            if !is_cheap || !recipes[source].is_empty() || schedule.buffers[source].bytes() > bytes {
                break;
            }
            recipe.insert(0, repeated(step, step.outputs[0]));
            if readers[source].is_some_and(|(_, until)| until >= last) {
                recipes[output] = recipe;
                break;
            }
            next = producers[source].map(|producer| &steps[producer]);
        }
    }
    recipes
}
