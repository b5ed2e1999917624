//! Running a plan: the storage of its buffers, and its kernels.

use gannet_core::ir::{self, Epilogue, Routine};
use gannet_core::{Device, Result, Tensor, error, profile};
use gannet_kernels::buffer::Buffer as Memory;
use gannet_kernels::map::{self, Job};
use gannet_kernels::{self as kernels, ArrayMut, ArrayRef, Layout, pool};
use smallvec::SmallVec;

#[cfg(feature = "any-gpu")]
use super::script::{Part, Scripted};
use super::stages::Task;
use super::{Group, Schedule, Step, Storage, Value, Work, kernel_of};
use crate::refs;

const OP: &str = "compile";

/// A plan with memory for each of its buffers. It borrows the inputs, which keeps their memory alive and as it is.
pub(super) struct Frame<'a> {
    schedule: &'a Schedule,
    arguments: &'a [&'a Tensor],
    written: &'a mut [Tensor],
    _arena: Memory,
    /// The address from which each buffer's positions count, if it is on the CPU.
    pub(super) bases: Vec<*mut u8>,
    /// The tensor of each buffer that has one. Without stages, only `fresh` is kept.
    tensors: Vec<Option<Tensor>>,
    /// The buffers that were made when the run began, in order.
    fresh: SmallVec<[(usize, Tensor); 2]>,
}

impl Schedule {
    /// Runs the steps and returns the results; `None`, with nothing changed, if an input is not as it was traced.
    pub(crate) fn run(&self, arguments: &[&Tensor], written: &mut [Tensor]) -> Result<Option<Vec<Tensor>>> {
        let Some(mut frame) = Frame::new(self, arguments, written)? else { return Ok(None) };
        frame.run()?;
        Ok(Some(frame.finish()))
    }

    /// [`Self::run`] on inputs that it has just been planned for.
    pub(crate) fn run_exactly(&self, arguments: &[&Tensor], written: &mut [Tensor]) -> Result<Vec<Tensor>> {
        self.run(arguments, written)?.ok_or_else(layout_mismatch)
    }
}

pub(super) fn layout_mismatch() -> gannet_core::Error {
    error!(Graph, OP, "a plan was given tensors in other layouts than it was made for")
}

