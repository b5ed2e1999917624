//! Running a plan: the storage of its buffers, and its kernels.

use std::sync::OnceLock;

use gannet_core::ir::{self, Op, Runs, Spec};
use gannet_core::{Device, Result, Tensor, profile};
use gannet_kernels::buffer::Buffer as Memory;
use gannet_kernels::map::{self, Job};
use gannet_kernels::{self as kernels, ArrayMut, ArrayRef, Layout};
use smallvec::SmallVec;

use super::{Group, Home, Schedule, Step, Value, Work};
use crate::registry::UserKernel;
use crate::tracer::is_like;

const OP: &str = "compile";

/// The values of a plan's `Var`s for one run.
pub(crate) struct State<'a> {
    pub(crate) read: &'a [Tensor],
    pub(crate) written: &'a mut [Tensor],
}

impl Schedule {
    /// Runs the steps and returns the results; `None`, with nothing changed, if an operand is not as it was traced.
    pub(crate) fn run(&self, arguments: &[&Tensor], state: State) -> Result<Option<Vec<Tensor>>> {
        let arena = Memory::new(self.arena_bytes).map_err(|error| ir::kernel_error(OP, &[], error))?;
        let (mut bases, mut fresh) = (Vec::with_capacity(self.buffers.len()), SmallVec::<[(usize, Tensor); 2]>::new());
        for (number, buffer) in self.buffers.iter().enumerate() {
            let (given, first) = match buffer.home {
                Home::Argument(place) => (ir::spec(arguments[place]), read_address(arguments[place])?),
                Home::Read(place) => (ir::spec(&state.read[place]), read_address(&state.read[place])?),
                Home::Constant(ref tensor) => (&buffer.spec, read_address(tensor)?),
                Home::Written(place) => {
                    let first = match self.updates[place].buffer == number {
                        true => write_address(&mut state.written[place])?,
                        false => read_address(&state.written[place])?,
                    };
                    (ir::spec(&state.written[place]), first)
                }
                Home::Fresh => {
                    let mut tensor = ir::allocate(OP, &buffer.spec)?;
                    bases.push(write_address(&mut tensor)?);
                    fresh.push((number, tensor));
                    continue;
                }
                Home::Arena(start) => {
                    bases.push(arena.as_ptr().wrapping_add(start));
                    continue;
                }
                // A temporary that was never placed has no elements, or is never used.
                Home::Temporary | Home::Same(_) => {
                    bases.push(arena.as_ptr());
                    continue;
                }
            };
            if !is_like(given, &buffer.spec) {
                return Ok(None);
            }
            bases.push(first.wrapping_sub(buffer.spec.layout.offset() * buffer.spec.dtype.size_of()));
        }
        for (number, buffer) in self.buffers.iter().enumerate() {
            if let Home::Same(other) = buffer.home {
                bases[number] = bases[other];
            }
        }

        let on_cpu = |step: &Step, bases: &[*mut u8]| {
            let label = || profile::describe(&step.name(), step.inputs.iter().map(|input| &input.spec));
            // SAFETY: each base is that of memory like its buffer's spec, kept alive here; values lie inside their
            // buffers; and planning lets an output share memory with an input only where the kernel allows it.
            profile::timed(label, || unsafe { step.run(bases) })
        };
        match () {
            #[cfg(feature = "any-gpu")]
            () if !self.stages.is_empty() => {
                let given = |buffer: &super::Buffer| match buffer.home {
                    Home::Argument(place) => Some(arguments[place].detach()),
                    Home::Read(place) => Some(state.read[place].clone()),
                    Home::Written(place) => Some(state.written[place].clone()),
                    Home::Constant(ref tensor) => Some(tensor.clone()),
                    _ => None,
                };
                let mut tensors: Vec<_> = self.buffers.iter().map(given).collect();
                fresh.iter().for_each(|(number, tensor)| tensors[*number] = Some(tensor.clone()));
                self.run_stages(&mut tensors, |step, tensors| {
                    // A download has replaced the tensor that was made for it.
                    for input in
                        step.inputs.iter().filter(|input| matches!(self.buffers[input.buffer].home, Home::Fresh))
                    {
                        bases[input.buffer] =
                            tensors[input.buffer].as_ref().map_or(Ok(bases[input.buffer]), read_address)?;
                    }
                    on_cpu(step, &bases)
                })?;
                fresh
                    .iter_mut()
                    .for_each(|(number, tensor)| *tensor = tensors[*number].take().expect("it was put there"));
            }
            () => self.steps.iter().try_for_each(|step| on_cpu(step, &bases))?,
        }

        let tensor_of = |value: &Value| {
            let whole = &fresh[fresh.binary_search_by_key(&value.buffer, |entry| entry.0).ok()?].1;
            Some(if *ir::spec(whole) == value.spec { whole.clone() } else { ir::view(whole, value.spec.layout) })
        };
        for (slot, update) in state.written.iter_mut().zip(&self.updates) {
            if let Some(replacement) = tensor_of(update) {
                *slot = replacement;
            }
        }
        Ok(Some(self.results.iter().filter_map(tensor_of).collect()))
    }
}

