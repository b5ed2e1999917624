//! A GPU's steps as one script.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use gannet_core::ir;
use gannet_core::ir::gpu::ops::gemm::Epilogue;
use gannet_core::ir::gpu::ops::{copy, map, reduce};
use gannet_core::ir::gpu::{self, Array, Region, Script, Writes};
use gannet_core::{Device, Result, Tensor};
use gannet_kernels::Layout;

use super::{Buffer, Group, Schedule, Step, Storage, Value, Work, kernel_of};

const OP: &str = "compile";

/// The scripts that are kept for the same steps.
const MOST_VARIANTS: usize = 8;

/// One is for the record of failed checks, and one for a fold that joins later.
const RESERVED_BINDINGS: usize = 2;

/// Which steps of a plan.
#[derive(Clone)]
pub(super) enum Part {
    Steps(Range<usize>),
    /// Those that take back this device's writes before a position: whatever has happened, or if a check has failed.
    Undo(Device, usize, Writes),
}

impl Part {
    /// The position before which all steps have run when this starts.
    pub(super) fn start(&self) -> usize {
        match *self {
            Self::Steps(ref range) => range.start,
            Self::Undo(_, reached, _) => reached,
        }
    }
}

/// What a script assumes, and a run may find otherwise.
#[derive(Clone, PartialEq)]
struct Variant {
    /// The buffers whose tensors do not start at a multiple of 16 bytes.
    unaligned: Vec<usize>,
    tf32: bool,
}

/// A part of a plan, and the buffer behind each slot that its script is given. A slot begins at the lowest element of
/// its buffer, since a tensor may lie elsewhere in its memory than the one that was traced.
pub(super) struct Scripted {
    pub(super) part: Part,
    given: Vec<usize>,
    scratch_bytes: usize,
    /// The oldest first.
    scripts: Mutex<Vec<(Variant, Arc<Script>)>>,
}

impl Scripted {
    pub(super) fn new(schedule: &Schedule, part: Part) -> Result<Self> {
        let variant = Variant { unaligned: Vec::new(), tf32: gpu::tf32() };
        let (script, given) = write(schedule, &part, &variant)?;
        let scratch_bytes = script.scratch_bytes();
        Ok(Self { part, given, scratch_bytes, scripts: Mutex::new(vec![(variant, Arc::new(script))]) })
    }

    pub(super) fn scratch_bytes(&self) -> usize {
        self.scratch_bytes
    }

    fn script_for(&self, schedule: &Schedule, regions: &[Region]) -> Result<Arc<Script>> {
        let unaligned = self.given.iter().zip(regions).filter(|(_, region)| !region.is_aligned());
        let variant = Variant { unaligned: unaligned.map(|(&buffer, _)| buffer).collect(), tf32: gpu::tf32() };
        let mut scripts = self.scripts.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, script)) = scripts.iter().find(|(known, _)| *known == variant) {
            return Ok(script.clone());
        }
        let script = Arc::new(write(schedule, &self.part, &variant)?.0);
        if scripts.len() == MOST_VARIANTS {
            scripts.remove(0);
        }
        scripts.push((variant, script.clone()));
        Ok(script)
    }

    /// Starts the script on the tensor of each buffer.
    pub(super) fn run(&self, schedule: &Schedule, tensors: &[Option<Tensor>]) -> Result<()> {
        let mut regions = Vec::with_capacity(self.given.len());
        for &buffer in &self.given {
            let tensor = tensors[buffer].as_ref().expect("what a stage shares is a tensor");
            regions.push(ir::device_memory(OP, tensor)?.at(ir::spec(tensor).lowest() * tensor.dtype().size_of()));
        }
        let script = self.script_for(schedule, &regions)?;
        let label = || {
            let operands = format!("{} kernels", script.commands().len());
            gannet_core::profile::Label { name: "script".into(), operands, bytes: 0 }
        };
        ir::run_script(&script, &regions, label).map_err(|error| ir::gpu_error(OP, &[], error))
    }
}

