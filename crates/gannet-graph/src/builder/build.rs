//! Building a graph by hand. Shapes come from the tensor ops themselves, run on symbols.

use std::sync::Arc;

use gannet_core::ir::{self, Argument, Function, Spec};
use gannet_core::{Device, Dtype, ErrorKind, Result, Tensor, default_device, devices, ensure, error};

use super::evaluate::result_specs;
use super::graph::{Body, new_stamp};
use super::registry::built_in;
use super::{Graph, GraphError, NodeId, OpKind};

/// The shape of a value, and its dtype unless that follows the inputs.
type Signature = (Vec<usize>, Option<Dtype>);

impl Graph {
    /// A float input, as wide as the tensor bound to it.
    pub fn input_node(&mut self, shape: Vec<usize>) -> NodeId {
        self.push((OpKind::Input, "input"), Body::Input(Vec::new()), Vec::new(), (&shape, None))
    }

    /// An input of one dtype.
    pub fn typed_input(&mut self, shape: Vec<usize>, dtype: Dtype) -> NodeId {
        self.push((OpKind::Input, "input"), Body::Input(Vec::new()), Vec::new(), (&shape, Some(dtype)))
    }

    /// Lets an axis of an input take any length, which must be the same for all axes of that name in one run.
    pub fn name_dimension(&mut self, input: NodeId, axis: usize, name: &str) -> Result<()> {
        let op = "name_dimension";
        self.node(input)?;
        ensure!(!self.traced, Graph, op, "a traced graph has fixed shapes; add the function with Graph::call instead");
        let node = &mut self.nodes[input.index];
        let Body::Input(names) = &mut node.body else { return Err(error!(Graph, op, "node {input} is not an input")) };
        ensure!(axis < node.shape.len(), Shape, op, "input {input} is {:?} and has no axis {axis}", node.shape);
        names.resize(node.shape.len(), None);
        names[axis] = Some(name.to_owned());
        self.version = new_stamp();
        Ok(())
    }

    /// A node that holds the values of `value`. Whatever depends on constants alone is computed once.
    pub fn constant(&mut self, value: &Tensor) -> NodeId {
        let signature = (ir::spec(value).shape(), Some(value.dtype()));
        self.push((OpKind::Constant, "constant"), Body::Constant(value.clone()), Vec::new(), signature)
    }

    /// The sum of two nodes of one shape.
    pub fn add(&mut self, a: NodeId, b: NodeId) -> Result<NodeId, GraphError> {
        if self.node(a)?.shape != self.node(b)?.shape {
            return Err(GraphError::ShapeMismatch);
        }
        self.registered(OpKind::Add, "add", &[a, b])
    }

    /// The matrix product of two nodes, by the rules of [`Tensor::matmul`].
    pub fn matmul(&mut self, a: NodeId, b: NodeId) -> Result<NodeId, GraphError> {
        self.registered(OpKind::MatMul, "matmul", &[a, b])
    }

    /// `max(x, 0)`.
    pub fn relu(&mut self, x: NodeId) -> Result<NodeId, GraphError> {
        self.registered(OpKind::ReLU, "relu", &[x])
    }

    fn registered(&mut self, kind: OpKind, name: &'static str, inputs: &[NodeId]) -> Result<NodeId, GraphError> {
        inputs.iter().try_for_each(|&id| self.node(id).map(drop))?;
        let signatures =
            self.infer(inputs, &|xs| Ok(vec![built_in(kind, xs)?])).map_err(|error| match error.kind() {
                ErrorKind::Dtype => GraphError::DtypeMismatch,
                _ => GraphError::ShapeMismatch,
            })?;
        Ok(self.push_all((kind, name), Body::Registered, inputs, signatures)[0])
    }

    /// Adds any function of tensors as a node called `name`.
    ///
    /// The function is traced, never run on values: now to find its shape, and again for each new set of shapes
    /// and dtypes that the graph is run with. Its ops are optimised together with the rest of the graph.
    ///
    /// ```
    /// use gannet::graph::Graph;
    /// let mut graph = Graph::new();
    /// let x = graph.input_node(vec![2, 3]);
    /// let total = graph.call("total", &[x], |x| x[0].exp()?.sum(Some(&[-1]), false))?;
    /// assert_eq!(graph.node(total)?.shape, [2]);
    /// # Ok::<(), gannet::Error>(())
    /// ```
    pub fn call(
        &mut self,
        name: &str,
        inputs: &[NodeId],
        function: impl Fn(&[&Tensor]) -> Result<Tensor> + Send + Sync + 'static,
    ) -> Result<NodeId> {
        Ok(self.call_multi(name, inputs, move |inputs| Ok(vec![function(inputs)?]))?[0])
    }

