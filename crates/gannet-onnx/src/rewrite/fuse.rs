//! Recognising what exporters write for attention, norms, GELU and linear layers.
//!
//! Shapes are not known at load. So a fused node keeps the nodes that it replaces, and runs those if its operands turn
//! out not to fit.

use std::collections::HashMap;
use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI, SQRT_2};

use gannet_core::{Result, Tensor};

use super::pattern::Pattern::{Any, Number};
use super::pattern::{Finder, Pattern, either, named, op};
use crate::call::Call;
use crate::operators::{Operator, fused};
use crate::program::{Attribute, Graph, Node, Value};

struct Fusion {
    /// The fused node's operator is this after `fused `, which is how [`crate::precision`] knows it.
    name: &'static str,
    pattern: Pattern,
    /// The names in the pattern that are the fused node's inputs.
    operands: &'static [&'static str],
    run: fn(&Call) -> Result<Option<Tensor>>,
}

fn attention() -> Pattern {
    let scaled = |x, factor| either([&op("Mul", [&Any(x), &Any(factor)]), &Any(x)]);
    let scores = op("MatMul", [&scaled("q", "q factor"), &scaled("k", "k factor")]);
    let scores = either([&op("Mul", [&scores, &Any("factor")]), &op("Div", [&scores, &Any("divisor")]), &scores]);
    let masked = either([
        &op("Add", [&op("Add", [&scores, &Any("bias")]), &Any("mask")]),
        &op("Add", [&scores, &Any("mask")]),
        &op("Where", [&Any("keep"), &scores, &Any("fill")]),
        &op("Where", [&Any("hide"), &Any("fill"), &scores]),
        &scores,
    ]);
    let cast = |x: &Pattern| either([&op("Cast", [x]), x]);
    let weights = op("Softmax", [&cast(&masked)]);
    // PyTorch gives zeros to a query that has nothing to attend to.
    let guarded = op("Where", [&op("IsNaN", [&named("weights", &weights)]), &Number(0.0), &Any("weights")]);
    op("MatMul", [&cast(&cast(&either([&guarded, &weights]))), &Any("v")])
}

/// `sqrt(mean(x²) + epsilon)`.
fn root_mean_square(x: &Pattern) -> Pattern {
    op(
        "Sqrt",
        [&op("Add", [&mean(&either([&op("Pow", [x, &Number(2.0)]), &op("Mul", [x, x])]), "axes"), &Any("epsilon")])],
    )
}

fn mean(x: &Pattern, axes: &'static str) -> Pattern {
    either([&op("ReduceMean", [x]), &op("ReduceMean", [x, &Any(axes)])])
}

fn layer_norm() -> Pattern {
    let centred = op("Sub", [&Any("x"), &mean(&Any("x"), "mean axes")]);
    let normed = op("Div", [&centred, &root_mean_square(&centred)]);
    let scaled = op("Mul", [&normed, &Any("gain")]);
    either([&op("Add", [&scaled, &Any("bias")]), &scaled, &normed])
}

fn rms_norm() -> Pattern {
    let (x, root) = (Any("x"), root_mean_square(&Any("x")));
    let inverse = either([&op("Div", [&Number(1.0), &root]), &op("Reciprocal", [&root])]);
    let normed = either([&op("Mul", [&x, &inverse]), &op("Div", [&x, &root])]);
    either([&op("Mul", [&normed, &Any("gain")]), &normed])
}

/// `x * (1 + odd) / 2`, with the factors grouped in any way.
fn gated_by(odd: &Pattern) -> Pattern {
    let (x, half, gate) = (&Any("x"), &Number(0.5), &op("Add", [odd, &Number(1.0)]));
    let product = |a, b, c| op("Mul", [&op("Mul", [a, b]), c]);
    either([&product(x, gate, half), &product(x, half, gate), &product(gate, half, x)])
}

fn gelu_erf() -> Pattern {
    let scaled = either([&op("Div", [&Any("x"), &Number(SQRT_2)]), &op("Mul", [&Any("x"), &Number(FRAC_1_SQRT_2)])]);
    gated_by(&op("Erf", [&scaled]))
}

fn gelu_tanh() -> Pattern {
    let x = &Any("x");
    let cube = either([&op("Pow", [x, &Number(3.0)]), &op("Mul", [&op("Mul", [x, x]), x])]);
    let sum = op("Add", [x, &op("Mul", [&cube, &Number(0.044715)])]);
    gated_by(&op("Tanh", [&op("Mul", [&sum, &Number(FRAC_2_PI.sqrt())])]))
}

fn fusions() -> [Fusion; 6] {
    let norm = &["x", "gain", "bias", "epsilon", "axes", "mean axes"];
    let linear = op("Add", [&op("MatMul", [&Any("x"), &Any("weight")]), &Any("bias")]);
    [
        Fusion {
            name: "attention",
            pattern: attention(),
            operands: &[
                "q", "k", "v", "q factor", "k factor", "factor", "divisor", "mask", "keep", "hide", "fill", "bias",
            ],
            run: fused::attention,
        },
        Fusion { name: "layer norm", pattern: layer_norm(), operands: norm, run: fused::layer_norm },
        Fusion { name: "RMS norm", pattern: rms_norm(), operands: norm, run: fused::rms_norm },
        Fusion {
            name: "GELU",
            pattern: gelu_erf(),
            operands: &["x"],
            run: |call| fused::unary(call, Tensor::gelu_erf),
        },
        Fusion { name: "GELU", pattern: gelu_tanh(), operands: &["x"], run: |call| fused::unary(call, Tensor::gelu) },
        Fusion { name: "linear", pattern: linear, operands: &["x", "weight", "bias"], run: fused::linear },
    ]
}

pub(super) fn run(graph: &mut Graph, constants: &[Option<Value>]) {
    let uses = super::count_uses(graph, constants.len());
    fuse(graph, &fusions(), constants, &uses);
}

fn fuse(graph: &mut Graph, fusions: &[Fusion], constants: &[Option<Value>], uses: &[usize]) {
    graph.nodes.iter_mut().flat_map(Node::subgraphs_mut).for_each(|subgraph| fuse(subgraph, fusions, constants, uses));
    let outputs = graph.nodes.iter().enumerate().filter_map(|(position, node)| Some((node.sole_output()?, position)));
    let producers: HashMap<_, _> = outputs.collect();
    let mut nodes: Vec<_> = std::mem::take(&mut graph.nodes).into_iter().map(Some).collect();
    for Fusion { name, pattern, operands, run } in fusions {
        // From the end, so that the longest form of a pattern is met first.
        for last in (0..nodes.len()).rev() {
            let Some((output, root)) = nodes[last].as_ref().and_then(|node| Some((node.sole_output()?, node))) else {
                continue;
            };
            let finder = Finder { nodes: &nodes, producers: &producers, constants, uses };
            let Some(mut found) = finder.find(pattern, output, operands) else { continue };
            let (label, opset) = (root.label.clone(), root.opset);
            found.nodes.sort_unstable();
            let parts = found.nodes.iter().filter_map(|&position| nodes[position].take()).collect();
            let parts = Graph { nodes: parts, outputs: vec![output], ..Graph::default() };
            nodes[last] = Some(Node {
                label,
                op: format!("fused {name}"),
                operator: Operator::Fused(*run),
                opset,
                attributes: vec![(fused::PARTS.into(), Attribute::Graph(parts))],
                inputs: operands.iter().map(|name| found.slot(name)).collect(),
                outputs: vec![Some(output)],
                last_uses: Vec::new(),
            });
        }
    }
    graph.nodes = nodes.into_iter().flatten().collect();
}
