//! CPU kernels of gannet: arrays in, arrays out, with no knowledge of tensors or graphs.
//!
//! This crate is an internal part of `gannet` and makes no promise of stability.
//!
//! Public entry points are not generic, so that they are compiled here, with this crate's optimisation level.
//! Every kernel gives the same bits on any number of threads.

#[macro_use]
mod simd;
#[macro_use]
mod strided;

mod array;
mod convert;
mod cores;
mod error;
mod ranges;

pub mod attention;
pub mod buffer;
pub mod conv;
pub mod copy;
pub mod distance;
pub mod fourier;
pub mod fused;
pub mod gemm;
pub mod host;
pub mod image;
pub mod index;
pub mod map;
pub mod math;
pub mod pool;
pub mod quantized;
pub mod ramp;
pub mod random;
pub mod recurrent;
pub mod reduce;
pub mod scan;
pub mod settings;
pub mod sort;
pub mod update;
pub mod window;

pub use array::{ArrayMut, ArrayRef};
pub use error::{Error, Result};
pub use gannet_base::dtype::part_type;
pub use gannet_base::{Dims, Dtype, Layout, MAX_RANK};
