//! The graph: nodes in an order in which they can run.

use std::collections::HashSet;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use gannet_core::ir::Op;
use gannet_core::{Dtype, Error, ErrorKind, Result, Tensor};

/// Names a node of one graph. Ids order as their nodes were made.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct NodeId {
    pub(crate) index: usize,
    /// Tells this node from those at the same place in other graphs.
    stamp: u64,
}

impl fmt::Display for NodeId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "%{}", self.index)
    }
}

impl fmt::Debug for NodeId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "NodeId({})", self.index)
    }
}

/// What a node does. A [`Kernel`](crate::Kernel) can replace `Add`, `MatMul` and `ReLU`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum OpKind {
    /// Bound to a tensor on each run.
    Input,
    /// The sum of two tensors of one shape.
    Add,
    /// The matrix product.
    MatMul,
    /// `max(x, 0)`.
    ReLU,
    /// A tensor that is part of the graph.
    #[non_exhaustive]
    Constant,
    /// Anything else; [`Node::name`] says what.
    #[non_exhaustive]
    Other,
}

/// Why a graph refused a change or a query. The graph is left as it was.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum GraphError {
    /// The id is not that of a node of this graph.
    InvalidNodeId,
    /// The operands' shapes do not fit the op.
    ShapeMismatch,
    /// Nodes depend on each other in a circle. A node can only use older ones, so today no graph has this.
    CycleDetected,
    /// The operands' dtypes differ, or do not fit the op.
    DtypeMismatch,
}

impl fmt::Display for GraphError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::InvalidNodeId => "the node id does not belong to this graph",
            Self::ShapeMismatch => "the shapes of the operands do not fit the op",
            Self::CycleDetected => "the graph has a cycle",
            Self::DtypeMismatch => "the dtypes of the operands do not fit the op",
        })
    }
}

impl std::error::Error for GraphError {}

impl From<GraphError> for Error {
    fn from(error: GraphError) -> Self {
        let kind = match error {
            GraphError::ShapeMismatch => ErrorKind::Shape,
            GraphError::DtypeMismatch => ErrorKind::Dtype,
            GraphError::InvalidNodeId | GraphError::CycleDetected => ErrorKind::Graph,
        };
        Self::new(kind, "graph", error.to_string())
    }
}

/// A function that a graph keeps, and traces again for each new set of shapes and dtypes.
pub(crate) type SharedFunction = Arc<dyn Fn(&[&Tensor]) -> Result<Vec<Tensor>> + Send + Sync>;

#[derive(Clone)]
pub(crate) enum Body {
    /// With the name of each dimension that has one.
    Input(Vec<Option<String>>),
    Constant(Tensor),
    /// Whatever the registry holds for the node's kind.
    Registered,
    /// A traced op, with whether gradients flow to each of its inputs.
    Op {
        op: Arc<dyn Op>,
        flows: Vec<bool>,
    },
    Function(SharedFunction),
    /// The gradients of the first input with respect to the others.
    Gradients,
    /// A further output of the node's one input, which it follows directly.
    Port,
}

/// One value of a graph, and how it is computed.
#[derive(Clone)]
#[non_exhaustive]
pub struct Node {
    /// Its id.
    pub id: NodeId,
    /// What it does.
    pub op: OpKind,
    /// Its operands, all older than itself.
    pub inputs: Vec<NodeId>,
    /// The shape of its value, at the lengths that named dimensions were declared with.
    pub shape: Vec<usize>,
    pub(crate) name: std::borrow::Cow<'static, str>,
    pub(crate) dtype: Option<Dtype>,
    pub(crate) body: Body,
}

impl Node {
    /// The name of its op or function.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The dtype of its value; `None` for a float as wide as the tensors bound to the inputs.
    pub fn dtype(&self) -> Option<Dtype> {
        self.dtype
    }

    /// The name of a dimension of an input, if it has one.
    pub fn dimension_name(&self, axis: usize) -> Option<&str> {
        let Body::Input(names) = &self.body else { return None };
        names.get(axis)?.as_deref()
    }
}

impl fmt::Debug for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { id, op, inputs, shape, name, .. } = self;
        f.debug_struct("Node")
            .field("id", id)
            .field("op", op)
            .field("name", name)
            .field("inputs", inputs)
            .field("shape", shape)
            .finish()
    }
}

/// A computation as nodes, to be run by an [`Executor`](crate::Executor). It prints as text, and as Graphviz
/// through [`Self::to_dot`].
#[derive(Debug, Clone, Default)]
pub struct Graph {
    pub(crate) nodes: Vec<Node>,
    inputs: Vec<NodeId>,
    outputs: HashSet<NodeId>,
    ordered_outputs: Vec<NodeId>,
    /// Changes with every edit, and is shared only with unedited clones.
    pub(crate) version: u64,
    /// Whether it has nodes that were traced, and so hold for the shapes, dtypes and tracking of that call only.
    pub(crate) traced: bool,
}

pub(crate) fn new_stamp() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

impl Graph {
    /// A graph with no nodes.
    pub fn new() -> Self {
        Self::default()
    }

    pub(crate) fn push(
        &mut self,
        (op, name): (OpKind, impl Into<std::borrow::Cow<'static, str>>),
        body: Body,
        inputs: Vec<NodeId>,
        (shape, dtype): (&[usize], Option<Dtype>),
    ) -> NodeId {
        self.version = new_stamp();
        let id = NodeId { index: self.nodes.len(), stamp: self.version };
        if op == OpKind::Input {
            self.inputs.push(id);
        }
        self.nodes.push(Node { id, op, inputs, shape: shape.to_vec(), name: name.into(), dtype, body });
        id
    }

    /// Makes a node's value a result of the graph. Doing so twice changes nothing.
    pub fn set_output_node(&mut self, id: NodeId) -> Result<(), GraphError> {
        self.node(id)?;
        if self.outputs.insert(id) {
            self.ordered_outputs.push(id);
            self.version = new_stamp();
        }
        Ok(())
    }

    /// The node with this id.
    pub fn node(&self, id: NodeId) -> Result<&Node, GraphError> {
        self.nodes.get(id.index).filter(|node| node.id == id).ok_or(GraphError::InvalidNodeId)
    }

    /// How many nodes there are.
    pub fn num_nodes(&self) -> usize {
        self.nodes.len()
    }

    /// The nodes, in the order in which they were made.
    pub fn nodes(&self) -> impl DoubleEndedIterator<Item = &Node> + ExactSizeIterator + Clone {
        self.nodes.iter()
    }

    /// The input nodes, in the order in which they were made.
    pub fn inputs(&self) -> &[NodeId] {
        &self.inputs
    }

    /// The output nodes.
    pub fn outputs(&self) -> &HashSet<NodeId> {
        &self.outputs
    }

    /// The output nodes, in the order in which they were marked.
    pub fn ordered_outputs(&self) -> &[NodeId] {
        &self.ordered_outputs
    }

    /// The ids in an order in which every node follows its inputs, the smallest ready id first.
    pub fn topo_sort(&self) -> Result<Vec<NodeId>, GraphError> {
        // A node can only use older ones, so the next id is always ready.
        Ok(self.nodes.iter().map(|node| node.id).collect())
    }
}
