//! A GPU's steps as one script.

use std::collections::HashMap;

use gannet_core::ir;
use gannet_core::ir::gpu::ops::{copy, map, reduce};
use gannet_core::ir::gpu::{self, Array, Script};
use gannet_core::{Device, Result, Tensor};

use super::{Buffer, Group, Home, Schedule, Step, Value, Work, kernel_of};

const OP: &str = "compile";

/// A script, and the buffer behind each slot that it is given. A slot begins at the lowest element of its buffer,
/// since a tensor may lie elsewhere in its memory than the one that was traced.
pub(super) struct Scripted {
    script: Script,
    given: Vec<usize>,
}

pub(super) fn write(schedule: &Schedule, steps: &[Step], from_routine: &[bool]) -> Result<Scripted> {
    let mut script = Script::new(ir::gpu_of(steps[0].device())?);
    let (mut slots, mut given) = (HashMap::<usize, Array>::new(), Vec::new());
    for step in steps {
        let mut array = |value: &Value| {
            let number = if let Home::Same(other) = schedule.buffers[value.buffer].home { other } else { value.buffer };
            let Buffer { home, spec } = &schedule.buffers[number];
            let start = spec.lowest();
            let (dtype, layout) = (spec.dtype, spec.layout_from(start));
            script.gpu().check_array(dtype, &value.spec.layout)?;
            let slot = match (slots.get(&number), home) {
                (Some(&slot), _) => slot,
                (None, Home::Temporary) => script.scratch_in(dtype, layout)?,
                (None, Home::Fresh | Home::Passed) if !from_routine[number] => script.given_whole(dtype, layout)?,
                (None, _) => script.given(dtype, layout)?,
            };
            if slots.insert(number, slot).is_none() && !matches!(home, Home::Temporary) {
                given.push(number);
            }
            Ok(slot.with_layout(value.spec.layout_from(start)))
        };
        let arrays = step.inputs.iter().chain(&step.outputs).map(&mut array).collect::<gpu::Result<Vec<_>>>();
        let name = match &step.work {
            Work::Op(op) => op.name(),
            Work::Fused(group) | Work::Reduce { group, .. } => group.names[0],
            _ => "copy",
        };
        let specs: Vec<_> = step.inputs.iter().map(|input| &input.spec).collect();
        arrays
            .and_then(|arrays| append(&mut script, name, &step.work, arrays.split_at(step.inputs.len())))
            .map_err(|error| ir::gpu_error(name, &specs, error))?;
    }
    script.replayed = true;
    Ok(Scripted { script, given })
}

fn append(
    script: &mut Script,
    name: &'static str,
    work: &Work,
    (inputs, outputs): (&[Array], &[Array]),
) -> gpu::Result {
    fn job<'a>(group: &'a Group, inputs: &'a [Array]) -> map::Job<'a> {
        map::Job { compute: group.compute, program: &group.program, parameters: &[], inputs }
    }
    script.blame(name, inputs);
    match work {
        Work::Op(op) => kernel_of(op).run_on_gpu(script, inputs, outputs),
        Work::Copy => copy::copy(script, inputs[0], outputs[0]),
        Work::Fused(group) => job(group, inputs).run(script, group.len, outputs),
        Work::Reduce { group, fold, shape } => reduce::reduce_job(script, &job(group, inputs), *fold, *shape, outputs),
        Work::Routine(..) | Work::Epilogue { .. } => unreachable!("these are the host's"),
    }
}

impl Scripted {
    pub(super) fn scratch_bytes(&self) -> usize {
        self.script.scratch_bytes()
    }

    /// Starts the script on the tensor of each buffer.
    pub(super) fn run(&self, tensors: &[Option<Tensor>]) -> Result<()> {
        let mut regions = Vec::with_capacity(self.given.len());
        for &buffer in &self.given {
            let tensor = tensors[buffer].as_ref().expect("what a stage shares is a tensor");
            regions.push(ir::device_memory(OP, tensor)?.at(ir::spec(tensor).lowest() * tensor.dtype().size_of()));
        }
        let label = || {
            let operands = format!("{} kernels", self.script.commands().len());
            gannet_core::profile::Label { name: "script".into(), operands, bytes: 0 }
        };
        ir::run_script(&self.script, &regions, label).map_err(|error| ir::gpu_error(OP, &[], error))
    }
}

impl Schedule {
    /// Whether their device has the bindings to run two sets of elementwise steps as one kernel.
    pub(super) fn fits_one_kernel(&self, members: [&[usize]; 2], reads: &[usize]) -> bool {
        let steps = || members.into_iter().flatten().map(|&member| &self.steps[member]);
        let device = steps().map(Step::device).next().filter(|&device| device != Device::Cpu);
        let Some(capabilities) = device.and_then(|device| Some(ir::gpu_of(device).ok()?.capabilities())) else {
            return true;
        };
        // A member's output needs no binding if the members are all that read it.
        let mut bound: HashMap<_, _> =
            steps().map(|step| (step.outputs[0].buffer, reads[step.outputs[0].buffer])).collect();
        steps().flat_map(|step| &step.inputs).for_each(|input| *bound.entry(input.buffer).or_insert(usize::MAX) -= 1);
        let bindings = |(&buffer, &reads_left): (&usize, &usize)| {
            usize::from(reads_left > 0) * capabilities.bindings_for(self.buffers[buffer].bytes())
        };
        // Two are kept for the record of failed checks and for a fold that joins later.
        bound.iter().map(bindings).sum::<usize>() + 2 <= capabilities.bindings
    }
}
