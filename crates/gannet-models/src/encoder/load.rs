//! Reading an encoder. DistilBERT differs from the others mostly in its names.

use gannet_core::Result;
use serde_json::json;

use super::{Encoder, Head, heads};
use crate::block::{Activation, Attention, Block, FeedForward, Norm, Residual, activation};
use crate::config::Config;
use crate::hub::{CONFIG, Files};
use crate::nn::Module;
use crate::weights::Weights;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Family {
    Bert,
    Roberta,
    Distilbert,
}

/// The names of a family's settings, and of the layers in a block.
struct Names {
    width: &'static str,
    mlp_width: &'static str,
    heads: &'static str,
    layers: &'static str,
    activation: &'static str,
    /// After the embeddings and the feed-forward layers.
    dropout: &'static str,
    attention_dropout: &'static str,
    blocks: &'static str,
    /// The queries, keys, values and output.
    attention: [&'static str; 4],
    attention_norm: &'static str,
    up: &'static str,
    down: &'static str,
    mlp_norm: &'static str,
}

const BERT: Names = Names {
    width: "hidden_size",
    mlp_width: "intermediate_size",
    heads: "num_attention_heads",
    layers: "num_hidden_layers",
    activation: "hidden_act",
    dropout: "hidden_dropout_prob",
    attention_dropout: "attention_probs_dropout_prob",
    blocks: "encoder.layer",
    attention: ["attention.self.query", "attention.self.key", "attention.self.value", "attention.output.dense"],
    attention_norm: "attention.output.LayerNorm",
    up: "intermediate.dense",
    down: "output.dense",
    mlp_norm: "output.LayerNorm",
};

const DISTILBERT: Names = Names {
    width: "dim",
    mlp_width: "hidden_dim",
    heads: "n_heads",
    layers: "n_layers",
    activation: "activation",
    dropout: "dropout",
    attention_dropout: "attention_dropout",
    blocks: "transformer.layer",
    attention: ["attention.q_lin", "attention.k_lin", "attention.v_lin", "attention.out_lin"],
    attention_norm: "sa_layer_norm",
    up: "ffn.lin1",
    down: "ffn.lin2",
    mlp_norm: "output_layer_norm",
};

/// What the blocks and the heads are made from.
pub(super) struct Loader<'a> {
    pub family: Family,
    pub config: &'a Config,
    pub weights: &'a Weights,
    /// What the names of all but the heads start with.
    prefix: &'static str,
    pub width: usize,
    pub eps: f64,
    pub activation: Activation,
    pub dropout: f64,
    names: &'static Names,
}

/// The model's `config.json`, if it is of a known family.
pub(super) fn configuration(files: &Files) -> Result<(Config, Family)> {
    let config = files.config(CONFIG)?;
    let family = match config.choice("model_type", None, &["bert", "roberta", "xlm-roberta", "distilbert"])? {
        "bert" => Family::Bert,
        "distilbert" => Family::Distilbert,
        _ => Family::Roberta,
    };
    config.choice("position_embedding_type", Some("absolute"), &["absolute"])?;
    config.refuse_variants(false)?;
    config.refuse_other_than(&json!({"is_decoder": false, "is_encoder_decoder": false}))?;
    Ok((config, family))
}

