//! The loop over a job's elements: a block at a time, with the program's values in the first-level cache.

use std::ops::Range;

use gannet_base::program::Work;
use smallvec::SmallVec;

use super::job::{Access, Job, Operand};
use super::opcodes::Compute;
use super::places::{Chains, PIECE_BYTES, Place, Upcoming};
use super::{Instruction, Opcode, Program};
use crate::buffer::Scratch;
use crate::math::PREFETCH_DISTANCE;
use crate::pool::Shared;
use crate::ranges::steps;
use crate::simd::MAX_LANES;
use crate::strided::{self, Plane};
use crate::{Dtype, Result, convert};

/// The registers together fill about half of a first-level cache.
const REGISTER_BYTES: usize = 20 << 10;
const SHORTEST_BLOCK: usize = 128;
pub(super) const LONGEST_BLOCK_BYTES: usize = 4 << 10;
/// Arrays smaller than this are likely to be in a core's own caches.
const FETCHED_FROM: usize = 256 << 10;

/// Values of a program, each with its array.
type Moves<'a> = SmallVec<[(usize, &'a Operand); 8]>;

/// A program's values on one thread.
pub(super) struct Values<'a, T> {
    pub places: SmallVec<[Place<T>; 32]>,
    /// The registers, of `block` elements each, and then room to stage as many of up to eight bytes.
    registers: *mut T,
    pub block: usize,
    /// The values that are used where they lie in a flat array; and those that need more to be read, or written.
    arrays: Moves<'a>,
    pub loads: Moves<'a>,
    pub stores: Moves<'a>,
    /// The first element of each array that is fetched ahead, and the same from the next block on.
    fetched: SmallVec<[Upcoming; 8]>,
    pub upcoming: SmallVec<[Upcoming; 8]>,
}

impl<T> Values<'_, T> {
    #[inline(always)]
    fn register(&self, number: usize) -> *mut T {
        self.registers.wrapping_add(number * self.block)
    }

    /// Moves on to the block that begins with element `start`, and to fetching from element `next`.
    #[inline(always)]
    pub(super) fn advance(&mut self, start: usize, next: usize) {
        for &(value, array) in &self.arrays {
            self.places[value] = Place::block(array.first.get().cast::<T>().wrapping_add(start));
        }
        for (place, &(first, size)) in self.upcoming.iter_mut().zip(&self.fetched) {
            place.0 = first.wrapping_add(next * size);
        }
    }
}

/// Computes all values for one block, and meanwhile fetches the next.
///
/// # Safety
/// Each value's place is good for `len` elements, and so is `spare`. The leaves hold their values, and
/// an array that is both read and written is read in place only for a sole output, which the last pass computes.
#[inline(always)]
pub(super) unsafe fn run_passes<T: Compute>(
    program: &Program,
    places: &[Place<T>],
    len: usize,
    upcoming: &[Upcoming],
    spare: *mut T,
) -> Result {
    // Mathematical functions leave the memory idle for longest, so they fetch all that they can.
    let (mut upcoming, mut for_chains) = upcoming.split_at(upcoming.len().min(program.passes.spare_arguments));
    for list in program.passes.list.chunk_by(|a, b| a.0.is_chain() && b.0.is_chain()) {
        let &(Work::Single(opcode, arguments), value) = &list[0] else {
            let own = std::mem::take(&mut for_chains);
            // SAFETY: the caller's promise.
            unsafe { T::chains(&Chains { list, places, upcoming: own, loads: &[], stores: &[] }, len, spare)? };
            continue;
        };
        let mut arguments = arguments.map(|argument| places[argument].at(0).cast_const());
        if let Opcode::Math(function) = opcode {
            for unused in &mut arguments[function.arity()..] {
                if let Some(&(next, _)) = upcoming.split_off_first() {
                    *unused = next.wrapping_sub(PREFETCH_DISTANCE).cast();
                }
            }
        }
        // SAFETY: the caller's promise.
        unsafe { T::apply(opcode, arguments, places[value].at(0), len)? };
    }
    Ok(())
}

/// # Safety
/// There is an element of `dtype` at `place`.
#[inline(always)]
pub(super) unsafe fn element<T: Compute>(place: *const u8, dtype: Dtype) -> T {
    let mut value = T::zeroed();
    // SAFETY: the caller's promise.
    unsafe {
        if dtype == T::TYPE {
            return *place.cast();
        }
        convert::run(place, dtype, (&raw mut value).cast(), T::TYPE, 1);
    }
    value
}

/// # Safety
/// The register has `len` elements.
#[inline(always)]
pub(super) unsafe fn fill<T: Compute>(register: *mut T, len: usize, value: T) {
    if len <= 32 {
        // SAFETY: the caller's promise.
        return unsafe { std::slice::from_raw_parts_mut(register, len) }.fill(value);
    }
    let from = Plane::new((&raw const value).cast(), 0, 0, [0, 0]);
    // SAFETY: the caller's promise.
    unsafe { strided::copy_plane(from, Plane::new(register.cast(), 0, 0, [0, 1]), size_of::<T>(), [1, len]) };
}

