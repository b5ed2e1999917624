//! Files of tensors, and checkpoints.
//!
//! Files are written under a temporary name and then renamed, so an existing one is never left half written.

#![deny(unsafe_code)]

#[macro_use]
#[doc(hidden)]
pub mod file;

mod adapt;
mod arrangement;
mod assign;
mod checkpoint;
mod detect;
mod encoding;
mod numpy;
mod pytorch;
mod safetensors;
mod zip;

use std::collections::BTreeMap;

use gannet_core::Tensor;
use gannet_core::ir::stored_value;
use gannet_nn::nn::Module;

pub use checkpoint::Checkpoint;
pub use detect::load;
#[doc(hidden)]
pub use detect::resemblance;
pub use numpy::{load_npy, save_npy, save_npz, save_npz_compressed};
pub use safetensors::{load_safetensors, save_safetensors, save_safetensors_sharded};

/// What a file holds: named tensors, and notes as text.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Archive {
    /// The tensors by name.
    pub tensors: BTreeMap<String, Tensor>,
    /// Notes by name.
    pub metadata: BTreeMap<String, String>,
}

impl Archive {
    /// The present values of the parameters and buffers of `module`. It is an error if two have the same name.
    pub fn of(module: &impl Module) -> gannet_core::Result<Self> {
        let mut tensors = BTreeMap::new();
        for (name, var) in module.named_state() {
            gannet_core::ensure!(!tensors.contains_key(&name), Domain, "Archive::of", "two Vars are named {name:?}");
            tensors.insert(name, stored_value(&var).detach());
        }
        Ok(Self { tensors, metadata: BTreeMap::new() })
    }
}

impl<N: Into<String>> FromIterator<(N, Tensor)> for Archive {
    fn from_iter<I: IntoIterator<Item = (N, Tensor)>>(tensors: I) -> Self {
        Self { tensors: tensors.into_iter().map(|(name, x)| (name.into(), x)).collect(), metadata: BTreeMap::new() }
    }
}
