//! The forward kernel, which keeps a running softmax. With few queries, the keys are cut into parts for many groups.

use super::sweep::{Plan, Sweep, square};
use super::{Problem, larger, level, minus_infinity, tensor, weight};
use crate::ir::{self, Buffer, Local, Value};
use crate::ops::gemm::Matrices;
use crate::{Array, Result, Script};

/// About how many groups keep a large card busy.
const BUSY_GROUPS: usize = 512;

/// Writes the result, and each query's log-sum-exp.
pub fn forward(script: &mut Script, problem: &Problem, out: Array, log_sum_exp: Array) -> Result {
    if out.numel() == 0 {
        return Ok(());
    }
    let (out, logs) = (problem.by_query(out), problem.by_query(log_sum_exp));
    if let Some(variant) = tensor::Variant::of(script, problem, false) {
        return tensor::forward(script, variant, problem, [&out, &logs]);
    }
    let plan = Plan::new(script, problem, false, out.shape()[2], BUSY_GROUPS)?;
    in_parts(script, problem, plan.parts, [&out, &logs], |script, [out, logs]| {
        plan.launch(script, "attention", problem, |sweep| attend(sweep, problem, out, logs))
    })
}

/// Has `launch` write the result and the log-sum-exps, or a batch of them for each of several `parts` of the keys, which
/// are then joined.
pub(super) fn in_parts(
    script: &mut Script,
    problem: &Problem,
    parts: usize,
    [out, logs]: [&Matrices; 2],
    launch: impl FnOnce(&mut Script, [&Matrices; 2]) -> Result,
) -> Result {
    if parts == 1 {
        return launch(script, [out, logs]);
    }
    let [batch, rows, width] = out.shape();
    let part_outs = script.scratch(problem.dtype(), &[parts, batch, rows, width])?;
    let part_logs = script.scratch(problem.dtype(), &[parts, batch, rows, 1])?;
    launch(script, [&Matrices::of(part_outs), &Matrices::of(part_logs)])?;
    script.for_each("attention_parts", batch * rows * width, |flat| {
        let place = ir::unravel(flat, &[batch, rows, width]);
        let parts = ir::size(parts);
        let ty = problem.ty();
        let load = |array: Array, part: Value, column: Value| {
            let buffer = Buffer::new(array);
            buffer.load(buffer.position(&[part, place[0], place[1], column]))
        };
        let top = Local::new(minus_infinity(ty));
        ir::for_range(0, parts, 1, |part| top.set(larger(load(part_logs, part, 0.into()), top.get())));
        let level = level(top.get());
        let [total, sum] = [(); 2].map(|()| Local::new(Value::constant(0.0, ty)));
        ir::for_range(0, parts, 1, |part| {
            let weight = weight(load(part_logs, part, 0.into()), level);
            total.set(total.get() + weight);
            sum.set(weight.mul_add(load(part_outs, part, place[2]), sum.get()));
        });
        let (out, logs) = (out.bind(), logs.bind());
        out.store(out.element(&place), sum.get() * inverse(total.get()));
        ir::when(place[2].eq(0), || logs.store(logs.element(&place), logarithm(total.get(), level)));
    })
}

fn attend(sweep: &Sweep, problem: &Problem, out: &Matrices, logs: &Matrices) {
    let tops = [(); 4].map(|()| Local::new(minus_infinity(problem.ty())));
    // Each thread adds up its own weights, and they meet once at the end.
    let totals = [(); 4].map(|()| Local::new(Value::constant(0.0, problem.ty())));
    sweep.for_blocks(|block| {
        let scores = sweep.scores(block);
        let before = tops.map(Local::get);
        let own_top = |own: usize| scores[own].into_iter().fold(before[own], |top, score| larger(score, top));
        let now = sweep.across([0, 1, 2, 3].map(own_top), larger);
        let levels = now.map(level);
        let weights = square(|own, swept| weight(scores[own][swept], levels[own]));
        let fading = [0, 1, 2, 3].map(|own| weight(before[own], levels[own]));
        for own in 0..4 {
            tops[own].set(now[own]);
            totals[own].set(weights[own].into_iter().fold(totals[own].get() * fading[own], |sum, weight| sum + weight));
        }
        sweep.scale(fading);
        sweep.add(block, weights, &Matrices::of(problem.v));
    });
    let totals = sweep.across(totals.map(Local::get), |a, b| a + b);
    sweep.scale(totals.map(inverse));
    sweep.store(out);
    sweep.store_column(logs, [0, 1, 2, 3].map(|own| logarithm(totals[own], level(tops[own].get()))));
}

/// One over the total of a query's weights, or 0 if it has none.
pub(super) fn inverse(total: Value) -> Value {
    total.eq(0).select(total, Value::constant(1.0, total.ty) / total)
}

/// The log-sum-exp of scores whose weights at `level` have this total.
pub(super) fn logarithm(total: Value, level: Value) -> Value {
    let finite = total.quick_log2().mul_add(std::f64::consts::LN_2, level);
    total.gt(0).select(finite, total.eq(0).select(minus_infinity(total.ty), total))
}
