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
    Ok(to.several(node, &dtypes(outputs)))
}

fn new_input(to: &Recorder, spec: &Spec) -> (Value, Declaration) {
    (to.push(Body::Input, part_type(spec.dtype)), declared(spec))
}

/// The inputs and the outputs of one step, which takes the invariants from the graph around it.
fn step(to: &Recorder, looping: &Loop, x: &[Tensor]) -> Result<[Vec<(Value, Declaration)>; 2]> {
    let (mut inputs, mut arguments) = (Vec::new(), x[..looping.carry().start].to_vec());
    for (place, whole) in x.iter().enumerate().skip(looping.carry().start) {
        let shape = &ir::spec(whole).lengths()[usize::from(place >= looping.carry().end)..];
        let spec = Spec::packed_open(INTERNAL, shape, whole.dtype())?;
        let input = new_input(to, &spec);
        arguments.push(from_parts(&to.tensor(input.0, &stored_shape(&spec))?, spec.dtype)?);
        inputs.push(input);
    }
    Ok([inputs, to.call(looping.body(), &arguments)?])
}

pub(super) fn looping(to: &Recorder, looping: &Loop, x: &[Tensor], outputs: &[Spec]) -> Result<Vec<Value>> {
    let (carry, rows) = (looping.carry(), x.len() - looping.carry().end);
    let mut inputs = to.values(&x[carry.start..])?;
    if looping.length == Some(Length::ZERO) {
        inputs.truncate(carry.len());
        for stacked in &outputs[carry.len()..] {
            inputs.push(to.expand(to.number(0.0, part_type(stacked.dtype)), &stored_shape(stacked))?);
        }
        return Ok(inputs);
    }
    if rows > 0 {
        let directions =
            |name: &str, count: usize| (count > 0).then(|| ints(name, &vec![looping.reverse.into(); count]));
        let mut attributes = vec![int("num_scan_inputs", rows as i64)];
        attributes.extend(directions("scan_input_directions", rows));
        attributes.extend(directions("scan_output_directions", outputs.len() - carry.len()));
        let subgraphs = vec![to.subgraph("body", &|| step(to, looping, x))?];
        return Ok(to.several(Node { op: "Scan".into(), inputs, attributes, subgraphs }, &dtypes(outputs)));
    }
    // The body of a `Loop` first takes the number of the step and the condition, and first gives the condition.
    let body = to.subgraph("body", &|| {
        let [number, condition] = [Dtype::I64, Dtype::Bool].map(|dtype| Spec::packed(INTERNAL, &[], dtype));
        let (number, condition) = (new_input(to, &number?), new_input(to, &condition?));
        let [inputs, results] = step(to, looping, x)?;
        let goes_on = if looping.length.is_some() { condition.clone() } else { results[0].clone() };
        Ok([[vec![number, condition], inputs].concat(), [vec![goes_on], results].concat()])
    })?;
    let control = match looping.length {
        Some(length) => [to.count(length)?, to.number(1.0, Dtype::Bool)],
        None => [to.absent(), inputs[0]],
    };
    let node =
        Node { op: "Loop".into(), inputs: [&control[..], &inputs].concat(), subgraphs: vec![body], ..Node::default() };
    let mut values = to.several(node, &dtypes(outputs));
    for (stacked, spec) in values.iter_mut().zip(outputs).skip(carry.len()).filter(|_| looping.reverse) {
        *stacked = to.value(&to.tensor(*stacked, &stored_shape(spec))?.flip(&[0])?)?;
    }
    Ok(values)
}
