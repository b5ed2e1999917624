//! The backward kernels, which make the weights again from each query's log-sum-exp.

use gannet_kernels::reduce::Fold;

use super::sweep::{Plan, Square, Sweep, square};
use super::{Problem, level, weight};
use crate::ir::{self, Buffer, Value};
use crate::ops::gemm::Matrices;
use crate::ops::reduce::{self, Folds};
use crate::{Array, Result, Script};

/// Writes the gradients of the queries, keys and values, given the results of the forward kernel and `d_out`.
pub fn backward(
    script: &mut Script,
    problem: &Problem,
    [out, log_sum_exp]: [Array; 2],
    d_out: Array,
    [dq, dk, dv]: [Array; 3],
) -> Result {
    let plan = |owns_keys, gradient: Array| Plan::new(script, problem, owns_keys, gradient.shape()[3], 0);
    let plans = [plan(false, dq)?, plan(true, dk)?, plan(true, dv)?];
    let [q, out, logs, d_out] = [problem.q, out, log_sum_exp, d_out].map(|array| problem.by_query(array));
    let ([k, v], [batch, rows, width]) = ([problem.k, problem.v].map(Matrices::of), out.shape());

    // For each query, the mean of its weights' gradients under those weights.
    let means = script.scratch(problem.q.dtype, &[batch, rows, 1])?;
    let term = |query: Value, column: Value| {
        let place = ir::unravel(query, &[batch, rows]);
        let [a, b] = [out.bind(), d_out.bind()].map(|x| x.fetch(x.element(&[place[0], place[1], column]), true.into()));
        a.value() * b.value()
    };
    let folds = Folds { count: batch * rows, len: width, along_memory: true };
    reduce::fold(script, (Fold::Sum, means.dtype), folds, &term, &|query, mean| Buffer::new(means).store(query, mean))?;

    let weights = |sweep: &Sweep, block: Value| -> Square {
        let (scores, logs) = (sweep.scores(block), sweep.gather(block, &logs));
        square(|own, swept| weight(scores[own][swept], level(logs[own][swept])))
    };
    for (plan, factor, gradient) in [(plans[0], &k, problem.by_query(dq)), (plans[1], &q, Matrices::of(dk))] {
        plan.launch(script, "attention_backward", problem, |sweep| {
            sweep.for_blocks(|block| {
                let (weights, d_weights) = (weights(sweep, block), sweep.dots(block, &d_out, &v));
                let means = sweep.gather(block, &Matrices::of(means));
                let d_scores = square(|own, swept| weights[own][swept] * (d_weights[own][swept] - means[own][swept]));
                sweep.add(block, d_scores, factor);
            });
            sweep.scale([ir::number(problem.params.scale, problem.ty()); 4]);
            sweep.store(&gradient);
        })?;
    }
    plans[2].launch(script, "attention_backward", problem, |sweep| {
        sweep.for_blocks(|block| sweep.add(block, weights(sweep, block), &d_out));
        sweep.store(&Matrices::of(dv));
    })
}
