//! How a model says that it should generate. The settings have the names and meanings of transformers' `generate`.

use gannet_core::{Device, Dtype, Result, Tensor, with_default_device};
use serde_json::{Value, json};

use super::GenerationOptions;
use crate::config::Config;
use crate::hub::{CONFIG, Files};
use crate::nn::Sampler;

pub(super) const FILE: &str = "generation_config.json";

/// For a model that says nothing.
const DEFAULT_TEMPERATURE: f64 = 0.8;
/// What `do_sample` means in transformers, unless the file says more.
const SAMPLING_TEMPERATURE: f64 = 1.0;
const SAMPLING_TOP_K: usize = 50;

/// A model's `generation_config.json`, or else those settings in its `config.json`.
#[derive(Debug, Clone)]
pub(crate) struct Settings {
    /// The token that starts a text.
    pub start: Option<u32>,
    /// The tokens that end one.
    pub ends: Vec<u32>,
    pub stop_strings: Vec<String>,
    repetition_penalty: f64,
    no_repeat_ngram_size: usize,
    min_length: usize,
    min_new_tokens: Option<usize>,
    /// Runs of tokens that must not be completed.
    bad_words: Vec<Vec<u32>>,
    suppressed: Vec<u32>,
    suppressed_at_first: Vec<u32>,
    pub config: Config,
}

/// Refuses the settings that would change the text and are not applied. Each is listed with its harmless value.
fn refuse_unsupported(config: &Config) -> Result<()> {
    config.refuse_other_than(&json!({
        "num_beams": 1, "num_return_sequences": 1, "penalty_alpha": 0, "dola_layers": null, "guidance_scale": 1,
        "constraints": null, "force_words_ids": null, "sequence_bias": null,
        "forced_bos_token_id": null, "force_bos_token_to_be_generated": false, "forced_eos_token_id": null,
        "encoder_repetition_penalty": 1, "encoder_no_repeat_ngram_size": 0, "exponential_decay_length_penalty": null,
        "max_time": null, "token_healing": false, "watermarking_config": null,
    }))?;
    if config.text("cache_implementation")? == Some("quantized") {
        return Err(config.refusal("cache_implementation is \"quantized\", which gannet does not support"));
    }
    Ok(())
}

impl Settings {
    /// A setting that gannet cannot apply is an error that names it.
    pub fn read(files: &Files) -> Result<Self> {
        let config = match files.gguf()? {
            Some(file) => file.config()?,
            None => files.optional_config(FILE)?.map_or_else(|| files.config(CONFIG), Ok)?,
        };
        refuse_unsupported(&config)?;
        let ends = config.tokens("eos_token_id")?;
        let mut bad_words = config.token_lists("bad_words_ids")?;
        bad_words.retain(|word| !matches!(word[..], [token] if ends.contains(&token)));
        let stop_strings = config.list("stop_strings", "texts", Value::as_str)?.unwrap_or_default();
        Ok(Self {
            start: config.token("bos_token_id")?,
            ends,
            stop_strings: stop_strings.into_iter().map(String::from).collect(),
            repetition_penalty: config.number("repetition_penalty", Some(1.0))?,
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
    pub fn sampler(&self, asked: &GenerationOptions) -> Result<Sampler> {
        let config = &self.config;
        let do_sample = config.optional_flag("do_sample")?;
        let asks_to_sample = asked.temperature.or(asked.top_p).or(asked.min_p).is_some() || asked.top_k.is_some();
        if asked.temperature == Some(0.0) || (do_sample == Some(false) && !asks_to_sample) {
            return Ok(Sampler::new(0.0, 0));
        }
        config.refuse_other_than(&json!({"typical_p": 1, "top_h": null, "epsilon_cutoff": 0, "eta_cutoff": 0}))?;
        let mut temperature = config.non_negative("temperature")?;
        let mut top_k = config.count("top_k")?;
        if do_sample == Some(true) {
            temperature.get_or_insert(SAMPLING_TEMPERATURE);
            top_k.get_or_insert(SAMPLING_TOP_K);
        }
        let mut sampler = Sampler::new(asked.temperature.or(temperature).unwrap_or(DEFAULT_TEMPERATURE), asked.seed);
        sampler.top_k = asked.top_k.or(top_k.filter(|&top_k| top_k > 0));
        sampler.top_p = asked.top_p.unwrap_or(config.probability("top_p", 1.0)?);
        sampler.min_p = asked.min_p.unwrap_or(config.probability("min_p", 0.0)?);
        Ok(sampler)
    }

    /// The most tokens that may follow a prompt of this length, if the model says.
    pub fn max_new_tokens(&self, prompt_len: usize) -> Result<Option<usize>> {
        if let Some(count) = self.config.count("max_new_tokens")? {
            return Ok(Some(count));
        }
        let Some(length) = self.config.count("max_length")? else { return Ok(None) };
        let cause = format!(
            "max_length is {length}, and the prompt is {prompt_len} tokens already; ask for a number of tokens"
        );
        self.config.require(length > prompt_len, &cause)?;
        Ok(Some(length - prompt_len))
    }

    /// The `logits` of the token that follows `text`, with penalties and bans. The first `prompt_len` tokens are the prompt.
    pub fn adjust(
        &self,
        logits: &Tensor,
        text: &[u32],
        prompt_len: usize,
        asked: &GenerationOptions,
    ) -> Result<Tensor> {
        let penalty = asked.repetition_penalty.unwrap_or(self.repetition_penalty) as f32;
        let banned = self.banned(text, prompt_len, asked.min_tokens.or(self.min_new_tokens));
        if penalty == 1.0 && banned.is_empty() {
            return Ok(logits.clone());
        }
        let mut adjusted = logits.cast(Dtype::F32)?.to_vec::<f32>()?;
        let penalised = |logit: f32| if logit < 0.0 { logit * penalty } else { logit / penalty };
        // A token that the model lacks needs no ban, and one that repeats is penalised once.
        let lowered = text.iter().filter_map(|&token| Some((token, penalised(*adjusted.get(token as usize)?))));
        let changes: Vec<_> = lowered.chain(banned.into_iter().map(|token| (token, f32::NEG_INFINITY))).collect();
        for (token, logit) in changes {
            if let Some(slot) = adjusted.get_mut(token as usize) {
                *slot = logit;
            }
        }
        let is_any_left = adjusted.iter().any(|&logit| logit != f32::NEG_INFINITY);
        self.config.require(is_any_left, "its settings ban every token that could come next")?;
        with_default_device(Device::Cpu, || Tensor::from_vec([adjusted.len()], adjusted))
    }

    /// The tokens that must not follow `text`.
    fn banned(&self, text: &[u32], prompt_len: usize, min_new_tokens: Option<usize>) -> Vec<u32> {
        let mut banned = self.suppressed.clone();
        if text.len() == prompt_len {
            banned.extend(&self.suppressed_at_first);
        }
        if text.len() < min_new_tokens.map_or(self.min_length, |count| prompt_len.saturating_add(count)) {
            banned.extend(&self.ends);
        }
        let mut ban_completion = |run: &[u32]| {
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
