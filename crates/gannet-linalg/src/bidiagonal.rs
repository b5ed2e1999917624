//! Reducing a matrix with no more columns than rows to a real upper bidiagonal one.
//!
//! Each step reads the matrix once: it reflects a row from the left and from the right, and at once adds it to the sums
//! from which the next reflector of the left is made.

use gannet_kernels::Result;

use crate::matrix::Mat;
use crate::reflectors::{Reflection, Reflectors};
use crate::scalar::{CHUNK, Chunk, Scalar, add_multiple, copy_scaled, keep_chunks_apart, total};
use crate::spectrum::Band;
use crate::sweep::{CyclicRows, Rows};

/// The band `B` and the reflectors `Q` and `P` with `Q B Pᴴ = a * scale`.
pub(crate) fn reduce<T: Scalar>(a: Mat<T>, scale: f64) -> Result<(Band, [Reflectors<T>; 2])> {
    let (m, n) = (a.rows(), a.columns());
    let mut matrix = CyclicRows::<T>::new([m, n])?;
    (0..m).for_each(|row| copy_scaled(matrix.row(row), a.row(row), scale));
    let (mut left, mut right) = (Reflectors::new(n, m, 0)?, Reflectors::new(n - 1, n, 1)?);
    let (mut band, mut factors) = (Band::zeros(n), Vec::with_capacity(n));

    // The sum of the rows beneath the diagonal, each times the conjugate of its element in the present column.
    let (mut sums, mut combined) = (matrix.vector(), matrix.vector());
    matrix.sweep([1, 0], &mut sums, &|rows, sums| {
        rows.for_each(|(_, row)| add_multiple(sums.as_flattened_mut(), row.as_flattened(), row[0][0].conj()));
    })?;
    for k in 0..n {
        let row = matrix.row(k);
        let Reflection { length, tau, factor } = Reflection::new(row[k], sums.as_flattened()[k].re());
        (band.diagonal[k], left.taus[k]) = (length, tau);
        factors.push(factor);
        if k + 1 == n {
            break;
        }
        let (done, rest) = combined.as_flattened_mut().split_at_mut(k + 1);
        done[k] = T::ZERO;
        rest.copy_from_slice(&row[k + 1..]);
        add_multiple(rest, &sums.as_flattened()[k + 1..], factor.conj());
        add_multiple(&mut row[k + 1..], rest, -tau.conj());
        row[k + 1..].iter_mut().for_each(|value| *value = value.conj());
        band.beside[k] = right.make(k, row);

        let vector = right.vectors.chunks(k);
        let right_factor = -right.taus[k];
        let step = Step { column: k, combined: &combined, left_factor: -tau.conj() * factor, vector, right_factor };
        matrix.sweep([k + 1; 2], &mut sums, &|rows, sums| reflect_rows(rows, &step, sums))?;
    }
    // No step has changed a column after its own.
    for index in 0..m {
        for (k, (&value, &factor)) in matrix.row(index).iter().zip(&factors).enumerate().take(index + 1) {
            left.vectors.row(k)[index] = if k == index { T::ONE } else { value * factor };
        }
    }
    Ok((band, [left, right]))
}

/// The two reflectors of one column.
struct Step<'a, T> {
    column: usize,
    /// The left vector's adjoint times the matrix. A row gains this, times its element in the column and `left_factor`.
    combined: &'a [Chunk<T>],
    left_factor: T,
    /// The right vector, and its negated `τ`.
    vector: &'a [Chunk<T>],
    right_factor: T,
}

vectorised! {
    fn reflect_rows<T: Scalar>(rows: Rows<T>, step: &Step<T>, sums: &mut [Chunk<T>]) {
        let (next, first) = (step.column + 1, (step.column + 1) / CHUNK);
        let (combined, vector) = (&step.combined[first..], &step.vector[first..]);
        for (index, row) in rows {
            let amount = row.as_flattened()[step.column] * step.left_factor;
            let (row, mut along) = (&mut row[first..], [T::ZERO; CHUNK]);
            for ((chunk, &combined), &vector) in row.iter_mut().zip(combined).zip(vector) {
                let mut values = *chunk;
                for lane in 0..CHUNK {
                    values[lane] = combined[lane].mul_add::<FUSED>(amount, values[lane]);
                    along[lane] = values[lane].mul_add::<FUSED>(vector[lane], along[lane]);
                }
                *chunk = values;
                keep_chunks_apart();
            }
            let amount = total(along) * step.right_factor;
            // The right vector is 1 in the next column.
            let weight = if index > next { (row[0][next % CHUNK] + amount).conj() } else { T::ZERO };
            for ((chunk, &vector), sums) in row.iter_mut().zip(vector).zip(&mut sums[first..]) {
                let (mut values, mut totals) = (*chunk, *sums);
                for lane in 0..CHUNK {
                    values[lane] = vector[lane].conj().mul_add::<FUSED>(amount, values[lane]);
                    totals[lane] = values[lane].mul_add::<FUSED>(weight, totals[lane]);
                }
                (*chunk, *sums) = (values, totals);
                keep_chunks_apart();
            }
        }
    }
}
