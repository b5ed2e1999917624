//! Graphs built node by node. Running one applies its nodes' tensor ops under `compile`, so it has no planner of its
//! own.

mod build;
mod evaluate;
mod executor;
mod graph;
mod print;
mod registry;
mod traced;

pub use executor::Executor;
pub use graph::{Graph, GraphError, Node, NodeId, OpKind};
pub use registry::{Kernel, KernelRegistry};
