//! Batch norm and group norm: a gain and a bias for each channel, after statistics that channels or items share.

use gannet_base::length::product;
use gannet_base::{Length, Lengths};

use super::bit_set;
use super::moments::{mean_and_variance, merged, weighted_sums};
use super::norm::check_eps;
use super::overflow::{channel_scale, shrink_for};
use crate::apply::apply_multi;
use crate::autograd::{Backward, Grads, will_record};
use crate::ir::fixed_length;
use crate::op::{Op, Slot};
use crate::ops::SumOfTerms;
use crate::ops::statistics::is_known_to_be_finite;
use crate::{Result, Tensor};

/// From `x`, a gain and a bias to the fields of [`Normalised`]. Its derivative takes fewer passes over memory than the
/// derivatives of its parts would.
#[derive(Debug, Clone, Copy, PartialEq)]
struct ChannelNorm {
    eps: f64,
    /// Each item has statistics for this many groups of channels. With `None`, each channel has them for the batch.
    groups: Option<usize>,
}

/// The result of a [`channel_norm`], and the statistics that each channel was given.
pub struct Normalised {
    /// The normalised `x`, times the gain, plus the bias.
    pub y: Tensor,
    /// The mean.
    pub mean: Tensor,
    /// The reciprocal of the standard deviation, which holds even if the variance is too large for the dtype.
    pub scale: Tensor,
    /// The population variance, which is not tracked.
    pub variance: Tensor,
}

/// Normalises each item's `groups` of channels, or with `None` each channel over the batch. `x` is `F32` or `F64` and is
/// not empty; the others have its dtype and rank, and a length of 1 on all axes but axis 1.
#[track_caller]
pub fn channel_norm([x, gain, bias]: [&Tensor; 3], groups: Option<usize>, eps: f64) -> Result<Normalised> {
    let outputs = apply_multi(ChannelNorm { eps, groups }, &[x, gain, bias])?;
    let [y, mean, scale] = [0, 1, 2].map(|port| outputs[port].clone());
    Ok(Normalised { y, mean, scale, variance: outputs[3].detach() })
}

/// What the derivative of a [`channel_norm`] reads.
pub struct ChannelNormBackward<'a> {
    /// As in the forward pass.
    pub groups: Option<usize>,
    /// The gradient of the normalised `x`.
    pub grad: &'a Tensor,
    /// The input.
    pub x: &'a Tensor,
    /// The mean that each channel was given.
    pub mean: &'a Tensor,
    /// The reciprocal of its standard deviation.
    pub scale: &'a Tensor,
}

impl ChannelNormBackward<'_> {
    fn op(&self) -> ChannelNorm {
        ChannelNorm { eps: 0.0, groups: self.groups }
    }

    /// The gradients of the gain and the bias, which a group norm has yet to sum over the items.
    pub fn for_gain_and_bias(&self) -> Result<[Tensor; 2]> {
        let name = if self.groups.is_some() { "group_norm_backward" } else { "batch_norm_backward" };
        let [for_bias, centred] = weighted_sums(name, [self.x, self.grad, self.mean], self.op().axes(self.x))?;
        Ok([centred.mul(self.scale)?, for_bias])
    }

    /// The gradient of `x`, given those and what other readers of the mean and the scale have sent back.
    pub fn for_input(
        &self,
        gain: &Tensor,
        [for_gain, for_bias]: &[Tensor; 2],
        [for_mean, for_scale]: &[Tensor; 2],
    ) -> Result<Tensor> {
        let Self { grad, x, mean, scale, .. } = *self;
        let factor = scale.mul(gain)?;
        let count = self.op().count(x);
        // What reaches the mean and the scale is spread over `x`. The slope is that of the normalised `x`, as one for
        // `x` itself would have the square of the scale, which may underflow.
        let shift = for_mean.sub(&for_bias.mul(&factor)?)?.div_count(count)?;
        let slope = for_scale.mul(scale)?.add(&for_gain.mul(gain)?)?.mul(scale)?.div_count(count)?;
        let [shift, slope] = self.op().by_group([shift, slope], &means)?;
        if will_record(&[x]) {
            // The derivative of one formula would multiply the scale and the slope first.
            return shift.sub(&x.sub(mean)?.mul(scale)?.mul(&slope)?)?.add(&grad.mul(&factor)?);
        }
        let formula = formula!("normalise_backward", |x, mean, scale, slope, shift, g, factor| {
            shift - (x - mean) * scale * slope + g * factor
        });
        formula.apply(&[x, mean, scale, &slope, &shift, grad, &factor], &[], x.dtype())
    }
}

