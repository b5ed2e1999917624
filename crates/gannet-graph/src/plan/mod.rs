//! Plans: a trace lowered to steps on buffers, optimised, and given its memory.
//!
//! Constants are folded before this, as an op on constants alone runs instead of being recorded.

mod arena;
mod cse;
mod dce;
mod describe;
#[cfg(feature = "any-gpu")]
mod devices;
mod epilogue;
mod fuse;
mod lower;
mod placement;
mod pooling;
mod reduction;
mod results;
#[allow(unsafe_code)]
mod run;
#[cfg(feature = "any-gpu")]
mod stages;

use std::sync::Arc;

use gannet_core::ir::{Op, Spec};
use gannet_core::{Dtype, Result, Tensor};
use gannet_kernels::map::Program;
use gannet_kernels::reduce::Fold;

pub(crate) use run::State;

use crate::registry::UserKernel;
use crate::tracer::Trace;

/// Some elements of a buffer. Views exist only as these.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Value {
    buffer: usize,
    spec: Spec,
}

/// Where a buffer's memory comes from.
#[derive(Clone)]
enum Home {
    Argument(usize),
    /// A `Var`, by its place among those that are only read.
    Read(usize),
    /// A `Var`, by its place among those that are written.
    Written(usize),
    Constant(Tensor),
    /// Not yet placed, never used, or the scratch memory of a GPU's script.
    Temporary,
    /// The arena, from this byte on.
    Arena(usize),
    /// A tensor of its own, made for each run.
    Fresh,
    /// The memory of another buffer, which has a home of one of the other kinds.
    Same(usize),
}

/// Memory that at most one step writes.
struct Buffer {
    home: Home,
    /// The whole of it, as it is written or given.
    spec: Spec,
}

/// Elementwise ops as one program. The elements of its inputs and outputs correspond in row-major order.
struct Group {
    program: Program,
    compute: Dtype,
    len: usize,
    names: Vec<&'static str>,
}

enum Work {
    Op(Arc<dyn Op>),
    User(UserKernel),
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
}

/// Steps in the order in which they run.
#[derive(Default)]
pub(crate) struct Schedule {
    buffers: Vec<Buffer>,
    steps: Vec<Step>,
    /// What the function returns.
    results: Vec<Value>,
    /// The new value of each written `Var`.
    updates: Vec<Value>,
    arena_bytes: usize,
    /// Empty if all is on the CPU.
    #[cfg(feature = "any-gpu")]
    stages: Vec<stages::Stage>,
}

impl Schedule {
    /// Plans `trace`, of whose inputs the first `arguments` are not `Var`s.
    pub(crate) fn new(trace: &Trace, arguments: usize) -> Result<Self> {
        let mut schedule = lower::lower(trace, arguments);
        let passes = [
            cse::run,
            dce::run,
            #[cfg(feature = "any-gpu")]
            devices::run,
            pooling::run,
            placement::run,
            fuse::run,
            epilogue::run,
            reduction::run,
            results::run,
        ];
        passes.iter().for_each(|pass| pass(&mut schedule));
        #[cfg(feature = "any-gpu")]
        stages::run(&mut schedule)?;
        arena::run(&mut schedule)?;
        Ok(schedule)
    }

    pub(crate) fn num_steps(&self) -> usize {
        self.steps.len()
    }

    pub(crate) fn peak_memory(&self) -> usize {
        let fresh = self.buffers.iter().filter(|buffer| matches!(buffer.home, Home::Fresh));
        let bytes = fresh.map(Buffer::bytes);
        #[cfg(feature = "any-gpu")]
        let bytes = bytes.chain(self.stages.iter().map(stages::Stage::scratch_bytes).max());
        bytes.fold(self.arena_bytes, usize::saturating_add)
    }

    #[cfg(not(feature = "any-gpu"))]
    fn fits_one_kernel(&self, _: [&[usize]; 2], _: &[usize]) -> bool {
        true
    }

    fn add_buffer(&mut self, home: Home, spec: Spec) -> Value {
        self.buffers.push(Buffer { home, spec });
        Value { buffer: self.buffers.len() - 1, spec }
    }

    /// Appends a step that copies `value` into a new buffer of `spec`.
    fn add_copy(&mut self, value: Value, spec: Spec) -> Value {
        let copy = self.add_buffer(Home::Temporary, spec);
        self.steps.push(Step { work: Work::Copy, inputs: vec![value], outputs: vec![copy] });
        copy
    }

    /// The step that writes each buffer.
    fn producers(&self) -> Vec<Option<usize>> {
        let mut producers = vec![None; self.buffers.len()];
        for (position, step) in self.steps.iter().enumerate() {
            step.outputs.iter().for_each(|output| producers[output.buffer] = Some(position));
        }
        producers
    }

    /// The first and the last step that read each buffer. What outlives the run is read by step `usize::MAX`.
    fn readers(&self) -> Vec<Option<(usize, usize)>> {
        let mut readers = vec![None; self.buffers.len()];
        let steps =
            self.steps.iter().enumerate().flat_map(|(position, step)| step.inputs.iter().map(move |x| (position, x)));
        for (position, value) in steps.chain(self.results.iter().chain(&self.updates).map(|value| (usize::MAX, value)))
        {
            readers[value.buffer].get_or_insert((position, position)).1 = position;
        }
        readers
    }

    /// Whether `value` is the whole of a buffer that a step writes, in memory order.
    fn is_whole_in_order(&self, value: &Value) -> bool {
        let (layout, buffer) = (&value.spec.layout, &self.buffers[value.buffer]);
        matches!(buffer.home, Home::Temporary) && layout.is_contiguous() && layout.numel() == buffer.spec.layout.numel()
    }
}

impl Buffer {
    fn bytes(&self) -> usize {
        self.spec.layout.extent() * self.spec.dtype.size_of()
    }
}
