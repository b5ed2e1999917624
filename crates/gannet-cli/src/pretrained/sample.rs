//! Choosing the next token.

use gannet::{Device, Dtype, Generator, Result, Tensor};

/// What a user asks of a [`Sampler`]. A model's own settings can fill in the rest.
#[derive(Debug, Clone, Copy, Default)]
pub struct Sampling {
    /// See [`Sampler::temperature`].
    pub temperature: Option<f64>,
    /// See [`Sampler::top_k`].
    pub top_k: Option<usize>,
    /// See [`Sampler::top_p`].
    pub top_p: Option<f64>,
    /// The seed of the draws.
    pub seed: u64,
}

impl Sampling {
    /// The sampler that draws among all tokens at a temperature of 0.8, unless this says otherwise.
    pub fn sampler(self) -> Sampler {
        let among_all = Sampler::new(self.temperature.unwrap_or(0.8), self.seed);
        Sampler { top_k: self.top_k, top_p: self.top_p.unwrap_or(1.0), ..among_all }
    }
}

/// How tokens are drawn from logits.
#[derive(Debug, Clone)]
pub struct Sampler {
    /// What the logits are divided by; 0 always takes the likeliest.
    pub temperature: f64,
    /// How many of the likeliest tokens stay in the draw.
    pub top_k: Option<usize>,
    /// Of those, the fewest likeliest stay whose probabilities add up to this.
    pub top_p: f64,
    /// Of those, the ones stay that are at least this fraction as likely as the likeliest.
    pub min_p: f64,
    /// The source of the draws.
    pub generator: Generator,
}

impl Sampler {
    /// Draws among all tokens.
    pub fn new(temperature: f64, seed: u64) -> Self {
        Self { temperature, top_k: None, top_p: 1.0, min_p: 0.0, generator: Generator::new(seed) }
    }

    /// Always takes the likeliest token.
    pub fn greedy() -> Self {
        Self::new(0.0, 0)
    }

    /// Draws an index into the vector `logits`.
    pub fn pick(&self, logits: &Tensor) -> Result<i64> {
        if self.temperature == 0.0 {
            return logits.argmax(0, false)?.item();
        }
        // With the largest at 0, no temperature is so low that it overflows.
        let logits = logits.to(Device::Cpu)?;
        let logits =
            logits.sub(&logits.amax(0, true)?)?.cast(Dtype::F64)?.mul_scalar(self.temperature.max(1e-30).recip())?;
        if self.top_k.is_none() && self.top_p >= 1.0 && self.min_p <= 0.0 {
            return self.generator.categorical(&logits)?.item();
        }
        let (best, tokens) = logits.topk(0, self.top_k.unwrap_or(usize::MAX).min(logits.numel()))?;
        let totals = best.softmax(0)?.cumsum(0)?;
        let within_top_p = totals.as_slice::<f64>()?.partition_point(|&total| total < self.top_p) + 1;
        let least = self.min_p.ln();
        let kept = within_top_p.min(best.to_vec::<f64>()?.partition_point(|&logit| logit >= least)).max(1);
        tokens.get(&[self.generator.categorical(&best.narrow(0, 0, kept)?)?.item::<i64>()? as isize])
    }
}
