//! A cheap function of one large value is computed again where it is needed, if that value is kept until then anyway.
//!
//! So an activation after a norm, and the `silu` of a gate, are neither written nor kept for a backward pass.

use gannet_core::Device;
use gannet_core::ir::Effects;

use super::fuse::map_of;
use super::{Schedule, Step, Storage, Value, Work};

/// Smaller values cost little to keep.
const LARGE_BYTES: usize = 256 << 10;
/// That of a `silu`, or of a few steps of arithmetic.
const HIGHEST_COST: usize = 8;
/// A norm and its activation.
const LONGEST_RECIPE: usize = 2;
/// How often a value may be computed again.
const MOST_COPIES: usize = 2;

pub(super) fn run(schedule: &mut Schedule) {
    let recipes = choose(schedule);
    // The copies that the current run of elementwise steps has made.
    let mut fresh = Vec::<(usize, usize)>::new();
    for mut step in std::mem::take(&mut schedule.steps) {
        if map_of(&step).is_none() {
            fresh.clear();
        }
        for input in step.inputs.iter_mut().filter(|input| !recipes[input.buffer].is_empty()) {
            if !fresh.iter().any(|copy| copy.0 == input.buffer) {
                fresh.push((input.buffer, repeat(schedule, &recipes[input.buffer])));
            }
            input.buffer = fresh.iter().find(|copy| copy.0 == input.buffer).map_or(input.buffer, |copy| copy.1);
        }
        fresh.extend(
            step.outputs.iter().filter(|own| !recipes[own.buffer].is_empty()).map(|own| (own.buffer, own.buffer)),
        );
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

/// For each buffer, the steps that compute it again; none if it is kept.
fn choose(schedule: &Schedule) -> Vec<Vec<Step>> {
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
    let (producers, mut recipes) = (schedule.producers(), readers.iter().map(|_| Vec::new()).collect::<Vec<_>>());
    for step in steps {
        let output = step.outputs[0].buffer;
        let Some((_, last)) = readers[output].filter(|&(_, last)| last != usize::MAX) else { continue };
        let bytes = schedule.buffers[output].bytes();
        if bytes < LARGE_BYTES || !(1..=MOST_COPIES).contains(&uses[output].1) {
            continue;
        }
        let (mut recipe, mut next) = (Vec::new(), Some(step));
        while let Some(step) = next.filter(|step| step.device() == Device::Cpu && step.effects() == Effects::None) {
            let Some(map) = map_of(step).filter(|_| step.epoch == steps[last].epoch) else { break };
            let is_large = |&buffer: &usize| 16 * schedule.buffers[buffer].bytes() > bytes;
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
