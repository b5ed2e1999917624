//! `gannet quantize`.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use gannet::models::Quantization;
use gannet::nn::Module;
use gannet_fs::Unnamed;
use indicatif::HumanBytes;

use super::meter::note;
use super::{language, without_op};
use crate::devices::DeviceFlag;

#[derive(clap::Args)]
pub struct Arguments {
    /// A language model's Hugging Face name, folder or GGUF file. Adapters are merged into their model
    model: PathBuf,
    /// How the weights are stored
    #[arg(long, default_value = "q4_k_m", ignore_case = true)]
    format: Format,
    /// The GGUF file to write, which must not exist yet
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    /// 4.5 bits for each weight
    #[value(name = "q4_0")]
    Four,
    /// About 4.9 bits
    #[value(name = "q4_k_m")]
    FourMixed,
    /// About 5.7 bits
    #[value(name = "q5_k_m")]
    FiveMixed,
    /// 6.6 bits
    #[value(name = "q6_k")]
    Six,
    /// 8.5 bits
    #[value(name = "q8_0")]
    Eight,
}

pub fn run(Arguments { model, format, out }: Arguments) -> Result<()> {
    let name = out.display();
    ensure!(out.symlink_metadata().is_err(), "{name} exists; remove it, or name another --out");
    // It gets its name only if that is still free, and a folder that cannot be written shows now.
    let file = Unnamed::beside(&out).with_context(|| name.to_string())?;
    let model = language::load(&model, &DeviceFlag::cpu())?;
    if model.parameters().iter().any(|var| var.quantized().is_some()) {
        note("the model is quantised already; one made from its float weights would be closer to them");
    }
    let quantization = match format {
        Format::Four => Quantization::Q4_0,
        Format::FourMixed => Quantization::Q4_K_M,
        Format::FiveMixed => Quantization::Q5_K_M,
        Format::Six => Quantization::Q6_K,
        Format::Eight => Quantization::Q8_0,
    };
    model.save_gguf(file.path(), quantization).map_err(without_op)?;
    let bytes = file.path().metadata()?.len();
    file.name([out.clone()]).with_context(|| name.to_string())?;
    let bits = 8.0 * bytes as f64 / model.parameter_count() as f64;
    note(&format!("saved {name}: {}, {bits:.1} bits for each weight; try `gannet chat {name}`", HumanBytes(bytes)));
    Ok(())
}
