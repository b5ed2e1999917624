//! Sampling images at positions that tensors hold.

use gannet_core::{Dtype, Result, Tensor};

use super::Operator::Plain;
use super::conv::checked_groups;
use super::shape::as_matrix;
use super::window::slides;
use super::{Table, along, dims, expect_rank, lengths, moved, plus, product, reshaped, stack, widened};
use crate::call::Call;
use crate::host::{self, number};

pub(super) const OPERATORS: Table = &[
    ("GridSample", Plain(grid_sample)),
    ("AffineGrid", Plain(affine_grid)),
    ("DeformConv", Plain(deformable_convolution)),
];

/// Whole positions along one axis, as floats, and their weights.
pub(super) type Tap = (Tensor, Tensor);

pub(super) fn linear_taps(position: &Tensor) -> Result<Vec<Tap>> {
    let low = position.detach().floor()?;
    let fraction = position.sub(&low)?;
    Ok(vec![(low.clone(), fraction.neg()?.add_scalar(1.0)?), (low.add_scalar(1.0)?, fraction)])
}

fn cubic_taps(position: &Tensor) -> Result<Vec<Tap>> {
    const A: f64 = -0.75;
    let low = position.detach().floor()?;
    let tap = |offset: f64| {
        let tap = low.add_scalar(offset)?;
        let distance = if offset > 0.0 { tap.sub(position)? } else { position.sub(&tap)? };
        let is_near = offset == 0.0 || offset == 1.0;
        let [first, rest @ ..] = if is_near { [A + 2.0, -A - 3.0, 0.0, 1.0] } else { [A, -5.0 * A, 8.0 * A, -4.0 * A] };
        Ok((tap, rest.iter().try_fold(number(first, position)?, |sum, &term| sum.mul(&distance)?.add_scalar(term))?))
    };
    [-1.0, 0.0, 1.0, 2.0].into_iter().map(tap).collect()
}

/// For each way to take one tap from every axis, its weighted elements of `x`, a `[batch, channels, ..]`. Taps are
/// `[batch, points]` and count as zero outside the axis; the terms are `[batch, channels, points]`.
pub(super) fn weighted_terms(x: &Tensor, taps: &[Vec<Tap>], mut take: impl FnMut(Tensor) -> Result<()>) -> Result<()> {
    let (lens, counts): (_, Vec<_>) = (&x.shape()[2..], taps.iter().map(Vec::len).collect());
    let rows = reshaped(x, &[x.shape()[0], x.shape()[1], product(lens)])?;
    for mut choice in 0..product(&counts) {
        let mut place = host::scalar(0i64)?.to(x.device())?;
        let mut weight = number(1.0, x)?;
        let mut outside = place.ne(&place)?;
        for (taps, &len) in taps.iter().zip(lens) {
            let (position, factor) = &taps[choice % taps.len()];
            let inside = position.clamp(0.0, len as f64 - 1.0)?;
            place = place.mul_scalar(len as f64)?.add(&inside.cast(Dtype::I64)?)?;
            (weight, outside, choice) = (weight.mul(factor)?, outside.or(&inside.ne(position)?)?, choice / taps.len());
        }
        let [batch, points] = dims(&place)?;
        let elements = rows.gather(2, &place.unsqueeze(1)?.broadcast_to(&[batch, x.shape()[1], points])?)?;
        take(
            elements.mul(&weight.broadcast_to(place.shape())?.unsqueeze(1)?)?.mask_fill(&outside.unsqueeze(1)?, 0.0)?,
        )?;
    }
    Ok(())
}

/// The sum of [`weighted_terms`].
pub(super) fn sampled(x: &Tensor, taps: &[Vec<Tap>]) -> Result<Tensor> {
    let mut total = None;
    weighted_terms(x, taps, |term| plus(term, total.as_ref()).map(|sum| total = Some(sum)))?;
    Ok(total.expect("every axis has a tap"))
}

