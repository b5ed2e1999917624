//! The JSON files beside a model's weights.

use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use gannet_core::{Error, ErrorKind, Result};
use serde_json::{Value, json};

use crate::errors::{fault, read_file};

const MAX_BYTES: u64 = 64 << 20;
/// No width or count of a real model is near this, and the product of two cannot overflow.
const MAX_SIZE: u64 = 1 << 24;

/// The text of one of a model's files.
pub(crate) fn read_text(path: &Path) -> Result<String> {
    read_file(path, MAX_BYTES)
}

pub(crate) fn read_json(path: &Path) -> Result<Value> {
    let malformed = |cause| fault(ErrorKind::Format, path, format_args!("it is not JSON: {cause}"));
    serde_json::from_str(&read_text(path)?).map_err(malformed)
}

/// A JSON object whose errors name its file. A null counts as absent.
#[derive(Debug, Clone)]
pub(crate) struct Config {
    path: PathBuf,
    object: Value,
}

impl Config {
    pub fn read(path: &Path) -> Result<Self> {
        let config = Self { object: read_json(path)?, path: path.into() };
        config.require(config.object.is_object(), "it is not a JSON object")?;
        Ok(config)
    }

    /// In the place of a file at `path` that the model lacks.
    pub fn empty(path: PathBuf) -> Self {
        Self { path, object: json!({}) }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn object(&self) -> &Value {
        &self.object
    }

    /// Whether `key` is there, be it null.
    pub fn has(&self, key: &str) -> bool {
        self.object.get(key).is_some()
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

    pub fn non_negative(&self, key: &str) -> Result<Option<f64>> {
        self.optional(key, "a number of 0 or more", |value| value.as_f64().filter(|&number| number >= 0.0))
    }

    /// The number at `key`, where a zero means no setting.
    pub fn unless_zero(&self, key: &str) -> Result<Option<f64>> {
        Ok(self.non_negative(key)?.filter(|&number| number > 0.0))
    }

    /// The token or the list of tokens at `key`. A negative number stands for none.
    pub fn tokens(&self, key: &str) -> Result<Vec<u32>> {
        Ok(self.optional(key, "a token's number or a list of them", tokens_in)?.unwrap_or_default())
    }

    pub fn token(&self, key: &str) -> Result<Option<u32>> {
        Ok(self.tokens(key)?.first().copied())
    }

    pub fn token_lists(&self, key: &str) -> Result<Vec<Vec<u32>>> {
        Ok(self.list(key, "lists of tokens' numbers", tokens_in)?.unwrap_or_default())
    }

    /// The list at `key`, of items that `read` accepts. One such item alone is a list too.
    pub fn list<'a, T>(
        &'a self,
        key: &str,
        items: &str,
        read: impl Fn(&'a Value) -> Option<T>,
    ) -> Result<Option<Vec<T>>> {
        self.optional(key, &format!("a list of {items}"), |value| match value {
            Value::Array(several) => several.iter().map(&read).collect(),
            one => Some(vec![read(one)?]),
        })
    }

    pub fn sizes(&self, key: &str) -> Result<Option<Vec<usize>>> {
        self.list(key, &format!("whole numbers from 1 to {MAX_SIZE}"), size_in)
    }

    pub fn probability(&self, key: &str, default: f64) -> Result<f64> {
        Ok(self.within(key, 0.0..=1.0)?.unwrap_or(default))
    }

    /// The names of a classifier's outputs, which are numbers where it gives none.
    pub fn labels(&self) -> Result<Vec<String>> {
        let Some(names) = self.part("id2label")? else {
            return Ok((0..self.size("num_labels", Some(2))?).map(|number| format!("LABEL_{number}")).collect());
        };
        let name = |number: usize| names.get(&number.to_string(), None, "text", Value::as_str).map(String::from);
        (0..names.keys().count()).map(name).collect()
    }

    pub fn size(&self, key: &str, default: Option<usize>) -> Result<usize> {
        self.get(key, default, &format!("a whole number from 1 to {MAX_SIZE}"), size_in)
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
        if !known.contains(&text) {
            return Err(self.refusal(&format!("{key} is {text:?}, and only {} can be run", known.join(", "))));
        }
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
                return Err(self.refusal(&format!("{key} is {value}, which gannet does not support")));
            }
        }
        Ok(())
    }

    /// Refuses the settings of any transformer that would change its results and are not applied.
    pub fn refuse_variants(&self, is_causal: bool) -> Result<()> {
        if self.value("quantization_config").is_some() {
            return Err(
                self.refusal("it has a quantization_config, and quantised weights are read only from GGUF files")
            );
        }
        self.refuse_other_than(&json!({
            "is_causal": is_causal, "add_cross_attention": false, "pruned_heads": null,
            "per_layer_config": null, "attention_chunk_size": null, "transformers_weights": null,
        }))
    }

    pub fn require(&self, holds: bool, cause: &str) -> Result<()> {
        if holds { Ok(()) } else { Err(self.error(cause)) }
    }

    pub fn error(&self, cause: &str) -> Error {
        fault(ErrorKind::Format, &self.path, cause)
    }

    /// The error for a setting that is sound, but that gannet lacks.
    pub fn refusal(&self, cause: &str) -> Error {
        fault(ErrorKind::Unsupported, &self.path, cause)
    }
}

fn size_in(value: &Value) -> Option<usize> {
    value.as_u64().filter(|size| (1..=MAX_SIZE).contains(size)).map(|size| size as usize)
}

fn tokens_in(value: &Value) -> Option<Vec<u32>> {
    let numbers: Option<Vec<i64>> = match value {
        Value::Array(several) => several.iter().map(Value::as_i64).collect(),
        one => Some(vec![one.as_i64()?]),
    };
    Some(numbers?.into_iter().filter_map(|number| number.try_into().ok()).collect())
}
