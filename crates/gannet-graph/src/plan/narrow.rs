//! Half floats stay halves: an elementwise op reads them in place of their cast to `f32`, and a cast back is dropped.
//! On a GPU, attention and convolutions read them too, as that is what tensor cores take.

use std::sync::Arc;

use gannet_base::dtype::is_half;
use gannet_core::ir::Spec;
use gannet_core::ops::elementwise::Map;
use gannet_core::{Device, Dtype};

use super::fuse::map_of;
use super::halves::half_of;
use super::{Schedule, Step, Storage, Value, Work, kernel_of};

pub(super) fn run(schedule: &mut Schedule) {
    // For each buffer, one of half floats that has the same values in the same places.
    let mut originals = vec![None::<Value>; schedule.buffers.len()];
    for step in &mut schedule.steps {
        // An elementwise op widens what it reads by itself.
        let widens = map_of(step).is_some();
        let is_cast = map_of(step).is_some_and(Map::is_cast);
        for input in &mut step.inputs {
            if let Some(original) = originals[input.buffer].filter(|own| widens || own.spec.dtype == input.spec.dtype) {
                *input = in_place_of(*input, original);
            }
        }
        if is_cast
            && let (&[input], &[output]) = (&step.inputs[..], &step.outputs[..])
            && is_half(input.spec.dtype)
            && [input.spec.dtype, Dtype::F32].contains(&output.spec.dtype)
            && input.spec.layout == output.spec.layout
        {
            originals[output.buffer] = Some(input);
        }
    }
    if schedule.steps.iter().any(|step| step.device() != Device::Cpu) {
        narrow_factors(schedule);
    }
}

/// The elements of `halves` that are where those of `wide` are in its own buffer.
fn in_place_of(wide: Value, halves: Value) -> Value {
    Value { buffer: halves.buffer, spec: Spec { dtype: halves.spec.dtype, ..wide.spec } }
}

/// A step that only widens a half float, or rounds to one.
#[derive(Clone, Copy)]
struct Widening {
    /// The same op with the half float as its output.
    narrowing: Map,
    source: Value,
    wide: Value,
}

/// Gives a GPU's kernel a half float for each input that it [reads as one](gannet_core::ir::Kernel::half_factor).
fn narrow_factors(schedule: &mut Schedule) {
    let mut widenings = vec![None::<Widening>; schedule.buffers.len()];
    for mut step in std::mem::take(&mut schedule.steps) {
        if let Some((map, dtype)) = half_of(&step) {
            let (source, wide) = (step.inputs[0], step.outputs[0]);
            widenings[wide.buffer] = Some(Widening { narrowing: Map { dtype, ..map }, source, wide });
        }
        let is_on_gpu = step.device() != Device::Cpu;
        for (index, input) in step.inputs.iter_mut().enumerate().filter(|_| is_on_gpu) {
            let (Work::Op(op), Some(Widening { narrowing, source, wide })) = (&step.work, widenings[input.buffer])
            else {
                continue;
            };
            if kernel_of(op).half_factor(index) != Some(narrowing.dtype) {
                continue;
            }
            let is_half_already = source.spec.dtype == narrowing.dtype;
            if is_half_already && *input == wide {
                *input = source;
            } else if is_half_already && source.spec.layout == wide.spec.layout {
                *input = in_place_of(*input, source);
            } else {
                // Several readers make several such steps, which the next pass merges.
                let halves = schedule.add_buffer(Storage::Temporary, Spec { dtype: narrowing.dtype, ..wide.spec });
                let work = Work::Op(Arc::new(narrowing));
                schedule.steps.push(Step { work, inputs: vec![source], outputs: vec![halves], epoch: step.epoch });
                *input = in_place_of(*input, halves);
            }
        }
        schedule.steps.push(step);
    }
}
