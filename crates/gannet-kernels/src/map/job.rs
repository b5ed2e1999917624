//! A program bound to its arrays, and the loop over blocks.

use std::ops::Range;

use smallvec::SmallVec;

use gannet_base::program::Work;

use super::integers::narrowest;
use super::opcodes::Compute;
use super::places::{Chains, Place, Upcoming};
use super::{Instruction, Opcode, Program};
use crate::buffer::Scratch;
use crate::copy::Rotation;
use crate::gemm::steps;
use crate::math::PREFETCH_DISTANCE;
use crate::pool::{self, Shared};
use crate::{ArrayMut, ArrayRef, Dtype, Layout, Result, convert, copy, strided};

/// The registers together fill about half of a first-level cache.
const REGISTER_BYTES: usize = 20 << 10;
const SHORTEST_BLOCK: usize = 128;
const LONGEST_BLOCK_BYTES: usize = 4 << 10;
/// The block of a program that fetches the next one while it computes: both must stay in cache (`chain_1m`).
const OVERLAPPED_BYTES: usize = 2 << 10;
/// Arrays smaller than this are likely to be in a core's own caches.
const FETCHED_FROM: usize = 256 << 10;
/// Tasks start at multiples of this, so that no two write to one cache line.
pub(super) const ALIGNMENT: usize = 64;
/// From this size on, an input that lies across the outputs is transposed first instead of gathered.
const TRANSPOSE_FROM: usize = 4096;
/// An input that repeats after at most this many elements, as a bias does, is laid out once instead of for each block.
const LONGEST_PERIOD: usize = 4096;

#[derive(Clone, Copy, PartialEq)]
enum Access {
    /// Element `i` of the job is at position `i`.
    Flat,
    /// One element serves all.
    Scalar,
    /// Element `i` is at position `i % period`, in a copy that runs on for a block past one period.
    Periodic(usize),
    /// Through this entry of `Job::layouts`.
    Strided(usize),
    Rotated(Rotation),
}

#[derive(Clone, Copy)]
struct Operand {
    first: Shared<u8>,
    dtype: Dtype,
    access: Access,
    /// Whether blocks can be used where they lie, without a register.
    direct: bool,
}

/// Values of a program, each with its array.
type Moves<'a> = SmallVec<[(usize, &'a Operand); 8]>;

/// A program with its arrays. Elements are numbered in the memory order of the first output.
pub struct Job<'a> {
    pub(super) program: &'a Program,
    parameters: &'a [f64],
    compute: Dtype,
    len: usize,
    inputs: SmallVec<[Operand; 4]>,
    outputs: SmallVec<[Operand; 2]>,
    layouts: Vec<Layout>,
    copies: Vec<Scratch<u8>>,
}

#[inline(never)]
pub(super) fn split(len: usize, program: &Program, task: impl Fn(Range<usize>) -> Result + Sync) -> Result {
    pool::try_for_ranges(len.div_ceil(ALIGNMENT), ALIGNMENT * program.cost(), |lines| {
        task(lines.start * ALIGNMENT..len.min(lines.end * ALIGNMENT))
    })
}

/// Computes all values for one block, and meanwhile fetches the next.
///
/// # Safety
/// Each value's place is good for `len` elements from `start` on, and so is `spare`. The leaves hold their values, and
/// an array that is both read and written is read in place only for a sole output, which the last pass computes.
#[inline(always)]
pub(super) unsafe fn run_passes<T: Compute>(
    program: &Program,
    places: &[Place<T>],
    start: usize,
    len: usize,
    mut upcoming: &[Upcoming],
    spare: *mut T,
) -> Result {
    let mut runs = program.passes.list.chunk_by(|a, b| a.0.is_chain() && b.0.is_chain()).peekable();
    while let Some(list) = runs.next() {
        let &(Work::Single(opcode, arguments), value) = &list[0] else {
            // Mathematical functions leave the memory idle for longest, so some is left for them.
            let kept = if runs.peek().is_some() { upcoming.len().min(2) } else { 0 };
            let (later, own) = upcoming.split_at(kept);
            upcoming = later;
            // SAFETY: the caller's promise.
            unsafe { T::chains(&Chains { list, places, start, upcoming: own }, len, spare)? };
            continue;
        };
        let mut arguments = arguments.map(|argument| places[argument].at(start).cast_const());
        if let Opcode::Math(function) = opcode {
            for unused in &mut arguments[function.arity()..] {
                if let Some(&(next, _)) = upcoming.split_off_first() {
                    *unused = next.wrapping_sub(PREFETCH_DISTANCE).cast();
                }
            }
        }
        // SAFETY: the caller's promise.
        unsafe { T::apply(opcode, arguments, places[value].at(start), len)? };
    }
    Ok(())
}

