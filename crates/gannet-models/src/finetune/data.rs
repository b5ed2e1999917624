//! Examples to learn from: windows of a text, or conversations of which only the replies count.

use std::ops::Range;
use std::path::Path;

use gannet_core::{ErrorKind, Result};
use serde_json::Value;

use crate::errors::{fault, read_file};
use crate::tokenizer::ASSISTANT;
use crate::{LanguageModel, Message, Tokenizer};

const MAX_BYTES: u64 = 1 << 30;
/// A tokenizer takes about a hundred times its text's memory, so a long text goes through it in parts.
const PART_BYTES: usize = 256 << 10;

/// Tokens, each of which but the first may be a target.
#[derive(Debug, Clone, PartialEq)]
pub(super) struct Example {
    pub tokens: Vec<u32>,
    /// The tokens that count in the loss.
    pub targets: Vec<Range<usize>>,
}

impl Example {
    /// The tokens that the model is fed: all but the last.
    pub fn input_len(&self) -> usize {
        self.tokens.len() - 1
    }
}

#[derive(Default)]
pub(super) struct Data {
    pub examples: Vec<Example>,
    /// The conversations that were longer than an example may be.
    pub cut: usize,
    /// Those of them that had no reply left.
    pub skipped: usize,
}

/// The examples in the file at `path`, each of which has at most `length` inputs.
pub(super) fn read(path: &Path, model: &LanguageModel, length: usize) -> Result<Data> {
    let text = read_file(path, MAX_BYTES)?;
    let mut reader = Reader { model, length, data: Data::default() };
    if is_json_lines(path, &text) {
        for (index, line) in text.lines().enumerate().filter(|(_, line)| !line.trim().is_empty()) {
            let in_line = |cause| fault(ErrorKind::Format, path, format_args!("line {}: {cause}", index + 1));
            reader.add_line(line).map_err(in_line)?;
        }
    } else {
        let tokens = encode_long(&model.tokenizer, &text)?;
        reader.add_text(&tokens);
    }
    let data = reader.data;
    if !data.examples.is_empty() {
        return Ok(data);
    }
    let cause = if data.skipped == 0 {
        "it has nothing to learn from".into()
    } else {
        format!("no reply starts within the first {length} tokens of its conversation; allow a greater length")
    };
    Err(fault(ErrorKind::Format, path, cause))
}

fn is_json_lines(path: &Path, text: &str) -> bool {
    let ending = path.extension().unwrap_or_default().to_ascii_lowercase();
    let first = text.lines().find(|line| !line.trim().is_empty()).unwrap_or_default();
    ["jsonl", "ndjson", "json"].iter().any(|known| ending == *known)
        || serde_json::from_str(first).is_ok_and(|first: Value| first.is_object())
}

fn encode_long(tokenizer: &Tokenizer, mut text: &str) -> Result<Vec<u32>> {
    let mut tokens = Vec::new();
    while !text.is_empty() {
        let mut len = text.ceil_char_boundary(PART_BYTES);
        // No token spans the start of a line that begins with a letter.
        let mut starts = text[..len].rmatch_indices('\n').map(|(at, _)| at + 1);
        if len < text.len() {
            len = starts.find(|&start| text[start..].starts_with(char::is_alphabetic)).unwrap_or(len);
        }
        tokens.extend(tokenizer.tokens(&text[..len], tokens.is_empty())?);
        text = &text[len..];
    }
    Ok(tokens)
}

struct Reader<'a> {
    model: &'a LanguageModel,
    length: usize,
    data: Data,
}

