//! Products of parts of matrices, by the kernel that tensors use.

use gannet_kernels::gemm::{Options, matmul};
use gannet_kernels::{ArrayMut, ArrayRef, Layout, Result};

use crate::matrix::{Mat, MatBuf, MatMut};
use crate::scalar::Scalar;

/// `out = a @ b`.
pub(crate) fn set_product<T: Scalar>(out: MatMut<T>, a: Mat<T>, b: Mat<T>) -> Result {
    multiply(out, a, b, Options::default())
}

/// `out -= a @ b`.
pub(crate) fn subtract_product<T: Scalar>(out: MatMut<T>, a: Mat<T>, b: Mat<T>) -> Result {
    multiply(out, a, b, Options { accumulate: true, negate: true, ..Options::default() })
}

fn multiply<T: Scalar>(out: MatMut<T>, a: Mat<T>, b: Mat<T>, options: Options) -> Result {
    if !T::IS_COMPLEX {
        return of_parts(out, a, b, options);
    }
    if a.strides()[1] != 1 {
        let mut packed = MatBuf::new([a.rows(), a.columns()])?;
        packed.view_mut().copy_from(a);
        return multiply(out, packed.view(), b, options);
    }
    // One real product does it all: the real part of an element of `a` meets a row of `b`, and the imaginary part meets
    // that row times i.
    let sign = if a.is_conjugated() { -1.0 } else { 1.0 };
    let mut doubled = MatBuf::new([2 * b.rows(), b.columns()])?;
    for row in 0..b.rows() {
        let mut rows = doubled.view_mut();
        let [plain, turned] = rows.two_rows(2 * row, 2 * row + 1);
        for (column, (plain, turned)) in plain.iter_mut().zip(turned).enumerate() {
            *plain = b.get(row, column);
            *turned = T::new(-sign * plain.im(), sign * plain.re());
        }
    }
    of_parts(out, a, doubled.view(), options)
}

/// The product of the matrices of reals that these are in memory. Complex ones have contiguous rows.
fn of_parts<T: Scalar>(out: MatMut<T>, a: Mat<T>, b: Mat<T>, options: Options) -> Result {
    let parts = 1 + usize::from(T::IS_COMPLEX);
    let layouts = [a, b, out.view()].map(|matrix| {
        let [down, across] = matrix.strides();
        Layout::strided(&[matrix.rows(), matrix.columns() * parts], &[(down * parts) as isize, across as isize], 0)
            .expect("the matrix is in memory")
    });
    // SAFETY: each layout covers just the elements of its matrix, and `out` is borrowed exclusively.
    let (a, b, out) = unsafe {
        (
            ArrayRef::from_raw(a.as_ptr().cast(), T::PART_DTYPE, &layouts[0]),
            ArrayRef::from_raw(b.as_ptr().cast(), T::PART_DTYPE, &layouts[1]),
            ArrayMut::from_raw(out.view().as_ptr().cast_mut().cast(), T::PART_DTYPE, &layouts[2]),
        )
    };
    matmul(a, b, out, options)
}
