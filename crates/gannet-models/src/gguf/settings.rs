//! A model's settings as a file's notes. What llama.cpp would run differently is refused.

use gannet_core::ir::dense_shape;
use gannet_core::ops::fused::{RopeOptions, RopeScaling, rope_slowing};
use gannet_core::{Device, Result, Tensor, with_default_device};
use gannet_io::{Gguf, GgufNote};
use serde_json::json;

use super::config::gemma_divisor;
use super::names::ROPE_FACTORS;
use super::{ARCHITECTURE, SAMPLING};
use crate::block::Norm;
use crate::config::Config;
use crate::decoder::Layers;

/// Notes under the name of an architecture.
struct Writer<'a> {
    file: &'a mut Gguf,
    architecture: &'a str,
    layers: &'a Layers,
    config: &'a Config,
}

/// Adds to `file` what describes the network of these `layers`, which were loaded by `config`.
pub(super) fn describe(file: &mut Gguf, architecture: &str, layers: &Layers, config: &Config) -> Result<()> {
    file.notes.insert(ARCHITECTURE.into(), GgufNote::Text(architecture.into()));
    let mut writer = Writer { file, architecture, layers, config };
    let [width, hidden] = dense_shape(&layers.blocks[0].mlp.layer.up.weight)[..] else {
        unreachable!("it is a matrix")
    };
    writer.size("block_count", layers.blocks.len());
    writer.size("embedding_length", width);
    writer.size("feed_forward_length", hidden);
    writer.size("attention.head_count", layers.heads.count);
    writer.size("context_length", layers.context);
    match &layers.norm {
        Norm::Layer(norm) => {
            writer.number("attention.layer_norm_epsilon", norm.eps);
            config.choice("activation_function", Some("gelu_new"), &["gelu_new", "gelu_pytorch_tanh", "gelu_fast"])?;
            config.refuse_other_than(&json!({"scale_attn_weights": true, "scale_attn_by_inverse_layer_idx": false}))
        }
        Norm::Rms(norm) => {
            writer.number("attention.layer_norm_rms_epsilon", norm.eps);
            writer.llama(width)
        }
    }
}

/// Adds to `file` how the model samples, as far as its `config` for generation says.
pub(super) fn describe_sampling(file: &mut Gguf, config: &Config) -> Result<()> {
    for [note, setting] in SAMPLING {
        let is_greedy = setting == "temperature" && config.optional_flag("do_sample")? == Some(false);
        let value = if is_greedy { Some(0.0) } else { config.non_negative(setting)? };
        let Some(value) = value else { continue };
        let value = if setting == "top_k" { GgufNote::I32(value as i32) } else { GgufNote::F32(value as f32) };
        file.notes.insert(note.into(), value);
    }
    Ok(())
}

impl Writer<'_> {
    fn note(&mut self, name: &str, note: GgufNote) {
        self.file.notes.insert(format!("{}.{name}", self.architecture), note);
    }

    fn size(&mut self, name: &str, size: usize) {
        self.note(name, GgufNote::U32(size.try_into().unwrap_or(u32::MAX)));
    }

    fn number(&mut self, name: &str, number: f64) {
        self.note(name, GgufNote::F32(number as f32));
    }

    fn refusal(&self, what: &str) -> gannet_core::Error {
        self.config.refusal(&format!("a GGUF file cannot describe its {what}"))
    }

    fn llama(&mut self, width: usize) -> Result<()> {
        let Layers { blocks, heads, context, .. } = self.layers;
        self.size("attention.head_count_kv", heads.key_value_count);
        for name in ["attention.key_length", "attention.value_length", "rope.dimension_count"] {
            self.size(name, heads.width);
        }
        let attentions = || blocks.iter().map(|block| &block.attention.layer);
        let window = attentions().find_map(|attention| attention.options.window);
        let rotary = |slides: bool| {
            attentions().find(|layer| layer.options.window.is_some() == slides).and_then(|layer| layer.rotary)
        };
        let usual = rotary(false).or(rotary(true)).unwrap_or_default();
        if self.architecture != "gemma3" {
            self.config.choice("hidden_act", Some("silu"), &["silu", "swish"])?;
            // llama.cpp has neither a window nor dynamic scaling for these, so the file ends before they would show.
            let unscaled = if let RopeScaling::Dynamic { context, .. } = usual.scaling { context } else { *context };
            self.size("context_length", unscaled.min(window.unwrap_or(unscaled)));
            return self.rotary(usual);
        }

        self.config.choice(
            "hidden_activation",
            Some("gelu_pytorch_tanh"),
            &["gelu_new", "gelu_pytorch_tanh", "gelu_fast"],
        )?;
        let divisor = gemma_divisor(blocks.len(), width, heads.count, heads.width);
        if blocks[0].attention.layer.options.scale != Some((divisor as f64).sqrt().recip()) {
            return Err(self.refusal("query_pre_attn_scalar"));
        }
        if let Some(cap) = self.layers.logit_cap {
            self.number("final_logit_softcapping", cap);
        }
        if let Some((window, sliding)) = window.zip(rotary(true)) {
            let period = attentions().take_while(|layer| layer.options.window.is_some()).count() + 1;
            let is_regular =
                attentions().zip(1..).all(|(layer, number)| layer.options.window.is_some() == (number % period != 0));
            if !is_regular || sliding.scaling != RopeScaling::None {
                return Err(self.refusal("sliding layers"));
            }
            self.size("attention.sliding_window", window);
            self.size("attention.sliding_window_pattern", period);
            self.number("rope.freq_base_swa", sliding.base);
        }
        self.rotary(usual)
    }

    fn rotary(&mut self, RopeOptions { base, scaling, .. }: RopeOptions) -> Result<()> {
        self.number("rope.freq_base", base);
        let (kind, factor) = match scaling {
            RopeScaling::None => return Ok(()),
            RopeScaling::Dynamic { .. } if self.architecture != "gemma3" => return Ok(()),
            RopeScaling::Linear { factor } => ("linear", factor),
            RopeScaling::Yarn { factor, context, turns: [1.0, 32.0], whole_pairs: true, gain }
                if gain == 1.0 + 0.1 * factor.ln() =>
            {
                self.size("rope.scaling.original_context_length", context);
                ("yarn", factor)
            }
            RopeScaling::Llama3 { .. } if self.architecture == "llama" => {
                let slowing = rope_slowing(scaling, base, self.layers.heads.width);
                let slowing = with_default_device(Device::Cpu, || Tensor::from_vec([slowing.len()], slowing))?;
                self.file.weights.tensors.insert(ROPE_FACTORS.into(), slowing);
                return Ok(());
            }
            _ => return Err(self.refusal("rope_scaling")),
        };
        self.note("rope.scaling.type", GgufNote::Text(kind.into()));
        self.number("rope.scaling.factor", factor);
        Ok(())
    }
}
