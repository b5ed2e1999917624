//! Llama (Touvron and others, 2023), and the families that share its layout.

use gannet_core::Result;
use gannet_core::ops::fused::{RopeOptions, RopeScaling};
use serde_json::json;

use super::{Heads, Layers, rotary};
use crate::block::{Activation, Attention, Block, FeedForward, Norm, Residual, activation};
use crate::config::Config;
use crate::nn::RmsNorm;
use crate::weights::Weights;

pub(super) const FAMILY: [&str; 5] = ["llama", "mistral", "qwen2", "qwen3", GEMMA];
pub(super) const BACKBONE: &str = "model.";

/// Gemma 3 has norms on its layers' outputs too, stores gains less 1, and scales its tokens' vectors.
const GEMMA: &str = "gemma3_text";

/// What transformers assumes where a family's configuration is silent.
struct Defaults {
    positions: usize,
    key_heads: Option<usize>,
    head_width: Option<usize>,
}

impl Defaults {
    fn of(kind: &str) -> Self {
        match kind {
            "mistral" => Self { positions: 131_072, key_heads: Some(8), head_width: None },
            "qwen2" => Self { positions: 32_768, key_heads: Some(32), head_width: None },
            "qwen3" => Self { positions: 32_768, key_heads: Some(32), head_width: Some(128) },
            GEMMA => Self { positions: 131_072, key_heads: Some(4), head_width: Some(256) },
            _ => Self { positions: 2048, key_heads: None, head_width: None },
        }
    }
}

/// The settings that all blocks share.
struct Loader<'a> {
    kind: &'a str,
    config: &'a Config,
    weights: &'a Weights,
    width: usize,
    heads: usize,
    key_heads: usize,
    head_width: usize,
    eps: f64,
    activation: Activation,
}

pub(super) fn load(kind: &str, config: &Config, weights: &Weights) -> Result<Layers> {
    config.refuse_other_than(&json!({"attn_logit_softcapping": null, "use_bidirectional_attention": false}))?;
    weights.ignore(&[".inv_freq"])?;
    weights.ensure_prefix(BACKBONE, &["lm_head.", "v_head.", "score."])?;
    let defaults = Defaults::of(kind);
    let is_gemma = kind == GEMMA;
    let width = config.size("hidden_size", None)?;
    let heads = config.size("num_attention_heads", None)?;
    // Here a null is not the same as no setting.
    let key_heads = if config.has("num_key_value_heads") { heads } else { defaults.key_heads.unwrap_or(heads) };
    let loader = Loader {
        kind,
        config,
        weights,
        width,
        heads,
        key_heads: config.heads("num_key_value_heads", Some(key_heads), heads)?,
        head_width: config.size("head_dim", defaults.head_width.or(Some(width / heads)))?,
        eps: config.number("rms_norm_eps", Some(1e-6))?,
        activation: match kind {
            GEMMA => activation(config, "hidden_activation", "gelu_pytorch_tanh")?,
            _ => activation(config, "hidden_act", "silu")?,
        },
    };
    let pairs = loader.head_width > 0 && loader.head_width.is_multiple_of(2);
    config.require(pairs, &format!("a head's width of {} does not make pairs", loader.head_width))?;

    let positions = config.size("max_position_embeddings", Some(defaults.positions))?;
    let [full, sliding] =
        if is_gemma { rotary::of_gemma(config, positions)? } else { [rotary::of(config, positions)?; 2] };
    let windows = windows(kind, config, config.layers("num_hidden_layers", weights.count())?)?;
    let block = |(index, window): (usize, Option<usize>)| {
        loader.block(&format!("{BACKBONE}layers.{index}"), window, if window.is_some() { sliding } else { full })
    };
    let sizes = [config.size("vocab_size", None)?, width];
    let tied = config.flag("tie_word_embeddings", is_gemma)?;
    let [mut tokens, head] = weights.token_tables(["model.embed_tokens", "lm_head"], sizes, tied)?;
    tokens.padding_idx = config.token("pad_token_id")?.map(|token| token as usize);
    let is_capped = is_gemma && config.value("final_logit_softcapping").is_some();
    Ok(Layers {
        tokens,
        token_scale: if is_gemma { (width as f64).sqrt() } else { 1.0 },
        positions: None,
        dropout: None,
        blocks: windows.into_iter().enumerate().map(block).collect::<Result<_>>()?,
        norm: Norm::Rms(loader.norm("model.norm", width)?),
        head,
        heads: Heads { count: heads, key_value_count: loader.key_heads, width: loader.head_width },
        logit_cap: if is_capped { Some(config.number("final_logit_softcapping", None)?) } else { None },
        context: match full.scaling {
            RopeScaling::Dynamic { factor, context } | RopeScaling::Yarn { factor, context, .. } => {
                positions.max((factor * context as f64).min(f64::from(u32::MAX)) as usize)
            }
            _ => positions,
        },
    })
}

