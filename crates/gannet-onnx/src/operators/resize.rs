//! Resizing, one axis at a time, by tables of positions and weights.

use gannet_core::ops::Interpolation;
use gannet_core::{Dtype, Result, Tensor};

use super::Operator::Moves;
use super::index::take_slices;
use super::{Table, along, axes_of, lengths, reshaped, widened};
use crate::call::Call;
use crate::host;

pub(super) const OPERATORS: Table = &[("Resize", Moves(resize)), ("Upsample", Moves(resize))];

const TRANSFORMATIONS: &[&str] = &[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
];

/// How one axis is resized.
struct Stretch {
    axis: usize,
    from: usize,
    to: usize,
    scale: f64,
    /// The part of the input that is cropped, as fractions.
    region: [f64; 2],
    transformation: &'static str,
}

impl Stretch {
    /// Where output `place` lies in the input.
    fn source(&self, place: usize) -> f64 {
        let place = place as f64;
        let last = self.from as f64 - 1.0;
        let [start, end] = self.region;
        let centred = (place + 0.5) / self.scale - 0.5;
        match self.transformation {
            "align_corners" | "pytorch_half_pixel" if self.to == 1 => 0.0,
            "tf_crop_and_resize" if self.to == 1 => (start + end) * last / 2.0,
            "align_corners" | "tf_crop_and_resize" => {
                start * last + place * (end - start) * last / (self.to - 1) as f64
            }
            "half_pixel_symmetric" => centred + (self.from as f64 - self.to as f64 / self.scale) / 2.0,
            "tf_half_pixel_for_nn" => centred + 0.5,
            "asymmetric" => place / self.scale,
            _ => centred,
        }
    }

    /// [`Self::source`] where it is rounded or compared. The scale is an `f32`, so 1/3 is a little more than a third,
    /// and exact arithmetic would put 3 just short of itself. These are ONNX Runtime's steps, with their rounding.
    fn source_in_f32(&self, place: usize) -> f64 {
        let place = place as f32;
        let from = self.from as f32;
        let to = self.to as f32;
        let scale = self.scale as f32;
        let [start, end] = self.region.map(|fraction| fraction as f32);
        let last = from - 1.0;
        f64::from(match self.transformation {
            "align_corners" | "pytorch_half_pixel" if self.to == 1 => 0.0,
            "tf_crop_and_resize" if self.to == 1 => (start + end) * last / 2.0,
            "align_corners" | "tf_crop_and_resize" => start * last + place * (end - start) * last / (to - 1.0),
            "half_pixel_symmetric" => {
                let offset = from / 2.0 * (1.0 - to / (scale * from));
                (f64::from(offset) + (f64::from(place) + 0.5) / f64::from(scale) - 0.5) as f32
            }
            "tf_half_pixel_for_nn" => (place + 0.5) / scale,
            "asymmetric" => place / scale,
            _ => (place + 0.5) / scale - 0.5,
        })
    }

    fn clamped(&self, position: f64) -> i64 {
        (position as i64).clamp(0, self.from as i64 - 1)
    }

    fn is_identity(&self) -> bool {
        self.from == self.to && self.scale == 1.0 && self.region == [0.0, 1.0]
    }
}

/// Keys' cubic kernel with the parameter `a`, at a distance of `d`.
fn cubic(d: f64, a: f64) -> f64 {
    match d {
        ..=1.0 => ((a + 2.0) * d - (a + 3.0)) * d * d + 1.0,
        ..2.0 => a * (((d - 5.0) * d + 8.0) * d - 4.0),
        _ => 0.0,
    }
}