    /// [`Self::call`] for a function with several results, one node each.
    pub fn call_multi(
        &mut self,
        name: &str,
        inputs: &[NodeId],
        function: impl Fn(&[&Tensor]) -> Result<Vec<Tensor>> + Send + Sync + 'static,
    ) -> Result<Vec<NodeId>> {
        let signatures = self.infer(inputs, &function)?;
        ensure!(!signatures.is_empty(), Graph, "call", "{name:?} returns no tensor");
        Ok(self.push_all((OpKind::Other, name), Body::Function(Arc::new(function)), inputs, signatures))
    }

    /// Adds the gradient of the one-element node `loss` with respect to each of `inputs`, which may be any float
    /// nodes. The new nodes can be differentiated in turn.
    pub fn gradients(&mut self, loss: NodeId, inputs: &[NodeId]) -> Result<Vec<NodeId>> {
        let op = "gradients";
        let shape = &self.node(loss)?.shape;
        ensure!(
            !self.traced,
            Graph,
            op,
            "a traced graph has its derivatives fixed; use grad inside the function instead"
        );
        ensure!(shape.iter().all(|&len| len == 1), Shape, op, "the loss {loss} is {shape:?}, not one element");
        let operands = [&[loss], inputs].concat();
        let mut signatures = Vec::new();
        for &id in &operands {
            let node = self.node(id)?;
            ensure!(node.dtype.is_none_or(Dtype::is_float), Dtype, op, "node {id} is not a float");
            signatures.push((node.shape.clone(), node.dtype));
        }
        Ok(self.push_all((OpKind::Other, op), Body::Gradients, &operands, signatures.split_off(1)))
    }

    pub(super) fn push_all(
        &mut self,
        (kind, name): (OpKind, &str),
        body: Body,
        inputs: &[NodeId],
        results: Vec<Signature>,
    ) -> Vec<NodeId> {
        let mut ids = Vec::<NodeId>::new();
        for (port, (shape, dtype)) in results.iter().enumerate() {
            ids.push(match ids.first() {
                None => self.push((kind, name.to_owned()), body.clone(), inputs.to_vec(), (shape, *dtype)),
                Some(&first) => {
                    self.push((OpKind::Other, format!("output_{port}")), Body::Port, vec![first], (shape, *dtype))
                }
            });
        }
        ids
    }

    /// What `function` gives on `inputs`. Floats of open width are tried at each width until one fits.
    fn infer(&self, inputs: &[NodeId], function: &Function) -> Result<Vec<Signature>> {
        let nodes = inputs.iter().map(|&id| self.node(id)).collect::<Result<Vec<_>, _>>()?;
        let open = nodes.iter().any(|node| node.dtype.is_none());
        let on = |device: Device, width: Dtype| {
            let argument = |node: &&crate::Node| {
                let spec = Spec::packed("graph", &node.shape, node.dtype.unwrap_or(width))?;
                Ok(Argument { spec: spec.on(device), tracked: true })
            };
            let specs = result_specs(&nodes.iter().map(argument).collect::<Result<Vec<_>>>()?, function)?;
            let signature =
                |spec: &ir::Spec| (spec.shape().to_vec(), Some(spec.dtype).filter(|&d| !open || d != width));
            Ok(specs.iter().map(signature).collect())
        };
        // Nodes have no device, but the tensors that `function` captures do.
        let at = |width: Dtype| {
            on(default_device(), width).or_else(|error: gannet_core::Error| {
                let others = if error.kind() == ErrorKind::Device { devices() } else { Vec::new() };
                others.into_iter().map(|other| on(other.device, width)).find(Result::is_ok).unwrap_or(Err(error))
            })
        };
        at(Dtype::F32).or_else(|error: gannet_core::Error| {
            let others =
                [Dtype::F64, Dtype::F16, Dtype::BF16].into_iter().filter(|_| open && error.kind() == ErrorKind::Dtype);
            others.map(at).find(Result::is_ok).unwrap_or(Err(error))
        })
    }
}
