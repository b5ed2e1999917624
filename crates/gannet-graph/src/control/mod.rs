//! Loops and branches.
//!
//! On values each is a plain Rust loop or `if`. In a trace it is one op that holds its closures as functions. Where a
//! closure cannot be such a function, it runs as it would on values, which unrolls a loop and splits a plan at a test.

mod batching;
mod branch;
mod check;
mod deferred;
mod looping;
mod reversal;
mod trace;

use std::sync::Arc;

use gannet_core::autograd::{map_each, stack_each, variable, will_record};
use gannet_core::ir::{self, Function, Op, Spec};
use gannet_core::{Dim, Error, Result, Tensor};

pub use branch::Branch;
pub use looping::Loop;
pub use trace::{traced_cond, traced_scan, traced_while_loop};

use crate::plan::Schedule;
use crate::refs;
use check::{checked_length, checked_test, expect_alike};
use trace::{Step, Test};

/// Runs `step` `length` times, and returns the last carry and each of the step's outputs stacked on a new first axis.
///
/// `step` takes the carry and one row of each of `xs`, whose first axes have that length; there need not be any. The
/// carry keeps its shapes, dtypes and devices. Under [`compile`](crate::compile) the step is planned once, whatever the
/// length, and so is its backward pass. It may use and update `Var`s, and draw random numbers.
///
/// ```
/// use gannet::{Tensor, scan};
///
/// let (zero, terms) = (Tensor::scalar(0f32)?, Tensor::from_vec([3], vec![1f32, 2., 3.])?);
/// let add = |total: &[&Tensor], term: &[&Tensor]| {
///     let total = total[0].add(term[0])?;
///     Ok((vec![total.clone()], vec![total]))
/// };
/// let (last, totals) = scan(add, &[&zero], &[&terms], 3)?;
/// assert_eq!((last[0].item::<f32>()?, totals[0].to_vec_f32()?), (6.0, vec![1.0, 3.0, 6.0]));
/// # Ok::<(), gannet::Error>(())
/// ```
#[track_caller]
pub fn scan(
    step: impl Fn(&[&Tensor], &[&Tensor]) -> Result<(Vec<Tensor>, Vec<Tensor>)>,
    carry: &[&Tensor],
    xs: &[&Tensor],
    length: impl Into<Dim>,
) -> Result<(Vec<Tensor>, Vec<Tensor>)> {
    run_scan(&step, carry, xs, length.into())
}

#[track_caller]
fn run_scan(step: &Step, carry: &[&Tensor], xs: &[&Tensor], length: Dim) -> Result<(Vec<Tensor>, Vec<Tensor>)> {
    let steps = checked_length(xs, length)?;
    // With no steps, only a trace can tell the shapes of the outputs.
    let must_trace = steps.is_open() || steps.example() == 0;
    if must_trace || ir::is_tracing() {
        match traced_scan(step, carry, xs, length) {
            Err(_) if !must_trace => {}
            outcome => return outcome,
        }
    }
    let mut state: Vec<_> = carry.iter().copied().cloned().collect();
    let mut columns = Vec::<Vec<Tensor>>::new();
    for index in 0..steps.example() {
        let rows = map_each(xs, &|x| x.select(0, index as isize))?;
        let (next, outputs) = step(&refs(&as_variables(state)?), &refs(&rows))?;
        expect_alike("scan", "carry", carry, &next)?;
        if index == 0 {
            columns.resize(outputs.len(), Vec::new());
        } else {
            expect_alike("scan", "output", &columns.iter().map(|column| &column[0]).collect::<Vec<_>>(), &outputs)?;
        }
        columns.iter_mut().zip(outputs).for_each(|(column, output)| column.push(output));
        state = next;
    }
    let stacked = stack_each(&columns)?;
    Ok((as_variables(state)?, stacked))
}

