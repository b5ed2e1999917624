//! What is done with traced functions: transforms, loops, rewrites and plans, and graphs that are built by hand.
//!
//! This crate is an internal part of `gannet`, which re-exports what users may rely on.

#![deny(unsafe_code)]

mod builder;
mod compile;
mod control;
mod memo;
mod plan;
mod print;
#[allow(unsafe_code)]
mod recurrence;
mod rewrite;
mod subroutine;
mod transform;

pub mod func;

pub use builder::{Executor, Graph, GraphError, Kernel, KernelRegistry, Node, NodeId, OpKind};
pub use compile::{Compiled, Plan, compile};
pub use control::{Branch, Loop, cond, scan, traced_cond, traced_scan, traced_while_loop, while_loop};
pub use recurrence::{Cell, recur};
pub use transform::vmap;

use gannet_core::autograd::refs;
