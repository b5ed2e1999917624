//! Plans: a function lowered to steps on buffers, optimised, and given its memory.
//!
//! Constants are folded before this, as an op on constants alone runs instead of being recorded.

mod arena;
mod cse;
mod dce;
mod describe;
mod epilogue;
mod fuse;
mod halves;
mod lower;
mod narrow;
mod placement;
mod pooling;
mod prepare;
mod recompute;
mod reduction;
#[allow(unsafe_code)]
mod repeat;
mod results;
mod rotation;
#[allow(unsafe_code)]
mod run;
#[cfg(feature = "any-gpu")]
mod script;
mod stages;
mod streams;
mod updates;

use std::sync::Arc;

use gannet_core::ir::{Effects, Func, Kernel, Op, Spec};
use gannet_core::{Device, Dtype, Result, Tensor};
use gannet_kernels::copy::Rotation;
use gannet_kernels::map::Program;
use gannet_kernels::reduce::Fold;

pub(crate) use prepare::Preparation;
pub(crate) use repeat::LoopOperands;

/// The position of the step that reads whatever outlives a run.
const AFTER_RUN: usize = usize::MAX;

/// The epoch of a step that is never merged with those of the function.
const OWN_EPOCH: usize = usize::MAX;

/// What a plan may count on of an input.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    /// Nothing.
    Argument,
    /// It seldom changes between runs, as a weight that is only read, so a copy of it in another layout can be kept.
    Steady,
    /// A run replaces it, in place if it can. The function's last results are the new values of such inputs.
    Written,
    /// The same, but a run that fails may leave it half written, as the carry of a loop.
    Carried,
}

impl Role {
    fn is_replaced(self) -> bool {
        matches!(self, Self::Written | Self::Carried)
    }
}

/// Some elements of a buffer. Views exist only as these.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Value {
    buffer: usize,
    spec: Spec,
}

/// Where a buffer's memory comes from.
#[derive(Clone)]
enum Storage {
    /// An input, by its place among those that are only read. The prepared copies come after those.
    Argument(usize),
    /// An input, by its place among those that are written.
    Written(usize),
    Constant(Tensor),
    /// Not yet placed, never used, or the scratch memory of a GPU's script.
    Temporary,
    /// The arena, from this byte on.
    Arena(usize),
    /// A tensor of its own, made when a run begins.
    Fresh,
    /// A tensor that one stage makes and later ones take.
    Passed,
    /// The memory of another buffer, whose storage is of one of the other kinds.
    Alias(usize),
}

/// Memory that at most one step writes.
struct Buffer {
    storage: Storage,
    /// The whole of it, as it is written or given.
    spec: Spec,
}

/// Elementwise ops as one program. The elements of its inputs and outputs correspond in row-major order.
struct Group {
    program: Program,
    compute: Dtype,
    len: usize,
    names: Vec<&'static str>,
    /// The inputs that are read as if they had been rotated.
    rotations: Vec<(usize, Rotation)>,
}

enum Work {
    /// The op has a kernel.
    Op(Arc<dyn Op>),
    /// The op has a routine, which runs these plans.
    Routine(Arc<dyn Op>, Vec<Arc<Schedule>>),
    /// Into the output's layout.
    Copy,
    Fused(Group),
    /// The op takes the first `arity` inputs and writes the first output. The group, on the other inputs and then
    /// that output, writes the rest.
    Epilogue {
        op: Arc<dyn Op>,
        arity: usize,
        group: Group,
    },
    /// The program's last output is folded over the middle of `[outer, len, inner]` into the step's last output.
    Reduce {
        group: Group,
        fold: Fold,
        shape: [usize; 3],
    },
}

struct Step {
    work: Work,
    inputs: Vec<Value>,
    outputs: Vec<Value>,
    /// How many barriers came before it. Steps that differ in this are never merged.
    epoch: usize,
}

/// Steps in the order in which they run.
#[derive(Default)]
pub(crate) struct Schedule {
    buffers: Vec<Buffer>,
    steps: Vec<Step>,
    /// What the function returns.
    results: Vec<Value>,
    /// The new value of each written input.
    updates: Vec<Value>,
    /// Steps that take back a write in place if a later step fails, each with the position of that write.
    undo: Vec<(usize, Step)>,
    /// Whether the written inputs are `Var`s, which a run that fails must leave as they were.
    writes_vars: bool,
    /// The GPUs whose checks a run must wait for, before it replaces the tensor of such an input.
    awaited: Vec<Device>,
    preparations: Vec<Preparation>,
    arena_bytes: usize,
    /// Empty if all steps are kernels of the CPU.
    stages: Vec<stages::Stage>,
    /// If there are stages, whether a routine makes each buffer.
    from_routine: Vec<bool>,
    /// For each step, the weight to fetch once it has run. Empty if there is none.
    streams: Vec<Option<streams::Stream>>,
}

impl Schedule {
    /// Plans `func`, which has no dead code and takes only arguments.
    pub(crate) fn new(func: &Func, roles: &[Role]) -> Result<Self> {
        let mut schedule = lower::lower(func, roles)?;
        let passes = [
            narrow::run,
            cse::run,
            dce::run,
            stages::order,
            pooling::run,
            placement::run,
            recompute::run,
            dce::run,
            halves::run,
            dce::run,
            fuse::run,
            epilogue::run,
            reduction::run,
            rotation::run,
            results::run,
        ];
        passes.iter().for_each(|pass| pass(&mut schedule));
        schedule.writes_vars = roles.contains(&Role::Written);
        updates::run(&mut schedule);
        stages::divide(&mut schedule)?;
        arena::run(&mut schedule)?;
        streams::run(&mut schedule);
        Ok(schedule)
    }

