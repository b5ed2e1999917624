//! Between text and tokens.

mod conversation;
mod load;
mod stream;
mod template;
#[cfg(test)]
mod tests;

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use gannet_core::{Error, ErrorKind, Result, Tensor, ensure, error};
use tokenizers::utils::truncation::truncate_encodings;
use tokenizers::{Encoding, ModelWrapper, PostProcessor, TruncationParams};

pub(crate) use self::conversation::ASSISTANT;
pub use self::conversation::Message;
pub(crate) use self::load::piece_decoder;
pub(crate) use self::stream::{TextStream, is_byte};
use self::template::Template;
use crate::Source;
use crate::config::Config;
use crate::errors::{fault, write_file, write_json};
use crate::hub::Files;

pub(crate) const TOKENIZER: &str = "tokenizer.json";
const WORD_PIECES: &str = "vocab.txt";
const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
const SPECIAL_TOKENS: &str = "special_tokens_map.json";
const ADDED_TOKENS: &str = "added_tokens.json";
const CHAT_TEMPLATE: &str = "chat_template.jinja";
const OPTIONAL_FILES: [&str; 4] = [TOKENIZER_CONFIG, SPECIAL_TOKENS, ADDED_TOKENS, CHAT_TEMPLATE];

/// A model's tokenizer, with its chat template.
pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    config: Config,
    /// The names of the special tokens by their roles, such as `eos_token`.
    roles: Vec<(String, String)>,
    template: Option<Template>,
    /// A copy that takes control tokens as text.
    literal: OnceLock<tokenizers::Tokenizer>,
    /// The folder of its files, or its GGUF file.
    folder: PathBuf,
}

/// Texts as an [`Encoder`](crate::Encoder) takes them. Each tensor is `[batch, length]`.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Encoded {
    /// Padded at their ends.
    pub tokens: Tensor,
    /// `Bool`: false at the padding.
    pub attention_mask: Tensor,
    /// The token types, which tell the second text of a pair from the first.
    pub types: Tensor,
}

/// One text or pair of an [`Encoded`], before it is padded.
pub(crate) struct Row {
    pub tokens: Vec<u32>,
    types: Vec<u32>,
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tokenizer").field("folder", &self.folder).finish_non_exhaustive()
    }
}

/// An error of the `tokenizers` crate as one of `op`.
fn failed(op: &'static str) -> impl Fn(tokenizers::Error) -> Error {
    move |cause| error!(Format, op, "{cause}")
}

impl Tokenizer {
    /// Loads a model's tokenizer alone.
    pub fn load(source: impl Into<Source>) -> Result<Self> {
        source.into().read("Tokenizer::load", Self::read)
    }

    pub(crate) fn read(files: &Files) -> Result<Self> {
        if let Some(file) = files.gguf()? {
            let (inner, config) = file.tokenizer()?;
            return Self::new(inner, config, None, None, file.path.clone());
        }
        let config = files.config_or_empty(TOKENIZER_CONFIG)?;
        let inner = load::read(files, &config)?;
        Self::new(inner, config, files.optional_config(SPECIAL_TOKENS)?, files.find(CHAT_TEMPLATE)?, files.folder())
    }

    fn new(
        inner: tokenizers::Tokenizer,
        config: Config,
        special_tokens: Option<Config>,
        template: Option<PathBuf>,
        folder: PathBuf,
    ) -> Result<Self> {
        let mut roles = Vec::new();
        for source in [&config].into_iter().chain(&special_tokens) {
            let name = |key: &str| Some((key.to_owned(), load::token_name(source.value(key)?)?.to_owned()));
            roles.extend(source.keys().filter(|key| key.ends_with("_token")).filter_map(name));
        }
        let template = Template::read(template, &config)?;
        Ok(Self { inner, config, roles, template, literal: OnceLock::new(), folder })
    }

