//! Half floats stay halves: an elementwise op reads them in place of their cast to `f32`, and a cast back is dropped.

use gannet_base::dtype::is_half;
use gannet_core::ir::Spec;
use gannet_core::{Device, Dtype};
use gannet_kernels::map::Instruction;

use super::fuse::map_of;
use super::{Schedule, Value};

pub(super) fn run(schedule: &mut Schedule) {
    // For each buffer, one of half floats that has the same values in the same places.
    let mut originals = vec![None::<Value>; schedule.buffers.len()];
    for step in schedule.steps.iter_mut().filter(|step| step.device() == Device::Cpu) {
        let program = map_of(step).map(|map| map.formula.program().instructions());
        let (widens, is_cast) = (program.is_some(), program == Some(&[Instruction::Input(0)]));
        for input in &mut step.inputs {
            if let Some(original) = originals[input.buffer].filter(|own| widens || own.spec.dtype == input.spec.dtype) {
                *input = Value { buffer: original.buffer, spec: Spec { dtype: original.spec.dtype, ..input.spec } };
            }
        }
        if let (true, &[input], &[output]) = (is_cast, &step.inputs[..], &step.outputs[..])
            && is_half(input.spec.dtype)
            && [input.spec.dtype, Dtype::F32].contains(&output.spec.dtype)
            && input.spec.layout == output.spec.layout
        {
            originals[output.buffer] = Some(input);
        }
    }
}
