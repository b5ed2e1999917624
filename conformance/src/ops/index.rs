//! Reading and writing at positions that a tensor holds.

use gannet::{Aggregate, Dtype, Result, Tensor};

use crate::array::Array;
use crate::{Call, Record};

/// The indices of each element of `shape`, in row-major order.
pub(super) fn points(shape: &[usize]) -> impl Iterator<Item = Vec<usize>> {
    let step = |axis: usize| shape[axis + 1..].iter().product::<usize>();
    (0..shape.iter().product())
        .map(move |flat: usize| (0..shape.len()).map(|axis| flat / step(axis) % shape[axis]).collect())
}

/// The row-major position of `point` in `shape`.
pub(super) fn flat(shape: &[usize], point: &[usize]) -> usize {
    shape.iter().zip(point).fold(0, |flat, (len, index)| flat * len + index)
}

/// The position in the first tensor of each element of `shape`, given an index per element or else per slice.
fn places(call: &Call, shape: &[usize], per_element: bool) -> Result<Vec<usize>> {
    let (whole, index) = (call.x(0)?.shape(), Array::of(call.x(1)?)?.values);
    let axis = call.get::<Option<isize>>("axis")?.unwrap_or(0).rem_euclid(whole.len() as isize) as usize;
    let place = |(at, mut point): (usize, Vec<usize>)| {
        point[axis] = index[if per_element { at } else { point[axis] }].whole().rem_euclid(whole[axis] as i64) as usize;
        flat(whole, &point)
    };
    Ok(points(shape).enumerate().map(place).collect())
}

fn read(call: &Call, shape: &[usize], per_element: bool) -> Result<Tensor> {
    let values = Array::of(call.x(0)?)?.floats();
    Tensor::from_vec(shape, places(call, shape, per_element)?.into_iter().map(|place| values[place]).collect())
}

/// The first tensor's shape, with `len` on `axis`.
fn resized(call: &Call, len: usize) -> Result<Vec<usize>> {
    let mut shape = call.x(0)?.shape().to_vec();
    let axis = call.get::<isize>("axis")?.rem_euclid(shape.len() as isize);
    shape[axis as usize] = len;
    Ok(shape)
}

fn written(call: &Call, per_element: bool, update: fn(f64, f64) -> f64) -> Result<Tensor> {
    let (mut values, source) = (Array::of(call.x(0)?)?.floats(), Array::of(call.x(2)?)?);
    for (place, new) in places(call, &source.shape, per_element)?.into_iter().zip(source.floats()) {
        values[place] = update(values[place], new);
    }
    Tensor::from_vec(call.x(0)?.shape(), values)
}

fn embedding(record: Record) -> Record {
    let record = record.small("[5,3] i64[2,4]@0..5 | [3,9] i32[5]@0..3 | [4,2] i64[]@0..4");
    record.large("[65,131] i64[13,61]@0..65").exact().same_as(|c| {
        let (index, width) = (c.x(1)?, c.x(0)?.shape()[1]);
        let rows = read(c, &[index.numel(), width], false)?.to_vec::<f64>()?;
        Tensor::from_vec([index.shape(), &[width]].concat(), rows)
    })
}

fn per_element(record: Record) -> Record {
    record
        .small("[3,4] i64[3,5]@-4..4 [3,5] axis=1 | [3,4] i32[4,2]@0..3 [4,2] axis=0 | [3] i64[4]@0..3 [4] axis=-1")
        .large("[393,130] i64[391,257]@-130..130 [391,257] | [97,257] i64[393,257]@0..97 [393,257] axis=0")
        .large("[3,1001,5] i64[3,7001,5]@0..1001 [3,7001,5] | [5003] i64[100003]@0..5003 [100003] axis=0")
}

fn per_slice(record: Record) -> Record {
    record
        .small("[2,3,2] i64[4]@-3..3 [2,4,2] axis=1 | [3,9] i32[4]@0..3 [4,9] axis=0")
        .large("[3,65,131] i64[257]@-65..65 [3,257,131] | [393,130] i64[257]@0..130 [393,257]")
        .large("[40,1100] i64[91]@0..40 [91,1100] axis=0 | [3,17] i64[6001]@0..3 [6001,17] axis=0")
}

