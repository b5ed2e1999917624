//! Shapes, views, and cutting, joining and padding.

use gannet_core::ir::kernels::MAX_RANK;
use gannet_core::{Result, Tensor, broadcast_shapes};

use super::Operator::{Moves, Plain, Values};
use super::{IDENTITY, Table, axes_of, axis_of, cat, dims, expect_rank, lengths, nearest, product, reshaped, signed};
use crate::call::Call;
use crate::host;
use crate::program::{Value, missing};

pub(super) const OPERATORS: Table = &[
    ("Identity", IDENTITY),
    ("Shape", Plain(shape)),
    ("Size", Plain(|call| host::scalar(call.value(0)?.tensor()?.numel() as i64))),
    ("Reshape", Moves(reshape)),
    ("Flatten", Moves(flatten)),
    ("Squeeze", Moves(squeeze)),
    ("Unsqueeze", Moves(unsqueeze)),
    ("Transpose", Moves(transpose)),
    ("Expand", Moves(expand)),
    ("Tile", Moves(tile)),
    ("Concat", Moves(concat)),
    ("Split", Values(split)),
    ("Slice", Moves(slice)),
    ("Pad", Moves(pad)),
    ("CenterCropPad", Moves(center_crop_pad)),
    ("Trilu", Moves(triangle)),
    ("DepthToSpace", Moves(depth_to_space)),
    ("SpaceToDepth", Moves(space_to_depth)),
];

fn shape(call: &Call) -> Result<Tensor> {
    let shape = call.value(0)?.tensor()?.shape();
    let rank = shape.len() as i64;
    let place = |axis: i64| (if axis < 0 { axis + rank } else { axis }).clamp(0, rank) as usize;
    let part = shape.get(place(call.int("start", 0)?)..place(call.int("end", rank)?)).unwrap_or_default();
    host::table(&[part.len()], |axis| part[axis] as i64)
}

/// A list with one entry for each of some axes.
fn per_axis(call: &Call, index: usize, name: &str) -> Result<Option<Vec<i64>>> {
    let list = call.ints_from(index, name)?;
    let len = list.as_ref().map_or(0, Vec::len);
    require!(len <= MAX_RANK, Shape, "{name} has {len} entries, and a tensor has at most {MAX_RANK} axes");
    Ok(list)
}

fn required(call: &Call, index: usize, name: &str) -> Result<Vec<i64>> {
    per_axis(call, index, name)?.ok_or_else(|| missing(name))
}

fn reshape(call: &Call) -> Result<Tensor> {
    let x = call.tensor(0)?;
    let keeps_zero = call.flag("allowzero", false)?;
    let length = |(axis, len): (usize, i64)| match x.shape().get(axis) {
        Some(&own) if len == 0 && !keeps_zero => own as isize,
        _ => nearest(len),
    };
    x.reshape(&required(call, 1, "shape")?.into_iter().enumerate().map(length).collect::<Vec<_>>())
}

/// `x` as a matrix whose columns are its axes from `axis` on.
pub(super) fn as_matrix(x: &Tensor, axis: usize) -> Result<Tensor> {
    reshaped(x, &[product(&x.shape()[..axis]), product(&x.shape()[axis..])])
}

fn flatten(call: &Call) -> Result<Tensor> {
    let x = call.tensor(0)?;
    let axis = call.int("axis", 1)?;
    as_matrix(&x, axis_of(axis, x.rank() + usize::from(axis >= 0))?)
}

fn squeeze(call: &Call) -> Result<Tensor> {
    let x = call.tensor(0)?;
    let Some(axes) = per_axis(call, 1, "axes")? else { return x.squeeze(None) };
    let mut axes = axes_of(&axes, x.rank())?;
    axes.sort_unstable();
    axes.iter().rev().try_fold(x, |x, &axis| x.squeeze(axis as isize))
}

fn unsqueeze(call: &Call) -> Result<Tensor> {
    let x = call.tensor(0)?;
    let axes = required(call, 1, "axes")?;
    let mut axes = axes_of(&axes, x.rank() + axes.len())?;
    axes.sort_unstable();
    axes.iter().try_fold(x, |x, &axis| x.unsqueeze(axis as isize))
}

