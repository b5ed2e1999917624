//! Transcribing one recording, a window of 30 s at a time.

use gannet_core::autograd::no_grad;
use gannet_core::ops::PadMode;
use gannet_core::{Device, Dtype, Result, Tensor, ensure, error, with_default_device};
use gannet_graph::{Compiled, compile};

use super::features::HOP;
use super::{Segment, Transcriber, TranscriptionOptions, WhisperCache};
use crate::errors::blame;
use crate::nn::Sampler;
use crate::{Audio, GenerationOptions};

pub(super) const OP: &str = "Transcriber::transcribe";

/// Where a text has these tokens, after its start token.
const LANGUAGE_POSITION: usize = 1;
const TASK_POSITION: usize = 2;

fn seconds(frames: usize) -> f64 {
    (frames * HOP) as f64 / f64::from(Audio::RATE)
}

pub(super) struct Session<'a> {
    transcriber: &'a Transcriber,
    options: &'a TranscriptionOptions,
    features: Tensor,
    /// The frames that have sound, and the first that has not been transcribed.
    frames: usize,
    reached: usize,
    cache: WhisperCache,
    encode: Compiled<'a>,
    decode: Compiled<'a>,
    /// The tokens with which each window's text starts. They are known once the first has been encoded.
    prompt: Vec<u32>,
    pub language: String,
    has_timestamps: bool,
}

impl<'a> Session<'a> {
    pub fn new(transcriber: &'a Transcriber, audio: &Audio, options: &'a TranscriptionOptions) -> Result<Self> {
        let whisper = &transcriber.whisper;
        let features = transcriber.features(audio)?;
        let cache = whisper.cache(1)?;
        let encoder_cache = cache.clone();
        let decoder_cache = cache.clone();
        let is_long = features.shape()[1] > whisper.frames();
        let model_wants_timestamps =
            transcriber.settings.config.flag("return_timestamps", false).map_err(|error| blame(OP, error))?;
        Ok(Self {
            transcriber,
            options,
            frames: audio.samples().len().div_ceil(HOP).min(features.shape()[1]),
            features,
            reached: 0,
            cache,
            encode: compile(move |features| {
                no_grad(|| whisper.encode_cached(features[0], &encoder_cache)).map(|()| Vec::new())
            }),
            decode: compile(move |tokens| Ok(vec![no_grad(|| whisper.forward_cached(tokens[0], &decoder_cache))?])),
            prompt: Vec::new(),
            language: options.language.clone().unwrap_or("en".into()),
            has_timestamps: is_long || options.timestamps || model_wants_timestamps,
        })
    }

    fn device(&self) -> Device {
        self.transcriber.whisper.decoder.tokens.weight.get().device()
    }

    /// The segments of the next 30 s, if any sound is left.
    pub fn next_window(&mut self) -> Result<Option<Vec<Segment>>> {
        if self.reached >= self.frames {
            return Ok(None);
        }
        let Transcriber { whisper, tokenizer, timestamps, .. } = self.transcriber;
        let start = self.reached;
        let window = whisper.frames();
        let len = window.min(self.features.shape()[1] - start);
        let features =
            self.features.narrow(1, start, len)?.pad(&[[0, 0], [0, window - len]], PadMode::Constant(0.0))?;
        let features = features.to_contiguous()?.unsqueeze(0)?.cast(whisper.dtype())?.to(self.device())?;
        with_default_device(self.device(), || self.encode.call(&[&features]))?;
        if self.prompt.is_empty() {
            self.prompt = self.prompt()?;
        }
        let written = self.decode_window()?;
        let (spans, consumed) = timestamps.segments(&written, window.min(self.frames - start));
        // Without timestamps there is only one window, whatever the model has written.
        self.reached = if self.has_timestamps { start + consumed } else { self.frames };
        let mut segments = Vec::new();
        for span in spans {
            let words: Vec<_> = written[span.tokens].iter().copied().filter(|&token| token < timestamps.end).collect();
            let [start, end] =
                [span.frames.start, span.frames.end].map(|frame| seconds((start + frame).min(self.frames)));
            segments.push(Segment { start, end, text: tokenizer.decode(&words)? });
        }
        segments.retain(|segment| !segment.text.is_empty());
        Ok(Some(segments))
    }

