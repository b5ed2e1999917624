//! Matrix products with a term added.

use gannet_core::{Dtype, Result, Tensor};

use super::call::{Call, working_dtype};

/// `beta * first + alpha * (second @ third)`.
pub fn addmm(call: &Call) -> Result<Tensor> {
    let (term, a, b) = (call.tensor(0)?, call.tensor(1)?, call.tensor(2)?);
    let (beta, alpha) = (call.float(3)?, call.float(4)?);
    if (beta, alpha) == (1.0, 1.0) {
        return a.linear(b, Some(term));
    }
    let dtype = working_dtype(call.dtype());
    // A product of `f16` may fit that type only once it is scaled, which PyTorch does before it rounds.
    let product =
        if a.dtype() == Dtype::F16 { a.cast(dtype)?.matmul(&b.cast(dtype)?)? } else { a.matmul(b)?.cast(dtype)? };
    let product = product.mul(&call.operand(4, dtype)?)?;
    // Without weight the term is not read, so that its NaNs do not count.
    if beta == 0.0 { Ok(product) } else { product.add(&term.cast(dtype)?.mul(&call.operand(3, dtype)?)?) }
}
