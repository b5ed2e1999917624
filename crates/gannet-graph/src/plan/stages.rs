//! A plan that uses a GPU, as stages: scripts, and the steps of the host between them.

use std::collections::HashMap;

use gannet_core::ir::gpu::ops::{copy, map, reduce};
use gannet_core::ir::gpu::{self, Array, Script};
use gannet_core::ir::{self, Spec};
use gannet_core::{Device, Result, Tensor};
use gannet_kernels::Layout;

use super::{Group, Home, Schedule, Step, Value, Work};

const OP: &str = "compile";

pub(super) enum Stage {
    /// The step at this position, which the host runs.
    Host(usize),
    /// A script, and the buffer behind each slot that it is given.
    Script(Box<Script>, Vec<usize>),
}

/// Divides the steps into stages, unless all is on the CPU. A temporary that one script does not hold from first to
/// last becomes a tensor.
pub(super) fn run(schedule: &mut Schedule) -> Result<()> {
    if schedule.buffers.iter().all(|buffer| buffer.spec.device == Device::Cpu) {
        return Ok(());
    }
    let together = |a: &Step, b: &Step| a.is_scripted() && b.is_scripted() && a.device() == b.device();
    let mut first_stage = HashMap::new();
    for (stage, steps) in schedule.steps.chunk_by(together).enumerate() {
        for value in steps.iter().flat_map(|step| step.inputs.iter().chain(&step.outputs)) {
            let shared = *first_stage.entry(value.buffer).or_insert(stage) != stage || !steps[0].is_scripted();
            if let (home @ Home::Temporary, true) =
                (&mut schedule.buffers[value.buffer].home, shared && value.spec.device != Device::Cpu)
            {
                *home = Home::Fresh;
            }
        }
    }
    let (mut stages, mut position) = (Vec::new(), 0);
    for steps in schedule.steps.chunk_by(together) {
        stages.push(if steps[0].is_scripted() { write(schedule, steps)? } else { Stage::Host(position) });
        position += steps.len();
    }
    schedule.stages = stages;
    Ok(())
}

fn write(schedule: &Schedule, steps: &[Step]) -> Result<Stage> {
    let mut script = Script::new(ir::gpu_of(steps[0].device())?);
    let (mut slots, mut given) = (HashMap::<usize, Array>::new(), Vec::new());
    for step in steps {
        let mut array = |value: &Value| {
            let number = if let Home::Same(other) = schedule.buffers[value.buffer].home { other } else { value.buffer };
            let (home, Spec { dtype, layout, .. }) = (&schedule.buffers[number].home, schedule.buffers[number].spec);
            script.gpu().check_array(dtype, &value.spec.layout)?;
            let slot = match (slots.get(&number), home) {
                (Some(&slot), _) => slot,
                (None, Home::Temporary) => script.scratch_in(dtype, layout)?,
                (None, Home::Fresh) => script.given_whole(dtype, layout)?,
                (None, _) => script.given(dtype, layout)?,
            };
            if slots.insert(number, slot).is_none() && !matches!(home, Home::Temporary) {
                given.push(number);
            }
            Ok(slot.with_layout(value.spec.layout))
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
    Ok(Stage::Script(Box::new(script), given))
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
        Work::Op(op) => op.run_on_gpu(script, inputs, outputs),
        Work::Copy => copy::copy(script, inputs[0], outputs[0]),
        Work::Fused(group) => job(group, inputs).run(script, group.len, outputs),
        Work::Reduce { group, fold, shape } => reduce::reduce_job(script, &job(group, inputs), *fold, *shape, outputs),
        Work::User(_) | Work::Epilogue { .. } => unreachable!("these are the host's"),
    }
}

impl Stage {
    pub(super) fn scratch_bytes(&self) -> usize {
        if let Self::Script(script, _) = self { script.scratch_bytes() } else { 0 }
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

    /// Runs the stages on the tensor of each buffer that has one. `on_cpu` runs a step of the CPU's, given those.
    pub(super) fn run_stages(
        &self,
        tensors: &mut [Option<Tensor>],
        mut on_cpu: impl FnMut(&Step, &[Option<Tensor>]) -> Result<()>,
    ) -> Result<()> {
        // A given tensor may start elsewhere in its memory than the one that was traced.
        let whole = |tensors: &[Option<Tensor>], buffer: usize| {
            let number = if let Home::Same(other) = self.buffers[buffer].home { other } else { buffer };
            let tensor = tensors[number].clone().expect("what a stage shares is a tensor");
            (tensor.storage_offset() - self.buffers[number].spec.layout.offset(), tensor)
        };
        for stage in &self.stages {
            match stage {
                Stage::Script(script, given) => {
                    let given: Vec<_> = given.iter().map(|&buffer| whole(tensors, buffer)).collect();
                    let mut regions = Vec::with_capacity(given.len());
                    for (shift, tensor) in &given {
                        regions.push(ir::device_memory(OP, tensor)?.at(shift * tensor.dtype().size_of()));
                    }
                    let label = || ("script".to_owned(), format!("{} kernels", script.commands().len()));
                    ir::run_script(script, &regions, label).map_err(|error| ir::gpu_error(OP, &[], error))?;
                }
                &Stage::Host(position) if !self.steps[position].is_on_tensors() => {
                    on_cpu(&self.steps[position], tensors)?
                }
                &Stage::Host(position) => {
                    let step = &self.steps[position];
                    let view = |Value { buffer, spec: Spec { layout, .. } }: &Value| {
                        let (shift, tensor) = whole(tensors, *buffer);
                        let shifted = Layout::strided(layout.shape(), layout.strides(), layout.offset() + shift);
                        ir::view(&tensor, shifted.filter(|_| layout.numel() > 0).unwrap_or(*layout))
                    };
                    let (inputs, output): (Vec<_>, _) = (step.inputs.iter().map(view).collect(), step.outputs[0]);
                    tensors[output.buffer] = Some(match &step.work {
                        Work::User(kernel) => {
                            ir::relaid(OP, &kernel.compute(&crate::refs(&inputs))?, output.spec.layout)?
                        }
                        _ => ir::moved("to", &inputs[0], output.spec.device)?,
                    });
                }
            }
        }
        Ok(())
    }
}
