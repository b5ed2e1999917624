//! The JSON files beside a model's weights.

use std::fs::File;
use std::io::Read;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use anyhow::{Context, Error, Result, anyhow, ensure};
use serde_json::{Value, json};

const MAX_BYTES: u64 = 64 << 20;
/// No width or count of a real model is near this, and the product of two cannot overflow.
const MAX_SIZE: u64 = 1 << 24;

pub(crate) fn read_text(path: &Path) -> Result<String> {
    let mut text = Vec::new();
    let metadata = path.metadata()?;
    ensure!(metadata.is_file(), "this is not a file");
    ensure!(metadata.len() <= MAX_BYTES, "it is longer than {MAX_BYTES} bytes");
    File::open(path)?.take(MAX_BYTES).read_to_end(&mut text)?;
    ensure!(!text.starts_with(b"version https://git-lfs"), "this is a Git LFS pointer; run `git lfs pull`");
    // Editors on Windows add a byte order mark, or save as UTF-16.
    Ok(encoding_rs::UTF_8.decode(&text).0.into())
}

/// A JSON object whose errors name its file. A null counts as absent.
pub(crate) struct Config {
    path: PathBuf,
    object: Value,
}

impl Config {
    pub fn of_model(folder: &Path) -> Result<Self> {
        Self::read(&folder.join("config.json"))
    }

    pub fn read(path: &Path) -> Result<Self> {
        let parse = || {
            let object: Value = serde_json::from_str(&read_text(path)?).context("it is not JSON")?;
            ensure!(object.is_object(), "it is not a JSON object");
            Ok(object)
        };
        Ok(Self { object: parse().with_context(|| path.display().to_string())?, path: path.into() })
    }

    pub fn read_if_present(path: &Path) -> Result<Option<Self>> {
        // A link that leads nowhere is an error, not an absent file.
        path.symlink_metadata().is_ok().then(|| Self::read(path)).transpose()
    }

