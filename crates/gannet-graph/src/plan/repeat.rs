//! Running a plan as the body of a loop.

use gannet_core::autograd::stack_each;
use gannet_core::ir::{self, Spec};
use gannet_core::{Device, Result, Tensor};

use super::run::{Frame, layout_mismatch};
use super::{Schedule, Storage};
use crate::refs;

const OP: &str = "scan";

/// All that a loop takes but its carry, which is the plan's written inputs.
pub(crate) struct LoopOperands<'a> {
    /// The plan's first arguments.
    pub(crate) invariants: &'a [&'a Tensor],
    /// Of each, one row is a further argument.
    pub(crate) rows: &'a [&'a Tensor],
    /// The plan's results, which are contiguous, go into the rows of tensors like these.
    pub(crate) stacked: &'a [Spec],
    /// With `None`, the loop goes on while the first of the carry is true.
    pub(crate) length: Option<usize>,
    pub(crate) reverse: bool,
}

impl LoopOperands<'_> {
    /// The row that a step reads and writes.
    fn index(&self, step: usize) -> usize {
        match self.length {
            Some(length) if self.reverse => length - 1 - step,
            _ => step,
        }
    }

    fn allocate_stacked(&self) -> Result<Vec<Tensor>> {
        self.stacked.iter().map(|spec| ir::allocate(OP, spec)).collect()
    }

    fn row_of_each(&self, index: usize) -> Vec<Tensor> {
        self.rows.iter().map(|x| ir::view(x, ir::spec(x).layout.select(0, index))).collect()
    }
}

/// A buffer that is another row of a tensor in each step.
struct Row {
    buffer: usize,
    /// The address of the first row, and the bytes from each to the next.
    first: *mut u8,
    stride: isize,
}

impl Schedule {
    /// Replaces `carry` by the last one, and returns the stacked results and the number of steps.
    pub(crate) fn repeat(&self, operands: &LoopOperands, carry: &mut [Tensor]) -> Result<(Vec<Tensor>, usize)> {
        if operands.length == Some(0) {
            return Ok((operands.allocate_stacked()?, 0));
        }
        let mut prepared = Vec::with_capacity(self.preparations.len());
        for preparation in &self.preparations {
            let whole = operands.invariants[preparation.argument];
            prepared.push(ir::relaid(OP, &ir::view(whole, preparation.part_of(whole)), preparation.layout)?);
        }
        let is_on_cpu = self.buffers.iter().all(|buffer| buffer.spec.device == Device::Cpu);
        let is_in_place =
            self.updates.iter().all(|update| matches!(self.buffers[update.buffer].storage, Storage::Written(_)));
        if is_on_cpu && is_in_place && self.stages.is_empty() {
            self.repeat_in_one_frame(operands, &prepared, carry)
        } else {
            self.repeat_by_calls(operands, &prepared, carry)
        }
    }

    fn repeat_by_calls(
        &self,
        operands: &LoopOperands,
        prepared: &[Tensor],
        carry: &mut [Tensor],
    ) -> Result<(Vec<Tensor>, usize)> {
        let mut columns = vec![Vec::new(); operands.stacked.len()];
        let mut steps = 0;
        while operands.length.map_or_else(|| carry[0].item(), |length| Ok(steps < length))? {
            let rows = operands.row_of_each(operands.index(steps));
            let results = self.run_exactly(&[operands.invariants, &refs(&rows), &refs(prepared)].concat(), carry)?;
            columns.iter_mut().zip(results).for_each(|(column, result)| column.push(result));
            steps += 1;
        }
        if operands.reverse {
            columns.iter_mut().for_each(|column| column.reverse());
        }
        Ok((stack_each(&columns)?, steps))
    }

    /// The arguments that are rows, in a `frame` that is at the first of them.
    fn input_rows(&self, operands: &LoopOperands, frame: &Frame) -> Vec<Row> {
        let mut rows = Vec::new();
        for (number, buffer) in self.buffers.iter().enumerate() {
            let Storage::Argument(place) = buffer.storage else { continue };
            if let Some(whole) = place.checked_sub(operands.invariants.len()).and_then(|row| operands.rows.get(row)) {
                let stride = ir::spec(whole).layout.strides()[0] * whole.dtype().size_of() as isize;
                rows.push(Row { buffer: number, first: frame.bases[number], stride });
            }
        }
        rows
    }

    /// Memory is found once, and between steps only the addresses of the rows change.
    fn repeat_in_one_frame(
        &self,
        operands: &LoopOperands,
        prepared: &[Tensor],
        carry: &mut [Tensor],
    ) -> Result<(Vec<Tensor>, usize)> {
        let mut stacked = operands.allocate_stacked()?;
        let mut columns = Vec::with_capacity(stacked.len());
        for column in &mut stacked {
            columns.push(ir::array_mut(OP, column)?.into_bytes());
        }
        let first_rows = operands.row_of_each(0);
        let arguments = [operands.invariants, &refs(&first_rows), &refs(prepared)].concat();
        let mut frame = Frame::new(self, &arguments, carry)?.ok_or_else(layout_mismatch)?;

        let mut rows = self.input_rows(operands, &frame);
        // A result that is the whole of its buffer is written straight into its row.
        let mut copied = Vec::new();
        for (column, result) in columns.into_iter().zip(&self.results) {
            let layout = &result.spec.layout;
            let size = result.spec.dtype.size_of();
            assert!(layout.is_contiguous(), "a step's outputs are contiguous");
            let buffer = &self.buffers[result.buffer];
            let bytes = layout.numel() * size;
            let is_alone = self.results.iter().filter(|other| other.buffer == result.buffer).count() == 1;
            if is_alone && matches!(buffer.storage, Storage::Fresh) && buffer.bytes() == bytes {
                let shares = |number: &usize| {
                    *number == result.buffer
                        || matches!(self.buffers[*number].storage, Storage::Alias(own) if own == result.buffer)
                };
                let first = column.as_mut_ptr();
                let row = |buffer| Row { buffer, first, stride: bytes as isize };
                rows.extend((0..self.buffers.len()).filter(shares).map(row));
            } else {
                copied.push((column, result));
            }
        }
        let mut steps = 0;
        let goes_on = |frame: &Frame| {
            // SAFETY: a loop without a length carries one boolean first, which the frame holds in place.
            unsafe { *frame.bases[self.updates[0].buffer] != 0 }
        };
        while operands.length.map_or_else(|| goes_on(&frame), |length| steps < length) {
            let index = operands.index(steps);
            for &Row { buffer, first, stride } in &rows {
                frame.bases[buffer] = first.wrapping_offset(index as isize * stride);
            }
            frame.run()?;
            for (column, result) in &mut copied {
                let layout = &result.spec.layout;
                let size = result.spec.dtype.size_of();
                let first = frame.bases[result.buffer].wrapping_add(layout.offset() * size);
                // SAFETY: a contiguous result is this many bytes in a row, in a buffer that the frame holds.
                let row = unsafe { std::slice::from_raw_parts(first, layout.numel() * size) };
                column[index * row.len()..][..row.len()].copy_from_slice(row);
            }
            steps += 1;
        }
        Ok((stacked, steps))
    }
}
