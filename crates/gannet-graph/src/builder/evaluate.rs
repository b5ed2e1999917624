//! Turning a graph back into calls of tensor ops, on values or on symbols.

use gannet_core::autograd::{grad_tracked, is_recording, variable, with_recording};
use gannet_core::ir::{self, Argument, Function, Spec};
use gannet_core::{Result, Tensor, ensure, error};

use super::graph::Body;
use super::registry::{Kernels, UserKernel, built_in};
use super::{Graph, Node};
use crate::refs;

/// What `function` gives on `arguments`, without running it.
pub(super) fn result_specs(arguments: &[Argument], function: &Function) -> Result<Vec<Spec>> {
    let (trace, outcome) = ir::trace(arguments, ir::Options::default(), function);
    outcome.map(|()| trace.func.result_specs())
}

/// The value of every node, given those of the inputs in order.
pub(crate) fn evaluate(graph: &Graph, inputs: &[&Tensor], kernels: &Kernels) -> Result<Vec<Tensor>> {
    let mut differentiated = vec![false; graph.nodes.len()];
    for node in graph.nodes().filter(|node| matches!(node.body, Body::Gradients)) {
        node.inputs[1..].iter().for_each(|id| differentiated[id.index] = true);
    }
    // Tracking that the graph's own gradient nodes need is switched on even inside `no_grad`.
    with_recording(is_recording() || differentiated.contains(&true), || {
        let mut inputs = inputs.iter();
        let mut values = Vec::<Tensor>::with_capacity(graph.nodes.len());
        while let Some(node) = graph.nodes.get(values.len()) {
            let results = match &node.body {
                Body::Input(_) => inputs.next().into_iter().copied().cloned().collect(),
                _ => compute(node, &operands(node, &values), kernels)?,
            };
            let expected =
                1 + graph.nodes[values.len() + 1..].iter().take_while(|next| matches!(next.body, Body::Port)).count();
            let (id, name, count) = (node.id, node.name(), results.len());
            ensure!(count == expected, Graph, "execute", "node {id} ({name:?}) gave {count} results, not {expected}");
            for result in results {
                // Each is tracked apart from any other node that happens to hold the same tensor.
                let is_differentiated = differentiated[values.len()];
                values.push(if is_differentiated { variable(&result.with_requires_grad())? } else { result });
            }
        }
        Ok(values)
    })
}

/// A node's operands, cut off from the gradient graph where they were when it was traced.
fn operands(node: &Node, values: &[Tensor]) -> Vec<Tensor> {
    let operand = |(position, id): (usize, &crate::NodeId)| match &node.body {
        Body::Op { flows, .. } if !flows[position] => values[id.index].detach(),
        _ => values[id.index].clone(),
    };
    node.inputs.iter().enumerate().map(operand).collect()
}

fn compute(node: &Node, operands: &[Tensor], kernels: &Kernels) -> Result<Vec<Tensor>> {
    let id = node.id;
    let kind = node.op;
    let inputs = refs(operands);
    let at_node = |error: gannet_core::Error| {
        gannet_core::Error::new(error.kind(), error.op().to_owned(), format!("at node {id}: {}", error.message()))
    };
    if !matches!(kind, super::OpKind::Other | super::OpKind::Constant) {
        let missing = || error!(Unsupported, "execute", "no kernel is registered for {kind:?}, which node {id} needs");
        if let Some(kernel) = kernels.get(&kind).ok_or_else(missing)? {
            let arguments: Vec<_> = operands.iter().map(Argument::like).collect();
            let model = result_specs(&arguments, &|xs| Ok(vec![built_in(kind, xs)?])).map_err(at_node)?[0];
            let output = Spec { layout: model.layout.packed(), ..model };
            return Ok(vec![ir::apply(UserKernel { kernel: kernel.clone(), node: id, kind, output }, &inputs)?]);
        }
    }
    let results = match &node.body {
        Body::Constant(value) => Ok(vec![value.clone()]),
        Body::Registered => built_in(kind, &inputs).map(|result| vec![result]),
        Body::Op { op, .. } => ir::apply_shared(op.clone(), &inputs).map(|outputs| outputs.into_vec()),
        Body::Function(function) => function(&inputs),
        // A loss that depends on none of the nodes is a constant, not a mistake.
        Body::Gradients => grad_tracked(&inputs[0].with_requires_grad(), &inputs[1..]),
        Body::Input(_) | Body::Port => Ok(Vec::new()),
    };
    results.map_err(at_node)
}
