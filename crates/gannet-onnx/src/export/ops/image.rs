//! Convolutions, pooling and resizing, with their derivatives.

use gannet_core::ir;
use gannet_core::ir::kernels::conv::Geometry;
use gannet_core::ir::kernels::window::{Sampling, Slide};
use gannet_core::ops::{ConvRole, Convolution, MaxPool, PadMode, PoolRole, Resample, View};
use gannet_core::{Dtype, Result, Tensor};

use super::shape::scatter;
use crate::export::draft::{Value, int, ints, text};
use crate::export::recorder::Recorder;
use crate::host;
use crate::proto::AttributeProto;

fn four(x: &Tensor) -> [usize; 4] {
    std::array::from_fn(|axis| x.shape()[axis])
}

fn reshaped(x: &Tensor, shape: &[usize]) -> Result<Tensor> {
    ir::apply(View::Reshape(shape.into()), &[x])
}

/// The padding after an axis of `len` that gives `count` windows or more: that before it, if that gives just so many.
fn padding_after(Slide { size, stride, padding }: Slide, len: usize, count: usize) -> usize {
    let needed = (count.saturating_sub(1) * stride + size).saturating_sub(len + padding);
    if (needed..needed + stride).contains(&padding) { padding } else { needed }
}

/// The attributes of `slides` over the images of `x` that give at least `size` windows, and how many they give.
fn windows(slides: [Slide; 2], x: &Tensor, size: [usize; 2]) -> ([AttributeProto; 2], [usize; 2]) {
    let after = [0, 1].map(|axis| padding_after(slides[axis], x.shape()[2 + axis], size[axis]));
    let count = |axis: usize| {
        let Slide { size, stride, padding } = slides[axis];
        (x.shape()[2 + axis] + padding + after[axis] - size) / stride + 1
    };
    let pads = [slides[0].padding, slides[1].padding, after[0], after[1]];
    ([ints("strides", &slides.map(|slide| slide.stride)), ints("pads", &pads)], [0, 1].map(count))
}

/// The `size` pixels from `start` on.
fn cropped(x: &Tensor, start: [usize; 2], size: [usize; 2]) -> Result<Tensor> {
    x.narrow(2, start[0], size[0])?.narrow(3, start[1], size[1])
}

pub(super) fn convolution(to: &Recorder, op: &Convolution, x: &[Tensor]) -> Result<Vec<Value>> {
    let Geometry { stride, padding, dilation, groups } = op.geometry;
    let ([batch, channels, height, width], filter, size) = (four(&x[0]), four(&x[1]), op.size);
    let span = |axis: usize| filter[2 + axis].saturating_sub(1) * dilation[axis] + 1;
    let common = [ints("dilations", &dilation), int("group", groups as i64)];
    let result = match op.role {
        ConvRole::Forward => {
            let slides = [0, 1].map(|axis| Slide { size: span(axis), stride: stride[axis], padding: padding[axis] });
            let (windows, [rows, columns]) = windows(slides, &x[0], size);
            let y = to.node_with("Conv", &to.values(x)?, &[common, windows].concat());
            cropped(&to.tensor(y, &[batch, filter[0], rows, columns])?, [0, 0], size)?
        }
        ConvRole::Transposed => {
            let full = [0, 1].map(|axis| x[0].shape()[2 + axis].saturating_sub(1) * stride[axis] + span(axis));
            let extra =
                |axis: usize| (size[axis] + 2 * padding[axis]).checked_sub(full[axis]).filter(|&n| n < stride[axis]);
            let mut attributes = [&common[..], &[ints("strides", &stride)]].concat();
            if let [Some(down), Some(across)] = [0, 1].map(extra) {
                attributes
                    .extend([ints("pads", &[padding, padding].concat()), ints("output_padding", &[down, across])]);
                return Ok(vec![to.node_with("ConvTranspose", &to.values(x)?, &attributes)]);
            }
            let y = to.node_with("ConvTranspose", &to.values(&x[..2])?, &attributes);
            let y = to.tensor(y, &[batch, filter[1] * groups, full[0], full[1]])?;
            let [down, across] = [0, 1].map(|axis| [0, (padding[axis] + size[axis]).saturating_sub(full[axis])]);
            let y = cropped(&y.pad(&[[0, 0], [0, 0], down, across], PadMode::Constant(0.0))?, padding, size)?;
            x.get(2).map_or(Ok(y.clone()), |bias| y.add(&reshaped(bias, &[bias.numel(), 1, 1])?))?
        }
        // The same convolution, with the batch as channels and the output's gradient as the filter.
        ConvRole::Weights | ConvRole::WeightsAndBias => {
            let grouped = reshaped(&x[0], &[batch, groups, channels / groups, height, width])?.swap_axes(0, 2)?;
            let images = reshaped(&grouped, &[channels / groups, groups * batch, height, width])?;
            let geometry = Geometry { stride: dilation, dilation: stride, ..op.geometry };
            let forward = Convolution { role: ConvRole::Forward, geometry, ..*op };
            let weights = ir::apply(forward, &[&images, &x[1].swap_axes(0, 1)?])?.swap_axes(0, 1)?;
            return to.values([&weights, &x[1].sum(Some(&[0, 2, 3]), false)?]);
        }
    };
    to.values([&result])
}

