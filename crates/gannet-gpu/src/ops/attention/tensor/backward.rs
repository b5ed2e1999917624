//! The backward kernels: one for the queries' gradient, and one for those of the keys and the values.

use gannet_kernels::Dtype;
use gannet_kernels::reduce::Fold;

use super::super::Problem;
use super::super::backward::row_statistics;
use super::Form;
use super::sweep::{Block, Plan, Scores, Sweep, scores_like, weight};
use crate::ir::{self, Buffer, Type, Value};
use crate::ops::gemm::Matrices;
use crate::ops::reduce::{self, Folds};
use crate::{Array, Result, Script};

/// Writes the gradients of the queries, keys and values, given the results of the forward kernel and `d_out`.
pub fn backward(
    script: &mut Script,
    form: Form,
    problem: &Problem,
    results: [Array; 2],
    d_out: Array,
    [dq, dk, dv]: [Array; 3],
) -> Result {
    let (q, [k, v]) = (form.by_query(script, problem, problem.q)?, form.by_key(script, problem)?);
    let d_out = form.by_query(script, problem, d_out)?;
    // From the rounded gradient, so that each row of the scores' gradient still adds up to zero.
    let statistics = row_statistics(script, problem, results, &d_out)?;
    let (rows, scale) = (statistics.shape()[1], || [ir::number(problem.params.scale, Type::F32); 2]);
    // The level and the mean of each of these rows.
    let of_rows = |sweep: &Sweep, lines: &[Value]| -> Vec<_> {
        let (buffer, first, last) = (Buffer::new(statistics), sweep.batch * ir::size(rows), ir::size(rows - 1));
        lines.iter().map(|line| buffer.load_run((first + line.min(last)) * 2, 2)).collect()
    };

    let plan = Plan::new(form, problem, false);
    in_parts(script, plan.parts, [problem.by_query(dq)], |script, [dq]| {
        plan.launch(script, "tensor_attention_dq", problem, |sweep| {
            let (own, sums) = ([sweep.own_rows(&q, 0), sweep.own_rows(&d_out, 1)], sweep.sums(0));
            let statistics = of_rows(sweep, &sweep.own);
            sweep.for_blocks([&k, &v], |first, blocks| {
                let [_, d_scores] = weights_and_slopes(sweep, first, &own, blocks, |_, at| &statistics[at / 2]);
                sweep.add(&sums, &d_scores, blocks[0]);
            });
            sweep.store(dq, &sums, scale());
        })
    })?;

    let plan = Plan::new(form, problem, true);
    in_parts(script, plan.parts, [dk, dv].map(Matrices::of), |script, [dk, dv]| {
        plan.launch(script, "tensor_attention_dkv", problem, |sweep| {
            let (own, sums) = ([sweep.own_rows(&k, 0), sweep.own_rows(&v, 1)], [0, 1].map(|which| sweep.sums(which)));
            sweep.for_blocks([&q, &d_out], |first, blocks| {
                let statistics = of_rows(sweep, &sweep.swept_lines(first));
                let [weights, d_scores] =
                    weights_and_slopes(sweep, first, &own, blocks, |eight, at| &statistics[2 * eight + at % 2]);
                sweep.add(&sums[1], &weights, blocks[1]);
                sweep.add(&sums[0], &d_scores, blocks[0]);
            });
            sweep.store(dk, &sums[0], scale());
            sweep.store(dv, &sums[1], [Value::constant(1.0, Type::F32); 2]);
        })
    })
}

/// The weights of a block and the gradient of its scores, given the level and the mean for each cell.
fn weights_and_slopes<'a>(
    sweep: &Sweep,
    first: Value,
    own: &[Vec<[Value; 4]>; 2],
    blocks: [Block; 2],
    statistics: impl Fn(usize, usize) -> &'a Vec<Value>,
) -> [Scores; 2] {
    let (scores, d_weights) = (sweep.scores(first, &sweep.dots(&own[0], blocks[0])), sweep.dots(&own[1], blocks[1]));
    let weights = scores_like(&scores, |eight, at| weight(scores[eight][at], statistics(eight, at)[0]));
    let slopes =
        scores_like(&scores, |eight, at| weights[eight][at] * (d_weights[eight][at] - statistics(eight, at)[1]));
    [weights, slopes]
}

/// Has `launch` write `gradients`, or a batch of them for each of several `parts`, which are then added up.
fn in_parts<const N: usize>(
    script: &mut Script,
    parts: usize,
    gradients: [Matrices; N],
    launch: impl FnOnce(&mut Script, &[Matrices; N]) -> Result,
) -> Result {
    if parts == 1 {
        return launch(script, &gradients);
    }
    let of_parts = |gradient: &Matrices| script.scratch(Dtype::F32, &[&[parts][..], &gradient.shape()].concat());
    let partial = gradients.iter().map(of_parts).collect::<Result<Vec<_>>>()?;
    launch(script, &std::array::from_fn(|at| Matrices::of(partial[at])))?;
    gradients.iter().zip(partial).try_for_each(|(gradient, partial)| {
        let folds = Folds { count: gradient.numel(), len: parts, along_memory: false };
        let term = |flat: Value, part: Value| Buffer::new(partial).load(part * ir::size(folds.count) + flat);
        reduce::fold(script, (Fold::Sum, Dtype::F32), folds, &term, &|flat, sum| {
            let bound = gradient.bind();
            bound.store(bound.element(&ir::unravel(flat, &gradient.shape())), sum);
        })
    })
}
