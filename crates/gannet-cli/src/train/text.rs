//! Learning a text file.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Result, ensure};
use encoding_rs::{CoderResult, Encoding, UTF_8};
use gannet::{Generator, Tensor};

use super::Task;
use crate::alphabet::Alphabet;
use crate::gpt::{CharacterModel, token_tensor};
use crate::memory::with_room;
use crate::output::printable;
use crate::settings::Settings;

const MOST_BYTES: u64 = 1 << 30;
/// Read first, so that a large file that is no text is refused quickly.
const HEAD_BYTES: u64 = 4096;
const SAMPLE_LENGTH: usize = 300;

pub struct Text {
    name: String,
    alphabet: Alphabet,
    tokens: Vec<u16>,
    /// Where the held-out tenth starts.
    split: usize,
    identity: String,
}

/// The file's text, with `\n` at the ends of its lines.
fn read_text(path: &Path) -> Result<String> {
    const TOO_LARGE: &str = "the file is larger than the limit of 1 GiB";
    const BINARY: &str = "this is not text: it holds zero bytes (UTF-16 needs its byte-order mark)";
    let (mut file, mut head) = (File::open(path)?, Vec::new());
    let len = file.metadata()?.len();
    ensure!(len <= MOST_BYTES, TOO_LARGE);
    file.by_ref().take(HEAD_BYTES).read_to_end(&mut head)?;
    ensure!(!UTF_8.decode(&head).0.contains('\0'), BINARY);
    let mut bytes = with_room(len as usize)?;
    head.as_slice().chain(file).take(MOST_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MOST_BYTES, TOO_LARGE);
    let (text, encoding, malformed) = decode(&bytes)?;
    ensure!(!text.contains('\0'), BINARY);
    let line = || text.split('\u{fffd}').next().unwrap_or("").matches('\n').count() + 1;
    ensure!(
        !malformed,
        "line {} is not {} text; if the file is text in another encoding, save it as UTF-8",
        line(),
        encoding.name()
    );
    ensure!(!text.is_empty(), "the file is empty");
    let (mut text, mut after_return) = (text.into_bytes(), false);
    text.retain_mut(|byte| {
        let ends_pair = after_return && *byte == b'\n';
        after_return = *byte == b'\r';
        if after_return {
            *byte = b'\n';
        }
        !ends_pair
    });
    Ok(String::from_utf8(text)?)
}

/// [`Encoding::decode`] from UTF-8 or after a byte-order mark, but a lack of memory is an error.
fn decode(mut bytes: &[u8]) -> Result<(String, &'static Encoding, bool)> {
    let (mut decoder, mut text, mut malformed) = (UTF_8.new_decoder(), String::new(), false);
    loop {
        // The decoder stops unless there is room for any character.
        let room = bytes.len() + 16;
        ensure!(text.try_reserve_exact(room).is_ok(), "{} bytes could not be allocated", text.len() + room);
        let (outcome, read, replaced) = decoder.decode_to_string(bytes, &mut text, true);
        (bytes, malformed) = (&bytes[read..], malformed || replaced);
        if outcome == CoderResult::InputEmpty {
            return Ok((text, decoder.encoding(), malformed));
        }
    }
}

impl Text {
    pub fn read(path: &Path) -> Result<Self> {
        let text = read_text(path)?;
        let alphabet = Alphabet::of(&text)?;
        let tokens = alphabet.encode(&text)?;
        // FNV-1a, which no release of Rust can change.
        let hash = text
            .bytes()
            .fold(0xcbf2_9ce4_8422_2325u64, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3));
        let (name, identity) = (printable(&path.display().to_string()), format!("text {} {hash:016x}", tokens.len()));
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
        let (name, len, needed) = (&self.name, self.tokens.len(), ((context + 1) * 10).div_ceil(9));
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
        let (first, rest) = (self.split - 1, (self.tokens.len() - self.split) % context);
        let end = self.tokens.len() - 1 - rest;
        let whole = move |start: usize| self.windows((start..end).step_by(context).take(batch), context);
        let last = (rest > 0).then(|| self.windows([end].into_iter(), rest));
        Box::new((first..end).step_by(context * batch).map(whole).chain(last))
    }

    fn demonstrate(&self, model: &CharacterModel) -> Result<()> {
        let sample: String = model
            .sample("", gannet::nn::Sampler::new(0.8, model.settings.seed))?
            .take(SAMPLE_LENGTH)
            .collect::<Result<_>>()?;
        say!("\nsample:")?;
        printable(sample.trim()).lines().try_for_each(|line| say!("  | {line}"))?;
        say!("")
    }
}
