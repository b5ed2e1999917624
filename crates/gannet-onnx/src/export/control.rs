//! Loops and branches, as `Scan`, `Loop` and `If`.

use gannet_core::ir::base::Length;
use gannet_core::ir::base::dtype::part_type;
use gannet_core::ir::{self, Spec};
use gannet_core::ops::from_parts;
use gannet_core::{Dtype, Result, Tensor};
use gannet_graph::{Branch, Loop};

use super::draft::{Body, Declaration, Node, Value, int, ints};
use super::recorder::{Recorder, declared, stored_shape};
use crate::INTERNAL;

fn dtypes(specs: &[Spec]) -> Vec<Dtype> {
    specs.iter().map(|spec| part_type(spec.dtype)).collect()
}

pub(super) fn branch(to: &Recorder, branch: &Branch, x: &[Tensor], outputs: &[Spec]) -> Result<Vec<Value>> {
    let mut subgraphs = Vec::new();
    for (name, side) in ["then_branch", "else_branch"].into_iter().zip(branch.sides()) {
        subgraphs.push(to.subgraph(name, &|| Ok([Vec::new(), to.call(side, &x[1..])?]))?);
    }
    let node = Node { op: "If".into(), inputs: to.values(&x[..1])?, subgraphs, ..Node::default() };
    Ok(to.multi_output(node, &dtypes(outputs)))
}

fn new_input(to: &Recorder, spec: &Spec) -> (Value, Declaration) {
    (to.push(Body::Input, part_type(spec.dtype)), declared(spec, &[]))
}

/// The inputs and the outputs of one step, which takes the invariants from the graph around it.
fn step(to: &Recorder, looping: &Loop, x: &[Tensor]) -> Result<[Vec<(Value, Declaration)>; 2]> {
    let mut inputs = Vec::new();
    let mut arguments = x[..looping.carry().start].to_vec();
    for (place, whole) in x.iter().enumerate().skip(looping.carry().start) {
        let lengths = ir::spec(whole).lengths();
        let is_scanned = place >= looping.carry().end;
        let shape = if is_scanned { &lengths[1..] } else { &lengths[..] };
        let spec = Spec::packed_open(INTERNAL, shape, whole.dtype())?;
        let input = new_input(to, &spec);
        arguments.push(from_parts(&to.tensor(input.0, &stored_shape(&spec))?, spec.dtype)?);
        inputs.push(input);
    }
    Ok([inputs, to.call(looping.body(), &arguments)?])
}

pub(super) fn write_loop(to: &Recorder, looping: &Loop, x: &[Tensor], outputs: &[Spec]) -> Result<Vec<Value>> {
    let inputs = to.values(&x[looping.carry().start..])?;
    let has_scanned_inputs = x.len() > looping.carry().end;
    if looping.length == Some(Length::ZERO) {
        without_steps(to, looping, inputs, outputs)
    } else if has_scanned_inputs {
        as_scan(to, looping, x, inputs, outputs)
    } else {
        as_loop(to, looping, x, inputs, outputs)
    }
}

/// The carry as it came in, and empty stacks.
fn without_steps(to: &Recorder, looping: &Loop, mut inputs: Vec<Value>, outputs: &[Spec]) -> Result<Vec<Value>> {
    let carried = looping.carry().len();
    inputs.truncate(carried);
    for stacked in &outputs[carried..] {
        inputs.push(to.expand(to.number(0.0, part_type(stacked.dtype)), &stored_shape(stacked))?);
    }
    Ok(inputs)
}

fn as_scan(to: &Recorder, looping: &Loop, x: &[Tensor], inputs: Vec<Value>, outputs: &[Spec]) -> Result<Vec<Value>> {
    let scanned = x.len() - looping.carry().end;
    let stacked = outputs.len() - looping.carry().len();
    let directions = |name: &str, count: usize| ints(name, &vec![looping.reverse.into(); count]);
    let mut attributes = vec![int("num_scan_inputs", scanned as i64), directions("scan_input_directions", scanned)];
    if stacked > 0 {
        attributes.push(directions("scan_output_directions", stacked));
    }
    let subgraphs = vec![to.subgraph("body", &|| step(to, looping, x))?];
    Ok(to.multi_output(Node { op: "Scan".into(), inputs, attributes, subgraphs }, &dtypes(outputs)))
}

fn as_loop(to: &Recorder, looping: &Loop, x: &[Tensor], inputs: Vec<Value>, outputs: &[Spec]) -> Result<Vec<Value>> {
    // The body of a `Loop` first takes the number of the step and the condition, and first gives the condition.
    let body = to.subgraph("body", &|| {
        let number = new_input(to, &Spec::packed(INTERNAL, &[], Dtype::I64)?);
        let condition = new_input(to, &Spec::packed(INTERNAL, &[], Dtype::Bool)?);
        let [inputs, results] = step(to, looping, x)?;
        let next_condition = if looping.length.is_some() { condition.clone() } else { results[0].clone() };
        Ok([[vec![number, condition], inputs].concat(), [vec![next_condition], results].concat()])
    })?;
    let count_and_condition = match looping.length {
        Some(length) => [to.count(length)?, to.number(1.0, Dtype::Bool)],
        None => [to.absent(), inputs[0]],
    };
    let inputs = [&count_and_condition[..], &inputs].concat();
    let node = Node { op: "Loop".into(), inputs, subgraphs: vec![body], ..Node::default() };
    let mut values = to.multi_output(node, &dtypes(outputs));
    if looping.reverse {
        for (stacked, spec) in values.iter_mut().zip(outputs).skip(looping.carry().len()) {
            *stacked = to.value(&to.tensor(*stacked, &stored_shape(spec))?.flip(&[0])?)?;
        }
    }
    Ok(values)
}
