//! Writing a language model as a GGUF file.

use std::path::Path;

use gannet_core::ops::quantized::fitting_format;
use gannet_core::{BlockFormat, Device, Dtype, Error, QuantizedMatrix, Result};
use gannet_io::{Archive, Gguf, GgufNote};

use super::names::{self, Direction, HEAD, TOKENS};
use super::{ARCHITECTURES, settings, vocabulary};
use crate::errors::{PENDING_OP, blame, with_op};
use crate::{Decoder, LanguageModel};

/// Which format each of a model's matrices gets. The names and the choices are llama.cpp's.
///
/// The output layer gets at least `Q6_K`. A matrix whose rows blocks of 256 do not fill gets short blocks with more bits.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
#[allow(non_camel_case_types)]
pub enum Quantization {
    /// 4.5 bits for each weight.
    Q4_0,
    /// `Q4_K`, with `Q6_K` for the most sensitive matrices: about 4.9 bits.
    Q4_K_M,
    /// Likewise with `Q5_K`: about 5.7 bits.
    Q5_K_M,
    /// 6.6 bits.
    Q6_K,
    /// 8.5 bits.
    Q8_0,
}

impl Quantization {
    /// The format of most matrices, and llama.cpp's number for the whole.
    fn format_and_code(self) -> (BlockFormat, u32) {
        match self {
            Self::Q4_0 => (BlockFormat::Q4_0, 2),
            Self::Q4_K_M => (BlockFormat::Q4_K, 15),
            Self::Q5_K_M => (BlockFormat::Q5_K, 17),
            Self::Q6_K => (BlockFormat::Q6_K, 18),
            Self::Q8_0 => (BlockFormat::Q8_0, 7),
        }
    }

    /// The format of the matrix `name` in a model of so many `layers`.
    fn format_of(self, name: &str, is_head: bool, layers: usize) -> BlockFormat {
        let is_mixed = matches!(self, Self::Q4_K_M | Self::Q5_K_M);
        // llama.cpp's rule: the first and the last eighth of the layers, and every third between them.
        let is_sensitive =
            |layer: usize| layer < layers / 8 || layer >= 7 * layers / 8 || (layer - layers / 8) % 3 == 2;
        match name.split('.').collect::<Vec<_>>()[..] {
            _ if is_head && self != Self::Q8_0 => BlockFormat::Q6_K,
            [_, layer, "attn_v" | "ffn_down" | "attn_qkv", _] if is_mixed && layer.parse().is_ok_and(is_sensitive) => {
                BlockFormat::Q6_K
            }
            _ => self.format_and_code().0,
        }
    }

    fn apply(self, weights: &mut Archive, layers: usize) -> Result<()> {
        let head = if weights.names().any(|name| name == HEAD) { HEAD } else { TOKENS };
        let is_matrix = |name: &&String| {
            !name.starts_with("position_embd") && weights.tensors.get(*name).is_none_or(|x| x.rank() == 2)
        };
        for name in weights.names().filter(is_matrix).cloned().collect::<Vec<_>>() {
            let old = weights.quantized.get(&name);
            let columns = match old {
                Some(old) => old.shape()[1],
                None => weights.tensors[&name].shape()[1],
            };
            let Some(format) = fitting_format(self.format_of(&name, name == head, layers), columns) else { continue };
            let floats = match old {
                Some(old) if old.format() == format => continue,
                Some(old) => old.dequantize()?,
                None => weights.tensors[&name].clone(),
            };
            let named = |error: Error| Error::new(error.kind(), PENDING_OP, format!("{name}: {}", error.message()));
            let matrix = QuantizedMatrix::new(&floats, format).map_err(named)?;
            weights.tensors.remove(&name);
            weights.quantized.insert(name, matrix);
        }
        Ok(())
    }
}

/// The weights of a `decoder` of this `kind` in main memory, as a file has them.
fn weights_of(decoder: &Decoder, kind: &str) -> Result<Archive> {
    let mut archive = Archive::default();
    for origin in decoder.origins() {
        let name = names::translated(kind, &origin.name, Direction::IntoFile)
            .expect("each of the loaders' weights has a name");
        let is_linear = name.starts_with("blk.");
        if let Some(matrix) = origin.var.quantized().filter(|matrix| matrix.is_transposed() == is_linear) {
            archive.quantized.insert(name, if is_linear { matrix.t() } else { matrix }.to(Device::Cpu)?);
            continue;
        }
        let x = gannet_core::ir::dense_value(&origin.var)?.detach().to(Device::Cpu)?;
        let is_wide = x.rank() != 2 || x.dtype() == Dtype::F64 || name.starts_with("position_embd");
        let x = if is_wide { x.cast(Dtype::F32)? } else { x };
        archive.tensors.insert(name, if is_linear && x.rank() == 2 { x.t()? } else { x });
    }
    names::convert(&mut archive, kind, decoder.layers().heads.width, Direction::IntoFile)?;
    Ok(archive)
}

impl LanguageModel {
    /// Writes the model with its tokenizer as one GGUF file for [`Self::load`] and llama.cpp, replacing any at `path` in one
    /// step. Adapters are merged into it. Without a `quantization`, the weights keep their types.
    ///
    /// Of the settings for generation, it keeps the end tokens, the temperature, top-k, top-p, min-p and the repetition penalty.
    ///
    /// A setting of the network that the format cannot describe is an error. For a sliding window outside Gemma, or dynamic
    /// rotary scaling, the file's context ends where they would begin to matter.
    pub fn save_gguf(&self, path: impl AsRef<Path>, quantization: impl Into<Option<Quantization>>) -> Result<()> {
        let op = "LanguageModel::save_gguf";
        let file = self.as_gguf(quantization.into()).map_err(|error| blame(op, error))?;
        file.save(path).map_err(|error| with_op(op, error))
    }

    fn as_gguf(&self, quantization: Option<Quantization>) -> Result<Gguf> {
        let mut decoder = self.decoder.clone();
        let mut file = Gguf::default();
        let config = self.decoder.config();
        let kind = config.text("model_type")?.unwrap_or_default();
        let [architecture, ..] =
            ARCHITECTURES.into_iter().find(|entry| entry[1] == kind).expect("the model was loaded");
        settings::describe(&mut file, architecture, decoder.layers(), config)?;
        settings::describe_sampling(&mut file, &self.settings.config)?;
        vocabulary::describe(&mut file.notes, self)?;

        decoder.merge_adapters()?;
        let mut weights = weights_of(&decoder, kind)?;
        if let Some(quantization) = quantization {
            quantization.apply(&mut weights, decoder.layers().blocks.len())?;
            file.notes.insert("general.file_type".into(), GgufNote::U32(quantization.format_and_code().1));
        }
        file.notes.insert("general.quantization_version".into(), GgufNote::U32(2));
        file.weights.tensors.extend(weights.tensors);
        file.weights.quantized = weights.quantized;
        Ok(file)
    }
}
