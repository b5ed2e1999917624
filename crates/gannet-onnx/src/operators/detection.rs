//! Regions and boxes.

use gannet_core::{Dtype, Result, Tensor};

use super::Operator::Plain;
use super::sample::{linear_taps, weighted_terms};
use super::{Table, cat, dims, product, repeated, reshaped, widened};
use crate::call::Call;
use crate::host;

pub(super) const OPERATORS: Table = &[
    ("RoiAlign", Plain(roi_align)),
    ("MaxRoiPool", Plain(max_roi_pool)),
    ("NonMaxSuppression", Plain(non_max_suppression)),
];

/// The rows of the second input, read on the host: the size of a region sets how it is sampled.
fn regions<const N: usize>(call: &Call) -> Result<Vec<[f32; N]>> {
    let [count, width] = dims(call.value(1)?.tensor()?)?;
    require!(width == N, Shape, "a region has {width} numbers, not {N}");
    let regions = call.read(1)?.as_chunks().0.to_vec();
    call.interpreter.iterate(count as u64)?;
    Ok(regions)
}

/// How one side of a region is sampled. Rounding decides how many samples there are and which lie outside the image,
/// so these are ONNX Runtime's steps in `f32`.
#[derive(Clone, Copy)]
struct Side {
    start: f32,
    /// The length of a bin.
    bin: f32,
    /// The samples in a bin.
    samples: usize,
}

impl Side {
    fn new(call: &Call, edges: [f32; 2], bins: usize) -> Result<Self> {
        let scale = call.float("spatial_scale", 1.0)? as f32;
        let ratio = call.int("sampling_ratio", 0)?;
        let is_centred = call.opset >= 16
            && call.choice("coordinate_transformation_mode", &["half_pixel", "output_half_pixel"])? == "half_pixel";
        let [start, end] = edges.map(|edge| edge * scale - if is_centred { 0.5 } else { 0.0 });
        let extent = if is_centred { end - start } else { (end - start).max(1.0) };
        let bin = extent / bins as f32;
        Ok(Self { start, bin, samples: if ratio > 0 { ratio as usize } else { bin.ceil() as usize } })
    }

    /// Where a sample lies on an axis of `len`. One that is too far outside gets a position that reads only zeros.
    fn position(self, sample: usize, len: usize) -> f32 {
        let within_bin = ((sample % self.samples) as f32 + 0.5) * self.bin / self.samples as f32;
        let position = self.start + (sample / self.samples) as f32 * self.bin + within_bin;
        if (-1.0..=len as f32).contains(&position) { position.min(len as f32 - 1.0).max(0.0) } else { -2.0 }
    }
}

fn roi_align(call: &Call) -> Result<Tensor> {
    let input = call.tensor(0)?;
    let regions = regions::<4>(call)?;
    let images = call.read::<i64>(2)?;
    require!(
        images.len() == regions.len(),
        Shape,
        "there are {} batch indices for {} regions",
        images.len(),
        regions.len()
    );
    let x = widened(&input)?;
    let [_, channels, height, width] = dims(&input)?;
    let bins = [call.count("output_height", Some(1))?, call.count("output_width", Some(1))?];
    let is_max = call.choice("mode", &["avg", "max"])? == "max";
    let mut parts = vec![repeated(0.0, &[0, channels, bins[0], bins[1]], &x)?];
    for ([left, top, right, bottom], image) in regions.into_iter().zip(images) {
        let sides = [Side::new(call, [top, bottom], bins[0])?, Side::new(call, [left, right], bins[1])?];
        let grid = [bins[0], sides[0].samples, bins[1], sides[1].samples];
        if grid.contains(&0) {
            parts.push(repeated(0.0, &[1, channels, bins[0], bins[1]], &x)?);
            continue;
        }
        let columns = product(&grid[2..]);
        let taps_along = |axis: usize, len: usize| {
            let position = |place: usize| sides[axis].position([place / columns, place % columns][axis], len);
            linear_taps(&host::like(&host::table(&[1, product(&grid)], position)?, &x)?)
        };
        let (mut total, taps): (Option<Tensor>, _) = (None, [taps_along(0, height)?, taps_along(1, width)?]);
        weighted_terms(&x.narrow(0, image as usize, 1)?, &taps, |term| {
            let combine = if is_max { Tensor::maximum } else { Tensor::add };
            total.as_ref().map_or(Ok(term.clone()), |total| combine(total, &term)).map(|both| total = Some(both))
        })?;
        let samples = reshaped(&total.expect("there are taps"), &[&[1, channels], &grid[..]].concat())?;
        parts.push(if is_max {
            samples.amax(5, false)?.amax(3, false)?
        } else {
            samples.mean(Some(&[3, 5]), false)?
        });
    }
    cat(&parts, 0)?.cast(input.dtype())
}

