//! What all of gannet's devices share: element types, shapes, elementwise programs and mathematical functions.
//!
//! This crate is an internal part of `gannet` and makes no promise of stability.

#![forbid(unsafe_code)]

mod layout;
mod sort;

pub mod dtype;
pub mod length;
pub mod math;
pub mod program;

pub use dtype::Dtype;
pub use layout::{Dims, Layout, MAX_RANK};
pub use length::{Length, Lengths};
pub use sort::sort_by_number;