    /// The logits after `tokens`, on the CPU.
    fn feed(&self, tokens: &[u32]) -> Result<Tensor> {
        with_default_device(self.device(), || {
            let tokens = Tensor::from_vec([1, tokens.len()], tokens.iter().map(|&token| i64::from(token)).collect())?;
            self.decode.call(&[&tokens])?[0].squeeze(0)?.cast(Dtype::F32)?.to(Device::Cpu)
        })
    }

    fn prompt(&mut self) -> Result<Vec<u32>> {
        let transcriber = self.transcriber;
        let config = &transcriber.settings.config;
        let start =
            config.token("decoder_start_token_id")?.ok_or_else(|| config.error("decoder_start_token_id is missing"))?;
        let mut prompt = vec![start];
        let languages = transcriber.languages()?;
        if languages.is_empty() {
            ensure!(self.language == "en" && !self.options.translate, Unsupported, OP, "this model knows only English");
        } else {
            let (code, token) = self.language_among(&languages, start)?;
            self.language = code.clone();
            let task = if self.options.translate { Some("translate") } else { config.text("task")? };
            let named = |task: &str| config.part("task_to_id")?.map_or(Ok(None), |tasks| tasks.token(task));
            let task = match task {
                Some(task) => named(task)?,
                None => transcriber.forced(TASK_POSITION).or(named("transcribe")?),
            };
            prompt.extend([*token, task.ok_or_else(|| config.error("task_to_id lacks the task"))?]);
        }
        if !self.has_timestamps {
            prompt.push(transcriber.timestamps.first - 1);
        }
        Ok(prompt)
    }

    /// The language that was asked for, or that the model's files name, or else the likeliest.
    fn language_among<'l>(&self, languages: &'l [(String, u32)], start: u32) -> Result<&'l (String, u32)> {
        let own = self.transcriber.settings.config.text("language")?;
        if let Some(asked) = self.options.language.as_deref().or(own) {
            let code = asked.trim_matches(['<', '|', '>']).to_lowercase();
            let unknown = || error!(Domain, OP, "the model knows no language {asked:?}; give a code such as \"en\"");
            return languages.iter().find(|language| language.0 == code).ok_or_else(unknown);
        }
        if let Some(forced) =
            languages.iter().find(|language| Some(language.1) == self.transcriber.forced(LANGUAGE_POSITION))
        {
            return Ok(forced);
        }
        let logits = self.feed(&[start])?.to_vec::<f32>()?;
        self.cache.clear_text()?;
        let logit = |language: &(String, u32)| logits.get(language.1 as usize).copied().unwrap_or(f32::NEG_INFINITY);
        Ok(languages.iter().max_by(|a, b| logit(a).total_cmp(&logit(b))).unwrap_or(&languages[0]))
    }

    /// The tokens for the window that has been encoded, without the prompt and the end.
    fn decode_window(&self) -> Result<Vec<u32>> {
        let Transcriber { whisper, settings, timestamps, .. } = self.transcriber;
        let prompt_len = self.prompt.len();
        let greedy = Sampler::new(0.0, 0);
        let mut tokens = self.prompt.clone();
        let mut fed = 0;
        while tokens.len() < whisper.context() {
            let mut logits =
                settings.adjust(&self.feed(&tokens[fed..])?, &tokens, prompt_len, &GenerationOptions::default())?;
            if self.has_timestamps {
                logits = logits.copy()?;
                timestamps.restrict(logits.as_mut_slice()?, &tokens[prompt_len..]);
            }
            let token = greedy.pick(&logits)? as u32;
            if settings.ends.contains(&token) {
                break;
            }
            fed = tokens.len();
            tokens.push(token);
        }
        Ok(tokens.split_off(prompt_len))
    }
}

impl Transcriber {
    /// Each language's code, with its token.
    fn languages(&self) -> Result<Vec<(String, u32)>> {
        let config = &self.settings.config;
        let is_multilingual = config.flag("is_multilingual", true)?;
        if !is_multilingual {
            return Ok(Vec::new());
        }
        let Some(tokens) = config.part("lang_to_id")? else { return Ok(Vec::new()) };
        let entry =
            |name: &str| Ok(tokens.token(name)?.map(|token| (name.trim_matches(['<', '|', '>']).to_owned(), token)));
        tokens.keys().map(entry).filter_map(Result::transpose).collect()
    }

    /// The token that the model's files force at this `position` of a text.
    fn forced(&self, position: usize) -> Option<u32> {
        let pairs = self.settings.config.value("forced_decoder_ids")?.as_array()?;
        pairs.iter().find(|pair| pair[0] == position)?[1].as_u64()?.try_into().ok()
    }
}
