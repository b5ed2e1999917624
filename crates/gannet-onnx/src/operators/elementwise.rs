//! Arithmetic, comparisons, activations and casts.

use gannet_core::{Dtype, Result, Tensor};

use super::Operator::{Computes, Moves, Plain, Several, Values};
use super::generate::trials;
use super::{Table, repeated, widened};
use crate::call::Call;
use crate::host::{self, number};
use crate::kind::Kind;
use crate::program::{Value, missing};

macro_rules! unary {
    ($method:ident) => {
        Computes(|call| call.tensor(0)?.$method())
    };
}

macro_rules! binary {
    ($method:ident) => {
        Computes(|call| call.tensor(0)?.$method(&call.tensor(1)?))
    };
}

pub(super) const OPERATORS: Table = &[
    ("Add", binary!(add)),
    ("Sub", binary!(sub)),
    ("Mul", binary!(mul)),
    ("Div", Computes(|call| divide(&call.tensor(0)?, &call.tensor(1)?))),
    ("Mod", Computes(modulo)),
    ("Pow", Computes(power)),
    ("Sum", Computes(|call| fold(call, Tensor::add))),
    ("Mean", Computes(|call| fold(call, Tensor::add)?.div_scalar(call.values.len() as f64))),
    ("Max", Moves(|call| fold(call, Tensor::maximum))),
    ("Min", Moves(|call| fold(call, Tensor::minimum))),
    ("Clip", Moves(clip)),
    ("Abs", unary!(abs)),
    ("Neg", unary!(neg)),
    ("Sign", unary!(sign)),
    ("Floor", unary!(floor)),
    ("Ceil", unary!(ceil)),
    ("Round", unary!(round)),
    ("Sqrt", unary!(sqrt)),
    ("Reciprocal", unary!(reciprocal)),
    ("Exp", unary!(exp)),
    ("Expm1", unary!(expm1)),
    ("Log", unary!(log)),
    ("Log1p", unary!(log1p)),
    ("Erf", unary!(erf)),
    ("Sin", unary!(sin)),
    ("Cos", unary!(cos)),
    ("Tan", unary!(tan)),
    ("Asin", unary!(asin)),
    ("Acos", unary!(acos)),
    ("Atan", unary!(atan)),
    ("Sinh", unary!(sinh)),
    ("Cosh", unary!(cosh)),
    ("Tanh", unary!(tanh)),
    ("Asinh", unary!(asinh)),
    ("Acosh", unary!(acosh)),
    ("Atanh", unary!(atanh)),
    ("Equal", binary!(eq)),
    ("Less", binary!(lt)),
    ("LessOrEqual", binary!(le)),
    ("Greater", binary!(gt)),
    ("GreaterOrEqual", binary!(ge)),
    ("And", binary!(and)),
    ("Or", binary!(or)),
    ("Xor", binary!(xor)),
    ("Not", unary!(not)),
    ("IsNaN", Plain(|call| call.tensor(0)?.is_nan())),
    ("IsInf", Plain(is_inf)),
    ("Where", Values(select)),
    ("Cast", Values(|call| cast(call, call.kind("to")?.ok_or_else(|| missing("to"))?))),
    ("CastLike", Values(|call| cast(call, call.kind_at(1)?))),
    ("Relu", unary!(relu)),
    ("Sigmoid", unary!(sigmoid)),
    ("Softplus", unary!(softplus)),
    ("Mish", unary!(mish)),
    ("HardSwish", unary!(hard_swish)),
    ("Softsign", Plain(activation)),
    ("LeakyRelu", Plain(activation)),
    ("ThresholdedRelu", Plain(activation)),
    ("HardSigmoid", Plain(activation)),
    ("Elu", Plain(activation)),
    ("Selu", Plain(|call| rounded_once(call, selu))),
    ("Celu", Plain(|call| rounded_once(call, celu))),
    ("Shrink", Computes(shrink)),
    ("PRelu", Computes(parametric_relu)),
    ("Gelu", Plain(|call| gelu(call, &call.tensor(0)?))),
    ("Swish", Plain(|call| rounded_once(call, swish))),
    ("GeGLU", Plain(|call| gated(call, gelu))),
    ("SwiGLU", Plain(|call| gated(call, swish))),
    ("Dropout", Several(dropout)),
];

fn fold(call: &Call, combine: fn(&Tensor, &Tensor) -> Result<Tensor>) -> Result<Tensor> {
    let inputs = call.tensors()?;
    inputs[1..].iter().try_fold(inputs[0].clone(), |total, input| combine(&total, input))
}

