//! LoRA adapters on a decoder, and PEFT's files for them.

use std::collections::BTreeSet;

use gannet_core::{Dtype, Result, Var, ensure};
use gannet_io::Archive;
use serde_json::{Value, json};

use super::{Decoder, Provenance};
use crate::Source;
use crate::block::Block;
use crate::config::Config;
use crate::errors::{PENDING_OP, read_weights};
use crate::hub::{CONFIG, Files};
use crate::nn::{Linear, Lora, Module};
use crate::weights::{Origin, Weights};

pub(super) const ADAPTER_CONFIG: &str = "adapter_config.json";
pub(super) const ADAPTER_WEIGHTS: &str = "adapter_model.safetensors";
/// What PEFT puts before a layer's name.
const PREFIX: &str = "base_model.model.";

/// What `adapter_config.json` says.
struct LoraSettings {
    rank: usize,
    alpha: f64,
    dropout: f64,
}

impl LoraSettings {
    fn read(config: &Config) -> Result<Self> {
        config.choice("peft_type", None, &["LORA"])?;
        config.refuse_other_than(&json!({
            "bias": "none", "lora_bias": false, "modules_to_save": null, "rank_pattern": null, "alpha_pattern": null,
            "use_dora": false, "use_qalora": false, "use_bdlora": null, "layer_replication": null, "arrow_config": null,
            "target_parameters": null, "trainable_token_indices": null, "alora_invocation_tokens": null,
            "kasa_config": null, "monteclora_config": null,
        }))?;
        // The other initialisations also change the model's own weights.
        if config.value("init_lora_weights").is_some_and(Value::is_string) {
            config.choice("init_lora_weights", None, &["gaussian", "eva", "orthogonal"])?;
        }
        let rank = config.size("r", Some(8))?;
        let mut alpha = config.number("lora_alpha", Some(8.0))?;
        if config.flag("use_rslora", false)? {
            alpha *= (rank as f64).sqrt();
        }
        Ok(Self { rank, alpha, dropout: config.probability("lora_dropout", 0.0)? })
    }
}

/// What `read` makes of a model's files, and of those of the adapters that `source` holds, if it holds any.
pub(crate) fn with_base<T>(
    op: &'static str,
    source: &Source,
    read: impl Fn(&Files, Option<&Files>) -> Result<T>,
) -> Result<T> {
    source.read(op, |files| {
        if files.gguf()?.is_some() {
            return read(files, None);
        }
        let has_model = files.find(CONFIG)?.is_some();
        let Some(config) = files.optional_config(ADAPTER_CONFIG)? else { return read(files, None) };
        // Adapters that cannot be run are refused before their base model is downloaded.
        LoraSettings::read(&config)?;
        if has_model {
            return read(files, Some(files));
        }
        let name = config.text("base_model_name_or_path")?.ok_or_else(|| config.error("it names no base model"))?;
        let revision = config.text("revision")?.filter(|_| !std::path::Path::new(name).exists());
        let base = source.beside(&revision.map_or(name.into(), |revision| format!("{name}@{revision}")));
        base.read("its base model", |base| read(base, Some(files)))
    })
}

/// The name that the layer with this `weight` has in the model's file.
fn path_of<'a>(origins: &'a [Origin], weight: &Var) -> &'a str {
    let origin = origins.iter().find(|origin| origin.var == *weight).expect("each layer was read from the file");
    origin.name.trim_end_matches(".weight")
}

impl Decoder {
    fn linear_layers(&mut self) -> impl Iterator<Item = &mut Linear> {
        self.layers.blocks.iter_mut().flat_map(Block::linear_layers)
    }

    /// Whether it has LoRA adapters.
    pub fn has_adapters(&self) -> bool {
        self.clone().linear_layers().any(|layer| layer.adapter.is_some())
    }

    /// Freezes the model, and gives each linear layer of its blocks a new [`Lora`] to be trained instead.
    pub fn add_adapters(&mut self, rank: usize, alpha: f64) -> Result<()> {
        let op = "Decoder::add_adapters";
        ensure!(!self.has_adapters(), Domain, op, "the model has adapters already; merge those first");
        let generator = self.generator.clone();
        let adapters = self.linear_layers().map(|layer| Lora::new(layer, rank, alpha, &generator));
        let adapters = adapters.collect::<Result<Vec<_>>>()?;
        self.freeze();
        self.linear_layers().zip(adapters).for_each(|(layer, adapter)| layer.adapter = Some(adapter));
        Ok(())
    }