impl<'a> Frame<'a> {
    /// `None` if an input is not as it was traced.
    pub(super) fn new(
        schedule: &'a Schedule,
        arguments: &'a [&'a Tensor],
        written: &'a mut [Tensor],
    ) -> Result<Option<Self>> {
        let arena = Memory::new(schedule.arena_bytes).map_err(|error| ir::kernel_error(OP, &[], error))?;
        let mut bases = Vec::with_capacity(schedule.buffers.len());
        let mut fresh = SmallVec::new();
        for (number, buffer) in schedule.buffers.iter().enumerate() {
            let (given, first) = match buffer.storage {
                Storage::Argument(place) => (ir::spec(arguments[place]), read_address(arguments[place])?),
                Storage::Constant(ref tensor) => (&buffer.spec, read_address(tensor)?),
                Storage::Written(place) => {
                    let is_overwritten = schedule.updates[place].buffer == number;
                    let first =
                        if is_overwritten { write_address(&mut written[place]) } else { read_address(&written[place]) };
                    (ir::spec(&written[place]), first?)
                }
                Storage::Fresh => {
                    let mut tensor = ir::allocate(OP, &buffer.spec)?;
                    bases.push(write_address(&mut tensor)?);
                    fresh.push((number, tensor));
                    continue;
                }
                Storage::Arena(start) => {
                    bases.push(arena.as_ptr().wrapping_add(start));
                    continue;
                }
                // A temporary that was never placed has no elements, or is never used. The others come later.
                Storage::Temporary | Storage::Alias(_) | Storage::Passed => {
                    bases.push(arena.as_ptr());
                    continue;
                }
            };
            if !given.is_like(&buffer.spec) {
                return Ok(None);
            }
            bases.push(first.wrapping_sub(buffer.spec.layout.offset() * buffer.spec.dtype.size_of()));
        }
        for (number, buffer) in schedule.buffers.iter().enumerate() {
            if let Storage::Alias(other) = buffer.storage {
                bases[number] = bases[other];
            }
        }
        Ok(Some(Self { schedule, arguments, written, _arena: arena, bases, tensors: Vec::new(), fresh }))
    }

    /// Runs every step once. If one fails, what earlier ones have overwritten is put back.
    pub(super) fn run(&mut self) -> Result<()> {
        let (schedule, mut reached) = (self.schedule, 0);
        self.check_interrupt()?;
        let outcome = if schedule.stages.is_empty() {
            schedule.steps.iter().try_for_each(|step| {
                self.check_interrupt()?;
                self.run_kernel(step)?;
                self.look_ahead(reached);
                reached += 1;
                Ok(())
            })
        } else {
            self.run_stages(&mut reached)
        };
        let outcome =
            outcome.and_then(|()| schedule.awaited.iter().try_for_each(|&device| ir::await_checks(OP, device)));
        if outcome.is_err() {
            self.undo(reached)?;
        }
        outcome
    }

    /// A plan that writes `Var`s is all or nothing, and can be undone only up to its last step that may fail.
    #[inline]
    fn check_interrupt(&self) -> Result<()> {
        if self.schedule.writes_vars { Ok(()) } else { ir::check_interrupt(OP) }
    }

    /// Puts back what the steps before the position `reached` have overwritten.
    fn undo(&self, reached: usize) -> Result<()> {
        let schedule = self.schedule;
        #[cfg(feature = "any-gpu")]
        for device in schedule.undoing_gpus() {
            if schedule.undoing(device, reached).next().is_some() {
                let script = Scripted::new(schedule, Part::Undo(device, reached, ir::gpu::Writes::Always))?;
                script.run(schedule, &self.tensors)?;
            }
        }
        schedule.undoing(Device::Cpu, reached).try_for_each(|undo| self.run_kernel(undo))
    }

    /// Starts to fetch what the steps after `position` read.
    fn look_ahead(&self, position: usize) {
        let Some(stream) = self.schedule.streams.get(position) else { return };
        if let Some(stream) = stream {
            pool::expect_to_read(self.bases[stream.buffer].wrapping_add(stream.first_byte), stream.bytes);
        }
        // The weights drive even the plan out of the caches.
        if let Some(later) = self.schedule.steps.get(position + 2) {
            pool::fetch(&later.inputs);
            pool::fetch(&later.outputs);
        }
    }

    fn run_kernel(&self, step: &Step) -> Result<()> {
        let label = || profile::describe(&step.name(), &specs_of(&step.inputs), &specs_of(&step.outputs));
        // SAFETY: each base is that of memory like its buffer's spec, kept alive by this frame; values lie inside their
        // buffers; and planning lets an output share memory with an input only where its `Kernel` allows that.
        profile::timed(label, || unsafe { step.run(&self.bases) })
    }

    /// `reached` becomes the position of the step that is running.
    fn run_stages(&mut self, reached: &mut usize) -> Result<()> {
        let schedule = self.schedule;
        let given = |buffer: &super::Buffer| match buffer.storage {
            Storage::Argument(place) => Some(self.arguments[place].detach()),
            Storage::Written(place) => Some(self.written[place].clone()),
            Storage::Constant(ref tensor) => Some(tensor.clone()),
            _ => None,
        };
        self.tensors = schedule.buffers.iter().map(given).collect();
        self.fresh.iter().for_each(|(number, tensor)| self.tensors[*number] = Some(tensor.clone()));
        for stage in &schedule.stages {
            *reached = match &stage.task {
                &Task::Step(position) => position,
                #[cfg(feature = "any-gpu")]
                Task::Script(script) => script.part.start(),
            };
            self.check_interrupt()?;
            for &buffer in &stage.begins {
                let mut tensor = ir::allocate(OP, &schedule.buffers[buffer].spec)?;
                self.bases[buffer] = write_address(&mut tensor)?;
                self.tensors[buffer] = Some(tensor);
            }
            match stage.task {
                Task::Step(position) => match &schedule.steps[position] {
                    step @ Step { work: Work::Routine(op, _), .. } => {
                        self.run_routine(op.routine().expect("the op of such a step has a routine"), step)?;
                    }
                    step => self.run_kernel(step)?,
                },
                #[cfg(feature = "any-gpu")]
                Task::Script(ref script) => script.run(schedule, &self.tensors)?,
            }
            stage.ends.iter().for_each(|&buffer| self.tensors[buffer] = None);
        }
        *reached = schedule.steps.len();
        Ok(())
    }

    fn run_routine(&mut self, routine: &dyn Routine, step: &Step) -> Result<()> {
        let inputs: Vec<_> = step.inputs.iter().filter_map(|input| self.tensor_of(input)).collect();
        let outputs = ir::untraced(&|| routine.call(&refs(&inputs)))?;
        assert!(outputs.len() == step.outputs.len(), "a routine gives the outputs that it has announced");
        for (mut tensor, Value { buffer, spec }) in outputs.into_iter().zip(&step.outputs) {
            let given = ir::spec(&tensor);
            assert!((given.dtype, given.device, given.shape()) == (spec.dtype, spec.device, spec.shape()));
            if !given.is_like(spec) {
                tensor = ir::relaid(OP, &tensor, spec.layout)?;
            }
            self.bases[*buffer] = read_address(&tensor)?;
            self.tensors[*buffer] = Some(tensor);
        }
        Ok(())
    }

    /// `value` as a tensor, if its buffer is one.
    fn tensor_of(&self, value: &Value) -> Option<Tensor> {
        let whole = match self.fresh.binary_search_by_key(&value.buffer, |entry| entry.0) {
            Ok(place) => &self.fresh[place].1,
            Err(_) => self.tensors.get(value.buffer)?.as_ref()?,
        };
        let traced = &self.schedule.buffers[value.buffer].spec;
        if *traced == value.spec {
            return Some(whole.clone());
        }
        Some(ir::view(whole, moved_along(&value.spec.layout, traced.layout.offset(), whole)))
    }

    /// Replaces the inputs that were not overwritten, and returns the results.
    fn finish(self) -> Vec<Tensor> {
        let schedule = self.schedule;
        for (place, update) in schedule.updates.iter().enumerate() {
            if !matches!(schedule.buffers[update.buffer].storage, Storage::Written(_)) {
                self.written[place] = self.tensor_of(update).expect("a replacement has a tensor");
            }
        }
        schedule.results.iter().map(|result| self.tensor_of(result).expect("a result has a tensor")).collect()
    }
}