/// `layout`, broadcast to `frame` and permuted so that its row-major order is the memory order of `frame`.
pub fn in_order_of(frame: &Layout, layout: &Layout) -> Layout {
    let stretched = layout.broadcast_to(frame.shape()).expect("the inputs broadcast to the outputs");
    if frame.is_contiguous() { stretched } else { stretched.permute(&frame.memory_order()) }
}

impl<'a> Job<'a> {
    /// Binds `program` to `outputs`, which have the shape of `frame`, and `inputs`, which broadcast to it. Any
    /// layouts will do, and an output may be the very same array as an input. If `frame` is contiguous, an input may
    /// instead have any shape with as many elements, which are then taken in row-major order.
    ///
    /// The program's last output may be left without an array, for [`super::reduce`] to consume.
    pub fn new(
        compute: Dtype,
        program: &'a Program,
        parameters: &'a [f64],
        frame: &Layout,
        inputs: &[ArrayRef<'a>],
        outputs: &'a mut [ArrayMut<'_>],
    ) -> Result<Self> {
        assert!(outputs.len() <= program.outputs().len(), "too many outputs");
        let dtypes: SmallVec<[_; 8]> =
            inputs.iter().map(ArrayRef::dtype).chain(outputs.iter().map(ArrayMut::dtype)).collect();
        let (of_inputs, of_outputs) = dtypes.split_at(inputs.len());
        let compute = narrowest(compute, program, parameters, of_inputs, of_outputs);
        let longest_block = LONGEST_BLOCK_BYTES / compute.size_of();
        let mut job = Self {
            program,
            parameters,
            compute,
            len: frame.numel(),
            inputs: SmallVec::new(),
            outputs: SmallVec::new(),
            layouts: Vec::new(),
            copies: Vec::new(),
        };
        for output in outputs.iter() {
            assert!(output.shape() == frame.shape(), "the outputs differ in shape");
            let mut operand = job.bind(output.view(), frame);
            operand.direct &= operand.access == Access::Flat;
            job.outputs.push(operand);
        }
        for &input in inputs {
            let mut operand = job.bind(input, frame);
            if let Access::Strided(layout) = operand.access
                && job.len >= TRANSPOSE_FROM
                && strided::crossing_axis(&job.layouts[layout]).is_some()
                && !job.layouts[layout].is_broadcast()
            {
                let (layout, mut bytes) = (&job.layouts[layout], Scratch::new(job.len * input.dtype().size_of())?);
                copy::copy(input.with_layout(layout), ArrayMut::new(&mut bytes, input.dtype(), &layout.packed()))?;
                (operand.first, operand.access) = (Shared::new(bytes.as_ptr()), Access::Flat);
                job.copies.push(bytes);
            }
            if let Access::Strided(layout) = operand.access
                && let layout = &job.layouts[layout]
                && layout.strides()[0] == 0
                && let period = job.len / layout.shape()[0]
                && period <= LONGEST_PERIOD
                && job.len >= 4 * (period + longest_block)
            {
                let (len, size) = (period + longest_block, input.dtype().size_of());
                let mut bytes = Scratch::<u8>::new(len * size)?;
                // SAFETY: the input has more than `len` elements in this layout, and `bytes` has room for them.
                unsafe { strided::gather(input.address(), input.dtype(), layout, 0, len, bytes.as_mut_ptr()) };
                (operand.first, operand.access) = (Shared::new(bytes.as_ptr()), Access::Periodic(period));
                job.copies.push(bytes);
            }
            // With several outputs, one may be written before the input beneath it has been read for the last time.
            let overwritten =
                program.outputs().len() > 1 && job.outputs.iter().any(|out| out.first.get() == operand.first.get());
            operand.direct &= !overwritten;
            job.inputs.push(operand);
        }
        Ok(job)
    }

    /// Has a contiguous input read as if it had been rotated.
    pub(super) fn rotate(&mut self, input: usize, rotation: Rotation) {
        assert!(self.inputs[input].access == Access::Flat && rotation.fits(self.len), "the input cannot be rotated so");
        self.inputs[input].access = Access::Rotated(rotation);
    }