impl Job<'_> {
    /// # Safety
    /// As for [`Self::run_into`], and `T` is the type that the job computes in.
    pub(super) unsafe fn run_as<T: Compute>(
        &self,
        ranges: &mut dyn Iterator<Item = Range<usize>>,
        last: Option<*mut u8>,
    ) -> Result {
        let Some(first) = ranges.next().filter(|range| !range.is_empty()) else { return Ok(()) };
        let last = last.map(|last| {
            let first = Shared::new(last.wrapping_sub(first.start * size_of::<T>()));
            Operand { first, dtype: T::TYPE, access: Access::Flat, direct: true }
        });
        let is_large = T::TYPE.is_float() && self.len * size_of::<T>() >= FETCHED_FROM;
        let flat = self.inputs.iter().chain(&self.outputs).filter(|array| is_large && array.access == Access::Flat);
        let fetched: SmallVec<_> = flat.map(|array| (array.first.get().cast_const(), array.dtype.size_of())).collect();
        let is_streamed = T::TYPE.is_float() && self.can_stream(first.len());
        let count = self.program.passes.register_count;
        let longest = LONGEST_BLOCK_BYTES / size_of::<T>();
        let fitting = 1 << (REGISTER_BYTES / size_of::<T>() / count).clamp(SHORTEST_BLOCK, longest).ilog2();
        let wanted = if is_streamed { PIECE_BYTES / size_of::<T>() } else { fitting };
        let block = wanted.min(first.len().next_multiple_of(MAX_LANES));
        let mut scratch = Scratch::<T>::new((count + 8 / size_of::<T>()) * block)?;
        let mut values = Values {
            places: SmallVec::new(),
            registers: scratch.as_mut_ptr(),
            block,
            arrays: Moves::new(),
            loads: Moves::new(),
            stores: Moves::new(),
            upcoming: fetched.clone(),
            fetched,
        };
        let mut ranges = std::iter::once(first).chain(ranges).peekable();
        let mut ranges = std::iter::from_fn(|| {
            let range = ranges.next()?;
            assert!(range.end <= self.len, "the range is outside the job");
            Some((ranges.peek().map_or(range.end, |next| next.start), range))
        });
        // SAFETY: the caller's promise; the ranges lie inside the job, and the scratch area is as `Values` describes.
        unsafe {
            self.place(&mut values, last.as_ref(), if is_streamed { Place::piece } else { Place::block });
            if is_streamed { self.stream(&mut values, &mut ranges) } else { self.in_blocks(&mut values, &mut ranges) }
        }
    }

    /// Gives each value its place, and fills the registers of those that are one number.
    unsafe fn place<'a, T: Compute>(
        &'a self,
        values: &mut Values<'a, T>,
        last: Option<&'a Operand>,
        in_register: fn(*mut T) -> Place<T>,
    ) {
        let program = self.program;
        for (value, instruction) in program.instructions().iter().enumerate() {
            let register = values.register(program.passes.registers[value]);
            values.places.push(in_register(register));
            let uniform = match *instruction {
                Instruction::Constant(bits) => T::number(f64::from_bits(bits)),
                Instruction::Parameter(number) => T::number(self.parameters[number]),
                Instruction::Input(number) => {
                    let input = &self.inputs[number];
                    if input.access != Access::Scalar {
                        let is_ready = input.access == Access::Flat && input.direct;
                        let list = if is_ready { &mut values.arrays } else { &mut values.loads };
                        list.push((value, input));
                        continue;
                    }
                    // SAFETY: the input has an element.
                    unsafe { element(input.first.get(), input.dtype) }
                }
                Instruction::Apply(..) => continue,
            };
            values.places[value] = Place::uniform(register);
            // SAFETY: a register has `block` elements of the scratch area to itself.
            unsafe { fill(register, values.block, uniform) };
        }
        for (output, &value) in self.outputs.iter().chain(last).zip(program.outputs()) {
            let is_computed = matches!(program.instructions()[value], Instruction::Apply(..));
            let is_ready = output.direct && is_computed && values.arrays.iter().all(|array| array.0 != value);
            let list = if is_ready { &mut values.arrays } else { &mut values.stores };
            list.push((value, output));
        }
    }

    /// Each range is paired with the start of the next, which is fetched ahead.
    unsafe fn in_blocks<T: Compute>(
        &self,
        values: &mut Values<T>,
        ranges: &mut dyn Iterator<Item = (usize, Range<usize>)>,
    ) -> Result {
        let passes = &self.program.passes;
        let staging = values.register(passes.register_count);
        for (following, range) in ranges {
            for Range { start, end } in steps(range.start, range.end, values.block) {
                values.advance(start, if end < range.end { end } else { following });
                let len = end - start;
                // SAFETY: the block lies inside every array and fits every register. An array that is both read and
                // written is read in place only for a sole output, which the last pass computes.
                unsafe {
                    for &(value, &input) in &values.loads {
                        let register = values.register(passes.registers[value]);
                        values.places[value] = Place::block(self.load(input, start, len, register, staging.cast()));
                    }
                    run_passes(self.program, &values.places, len, &values.upcoming, staging)?;
                    for &(value, &output) in &values.stores {
                        self.store(output, start, len, values.places[value].at(0), staging.cast());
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
