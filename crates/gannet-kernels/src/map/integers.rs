//! The operations of elementwise programs on integers, and how narrow a type a program can compute in.

use smallvec::SmallVec;

use super::opcodes::Compute;
use super::places::Chains;
use super::{Instruction, Opcode, Program};
use crate::{Dtype, Error, Result};

/// What a narrow type holds of a value, from the most to the least.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Held {
    /// The value, which is 0 or 1.
    Truth,
    Value,
    LowBits,
}

/// `U8` or `I32` if the program's outputs are the same in that as in `compute`, and else `compute`. Also whether it
/// computes in `U8` and gives only 0 and 1.
pub(super) fn narrowest(
    compute: Dtype,
    program: &Program,
    parameters: &[f64],
    inputs: &[Dtype],
    outputs: &[Dtype],
) -> (Dtype, bool) {
    let is_narrow = |dtype: &Dtype| matches!(dtype, Dtype::Bool | Dtype::U8 | Dtype::I32);
    if !inputs.iter().chain(outputs).all(is_narrow) || outputs.len() < program.outputs().len() {
        return (compute, false);
    }
    let narrow = if inputs.contains(&Dtype::I32) { Dtype::I32 } else { Dtype::U8 };
    let Some(held) = held_in(narrow, program, parameters, inputs) else { return (compute, false) };
    // Floats saturate where integers wrap.
    let is_same = |(&value, &dtype): (&usize, &Dtype)| {
        let wraps_alike = compute == Dtype::I64 && dtype == narrow;
        wraps_alike || held[value] <= Held::Value
    };
    let gives_truths = narrow == Dtype::U8 && program.outputs().iter().all(|&value| held[value] == Held::Truth);
    if program.outputs().iter().zip(outputs).all(is_same) { (narrow, gives_truths) } else { (compute, false) }
}

/// `None` if some step needs more of a value than `narrow` holds.
fn held_in(narrow: Dtype, program: &Program, parameters: &[f64], inputs: &[Dtype]) -> Option<SmallVec<[Held; 32]>> {
    use Opcode::*;
    let number = |number: f64| {
        let stored = if narrow == Dtype::U8 { f64::from(number as u8) } else { f64::from(number as i32) };
        match number {
            0.0 | 1.0 => Some(Held::Truth),
            _ if stored == number => Some(Held::Value),
            _ => None,
        }
    };
    let mut held = SmallVec::<[Held; 32]>::new();
    for &instruction in program.instructions() {
        held.push(match instruction {
            Instruction::Input(input) if inputs[input] == Dtype::Bool => Held::Truth,
            Instruction::Input(_) => Held::Value,
            Instruction::Parameter(parameter) => number(parameters[parameter])?,
            Instruction::Constant(bits) => number(f64::from_bits(bits))?,
            Instruction::Apply(opcode, arguments) => match (opcode, arguments.map(|a| held[a]).into_iter().max()?) {
                (Mul, Held::Truth) => Held::Truth,
                (Neg | Add | Sub | Mul, _) => Held::LowBits,
                (BitAnd | BitOr | BitXor, least) => least,
                (_, Held::LowBits) => return None,
                (Abs, _) => Held::LowBits,
                (Eq | Ne | Lt | Le, _) => Held::Truth,
                (Relu | Maximum | Minimum | WherePositive | Select, least) => least,
                _ => return None,
            },
        });
    }
    Some(held)
}

