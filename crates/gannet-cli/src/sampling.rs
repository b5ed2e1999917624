//! The flags that say how tokens are chosen.

use gannet::nn::Sampler;

use crate::settings::within;

pub const DEFAULT_TEMPERATURE: f64 = 0.8;

#[derive(clap::Args)]
pub struct Sampling {
    /// The most tokens to generate [default: the model's, or 400; 2048 for a reply]
    #[arg(long, value_parser = within(0..=1usize << 30), allow_negative_numbers = true)]
    pub tokens: Option<usize>,
    /// How freely tokens are chosen; 0 always takes the likeliest [default: the model's, or 0.8]
    #[arg(long, value_parser = within(0.0..=1000f64), allow_negative_numbers = true)]
    pub temperature: Option<f64>,
    /// Choose only among this many of the likeliest tokens [default: the model's, or all]
    #[arg(long, value_parser = within(1..=usize::MAX), allow_negative_numbers = true)]
    pub top_k: Option<usize>,
    /// Choose only among the likeliest tokens whose probabilities add up to this [default: the model's, or 1]
    #[arg(long, value_parser = within(0.0..=1f64), allow_negative_numbers = true)]
    pub top_p: Option<f64>,
    /// Choose only among tokens that are at least this fraction as likely as the likeliest [default: the model's, or 0]
    #[arg(long, value_parser = within(0.0..=1f64), allow_negative_numbers = true)]
    pub min_p: Option<f64>,
    /// Seed of the choices
    #[arg(long, default_value_t = 0, value_parser = within(0..=u64::MAX), allow_negative_numbers = true)]
    pub seed: u64,
}

impl Sampling {
    /// For a model without settings of its own.
    pub fn sampler(&self) -> Sampler {
        let mut sampler = Sampler::new(self.temperature.unwrap_or(DEFAULT_TEMPERATURE), self.seed);
        sampler.top_k = self.top_k;
        sampler.top_p = self.top_p.unwrap_or(1.0);
        sampler.min_p = self.min_p.unwrap_or(0.0);
        sampler
    }
}
