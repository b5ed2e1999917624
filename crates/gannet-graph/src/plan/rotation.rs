//! A fused group reads what a `roll` would have copied for it from where it lies.

use gannet_core::ops::Roll;

use super::{Schedule, Work};

pub(super) fn run(schedule: &mut Schedule) {
    let (producers, readers) = (schedule.producers(), schedule.readers());
    let mut absorbed = vec![false; schedule.steps.len()];
    for position in 0..schedule.steps.len() {
        let (earlier, rest) = schedule.steps.split_at_mut(position);
        let step = &mut rest[0];
        let Work::Fused(group) = &mut step.work else { continue };
        let buffers: Vec<_> = step.inputs.iter().map(|input| input.buffer).collect();
        for (index, input) in step.inputs.iter_mut().enumerate() {
            let Some(producer) = producers[input.buffer] else { continue };
            let Work::Op(op) = &earlier[producer].work else { continue };
            let Some(roll) = op.downcast::<Roll>() else { continue };
            let source = earlier[producer].inputs[0];
            let layout = &input.spec.layout;
            let is_whole = layout.is_contiguous() && [layout.numel(), source.spec.layout.numel()] == [group.len; 2];
            let is_only_use = readers[input.buffer] == Some((position, position))
                && buffers.iter().filter(|&&other| other == input.buffer).count() == 1;
            if is_whole && is_only_use && earlier[producer].epoch == step.epoch {
                group.rotations.push((index, roll.rotation(&source.spec.layout)));
                group.names.insert(0, "roll");
                *input = source;
                absorbed[producer] = true;
            }
        }
    }
    let mut absorbed = absorbed.into_iter();
    schedule.steps.retain(|_| absorbed.next() == Some(false));
}
