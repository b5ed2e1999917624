//! Reducing a Hermitian matrix to a real tridiagonal one.
//!
//! Each step reads the matrix once: it applies the last reflector to a column, and at once multiplies that by the next.

use gannet_kernels::Result;

use crate::matrix::Mat;
use crate::reflectors::Reflectors;
use crate::scalar::{CHUNK, Chunk, Scalar, add_multiple, copy_scaled, dot, total};
use crate::spectrum::Band;
use crate::sweep::{CyclicRows, Rows};

/// The band `T` and the reflectors `Q` with `Q T Qᴴ = A * scale`. The rows of `columns` are those of `A`, each from the
/// chunk of its diagonal element on.
pub(crate) fn reduce<T: Scalar>(columns: Mat<T>, scale: f64) -> Result<(Band, Reflectors<T>)> {
    let n = columns.rows();
    let (mut matrix, mut reflectors) = (CyclicRows::<T>::new([n, n])?, Reflectors::new(n - 1, n, 1)?);
    for column in 0..n {
        let first = column / CHUNK * CHUNK;
        copy_scaled(&mut matrix.row(column)[first..], &columns.row(column)[first..], scale);
    }
    let mut band = Band::zeros(n);
    // The matrix has yet to lose `v wᴴ + w vᴴ`.
    let (mut v, mut w, mut product) = (matrix.vector(), matrix.vector(), matrix.vector());
    for k in 0..n {
        let column = matrix.row(k);
        let [v_rest, w_rest] = [&v, &w].map(|vector| &vector.as_flattened()[k..]);
        add_multiple(&mut column[k..], v_rest, -w_rest[0].conj());
        add_multiple(&mut column[k..], w_rest, -v_rest[0].conj());
        band.diagonal[k] = column[k].re();
        if k + 1 == n {
            break;
        }
        band.beside[k] = reflectors.make(k, column);
        let next = reflectors.vectors.chunks(k);
        let tau = reflectors.taus[k];
        let live = (k + 1) / CHUNK;
        matrix.sweep([k + 1; 2], &mut product, &|rows, sums| update_and_multiply(rows, [&v, &w, next], sums))?;

        v.copy_from_slice(next);
        w[live..]
            .as_flattened_mut()
            .iter_mut()
            .zip(product[live..].as_flattened())
            .for_each(|(w, &sum)| *w = tau * sum);
        w[live].iter_mut().take((k + 1) % CHUNK).for_each(|done| *done = T::ZERO);
        let share = -(tau * dot(&w[live..], &v[live..])).scaled(0.5);
        add_multiple(w[live..].as_flattened_mut(), v[live..].as_flattened(), share);
    }
    Ok((band, reflectors))
}

vectorised! {
    /// Subtracts `v wᴴ + w vᴴ` from these columns, and adds their part of the matrix times `next` to `sums`.
    fn update_and_multiply<T: Scalar>(columns: Rows<T>, vectors: [&[Chunk<T>]; 3], sums: &mut [Chunk<T>]) {
        let [v, w, next] = vectors;
        for (index, column) in columns {
            let (first, place) = (index / CHUNK, index % CHUNK);
            let (times_v, times_w) = (-w[first][place].conj(), -v[first][place].conj());
            let (weight, mut mirrored) = (next[first][place], [T::ZERO; CHUNK]);
            for at in first..column.len() {
                let (mut values, mut totals, v, w) = (column[at], sums[at], v[at], w[at]);
                // The chunks on the diagonal are stored whole, so they stand for no mirrored ones.
                let next = if at == first { [T::ZERO; CHUNK] } else { next[at] };
                for lane in 0..CHUNK {
                    values[lane] = v[lane].mul_add::<FUSED>(times_v, w[lane].mul_add::<FUSED>(times_w, values[lane]));
                    totals[lane] = values[lane].mul_add::<FUSED>(weight, totals[lane]);
                    mirrored[lane] = values[lane].conj().mul_add::<FUSED>(next[lane], mirrored[lane]);
                }
                (column[at], sums[at]) = (values, totals);
            }
            sums[first][place] += total(mirrored);
        }
    }
}
