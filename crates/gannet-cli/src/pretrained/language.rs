//! What `generate` and `chat` share, and `generate` itself for a pretrained model.

use std::path::Path;
use std::time::Instant;

use anyhow::Result;
use gannet::models::{GenerationOptions, LanguageModel, Stop};

use super::meter::note;
use super::without_op;
use crate::devices::DeviceFlag;
use crate::output::{complain, print, printable};
use crate::sampling::Sampling;
use crate::settings::{Precision, precision, within};

#[derive(clap::Args)]
#[command(next_help_heading = "Pretrained models")]
pub struct Flags {
    /// Make tokens that the text has already less likely; 1 does not [default: the model's, or 1]
    #[arg(long, value_name = "P", value_parser = within(0.01..=100f64), allow_negative_numbers = true)]
    repetition_penalty: Option<f64>,
    /// End the text before this string; may be given several times
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    stop: Vec<String>,
    /// f32; bf16 products and cache, which are faster where the processor has them; or on a CUDA card tf32 [default: f32]
    #[arg(long, value_parser = precision)]
    precision: Option<Precision>,
}

impl Flags {
    pub fn are_given(&self) -> bool {
        self.repetition_penalty.is_some() || !self.stop.is_empty() || self.precision.is_some()
    }

    pub fn load(&self, model: &Path, device: &DeviceFlag) -> Result<LanguageModel> {
        let mut model = load(model, device)?;
        model.precision = self.precision.and_then(Precision::select);
        Ok(model)
    }

    pub fn generation(&self, sampling: &Sampling) -> GenerationOptions {
        let mut options = GenerationOptions::default()
            .max_tokens(sampling.tokens)
            .temperature(sampling.temperature)
            .top_k(sampling.top_k)
            .top_p(sampling.top_p)
            .min_p(sampling.min_p)
            .repetition_penalty(self.repetition_penalty)
            .seed(sampling.seed);
        options.stop = self.stop.clone();
        options
    }
}

pub fn load(model: &Path, device: &DeviceFlag) -> Result<LanguageModel> {
    let model = super::load(model, device, LanguageModel::load)?;
    if let [first, rest @ ..] = model.decoder.unused_weights() {
        let more = if rest.is_empty() { String::new() } else { format!(" and {} more", rest.len()) };
        complain(&format!("the model's file has weights that are not used: {first}{more}"));
    }
    Ok(model)
}

/// Prints a text as it comes, and then how fast that was.
pub struct Printer {
    started: Instant,
    first_token: Option<Instant>,
    tokens: usize,
}

impl Printer {
    pub fn start() -> Self {
        Self { started: Instant::now(), first_token: None, tokens: 0 }
    }

    /// The `text` of one more token.
    pub fn show(&mut self, text: &str) -> Result<()> {
        self.first_token.get_or_insert_with(Instant::now);
        self.tokens += 1;
        print(&printable(text))
    }

    pub fn finish(self, stop: &Stop, context: usize) -> Result<()> {
        print("\n")?;
        let Some(first) = self.first_token else { return Ok(()) };
        let speed = match self.tokens {
            1 => String::new(),
            count => format!(", then {:.1} tokens/s", (count - 1) as f64 / first.elapsed().as_secs_f64()),
        };
        let reason = match stop {
            Stop::Length => "; stopped at the limit, which --tokens sets".into(),
            Stop::Context => format!("; stopped since this model sees at most {context} tokens"),
            _ => String::new(),
        };
        note(&format!(
            "[{} tokens: the first in {:.2} s{speed}{reason}]",
            self.tokens,
            (first - self.started).as_secs_f64()
        ));
        Ok(())
    }
}

/// Prints `prompt`, and then what follows it.
pub fn generate(model: &LanguageModel, prompt: &str, options: &GenerationOptions) -> Result<()> {
    let mut printer = Printer::start();
    let mut stop = Stop::Length;
    let pieces = model.stream(prompt, options).map_err(without_op)?;
    print(&printable(prompt))?;
    for piece in pieces {
        let piece = piece.map_err(without_op)?;
        if piece.token.is_some() {
            printer.show(&piece.text)?;
        }
        stop = piece.stop.unwrap_or(stop);
    }
    printer.finish(&stop, model.decoder.context())
}
