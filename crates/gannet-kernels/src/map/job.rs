//! A program bound to its arrays.

use std::ops::Range;

use smallvec::SmallVec;

use super::Program;
use super::blocks::LONGEST_BLOCK_BYTES;
use super::integers::narrowest;
use crate::buffer::Scratch;
use crate::copy::Rotation;
use crate::pool::{self, Shared};
use crate::{ArrayMut, ArrayRef, Dtype, Layout, Result, copy, strided};

/// Tasks start at multiples of this, so that no two write to one cache line.
pub(super) const ALIGNMENT: usize = 64;
/// From this size on, an input that lies across the outputs is transposed first instead of gathered.
const TRANSPOSE_FROM: usize = 4096;
/// An input that repeats after at most this many elements, as a bias does, is laid out once instead of for each block.
const LONGEST_PERIOD: usize = 4096;
/// That copy is repaid if it is read this many times.
const FEWEST_PERIODS: usize = 4;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Access {
    /// Element `i` of the job is at position `i`.
    Flat,
    /// One element serves all.
    Scalar,
    /// Element `i` is at position `i % period`, in a copy that [runs on](Job::periodic_run) past one period.
    Periodic(usize),
    /// Through this entry of `Job::layouts`.
    Strided(usize),
    Rotated(Rotation),
}

#[derive(Clone, Copy)]
pub(super) struct Operand {
    pub first: Shared<u8>,
    pub dtype: Dtype,
    pub access: Access,
    /// Whether blocks can be used where they lie, without a register.
    pub direct: bool,
}

/// A program with its arrays. Elements are numbered in the memory order of the first output.
pub struct Job<'a> {
    pub(super) program: &'a Program,
    pub(super) parameters: &'a [f64],
    compute: Dtype,
    pub(super) len: usize,
    pub(super) inputs: SmallVec<[Operand; 4]>,
    pub(super) outputs: SmallVec<[Operand; 2]>,
    pub(super) layouts: Vec<Layout>,
    copies: Vec<Scratch<u8>>,
}

#[inline(never)]
pub(super) fn split(len: usize, program: &Program, task: impl Fn(Range<usize>) -> Result + Sync) -> Result {
    pool::try_for_ranges(len.div_ceil(ALIGNMENT), ALIGNMENT * program.cost(), |lines| {
        task(lines.start * ALIGNMENT..len.min(lines.end * ALIGNMENT))
    })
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
        let (compute, gives_truths) = narrowest(compute, program, parameters, of_inputs, of_outputs);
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
            operand.direct =
                (operand.direct || gives_truths && operand.dtype == Dtype::Bool) && operand.access == Access::Flat;
            job.outputs.push(operand);
        }
        for &input in inputs {
            let mut operand = job.bind(input, frame);
            job.transpose_if_crossing(input, &mut operand)?;
            job.lay_out_if_periodic(input, &mut operand)?;
            // With several outputs, one may be written before the input beneath it has been read for the last time.
            let overwritten =
                program.outputs().len() > 1 && job.outputs.iter().any(|out| out.first.get() == operand.first.get());
            operand.direct |= (operand.dtype, compute) == (Dtype::Bool, Dtype::U8) && operand.access == Access::Flat;
            operand.direct &= !overwritten;
            job.inputs.push(operand);
        }
        Ok(job)
    }

    /// Has a large input that lies across the outputs read from a copy in their order.
    fn transpose_if_crossing(&mut self, input: ArrayRef, operand: &mut Operand) -> Result {
        let Access::Strided(layout) = operand.access else { return Ok(()) };
        let layout = &self.layouts[layout];
        if self.len < TRANSPOSE_FROM || strided::crossing_axis(layout).is_none() || layout.is_broadcast() {
            return Ok(());
        }
        let mut bytes = Scratch::new(self.len * input.dtype().size_of())?;
        copy::copy(input.with_layout(layout), ArrayMut::new(&mut bytes, input.dtype(), &layout.packed()))?;
        operand.first = Shared::new(bytes.as_ptr());
        operand.access = Access::Flat;
        self.copies.push(bytes);
        Ok(())
    }

    /// Has an input that repeats many times read from a copy of its first period.
    fn lay_out_if_periodic(&mut self, input: ArrayRef, operand: &mut Operand) -> Result {
        let Access::Strided(layout) = operand.access else { return Ok(()) };
        let layout = &self.layouts[layout];
        if layout.strides()[0] != 0 {
            return Ok(());
        }
        let period = self.len / layout.shape()[0];
        let longest_block = LONGEST_BLOCK_BYTES / self.compute.size_of();
        if period > LONGEST_PERIOD || self.len < FEWEST_PERIODS * (period + longest_block) {
            return Ok(());
        }
        let len = period + self.periodic_run();
        let mut bytes = Scratch::<u8>::new(len * input.dtype().size_of())?;
        // SAFETY: the input has more than `len` elements in this layout, and `bytes` has room for them.
        unsafe { strided::gather(input.address(), input.dtype(), layout, 0, len, bytes.as_mut_ptr()) };
        operand.first = Shared::new(bytes.as_ptr());
        operand.access = Access::Periodic(period);
        self.copies.push(bytes);
        Ok(())
    }

    /// How far the copy of a periodic input runs on past one period. It is at least a block.
    pub(super) fn periodic_run(&self) -> usize {
        LONGEST_BLOCK_BYTES / self.compute.size_of() * if self.len >= 16 * LONGEST_PERIOD { 2 } else { 1 }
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
            let ordered =
                if layout.numel() == self.len && frame.is_contiguous() { *layout } else { in_order_of(frame, layout) };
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
}
