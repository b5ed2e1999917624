//! Reading and writing at positions that tensors hold.

use gannet_core::ops::Aggregate;
use gannet_core::{Dtype, Element, Result, Tensor};

use super::Operator::{Computes, Moves, Plain, Values};
use super::shape::as_matrix;
use super::{
    Table, along, axis_of, expect_rank, length, moved, nearest, product, repeated, reshaped, unflattened, widened,
};
use crate::call::Call;
use crate::host::{self, number, positions};
use crate::program::Value;

pub(super) const OPERATORS: Table = &[
    ("Gather", Moves(gather)),
    ("GatherElements", Moves(|call| call.tensor(0)?.gather(nearest(call.int("axis", 0)?), &call.tensor(1)?))),
    ("GatherND", Moves(gather_nd)),
    ("Scatter", Moves(scatter_elements)),
    ("ScatterElements", Computes(scatter_elements)),
    ("ScatterND", Computes(scatter_nd)),
    ("TensorScatter", Moves(tensor_scatter)),
    ("ReverseSequence", Moves(reverse_sequence)),
    ("OneHot", Values(one_hot)),
    ("NonZero", Plain(|call| call.tensor(0)?.nonzero()?.t())),
    ("Compress", Moves(compress)),
    ("TopK", Values(top_k)),
    ("Unique", Values(unique)),
];

/// The slices of `axis` that `index` names, whose axes take its place.
pub(super) fn take_slices(x: &Tensor, axis: usize, index: &Tensor) -> Result<Tensor> {
    unflattened(&x.index_select(axis as isize, &index.flatten()?.to(x.device())?)?, axis, index.shape())
}

fn gather(call: &Call) -> Result<Tensor> {
    let x = call.tensor(0)?;
    let index = call.value(1)?.tensor()?;
    let axis = axis_of(call.int("axis", 0)?, x.rank())?;
    match host::known_number(index).filter(|_| !index.dtype().is_float()) {
        Some(position) => {
            unflattened(&x.select(axis as isize, position as isize)?.unsqueeze(axis as isize)?, axis, index.shape())
        }
        None => take_slices(&x, axis, index),
    }
}

/// For each tuple on the last axis of `index`, its place in the row-major order of the leading axes of `x`, of which
/// the first `batch` go with those of `index`. Also how many axes that covers.
fn flat_places(x: &Tensor, index: &Tensor, batch: usize) -> Result<(Tensor, usize)> {
    expect_rank(index, batch + 1)?;
    let tuples = &index.shape()[..index.rank() - 1];
    let depth = batch.saturating_add(index.shape()[index.rank() - 1]);
    let fits = depth <= x.rank() && x.shape()[..batch] == tuples[..batch];
    require!(fits, Shape, "indices of {:?} do not fit {:?}", index.shape(), x.shape());
    let mut places = host::scalar(0i64)?.to(x.device())?.broadcast_to(tuples)?;
    for (axis, &len) in x.shape()[..depth].iter().enumerate() {
        let all = positions(len, x)?;
        // Looking a position up checks it, and makes a negative one count from the end.
        let position = match axis.checked_sub(batch) {
            Some(entry) => take_slices(&all, 0, &index.select(-1, entry as isize)?)?,
            None => along(&all, axis, tuples.len())?,
        };
        places = places.mul_scalar(len as f64)?.add(&position)?;
    }
    Ok((places, depth))
}

fn gather_nd(call: &Call) -> Result<Tensor> {
    let x = call.tensor(0)?;
    let (places, depth) = flat_places(&x, &call.tensor(1)?, length(call.int("batch_dims", 0)?)?)?;
    reshaped(&take_slices(&as_matrix(&x, depth)?, 0, &places)?, &[places.shape(), &x.shape()[depth..]].concat())
}

fn reduction(call: &Call) -> Result<&'static str> {
    call.choice("reduction", &["none", "add", "mul", "max", "min", "mean"])
}

