//! Branches and loops. In a trace each is one op that holds its subgraphs. Where that cannot be, as when a subgraph
//! makes sequences or its shapes change, the condition is read and the steps are traced one by one.

use std::cell::RefCell;

use gannet_core::autograd::refs;
use gannet_core::{Device, Dtype, Result, Tensor, ir};
use gannet_graph::{traced_cond, traced_scan, traced_while_loop};

use super::Operator::Values;
use super::shape::padded_with;
use super::{Table, axis_of, length, moved, nearest, stack};
use crate::call::Call;
use crate::host;
use crate::kind::Kind;
use crate::program::{Graph, Value};

pub(super) const OPERATORS: Table = &[("If", Values(branch)), ("Loop", Values(repeat)), ("Scan", Values(scan))];

/// The element types of values that pass through a traced op, which knows only their tensors.
#[derive(Default)]
struct Kinds(RefCell<Option<Vec<Kind>>>);

impl Kinds {
    /// The tensors of `values`, which must have the same types each time.
    fn strip(&self, values: &[Value]) -> Result<Vec<Tensor>> {
        let (tensors, kinds): (Vec<_>, Vec<_>) = values.iter().map(Value::typed).collect::<Result<_>>()?;
        require!(*self.0.borrow_mut().get_or_insert(kinds.clone()) == kinds, Dtype, "the types of its values change");
        Ok(tensors.into_iter().cloned().collect())
    }

    fn restore(&self, tensors: &[&Tensor]) -> Vec<Value> {
        let kinds = self.0.borrow();
        tensors.iter().zip(kinds.iter().flatten()).map(|(&tensor, &kind)| Value::Tensor(tensor.clone(), kind)).collect()
    }
}

fn is_traced(call: &Call, index: usize) -> bool {
    call.value(index).and_then(Value::tensor).is_ok_and(|tensor| ir::symbol(tensor).is_some())
}

/// The one element of `value`, with no axes.
fn scalar(value: &Value, dtype: Dtype) -> Result<Tensor> {
    value.tensor()?.reshape(&[])?.cast(dtype)
}

fn branch(call: &Call) -> Result<Vec<Value>> {
    let side = |name: &str| call.interpreter.graph(call.subgraph(name)?, Vec::new());
    let as_one_op = || -> Result<Vec<Value>> {
        let kinds = Kinds::default();
        let yes = |_: &[&Tensor]| kinds.strip(&side("then_branch")?);
        let no = |_: &[&Tensor]| kinds.strip(&side("else_branch")?);
        call.interpreter.budget.counter()?;
        let results = traced_cond(&scalar(call.value(0)?, Dtype::Bool)?, [&yes, &no], &[])?;
        Ok(kinds.restore(&refs(&results)))
    };
    if is_traced(call, 0)
        && let Ok(outputs) = as_one_op()
    {
        return Ok(outputs);
    }
    side(if call.read_one(0)? { "then_branch" } else { "else_branch" })
}

/// From the carried values and a row of each scanned input, the next carried values and then the step's outputs.
type Step<'a> = dyn Fn(Vec<Value>, Vec<Value>) -> Result<Vec<Value>> + 'a;

/// The last carried values and then the outputs of all steps, stacked, as one op of a trace.
fn scan_as_one_op(step: &Step, carried: &[Value], scanned: &[Value], steps: usize) -> Result<Vec<Value>> {
    require!(ir::is_tracing() && steps > 1, Graph, "a plain loop serves");
    let [carry_kinds, row_kinds, output_kinds]: [Kinds; 3] = Default::default();
    let on_tensors = |carry: &[&Tensor], rows: &[&Tensor]| {
        let results = step(carry_kinds.restore(carry), row_kinds.restore(rows))?;
        Ok((carry_kinds.strip(&results[..carry.len()])?, output_kinds.strip(&results[carry.len()..])?))
    };
    let (carry, rows) = (carry_kinds.strip(carried)?, row_kinds.strip(scanned)?);
    let (last, outputs) = traced_scan(&on_tensors, &refs(&carry), &refs(&rows), steps.into())?;
    Ok([carry_kinds.restore(&refs(&last)), output_kinds.restore(&refs(&outputs))].concat())
}

