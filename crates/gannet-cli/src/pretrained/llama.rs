//! Llama (Touvron and others, 2023), and Mistral and Qwen2, which share its layout. The fields have the names of
//! Hugging Face's files.

use std::f64::consts::TAU;
use std::path::Path;

use gannet::nn::{Embedding, KvCache, Module, RmsNorm};
use gannet::{Dtype, Error, ErrorKind, Result, Tensor};
use serde_json::json;

use crate::config::Config;
use crate::parts::{self, Projection, attend, look_up, positions, rms_norm, split_heads, table};
use crate::{LanguageModel, Sizes};

pub(crate) const FAMILY: [&str; 3] = ["llama", "mistral", "qwen2"];

const SLIDING_WINDOW: &str = "sliding_window";

/// A model of the Llama family.
#[derive(Module)]
pub struct Llama {
    embed_tokens: Embedding,
    layers: Vec<Block>,
    norm: RmsNorm,
    lm_head: Embedding,
    heads: usize,
    /// The angle per position of each half of a head, `[2, width / 2]`: negative for the first.
    #[module(skip)]
    rates: Tensor,
    #[module(skip)]
    sizes: Sizes,
}

#[derive(Module)]
struct Block {
    input_layernorm: RmsNorm,
    self_attn: Attention,
    post_attention_layernorm: RmsNorm,
    mlp: Mlp,
}

#[derive(Module)]
struct Attention {
    q_proj: Projection,
    k_proj: Projection,
    v_proj: Projection,
    o_proj: Projection,
}

#[derive(Module)]
struct Mlp {
    gate_proj: Projection,
    up_proj: Projection,
    down_proj: Projection,
}

impl Llama {
    /// Loads the model in `folder`, frozen. If it has a sliding window, a text longer than that is an error.
    pub fn load(folder: &Path) -> anyhow::Result<Self> {
        let config = Config::of_model(folder)?;
        let kind = config.choice("model_type", None, &FAMILY)?;
        config.choice("hidden_act", Some("silu"), &["silu", "swish"])?;
        config.refuse_variants(true)?;
        let weights = parts::read_weights(folder, "model.", &[".inv_freq"])?;
        let mut weights = weights.transpose(|name| name.ends_with("_proj.weight"))?;
        let (width, hidden) = (config.size("hidden_size", None)?, config.size("intermediate_size", None)?);
        let (heads, eps) = (config.size("num_attention_heads", None)?, config.number("rms_norm_eps", Some(1e-6))?);
        let key_heads = config.heads("num_key_value_heads", Some(heads), heads)?;
        let head_width = config.size("head_dim", Some(width / heads))?;
        let layers = config.layers("num_hidden_layers", weights.tensors.len())?;
        let positions = config.size("max_position_embeddings", Some(default_positions(kind)))?;
        let (context, context_setting) = match sliding_window(&config, kind, layers)? {
            Some(window) if window < positions => (window, SLIDING_WINDOW),
            _ => (positions, "max_position_embeddings"),
        };
        let (biased, mlp_biased) = (config.flag("attention_bias", false)?, config.flag("mlp_bias", false)?);
        let to_heads = |heads: usize| Projection::blank(width, heads * head_width, biased || kind == "qwen2");
        let block = |_| {
            Ok(Block {
                input_layernorm: rms_norm(width, eps)?,
                self_attn: Attention {
                    q_proj: to_heads(heads)?,
                    k_proj: to_heads(key_heads)?,
                    v_proj: to_heads(key_heads)?,
                    o_proj: Projection::blank(heads * head_width, width, biased)?,
                },
                post_attention_layernorm: rms_norm(width, eps)?,
                mlp: Mlp {
                    gate_proj: Projection::blank(width, hidden, mlp_biased)?,
                    up_proj: Projection::blank(width, hidden, mlp_biased)?,
                    down_proj: Projection::blank(hidden, width, mlp_biased)?,
                },
            })
        };
        let embed_tokens = table(config.size("vocab_size", None)?, width)?;
        let tied = config.flag("tie_word_embeddings", false)?;
        let model = Self {
            lm_head: parts::output_table(&mut weights, "embed_tokens.weight", &embed_tokens, tied)?,
            embed_tokens,
            layers: (0..layers).map(block).collect::<Result<_>>()?,
            norm: rms_norm(width, eps)?,
            heads,
            rates: rates(&config, head_width, positions)?,
            sizes: Sizes { layers, key_heads, head_width, context, context_setting },
        };
        parts::fill(model, weights, folder)
    }
}

/// The `max_position_embeddings` that transformers assumes.
fn default_positions(kind: &str) -> usize {
    match kind {
        "mistral" => 131_072,
        "qwen2" => 32_768,
        _ => 2048,
    }
}

/// How many tokens the layers with a sliding window see, if there are any.
fn sliding_window(config: &Config, kind: &str, layers: usize) -> anyhow::Result<Option<usize>> {
    const DEFAULT_WINDOW: usize = 4096;
    const DEFAULT_FULL_LAYERS: usize = 28;
    let types = config.value("layer_types").and_then(|types| types.as_array());
    let is_known = types.into_iter().flatten().all(|kind| kind == "full_attention" || kind == "sliding_attention");
    config.require(is_known, "layer_types has other layers than full_attention and sliding_attention")?;
    if kind == "qwen2" {
        let any_slides = match types {
            Some(types) => types.iter().any(|kind| kind == "sliding_attention"),
            None => layers > config.count("max_window_layers")?.unwrap_or(DEFAULT_FULL_LAYERS),
        };
        if !(any_slides && config.flag("use_sliding_window", false)?) {
            return Ok(None);
        }
    }
    // Here a null is not the same as no setting.
    if config.keys().any(|key| key == SLIDING_WINDOW) {
        return config.value(SLIDING_WINDOW).map(|_| config.size(SLIDING_WINDOW, None)).transpose();
    }
    Ok((kind != "llama").then_some(DEFAULT_WINDOW))
}