    #[cfg(feature = "hub")]
    pub fn read_or_empty(path: &Path) -> Result<Self> {
        Ok(Self::read_if_present(path)?.unwrap_or_else(|| Self { path: path.into(), object: json!({}) }))
    }

    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.object.as_object().into_iter().flatten().map(|(key, _)| key.as_str())
    }

    pub fn value(&self, key: &str) -> Option<&Value> {
        self.object.get(key).filter(|value| !value.is_null())
    }

    /// An `object` of the same file.
    pub fn nested(&self, object: &Value) -> Self {
        Self { path: self.path.clone(), object: object.clone() }
    }

    /// The object at `key`, if there is one.
    pub fn part(&self, key: &str) -> Result<Option<Self>> {
        self.optional(key, "an object", |value| value.is_object().then(|| self.nested(value)))
    }

    /// What `read` makes of the value at `key`, which has to be `kind` if it is there.
    fn optional<'a, T>(&'a self, key: &str, kind: &str, read: impl Fn(&'a Value) -> Option<T>) -> Result<Option<T>> {
        let checked = |value| read(value).ok_or_else(|| self.error(&format!("{key} is {value}, not {kind}")));
        self.value(key).map(checked).transpose()
    }

    fn get<'a, T>(&'a self, key: &str, default: Option<T>, kind: &str, read: fn(&'a Value) -> Option<T>) -> Result<T> {
        self.optional(key, kind, read)?.or(default).ok_or_else(|| self.error(&format!("{key} is missing")))
    }

    pub fn text(&self, key: &str) -> Result<Option<&str>> {
        self.optional(key, "text", Value::as_str)
    }

    pub fn optional_flag(&self, key: &str) -> Result<Option<bool>> {
        self.optional(key, "true or false", Value::as_bool)
    }

    pub fn count(&self, key: &str) -> Result<Option<usize>> {
        self.optional(key, "a whole number", |value| value.as_u64()?.try_into().ok())
    }

    pub fn within(&self, key: &str, range: RangeInclusive<f64>) -> Result<Option<f64>> {
        let kind = format!("a number from {} to {}", range.start(), range.end());
        self.optional(key, &kind, |value| value.as_f64().filter(|number| range.contains(number)))
    }

    /// The token or the list of tokens at `key`.
    pub fn tokens(&self, key: &str) -> Result<Vec<i64>> {
        Ok(self.optional(key, "a token's number or a list of them", tokens_in)?.unwrap_or_default())
    }

    pub fn token_lists(&self, key: &str) -> Result<Vec<Vec<i64>>> {
        let read = |value: &Value| value.as_array()?.iter().map(tokens_in).collect();
        Ok(self.optional(key, "a list of lists of tokens' numbers", read)?.unwrap_or_default())
    }

    pub fn size(&self, key: &str, default: Option<usize>) -> Result<usize> {
        let read =
            |value: &Value| value.as_u64().filter(|size| (1..=MAX_SIZE).contains(size)).map(|size| size as usize);
        self.get(key, default, &format!("a whole number from 1 to {MAX_SIZE}"), read)
    }

    pub fn number(&self, key: &str, default: Option<f64>) -> Result<f64> {
        self.get(key, default, "a positive number", |value| value.as_f64().filter(|&number| number > 0.0))
    }

    pub fn flag(&self, key: &str, default: bool) -> Result<bool> {
        Ok(self.optional_flag(key)?.unwrap_or(default))
    }

    /// The text at `key`, which has to be one of `known`.
    pub fn choice<'a>(&'a self, key: &str, default: Option<&'a str>, known: &[&str]) -> Result<&'a str> {
        let text = self.get(key, default, "text", Value::as_str)?;
        self.require(known.contains(&text), &format!("{key} is {text:?}, and only {} can be run", known.join(", ")))?;
        Ok(text)
    }

    /// The number of layers at `key`, which the weights' `tensors` bound, so that a wrong one is refused quickly.
    pub fn layers(&self, key: &str, tensors: usize) -> Result<usize> {
        let layers = self.size(key, None)?;
        self.require(layers <= tensors, &format!("{key} is {layers}, but the weights are only {tensors} tensors"))?;
        Ok(layers)
    }

    /// The number of heads at `key`, which have to divide `whole`.
    pub fn heads(&self, key: &str, default: Option<usize>, whole: usize) -> Result<usize> {
        let heads = self.size(key, default)?;
        self.require(whole.is_multiple_of(heads), &format!("{key} is {heads}, which does not divide {whole}"))?;
        Ok(heads)
    }

    /// Refuses each setting of `harmless`, a JSON object, unless it has the value there or is absent or empty.
    pub fn refuse_other_than(&self, harmless: &Value) -> Result<()> {
        for (key, usual) in harmless.as_object().into_iter().flatten() {
            let Some(value) = self.value(key) else { continue };
            let is_usual = value == usual || (usual.is_number() && value.as_f64() == usual.as_f64());
            if !is_usual && *value != json!([]) && *value != json!({}) {
                return Err(self.error(&format!("{key} is {value}, which gannet does not support")));
            }
        }
        Ok(())
    }

    /// Refuses the settings of any transformer that would change its results and are not applied.
    pub fn refuse_variants(&self, is_causal: bool) -> Result<()> {
        self.require(
            self.value("quantization_config").is_none(),
            "it has a quantization_config, and quantised weights cannot be run",
        )?;
        self.refuse_other_than(&json!({
            "is_causal": is_causal, "is_encoder_decoder": false, "add_cross_attention": false, "pruned_heads": null,
            "per_layer_config": null, "attention_chunk_size": null, "transformers_weights": null,
        }))
    }

    pub fn require(&self, holds: bool, cause: &str) -> Result<()> {
        if holds { Ok(()) } else { Err(self.error(cause)) }
    }

    pub fn error(&self, cause: &str) -> Error {
        anyhow!("{}: {cause}", self.path.display())
    }
}

fn tokens_in(value: &Value) -> Option<Vec<i64>> {
    match value {
        Value::Array(several) => several.iter().map(Value::as_i64).collect(),
        one => Some(vec![one.as_i64()?]),
    }
}
