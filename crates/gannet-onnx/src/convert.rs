//! Bringing a tensor from elsewhere to the element type of a model's input.

use gannet_core::{Dtype, Result, Tensor, ensure, error};

use crate::kind::Kind;
use crate::{Port, host};

impl Port {
    /// `tensor` in this port's element type, which may be narrower than the [`dtype`](Self::dtype) that carries it.
    ///
    /// Floats are rounded to a float type, and integers go to any type that holds them exactly. A value that does not
    /// fit, such as 200 for `int8` or 1e6 for `float16`, is an error.
    pub fn convert(&self, tensor: &Tensor) -> Result<Tensor> {
        let op = "Port::convert";
        let name = &self.name;
        let given = tensor.dtype();
        let kind = self.kind().map_err(|cause| error!(Unsupported, op, "input {name:?}: {}", cause.message()))?;
        if kind == Kind::Native(given) {
            return Ok(tensor.clone());
        }
        let mismatch = format!("input {name:?} is {given}, but the model takes {}", kind.name());
        ensure!(!given.is_float() || kind.dtype().is_float(), Dtype, op, "{mismatch}");
        let misfit = if given.is_float() {
            first_out_of_range(tensor, kind)?.map(|value| format!("{value:?}"))
        } else {
            first_inexact(tensor, kind)?.map(|value| value.to_string())
        };
        match misfit {
            Some(value) => Err(error!(Domain, op, "{mismatch}, which cannot hold {value}")),
            None => kind.convert(tensor, false),
        }
    }
}

/// The first of the floats in `x` that the float type `kind` would change by more than rounding.
fn first_out_of_range(x: &Tensor, kind: Kind) -> Result<Option<f64>> {
    // The smallest floats have no infinity to overflow to, and stop at their largest value.
    let ceiling: f64 = kind.convert(&host::scalar(f64::INFINITY)?, false)?.item()?;
    let fits = |given: f64, converted: f64| {
        if given.is_finite() {
            converted.is_finite() && (!ceiling.is_finite() || given.abs() <= ceiling)
        } else {
            converted == given || converted.is_nan() && given.is_nan()
        }
    };
    let converted = host::read::<f64>(&kind.convert(x, false)?)?;
    let mut pairs = host::read::<f64>(x)?.into_iter().zip(converted);
    Ok(pairs.find(|&(given, converted)| !fits(given, converted)).map(|(given, _)| given))
}

/// The first of the integers in `x` that `kind` does not hold exactly.
fn first_inexact(x: &Tensor, kind: Kind) -> Result<Option<i64>> {
    let given = host::read::<i64>(x)?;
    if kind == (Kind::Integer { bits: 64, signed: false }) {
        return Ok(given.into_iter().find(|&value| value < 0));
    }
    let converted = kind.convert(&x.cast(Dtype::I64)?, false)?;
    if converted.dtype().is_float() {
        let is_changed = |&(given, float): &(i64, f64)| !float.is_finite() || float as i128 != i128::from(given);
        return Ok(given.into_iter().zip(host::read::<f64>(&converted)?).find(is_changed).map(|(given, _)| given));
    }
    let mut pairs = given.into_iter().zip(host::read::<i64>(&converted)?);
    Ok(pairs.find(|(given, converted)| given != converted).map(|(given, _)| given))
}
