//! Losses, and distributions given by logits.

use gannet::{CrossEntropyOptions, Dtype, Reduce, Result, Tensor};

use super::fused::log_softmax;
use crate::{Call, Record, reference};

fn reduction(c: &Call) -> Result<Reduce> {
    c.choice("reduction", [("mean", Reduce::Mean), ("sum", Reduce::Sum), ("none", Reduce::None)])
}

/// The call's reduction of `terms`, of which `count` count.
fn reduced(c: &Call, terms: Tensor, count: usize) -> Result<Tensor> {
    match reduction(c)? {
        Reduce::Mean => terms.sum(None, false)?.div_scalar(count as f64),
        Reduce::Sum => terms.sum(None, false),
        _ => Ok(terms),
    }
}

/// An elementwise loss whose terms are `term(prediction, target)`.
fn pairwise(record: Record, term: fn(f64, f64) -> f64) -> Record {
    record
        .small("[3,7] [3,7] reduction=mean delta=0.75 | [2,3] [2,3] reduction=sum | [5] [5] reduction=none | [2,3] [3]")
        .large("[391,257] [391,257] | [391,257] [391,257] reduction=none")
        .same_as(move |c| reduced(c, reference::each(c, &|x| term(x[0], x[1]))?, c.x(0)?.numel()))
}

fn options(c: &Call) -> Result<CrossEntropyOptions> {
    let smoothing = c.get::<Option<f64>>("label_smoothing")?.unwrap_or(0.0);
    Ok(CrossEntropyOptions::default().ignore_index(c.get::<Option<i64>>("ignore_index")?).label_smoothing(smoothing))
}

/// Each row's loss, where `logs` turns scores into log-probabilities, and how many rows are not ignored.
fn row_losses(c: &Call, logs: fn(&[f64]) -> Vec<f64>) -> Result<(Tensor, usize)> {
    let CrossEntropyOptions { ignore_index, label_smoothing, .. } = options(c)?;
    let (scores, targets) = (reference::lanes(c, &logs)?.to_vec::<f64>()?, c.x(1)?.cast(Dtype::I64)?.to_vec::<i64>()?);
    let loss = |(row, &target): (&[f64], &i64)| {
        if Some(target) == ignore_index {
            0.0
        } else {
            let even = row.iter().sum::<f64>() / row.len() as f64;
            -(1.0 - label_smoothing) * row[target as usize] - label_smoothing * even
        }
    };
    let losses = scores.chunks(scores.len() / targets.len()).zip(&targets).map(loss).collect();
    let counted = targets.iter().filter(|&&target| Some(target) != ignore_index).count();
    Ok((Tensor::from_vec(c.x(1)?.shape(), losses)?, counted))
}

/// A loss of scores against classes, with the further attributes `attrs`.
fn by_class(record: Record, attrs: &str, logs: fn(&[f64]) -> Vec<f64>) -> Record {
    record
        .small(&format!("[6,5] i64[6]@0..5 reduction=mean {attrs} | [2,3,4] i32[2,3]@0..4 reduction=none"))
        .small("[19] i64[]@2..19 reduction=sum")
        .large("[1543,65] i64[1543]@0..65 | [13,7001] i64[13]@0..7001 reduction=none")
        .same_as(move |c| row_losses(c, logs).and_then(|(losses, count)| reduced(c, losses, count)))
}

pub(super) fn records() -> Vec<Record> {
    let huber =
        |x: f64, y: f64| if (x - y).abs() < 0.75 { (x - y).powi(2) / 2.0 } else { 0.75 * ((x - y).abs() - 0.375) };
    let smoothed =
        Record::new("cross_entropy_with", |c| c.x(0)?.cross_entropy_with(c.x(1)?, reduction(c)?, options(c)?));
    vec![
        pairwise(Record::new("mse_loss", |c| c.x(0)?.mse_loss(c.x(1)?, reduction(c)?)), |x, y| (x - y).powi(2)),
        pairwise(Record::new("l1_loss", |c| c.x(0)?.l1_loss(c.x(1)?, reduction(c)?)), |x, y| (x - y).abs()),
        pairwise(Record::new("huber_loss", |c| c.x(0)?.huber_loss(c.x(1)?, c.get("delta")?, reduction(c)?)), huber),
        pairwise(Record::new("bce_with_logits", |c| c.x(0)?.bce_with_logits(c.x(1)?, reduction(c)?)), |x, y| {
            x.exp().ln_1p() - x * y
        }),
        by_class(Record::new("nll_loss", |c| c.x(0)?.nll_loss(c.x(1)?, reduction(c)?)), "", <[f64]>::to_vec)
            .absorbs_nan(),
        by_class(Record::new("cross_entropy", |c| c.x(0)?.cross_entropy(c.x(1)?, reduction(c)?)), "", log_softmax),
        by_class(smoothed, "ignore_index=1 label_smoothing=0.125", log_softmax).absorbs_nan(),
        Record::new("linear_cross_entropy", |c| {
            c.x(0)?.linear_cross_entropy(c.x(2)?, Some(c.x(3)?), c.x(1)?, reduction(c)?, options(c)?)
        })
        .small("[6,3] i64[6]@0..5 [3,5] [5] reduction=mean ignore_index=1 label_smoothing=0.125")
        .small("[2,3,7] i32[2,3]@0..4 [7,4] [4] reduction=none")
        .large("[1543,9] i64[1543]@0..65 [9,65] [65] reduction=mean")
        .same_as(|c| c.x(0)?.linear(c.x(2)?, Some(c.x(3)?))?.cross_entropy_with(c.x(1)?, reduction(c)?, options(c)?))
        .absorbs_nan(),
        op!(masked_ce(#1, #2))
            .small("[6,5] i64[6]@0..5 [6]")
            .large("[1543,65] i64[1543]@0..65 [1543]@-1..3")
            .constant(2)
            .same_as(|c| {
                row_losses(c, log_softmax)?.0.mul(c.x(2)?)?.sum(None, false)?.div(&c.x(2)?.abs()?.sum(None, false)?)
            }),
        op!(ctc_loss(#1, #2, #3))
            .small("[2,6,3] i64[2,4]@1..3 i64[2]@5..7 i64[2]@0..4")
            .large("[67,41,13] i64[67,11]@1..13 i64[67]@25..42 i64[67]@0..12"),
        op!(categorical_log_prob(#1))
            .small("[6,5] i64[6]@0..5 | [2,3,4] i32[2,3]@0..4")
            .large("[1543,65] i64[1543]@0..65")
            .same_as(|c| row_losses(c, log_softmax)?.0.neg()),
        op!(categorical_entropy).small("[6,5] | [19]").large("[1543,65]").same_as(|c| {
            reference::lanes(c, &|lane| vec![log_softmax(lane).iter().map(|log| -log * log.exp()).sum()])?.squeeze(-1)
        }),
    ]
}
