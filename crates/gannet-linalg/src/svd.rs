//! The singular value decomposition.

use gannet_kernels::{ArrayMut, ArrayRef, Result};

use crate::batch::{Share, cost, for_shares, matrices};
use crate::matrix::{Mat, MatBuf, MatMut};
use crate::qr::triangulate;
use crate::scalar::{Scalar, largest, normalising};
use crate::spectrum::{ascending, copy_vectors, singular};
use crate::{bidiagonal, tiny};

/// For `a` with no more columns than rows, writes the real singular values in descending order and, if there are three
/// outputs, the thin `U` by columns and then `Vᴴ`. A matrix that is not finite gives NaN.
pub fn svd(a: ArrayRef, out: &mut [ArrayMut]) -> Result {
    let (count, shape @ [m, n]) = matrices(a);
    assert!(m >= n, "{shape:?} is wide");
    for_shares(count, cost(shape, n, 32), out, &|mut share| {
        if tiny::suits(a.dtype(), shape) {
            tiny::svd(a, &mut share);
            return Ok(());
        }
        by_scalar!(a.dtype(), decompose_each(a, share))
    })
}

fn decompose_each<T: Scalar>(a: ArrayRef, mut share: Share) -> Result {
    let shape @ [m, n] = matrices(a).1;
    let all_values = share.output::<T::Part>();
    let mut all_vectors = share.optional::<T>().zip(share.optional::<T>());
    for (at, input) in share.input::<T>(a, m * n).chunks_exact(m * n).enumerate() {
        let values = &mut all_values[at * n..][..n];
        let vectors = all_vectors.as_mut().map(|(u, v)| [&mut u[at * n * m..][..n * m], &mut v[at * n * n..][..n * n]]);
        let size = largest(input);
        if !size.is_finite() {
            values.fill(Scalar::real(f64::NAN));
            vectors.into_iter().flatten().for_each(|vectors| vectors.fill(T::new(f64::NAN, f64::NAN)));
            continue;
        }
        let vectors = vectors.map(|[u, v]| [MatMut::new(u, [n, m]), MatMut::new(v, [n, n])]);
        // A tall matrix is first reduced to its triangle, which products do most of.
        let decompose = if 2 * m > 3 * n { through_triangle } else { through_band };
        decompose(Mat::new(input, shape), normalising(size), values, vectors)?;
    }
    Ok(())
}

fn through_triangle<T: Scalar>(
    a: Mat<T>,
    scale: f64,
    values: &mut [T::Part],
    vectors: Option<[MatMut<T>; 2]>,
) -> Result {
    let (m, n) = (a.rows(), a.columns());
    let (mut columns, mut turned, mut triangle) = (MatBuf::new([n, m])?, MatBuf::new([n, n])?, MatBuf::new([n, n])?);
    columns.view_mut().copy_from(a.transposed());
    let reflectors = triangulate(columns.view(), turned.view_mut())?;
    triangle.view_mut().copy_from(turned.view().transposed());
    drop((columns, turned));
    let Some([mut u, v]) = vectors else { return through_band(triangle.view(), scale, values, None) };
    (0..n).for_each(|row| u.row(row)[n..].fill(T::ZERO));
    through_band(triangle.view(), scale, values, Some([u.reborrow().split_columns(n).0, v]))?;
    reflectors.apply(u)
}

/// `scale` brings the elements of `a` near 1. The rows of `vectors` are the columns of `U`, and the rows of `Vᴴ`.
fn through_band<T: Scalar>(a: Mat<T>, scale: f64, values: &mut [T::Part], vectors: Option<[MatMut<T>; 2]>) -> Result {
    let (mut band, [left, right]) = bidiagonal::reduce(a, scale)?;
    let found = if vectors.is_some() {
        Some(singular::decompose(&mut band)?)
    } else {
        singular::values(&mut band)?;
        None
    };
    let mut order = ascending(&band.diagonal);
    order.reverse();
    values.iter_mut().zip(&order).for_each(|(value, &index)| *value = Scalar::real(band.diagonal[index] / scale));
    let Some(([mut u, mut v], [of_left, of_right])) = vectors.zip(found) else { return Ok(()) };
    copy_vectors(of_left.view(), &order, u.reborrow());
    copy_vectors(of_right.view(), &order, v.reborrow());
    left.apply(u)?;
    right.apply(v.reborrow())?;
    if T::IS_COMPLEX {
        (0..v.rows()).for_each(|row| v.row(row).iter_mut().for_each(|value| *value = value.conj()));
    }
    Ok(())
}
