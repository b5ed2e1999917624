//! The Euclidean norm of many arrays taken together.

use smallvec::SmallVec;

use crate::buffer::Scratch;
use crate::{ArrayRef, Dtype, Result, convert, pool};

/// Elements whose squares are summed in the array's working precision. The pieces' sums are added in `f64`, in order.
const PIECE: usize = 4096;

/// What brings the squares of any finite `f32`, and of any finite `f64`, back into range.
const SHRINK_F32: f64 = 1.0 / (1u128 << 72) as f64;
const SHRINK_F64: f64 = f64::from_bits((1023 - 544) << 52);

/// The root of the sum of the squares of all elements of these dense float arrays. No square overflows, so it is NaN
/// or infinite only if an element is, or if the norm itself is beyond `f64`.
pub fn global_norm(arrays: &[ArrayRef]) -> Result<f64> {
    match total(arrays, 1.0)? {
        f64::INFINITY => Ok(total(arrays, SHRINK_F64)?.sqrt() / SHRINK_F64),
        sum => Ok(sum.sqrt()),
    }
}

/// The sum of the squares of the elements, each times `factor`.
fn total(arrays: &[ArrayRef], factor: f64) -> Result<f64> {
    let mut pieces = 0;
    let end_of = |array: &ArrayRef| {
        pieces += array.layout().numel().div_ceil(PIECE);
        pieces
    };
    let ends: SmallVec<[usize; 16]> = arrays.iter().map(end_of).collect();
    let elements: usize = arrays.iter().map(|array| array.layout().numel()).sum();
    let mut sums = Scratch::<f64>::new(pieces)?;
    pool::for_rows(&mut sums, 1, elements / pieces.max(1), |pieces, sums| {
        for (piece, sum) in pieces.zip(sums) {
            let index = ends.partition_point(|&end| end <= piece);
            let array = arrays[index];
            let first = index.checked_sub(1).map_or(0, |before| ends[before]);
            let range = (piece - first) * PIECE..array.layout().numel().min((piece - first + 1) * PIECE);
            *sum = match array.dtype() {
                Dtype::F64 => sum_of_squares::<f64>(&array.as_slice()[range], factor),
                Dtype::F32 => sum_of_singles(&array.as_slice()[range]) * factor * factor,
                _ => sum_of_singles(&widened(array, range)?) * factor * factor,
            };
        }
        Ok(())
    })?;
    Ok(sums.iter().fold(0.0, |total, sum| total + sum))
}

fn sum_of_singles(values: &[f32]) -> f64 {
    match sum_of_squares::<f32>(values, 1.0) {
        f64::INFINITY => sum_of_squares::<f32>(values, SHRINK_F32) / (SHRINK_F32 * SHRINK_F32),
        sum => sum,
    }
}

fn widened(array: ArrayRef, range: std::ops::Range<usize>) -> Result<Scratch<f32>> {
    let mut wide = Scratch::<f32>::new(range.len())?;
    let size = array.dtype().size_of();
    let bytes = &array.as_bytes()[range.start * size..range.end * size];
    // SAFETY: both runs are aligned and hold `range.len()` elements of their types.
    unsafe { convert::run(bytes.as_ptr(), array.dtype(), wide.as_mut_ptr().cast(), Dtype::F32, range.len()) };
    Ok(wide)
}

simd! {
    fn sum_of_squares<T, V>(values: &[T], factor: f64) -> f64 {
        let (zero, negligible) = (V::constant(0.0), V::constant(if V::DOUBLE { 1e-153 } else { 2e-19 } / factor));
        // A square that would be subnormal, and so slow, counts as zero.
        let add = |sum: V, x: V| {
            let x = V::select(x.abs().lt(negligible), zero, x) * factor;
            x.mul_add(x, sum)
        };
        let mut sums = [zero; 4];
        let mut groups = values.chunks_exact(4 * V::LANES);
        for group in &mut groups {
            for (index, sum) in sums.iter_mut().enumerate() {
                *sum = add(*sum, V::read(group, index * V::LANES));
            }
        }
        for rest in groups.remainder().chunks(V::LANES) {
            sums[0] = add(sums[0], V::read(rest, 0));
        }
        ((sums[0] + sums[1]) + (sums[2] + sums[3])).sum().to_f64()
    }
}
