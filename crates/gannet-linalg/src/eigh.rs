//! Eigenvalues and eigenvectors of Hermitian matrices.

use gannet_kernels::{ArrayMut, ArrayRef, Result};

use crate::batch::{Share, cost, for_shares, matrices};
use crate::hermitian::hermitian_part;
use crate::matrix::{Mat, MatBuf, MatMut};
use crate::scalar::{Scalar, normalising};
use crate::spectrum::{ascending, copy_vectors, symmetric};
use crate::{tiny, tridiagonal};

/// Writes the real eigenvalues of `(a + aᴴ) / 2` in ascending order and, if there is a second output, the eigenvectors by
/// columns. A matrix that is far from Hermitian is an error, and one that is not finite gives NaN.
pub fn eigh(a: ArrayRef, out: &mut [ArrayMut]) -> Result {
    let (count, shape @ [n, _]) = matrices(a);
    for_shares(count, cost(shape, n, 16), out, &|share| {
        if tiny::suits(a.dtype(), shape) {
            return tiny::eigh(a, share);
        }
        by_scalar!(a.dtype(), decompose_each(a, share))
    })
}

fn decompose_each<T: Scalar>(a: ArrayRef, mut share: Share) -> Result {
    let shape @ [n, _] = matrices(a).1;
    let all_values = share.output::<T::Part>();
    let mut all_vectors = share.optional::<T>();
    for (at, input) in share.input::<T>(a, n * n).chunks_exact(n * n).enumerate() {
        let values = &mut all_values[at * n..][..n];
        let vectors = all_vectors.as_mut().map(|all| &mut all[at * n * n..][..n * n]);
        let mut columns = MatBuf::new(shape)?;
        let (status, size) = hermitian_part(Mat::new(input, shape), columns.view_mut())?;
        if !status.check(share.items.start + at, true)? {
            values.fill(Scalar::real(f64::NAN));
            vectors.into_iter().for_each(|vectors| vectors.fill(T::new(f64::NAN, f64::NAN)));
            continue;
        }
        let scale = normalising(size);
        let (mut band, reflectors) = tridiagonal::reduce(columns.view(), scale)?;
        drop(columns);
        let order = if let Some(vectors) = vectors {
            let found = symmetric::decompose(&mut band)?;
            let mut vectors = MatMut::new(vectors, shape);
            let order = ascending(&band.diagonal);
            copy_vectors(found.view(), &order, vectors.reborrow());
            reflectors.apply(vectors)?;
            order
        } else {
            symmetric::values(&mut band)?;
            ascending(&band.diagonal)
        };
        values.iter_mut().zip(order).for_each(|(value, index)| *value = Scalar::real(band.diagonal[index] / scale));
    }
    Ok(())
}