/// `x` with each of `updates` combined into the element of `axis` that `index`, of the same shape, names.
fn scatter(call: &Call, x: &Tensor, axis: isize, index: &Tensor, updates: &Tensor) -> Result<Tensor> {
    let reduction = reduction(call)?;
    if x.dtype() == Dtype::Bool && reduction != "none" {
        return scatter(call, &x.cast(Dtype::I64)?, axis, index, &updates.cast(Dtype::I64)?)?.cast(Dtype::Bool);
    }
    match reduction {
        "none" => x.scatter(axis, index, updates),
        "add" => x.scatter_add(axis, index, updates),
        "mean" => {
            let wide = if x.dtype().is_float() { widened(x)? } else { x.cast(Dtype::I64)? };
            let sums = wide.scatter_add(axis, index, &updates.cast(wide.dtype())?)?;
            let counts =
                repeated(1.0, x.shape(), &wide)?.scatter_add(axis, index, &repeated(1.0, index.shape(), &wide)?)?;
            (if x.dtype().is_float() { sums.div(&counts) } else { sums.floor_div(&counts) })?.cast(x.dtype())
        }
        "mul" => {
            let places = reshaped(&positions(x.numel(), x)?, x.shape())?.gather(axis, index)?;
            if x.dtype().is_float() {
                multiply_at::<f64>(call, [x, &places, updates], |a, b| a * b)
            } else {
                multiply_at(call, [x, &places, updates], i64::wrapping_mul)
            }
        }
        "max" => x.scatter_reduce(axis, index, updates, Aggregate::Max),
        _ => x.scatter_reduce(axis, index, updates, Aggregate::Min),
    }
}

fn multiply_at<E: Element>(call: &Call, [x, places, factors]: [&Tensor; 3], multiply: fn(E, E) -> E) -> Result<Tensor> {
    require!(places.shape() == factors.shape(), Shape, "the indices and the updates differ in shape");
    let mut elements = call.on_host::<E>(x)?;
    for (place, factor) in call.on_host::<i64>(places)?.into_iter().zip(call.on_host(factors)?) {
        elements[place as usize] = multiply(elements[place as usize], factor);
    }
    host::like(&host::table(x.shape(), |place| elements[place])?, x)
}

fn scatter_elements(call: &Call) -> Result<Tensor> {
    scatter(call, &call.tensor(0)?, nearest(call.int("axis", 0)?), &call.tensor(1)?, &call.tensor(2)?)
}

fn scatter_nd(call: &Call) -> Result<Tensor> {
    let (x, updates) = (call.tensor(0)?, call.tensor(2)?);
    let (places, depth) = flat_places(&x, &call.tensor(1)?, 0)?;
    let wanted = [places.shape(), &x.shape()[depth..]].concat();
    require!(updates.shape() == wanted, Shape, "the updates are {:?}, not {wanted:?}", updates.shape());
    let rows = as_matrix(&x, depth)?;
    let updates = as_matrix(&updates, places.rank())?;
    let places = places.flatten()?;
    let result = match reduction(call)? {
        "none" => rows.index_copy(0, &places, &updates)?,
        "add" if x.dtype() != Dtype::Bool => rows.index_add(0, &places, &updates)?,
        _ => scatter(call, &rows, 0, &places.unsqueeze(1)?.broadcast_to(updates.shape())?, &updates)?,
    };
    reshaped(&result, x.shape())
}

fn tensor_scatter(call: &Call) -> Result<Tensor> {
    let (cache, update) = (call.tensor(0)?, call.tensor(1)?);
    let rank = update.rank();
    let axis = axis_of(call.int("axis", -2)?, update.rank().min(cache.rank()))?;
    let mut index = along(&positions(update.shape()[axis], &cache)?, axis, rank)?;
    if let Some(starts) = call.optional(2)? {
        index = index.add(&along(&starts, 0, rank)?)?;
    }
    if call.choice("mode", &["linear", "circular"])? == "circular" {
        index = index.rem(&number(cache.shape()[axis] as f64, &index)?)?;
    }
    cache.scatter(axis as isize, &index.broadcast_to(update.shape())?, &update)
}

/// `x` with the first `lengths[i]` steps of each sequence `i` in reverse.
pub(super) fn reversed_within(x: &Tensor, time: usize, batch: usize, lengths: &Tensor) -> Result<Tensor> {
    let steps = along(&positions(x.shape()[time], x)?, time, x.rank())?;
    let lengths = along(&lengths.cast(Dtype::I64)?, batch, x.rank())?;
    let sources = steps.lt(&lengths)?.where_cond(&lengths.sub(&steps)?.add_scalar(-1.0)?, &steps)?;
    x.gather(time as isize, &sources.broadcast_to(x.shape())?)
}