/// In a draft, positions count the pixels of an image, where gannet's own count the cells of a window.
pub(super) fn max_pool(to: &Recorder, op: &MaxPool, x: &[Tensor]) -> Result<Vec<Value>> {
    let [batch, channels, height, width] = four(&x[0]);
    if op.role == PoolRole::Choose {
        let kernel = [ints("kernel_shape", &op.slides.map(|slide| slide.size))];
        let attributes = [&windows(op.slides, &x[0], op.size).0[..], &kernel].concat();
        let pooled = to.node_with("MaxPool", &to.values(x)?, &attributes);
        let positions = [to.second(Dtype::I64), to.number((height * width) as f64, Dtype::I64)];
        return Ok(vec![pooled, to.node("Mod", &positions)]);
    }
    let image = if op.role == PoolRole::Unpool { op.size } else { [height, width] };
    let [.., rows, columns] = four(&x[1]);
    let positions = match ir::symbol(&x[1]) {
        Some(_) => to.tensor(to.value(&x[1])?, x[1].shape())?,
        None => {
            let pixels =
                host::table(&image, |pixel| pixel as f64)?.broadcast_to(&[batch, channels, image[0], image[1]])?;
            let pick = MaxPool { role: PoolRole::Pick, size: [rows, columns], ..*op };
            ir::apply(pick, &[&pixels, &x[1]])?.cast(Dtype::I64)?
        }
    };
    let positions = reshaped(&positions, &[batch, channels, rows * columns])?;
    let values = reshaped(&x[0], &[batch, channels, height * width])?;
    let flat = match op.role {
        PoolRole::Unpool => {
            let zeros = host::number(0.0, &x[0])?.broadcast_to(&[batch, channels, image[0] * image[1]])?;
            scatter(to, 2, true, [&zeros, &positions, &values])?
        }
        _ => to.value(&values.gather(2, &positions)?)?,
    };
    Ok(vec![to.reshape(flat, &[batch, channels, op.size[0], op.size[1]])])
}

