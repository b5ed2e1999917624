//! Turning tokens into text as they come.

use std::path::Path;

use anyhow::{Error, Result};
use tokenizers::{ModelWrapper, Tokenizer};

use crate::config::Config;
use crate::hub::TOKENIZER_CONFIG;

/// Gives in pieces the text that decoding all tokens at once would give, without the special ones.
///
/// Text is held back while a later token could change it: a character can span several tokens, and one stray byte
/// spoils the whole run of byte tokens that it is in.
pub struct TextStream<'a> {
    tokenizer: &'a Tokenizer,
    /// The tokens of the latest piece, on which the text of the next can depend, and then those held back.
    window: Vec<u32>,
    /// How many of them are not held back, and their text.
    settled: usize,
    settled_text: String,
}

impl<'a> TextStream<'a> {
    /// An empty stream for the `tokenizer` of the model in `folder`.
    pub fn new(tokenizer: &'a Tokenizer, folder: &Path) -> Result<Self> {
        if let Some(config) = Config::read_if_present(&folder.join(TOKENIZER_CONFIG))? {
            // transformers does not clean up after byte-pair encoding, unless it is told twice.
            let insists = config.flag("clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output", false);
            if insists? || !matches!(tokenizer.get_model(), ModelWrapper::BPE(_)) {
                config.refuse_other_than(&serde_json::json!({"clean_up_tokenization_spaces": false}))?;
            }
        }
        Ok(Self { tokenizer, window: Vec::new(), settled: 0, settled_text: String::new() })
    }

    /// Adds the `tokens` of `prompt`, and returns the part of it that is final.
    pub fn start<'p>(&mut self, prompt: &'p str, tokens: &[u32]) -> Result<&'p str> {
        for &token in tokens {
            self.push(token)?;
        }
        // The prompt is shown as it was typed, which its tokens may not give back.
        match prompt.strip_suffix(&self.held_back()?) {
            Some(settled) => Ok(settled),
            None => self.settle().map(|()| prompt),
        }
    }

    /// Adds `token`, and returns the text that has become final.
    pub fn push(&mut self, token: u32) -> Result<String> {
        let is_shown = |name: &String| !self.tokenizer.get_added_vocabulary().is_special_token(name);
        let Some(name) = self.tokenizer.id_to_token(token).filter(is_shown) else { return Ok(String::new()) };
        self.window.push(token);
        if name.len() == "<0xFF>".len() && name.starts_with("<0x") {
            return Ok(String::new());
        }
        let text = self.held_back()?;
        if text.is_empty() || text.ends_with(char::REPLACEMENT_CHARACTER) {
            return Ok(String::new());
        }
        self.settle()?;
        Ok(text)
    }

    /// The text that is not final yet, which is the rest if no more tokens come.
    pub fn held_back(&self) -> Result<String> {
        let text = self.decode_window()?;
        let same = text.chars().zip(self.settled_text.chars()).take_while(|(new, old)| new == old).count();
        Ok(text.chars().skip(same).collect())
    }

    fn settle(&mut self) -> Result<()> {
        self.window.drain(..self.settled);
        self.settled = self.window.len();
        self.settled_text = self.decode_window()?;
        Ok(())
    }

    fn decode_window(&self) -> Result<String> {
        if self.window.is_empty() {
            return Ok(String::new());
        }
        self.tokenizer.decode(&self.window, true).map_err(Error::from_boxed)
    }
}
