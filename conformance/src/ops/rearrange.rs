//! Copies that repeat, shift, pad or blank out elements.

use gannet::{PadMode, Result, Tensor};

use super::index::{flat, points};
use crate::array::Array;
use crate::{Call, Record, reference};

/// A tensor of `shape` whose elements come from the point of the first tensor that `from` gives, or are `filler`.
fn pulled(
    call: &Call,
    shape: &[usize],
    filler: f64,
    from: impl Fn(Vec<usize>) -> Option<Vec<usize>>,
) -> Result<Tensor> {
    let (own, values) = (call.x(0)?.shape(), Array::of(call.x(0)?)?.floats());
    let element = |point| from(point).map_or(filler, |point| values[flat(own, &point)]);
    Tensor::from_vec(shape, points(shape).map(element).collect())
}

fn pad_mode(call: &Call) -> Result<PadMode> {
    let constant = PadMode::Constant(call.get("value")?);
    call.choice(
        "mode",
        [
            ("constant", constant),
            ("reflect", PadMode::Reflect),
            ("replicate", PadMode::Replicate),
            ("circular", PadMode::Circular),
        ],
    )
}

fn padded(call: &Call) -> Result<Tensor> {
    let (own, widths, mode) = (call.x(0)?.shape(), call.list::<[usize; 2]>("widths")?, pad_mode(call)?);
    let shape: Vec<usize> = own.iter().zip(&widths).map(|(len, [before, after])| before + len + after).collect();
    let inside = |(axis, at): (usize, usize)| {
        let (at, last) = (at as isize - widths[axis][0] as isize, own[axis] as isize - 1);
        match mode {
            PadMode::Reflect => Some((last - (last - at.abs()).abs()) as usize),
            PadMode::Replicate => Some(at.clamp(0, last) as usize),
            PadMode::Circular => Some(at.rem_euclid(last + 1) as usize),
            _ => (0..=last).contains(&at).then_some(at as usize),
        }
    };
    pulled(call, &shape, call.get("value")?, |point| point.into_iter().enumerate().map(inside).collect())
}

fn tiled(call: &Call) -> Result<Tensor> {
    let (own, repeats) = (call.x(0)?.shape(), call.list::<usize>("repeats")?);
    let from_end = |list: &[usize], back: usize| list.iter().rev().nth(back).copied().unwrap_or(1);
    let backs = (0..own.len().max(repeats.len())).rev();
    let shape: Vec<usize> = backs.map(|back| from_end(own, back) * from_end(&repeats, back)).collect();
    pulled(call, &shape, 0.0, |point| {
        Some(point[shape.len() - own.len()..].iter().zip(own).map(|(at, len)| at % len).collect())
    })
}

fn unfolded(call: &Call) -> Result<Tensor> {
    let mut shape = call.x(0)?.shape().to_vec();
    let size = call.get::<usize>("size")?;
    let step = call.get::<usize>("step")?;
    let axis = call.get::<isize>("axis")?.rem_euclid(shape.len() as isize) as usize;
    shape[axis] = (shape[axis] - size) / step + 1;
    shape.push(size);
    pulled(call, &shape, 0.0, |mut point| {
        point[axis] = point[axis] * step + point.pop()?;
        Some(point)
    })
}

fn triangle(record: Record, keeps: fn(&isize, &isize) -> bool) -> Record {
    let record = record.small("[2,3,4] diagonal=0 | [4,3] diagonal=-1 | [3,4] diagonal=2 | [2,2] diagonal=-5");
    record.large("[3,131,257] diagonal=7").same_as(move |c| {
        let (diagonal, rank) = (c.get("diagonal")?, c.x(0)?.rank());
        let kept = |point: &Vec<usize>| keeps(&(point[rank - 1] as isize - point[rank - 2] as isize), &diagonal);
        pulled(c, c.x(0)?.shape(), 0.0, |point| Some(point).filter(kept))
    })
}

pub(super) fn records() -> Vec<Record> {
    let records = [
        op!(roll(axis, shift)).small("[2,5,2] shift=2 axis=1 | [2,3] shift=-7").large("[3,131,257]").same_as(|c| {
            let shift: isize = c.get("shift")?;
            let from = |at: usize, len: usize| (at as isize - shift).rem_euclid(len as isize) as usize;
            reference::lanes(c, &|x| (0..x.len()).map(|at| x[from(at, x.len())]).collect())
        }),
        op!(tile(&repeats))
            .small("[2,3] repeats=[2,3] | [2,3] repeats=[2] | [2] repeats=[2,1,2]")
            .large("[131,129] repeats=[3,2]")
            .same_as(tiled),
        op!(repeat_interleave(axis, repeats))
            .small("[2,3,2] repeats=3 axis=1 | [2,3]")
            .large("[131,257] | [131,257] axis=0")
            .lanes(|x| x.iter().flat_map(|&x| [x; 3]).collect()),
        Record::new("pad", |c| c.x(0)?.pad(&c.list("widths")?, pad_mode(c)?))
            .small("[3,4] widths=[[1,2],[3,0]] mode=constant value=1.0 | [3,4] value=0.0")
            .small("[3,4] mode=reflect | [3,4] mode=replicate | [3,4] mode=circular")
            .large("[393,257] | [393,257] mode=reflect | [393,257] mode=replicate")
            .same_as(padded),
        op!(unfold(axis, size, step))
            .small("[2,7,3] axis=1 size=3 step=2 | [3,4] axis=-1 size=4 step=9")
            .large("[3,131,257]")
            .same_as(unfolded),
        triangle(op!(tril(diagonal)), isize::le),
        triangle(op!(triu(diagonal)), isize::ge),
    ];
    records.map(Record::exact).into()
}
