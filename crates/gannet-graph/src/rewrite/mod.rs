//! Recognising attention, norms, GELU, linear layers and their losses where code spells them out.
//!
//! Each op is shown as it is traced, and may be replaced by a fused op on the values that its pattern began with. The
//! steps between stay in the trace for whatever else uses them, and a backward pass goes through the fused op.

mod attention;
mod expr;
mod gelu;
mod loss;
mod norm;

use gannet_base::program::Opcode;
use gannet_core::ir::{self, Rewrite};
use gannet_core::ops::MatMul;
use gannet_core::{Dtype, Result, Tensor};

use expr::Expr;

/// What a pattern's fused op gives, and the tensors at which the pattern begins.
struct Fused {
    result: Tensor,
    operands: Vec<Tensor>,
}

/// The [`ir::Rewriter`] of compiled functions.
pub(crate) fn rewrite(output: &Tensor) -> Result<Option<Rewrite>> {
    let expr = Expr::of(output);
    let found = match output.dtype() {
        // Half floats are rounded after each step, which these fused ops would not do.
        Dtype::F32 | Dtype::F64 => {
            [gelu::fuse, norm::fuse, norm::fuse_gain, norm::fuse_bias, fuse_bias, attention::fuse, loss::fuse]
                .iter()
                .find_map(|fuse| fuse(&expr))
        }
        dtype if dtype.is_float() => attention::fuse(&expr),
        _ => None,
    };
    // A constant may have added axes, or a step may have cut the gradient off.
    let is_alike = |Fused { result, .. }: &Fused| {
        (result.dtype(), result.shape(), result.requires_grad())
            == (output.dtype(), output.shape(), output.requires_grad())
    };
    Ok(found
        .filter(is_alike)
        .map(|Fused { result, operands }| Rewrite { result, bypassed: steps_between(&operands, output) }))
}

/// The tracked tensors on the way from `operands` to `output`, without either.
fn steps_between(operands: &[Tensor], output: &Tensor) -> Vec<Tensor> {
    let mut steps = Vec::<Tensor>::new();
    let mut pending = vec![output.clone()];
    while let Some(tensor) = pending.pop() {
        for input in ir::producer(&tensor).into_iter().flat_map(|producer| producer.inputs) {
            if input.requires_grad() && !operands.iter().chain(&steps).any(|known| ir::is_same_value(known, &input)) {
                steps.push(input.clone());
                pending.push(input);
            }
        }
    }
    steps
}

/// A product with a matrix, plus a row.
fn fuse_bias(expr: &Expr) -> Option<Fused> {
    expr.either_way(Opcode::Add, &|product, bias| {
        let (MatMul, inputs) = product.made_by()?;
        let ([x, weight], bias) = (&inputs[..], bias.tensor()?) else { return None };
        let fits = weight.rank() == 2 && bias.shape() == &weight.shape()[1..] && x.dtype() == weight.dtype();
        if !fits {
            return None;
        }
        let result = x.linear(weight, Some(bias)).ok()?;
        Some(Fused { result, operands: vec![x.clone(), weight.clone(), bias.clone()] })
    })
}
