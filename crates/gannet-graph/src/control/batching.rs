//! Loops and branches for a whole batch.
//!
//! Where examples diverge, all run each function and keep only what is theirs. One that should not run it is given
//! the operands of one that should, so that it cannot fail, loop for ever, or spoil a shared gradient with NaN.

use gannet_base::Length;
use gannet_core::autograd::with_recording;
use gannet_core::ir::{Batch, Effects, Func, Function};
use gannet_core::{Dtype, Result, Tensor};

use super::looping::{Body, row_of};
use super::{Branch, Loop};
use crate::refs;
use crate::subroutine::{specs_of, splat, tracked_arguments};

pub(super) fn of_loop(op: &Loop, batch: &Batch) -> Result<Vec<Tensor>> {
    let (func, carry) = (op.body(), op.carry());
    let mut mapped = batch.mapped.to_vec();
    let of_results = |marks: &[bool]| {
        let dependents = func.dependents(marks);
        func.results.iter().map(|result| dependents[result.value]).collect()
    };
    op.body.propagate(&mut mapped, &of_results);
    let diverges = op.length.is_none() && mapped[carry.start];
    if diverges {
        mapped[carry.clone()].fill(true);
    }
    let mut inputs = Vec::new();
    for (index, &input) in batch.inputs.iter().enumerate() {
        inputs.push(if !mapped[index] {
            input.clone()
        } else if index < carry.end {
            batch.repeated(index)?
        } else {
            input.swap_axes(0, 1)?
        });
    }
    if diverges {
        return until_all_stop(op, Batch { inputs: &refs(&inputs), mapped: &mapped, size: batch.size });
    }

    let mut specs = specs_of(&refs(&inputs));
    for spec in &mut specs[carry.end..] {
        *spec = row_of(spec)?;
    }
    let is_mapped = [&mapped[carry.clone()], &of_results(&mapped)[carry.len()..]].concat();
    let step = with_recording(true, || {
        Func::closed(&tracked_arguments(&specs), &|inputs| {
            let (results, marks) = Batch { inputs, mapped: &mapped, size: batch.size }.interpret(func)?;
            let fitted = |port: usize| {
                if is_mapped[port] && !marks[port] { batch.spread(&results[port]) } else { Ok(results[port].clone()) }
            };
            (0..results.len()).map(fitted).collect()
        })
    })?;
    let outputs = Loop { body: Body::new(step, carry.start, carry.len(), None), ..*op }.apply(&refs(&inputs))?;
    let with_examples_first = |(port, output): (usize, Tensor)| {
        if !is_mapped[port] {
            batch.spread(&output)
        } else if port < carry.len() {
            Ok(output)
        } else {
            output.swap_axes(0, 1)
        }
    };
    outputs.into_iter().enumerate().map(with_examples_first).collect()
}

/// A loop that goes on while any example does. The whole carry is mapped.
fn until_all_stop(op: &Loop, batch: Batch) -> Result<Vec<Tensor>> {
    let first = op.carry().start;
    let any_goes_on = batch.inputs[first].any(None, false)?;
    let mut inputs = batch.inputs.to_vec();
    inputs.insert(first, &any_goes_on);
    let step = closed(&inputs, &|arguments| {
        let inputs = [&arguments[..first], &arguments[first + 1..]].concat();
        let goes_on = inputs[first];
        let batch = Batch { inputs: &inputs, ..batch };
        let results = if needs_substitutes(op.body(), &batch) {
            with_substitutes(op.body(), &batch, goes_on)
        } else {
            batch.call(op.body())
        };
        let keep = |(new, old): (Tensor, &&Tensor)| per_example(goes_on, &new)?.where_cond(&new, old);
        let mut next = results?.into_iter().zip(&inputs[first..]).map(keep).collect::<Result<Vec<_>>>()?;
        next.insert(0, next[0].any(None, false)?);
        Ok(next)
    })?;
    Ok(Loop::new(step, first, op.carry().len() + 1, None).apply(&inputs)?.split_off(1))
}

pub(super) fn of_branch(op: &Branch, batch: &Batch) -> Result<Vec<Tensor>> {
    let test = batch.inputs[0];
    let [yes, no] = op.sides();
    let operands = Batch { inputs: &batch.inputs[1..], mapped: &batch.mapped[1..], size: batch.size };
    if !batch.mapped[0] {
        let side = |func: &Func| closed(operands.inputs, &|inputs| Batch { inputs, ..operands }.call(func));
        return Branch::new(side(yes)?, side(no)?).apply(test, operands.inputs);
    }
    let if_true = for_chosen(yes, &operands, test)?;
    let if_false = for_chosen(no, &operands, &test.not()?)?;
    if_true.iter().zip(&if_false).map(|(a, b)| per_example(test, a)?.where_cond(a, b)).collect()
}

/// The results of `func`, which are right for the examples that are `chosen`.
fn for_chosen(func: &Func, batch: &Batch, chosen: &Tensor) -> Result<Vec<Tensor>> {
    if !needs_substitutes(func, batch) {
        return batch.call(func);
    }
    let inputs = [&[chosen], batch.inputs].concat();
    let some = closed(&inputs, &|inputs| with_substitutes(func, &Batch { inputs: &inputs[1..], ..*batch }, inputs[0]))?;
    let none = closed(&inputs, &|_| some.result_specs().iter().map(|spec| splat(spec, 0.0)).collect())?;
    Branch::new(some, none).apply(&chosen.any(None, false)?, &inputs)
}

fn needs_substitutes(func: &Func, batch: &Batch) -> bool {
    let is_differentiated = func.results.iter().any(|result| result.flows);
    let may_fail_or_hang = func.effects() >= Effects::CanFail || func.any_op(&|op| op.routine().is_some());
    batch.size != Length::ZERO && (is_differentiated || may_fail_or_hang)
}

/// The results of `func`, with the first example that is `chosen` in the place of each that is not.
fn with_substitutes(func: &Func, batch: &Batch, chosen: &Tensor) -> Result<Vec<Tensor>> {
    let first = chosen.cast(Dtype::I64)?.argmax(0, true)?;
    let substitute = |(&input, &mapped): (&&Tensor, &bool)| {
        if !mapped {
            return Ok(input.clone());
        }
        per_example(chosen, input)?.where_cond(input, &input.detach().index_select(0, &first.to(input.device())?)?)
    };
    let inputs = batch.inputs.iter().zip(batch.mapped).map(substitute).collect::<Result<Vec<_>>>()?;
    Batch { inputs: &refs(&inputs), ..*batch }.call(func)
}

/// One truth value for each example, so that they broadcast against `values`.
fn per_example(truths: &Tensor, values: &Tensor) -> Result<Tensor> {
    (1..values.rank()).try_fold(truths.to(values.device())?, |truths, _| truths.unsqueeze(1))
}

/// The trace of `function` for arguments like `inputs`, with every gradient that it allows.
fn closed(inputs: &[&Tensor], function: &Function) -> Result<Func> {
    with_recording(true, || Func::closed(&tracked_arguments(&specs_of(inputs)), function))
}
