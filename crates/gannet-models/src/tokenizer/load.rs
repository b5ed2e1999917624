//! Reading a tokenizer: `tokenizer.json`, and what transformers adds to it from the files beside it.

use std::collections::BTreeMap;
use std::fmt::Display;

use gannet_core::{ErrorKind, Result};
use serde_json::{Value, from_value, json, to_value};
use tokenizers::{AddedToken, DecoderWrapper, NormalizerWrapper, PreTokenizerWrapper, Tokenizer};

use super::{ADDED_TOKENS, SPECIAL_TOKENS, TOKENIZER, WORD_PIECES};
use crate::config::{Config, read_text};
use crate::errors::fault;
use crate::hub::{CONFIG, Files};

/// The classes that take `tokenizer.json` as it is. The others overrule parts of it by their settings.
const PLAIN_CLASSES: [&str; 2] = ["PreTrainedTokenizer", "TokenizersBackend"];

/// Each such setting, with the type of the step that it changes and the field there.
const STEP_SETTINGS: [[&str; 3]; 4] = [
    ["add_prefix_space", "ByteLevel", "add_prefix_space"],
    ["do_lower_case", "BertNormalizer", "lowercase"],
    ["strip_accents", "BertNormalizer", "strip_accents"],
    ["tokenize_chinese_chars", "BertNormalizer", "handle_chinese_chars"],
];

/// The model's tokenizer, which neither pads nor cuts texts. `config` is its `tokenizer_config.json`.
pub(super) fn read(files: &Files, config: &Config) -> Result<Tokenizer> {
    config.refuse_other_than(&json!({"fix_mistral_regex": false}))?;
    let class = class(config, &files.config_or_empty(CONFIG)?)?;
    let (path, description) = match files.find(TOKENIZER)? {
        Some(path) => (path.clone(), read_text(&path)?),
        None if class.ends_with("BertTokenizer") => {
            let path = files.find(WORD_PIECES)?.ok_or_else(|| files.lack(TOKENIZER))?;
            (path.clone(), word_pieces(&read_text(&path)?, config).to_string())
        }
        None => return Err(files.lack(TOKENIZER)),
    };
    let malformed = |cause| fault(ErrorKind::Format, &path, cause);
    let mut tokenizer: Tokenizer = description.parse().map_err(malformed)?;
    tokenizer.with_padding(None).with_truncation(None).map_err(malformed)?;
    apply_class(&mut tokenizer, config, &class)?;
    add_tokens(&mut tokenizer, config, files)?;
    tokenizer.set_encode_special_tokens(config.flag("split_special_tokens", false)?);
    Ok(tokenizer)
}

/// The error for a change to the tokenizer that `config` asks for and that fails.
fn unfit<E: Display>(config: &Config) -> impl Fn(E) -> gannet_core::Error {
    move |cause| config.error(&format!("it does not fit {TOKENIZER}: {cause}"))
}

/// The `tokenizer.json` of a BERT that has only its list of word pieces, one on each line.
fn word_pieces(list: &str, config: &Config) -> Value {
    let vocabulary: Value = list.lines().map(str::trim_end).zip(0..).collect();
    let named = |role: &str| {
        let given = config.value(&format!("{role}_token")).and_then(token_name);
        let name = given.map_or_else(|| format!("[{}]", role.to_uppercase()), String::from);
        let id = vocabulary[&name].clone();
        (name, id)
    };
    let special = ["pad", "unk", "cls", "sep", "mask"].map(named).into_iter().filter(|(_, id)| !id.is_null());
    let added = |(name, id)| {
        json!({
            "id": id, "content": name, "special": true,
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
        })
    };
    json!({
        "added_tokens": special.map(added).collect::<Value>(),
        "normalizer": {"type": "BertNormalizer", "clean_text": true, "handle_chinese_chars": true, "lowercase": true},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", "sep": named("sep"), "cls": named("cls")},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": true},
        "model": {
            "type": "WordPiece", "unk_token": named("unk").0, "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100, "vocab": vocabulary,
        },
    })
}

/// The text of a token that a configuration gives as text or as an object.
pub(super) fn token_name(entry: &Value) -> Option<&str> {
    entry.as_str().or_else(|| entry.get("content")?.as_str())
}

/// The tokenizer's class in transformers, which the `model` can decide.
fn class(config: &Config, model: &Config) -> Result<String> {
    let declared = config.text("tokenizer_class")?.or(model.text("tokenizer_class")?);
    Ok(String::from(match (model.text("model_type")?, declared) {
        (Some("mistral"), _) => PLAIN_CLASSES[0],
        (Some("qwen2"), _) => "Qwen2Tokenizer",
        (_, Some(declared)) => declared.trim_end_matches("Fast"),
        (Some("gpt2" | "roberta"), None) => "GPT2Tokenizer",
        (Some("bert" | "distilbert"), None) => "BertTokenizer",
        (_, None) => PLAIN_CLASSES[0],
    }))
}

/// Applies the settings in `config` that the tokenizer's `class` reads.
fn apply_class(tokenizer: &mut Tokenizer, config: &Config, class: &str) -> Result<()> {
    if PLAIN_CLASSES.contains(&class) {
        return Ok(());
    }
    let mut normalizer = to_value(tokenizer.get_normalizer()).map_err(unfit(config))?;
    let mut pre_tokenizer = to_value(tokenizer.get_pre_tokenizer()).map_err(unfit(config))?;
    if class == "LlamaTokenizer" {
        // Some byte-level tokenizers are given this class by mistake, and transformers takes those as they are.
        if !steps(&mut pre_tokenizer).iter().any(|step| step["type"] == "ByteLevel") {
            mark_spaces_as_llama(tokenizer, config)?;
        }
        return Ok(());
    }
    for [setting, kind, field] in STEP_SETTINGS {
        let Some(value) = config.optional_flag(setting)? else { continue };
        for step in steps(&mut normalizer).iter_mut().chain(steps(&mut pre_tokenizer)) {
            if step["type"] == kind {
                step[field] = value.into();
            }
        }
    }
    tokenizer
        .with_normalizer(from_value::<Option<NormalizerWrapper>>(normalizer).map_err(unfit(config))?)
        .map_err(unfit(config))?;
    tokenizer.with_pre_tokenizer(from_value::<Option<PreTokenizerWrapper>>(pre_tokenizer).map_err(unfit(config))?);
    Ok(())
}