    /// Adds each adapter into its layer's weight, which becomes `f32`. The model then gives the same in fewer products.
    /// Clones that were made before keep their adapters and their weights.
    pub fn merge_adapters(&mut self) -> Result<()> {
        let merged = self.linear_layers().map(|layer| layer.merged()).collect::<Result<Vec<_>>>()?;
        let mut provenance = Provenance::clone(&self.provenance);
        provenance.is_merged |= self.has_adapters();
        for (layer, merged) in self.linear_layers().zip(merged) {
            for origin in provenance.origins.iter_mut().filter(|origin| origin.var == layer.weight) {
                origin.var = merged.weight.clone();
            }
            *layer = merged;
        }
        self.provenance = provenance.into();
        Ok(())
    }

    pub(super) fn read_adapters(&mut self, files: &Files) -> Result<()> {
        let LoraSettings { rank, alpha, dropout } = LoraSettings::read(&files.config(ADAPTER_CONFIG)?)?;
        let path = match files.find(ADAPTER_WEIGHTS)? {
            Some(path) => path,
            None => files.find("adapter_model.bin")?.ok_or_else(|| files.lack(ADAPTER_WEIGHTS))?,
        };
        let mut weights = Weights::new(read_weights(&path)?, path)?;
        weights.generator = self.generator.clone();
        let own_name = |name: &str| name.replace(".lora_A.weight", ".down").replace(".lora_B.weight", ".up");
        weights.rename(|name| Some(own_name(name.trim_start_matches(PREFIX))))?;
        self.freeze();
        let provenance = self.provenance.clone();
        for layer in self.linear_layers() {
            let path = path_of(&provenance.origins, &layer.weight);
            if weights.has(&format!("{path}.")) {
                let mut adapter = weights.take(path, |generator| Lora::new(layer, rank, alpha, generator))?;
                adapter.dropout = weights.dropout(dropout)?;
                layer.adapter = Some(adapter.with_dtype(Dtype::F32)?);
            }
        }
        weights.finish("").map(drop)
    }

    /// PEFT's configuration and weights for the adapters.
    pub(super) fn adapter_files(&self) -> Result<(Value, Archive)> {
        let provenance = &self.provenance;
        let is_changed = self.clone().linear_layers().any(|layer| layer.weight.is_trainable()) || provenance.is_merged;
        ensure!(
            !is_changed,
            Domain,
            PENDING_OP,
            "the adapters are not all that differs from the model's file; merge them first"
        );
        let mut archive = Archive::default();
        // PEFT takes the layers' paths, or only their last parts if every such layer has an adapter.
        let mut paths = BTreeSet::new();
        let mut last_parts = BTreeSet::new();
        let mut is_complete = true;
        // All adapters agree in these.
        let mut rank = 0;
        let mut scale = 0.0;
        for layer in self.clone().linear_layers() {
            let Some(adapter) = &layer.adapter else {
                is_complete = false;
                continue;
            };
            let path = path_of(&provenance.origins, &layer.weight);
            for (name, matrix) in [("lora_A", &adapter.down), ("lora_B", &adapter.up)] {
                archive.tensors.insert(format!("{PREFIX}{path}.{name}.weight"), matrix.get().detach().t()?);
            }
            rank = adapter.up.get().shape()[0];
            scale = adapter.scale;
            paths.insert(path);
            last_parts.extend(path.rsplit('.').next());
        }
        let config = json!({
            "peft_type": "LORA", "task_type": "CAUSAL_LM", "inference_mode": true, "bias": "none",
            "base_model_name_or_path": provenance.name, "revision": provenance.commit,
            "r": rank, "lora_alpha": scale * rank as f64, "lora_dropout": 0.0,
            "target_modules": if is_complete { last_parts } else { paths },
            "fan_in_fan_out": provenance.config.text("model_type")? == Some("gpt2"),
        });
        Ok((config, archive))
    }
}
