//! Kernels on a GPU against the CPU's, at the sizes and edges that the reference cases do not reach.
//!
//! The device is `gpu`, or the one that `GANNET_TEST_DEVICE` names. The default device stays the CPU.

#![cfg(any(feature = "gpu", feature = "cuda"))]

#[macro_use]
mod support;

#[cfg(feature = "cuda")]
mod cuda;
mod elementwise;
mod epilogues;
mod failures;
mod halves;
mod indexing;
mod loops;
mod plans;
mod products;
#[path = "../../../crates/gannet/tests/suite/programs.rs"]
mod programs;
mod quantized;
mod random;
mod records;
mod rows;
mod science;
mod tensors;
mod training;
mod windows;
