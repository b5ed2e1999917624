//! Elementwise programs, interpreted over blocks that stay in the first-level cache.
//!
//! One [`Program`] is a single op, its derivative, or a whole fused group. It computes in one type (`f32`, `f64` or
//! `i64`, or `i32` or `u8` where that gives the same), converting as it loads and stores; truth values are 0 and 1 in that type.

mod blocks;
mod chains;
mod integers;
mod job;
mod opcodes;
mod places;
mod reduction;
mod shortcuts;
mod streams;

pub use gannet_base::dtype::compute_type;
pub use gannet_base::program::{Builder, Expr, Instruction, Opcode, Program};
pub use job::{Job, in_order_of};
pub use reduction::{WIDEST_REDUCED_ROW, reduce};

use crate::copy::Rotation;
use crate::{ArrayMut, ArrayRef, Dtype, Result};

/// Runs `program` on every element, on the pool. See [`Job::new`] for the arguments.
#[inline]
pub fn run(program: &Program, parameters: &[f64], inputs: &[ArrayRef], outputs: &mut [ArrayMut]) -> Result {
    run_as(compute_type(inputs.iter().map(ArrayRef::dtype)), program, parameters, inputs, outputs)
}

/// [`run`], computing in `compute`.
pub fn run_as(
    compute: Dtype,
    program: &Program,
    parameters: &[f64],
    inputs: &[ArrayRef],
    outputs: &mut [ArrayMut],
) -> Result {
    shortcuts::run(compute, program, parameters, inputs, outputs)
        .unwrap_or_else(|| run_rotated(compute, program, parameters, inputs, &[], outputs))
}

/// [`run_as`] with some inputs, which are contiguous and lie under no output, read as if they had been rotated.
#[inline(never)]
pub fn run_rotated(
    compute: Dtype,
    program: &Program,
    parameters: &[f64],
    inputs: &[ArrayRef],
    rotations: &[(usize, Rotation)],
    outputs: &mut [ArrayMut],
) -> Result {
    let mut job = Job::new(compute, program, parameters, outputs[0].layout(), inputs, outputs)?;
    for &(input, rotation) in rotations {
        job.rotate(input, rotation);
    }
    job.run_all()
}

/// Converts `source`, broadcast if need be, to the dtype of `out`.
pub(crate) fn cast(source: ArrayRef, out: ArrayMut) -> Result {
    let builder = Builder::default();
    run(&builder.finish(&[builder.input(0)]), &[], &[source], &mut [out])
}

/// Adds `source`, broadcast if need be, to `total`.
pub fn add_into(source: ArrayRef, total: ArrayMut) -> Result {
    static ADD: std::sync::LazyLock<Program> = std::sync::LazyLock::new(|| {
        let builder = Builder::default();
        builder.finish(&[builder.input(0) + builder.input(1)])
    });
    update(&ADD, &[], total, Some(source))
}

/// Replaces `total` by `program` of itself and `other`, broadcast if need be.
pub fn update(program: &Program, parameters: &[f64], mut total: ArrayMut, other: Option<ArrayRef>) -> Result {
    let (layout, dtype) = (total.layout(), total.dtype());
    let base = total.address().wrapping_sub(layout.offset() * dtype.size_of());
    // SAFETY: this is `total` again, and a program may read the very array that it writes.
    let old = unsafe { ArrayRef::from_raw(base, dtype, layout) };
    match other {
        Some(other) => run(program, parameters, &[old, other], &mut [total]),
        None => run(program, parameters, &[old], &mut [total]),
    }
}

#[cfg(test)]
mod tests;
