//! What a caller asks of a language model, and what comes back.

use crate::Message;

/// What a language model continues.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Prompt<'a> {
    /// Text, as it is.
    Text(&'a str),
    /// A conversation in the model's chat template, to which it replies.
    Messages(&'a [Message]),
    /// Tokens.
    Tokens(&'a [u32]),
}

impl<'a> From<&'a str> for Prompt<'a> {
    fn from(text: &'a str) -> Self {
        Self::Text(text)
    }
}

impl<'a> From<&'a String> for Prompt<'a> {
    fn from(text: &'a String) -> Self {
        Self::Text(text)
    }
}

impl<'a> From<&'a [Message]> for Prompt<'a> {
    fn from(messages: &'a [Message]) -> Self {
        Self::Messages(messages)
    }
}

/// How a text is generated. What is left `None` comes from the model's own files.
#[derive(Debug, Clone, Default, PartialEq)]
#[non_exhaustive]
pub struct GenerationOptions {
    /// The most new tokens. If the model is silent too, that is 400, or 2,048 for a reply.
    pub max_tokens: Option<usize>,
    /// The model cannot end the text before so many.
    pub min_tokens: Option<usize>,
    /// What the logits are divided by; 0 always takes the likeliest token. If the model is silent too, it is 0.8.
    pub temperature: Option<f64>,
    /// How many of the likeliest tokens stay in the draw.
    pub top_k: Option<usize>,
    /// Of those, the fewest likeliest stay whose probabilities add up to this.
    pub top_p: Option<f64>,
    /// Of those, the ones stay that are at least this fraction as likely as the likeliest.
    pub min_p: Option<f64>,
    /// How much the logits of tokens in the prompt or the text are lowered; 1 leaves them alone.
    pub repetition_penalty: Option<f64>,
    /// The text ends before the first of these strings.
    pub stop: Vec<String>,
    /// The seed of the draws.
    pub seed: u64,
}

impl GenerationOptions {
    setters!(seed: u64);
    optional_setters!(max_tokens: usize, min_tokens: usize, repetition_penalty: f64);
    optional_setters!(temperature: f64, top_k: usize, top_p: f64, min_p: f64);

    /// Always takes the likeliest token.
    pub fn greedy() -> Self {
        Self::default().temperature(0.0)
    }

    /// Adds a [`stop`](Self#structfield.stop) string.
    #[must_use]
    pub fn stop(mut self, text: impl Into<String>) -> Self {
        self.stop.push(text.into());
        self
    }
}

/// Why a text has ended.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stop {
    /// The model gave an end token.
    End,
    /// It wrote this stop string, which is left out.
    String(String),
    /// It has the most tokens that were allowed.
    Length,
    /// The model's context is full.
    Context,
}

/// What one more token adds to a text.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Piece {
    /// Which text: the number that [`Batch::add`](crate::Batch::add) gave.
    pub id: usize,
    /// The token. A text that may have none ends with a piece without one.
    pub token: Option<u32>,
    /// The text that no later token can change, which may be empty.
    pub text: String,
    /// Why the text ends here, if it does.
    pub stop: Option<Stop>,
}

/// A whole generated text, without its prompt.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Completion {
    /// The text.
    pub text: String,
    /// Its tokens, with any that ended it.
    pub tokens: Vec<u32>,
    /// Why it has ended.
    pub stop: Stop,
}

impl Completion {
    pub(super) fn empty() -> Self {
        Self { text: String::new(), tokens: Vec::new(), stop: Stop::Length }
    }

    pub(super) fn add(&mut self, piece: Piece) {
        self.text += &piece.text;
        self.tokens.extend(piece.token);
        if let Some(stop) = piece.stop {
            self.stop = stop;
        }
    }
}
