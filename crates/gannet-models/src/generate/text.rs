//! One text while it is generated: its tokens, its draws and where it stops.

use gannet_core::{Dtype, Generator, Result, Tensor, ensure};

use super::{GenerationOptions, LanguageModel, Piece, Prompt, Stop};
use crate::errors::blame;
use crate::nn::Sampler;
use crate::tokenizer::TextStream;

const OP: &str = "generate";
/// The most tokens where neither the caller nor the model says.
const TEXT_TOKENS: usize = 400;
const REPLY_TOKENS: usize = 2048;

pub(super) struct Text<'a> {
    pub id: usize,
    /// The prompt, and then what has been drawn.
    pub tokens: Vec<u32>,
    /// How many of them the cache holds.
    pub fed: usize,
    prompt_len: usize,
    max_new_tokens: usize,
    model: &'a LanguageModel,
    options: GenerationOptions,
    sampler: Sampler,
    stream: TextStream<'a>,
    /// The end of the text, while it could be the start of a stop string.
    unsent: String,
}

impl<'a> Text<'a> {
    pub fn new(model: &'a LanguageModel, id: usize, prompt: Prompt, options: &GenerationOptions) -> Result<Self> {
        let LanguageModel { tokenizer, settings, .. } = model;
        let tokens = prompt_tokens(model, prompt)?;
        let prompt_len = tokens.len();
        let mut options = options.clone();
        let penalty = options.repetition_penalty.unwrap_or(1.0);
        ensure!(penalty > 0.0 && penalty.is_finite(), Domain, OP, "the repetition penalty is {penalty}");
        options.stop.extend(settings.stop_strings.iter().cloned());
        ensure!(!options.stop.iter().any(String::is_empty), Domain, OP, "a stop string is empty");
        let sampler = settings.sampler(&options).map_err(|error| blame(OP, error))?;
        // A wrong setting shows here, and not among other texts.
        let mut trial = sampler.clone();
        trial.generator = Generator::new(0);
        trial.pick(&Tensor::zeros(&[1], Dtype::F32)?).map_err(|error| blame(OP, error))?;
        let is_reply = matches!(prompt, Prompt::Messages(_));
        let max_new_tokens = match options.max_tokens {
            Some(count) => count,
            None => {
                let own = settings.max_new_tokens(prompt_len).map_err(|error| blame(OP, error))?;
                own.unwrap_or(if is_reply { REPLY_TOKENS } else { TEXT_TOKENS })
            }
        };
        let stream = TextStream::after(tokenizer, if is_reply { &[] } else { &tokens })?;
        Ok(Self {
            id,
            tokens,
            fed: 0,
            prompt_len,
            max_new_tokens,
            model,
            options,
            sampler,
            stream,
            unsent: String::new(),
        })
    }

    pub fn allows_no_tokens(&self) -> bool {
        self.max_new_tokens == 0
    }

    /// Whether the cache has all of its prompt.
    pub fn has_started(&self) -> bool {
        self.fed >= self.prompt_len
    }

    /// Draws the next token from its `logits`.
    pub fn advance(&mut self, logits: &Tensor) -> Result<Piece> {
        let settings = &self.model.settings;
        let adjusted = settings.adjust(logits, &self.tokens, self.prompt_len, &self.options);
        let token = adjusted.and_then(|logits| self.sampler.pick(&logits)).map_err(|error| blame(OP, error))? as u32;
        self.tokens.push(token);
        self.unsent += &self.stream.push(token)?;
        let mut stop = if settings.ends.contains(&token) {
            Some(Stop::End)
        } else if self.tokens.len() - self.prompt_len >= self.max_new_tokens {
            Some(Stop::Length)
        } else if self.tokens.len() > self.model.decoder.context() {
            Some(Stop::Context)
        } else {
            None
        };
        // A stop string can be of byte tokens, as a line break often is, and those are held back.
        let held_back =
            if stop.is_some() || !self.options.stop.is_empty() { self.stream.held_back()? } else { String::new() };
        let whole = self.unsent.clone() + &held_back;
        let found = self.options.stop.iter().filter_map(|string| Some((whole.find(string)?, string))).min();
        let text = match found {
            Some((start, string)) => {
                stop = Some(Stop::String(string.clone()));
                whole[..start].to_owned()
            }
            None if stop.is_some() => whole,
            None => self.unsent.drain(..safe_len(&self.unsent, &self.options.stop)).collect(),
        };
        Ok(Piece { id: self.id, token: Some(token), text, stop })
    }
}

/// The tokens of `prompt`, of which there is at least one, if the model can take them.
fn prompt_tokens(model: &LanguageModel, prompt: Prompt) -> Result<Vec<u32>> {
    let LanguageModel { decoder, tokenizer, settings, .. } = model;
    let mut tokens = match prompt {
        Prompt::Text(text) => tokenizer.encode(text)?,
        Prompt::Messages(messages) => tokenizer.encode_chat(messages)?,
        Prompt::Tokens(tokens) => tokens.to_vec(),
    };
    if tokens.is_empty() {
        // A model without a start token was trained on texts that follow the end of another.
        tokens.extend(settings.start.or(settings.ends.first().copied()));
    }
    let len = tokens.len();
    let context = decoder.context();
    ensure!(len > 0, Domain, OP, "this model needs a prompt");
    ensure!(len <= context, Domain, OP, "the prompt is {len} tokens, and this model sees at most {context}");
    let highest = tokens.iter().copied().max().unwrap_or(0) as usize;
    let known = decoder.vocabulary_size();
    ensure!(highest < known, Index, OP, "the prompt has token {highest}, and the model only {known}");
    Ok(tokens)
}

/// How much of `text` comes before anything that could become one of the `stops`.
fn safe_len(text: &str, stops: &[String]) -> usize {
    let mut starts = text.char_indices().map(|(start, _)| start);
    starts.find(|&start| stops.iter().any(|stop| stop.starts_with(&text[start..]))).unwrap_or(text.len())
}
