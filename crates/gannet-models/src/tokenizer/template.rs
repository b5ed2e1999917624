//! A model's chat template, run as transformers runs it.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::path::PathBuf;

use gannet_core::{ErrorKind, Result};
use minijinja::syntax::SyntaxConfig;
use minijinja::{AutoEscape, Environment, Error, ErrorKind::InvalidOperation, Value};

use super::Message;
use crate::config::{Config, read_text};
use crate::errors::fault;

/// The instructions that a template may take for each message. Real ones take a few hundred, and one without end must
/// not hang.
const FUEL_PER_MESSAGE: u64 = 100_000;

pub(super) struct Template {
    pub source: String,
    /// Further variables, such as `enable_thinking`.
    pub flags: BTreeMap<String, bool>,
    path: PathBuf,
}

impl Template {
    /// The one in its own `file`, or else the one in the tokenizer's `config`.
    pub fn read(file: Option<PathBuf>, config: &Config) -> Result<Option<Self>> {
        let new = |source: String, path| Self { source: without_generation_tags(source), flags: BTreeMap::new(), path };
        if let Some(path) = file {
            return Ok(Some(new(read_text(&path)?, path)));
        }
        let source = match config.value("chat_template") {
            Some(serde_json::Value::Array(named)) => {
                named.iter().find(|entry| entry["name"] == "default").and_then(|entry| entry["template"].as_str())
            }
            _ => config.text("chat_template")?,
        };
        Ok(source.map(|source| new(source.into(), config.path().into())))
    }

    /// The text of a conversation, which ends with the start of a reply if it is `open`.
    pub fn render(&self, messages: &[Message], open: bool, roles: &[(String, String)]) -> Result<String> {
        // The model would answer without having seen the question.
        if self.source.trim().is_empty() {
            return Err(fault(ErrorKind::Format, &self.path, "its chat template is empty"));
        }
        let as_map = |Message { role, content }: &Message| Value::from_pairs([("role", &**role), ("content", content)]);
        let mut variables: BTreeMap<_, _> =
            roles.iter().rev().map(|(role, name)| (&**role, Value::from(&**name))).collect();
        variables.extend([("tools", Value::from(())), ("documents", Value::from(()))]);
        variables.extend(self.flags.iter().map(|(name, &flag)| (&**name, Value::from(flag))));
        variables.insert("messages", messages.iter().map(as_map).collect::<Vec<_>>().into());
        variables.insert("add_generation_prompt", open.into());
        let text =
            environment(messages.len()).and_then(|jinja| jinja.render_str(&self.source, Value::from_pairs(variables)));
        text.map_err(|cause| fault(ErrorKind::Format, &self.path, format_args!("its chat template fails: {cause}")))
    }
}

/// These tags only mark the replies, for training.
fn without_generation_tags(mut source: String) -> String {
    for opening in ["{% ", "{%- ", "{%+ "] {
        source = source.replace(&format!("{opening}generation "), &format!("{opening}if true "));
        source = source.replace(&format!("{opening}endgeneration "), &format!("{opening}endif "));
    }
    source
}

fn environment(messages: usize) -> Result<Environment<'static>, Error> {
    let mut jinja = Environment::new();
    jinja.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    jinja.set_auto_escape_callback(|_| AutoEscape::None);
    jinja.set_fuel(Some(FUEL_PER_MESSAGE.saturating_mul(messages as u64 + 10)));
    jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    jinja.add_function("raise_exception", |cause: String| Err::<String, _>(Error::new(InvalidOperation, cause)));
    jinja.add_function("strftime_now", |format: String| {
        let mut text = String::new();
        let written = write!(text, "{}", chrono::Local::now().format(&format));
        written.map(|()| text).map_err(|_| Error::new(InvalidOperation, format!("{format:?} is no format of a date")))
    });
    // Messages hold only text.
    jinja.add_filter("tojson", |text: Value| match text.as_str() {
        Some(text) => Ok(serde_json::Value::from(text).to_string()),
        None => Err(Error::new(InvalidOperation, "tojson is supported only for text")),
    });
    Ok(jinja)
}
