//! Optional mixed precision.

use gannet_core::{Dtype, Result, Tensor, mixed_precision};

/// Runs `compute` with its products in `precision`, if there is one.
pub(crate) fn with_precision(precision: Option<Dtype>, compute: impl FnOnce() -> Result<Tensor>) -> Result<Tensor> {
    match precision {
        Some(dtype) => mixed_precision(dtype, compute),
        None => compute(),
    }
}
