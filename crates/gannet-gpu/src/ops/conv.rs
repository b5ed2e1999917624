//! Convolution as a matrix product for each group, whose factor of patches is gathered as it is loaded.
//!
//! Images are `[batch, channels, height, width]`, fastest with their channels last. Weights are
//! `[outputs, inputs / groups, height, width]`.

use gannet_kernels::Dtype;
use gannet_kernels::conv::Geometry;
use gannet_kernels::reduce::Fold;

use super::gemm::{Digit, Epilogue, Matrices, Multiplication, THIN, Window};
use super::{map, reduce};
use crate::{Array, Result, Script};

/// How to convolve.
#[derive(Clone, Copy)]
pub struct Options<'a> {
    /// How the filter moves.
    pub geometry: Geometry,
    /// A half float to which both factors may be rounded.
    pub halves: Option<Dtype>,
    /// What follows a convolution that gives images.
    pub epilogue: Option<&'a Epilogue<'a>>,
}

impl Options<'_> {
    /// The two factors, as half floats if a matrix unit can then multiply them. `weights` tell how wide a group is.
    fn factors(&self, script: &mut Script, weights: Array, [first, second]: [Array; 2]) -> Result<[Array; 2]> {
        let capabilities = script.capabilities();
        let [f16_matrices, _] = capabilities.cooperative;
        let has_unit = |dtype: Dtype| capabilities.tensor_cores || (dtype == Dtype::F16 && f16_matrices.is_some());
        let is_thin = weights.shape()[0] / self.geometry.groups <= THIN;
        match self.halves {
            Some(dtype) if has_unit(dtype) && !is_thin => {
                Ok([map::converted(script, first, dtype)?, map::converted(script, second, dtype)?])
            }
            _ => Ok([first, second]),
        }
    }
}

/// Evenly spaced positions along one side of an image or a filter.
#[derive(Clone, Copy)]
struct Steps {
    first: isize,
    step: isize,
    len: usize,
}

impl Steps {
    /// As a digit of `array`, down if `side` is 0 and else across.
    fn digit(self, array: Array, side: usize) -> Digit {
        let moves = [0, 1].map(|at| if at == side { self.step } else { 0 });
        Digit { len: self.len, stride: self.step.wrapping_mul(array.layout.strides()[2 + side]), moves }
    }
}

/// Steps down and across.
type Grid = [Steps; 2];

fn whole(array: Array) -> Grid {
    [2, 3].map(|axis| Steps { first: 0, step: 1, len: array.shape()[axis] })
}

fn position(array: Array, [down, across]: [isize; 2]) -> isize {
    let strides = array.layout.strides();
    down.wrapping_mul(strides[2]).wrapping_add(across.wrapping_mul(strides[3]))
}

fn plain(array: Array, axis: usize) -> Digit {
    Digit::plain((array.shape()[axis], array.layout.strides()[axis]))
}

/// The group, and the channel in it, along `axis`.
fn grouped(array: Array, axis: usize, groups: usize) -> [Digit; 2] {
    let len = array.shape()[axis] / groups;
    let stride = array.layout.strides()[axis];
    [(groups, stride.wrapping_mul(len as isize)), (len, stride)].map(Digit::plain)
}

/// For each group, a row for each of these `pixels` of each image and a column for each channel.
fn pixels(images: Array, pixels: Grid, groups: usize) -> Matrices {
    let [group, channel] = grouped(images, 1, groups);
    let rows = [plain(images, 0), pixels[0].digit(images, 0), pixels[1].digit(images, 1)];
    Matrices::new(images, position(images, pixels.map(|side| side.first)), [&[group], &rows, &[channel]], None)
}

/// For each group, a row for each of these `corners` in each image, and a column for each of `taps` in each channel.
fn patches(images: Array, corners: Grid, taps: Grid, groups: usize) -> Matrices {
    let [group, channel] = grouped(images, 1, groups);
    let rows = [plain(images, 0), corners[0].digit(images, 0), corners[1].digit(images, 1)];
    let columns = [taps[0].digit(images, 0), taps[1].digit(images, 1), channel];
    let origin = [0, 1].map(|side| corners[side].first + taps[side].first);
    let window = Window { origin, size: [images.shape()[2], images.shape()[3]] };
    Matrices::new(images, position(images, origin), [&[group], &rows, &columns], Some(window))
}

/// For each group, a row for each of `taps` in each input and a column for each output; or, if `reversed`, with
/// inputs and outputs exchanged.
fn filters(weights: Array, taps: Grid, groups: usize, reversed: bool) -> Matrices {
    let [group, output] = grouped(weights, 0, groups);
    let input = plain(weights, 1);
    let (summed, kept) = if reversed { (output, input) } else { (input, output) };
    let rows = [taps[0].digit(weights, 0), taps[1].digit(weights, 1), summed];
    Matrices::new(weights, position(weights, taps.map(|side| side.first)), [&[group], &rows, &[kept]], None)
}

/// `bias` in the shape of [`pixels`].
fn biases(bias: Option<Array>, pixels: &Matrices, groups: usize) -> Option<Matrices> {
    bias.map(|bias| {
        let [group, channel] = grouped(bias, 0, groups);
        Matrices::new(bias, 0, [&[group], &[Digit::plain((pixels.shape()[1], 0))], &[channel]], None)
    })
}

