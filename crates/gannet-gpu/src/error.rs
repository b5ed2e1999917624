//! What can go wrong on a GPU.

use gannet_kernels as kernels;

/// A failure, which the caller dresses with its op and shapes.
#[derive(Debug, Clone, PartialEq)]
pub enum Error {
    /// The op has no kernel for these operands, and has to be decomposed.
    NoKernel,
    /// This many bytes could not be allocated.
    OutOfMemory(usize),
    /// The device cannot do this; the text says what it lacks.
    Unsupported(String),
    /// The device is missing or lost, or its driver failed.
    Device(String),
    /// A kernel that ran earlier refused its data.
    Fault {
        /// The op that it ran for.
        op: &'static str,
        /// The shapes of that op's inputs.
        shapes: Vec<kernels::Dims>,
        /// What it found.
        cause: kernels::Error,
    },
}

/// The result of this crate's functions.
pub type Result<T = ()> = std::result::Result<T, Error>;