/// Rotary positions' rates, which models for long contexts slow down. `Tensor::rope` knows only the plain ones.
fn rates(config: &Config, width: usize, positions: usize) -> anyhow::Result<Tensor> {
    config.require(width > 0 && width.is_multiple_of(2), &format!("a head's width of {width} does not make pairs"))?;
    // `rope_scaling` is the older name. It overrules the newer one, unless it is empty.
    let scaling = config.part("rope_scaling")?.filter(|scaling| scaling.keys().next().is_some());
    let rope = &scaling.or(config.part("rope_parameters")?).unwrap_or_else(|| config.nested(&json!({})));
    config.refuse_other_than(&json!({"partial_rotary_factor": 1}))?;
    rope.refuse_other_than(&json!({"partial_rotary_factor": 1, "full_attention": null, "sliding_attention": null}))?;
    let base = rope.number("rope_theta", Some(config.number("rope_theta", Some(10_000.0))?))?;
    let mut rates: Vec<f64> = (0..width / 2).map(|pair| base.powf(-2.0 * pair as f64 / width as f64)).collect();
    let key = if rope.value("rope_type").is_some() { "rope_type" } else { "type" };
    let number = |key| rope.number(key, None);
    match rope.choice(key, Some("default"), &["default", "linear", "llama3"])? {
        "default" => {}
        "linear" => number("factor").map(|factor| rates.iter_mut().for_each(|rate| *rate /= factor))?,
        _ => {
            // Pairs that turned often within the first context keep their rate, and those that hardly did are slowed.
            let (low, high) = (number("low_freq_factor")?, number("high_freq_factor")?);
            let factor = number("factor")?;
            let key = "original_max_position_embeddings";
            let context = config.number(key, Some(rope.number(key, Some(positions as f64))?))?;
            for rate in &mut rates {
                let kept = ((context * *rate / TAU - low) / (high - low)).clamp(0.0, 1.0);
                *rate *= kept + (1.0 - kept) / factor;
            }
        }
    }
    let signed = rates.iter().map(|rate| -rate).chain(rates.iter().copied());
    // A GPU may lack `f64`, and models were trained with these angles in `f32`.
    Ok(match gannet::default_device() {
        gannet::Device::Cpu => Tensor::from_vec([2, width / 2], signed.collect())?,
        _ => Tensor::from_vec([2, width / 2], signed.map(|rate| rate as f32).collect())?,
    })
}

impl LanguageModel for Llama {
    fn sizes(&self) -> Sizes {
        self.sizes
    }

    fn hidden(&self, tokens: &Tensor, caches: &[KvCache]) -> Result<Tensor> {
        let length = caches.first().map_or(tokens.shape().last().copied().unwrap_or(0), KvCache::capacity);
        let Sizes { context, context_setting, .. } = self.sizes;
        if context_setting == SLIDING_WINDOW && length > context {
            let cause = format!("{length} tokens are more than its {SLIDING_WINDOW} of {context}, which cannot slide");
            return Err(Error::new(ErrorKind::Unsupported, "Llama", cause));
        }
        let angles = positions(tokens, caches)?.cast(self.rates.dtype())?.reshape(&[-1, 1, 1, 1])?.mul(&self.rates)?;
        let (cos, sin) = (angles.cos()?.cast(Dtype::F32)?, angles.sin()?.cast(Dtype::F32)?);
        let rotated_heads = |x: Tensor, heads: usize| {
            let [batch, length, width] = x.dims()?;
            let halves = x.reshape_to(&[batch, length, heads, 2, width / heads / 2])?;
            split_heads(&halves.mul(&cos)?.add(&halves.flip(&[3])?.mul(&sin)?)?, heads)
        };
        let mut x = look_up(&self.embed_tokens, tokens)?;
        for (index, Block { input_layernorm, self_attn, post_attention_layernorm, mlp }) in
            self.layers.iter().enumerate()
        {
            let normed = input_layernorm.forward(&x)?;
            let q = rotated_heads(self_attn.q_proj.forward(&normed)?, self.heads)?;
            let k = rotated_heads(self_attn.k_proj.forward(&normed)?, self.sizes.key_heads)?;
            let v = split_heads(&self_attn.v_proj.forward(&normed)?, self.sizes.key_heads)?;
            x = x.add(&self_attn.o_proj.forward(&attend([q, k, v], None, caches.get(index))?)?)?;
            let normed = post_attention_layernorm.forward(&x)?;
            let gated = mlp.gate_proj.forward(&normed)?.silu()?.mul(&mlp.up_proj.forward(&normed)?)?;
            x = x.add(&mlp.down_proj.forward(&gated)?)?;
        }
        self.norm.forward(&x)
    }

    fn output(&self) -> &Embedding {
        &self.lm_head
    }
}
