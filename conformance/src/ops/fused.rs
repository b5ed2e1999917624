//! Softmax, normalisations, attention and recurrences.

use gannet::{AttentionOptions, Dtype, Generator, Result, RopeOptions, Tensor};

use crate::{Call, Record};

pub(super) fn log_softmax(lane: &[f64]) -> Vec<f64> {
    let largest = lane.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let total: f64 = lane.iter().map(|x| (x - largest).exp()).sum();
    lane.iter().map(|x| x - largest - total.ln()).collect()
}

/// `x` over its root mean square along the last axis.
fn unit_rows(x: &Tensor, eps: f64) -> Result<Tensor> {
    x.div(&x.square()?.mean(Some(&[-1]), true)?.add_scalar(eps)?.sqrt()?)
}

fn standard_rows(x: &Tensor, eps: f64) -> Result<Tensor> {
    unit_rows(&x.sub(&x.mean(Some(&[-1]), true)?)?, eps)
}

/// `x` times the call's tensor 1 plus its tensor 2, where given.
fn affine(c: &Call, x: Tensor) -> Result<Tensor> {
    let scaled = c.optional(1).into_iter().try_fold(x, |x, gain| x.mul(gain))?;
    c.optional(2).into_iter().try_fold(scaled, |x, bias| x.add(bias))
}

fn layer_norm(c: &Call) -> Result<Tensor> {
    affine(c, standard_rows(c.x(0)?, c.get("eps")?)?)
}

fn group_norm(c: &Call) -> Result<Tensor> {
    let x = c.x(0)?;
    let shape: Vec<_> = x.shape().iter().map(|&len| len as isize).collect();
    let normal = standard_rows(&x.reshape(&[shape[0], c.get("groups")?, -1])?, c.get("eps")?)?.reshape(&shape)?;
    affine(c, normal.swap_axes(1, -1)?)?.swap_axes(1, -1)
}

fn attention_options(c: &Call) -> Result<AttentionOptions> {
    let options = AttentionOptions::default().causal(c.get("causal")?).scale(c.get::<Option<f64>>("scale")?);
    Ok(options.window(c.get::<Option<usize>>("window")?))
}

fn attention(c: &Call) -> Result<Tensor> {
    let (q, k, v) = (c.x(0)?, c.x(1)?, c.x(2)?);
    let (group, queries, keys) = (q.shape()[1] / k.shape()[1], q.shape()[2], k.shape()[2]);
    let scale = c.get::<Option<f64>>("scale")?.unwrap_or(1.0 / (q.shape()[3].max(1) as f64).sqrt());
    let mut weights = q.matmul(&k.repeat_interleave(1, group)?.t()?)?.mul_scalar(scale)?.exp()?;
    if let Some(mask) = c.optional(3) {
        weights = weights.mul(&if mask.dtype() == Dtype::Bool { mask.cast(Dtype::F64)? } else { mask.exp()? })?;
    }
    if c.get("causal")? {
        weights = weights.tril(keys as isize - queries as isize)?;
    }
    if let Some(window) = c.get::<Option<usize>>("window")? {
        let own = keys as isize - queries as isize;
        let reach = window as isize - 1;
        weights = weights.tril(own + reach)?.triu(own - reach)?;
    }
    let totals = weights.sum(Some(&[-1]), true)?.clamp(1e-300, f64::INFINITY)?;
    weights.div(&totals)?.matmul(&v.repeat_interleave(1, group)?)
}

fn rope_options(c: &Call) -> Result<RopeOptions> {
    Ok(RopeOptions::default().base(c.get("base")?).offset(c.get("offset")?).interleaved(c.get("interleaved")?))
}

fn rope(c: &Call) -> Result<Tensor> {
    let (x, options) = (c.x(0)?, rope_options(c)?);
    let (length, width, mut values) = (x.shape()[x.rank() - 2], x.shape()[x.rank() - 1], x.to_vec::<f64>()?);
    let shifts = c.optional(1).map_or(Ok(vec![0.0]), |shifts| shifts.cast(Dtype::F64)?.to_vec::<f64>())?;
    let rows_per_shift = values.len() / width / shifts.len();
    for (number, row) in values.chunks_mut(width).enumerate() {
        let first = options.offset as f64 + shifts[number / rows_per_shift];
        for pair in 0..width / 2 {
            let (i, j) = if options.interleaved { (2 * pair, 2 * pair + 1) } else { (pair, pair + width / 2) };
            let angle = (first + (number % length) as f64) * options.base.powf(-2.0 * pair as f64 / width as f64);
            let (sin, cos) = angle.sin_cos();
            (row[i], row[j]) = (row[i] * cos - row[j] * sin, row[i] * sin + row[j] * cos);
        }
    }
    Tensor::from_vec(x.shape(), values)
}

fn gated_scan(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    let (time, width, gates, mut states) = (a.shape()[1], a.shape()[2], a.to_vec::<f64>()?, b.to_vec::<f64>()?);
    for at in (0..states.len()).filter(|at| at / width % time > 0) {
        states[at] += gates[at] * states[at - width];
    }
    Tensor::from_vec(a.shape(), states)
}

fn fused_block(c: &Call) -> Result<Tensor> {
    let (x, wa, eps) = (c.x(0)?, c.x(1)?, c.get::<f32>("eps")?.into());
    let n = unit_rows(x, eps)?.mul(c.x(6)?)?;
    let gates = n.matmul(&wa.narrow(0, 0, x.shape()[2])?)?.add(&wa.select(0, -1)?)?.sigmoid()?;
    let u = x.add(&gated_scan(&gates, &n.matmul(c.x(2)?)?)?.mul(c.x(7)?)?.silu()?.matmul(c.x(3)?)?)?;
    u.add(&unit_rows(&u, eps)?.mul(c.x(8)?)?.matmul(c.x(4)?)?.silu()?.matmul(c.x(5)?)?.mul(c.x(9)?)?)
}

