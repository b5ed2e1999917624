//! Normalisations.

use gannet_core::ops::fused::{norm_scale, shrink_factor, shrunk_to_square};
use gannet_core::{Dtype, Result, Tensor};

use super::Operator::{Plain, Several};
use super::pool::window_sums;
use super::window::Slide;
use super::{Table, along, axes_of, axis_of, expect_rank, nearest, plus, product, reshaped, signed, widened};
use crate::call::Call;
use crate::host::number;
use crate::kind::Kind;
use crate::program::Node;

pub(super) const OPERATORS: Table = &[
    ("BatchNormalization", Several(batch_norm)),
    ("LayerNormalization", Several(layer_norm)),
    ("RMSNormalization", Plain(rms_norm)),
    // ONNX Runtime's optimiser writes this one into the default domain.
    ("SimplifiedLayerNormalization", Several(simplified_layer_norm)),
    ("InstanceNormalization", Plain(|call| group_norm(call, None))),
    ("GroupNormalization", Plain(|call| group_norm(call, Some(call.count("num_groups", None)?)))),
    ("LpNormalization", Plain(lp_norm)),
    ("MeanVarianceNormalization", Plain(standardise)),
    ("LRN", Plain(local_response_norm)),
];

/// Those of the domain `com.microsoft`.
pub(super) const MICROSOFT_OPERATORS: Table = &[
    ("SkipLayerNormalization", Several(|call| skip_norm(call, true))),
    ("SkipSimplifiedLayerNormalization", Several(|call| skip_norm(call, false))),
];

fn epsilon(node: &Node) -> Result<f64> {
    node.float("epsilon", 1e-5f32.into())
}

/// The factor and the shift that a batch norm with this gain, bias, mean and variance amounts to.
pub(crate) fn batch_norm_as_affine(
    node: &Node,
    [gain, bias, mean, variance]: &[Tensor; 4],
) -> Result<(Tensor, Tensor)> {
    let scale = gain.div(&variance.add_scalar(epsilon(node)?)?.sqrt()?)?;
    Ok((scale.clone(), bias.sub(&mean.mul(&scale)?)?))
}

fn batch_norm(call: &Call) -> Result<Vec<Tensor>> {
    let input = call.tensor(0)?;
    let x = widened(&input)?;
    let rank = input.rank();
    let operand = |index| call.tensor(index)?.cast(x.dtype());
    let statistics = [operand(1)?, operand(2)?, operand(3)?, operand(4)?];
    // Opsets before 9 can have statistics for each position as well.
    let per_channel = |x: &Tensor| if x.rank() == 1 && rank > 1 { along(x, 1, rank) } else { Ok(x.clone()) };
    let affine = |x: &Tensor, scale: &Tensor, shift: &Tensor| {
        x.mul(&per_channel(scale)?)?.add(&per_channel(shift)?)?.cast(input.dtype())
    };
    if !call.flag("training_mode", false)? {
        let (scale, shift) = batch_norm_as_affine(call, &statistics)?;
        return Ok(vec![affine(&x, &scale, &shift)?]);
    }
    let others: Vec<_> = (0..rank as isize).filter(|&axis| axis != 1).collect();
    let momentum = call.float("momentum", 0.9)?;
    let (mean, centred) = centred(&x, &others)?;
    let normalised = centred.mul(&norm_scale(&centred, &others, epsilon(call)?)?)?;
    let mut outputs = vec![affine(&normalised, &statistics[0], &statistics[1])?];
    for (index, fresh) in [(2, mean), (3, x.variance(Some(&others), false)?)] {
        let mixed = statistics[index].mul_scalar(momentum)?.add(&fresh.flatten()?.mul_scalar(1.0 - momentum)?)?;
        outputs.push(mixed.cast(call.kind_at(index + 1)?.dtype())?);
    }
    Ok(outputs)
}

