//! What gannet's ops mean: tensors, the one dispatch point, and automatic differentiation.
//!
//! This crate is an internal part of `gannet`, which re-exports what users may rely on. Every public method of
//! [`Tensor`] and [`Var`] reaches users, so what only the other parts need is a free function in [`ir`].

#![deny(unsafe_code)]

#[macro_use]
mod error;

mod apply;
mod axis;
#[cfg_attr(not(feature = "any-gpu"), path = "backend/absent.rs")]
mod backend;
mod context;
mod device;
mod dim;
mod element;
mod float_ext;
#[allow(unsafe_code)]
mod kernel;
mod nan_check;
mod op;
mod runtime;
mod state;
#[allow(unsafe_code)]
mod storage;
mod tensor;

pub mod autograd;
pub mod ir;
#[allow(unsafe_code, reason = "kernels stand beside their ops")]
pub mod ops;
pub mod profile;

pub use axis::broadcast_shapes;
#[cfg(feature = "cuda")]
pub use backend::set_tf32;
#[cfg(feature = "gpu")]
pub use backend::{
    gpu_all_device_names, gpu_available, gpu_device_count, gpu_device_name, gpu_device_names, set_include_integrated,
};
pub use context::mixed_precision;
pub use device::{Device, DeviceInfo, DeviceKind, default_device, devices, set_default_device, with_default_device};
pub use dim::Dim;
pub use element::Element;
pub use error::{Error, ErrorKind, Result};
pub use float_ext::FloatExt;
pub use gannet_kernels::Dtype;
pub use gannet_kernels::quantized::BlockFormat;
pub use half::{bf16, f16};
pub use nan_check::with_nan_check;
pub use num_complex::Complex;
pub use ops::Generator;
pub use ops::quantized::QuantizedMatrix;
pub use runtime::{instruction_set, release_memory, set_offload, set_threads, threads};
pub use state::Var;
pub use tensor::Tensor;
