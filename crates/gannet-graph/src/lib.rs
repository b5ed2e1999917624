//! Graphs: built by hand or traced from a function, then optimised, planned and run.
//!
//! This crate is an internal part of `gannet`, which re-exports what users may rely on.

#![deny(unsafe_code)]

mod batching;
mod build;
mod cache;
mod compile;
mod executor;
mod graph;
mod plan;
mod print;
mod registry;
mod replay;
mod staged;
mod tracer;
mod vmap;

pub use compile::{Compiled, compile};
pub use executor::Executor;
pub use graph::{Graph, GraphError, Node, NodeId, OpKind};
pub use registry::{Kernel, KernelRegistry};
pub use staged::Plan;
pub use vmap::vmap;

use gannet_core::autograd::refs;
use gannet_core::{Result, Tensor};

/// A function from tensors to tensors, as it is traced.
type Function<'a> = dyn Fn(&[Tensor]) -> Result<Vec<Tensor>> + 'a;
