//! Convolutions and pooling. A backward operator traces the forward one for its derivative, and the plan drops whatever
//! of that is not needed.

use gannet_core::autograd::{jvp, pull_back};
use gannet_core::ops::{ConvOptions, PoolOptions};
use gannet_core::{Dtype, Result, Tensor};

use super::call::{Call, unsupported};

/// From the stride, padding, dilation, transposition, output padding and groups at `first` and after.
fn conv_options<const N: usize>(call: &Call, first: usize) -> Result<ConvOptions<N>> {
    let options = ConvOptions::default()
        .stride(call.per_axis(first)?)
        .padding(call.per_axis(first + 1)?)
        .dilation(call.per_axis(first + 2)?)
        .groups(call.integer(first + 5)?);
    Ok(if call.flag(first + 3) { options.output_padding(call.per_axis(first + 4)?) } else { options })
}

fn convolved(call: &Call, first: usize, x: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
    match (weight.rank(), call.flag(first + 3)) {
        (3, false) => x.conv1d(weight, bias, conv_options(call, first)?),
        (4, false) => x.conv2d(weight, bias, conv_options(call, first)?),
        (5, false) => x.conv3d(weight, bias, conv_options(call, first)?),
        (3, true) => x.conv_transpose1d(weight, bias, conv_options(call, first)?),
        (4, true) => x.conv_transpose2d(weight, bias, conv_options(call, first)?),
        (5, true) => x.conv_transpose3d(weight, bias, conv_options(call, first)?),
        _ => Err(unsupported("convolutions over this many axes")),
    }
}

pub fn convolution(call: &Call) -> Result<Tensor> {
    convolved(call, 3, call.tensor(0)?, call.tensor(1)?, call.optional_tensor(2))
}

pub fn convolution_backward(call: &Call) -> Result<Vec<Option<Tensor>>> {
    let (grad, x, weight) = (call.widened(0)?, call.widened(1)?, call.widened(2)?);
    let bias = Tensor::zeros(&grad.shape()[1..2], grad.dtype())?;
    let wanted = [0, 1, 2].map(|result| call.wants(result));
    let forward = |inputs: &[&Tensor]| Ok(vec![convolved(call, 4, inputs[0], inputs[1], Some(inputs[2]))?]);
    pull_back(&[&x, &weight, &bias], &wanted, &[Some(grad)], &forward)
}

/// A pooling of the given input, whose options begin at the given place.
type Pooling = fn(&Call, &Tensor, usize) -> Result<Tensor>;

/// The gradient of a pooling's input. The arguments are the result's gradient and then those of the forward operator.
pub fn backward(call: &Call, pooling: Pooling) -> Result<Tensor> {
    let forward = |inputs: &[&Tensor]| Ok(vec![pooling(call, inputs[0], 2)?]);
    let mut grads = pull_back(&[&call.widened(1)?], &[true], &[Some(call.widened(0)?)], &forward)?;
    grads.remove(0).ok_or_else(|| unsupported("this gradient"))
}

/// From the kernel, stride and padding at `first` and after.
fn pool_options(call: &Call, first: usize) -> Result<PoolOptions> {
    let options = PoolOptions::new(call.per_axis(first)?).padding(call.per_axis(first + 2)?);
    Ok(if call.integers::<usize>(first + 1)?.is_empty() { options } else { options.stride(call.per_axis(first + 1)?) })
}

pub fn avg_pooled(call: &Call, x: &Tensor, first: usize) -> Result<Tensor> {
    if call.is_given(first + 5) {
        return Err(unsupported("divisor_override"));
    }
    x.avg_pool2d(pool_options(call, first)?.ceil_mode(call.flag(first + 3)).count_include_pad(call.flag(first + 4)))
}

pub fn pooled_like_gradient(call: &Call, x: &Tensor, _: usize) -> Result<Tensor> {
    let size = call.tensor(0)?.shape().last_chunk().ok_or_else(|| unsupported("images of one axis"))?;
    x.adaptive_avg_pool2d(*size)
}

pub fn max_pooled(call: &Call, x: &Tensor, first: usize) -> Result<Tensor> {
    if call.per_axis(first + 3)? != [1, 1] {
        return Err(unsupported("dilated pooling"));
    }
    x.max_pool2d(pool_options(call, first)?.ceil_mode(call.flag(first + 4)))
}

pub fn max_pool(call: &Call) -> Result<Vec<Option<Tensor>>> {
    let x = call.widened(0)?;
    let pooled = max_pooled(call, &x, 1)?;
    if !call.wants(1) {
        return Ok(vec![Some(pooled)]);
    }
    // The pooling's derivative along a tangent picks that tangent's elements, and here each holds its own position.
    let size = &x.shape()[x.rank() - 2..];
    let positions = Tensor::arange(0.0, (size[0] * size[1]) as f64, 1.0, Dtype::F64)?;
    let positions = positions.reshape_to(size)?.broadcast_to(x.shape())?;
    let forward = |inputs: &[&Tensor]| Ok(vec![max_pooled(call, inputs[0], 1)?]);
    let (_, mut picked) = jvp(forward, &[&x.cast(Dtype::F64)?], &[&positions])?;
    Ok(vec![Some(pooled), picked.pop()])
}
