//! Files of tensors, and checkpoints.
//!
//! Files are written under a temporary name and then renamed, so an existing one is never left half written.

#![deny(unsafe_code)]

#[macro_use]
#[doc(hidden)]
pub mod file;

mod adapt;
mod archive;
mod arrangement;
mod assign;
mod blocks;
mod checkpoint;
mod detect;
mod encoding;
mod gguf;
mod input;
mod numpy;
mod pytorch;
mod safetensors;
mod stream;
mod weight;
mod zip;

pub use archive::Archive;
pub use checkpoint::Checkpoint;
#[doc(hidden)]
pub use detect::{WEIGHT_FILES, outline};
pub use detect::{load, load_mapped};
pub use gguf::{Gguf, GgufNote};
#[doc(hidden)]
pub use gguf::{gguf_parts, outline_gguf};
#[doc(hidden)]
pub use input::Input;
pub use numpy::{load_npy, save_npy, save_npz, save_npz_compressed};
pub use safetensors::{load_safetensors, save_safetensors, save_safetensors_sharded};