/// The patches of `x` that the pixels of `y` see.
fn patches_under(x: Array, weights: Array, y: Array, geometry: Geometry) -> Matrices {
    let Geometry { stride, padding, dilation, groups } = geometry;
    let corners =
        |side: usize| Steps { first: -(padding[side] as isize), step: stride[side] as isize, ..whole(y)[side] };
    let taps = |side: usize| Steps { step: dilation[side] as isize, ..whole(weights)[side] };
    patches(x, [0, 1].map(corners), [0, 1].map(taps), groups)
}

/// `y`, the convolution of `x` with `weights`, plus `bias`.
pub fn forward(
    script: &mut Script,
    x: Array,
    weights: Array,
    bias: Option<Array>,
    y: Array,
    options: Options,
) -> Result {
    let [x, weights] = options.factors(script, weights, [x, weights])?;
    let Options { geometry, epilogue, .. } = options;
    let left = patches_under(x, weights, y, geometry);
    let groups = geometry.groups;
    let right = filters(weights, whole(weights), groups, false);
    let out = pixels(y, whole(y), groups);
    Multiplication { left, right, bias: biases(bias, &out, groups), out, epilogue }.run(script)
}

/// The gradients of [`forward`]'s weights and bias, given that of its output as `y`.
pub fn weight_gradient(
    script: &mut Script,
    x: Array,
    y: Array,
    weights: Array,
    bias: Option<Array>,
    options: Options,
) -> Result {
    let [x, factor] = options.factors(script, weights, [x, y])?;
    let geometry = options.geometry;
    let left = patches_under(x, weights, y, geometry).transposed();
    let groups = geometry.groups;
    let right = pixels(factor, whole(y), groups);
    let out = filters(weights, whole(weights), groups, false);
    Multiplication { left, right, bias: None, out, epilogue: None }.run(script)?;
    bias.filter(|bias| bias.numel() > 0).map_or(Ok(()), |bias| reduce::reduce(script, Fold::Sum, y, 0b1101, bias))
}

/// Along one side, the pixels of `x` that leave one remainder by the stride, and the taps that reach them.
#[derive(Clone, Copy)]
struct Phase {
    pixels: Steps,
    taps: Steps,
    /// The pixel of `y` that the first of those taps brings to each of those pixels, and how the other taps move it.
    corners: Steps,
    reach: Steps,
}

fn phases(len: usize, taps: usize, geometry: Geometry, side: usize) -> Vec<Phase> {
    let [stride, padding, dilation] = [geometry.stride, geometry.padding, geometry.dilation].map(|x| x[side] as isize);
    // Taps this far apart reach the same remainder.
    let period = (1..taps).find(|&apart| apart as isize * dilation % stride == 0).unwrap_or(taps);
    let phase = |tap: usize| {
        let lead = tap as isize * dilation - padding;
        let first = lead.rem_euclid(stride);
        let count = (taps - tap).div_ceil(period);
        let len = len.saturating_sub(first as usize).div_ceil(stride as usize);
        Phase {
            pixels: Steps { first, step: stride, len },
            taps: Steps { first: tap as isize, step: period as isize, len: count },
            corners: Steps { first: -lead.div_euclid(stride), step: 1, len },
            reach: Steps { first: 0, step: -(period as isize * dilation / stride), len: count },
        }
    };
    (0..period).map(phase).filter(|phase| phase.pixels.len > 0).collect()
}

/// `x`, the transpose of [`forward`] applied to `y`, plus `bias`. Each remainder of a pixel by the stride is a
/// convolution of stride 1 with the taps that reach it, so no work is spent on the gaps.
pub fn transposed(
    script: &mut Script,
    y: Array,
    weights: Array,
    bias: Option<Array>,
    x: Array,
    options: Options,
) -> Result {
    let [y, weights] = options.factors(script, weights, [y, weights])?;
    let geometry = options.geometry;
    let [downs, acrosses] = [0, 1].map(|side| phases(x.shape()[2 + side], weights.shape()[2 + side], geometry, side));
    let reached = |phases: &[Phase]| phases.iter().map(|phase| phase.pixels.len).sum::<usize>();
    let reaches_all = [reached(&downs), reached(&acrosses)] == x.shape()[2..];
    let is_one_product = reaches_all && downs.len() * acrosses.len() == 1;
    let mut convolve = |phase: [Phase; 2]| {
        let groups = geometry.groups;
        let epilogue = options.epilogue.filter(|_| is_one_product);
        let left = patches(y, phase.map(|side| side.corners), phase.map(|side| side.reach), groups);
        let right = filters(weights, phase.map(|side| side.taps), groups, true);
        let out = pixels(x, phase.map(|side| side.pixels), groups);
        Multiplication { left, right, bias: biases(bias, &out, groups), out, epilogue }.run(script)
    };
    if !reaches_all {
        // Pixels that no tap reaches hold only the bias.
        let none = Steps { first: 0, step: 1, len: 0 };
        convolve(whole(x).map(|pixels| Phase { pixels, taps: none, corners: pixels, reach: none }))?;
    }
    for &down in &downs {
        for &across in &acrosses {
            convolve([down, across])?;
        }
    }
    match options.epilogue {
        Some(epilogue) if !is_one_product => epilogue.run(script),
        _ => Ok(()),
    }
}
