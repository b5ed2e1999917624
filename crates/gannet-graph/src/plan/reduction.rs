//! Reduction fusion: a fused group folds a value as it computes it.

use gannet_core::ops::Reduction;
use gannet_kernels::Layout;
use gannet_kernels::map::{Builder, WIDEST_REDUCED_ROW};

use super::{Group, Schedule, Step, Work};

pub(super) fn run(schedule: &mut Schedule) {
    let (producers, readers) = (schedule.producers(), schedule.readers());
    let mut steps: Vec<_> = std::mem::take(&mut schedule.steps).into_iter().map(Some).collect();
    for position in 0..steps.len() {
        let Some(Step { work: Work::Op(op), inputs, outputs, .. }) = &steps[position] else { continue };
        let Some(&Reduction { fold, axes, .. }) = op.downcast() else { continue };
        let (input, folded) = (inputs[0], outputs[0]);
        let whole = input.spec.layout.is_dense()
            && input.spec.layout.numel() == schedule.buffers[input.buffer].spec.layout.numel();
        let (Some(shape), Some(producer), true) = (one_run(&input.spec.layout, axes), producers[input.buffer], whole)
        else {
            continue;
        };
        let fits = |step: &mut Step| matches!(&step.work, Work::Fused(group) if group.compute == input.spec.dtype);
        let Some(Step { work: Work::Fused(group), inputs, mut outputs, epoch }) = steps[producer].take_if(fits) else {
            continue;
        };

        let builder = Builder::default();
        let values =
            builder.inline(&group.program, |input| builder.input(input), |parameter| builder.parameter(parameter));
        let mut stored: Vec<_> = group.program.outputs().iter().map(|&output| values[output]).collect();
        let port = outputs.iter().position(|output| output.buffer == input.buffer).expect("the group produces it");
        stored.push(stored[port]);
        if readers[input.buffer] == Some((position, position)) {
            stored.remove(port);
            outputs.remove(port);
        }
        outputs.push(folded);
        let group = Group { program: builder.finish(&stored), ..group };
        (steps[producer], steps[position]) =
            (Some(Step { work: Work::Reduce { group, fold, shape }, inputs, outputs, epoch }), None);
    }
    schedule.steps = steps.into_iter().flatten().collect();
}

/// A dense layout in memory order as `[outer, len, inner]`, if the folded axes are just the middle one.
fn one_run(layout: &Layout, axes: u8) -> Option<[usize; 3]> {
    let (mut shape, mut part) = ([1; 3], 0);
    for axis in layout.memory_order().into_iter().filter(|&axis| layout.shape()[axis] != 1) {
        part = match (part, axes >> axis & 1 == 1) {
            (2, true) => return None,
            (_, true) => 1,
            (0, false) => 0,
            (_, false) => 2,
        };
        shape[part] *= layout.shape()[axis];
    }
    (layout.numel() > 0 && shape[2] <= WIDEST_REDUCED_ROW).then_some(shape)
}
