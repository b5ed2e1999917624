//! Describing a tokenizer in a file's notes.

use std::collections::HashMap;

use gannet_core::{Error, ErrorKind, Result};
use gannet_io::GgufNote;
use serde_json::Value;

use super::*;
use crate::errors::PENDING_OP;
use crate::gguf::Notes;
use crate::tokenizer::is_byte;
use crate::{LanguageModel, Tokenizer};

/// The score of a piece that no merge makes.
const LOWEST_SCORE: f32 = -1e9;

fn refusal(what: &str) -> Error {
    Error::new(
        ErrorKind::Unsupported,
        PENDING_OP,
        format!("a GGUF file cannot describe the {what} of the model's tokenizer"),
    )
}

fn text(text: impl Into<String>) -> GgufNote {
    GgufNote::Text(text.into())
}

/// The steps of a `stage`, which is none, one, or a sequence with them under `list`.
fn steps<'a>(stage: &'a Value, list: &str) -> &'a [Value] {
    match &stage[list] {
        Value::Array(steps) => steps,
        _ if stage.is_null() => &[],
        _ => std::slice::from_ref(stage),
    }
}

pub(in crate::gguf) fn describe(notes: &mut Notes, model: &LanguageModel) -> Result<()> {
    let tokenizer = &model.tokenizer;
    let description = model.tokenizer.description()?;
    let bpe = &description["model"];
    let is_plain = |key: &str| bpe[key].as_str().is_none_or(str::is_empty);
    if bpe["type"] != "BPE" || !is_plain("continuing_subword_prefix") || !is_plain("end_of_word_suffix") {
        return Err(refusal("kind"));
    }
    let merges = bpe["merges"].as_array().into_iter().flatten();
    let merges: Vec<_> = merges.map(|merge| [0, 1].map(|side| merge[side].as_str().unwrap_or_default())).collect();
    let has_bytes = bpe["byte_fallback"] == true;
    let tokens = typed_tokens(tokenizer, &description, model.decoder.vocabulary_size(), has_bytes);
    let mut add = |name: &str, note: GgufNote| drop(notes.insert(name.into(), note));
    if has_bytes {
        if !steps(&description["normalizer"], "normalizers")
            .iter()
            .all(|step| ["Prepend", "Replace"].contains(&step["type"].as_str().unwrap_or("")))
        {
            return Err(refusal("normalizer"));
        }
        let mut ranks = HashMap::new();
        for (rank, merge) in merges.iter().enumerate() {
            ranks.entry(merge.concat()).or_insert(rank);
        }
        let score =
            |(token, _): &(String, i64)| GgufNote::F32(ranks.get(token).map_or(LOWEST_SCORE, |&rank| -(rank as f32)));
        let first = tokenizer.tokens("a", false)?.first().and_then(|&id| tokens.get(id as usize));
        add(MODEL, text("llama"));
        add(SCORES, GgufNote::List(tokens.iter().map(score).collect()));
        add(ADDS_SPACE, GgufNote::Bool(first.is_some_and(|(token, _)| token.starts_with('▁'))));
    } else {
        add(MODEL, text("gpt2"));
        add(SPLITTING, text(splitting(&description)?));
        add(MERGES, GgufNote::List(merges.iter().map(|merge| text(merge.join(" "))).collect()));
    }
    add(TYPES, GgufNote::List(tokens.iter().map(|&(_, kind)| GgufNote::I32(kind as i32)).collect()));
    add(TOKENS, GgufNote::List(tokens.into_iter().map(|(token, _)| text(token)).collect()));
    if let Some(template) = tokenizer.template_source() {
        add(TEMPLATE, text(template));
    }
    describe_roles(notes, model)
}