/// The mean over `axes`, and `x` less that.
fn centred(x: &Tensor, axes: &[isize]) -> Result<(Tensor, Tensor)> {
    let mean = x.mean(Some(axes), true)?;
    Ok((mean.clone(), x.sub(&mean)?))
}

/// Layer norm, or RMS norm unless `centres`, over the axes from `axis` on. The gain and the bias broadcast.
pub(super) fn normalise(
    x: &Tensor,
    axis: usize,
    [gain, bias]: [Option<&Tensor>; 2],
    epsilon: f64,
    centres: bool,
) -> Result<Tensor> {
    let (leading, normalised) = x.shape().split_at(axis);
    let rows = reshaped(x, &[leading, &[product(normalised)]].concat())?;
    let run = |gain: Option<&Tensor>, bias: Option<&Tensor>| {
        if centres {
            reshaped(&rows.layer_norm_with(gain, bias, epsilon)?, x.shape())
        } else {
            plus(reshaped(&rows.rms_norm_with(gain, epsilon)?, x.shape())?, bias)
        }
    };
    if [gain, bias].iter().flatten().all(|operand| operand.shape() == normalised && operand.dtype() == x.dtype()) {
        let flat = |operand: Option<&Tensor>| operand.map(Tensor::flatten).transpose();
        return run(flat(gain)?.as_ref(), flat(bias)?.as_ref());
    }
    let plain = run(None, None)?;
    plus(gain.map_or(Ok(plain.clone()), |gain| plain.cast(gain.dtype())?.mul(gain))?, bias)
}

/// The mean that [`normalise`] subtracts, and the factor by which it then multiplies, as the node's `stash_type`.
fn statistics(call: &Call, x: &Tensor, axis: usize, epsilon: f64, centres: bool) -> Result<[Tensor; 2]> {
    let x = widened(x)?;
    let axes: Vec<_> = (axis as isize..x.rank() as isize).collect();
    let mean = x.mean(Some(&axes), true)?;
    let mean = if centres { mean } else { mean.zeros_like()? };
    let inverse = norm_scale(&x.sub(&mean)?, &axes, epsilon)?;
    let dtype = call.kind("stash_type")?.map_or(Dtype::F32, Kind::dtype);
    Ok([mean.cast(dtype)?, inverse.cast(dtype)?])
}

fn layer_norm(call: &Call) -> Result<Vec<Tensor>> {
    let x = call.tensor(0)?;
    let axis = axis_of(call.int("axis", -1)?, x.rank())?;
    let mut outputs =
        vec![normalise(&x, axis, [call.optional(1)?.as_ref(), call.optional(2)?.as_ref()], epsilon(call)?, true)?];
    if call.wants(1) || call.wants(2) {
        outputs.extend(statistics(call, &x, axis, epsilon(call)?, true)?);
    }
    Ok(outputs)
}

fn rms_norm(call: &Call) -> Result<Tensor> {
    let x = call.tensor(0)?;
    normalise(&x, axis_of(call.int("axis", -1)?, x.rank())?, [Some(&call.tensor(1)?), None], epsilon(call)?, false)
}

/// RMS norm, which can also give its factor.
fn simplified_layer_norm(call: &Call) -> Result<Vec<Tensor>> {
    let mut outputs = vec![rms_norm(call)?];
    if call.wants(1) {
        let x = call.tensor(0)?;
        let [_, inverse] = statistics(call, &x, axis_of(call.int("axis", -1)?, x.rank())?, epsilon(call)?, false)?;
        outputs.push(inverse);
    }
    Ok(outputs)
}

