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
mod device;
mod element;
mod float_ext;
mod journal;
mod nan_check;
mod op;
mod runtime;
#[allow(unsafe_code)]
mod storage;
mod tensor;
mod trace;
mod var;

pub mod autograd;
pub mod ops;
pub mod profile;

pub use axis::broadcast_shapes;
#[cfg(feature = "cuda")]
pub use backend::set_tf32;
#[cfg(feature = "gpu")]
pub use backend::{
    gpu_all_device_names, gpu_available, gpu_device_count, gpu_device_name, gpu_device_names, set_include_integrated,
};
pub use device::{Device, DeviceInfo, DeviceKind, default_device, devices, set_default_device, with_default_device};
pub use element::Element;
pub use error::{Error, ErrorKind, Result};
pub use float_ext::FloatExt;
pub use gannet_kernels::Dtype;
pub use half::{bf16, f16};
pub use nan_check::with_nan_check;
pub use ops::Generator;
pub use runtime::{instruction_set, release_memory, set_offload, set_threads, threads};
pub use tensor::Tensor;
pub use var::Var;

/// The inner workings, for gannet's other crates.
pub mod ir {
    pub use gannet_base as base;
    #[cfg(feature = "any-gpu")]
    pub use gannet_gpu as gpu;
    pub use gannet_kernels as kernels;

    pub use crate::apply::{
        apply, apply_composite, apply_in_place, apply_multi, apply_shared, kernel_error, output_specs,
    };
    pub use crate::axis::transpose_hint;
    pub use crate::element::bytes_of;
    pub use crate::error::formatted;
    pub use crate::journal::is_journaling;
    pub use crate::nan_check::checks_nan;
    pub use crate::op::{Op, Outputs, Runs, Slot, Spec, Specs};
    pub use crate::storage::{
        Symbol, allocate, array, array_mut, borrowing, is_unique, memory_id, moved, relaid, spec, symbol, symbolic,
        view,
    };
    pub use crate::trace::{Tracer, current as current_tracer, guard, is_tracing, needs_values, with_tracer};
    pub use crate::var::{
        inspect_var, is_sole_handle, is_trainable, leaf_of, modify_vars, next_var_id, stored_untracked, stored_value,
        update_vars, var_id,
    };
    #[cfg(feature = "any-gpu")]
    pub use crate::{backend::gpu_error, backend::gpu_of, backend::run_script, storage::device_memory};
}
