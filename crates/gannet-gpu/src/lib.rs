//! GPU kernels and runtimes of gannet: arrays in, arrays out, with no knowledge of tensors or graphs.
//!
//! This crate is an internal part of `gannet` and makes no promise of stability.
//!
//! The functions in [`ops`] append launches to a [`Script`]. Each launch's kernel is written in the small language of
//! [`ir`], which [`print`](mod@print) turns into a target's source. A [`Gpu`] runs scripts through its [`Runtime`].

#![deny(unsafe_code)]

mod device;
mod error;
mod fault;
mod folders;
mod script;
mod trial;

pub mod ir;
pub mod offload;
pub mod ops;
pub mod print;
pub mod runtime;

pub use device::{Adapter, AdapterKind, Binding, Block, Capabilities, Gpu, Memory, Region, Runtime};
pub use error::{Error, Result};
pub use script::{ALIGNMENT, Array, Command, Launch, MOST_ELEMENTS, Product, Script, Slot, Writes, set_tf32, tf32};
