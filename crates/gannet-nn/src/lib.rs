//! Modules, optimisers and batch loading. This crate is an internal part of `gannet`.
//!
//! All state that changes lives in `Var`s and no step reads a value on the host, so everything here can be traced.

#![forbid(unsafe_code)]

// The derive names its trait by the facade's path.
extern crate self as gannet;

pub mod data;
pub mod nn;
pub mod optim;

pub use nn::module::{aliases, defaults, quantizable, resizable, transposed};
pub use optim::stages::Stages;