    /// The tokens of `text`, with those that the model puts around each text. The name of a special token in `text` becomes
    /// that token.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.tokens(text, true)
    }

    pub(crate) fn tokens(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>> {
        Ok(self.inner.encode_fast(text, add_special_tokens).map_err(failed("Tokenizer::encode"))?.get_ids().to_vec())
    }

    /// The text of `tokens`, without the special ones.
    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        if tokens.is_empty() {
            return Ok(String::new());
        }
        self.inner.decode(tokens, true).map_err(failed("Tokenizer::decode"))
    }

    /// The number of the token with this name, such as `[MASK]`.
    pub fn token(&self, name: &str) -> Option<u32> {
        self.inner.token_to_id(name)
    }

    pub(crate) fn name_of(&self, token: u32) -> Option<String> {
        self.inner.id_to_token(token)
    }

    /// The token that [`Self::encode`] puts before each text, if any.
    pub(crate) fn start_of_texts(&self) -> Result<Option<u32>> {
        let bare = self.tokens("a", false)?;
        Ok(self.encode("a")?.first().copied().filter(|first| bare.first() != Some(first)))
    }

    /// What its `tokenizer.json` would hold.
    pub(crate) fn description(&self) -> Result<serde_json::Value> {
        serde_json::to_value(&self.inner).map_err(|cause| fault(ErrorKind::Format, &self.folder, cause))
    }

    pub(crate) fn template_source(&self) -> Option<&str> {
        self.template.as_ref().map(|template| &*template.source)
    }

    /// The token that has a `role`, such as `eos_token`.
    pub(crate) fn token_for(&self, role: &str) -> Option<u32> {
        self.token(&self.roles.iter().find(|(known, _)| known == role)?.1)
    }

    /// The most tokens that its files allow a text, if they say.
    pub(crate) fn max_length(&self) -> Result<Option<usize>> {
        // Where there is no limit, transformers writes a number that no integer holds. The cast saturates.
        Ok(self.config.non_negative("model_max_length")?.map(|length| length as usize))
    }

    pub(crate) fn is_special(&self, token: u32) -> bool {
        self.inner.get_added_vocabulary().get_added_tokens_decoder().get(&token).is_some_and(|token| token.special)
    }

    /// `texts`, each cut to `max_tokens`, on the default device.
    pub fn encode_batch(&self, texts: &[impl AsRef<str>], max_tokens: usize) -> Result<Encoded> {
        let rows = texts.iter().map(|text| self.row(text.as_ref(), None, max_tokens));
        self.padded(&rows.collect::<Result<Vec<_>>>()?)
    }

    /// [`Self::encode_batch`] for pairs, such as a question and a passage. The longer of the two is cut first.
    pub fn encode_pairs(&self, pairs: &[[impl AsRef<str>; 2]], max_tokens: usize) -> Result<Encoded> {
        let rows = pairs.iter().map(|[first, second]| self.row(first.as_ref(), Some(second.as_ref()), max_tokens));
        self.padded(&rows.collect::<Result<Vec<_>>>()?)
    }

    pub(crate) fn row(&self, first: &str, second: Option<&str>, max_tokens: usize) -> Result<Row> {
        let op = "Tokenizer::encode_batch";
        let added = self.inner.get_post_processor().map_or(0, |processor| processor.added_tokens(second.is_some()));
        ensure!(max_tokens > added, Domain, op, "{max_tokens} tokens leave no room beside the {added} special ones");
        let encode = |text: &str, kind: u32| {
            let mut encoding = self.inner.encode_fast(text, false).map_err(failed(op))?;
            encoding.set_type_ids(vec![kind; encoding.len()]);
            Result::<Encoding>::Ok(encoding)
        };
        let limit = TruncationParams { max_length: max_tokens - added, ..TruncationParams::default() };
        let cut = truncate_encodings(encode(first, 0)?, second.map(|text| encode(text, 1)).transpose()?, &limit);
        let (mut first, mut second) = cut.map_err(failed(op))?;
        // What was cut off would be processed too, in every combination.
        first.take_overflowing();
        if let Some(second) = &mut second {
            second.take_overflowing();
        }
        let whole = self.inner.post_process(first, second, true).map_err(failed(op))?;
        Ok(Row { tokens: whole.get_ids().to_vec(), types: whole.get_type_ids().to_vec() })
    }

    pub(crate) fn padded(&self, rows: &[Row]) -> Result<Encoded> {
        let length = rows.iter().map(|row| row.tokens.len()).max().unwrap_or(0);
        let padding = self.token_for("pad_token").or(self.token("[PAD]")).or(self.token("<pad>")).unwrap_or(0);
        let mut tokens = Vec::new();
        let mut types = Vec::new();
        let mut attention_mask = Vec::new();
        for row in rows {
            for position in 0..length {
                tokens.push(i64::from(*row.tokens.get(position).unwrap_or(&padding)));
                types.push(i64::from(*row.types.get(position).unwrap_or(&0)));
                attention_mask.push(position < row.tokens.len());
            }
        }
        let shape = [rows.len(), length];
        Ok(Encoded {
            tokens: Tensor::from_vec(shape, tokens)?,
            attention_mask: Tensor::from_vec(shape, attention_mask)?,
            types: Tensor::from_vec(shape, types)?,
        })
    }

    /// Refuses to tidy the spaces of generated text, which transformers would do only afterwards.
    pub(crate) fn expect_streamable(&self) -> Result<()> {
        // transformers does not clean up after byte-pair encoding, unless it is told twice.
        let insists =
            self.config.flag("clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output", false)?;
        if insists || !matches!(self.inner.get_model(), ModelWrapper::BPE(_)) {
            self.config.refuse_other_than(&serde_json::json!({"clean_up_tokenization_spaces": false}))?;
        }
        Ok(())
    }

    fn is_from_gguf(&self) -> bool {
        self.config.path() == self.folder
    }

    /// The files that a tokenizer is read from, but that [`Self::copy_files`] does not write for this one.
    pub(crate) fn absent_files(&self) -> Vec<&'static str> {
        if self.is_from_gguf() {
            return vec![SPECIAL_TOKENS, ADDED_TOKENS, CHAT_TEMPLATE];
        }
        OPTIONAL_FILES.into_iter().filter(|name| !self.folder.join(name).is_file()).collect()
    }

    /// Copies its files into `folder`, or for one from a GGUF file makes them.
    pub(crate) fn copy_files(&self, folder: &Path) -> Result<()> {
        if self.is_from_gguf() {
            write_file(&folder.join(TOKENIZER), self.description()?.to_string().as_bytes())?;
            return write_json(&folder.join(TOKENIZER_CONFIG), self.config.object());
        }
        let others = OPTIONAL_FILES.into_iter().filter(|name| self.folder.join(name).is_file());
        for name in [TOKENIZER].into_iter().chain(others) {
            let path = self.folder.join(name);
            let content = std::fs::read(&path).map_err(|cause| fault(ErrorKind::Io, &path, cause))?;
            write_file(&folder.join(name), &content)?;
        }
        Ok(())
    }
}