/// The script, and the buffers that it is given.
fn write(schedule: &Schedule, part: &Part, variant: &Variant) -> Result<(Script, Vec<usize>)> {
    let (steps, to_state): (Vec<_>, _) = match *part {
        Part::Steps(ref range) if schedule.writes_vars => {
            (schedule.steps[range.clone()].iter().collect(), Writes::UnlessFailed)
        }
        Part::Steps(ref range) => (schedule.steps[range.clone()].iter().collect(), Writes::Always),
        Part::Undo(device, reached, writes) => (schedule.undoing(device, reached).collect(), writes),
    };
    let mut script = Script::new(ir::gpu_of(steps[0].device())?);
    let readers = schedule.readers();
    script.tf32 = variant.tf32;
    let (mut slots, mut given) = (HashMap::<usize, Array>::new(), Vec::new());
    for step in steps {
        let mut array = |value: &Value| {
            let number =
                if let Storage::Alias(other) = schedule.buffers[value.buffer].storage { other } else { value.buffer };
            let Buffer { storage, spec } = &schedule.buffers[number];
            let start = spec.lowest();
            let dtype = spec.dtype;
            let layout = spec.layout_from(start);
            script.gpu().check_array(dtype, &value.spec.layout)?;
            let slot = match (slots.get(&number), storage) {
                (Some(&slot), _) => slot,
                (None, Storage::Temporary) => script.scratch_in(dtype, layout)?,
                (None, Storage::Fresh | Storage::Passed) if !schedule.from_routine[number] => {
                    script.given_whole(dtype, layout)?
                }
                (None, _) if variant.unaligned.contains(&number) => script.given_unaligned(dtype, layout)?,
                (None, _) => script.given(dtype, layout)?,
            };
            if slots.insert(number, slot).is_none() && !matches!(storage, Storage::Temporary) {
                given.push(number);
            }
            let writes = if matches!(storage, Storage::Written(_)) { to_state } else { Writes::Always };
            Ok(Array { writes, ..slot.with_layout(value.spec.layout_from(start)) })
        };
        let arrays = step.inputs.iter().chain(&step.outputs).map(&mut array).collect::<gpu::Result<Vec<_>>>();
        let name = match &step.work {
            Work::Op(op) | Work::Epilogue { op, .. } => op.name(),
            Work::Fused(group) | Work::Reduce { group, .. } => group.names[0],
            _ => "copy",
        };
        let specs: Vec<_> = step.inputs.iter().map(|input| &input.spec).collect();
        let first = step.outputs[0].buffer;
        let is_read = readers[first].is_some() || !matches!(schedule.buffers[first].storage, Storage::Temporary);
        arrays
            .and_then(|arrays| append(&mut script, name, &step.work, arrays.split_at(step.inputs.len()), is_read))
            .map_err(|error| ir::gpu_error(name, &specs, error))?;
    }
    script.replayed = true;
    Ok((script, given))
}

/// `is_read` tells whether anything reads the first output.
fn append(
    script: &mut Script,
    name: &'static str,
    work: &Work,
    (inputs, outputs): (&[Array], &[Array]),
    is_read: bool,
) -> gpu::Result {
    fn job<'a>(group: &'a Group, inputs: &'a [Array]) -> map::Job<'a> {
        map::Job { compute: group.compute, program: &group.program, parameters: &[], inputs }
    }
    script.blame(name, inputs);
    match work {
        Work::Op(op) => kernel_of(op).run_on_gpu(script, inputs, outputs),
        Work::Copy => copy::copy(script, inputs[0], outputs[0]),
        Work::Fused(group) => job(group, inputs).run(script, group.len, outputs),
        Work::Epilogue { op, arity, group } => {
            let row = Layout::contiguous(&[group.len]).expect("it is the length of a layout");
            let operands = [&inputs[*arity..], &[outputs[0].with_layout(row)]].concat();
            let epilogue = Epilogue { job: job(group, &operands), outputs: &outputs[1..], keeps_result: is_read };
            kernel_of(op).run_on_gpu_with_epilogue(script, &inputs[..*arity], outputs[0], &epilogue)
        }
        Work::Reduce { group, fold, shape } => reduce::reduce_job(script, &job(group, inputs), *fold, *shape, outputs),
        Work::Routine(..) => unreachable!("a routine is the host's"),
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
        bound.iter().map(bindings).sum::<usize>() + RESERVED_BINDINGS <= capabilities.bindings
    }
}