/// Replaces `state` by `body` of it for as long as `test` of it is true, and returns it.
///
/// `test` gives one `Bool`. The state keeps its shapes, dtypes and devices. It can be differentiated to any order, and
/// under [`vmap`](crate::vmap) each example stops by itself. Under [`compile`](crate::compile) the body is planned
/// once; a backward pass then runs the loop again, for what it needs of each step.
///
/// ```
/// use gannet::{Tensor, grad, while_loop};
///
/// let (x, limit) = (Tensor::scalar(3.0)?.with_requires_grad(), Tensor::scalar(50.0)?);
/// let y = while_loop(|state| state[0].lt(&limit), |state| Ok(vec![state[0].square()?]), &[&x])?;
/// assert_eq!((y[0].item::<f64>()?, grad(&y[0], &[&x])?[0].item::<f64>()?), (81.0, 108.0));
/// # Ok::<(), gannet::Error>(())
/// ```
#[track_caller]
pub fn while_loop(
    test: impl Fn(&[&Tensor]) -> Result<Tensor>,
    body: impl Fn(&[&Tensor]) -> Result<Vec<Tensor>>,
    state: &[&Tensor],
) -> Result<Vec<Tensor>> {
    run_while_loop(&test, &body, state)
}

#[track_caller]
fn run_while_loop(test: &Test, body: &Function, first: &[&Tensor]) -> Result<Vec<Tensor>> {
    const OP: &str = "while_loop";
    let mut goes_on = checked_test(OP, &test(first)?)?;
    let mut untraceable = None;
    if ir::is_tracing() {
        match traced_while_loop(&goes_on, test, body, first) {
            Ok(last) => return Ok(last),
            Err(error) => untraceable = Some(error),
        }
    }
    let mut state: Vec<_> = first.iter().copied().cloned().collect();
    while read_test(OP, &goes_on, &untraceable)? {
        state = body(&refs(&as_variables(state)?))?;
        expect_alike(OP, "state", first, &state)?;
        goes_on = checked_test(OP, &test(&refs(&state))?)?;
    }
    as_variables(state)
}

/// The results of `if_true` on `operands` if `test`, which is one `Bool`, is true, and else those of `if_false`.
///
/// Only the chosen branch runs, and updates `Var`s. Under [`vmap`](crate::vmap) each example chooses for itself, and
/// the branches must give results of the same shapes and dtypes.
///
/// ```
/// use gannet::{Tensor, cond};
///
/// let x = Tensor::scalar(-4.0)?;
/// let root = cond(&x.ge(&x.zeros_like()?)?, |x| Ok(vec![x[0].sqrt()?]), |x| Ok(vec![x[0].neg()?.sqrt()?]), &[&x])?;
/// assert_eq!(root[0].item::<f64>()?, 2.0);
/// # Ok::<(), gannet::Error>(())
/// ```
#[track_caller]
pub fn cond(
    test: &Tensor,
    if_true: impl Fn(&[&Tensor]) -> Result<Vec<Tensor>>,
    if_false: impl Fn(&[&Tensor]) -> Result<Vec<Tensor>>,
    operands: &[&Tensor],
) -> Result<Vec<Tensor>> {
    run_cond(test, [&if_true, &if_false], operands)
}

#[track_caller]
fn run_cond(test: &Tensor, [yes, no]: [&Function; 2], operands: &[&Tensor]) -> Result<Vec<Tensor>> {
    let test = checked_test("cond", test)?;
    let mut untraceable = None;
    if ir::symbol(&test).is_some() {
        match traced_cond(&test, [yes, no], operands) {
            Ok(results) => return Ok(results),
            Err(error) => untraceable = Some(error),
        }
    }
    let chosen = if read_test("cond", &test, &untraceable)? { yes } else { no };
    as_variables(chosen(operands)?)
}

/// The value of `test`. If that cannot be had, the fault is that the closures were `untraceable`.
fn read_test(op: &'static str, test: &Tensor, untraceable: &Option<Error>) -> Result<bool> {
    let explained = |error: Error| untraceable.clone().filter(|_| error.op() == op).unwrap_or(error);
    ir::observe(op, test).map_err(explained)?.item()
}

/// Each tensor as a variable of its own, as the arguments and results of a traced closure are.
fn as_variables(tensors: Vec<Tensor>) -> Result<Vec<Tensor>> {
    tensors.into_iter().map(|tensor| if will_record(&[&tensor]) { variable(&tensor) } else { Ok(tensor) }).collect()
}

/// The plans that `op` runs on inputs like these.
pub(crate) fn inner_plans(op: &dyn Op, inputs: &[Spec]) -> Result<Vec<Arc<Schedule>>> {
    if let Some(looping) = op.downcast::<Loop>() {
        return Ok(vec![looping.plan(inputs)?]);
    }
    op.downcast::<Branch>().map_or(Ok(Vec::new()), |branch| branch.plans(inputs))
}
