//! Pretrained models from Hugging Face, for the `gannet` command, its examples and the benchmarks.
//!
//! They use only gannet's public API, so they can be copied into a program of your own. Unlike that API, they may
//! change with any release.

#![forbid(unsafe_code)]

mod bert;
mod config;
mod decode;
mod generation;
mod gpt2;
pub mod hub;
mod llama;
mod parts;
mod resnet;
mod sample;
#[cfg(feature = "hub")]
mod stream;

pub use bert::Bert;
pub use decode::{Decoder, LanguageModel, Sizes, load_language_model};
pub use generation::Generation;
pub use gpt2::{Gpt2, Gpt2Attention, Gpt2Block};
pub use llama::Llama;
pub use parts::Projection;
pub use resnet::{BasicBlock, ResNet};
pub use sample::{Sampler, Sampling};
#[cfg(feature = "hub")]
pub use stream::TextStream;
