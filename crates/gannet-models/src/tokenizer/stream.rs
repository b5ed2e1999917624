//! Turning tokens into text as they come.

use gannet_core::Result;

use super::Tokenizer;

/// A character has at most this many bytes, and so spans at most this many tokens.
const MAX_CHARACTER_BYTES: usize = 4;

/// Gives in pieces the text that decoding all tokens at once would give, without the special ones.
///
/// Text is held back while a later token could change it: a character can span several tokens, and one stray byte
/// spoils the whole run of byte tokens that it is in.
pub(crate) struct TextStream<'a> {
    tokenizer: &'a Tokenizer,
    /// The tokens of the latest piece, on which the text of the next can depend, and then those held back.
    window: Vec<u32>,
    /// How many of them are not held back, and their text.
    settled: usize,
    settled_text: String,
}

impl<'a> TextStream<'a> {
    /// A stream of the text that follows `prompt`, which decides whether it starts with a space.
    pub fn after(tokenizer: &'a Tokenizer, prompt: &[u32]) -> Result<Self> {
        let mut stream = Self { tokenizer, window: Vec::new(), settled: 0, settled_text: String::new() };
        // The prompt is final, so no stray byte may reach back into it.
        let is_word = |token: &u32| stream.name_of(*token).is_some_and(|name| !is_byte(&name));
        stream.window = prompt.iter().rev().copied().filter(is_word).take(MAX_CHARACTER_BYTES).collect();
        stream.window.reverse();
        stream.settle()?;
        Ok(stream)
    }

    /// Adds `token`, and returns the text that has become final.
    pub fn push(&mut self, token: u32) -> Result<String> {
        let Some(name) = self.name_of(token) else { return Ok(String::new()) };
        self.window.push(token);
        if is_byte(&name) {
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
        let text = self.tokenizer.decode(&self.window)?;
        let same = text.chars().zip(self.settled_text.chars()).take_while(|(new, old)| new == old).count();
        Ok(text.chars().skip(same).collect())
    }

    /// `None` for a token that is not shown.
    fn name_of(&self, token: u32) -> Option<String> {
        self.tokenizer.name_of(token).filter(|_| !self.tokenizer.is_special(token))
    }

    fn settle(&mut self) -> Result<()> {
        self.window.drain(..self.settled);
        self.settled = self.window.len();
        self.settled_text = self.tokenizer.decode(&self.window)?;
        Ok(())
    }
}

pub(crate) fn is_byte(name: &str) -> bool {
    name.len() == "<0xFF>".len() && name.starts_with("<0x")
}