impl Loader<'_> {
    fn norm(&self, path: &str, width: usize) -> Result<RmsNorm> {
        let mut norm = self.weights.rms_norm(path, width, self.eps)?;
        norm.gain_offset = if self.kind == GEMMA { 1.0 } else { 0.0 };
        Ok(norm)
    }

    fn block(&self, path: &str, window: Option<usize>, rotary: RopeOptions) -> Result<Block> {
        let norm = |name: &str| self.norm(&format!("{path}.{name}_layernorm"), self.width).map(Norm::Rms);
        let attention = self.attention(&format!("{path}.self_attn"))?.window(window).rotary(rotary);
        let mut attention = Residual::pre_norm(norm("input")?, attention, None);
        let mlp = self.mlp(&format!("{path}.mlp"))?;
        if self.kind != GEMMA {
            return Ok(Block { attention, mlp: Residual::pre_norm(norm("post_attention")?, mlp, None) });
        }
        let mut mlp = Residual::pre_norm(norm("pre_feedforward")?, mlp, None);
        attention.output_norm = Some(norm("post_attention")?);
        mlp.output_norm = Some(norm("post_feedforward")?);
        Ok(Block { attention, mlp })
    }

    fn attention(&self, path: &str) -> Result<Attention> {
        let Self { kind, config, weights, width, heads, key_heads, head_width, .. } = *self;
        let has_bias = config.flag("attention_bias", false)? && !["mistral", "qwen2"].contains(&kind);
        let to_heads = |name: &str, heads: usize| {
            weights.linear(&format!("{path}.{name}_proj"), [width, heads * head_width], has_bias || kind == "qwen2")
        };
        let qkv = vec![to_heads("q", heads)?, to_heads("k", key_heads)?, to_heads("v", key_heads)?];
        let out = weights.linear(&format!("{path}.o_proj"), [heads * head_width, width], has_bias)?;
        let mut attention = Attention::from_parts(qkv, out, heads, key_heads)?.causal(true);
        attention.dropout = weights.dropout(config.probability("attention_dropout", 0.0)?)?;
        if ["qwen3", GEMMA].contains(&kind) {
            let norm = |name: &str| self.norm(&format!("{path}.{name}_norm"), head_width);
            attention.norms = Some([norm("q")?, norm("k")?]);
        }
        if kind == GEMMA {
            attention.options.scale = Some(config.number("query_pre_attn_scalar", Some(256.0))?.sqrt().recip());
        }
        Ok(attention)
    }

    fn mlp(&self, path: &str) -> Result<FeedForward> {
        let width = self.width;
        let hidden = self.config.size("intermediate_size", None)?;
        let has_bias = self.config.flag("mlp_bias", false)? && self.kind == "llama";
        let linear = |name: &str, sizes| self.weights.linear(&format!("{path}.{name}_proj"), sizes, has_bias);
        let plain = FeedForward::new(linear("up", [width, hidden])?, self.activation, linear("down", [hidden, width])?);
        Ok(FeedForward { gate: Some(linear("gate", [width, hidden])?), ..plain })
    }
}

/// The sliding window of each of the `layers`.
fn windows(kind: &str, config: &Config, layers: usize) -> Result<Vec<Option<usize>>> {
    const DEFAULT_WINDOW: usize = 4096;
    const DEFAULT_FULL_LAYERS: usize = 28;
    const DEFAULT_PERIOD: usize = 6;
    let is_sliding = |kind: &serde_json::Value| match kind.as_str()? {
        "sliding_attention" => Some(true),
        "full_attention" => Some(false),
        _ => None,
    };
    let listed = config.list("layer_types", "full_attention and sliding_attention", is_sliding)?;
    config
        .require(listed.as_ref().is_none_or(|listed| listed.len() == layers), "layer_types does not list each layer")?;
    let is_qwen = kind.starts_with("qwen");
    // A null switches the window off, where no setting leaves the family's default.
    let has_window =
        if config.has("sliding_window") { config.value("sliding_window").is_some() } else { kind != "llama" };
    if !has_window || (is_qwen && !config.flag("use_sliding_window", false)?) {
        return Ok(vec![None; layers]);
    }
    let window = config.size("sliding_window", Some(DEFAULT_WINDOW))?;
    let full_layers = config.count("max_window_layers")?.unwrap_or(DEFAULT_FULL_LAYERS);
    let period = config.size("sliding_window_pattern", Some(DEFAULT_PERIOD))?;
    let slides = |index: usize| match &listed {
        Some(listed) => listed[index],
        None if is_qwen => index >= full_layers,
        None => kind != GEMMA || !(index + 1).is_multiple_of(period),
    };
    Ok((0..layers).map(|index| if slides(index) { Some(window) } else { None }).collect())
}
