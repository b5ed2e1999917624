//! The backward kernels, which make the weights again from each query's log-sum-exp.

use gannet_kernels::reduce::Fold;

use super::sweep::{Plan, Square, Sweep, square};
use super::{Problem, level, tensor, weight};
use crate::ir::{self, Buffer, Value};
use crate::ops::gemm::Matrices;
use crate::ops::reduce::{self, Folds};
use crate::{Array, Result, Script};

/// Writes the gradients of the queries, keys and values, given the results of the forward kernel and `d_out`.
pub fn backward(
    script: &mut Script,
    problem: &Problem,
    results: [Array; 2],
    d_out: Array,
    [dq, dk, dv]: [Array; 3],
) -> Result {
    if let Some(variant) = tensor::Variant::of(script, problem, true) {
        return tensor::backward(script, variant, problem, results, d_out, [dq, dk, dv]);
    }
    let plan = |owns_keys, gradient: Array| Plan::new(script, problem, owns_keys, gradient.shape()[3], 0);
    let (dq_plan, dk_plan, dv_plan) = (plan(false, dq)?, plan(true, dk)?, plan(true, dv)?);
    let [q, d_out] = [problem.q, d_out].map(|array| problem.by_query(array));
    let [k, v] = [problem.k, problem.v].map(Matrices::of);
    let statistics = row_statistics(script, problem, results, &d_out)?;
    let column = |at: usize| Matrices::of(statistics.with_layout(statistics.layout.slice(2, at, 1, 1)));
    let (levels, means) = (column(0), column(1));

    let weights = |sweep: &Sweep, block: Value| -> Square {
        let scores = sweep.scores(block);
        let levels = sweep.gather(block, &levels);
        square(|own, swept| weight(scores[own][swept], levels[own][swept]))
    };
    for (plan, factor, gradient) in [(dq_plan, &k, problem.by_query(dq)), (dk_plan, &q, Matrices::of(dk))] {
        plan.launch(script, "attention_backward", problem, |sweep| {
            sweep.for_blocks(|block| {
                let weights = weights(sweep, block);
                let d_weights = sweep.dots(block, &d_out, &v);
                let means = sweep.gather(block, &means);
                let d_scores = square(|own, swept| weights[own][swept] * (d_weights[own][swept] - means[own][swept]));
                sweep.add(block, d_scores, factor);
            });
            sweep.scale([ir::number(problem.params.scale, problem.ty()); 4]);
            sweep.store(&gradient);
        })?;
    }
    dv_plan.launch(script, "attention_backward", problem, |sweep| {
        sweep.for_blocks(|block| sweep.add(block, weights(sweep, block), &d_out));
        sweep.store(&Matrices::of(dv));
    })
}

/// `[batch, rows, 2]`: for each query, the level of its scores, and the mean of its weights' gradients under those weights.
pub(super) fn row_statistics(
    script: &mut Script,
    problem: &Problem,
    results: [Array; 2],
    d_out: &Matrices,
) -> Result<Array> {
    let [out, logs] = results.map(|array| problem.by_query(array));
    let [batch, rows, width] = out.shape();
    let statistics = script.scratch(problem.dtype(), &[batch, rows, 2])?;
    let load = |matrices: &Matrices, query: Value, column: Value| {
        let place = ir::unravel(query, &[batch, rows]);
        let bound = matrices.bind();
        bound.fetch(bound.element(&[place[0], place[1], column]), true.into()).value()
    };
    let term = |query: Value, column: Value| load(&out, query, column) * load(d_out, query, column);
    let folds = Folds { count: batch * rows, len: width, along_memory: true };
    reduce::fold(script, (Fold::Sum, statistics.dtype), folds, &term, &|query, mean| {
        let statistics = Buffer::new(statistics);
        statistics.store(query * 2, level(load(&logs, query, 0.into())));
        statistics.store(query * 2 + 1, mean);
    })?;
    Ok(statistics)
}