    /// Computes every element, on the pool.
    pub(super) fn run_all(&self) -> Result {
        // SAFETY: the ranges are disjoint.
        split(self.len, self.program, |range| unsafe { self.run([range].into_iter()) })
    }

    fn bind(&mut self, array: ArrayRef, frame: &Layout) -> Operand {
        let layout = array.layout();
        let access = if layout.numel() == self.len && layout.is_contiguous() && frame.is_contiguous() {
            Access::Flat
        } else if layout.repeats_one_element() {
            Access::Scalar
        } else {
            let ordered = match layout.numel() == self.len && frame.is_contiguous() {
                true => *layout,
                false => in_order_of(frame, layout),
            };
            if ordered.is_contiguous() {
                Access::Flat
            } else {
                self.layouts.extend(Layout::merge_axes([&ordered]));
                Access::Strided(self.layouts.len() - 1)
            }
        };
        let dtype = array.dtype();
        Operand { first: Shared::new(array.address()), dtype, access, direct: dtype == self.compute }
    }

    /// Computes the elements in `ranges` on this thread. The first range is the longest.
    ///
    /// # Safety
    /// No other thread runs any of these elements at the same time.
    pub unsafe fn run(&self, mut ranges: impl Iterator<Item = Range<usize>>) -> Result {
        // SAFETY: the caller's promise.
        unsafe { self.run_into(&mut ranges, None) }
    }

    /// [`Self::run`], with the program's last output going to `last`, in the compute type, for the one range.
    pub(super) unsafe fn run_into(
        &self,
        ranges: &mut dyn Iterator<Item = Range<usize>>,
        last: Option<*mut u8>,
    ) -> Result {
        // SAFETY: the caller's promise, and the type is the job's.
        unsafe {
            match self.compute {
                Dtype::F32 => self.run_as::<f32>(ranges, last),
                Dtype::F64 => self.run_as::<f64>(ranges, last),
                Dtype::I32 => self.run_as::<i32>(ranges, last),
                Dtype::U8 => self.run_as::<u8>(ranges, last),
                _ => self.run_as::<i64>(ranges, last),
            }
        }
    }

    unsafe fn run_as<T: Compute>(
        &self,
        ranges: &mut dyn Iterator<Item = Range<usize>>,
        last: Option<*mut u8>,
    ) -> Result {
        let Some(first) = ranges.next().filter(|range| !range.is_empty()) else { return Ok(()) };
        let program = self.program;
        let last = last.map(|last| {
            let first = Shared::new(last.wrapping_sub(first.start * size_of::<T>()));
            Operand { first, dtype: T::TYPE, access: Access::Flat, direct: true }
        });
        let outputs = || self.outputs.iter().chain(&last).zip(program.outputs());
        let (passes, operands) = (&program.passes, || self.inputs.iter().chain(&self.outputs));
        let is_stream = |operand: &&Operand| operand.access == Access::Flat && operand.direct;
        let is_large = self.len * size_of::<T>() >= FETCHED_FROM;
        let streams: SmallVec<[Upcoming; 8]> = operands()
            .filter(|operand| is_large && operand.access == Access::Flat)
            .map(|operand| (operand.first.get().cast_const(), operand.dtype.size_of()))
            .collect();
        let longest = if streams.is_empty() { LONGEST_BLOCK_BYTES } else { OVERLAPPED_BYTES } / size_of::<T>();
        let fitting = REGISTER_BYTES / size_of::<T>() / passes.register_count;
        let block = (1 << fitting.clamp(SHORTEST_BLOCK, longest).ilog2()).min(first.len().next_multiple_of(16));
        // More registers stage elements of up to eight bytes between their array's layout and type and ours.
        let mut scratch = Scratch::<T>::new((passes.register_count + 8 / size_of::<T>()) * block)?;
        let base = scratch.as_mut_ptr();
        let register = |value: usize| base.wrapping_add(passes.registers[value] * block);
        let staging = base.wrapping_add(passes.register_count * block);
        let mut places: SmallVec<[Place<T>; 32]> =
            (0..program.instructions().len()).map(register).map(Place::block).collect();

        let (mut loads, mut stores) = (Moves::new(), Moves::new());
        for (value, instruction) in program.instructions().iter().enumerate() {
            let mut uniform = T::zeroed();
            match *instruction {
                Instruction::Constant(bits) => uniform = T::number(f64::from_bits(bits)),
                Instruction::Parameter(number) => uniform = T::number(self.parameters[number]),
                Instruction::Input(number) => {
                    let input = &self.inputs[number];
                    if is_stream(&input) {
                        places[value] = Place::array(input.first.get().cast());
                        continue;
                    } else if input.access != Access::Scalar {
                        loads.push((value, input));
                        continue;
                    }
                    // SAFETY: the input has an element.
                    unsafe { convert::run(input.first.get(), input.dtype, (&raw mut uniform).cast(), T::TYPE, 1) };
                }
                Instruction::Apply(..) => continue,
            }
            // SAFETY: a register has `block` elements of the scratch area to itself.
            unsafe { std::slice::from_raw_parts_mut(register(value), block) }.fill(uniform);
        }
        for (output, &value) in outputs() {
            let is_computed = matches!(program.instructions()[value], Instruction::Apply(..));
            if output.direct && is_computed && !places[value].is_array() {
                places[value] = Place::array(output.first.get().cast());
            } else {
                stores.push((value, output));
            }
        }

        let (places, streams, loads, stores) = (&mut places[..], &streams[..], &loads[..], &stores[..]);
        let mut upcoming: SmallVec<[Upcoming; 8]> = SmallVec::from_slice(streams);
        let upcoming = &mut upcoming[..];
        let mut ranges = std::iter::once(first).chain(ranges).peekable();
        while let Some(range) = ranges.next() {
            assert!(range.end <= self.len, "the range is outside the job");
            let following = ranges.peek().map_or(range.end, |range| range.start);
            for Range { start, end } in steps(range.start, range.end, block) {
                let next = if end < range.end { end } else { following };
                for (place, &(first, size)) in upcoming.iter_mut().zip(streams) {
                    place.0 = first.wrapping_add(next * size);
                }
                let len = end - start;
                // SAFETY: the block lies inside every array and fits every register. An array that is both read and
                // written is read in place only for a sole output, which the last pass computes.
                unsafe {
                    for &(value, &input) in loads {
                        places[value] = Place::block(self.load(input, start, len, register(value), staging.cast()));
                    }
                    run_passes(program, places, start, len, upcoming, staging)?;
                    for &(value, &output) in stores {
                        self.store(output, start, len, places[value].at(start), staging.cast());
                    }
                }
            }
        }
        Ok(())
    }

