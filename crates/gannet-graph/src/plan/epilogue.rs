//! Epilogues: a fused group runs on each block of a product or convolution while that block is in cache, or on
//! a GPU in registers.

use gannet_core::ir::Effects;
use gannet_kernels::map::Builder;

use super::{Group, Schedule, Step, Work, kernel_of};

pub(super) fn run(schedule: &mut Schedule) {
    let mut producers = schedule.producers();
    let mut first_read: Vec<_> = schedule.readers().iter().map(|readers| readers.map(|(first, _)| first)).collect();
    let mut steps: Vec<_> = std::mem::take(&mut schedule.steps).into_iter().map(Some).collect();
    for position in 0..steps.len() {
        let Some(Step { work: Work::Fused(_), inputs, epoch, .. }) = &steps[position] else { continue };
        let latest = inputs.iter().filter_map(|input| producers[input.buffer]).max();
        let candidate = |(index, input): (usize, &super::Value)| {
            let producer = producers[input.buffer]?;
            let Some(Step { work: Work::Op(op), .. }) = steps[producer].as_ref().filter(|head| head.epoch == *epoch)
            else {
                return None;
            };
            // A group that can fail must do so under its own name.
            let cannot_fail = steps[position].as_ref().is_some_and(|tail| tail.effects() == Effects::None);
            let read_once = inputs.iter().filter(|other| other.buffer == input.buffer).count() == 1;
            // The group moves up to the op if its other inputs are ready, else the op moves down if nothing needs it
            // sooner.
            let place = if Some(producer) == latest {
                producer
            } else {
                first_read[input.buffer].filter(|&first| first == position)?
            };
            (kernel_of(op).has_epilogue() && read_once && cannot_fail && schedule.is_whole_in_order(input))
                .then_some((producer, index, place))
        };
        let Some((producer, index, place)) = inputs.iter().enumerate().filter_map(candidate).max() else { continue };
        let joined =
            steps[producer].take().zip(steps[position].take()).and_then(|(head, tail)| join(head, tail, index));
        let joined = joined.expect("they are an op and a group");
        joined.outputs.iter().for_each(|output| producers[output.buffer] = Some(place));
        joined.inputs.iter().for_each(|input| first_read[input.buffer] = first_read[input.buffer].min(Some(place)));
        steps[place] = Some(joined);
    }
    schedule.steps = steps.into_iter().flatten().collect();
}

/// One step of `head` and the group `tail`, whose input at `index` is the output of `head`.
fn join(head: Step, mut tail: Step, index: usize) -> Option<Step> {
    let (Work::Op(op), Work::Fused(group)) = (head.work, tail.work) else { return None };
    let builder = Builder::default();
    let last = tail.inputs.len() - 1;
    let renumbered =
        |input: usize| builder.input(if input == index { last } else { input - usize::from(input > index) });
    let values = builder.inline(&group.program, renumbered, |parameter| builder.parameter(parameter));
    let program = builder.finish(&group.program.outputs().iter().map(|&output| values[output]).collect::<Vec<_>>());
    tail.inputs.remove(index);
    Some(Step {
        work: Work::Epilogue { op, arity: head.inputs.len(), group: Group { program, ..group } },
        inputs: [head.inputs, tail.inputs].concat(),
        outputs: [head.outputs, tail.outputs].concat(),
        epoch: head.epoch,
    })
}
