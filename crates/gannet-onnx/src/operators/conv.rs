//! Convolutions over any number of axes, and their relatives.

use gannet_core::ir::kernels::conv::Geometry;

use gannet_core::ops::{ConvOptions, ConvRole, Convolution};
use gannet_core::{Dtype, Result, Tensor, ir};

use super::Operator::{Plain, Several};
use super::index::take_slices;
use super::shape::padded_with;
use super::window::{Slide, auto_pad, declared, slides};
use super::{
    Table, along, cat, dims, expect_rank, lengths, moved, plus, product, repeated, reshaped, unflattened, widened,
};
use crate::call::Call;
use crate::program::bounded;

pub(super) const OPERATORS: Table = &[
    ("Conv", Plain(|call| convolution(call, &call.tensor(0)?, &call.tensor(1)?, call.optional(2)?))),
    ("ConvTranspose", Plain(transposed_convolution)),
    ("CausalConvWithState", Several(causal_convolution)),
    ("Col2Im", Plain(columns_to_image)),
];

/// The number of groups, once the operands of a convolution are known to fit.
pub(super) fn checked_groups(call: &Call, x: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Result<usize> {
    expect_rank(x, 3)?;
    let groups = call.count("group", Some(1))?;
    let shape = x.shape();
    let filter = weight.shape();
    let fits =
        filter.len() == shape.len() && filter[0].is_multiple_of(groups) && product(&[filter[1], groups]) == shape[1];
    require!(fits, Shape, "{shape:?} does not fit a weight of {filter:?} in {groups} groups");
    let is_typed = x.dtype().is_float() && [weight].into_iter().chain(bias).all(|other| other.dtype() == x.dtype());
    require!(is_typed, Dtype, "the input is {}, and needs a weight and a bias of the same float type", x.dtype());
    require!(bias.is_none_or(|bias| bias.shape() == &filter[..1]), Shape, "the bias is not [{}]", filter[0]);
    Ok(groups)
}

pub(super) fn convolution(call: &Call, x: &Tensor, weight: &Tensor, bias: Option<Tensor>) -> Result<Tensor> {
    let groups = checked_groups(call, x, weight, bias.as_ref())?;
    let slides = slides(call, &x.shape()[2..], &weight.shape()[2..])?;
    let bias = bias.as_ref().map(widened).transpose()?;
    let halves = Some(x.dtype()).filter(|dtype| matches!(dtype, Dtype::F16 | Dtype::BF16));
    convolve(call, &widened(x)?, &widened(weight)?, bias.as_ref(), &slides, groups, halves)?.cast(x.dtype())
}

/// `x` with its first spatial axis joined to the batch.
fn planes(x: &Tensor) -> Result<Tensor> {
    let x = moved(x, 2, 1)?;
    reshaped(&x, &[&[product(&x.shape()[..2])], &x.shape()[2..]].concat())
}

/// The reverse of [`planes`].
fn volumes(x: &Tensor, batch: usize, depth: usize) -> Result<Tensor> {
    moved(&unflattened(x, 0, &[batch, depth])?, 1, 2)
}

fn convolve(
    call: &Call,
    x: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    slides: &[Slide],
    groups: usize,
    halves: Option<Dtype>,
) -> Result<Tensor> {
    match *slides {
        [across] => {
            convolve(call, &x.unsqueeze(2)?, &weight.unsqueeze(2)?, bias, &[Slide::UNIT, across], groups, halves)?
                .squeeze(2)
        }
        [down, across] => {
            let pair = |field: fn(Slide) -> usize| [down, across].map(field);
            let geometry = Geometry {
                stride: pair(|s| s.stride),
                padding: pair(|s| s.before),
                dilation: pair(|s| s.dilation),
                groups,
            };
            // Unlike `conv2d`, the op can pad the far edges differently.
            let op = Convolution {
                name: "conv2d",
                role: ConvRole::Forward,
                geometry,
                size: pair(|s| s.count).map(Into::into),
                halves,
            };
            ir::apply(op, &[x, weight].into_iter().chain(bias).collect::<Vec<_>>())
        }
        _ => {
            // A sum of convolutions over the other axes, one for each tap along the first.
            let (depth, mut total) = (slides[0], None);
            call.interpreter.iterate(depth.taps as u64)?;
            let padded = padded_with(x, 2, [0, 1], 0.0)?;
            let sources = depth.positions()?;
            for tap in 0..depth.taps as isize {
                let input = planes(&take_slices(&padded, 2, &sources.select(1, tap)?)?)?;
                let part = convolve(
                    call,
                    &input,
                    &weight.select(2, tap)?,
                    bias.filter(|_| tap == 0),
                    &slides[1..],
                    groups,
                    halves,
                )?;
                total = Some(plus(part, total.as_ref())?);
            }
            volumes(&total.expect("a kernel has taps"), x.shape()[0], depth.count)
        }
    }
}

/// The transposed convolution, with `slide.before` cut from both ends of each of the last two axes.
fn spread(
    call: &Call,
    x: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    slides: &[Slide],
    groups: usize,
) -> Result<Tensor> {
    match *slides {
        [across] => {
            spread(call, &x.unsqueeze(2)?, &weight.unsqueeze(2)?, bias, &[Slide::UNIT, across], groups)?.squeeze(2)
        }
        [down, across] => {
            let pair = |field: fn(Slide) -> usize| [down, across].map(field);
            let options =
                ConvOptions::default().stride(pair(|s| s.stride)).dilation(pair(|s| s.dilation)).groups(groups);
            x.conv_transpose2d(weight, bias, options.padding(pair(|s| s.before)).output_padding(pair(|s| s.after)))
        }
        _ => {
            let depth = slides[0];
            let input = planes(x)?;
            call.interpreter.iterate(depth.taps as u64)?;
            let part = |tap| {
                volumes(
                    &spread(call, &input, &weight.select(2, tap)?, None, &slides[1..], groups)?,
                    x.shape()[0],
                    depth.len,
                )
            };
            let parts = super::stack(&(0..depth.taps as isize).map(part).collect::<Result<Vec<_>>>()?, 3)?;
            let len = (depth.len.saturating_sub(1) * depth.stride + depth.span() + depth.after)
                .saturating_sub(2 * depth.before);
            let sums = summed_into(&parts, 2, &Slide { len, count: depth.len, ..depth })?;
            plus(sums, bias.map(|bias| along(bias, 1, x.rank())).transpose()?.as_ref())
        }
    }
}

/// The sums at each position of the windows and taps that are axes `axis` and `axis + 1` of `x`.
fn summed_into(x: &Tensor, axis: usize, slide: &Slide) -> Result<Tensor> {
    let shape = |len: usize| [&x.shape()[..axis], &[len], &x.shape()[axis + 2..]].concat();
    let terms = reshaped(x, &shape(product(&[slide.count, slide.taps])))?;
    let targets = slide.positions()?.flatten()?;
    let sums = repeated(0.0, &shape(slide.len + 1), x)?.index_add(axis as isize, &targets.to(x.device())?, &terms)?;
    sums.narrow(axis as isize, 0, slide.len)
}

fn transposed_convolution(call: &Call) -> Result<Tensor> {
    let (x, weight, bias) = (call.tensor(0)?, call.tensor(1)?, call.optional(2)?);
    expect_rank(&x, 3)?;
    expect_rank(&weight, 3)?;
    let mut slides = declared(call, &x.shape()[2..], &weight.shape()[2..])?;
    let auto_pad = auto_pad(call)?;
    let extras = call.sizes("output_padding", slides.len(), 0)?;
    let rank = slides.len();
    let wanted =
        call.ints("output_shape")?.filter(|shape| shape.len() >= rank).map(|shape| &shape[shape.len() - rank..]);
    // What the op cannot cut or add by itself, for each axis.
    let mut margins = Vec::new();
    for (axis, slide) in slides.iter_mut().enumerate() {
        let whole = (slide.len.saturating_sub(1) * slide.stride + slide.span() + extras[axis]) as i64;
        let wanted = match wanted {
            Some(shape) => Some(bounded("output_shape", shape[axis], 1)?),
            None => auto_pad.starts_with("SAME").then(|| slide.len * slide.stride),
        };
        let [before, after] = match wanted.map(|len| whole - len as i64) {
            Some(total) if total < 0 => [0, total],
            Some(total) if auto_pad == "SAME_UPPER" => [total / 2, total - total / 2],
            Some(total) => [total - total / 2, total / 2],
            None => [slide.before as i64, slide.after as i64],
        };
        // From here on, `after` is the output padding.
        let after = after - extras[axis] as i64;
        let extra = (before - after).clamp(0, slide.stride as i64 - 1);
        let both = before.min(after + extra).max(0);
        (slide.before, slide.after) = (bounded("the padding", both, 0)?, extra as usize);
        margins.push([both - before, both - extra - after]);
    }
    let grows = margins.iter().flatten().any(|&margin| margin > 0);
    let groups = call.count("group", Some(1))?;
    let y = spread(call, &x, &weight, bias.as_ref().filter(|_| !grows), &slides, groups)?;
    let y = margins.into_iter().enumerate().try_fold(y, |y, (axis, margin)| padded_with(&y, 2 + axis, margin, 0.0))?;
    plus(y, bias.filter(|_| grows).map(|bias| along(&bias, 1, x.rank())).transpose()?.as_ref())
}

fn causal_convolution(call: &Call) -> Result<Vec<Tensor>> {
    let x = call.tensor(0)?;
    let weight = call.tensor(1)?;
    let dilation = call.count("dilation", Some(1))?;
    let [batch, channels, len] = dims(&x)?;
    let [_, _, taps] = dims(&weight)?;
    let shape = [batch, channels, product(&[taps.saturating_sub(1), dilation])];
    let past = call.optional(3)?.map_or_else(|| repeated(0.0, &shape, &x), Ok)?;
    require!(past.shape() == shape, Shape, "the past state is {:?}, not {shape:?}", past.shape());
    let samples = cat(&[past, x.clone()], 2)?;
    let options = ConvOptions::default().dilation([dilation]).groups(channels.max(1));
    let y = if x.numel() == 0 { x } else { samples.conv1d(&weight, call.optional(2)?.as_ref(), options)? };
    let y = if call.choice("activation", &["none", "silu", "swish"])? == "none" { y } else { y.silu()? };
    Ok(vec![y, samples.narrow(2, len, shape[2])?])
}

fn columns_to_image(call: &Call) -> Result<Tensor> {
    let columns = call.tensor(0)?;
    let image = lengths(&call.read(1)?)?;
    let block = lengths(&call.read(2)?)?;
    let [batch, rows, _] = dims(&columns)?;
    let slides = slides(call, &image, &block)?;
    let (channels, counts): (_, Vec<_>) = (rows / product(&block), slides.iter().map(|slide| slide.count).collect());
    // Axis by axis, the leading taps and windows of [batch and channels, taps, windows, pixels] become pixels.
    let mut x = reshaped(&columns, &[product(&[batch, channels]), product(&block), product(&counts), 1])?;
    for slide in &slides {
        let [planes, taps, windows, pixels] = dims(&x)?;
        let taps = taps / slide.taps;
        let windows = windows / slide.count.max(1);
        let split = reshaped(&x, &[planes, slide.taps, taps, slide.count, windows, pixels])?;
        let sums = summed_into(&split.permute(&[0, 2, 4, 5, 3, 1])?, 4, slide)?;
        x = reshaped(&sums, &[planes, taps, windows, product(&[pixels, slide.len])])?;
    }
    reshaped(&x, &[&[batch, channels], &image[..]].concat())
}
