//! Checking derivatives against differences.

use super::no_grad;
use super::transform::{Call, check_alike, map_each, refs};
use crate::ops::{from_parts, to_parts};
use crate::{Dtype, Result, Tensor};

const OP: &str = "gradcheck";

/// Near the cube root of the rounding error, where a central difference is most accurate.
const STEP: f64 = 1e-6;
const ABSOLUTE_TOLERANCE: f64 = 1e-6;
const RELATIVE_TOLERANCE: f64 = 1e-4;

/// Compares every derivative of `f` at `inputs` with a central difference, and names the first that differs by
/// more than `1e-6` plus `1e-4` of its size.
///
/// Inputs and outputs must be `F64` or `C128`; let `f` capture anything else. It calls `f` twice per input element, so
/// keep the tensors small, and away from kinks such as that of `relu`.
///
/// ```
/// use gannet::{Tensor, gradcheck};
///
/// let x = Tensor::from_vec([3], vec![0.5, -1.0, 2.0])?;
/// gradcheck(|x| Ok(vec![x[0].tanh()?]), &[&x])?;
/// assert!(gradcheck(|x| Ok(vec![x[0].mul(&x[0].detach())?]), &[&x]).is_err());
/// # Ok::<(), gannet::Error>(())
/// ```
#[track_caller]
pub fn gradcheck(f: impl Fn(&[&Tensor]) -> Result<Vec<Tensor>>, inputs: &[&Tensor]) -> Result<()> {
    // Complex numbers are checked as their parts.
    let on_parts = |parts: &[&Tensor]| {
        let whole = |(part, input): (&&Tensor, &&Tensor)| from_parts(part, input.dtype());
        let arguments = parts.iter().zip(inputs).map(whole).collect::<Result<Vec<_>>>()?;
        map_each(&refs(&f(&refs(&arguments))?), &to_parts)
    };
    no_grad(|| check(&on_parts, &refs(&map_each(inputs, &to_parts)?)))
}

fn check(f: &dyn Fn(&[&Tensor]) -> Result<Vec<Tensor>>, inputs: &[&Tensor]) -> Result<()> {
    let call = Call::new(OP, f, inputs)?;
    for x in call.inputs.iter().chain(&call.outputs) {
        let (shape, dtype) = (x.shape(), x.dtype());
        ensure!(dtype == Dtype::F64, Dtype, OP, "{shape:?} is {dtype}, but differences need f64; use cast");
    }
    let jacobians = call.outputs.iter().map(|output| call.jacobians(output)).collect::<Result<Vec<_>>>()?;
    for (i, input) in inputs.iter().enumerate() {
        let mut values = input.to_vec::<f64>()?;
        for element in 0..values.len() {
            let centre = values[element];
            let step = STEP * centre.abs().max(1.0);
            let mut outputs_at = |value: f64| {
                values[element] = value;
                let moved = Tensor::from_slice(input.shape(), &values)?.to(input.device())?;
                let mut arguments = inputs.to_vec();
                values[element] = centre;
                arguments[i] = &moved;
                // Recorded like the first call, as `f` may take derivatives itself.
                let outputs = Call::new(OP, f, &arguments)?.outputs;
                check_alike(OP, ["output", "first value"], &refs(&outputs), &refs(&call.outputs))?;
                outputs.iter().map(Tensor::to_vec::<f64>).collect::<Result<Vec<_>>>()
            };
            let (above, below) = (outputs_at(centre + step)?, outputs_at(centre - step)?);
            for (o, (above, below)) in above.iter().zip(&below).enumerate() {
                let jacobian = jacobians[o][i].to_vec::<f64>()?;
                for (row, (above, below)) in above.iter().zip(below).enumerate() {
                    let derived = jacobian[row * values.len() + element];
                    let measured = (above - below) / (2.0 * step);
                    ensure!(
                        (derived - measured).abs() <= ABSOLUTE_TOLERANCE + RELATIVE_TOLERANCE * measured.abs()
                            && measured.is_finite(),
                        Gradient,
                        OP,
                        "element {row} of output {o} has the derivative {derived} for element {element} of input {i} \
                         ({:?}), but a difference gives {measured}",
                        input.shape()
                    );
                }
            }
        }
    }
    Ok(())
}