pub(super) fn records() -> Vec<Record> {
    let along_any_axis = |record: Record| {
        record.small("[3,7] axis=-1 | [2,5,3] axis=1 | [19] axis=0").large("[391,257] | [3,131,257] axis=1")
    };
    let by_rows = |record: Record| record.small("[2,3,5] eps=0.125 | [19]").large("[391,257] | [3,33331]");
    vec![
        along_any_axis(op!(softmax(axis))).lanes(|lane| log_softmax(lane).into_iter().map(f64::exp).collect()),
        along_any_axis(op!(log_softmax(axis))).lanes(log_softmax),
        by_rows(op!(layer_norm(eps))).same_as(layer_norm),
        by_rows(op!(rms_norm(eps))).same_as(|c| unit_rows(c.x(0)?, c.get("eps")?)),
        op!(layer_norm_with(?1, ?2, eps))
            .small("[2,3,5] [5] [5] eps=0.125 | [19] [19] - | [3,4] - [4]")
            .large("[391,257] [257] [257]")
            .same_as(layer_norm),
        op!(rms_norm_with(?1, eps))
            .small("[2,3,5] [5] eps=0.125 | [19] -")
            .large("[391,257] [257]")
            .same_as(|c| affine(c, unit_rows(c.x(0)?, c.get("eps")?)?)),
        op!(group_norm(groups, eps))
            .small("[2,4,3] groups=2 eps=0.125 | [2,6] | [1,3,2,3] groups=3")
            .large("[5,6,57,59]")
            .same_as(group_norm),
        op!(group_norm_with(groups, ?1, ?2, eps))
            .small("[2,4,3] [4] [4] groups=2 eps=0.125 | [2,6] - [6] | [1,3,2,3] [3] - groups=3")
            .large("[5,6,57,59] [6] [6]")
            .same_as(group_norm),
        op!(whiten).small("[3,7] | [5]").large("[391,257]").same_as(|c| {
            let x = c.x(0)?;
            x.sub(&x.mean(None, false)?)?.div(&x.stddev(None, false)?.add_scalar(1e-8)?)
        }),
        Record::new("attention_with_dropout", |c| {
            let options = attention_options(c)?;
            let generator = Generator::new(7);
            c.x(0)?.attention_with_dropout(c.x(1)?, c.x(2)?, c.optional(3), options, 0.25, &generator)
        })
        .small("[1,2,3,4] [1,1,5,4] [1,1,5,3] - causal=false | [1,2,4,2] [1,2,4,2] [1,2,4,3] [4,4] causal=true window=2")
        .large("[2,4,131,19] [2,2,157,19] [2,2,157,23] - causal=true")
        .absorbs_nan()
        .random(),
        Record::new("attention", |c| c.x(0)?.attention(c.x(1)?, c.x(2)?, c.optional(3), attention_options(c)?))
        .small("[1,2,3,4] [1,1,5,4] [1,1,5,3] - causal=false | [2,1,4,2] [2,1,4,2] [2,1,4,2] - causal=true scale=0.5")
        .small("[1,2,3,2] [1,2,4,2] [1,2,4,3] [3,4] | [1,2,5,2] [1,1,3,2] [1,1,3,2] bool[2,5,3] causal=true")
        .small("[1,2,5,2] [1,1,6,2] [1,1,6,3] - causal=true window=2 | [1,1,5,2] [1,1,4,2] [1,1,4,2] [5,4] causal=false")
        .large("[1,2,900,5] [1,1,930,5] [1,1,930,3] - causal=true window=70")
        .large("[1,1,600,5] [1,1,300,5] [1,1,300,3] bool[600,300] causal=false window=9")
        .large("[2,4,131,19] [2,2,157,19] [2,2,157,23] - causal=true window=999 | [3,2,67,9] [3,2,71,9] [3,2,71,9] bool[67,71]")
        .absorbs_nan()
        .same_as(attention),
        Record::new("rope", |c| c.x(0)?.rope(rope_options(c)?))
            .small("[2,3,6] base=100 offset=0 interleaved=false | [3,8] offset=7 interleaved=true")
            .large("[11,131,70] offset=100000 | [11,131,70] interleaved=true")
            .same_as(rope),
        Record::new("rope_at", |c| c.x(0)?.rope_at(c.x(1)?, rope_options(c)?))
            .small("[2,3,6] i64[]@0..50 base=100 offset=0 interleaved=false | [1,8] i32[1]@0..50 offset=7")
            .small("[3,2,2,4] i64[3]@0..50 | [2,3,4] i32[2]@0..50 interleaved=true")
            .large("[11,131,70] i64[]@0..5000 | [5,3,131,70] i64[5]@0..5000")
            .same_as(rope),
        op!(gated_scan(#1))
            .small("[2,5,3]@-1..1 [2,5,3] | [1,2,17]@-1..1 [1,2,17]")
            .large("[3,501,67]@-1..1 [3,501,67] | [1,97,1031]@-1..1 [1,97,1031]")
            .absorbs_nan()
            .same_as(|c| gated_scan(c.x(0)?, c.x(1)?)),
        op!(fused_block(#1, #2, #3, #4, #5, #6, #7, #8, #9, eps))
            .domain(-1.0, 1.0)
            .small("[2,3,3] [4,3] [3,3] [3,3] [3,4] [4,3] [3] [3] [3] [3] eps=0.125")
            .large("[7,301,19] [20,19] [19,19] [19,19] [19,37] [37,19] [19] [19] [19] [19]")
            .same_as(fused_block),
    ]
}
