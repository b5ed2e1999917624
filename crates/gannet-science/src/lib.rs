//! Linear algebra, Fourier transforms and probability distributions, on tensors.
//!
//! This crate is an internal part of `gannet`, which re-exports what users may rely on.

#![deny(unsafe_code)]

mod support;

pub mod distributions;
pub mod fft;
pub mod linalg;

/// The ops that have kernels, for the export to ONNX.
pub mod ops {
    pub use gannet_fft::Kind;
    pub use gannet_linalg::Triangle;

    pub use crate::fft::transform::Fourier;
    pub use crate::linalg::primitive::{Method, Primitive};
}