/// The mean of each group, for [`ChannelNorm::by_group`].
fn means(parts: &[Tensor]) -> Result<Vec<Tensor>> {
    parts.iter().map(|part| part.mean(Some(&[2]), true)).collect()
}

impl ChannelNorm {
    /// The axes that are summed for each channel, one bit each.
    fn axes(&self, x: &Tensor) -> u8 {
        let is_summed = |axis: usize| axis > 1 || (axis == 0 && self.groups.is_none());
        bit_set((0..x.rank()).map(is_summed))
    }

    /// How many elements those axes span.
    fn count(&self, x: &Tensor) -> Length {
        let lengths = x.lengths();
        let items = if self.groups.is_some() { Length::ONE } else { lengths[0] };
        product(&lengths[2..]) * items
    }

    /// For each channel, what `pool` makes of the `values` of its group, which it gets along axis 2.
    fn by_group<const N: usize>(
        &self,
        values: [Tensor; N],
        pool: &dyn Fn(&[Tensor]) -> Result<Vec<Tensor>>,
    ) -> Result<[Tensor; N]> {
        let shape = values[0].lengths();
        let Some(groups) = self.groups.filter(|&groups| shape[1] != groups.into()) else { return Ok(values) };
        let grouped = [shape[0], groups.into(), shape[1] / groups];
        let pooled = pool(&values.iter().map(|values| values.reshaped(&grouped)).collect::<Result<Vec<_>>>()?)?;
        let mut spread = values;
        for (values, pooled) in spread.iter_mut().zip(pooled) {
            *values = pooled.broadcasted(&grouped)?.reshaped(&shape)?;
        }
        Ok(spread)
    }

    fn forward(&self, x: &Tensor, gain: &Tensor, bias: &Tensor) -> Result<Vec<Tensor>> {
        let of_channels = mean_and_variance(self.name(), x, self.axes(x))?;
        let [mean, variance] = self.by_group(of_channels, &|parts| Ok(merged([&parts[0], &parts[1]], &[2])?.into()))?;
        let formula = formula!("normalise", |x, mean, factor, bias| (x - mean) * factor + bias);
        let [scale, variance] = self.scale_and_variance(x, &mean, &variance)?;
        Ok(vec![formula.apply(&[x, &mean, &scale.mul(gain)?, bias], &[], x.dtype())?, mean, scale, variance.detach()])
    }

    /// Where the `plain` variance has overflowed, these come from a second pass over `x` at a smaller scale.
    fn scale_and_variance(&self, x: &Tensor, mean: &Tensor, plain: &Tensor) -> Result<[Tensor; 2]> {
        if is_known_to_be_finite(plain) {
            return Ok([channel_scale(plain, self.eps)?, plain.clone()]);
        }
        let factor = shrink_for(plain)?;
        // Any values will do as the known sums, which are used only where the factor is not 1.
        let squares = SumOfTerms::shrunk_squares(self.name(), self.axes(x), [x, mean, &factor, plain])?;
        let [shrunk] = self.by_group([squares.div_count(self.count(x))?], &means)?;
        let scale = formula!("rsqrt", |plain, shrunk, factor; eps| {
            factor / (factor.eq(1.0).select(plain, shrunk) + eps * factor * factor).sqrt()
        });
        let variance =
            formula!("variance", |plain, shrunk, factor| factor.eq(1.0).select(plain, shrunk) / factor / factor);
        let inputs = [plain, &shrunk, &factor];
        Ok([scale.apply(&inputs, &[self.eps], x.dtype())?, variance.apply(&inputs, &[], x.dtype())?])
    }
}

impl Op for ChannelNorm {
    fn name(&self) -> &'static str {
        if self.groups.is_some() { "group_norm" } else { "batch_norm" }
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Option<Result<Vec<Tensor>>> {
        Some(self.forward(inputs[0], inputs[1], inputs[2]))
    }

