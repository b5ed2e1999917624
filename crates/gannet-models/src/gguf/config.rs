//! A file's notes as the `config.json` of the same model.

use std::f64::consts::TAU;

use gannet_core::{Dtype, Result};
use serde_json::{Value, json};

use super::names::{HEAD, ROPE_FACTORS, TOKENS};
use super::{ARCHITECTURE, ARCHITECTURES, GgufModel, SAMPLING};
use crate::config::Config;

/// The notes of an architecture that are read, or that change nothing. Any other is refused.
#[rustfmt::skip]
const KNOWN: &[&str] = &[
    "block_count", "context_length", "embedding_length", "feed_forward_length", "vocab_size", "final_logit_softcapping",
    "attention.head_count", "attention.head_count_kv", "attention.key_length", "attention.value_length",
    "attention.layer_norm_epsilon", "attention.layer_norm_rms_epsilon",
    "attention.sliding_window", "attention.sliding_window_pattern",
    "rope.dimension_count", "rope.freq_base", "rope.freq_base_swa", "rope.scale_linear",
    "rope.scaling.type", "rope.scaling.factor", "rope.scaling.original_context_length", "rope.scaling.finetuned",
    "pooling_type", "tensor_data_layout",
];

/// Gemma 3 scales its scores by the width of a head, but at this depth by the model's width over its heads.
const GEMMA_27B_LAYERS: usize = 62;

/// What Gemma 3's scores are divided by, squared.
pub(super) fn gemma_divisor(layers: usize, width: usize, heads: usize, head_width: usize) -> usize {
    if layers == GEMMA_27B_LAYERS { width / heads } else { head_width }
}

impl GgufModel {
    /// What transformers would have in `config.json`, with the settings for generation.
    pub fn config(&self) -> Result<Config> {
        let mut known = ARCHITECTURES.map(|entry| entry[0]).to_vec();
        known.dedup();
        let architecture = self.notes.choice(ARCHITECTURE, None, &known)?;
        let [_, kind, class] = ARCHITECTURES.into_iter().find(|entry| entry[0] == architecture).expect("it is known");
        let own = self.own_notes(architecture)?;
        let mut config = if kind == "gpt2" { gpt2(&own)? } else { self.llama(architecture, &own)? };

        let weights = &self.outline.weights;
        let rows = weights.tensors.get(TOKENS).and_then(|table| table.shape().first().copied());
        let rows = rows.or(weights.quantized.get(TOKENS).map(|table| table.shape()[0]));
        if let Some(cause) = weights.unloaded.get(TOKENS) {
            return Err(self.notes.refusal(&format!("{TOKENS}: {cause}")));
        }
        config["vocab_size"] = rows.ok_or_else(|| self.notes.error(&format!("it has no {TOKENS}")))?.into();
        config["model_type"] = kind.into();
        config["architectures"] = json!([class]);
        config["tie_word_embeddings"] = (!self.has_tensor(HEAD)).into();
        config["bos_token_id"] = self.special_token("bos")?.into();
        config["eos_token_id"] = self.end_tokens()?.into();
        for [note, setting] in SAMPLING {
            if let Some(value) = self.notes.value(note) {
                config[setting] = value.clone();
            }
        }
        Ok(self.notes.nested(&config))
    }

    /// The notes under the name of the `architecture`, without that.
    fn own_notes(&self, architecture: &str) -> Result<Config> {
        let own = |name: &String| Some(name.strip_prefix(architecture)?.strip_prefix('.')?.to_owned());
        let value = |name: &String| self.notes.value(name).cloned().unwrap_or_else(|| "a long list".into());
        let notes = self.outline.notes.keys().filter_map(|name| Some((own(name)?, value(name))));
        let notes = self.notes.nested(&Value::Object(notes.collect()));
        let mut harmless = json!({
            "expert_count": 0, "expert_used_count": 0, "attention.causal": true, "rope.scaling.attn_factor": 1,
            "rope.scaling.yarn_beta_fast": 32, "rope.scaling.yarn_beta_slow": 1,
        });
        for name in notes.keys().filter(|name| !KNOWN.contains(name)) {
            // An unknown note has no harmless value.
            if harmless.get(name).is_none() {
                harmless[name] = Value::Null;
            }
        }
        notes.refuse_other_than(&harmless)?;
        Ok(notes)
    }

