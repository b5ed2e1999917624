//! Closures as the functions of a loop or a branch. Each of these fails, with nothing changed, if they cannot be.

use gannet_base::Length;
use gannet_core::autograd::with_recording;
use gannet_core::ir::{self, Argument, Func, Function, Region, RegionKind};
use gannet_core::{Dim, Result, Tensor, Var, ensure};

use super::branch::Branch;
use super::check::{checked_length, checked_test, expect_alike, expect_specs_alike};
use super::looping::{Loop, row_of};
use crate::refs;
use crate::subroutine::{packed, specs_of, tracked_arguments};

/// One step of a scan: from the carry and a row of each input to the next carry and the step's outputs.
pub type Step<'a> = dyn Fn(&[&Tensor], &[&Tensor]) -> Result<(Vec<Tensor>, Vec<Tensor>)> + 'a;

/// Whether a loop goes on.
pub type Test<'a> = dyn Fn(&[&Tensor]) -> Result<Tensor> + 'a;

/// [`scan`](super::scan) as one op.
#[track_caller]
pub fn traced_scan(step: &Step, carry: &[&Tensor], xs: &[&Tensor], length: Dim) -> Result<(Vec<Tensor>, Vec<Tensor>)> {
    let body = |arguments: &[&Tensor]| {
        let (state, rows) = arguments.split_at(carry.len());
        let (next, outputs) = step(state, rows)?;
        expect_alike("scan", "carry", state, &next)?;
        Ok([next, outputs].concat())
    };
    let mut last = traced_loop("scan", &body, carry, xs, Some(checked_length(xs, length)?))?;
    let outputs = last.split_off(carry.len());
    Ok((last, outputs))
}

/// [`while_loop`](super::while_loop) as one op, given its first test.
#[track_caller]
pub fn traced_while_loop(goes_on: &Tensor, test: &Test, body: &Function, state: &[&Tensor]) -> Result<Vec<Tensor>> {
    const OP: &str = "while_loop";
    let step = |arguments: &[&Tensor]| {
        let mut next = body(&arguments[1..])?;
        expect_alike(OP, "state", &arguments[1..], &next)?;
        next.insert(0, checked_test(OP, &test(&refs(&next))?)?.to(goes_on.device())?);
        Ok(next)
    };
    Ok(traced_loop(OP, &step, &[&[goes_on], state].concat(), &[], None)?.split_off(1))
}

/// The last carry and the stacked outputs of a `body` that takes the carry and rows, and gives the carry and outputs.
#[track_caller]
fn traced_loop(
    op: &'static str,
    body: &Function,
    carry: &[&Tensor],
    xs: &[&Tensor],
    length: Option<Length>,
) -> Result<Vec<Tensor>> {
    let Region { func, captures, state, .. } = settled_body(op, body, carry, xs)?;
    let held: Vec<_> = state.iter().map(Var::get).collect();
    let (own, for_state) = func.results.split_at(func.results.len() - state.len());
    let results = [&own[..carry.len()], for_state, &own[carry.len()..]].concat();
    let final_specs: Vec<_> = for_state.iter().map(|result| func.specs[result.value]).collect();
    expect_specs_alike(op, "Var", &specs_of(&refs(&held)), &final_specs)?;

    // The op takes what the body uses from outside, the carry with the `Var`s that it writes, and then the rows.
    let (carried, rest) = func.inputs.split_at(carry.len());
    let (rows, rest) = rest.split_at(xs.len());
    let (of_state, outside) = rest.split_at(state.len());
    let inputs = [&refs(&captures), carry, &refs(&held), xs].concat();
    let body = func.extract(&[outside, carried, of_state, rows].concat(), &[], &results, 0..func.nodes.len()).func;
    let mut outputs = Loop::new(body, captures.len(), carry.len() + state.len(), length).apply(&inputs)?;
    store(op, &state, outputs.drain(carry.len()..carry.len() + state.len()).collect())?;
    Ok(outputs)
}

