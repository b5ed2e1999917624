//! Making the tokenizer that a file describes.

use std::fmt::Display;

use gannet_core::{Error, Result};
use gannet_io::GgufNote;
use serde_json::{Value, from_value, json};
use tokenizers::models::bpe::{BPE, Merges, Vocab};
use tokenizers::{AddedToken, DecoderWrapper, NormalizerWrapper, PostProcessorWrapper, PreTokenizerWrapper, Tokenizer};

use super::*;
use crate::config::Config;
use crate::gguf::GgufModel;
use crate::tokenizer::piece_decoder;

/// Many files name only one of the tokens that end a reply, so these end one wherever they are not plain text.
const COMMON_ENDS: [&str; 7] =
    ["<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<end_of_turn>", "<|endoftext|>", "<|end_of_text|>"];
/// Each way to cut a piece in two is tried, so its bytes are bounded.
const MAX_PIECE_BYTES: usize = 128;

impl GgufModel {
    fn damaged(&self, cause: impl Display) -> Error {
        self.notes.error(&format!("its tokenizer is damaged: {cause}"))
    }

    /// The items of the list `name`, if there is one.
    fn list<'a, T>(&'a self, name: &str, read: impl Fn(&'a GgufNote) -> Option<T>) -> Result<Option<Vec<T>>> {
        let items = |note: &'a GgufNote| {
            if let GgufNote::List(items) = note { items.iter().map(&read).collect() } else { None }
        };
        self.outline
            .notes
            .get(name)
            .map(|note| items(note).ok_or_else(|| self.damaged(format_args!("{name} has the wrong type"))))
            .transpose()
    }

    fn texts(&self, name: &str) -> Result<Vec<&str>> {
        let texts = self.list(name, |note| if let GgufNote::Text(text) = note { Some(text.as_str()) } else { None })?;
        texts.ok_or_else(|| self.notes.error(&format!("{name} is missing")))
    }

    /// Each token with its type.
    fn tokens(&self) -> Result<Vec<(&str, i64)>> {
        let tokens = self.texts(TOKENS)?;
        let types = self.list(TYPES, GgufNote::as_integer)?.unwrap_or_else(|| vec![NORMAL; tokens.len()]);
        self.notes.require(types.len() == tokens.len(), &format!("{TYPES} does not list each token"))?;
        Ok(tokens.into_iter().zip(types).collect())
    }

    /// The token that has this `role`.
    pub(in crate::gguf) fn special_token(&self, role: &str) -> Result<Option<u32>> {
        // SentencePiece has these unless it is told otherwise.
        let default = match (self.notes.text(MODEL)?, role) {
            (Some("llama"), "unknown") => Some(0),
            (Some("llama"), "bos") => Some(1),
            (Some("llama"), "eos") => Some(2),
            _ => None,
        };
        // Some files write the largest number for none.
        Ok(self.notes.token(&key_of(role))?.or(default).filter(|&token| token != u32::MAX))
    }

    /// The tokens that end a text.
    pub(in crate::gguf) fn end_tokens(&self) -> Result<Vec<u32>> {
        let mut ends =
            ENDS.iter().filter_map(|role| self.special_token(role).transpose()).collect::<Result<Vec<_>>>()?;
        if !self.outline.notes.contains_key(TOKENS) {
            return Ok(ends);
        }
        for (id, (token, kind)) in (0..).zip(self.tokens()?) {
            if kind != NORMAL && COMMON_ENDS.contains(&token) && !ends.contains(&id) {
                ends.push(id);
            }
        }
        Ok(ends)
    }

    /// The tokenizer, and what transformers would have in `tokenizer_config.json`.
    pub fn tokenizer(&self) -> Result<(Tokenizer, Config)> {
        let tokens = self.tokens()?;
        let mut vocabulary = Vocab::default();
        for (id, &(token, _)) in (0..).zip(&tokens) {
            let is_new = vocabulary.insert(token.into(), id).is_none();
            self.notes.require(is_new, "its tokenizer has one token twice")?;
        }
        let named = |role: &str| {
            let name = |id: u32| tokens.get(id as usize).map(|token| (token.0, id));
            let absent = || self.damaged(format_args!("{} is none of its {} tokens", key_of(role), tokens.len()));
            self.special_token(role)?.map(|id| name(id).ok_or_else(absent)).transpose()
        };
        let (mut tokenizer, usually_starts) = match self.notes.choice(MODEL, None, &["gpt2", "llama"])? {
            "gpt2" => self.byte_pairs(vocabulary)?,
            _ => (self.pieces(vocabulary, &tokens, named("unknown")?.map(|token| token.0))?, true),
        };

        let ends = self.end_tokens()?;
        let added = |(id, &(token, kind)): (u32, &(&str, i64))| {
            let is_special = [CONTROL, UNKNOWN].contains(&kind) || ends.contains(&id);
            (is_special || kind == USER_DEFINED).then(|| AddedToken::from(token, is_special).normalized(false))
        };
        tokenizer.add_tokens((0..).zip(&tokens).filter_map(added)).map_err(|cause| self.damaged(cause))?;
        let start = if self.notes.flag(ADDS_START, usually_starts)? { named("bos")? } else { None };
        let end = if self.notes.flag(ADDS_END, false)? { named("eos")? } else { None };
        tokenizer.with_post_processor(Some(
            from_value::<PostProcessorWrapper>(frame(start, end)).map_err(|cause| self.damaged(cause))?,
        ));

        let mut config =
            json!({"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": self.notes.text(TEMPLATE)?});
        for [role, key] in ROLES {
            if let Some((name, _)) = named(role)? {
                config[key] = name.into();
            }
        }
        Ok((tokenizer, self.notes.nested(&config)))
    }

    /// A byte-level tokenizer, and whether its texts usually start with a token.
    fn byte_pairs(&self, vocabulary: Vocab) -> Result<(Tokenizer, bool)> {
        let names: Vec<_> = SPLITTINGS.iter().flat_map(|splitting| splitting.names).copied().collect();
        let name = self.notes.choice(SPLITTING, None, &names)?;
        let splitting = SPLITTINGS.iter().find(|splitting| splitting.names.contains(&name)).expect("it is known");
        let pair = |merge: &str| {
            let (left, right) =
                merge.split_once(' ').ok_or_else(|| self.damaged(format_args!("{merge:.50} is no merge")))?;
            self.notes
                .require(vocabulary.contains_key(&[left, right].concat()), "a merge of its tokenizer gives no token")?;
            Ok((left.to_owned(), right.to_owned()))
        };
        let merges = self.texts(MERGES)?.into_iter().map(pair).collect::<Result<Merges>>()?;
        let model = BPE::builder().vocab_and_merges(vocabulary, merges).ignore_merges(splitting.is_like_llama3).build();
        let mut tokenizer = Tokenizer::new(model.map_err(|cause| self.damaged(cause))?);

        let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false});
        let split =
            |pattern| json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false});
        let steps: Vec<_> = splitting.patterns.iter().map(split).chain([bytes.clone()]).collect();
        let steps = from_value::<PreTokenizerWrapper>(json!({"type": "Sequence", "pretokenizers": steps}));
        tokenizer.with_pre_tokenizer(Some(steps.map_err(|cause| self.damaged(cause))?));
        tokenizer.with_decoder(Some(from_value::<DecoderWrapper>(bytes).map_err(|cause| self.damaged(cause))?));
        Ok((tokenizer, splitting.is_like_llama3))
    }

    /// SentencePiece joins the two neighbours that make the piece with the best score, which merges can do too.
    fn pieces(&self, vocabulary: Vocab, tokens: &[(&str, i64)], unknown: Option<&str>) -> Result<Tokenizer> {
        let scores = self.list(SCORES, |note| if let GgufNote::F32(score) = note { Some(*score) } else { None })?;
        let scores = scores.filter(|scores| scores.len() == tokens.len());
        let scores = scores.ok_or_else(|| self.damaged(format_args!("{SCORES} does not list each token")))?;
        let mut pairs = Vec::new();
        for (&(piece, _), score) in tokens.iter().zip(scores).filter(|((_, kind), _)| *kind == NORMAL) {
            self.notes.require(piece.len() <= MAX_PIECE_BYTES, "a piece of its tokenizer has over 128 bytes")?;
            let halves = piece.char_indices().skip(1).map(|(at, _)| piece.split_at(at));
            let known =
                halves.filter(|(left, right)| vocabulary.contains_key(*left) && vocabulary.contains_key(*right));
            pairs.extend(known.map(|halves| (score, halves)));
        }
        // Of equal scores it takes the leftmost. In a run of spaces, that is the one that has grown already.
        pairs.sort_by(|(a, first), (b, second)| b.total_cmp(a).then(second.0.len().cmp(&first.0.len())));
        let merges = pairs.into_iter().map(|(_, (left, right))| (left.to_owned(), right.to_owned())).collect();
        let mut model = BPE::builder().vocab_and_merges(vocabulary, merges).byte_fallback(true).fuse_unk(true);
        if let Some(unknown) = unknown {
            model = model.unk_token(unknown.into());
        }
        let mut tokenizer = Tokenizer::new(model.build().map_err(|cause| self.damaged(cause))?);

        let adds_space = self.notes.flag(ADDS_SPACE, true)?;
        let mut steps = vec![json!({"type": "Replace", "pattern": {"String": " "}, "content": "▁"})];
        if adds_space {
            steps.push(json!({"type": "Prepend", "prepend": "▁"}));
        }
        let steps = from_value::<NormalizerWrapper>(json!({"type": "Sequence", "normalizers": steps}));
        tokenizer
            .with_normalizer(Some(steps.map_err(|cause| self.damaged(cause))?))
            .map_err(|cause| self.damaged(cause))?;
        tokenizer.with_decoder(Some(
            from_value::<DecoderWrapper>(piece_decoder(adds_space)).map_err(|cause| self.damaged(cause))?,
        ));
        Ok(tokenizer)
    }
}

/// The step that puts these tokens around each text.
fn frame(start: Option<(&str, u32)>, end: Option<(&str, u32)>) -> Value {
    let around = |text: &str| {
        let special =
            |token: Option<(&str, u32)>| token.map(|(name, _)| json!({"SpecialToken": {"id": name, "type_id": 0}}));
        [special(start), Some(json!({"Sequence": {"id": text, "type_id": 0}})), special(end)].into_iter().flatten()
    };
    let tokens =
        start.into_iter().chain(end).map(|(name, id)| (name, json!({"id": name, "ids": [id], "tokens": [name]})));
    json!({
        "type": "TemplateProcessing", "single": around("A").collect::<Value>(),
        "pair": around("A").chain(around("B")).collect::<Value>(),
        "special_tokens": Value::Object(tokens.map(|(name, token)| (name.to_owned(), token)).collect()),
    })
}