fn stretches(call: &Call, x: &Tensor) -> Result<Vec<Stretch>> {
    let is_old = call.opset < 11;
    let axes = call.ints("axes")?.map_or_else(|| Ok((0..x.rank()).collect()), |axes| axes_of(axes, x.rank()))?;
    let froms: Vec<_> = axes.iter().map(|&axis| x.shape()[axis] as f64).collect();
    let (scales, sizes): (Vec<f64>, _) = match call.read_optional(3)?.filter(|sizes| !sizes.is_empty()) {
        Some(sizes) => {
            let sizes = lengths(&sizes)?;
            let scales = sizes.iter().zip(&froms).map(|(&to, from)| to as f64 / from.max(1.0));
            match call.choice("keep_aspect_ratio_policy", &["stretch", "not_larger", "not_smaller"])? {
                "stretch" => (scales.collect(), sizes),
                policy => {
                    let scale = scales.reduce(if policy == "not_larger" { f64::min } else { f64::max }).unwrap_or(1.0);
                    let size = |&from: &f64| (scale as f32 * from as f32).round() as usize;
                    (vec![scale; sizes.len()], froms.iter().map(size).collect())
                }
            }
        }
        None => {
            let listed = call.floats("scales")?.map(|scales| scales.iter().copied().map(f64::from).collect());
            let scales = listed.map_or_else(|| call.read(if is_old { 1 } else { 2 }), Ok)?;
            require!(
                scales.iter().all(|&scale: &f64| scale > 0.0 && scale.is_finite()),
                Domain,
                "a scale is not positive"
            );
            // In `f32`, like the scales, so that 0.6 of 5 is 3.
            let sizes = scales.iter().zip(&froms).map(|(&scale, &from)| (scale as f32 * from as f32) as usize);
            let sizes = sizes
                .zip(&scales)
                .zip(&froms)
                .map(|((to, &scale), &from)| if scale.fract() == 0.0 { (from * scale) as usize } else { to });
            (scales.clone(), sizes.collect())
        }
    };
    require!(
        scales.len() == axes.len() && sizes.len() == axes.len(),
        Shape,
        "there is not one scale or size for each axis"
    );
    let transformation =
        if is_old { "asymmetric" } else { call.choice("coordinate_transformation_mode", TRANSFORMATIONS)? };
    let region = (transformation == "tf_crop_and_resize").then(|| call.read::<f64>(1)).transpose()?;
    require!(
        region.as_ref().is_none_or(|region| region.len() == 2 * axes.len()),
        Shape,
        "roi is not two numbers for each axis"
    );
    let stretch = |(entry, &axis): (usize, &usize)| {
        let region = region.as_ref().map_or([0.0, 1.0], |region| [region[entry], region[entry + axes.len()]]);
        Stretch { axis, from: x.shape()[axis], to: sizes[entry], scale: scales[entry], region, transformation }
    };
    // ONNX Runtime and PyTorch both leave the input as it is if no scale is enough to change a length.
    if region.is_none() && axes.iter().zip(&sizes).all(|(&axis, &to)| x.shape()[axis] == to) {
        return Ok(Vec::new());
    }
    Ok(axes.iter().enumerate().map(stretch).filter(|stretch| !stretch.is_identity()).collect())
}

/// A position this near to the middle between two inputs counts as a tie, as in ONNX Runtime.
const TIE: f64 = 1e-6;

/// The longest axis whose positions `f32` tells apart from the middles between them.
const LONGEST_IN_F32: usize = 1 << 23;

