//! A program bound to its arrays, and the loop over blocks.

use std::ops::Range;

use smallvec::SmallVec;

use gannet_base::program::Work;

use super::opcodes::Compute;
use super::places::{Chain, Place};
use super::{Instruction, Opcode, Program};
use crate::buffer::Scratch;
use crate::gemm::steps;
use crate::math::PREFETCH_DISTANCE;
use crate::pool::{self, Shared};
use crate::{ArrayMut, ArrayRef, Dtype, Layout, Result, convert, copy, strided};

/// The registers together fill about half of a first-level cache.
const REGISTER_BYTES: usize = 16 << 10;
const SHORTEST_BLOCK: usize = 128;
const LONGEST_BLOCK: usize = 1024;
/// The block of a program that fetches the next one while a function computes: both must stay in cache (`chain_1m`).
const OVERLAPPED_BYTES: usize = 2 << 10;
/// Tasks start at multiples of this, so that no two write to one cache line.
const ALIGNMENT: usize = 64;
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

/// Runs `program` on every element, on the pool, computing in `compute`. See [`Job::new`] for the arguments.
pub fn run_as(
    compute: Dtype,
    program: &Program,
    parameters: &[f64],
    inputs: &[ArrayRef],
    outputs: &mut [ArrayMut],
) -> Result {
    if let [out] = outputs
        && let Some(result) = run_single(program, inputs, out)
    {
        return result;
    }
    run_job(compute, program, parameters, inputs, outputs)
}

/// Kept apart, so that the commonest case does not set up its large stack frame.
#[inline(never)]
fn run_job(
    compute: Dtype,
    program: &Program,
    parameters: &[f64],
    inputs: &[ArrayRef],
    outputs: &mut [ArrayMut],
) -> Result {
    let job = Job::new(compute, program, parameters, outputs[0].layout(), inputs, outputs)?;
    // SAFETY: the ranges are disjoint.
    split(job.len, program, |range| unsafe { job.run([range].into_iter()) })
}

#[inline(never)]
fn split(len: usize, program: &Program, task: impl Fn(Range<usize>) -> Result + Sync) -> Result {
    pool::try_for_ranges(len.div_ceil(ALIGNMENT), ALIGNMENT * program.cost(), |lines| {
        task(lines.start * ALIGNMENT..len.min(lines.end * ALIGNMENT))
    })
}

/// The commonest case, which needs no set-up: one operation on contiguous floats of one size and type.
#[inline(always)]
fn run_single(program: &Program, inputs: &[ArrayRef], out: &mut ArrayMut) -> Option<Result> {
    let ((opcode, [a, b, c]), dtype, len) = (program.single?, out.dtype(), out.layout().numel());
    let is_unlike =
        |array: &ArrayRef| array.dtype() != dtype || array.layout().numel() != len || !array.layout().is_contiguous();
    if !out.layout().is_contiguous() || inputs.iter().any(is_unlike) {
        return None;
    }
    let arguments =
        [Shared::new(inputs[a].address()), Shared::new(inputs[b].address()), Shared::new(inputs[c].address())];
    let out = Shared::new(out.address());
    // SAFETY: every array has `len` elements of this type in a row.
    unsafe {
        match dtype {
            Dtype::F32 => Some(apply_to_all::<f32>(program, opcode, arguments, out, len)),
            Dtype::F64 => Some(apply_to_all::<f64>(program, opcode, arguments, out, len)),
            _ => None,
        }
    }
}

/// # Safety
/// As for [`Compute::apply`].
#[inline(always)]
unsafe fn apply_to_all<T: Compute>(
    program: &Program,
    opcode: Opcode,
    [a, b, c]: [Shared<u8>; 3],
    out: Shared<u8>,
    len: usize,
) -> Result {
    let at = |array: Shared<u8>, start: usize| array.get().cast::<T>().wrapping_add(start);
    // SAFETY: the caller's promise, and the ranges are disjoint.
    unsafe {
        if len <= ALIGNMENT {
            return T::apply(opcode, [at(a, 0), at(b, 0), at(c, 0)], at(out, 0), len);
        }
        split(len, program, move |Range { start, end }| {
            T::apply(opcode, [at(a, start), at(b, start), at(c, start)], at(out, start), end - start)
        })
    }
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
                && job.len >= 4 * (period + LONGEST_BLOCK)
            {
                let (len, size) = (period + LONGEST_BLOCK, input.dtype().size_of());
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
        let streams: SmallVec<[*const T; 8]> =
            operands().filter(is_stream).map(|operand| operand.first.get().cast_const().cast()).collect();
        let gathers = operands().any(|operand| matches!(operand.access, Access::Strided(_)));
        let longest = if passes.can_overlap() && !gathers { OVERLAPPED_BYTES / size_of::<T>() } else { LONGEST_BLOCK };
        let fitting = REGISTER_BYTES / size_of::<T>() / passes.register_count;
        let block = (1 << fitting.clamp(SHORTEST_BLOCK, longest).ilog2()).min(first.len().next_multiple_of(16));
        // Two more registers stage elements of up to eight bytes between their array's layout and type and ours.
        let mut scratch = Scratch::<T>::new((passes.register_count + 2) * block)?;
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
        let mut ranges = std::iter::once(first).chain(ranges).peekable();
        while let Some(range) = ranges.next() {
            assert!(range.end <= self.len, "the range is outside the job");
            let following = ranges.peek().map_or(range.end, |range| range.start);
            for Range { start, end } in steps(range.start, range.end, block) {
                // Mathematical functions leave the memory idle, so they are given the next block to fetch.
                let next = if end < range.end { end } else { following };
                let mut upcoming =
                    streams.iter().map(|first| first.wrapping_add(next).wrapping_byte_sub(PREFETCH_DISTANCE));
                let len = end - start;
                // SAFETY: the block lies inside every array and fits every register. An array that is both read and
                // written is read in place only for a sole output, which the last pass computes.
                unsafe {
                    for &(value, &input) in loads {
                        places[value] = Place::block(self.load(input, start, len, register(value), staging.cast()));
                    }
                    for &(ref work, value) in &passes.list {
                        match *work {
                            Work::Single(opcode, arguments) => {
                                let mut arguments = arguments.map(|a| places[a].at(start).cast_const());
                                if let Opcode::Math(function) = opcode {
                                    let spares = arguments[function.arity()..].iter_mut();
                                    spares.zip(&mut upcoming).for_each(|(spare, next)| *spare = next);
                                }
                                T::apply(opcode, arguments, places[value].at(start), len)?;
                            }
                            Work::Chain(first, ref links) => {
                                let chain = Chain { first, links, places, start };
                                T::chain(&chain, places[value].at(start), len, staging)?;
                            }
                        }
                    }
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
