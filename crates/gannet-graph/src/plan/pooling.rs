//! The gradient of a `relu` before a max pooling is masked at the pooled size, not at the full one.
//!
//! A gradient reaches only the cells that were chosen, and there the pooling's input equals its output. So the values
//! are the same, and the full-size activation need not be kept for the backward pass.

use gannet_core::ops::elementwise::Map;
use gannet_core::ops::{MaxPool, PoolRole};
use gannet_kernels::Layout;
use gannet_kernels::map::{Instruction, Opcode};

use super::{Schedule, Step, Storage, Value, Work};

pub(super) fn run(schedule: &mut Schedule) {
    let (producers, readers) = (schedule.producers(), schedule.readers());
    for position in 0..schedule.steps.len() {
        let steps = &schedule.steps;
        let pooling = |value: &Value, role: PoolRole| {
            let producer = producers[value.buffer]?;
            let Work::Op(op) = &steps[producer].work else { return None };
            (op.downcast::<MaxPool>()?.role == role).then_some(producer)
        };
        let found = || {
            let mask = &steps[position];
            let [gradient, test] = masked_inputs(&steps[position])?;
            let unpool = pooling(&mask.inputs[gradient], PoolRole::Unpool)?;
            let (spread, positions) = (&steps[unpool].outputs[0], &steps[unpool].inputs[1]);
            let choose = &steps[pooling(positions, PoolRole::Choose)?];
            let fits = is_same(&mask.inputs[gradient], spread)
                && is_same(&mask.inputs[test], &choose.inputs[0])
                && is_same(positions, &choose.outputs[1])
                && is_same(&Value { buffer: spread.buffer, ..mask.outputs[0] }, spread)
                && readers[spread.buffer] == Some((position, position));
            fits.then_some((unpool, [gradient, test], choose.outputs[0]))
        };
        let Some((unpool, [gradient, test], pooled)) = found() else { continue };
        // The two steps change places.
        let masked = schedule.add_buffer(Storage::Temporary, pooled.spec);
        schedule.steps.swap(unpool, position);
        let [mask, unpool] = schedule.steps.get_disjoint_mut([unpool, position]).expect("they are two steps");
        (mask.inputs[gradient], mask.inputs[test]) = (std::mem::replace(&mut unpool.inputs[0], masked), pooled);
        unpool.outputs[0] = std::mem::replace(&mut mask.outputs[0], masked);
    }
}

/// If all that `step` does is to zero one input where another is not positive, the places of those two.
fn masked_inputs(step: &Step) -> Option<[usize; 2]> {
    let Work::Op(op) = &step.work else { return None };
    let program = op.downcast::<Map>()?.formula.program();
    let instructions = program.instructions();
    let Instruction::Apply(Opcode::WherePositive, [a, b, _]) = instructions[program.outputs()[0]] else { return None };
    let [Instruction::Input(gradient), Instruction::Input(test)] = [instructions[a], instructions[b]] else {
        return None;
    };
    (step.inputs.len() == 2 && gradient != test).then_some([gradient, test])
}

/// Whether two values are the same elements in the same places. The strides of axes of length 1 mean nothing.
fn is_same(a: &Value, b: &Value) -> bool {
    let is_alike = (a.buffer, a.spec.dtype, a.spec.shape()) == (b.buffer, b.spec.dtype, b.spec.shape());
    is_alike && matches!(Layout::merge_axes([&a.spec.layout, &b.spec.layout]), [a, b] if a == b)
}
