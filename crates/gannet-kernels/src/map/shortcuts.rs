//! Programs on arrays so plain that a [`Job`](super::Job) would take longer to set up than it saves.

use std::mem::MaybeUninit;
use std::ops::Range;

use super::Opcode::{self, Abs, Add, Maximum, Minimum, Mul, Neg, Sub};
use super::blocks::run_passes;
use super::job::{ALIGNMENT, split};
use super::opcodes::{Compute, runs_alone};
use super::places::Place;
use super::{Instruction, Program};
use crate::pool::Shared;
use crate::strided::for_pieces;
use crate::{ArrayMut, ArrayRef, Dtype, Layout, Result, convert};

/// The room on the stack for the registers of a small program, and the most instructions of one.
const SMALL_BYTES: usize = 16 << 10;
const SMALL_INSTRUCTIONS: usize = 96;
/// Shorter rows are gathered before they are converted.
const SHORTEST_CAST_ROW: usize = 64;

/// `None` if no shortcut applies.
#[inline(always)]
pub(super) fn run(
    compute: Dtype,
    program: &Program,
    parameters: &[f64],
    inputs: &[ArrayRef],
    outputs: &mut [ArrayMut],
) -> Option<Result> {
    let len = outputs[0].layout().numel();
    let is_flat = |array: &ArrayRef| array.layout().numel() == len && array.layout().is_contiguous();
    if !outputs.iter().all(|out| is_flat(&out.view())) {
        return None;
    }
    let is_plain = |array: &ArrayRef| array.dtype() == compute && is_flat(array);
    if let [out] = outputs
        && let [Instruction::Input(input)] = *program.instructions()
        && (is_flat(&inputs[input]) || has_long_rows(inputs[input].layout(), len))
    {
        return Some(cast(program, inputs[input], out));
    }
    let is_word = |array: &ArrayRef| array.dtype() == Dtype::I32 && is_flat(array);
    if let Some((opcode @ (Neg | Abs | Add | Sub | Mul | Maximum | Minimum), arguments)) = program.single
        && compute == Dtype::I64
        && inputs.iter().chain([&outputs[0].view()]).all(is_word)
    {
        let arguments = arguments.map(|input| Shared::new(inputs[input].address()));
        let out = outputs[0].address();
        // SAFETY: every array has `len` elements of this type in a row. These opcodes wrap alike at either width.
        return Some(unsafe { apply_to_all::<i32>(program, opcode, arguments, Shared::new(out), len) });
    }
    if !outputs.iter().all(|out| out.dtype() == compute) {
        return None;
    }
    if let Some((opcode, [a, b, c])) = program.single.filter(|single| runs_alone(single.0))
        && inputs.iter().all(is_plain)
    {
        let arguments = [a, b, c].map(|input| Shared::new(inputs[input].address()));
        let out = Shared::new(outputs[0].address());
        // SAFETY: every array has `len` elements of this type in a row.
        unsafe {
            match compute {
                Dtype::F32 => return Some(apply_to_all::<f32>(program, opcode, arguments, out, len)),
                Dtype::F64 => return Some(apply_to_all::<f64>(program, opcode, arguments, out, len)),
                _ => {}
            }
        }
    }
    let bytes = len.next_multiple_of(16).checked_mul((program.passes.register_count + 1) * compute.size_of())?;
    let is_small = bytes <= SMALL_BYTES && program.instructions().len() <= SMALL_INSTRUCTIONS;
    let is_scalar = |array: &ArrayRef| array.dtype() == compute && array.layout().repeats_one_element();
    if !is_small || !inputs.iter().all(|input| is_plain(input) || is_scalar(input)) {
        return None;
    }
    // SAFETY: the arrays have been checked.
    unsafe {
        Some(match compute {
            Dtype::F32 => run_small::<f32>(program, parameters, inputs, outputs),
            Dtype::F64 => run_small::<f64>(program, parameters, inputs, outputs),
            _ => run_small::<i64>(program, parameters, inputs, outputs),
        })
    }
}

