//! The forward kernel, which keeps a running softmax.

use super::super::forward::{in_parts, inverse, logarithm};
use super::super::{Problem, level, minus_infinity};
use super::sweep::{Plan, Sweep, scores_like, weight};
use super::{LIKE_KEYS, LIKE_VALUES, Variant};
use crate::ir::{self, Local, Type, Value};
use crate::ops::gemm::Matrices;
use crate::{Result, Script};

/// Writes the result and the log-sum-exps, which are by query.
pub fn forward(script: &mut Script, variant: Variant, problem: &Problem, results: [&Matrices; 2]) -> Result {
    let q = variant.by_query(script, problem, problem.q)?;
    let [k, v] = variant.by_key(script, problem)?;
    let plan = Plan::new(variant, problem, false);
    in_parts(script, problem, plan.parts, results, |script, results| {
        plan.launch(script, "tensor_attention", problem, |sweep| attend(sweep, [&q, &k, &v], results))
    })
}

/// `values`, one for each own line, combined over the four threads that have those lines.
fn across(values: [Value; 2], combine: fn(Value, Value) -> Value) -> [Value; 2] {
    ir::across(4, 1, values, |a, b| [0, 1].map(|own| combine(a[own], b[own])))
}

fn attend(sweep: &Sweep, [q, k, v]: [&Matrices; 3], [out, logs]: [&Matrices; 2]) {
    let queries = sweep.own_rows(q, LIKE_KEYS);
    let sums = sweep.sums(LIKE_VALUES);
    let maxima = [(); 2].map(|()| Local::new(minus_infinity(Type::F32)));
    let totals = [(); 2].map(|()| Local::new(Value::constant(0.0, Type::F32)));
    sweep.for_blocks([k, v], |first, [keys, values]| {
        let scores = sweep.scores(first, &sweep.dots(&queries, keys));
        let before = maxima.map(Local::get);
        let of_line = |cells: &[[Value; 4]], own: usize| -> Vec<_> {
            cells.iter().flat_map(|cells| cells.as_chunks::<2>().0[own]).collect()
        };
        // The maximum passes over a NaN, which gets into the sums through its weight.
        let now = across([0, 1].map(|own| of_line(&scores, own).into_iter().fold(before[own], Value::max)), Value::max);
        let levels = now.map(level);
        let weights = scores_like(&scores, |tile, at| weight(scores[tile][at], levels[at / 2]));
        let rescale = [0, 1].map(|own| weight(before[own], levels[own]));
        for own in 0..2 {
            maxima[own].set(now[own]);
            let earlier = totals[own].get() * rescale[own];
            totals[own].set(of_line(&weights, own).into_iter().fold(earlier, |sum, weight| sum + weight));
        }
        for (at, sum) in sums.iter().flat_map(|sums| sums.0.into_iter().enumerate()) {
            sum.set(sum.get() * rescale[at / 2]);
        }
        sweep.add(&sums, &weights, values);
    });
    let totals = across(totals.map(Local::get), |a, b| a + b);
    sweep.store(out, &sums, totals.map(inverse));
    sweep.store_column(logs, [0, 1].map(|own| logarithm(totals[own], level(maxima[own].get()))));
}
