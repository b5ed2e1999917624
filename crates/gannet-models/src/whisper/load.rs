//! Reading Whisper's network.

use gannet_core::Result;

use super::{AudioEncoder, CrossBlock, TextDecoder, Whisper};
use crate::block::{Attention, Block, FeedForward, Norm, Residual, activation};
use crate::config::Config;
use crate::hub::{CONFIG, Files};
use crate::nn::Module;
use crate::weights::Weights;

const EPS: f64 = 1e-5;

/// The encoder or the decoder.
struct Side<'a> {
    name: &'static str,
    config: &'a Config,
    weights: &'a Weights,
    width: usize,
}

/// The model's `config.json`, if it is Whisper's.
pub(super) fn configuration(files: &Files) -> Result<Config> {
    let config = files.config(CONFIG)?;
    config.choice("model_type", None, &["whisper"])?;
    config.refuse_variants(true)?;
    config.refuse_other_than(&serde_json::json!({"scale_embedding": false}))?;
    Ok(config)
}

pub(super) fn read(files: &Files) -> Result<Whisper> {
    let config = &configuration(files)?;
    let weights = &Weights::read(files)?;
    weights.ensure_prefix("model.", &["proj_out."])?;
    let width = config.size("d_model", None)?;
    let [encoder, decoder] = ["encoder", "decoder"].map(|name| Side { name, config, weights, width });
    let whisper = Whisper {
        encoder: encoder.encoder()?,
        decoder: decoder.decoder()?,
        dropout: weights.dropout(config.probability("dropout", 0.0)?)?,
        generator: weights.generator.clone(),
    };
    weights.finish("model.")?;
    whisper.eval();
    Ok(whisper)
}

impl Side<'_> {
    fn at(&self, part: &str) -> String {
        format!("model.{}.{part}", self.name)
    }

    fn layers(&self) -> Result<impl Iterator<Item = String>> {
        let count = self.config.layers(&format!("{}_layers", self.name), self.weights.count())?;
        Ok((0..count).map(|index| self.at(&format!("layers.{index}"))))
    }

    fn encoder(&self) -> Result<AudioEncoder> {
        let Self { config, weights, width, .. } = *self;
        let bands = config.size("num_mel_bins", Some(80))?;
        let positions =
            weights.table(&self.at("embed_positions"), config.size("max_source_positions", Some(1500))?, width)?;
        positions.freeze();
        Ok(AudioEncoder {
            convolutions: [
                weights.conv1d(&self.at("conv1"), [bands, width], 3, 1)?,
                weights.conv1d(&self.at("conv2"), [width, width], 3, 2)?,
            ],
            positions,
            blocks: self.layers()?.map(|path| self.block(&path, false)).collect::<Result<_>>()?,
            norm: weights.layer_norm(&self.at("layer_norm"), width, EPS)?,
        })
    }

    fn decoder(&self) -> Result<TextDecoder> {
        let Self { config, weights, width, .. } = *self;
        let sizes = [config.size("vocab_size", None)?, width];
        let tied = config.flag("tie_word_embeddings", true)?;
        let [mut tokens, head] = weights.token_tables([&self.at("embed_tokens"), "proj_out"], sizes, tied)?;
        tokens.padding_idx = config.token("pad_token_id")?.map(|token| token as usize);
        let block = |path: String| {
            Ok(CrossBlock {
                own: self.block(&path, true)?,
                cross: self.attention(&format!("{path}.encoder_attn"), false)?,
            })
        };
        Ok(TextDecoder {
            tokens,
            positions: weights.table(
                &self.at("embed_positions"),
                config.size("max_target_positions", Some(448))?,
                width,
            )?,
            blocks: self.layers()?.map(block).collect::<Result<_>>()?,
            norm: weights.layer_norm(&self.at("layer_norm"), width, EPS)?,
            head,
        })
    }

    fn residual<L>(&self, norm: &str, layer: L) -> Result<Residual<L>> {
        let dropout = self.weights.dropout(self.config.probability("dropout", 0.0)?)?;
        Ok(Residual::pre_norm(Norm::Layer(self.weights.layer_norm(norm, self.width, EPS)?), layer, dropout))
    }

    fn attention(&self, path: &str, causal: bool) -> Result<Residual<Attention>> {
        let Self { name, config, weights, width } = *self;
        let heads = config.heads(&format!("{name}_attention_heads"), None, width)?;
        let linear = |name: &str| weights.linear(&format!("{path}.{name}_proj"), [width, width], name != "k");
        let qkv = vec![linear("q")?, linear("k")?, linear("v")?];
        let mut attention = Attention::from_parts(qkv, linear("out")?, heads, heads)?.causal(causal);
        attention.dropout = weights.dropout(config.probability("attention_dropout", 0.0)?)?;
        self.residual(&format!("{path}_layer_norm"), attention)
    }

    fn block(&self, path: &str, causal: bool) -> Result<Block> {
        let Self { name, config, weights, width } = *self;
        let hidden = config.size(&format!("{name}_ffn_dim"), None)?;
        let up = weights.linear(&format!("{path}.fc1"), [width, hidden], true)?;
        let down = weights.linear(&format!("{path}.fc2"), [hidden, width], true)?;
        let mut mlp = FeedForward::new(up, activation(config, "activation_function", "gelu")?, down);
        mlp.hidden_dropout = weights.dropout(config.probability("activation_dropout", 0.0)?)?;
        Ok(Block {
            attention: self.attention(&format!("{path}.self_attn"), causal)?,
            mlp: self.residual(&format!("{path}.final_layer_norm"), mlp)?,
        })
    }
}