/// As many tokens as the model has logits for, each with its type.
fn typed_tokens(tokenizer: &Tokenizer, description: &Value, count: usize, has_bytes: bool) -> Vec<(String, i64)> {
    let added = description["added_tokens"].as_array().into_iter().flatten();
    let added: HashMap<_, _> = added.map(|token| (token["id"].as_u64(), token["special"] == true)).collect();
    let typed = |id: u32| {
        let Some(name) = tokenizer.name_of(id) else { return (format!("[PAD{id}]"), UNUSED) };
        let kind = match added.get(&Some(id.into())) {
            _ if has_bytes && description["model"]["unk_token"] == name => UNKNOWN,
            _ if has_bytes && is_byte(&name) => BYTE,
            Some(true) => CONTROL,
            Some(false) => USER_DEFINED,
            None => NORMAL,
        };
        // These are looked for in the text as it is.
        (if has_bytes && kind == USER_DEFINED { name.replace('▁', " ") } else { name }, kind)
    };
    (0..count as u32).map(typed).collect()
}

/// The name for how a byte-level tokenizer cuts a text into words.
fn splitting(description: &Value) -> Result<&'static str> {
    // llama.cpp never composes characters, and its own converter drops that step too.
    if steps(&description["normalizer"], "normalizers").iter().any(|step| step["type"] != "NFC") {
        return Err(refusal("normalizer"));
    }
    let mut patterns = Vec::new();
    let mut has_bytes = false;
    for step in steps(&description["pre_tokenizer"], "pretokenizers") {
        match step["type"].as_str() {
            Some("Digits") if step["individual_digits"] == true => patterns.push(DIGIT),
            Some("Split") if step["behavior"] == "Isolated" => {
                patterns.push(step["pattern"]["Regex"].as_str().unwrap_or_default())
            }
            Some("ByteLevel") if step["add_prefix_space"] == false => {
                has_bytes = true;
                if step["use_regex"] == true {
                    patterns.push(GPT2_WORDS);
                }
            }
            _ => return Err(refusal("pre-tokenizer")),
        }
    }
    let takes_words = description["model"]["ignore_merges"] == true;
    let known = SPLITTINGS.iter().filter(|known| has_bytes && known.patterns == patterns);
    known
        .max_by_key(|known| known.is_like_llama3 == takes_words)
        .map(|known| known.names[0])
        .ok_or_else(|| refusal("pre-tokenizer"))
}

fn describe_roles(notes: &mut Notes, model: &LanguageModel) -> Result<()> {
    let tokenizer = &model.tokenizer;
    let settings = &model.settings;
    let mut roles: HashMap<_, _> =
        ROLES.iter().filter_map(|[role, key]| Some((*role, tokenizer.token_for(key)?))).collect();
    let bare = tokenizer.tokens("a", false)?;
    let whole = tokenizer.tokens("a", true)?;
    let start = tokenizer.start_of_texts()?;
    let starts = start.is_some();
    let ends = whole.last() != bare.last();
    if whole.len() != bare.len() + usize::from(starts) + usize::from(ends) {
        return Err(refusal("post-processor"));
    }
    if let Some(token) = start.or(roles.get("bos").copied()).or(settings.start) {
        roles.insert("bos", token);
    }
    if ends && let Some(&token) = whole.last() {
        roles.insert("eos", token);
    }
    let others: Vec<_> = settings.ends.iter().filter(|token| roles.get("eos") != Some(token)).collect();
    let free: Vec<_> = ENDS.into_iter().filter(|role| !roles.contains_key(role)).collect();
    if others.len() > free.len() {
        return Err(refusal("tokens that end a text"));
    }
    roles.extend(free.into_iter().zip(others.into_iter().copied()));
    let in_model = roles.into_iter().filter(|&(_, token)| (token as usize) < model.decoder.vocabulary_size());
    notes.extend(in_model.map(|(role, token)| (key_of(role), GgufNote::U32(token))));
    notes.extend([(ADDS_START.into(), GgufNote::Bool(starts)), (ADDS_END.into(), GgufNote::Bool(ends))]);
    Ok(())
}
