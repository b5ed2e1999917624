//! The backward kernels: one for the queries' gradient, and one for those of the keys and the values.

use gannet_kernels::Dtype;
use gannet_kernels::reduce::Fold;

use super::super::Problem;
use super::super::backward::row_statistics;
use super::sweep::{Block, Plan, Scores, Sweep, scores_like, weight};
use super::{LIKE_KEYS, LIKE_VALUES, Variant};
use crate::ir::{self, Buffer, Type, Value};
use crate::ops::gemm::Matrices;
use crate::ops::reduce::{self, Folds};
use crate::{Array, Result, Script};

/// Writes the gradients of the queries, keys and values, given the results of the forward kernel and `d_out`.
pub fn backward(
    script: &mut Script,
    variant: Variant,
    problem: &Problem,
    results: [Array; 2],
    d_out: Array,
    [dq, dk, dv]: [Array; 3],
) -> Result {
    let q = variant.by_query(script, problem, problem.q)?;
    let [k, v] = variant.by_key(script, problem)?;
    let d_out = variant.by_query(script, problem, d_out)?;
    // From the rounded gradient, so that each row of the scores' gradient still adds up to zero.
    let statistics = row_statistics(script, problem, results, &d_out)?;
    let rows = statistics.shape()[1];
    let scale = || [ir::number(problem.params.scale, Type::F32); 2];
    // The level and the mean of each of these rows.
    let of_rows = |sweep: &Sweep, lines: &[Value]| -> Vec<_> {
        let buffer = Buffer::new(statistics);
        let first = sweep.batch * ir::size(rows);
        let last = ir::size(rows - 1);
        lines.iter().map(|line| buffer.load_run((first + line.min(last)) * 2, 2)).collect()
    };

    let plan = Plan::new(variant, problem, false);
    in_parts(script, plan.parts, [problem.by_query(dq)], |script, [dq]| {
        plan.launch(script, "tensor_attention_dq", problem, |sweep| {
            let own = [sweep.own_rows(&q, LIKE_KEYS), sweep.own_rows(&d_out, LIKE_VALUES)];
            let sums = sweep.sums(LIKE_KEYS);
            let statistics = of_rows(sweep, &sweep.own);
            sweep.for_blocks([&k, &v], |first, blocks| {
                let [_, d_scores] =
                    weights_and_score_gradients(sweep, first, &own, blocks, |_, at| &statistics[at / 2]);
                sweep.add(&sums, &d_scores, blocks[0]);
            });
            sweep.store(dq, &sums, scale());
        })
    })?;

    let plan = Plan::new(variant, problem, true);
    in_parts(script, plan.parts, [dk, dv].map(Matrices::of), |script, [dk, dv]| {
        plan.launch(script, "tensor_attention_dkv", problem, |sweep| {
            let own = [sweep.own_rows(&k, LIKE_KEYS), sweep.own_rows(&v, LIKE_VALUES)];
            let (dk_sums, dv_sums) = (sweep.sums(LIKE_KEYS), sweep.sums(LIKE_VALUES));
            sweep.for_blocks([&q, &d_out], |first, blocks| {
                let statistics = of_rows(sweep, &sweep.swept_lines(first));
                let [weights, d_scores] =
                    weights_and_score_gradients(sweep, first, &own, blocks, |tile, at| &statistics[2 * tile + at % 2]);
                sweep.add(&dv_sums, &weights, blocks[1]);
                sweep.add(&dk_sums, &d_scores, blocks[0]);
            });
            sweep.store(dk, &dk_sums, scale());
            sweep.store(dv, &dv_sums, [Value::constant(1.0, Type::F32); 2]);
        })
    })
}

/// The weights of a block and the gradient of its scores, given the level and the mean for each cell.
fn weights_and_score_gradients<'a>(
    sweep: &Sweep,
    first: Value,
    own: &[Vec<[Value; 4]>; 2],
    blocks: [Block; 2],
    statistics: impl Fn(usize, usize) -> &'a Vec<Value>,
) -> [Scores; 2] {
    let scores = sweep.scores(first, &sweep.dots(&own[0], blocks[0]));
    let d_weights = sweep.dots(&own[1], blocks[1]);
    let weights = scores_like(&scores, |tile, at| weight(scores[tile][at], statistics(tile, at)[0]));
    let d_scores = scores_like(&scores, |tile, at| weights[tile][at] * (d_weights[tile][at] - statistics(tile, at)[1]));
    [weights, d_scores]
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
