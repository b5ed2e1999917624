//! Language models in GGUF files, translated to and from the terms of transformers, in which the loaders work.

mod config;
mod names;
mod save;
mod settings;
mod vocabulary;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use gannet_core::{ErrorKind, Result};
use gannet_io::{Archive, Gguf, GgufNote};
use serde_json::Value;

pub use self::save::Quantization;
use crate::config::Config;
use crate::errors::{PENDING_OP, fault, with_op};

pub(crate) type Notes = BTreeMap<String, GgufNote>;

const ARCHITECTURE: &str = "general.architecture";

/// Each architecture of llama.cpp's, with the model's type and class in transformers.
const ARCHITECTURES: [[&str; 3]; 6] = [
    ["llama", "llama", "LlamaForCausalLM"],
    ["llama", "mistral", "MistralForCausalLM"],
    ["qwen2", "qwen2", "Qwen2ForCausalLM"],
    ["qwen3", "qwen3", "Qwen3ForCausalLM"],
    ["gemma3", "gemma3_text", "Gemma3ForCausalLM"],
    ["gpt2", "gpt2", "GPT2LMHeadModel"],
];

/// Each note on sampling, with its name in `generation_config.json`.
const SAMPLING: [[&str; 2]; 5] = [
    ["general.sampling.temp", "temperature"],
    ["general.sampling.top_k", "top_k"],
    ["general.sampling.top_p", "top_p"],
    ["general.sampling.min_p", "min_p"],
    ["general.sampling.penalty_repeat", "repetition_penalty"],
];

/// A longer list is a vocabulary's, and no setting.
const MAX_SETTING_ITEMS: usize = 1024;

/// A file whose header has been read.
pub(crate) struct GgufModel {
    pub path: PathBuf,
    outline: Gguf,
    /// Its notes, but for long lists.
    notes: Config,
}

/// A float is the shortest decimal that it stands for, which is what its writer was given.
fn as_json(note: &GgufNote) -> Option<Value> {
    match note {
        GgufNote::Text(text) => Some(text.as_str().into()),
        GgufNote::List(items) if items.len() > MAX_SETTING_ITEMS => None,
        GgufNote::List(items) => items.iter().map(as_json).collect(),
        other => Some(other.to_string().parse().unwrap_or_else(|_| other.to_string().into())),
    }
}

impl GgufModel {
    pub fn open(path: &Path) -> Result<Self> {
        let outline = gannet_io::outline_gguf(path).map_err(|error| with_op(PENDING_OP, error))?;
        let notes = outline.notes.iter().filter_map(|(name, note)| Some((name.clone(), as_json(note)?))).collect();
        Ok(Self { path: path.into(), notes: Config::empty(path.into()).nested(&Value::Object(notes)), outline })
    }

    /// Its weights, with the names and the values that transformers has for a model of this `config`.
    pub fn weights(&self, config: &Config) -> Result<Archive> {
        if let Some((name, cause)) = self.outline.weights.unloaded.first_key_value() {
            return Err(fault(ErrorKind::Unsupported, &self.path, format_args!("{name}: {cause}")));
        }
        names::for_transformers(Gguf::load(&self.path).map_err(|error| with_op(PENDING_OP, error))?.weights, config)
    }

    fn has_tensor(&self, name: &str) -> bool {
        self.outline.weights.names().any(|own| own == name)
    }
}