    fn saves(&self, slot: Slot, _: &[bool]) -> bool {
        matches!(slot, Slot::Input(0 | 1) | Slot::Output(1 | 2))
    }

    fn backward(&self, cx: &Backward) -> Result<Grads> {
        let grad = cx.grad()?;
        let x = cx.input(0)?;
        let mean = cx.output(1)?;
        let scale = cx.output(2)?;
        let backward = ChannelNormBackward { groups: self.groups, grad: &grad, x: &x, mean: &mean, scale: &scale };
        let sums = backward.for_gain_and_bias()?;
        cx.each(|input| match input {
            0 => backward.for_input(&cx.input(1)?, &sums, &[cx.grad_of(1)?, cx.grad_of(2)?]),
            _ => sums[input - 1].sum_as(cx.spec(input)),
        })
    }
}

impl Tensor {
    /// Cuts the channels of `[batch, channels, ..]` into `groups`, and gives each group of each item a mean of 0 and
    /// a variance of 1.
    #[track_caller]
    pub fn group_norm(&self, groups: usize, eps: f64) -> Result<Self> {
        self.group_norm_with(groups, None, None, eps)
    }

    /// [`Self::group_norm`] times `gain` plus `bias`, which have one element per channel, in the same pass.
    #[track_caller]
    pub fn group_norm_with(&self, groups: usize, gain: Option<&Self>, bias: Option<&Self>, eps: f64) -> Result<Self> {
        let op = "group_norm";
        let shape = self.sizes();
        self.expect_float(op)?;
        ensure!(shape.len() >= 2, Shape, op, "{shape:?} is not [batch, channels, ..]");
        let channels = fixed_length(self.lengths()[1]);
        let divides = groups > 0 && channels.is_multiple_of(groups);
        ensure!(divides, Shape, op, "the {channels} channels of {shape:?} do not make {groups} equal groups");
        self.expect_affine(op, gain, bias, channels)?;
        check_eps(op, self, eps)?;
        let x = self.widened()?;
        let along: Lengths =
            (0..shape.len()).map(|axis| if axis == 1 { channels.into() } else { Length::ONE }).collect();
        let per_channel = |given: Option<&Self>, neutral| match given {
            Some(given) => given.widened()?.reshaped(&along),
            None => x.new_splat(&along, neutral),
        };
        // Adding -0 changes nothing, not even the sign of a zero.
        let (gain, bias) = (per_channel(gain, 1.0)?, per_channel(bias, -0.0)?);
        if self.is_empty() {
            return x.mul(&gain)?.add(&bias)?.cast(self.dtype());
        }
        apply_multi(ChannelNorm { eps, groups: Some(groups) }, &[&x, &gain, &bias])?[0].cast(self.dtype())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::autograd::{gradcheck, hessian};
    use crate::{Dtype, Generator};

    #[test]
    fn its_derivatives_are_those_of_its_parts() -> Result<()> {
        let generator = Generator::new(0);
        for (shape, channels) in [(&[5, 4][..], &[1, 4][..]), (&[2, 4, 2, 2], &[1, 4, 1, 1])] {
            for groups in [None, Some(1), Some(2), Some(4)] {
                let op = ChannelNorm { eps: 1e-2, groups };
                let normal = |shape: &[usize]| generator.normal(shape, 0.5, 1.0, Dtype::F64);
                let (x, gain, bias) = (normal(shape)?, normal(channels)?, normal(channels)?);
                gradcheck(|x| Ok(apply_multi(op, x)?[..3].to_vec()), &[&x, &gain, &bias])?;
                let loss = |outputs: &[Tensor]| outputs[0].sin()?.mul(&outputs[1].add(&outputs[2])?)?.sum(None, false);
                let fused = hessian(|x| loss(&apply_multi(op, &[x, &gain, &bias])?), &x)?;
                let parts = hessian(|x| loss(&op.forward(x, &gain, &bias)?), &x)?;
                assert!(fused.sub(&parts)?.to_vec::<f64>()?.iter().all(|error| error.abs() < 1e-9), "{shape:?}");
            }
        }
        Ok(())
    }
}
