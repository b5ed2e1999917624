//! Where the extreme so far is, along an axis.

use super::elements::beats;
use crate::buffer::Scratch;
use crate::pool::{self, Shared};
use crate::{ArrayMut, ArrayRef, Dtype, Result};

/// The most neighbouring lanes that one task walks together.
const WIDTH: usize = 256;

/// For each element, the position along `axis` of the last of the largest or smallest elements up to it. A NaN wins over
/// any number. `input` is `I64`, `F32` or `F64`, `out` is `I64`, and both are row-major and not empty.
pub fn running_extreme(largest: bool, input: ArrayRef, axis: usize, out: ArrayMut) -> Result {
    assert!(input.shape() == out.shape() && input.layout().is_contiguous() && out.layout().is_contiguous());
    let lane = [input.shape()[axis], input.shape()[axis + 1..].iter().product()];
    match input.dtype() {
        Dtype::F32 => walk::<f32>(largest, input.as_slice(), lane, out.into_slice()),
        Dtype::F64 => walk::<f64>(largest, input.as_slice(), lane, out.into_slice()),
        _ => walk::<i64>(largest, input.as_slice(), lane, out.into_slice()),
    }
}

fn walk<T>(largest: bool, input: &[T], [len, inner]: [usize; 2], out: &mut [i64]) -> Result
where
    T: bytemuck::Pod + PartialOrd + Sync,
{
    if inner == 1 {
        return pool::for_rows(out, len, 10 * len, |rows, out| {
            for (values, out) in input[rows.start * len..].chunks_exact(len).zip(out.chunks_exact_mut(len)) {
                let mut best = (values[0], 0);
                for (at, (&value, slot)) in (0..).zip(values.iter().zip(out)) {
                    best = if beats(value, best.0, largest) { (value, at) } else { best };
                    *slot = best.1;
                }
            }
            Ok(())
        });
    }
    let strips = inner.div_ceil(WIDTH);
    let out = Shared::new(out.as_mut_ptr());
    pool::try_for_ranges(input.len() / (len * inner) * strips, 3 * len * inner.min(WIDTH), |items| {
        let mut best = Scratch::<T>::new(WIDTH)?;
        let mut places = [0; WIDTH];
        for item in items {
            let column = item % strips * WIDTH;
            let first = item / strips * len * inner + column;
            let width = WIDTH.min(inner - column);
            best[..width].copy_from_slice(&input[first..][..width]);
            for at in 0..len {
                let start = first + at * inner;
                for ((&value, best), place) in input[start..][..width].iter().zip(&mut *best).zip(&mut places) {
                    let wins = beats(value, *best, largest);
                    (*best, *place) = if wins { (value, at as i64) } else { (*best, *place) };
                }
                // SAFETY: the output has the shape of the input, and this strip is this task's.
                unsafe { out.slice(start, width) }.copy_from_slice(&places[..width]);
            }
        }
        Ok(())
    })
}