/// The remainder with the sign of `a`.
fn truncated_remainder(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    if a.dtype().is_float() {
        let size = a.abs()?.rem(&b.abs()?)?;
        return a.lt(&number(0.0, a)?)?.where_cond(&size.neg()?, &size);
    }
    let floored = a.rem(b)?;
    let zero = number(0.0, a)?;
    let overshoots = a.lt(&zero)?.xor(&b.lt(&zero)?)?.and(&floored.ne(&zero)?)?;
    overshoots.where_cond(&floored.sub(b)?, &floored)
}

/// The quotient, which for integers is rounded toward zero.
pub(super) fn divide(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    if a.dtype().is_float() { a.div(b) } else { a.sub(&truncated_remainder(a, b)?)?.floor_div(b) }
}

fn modulo(call: &Call) -> Result<Tensor> {
    let (a, b) = (call.tensor(0)?, call.tensor(1)?);
    if call.flag("fmod", false)? { truncated_remainder(&a, &b) } else { a.rem(&b) }
}

fn power(call: &Call) -> Result<Tensor> {
    let base = call.tensor(0)?;
    let known = host::known_number(call.value(1)?.tensor()?);
    let exponent = call.tensor(1)?;
    if !base.dtype().is_float() && !exponent.dtype().is_float() {
        return integer_power(&base, &exponent.cast(Dtype::I64)?);
    }
    let wide = if base.dtype().is_float() { widened(&base)? } else { base.cast(Dtype::F64)? };
    let power = match known {
        Some(known) if exponent.rank() <= base.rank() => wide.pow_scalar(known)?,
        _ => wide.pow(&exponent.cast(wide.dtype())?)?,
    };
    power.cast(base.dtype())
}

/// By squaring, since `f64` cannot hold every `i64`. A negative power truncates to 0, unless the base is ±1.
fn integer_power(base: &Tensor, exponent: &Tensor) -> Result<Tensor> {
    let (one, two, zero) = (number(1.0, base)?, number(2.0, exponent)?, number(0.0, exponent)?);
    let mut square = base.clone();
    let mut rest = exponent.abs()?;
    let mut power = one.clone();
    let bits = host::known_number(exponent).map_or(63, |known| known.abs().max(1.0).log2() as usize + 1);
    for _ in 0..bits {
        power = rest.rem(&two)?.ne(&zero)?.where_cond(&power.mul(&square)?, &power)?;
        (square, rest) = (square.square()?, rest.floor_div(&two)?);
    }
    power.mask_fill(&exponent.lt(&zero)?.and(&base.abs()?.ne(&one)?)?, 0.0)
}

fn clip(call: &Call) -> Result<Tensor> {
    let mut x = call.tensor(0)?;
    if call.opset < 11 {
        return x.clamp(call.float("min", f64::NEG_INFINITY)?, call.float("max", f64::INFINITY)?);
    }
    for (index, limit) in [(1, Tensor::maximum as fn(&Tensor, &Tensor) -> _), (2, Tensor::minimum)] {
        if let Some(bound) = call.optional(index)? {
            x = limit(&x, &bound.reshape(&[])?)?;
        }
    }
    Ok(x)
}

fn is_inf(call: &Call) -> Result<Tensor> {
    let x = call.tensor(0)?;
    let equals = |name, infinity| x.eq(&number(if call.flag(name, true)? { infinity } else { f64::NAN }, &x)?);
    equals("detect_positive", f64::INFINITY)?.or(&equals("detect_negative", f64::NEG_INFINITY)?)
}

fn select(call: &Call) -> Result<Vec<Value>> {
    let chosen = call.tensor(0)?.where_cond(&call.tensor(1)?, &call.tensor(2)?)?;
    Ok(vec![call.value(1)?.lend_kind(chosen)])
}

fn cast(call: &Call, kind: Kind) -> Result<Vec<Value>> {
    Ok(vec![Value::Tensor(kind.convert(call.value(0)?.tensor()?, call.flag("saturate", true)?)?, kind)])
}

/// `function` of the first input, with half floats rounded only at the end.
fn rounded_once(call: &Call, function: fn(&Call, &Tensor) -> Result<Tensor>) -> Result<Tensor> {
    let x = call.tensor(0)?;
    function(call, &widened(&x)?)?.cast(x.dtype())
}

fn activation(call: &Call) -> Result<Tensor> {
    rounded_once(call, |call, x| activate(&call.op, x, call.optional_float("alpha")?, call.optional_float("beta")?))
}

