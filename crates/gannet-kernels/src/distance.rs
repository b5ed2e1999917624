//! Differences between all pairs of two sets of points, which are never stored.
//!
//! Each difference is taken before anything is multiplied, so near points far from the origin lose no digits. The first
//! set is `[..batch, n, d]` and the second `[..batch, d, m]`. All arrays are row-major, and `F32` or `F64`.

use crate::simd::Float;
use crate::{ArrayMut, ArrayRef, Result, pool};

/// Vectors of the second set that share each coordinate of a point of the first.
const TOGETHER: usize = 4;

fn sizes(points: ArrayRef, others: ArrayRef) -> [usize; 3] {
    let (&[.., n, d], &[.., m]) = (points.shape(), others.shape()) else { panic!("a set of points has two axes") };
    [n, d, m]
}

/// `out[i, j] = Σ (points[i, k] - others[k, j])²`.
pub fn squared_distances(points: ArrayRef, others: ArrayRef, out: ArrayMut) -> Result {
    fn typed<T: Float>(points: ArrayRef, others: ArrayRef, out: ArrayMut) -> Result {
        let [n, d, m] = sizes(points, others);
        let points = points.as_slice::<T>();
        let others = others.as_slice::<T>();
        pool::for_rows(out.into_slice(), m, m * (d + 4) / 4, |rows, out| {
            for (row, out) in rows.zip(out.chunks_exact_mut(m)) {
                distances_from::<T>(&points[row * d..][..d], &others[row / n * d * m..][..d * m], out);
            }
            Ok(())
        })
    }
    by_float!(points.dtype(), typed(points, others, out))
}

/// `out[i, k] = Σ weights[i, j] (points[i, k] - others[k, j])`.
pub fn weighted_differences(points: ArrayRef, others: ArrayRef, weights: ArrayRef, out: ArrayMut) -> Result {
    fn typed<T: Float>(points: ArrayRef, others: ArrayRef, weights: ArrayRef, out: ArrayMut) -> Result {
        let [n, d, m] = sizes(points, others);
        let points = points.as_slice::<T>();
        let others = others.as_slice::<T>();
        pool::for_rows(out.into_slice(), d, d * (m + 32) / 4, |rows, out| {
            for (row, out) in rows.zip(out.chunks_exact_mut(d)) {
                let weights = &weights.as_slice()[row * m..][..m];
                differences_from::<T>(&points[row * d..][..d], &others[row / n * d * m..][..d * m], weights, out);
            }
            Ok(())
        })
    }
    by_float!(points.dtype(), typed(points, others, weights, out))
}

simd! {
    fn distances_from<T, V>(point: &[T], others: &[T], out: &mut [T]) {
        let m = out.len();
        let zero = V::constant(0.0);
        let whole = m - m % (TOGETHER * V::LANES);
        for start in (0..whole).step_by(TOGETHER * V::LANES) {
            let mut sums = [zero; TOGETHER];
            for (&own, row) in point.iter().zip(others.chunks_exact(m)) {
                let row = &row[start..][..TOGETHER * V::LANES];
                for (vector, sum) in sums.iter_mut().enumerate() {
                    let difference = V::splat(own) - V::read(row, vector * V::LANES);
                    *sum = difference.mul_add(difference, *sum);
                }
            }
            sums.into_iter().enumerate().for_each(|(vector, sum)| sum.write(out, start + vector * V::LANES));
        }
        for start in (whole..m).step_by(V::LANES) {
            let mut sum = zero;
            for (&own, row) in point.iter().zip(others.chunks_exact(m)) {
                let difference = V::splat(own) - V::read(row, start);
                sum = difference.mul_add(difference, sum);
            }
            sum.write(out, start);
        }
    }
}

simd! {
    fn differences_from<T, V>(point: &[T], others: &[T], weights: &[T], out: &mut [T]) {
        // Sums move on to `f64` after this many terms, before they drift.
        const RUN: usize = 1024;
        for (axis, (&own, slot)) in point.iter().zip(out).enumerate() {
            let row = &others[axis * weights.len()..][..weights.len()];
            let own = V::splat(own);
            let mut total = 0.0;
            for (row, weights) in row.chunks(RUN).zip(weights.chunks(RUN)) {
                let mut sum = V::constant(0.0);
                for at in (0..row.len()).step_by(V::LANES) {
                    sum = (own - V::read(row, at)).mul_add(V::read(weights, at), sum);
                }
                total += sum.sum().to_f64();
            }
            *slot = T::from_f64(total);
        }
    }
}
