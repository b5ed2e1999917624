//! Convolutions, with their derivatives.

use gannet_core::ir;
use gannet_core::ir::base::Length;
use gannet_core::ir::kernels::conv::Geometry;
use gannet_core::ops::{ConvRole, Convolution, View};
use gannet_core::{Result, Tensor};

use super::shape::padded;
use super::{image_lengths, reshaped};
use crate::export::draft::{Value, int, ints};
use crate::export::recorder::Recorder;
use crate::proto::AttributeProto;

/// The `size` pixels from `start` on.
fn cropped(x: &Tensor, start: [usize; 2], size: [Length; 2]) -> Result<Tensor> {
    let crop = |x: &Tensor, along: usize| {
        let axis = 2 + along;
        let start = start[along].into();
        let len = size[along];
        if image_lengths(x)[axis] == len {
            Ok(x.clone())
        } else {
            ir::apply(View::Slice { axis, start, len, step: 1 }, &[x])
        }
    };
    crop(&crop(x, 0)?, 1)
}

/// `x` with more rows and columns of zeros at its far edges.
fn extended(to: &Recorder, x: &Tensor, more: [Length; 2]) -> Result<Tensor> {
    let none = [Length::ZERO; 2];
    let [down, across] = more.map(|len| [Length::ZERO, len.max(Length::ZERO)]);
    if [down, across] == [none; 2] { Ok(x.clone()) } else { padded(to, x, &[none, none, down, across]) }
}

pub(super) fn convolution(to: &Recorder, op: &Convolution, x: &[Tensor]) -> Result<Vec<Value>> {
    match op.role {
        ConvRole::Forward => Ok(vec![forward(to, op, x)?]),
        ConvRole::Transposed => Ok(vec![transposed(to, op, x)?]),
        ConvRole::Weights | ConvRole::WeightsAndBias => weight_and_bias_gradients(to, op, x),
    }
}

/// The attributes of `Conv` and of `ConvTranspose`, but for the padding.
fn attributes(Geometry { stride, dilation, groups, .. }: Geometry) -> Vec<AttributeProto> {
    vec![ints("dilations", &dilation), int("group", groups as i64), ints("strides", &stride)]
}

/// The rows and the columns that a dilated `filter` covers.
fn spans(op: &Convolution, filter: &Tensor) -> [Length; 2] {
    [0, 1].map(|axis| (image_lengths(filter)[2 + axis] - 1) * op.geometry.dilation[axis] + 1)
}

fn forward(to: &Recorder, op: &Convolution, x: &[Tensor]) -> Result<Value> {
    let Geometry { stride, padding, .. } = op.geometry;
    let (image, filter) = (image_lengths(&x[0]), image_lengths(&x[1]));
    let span = spans(op, &x[1]);
    let windows = |len: Length, axis: usize| (len + 2 * padding[axis] - span[axis]) / stride[axis] + 1;
    // The op may ask for more or fewer windows than `Conv` gives.
    let lacking = |axis: usize| {
        if windows(image[2 + axis], axis) == op.size[axis] {
            return Length::ZERO;
        }
        (op.size[axis] - 1) * stride[axis] + span[axis] - image[2 + axis] - 2 * padding[axis]
    };
    let whole = extended(to, &x[0], [0, 1].map(lacking))?;
    let inputs = to.values([&whole].into_iter().chain(&x[1..]))?;
    let [rows, columns] = [0, 1].map(|axis| windows(image_lengths(&whole)[2 + axis], axis));
    let mut attributes = attributes(op.geometry);
    attributes.push(ints("pads", &[padding, padding].concat()));
    let y = to.tensor(to.node_with("Conv", &inputs, &attributes), &[image[0], filter[0], rows, columns])?;
    to.value(&cropped(&y, [0, 0], op.size)?)
}

fn transposed(to: &Recorder, op: &Convolution, x: &[Tensor]) -> Result<Value> {
    let Geometry { stride, padding, groups, .. } = op.geometry;
    let (image, filter) = (image_lengths(&x[0]), image_lengths(&x[1]));
    let span = spans(op, &x[1]);
    let full = [0, 1].map(|axis| (image[2 + axis] - 1) * stride[axis] + span[axis]);
    let mut attributes = attributes(op.geometry);
    let output_padding = |axis: usize| {
        ir::dim_of(op.size[axis] + 2 * padding[axis] - full[axis]).known().filter(|&extra| extra < stride[axis])
    };
    if let [Some(down), Some(across)] = [0, 1].map(output_padding) {
        attributes.extend([ints("pads", &[padding, padding].concat()), ints("output_padding", &[down, across])]);
        return Ok(to.node_with("ConvTranspose", &to.values(x)?, &attributes));
    }
    // No attribute gives the size, so the full result is extended or cropped to it before the bias is added.
    let y = to.node_with("ConvTranspose", &to.values(&x[..2])?, &attributes);
    let y = to.tensor(y, &[image[0], filter[1] * groups, full[0], full[1]])?;
    let y = extended(to, &y, [0, 1].map(|axis| op.size[axis] + padding[axis] - full[axis]))?;
    let mut y = cropped(&y, padding, op.size)?;
    if let Some(bias) = x.get(2) {
        y = y.add(&bias.unsqueeze(1)?.unsqueeze(1)?)?;
    }
    to.value(&y)
}

/// The weights' gradient is a convolution too, with the batch as channels and the output's gradient as the filter.
fn weight_and_bias_gradients(to: &Recorder, op: &Convolution, x: &[Tensor]) -> Result<Vec<Value>> {
    let Geometry { stride, dilation, groups, .. } = op.geometry;
    let [batch, channels, height, width] = image_lengths(&x[0]);
    let grouped = reshaped(&x[0], &[batch, groups.into(), channels / groups, height, width])?.swap_axes(0, 2)?;
    let images = reshaped(&grouped, &[channels / groups, batch * groups, height, width])?;
    let geometry = Geometry { stride: dilation, dilation: stride, ..op.geometry };
    let forward = Convolution { role: ConvRole::Forward, geometry, ..*op };
    let weights = ir::apply(forward, &[&images, &x[1].swap_axes(0, 1)?])?.swap_axes(0, 1)?;
    to.values([&weights, &x[1].sum(Some(&[0, 2, 3]), false)?])
}