/// The activations that recurrent layers can name, with their parameters or else the defaults.
pub(super) fn activate(name: &str, x: &Tensor, alpha: Option<f64>, beta: Option<f64>) -> Result<Tensor> {
    let affine = |a, b| x.mul_scalar(alpha.unwrap_or(a))?.add_scalar(beta.unwrap_or(b));
    match &*name.to_ascii_lowercase() {
        "relu" => x.relu(),
        "tanh" => x.tanh(),
        "sigmoid" => x.sigmoid(),
        "softplus" => x.softplus(),
        "softsign" => x.softsign(),
        "affine" => affine(1.0, 0.0),
        "hardsigmoid" => affine(0.2, 0.5)?.clamp(0.0, 1.0),
        "leakyrelu" => x.leaky_relu(alpha.unwrap_or(0.01)),
        "elu" => x.elu(alpha.unwrap_or(1.0)),
        "thresholdedrelu" => x.gt(&number(alpha.unwrap_or(1.0), x)?)?.where_cond(x, &number(0.0, x)?),
        "scaledtanh" => x.mul_scalar(beta.unwrap_or(1.0))?.tanh()?.mul_scalar(alpha.unwrap_or(1.0)),
        _ => Err(fault!(Unsupported, "{name:?} is not an activation")),
    }
}

fn selu(call: &Call, x: &Tensor) -> Result<Tensor> {
    x.elu(call.float("alpha", 1.673_263_192_176_818_8)?)?.mul_scalar(call.float("gamma", 1.050_701_022_148_132_3)?)
}

fn celu(call: &Call, x: &Tensor) -> Result<Tensor> {
    let alpha = call.float("alpha", 1.0)?;
    x.gt(&number(0.0, x)?)?.where_cond(x, &x.div_scalar(alpha)?.expm1()?.mul_scalar(alpha)?)
}

fn shrink(call: &Call) -> Result<Tensor> {
    let input = call.tensor(0)?;
    let limit = call.float("lambd", 0.5)?;
    let bias = call.float("bias", 0.0)?;
    let x = if input.dtype().is_float() { widened(&input)? } else { input.cast(Dtype::F64)? };
    let above = x.gt(&number(limit, &x)?)?.where_cond(&x.add_scalar(-bias)?, &number(0.0, &x)?)?;
    x.lt(&number(-limit, &x)?)?.where_cond(&x.add_scalar(bias)?, &above)?.cast(input.dtype())
}

fn parametric_relu(call: &Call) -> Result<Tensor> {
    let (x, slope) = (call.tensor(0)?, call.tensor(1)?);
    require!(call.opset >= 7 || slope.numel() == 1, Unsupported, "slopes per channel need opset 7 or later");
    x.lt(&number(0.0, &x)?)?.where_cond(&x.mul(&slope)?, &x)
}

fn gelu(call: &Call, x: &Tensor) -> Result<Tensor> {
    if call.choice("approximate", &["none", "tanh"])? == "tanh" { x.gelu() } else { x.gelu_erf() }
}

fn swish(call: &Call, x: &Tensor) -> Result<Tensor> {
    match call.float("alpha", 1.0)? {
        1.0 => x.silu(),
        alpha => x.mul_scalar(alpha)?.sigmoid()?.mul(x),
    }
}

fn gated(call: &Call, gate: fn(&Call, &Tensor) -> Result<Tensor>) -> Result<Tensor> {
    let (a, b) = (call.tensor(0)?, call.tensor(1)?);
    require!(a.shape() == b.shape(), Shape, "the gate is {:?} and the value {:?}", a.shape(), b.shape());
    gate(call, &widened(&a)?)?.mul(&widened(&b)?)?.cast(a.dtype())
}

fn dropout(call: &Call) -> Result<Vec<Tensor>> {
    let x = call.tensor(0)?;
    let ratio = if call.read_one_or(2, false)? { call.read_one_or(1, 0.5)? } else { 0.0 };
    require!((0.0..1.0).contains(&ratio), Domain, "the ratio is {ratio}, not from 0 to less than 1");
    if ratio == 0.0 {
        let kept = repeated(1.0, x.shape(), &x)?;
        return Ok(vec![x, if call.opset < 10 || !call.wants(1) { kept } else { kept.cast(Dtype::Bool)? }]);
    }
    let chance = host::scalar(1.0 - ratio as f32)?.to(x.device())?;
    let kept = trials(call, &chance.broadcast_to(x.shape())?)?;
    let x = x.to(kept.device())?;
    Ok(vec![kept.where_cond(&x.div_scalar(1.0 - ratio)?, &number(0.0, &x)?)?, kept])
}
