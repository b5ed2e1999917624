//! One local derivative per opcode.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, LN_2, LN_10};

use gannet_kernels::map::{Expr, Opcode};
use gannet_kernels::math::Function;

/// How fast one value moves with another.
#[derive(Clone, Copy, Default)]
pub(super) struct Slope<'b> {
    /// The derivative where it is chosen; `None` is 1.
    pub factor: Option<Expr<'b>>,
    /// Where this is 0 or less, the one value does not depend on the other: the branch was not chosen, or the slope at
    /// a kink is defined as zero. With `None` it always does.
    pub chosen: Option<Expr<'b>>,
}

/// The slope of `y = opcode(a, b, c)` in argument `index`; `None` is zero.
pub(super) fn of_opcode<'b>(
    opcode: Opcode,
    index: usize,
    [a, b, c]: [Expr<'b>; 3],
    y: Expr<'b>,
) -> Result<Option<Slope<'b>>, &'static str> {
    use Opcode::*;
    let (own, other) = if index == 0 { (a, b) } else { (b, a) };
    // Equal arguments share the gradient.
    let share = || a.eq(b).select(0.5, 1.0);
    let (factor, chosen) = match (opcode, index) {
        (Sign | Floor | Ceil | Round | Trunc | Eq | Ne | Lt | Le, _) | (Select, 0) | (WherePositive, 1) => {
            return Ok(None);
        }
        (BitAnd | BitOr | BitXor | ShiftLeft | ShiftRight, _) => return Ok(None),
        (Add | RoundToF16 | RoundToBF16, _) | (Sub, 0) => (None, None),
        (Neg | Sub, _) => (Some(a.constant(-1.0)), None),
        (Abs, _) => (Some(a.sign()), Some(a.abs())),
        (Sqrt, _) => (Some(0.5 / y), None),
        (Relu, _) => (None, Some(y)),
        (WherePositive, _) => (None, Some(b)),
        (Mul | Chain, _) => (Some(other), None),
        (Div, 0) => (Some(1.0 / b), None),
        (Div, _) => (Some(-y / b), None),
        (Maximum, _) => (Some(share()), Some(own.lt(other).eq(0.0))),
        (Minimum, _) => (Some(share()), Some(own.gt(other).eq(0.0))),
        (Select, 1) => (None, Some(a.ne(0.0))),
        (Select, _) => (None, Some(a.eq(0.0))),
        (Math(Function::Saturate), _) => (None, Some(a.eq(y))),
        (Math(function), _) => {
            let Some(factor) = slope(function, index, [a, b, c], y)? else { return Ok(None) };
            let distance_from_kink = match function {
                Function::Hypot => Some(y),
                Function::Atan2 => Some(a.call_with(Function::Hypot, &[b])),
                _ => None,
            };
            (Some(factor), distance_from_kink)
        }
    };
    Ok(Some(Slope { factor, chosen }))
}

/// The derivative of `y = function(x, b, ..)` in argument `index`; `None` is zero.
fn slope<'b>(
    function: Function,
    index: usize,
    [x, b, c]: [Expr<'b>; 3],
    y: Expr<'b>,
) -> Result<Option<Expr<'b>>, &'static str> {
    use Function::*;
    let hypot = |p: Expr<'b>, q: Expr<'b>| p.call_with(Hypot, &[q]);
    Ok(Some(match (function, index) {
        (Exp, _) => y,
        (Exp2, _) => y * LN_2,
        (Expm1, _) => x.call(Exp),
        (Log, _) => 1.0 / x,
        (Log2, _) => (1.0 / LN_2) / x,
        (Log10, _) => (1.0 / LN_10) / x,
        (Log1p, _) => 1.0 / (x + 1.0),
        (Sin, _) => x.call(Cos),
        (Cos, _) => -x.call(Sin),
        (Tan, _) => y * y + 1.0,
        (Asin, _) => 1.0 / ((1.0 - x) * (x + 1.0)).sqrt(),
        (Acos, _) => -1.0 / ((1.0 - x) * (x + 1.0)).sqrt(),
        (Atan, _) => 1.0 / (x * x + 1.0),
        (Sinh, _) => x.call(Cosh),
        (Cosh, _) => x.call(Sinh),
        (Tanh, _) => 1.0 - y * y,
        (Asinh, _) => 1.0 / hypot(x, x.constant(1.0)),
        (Acosh, _) => 1.0 / ((x - 1.0).sqrt() * (x + 1.0).sqrt()),
        (Atanh, _) => 1.0 / ((1.0 - x) * (x + 1.0)),
        (Erf, _) => x.call(Gaussian) * FRAC_2_SQRT_PI,
        (Sigmoid, _) => y * (1.0 - y),
        (Softplus, _) => x.call(Sigmoid),
        (Gelu, _) => x.call(GeluSlope),
        (GeluErf, _) => x.call(GeluErfSlope),
        (GeluSlope, _) => {
            // The tanh form is `x (1 + tanh(scale (x + cubic x³))) / 2`.
            let (scale, cubic) = (FRAC_2_SQRT_PI * FRAC_1_SQRT_2, 0.044715);
            let t = ((x * x * cubic + 1.0) * x * scale).call(Tanh);
            let rate = (x * x * (3.0 * cubic) + 1.0) * scale;
            (1.0 - t * t).chain(rate + x * (x * (3.0 * cubic * scale) - t * rate * rate))
        }
        (GeluErfSlope, _) => ((x * x * -0.5).call(Exp) * (0.5 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2)).chain(2.0 - x * x),
        (Pow, 0) => b.chain(x.call_with(Pow, &[b - 1.0])),
        (Pow, _) => (x.eq(0.0) * b.ge(0.0)).select(0.0, y * x.call(Log)),
        (Atan2, 0) => b.chain(1.0 / hypot(x, b)).chain(1.0 / hypot(x, b)),
        (Atan2, _) => (-x).chain(1.0 / hypot(x, b)).chain(1.0 / hypot(x, b)),
        (Hypot, _) => (if index == 0 { x } else { b }).chain(1.0 / y),
        (Fmod, 0) => x.constant(1.0),
        (Fmod, _) => ((y - x) / b).round(),
        _ => return crate::ops::special::slope(function, index, [x, b, c], y),
    }))
}
