//! Placement: an op whose outputs are only joined into one tensor writes them there itself.

use gannet_core::ir::Spec;
use gannet_core::ops::Assemble;
use gannet_kernels::Layout;

use super::{Schedule, Step, Value, Work, kernel_of};

pub(super) fn run(schedule: &mut Schedule) {
    let (producers, readers) = (schedule.producers(), schedule.readers());
    let mut absorbed = vec![false; schedule.steps.len()];
    for (position, absorbed) in absorbed.iter_mut().enumerate() {
        let join = &schedule.steps[position];
        let Some(producer) = join.inputs.first().and_then(|part| producers[part.buffer]) else { continue };
        let only_joined = |output: &Value| readers[output.buffer] == Some((position, position));
        if let Some(outputs) = placed(&schedule.steps[producer], join, only_joined) {
            (schedule.steps[producer].outputs, *absorbed) = (outputs, true);
        }
    }
    let mut absorbed = absorbed.into_iter();
    schedule.steps.retain(|_| absorbed.next() == Some(false));
}

/// The outputs of `producer` as windows of the output of `join`, if they are all of its parts.
fn placed(producer: &Step, join: &Step, only_joined: impl Fn(&Value) -> bool) -> Option<Vec<Value>> {
    let (Work::Op(op), Work::Op(joining)) = (&producer.work, &join.work) else { return None };
    let assemble = joining
        .downcast::<Assemble>()
        .filter(|assemble| assemble.tiled && join.inputs.len() == producer.outputs.len())?;
    let whole = join.outputs[0];
    let place = |output: &Value| {
        // A part may have gained or lost axes of length 1 on its way.
        let merged = |value: &Value| (value.buffer, Layout::merge_axes([&value.spec.layout]));
        let part =
            join.inputs.iter().position(|part| merged(part) == merged(output)).filter(|_| only_joined(output))?;
        let window = assemble.windows[part].layout(&whole.spec.layout)?;
        let layout = window.reshape(output.spec.shape()).filter(|layout| kernel_of(op).can_write(layout))?;
        Some(Value { spec: Spec { layout, ..whole.spec }, ..whole })
    };
    producer.outputs.iter().map(place).collect()
}
