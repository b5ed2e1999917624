//! Layer norm and RMS norm over the last axes, and then their gain and their bias.

use gannet_base::program::Opcode::{Add, Div, Mul, Sqrt, Sub};
use gannet_core::Tensor;
use gannet_core::ops::fused::Norm;
use gannet_core::ops::{Reduction, SumOfTerms};
use gannet_kernels::reduce::Fold;

use super::{Expr, Fused};

/// Whether `factor` turns a sum over the `axes` of `x` into a mean.
fn averages(factor: f64, x: &Tensor, axes: u8) -> bool {
    let count: usize = (0..x.rank()).filter(|axis| axes >> axis & 1 == 1).map(|axis| x.shape()[axis]).product();
    factor == 1.0 / count as f64
}

/// The tensor that `expr` is the mean of, and the axes, which it has kept.
fn mean_of(expr: &Expr) -> Option<(Tensor, u8)> {
    let (sum, factor) = expr.scaled()?;
    let (Reduction { fold: Fold::Sum, axes, keepdims: true }, inputs) = sum.made_by()? else { return None };
    averages(factor, &inputs[0], axes).then(|| (inputs[0].clone(), axes))
}

/// The tensor that `expr` is, less its mean over these axes.
fn centred(expr: &Expr) -> Option<(Tensor, u8)> {
    let [x, mean] = expr.arguments(Sub)?;
    mean_of(&mean).filter(|(of, _)| x.is(of))
}

/// The tensor that `expr` is the variance of, and the axes.
fn variance_of(expr: &Expr) -> Option<(Tensor, u8)> {
    if let Some((squares, axes)) = mean_of(expr) {
        return centred(&Expr::of(&Expr::of(&squares).squared()?)).filter(|&(_, own)| own == axes);
    }
    // `Tensor::variance` shrinks squares that would overflow, and its last step undoes that.
    let [shrunk, shrink_squared] = expr.arguments(Div)?;
    let shrink = shrink_squared.squared()?;
    let (squares, factor) = shrunk.scaled()?;
    let is_mean_square = |(sum, inputs): &(SumOfTerms, Vec<Tensor>)| {
        inputs.get(2).is_some_and(|own| Expr::of(own).is(&shrink)) && averages(factor, &inputs[0], sum.axes)
    };
    let (sum, inputs) = squares.made_by().filter(is_mean_square)?;
    mean_of(&Expr::of(&inputs[1])).filter(|(of, axes)| *axes == sum.axes && Expr::of(&inputs[0]).is(of))
}

pub(super) fn fuse(expr: &Expr) -> Option<Fused> {
    let by_inverse = |x: &Expr, inverse: &Expr| {
        let [_, root] = inverse.arguments(Div).filter(|[one, _]| one.number() == Some(1.0))?;
        divided(x, &root)
    };
    expr.either_way(Mul, &by_inverse).or_else(|| expr.arguments(Div).and_then(|[x, root]| divided(&x, &root)))
}

/// The norm that `numerator / root` is.
fn divided(numerator: &Expr, root: &Expr) -> Option<Fused> {
    let [sum] = root.arguments(Sqrt)?;
    let (spread, eps) = sum.shifted()?;
    let is_layer_norm =
        |(x, axes): &(Tensor, u8)| variance_of(&spread).is_some_and(|(of, own)| own == *axes && Expr::of(x).is(&of));
    let layer = centred(numerator).filter(is_layer_norm);
    let (x, axes) = layer.clone().or_else(|| {
        let (squares, axes) = mean_of(&spread)?;
        Some((Expr::of(&squares).squared().filter(|x| numerator.is(x))?, axes))
    })?;
    let first = axes.trailing_zeros() as usize;
    if x.numel() == 0 || first + axes.count_ones() as usize != x.rank() {
        return None;
    }
    let joined: Vec<_> = x.shape()[..first].iter().map(|&len| len as isize).chain([-1]).collect();
    let rows = x.reshape(&joined).ok()?;
    let normed = if layer.is_some() { rows.layer_norm(eps) } else { rows.rms_norm_with(None, eps) };
    Some(Fused { result: normed.ok()?.reshape_dims(&x.shape_dims()).ok()?, operands: vec![x] })
}

/// A norm that gave `normed`, with its inputs and then `row`, if that is as long as the last axis.
fn with_row(normed: &Expr, row: &Expr) -> Option<(Norm, Vec<Tensor>)> {
    let (norm, mut inputs) = normed.made_by::<Norm>().filter(|(norm, _)| !norm.bias)?;
    inputs.push(row.tensor().filter(|row| row.shape() == &inputs[0].shape()[inputs[0].rank() - 1..])?.clone());
    Some((norm, inputs))
}

pub(super) fn fuse_gain(expr: &Expr) -> Option<Fused> {
    let (Norm { params, .. }, operands) = expr.either_way(Mul, &with_row).filter(|(norm, _)| !norm.gain)?;
    let x = &operands[0];
    let gain = Some(&operands[1]);
    let result =
        if params.centred { x.layer_norm_with(gain, None, params.eps) } else { x.rms_norm_with(gain, params.eps) };
    Some(Fused { result: result.ok()?, operands })
}

pub(super) fn fuse_bias(expr: &Expr) -> Option<Fused> {
    let (Norm { params, gain, .. }, operands) =
        expr.either_way(Add, &with_row).filter(|(norm, _)| norm.params.centred)?;
    let result = operands[0].layer_norm_with(gain.then(|| &operands[1]), operands.last(), params.eps).ok()?;
    Some(Fused { result, operands })
}