fn transpose(call: &Call) -> Result<Tensor> {
    let x = call.tensor(0)?;
    let order =
        call.ints("perm")?.map_or_else(|| Ok((0..x.rank()).rev().collect()), |order| axes_of(order, x.rank()))?;
    x.permute(&signed(&order))
}

fn expand(call: &Call) -> Result<Tensor> {
    let x = call.tensor(0)?;
    x.broadcast_to(&broadcast_shapes(x.shape(), &lengths(&required(call, 1, "shape")?)?)?)
}

fn tile(call: &Call) -> Result<Tensor> {
    let x = call.tensor(0)?;
    let repeats = lengths(&required(call, 1, "repeats")?)?;
    require!(repeats.len() == x.rank(), Shape, "{repeats:?} is not one count for each axis of {:?}", x.shape());
    x.tile(&repeats)
}

fn concat(call: &Call) -> Result<Tensor> {
    let mut parts = call.tensors()?;
    // PyTorch exports an empty cache as a tensor of shape [0], whatever the rank of the others.
    if parts.iter().any(|part| part.rank() > 1) {
        parts.retain(|part| part.shape() != [0]);
    }
    cat(&parts, axis_of(call.int("axis", 1)?, parts[0].rank())?)
}

fn split(call: &Call) -> Result<Vec<Value>> {
    let x = call.tensor(0)?;
    let axis = axis_of(call.int("axis", 0)?, x.rank())?;
    let len = x.shape()[axis];
    let count = call.outputs.len();
    let sizes = match call.ints_from(1, "split")?.filter(|sizes| !sizes.is_empty()) {
        Some(sizes) => lengths(&sizes)?,
        None => {
            (0..count).map(|part| len.div_ceil(count).min(len.saturating_sub(part * len.div_ceil(count)))).collect()
        }
    };
    require!(sizes.len() == count, Shape, "there are {} sizes for {count} outputs", sizes.len());
    Ok(x.split(axis as isize, &sizes)?.into_iter().map(|part| call.values[0].lend_kind(part)).collect())
}

fn slice(call: &Call) -> Result<Tensor> {
    let x = call.tensor(0)?;
    let starts = required(call, 1, "starts")?;
    let ends = required(call, 2, "ends")?;
    let axes = per_axis(call, 3, "axes")?.unwrap_or_else(|| (0..starts.len() as i64).collect());
    let steps = per_axis(call, 4, "steps")?.unwrap_or_else(|| vec![1; starts.len()]);
    let agree = [&ends, &axes, &steps].iter().all(|list| list.len() == starts.len());
    require!(agree, Shape, "starts {starts:?}, ends {ends:?}, axes {axes:?} and steps {steps:?} differ in length");
    let mut ranges = vec![(None, None, None); x.rank()];
    for (entry, axis) in axes_of(&axes, x.rank())?.into_iter().enumerate() {
        // Unlike Python, a backward slice that starts before the axis takes its first element.
        let start = starts[entry].max(-(x.shape()[axis] as i64));
        ranges[axis] = (Some(nearest(start)), Some(nearest(ends[entry])), Some(nearest(steps[entry])));
    }
    x.slice(&ranges)
}

/// `x` with `before` and `after` more elements on `axis`, or fewer where they are negative.
fn padded(x: &Tensor, axis: usize, [before, after]: [i64; 2], mode: &str, fill: &Tensor) -> Result<Tensor> {
    // A cut that is longer than the axis goes on into the padding of the other end.
    let [lost_before, lost_after] = [after, before].map(|other| other.saturating_add(x.shape()[axis] as i64).min(0));
    let [before, after] =
        [(before - lost_after).saturating_add(lost_before), (after - lost_before).saturating_add(lost_after)];
    let [cut_before, cut_after] = [before, after].map(|width| nearest(width).min(0).unsigned_abs());
    let len = x.shape()[axis].checked_sub(cut_before.saturating_add(cut_after));
    let len = len.ok_or_else(|| fault!(Shape, "pads of {before} and {after} cut too much from {:?}", x.shape()))?;
    let x = x.narrow(axis as isize, cut_before, len)?;
    let [before, after] = [before, after].map(|width| nearest(width).max(0) as usize);
    if before == 0 && after == 0 {
        return Ok(x);
    }
    if mode == "constant" {
        let margin = |width| fill.broadcast_to(&[&x.shape()[..axis], &[width], &x.shape()[axis + 1..]].concat());
        return cat(&[margin(before)?, x.clone(), margin(after)?], axis);
    }
    require!(len > 0, Shape, "axis {axis} of {:?} is empty, so it has no edge", x.shape());
    let last = len as i64 - 1;
    let source = |place: usize| match (mode, place as i64 - before as i64) {
        ("edge", position) => position.clamp(0, last),
        ("wrap", position) => position.rem_euclid(last + 1),
        (_, position) => last - (position.rem_euclid(last.saturating_mul(2).max(1)) - last).abs(),
    };
    let sources = host::table(&[len.saturating_add(before).saturating_add(after)], source)?;
    x.index_select(axis as isize, &sources.to(x.device())?)
}