    fn llama(&self, architecture: &str, own: &Config) -> Result<Value> {
        let width = own.size("embedding_length", None)?;
        let heads = own.size("attention.head_count", None)?;
        let layers = own.size("block_count", None)?;
        let head_width = own.size("attention.key_length", Some(width / heads))?;
        own.refuse_other_than(&json!({"attention.value_length": head_width, "rope.dimension_count": head_width}))?;
        let context = own.size("context_length", None)?;
        let base = own.number("rope.freq_base", Some(10_000.0))?;
        let mut config = json!({
            "hidden_size": width, "num_hidden_layers": layers, "max_position_embeddings": context,
            "intermediate_size": own.size("feed_forward_length", None)?,
            "num_attention_heads": heads, "head_dim": head_width,
            "num_key_value_heads": own.heads("attention.head_count_kv", Some(heads), heads)?,
            "rms_norm_eps": own.number("attention.layer_norm_rms_epsilon", None)?,
            "rope_theta": base, "rope_scaling": self.rope_scaling(own, base, head_width)?,
            "attention_bias": self.has_tensor("blk.0.attn_output.bias"), "mlp_bias": self.has_tensor("blk.0.ffn_up.bias"),
        });
        let window = own.count("attention.sliding_window")?.filter(|&window| window > 0);
        if architecture != "gemma3" {
            own.refuse_other_than(&json!({"final_logit_softcapping": 0}))?;
            // llama.cpp gives these no window. Within its length, it makes no difference.
            config["max_position_embeddings"] = context.min(window.unwrap_or(context)).into();
            return Ok(config);
        }
        config["sliding_window"] = window.into();
        config["rope_local_base_freq"] = own.number("rope.freq_base_swa", Some(10_000.0))?.into();
        config["query_pre_attn_scalar"] = gemma_divisor(layers, width, heads, head_width).into();
        config["final_logit_softcapping"] = own.unless_zero("final_logit_softcapping")?.into();
        let key = "attention.sliding_window_pattern";
        if own.value(key).is_some_and(Value::is_array) {
            let kind = |slides: &Value| Some(if slides.as_bool()? { "sliding_attention" } else { "full_attention" });
            config["layer_types"] = own.list(key, "flags", kind)?.into();
        } else {
            config["sliding_window_pattern"] = own.size(key, Some(6))?.into();
        }
        Ok(config)
    }

    fn rope_scaling(&self, own: &Config, base: f64, head_width: usize) -> Result<Value> {
        let factor = own
            .unless_zero("rope.scaling.factor")?
            .or(own.unless_zero("rope.scale_linear")?)
            .filter(|&factor| factor != 1.0);
        let kind = own.choice("rope.scaling.type", Some("linear"), &["none", "linear", "yarn"])?;
        let factor = if kind == "none" { None } else { factor };
        if self.has_tensor(ROPE_FACTORS) {
            let slowing = self
                .outline
                .weights
                .tensors
                .get(ROPE_FACTORS)
                .filter(|x| x.shape() == [head_width / 2] && factor.is_none());
            let slowing = slowing.map(|x| x.cast(Dtype::F64)?.to_vec::<f64>()).transpose()?;
            let scaling = slowing.and_then(|slowing| llama3_scaling(&slowing, base));
            return scaling.ok_or_else(|| own.refusal(&format!("{ROPE_FACTORS} is not the scaling of Llama 3")));
        }
        let context = own.size("rope.scaling.original_context_length", Some(own.size("context_length", None)?))?;
        Ok(factor
            .map(|factor| json!({"rope_type": kind, "factor": factor, "original_max_position_embeddings": context}))
            .into())
    }
}

fn gpt2(own: &Config) -> Result<Value> {
    Ok(json!({
        "n_embd": own.size("embedding_length", None)?, "n_head": own.size("attention.head_count", None)?,
        "n_layer": own.size("block_count", None)?, "n_positions": own.size("context_length", None)?,
        "n_inner": own.size("feed_forward_length", None)?,
        "layer_norm_epsilon": own.number("attention.layer_norm_epsilon", None)?,
    }))
}

/// The settings of Llama 3's scaling under which the pairs turn so many times as slowly, if there are any.
///
/// There the share of its speed that a pair keeps beyond the least is a ramp in its turns, which two points fix.
fn llama3_scaling(slowing: &[f64], base: f64) -> Option<Value> {
    /// Only its ratio to the turns matters, so that of Llama 3 serves for all.
    const CONTEXT: f64 = 8192.0;
    /// Well above the rounding of the factors to `f32`.
    const TOLERANCE: f64 = 1e-4;
    /// A ramp of this slope, over the turns at its start, is over within a hundredth of those: before the next pair.
    const STEEP: f64 = 100.0;
    let factor = slowing.iter().copied().fold(1.0, f64::max);
    if slowing.iter().all(|&slowing| slowing == 1.0) {
        return Some(Value::Null);
    }
    let point = |(pair, slowing): (usize, &f64), pairs: usize| {
        [CONTEXT * base.powf(-(pair as f64) / pairs as f64) / TAU, (factor / slowing - 1.0) / (factor - 1.0)]
    };
    // From the fewest turns to the most.
    let points: Vec<_> = slowing.iter().enumerate().rev().map(|pair| point(pair, slowing.len())).collect();
    let on_ramp: Vec<_> = points.iter().filter(|[_, share]| (TOLERANCE..1.0 - TOLERANCE).contains(share)).collect();
    let ([turns, share], slope) = match on_ramp[..] {
        [&first, .., last] => (first, (last[1] - first[1]) / (last[0] - first[0])),
        // With fewer than two points on it, any steep ramp will do.
        [&only] => (only, STEEP / only[0]),
        [] => points.iter().rfind(|[_, share]| *share < TOLERANCE).map(|&last| (last, STEEP / last[0]))?,
    };
    let few = turns - share / slope;
    let fits =
        points.iter().all(|[turns, share]| (((turns - few) * slope).clamp(0.0, 1.0) - share).abs() < 2.0 * TOLERANCE);
    fits.then(|| {
        json!({
            "rope_type": "llama3", "factor": factor, "original_max_position_embeddings": CONTEXT as usize,
            "low_freq_factor": few, "high_freq_factor": few + slope.recip(),
        })
    })
}
