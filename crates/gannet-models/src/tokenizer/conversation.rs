//! The tokens of a conversation, in which only the template can give a control token.
//!
//! Each character of a message that could be part of one is first swapped for a placeholder. The control tokens that the
//! conversation has then are the template's own, and all between them is encoded as plain text.

use std::collections::BTreeMap;

use gannet_core::{Result, ensure, error};
use tokenizers::{AddedToken, Encoding};

use super::template::Template;
use super::{Tokenizer, failed};
use crate::errors::blame;

const OP: &str = "Tokenizer::encode_chat";
pub(crate) const ASSISTANT: &str = "assistant";
/// Unicode leaves these to private use.
const PLACEHOLDERS: std::ops::RangeInclusive<char> = '\u{100000}'..='\u{10fffd}';

/// One turn of a conversation.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Message {
    /// Who speaks: `system`, `user` or `assistant`, or another word that the model's template knows.
    pub role: String,
    /// What is said.
    pub content: String,
}

impl Message {
    /// Instructions to the model.
    pub fn system(content: impl Into<String>) -> Self {
        Self { role: "system".into(), content: content.into() }
    }

    /// What the user says.
    pub fn user(content: impl Into<String>) -> Self {
        Self { role: "user".into(), content: content.into() }
    }

    /// What the model has said.
    pub fn assistant(content: impl Into<String>) -> Self {
        Self { role: ASSISTANT.into(), content: content.into() }
    }
}

/// Characters, each with one that stands for it and that no text at hand has.
struct Placeholders {
    free: Box<dyn Iterator<Item = char>>,
    given: BTreeMap<char, char>,
}

impl Placeholders {
    fn unused_in<'a>(texts: impl Iterator<Item = &'a str>) -> Self {
        let taken: std::collections::HashSet<_> =
            texts.flat_map(str::chars).filter(|c| PLACEHOLDERS.contains(c)).collect();
        Self { free: Box::new(PLACEHOLDERS.filter(move |c| !taken.contains(c))), given: BTreeMap::new() }
    }

    fn of(&mut self, character: char) -> Result<char> {
        if !self.given.contains_key(&character) {
            let free =
                self.free.next().ok_or_else(|| error!(Domain, OP, "the messages use every private character"))?;
            self.given.insert(character, free);
        }
        Ok(self.given[&character])
    }

    fn restore(&self, text: &str) -> String {
        self.given.iter().fold(text.into(), |text, (real, &placeholder)| text.replace(placeholder, &real.to_string()))
    }
}

impl Tokenizer {
    /// Whether the model has a chat template.
    pub fn has_chat_template(&self) -> bool {
        self.template.is_some()
    }

    /// Sets a variable of the chat template, such as Qwen3's `enable_thinking`.
    pub fn set_template_flag(&mut self, name: &str, value: bool) {
        if let Some(template) = &mut self.template {
            template.flags.insert(name.into(), value);
        }
    }

    /// The tokens of `messages` in the model's chat template, up to where its reply begins.
    ///
    /// What a message says stays text, even if it spells a control token such as `<|im_end|>`.
    pub fn encode_chat(&self, messages: &[Message]) -> Result<Vec<u32>> {
        self.conversation(messages, true)
    }

    /// [`Self::encode_chat`], which ends with the start of a reply only if it is `open`.
    pub(crate) fn conversation(&self, messages: &[Message], open: bool) -> Result<Vec<u32>> {
        let none = || error!(Unsupported, OP, "{}: the model has no chat template", self.folder.display());
        let template = self.template.as_ref().ok_or_else(none)?;
        let controls = self.control_tokens(template);
        let mut placeholders =
            Placeholders::unused_in(messages.iter().map(|message| &*message.content).chain([&*template.source]));
        let mut escaped = Vec::new();
        for Message { role, content } in messages {
            let is_word = !role.is_empty() && role.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
            ensure!(is_word, Domain, OP, "{role:?} cannot be a role, which is one word such as \"user\"");
            // A template looks for marks such as `</think>` in the model's own replies.
            let guarded = controls.iter().filter(|(_, token)| token.special || role != ASSISTANT);
            let guarded = guarded.map(|(&id, &token)| (id, token)).collect();
            escaped.push(Message { role: role.clone(), content: self.escape(content, &guarded, &mut placeholders)? });
        }
        let text = template.render(&escaped, open, &self.roles).map_err(|error| blame(OP, error))?;
        let safe = self.with_offsets(&text)?;
        if placeholders.given.is_empty() {
            return Ok(safe.get_ids().to_vec());
        }
        let own = self.controls_in(&safe, &text, &controls);
        let real_text = placeholders.restore(&text);
        let real = self.with_offsets(&real_text)?;
        let found = self.controls_in(&real, &real_text, &controls);
        // Mostly the real text has no further control token, and then its tokens are those that any other program gives.
        if found.iter().map(|control| control.0).eq(own.iter().map(|control| control.0)) {
            return Ok(real.get_ids().to_vec());
        }
        let mut tokens = Vec::new();
        let mut done = 0;
        for (token, (start, end)) in own {
            tokens.extend(self.as_text(&placeholders.restore(&text[done..start.max(done)]), &controls)?);
            tokens.push(token);
            done = end.max(done);
        }
        tokens.extend(self.as_text(&placeholders.restore(&text[done..]), &controls)?);
        Ok(tokens)
    }