impl Reader<'_> {
    /// Windows that overlap by a token, so that each but the first is a target once.
    fn add_text(&mut self, tokens: &[u32]) {
        for start in (0..tokens.len().saturating_sub(1)).step_by(self.length) {
            let tokens = tokens[start..tokens.len().min(start + self.length + 1)].to_vec();
            self.data.examples.push(Example { targets: std::iter::once(1..tokens.len()).collect(), tokens });
        }
    }

    /// A whole text, after which the model learns to stop.
    fn add_document(&mut self, text: &str) -> Result<()> {
        let LanguageModel { tokenizer, settings, .. } = self.model;
        let mut tokens = encode_long(tokenizer, text)?;
        if let Some(end) = tokenizer.token_for("eos_token").or(settings.ends.first().copied())
            && tokens.last() != Some(&end)
        {
            tokens.push(end);
        }
        self.add_text(&tokens);
        Ok(())
    }

    fn add_line(&mut self, line: &str) -> Result<(), String> {
        let value: Value = serde_json::from_str(line).map_err(|cause| {
            let cause = cause.to_string().replace("line 1 ", "");
            format!("it is not JSON ({cause}); each line holds one whole example")
        })?;
        let failed = |error: gannet_core::Error| error.message().to_owned();
        let listed = value.get("messages").unwrap_or(&value).as_array();
        let exchange = value["prompt"].as_str().zip(value["completion"].as_str());
        let messages = if let Some(listed) = listed {
            listed.iter().enumerate().map(message).collect::<Result<Vec<_>, _>>()?
        } else if let Some((prompt, reply)) = exchange {
            vec![Message::user(prompt), Message::assistant(reply)]
        } else if let Some(text) = value["text"].as_str() {
            return self.add_document(text).map_err(failed);
        } else {
            return Err("it has no list of \"messages\", no \"text\", and no \"prompt\" with a \"completion\"".into());
        };
        if value.get("tools").is_some_and(|tools| !tools.is_null()) {
            return Err("it has \"tools\", which are not supported".into());
        }
        if messages.first().is_some_and(|first| first.role == ASSISTANT) {
            return Err("its first message is a reply to nothing".into());
        }
        let replies: Vec<_> = (0..messages.len()).filter(|&index| messages[index].role == ASSISTANT).collect();
        if replies.is_empty() {
            return Err("it has no message with the role \"assistant\" to learn from".into());
        }
        self.add_conversation(&messages, &replies).map_err(failed)
    }

    fn add_conversation(&mut self, messages: &[Message], replies: &[usize]) -> Result<()> {
        if let Some(example) = self.example(messages, replies)? {
            self.add_cut(example);
            return Ok(());
        }
        // Some templates write earlier turns anew when more follow. Each reply is then learned as the last.
        for &reply in replies {
            let example = self.example(&messages[..=reply], &[reply])?;
            let lost = || {
                gannet_core::error!(Unsupported, "fine-tune", "the chat template does not show where a reply begins")
            };
            self.add_cut(example.ok_or_else(lost)?);
        }
        Ok(())
    }

    /// The conversation with these `replies` as targets; `None` if what precedes one is not how the whole begins.
    fn example(&self, messages: &[Message], replies: &[usize]) -> Result<Option<Example>> {
        let tokenizer = &self.model.tokenizer;
        let tokens = tokenizer.conversation(messages, false)?;
        let shared = |part: &[u32]| part.iter().zip(&tokens).take_while(|(a, b)| a == b).count();
        let mut targets = Vec::new();
        for &reply in replies {
            let start = shared(&tokenizer.conversation(&messages[..reply], true)?);
            // The last token of the turn before may merge with what follows, or be an end that only a whole text has.
            if start + 1 < tokenizer.conversation(&messages[..reply], false)?.len() {
                return Ok(None);
            }
            if start > self.length {
                break;
            }
            // A reply cannot spell a special token, so the next one is what the template ends it with.
            let turn = tokenizer.conversation(&messages[..=reply], false)?.len().min(tokens.len());
            let end = (start..turn).find(|&index| tokenizer.is_special(tokens[index])).map_or(turn, |index| index + 1);
            targets.push(start.max(1)..end);
        }
        Ok(Some(Example { tokens, targets }))
    }

    /// Adds an example up to its last target that fits the length.
    fn add_cut(&mut self, Example { mut tokens, mut targets }: Example) {
        let most = self.length + 1;
        self.data.cut += usize::from(tokens.len() > most);
        targets.iter_mut().for_each(|range| range.end = range.end.min(most));
        targets.retain(|range| !range.is_empty());
        match targets.last() {
            Some(last) => {
                tokens.truncate(last.end);
                self.data.examples.push(Example { tokens, targets });
            }
            None => self.data.skipped += 1,
        }
    }
}

fn message((index, entry): (usize, &Value)) -> Result<Message, String> {
    let number = index + 1;
    let text = |key: &str| {
        entry[key].as_str().map(String::from).ok_or_else(|| format!("message {number} has no {key:?} that is text"))
    };
    if entry.get("tool_calls").is_some_and(|calls| !calls.is_null()) {
        return Err(format!("message {number} has \"tool_calls\", which are not supported"));
    }
    // In OpenAI's format, a weight of 0 keeps a reply out of the loss.
    if entry.get("weight").is_some_and(|weight| !weight.is_null() && weight.as_f64() != Some(1.0)) {
        return Err(format!("message {number} has a \"weight\" other than 1, which is not supported"));
    }
    let role = text("role")?;
    if !["system", "developer", "user", ASSISTANT, "tool"].contains(&&*role) {
        return Err(format!(
            "message {number} has the role {role:?}, not \"system\", \"user\", \"assistant\" or \"tool\""
        ));
    }
    Ok(Message { role, content: text("content")? })
}
