//! Batches of real matrices of a few rows, vectorised across the batch. Each kernel has the contract of its namesake.

#![allow(clippy::needless_range_loop, reason = "the indices are those of the mathematics")]

mod elimination;
mod lanes;
mod orthogonal;

use gannet_kernels::{ArrayRef, Dtype, Result};

use crate::Triangle;
use crate::batch::Share;

/// Whether such matrices are left to these kernels.
pub(crate) fn suits(dtype: Dtype, [rows, columns]: [usize; 2]) -> bool {
    dtype.is_float() && rows.max(columns) <= lanes::SIDE
}

/// Defines kernels that call the one of the same name in a module, for the float type of their first argument.
macro_rules! by_float {
    ($($module:ident::$name:ident(a $(, $arg:ident: $type:ty)*) $(-> $result:ty)?;)*) => {$(
        pub(crate) fn $name(a: ArrayRef $(, $arg: $type)*) $(-> $result)? {
            if a.dtype() == Dtype::F32 { $module::$name::<f32>(a $(, $arg)*) } else { $module::$name::<f64>(a $(, $arg)*) }
        }
    )*};
}

by_float! {
    elimination::cholesky(a, must_succeed: bool, share: Share) -> Result;
    elimination::lu(a, must_succeed: bool, share: Share) -> Result;
    elimination::solve(a, b: ArrayRef, share: Share) -> Result;
    elimination::solve_triangular(a, triangle: Triangle, b: ArrayRef, share: &mut Share);
    orthogonal::qr(a, share: &mut Share);
    orthogonal::eigh(a, share: Share) -> Result;
    orthogonal::svd(a, share: &mut Share);
}
