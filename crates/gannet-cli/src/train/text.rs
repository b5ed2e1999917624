//! Learning a text file.

use std::path::Path;

use anyhow::{Result, ensure};
use gannet::{Generator, Tensor};

use super::Task;
use crate::alphabet::Alphabet;
use crate::gpt::{CharacterModel, token_tensor};
use crate::memory::with_room;
use crate::output::printable;
use crate::sampling::DEFAULT_TEMPERATURE;
use crate::settings::Settings;

const MAX_BYTES: u64 = 1 << 30;
const SAMPLE_LENGTH: usize = 300;

pub struct Text {
    name: String,
    alphabet: Alphabet,
    tokens: Vec<u16>,
    /// Where the held-out tenth starts.
    split: usize,
    identity: String,
}

impl Text {
    pub fn read(path: &Path) -> Result<Self> {
        let text = gannet_fs::read_text_file(path, MAX_BYTES)?;
        ensure!(!text.is_empty(), "the file is empty");
        let alphabet = Alphabet::of(&text)?;
        let tokens = alphabet.encode(&text)?;
        // FNV-1a, which no release of Rust can change.
        let hash = text
            .bytes()
            .fold(0xcbf2_9ce4_8422_2325u64, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3));
        let name = printable(&path.display().to_string());
        let identity = format!("text {} {hash:016x}", tokens.len());
        Ok(Self { name, alphabet, split: tokens.len() - tokens.len().div_ceil(10), tokens, identity })
    }

    /// The windows of `length` at `starts`, and those one token later.
    fn windows(&self, starts: impl Iterator<Item = usize> + Clone, length: usize) -> Result<[Tensor; 2]> {
        let shifted = |shift: usize| {
            let mut tokens = with_room(starts.clone().count() * length)?;
            starts.clone().for_each(|start| tokens.extend_from_slice(&self.tokens[start + shift..][..length]));
            token_tensor(&tokens, length)
        };
        Ok([shifted(0)?, shifted(1)?])
    }
}

impl Task for Text {
    fn alphabet(&self) -> &Alphabet {
        &self.alphabet
    }

    fn identity(&self) -> String {
        self.identity.clone()
    }

    fn description(&self) -> String {
        format!("{}: {} characters of {} kinds", self.name, self.tokens.len(), self.alphabet.len())
    }

    fn check(&self, &Settings { context, .. }: &Settings) -> Result<()> {
        let name = &self.name;
        let len = self.tokens.len();
        let needed = ((context + 1) * 10).div_ceil(9);
        ensure!(
            self.split > context,
            "{name} is too short: it has {len} characters, and --context {context} needs {needed}"
        );
        Ok(())
    }

    fn batch(&self, settings: &Settings, generator: &Generator) -> Result<[Tensor; 2]> {
        let starts = generator.integers(&[settings.batch], 0, (self.split - settings.context) as i64)?;
        self.windows(starts.as_slice::<i64>()?.iter().map(|&start| start as usize), settings.context)
    }

    /// Windows side by side, so that each held-out character is predicted once.
    fn held_out<'a>(
        &'a self,
        &Settings { context, batch, .. }: &Settings,
    ) -> Box<dyn Iterator<Item = Result<[Tensor; 2]>> + 'a> {
        let first = self.split - 1;
        let rest = (self.tokens.len() - self.split) % context;
        let end = self.tokens.len() - 1 - rest;
        let whole = move |start: usize| self.windows((start..end).step_by(context).take(batch), context);
        let last = (rest > 0).then(|| self.windows([end].into_iter(), rest));
        Box::new((first..end).step_by(context * batch).map(whole).chain(last))
    }

    fn demonstrate(&self, model: &CharacterModel) -> Result<()> {
        let sample: String = model
            .sample("", gannet::nn::Sampler::new(DEFAULT_TEMPERATURE, model.settings.seed))?
            .take(SAMPLE_LENGTH)
            .collect::<Result<_>>()?;
        say!("\nsample:")?;
        printable(sample.trim()).lines().try_for_each(|line| say!("  | {line}"))?;
        say!("")
    }
}