pub(super) fn resample(to: &Recorder, op: &Resample, x: &Tensor) -> Result<Value> {
    let ([batch, channels, height, width], [rows, columns]) = (four(x), op.size);
    let average = |slides: [Slide; 2], counts_padding: bool| {
        let [down, across] = slides.map(|slide| slide.padding);
        let overhangs = windows(slides, x, op.size).0[1] != ints("pads", &[down, across, down, across]);
        let attributes = [
            ints("kernel_shape", &slides.map(|slide| slide.size)),
            ints("strides", &slides.map(|slide| slide.stride)),
            ints("pads", &[down, across, down, across]),
            int("count_include_pad", counts_padding.into()),
        ];
        // Runtimes differ on the windows of `ceil_mode`.
        (!overhangs).then(|| Ok(to.node_with("AveragePool", &[to.value(x)?], &attributes)))
    };
    let resize = |mode: &str, coordinates: &str| {
        let attributes =
            [text("mode", mode), text("coordinate_transformation_mode", coordinates), text("nearest_mode", "floor")];
        let sizes = to.sizes(&[batch, channels, rows, columns]);
        Some(to.value(x).map(|x| to.node_with("Resize", &[x, to.absent(), to.absent(), sizes], &attributes)))
    };
    let block = |len: usize, count: usize| Slide { size: len / count, stride: len / count, padding: 0 };
    let standard = match op.samplings {
        _ if op.transposed => None,
        [Sampling::Mean { slide: down, counts_padding }, Sampling::Mean { slide: across, counts_padding: also }] => {
            average([down, across], counts_padding).filter(|_| counts_padding == also)
        }
        [Sampling::Area, Sampling::Area] if op.size == [1, 1] => {
            Some(to.value(x).map(|x| to.node("GlobalAveragePool", &[x])))
        }
        [Sampling::Area, Sampling::Area] if height % rows == 0 && width % columns == 0 => {
            average([block(height, rows), block(width, columns)], false)
        }
        // At other ratios a runtime's rounding may choose the neighbour.
        [Sampling::Nearest, Sampling::Nearest] if rows % height == 0 && columns % width == 0 => {
            resize("nearest", "asymmetric")
        }
        [down @ Sampling::Linear { align_corners }, across] if down == across && rows > 1 && columns > 1 => {
            resize("linear", if align_corners { "align_corners" } else { "half_pixel" })
        }
        _ => None,
    };
    standard.unwrap_or_else(|| to.value(&by_taps(op, 1, &by_taps(op, 0, x)?)?))
}

/// The resampling along one axis of the images, as a weighted sum of the inputs that each output looks up.
fn by_taps(op: &Resample, along: usize, x: &Tensor) -> Result<Tensor> {
    let (axis, inputs, outputs) = (2 + along, x.shape()[2 + along], op.size[along]);
    // What the op does to each input alone gives its weights.
    let alone = Resample { samplings: [Sampling::Nearest, op.samplings[along]], size: [1, outputs], ..*op };
    let units = host::table(&[inputs, 1, 1, inputs], |place| f64::from(place / inputs == place % inputs))?;
    let matrix = ir::apply(alone, &[&units])?.to_vec::<f64>()?;
    let taps_of = |output: usize| {
        let all = (0..inputs).map(|input| (input, matrix[input * outputs + output]));
        all.filter(|tap| tap.1 != 0.0).collect::<Vec<_>>()
    };
    let taps: Vec<_> = (0..outputs).map(taps_of).collect();
    let most = taps.iter().map(Vec::len).fold(1, usize::max);
    // Spare taps look up a zero after the inputs, as a weight of zero would not hide an infinity.
    let tap = |place: usize| taps[place / most].get(place % most).copied().unwrap_or((inputs, 0.0));
    let widths: Vec<_> = (0..4).map(|other| [0, usize::from(other == axis)]).collect();
    let index = host::table(&[outputs * most], |place| tap(place).0 as i64)?;
    let found = x.pad(&widths, PadMode::Constant(0.0))?.index_select(axis as isize, &index)?;
    let mut shape = x.shape().to_vec();
    shape.splice(axis..=axis, [outputs, most]);
    let weights = host::table(&[outputs, most, 1][..3 - along], |place| tap(place).1)?.cast(x.dtype())?;
    reshaped(&found, &shape)?.mul(&weights)?.sum(Some(&[axis as isize + 1]), false)
}
