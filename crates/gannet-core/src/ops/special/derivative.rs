//! Derivatives of the special functions. Where the textbook formula would cancel in a tail, a kernel of its own
//! stands in, and has a rule here too.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, PI, SQRT_2};

use gannet_kernels::map::Expr;
use gannet_kernels::math::Function::{self, *};

const SECOND_IN_SHAPES: &str = "gammainc, gammaincc and betainc can be differentiated only once in their shape \
                                parameters; detach the shapes to differentiate again in x";

/// The derivative of `y = function(arguments)` in argument `index`; `None` is zero.
pub(in crate::ops) fn slope<'b>(
    function: Function,
    index: usize,
    arguments: [Expr<'b>; 3],
    y: Expr<'b>,
) -> Result<Option<Expr<'b>>, &'static str> {
    let [x, second, third] = arguments;
    let one = x.constant(1.0);
    Ok(Some(match (function, index) {
        (Exponent, _) | (Ldexp | InverseGaussian, 1) | (TailRatio | Polygamma | Jn | Yn | I0eMoment, 0) => {
            return Ok(None);
        }
        (Sinpi, _) => x.call(Cospi) * PI,
        (Cospi, _) => x.call(Sinpi) * -PI,
        (Rcbrt, _) => y / (x * -3.0),
        (Significand, _) => x.eq(y).select(1.0, one.call_with(Ldexp, &[-1.0 - x.call(Exponent)])),
        (Ldexp, _) => one.call_with(Ldexp, &[second]),

        (Erfc, _) => x.call(Gaussian) * -FRAC_2_SQRT_PI,
        (Gaussian, _) => y.chain(x) * -2.0,
        (Erfcx, _) => y * one.call_with(TailRatio, &[x * SQRT_2]) * -SQRT_2,
        (Erfinv, _) => y.call_with(InverseGaussian, &[1.0 - x.abs()]) / FRAC_2_SQRT_PI,
        (Erfcinv, _) => y.call_with(InverseGaussian, &[x.minimum(2.0 - x)]) / -FRAC_2_SQRT_PI,
        (InvNormCdf, _) => {
            (y * FRAC_1_SQRT_2).call_with(InverseGaussian, &[x.minimum(1.0 - x) * 2.0]) * (2.0 * PI).sqrt()
        }
        (InverseGaussian, _) => x * y * 2.0,
        (NormCdf, _) => x.call(NormPdf),
        (NormPdf, _) => y.chain(-x),
        (LogNormCdf, _) => x.call(LogNormCdfSlope),
        (LogNormCdfSlope, _) => -y.chain(one.call_with(TailRatio, &[-x])),

        (Gamma, _) => y * x.call(Digamma),
        (LogGamma, _) => x.call(Digamma),
        (Digamma, _) => one.call_with(Polygamma, &[x]),
        (J0, _) => -x.call(J1),
        (J1, _) => (x.call(J0) - x.constant(2.0).call_with(Jn, &[x])) * 0.5,
        (Y0, _) => -x.call(Y1),
        (Y1, _) => x.call(Y0) - y / x,
        (I0e, _) => -x.sign() * one.call_with(I0eMoment, &[x]),
        (I1e, _) => x.constant(2.0).call_with(I0eMoment, &[x]) - one.call_with(I0eMoment, &[x]),

        (TailRatio | Polygamma | Jn | Yn | I0eMoment, _) => slope_of_order(function, x, second, y),
        (Gammainc | Gammaincc | GammaincSlope | GammaDensity, _) => incomplete_gamma(function, index, x, second, y)?,
        (Betainc | BetaincSlopeA | BetaincSlopeB | BetaDensity, _) => {
            incomplete_beta(function, index, [x, second, third], y)?
        }
        _ => return Err("this function has no derivative"),
    }))
}

/// For `y = function(order, x)`.
fn slope_of_order<'b>(function: Function, order: Expr<'b>, x: Expr<'b>, y: Expr<'b>) -> Expr<'b> {
    let [previous, next] = [order - 1.0, order + 1.0].map(|order| order.call_with(function, &[x]));
    match function {
        TailRatio => y * (order * y - (order + 1.0) * next),
        Jn => (previous - next) * 0.5,
        Yn => previous - order * y / x,
        I0eMoment => -x.sign() * next,
        _ => next,
    }
}

fn incomplete_gamma<'b>(
    function: Function,
    index: usize,
    a: Expr<'b>,
    x: Expr<'b>,
    y: Expr<'b>,
) -> Result<Expr<'b>, &'static str> {
    let first = a.call_with([GammaincSlope, GammaDensity][index], &[x]);
    let score = x.call(Log) - a.call(Digamma);
    Ok(match (function, index) {
        (Gammainc, _) => first,
        (Gammaincc, _) => -first,
        (GammaincSlope, 0) => return Err(SECOND_IN_SHAPES),
        (GammaincSlope, _) => first.chain(score),
        (_, 0) => y.chain(score),
        _ => y.chain((a - 1.0).chain(1.0 / x) - 1.0),
    })
}

fn incomplete_beta<'b>(
    function: Function,
    index: usize,
    [a, b, x]: [Expr<'b>; 3],
    y: Expr<'b>,
) -> Result<Expr<'b>, &'static str> {
    let first = a.call_with([BetaincSlopeA, BetaincSlopeB, BetaDensity][index], &[b, x]);
    let score = |log: Expr<'b>, shape: Expr<'b>| log + ((a + b).call(Digamma) - shape.call(Digamma));
    let scores = [score(x.call(Log), a), score((-x).call(Log1p), b)];
    Ok(match (function, index) {
        (Betainc, _) => first,
        (BetaincSlopeA, 2) => first.chain(scores[0]),
        (BetaincSlopeB, 2) => first.chain(scores[1]),
        (BetaDensity, 2) => y.chain((a - 1.0).chain(1.0 / x) - (b - 1.0).chain(1.0 / (1.0 - x))),
        (BetaDensity, _) => y.chain(scores[index]),
        _ => return Err(SECOND_IN_SHAPES),
    })
}