    /// The special tokens, and the other added ones that `template` uses, such as `<tool_call>`.
    fn control_tokens(&self, template: &Template) -> BTreeMap<u32, &AddedToken> {
        let is_used = |name: &str| !name.trim().is_empty() && template.source.contains(name);
        let added = self.inner.get_added_vocabulary().get_added_tokens_decoder().iter();
        added.filter(|(_, token)| token.special || is_used(&token.content)).map(|(&id, token)| (id, token)).collect()
    }

    fn with_offsets(&self, text: &str) -> Result<Encoding> {
        self.inner.encode(text, false).map_err(failed(OP))
    }

    /// The `controls` in the `encoding` of `text`, each with its bytes.
    fn controls_in(
        &self,
        encoding: &Encoding,
        text: &str,
        controls: &BTreeMap<u32, &AddedToken>,
    ) -> Vec<(u32, (usize, usize))> {
        let placed = encoding.get_ids().iter().copied().zip(encoding.get_offsets().iter().copied());
        // The unknown token also stands for any character that the vocabulary lacks.
        let is_spelled = |token: &AddedToken, (start, end): (usize, usize)| {
            !self.is_unknown(&token.content) || text.get(start..end).is_some_and(|part| part.contains(&token.content))
        };
        placed.filter(|(id, bytes)| controls.get(id).is_some_and(|token| is_spelled(token, *bytes))).collect()
    }

    fn is_unknown(&self, name: &str) -> bool {
        use tokenizers::ModelWrapper::{BPE, Unigram, WordLevel, WordPiece};
        match self.inner.get_model() {
            BPE(model) => model.unk_token.as_deref() == Some(name),
            WordLevel(model) => model.unk_token == name,
            WordPiece(model) => model.unk_token == name,
            Unigram(_) => name == "<unk>",
        }
    }

    /// `content` with placeholders for the `controls` in it, and for the start of one that further text could finish.
    fn escape(
        &self,
        content: &str,
        controls: &BTreeMap<u32, &AddedToken>,
        placeholders: &mut Placeholders,
    ) -> Result<String> {
        // The tokenizer itself knows best what it would take for one, as after normalising.
        let found = self.controls_in(&self.with_offsets(content)?, content, controls);
        let mut spans: Vec<_> = found.into_iter().map(|(_, (start, end))| start..end).collect();
        let trimmed = content.trim_end();
        for name in controls.values().map(|token| &token.content) {
            let unfinished =
                (1..name.len()).filter(|&len| name.get(..len).is_some_and(|start| trimmed.ends_with(start)));
            spans.extend(unfinished.map(|len| trimmed.len() - len..trimmed.len()));
        }
        let mut needs_escape = vec![false; content.len()];
        for span in spans {
            if let Some(part) = needs_escape.get_mut(span) {
                part.fill(true);
            }
        }
        let swap =
            |(at, c): (usize, char)| if needs_escape[at] && !c.is_whitespace() { placeholders.of(c) } else { Ok(c) };
        content.char_indices().map(swap).collect()
    }

    /// The tokens of `text`, none of which is one of the `controls`.
    fn as_text(&self, text: &str, controls: &BTreeMap<u32, &AddedToken>) -> Result<Vec<u32>> {
        let literal = match self.literal.get() {
            Some(literal) => literal,
            None => {
                let mut literal = self.inner.clone();
                literal
                    .add_special_tokens(controls.values().map(|&token| token.clone().special(true)))
                    .map_err(failed(OP))?;
                literal.set_encode_special_tokens(true);
                self.literal.get_or_init(|| literal)
            }
        };
        let tokens = literal.encode_fast(text, false).map_err(failed(OP))?.get_ids().to_vec();
        let spelled =
            tokens.iter().filter_map(|token| controls.get(token)).find(|token| !self.is_unknown(&token.content));
        match spelled {
            Some(token) => Err(error!(Domain, OP, "this tokenizer cannot spell {:?} as text", token.content)),
            None => Ok(tokens),
        }
    }
}