/// [`scan_as_one_op`], one step after another.
fn scan_unrolled(step: &Step, body: &Graph, carried: &[Value], scanned: &[Value], steps: usize) -> Result<Vec<Value>> {
    let count = carried.len();
    let mut states = carried.to_vec();
    let mut histories = vec![Vec::new(); body.outputs.len() - count];
    for number in 0..steps {
        let row = |sequence: &Value| Ok(sequence.lend_kind(sequence.tensor()?.select(0, number as isize)?));
        states = step(states, scanned.iter().map(row).collect::<Result<_>>()?)?;
        for (history, value) in histories.iter_mut().zip(states.drain(count..)) {
            history.push(value);
        }
    }
    let outputs = histories.iter().enumerate().map(|(index, history)| stacked(body, count + index, history));
    states.into_iter().map(Ok).chain(outputs).collect()
}

/// The tensors of `values` on one device: that of any which is not on the host.
pub(super) fn gathered(values: &[Value]) -> Result<Vec<Tensor>> {
    let tensors = values.iter().map(Value::tensor).collect::<Result<Vec<_>>>()?;
    let device = tensors.iter().map(|tensor| tensor.device()).find(|&device| device != Device::Cpu);
    tensors.iter().map(|tensor| tensor.to(device.unwrap_or(Device::Cpu))).collect()
}

/// The values of all iterations along a new first axis. Of none, an empty tensor like the one that the body declares.
fn stacked(body: &Graph, output: usize, values: &[Value]) -> Result<Value> {
    let Some(first) = values.first() else { return body.output_ports[output].empty_stack().ok_or_else(undeclared) };
    Ok(first.lend_kind(stack(&gathered(values)?, 0)?))
}

fn undeclared() -> gannet_core::Error {
    fault!(Format, "it has no iterations, and its body does not declare the type of an output")
}

fn repeat(call: &Call) -> Result<Vec<Value>> {
    let body = call.subgraph("body")?;
    let mut carried = call.values.get(2..).unwrap_or_default().to_vec();
    let count = carried.len();
    require!(body.outputs.len() > count && body.inputs.len() > 1, Format, "its body has too few inputs or outputs");
    let ends_by_count = !call.has(1) || body.outputs[0] == body.inputs[1];
    let depends_on_values = !ends_by_count || is_traced(call, 0) || is_traced(call, 1);
    if depends_on_values
        && ir::is_tracing()
        && body.outputs.len() == 1 + count
        && let Ok(last) = while_as_one_op(call, body, &carried)
    {
        return Ok(last);
    }
    let limit = call.read_one_or(0, i64::MAX)?.max(0);
    let mut continues = call.read_one_or(1, true)?;
    // A loop that only its count can end is refused at once if that is too high.
    if ends_by_count && continues {
        call.interpreter.budget.spend(limit as u64)?;
        if let Ok(outputs) = count_as_one_op(call, body, &carried, nearest(limit) as usize) {
            return Ok(outputs);
        }
    }
    let mut histories = vec![Vec::new(); body.outputs.len() - 1 - count];
    let condition = Value::from(host::scalar(true)?);
    for iteration in 0..limit {
        if !continues {
            break;
        }
        if !ends_by_count {
            call.interpreter.budget.spend(1)?;
        }
        call.interpreter.budget.unroll(1)?;
        let arguments = [host::scalar(iteration)?.into(), condition.clone()].into_iter().chain(carried);
        let mut outputs = call.interpreter.graph(body, arguments.collect())?;
        histories.iter_mut().zip(outputs.drain(1 + count..)).for_each(|(history, value)| history.push(value));
        carried = outputs.split_off(1);
        if !ends_by_count {
            let condition = outputs[0].tensor()?;
            require!(condition.numel() == 1, Shape, "its condition is {:?}, not one element", condition.shape());
            continues = host::read(condition)?[0];
        }
    }
    let scanned = histories.iter().enumerate().map(|(index, history)| stacked(body, 1 + count + index, history));
    carried.into_iter().map(Ok).chain(scanned).collect()
}

/// A `Loop` of so many steps.
fn count_as_one_op(call: &Call, body: &Graph, carried: &[Value], steps: usize) -> Result<Vec<Value>> {
    let step = |mut arguments: Vec<Value>, _: Vec<Value>| {
        let next = arguments[0].tensor()?.add_scalar(1.0)?;
        arguments.insert(1, host::scalar(true)?.into());
        let mut results = call.interpreter.graph(body, arguments)?;
        results[0] = next.into();
        Ok(results)
    };
    Ok(scan_as_one_op(&step, &[&[host::scalar(0i64)?.into()], carried].concat(), &[], steps)?.split_off(1))
}

