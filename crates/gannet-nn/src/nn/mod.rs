//! Layers, and the [`Module`] trait that finds a model's parameters by name.
//!
//! Layers start in `f32` with PyTorch's initial distributions, and [`Module::with_dtype`] gives them another dtype.
//! Their parameters are public fields: put a clone of one `Var` in two places to tie them.

/// Implements [`Layer`] through the inherent `forward`.
macro_rules! layers {
    ($($type:ty),*) => {$(
        impl $crate::nn::Layer for $type {
            #[track_caller]
            fn forward(&self, x: &gannet_core::Tensor) -> gannet_core::Result<gannet_core::Tensor> {
                <$type>::forward(self, x)
            }
        }
    )*};
}

mod attention;
mod block;
mod cache;
mod conv;
mod dropout;
mod embedding;
mod init;
mod linear;
pub(crate) mod module;
mod norm;
mod quantize;
mod recurrent;
mod sampler;
mod sequential;

pub use attention::MultiHeadAttention;
pub use block::TransformerBlock;
pub use cache::KvCache;
pub use conv::{
    Conv1d, Conv2d, Conv3d, ConvTranspose1d, ConvTranspose2d, ConvTranspose3d, Flatten, Pool2d, Pool3d, Upsample,
};
pub use dropout::Dropout;
pub use embedding::Embedding;
pub use gannet_core::mixed_precision;
pub use gannet_derive::Module;
pub use init::{Init, without_memory};
pub use linear::{Linear, Lora};
pub use module::{Mode, Module, Visitor};
pub use norm::{BatchNorm, GroupNorm, LayerNorm, RmsNorm};
pub use recurrent::{Gru, Lstm};
pub use sampler::Sampler;
pub use sequential::{Layer, Sequential};
