//! Normalisation by the statistics of a batch.

use gannet_base::length::product;

use crate::apply::apply_multi;
use crate::autograd::{Backward, Grads};
use crate::op::{Op, Slot};
use crate::{Result, Tensor};

/// From `x`, a gain and a bias to the normalised `x`, its mean and its variance. Its derivative takes fewer passes
/// over memory than the derivatives of its parts would.
#[derive(Debug, Clone, Copy, PartialEq)]
struct BatchNorm {
    eps: f64,
}

/// Normalises `x` over all axes but axis 1, and returns the result, the mean and the population variance. `x` is `F32`
/// or `F64` and is not empty; the others have its dtype and rank, and a length of 1 on all axes but that one.
#[track_caller]
pub fn batch_norm(x: &Tensor, gain: &Tensor, bias: &Tensor, eps: f64) -> Result<[Tensor; 3]> {
    let outputs = apply_multi(BatchNorm { eps }, &[x, gain, bias])?;
    Ok([0, 1, 2].map(|port| outputs[port].clone()))
}

/// The axes that statistics are taken over.
fn others(x: &Tensor) -> Vec<isize> {
    (0..x.rank() as isize).filter(|&axis| axis != 1).collect()
}

impl BatchNorm {
    fn scale(&self, variance: &Tensor) -> Result<Tensor> {
        variance.add_scalar(self.eps)?.rsqrt()
    }

    fn forward(&self, x: &Tensor, gain: &Tensor, bias: &Tensor) -> Result<Vec<Tensor>> {
        let axes = others(x);
        let (mean, variance) = (x.mean(Some(&axes), true)?, x.variance(Some(&axes), true)?);
        let formula = formula!("batch_norm", |x, mean, factor, bias| (x - mean) * factor + bias);
        Ok(vec![formula.apply(&[x, &mean, &self.scale(&variance)?.mul(gain)?, bias], &[], x.dtype())?, mean, variance])
    }
}

impl Op for BatchNorm {
    fn name(&self) -> &'static str {
        "batch_norm"
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Option<Result<Vec<Tensor>>> {
        Some(self.forward(inputs[0], inputs[1], inputs[2]))
    }

    fn saves(&self, slot: Slot, _: &[bool]) -> bool {
        matches!(slot, Slot::Input(0 | 1) | Slot::Output(1 | 2))
    }

    fn backward(&self, cx: &Backward) -> Result<Grads> {
        let (grad, x, mean, scale) = (cx.grad()?, cx.input(0)?, cx.output(1)?, self.scale(&cx.output(2)?)?);
        let (axes, dtype) = (others(&x), x.dtype());
        let count = product(&x.lengths()) / x.lengths()[1];
        let centred =
            formula!("batch_norm_backward", |x, mean, g| g * (x - mean)).apply(&[&x, &mean, &grad], &[], dtype)?;
        let (for_gain, for_bias) = (centred.sum(Some(&axes), true)?.mul(&scale)?, grad.sum(Some(&axes), true)?);
        cx.each(|input| {
            if input > 0 {
                return Ok(if input == 1 { &for_gain } else { &for_bias }.clone());
            }
            // What reaches the mean and the variance, from the result and from their own readers, is spread over `x`.
            let factor = scale.mul(&cx.input(1)?)?;
            let shift = cx.grad_of(1)?.sub(&for_bias.mul(&factor)?)?.div_count(count)?;
            let slope = cx.grad_of(2)?.mul_scalar(2.0)?.sub(&for_gain.mul(&scale)?.mul(&factor)?)?.div_count(count)?;
            formula!("batch_norm_backward", |x, mean, slope, shift, g, factor| {
                (x - mean) * slope + shift + g * factor
            })
            .apply(&[&x, &mean, &slope, &shift, &grad, &factor], &[], dtype)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::autograd::{gradcheck, hessian};
    use crate::{Dtype, Generator};

    #[test]
    fn its_derivatives_are_those_of_its_parts() -> Result<()> {
        let (generator, op) = (Generator::new(0), BatchNorm { eps: 1e-3 });
        for (shape, channels) in [(&[5, 3][..], &[1, 3][..]), (&[2, 3, 2, 2], &[1, 3, 1, 1])] {
            let normal = |shape: &[usize]| generator.normal(shape, 0.5, 1.0, Dtype::F64);
            let (x, gain, bias) = (normal(shape)?, normal(channels)?, normal(channels)?);
            gradcheck(|x| Ok(batch_norm(x[0], x[1], x[2], op.eps)?.into()), &[&x, &gain, &bias])?;
            let loss = |outputs: &[Tensor]| outputs[0].sin()?.mul(&outputs[1].add(&outputs[2])?)?.sum(None, false);
            let fused = hessian(|x| loss(&batch_norm(x, &gain, &bias, op.eps)?), &x)?;
            let parts = hessian(|x| loss(&op.forward(x, &gain, &bias)?), &x)?;
            assert!(fused.sub(&parts)?.to_vec::<f64>()?.iter().all(|error| error.abs() < 1e-9), "{shape:?}");
        }
        Ok(())
    }
}
