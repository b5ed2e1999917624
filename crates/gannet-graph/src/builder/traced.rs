//! A traced function as a graph, for users to look at.

use gannet_core::ir::{Action, Func, Op, Spec};
use gannet_core::ops::MatMul;

use super::graph::Body;
use super::{Graph, NodeId, OpKind};

/// Which of the kinds that a kernel can be registered for `op` is.
fn kind_of(op: &dyn Op, inputs: &[&Spec]) -> OpKind {
    match (op.name(), inputs) {
        ("add", [a, b]) if a.shape() == b.shape() => OpKind::Add,
        ("relu", [_]) => OpKind::ReLU,
        (_, [_, _]) if op.downcast::<MatMul>().is_some() => OpKind::MatMul,
        _ => OpKind::Other,
    }
}

impl Graph {
    /// Its outputs are the results and then the new values of `Var`s.
    pub(crate) fn of_trace(func: &Func) -> Self {
        let mut graph = Self::new();
        graph.traced = true;
        let mut ids = Vec::<NodeId>::with_capacity(func.specs.len());
        let mut written = Vec::new();
        for node in &func.nodes {
            let operands: Vec<_> = node.operands.iter().map(|operand| ids[operand.value]).collect();
            let (kind, body) = match &node.action {
                Action::Argument | Action::Read(_) => (OpKind::Input, Body::Input(Vec::new())),
                Action::Constant(value) | Action::Captured(value) => (OpKind::Constant, Body::Constant(value.clone())),
                Action::Op(op) => {
                    let specs: Vec<_> = node.operands.iter().map(|operand| &func.specs[operand.value]).collect();
                    let flows = node.operands.iter().map(|operand| operand.flows).collect();
                    (kind_of(&**op, &specs), Body::Op { op: op.clone(), flows })
                }
                Action::Derivative(_) | Action::Reread(_) => {
                    ids.extend(&operands[operands.len() - node.results.len()..]);
                    continue;
                }
                Action::Write(_) | Action::Switch(..) => {
                    written.extend(operands);
                    continue;
                }
            };
            let results = func.specs[node.results.clone()].iter().map(|spec| (spec.shape().to_vec(), Some(spec.dtype)));
            ids.extend(graph.push_all((kind, node.action.name()), body, &operands, results.collect()));
        }
        for id in func.results.iter().map(|result| ids[result.value]).chain(written) {
            graph.set_output_node(id).expect("it is a node of this graph");
        }
        graph
    }
}