/// [`padded`] with a constant `value`.
pub(super) fn padded_with(x: &Tensor, axis: usize, widths: [i64; 2], value: f64) -> Result<Tensor> {
    if widths == [0; 2] { Ok(x.clone()) } else { padded(x, axis, widths, "constant", &host::number(value, x)?) }
}

fn pad(call: &Call) -> Result<Tensor> {
    let x = call.tensor(0)?;
    let mode = call.choice("mode", &["constant", "reflect", "edge", "wrap"])?;
    let pads = call.ints_from(1, "pads")?.ok_or_else(|| missing("pads"))?;
    let axes =
        per_axis(call, 3, "axes")?.map_or_else(|| Ok((0..x.rank()).collect()), |axes| axes_of(&axes, x.rank()))?;
    require!(pads.len() == 2 * axes.len(), Shape, "there are {} pads for {} axes", pads.len(), axes.len());
    let fill = match call.optional(2)?.filter(|fill| fill.numel() > 0) {
        Some(fill) => fill.reshape(&[])?,
        None => host::number(call.float("value", 0.0)?, &x)?,
    };
    let widths = |entry: usize| [pads[entry], pads[entry + axes.len()]];
    axes.iter().enumerate().try_fold(x, |x, (entry, &axis)| padded(&x, axis, widths(entry), mode, &fill))
}

fn center_crop_pad(call: &Call) -> Result<Tensor> {
    let x = call.tensor(0)?;
    let shape = lengths(&required(call, 1, "shape")?)?;
    let axes = call.ints("axes")?.map_or_else(|| Ok((0..x.rank()).collect()), |axes| axes_of(axes, x.rank()))?;
    require!(axes.len() == shape.len(), Shape, "{shape:?} is not one length for each of the axes {axes:?}");
    axes.into_iter().zip(shape).try_fold(x, |x, (axis, len)| {
        let growth = len as i64 - x.shape()[axis] as i64;
        padded_with(&x, axis, [growth / 2, growth - growth / 2], 0.0)
    })
}

fn triangle(call: &Call) -> Result<Tensor> {
    let x = call.tensor(0)?;
    let diagonal = nearest(call.read_one_or(1, 0i64)?);
    expect_rank(&x, 2)?;
    if call.flag("upper", true)? { x.triu(diagonal) } else { x.tril(diagonal) }
}

fn depth_to_space(call: &Call) -> Result<Tensor> {
    let x = call.tensor(0)?;
    let block = call.count("blocksize", None)?;
    let [batch, depth, height, width] = dims(&x)?;
    let channels = depth / (block * block);
    let blocks = match call.choice("mode", &["DCR", "CRD"])? {
        "DCR" => reshaped(&x, &[batch, block, block, channels, height, width])?.permute(&[0, 3, 4, 1, 5, 2])?,
        _ => reshaped(&x, &[batch, channels, block, block, height, width])?.permute(&[0, 1, 4, 2, 5, 3])?,
    };
    reshaped(&blocks, &[batch, channels, product(&[height, block]), product(&[width, block])])
}

fn space_to_depth(call: &Call) -> Result<Tensor> {
    let x = call.tensor(0)?;
    let block = call.count("blocksize", None)?;
    let [batch, channels, height, width] = dims(&x)?;
    let order = if call.choice("mode", &["DCR", "CRD"])? == "DCR" { [0, 3, 5, 1, 2, 4] } else { [0, 1, 3, 5, 2, 4] };
    let blocks = reshaped(&x, &[batch, channels, height / block, block, width / block, block])?.permute(&order)?;
    reshaped(&blocks, &[batch, product(&[channels, block, block]), height / block, width / block])
}
