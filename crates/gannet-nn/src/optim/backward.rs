//! The backward pass of an optimiser, which fails rather than miss a parameter.

use gannet_core::autograd::{find_replaced, gradients, no_grad, seed};
use gannet_core::{Result, Tensor, Var, ensure, error};
use smallvec::SmallVec;

/// The gradient of `loss` for each of the named parameters. No read of a parameter outlives the call.
pub(super) fn parameter_gradients<'a>(
    op: &'static str,
    loss: Tensor,
    parameters: impl Iterator<Item = (&'a str, &'a Var)> + Clone,
    allow_unused: bool,
) -> Result<Vec<Option<Tensor>>> {
    checked_pass(op, loss, parameters, allow_unused, gradients)
}

/// Runs a backward `pass` that gives something for each parameter that it reaches, and fails if it misses any.
pub(super) fn checked_pass<'a, T>(
    op: &'static str,
    loss: Tensor,
    parameters: impl Iterator<Item = (&'a str, &'a Var)> + Clone,
    allow_unused: bool,
    pass: impl FnOnce(Vec<(Tensor, Tensor)>, &[&Tensor]) -> Result<Vec<Option<T>>>,
) -> Result<Vec<Option<T>>> {
    let cotangent = seed(op, &loss)?;
    ensure!(
        loss.requires_grad(),
        Gradient,
        op,
        "the loss is not tracked; compute it from trainable parameters, outside no_grad and without detach"
    );
    let values: SmallVec<[Tensor; 8]> = parameters.clone().map(|(_, var)| var.get()).collect();
    let reads: SmallVec<[&Tensor; 8]> = values.iter().collect();
    if let Some((name, _)) = find_replaced(&loss, &reads).and_then(|place| parameters.clone().nth(place)) {
        let fix = "detach whatever is carried over from an earlier step, such as a recurrent state";
        return Err(error!(Gradient, op, "the loss depends on a value that {name} had before its last update; {fix}"));
    }
    let found = no_grad(|| pass(vec![(loss, cotangent)], &reads))?;
    let mut unused = Vec::new();
    for (index, (name, _)) in parameters.enumerate() {
        if values[index].requires_grad() && found[index].is_none() {
            unused.push(name);
        }
    }
    check_reached(op, found.iter().any(Option::is_some), &unused, allow_unused)?;
    Ok(found)
}

/// Fails if a backward pass reached no parameter, or left trainable ones `unused` where that is not allowed.
fn check_reached(op: &'static str, reached_any: bool, unused: &[&str], allow_unused: bool) -> Result<()> {
    ensure!(
        reached_any,
        Gradient,
        op,
        "no parameter got a gradient (trainable: {}); compute the loss from this module",
        if unused.is_empty() { "none".into() } else { unused.join(", ") }
    );
    ensure!(
        allow_unused || unused.is_empty(),
        Gradient,
        op,
        "no gradient reached {}; freeze what the loss does not use, or build the optimiser with allow_unused(true)",
        unused.join(", ")
    );
    Ok(())
}