/// The trace of `body` in which every carry that can be tracked is, and every `Var` that it writes is carried.
#[track_caller]
fn settled_body(op: &'static str, body: &Function, carry: &[&Tensor], xs: &[&Tensor]) -> Result<Region> {
    let argument = |tensor: &Tensor| Argument { spec: packed(ir::spec(tensor)), tracked: tensor.requires_grad() };
    let mut arguments: Vec<_> = carry.iter().map(|tensor| argument(tensor)).collect();
    for x in xs {
        arguments.push(Argument { spec: row_of(ir::spec(x))?, tracked: x.requires_grad() });
    }
    let mut state = Vec::<Var>::new();
    loop {
        let region = ir::region(op, RegionKind::Loop, &arguments, &state, body)?;
        expect_no_switches(op, &region)?;
        let mut is_settled = region.state.len() == state.len();
        let tracked = region.func.tracked_results(&vec![true; region.func.inputs.len()]);
        for (argument, tracked) in arguments[..carry.len()].iter_mut().zip(tracked) {
            is_settled &= argument.tracked || !tracked;
            argument.tracked |= tracked;
        }
        if is_settled {
            return Ok(region);
        }
        arguments.extend(region.state[state.len()..].iter().map(|var| argument(&var.get())));
        state = region.state;
    }
}

/// [`cond`](super::cond) as one op, for a `test` with no axes.
#[track_caller]
pub fn traced_cond(test: &Tensor, [yes, no]: [&Function; 2], operands: &[&Tensor]) -> Result<Vec<Tensor>> {
    const OP: &str = "cond";
    let trace = |branch: &Function, state: &[Var]| {
        let region = ir::region(OP, RegionKind::Block, &[], state, &|_| branch(operands))?;
        expect_no_switches(OP, &region).map(|()| region)
    };
    let mut first = trace(yes, &[])?;
    let second = trace(no, &first.state)?;
    if second.state.len() > first.state.len() {
        first = trace(yes, &second.state)?;
    }
    let (a, b) = (first.func.result_specs(), second.func.result_specs());
    expect_specs_alike(OP, "result", &a, &b)?;
    let is_alike = a.iter().zip(&b).all(|(a, b)| a.open.is_some() == b.open.is_some());
    ensure!(is_alike, Shape, OP, "a result of one branch has an open axis, and that of the other has not");

    // Both branches take all that either uses.
    let mut inputs = first.captures.clone();
    let first_places: Vec<_> = (0..inputs.len()).collect();
    let mut second_places = Vec::new();
    for capture in &second.captures {
        let known = first.captures.iter().position(|input| ir::is_same_value(input, capture));
        second_places.push(known.unwrap_or(inputs.len()));
        if known.is_none() {
            inputs.push(capture.clone());
        }
    }
    let arguments = tracked_arguments(&specs_of(&refs(&inputs)));
    let on_all = |func: &Func, places: &[usize]| {
        let call = |all: &[&Tensor]| func.call(&places.iter().map(|&place| all[place]).collect::<Vec<_>>());
        with_recording(true, || Func::closed(&arguments, &call))
    };
    let branch = Branch::new(on_all(&first.func, &first_places)?, on_all(&second.func, &second_places)?);
    let mut results = branch.apply(test, &refs(&inputs))?;
    store(OP, &second.state, results.split_off(second.result_count()))?;
    Ok(results)
}

fn expect_no_switches(op: &'static str, region: &Region) -> Result<()> {
    let cause = "it leaves a Var frozen or unfrozen, or a module in another mode";
    ensure!(region.switches.is_empty(), Graph, op, "its function cannot be traced by itself, because {cause}");
    Ok(())
}

fn store(op: &'static str, state: &[Var], values: Vec<Tensor>) -> Result<()> {
    ir::modify_vars(op, &state.iter().collect::<Vec<_>>(), |held| {
        held.iter_mut().zip(values).for_each(|(old, new)| *old = new.detach());
        Ok(())
    })
}
