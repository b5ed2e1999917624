//! GPT-2 (Radford and others, 2019).

use gannet_core::Result;
use serde_json::json;

use super::{Heads, Layers};
use crate::block::{Attention, Block, FeedForward, Norm, Residual, activation};
use crate::config::Config;
use crate::weights::Weights;

pub(super) const BACKBONE: &str = "transformer.";

pub(super) fn load(config: &Config, weights: &Weights) -> Result<Layers> {
    config.refuse_other_than(&json!({"sliding_window": null}))?;
    weights.ignore(&[".attn.bias", ".attn.masked_bias"])?;
    weights.ensure_prefix(BACKBONE, &["lm_head.", "v_head.", "score."])?;
    // The names that other models use overrule GPT-2's own.
    let key = |own, common| if config.value(common).is_some() { common } else { own };
    let width = config.size(key("n_embd", "hidden_size"), None)?;
    let heads = config.heads(key("n_head", "num_attention_heads"), None, width)?;
    let layers = config.layers(key("n_layer", "num_hidden_layers"), weights.count())?;
    let context = config.size(key("n_positions", "max_position_embeddings"), None)?;
    let hidden = config.size("n_inner", Some(4 * width))?;
    let eps = config.number("layer_norm_epsilon", Some(1e-5))?;
    let activation = activation(config, "activation_function", "gelu_new")?;
    let scale = if config.flag("scale_attn_weights", true)? { 1.0 / ((width / heads) as f64).sqrt() } else { 1.0 };
    let scales_by_depth = config.flag("scale_attn_by_inverse_layer_idx", false)?;
    let dropout = |key| weights.dropout(config.probability(key, 0.1)?);
    let norm = |path: &str| weights.layer_norm(path, width, eps).map(Norm::Layer);

    let block = |index: usize| {
        let at = |part: &str| format!("{BACKBONE}h.{index}.{part}");
        let linear = |part, sizes| weights.untransposed_linear(&at(part), sizes);
        let qkv = linear("attn.c_attn", [width, 3 * width])?;
        let out = linear("attn.c_proj", [width, width])?;
        let mut attention = Attention::from_parts(vec![qkv], out, heads, heads)?.causal(true);
        attention.options.scale = Some(if scales_by_depth { scale / (index + 1) as f64 } else { scale });
        attention.dropout = dropout("attn_pdrop")?;
        let mlp =
            FeedForward::new(linear("mlp.c_fc", [width, hidden])?, activation, linear("mlp.c_proj", [hidden, width])?);
        Ok(Block {
            attention: Residual::pre_norm(norm(&at("ln_1"))?, attention, dropout("resid_pdrop")?),
            mlp: Residual::pre_norm(norm(&at("ln_2"))?, mlp, dropout("resid_pdrop")?),
        })
    };
    let sizes = [config.size("vocab_size", None)?, width];
    let [tokens, head] =
        weights.token_tables(["transformer.wte", "lm_head"], sizes, config.flag("tie_word_embeddings", true)?)?;
    Ok(Layers {
        tokens,
        token_scale: 1.0,
        positions: Some(weights.table("transformer.wpe", context, width)?),
        dropout: dropout("embd_pdrop")?,
        blocks: (0..layers).map(block).collect::<Result<_>>()?,
        norm: norm("transformer.ln_f")?,
        head,
        heads: Heads { count: heads, key_value_count: heads, width: width / heads },
        logit_cap: None,
        context,
    })
}
