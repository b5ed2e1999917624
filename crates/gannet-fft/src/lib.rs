//! Fourier transforms of arrays on the CPU, by `rustfft` and `realfft`.
//!
//! This crate is an internal part of `gannet` and makes no promise of stability. Many short lines are left to
//! [`gannet_kernels::fourier`], which is faster for those. The shape alone chooses, and no line meets another, so the results
//! are the same bits on any number of threads.

mod lines;
mod plans;

use bytemuck::{cast_slice, cast_slice_mut};
pub use gannet_kernels::fourier::Kind;
use gannet_kernels::{ArrayMut, ArrayRef, Dtype, Result, fourier};
use num_complex::Complex;

use lines::Lines;
use plans::{Key, Plan, Real};

/// Transforms along `axis`, and multiplies by `scale`. The arrays are row-major, not empty, and `F32` or `F64`. Complex
/// ones have a last axis of 2.
pub fn transform(kind: Kind, axis: usize, scale: f64, input: ArrayRef, out: ArrayMut) -> Result {
    match input.dtype() {
        Dtype::F32 => typed::<f32>(kind, axis, scale, input, out),
        _ => typed::<f64>(kind, axis, scale, input, out),
    }
}

fn typed<T: Real>(kind: Kind, axis: usize, scale: f64, input: ArrayRef, out: ArrayMut) -> Result {
    let lengths = [input.shape()[axis], out.shape()[axis]];
    let inner = input.shape()[axis + 1..input.shape().len() - usize::from(kind != Kind::FromReal)].iter().product();
    let len = lengths[0].max(lengths[1]);
    let outer = input.shape()[..axis].iter().product();
    let plan = plans::find::<T>(Key { kind, len, in_lanes: fourier::suits(kind, [outer, len, inner]) })?;
    let lines = Lines { lengths, inner };
    let factor = T::from_f64(scale).expect("it is a float");
    let rescale = |values: &mut [T]| {
        if scale != 1.0 {
            values.iter_mut().for_each(|value| *value = *value * factor);
        }
    };
    match plan {
        Plan::InLanes(plan) => plan.run(inner, scale, input, out),
        Plan::Complex(plan) => {
            let run = |from: &mut [Complex<T>], to: &mut [Complex<T>], scratch: &mut [Complex<T>]| {
                plan.process_outofplace_with_scratch(from, to, scratch);
                rescale(cast_slice_mut(to));
            };
            lines.for_each(
                cast_slice(input.as_slice::<T>()),
                cast_slice_mut(out.into_slice::<T>()),
                plan.get_outofplace_scratch_len(),
                &run,
            )
        }
        Plan::FromReal(plan) => {
            let run = |from: &mut [T], to: &mut [Complex<T>], scratch: &mut [Complex<T>]| {
                plan.process_with_scratch(from, to, scratch).expect("the lengths are those of the plan");
                rescale(cast_slice_mut(to));
            };
            lines.for_each(
                cast_slice(input.as_slice::<T>()),
                cast_slice_mut(out.into_slice::<T>()),
                plan.get_scratch_len(),
                &run,
            )
        }
        Plan::ToReal(plan) => {
            let run = |from: &mut [Complex<T>], to: &mut [T], scratch: &mut [Complex<T>]| {
                from[0].im = T::zero();
                if to.len().is_multiple_of(2) {
                    from[to.len() / 2].im = T::zero();
                }
                plan.process_with_scratch(from, to, scratch).expect("the lengths are those of the plan");
                rescale(to);
            };
            lines.for_each(
                cast_slice(input.as_slice::<T>()),
                cast_slice_mut(out.into_slice::<T>()),
                plan.get_scratch_len(),
                &run,
            )
        }
    }
}
