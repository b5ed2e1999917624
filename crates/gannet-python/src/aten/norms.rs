//! Layer, RMS, group and batch norms. All compute half floats in `f32`, and their parameters may be of either.

use gannet_core::autograd::pull_back;
use gannet_core::ops::fused::{ChannelNormBackward, Normalised, channel_norm, norm_scale};
use gannet_core::{Result, Tensor};

use super::call::{Call, unsupported};

/// The input at `place`, with the last axes as one. The next argument is their shape.
fn rows(call: &Call, place: usize) -> Result<Tensor> {
    let x = call.widened(place)?;
    let (kept, normalised) = x.shape().split_at(x.rank().saturating_sub(call.integers::<usize>(place + 1)?.len()));
    x.reshape_to(&[kept, &[normalised.iter().product()]].concat())
}

/// A gain or a bias for `rows`.
fn per_column(call: &Call, place: usize, rows: &Tensor) -> Result<Option<Tensor>> {
    call.optional_operand(place, rows.dtype())?.map(|parameter| parameter.flatten()).transpose()
}

pub fn layer_norm(call: &Call) -> Result<Vec<Option<Tensor>>> {
    let x = rows(call, 0)?;
    let eps = call.float(4)?;
    if x.numel() == 0 {
        return Err(unsupported("norms of empty tensors"));
    }
    let y = x.layer_norm_with(per_column(call, 2, &x)?.as_ref(), per_column(call, 3, &x)?.as_ref(), eps)?;
    let mean = x.mean(Some(&[-1]), true)?;
    let scale = norm_scale(&x.sub(&mean)?, &[-1], eps)?;
    call.reshaped([y, mean, scale])
}

pub fn rms_norm(call: &Call) -> Result<Tensor> {
    let x = rows(call, 0)?;
    x.rms_norm_with(per_column(call, 2, &x)?.as_ref(), call.float(3)?)?.reshape_to(call.shape())
}

/// The gradients of the input, the gain and the bias of a `norm` of those, given the gradient, the input, its
/// normalised shape and the gain. The plan drops the forward pass that this traces.
fn row_norm_backward(call: &Call, norm: &dyn Fn(&[&Tensor]) -> Result<Tensor>) -> Result<Vec<Option<Tensor>>> {
    let x = rows(call, 1)?;
    let uniform = |value| Tensor::full(&x.shape()[x.rank() - 1..], value, x.dtype());
    let gain = per_column(call, 3, &x)?.map_or_else(|| uniform(1.0), Ok)?;
    let grad = call.operand(0, x.dtype())?.reshape_to(x.shape())?;
    let wanted = [0, 1, 2].map(|result| call.wants(result));
    let grads = pull_back(&[&x, &gain, &uniform(0.0)?], &wanted, &[Some(grad)], &|inputs| Ok(vec![norm(inputs)?]))?;
    call.reshaped_if_present(grads)
}

pub fn layer_norm_backward(call: &Call) -> Result<Vec<Option<Tensor>>> {
    let eps = call.float(5)?;
    row_norm_backward(call, &|inputs| inputs[0].layer_norm_with(Some(inputs[1]), Some(inputs[2]), eps))
}

pub fn rms_norm_backward(call: &Call) -> Result<Vec<Option<Tensor>>> {
    let eps = call.float(4)?;
    row_norm_backward(call, &|inputs| inputs[0].rms_norm_with(Some(inputs[1]), eps))
}

/// The input of a norm over channels.
struct Channels {
    x: Tensor,
}

impl Channels {
    fn at(call: &Call, place: usize) -> Result<Self> {
        let x = call.widened(place)?;
        if x.numel() == 0 || x.rank() < 2 || !x.dtype().is_float() {
            return Err(unsupported("norms of empty tensors"));
        }
        Ok(Self { x })
    }

    /// The shape of a value for each channel of this many items.
    fn shape(&self, items: usize) -> Vec<usize> {
        let mut shape = vec![1; self.x.rank()];
        shape[..2].copy_from_slice(&[items, self.x.shape()[1]]);
        shape
    }

    /// The argument at `place`, which has a value for each channel.
    fn given(&self, call: &Call, place: usize) -> Result<Tensor> {
        call.operand(place, self.x.dtype())?.reshape_to(&self.shape(1))
    }

    fn given_or(&self, call: &Call, place: usize, neutral: f64) -> Result<Tensor> {
        if call.is_given(place) {
            self.given(call, place)
        } else {
            Tensor::full(&self.shape(1), neutral, self.x.dtype())
        }
    }

    /// The gain and the bias are the second and third arguments.
    fn normalised(&self, call: &Call, groups: Option<usize>, eps: f64) -> Result<Normalised> {
        channel_norm([&self.x, &self.given_or(call, 1, 1.0)?, &self.given_or(call, 2, 0.0)?], groups, eps)
    }

    /// The shape in which each group's channels lie along the last axis.
    fn grouped(&self, groups: usize) -> Result<[usize; 3]> {
        let [items, channels] = [0, 1].map(|axis| self.x.shape()[axis]);
        let size = channels.checked_div(groups).filter(|size| size * groups == channels);
        Ok([items, groups, size.ok_or_else(|| unsupported("unequal groups"))?])
    }
}

