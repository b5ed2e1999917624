//! A large `f32` value that a half float holds exactly waits for its later readers as one, and is widened again.
//!
//! So what attention, convolutions and norms save for a backward pass takes half the memory in mixed precision.

use std::sync::Arc;

use gannet_base::dtype::is_half;
use gannet_core::ir::Spec;
use gannet_core::ops::elementwise::Map;
use gannet_core::{Device, Dtype};
use gannet_kernels::map::{Instruction, Opcode};

use super::fuse::map_of;
use super::{AFTER_RUN, OWN_EPOCH, Schedule, Step, Storage, Value, Work};

/// Smaller values cost little to keep.
const LARGE_BYTES: usize = 1 << 20;
/// The steps that a value must wait for, to be worth widening again.
const LONG_WAIT: usize = 32;

/// A value that is kept in halves.
struct Kept {
    halves: Value,
    widening: Map,
    /// The latest wide copy, and the last step that used it.
    wide: Value,
    used: usize,
}

/// The half float that holds the output of `step`, if that only widens or rounds to one.
pub(super) fn half_of(step: &Step) -> Option<(Map, Dtype)> {
    let (map, &[input]) = (map_of(step)?, &step.inputs[..]) else { return None };
    let dtype = match map.formula.program().instructions() {
        [Instruction::Input(0)] if is_half(input.spec.dtype) => input.spec.dtype,
        [Instruction::Input(0), Instruction::Apply(Opcode::RoundToBF16, _)] => Dtype::BF16,
        [Instruction::Input(0), Instruction::Apply(Opcode::RoundToF16, _)] => Dtype::F16,
        _ => return None,
    };
    (map.dtype == Dtype::F32).then_some((*map, dtype))
}

pub(super) fn run(schedule: &mut Schedule) {
    let readers = schedule.readers();
    let mut kept: Vec<Option<Kept>> = readers.iter().map(|_| None).collect();
    for (position, mut step) in std::mem::take(&mut schedule.steps).into_iter().enumerate() {
        let epoch = step.epoch;
        let applying = |map: Map, input, output| Step {
            work: Work::Op(Arc::new(map)),
            inputs: vec![input],
            outputs: vec![output],
            epoch,
        };
        let waits = |output: Value| {
            let is_late = |(_, last): (usize, usize)| last != AFTER_RUN && last - position > LONG_WAIT;
            schedule.buffers[output.buffer].bytes() >= LARGE_BYTES && readers[output.buffer].is_some_and(is_late)
        };
        let chosen = half_of(&step).filter(|_| step.device() == Device::Cpu && waits(step.outputs[0]));
        for input in &mut step.inputs {
            let Some(value) = &mut kept[input.buffer] else { continue };
            if position - value.used > LONG_WAIT {
                value.wide = schedule.add_buffer(Storage::Temporary, value.wide.spec);
                // In an epoch of its own, it is not fused back into the step that made the halves.
                schedule.steps.push(Step { epoch: OWN_EPOCH, ..applying(value.widening, value.halves, value.wide) });
            }
            input.buffer = value.wide.buffer;
            value.used = position;
        }
        if let Some((widening, dtype)) = chosen {
            let (source, wide) = (step.inputs[0], step.outputs[0]);
            if source.spec.dtype != dtype {
                step.inputs[0] = schedule.add_buffer(Storage::Temporary, Spec { dtype, ..wide.spec });
                schedule.steps.push(applying(Map { dtype, ..widening }, source, step.inputs[0]));
            }
            kept[wide.buffer] = Some(Kept { halves: step.inputs[0], widening, wide, used: position });
        }
        schedule.steps.push(step);
    }
}