/// The input that each output copies.
fn nearest_sources(call: &Call, stretch: &Stretch) -> Result<impl Fn(usize) -> i64> {
    let round: fn(f64) -> f64 =
        match call.choice("nearest_mode", &["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])? {
            _ if call.opset < 11 && stretch.scale < 1.0 => f64::ceil,
            _ if call.opset < 11 => f64::floor,
            "round_prefer_floor" => |source| (source - 0.5 - TIE).ceil(),
            "round_prefer_ceil" => |source| (source + 0.5 + TIE).floor(),
            "floor" => f64::floor,
            _ => f64::ceil,
        };
    let source = if stretch.from.max(stretch.to) <= LONGEST_IN_F32 { Stretch::source_in_f32 } else { Stretch::source };
    Ok(move |place| stretch.clamped(round(source(stretch, place))))
}

fn interpolated(call: &Call, x: &Tensor, stretch: &Stretch, is_cubic: bool) -> Result<Tensor> {
    let a = call.float("cubic_coeff_a", -0.75)?;
    let excludes = call.flag("exclude_outside", false)?;
    let squeeze = if call.flag("antialias", false)? && stretch.to > 0 { stretch.scale.min(1.0) } else { 1.0 };
    let reach = (if is_cubic { 2.0 } else { 1.0 } / squeeze).ceil();
    let taps = (2.0 * reach) as usize;
    let position = |place: usize| stretch.source(place / taps).floor() - reach + 1.0 + (place % taps) as f64;
    let weight = |place: usize| match ((position(place) - stretch.source(place / taps)) * squeeze).abs() {
        _ if excludes && !(0.0..stretch.from as f64).contains(&position(place)) => 0.0,
        distance if is_cubic => cubic(distance, a),
        distance => (1.0 - distance).max(0.0),
    };
    let sources = host::table(&[stretch.to, taps], |place| stretch.clamped(position(place)))?;
    let weights = host::table(&[stretch.to, taps], weight)?;
    let weights = host::like(&weights.div(&weights.sum(Some(&[1]), true)?)?, x)?;
    let weights = reshaped(&weights, &[&[stretch.to, taps][..], &vec![1; x.rank() - stretch.axis - 1]].concat())?;
    take_slices(x, stretch.axis, &sources)?.mul(&weights)?.sum(Some(&[stretch.axis as isize + 1]), false)
}

/// Whether the kernel for images samples this axis as the node does.
fn suits_kernel(call: &Call, stretch: &Stretch, mode: &str) -> Result<bool> {
    let Stretch { axis, from, to, scale, transformation, .. } = *stretch;
    if axis < 2 || !(2..=LONGEST_IN_F32).contains(&to) || transformation == "tf_crop_and_resize" {
        return Ok(false);
    }
    if mode == "nearest" {
        let source = nearest_sources(call, stretch)?;
        return Ok((0..to).all(|place| source(place) as u128 == place as u128 * from as u128 / to as u128));
    }
    Ok(mode == "linear"
        && matches!(transformation, "half_pixel" | "pytorch_half_pixel" | "align_corners")
        && (scale * from as f64 - to as f64).abs() < 1e-9
        && (to >= from || !call.flag("antialias", false)?))
}

/// The result of the kernel for images, if that samples as the node does.
fn as_images(call: &Call, x: &Tensor, stretches: &[Stretch], mode: &str) -> Result<Option<Tensor>> {
    let (Some(first), &[_, _, height, width]) = (stretches.first(), x.shape()) else { return Ok(None) };
    if x.numel() == 0 || !x.dtype().is_float() {
        return Ok(None);
    }
    let mut size = [height, width];
    for stretch in stretches {
        if !suits_kernel(call, stretch, mode)? {
            return Ok(None);
        }
        size[stretch.axis - 2] = stretch.to;
    }
    if mode == "nearest" {
        return x.interpolate(size, Interpolation::Nearest, false).map(Some);
    }
    x.interpolate(size, Interpolation::Bilinear, first.transformation == "align_corners").map(Some)
}

fn resize(call: &Call) -> Result<Tensor> {
    let input = call.tensor(0)?;
    let mode = call.choice("mode", &["nearest", "linear", "cubic"])?;
    let stretches = stretches(call, &input)?;
    if let Some(resized) = as_images(call, &input, &stretches, mode)? {
        return Ok(resized);
    }
    let rounds = mode != "nearest" && !input.dtype().is_float();
    let mut x = if rounds { input.cast(Dtype::F64)? } else { widened(&input)? };
    for stretch in &stretches {
        require!(stretch.from > 0, Shape, "axis {} of {:?} is empty", stretch.axis, input.shape());
        x = match mode {
            "nearest" => take_slices(&x, stretch.axis, &host::table(&[stretch.to], nearest_sources(call, stretch)?)?)?,
            _ => interpolated(call, &x, stretch, mode == "cubic")?,
        };
    }
    for stretch in stretches.iter().filter(|stretch| stretch.transformation == "tf_crop_and_resize") {
        let inside = 0.0..=stretch.from as f64 - 1.0;
        let outside = host::table(&[stretch.to], |place| !inside.contains(&stretch.source_in_f32(place)))?;
        x = x.mask_fill(
            &along(&outside.to(x.device())?, stretch.axis, x.rank())?,
            call.float("extrapolation_value", 0.0)?,
        )?;
    }
    let (least, greatest) = call.kind_at(0)?.range().unwrap_or((f64::NEG_INFINITY, f64::INFINITY));
    (if rounds { x.round()?.clamp(least, greatest)? } else { x }).cast(input.dtype())
}