/// The norm of the sum of an input, a skipped one and a bias. Its statistics and that sum are further outputs.
fn skip_norm(call: &Call, centres: bool) -> Result<Vec<Tensor>> {
    let wide = |index| call.optional(index)?.as_ref().map(widened).transpose();
    let (shift, bias) = if centres { (wide(3)?, wide(4)?) } else { (None, wide(3)?) };
    let x = call.tensor(0)?;
    let gain = widened(&call.tensor(2)?)?;
    let sum = plus(widened(&x)?.add(&widened(&call.tensor(1)?)?)?, bias.as_ref())?;
    let axis = axis_of(-1, sum.rank())?;
    let epsilon = call.float("epsilon", 1e-12)?;
    let y = normalise(&sum, axis, [Some(&gain), shift.as_ref()], epsilon, centres)?.cast(x.dtype())?;
    let [mean, inverse] = if call.wants(1) || call.wants(2) {
        statistics(call, &sum, axis, epsilon, centres)?
    } else {
        // Nothing reads these, but the sum comes after them.
        [y.clone(), y.clone()]
    };
    Ok(vec![y, mean, inverse, sum.cast(x.dtype())?])
}

/// Without `groups`, each channel is one.
fn group_norm(call: &Call, groups: Option<usize>) -> Result<Tensor> {
    let x = call.tensor(0)?;
    expect_rank(&x, 2)?;
    let channels = x.shape()[1];
    let groups = groups.unwrap_or(channels).max(1);
    // Opset 18 has a gain and a bias for each group.
    let per_channel = |x: Tensor| if x.shape() == [groups] { x.repeat_interleave(0, channels / groups) } else { Ok(x) };
    x.group_norm_with(
        groups,
        Some(&per_channel(call.tensor(1)?)?),
        Some(&per_channel(call.tensor(2)?)?),
        epsilon(call)?,
    )
}

fn lp_norm(call: &Call) -> Result<Tensor> {
    let input = call.tensor(0)?;
    let axes = [nearest(call.int("axis", -1)?)];
    let [x, _] = shrunk_to_square(&input, Some(&axes))?;
    let norm = x.norm(Some(&axes), true, call.count("p", Some(2))? as f64)?;
    x.div(&norm.mask_fill(&norm.eq(&number(0.0, &norm)?)?, 1.0)?)?.cast(input.dtype())
}

fn standardise(call: &Call) -> Result<Tensor> {
    let x = call.tensor(0)?;
    let mut axes = signed(&axes_of(call.ints("axes")?.unwrap_or(&[0, 2, 3]), x.rank())?);
    if axes.is_empty() {
        axes.extend(0..x.rank() as isize);
    }
    let [centred, factor] = shrunk_to_square(&centred(&widened(&x)?, &axes)?.1, Some(&axes))?;
    let deviation = centred.square()?.mean(Some(&axes), true)?.sqrt()?;
    centred.div(&deviation.add(&factor.mul_scalar(call.float("epsilon", 1e-9)?)?)?)?.cast(x.dtype())
}

fn local_response_norm(call: &Call) -> Result<Tensor> {
    let input = call.tensor(0)?;
    let taps = call.count("size", None)?;
    expect_rank(&input, 2)?;
    let x = widened(&input)?;
    let len = input.shape()[1];
    let slide = Slide { len, count: len, taps, stride: 1, dilation: 1, before: (taps - 1) / 2, after: taps / 2 };
    let [alpha, beta, bias] = [call.float("alpha", 1e-4)?, call.float("beta", 0.75)?, call.float("bias", 1.0)?];
    // A window whose squares overflow is summed again at a smaller scale, at which the others would lose digits.
    let plain = window_sums(&x.square()?, 1, &slide)?;
    let shrink = shrink_factor(x.dtype());
    let shrunk = window_sums(&x.mul_scalar(shrink)?.square()?, 1, &slide)?;
    let fits = plain.lt_scalar(f64::INFINITY)?;
    let factor = |power: f64| fits.where_cond(&number(1.0, &x)?, &number(shrink.powf(power), &x)?);
    let squares = fits.where_cond(&plain, &shrunk)?.mul_scalar(alpha / taps as f64)?;
    let divisor = squares.add(&factor(2.0)?.mul_scalar(bias)?)?;
    // The scale is undone in two halves, as the whole may underflow.
    let half = factor(beta)?;
    x.mul(&half)?.mul(&divisor.pow_scalar(-beta)?)?.mul(&half)?.cast(input.dtype())
}