/// The steps of a normalizer or a pre-tokenizer, which is one step or a sequence.
fn steps(stage: &mut Value) -> &mut [Value] {
    match ["normalizers", "pretokenizers"].into_iter().find(|&list| stage[list].is_array()) {
        Some(list) => stage[list].as_array_mut().expect("it was found to be one"),
        None => std::slice::from_mut(stage),
    }
}

/// Llama's class decides where a text gets a leading space: nowhere, at its start, or after special tokens too.
fn mark_spaces_as_llama(tokenizer: &mut Tokenizer, config: &Config) -> Result<()> {
    let adds_space = config.flag("add_prefix_space", true)?;
    let scheme = match (adds_space, config.flag("legacy", false)?) {
        (false, _) => "never",
        (true, false) => "first",
        (true, true) => "always",
    };
    let marker = json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": false});
    tokenizer.with_normalizer(None::<NormalizerWrapper>).map_err(unfit(config))?;
    tokenizer.with_pre_tokenizer(Some(from_value::<PreTokenizerWrapper>(marker).map_err(unfit(config))?));
    tokenizer.with_decoder(Some(from_value::<DecoderWrapper>(piece_decoder(adds_space)).map_err(unfit(config))?));
    Ok(())
}

/// What turns SentencePiece's tokens back into text.
pub(crate) fn piece_decoder(adds_space: bool) -> Value {
    json!({"type": "Sequence", "decoders": [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": usize::from(adds_space), "stop": 0},
    ]})
}

/// Adds the tokens that the files list by number, and then those that they only name as special.
fn add_tokens(tokenizer: &mut Tokenizer, config: &Config, files: &Files) -> Result<()> {
    let mut special = special_tokens(config)?;
    let mut numbered = BTreeMap::new();
    let source = match config.part("added_tokens_decoder")? {
        Some(listed) => {
            for key in listed.keys() {
                let id: usize = key.parse().map_err(|_| listed.error(&format!("added token {key:?} has no number")))?;
                numbered.insert(id, added_token(&listed.nested(listed.value(key).unwrap_or(&Value::Null)), false)?);
            }
            listed
        }
        // Older releases of transformers wrote two more files instead.
        None => {
            special.extend(special_tokens(&files.config_or_empty(SPECIAL_TOKENS)?)?);
            let listed = files.config_or_empty(ADDED_TOKENS)?;
            for name in listed.keys().filter(|name| !is_added(tokenizer, name)) {
                let is_special = special.iter().any(|token| token.content == name);
                numbered.extend(listed.count(name)?.map(|id| (id, AddedToken::from(name, is_special))));
            }
            listed
        }
    };
    for token in numbered.values_mut() {
        token.special |=
            special.iter().any(|named| named.content == token.content) && !is_added(tokenizer, &token.content);
    }
    tokenizer.add_tokens(numbered.values().cloned()).map_err(unfit(config))?;
    for (id, AddedToken { content, .. }) in numbered {
        let fits = tokenizer.token_to_id(&content).is_some_and(|given| given as usize == id);
        source.require(fits, &format!("the added token {content:?} cannot have the number {id} beside {TOKENIZER}"))?;
    }
    special.retain(|token| !is_added(tokenizer, &token.content));
    tokenizer.add_tokens(special).map_err(unfit(config))?;
    Ok(())
}

fn is_added(tokenizer: &Tokenizer, name: &str) -> bool {
    tokenizer.get_added_vocabulary().get_vocab().contains_key(name)
}

/// The tokens that `config` names as `eos_token` and the like, or lists as further special ones.
fn special_tokens(config: &Config) -> Result<Vec<AddedToken>> {
    let mut entries: Vec<&Value> = Vec::new();
    for key in config.keys() {
        match config.value(key) {
            Some(one) if key.ends_with("_token") => entries.push(one),
            Some(Value::Array(several)) if key.ends_with("_special_tokens") => entries.extend(several),
            Some(Value::Object(several)) if key.ends_with("_special_tokens") => entries.extend(several.values()),
            _ => {}
        }
    }
    let mut tokens = Vec::new();
    for entry in entries {
        match entry {
            Value::String(name) => tokens.push(AddedToken::from(name, true)),
            Value::Object(_) => tokens.push(added_token(&config.nested(entry), true)?),
            // Such as the flag `add_bos_token`, which transformers reads only if there is no `tokenizer.json`.
            _ => {}
        }
    }
    Ok(tokens)
}

/// The token that `entry` describes, which is special if it says so or `is_named`.
fn added_token(entry: &Config, is_named: bool) -> Result<AddedToken> {
    let special = is_named || entry.flag("special", false)?;
    Ok(AddedToken {
        content: entry.text("content")?.ok_or_else(|| entry.error("an added token has no content"))?.into(),
        single_word: entry.flag("single_word", false)?,
        lstrip: entry.flag("lstrip", false)?,
        rstrip: entry.flag("rstrip", false)?,
        normalized: entry.flag("normalized", !special)?,
        special,
    })
}
