//! Reductions and scans.

use std::cmp::Ordering;

use gannet::{Result, Tensor};

use crate::{Call, Record, reference};

/// The samples of a reduction over `axes`.
fn over_axes(record: Record) -> Record {
    record
        .small("[2,3,4] axes=[1] keepdims=false | [2,3,4] axes=[0,-1] keepdims=true | [3,5] axes=null")
        .large("[7,131,257] | [7,131,257] axes=[-1] | [7,131,257] axes=null")
}

/// The samples of an op along one `axis`: as rows, as wide and narrow columns, and as few long lanes.
fn along_axis(record: Record) -> Record {
    record
        .small("[2,3,4] axis=1 keepdims=false | [3,5] axis=-1 keepdims=true | [2,1] axis=1")
        .large("[3,131,257] | [393,257] axis=-1 | [2,17001,3] | [100003] axis=0")
}

fn variance(x: &[f64]) -> f64 {
    let mean = x.iter().sum::<f64>() / x.len() as f64;
    x.iter().map(|x| (x - mean).powi(2)).sum::<f64>() / x.len() as f64
}

fn norm(x: &[f64], p: f64) -> f64 {
    let sizes = x.iter().map(|x| x.abs());
    match p {
        0.0 => sizes.filter(|&size| size != 0.0).count() as f64,
        f64::INFINITY => sizes.fold(0.0, f64::max),
        f64::NEG_INFINITY => sizes.fold(f64::INFINITY, f64::min),
        _ => sizes.map(|size| size.powf(p)).sum::<f64>().powf(p.recip()),
    }
}

/// The positions in stable order, with NaN as largest.
fn order(x: &[f64], descending: bool) -> Vec<usize> {
    let compare = |a: f64, b: f64| a.partial_cmp(&b).unwrap_or_else(|| a.is_nan().cmp(&b.is_nan()));
    let mut order: Vec<usize> = (0..x.len()).collect();
    order.sort_by(|&a, &b| if descending { compare(x[b], x[a]) } else { compare(x[a], x[b]) });
    order
}

/// The position of the first NaN, or else of the first element that no other is `beyond`.
fn extreme(x: &[f64], beyond: Ordering) -> usize {
    let better = |best: usize, next: usize| if x[next].partial_cmp(&x[best]) == Some(beyond) { next } else { best };
    x.iter().position(|x| x.is_nan()).unwrap_or_else(|| (0..x.len()).fold(0, better))
}

fn sorted(call: &Call, descending: bool, count: usize) -> Result<(Tensor, Tensor)> {
    let each = |pick: fn(&[f64], usize) -> f64| {
        reference::lanes(call, &|x| order(x, descending).into_iter().take(count).map(|at| pick(x, at)).collect())
    };
    Ok((each(|x, at| x[at])?, each(|_, at| at as f64)?))
}

fn running(x: &[f64], first: f64, step: fn(f64, f64) -> f64) -> Vec<f64> {
    let mut state = first;
    x.iter()
        .map(|&x| {
            state = step(state, x);
            state
        })
        .collect()
}

fn quantile(x: &[f64], q: f64) -> f64 {
    let order = order(x, false);
    let place = q * (x.len() - 1) as f64;
    let [low, high] = [place.floor(), place.ceil()].map(|at| x[order[at as usize]]);
    low + (high - low) * place.fract()
}

fn searched(call: &Call) -> Result<Tensor> {
    let sorted = call.x(0)?.sort(-1, false)?.0.unsqueeze(-2)?;
    let values = call.x(1)?.unsqueeze(-1)?;
    let is_before = if call.get("right")? { sorted.le(&values)? } else { sorted.lt(&values)? };
    is_before.sum(Some(&[-1]), false)
}

fn distinct(call: &Call) -> Result<(Tensor, Tensor, Tensor)> {
    let x = call.x(0)?.to_vec::<f64>()?;
    let sorted: Vec<f64> = order(&x, false).into_iter().map(|at| x[at]).collect();
    let (values, counts): (Vec<f64>, Vec<i64>) = sorted.chunk_by(f64::eq).map(|run| (run[0], run.len() as i64)).unzip();
    let inverse = x.iter().map(|x| values.partition_point(|value| value < x) as i64).collect();
    let len = [values.len()];
    Ok((Tensor::from_vec(len, values)?, Tensor::from_vec(call.x(0)?.shape(), inverse)?, Tensor::from_vec(len, counts)?))
}

