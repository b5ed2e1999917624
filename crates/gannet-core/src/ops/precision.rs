//! The operands of a product under mixed precision.

use crate::context::{self, Entered, product_dtype};
use crate::{Dtype, Result, Tensor};

/// An input, a weight and a bias in the precision of the context, which rests for as long as this lives.
pub(super) struct Rounded {
    pub x: Tensor,
    pub weight: Tensor,
    pub bias: Option<Tensor>,
    _exact: Entered,
}

impl Rounded {
    /// `None` unless the context has a precision and the operands are floats.
    #[inline]
    #[track_caller]
    pub(super) fn of(x: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Result<Option<Self>> {
        match product_dtype(x.dtype()).filter(|_| weight.dtype().is_float()) {
            Some(dtype) => Self::to(dtype, x, weight, bias).map(Some),
            None => Ok(None),
        }
    }

    #[track_caller]
    fn to(dtype: Dtype, x: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Result<Self> {
        let bias = if let Some(bias) = bias { Some(bias.cast(dtype)?) } else { None };
        Ok(Self { x: x.cast(dtype)?, weight: weight.cast(dtype)?, bias, _exact: context::exact() })
    }
}

/// The half float that holds the values of [`rounded_factor`] of a tensor of `dtype`, if one does.
pub fn half_of_factor(dtype: Dtype) -> Option<Dtype> {
    Some(product_dtype(dtype).unwrap_or(dtype)).filter(|&dtype| gannet_base::dtype::is_half(dtype))
}

/// `x` in the dtype that it is computed in, with the values that the precision of the context can hold. Gradients pass
/// as they are.
#[track_caller]
pub fn rounded_factor(x: &Tensor) -> Result<Tensor> {
    let wide = gannet_base::dtype::properties(x.dtype()).compute;
    match product_dtype(x.dtype()).filter(|&dtype| dtype != x.dtype()) {
        Some(Dtype::BF16) => formula!("cast", |x| x.rounded_to_bf16()).apply(&[x], &[], wide),
        Some(Dtype::F16) => formula!("cast", |x| x.rounded_to_f16()).apply(&[x], &[], wide),
        Some(dtype) => x.cast(dtype)?.cast(wide),
        None => x.widened(),
    }
}
