//! Products by Apple's Accelerate, which has matrix units that other code cannot reach.
//!
//! These calls are tested against OpenBLAS (`--cfg gannet_openblas`) and have not run on a Mac. The library uses
//! threads of its own, and its results are outside the promise of the same bits on any number of threads.

use std::ffi::c_int;

use super::Matrix;
use super::split::Call;
use crate::Dtype;
use crate::pool::{self, Shared};
use crate::simd::Float;

/// Multiplications below which a call into the library costs more than it saves.
const SMALLEST: usize = 32 * 32 * 32;

const ROW_MAJOR: c_int = 101;
const PLAIN: c_int = 111;
const TRANSPOSED: c_int = 112;

macro_rules! declare {
    ($($name:ident: $type:ty),*) => {
        #[cfg_attr(target_vendor = "apple", link(name = "Accelerate", kind = "framework"))]
        #[cfg_attr(not(target_vendor = "apple"), link(name = "openblas"))]
        unsafe extern "C" {$(
            fn $name(
                order: c_int, a_form: c_int, b_form: c_int, m: c_int, n: c_int, k: c_int,
                alpha: $type, a: *const $type, a_stride: c_int, b: *const $type, b_stride: c_int,
                beta: $type, out: *mut $type, out_stride: c_int,
            );
        )*}
    };
}

declare!(cblas_sgemm: f32, cblas_dgemm: f64);

/// How CBLAS names a matrix of that size, if it can: its form and its longer stride.
fn describe<T: Float>(matrix: Matrix, rows: usize, columns: usize) -> Option<(c_int, c_int)> {
    let (form, stride, lines, width) = match (matrix.row_stride, matrix.column_stride) {
        (stride, 1) => (PLAIN, stride, rows, columns),
        (1, stride) => (TRANSPOSED, stride, columns, rows),
        _ => return None,
    };
    let stride = if lines == 1 { width as isize } else { stride };
    (matrix.dtype == T::DTYPE && stride >= width as isize).then_some((form, stride.try_into().ok()?))
}

/// Computes the call and returns `Some`, or does nothing if it is too small or the library cannot take it.
pub(super) fn run<T: Float>(call: &Call, bias: Shared<T>) -> Option<()> {
    let &Call { m, n, k, batch, .. } = call;
    let [a, b, out] = call.item(0);
    if (m * n).saturating_mul(k) < SMALLEST {
        return None;
    }
    let (a_form, a_stride) = describe::<T>(a, m, k)?;
    let (b_form, b_stride) = describe::<T>(b, k, n)?;
    let (_, out_stride) = describe::<T>(out, m, n)?;
    let (rows, columns, depth) = (m.try_into().ok()?, n.try_into().ok()?, k.try_into().ok()?);
    let has_bias = !bias.get().is_null();
    let beta = u8::from(has_bias || call.options.accumulate);
    for item in 0..batch {
        let product = call.product(call.item(item), bias);
        macro_rules! gemm {
            ($name:ident) => {{
                let (a, b, out) = (product.a.address.cast(), product.b.address.cast(), product.out.cast());
                $name(
                    ROW_MAJOR,
                    a_form,
                    b_form,
                    rows,
                    columns,
                    depth,
                    call.alpha(),
                    a,
                    a_stride,
                    b,
                    b_stride,
                    beta.into(),
                    out,
                    out_stride,
                )
            }};
        }
        // SAFETY: the arrays hold `T` and have these sizes and strides, and the output is borrowed exclusively.
        unsafe {
            if has_bias {
                (0..m).for_each(|row| (0..n).for_each(|column| product.store(row, column, T::ZERO)));
            }
            if T::DTYPE == Dtype::F32 { gemm!(cblas_sgemm) } else { gemm!(cblas_dgemm) }
        }
        if call.options.epilogue.is_some() {
            pool::for_ranges(m, 4 * n, |rows| call.finish(item, rows, 0..n));
        }
    }
    Some(())
}