    /// Returns where the block of `input` can be read: in its array, or in `register`.
    #[inline]
    unsafe fn load<T: Compute>(
        &self,
        input: Operand,
        start: usize,
        len: usize,
        register: *mut T,
        staging: *mut u8,
    ) -> *mut T {
        let (first, size) = (input.first.get(), input.dtype.size_of());
        // SAFETY: the caller's block lies inside the array and fits both `register` and `staging`.
        unsafe {
            let run = match input.access {
                Access::Scalar => return register,
                Access::Flat => first.add(start * size),
                Access::Periodic(period) => first.add(start % period * size),
                Access::Rotated(rotation) => match rotation.run_at(start, len) {
                    Some(position) => first.add(position * size),
                    None => {
                        let packed = if input.dtype == T::TYPE { register.cast() } else { staging };
                        rotation.gather(first, size, start..start + len, packed);
                        if input.dtype == T::TYPE {
                            return register;
                        }
                        staging
                    }
                },
                Access::Strided(layout) => match strided::run_at(&self.layouts[layout], start, len) {
                    Some(distance) => first.offset(distance * size as isize),
                    None if input.dtype == T::TYPE => {
                        strided::gather(first, input.dtype, &self.layouts[layout], start, len, register.cast());
                        return register;
                    }
                    None => {
                        strided::gather(first, input.dtype, &self.layouts[layout], start, len, staging);
                        staging
                    }
                },
            };
            if input.direct {
                return run.cast();
            }
            convert::run(run, input.dtype, register.cast(), T::TYPE, len);
            register
        }
    }

    #[inline]
    unsafe fn store<T: Compute>(&self, output: Operand, start: usize, len: usize, values: *const T, staging: *mut u8) {
        let (first, size) = (output.first.get(), output.dtype.size_of());
        // SAFETY: the caller's block lies inside the array and fits `staging`.
        unsafe {
            if let Access::Strided(layout) = output.access {
                convert::run(values.cast(), T::TYPE, staging, output.dtype, len);
                strided::scatter(first, output.dtype, &self.layouts[layout], start, len, staging);
            } else if values.cast() != first.wrapping_add(start * size).cast_const() || output.dtype != T::TYPE {
                convert::run(values.cast(), T::TYPE, first.wrapping_add(start * size), output.dtype, len);
            }
        }
    }
}
