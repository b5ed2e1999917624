//! Tensors and automatic differentiation.
//!
//! ```
//! use gannet::prelude::*;
//!
//! let x = from_slice_f32(&[1.0, 2.0], &[1, 2])?;
//! let w = from_slice_f32(&[0.5, 0.25], &[2, 1])?.with_requires_grad();
//! let loss = x.linear(&w, None)?.relu()?.mse_loss(&zeros(&[1, 1], Dtype::F32)?, Reduce::Mean)?;
//! assert_eq!(grad(&loss, &[&w])?[0].to_vec_f32()?, [2.0, 4.0]);
//! # Ok::<(), gannet::Error>(())
//! ```
//!
//! Every op is a method of [`Tensor`] that returns a [`Result`]; the commonest are free functions too. [`grad`],
//! [`vjp`] and [`jvp`] differentiate, a [`Var`] holds state, a [`Generator`] draws random numbers, and [`compile`]
//! turns a function into one optimised plan.

#![forbid(unsafe_code)]

#[doc(hidden)]
#[path = "slice.rs"]
pub mod __slice;
mod create;
mod functions;

pub mod prelude;
pub mod ranked;

pub use create::*;
pub use functions::*;

pub use gannet_core::autograd::{CustomBackward, CustomOp, apply_custom, checkpoint};
pub use gannet_core::autograd::{backward, grad, grad_tracked, no_grad, zero_grad};
pub use gannet_core::autograd::{gradcheck, hessian, jacobian, jvp, vjp};
pub use gannet_core::ops::fused::{AttentionOptions, CrossEntropyOptions, Reduce, RopeOptions, RopeScaling};
pub use gannet_core::ops::{Aggregate, ConvOptions, GridPadding, Interpolation, PoolOptions};
pub use gannet_core::ops::{Exponents, PadMode};
pub use gannet_core::profile::{Profile, profile};
#[cfg(feature = "cuda")]
pub use gannet_core::set_tf32;
pub use gannet_core::{BlockFormat, QuantizedMatrix};
#[doc(no_inline)]
pub use gannet_core::{Complex, bf16, f16};
pub use gannet_core::{
    Device, DeviceInfo, DeviceKind, default_device, devices, set_default_device, with_default_device,
};
pub use gannet_core::{Dim, Dtype, Element, Error, ErrorKind, FloatExt, Generator, Result, Tensor, Var};
pub use gannet_core::{
    broadcast_shapes, instruction_set, release_memory, set_offload, set_threads, threads, with_nan_check,
};
#[cfg(feature = "gpu")]
pub use gannet_core::{
    gpu_all_device_names, gpu_available, gpu_device_count, gpu_device_name, gpu_device_names, set_include_integrated,
};
#[cfg(feature = "mpi")]
#[doc(inline)]
pub use gannet_dist as dist;
pub use gannet_graph::func::{self, value_and_grad};
pub use gannet_graph::{Compiled, compile, cond, scan, vmap, while_loop};
pub use gannet_nn::optim::{AdamW, Sgd};
pub use gannet_nn::{data, nn, optim};
#[cfg(feature = "science")]
pub use gannet_science::{distributions, fft, linalg};
/// The release of `ndarray` that [`Tensor::from_ndarray`] takes.
#[cfg(feature = "ndarray")]
pub use ndarray;

/// Graphs built node by node, and the plans that run them.
pub mod graph {
    pub use gannet_graph::{Executor, Graph, GraphError, Kernel, KernelRegistry, Node, NodeId, OpKind, Plan};
}

/// Files of tensors, and checkpoints.
///
/// Files are written under a temporary name and then renamed, so an existing one is never left half written.
pub mod io {
    pub use gannet_io::{Archive, Checkpoint, Gguf, GgufNote, load, load_mapped, load_npy, load_safetensors};
    pub use gannet_io::{save_npy, save_npz, save_npz_compressed, save_safetensors, save_safetensors_sharded};
}

/// Pretrained models from a folder or from Hugging Face's hub: to chat, embed, transcribe, classify and fine-tune.
///
/// [`LanguageModel`](models::LanguageModel), [`Embedder`](models::Embedder) and [`Transcriber`](models::Transcriber) take
/// text and sound. Inside them, [`Decoder`](models::Decoder), [`Encoder`](models::Encoder) and [`Whisper`](models::Whisper)
/// take tensors, as [`ImageModel`](models::ImageModel) does. All are ordinary modules.
#[cfg(feature = "models")]
pub mod models {
    pub use gannet_models::{Audio, Segment, Transcriber, Transcript, TranscriptionOptions, Whisper, WhisperCache};
    pub use gannet_models::{Batch, Chat, Completion, Decoder, GenerationOptions, LanguageModel, Piece, Prompt, Stop};
    pub use gannet_models::{DataSummary, FineTuning, FineTuningOptions, Quantization};
    pub use gannet_models::{Download, Embedder, Encoded, Encoder, Head, ImageModel, Message, Source, Tokenizer};
}

/// ONNX models: loading, running, fine-tuning and exporting them.
#[cfg(feature = "onnx")]
pub mod onnx {
    pub use gannet_onnx::{Dimension, Export, LoadOptions, Model, Port, Summary, Trainable, inspect, load_tensor};
}

#[cfg(doctest)]
#[doc = include_str!("../../../docs/guide.md")]
struct Guide;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/training.md")]
struct Training;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/checkpoints.md")]
struct Checkpoints;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/graphs.md")]
struct Graphs;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/devices.md")]
struct Devices;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/pytorch.md")]
struct FromPyTorch;

#[cfg(doctest)]
#[doc = include_str!("../../../README.md")]
struct Readme;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/files.md")]
struct Files;

#[cfg(all(doctest, feature = "models"))]
#[doc = include_str!("../../../docs/models.md")]
struct Models;

#[cfg(all(doctest, feature = "models"))]
#[doc = include_str!("../../../docs/quantized.md")]
struct Quantized;

#[cfg(all(doctest, feature = "science"))]
#[doc = include_str!("../../../docs/science.md")]
struct Science;

#[cfg(all(doctest, feature = "onnx"))]
#[doc = include_str!("../../../docs/onnx.md")]
struct Onnx;

#[cfg(all(doctest, feature = "onnx"))]
#[doc = include_str!("../../../docs/onnx-export.md")]
struct OnnxExport;

#[cfg(all(doctest, feature = "mpi"))]
#[doc = include_str!("../../../docs/clusters.md")]
struct Clusters;
