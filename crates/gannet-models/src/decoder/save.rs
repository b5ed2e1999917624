//! Writing a decoder as transformers and PEFT read it.

use std::fs;
use std::path::Path;

use gannet_core::ir::dense_value;
use gannet_core::{Dtype, ErrorKind, Result};
use gannet_io::{Archive, save_safetensors};
use serde_json::Value;

use super::Decoder;
use super::adapters::{ADAPTER_CONFIG, ADAPTER_WEIGHTS};
use crate::errors::{PENDING_OP, blame, expect_absent, fault, with_op, write_json};
use crate::hub::CONFIG;

impl Decoder {
    /// Writes into `folder` its adapters in PEFT's format if it has any, and otherwise the whole model in transformers',
    /// where quantised weights are `f32`.
    pub fn save(&self, folder: impl AsRef<Path>) -> Result<()> {
        self.write(folder.as_ref()).map_err(|error| blame("Decoder::save", error))
    }

    pub(crate) fn write(&self, folder: &Path) -> Result<()> {
        let has_adapters = self.has_adapters();
        let (config, mut weights) = if has_adapters { self.adapter_files()? } else { self.model_files()? };
        let [config_name, weights_name, conflicting] = if has_adapters {
            [ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG]
        } else {
            [CONFIG, "model.safetensors", ADAPTER_CONFIG]
        };
        // A folder with both is loaded as the model with the adapters on top.
        expect_absent(folder, &[conflicting])?;
        fs::create_dir_all(folder).map_err(|cause| fault(ErrorKind::Io, folder, cause))?;
        weights.metadata.insert("format".into(), "pt".into());
        save_safetensors(folder.join(weights_name), &weights).map_err(|error| with_op(PENDING_OP, error))?;
        write_json(&folder.join(config_name), &config)
    }

    fn model_files(&self) -> Result<(Value, Archive)> {
        let mut weights = Archive::default();
        for origin in &self.provenance.origins {
            let value = dense_value(&origin.var)?.detach();
            weights.tensors.insert(origin.name.clone(), if origin.is_transposed { value.t()? } else { value });
        }
        let mut matrices = weights.tensors.values().filter(|x| x.rank() == 2).map(|x| x.dtype());
        let first = matrices.next();
        let dtype = match first.filter(|&first| matrices.all(|other| other == first)) {
            Some(Dtype::BF16) => "bfloat16",
            Some(Dtype::F16) => "float16",
            _ => "float32",
        };
        let mut config = self.provenance.config.object().clone();
        config["dtype"] = dtype.into();
        config["torch_dtype"] = dtype.into();
        config["tie_word_embeddings"] = (self.layers.tokens.weight == self.layers.head.weight).into();
        Ok((config, weights))
    }
}