fn aggregate(call: &Call) -> Result<Aggregate> {
    use Aggregate::{Max, Mean, Min, Prod, Sum};
    call.choice("reduce", [("sum", Sum), ("mean", Mean), ("prod", Prod), ("amax", Max), ("amin", Min)])
}

/// The call's `reduce` of each group.
fn aggregated(call: &Call, shape: &[usize], groups: Vec<Vec<f64>>) -> Result<Tensor> {
    let how = aggregate(call)?;
    let combine = |group: Vec<f64>| match how {
        Aggregate::Sum => group.iter().sum(),
        Aggregate::Mean => group.iter().sum::<f64>() / group.len().max(1) as f64,
        Aggregate::Prod => group.iter().product(),
        Aggregate::Max => group.into_iter().fold(f64::NEG_INFINITY, f64::max),
        _ => group.into_iter().fold(f64::INFINITY, f64::min),
    };
    Tensor::from_vec(shape, groups.into_iter().map(combine).collect())
}

fn scattered(call: &Call) -> Result<Tensor> {
    let (initial, source) = (Array::of(call.x(0)?)?, Array::of(call.x(2)?)?);
    let mut groups: Vec<_> = initial.floats().into_iter().map(|value| vec![value]).collect();
    for (place, value) in places(call, &source.shape, true)?.into_iter().zip(source.floats()) {
        groups[place].push(value);
    }
    aggregated(call, &initial.shape, groups)
}

fn segmented(call: &Call) -> Result<Tensor> {
    let source = Array::of(call.x(0)?)?;
    let segments = Array::of(call.x(1)?)?.values;
    let count = call.get::<usize>("count")?;
    let width = source.shape[1..].iter().product::<usize>();
    let mut groups = vec![Vec::new(); count * width];
    for (at, value) in source.floats().into_iter().enumerate() {
        groups[segments[at / width].whole() as usize * width + at % width].push(value);
    }
    aggregated(call, &[&[count], &source.shape[1..]].concat(), groups)
}

/// Indexing the first two axes, as a lookup in a table with a row for each pair.
fn indexed_by_two(call: &Call) -> Result<Tensor> {
    let x = call.x(0)?;
    let shape = call.x(0)?.shape();
    let (rows, columns) = (Tensor::scalar(shape[0] as i64)?, Tensor::scalar(shape[1] as i64)?);
    let row = call.x(1)?.rem(&rows)?;
    let column = call.x(2)?.cast(Dtype::I64)?.rem(&columns)?;
    let flat = row.mul(&columns)?.add(&column)?;
    let table = x.reshape(&[(shape[0] * shape[1]) as isize, -1])?;
    table.embedding(&flat)?.reshape_to(&[flat.shape(), &shape[2..]].concat())
}

