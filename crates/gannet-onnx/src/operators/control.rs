//! Branches and loops. Conditions are read on the host, so under `compile` those that are known are unrolled.

use gannet_core::{Device, Result, Tensor};

use super::Operator::Values;
use super::shape::padded_with;
use super::{Table, axis_of, length, stack};
use crate::call::Call;
use crate::host;
use crate::program::{Graph, Value};

pub(super) const OPERATORS: Table = &[("If", Values(branch)), ("Loop", Values(repeat)), ("Scan", Values(scan))];

fn branch(call: &Call) -> Result<Vec<Value>> {
    call.interpreter.graph(call.subgraph(if call.read_one(0)? { "then_branch" } else { "else_branch" })?, Vec::new())
}

/// The tensors of `values` on one device: that of any which is not on the host.
pub(super) fn gathered(values: &[Value]) -> Result<Vec<Tensor>> {
    let tensors = values.iter().map(Value::tensor).collect::<Result<Vec<_>>>()?;
    let device = tensors.iter().map(|tensor| tensor.device()).find(|&device| device != Device::Cpu);
    tensors.iter().map(|tensor| tensor.to(device.unwrap_or(Device::Cpu))).collect()
}

/// The values of all iterations along a new `axis`. Of none, an empty tensor like the one that the body declares.
fn stacked(body: &Graph, output: usize, values: &[Value], axis: i64) -> Result<Value> {
    let Some(first) = values.first() else { return body.empty_outputs[output].clone().ok_or_else(undeclared) };
    Ok(first.lend_kind(stack(&gathered(values)?, axis_of(axis, first.tensor()?.rank() + 1)?)?))
}

fn undeclared() -> gannet_core::Error {
    fault!(Format, "it has no iterations, and its body does not declare the type of an output")
}

fn repeat(call: &Call) -> Result<Vec<Value>> {
    let (body, mut carried) = (call.subgraph("body")?, call.values.get(2..).unwrap_or_default().to_vec());
    let count = carried.len();
    require!(body.outputs.len() > count && body.inputs.len() > 1, Format, "its body has too few inputs or outputs");
    let (limit, mut goes_on) = (call.read_one_or(0, i64::MAX)?.max(0), call.read_one_or(1, true)?);
    // A loop that only its count can end is refused at once if that is too high.
    let is_counted = !call.has(1) || body.outputs[0] == body.inputs[1];
    if is_counted && goes_on {
        call.interpreter.iterate(limit as u64)?;
    }
    let (mut histories, condition) =
        (vec![Vec::new(); body.outputs.len() - 1 - count], Value::from(host::scalar(true)?));
    for iteration in 0..limit {
        if !goes_on {
            break;
        }
        call.interpreter.iterate((!is_counted).into())?;
        let arguments = [host::scalar(iteration)?.into(), condition.clone()].into_iter().chain(carried);
        let mut outputs = call.interpreter.graph(body, arguments.collect())?;
        histories.iter_mut().zip(outputs.drain(1 + count..)).for_each(|(history, value)| history.push(value));
        carried = outputs.split_off(1);
        if !is_counted {
            let condition = outputs[0].tensor()?;
            require!(condition.numel() == 1, Shape, "its condition is {:?}, not one element", condition.shape());
            goes_on = host::read(condition)?[0];
        }
    }
    let scanned = histories.iter().enumerate().map(|(index, history)| stacked(body, 1 + count + index, history, 0));
    carried.into_iter().map(Ok).chain(scanned).collect()
}

fn scan(call: &Call) -> Result<Vec<Value>> {
    if call.opset >= 9 {
        return scan_one(call, &call.values, "scan_input_directions");
    }
    // Opset 8 scans each item of a batch, up to its own length.
    let (inputs, lengths) = (call.values.get(1..).unwrap_or_default(), call.read_optional::<i64>(0)?);
    let states = inputs.len().saturating_sub(call.count("num_scan_inputs", None)?);
    let &[batch, steps, ..] = call.value(1 + states)?.tensor()?.shape() else {
        return Err(fault!(Shape, "a scanned input has fewer than two axes"));
    };
    call.interpreter.iterate(batch as u64)?;
    let mut results = vec![Vec::new(); call.subgraph("body")?.outputs.len()];
    for item in 0..batch {
        let len = lengths.as_ref().map_or(Ok(steps), |lengths| length(lengths.get(item).copied().unwrap_or(-1)))?;
        let part = |(index, value): (usize, &Value)| {
            let part = value.tensor()?.select(0, item as isize)?;
            Ok(value.lend_kind(if index < states { part } else { part.narrow(0, 0, len)? }))
        };
        let parts = inputs.iter().enumerate().map(part).collect::<Result<Vec<_>>>()?;
        for (index, (result, value)) in results.iter_mut().zip(scan_one(call, &parts, "directions")?).enumerate() {
            let missing_steps = if index < states { 0 } else { (steps - len) as i64 };
            result.push(value.lend_kind(padded_with(value.tensor()?, 0, [0, missing_steps], 0.0)?));
        }
    }
    results.iter().enumerate().map(|(index, result)| stacked(call.subgraph("body")?, index, result, 0)).collect()
}

fn scan_one(call: &Call, inputs: &[Value], directions: &str) -> Result<Vec<Value>> {
    let (body, scanned) = (call.subgraph("body")?, call.count("num_scan_inputs", None)?);
    let count = inputs.len().checked_sub(scanned).filter(|&count| count <= body.outputs.len());
    let count = count.ok_or_else(|| fault!(Format, "it has too few inputs, or its body too few outputs"))?;
    let setting =
        |name, index: usize| call.ints(name).map(|list| list.and_then(|list| list.get(index).copied()).unwrap_or(0));
    let in_order = |(index, value): (usize, &Value)| {
        let x = value.tensor()?;
        let x = super::moved(x, axis_of(setting("scan_input_axes", index)?, x.rank())?, 0)?;
        if setting(directions, index)? == 0 { Ok(x) } else { x.flip(&[0]) }
    };
    let sequences = inputs[count..].iter().enumerate().map(in_order).collect::<Result<Vec<_>>>()?;
    let steps = sequences[0].shape()[0];
    require!(sequences.iter().all(|x| x.shape()[0] == steps), Shape, "its scanned inputs differ in length");
    call.interpreter.iterate(steps as u64)?;
    let (mut states, mut histories) = (inputs[..count].to_vec(), vec![Vec::new(); body.outputs.len() - count]);
    for step in 0..steps {
        for (sequence, input) in sequences.iter().zip(&inputs[count..]) {
            states.push(input.lend_kind(sequence.select(0, step as isize)?));
        }
        states = call.interpreter.graph(body, states)?;
        histories.iter_mut().zip(states.drain(count..)).for_each(|(history, value)| history.push(value));
    }
    for (index, mut history) in histories.into_iter().enumerate() {
        if setting("scan_output_directions", index)? != 0 {
            history.reverse();
        }
        states.push(stacked(body, count + index, &history, setting("scan_output_axes", index)?)?);
    }
    Ok(states)
}