fn max_roi_pool(call: &Call) -> Result<Tensor> {
    let x = call.tensor(0)?;
    let bins = call.sizes("pooled_shape", 2, 1)?;
    let scale = call.float("spatial_scale", 1.0)? as f32;
    let mut parts = vec![repeated(0.0, &[0, dims::<4>(&x)?[1], bins[0], bins[1]], &x)?];
    for [image, left, top, right, bottom] in regions(call)? {
        let mut pooled = x.narrow(0, image as usize, 1)?;
        let mut is_empty = host::scalar(false)?;
        for (axis, bins, [start, end]) in [(2, bins[0], [top, bottom]), (3, bins[1], [left, right])] {
            call.interpreter.iterate(bins as u64)?;
            let [start, end] = [start, end].map(|edge| (edge * scale).round());
            let size = (end - start + 1.0).max(1.0) / bins as f32;
            let len = x.shape()[axis];
            let cells = |bin: usize| {
                let [low, high] = [(bin as f32 * size).floor(), ((bin + 1) as f32 * size).ceil()];
                ((start + low) as usize).min(len)..((start + high) as usize).min(len)
            };
            let largest = |bin| {
                pooled
                    .narrow(axis as isize, cells(bin).start.min(len.saturating_sub(1)), cells(bin).len().max(1))?
                    .amax(axis as isize, true)
            };
            pooled = cat(&(0..bins).map(largest).collect::<Result<Vec<_>>>()?, axis)?;
            is_empty = is_empty.or(&super::along(&host::table(&[bins], |bin| cells(bin).is_empty())?, axis, 4)?)?;
        }
        parts.push(pooled.mask_fill(&is_empty.to(x.device())?, 0.0)?);
    }
    cat(&parts, 0)
}

/// The intersection over the union of two boxes, each the low and high ends of two axes.
fn overlap(a: &[[f32; 2]; 2], b: &[[f32; 2]; 2]) -> f32 {
    let area = |sides: [[f32; 2]; 2]| sides.iter().map(|[low, high]| (high - low).max(0.0)).product::<f32>();
    let common = area([0, 1].map(|axis| [a[axis][0].max(b[axis][0]), a[axis][1].min(b[axis][1])]));
    if common > 0.0 { common / (area(*a) + area(*b) - common) } else { 0.0 }
}

fn non_max_suppression(call: &Call) -> Result<Tensor> {
    let (boxes, scores) = (call.tensor(0)?.detach(), call.tensor(1)?.detach());
    let [batch, classes, count] = dims(&scores)?;
    require!(
        boxes.shape() == [batch, count, 4],
        Shape,
        "boxes of {:?} do not fit scores of {:?}",
        boxes.shape(),
        scores.shape()
    );
    let most = super::nearest(call.read_one_or(2, 0i64)?).max(0) as usize;
    let limit = call.read_one_or(3, 0f32)?;
    let least_score = call.has(4).then(|| call.read_one::<f32>(4)).transpose()?;
    let is_centred = call.flag("center_point_box", false)?;
    let sides = |&[a, b, c, d]: &[f32; 4]| {
        if is_centred {
            [[a - c / 2.0, a + c / 2.0], [b - d / 2.0, b + d / 2.0]]
        } else {
            [[a.min(c), a.max(c)], [b.min(d), b.max(d)]]
        }
    };
    let boxes: Vec<_> = call.on_host(&boxes.cast(Dtype::F32)?)?.as_chunks().0.iter().map(sides).collect();
    let mut selected = Vec::new();
    for (row, scores) in call.on_host::<f32>(&scores)?.chunks(count.max(1)).enumerate() {
        let boxes = &boxes[row / classes * count..];
        let mut kept = Vec::<usize>::new();
        let is_candidate = |&each: &usize| least_score.is_none_or(|least| scores[each] > least);
        let mut candidates: Vec<_> = (0..count).filter(is_candidate).collect();
        candidates.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
        for candidate in candidates {
            if kept.len() < most && kept.iter().all(|&other| overlap(&boxes[other], &boxes[candidate]) <= limit) {
                kept.push(candidate);
            }
        }
        selected.extend(kept.into_iter().flat_map(|each| [row / classes, row % classes, each]));
    }
    host::table(&[selected.len() / 3, 3], |place| selected[place] as i64)?.to(call.device())
}