/// `part` of a tensor that began at `offset` when it was traced, in the memory of `whole`, which may begin elsewhere.
pub(super) fn moved_along(part: &Layout, offset: usize, whole: &Tensor) -> Layout {
    let moved = (part.offset() + ir::spec(whole).layout.offset()).checked_sub(offset).filter(|_| part.numel() > 0);
    moved.and_then(|offset| Layout::strided(part.shape(), part.strides(), offset)).unwrap_or(*part)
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

impl Step {
    /// # Safety
    /// Each of the step's values is valid at its buffer's entry of `bases`, and aliased only as planned.
    unsafe fn run(&self, bases: &[*mut u8]) -> Result<()> {
        let (mut inputs, mut outputs) = (SmallVec::<[ArrayRef; 8]>::new(), SmallVec::<[ArrayMut; 4]>::new());
        for x in &self.inputs {
            // SAFETY: the caller's promise.
            inputs.push(unsafe { ArrayRef::from_raw(bases[x.buffer], x.spec.dtype, &x.spec.layout) });
        }
        for y in &self.outputs {
            // SAFETY: the caller's promise.
            outputs.push(unsafe { ArrayMut::from_raw(bases[y.buffer], y.spec.dtype, &y.spec.layout) });
        }
        let (name, result) = match &self.work {
            Work::Op(op) => (op.name(), kernel_of(op).run(&inputs, &mut outputs)),
            Work::Routine(..) => unreachable!("a routine takes tensors"),
            Work::Copy => ("copy", kernels::copy::copy(inputs[0], outputs[0].reborrow())),
            Work::Fused(Group { program, compute, names, rotations, .. }) if !rotations.is_empty() => {
                (names[0], map::run_rotated(*compute, program, &[], &inputs, rotations, &mut outputs))
            }
            Work::Fused(group) => {
                (group.names[0], map::run_as(group.compute, &group.program, &[], &inputs, &mut outputs))
            }
            Work::Epilogue { op, arity, group } => {
                let (own, others) = inputs.split_at(*arity);
                let output = outputs.remove(0);
                let epilogue =
                    Epilogue { program: &group.program, compute: group.compute, inputs: others, outputs: &mut outputs };
                (op.name(), kernel_of(op).run_with_epilogue(own, output, epilogue))
            }
            Work::Reduce { group, fold, shape } => {
                let folded = outputs.pop().expect("the last output is the reduction's");
                let flat = Layout::contiguous(&[group.len]).expect("it is the length of a layout");
                let job = Job::new(group.compute, &group.program, &[], &flat, &inputs, &mut outputs);
                (group.names[0], job.and_then(|job| map::reduce(&job, *fold, *shape, folded)))
            }
        };
        result.map_err(|error| ir::kernel_error(name, &specs_of(&self.inputs), error))
    }
}

fn specs_of(values: &[Value]) -> Vec<&ir::Spec> {
    values.iter().map(|value| &value.spec).collect()
}