/// A `Loop` that stacks no outputs. Its state is the number of the step, the condition and the carried values.
fn while_as_one_op(call: &Call, body: &Graph, carried: &[Value]) -> Result<Vec<Value>> {
    let on_host = |value: &Value, dtype: Dtype| scalar(value, dtype)?.to(Device::Cpu);
    let limit = if call.has(0) { on_host(call.value(0)?, Dtype::I64)? } else { host::scalar(i64::MAX)? };
    let condition = if call.has(1) { on_host(call.value(1)?, Dtype::Bool)? } else { host::scalar(true)? };
    let kinds = Kinds::default();
    let test = |state: &[&Tensor]| state[0].lt(&limit)?.and(state[1]);
    let step = |state: &[&Tensor]| {
        call.interpreter.budget.spend(1)?;
        let mut results = call.interpreter.graph(body, kinds.restore(state))?;
        let condition = if call.has(1) { on_host(&results[0], Dtype::Bool)? } else { state[1].clone() };
        results[0] = condition.into();
        results.insert(0, state[0].add_scalar(1.0)?.into());
        kinds.strip(&results)
    };
    call.interpreter.budget.counter()?;
    let first = kinds.strip(&[&[host::scalar(0i64)?.into(), condition.into()], carried].concat())?;
    let last = traced_while_loop(&test(&refs(&first))?, &test, &step, &refs(&first))?;
    Ok(kinds.restore(&refs(&last)).split_off(2))
}

fn scan(call: &Call) -> Result<Vec<Value>> {
    if call.opset >= 9 {
        return scan_one(call, &call.values, "scan_input_directions");
    }
    // Opset 8 scans each item of a batch, up to its own length.
    let inputs = call.values.get(1..).unwrap_or_default();
    let lengths = call.read_optional::<i64>(0)?;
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
    results.iter().enumerate().map(|(index, result)| stacked(call.subgraph("body")?, index, result)).collect()
}

fn scan_one(call: &Call, inputs: &[Value], directions: &str) -> Result<Vec<Value>> {
    let body = call.subgraph("body")?;
    let scanned = call.count("num_scan_inputs", None)?;
    let count = inputs.len().checked_sub(scanned).filter(|&count| count <= body.outputs.len());
    let count = count.ok_or_else(|| fault!(Format, "it has too few inputs, or its body too few outputs"))?;
    let setting =
        |name, index: usize| call.ints(name).map(|list| list.and_then(|list| list.get(index).copied()).unwrap_or(0));
    let in_order = |(index, value): (usize, &Value)| {
        let x = value.tensor()?;
        let x = moved(x, axis_of(setting("scan_input_axes", index)?, x.rank())?, 0)?;
        if setting(directions, index)? == 0 { Ok(x) } else { x.flip(&[0]) }
    };
    let sequences = inputs[count..].iter().enumerate().map(in_order).collect::<Result<Vec<_>>>()?;
    let steps = sequences[0].shape()[0];
    require!(sequences.iter().all(|x| x.shape()[0] == steps), Shape, "its scanned inputs differ in length");
    call.interpreter.budget.spend(steps as u64)?;
    let sequences: Vec<_> = inputs[count..].iter().zip(sequences).map(|(input, x)| input.lend_kind(x)).collect();
    let step = |states: Vec<Value>, rows: Vec<Value>| call.interpreter.graph(body, [states, rows].concat());
    let mut results = scan_as_one_op(&step, &inputs[..count], &sequences, steps).or_else(|_| {
        call.interpreter.budget.unroll(steps as u64)?;
        scan_unrolled(&step, body, &inputs[..count], &sequences, steps)
    })?;
    for (index, output) in results[count..].iter_mut().enumerate() {
        let x = output.tensor()?;
        let x = if setting("scan_output_directions", index)? == 0 { x.clone() } else { x.flip(&[0])? };
        *output = output.lend_kind(moved(&x, 0, axis_of(setting("scan_output_axes", index)?, x.rank())?)?);
    }
    Ok(results)
}
