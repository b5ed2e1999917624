//! Speech to text.

use gannet_core::{Dtype, Result, Tensor, Var};
use serde_json::json;

use super::session::{OP, Session};
use super::timestamps::Timestamps;
use super::{Whisper, features, load};
use crate::errors::blame;
use crate::generate::Settings;
use crate::hub::Files;
use crate::nn::Module;
use crate::weights::are_equal;
use crate::{Audio, Source, Tokenizer};

/// A [`Whisper`] with all that it takes to transcribe recordings of any length, greedily.
#[derive(Debug, Module)]
#[non_exhaustive]
pub struct Transcriber {
    /// The network. Its matrices are kept in `f16` if that holds them exactly, as it does OpenAI's; to train it, load a
    /// [`Whisper`] or convert this one to `f32`.
    #[module(rename = "")]
    pub whisper: Whisper,
    /// The tokenizer.
    #[module(skip)]
    pub tokenizer: Tokenizer,
    #[module(skip)]
    pub(super) settings: Settings,
    #[module(skip)]
    pub(super) timestamps: Timestamps,
    bands: usize,
}

/// How a recording is transcribed.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct TranscriptionOptions {
    /// The code of the language that is spoken, such as `de`. By default it is told from the first 30 s.
    pub language: Option<String>,
    /// Whether to write English, whatever is spoken.
    pub translate: bool,
    /// Whether even a short recording is cut into segments with times, as one of over 30 s is.
    pub timestamps: bool,
}

impl TranscriptionOptions {
    /// Sets the language.
    #[must_use]
    pub fn language(self, code: impl Into<String>) -> Self {
        Self { language: Some(code.into()), ..self }
    }

    setters!(translate: bool, timestamps: bool);
}

/// What is said in a recording.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Transcript {
    /// All of it.
    pub text: String,
    /// Its parts.
    pub segments: Vec<Segment>,
    /// The code of its language.
    pub language: String,
}

/// A part of a [`Transcript`].
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Segment {
    /// Where it starts, in seconds.
    pub start: f64,
    /// Where it ends.
    pub end: f64,
    /// What is said, with any space that parts it from the segment before.
    pub text: String,
}

impl Transcriber {
    /// Loads a model.
    pub fn load(source: impl Into<Source>) -> Result<Self> {
        source.into().read("Transcriber::load", Self::read)
    }

    fn read(files: &Files) -> Result<Self> {
        let bands = load::configuration(files)?.size("num_mel_bins", Some(80))?;
        features::check(&files.config_or_empty("preprocessor_config.json")?, bands)?;
        let settings = Settings::read(files)?;
        let config = &settings.config;
        config.refuse_other_than(&json!({
            "do_sample": false, "condition_on_prev_tokens": false, "no_speech_threshold": null, "stop_strings": null,
            "logprob_threshold": null, "compression_ratio_threshold": null,
        }))?;
        let token = |key: &str| config.token(key)?.ok_or_else(|| config.error(&format!("{key} is missing")));
        let timestamps = Timestamps {
            first: token("no_timestamps_token_id")?.saturating_add(1),
            end: token("eos_token_id")?,
            latest_start: config.count("max_initial_timestamp_index")?,
        };
        let tokenizer = Tokenizer::read(files)?;
        let whisper = load::read(files)?;
        // Decoding a token takes as long as reading the decoder's weights.
        halve_exact_matrices(&whisper.decoder.parameters())?;
        crate::pages::pack_into_huge_pages(whisper.decoder.parameters())?;
        gannet_core::release_memory();
        Ok(Self { whisper, tokenizer, settings, timestamps, bands })
    }

    /// The log-mel spectrogram of `audio`, `[bands, frames]`, with 100 frames in a second. Silence fills it up to 30 s.
    pub fn features(&self, audio: &Audio) -> Result<Tensor> {
        features::log_mel(audio, self.bands, self.whisper.frames())
    }

    /// What is said in `audio`.
    pub fn transcribe(&self, audio: &Audio, options: &TranscriptionOptions) -> Result<Transcript> {
        self.stream(audio, options, |_| Ok(()))
    }

    /// [`Self::transcribe`], which hands `show` each segment as it comes. An error from that ends it.
    pub fn stream<E: From<gannet_core::Error>>(
        &self,
        audio: &Audio,
        options: &TranscriptionOptions,
        mut show: impl FnMut(&Segment) -> Result<(), E>,
    ) -> Result<Transcript, E> {
        let mut session = Session::new(self, audio, options)?;
        let mut segments = Vec::new();
        while let Some(new) = session.next_window().map_err(|error| blame(OP, error))? {
            new.iter().try_for_each(&mut show)?;
            segments.extend(new);
        }
        let text = segments.iter().map(|segment| &*segment.text).collect::<String>().trim().to_owned();
        Ok(Transcript { text, segments, language: session.language })
    }
}

/// Stores in `f16` each `f32` matrix that loses nothing by it.
fn halve_exact_matrices(parameters: &[Var]) -> Result<()> {
    for var in parameters {
        let weight = var.get().detach();
        if weight.rank() == 2 && weight.dtype() == Dtype::F32 {
            let halves = weight.cast(Dtype::F16)?;
            if are_equal(&halves.cast(Dtype::F32)?, &weight)? {
                var.replace(&halves)?;
            }
        }
    }
    Ok(())
}
