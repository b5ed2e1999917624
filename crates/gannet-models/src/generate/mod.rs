//! Generating text.

mod batch;
mod chat;
mod options;
mod perplexity;
mod settings;
mod text;

use std::path::Path;

use gannet_core::{Dtype, Result};

pub use self::batch::Batch;
pub use self::chat::Chat;
pub use self::options::{Completion, GenerationOptions, Piece, Prompt, Stop};
pub(crate) use self::settings::Settings;
use crate::decoder::with_base;
use crate::errors::{blame, expect_absent, write_json};
use crate::hub::Files;
use crate::nn::Module;
use crate::tokenizer::TOKENIZER;
use crate::{Decoder, Source, Tokenizer};

/// A language model with its tokenizer and its settings for generation. Threads can share it.
#[derive(Debug, Module)]
#[non_exhaustive]
pub struct LanguageModel {
    /// The network.
    #[module(rename = "")]
    pub decoder: Decoder,
    /// The tokenizer.
    #[module(skip)]
    pub tokenizer: Tokenizer,
    /// The half float in which to take products and keep the cache, as under `mixed_precision`; none at first. For
    /// `BF16` weights it speeds up prompts where the processor has that arithmetic, and it changes the logits as it
    /// does in other libraries.
    pub precision: Option<Dtype>,
    #[module(skip)]
    pub(crate) settings: Settings,
}

impl LanguageModel {
    /// Loads what [`Decoder::load`] does, with the rest of the model's files.
    pub fn load(source: impl Into<Source>) -> Result<Self> {
        with_base("LanguageModel::load", &source.into(), Self::read)
    }

    fn read(base: &Files, adapters: Option<&Files>) -> Result<Self> {
        // What is wrong with the small files shows before the weights are downloaded.
        Decoder::configuration(base)?;
        let settings = Settings::read(base)?;
        settings.config.refuse_other_than(&serde_json::json!({"forced_decoder_ids": null}))?;
        let tokenizer = match adapters {
            Some(own) if own.find(TOKENIZER)?.is_some() => Tokenizer::read(own)?,
            _ => Tokenizer::read(base)?,
        };
        tokenizer.expect_streamable()?;
        Ok(Self { decoder: Decoder::read(base, adapters)?, tokenizer, precision: None, settings })
    }

    /// [`Decoder::save`] with the tokenizer and the settings, so that transformers and [`Self::load`] need nothing else.
    ///
    /// It is an error if `folder` holds another model's file that would be loaded with this one, such as a chat template.
    pub fn save(&self, folder: impl AsRef<Path>) -> Result<()> {
        self.write(folder.as_ref()).map_err(|error| blame("LanguageModel::save", error))
    }

    fn write(&self, folder: &Path) -> Result<()> {
        let config = &self.settings.config;
        // Otherwise the settings are a part of `config.json`.
        let has_settings_file = config.path().ends_with(settings::FILE);
        if !has_settings_file {
            expect_absent(folder, &[settings::FILE])?;
        }
        expect_absent(folder, &self.tokenizer.absent_files())?;

        self.decoder.write(folder)?;
        self.tokenizer.copy_files(folder)?;
        if has_settings_file {
            write_json(&folder.join(settings::FILE), config.object())?;
        }
        Ok(())
    }

    /// What follows `prompt`.
    pub fn generate<'p>(&self, prompt: impl Into<Prompt<'p>>, options: &GenerationOptions) -> Result<Completion> {
        Ok(self.generate_all([prompt], options)?.remove(0))
    }

    /// [`Self::generate`] for each of `prompts`, up to 32 of them at once.
    pub fn generate_all<'p>(
        &self,
        prompts: impl IntoIterator<Item = impl Into<Prompt<'p>>>,
        options: &GenerationOptions,
    ) -> Result<Vec<Completion>> {
        let mut batch = self.batch(batch::MAX_ROWS)?;
        let mut completions = Vec::new();
        for prompt in prompts {
            batch.add(prompt, options)?;
            completions.push(Completion::empty());
        }
        for piece in batch {
            let piece = piece?;
            completions[piece.id].add(piece);
        }
        Ok(completions)
    }

    /// What follows `prompt`, a piece at a time.
    pub fn stream<'p>(&self, prompt: impl Into<Prompt<'p>>, options: &GenerationOptions) -> Result<Batch<'_>> {
        let mut batch = self.batch(1)?;
        batch.add(prompt, options)?;
        Ok(batch)
    }

    /// An empty batch that generates up to `rows` texts at once. Its cache has as much room for each as the longest needs.
    pub fn batch(&self, rows: usize) -> Result<Batch<'_>> {
        Batch::new(self, rows)
    }

    /// A new conversation.
    pub fn chat(&self, options: GenerationOptions) -> Result<Chat<'_>> {
        Chat::new(self, options)
    }
}
