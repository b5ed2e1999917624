//! GPT-2 (Radford and others, 2019). The fields have the names of Hugging Face's files.

use std::path::Path;

use gannet::nn::{Embedding, KvCache, LayerNorm, Module};
use gannet::{Result, Tensor};
use serde_json::json;

use crate::config::Config;
use crate::parts::{self, Projection, attend, layer_norm, look_up, positions, split_heads, table};
use crate::{LanguageModel, Sizes};

/// A model of the GPT-2 family.
#[derive(Module)]
pub struct Gpt2 {
    wte: Embedding,
    wpe: Embedding,
    /// The blocks.
    pub h: Vec<Gpt2Block>,
    ln_f: LayerNorm,
    lm_head: Embedding,
    #[module(skip)]
    sizes: Sizes,
}

/// One layer of [`Gpt2`].
#[derive(Module)]
pub struct Gpt2Block {
    ln_1: LayerNorm,
    /// Its attention.
    pub attn: Gpt2Attention,
    ln_2: LayerNorm,
    mlp: Mlp,
}

/// The projections around a block's attention.
#[derive(Module)]
pub struct Gpt2Attention {
    /// To the queries, keys and values.
    pub c_attn: Projection,
    /// From the joined heads.
    pub c_proj: Projection,
    /// The factor on the scores.
    #[module(skip)]
    scale: f64,
}

#[derive(Module)]
struct Mlp {
    c_fc: Projection,
    #[module(skip)]
    activation: fn(&Tensor) -> Result<Tensor>,
    c_proj: Projection,
}

impl Gpt2 {
    /// Loads the model in `folder`, frozen.
    pub fn load(folder: &Path) -> anyhow::Result<Self> {
        let config = Config::of_model(folder)?;
        config.choice("model_type", None, &["gpt2"])?;
        config.refuse_variants(true)?;
        config.refuse_other_than(&json!({"sliding_window": null}))?;
        let known = ["gelu_new", "gelu_pytorch_tanh", "gelu_fast", "gelu", "relu"];
        let activation = match config.choice("activation_function", Some("gelu_new"), &known)? {
            "gelu" => Tensor::gelu_erf,
            "relu" => Tensor::relu,
            _ => Tensor::gelu,
        };
        let mut weights = parts::read_weights(folder, "transformer.", &[".attn.bias", ".attn.masked_bias"])?;
        // The names that other models use overrule GPT-2's own.
        let key = |own, common| if config.value(common).is_some() { common } else { own };
        let width = config.size(key("n_embd", "hidden_size"), None)?;
        let key_heads = config.heads(key("n_head", "num_attention_heads"), None, width)?;
        let layers = config.layers(key("n_layer", "num_hidden_layers"), weights.tensors.len())?;
        let context_setting = key("n_positions", "max_position_embeddings");
        let context = config.size(context_setting, None)?;
        let hidden = config.size("n_inner", Some(4 * width))?;
        let eps = config.number("layer_norm_epsilon", Some(1e-5))?;
        let head_width = width / key_heads;
        let scale = if config.flag("scale_attn_weights", true)? { 1.0 / (head_width as f64).sqrt() } else { 1.0 };
        let scales_by_depth = config.flag("scale_attn_by_inverse_layer_idx", false)?;
        let dense = |inputs, outputs| Projection::blank(inputs, outputs, true);
        let block = |index: usize| {
            let scale = if scales_by_depth { scale / (index + 1) as f64 } else { scale };
            Ok(Gpt2Block {
                ln_1: layer_norm(width, eps)?,
                attn: Gpt2Attention { c_attn: dense(width, 3 * width)?, c_proj: dense(width, width)?, scale },
                ln_2: layer_norm(width, eps)?,
                mlp: Mlp { c_fc: dense(width, hidden)?, activation, c_proj: dense(hidden, width)? },
            })
        };
        let wte = table(config.size("vocab_size", None)?, width)?;
        let model = Self {
            lm_head: parts::output_table(&mut weights, "wte.weight", &wte, config.flag("tie_word_embeddings", true)?)?,
            wte,
            wpe: table(context, width)?,
            h: (0..layers).map(block).collect::<Result<_>>()?,
            ln_f: layer_norm(width, eps)?,
            sizes: Sizes { layers, key_heads, head_width, context, context_setting },
        };
        parts::fill(model, weights, folder)
    }
}

impl LanguageModel for Gpt2 {
    fn sizes(&self) -> Sizes {
        self.sizes
    }

    fn hidden(&self, tokens: &Tensor, caches: &[KvCache]) -> Result<Tensor> {
        let heads = self.sizes.key_heads;
        let mut x = look_up(&self.wte, tokens)?.add(&look_up(&self.wpe, &positions(tokens, caches)?)?)?;
        for (index, Gpt2Block { ln_1, attn, ln_2, mlp }) in self.h.iter().enumerate() {
            let all = split_heads(&attn.c_attn.forward(&ln_1.forward(&x)?)?, 3 * heads)?;
            let part = |index| all.narrow(1, index * heads, heads);
            let mixed = attend([part(0)?, part(1)?, part(2)?], Some(attn.scale), caches.get(index))?;
            x = x.add(&attn.c_proj.forward(&mixed)?)?;
            x = x.add(&mlp.c_proj.forward(&(mlp.activation)(&mlp.c_fc.forward(&ln_2.forward(&x)?)?)?)?)?;
        }
        self.ln_f.forward(&x)
    }

    fn output(&self) -> &Embedding {
        &self.lm_head
    }
}