fn grid_sample(call: &Call) -> Result<Tensor> {
    let input = call.tensor(0)?;
    let aligned = call.flag("align_corners", false)?;
    expect_rank(&input, 3)?;
    let x = if input.dtype().is_float() { widened(&input)? } else { input.cast(Dtype::F64)? };
    let grid = call.tensor(1)?.cast(x.dtype())?;
    let axes = x.rank() - 2;
    let fits = grid.rank() == x.rank() && grid.shape()[0] == x.shape()[0] && grid.shape()[axes + 1] == axes;
    require!(fits, Shape, "a grid of {:?} does not fit {:?}", grid.shape(), x.shape());
    let mode = call.choice("mode", &["linear", "bilinear", "nearest", "cubic", "bicubic"])?;
    let padding = call.choice("padding_mode", &["zeros", "border", "reflection"])?;
    let taps_along = |axis: usize| {
        let len = x.shape()[2 + axis] as f64;
        let (start, span) = if aligned { (0.0, len - 1.0) } else { (-0.5, len) };
        let brought_in = |position: &Tensor| match padding {
            "reflection" if span > 0.0 => {
                let folded = position.add_scalar(-start)?.rem(&number(2.0 * span, &x)?)?.add_scalar(-span)?.abs()?;
                folded.neg()?.add_scalar(span + start)?.clamp(0.0, len - 1.0)
            }
            "zeros" => Ok(position.clone()),
            _ => position.clamp(0.0, len - 1.0),
        };
        let coordinate = as_matrix(&grid.select(-1, (axes - 1 - axis) as isize)?, 1)?;
        let position = coordinate.add_scalar(1.0)?.mul_scalar(span / 2.0)?.add_scalar(start)?;
        match mode {
            "nearest" => Ok(vec![(brought_in(&position.round()?)?, number(1.0, &x)?)]),
            "linear" | "bilinear" => linear_taps(&brought_in(&position)?),
            _ => cubic_taps(&position)?.into_iter().map(|(tap, weight)| Ok((brought_in(&tap)?, weight))).collect(),
        }
    };
    let y = sampled(&x, &(0..axes).map(taps_along).collect::<Result<Vec<_>>>()?)?;
    reshaped(&y, &[&x.shape()[..2], &grid.shape()[1..=axes]].concat())?.cast(input.dtype())
}

fn affine_grid(call: &Call) -> Result<Tensor> {
    let theta = call.tensor(0)?;
    let size = lengths(&call.read(1)?)?;
    let aligned = call.flag("align_corners", false)?;
    require!(matches!(size.len(), 4 | 5), Shape, "the size has {} entries, not 4 or 5", size.len());
    let lens = &size[2..];
    let coordinates = |(axis, &len): (usize, &usize)| {
        let coordinate = |place: usize| {
            if aligned {
                2.0 * place as f64 / (len - 1).max(1) as f64 - 1.0
            } else {
                (2 * place + 1) as f64 / len as f64 - 1.0
            }
        };
        along(&host::like(&host::table(&[len], coordinate)?, &theta)?, axis, lens.len())?.broadcast_to(lens)
    };
    let ones = super::repeated(1.0, lens, &theta);
    let points =
        stack(&lens.iter().enumerate().rev().map(coordinates).chain([ones]).collect::<Result<Vec<_>>>()?, lens.len())?;
    reshaped(&as_matrix(&points, lens.len())?.matmul(&theta.t()?)?, &[&size[..1], lens, &[lens.len()]].concat())
}

/// Every tap of every window is sampled, and one product per group does the rest.
fn deformable_convolution(call: &Call) -> Result<Tensor> {
    let (input, weight, bias) = (call.tensor(0)?, call.tensor(1)?, call.optional(3)?);
    let groups = checked_groups(call, &input, &weight, bias.as_ref())?;
    let offset_groups = call.count("offset_group", Some(1))?;
    let (x, &[batch, channels, ref lens @ ..]) = (widened(&input)?, input.shape()) else {
        unreachable!("the rank is checked")
    };
    let (kernel, outputs) = (&weight.shape()[2..], weight.shape()[0]);
    let slides = slides(call, lens, kernel)?;
    let counts: Vec<_> = slides.iter().map(|slide| slide.count).collect();
    let (images, taps, windows) = (product(&[batch, offset_groups]), product(kernel), product(&counts));
    let offsets = moved(&reshaped(&call.tensor(2)?.cast(x.dtype())?, &[images, taps, lens.len(), windows])?, 2, 0)?;
    let taps_along = |(axis, slide): (usize, &super::window::Slide)| {
        let digit = |place: usize, lens: &[usize]| place / product(&lens[axis + 1..]) % lens[axis];
        let position = |place| slide.position(digit(place % windows, &counts), digit(place / windows, kernel));
        let regular = host::like(&host::table(&[taps, windows], position)?, &x)?;
        linear_taps(&as_matrix(&offsets.select(0, axis as isize)?.add(&regular)?, 1)?)
    };
    let grouped = reshaped(&x, &[&[images, channels / offset_groups], lens].concat())?;
    let mut columns = sampled(&grouped, &slides.iter().enumerate().map(taps_along).collect::<Result<Vec<_>>>()?)?;
    if let Some(mask) = call.optional(4)? {
        columns = columns.mul(&reshaped(&mask.cast(x.dtype())?, &[images, 1, product(&[taps, windows])])?)?;
    }
    let inner = product(&weight.shape()[1..]);
    let y = reshaped(&widened(&weight)?, &[groups, outputs / groups, inner])?
        .matmul(&reshaped(&columns, &[batch, groups, inner, windows])?)?;
    let y = reshaped(&y, &[&[batch, outputs], &counts[..]].concat())?.cast(input.dtype())?;
    plus(y, bias.map(|bias| along(&bias, 1, input.rank())).transpose()?.as_ref())
}