/// Null for a tensor on a GPU, which no step of the CPU's touches.
fn read_address(tensor: &Tensor) -> Result<*mut u8> {
    if tensor.device() != Device::Cpu && ir::symbol(tensor).is_none() {
        return Ok(std::ptr::null_mut());
    }
    Ok(ir::array(OP, tensor)?.address().cast_mut())
}

/// Whoever else holds the tensor keeps the old values.
fn write_address(tensor: &mut Tensor) -> Result<*mut u8> {
    if !ir::is_unique(tensor) {
        *tensor = ir::relaid(OP, tensor, ir::spec(tensor).layout.packed_in_order())?;
    }
    if tensor.device() == Device::Cpu { Ok(ir::array_mut(OP, tensor)?.address()) } else { read_address(tensor) }
}

fn copy_of(array: ArrayRef) -> Result<Tensor> {
    let spec = Spec::new(array.dtype(), array.layout().packed_in_order());
    let mut copy = ir::allocate(OP, &spec)?;
    kernels::copy::copy(array, ir::array_mut(OP, &mut copy)?).map_err(|error| ir::kernel_error(OP, &[&spec], error))?;
    Ok(copy)
}

impl Step {
    /// # Safety
    /// Each of the step's values is valid at its buffer's entry of `bases`, and aliased only as planned.
    unsafe fn run(&self, bases: &[*mut u8]) -> Result<()> {
        let (mut inputs, mut outputs) = (SmallVec::<[ArrayRef; 8]>::new(), SmallVec::<[ArrayMut; 4]>::new());
        // SAFETY: the caller's promise.
        unsafe {
            inputs
                .extend(self.inputs.iter().map(|x| ArrayRef::from_raw(bases[x.buffer], x.spec.dtype, &x.spec.layout)));
            outputs
                .extend(self.outputs.iter().map(|y| ArrayMut::from_raw(bases[y.buffer], y.spec.dtype, &y.spec.layout)));
        }
        let (name, result) = match &self.work {
            Work::Op(op) => (op.name(), op.run(&inputs, &mut outputs)),
            Work::User(kernel) => (OP, run_user_kernel(kernel, &inputs, outputs[0].reborrow())?),
            Work::Copy => ("copy", kernels::copy::copy(inputs[0], outputs[0].reborrow())),
            Work::Fused(group) => {
                (group.names[0], map::run_as(group.compute, &group.program, &[], &inputs, &mut outputs))
            }
            Work::Epilogue { op, arity, group } => {
                (op.name(), run_with_epilogue(&**op, &inputs, *arity, group, &mut outputs))
            }
            Work::Reduce { group, fold, shape } => {
                let folded = outputs.pop().expect("the last output is the reduction's");
                let job = Job::new(group.compute, &group.program, &[], &flat(group), &inputs, &mut outputs);
                (group.names[0], job.and_then(|job| map::reduce(&job, *fold, *shape, folded)))
            }
        };
        result.map_err(|error| {
            ir::kernel_error(name, &self.inputs.iter().map(|input| &input.spec).collect::<Vec<_>>(), error)
        })
    }
}

fn flat(group: &Group) -> Layout {
    Layout::contiguous(&[group.len]).expect("it is the length of a layout")
}

/// A user's kernel may keep the tensors that it is given, so they cannot lie in the arena.
fn run_user_kernel(kernel: &UserKernel, inputs: &[ArrayRef], output: ArrayMut) -> Result<kernels::Result> {
    let inputs = inputs.iter().map(|&input| copy_of(input)).collect::<Result<Vec<_>>>()?;
    let result = kernel.compute(&crate::refs(&inputs))?;
    Ok(kernels::copy::copy(ir::array(OP, &result)?, output))
}

fn run_with_epilogue(
    op: &dyn Op,
    inputs: &[ArrayRef],
    arity: usize,
    group: &Group,
    outputs: &mut [ArrayMut],
) -> kernels::Result {
    let (frame, (first, rest)) = (flat(group), outputs.split_at_mut(1));
    // SAFETY: the op's output is dense from position 0, and the job reads a part only after the op has finished it.
    let intermediate = unsafe { ArrayRef::from_raw(first[0].address(), first[0].dtype(), &frame) };
    let operands: SmallVec<[ArrayRef; 8]> = inputs[arity..].iter().copied().chain([intermediate]).collect();
    let (job, failure) = (Job::new(group.compute, &group.program, &[], &frame, &operands, rest)?, OnceLock::new());
    op.run_then(&inputs[..arity], first, &|Runs { start, len, count, stride }| {
        let (len, count) = if len == stride { (len * count, 1) } else { (len, count) };
        let ranges = (0..count).map(|run| start + run * stride).map(|start| start..start + len);
        // SAFETY: the op reports each element once.
        if let Err(error) = unsafe { job.run(ranges) } {
            let _ = failure.set(error);
        }
    })?;
    failure.into_inner().map_or(Ok(()), Err)
}