macro_rules! integer_compute {
    ($($type:ty: $dtype:ident),*) => {$(
        impl Compute for $type {
            const TYPE: Dtype = Dtype::$dtype;

            fn number(value: f64) -> Self {
                value as $type
            }

            unsafe fn apply(opcode: Opcode, [a, b, c]: [*const Self; 3], out: *mut Self, len: usize) -> Result {
                simd! {
                    /// The compiler vectorises these loops for each instruction set.
                    unsafe fn run<T, V>(opcode: Opcode, a: *const $type, b: *const $type, c: *const $type, out: *mut $type, len: usize) -> Result {
                        macro_rules! with {
                            ($f:expr) => {{
                                let f: fn($type, $type, $type) -> $type = $f;
                                // SAFETY: the caller's promise; each element is read before its place is written.
                                (0..len).for_each(|i| unsafe { *out.add(i) = f(*a.add(i), *b.add(i), *c.add(i)) })
                            }};
                        }
                        let is_wide = const { size_of::<$type>() == 8 };
                        match opcode {
                            Opcode::Neg => with!(|a, _, _| a.wrapping_neg()),
                            Opcode::Abs => with!(|a, _, _| a.abs_diff(0) as $type),
                            Opcode::Relu => with!(|a, _, _| a.max(0)),
                            Opcode::Add => with!(|a, b, _| a.wrapping_add(b)),
                            Opcode::Sub => with!(|a, b, _| a.wrapping_sub(b)),
                            Opcode::Mul | Opcode::Chain => with!(|a, b, _| a.wrapping_mul(b)),
                            Opcode::Maximum => with!(|a, b, _| a.max(b)),
                            Opcode::Minimum => with!(|a, b, _| a.min(b)),
                            Opcode::WherePositive => with!(|a, b, _| if b > 0 { a } else { 0 }),
                            Opcode::Eq => with!(|a, b, _| (a == b).into()),
                            Opcode::Ne => with!(|a, b, _| (a != b).into()),
                            Opcode::Lt => with!(|a, b, _| (a < b).into()),
                            Opcode::Le => with!(|a, b, _| (a <= b).into()),
                            Opcode::Select => with!(|a, b, c| if a != 0 { b } else { c }),
                            Opcode::BitAnd => with!(|a, b, _| a & b),
                            Opcode::BitOr => with!(|a, b, _| a | b),
                            Opcode::BitXor => with!(|a, b, _| a ^ b),
                            Opcode::ShiftLeft if is_wide => with!(|a, b, _| if (0..64).contains(&b) { a << b } else { 0 }),
                            Opcode::ShiftRight if is_wide => with!(|a, b, _| a >> (b as u64).min(63)),
                            Opcode::Sign if is_wide => with!(|a, _, _| a.cmp(&0) as $type),
                            Opcode::Floor | Opcode::Ceil | Opcode::Round | Opcode::Trunc if is_wide => with!(|a, _, _| a),
                            // SAFETY: the caller's promise, and the type is `i64`.
                            Opcode::Div if is_wide => return unsafe { divide(a.cast(), b.cast(), out.cast(), len) },
                            _ => return Err(Error::Domain("this function needs floats")),
                        }
                        Ok(())
                    }
                }
                // SAFETY: the caller's promise.
                unsafe { run::<f32>(opcode, a, b, c, out, len) }
            }

            unsafe fn chains(chains: &Chains<Self>, len: usize, spare: *mut Self) -> Result {
                // SAFETY: the caller's promise.
                unsafe { link_by_link(chains, len, spare) }
            }
        }
    )*};
}

integer_compute!(i64: I64, i32: I32, u8: U8);

/// # Safety
/// As for [`Compute::chains`].
unsafe fn link_by_link<T: Compute>(chains: &Chains<T>, len: usize, spare: *mut T) -> Result {
    let block_of = |value: usize| chains.places[value].at(0);
    for (first, links, result) in chains.iter() {
        let mut carried = block_of(first).cast_const();
        for (number, link) in links.iter().enumerate() {
            let [a, b] = link.others.map(|other| block_of(other).cast_const());
            let arguments = [[carried, a, b], [a, carried, b], [a, b, carried]][usize::from(link.side)];
            let out = if number + 1 < links.len() { spare } else { block_of(result) };
            // SAFETY: the caller's promise.
            unsafe { T::apply(link.opcode, arguments, out, len)? };
            carried = out;
        }
    }
    Ok(())
}

/// The quotients, rounded down.
///
/// # Safety
/// As for [`Compute::apply`].
#[inline(always)]
unsafe fn divide(a: *const i64, b: *const i64, out: *mut i64, len: usize) -> Result {
    // SAFETY: the caller's promise; each element is read before its place is written; and a quotient is no larger than
    // what is divided.
    unsafe {
        if (0..len).fold(false, |any, i| any | (*b.add(i) == 0)) {
            return Err(Error::Domain("integer division by zero"));
        }
        let sizes = (0..len).fold(0, |bits, i| bits | (*a.add(i)).unsigned_abs() | (*b.add(i)).unsigned_abs());
        if sizes <= i32::MAX as u64 {
            // Vectors divide only floats, and `f64` is exact enough for 32 bits.
            for i in 0..len {
                let quotient = f64::from(*a.add(i) as i32) / f64::from(*b.add(i) as i32);
                *out.add(i) = quotient.floor().to_int_unchecked::<i32>().into();
            }
            return Ok(());
        }
        for i in 0..len {
            let (a, b) = (*a.add(i), *b.add(i));
            *out.add(i) = a.wrapping_div(b) - i64::from(a.wrapping_rem(b) != 0 && (a < 0) != (b < 0));
        }
    }
    Ok(())
}