pub(super) fn records() -> Vec<Record> {
    vec![
        embedding(op!(embedding(#1))),
        embedding(op!(embedding_fused(#1))),
        op!(gather(axis, #1))
            .small("[3,4] i64[2,5]@-4..4 axis=1 | [2,3,2] i32[4,3,2]@0..2 axis=0")
            .large("[393,130] i64[391,257]@-130..130 | [97,257] i64[393,257]@0..97 axis=0")
            .same_as(|c| read(c, c.x(1)?.shape(), true))
            .exact(),
        op!(take(axis, #1))
            .small("[3,4] i64[3]@-4..4 axis=1 | [2,3,4] i32[2,4]@0..3")
            .large("[131,3,257] i64[131,257]@0..3")
            .same_as(|c| read(c, &resized(c, 1)?, true)?.squeeze(c.get::<isize>("axis")?))
            .exact(),
        op!(index_select(axis, #1))
            .small("[2,3,2] i64[4]@-3..3 axis=1 | [3,9] i32[4]@0..3 axis=0")
            .large("[3,65,131] i64[257]@-65..65 | [393,130] i64[257]@0..130 | [9,33,35] i64[91]@0..9 axis=0")
            .same_as(|c| read(c, &resized(c, c.x(1)?.numel())?, false))
            .exact(),
        per_element(op!(scatter(axis, #1, #2))).same_as(|c| written(c, true, |_, new| new)).exact(),
        per_element(op!(scatter_add(axis, #1, #2))).same_as(|c| written(c, true, |old, new| old + new)),
        per_slice(op!(index_copy(axis, #1, #2))).same_as(|c| written(c, false, |_, new| new)).exact(),
        per_slice(op!(index_add(axis, #1, #2))).same_as(|c| written(c, false, |old, new| old + new)),
        Record::new("scatter_reduce", |c| c.x(0)?.scatter_reduce(c.get("axis")?, c.x(1)?, c.x(2)?, aggregate(c)?))
            .small("[3,4] i64[3,5]@-4..4 [3,5] axis=1 reduce=amax | [3,4] i32[4,2]@0..3 [4,2] axis=0 reduce=amin")
            .small("[3] i64[5]@0..3 [5] axis=0 reduce=prod | [3] i64[5]@0..3 [5] axis=0 reduce=mean")
            .large(
                "[393,130] i64[391,257]@-130..130 [391,257] | [97,257] i64[393,257]@0..97 [393,257] axis=0 reduce=amin",
            )
            .large("[9001] i64[9001]@0..9001 [9001] axis=0 reduce=prod")
            .same_as(scattered),
        Record::new("segment_reduce", |c| c.x(0)?.segment_reduce(c.x(1)?, c.get("count")?, aggregate(c)?))
            .small("[7,2] i64[7]@0..3! count=3 reduce=amax | [5] i32[5]@0..4 count=4 reduce=mean")
            .small("[5] i64[5]@0..3 reduce=prod")
            .large("[3301,17] i64[3301]@0..35 count=35")
            .same_as(segmented),
        op!(bincount(len))
            .small("i64[3,5]@0..4 len=5")
            .large("i32[100003]@0..257 len=257")
            .same_as(|c| c.x(0)?.flatten()?.one_hot(c.get("len")?)?.sum(Some(&[0]), false)),
        Record::new("index", |c| c.x(0)?.index(&[c.x(1)?, c.x(2)?]))
            .small("[3,4,2] i64[5,1]@-3..3 i32[2]@0..4 | [3,4] i64[]@0..3 i64[5]@-4..4")
            .large("[67,35,9] i64[131,1]@0..67 i64[57]@0..35")
            .same_as(indexed_by_two)
            .exact(),
        op!(one_hot(depth)).small("i64[2,3]@0..4 depth=4 | i32[]@0..4").large("i64[393]@0..257 depth=257").same_as(
            |c| {
                c.x(0)?
                    .unsqueeze(-1)?
                    .eq(&Tensor::arange(0.0, c.get("depth")?, 1.0, c.x(0)?.dtype())?)?
                    .cast(Dtype::F32)
            },
        ),
        op!(nonzero).small("bool[2,3,4] | bool[5] | bool[]").large("bool[3,131,257]").data_dependent().same_as(|c| {
            let mask = Array::of(c.x(0)?)?;
            let hits = points(&mask.shape).zip(mask.floats()).filter(|hit| hit.1 != 0.0);
            let rows: Vec<_> = hits.map(|hit| hit.0).collect();
            Tensor::from_vec([rows.len(), mask.shape.len()], rows.concat().into_iter().map(|at| at as i64).collect())
        }),
        op!(masked_select(#1))
            .small("[2,3,4] bool[2,3,4] | [3,1] bool[2,1,4]")
            .large("[3,131,257] bool[131,257]")
            .same_as(|c| {
                let both = |which: usize| crate::reference::each(c, &|x| x[which])?.to_vec::<f64>();
                let kept: Vec<_> = both(0)?.into_iter().zip(both(1)?).filter(|x| x.1 != 0.0).map(|x| x.0).collect();
                Tensor::from_vec([kept.len()], kept)
            })
            .data_dependent()
            .exact(),
    ]
}