fn reverse_sequence(call: &Call) -> Result<Tensor> {
    let x = call.tensor(0)?;
    let [time, batch] = [call.int("time_axis", 0)?, call.int("batch_axis", 1)?].map(|axis| axis_of(axis, x.rank()));
    reversed_within(&x, time?, batch?, &call.tensor(1)?)
}

fn one_hot(call: &Call) -> Result<Vec<Value>> {
    let index = call.tensor(0)?.cast(Dtype::I64)?;
    let depth = length(call.read_one(1)?)?;
    let values = call.tensor(2)?;
    let axis = axis_of(call.int("axis", -1)?, index.rank() + 1)?;
    let index = index.unsqueeze(axis as isize)?;
    let index = index.lt(&number(0.0, &index)?)?.where_cond(&index.add_scalar(depth as f64)?, &index)?;
    let is_hot = index.eq(&along(&positions(depth, &index)?, axis, index.rank())?)?;
    Ok(vec![call.values[2].lend_kind(is_hot.where_cond(&values.select(0, 1)?, &values.select(0, 0)?)?)])
}

/// The first input and the attribute `axis`; without that, all its elements along axis 0.
fn along_axis_or_flat(call: &Call) -> Result<(Tensor, usize)> {
    let x = call.tensor(0)?;
    match call.optional_int("axis")? {
        Some(axis) => Ok((x.clone(), axis_of(axis, x.rank())?)),
        None => Ok((x.flatten()?, 0)),
    }
}

fn compress(call: &Call) -> Result<Tensor> {
    let (x, axis) = along_axis_or_flat(call)?;
    take_slices(&x, axis, &call.value(1)?.tensor()?.flatten()?.nonzero()?.flatten()?)
}

fn top_k(call: &Call) -> Result<Vec<Value>> {
    let x = call.tensor(0)?;
    let count = length(if call.opset < 10 { call.int("k", -1)? } else { call.read_one(1)? })?;
    let axis = nearest(call.int("axis", -1)?);
    let (values, places) = if call.flag("largest", true)? {
        x.topk(axis, count)?
    } else {
        let (values, places) = x.sort(axis, false)?;
        (values.narrow(axis, 0, count)?, places.narrow(axis, 0, count)?)
    };
    Ok(vec![call.values[0].lend_kind(values), places.into()])
}

fn unique(call: &Call) -> Result<Vec<Value>> {
    let (x, axis) = along_axis_or_flat(call)?;
    let slices = moved(&x.detach(), axis, 0)?;
    let count = x.shape()[axis];
    let width = product(&slices.shape()[1..]);
    // As integers that order like the floats, with the zeros alike and NaN last.
    let key = |value: f64| match (value + 0.0).to_bits() as i64 {
        _ if value.is_nan() => i64::MAX,
        bits => bits ^ (bits >> 63 & i64::MAX),
    };
    let keys: Vec<i64> = if x.dtype().is_float() {
        call.on_host(&slices)?.into_iter().map(key).collect()
    } else {
        call.on_host(&slices)?
    };
    let slice = |place: i64| &keys[place as usize * width..][..width];
    let mut order: Vec<i64> = host::read(&positions(count, &slices)?)?;
    order.sort_by_key(|&place| slice(place));
    let mut groups: Vec<_> = order.chunk_by(|&a, &b| slice(a) == slice(b)).collect();
    if !call.flag("sorted", true)? {
        groups.sort_by_key(|group| group[0]);
    }
    let mut inverse = order.clone();
    for (number, group) in groups.iter().enumerate() {
        group.iter().for_each(|&place| inverse[place as usize] = number as i64);
    }
    let firsts = host::table(&[groups.len()], |number| groups[number][0])?.to(x.device())?;
    let counts = host::table(&[groups.len()], |number| groups[number].len() as i64)?.to(x.device())?;
    let values = call.values[0].lend_kind(take_slices(&x, axis, &firsts)?);
    Ok(vec![values, firsts.into(), host::list(&inverse)?.to(x.device())?.into(), counts.into()])
}