/// The encoder with the head that is `asked` for and its new labels, or else with its own.
pub(super) fn read(files: &Files, asked: Option<(Head, &[&str])>) -> Result<Encoder> {
    let (config, family) = &configuration(files)?;
    let (head, new_labels) = match asked {
        Some(asked) => asked,
        None => (Head::named_in(config)?, &[][..]),
    };
    let (prefix, names) = match family {
        Family::Bert => ("bert.", &BERT),
        Family::Roberta => ("roberta.", &BERT),
        Family::Distilbert => ("distilbert.", &DISTILBERT),
    };
    let weights = &Weights::read(files)?;
    weights.ignore(&[".position_ids", ".token_type_ids"])?;
    weights.ensure_prefix(prefix, &[])?;
    weights.rename(|name| {
        Some(name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias"))
    })?;
    let loader = Loader {
        family: *family,
        config,
        weights,
        prefix,
        width: config.size(names.width, None)?,
        eps: if *family == Family::Distilbert { 1e-12 } else { config.number("layer_norm_eps", Some(1e-12))? },
        activation: activation(config, names.activation, "gelu")?,
        dropout: config.probability(names.dropout, 0.1)?,
        names,
    };
    let encoder = loader.encoder(head, new_labels)?;
    // The pooler is named as a part of the model, but only one head uses it.
    weights.ignore(&[".pooler.dense.weight", ".pooler.dense.bias"])?;
    weights.finish(prefix)?;
    encoder.eval();
    Ok(encoder)
}

impl Loader<'_> {
    fn encoder(&self, head: Head, new_labels: &[&str]) -> Result<Encoder> {
        let Self { family, config, weights, prefix, width, .. } = *self;
        let at = |name: &str| format!("{prefix}embeddings.{name}");
        let default_padding = if family == Family::Roberta { 1 } else { 0 };
        let padding = config.token("pad_token_id")?.unwrap_or(default_padding) as usize;
        let vocabulary = config.size("vocab_size", None)?;
        let (mut tokens, output) = match head {
            Head::MaskedWord => {
                let bias = self.word_bias()?;
                let paths = [&at("word_embeddings"), heads::word_table(family)];
                let [tokens, output] =
                    weights.token_tables(paths, [vocabulary, width], config.flag("tie_word_embeddings", true)?)?;
                (tokens, Some(self.masked_word_head(output, bias)?))
            }
            _ => (weights.table(&at("word_embeddings"), vocabulary, width)?, None),
        };
        tokens.padding_idx = Some(padding);
        let mut positions =
            weights.table(&at("position_embeddings"), config.size("max_position_embeddings", Some(512))?, width)?;
        if family == Family::Roberta {
            positions.padding_idx = Some(padding);
        }
        let types = if family == Family::Distilbert {
            None
        } else {
            Some(weights.table(&at("token_type_embeddings"), config.size("type_vocab_size", Some(2))?, width)?)
        };
        let labels = match head {
            Head::None | Head::MaskedWord => Vec::new(),
            _ if !new_labels.is_empty() => new_labels.iter().map(|&label| label.into()).collect(),
            Head::Answer => vec!["start".into(), "end".into()],
            _ => config.labels()?,
        };
        let layers = config.layers(self.names.layers, weights.count())?;
        Ok(Encoder {
            tokens,
            padding: positions.padding_idx,
            positions,
            types,
            norm: weights.layer_norm(&at("LayerNorm"), width, self.eps)?,
            dropout: weights.dropout(self.dropout)?,
            blocks: (0..layers).map(|index| self.block(index)).collect::<Result<_>>()?,
            head: if labels.is_empty() {
                output
            } else {
                Some(self.classifier(head, labels.len(), !new_labels.is_empty())?)
            },
            labels,
            generator: weights.generator.clone(),
        })
    }

    fn block(&self, index: usize) -> Result<Block> {
        let Self { config, weights, prefix, width, names, .. } = *self;
        let at = |name: &str| format!("{prefix}{}.{index}.{name}", names.blocks);
        let linear = |name: &str, sizes| weights.linear(&at(name), sizes, true);
        let norm = |name: &str| weights.layer_norm(&at(name), width, self.eps).map(Norm::Layer);
        let hidden = config.size(names.mlp_width, None)?;
        let heads = config.heads(names.heads, None, width)?;
        let [q, k, v, out] = names.attention.map(|name| linear(name, [width, width]));
        let mut attention = Attention::from_parts(vec![q?, k?, v?], out?, heads, heads)?;
        attention.dropout = weights.dropout(config.probability(names.attention_dropout, 0.1)?)?;
        let after_attention = if self.family == Family::Distilbert { 0.0 } else { self.dropout };
        let mlp =
            FeedForward::new(linear(names.up, [width, hidden])?, self.activation, linear(names.down, [hidden, width])?);
        Ok(Block {
            attention: Residual::post_norm(attention, weights.dropout(after_attention)?, norm(names.attention_norm)?),
            mlp: Residual::post_norm(mlp, weights.dropout(self.dropout)?, norm(names.mlp_norm)?),
        })
    }
}