pub(super) fn records() -> Vec<Record> {
    vec![
        over_axes(op!(sum(axes, keepdims))).folds(|x| x.iter().sum()),
        over_axes(op!(mean(axes, keepdims))).folds(|x| x.iter().sum::<f64>() / x.len() as f64),
        op!(prod(axes, keepdims))
            .small("[2,3,4] axes=[1] keepdims=false | [2,3,2] axes=[0,-1] keepdims=true | [2,3] axes=null")
            .large("[7,131,257]@0.9..1.1 | [7,131,257]@0.9..1.1 axes=[-1] | [7,131,257]@0.9..1.1 axes=[0]")
            .folds(|x| x.iter().product()),
        over_axes(op!(variance(axes, keepdims))).large("[7,131,257] axes=[0,2] | [33335,3] axes=[0]").folds(variance),
        over_axes(op!(stddev(axes, keepdims))).folds(|x| variance(x).sqrt()),
        op!(norm(axes, keepdims, p))
            .small("[2,3,4] axes=[1] keepdims=false p=2.0 | [2,3,4] axes=[0,-1] keepdims=true p=1.0")
            .small("[3,5] axes=null p=3.0 | [3,5] p=inf | [3,5] p=-inf | [3,5]@0.5..2 p=-1.5")
            .large("[7,131,257] | [7,131,257] axes=[-1] p=1.0 | [7,131,257] axes=null p=2.5 | [7,131,257] p=inf")
            .same_as(|c| {
                let p = c.get("p")?;
                reference::folds(c, &|x| norm(x, p))
            }),
        op!(any(axes, keepdims))
            .small("bool[4,2,3] axes=[1] keepdims=false | bool[2,3] axes=null keepdims=true")
            .large("bool[131,3,257] | bool[33335,3]")
            .folds(|x| x.iter().any(|&x| x != 0.0).into()),
        op!(all(axes, keepdims))
            .small("bool[4,2,3] axes=[1] keepdims=false | bool[2,3] axes=null keepdims=true")
            .large("bool[131,3,257] | bool[33335,3]")
            .folds(|x| x.iter().all(|&x| x != 0.0).into()),
        along_axis(op!(amax(axis, keepdims))).folds(|x| x[extreme(x, Ordering::Greater)]).exact(),
        along_axis(op!(amin(axis, keepdims))).folds(|x| x[extreme(x, Ordering::Less)]).exact(),
        along_axis(op!(argmax(axis, keepdims))).folds(|x| extreme(x, Ordering::Greater) as f64),
        along_axis(op!(argmin(axis, keepdims))).folds(|x| extreme(x, Ordering::Less) as f64),
        along_axis(op!(logsumexp(axis, keepdims))).folds(|x| x.iter().map(|x| x.exp()).sum::<f64>().ln()),
        along_axis(op!(cumsum(axis))).lanes(|x| running(x, 0.0, |sum, x| sum + x)),
        op!(cumprod(axis))
            .small("[2,3,4] axis=1 | [3,5] axis=-1 | [2,1]")
            .large("[3,131,257]@0.9..1.1 | [393,257]@0.9..1.1 | [1101,31,3]@0.9..1.1")
            .lanes(|x| running(x, 1.0, |product, x| product * x)),
        along_axis(op!(logcumsumexp(axis)))
            .lanes(|x| running(x, 0.0, |sum, x| sum + x.exp()).into_iter().map(f64::ln).collect()),
        op!(max_all).small("[2,3,4] | []").large("[7,131,257]").same_as(|c| c.x(0)?.flatten()?.amax(0, false)).exact(),
        op!(min_all).small("[2,3,4] | []").large("[7,131,257]").same_as(|c| c.x(0)?.flatten()?.amin(0, false)).exact(),
        along_axis(op!(cummax(axis))).lanes(|x| running(x, f64::NEG_INFINITY, f64::max)).exact(),
        along_axis(op!(cummin(axis))).lanes(|x| running(x, f64::INFINITY, f64::min)).exact(),
        along_axis(op!(median(axis, keepdims))).folds(|x| quantile(x, 0.5)),
        Record::new("quantile", |c| c.x(0)?.quantile(c.get("axis")?, c.get("q")?, c.flag("keepdims")?))
            .small("[2,5,3] axis=1 q=0.3 keepdims=false | [3,4] axis=-1 q=1.0 keepdims=true")
            .large("[3,131,257]")
            .same_as(|c| {
                let q = c.get("q")?;
                reference::folds(c, &|x| quantile(x, q))
            }),
        Record::new("searchsorted", |c| c.x(0)?.sort(-1, false)?.0.searchsorted(c.x(1)?, c.get("right")?))
            .covers(&["sort"])
            .small("[7] [5] right=false | [3,4] [3,5] right=true")
            .large("[131,67] [131,257]")
            .same_as(searched),
        op!(unique).small("[3,5] | []").large("[131,257]").same_as(distinct).data_dependent().exact(),
        op!(sort(axis, descending))
            .small("[2,4,3] axis=1 descending=false | [3,5] axis=-1 descending=true")
            .large("[3,131,257] | [100003] axis=0 descending=true")
            .same_as(|c| sorted(c, c.get("descending")?, usize::MAX))
            .exact(),
        op!(topk(axis, k))
            .small("[2,4,3] k=2 axis=1 | [3,5] k=5 axis=-1")
            .large("[3,131,257] | [3,33335] k=70 | [100003] k=60001 axis=0")
            .same_as(|c| sorted(c, true, c.get("k")?))
            .exact(),
    ]
}
