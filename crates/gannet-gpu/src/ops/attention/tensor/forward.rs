//! The forward kernel, which keeps a running softmax.

use super::super::forward::{in_parts, inverse, logarithm};
use super::super::{Problem, level, minus_infinity};
use super::Form;
use super::sweep::{Plan, Sweep, scores_like, weight};
use crate::ir::{self, Local, Type, Value};
use crate::ops::gemm::Matrices;
use crate::{Result, Script};

/// Writes the result and the log-sum-exps, which are by query.
pub fn forward(script: &mut Script, form: Form, problem: &Problem, results: [&Matrices; 2]) -> Result {
    let (q, [k, v]) = (form.by_query(script, problem, problem.q)?, form.by_key(script, problem)?);
    let plan = Plan::new(form, problem, false);
    in_parts(script, problem, plan.parts, results, |script, results| {
        plan.launch(script, "tensor_attention", problem, |sweep| attend(sweep, [&q, &k, &v], results))
    })
}

/// `values`, one for each own line, combined over the four threads that have those lines.
fn across(values: [Value; 2], combine: fn(Value, Value) -> Value) -> [Value; 2] {
    ir::across(4, 1, values, |a, b| [0, 1].map(|own| combine(a[own], b[own])))
}

fn attend(sweep: &Sweep, [q, k, v]: [&Matrices; 3], [out, logs]: [&Matrices; 2]) {
    let (queries, sums) = (sweep.own_rows(q, 0), sweep.sums(1));
    let tops = [(); 2].map(|()| Local::new(minus_infinity(Type::F32)));
    let totals = [(); 2].map(|()| Local::new(Value::constant(0.0, Type::F32)));
    sweep.for_blocks([k, v], |first, [keys, values]| {
        let (scores, before) = (sweep.scores(first, &sweep.dots(&queries, keys)), tops.map(Local::get));
        let of_line = |cells: &[[Value; 4]], own: usize| -> Vec<_> {
            cells.iter().flat_map(|cells| cells.as_chunks::<2>().0[own]).collect()
        };
        // The maximum passes over a NaN, which gets into the sums through its weight.
        let now = across([0, 1].map(|own| of_line(&scores, own).into_iter().fold(before[own], Value::max)), Value::max);
        let levels = now.map(level);
        let weights = scores_like(&scores, |eight, at| weight(scores[eight][at], levels[at / 2]));
        let fading = [0, 1].map(|own| weight(before[own], levels[own]));
        for own in 0..2 {
            tops[own].set(now[own]);
            totals[own].set(
                of_line(&weights, own).into_iter().fold(totals[own].get() * fading[own], |sum, weight| sum + weight),
            );
        }
        for (at, sum) in sums.iter().flat_map(|sums| sums.0.into_iter().enumerate()) {
            sum.set(sum.get() * fading[at / 2]);
        }
        sweep.add(&sums, &weights, values);
    });
    let totals = across(totals.map(Local::get), |a, b| a + b);
    sweep.store(out, &sums, totals.map(inverse));
    sweep.store_column(logs, [0, 1].map(|own| logarithm(totals[own], level(tops[own].get()))));
}
