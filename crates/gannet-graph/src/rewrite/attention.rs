//! `softmax(q @ k * scale, masked) @ v`.
//!
//! The kernel gives zeros to a query whose keys are all masked. Spelled-out code may give it
//! something else, and then so does the rewrite.

use gannet_base::dtype::properties;
use gannet_base::program::Opcode::{Add, Ne, Select};
use gannet_core::ops::MatMul;
use gannet_core::ops::fused::{AttentionOptions, Softmax};
use gannet_core::{Dtype, Result, Tensor, ir};

use super::{Expr, Fused};

/// A fill below this gets no weight beside any score that is kept.
const NEGLIGIBLE_SCORE: f64 = -1e30;

/// How many tensors may be added to the scores, such as a mask and a bias for positions.
const MOST_TERMS: usize = 2;

/// The scaled products of queries and keys.
struct Scores {
    queries: Tensor,
    /// With the keys as columns.
    keys: Tensor,
    scale: f64,
}

enum Mask {
    /// The sum of these, of which there may be none, is added to the scores.
    Added(Vec<Tensor>),
    /// Scores stay where `test` is `keeps`, and elsewhere become `fill`.
    Chosen { test: Tensor, keeps: bool, fill: f64 },
}

/// The factors of a product without a bias.
fn factors(expr: &Expr) -> Option<[Tensor; 2]> {
    expr.made_by::<MatMul>()?.1.try_into().ok()
}

/// `tensor` as another times a number.
fn unscaled(tensor: Tensor) -> (Tensor, f64) {
    let scaled = Expr::of(&tensor).scaled().and_then(|(x, factor)| Some((x.tensor()?.clone(), factor)));
    scaled.filter(|scaled| scaled.0.shape() == tensor.shape()).unwrap_or((tensor, 1.0))
}

fn scores(expr: &Expr) -> Option<Scores> {
    let (product, scale) = expr.uncast().scaled().unwrap_or_else(|| (expr.clone(), 1.0));
    let [(queries, of_queries), (keys, of_keys)] = factors(&product.uncast())?.map(unscaled);
    Some(Scores { queries, keys, scale: scale * of_queries * of_keys })
}

/// Scores with at most `most` tensors added to them.
fn with_terms(expr: &Expr, most: usize) -> Option<(Scores, Vec<Tensor>)> {
    let with_term = |rest: &Expr, term: &Expr| {
        let (scores, mut terms) = with_terms(rest, most.checked_sub(1)?)?;
        terms.push(term.tensor()?.clone());
        Some((scores, terms))
    };
    scores(expr).map(|scores| (scores, Vec::new())).or_else(|| expr.uncast().either_way(Add, &with_term))
}

fn masked_scores(expr: &Expr) -> Option<(Scores, Mask)> {
    let Some([test, a, b]) = expr.uncast().arguments(Select) else {
        return with_terms(expr, MOST_TERMS).map(|(scores, terms)| (scores, Mask::Added(terms)));
    };
    let chosen = |kept: &Expr, fill: &Expr, keeps: bool| {
        let fill = fill.number().filter(|&fill| fill < NEGLIGIBLE_SCORE)?;
        let test = test.tensor().filter(|test| test.dtype() == Dtype::Bool)?.clone();
        Some((scores(kept)?, Mask::Chosen { test, keeps, fill }))
    };
    chosen(&a, &b, true).or_else(|| chosen(&b, &a, false))
}

/// The weights in which `expr` replaces NaN by zero, as PyTorch does for fully masked queries.
fn unguarded(expr: &Expr) -> Option<Expr> {
    let [test, zero, weights] = expr.arguments(Select)?;
    let weights = weights.uncast();
    let tested = test.arguments::<2>(Ne)?;
    let is_guard =
        zero.number() == Some(0.0) && tested.iter().all(|x| weights.tensor().is_some_and(|w| x.uncast().is(w)));
    is_guard.then_some(weights)
}

pub(super) fn fuse(expr: &Expr) -> Option<Fused> {
    let [weights, values] = factors(expr)?;
    let weights = Expr::of(&weights).uncast();
    let guarded = unguarded(&weights);
    let (softmax, inputs) = guarded.as_ref().unwrap_or(&weights).made_by::<Softmax>()?;
    let (scores, mask) = masked_scores(&Expr::of(&inputs[0]))?;
    let Scores { queries, keys, .. } = &scores;
    let rank = inputs[0].rank();
    let is_alike =
        |x: &Tensor| x.rank() == rank && x.shape()[..rank - 2] == inputs[0].shape()[..rank - 2] && x.numel() > 0;
    let fits = (2..=4).contains(&rank) && [queries, keys, &values].into_iter().all(is_alike);
    if !fits || softmax.logarithm || softmax.axis != rank - 1 {
        return None;
    }
    let mut operands = vec![queries.clone(), keys.clone(), values.clone()];
    if let Mask::Added(terms) = &mask {
        operands.extend_from_slice(terms);
    }
    let result = attend(&scores, &values, &mask, guarded.is_some()).ok()?;
    Some(Fused { result: result.cast(expr.tensor()?.dtype()).ok()?, operands })
}

/// Whether any of `flags` is true, or can be in a later run of the plan.
fn may_be_true(flags: &Tensor) -> Result<bool> {
    Ok(ir::symbol(flags).is_some() || flags.any(None, false)?.item()?)
}

fn attend(scores: &Scores, values: &Tensor, mask: &Mask, zeroes_nan: bool) -> Result<Tensor> {
    let rank = values.rank();
    let wide = properties(values.dtype()).compute;
    let with_heads = |x: &Tensor| (rank..4).try_fold(x.cast(wide)?, |x, _| x.unsqueeze(0));
    let queries = with_heads(&scores.queries)?;
    let keys = with_heads(&scores.keys.t()?)?;
    let under = |mask: Option<&Tensor>| {
        let mixed =
            queries.attention(&keys, &with_heads(values)?, mask, AttentionOptions::default().scale(scores.scale))?;
        (rank..4).try_fold(mixed, |mixed, _| mixed.squeeze(0))
    };
    match mask {
        // Unlike an added mask, this one also hides a score that is huge or NaN.
        &Mask::Chosen { ref test, keeps, fill } => {
            let keep = if keeps { test.clone() } else { test.not()? };
            let mixed = under(Some(&keep))?;
            let fully_masked = keep.any(Some(&[-1]), true)?.not()?;
            if (zeroes_nan && fill.is_infinite()) || !may_be_true(&fully_masked)? {
                Ok(mixed)
            } else if fill.is_finite() {
                // Equal finite scores give equal weights.
                fully_masked.where_cond(&values.cast(wide)?.mean(Some(&[-2]), true)?, &mixed)
            } else {
                mixed.mask_fill(&fully_masked, f64::NAN)
            }
        }
        Mask::Added(terms) => {
            let Some((first, rest)) = terms.split_first() else { return under(None) };
            let mask = rest.iter().try_fold(first.cast(wide)?, |sum, term| sum.add(&term.cast(wide)?))?;
            if zeroes_nan {
                return under(Some(&mask));
            }
            // Marking the mask, which layers share, is cheaper than marking each result.
            let fully_masked = mask.detach().amax(-1, true)?.is_finite()?.not()?;
            let marked = if may_be_true(&fully_masked)? { mask.mask_fill(&fully_masked, f64::NAN)? } else { mask };
            under(Some(&marked))
        }
    }
}
