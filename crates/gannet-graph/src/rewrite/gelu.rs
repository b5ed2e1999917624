//! `x * (1 + odd) / 2`, where `odd` is `erf(x / √2)` or its approximation by `tanh`.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

use gannet_base::math::Function::{Erf, Tanh};
use gannet_base::program::Opcode::{Add, Math, Mul};
use gannet_core::{Dtype, Tensor};

use super::{Expr, Fused};

/// The coefficient of `x³` in the approximation.
const CUBIC: f64 = 0.044715;

/// What `expr` is `factor` times, as nearly as the dtype of `x` can tell. Models often give constants to seven digits.
fn times(expr: &Expr, factor: f64, x: &Tensor) -> Option<Expr> {
    let tolerance = if x.dtype() == Dtype::F64 { 1e-15 } else { 1e-6 };
    let (unscaled, given) = expr.scaled()?;
    ((given - factor).abs() <= tolerance * factor).then_some(unscaled)
}

fn halved(expr: &Expr) -> Option<Expr> {
    let (whole, factor) = expr.scaled()?;
    (factor == 0.5).then_some(whole)
}

pub(super) fn fuse(expr: &Expr) -> Option<Fused> {
    let half_first = |a: &Expr, b: &Expr| gated(&halved(a)?, b).or_else(|| gated(b, &halved(a)?));
    expr.either_way(Mul, &half_first).or_else(|| halved(expr)?.either_way(Mul, &gated))
}

/// GELU of `x`, if `gate` is twice what that multiplies it by.
fn gated(x: &Expr, gate: &Expr) -> Option<Fused> {
    let x = x.tensor()?;
    let (odd, _) = gate.shifted().filter(|&(_, shift)| shift == 1.0)?;
    let result = if let Some([scaled]) = odd.arguments(Math(Erf)) {
        times(&scaled, FRAC_1_SQRT_2, x).filter(|unscaled| unscaled.is(x))?;
        x.gelu_erf()
    } else {
        let [scaled] = odd.arguments(Math(Tanh))?;
        times(&scaled, FRAC_2_PI.sqrt(), x).filter(|unscaled| is_cubic(unscaled, x))?;
        x.gelu()
    };
    Some(Fused { result: result.ok()?, operands: vec![x.clone()] })
}

/// Whether `expr` is `x + CUBIC * x³`.
fn is_cubic(expr: &Expr, x: &Tensor) -> bool {
    let is_square = |square: &Expr| square.squared().is_some_and(|root| Expr::of(&root).is(x));
    let is_cube = |cube: Expr| cube.is_either_way(Mul, &|square, last| last.is(x) && is_square(square));
    expr.is_either_way(Add, &|first, term| first.is(x) && times(term, CUBIC, x).is_some_and(is_cube))
}
