//! Running a graph.

use std::collections::HashMap;

use gannet_core::autograd::{is_recording, will_record};
use gannet_core::{Result, Tensor, ensure, error, ir};

use super::evaluate::evaluate;
use super::registry::Kernels;
use super::{Graph, KernelRegistry, Node, NodeId, OpKind};
use crate::compile::Cache;
use crate::{Plan, refs};

/// Runs graphs with one set of kernels. It plans a graph on first use, and remembers recent plans.
///
/// ```
/// use gannet::graph::{Executor, Graph, KernelRegistry};
/// use gannet::Tensor;
///
/// let mut graph = Graph::new();
/// let (a, b) = (graph.input_node(vec![2]), graph.input_node(vec![2]));
/// let sum = graph.add(a, b)?;
/// graph.set_output_node(sum)?;
/// let x = Tensor::from_vec([2], vec![1f32, 2.0])?;
/// let outputs = Executor::new(KernelRegistry::default()).execute(&graph, vec![(a, x.clone()), (b, x)])?;
/// assert_eq!(outputs[&sum].to_vec::<f32>()?, [2.0, 4.0]);
/// # Ok::<(), gannet::Error>(())
/// ```
pub struct Executor {
    kernels: Kernels,
    cache: Cache,
}

impl Executor {
    /// An executor that uses the kernels of `registry`.
    pub fn new(registry: KernelRegistry) -> Self {
        Self { kernels: registry.into_shared(), cache: Cache::default() }
    }

    /// The value of each output node, given a tensor for each input node. Gradients flow back to tracked inputs.
    pub fn execute(&self, graph: &Graph, inputs: Vec<(NodeId, Tensor)>) -> Result<HashMap<NodeId, Tensor>> {
        let inputs = bind(graph, inputs)?;
        let outputs = self.cache.call(graph.version, &refs(&inputs), &|inputs| self.evaluate(graph, inputs))?;
        Ok(graph.ordered_outputs().iter().copied().zip(outputs).collect())
    }

    /// The plan that [`Self::execute`] would run for inputs like these, without running it.
    pub fn plan(&self, graph: &Graph, inputs: Vec<(NodeId, Tensor)>) -> Result<Plan> {
        self.cache.plan(graph.version, &refs(&bind(graph, inputs)?), &|inputs| self.evaluate(graph, inputs))
    }

    fn evaluate(&self, graph: &Graph, inputs: &[&Tensor]) -> Result<Vec<Tensor>> {
        let values = evaluate(graph, inputs, &self.kernels)?;
        // Tracking that only the graph's own gradient nodes needed ends here.
        let own = graph.nodes().any(|node| matches!(node.body, super::graph::Body::Gradients));
        let tracked = is_recording() && (!own || will_record(inputs));
        let output = |id: &NodeId| if tracked { values[id.index].clone() } else { values[id.index].detach() };
        Ok(graph.ordered_outputs().iter().map(output).collect())
    }
}

impl Default for Executor {
    fn default() -> Self {
        Self::new(KernelRegistry::default())
    }
}

impl std::fmt::Debug for Executor {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Executor").field("kernels", &self.kernels.keys()).finish_non_exhaustive()
    }
}

/// The tensors in the order of the graph's inputs, each checked against its node.
fn bind(graph: &Graph, given: Vec<(NodeId, Tensor)>) -> Result<Vec<Tensor>> {
    let op = "execute";
    let mut bound = HashMap::with_capacity(given.len());
    for (id, tensor) in given {
        let node =
            graph.node(id).map_err(|_| error!(Graph, op, "node {id} is unknown: its id is from another graph"))?;
        ensure!(node.op == OpKind::Input, Graph, op, "node {id} is not an input but {:?}", node.name());
        ensure!(
            !graph.traced || !will_record(&[&tensor]),
            Gradient,
            op,
            "input {id} is tracked, but a traced graph has its derivatives fixed; detach it"
        );
        ensure!(bound.insert(id, tensor).is_none(), Graph, op, "input {id} is bound twice");
    }
    let mut lengths = HashMap::new();
    let take = |&id: &NodeId| {
        let tensor =
            bound.remove(&id).ok_or_else(|| error!(Graph, op, "input {id} is missing: no tensor is bound to it"))?;
        check_input(graph.node(id)?, &tensor, &mut lengths)?;
        Ok(tensor)
    };
    graph.inputs().iter().map(take).collect()
}

fn check_input<'g>(node: &'g Node, tensor: &Tensor, lengths: &mut HashMap<&'g str, usize>) -> Result<()> {
    let op = "execute";
    let id = node.id;
    let shape = ir::spec(tensor).shape();
    let dtype = tensor.dtype();
    let fits = |axis: usize| shape[axis] == node.shape[axis] || node.dimension_name(axis).is_some();
    let right = shape.len() == node.shape.len() && (0..shape.len()).all(fits);
    ensure!(right, Shape, op, "input {id} has the wrong shape: {shape:?}, not {}", super::print::shape_of(node));
    for (axis, name) in (0..shape.len()).filter_map(|axis| Some((axis, node.dimension_name(axis)?))) {
        let earlier = *lengths.entry(name).or_insert(shape[axis]);
        ensure!(
            earlier == shape[axis],
            Shape,
            op,
            "input {id} has the wrong shape: {shape:?}, where {name:?} is already {earlier}"
        );
    }
    let wanted = node.dtype.map_or("a float", |dtype| dtype.name());
    ensure!(
        node.dtype.map_or(dtype.is_float(), |wanted| wanted == dtype),
        Dtype,
        op,
        "input {id} is {dtype}, not {wanted}; use cast"
    );
    Ok(())
}