fn has_long_rows(layout: &Layout, len: usize) -> bool {
    layout.numel() == len && matches!(layout.axes().next_back(), Some((SHORTEST_CAST_ROW.., 1)))
}

/// The two are as long as each other; `out` is contiguous, and so are the rows of `input`.
#[inline(never)]
fn cast(program: &Program, input: ArrayRef, out: &mut ArrayMut) -> Result {
    let from = Shared::new(input.address());
    let to = Shared::new(out.address());
    let dtype = out.dtype();
    if from.get() == to.get() && input.dtype() == dtype && input.layout().is_contiguous() {
        return Ok(());
    }
    split(input.layout().numel(), program, |Range { start, end }| {
        // SAFETY: the ranges lie inside both arrays and are disjoint, and arrays that differ never overlap.
        let convert = |distance: isize, start: usize, len: usize| unsafe {
            let from = from.get().offset(distance * input.dtype().size_of() as isize);
            convert::run(from, input.dtype(), to.get().add(start * dtype.size_of()), dtype, len);
        };
        if input.layout().is_contiguous() {
            convert(start as isize, start, end - start);
        } else {
            for_pieces([input.layout()], start, end - start, |[distance], done, len| {
                convert(distance, start + done, len)
            });
        }
        Ok(())
    })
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

/// Runs a program as one block, with its registers on the stack.
///
/// # Safety
/// The arrays hold `T`, and are contiguous and of one length but for inputs that repeat one element. The program and
/// its registers are small.
#[inline(never)]
unsafe fn run_small<T: Compute>(
    program: &Program,
    parameters: &[f64],
    inputs: &[ArrayRef],
    outputs: &mut [ArrayMut],
) -> Result {
    #[repr(align(64))]
    struct Registers(#[allow(dead_code, reason = "it is reached by pointer")] [u8; SMALL_BYTES]);
    let mut registers = MaybeUninit::<Registers>::uninit();
    let mut places = [MaybeUninit::<Place<T>>::uninit(); SMALL_INSTRUCTIONS];
    let len = outputs[0].layout().numel();
    let instructions = program.instructions();
    let base = registers.as_mut_ptr().cast::<T>();
    let block = len.next_multiple_of(16);
    // SAFETY: the caller's promise; a register has `block` elements to itself, and is written before it is read; and an
    // input that an output lies over is read from a copy, unless that output is the only one and so the last pass's.
    unsafe {
        for (value, (instruction, place)) in instructions.iter().zip(&mut places).enumerate() {
            let register = base.add(program.passes.registers[value] * block);
            place.write(Place::block(register));
            let uniform = match *instruction {
                Instruction::Apply(..) => continue,
                Instruction::Constant(bits) => T::number(f64::from_bits(bits)),
                Instruction::Parameter(number) => T::number(parameters[number]),
                Instruction::Input(number) => {
                    let input = inputs[number];
                    let first = inputs[number].address();
                    if input.layout().numel() != len || !input.layout().is_contiguous() {
                        *first.cast::<T>()
                    } else {
                        if outputs.len() > 1 && outputs.iter().any(|out| out.view().address() == first) {
                            register.copy_from_nonoverlapping(first.cast(), len);
                        } else {
                            place.write(Place::block(first.cast_mut().cast()));
                        }
                        continue;
                    }
                }
            };
            place.write(Place::uniform(register));
            (0..block / 16).for_each(|part| register.cast::<[T; 16]>().add(part).write([uniform; 16]));
        }
        let places = std::slice::from_raw_parts_mut(places.as_mut_ptr().cast::<Place<T>>(), instructions.len());
        for (out, &value) in outputs.iter_mut().zip(program.outputs()) {
            if matches!(instructions[value], Instruction::Apply(..)) {
                places[value] = Place::block(out.address().cast());
            }
        }
        run_passes(program, places, len, &[], base.add(program.passes.register_count * block))?;
        for (out, &value) in outputs.iter_mut().zip(program.outputs()) {
            if places[value].at(0).cast() != out.address() {
                out.address().cast::<T>().copy_from(places[value].at(0), len);
            }
        }
    }
    Ok(())
}
