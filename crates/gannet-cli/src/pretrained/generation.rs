//! How a model says that it should generate. The settings have the names and meanings of transformers' `generate`.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use gannet::{Device, Tensor, with_default_device};
use serde_json::json;

use crate::config::Config;
use crate::{Sampler, Sampling};

pub(crate) const FILE: &str = "generation_config.json";

/// What `do_sample` means in transformers, unless the file says more.
const SAMPLING_TEMPERATURE: f64 = 1.0;
const SAMPLING_TOP_K: usize = 50;

/// A model's `generation_config.json`, or else those settings in its `config.json`.
pub struct Generation {
    /// The token that starts a text.
    pub start: Option<i64>,
    /// The tokens that end one.
    pub ends: Vec<i64>,
    repetition_penalty: f32,
    no_repeat_ngram_size: usize,
    min_length: usize,
    min_new_tokens: Option<usize>,
    /// Runs of tokens that must not be completed.
    bad_words: Vec<Vec<i64>>,
    suppressed: Vec<i64>,
    suppressed_at_first: Vec<i64>,
    config: Config,
}

/// Refuses the settings that would change the text and are not applied. Each is listed with its harmless value.
fn refuse_unsupported(config: &Config) -> Result<()> {
    config.refuse_other_than(&json!({
        "num_beams": 1, "num_return_sequences": 1, "penalty_alpha": 0, "dola_layers": null, "guidance_scale": 1,
        "constraints": null, "force_words_ids": null, "sequence_bias": null, "forced_decoder_ids": null,
        "forced_bos_token_id": null, "force_bos_token_to_be_generated": false, "forced_eos_token_id": null,
        "encoder_repetition_penalty": 1, "encoder_no_repeat_ngram_size": 0, "exponential_decay_length_penalty": null,
        "stop_strings": null, "max_time": null, "token_healing": false, "watermarking_config": null,
    }))?;
    let is_quantised = config.text("cache_implementation")? == Some("quantized");
    config.require(!is_quantised, "cache_implementation is \"quantized\", which gannet does not support")
}

impl Generation {
    /// Reads the settings of the model in `folder`. One that gannet cannot apply is an error that names it.
    pub fn load(folder: &Path) -> Result<Self> {
        let config = Config::read_if_present(&folder.join(FILE))?.map_or_else(|| Config::of_model(folder), Ok)?;
        refuse_unsupported(&config)?;
        let ends = config.tokens("eos_token_id")?;
        let mut bad_words = config.token_lists("bad_words_ids")?;
        bad_words.retain(|word| !matches!(word[..], [token] if ends.contains(&token)));
        Ok(Self {
            start: config.tokens("bos_token_id")?.first().copied(),
            ends,
            repetition_penalty: config.number("repetition_penalty", Some(1.0))? as f32,
            no_repeat_ngram_size: config.count("no_repeat_ngram_size")?.unwrap_or(0),
            min_length: config.count("min_length")?.unwrap_or(0),
            min_new_tokens: config.count("min_new_tokens")?,
            bad_words,
            suppressed: config.tokens("suppress_tokens")?,
            suppressed_at_first: config.tokens("begin_suppress_tokens")?,
            config,
        })
    }

    /// The sampler that the user `asked` for, with the model's settings for what they left open.
    pub fn sampler(&self, asked: Sampling) -> Result<Sampler> {
        let config = &self.config;
        let do_sample = config.optional_flag("do_sample")?;
        let asks_to_sample = asked.temperature.is_some() || asked.top_k.is_some() || asked.top_p.is_some();
        if asked.temperature == Some(0.0) || (do_sample == Some(false) && !asks_to_sample) {
            return Ok(Sampler::greedy());
        }
        config.refuse_other_than(&json!({"typical_p": 1, "top_h": null, "epsilon_cutoff": 0, "eta_cutoff": 0}))?;
        let mut temperature = config.within("temperature", 0.0..=f64::MAX)?;
        let mut top_k = config.count("top_k")?;
        if do_sample == Some(true) {
            temperature.get_or_insert(SAMPLING_TEMPERATURE);
            top_k.get_or_insert(SAMPLING_TOP_K);
        }
        let merged = Sampling {
            temperature: asked.temperature.or(temperature),
            top_k: asked.top_k.or(top_k.filter(|&top_k| top_k > 0)),
            top_p: asked.top_p.or(config.within("top_p", 0.0..=1.0)?),
            seed: asked.seed,
        };
        Ok(Sampler { min_p: config.within("min_p", 0.0..=1.0)?.unwrap_or(0.0), ..merged.sampler() })
    }

    /// The most tokens that may follow a prompt of `given`, if the model says.
    pub fn most_tokens(&self, given: usize) -> Result<Option<usize>> {
        if let Some(count) = self.config.count("max_new_tokens")? {
            return Ok(Some(count));
        }
        let Some(length) = self.config.count("max_length")? else { return Ok(None) };
        let cause = format!("max_length is {length}, and the prompt is {given} tokens already; give --tokens");
        self.config.require(length > given, &cause)?;
        Ok(Some(length - given))
    }

    /// The `logits` of the token that follows `text`, with penalties and bans. The first `given` tokens are the prompt.
    pub fn adjust(&self, logits: &Tensor, text: &[i64], given: usize) -> Result<Tensor> {
        let mut adjusted = logits.to_vec::<f32>()?;
        ensure!(!adjusted.iter().any(|logit| logit.is_nan()), "the model's logits are NaN; its weights are broken");
        if self.repetition_penalty != 1.0 {
            let original = adjusted.clone();
            for &token in text {
                let logit = *original.get(token as usize).with_context(|| format!("token {token} has no logit"))?;
                let penalty = self.repetition_penalty;
                adjusted[token as usize] = if logit < 0.0 { logit * penalty } else { logit / penalty };
            }
        }
        for token in self.banned(text, given) {
            // A token that the model lacks needs no ban.
            if let Some(logit) = adjusted.get_mut(token as usize) {
                *logit = f32::NEG_INFINITY;
            }
        }
        let is_any_left = adjusted.iter().any(|&logit| logit > f32::NEG_INFINITY);
        self.config.require(is_any_left, "its settings ban every token that could come next")?;
        Ok(with_default_device(Device::Cpu, || Tensor::from_vec([adjusted.len()], adjusted))?)
    }

    /// The tokens that must not follow `text`.
    fn banned(&self, text: &[i64], given: usize) -> Vec<i64> {
        let mut banned = self.suppressed.clone();
        if text.len() == given {
            banned.extend(&self.suppressed_at_first);
        }
        if text.len() < self.min_new_tokens.map_or(self.min_length, |count| given.saturating_add(count)) {
            banned.extend(&self.ends);
        }
        let mut ban_completion = |run: &[i64]| {
            if let Some((last, start)) = run.split_last()
                && text.ends_with(start)
            {
                banned.push(*last);
            }
        };
        self.bad_words.iter().for_each(|word| ban_completion(word));
        if self.no_repeat_ngram_size > 0 {
            text.windows(self.no_repeat_ngram_size).for_each(ban_completion);
        }
        banned
    }
}
