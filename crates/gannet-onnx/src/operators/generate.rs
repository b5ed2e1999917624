//! Constants, ranges and random numbers.

use gannet_core::{Dtype, Result, Tensor, default_device};

use super::Operator::{Computes, Plain, Values};
use super::{Table, dims, lengths, widened};
use crate::call::Call;
use crate::host;
use crate::kind::Kind;
use crate::program::{Attribute, Value, missing};

pub(super) const OPERATORS: Table = &[
    ("Constant", Values(constant)),
    ("ConstantOfShape", Values(constant_of_shape)),
    ("Range", Computes(range)),
    ("EyeLike", Values(eye_like)),
    ("RandomNormal", Plain(random)),
    ("RandomNormalLike", Plain(random)),
    ("RandomUniform", Plain(random)),
    ("RandomUniformLike", Plain(random)),
    ("Bernoulli", Values(|call| typed(call, &trials(call, &call.tensor(0)?)?))),
    ("Multinomial", Plain(multinomial)),
];

fn constant(call: &Call) -> Result<Vec<Value>> {
    Ok(vec![match call.attributes.first().map(|entry| &entry.1) {
        Some(Attribute::Tensor(value)) => value.clone(),
        Some(Attribute::Int(value)) => host::scalar(*value)?.into(),
        Some(Attribute::Float(value)) => host::scalar(*value)?.into(),
        Some(Attribute::Ints(values)) => host::list(values)?.into(),
        Some(Attribute::Floats(values)) => host::list(values)?.into(),
        _ => return Err(fault!(Unsupported, "its value is not a tensor of numbers")),
    }])
}

fn constant_of_shape(call: &Call) -> Result<Vec<Value>> {
    let fill = match call.attribute("value") {
        Some(Attribute::Tensor(value)) => value.clone(),
        Some(_) => return Err(fault!(Format, "attribute value is not a tensor")),
        None => host::scalar(0f32)?.into(),
    };
    Ok(vec![fill.lend_kind(fill.tensor()?.reshape(&[])?.broadcast_to(&lengths(&call.read(0)?)?)?)])
}

fn range(call: &Call) -> Result<Tensor> {
    let dtype = call.kind_at(0)?.dtype();
    if dtype.is_float() {
        let [start, limit, step]: [f64; 3] = [call.read_one(0)?, call.read_one(1)?, call.read_one(2)?];
        let count = (limit - start) / step;
        require!(count.is_finite(), Domain, "there is no range from {start} to {limit} by {step}");
        return host::table(&[count.ceil() as usize], |place| start + place as f64 * step)?.cast(dtype);
    }
    let [start, limit, step] = [call.read_one::<i64>(0)?, call.read_one(1)?, call.read_one(2)?].map(i128::from);
    require!(step != 0, Domain, "there is no range from {start} to {limit} by 0");
    let count = (((limit - start) * step.signum()).max(0) as u128).div_ceil(step.unsigned_abs());
    host::table(&[count.try_into().unwrap_or(usize::MAX)], |place| (start + place as i128 * step) as i64)?.cast(dtype)
}

/// `x` in the type that the attribute `dtype` gives, or else in that of the first input.
fn typed(call: &Call, x: &Tensor) -> Result<Vec<Value>> {
    let kind = call.kind("dtype")?.unwrap_or(call.kind_at(0)?);
    Ok(vec![Value::Tensor(kind.convert(x, true)?, kind)])
}

fn eye_like(call: &Call) -> Result<Vec<Value>> {
    let [rows, columns] = dims(call.value(0)?.tensor()?)?;
    let diagonal = call.int("k", 0)?;
    typed(
        call,
        &host::table(&[rows, columns], |place| (place % columns) as i64 - (place / columns) as i64 == diagonal)?,
    )
}

fn random(call: &Call) -> Result<Tensor> {
    let (shape, dtype) = if call.op.ends_with("Like") {
        (call.value(0)?.tensor()?.shape().to_vec(), call.kind_at(0)?.dtype())
    } else {
        (lengths(call.ints("shape")?.ok_or_else(|| missing("shape"))?)?, Dtype::F32)
    };
    let dtype = call.kind("dtype")?.map_or(dtype, Kind::dtype);
    call.interpreter.draw(|generator| {
        if call.op.contains("Normal") {
            generator.normal(&shape, call.float("mean", 0.0)?, call.float("scale", 1.0)?, dtype)
        } else {
            generator.uniform(&shape, call.float("low", 0.0)?, call.float("high", 1.0)?, dtype)
        }
    })
}

/// Whether each of `chances` comes true.
pub(super) fn trials(call: &Call, chances: &Tensor) -> Result<Tensor> {
    let noise = call.interpreter.draw(|generator| generator.uniform(chances.shape(), 0.0, 1.0, Dtype::F32))?;
    noise.lt(&host::like(chances, &noise)?)
}

fn multinomial(call: &Call) -> Result<Tensor> {
    let logits = widened(&call.tensor(0)?)?;
    let samples = call.count("sample_size", Some(1))?;
    let [batch, classes] = dims(&logits)?;
    let drawn = call.interpreter.draw(|generator| {
        generator.categorical(&logits.to(default_device())?.unsqueeze(1)?.broadcast_to(&[batch, samples, classes])?)
    })?;
    drawn.cast(call.kind("dtype")?.map_or(Dtype::I32, Kind::dtype))
}