    /// The steps of a loop or a branch count once.
    pub(crate) fn num_steps(&self) -> usize {
        let count = |step: &Step| step.inner_plans().iter().map(|plan| plan.num_steps()).sum::<usize>().max(1);
        self.steps.iter().map(count).sum()
    }

    pub(crate) fn peak_memory(&self) -> usize {
        let fresh = self.buffers.iter().filter(|buffer| matches!(buffer.storage, Storage::Fresh));
        fresh.map(Buffer::bytes).fold(self.arena_bytes.saturating_add(self.peak_of_stages()), usize::saturating_add)
    }

    /// Roughly the bytes that its description takes, and its constants. `None` if it holds memory or plans beside
    /// those.
    pub(crate) fn memory_held(&self) -> Option<(usize, impl Iterator<Item = &Tensor>)> {
        let of_step =
            |step: &Step| 2 * size_of::<Step>() + (step.inputs.len() + step.outputs.len()) * size_of::<Value>();
        let bytes = size_of_val(&self.buffers[..]) + self.steps.iter().map(of_step).sum::<usize>();
        let constants = self.buffers.iter().filter_map(|buffer| match &buffer.storage {
            Storage::Constant(tensor) => Some(tensor),
            _ => None,
        });
        self.stages.is_empty().then_some((bytes, constants))
    }

    #[cfg(not(feature = "any-gpu"))]
    fn fits_one_kernel(&self, _: [&[usize]; 2], _: &[usize]) -> bool {
        true
    }

    fn add_buffer(&mut self, storage: Storage, spec: Spec) -> Value {
        self.buffers.push(Buffer { storage, spec });
        Value { buffer: self.buffers.len() - 1, spec }
    }

    /// Appends a step that copies `value` into a new buffer of `spec`.
    fn add_copy(&mut self, value: Value, spec: Spec) -> Value {
        let copy = self.add_buffer(Storage::Temporary, spec);
        self.steps.push(Step::copy(value, copy, self.steps.last().map_or(0, |last| last.epoch)));
        copy
    }

    /// The steps that take back the writes on `device` before the position `reached`, the last first.
    fn undoing(&self, device: Device, reached: usize) -> impl Iterator<Item = &Step> {
        let wanted =
            self.undo.iter().rev().filter(move |(position, step)| *position < reached && step.device() == device);
        wanted.map(|(_, step)| step)
    }

    /// The GPUs that have writes to take back.
    #[cfg(feature = "any-gpu")]
    fn undoing_gpus(&self) -> Vec<Device> {
        gpus_of(self.undo.iter().map(|(_, step)| step.device()))
    }

    /// The step that writes each buffer.
    fn producers(&self) -> Vec<Option<usize>> {
        let mut producers = vec![None; self.buffers.len()];
        for (position, step) in self.steps.iter().enumerate() {
            step.outputs.iter().for_each(|output| producers[output.buffer] = Some(position));
        }
        producers
    }

    /// The first and the last step that read each buffer. What outlives the run is read at [`AFTER_RUN`].
    fn readers(&self) -> Vec<Option<(usize, usize)>> {
        let mut readers = vec![None; self.buffers.len()];
        let steps =
            self.steps.iter().enumerate().flat_map(|(position, step)| step.inputs.iter().map(move |x| (position, x)));
        let for_undoing = self.undo.iter().flat_map(|(_, step)| &step.inputs);
        let lasting = self.results.iter().chain(&self.updates).chain(for_undoing);
        for (position, value) in steps.chain(lasting.map(|value| (AFTER_RUN, value))) {
            readers[value.buffer].get_or_insert((position, position)).1 = position;
        }
        readers
    }

    /// Whether `value` is the whole of a buffer that a step writes, in memory order.
    fn is_whole_in_order(&self, value: &Value) -> bool {
        let (layout, buffer) = (&value.spec.layout, &self.buffers[value.buffer]);
        matches!(buffer.storage, Storage::Temporary)
            && layout.is_contiguous()
            && layout.numel() == buffer.spec.layout.numel()
    }
}

impl Buffer {
    fn bytes(&self) -> usize {
        self.spec.layout.extent() * self.spec.dtype.size_of()
    }
}

/// Each of `devices` that is a GPU, once.
fn gpus_of(devices: impl Iterator<Item = Device>) -> Vec<Device> {
    let mut gpus = Vec::new();
    for device in devices {
        if device != Device::Cpu && !gpus.contains(&device) {
            gpus.push(device);
        }
    }
    gpus
}

/// The kernel of an op that lowering has found to have one.
fn kernel_of(op: &Arc<dyn Op>) -> &dyn Kernel {
    op.kernel().expect("the op of a step has a kernel")
}

impl Step {
    fn copy(from: Value, to: Value, epoch: usize) -> Self {
        Self { work: Work::Copy, inputs: vec![from], outputs: vec![to], epoch }
    }

    fn inner_plans(&self) -> &[Arc<Schedule>] {
        if let Work::Routine(_, plans) = &self.work { plans } else { &[] }
    }

    fn effects(&self) -> Effects {
        let of_group = |group: &Group| {
            let can_fail = !group.compute.is_float() && group.program.divides();
            if can_fail { Effects::CanFail } else { Effects::None }
        };
        match &self.work {
            Work::Op(op) | Work::Routine(op, _) => op.effects(),
            Work::Copy => Effects::None,
            Work::Fused(group) => of_group(group),
            Work::Epilogue { op, group, .. } => op.effects().max(of_group(group)),
            Work::Reduce { group, .. } => Effects::Allocates.max(of_group(group)),
        }
    }
}
