//! Evenly spaced values.

use gannet_base::dtype::part_type;
use gannet_kernels::ramp::ramp;

use crate::op::Spec;
use crate::storage::{allocate, array_mut};
use crate::{Dtype, Result, Tensor, default_device, ir};

/// `len` values from `start` by `step`, in an `F32`, `F64` or `I64` tensor.
fn spaced(op: &'static str, start: f64, step: f64, len: usize, dtype: Dtype) -> Result<Tensor> {
    let spec = Spec::packed(op, &[len], dtype)?;
    let mut values = allocate(op, &spec)?;
    ramp(start, step, array_mut(op, &mut values)?).map_err(|error| ir::kernel_error(op, &[&spec], error))?;
    Ok(values)
}

/// Fails unless `dtype` is a float, or an integer type that holds both `ends`.
fn check_ends(op: &'static str, ends: [f64; 2], dtype: Dtype) -> Result<()> {
    let range = match dtype {
        Dtype::Bool => return Err(error!(Dtype, op, "bool is not a number")),
        Dtype::I8 => -128.0..128.0,
        Dtype::U8 => 0.0..256.0,
        Dtype::I32 => f64::from(i32::MIN)..-f64::from(i32::MIN),
        Dtype::I64 => i64::MIN as f64..-(i64::MIN as f64),
        _ => return Ok(()),
    };
    let [first, last] = ends;
    ensure!(range.contains(&first) && range.contains(&last), Domain, op, "{first} to {last} does not fit {dtype}");
    Ok(())
}

impl Tensor {
    /// The values from `start` by `step` up to, but without, `end`. Each is computed from its position, so none
    /// drifts. For an integer `dtype`, `start` and `step` must be whole.
    ///
    /// ```
    /// use gannet::{Dtype, Tensor};
    ///
    /// assert_eq!(Tensor::arange(5.0, 0.0, -2.0, Dtype::I64)?.to_vec::<i64>()?, [5, 3, 1]);
    /// # Ok::<(), gannet::Error>(())
    /// ```
    pub fn arange(start: f64, end: f64, step: f64, dtype: Dtype) -> Result<Self> {
        const OP: &str = "arange";
        ensure!(step != 0.0, Domain, OP, "the step from {start} to {end} is 0");
        ensure!([start, end, step].iter().all(|x| x.is_finite()), Domain, OP, "{start}, {end} or {step} is not finite");
        if dtype.is_complex() {
            return Self::arange(start, end, step, part_type(dtype))?.cast(dtype);
        }
        let whole = start.fract() == 0.0 && step.fract() == 0.0;
        ensure!(whole || dtype.is_float(), Dtype, OP, "{dtype} cannot count from {start} by {step}; use a float");
        let mut len = ((end - start) / step).ceil().max(0.0);
        // In 0.0..0.3 by 0.1, a fourth value would be the end itself but for rounding.
        let last = start + (len - 1.0) * step;
        let is_end = if dtype == Dtype::F32 { last as f32 == end as f32 } else { (end - last) / step <= 0.0 };
        if len > 1.0 && is_end && (end - last) / step < 0.01 {
            len -= 1.0;
        }
        check_ends(OP, if len > 0.0 { [start, start + (len - 1.0) * step] } else { [0.0; 2] }, dtype)?;
        let computed = match dtype {
            Dtype::F64 => dtype,
            _ if dtype.is_float() => Dtype::F32,
            _ => Dtype::I64,
        };
        spaced(OP, start, step, len as usize, computed)?.cast(dtype)?.to(default_device())
    }

    /// `num` evenly spaced values from `start` to exactly `end`; one value is `start`. Integers are truncated.
    pub fn linspace(start: f64, end: f64, num: usize, dtype: Dtype) -> Result<Self> {
        const OP: &str = "linspace";
        ensure!((end - start).is_finite(), Domain, OP, "the distance from {start} to {end} is not finite");
        check_ends(OP, [start, end], dtype)?;
        let step = if num > 1 { (end - start) / (num - 1) as f64 } else { 0.0 };
        let mut values = spaced(OP, start, step, num, Dtype::F64)?;
        if let [_, .., last] = array_mut(OP, &mut values)?.into_slice::<f64>() {
            *last = end;
        }
        values.cast(dtype)?.to(default_device())
    }
}