/// The gradients of the input, the gain and the bias. No gradient reaches the statistics in PyTorch.
fn channel_gradients(backward: &ChannelNormBackward, gain: &Tensor) -> Result<[Tensor; 3]> {
    let sums = backward.for_gain_and_bias()?;
    let zero = Tensor::zeros(&[], gain.dtype())?;
    let for_input = backward.for_input(gain, &sums, &[zero.clone(), zero])?;
    Ok([for_input, sums[0].sum(Some(&[0]), true)?, sums[1].sum(Some(&[0]), true)?])
}

pub fn group_norm(call: &Call) -> Result<Vec<Option<Tensor>>> {
    let channels = Channels::at(call, 0)?;
    let groups = call.integer(6)?;
    let eps = call.float(7)?;
    let grouped = channels.grouped(groups)?;
    let Normalised { y, mean, scale, .. } = channels.normalised(call, Some(groups), eps)?;
    let per_group = |per_channel: &Tensor| per_channel.reshape_to(&grouped)?.select(2, 0);
    call.reshaped([y, per_group(&mean)?, per_group(&scale)?])
}

pub fn group_norm_backward(call: &Call) -> Result<Vec<Option<Tensor>>> {
    let channels = Channels::at(call, 1)?;
    let groups = call.integer(8)?;
    let x = &channels.x;
    let grouped = channels.grouped(groups)?;
    let per_channel = |place| {
        let per_group = call.operand(place, x.dtype())?.reshape_to(&[grouped[0], groups, 1])?;
        per_group.broadcast_to(&grouped)?.reshape_to(&channels.shape(grouped[0]))
    };
    let grad = call.operand(0, x.dtype())?.reshape_to(x.shape())?;
    let backward =
        ChannelNormBackward { groups: Some(groups), grad: &grad, x, mean: &per_channel(2)?, scale: &per_channel(3)? };
    call.reshaped(channel_gradients(&backward, &channels.given_or(call, 4, 1.0)?)?)
}

/// With running statistics, whose new values are the last two results.
pub fn batch_norm(call: &Call) -> Result<Vec<Option<Tensor>>> {
    let (momentum, eps) = (call.float(6)?, call.float(7)?);
    if !call.flag(5) {
        let mut results = batch_norm_in_eval(call, eps)?;
        results.extend([3, 4].map(|place| call.optional_tensor(place).cloned()));
        return Ok(results);
    }
    let channels = Channels::at(call, 0)?;
    let Normalised { y, mean, scale, variance } = channels.normalised(call, None, eps)?;
    let count = (channels.x.numel() / mean.numel()) as f64;
    let running = |place, latest: &Tensor| {
        channels.given(call, place)?.mul_scalar(1.0 - momentum)?.add(&latest.mul_scalar(momentum)?)
    };
    let running_mean = running(3, &mean)?;
    let running_variance = running(4, &variance.mul_scalar(count / (count - 1.0))?)?;
    call.reshaped([y, mean, scale, running_mean, running_variance])
}

pub fn batch_norm_without_statistics(call: &Call) -> Result<Vec<Option<Tensor>>> {
    if !call.flag(3) {
        return Err(unsupported("a batch norm that neither has statistics nor trains"));
    }
    let eps = call.float(5)?;
    let Normalised { y, mean, scale, .. } = Channels::at(call, 0)?.normalised(call, None, eps)?;
    call.reshaped([y, mean, scale])
}

/// The second and third results are empty.
pub fn batch_norm_in_eval(call: &Call, eps: f64) -> Result<Vec<Option<Tensor>>> {
    let channels = Channels::at(call, 0)?;
    let factor = channels.given(call, 4)?.add_scalar(eps)?.rsqrt()?.mul(&channels.given_or(call, 1, 1.0)?)?;
    let shift = channels.given_or(call, 2, 0.0)?.sub(&channels.given(call, 3)?.mul(&factor)?)?;
    let empty = Tensor::zeros(&[0], factor.dtype())?;
    Ok([channels.x.mul(&factor)?.add(&shift)?, empty.clone(), empty].map(Some).into())
}

pub fn batch_norm_backward(call: &Call) -> Result<Vec<Option<Tensor>>> {
    let channels = Channels::at(call, 1)?;
    let x = &channels.x;
    let gain = channels.given_or(call, 2, 1.0)?;
    let grad = &call.operand(0, x.dtype())?.reshape_to(x.shape())?;
    if call.flag(7) {
        let (mean, scale) = (&channels.given(call, 5)?, &channels.given(call, 6)?);
        return call.reshaped(channel_gradients(&ChannelNormBackward { groups: None, grad, x, mean, scale }, &gain)?);
    }
    let mean = &channels.given(call, 3)?;
    let scale = &channels.given(call, 4)?.add_scalar(call.float(8)?)?.rsqrt()?;
    let [for_gain, for_bias] = ChannelNormBackward { groups: None, grad, x, mean, scale }.for_gain_and_bias()?;
    call.reshaped([grad.mul(&scale.mul(&gain)?)?, for_gain, for_bias])
}
