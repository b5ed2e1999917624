//! `x * (1 + odd) / 2`, where `odd` is `erf(x / √2)` or its approximation by `tanh`.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

use gannet_base::math::Function::{Erf, Tanh};
use gannet_base::program::Opcode::{Add, Math, Mul};
use gannet_core::{Dtype, Tensor};

use super::{Expr, Fused};

/// What `expr` is `factor` times, as nearly as the dtype of `x` can tell. Models often give constants to seven digits.
fn times(expr: &Expr, factor: f64, x: &Tensor) -> Option<Expr> {
    let tolerance = if x.dtype() == Dtype::F64 { 1e-15 } else { 1e-6 };
    expr.scaled().filter(|scaled| (scaled.1 - factor).abs() <= tolerance * factor).map(|scaled| scaled.0)
}

fn halved(expr: &Expr) -> Option<Expr> {
    expr.scaled().filter(|scaled| scaled.1 == 0.5).map(|scaled| scaled.0)
}

pub(super) fn fuse(expr: &Expr) -> Option<Fused> {
    let half_first = |a: &Expr, b: &Expr| gated(&halved(a)?, b).or_else(|| gated(b, &halved(a)?));
    expr.either_way(Mul, &half_first).or_else(|| halved(expr)?.either_way(Mul, &gated))
}

/// GELU of `x`, if `gate` is twice what that multiplies it by.
fn gated(x: &Expr, gate: &Expr) -> Option<Fused> {
    let (x, (odd, _)) = (x.tensor()?, gate.shifted().filter(|shifted| shifted.1 == 1.0)?);
    let result = match odd.arguments(Math(Erf)) {
        Some([scaled]) => times(&scaled, FRAC_1_SQRT_2, x)?.is(x).then(|| x.gelu_erf())?,
        None => {
            let [scaled] = odd.arguments(Math(Tanh))?;
            let is_cube = |square: &Expr, last: &Expr| (last.is(x) && Expr::of(&square.squared()?).is(x)).then_some(());
            let is_cubic =
                |first: &Expr, term: &Expr| times(term, 0.044715, x).filter(|_| first.is(x))?.either_way(Mul, &is_cube);
            times(&scaled, FRAC_2_PI.sqrt(), x)?.either_way(Add, &is_cubic).map(|()| x.gelu())?
        }
    };
    Some(Fused { result: result.ok()?, operands: vec![x.clone()] })
}
