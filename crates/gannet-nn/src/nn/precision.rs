//! Mixed precision.

use std::cell::Cell;

use gannet_core::ir::kernels::settings::with_local;
use gannet_core::ir::{guard, is_tracing};
use gannet_core::{Dtype, Result, ensure};

#[derive(Clone, Copy, PartialEq)]
struct Scope {
    dtype: Dtype,
    /// Whether it was opened inside a traced function, which therefore opens it on every call.
    traced: bool,
}

thread_local! {
    static SCOPE: Cell<Option<Scope>> = const { Cell::new(None) };
}

/// Runs `f` with the products of this thread's linear and convolution layers taken in `dtype`.
///
/// Each such layer rounds its input and parameters to `dtype` and converts its result back. The parameters, their
/// gradients, the optimiser and all other layers keep their own precision, so `f32` parameters are the master weights.
/// `BF16` has the range of `f32`. `F16` needs loss scaling, as in PyTorch: multiply the loss, and divide what
/// [`gradients`](crate::optim::Optimizer::gradients) gives. A step that overflows is skipped.
pub fn mixed_precision<R>(dtype: Dtype, f: impl FnOnce() -> Result<R>) -> Result<R> {
    ensure!(dtype.is_float(), Dtype, "mixed_precision", "{dtype} is not a float");
    with_local(&SCOPE, Some(Scope { dtype, traced: is_tracing() }), f)
}

/// The dtype to which the operands of a product on an input of dtype `input` are to be converted, if any.
#[inline]
pub(super) fn product_dtype(input: Dtype) -> Option<Dtype> {
    let scope = SCOPE.get();
    if !scope.is_some_and(|scope| scope.traced) {
        guard(move || SCOPE.get() == scope);
    }
    scope.map(|scope| scope.dtype).filter(|_| input.is_float())
}

/// Evaluates a product of an input, a weight and an optional bias in the precision of the scope. It is not a function
/// taking a closure, since that would hide the user's line from the ops.
macro_rules! product {
    ($input:expr, $weight:expr, $bias:expr, |$x:ident, $w:ident, $b:ident| $body:expr) => {{
        let (input, mut weight, mut bias): (&Tensor, Tensor, Option<Tensor>) = ($input, $weight, $bias);
        let mut rounded = None;
        if let Some(dtype) = $crate::nn::precision::product_dtype(input.dtype()) {
            (rounded, weight) = (Some(input.cast(dtype)?), weight.cast(dtype)?);
            bias = bias.map(|bias| bias.cast(dtype)).transpose()?;
        }
        let ($x, $w, $b) = (rounded.as_ref().unwrap_or(input), &weight, bias.as_ref());
        if rounded.is_some() { $body?.cast(input.dtype()) } else { $body }
    }};
}
pub(super) use product;
