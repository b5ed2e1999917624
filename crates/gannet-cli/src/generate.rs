//! `gannet generate`.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use gannet::io::Checkpoint;

use crate::devices::DeviceFlag;
use crate::gpt::CharacterModel;
use crate::output::{print, printable};
#[cfg(feature = "hub")]
use crate::pretrained::language::{self, Flags};
use crate::sampling::Sampling;
use crate::train::is_of_sums;

const DEFAULT_TOKENS: usize = 400;

#[derive(clap::Args)]
pub struct Arguments {
    /// A checkpoint that `gannet train` wrote, or a language model's Hugging Face name, folder or GGUF file
    model: PathBuf,
    /// The text to continue [default: what is piped in, or nothing]
    #[arg(long, allow_hyphen_values = true)]
    prompt: Option<String>,
    #[command(flatten)]
    sampling: Sampling,
    #[command(flatten)]
    device: DeviceFlag,
    #[cfg(feature = "hub")]
    #[command(flatten)]
    flags: Flags,
}

impl Arguments {
    fn prompt(&self) -> Result<String> {
        match &self.prompt {
            Some(prompt) => Ok(prompt.replace("\r\n", "\n")),
            None => Ok(crate::input::piped_text()?.unwrap_or_default()),
        }
    }
}

pub fn run(arguments: Arguments) -> Result<()> {
    let name = arguments.model.display();
    if is_pretrained(&arguments.model) {
        #[cfg(not(feature = "hub"))]
        anyhow::bail!("{name}: it is no checkpoint, and this build lacks the feature `hub`");
        #[cfg(feature = "hub")]
        {
            let model = arguments.flags.load(&arguments.model, &arguments.device)?;
            return language::generate(&model, &arguments.prompt()?, &arguments.flags.generation(&arguments.sampling));
        }
    }
    gannet::set_default_device(arguments.device.open()?)?;
    ensure!(!matches!(arguments.model.try_exists(), Ok(false)), "{name}: there is no such file or folder");
    #[cfg(feature = "hub")]
    ensure!(!arguments.flags.are_given(), "--repetition-penalty, --stop and --precision are for pretrained models");
    let checkpoint = Checkpoint::open(&arguments.model)?;
    let model = CharacterModel::load(&checkpoint).with_context(|| name.to_string())?;
    let one_line = is_of_sums(&checkpoint);
    let prompt = arguments.prompt()?;
    let characters = model.sample(&prompt, arguments.sampling.sampler()).context("--prompt")?;
    print(&printable(&prompt))?;
    for character in characters.take(arguments.sampling.tokens.unwrap_or(DEFAULT_TOKENS)) {
        match character? {
            '\n' if one_line => break,
            character => print(&printable(&character.to_string()))?,
        }
    }
    print("\n")
}

/// Whether `model` is a folder or a GGUF file, or could be a name on the hub. What looks like a mistyped file is not sent there.
fn is_pretrained(model: &Path) -> bool {
    let ending = model.extension().unwrap_or_default();
    let is_file = model.exists() || ["safetensors", "ckpt", "pt", "pth", "bin"].iter().any(|known| ending == *known);
    model.is_dir() || !is_file || is_gguf(model)
}

/// By its name, or else by its start: other programs keep such files under their hashes.
fn is_gguf(file: &Path) -> bool {
    let mut start = [0; 4];
    let is_read = file.is_file() && File::open(file).and_then(|mut file| file.read_exact(&mut start)).is_ok();
    file.extension().is_some_and(|ending| ending == "gguf") || (is_read && start == *b"GGUF")
}
