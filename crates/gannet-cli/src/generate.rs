//! `gannet generate`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use gannet::io::Checkpoint;
use gannet_cli::{Sampling, hub};

use crate::devices::DeviceFlag;
use crate::gpt::CharacterModel;
use crate::output::{print, printable};
use crate::settings::within;
use crate::train::is_of_sums;

pub const DEFAULT_TOKENS: usize = 400;

#[derive(clap::Args)]
pub struct Arguments {
    /// A checkpoint that `gannet train` wrote, or a Hugging Face name or folder of the GPT-2 or Llama family
    model: PathBuf,
    /// The text to continue
    #[arg(long, default_value = "", allow_hyphen_values = true)]
    prompt: String,
    /// How many tokens to generate [default: the model's, or 400]
    #[arg(long, value_parser = within(0..=1usize << 30), allow_negative_numbers = true)]
    tokens: Option<usize>,
    /// How freely tokens are chosen; 0 always takes the likeliest [default: the model's, or 0.8]
    #[arg(long, value_parser = within(0.0..=1000f64), allow_negative_numbers = true)]
    temperature: Option<f64>,
    /// Choose only among this many of the likeliest tokens [default: the model's, or all]
    #[arg(long, value_parser = within(1..=usize::MAX), allow_negative_numbers = true)]
    top_k: Option<usize>,
    /// Choose only among the likeliest tokens whose probabilities add up to this [default: the model's, or 1]
    #[arg(long, value_parser = within(0.0..=1f64), allow_negative_numbers = true)]
    top_p: Option<f64>,
    /// Seed of the choices
    #[arg(long, default_value_t = 0, value_parser = within(0..=u64::MAX), allow_negative_numbers = true)]
    seed: u64,
    #[command(flatten)]
    device: DeviceFlag,
}

pub fn run(arguments: Arguments) -> Result<()> {
    let Arguments { temperature, top_k, top_p, seed, .. } = arguments;
    let sampling = Sampling { temperature, top_k, top_p, seed };
    gannet::set_default_device(arguments.device.open()?)?;
    let prompt = arguments.prompt.replace("\r\n", "\n");
    if is_pretrained(&arguments.model) {
        #[cfg(feature = "hub")]
        return crate::continuation::run(&arguments.model, &prompt, arguments.tokens, sampling);
        #[cfg(not(feature = "hub"))]
        anyhow::bail!("{}: there is no such file, and this build lacks the feature `hub`", arguments.model.display());
    }
    let is_missing = matches!(arguments.model.try_exists(), Ok(false));
    ensure!(!is_missing, "{}: there is no such file or folder", arguments.model.display());
    let checkpoint = Checkpoint::open(&arguments.model)?;
    let model = CharacterModel::load(&checkpoint).with_context(|| arguments.model.display().to_string())?;
    let one_line = is_of_sums(&checkpoint);
    let characters = model.sample(&prompt, sampling.sampler()).context("--prompt")?;
    print(&printable(&prompt))?;
    for character in characters.take(arguments.tokens.unwrap_or(DEFAULT_TOKENS)) {
        match character? {
            '\n' if one_line => break,
            character => print(&printable(&character.to_string()))?,
        }
    }
    print("\n")
}

/// Whether `model` is a folder or a name on the hub. What looks like a mistyped file is not sent there.
fn is_pretrained(model: &Path) -> bool {
    let ending = model.extension().unwrap_or_default();
    let is_file = model.exists() || ["safetensors", "ckpt", "pt", "pth", "bin"].iter().any(|known| ending == *known);
    model.is_dir() || !is_file && model.to_str().is_some_and(hub::is_name)
}
