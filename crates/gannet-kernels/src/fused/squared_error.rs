//! The sum of squared differences of two contiguous arrays.

use std::ops::Range;

use super::rows::Rows;
use crate::buffer::Scratch;
use crate::simd::Float;
use crate::{ArrayMut, ArrayRef, Result, pool};

/// Elements per task, and per partial sum.
const PIECE: usize = 4096;

/// Writes the one element `Σ (a - b)² / divisor`.
pub fn forward(a: ArrayRef, b: ArrayRef, divisor: f64, out: ArrayMut) -> Result {
    by_float!(a.dtype(), forward_as(a, b, divisor, out))
}

/// `out = gradient * factor * (a - b)`, where `gradient` has one element. `out` may be `a` or `b`.
pub fn backward(gradient: ArrayRef, factor: f64, a: ArrayRef, b: ArrayRef, out: ArrayMut) {
    by_float!(a.dtype(), backward_as(gradient, factor, a, b, out));
}

fn piece(index: usize, len: usize) -> Range<usize> {
    index * PIECE..len.min((index + 1) * PIECE)
}

fn forward_as<T: Float>(a: ArrayRef, b: ArrayRef, divisor: f64, out: ArrayMut) -> Result {
    let (a, b) = (a.as_slice::<T>(), b.as_slice::<T>());
    let total = if a.len() <= PIECE {
        squares(a, b)
    } else {
        let mut partial = Scratch::<f64>::new(a.len().div_ceil(PIECE))?;
        pool::for_rows(&mut partial, 1, PIECE, |pieces, sums| {
            for (range, sum) in pieces.map(|index| piece(index, a.len())).zip(sums) {
                *sum = squares(&a[range.clone()], &b[range]);
            }
            Ok(())
        })?;
        partial.iter().sum()
    };
    out.into_slice()[0] = T::from_f64(total / divisor);
    Ok(())
}

simd! {
    fn squares<T, V>(a: &[T], b: &[T]) -> f64 {
        assert!(a.len() == b.len(), "the lengths differ");
        let [[total]] = sums!(V, 1, a.len(), |span, _row, [total]| {
            // SAFETY: the span lies in both.
            let difference = unsafe { span.load(a.as_ptr()) - span.load(b.as_ptr()) };
            [difference.mul_add(difference, total)]
        });
        total.to_f64()
    }
}

fn backward_as<T: Float>(gradient: ArrayRef, factor: f64, a: ArrayRef, b: ArrayRef, out: ArrayMut) {
    let len = a.layout().numel();
    let factor = T::from_f64(gradient.as_slice::<T>()[0].to_f64() * factor);
    let a = Rows::reading(a, 1, len);
    let b = Rows::reading(b, 1, len);
    let out = Rows::writing(out, 1, len);
    pool::for_ranges(len.div_ceil(PIECE), 2 * PIECE, |pieces| {
        // SAFETY: the arrays have these elements, and no other task has them.
        unsafe { differences(a, b, factor, pieces.start * PIECE..len.min(pieces.end * PIECE), out) }
    });
}

simd! {
    /// # Safety
    /// The arrays' first rows have these columns, and nothing else is using them in `out`.
    unsafe fn differences<T, V>(a: Rows<T>, b: Rows<T>, factor: T, columns: Range<usize>, out: Rows<T>) {
        let a = a.row(0);
        let b = b.row(0);
        let out = out.row(0);
        let factor = V::splat(factor);
        let zero = V::constant(0.0);
        // SAFETY: the caller's promise.
        unsafe {
            for_spans!(V, columns, |span| {
                span.store(out, V::select(factor.eq(zero), zero, (span.load(a) - span.load(b)) * factor))
            });
        }
    }
}
