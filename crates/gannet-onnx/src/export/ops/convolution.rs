//! Convolutions, with their derivatives.

use gannet_core::ir;
use gannet_core::ir::base::Length;
use gannet_core::ir::kernels::conv::Geometry;
use gannet_core::ops::{ConvRole, Convolution, View};
use gannet_core::{Result, Tensor};

use super::shape::padded;
use super::{four, reshaped};
use crate::export::draft::{Value, int, ints};
use crate::export::recorder::Recorder;

/// The `size` pixels from `start` on.
fn cropped(x: &Tensor, start: [usize; 2], size: [Length; 2]) -> Result<Tensor> {
    let crop = |x: &Tensor, along: usize| {
        let (axis, start, len) = (2 + along, start[along].into(), size[along]);
        if four(x)[axis] == len { Ok(x.clone()) } else { ir::apply(View::Slice { axis, start, len, step: 1 }, &[x]) }
    };
    crop(&crop(x, 0)?, 1)
}

/// `x` with more rows and columns of zeros at its far edges.
fn extended(to: &Recorder, x: &Tensor, more: [Length; 2]) -> Result<Tensor> {
    let (none, [down, across]) = ([Length::ZERO; 2], more.map(|len| [Length::ZERO, len.max(Length::ZERO)]));
    if [down, across] == [none; 2] { Ok(x.clone()) } else { padded(to, x, &[none, none, down, across]) }
}

pub(super) fn convolution(to: &Recorder, op: &Convolution, x: &[Tensor]) -> Result<Vec<Value>> {
    let Geometry { stride, padding, dilation, groups } = op.geometry;
    let (image, filter, size) = (four(&x[0]), four(&x[1]), op.size);
    let [batch, channels, height, width] = image;
    let span = |axis: usize| (filter[2 + axis] - 1) * dilation[axis] + 1;
    let common = [ints("dilations", &dilation), int("group", groups as i64), ints("strides", &stride)];
    let pads = ints("pads", &[padding, padding].concat());
    let result = match op.role {
        ConvRole::Forward => {
            let windows = |len: Length, axis: usize| (len + 2 * padding[axis] - span(axis)) / stride[axis] + 1;
            let lacking = |axis: usize| match windows(image[2 + axis], axis) == size[axis] {
                true => Length::ZERO,
                false => (size[axis] - 1) * stride[axis] + span(axis) - image[2 + axis] - 2 * padding[axis],
            };
            let whole = extended(to, &x[0], [0, 1].map(lacking))?;
            let inputs = to.values([&whole].into_iter().chain(&x[1..]))?;
            let [rows, columns] = [0, 1].map(|axis| windows(four(&whole)[2 + axis], axis));
            let y = to.node_with("Conv", &inputs, &[&common[..], &[pads]].concat());
            cropped(&to.tensor(y, &[batch, filter[0], rows, columns])?, [0, 0], size)?
        }
        ConvRole::Transposed => {
            let full = [0, 1].map(|axis| (image[2 + axis] - 1) * stride[axis] + span(axis));
            let extra = |axis: usize| {
                ir::dim_of(size[axis] + 2 * padding[axis] - full[axis]).known().filter(|&n| n < stride[axis])
            };
            if let [Some(down), Some(across)] = [0, 1].map(extra) {
                let attributes = [&common[..], &[pads, ints("output_padding", &[down, across])]].concat();
                return Ok(vec![to.node_with("ConvTranspose", &to.values(x)?, &attributes)]);
            }
            let y = to.node_with("ConvTranspose", &to.values(&x[..2])?, &common);
            let y = to.tensor(y, &[batch, filter[1] * groups, full[0], full[1]])?;
            let y =
                cropped(&extended(to, &y, [0, 1].map(|axis| size[axis] + padding[axis] - full[axis]))?, padding, size)?;
            x.get(2).map_or(Ok(y.clone()), |bias| y.add(&bias.unsqueeze(1)?.unsqueeze(1)?))?
        }
        // The same convolution, with the batch as channels and the output's gradient as the filter.
        ConvRole::Weights | ConvRole::WeightsAndBias => {
            let grouped =
                reshaped(&x[0], &[batch, groups.into(), channels / groups, height, width])?.swap_axes(0, 2)?;
            let images = reshaped(&grouped, &[channels / groups, batch * groups, height, width])?;
            let geometry = Geometry { stride: dilation, dilation: stride, ..op.geometry };
            let forward = Convolution { role: ConvRole::Forward, geometry, ..*op };
            let weights = ir::apply(forward, &[&images, &x[1].swap_axes(0, 1)?])?.swap_axes(0, 1)?;
            return to.values([&weights, &x[1].sum(Some(&[0, 2, 3]), false)?]);
        }
    };
    to.values([&result])
}
