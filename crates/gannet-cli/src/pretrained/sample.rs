//! Choosing the next token.

use gannet::{Device, Dtype, Generator, Result, Tensor};

/// How tokens are drawn from logits.
#[derive(Debug, Clone)]
pub struct Sampler {
    /// What the logits are divided by; 0 always takes the likeliest.
    pub temperature: f64,
    /// How many of the likeliest tokens stay in the draw.
    pub top_k: Option<usize>,
    /// Of those, the fewest likeliest stay whose probabilities add up to this.
    pub top_p: f64,
    /// The source of the draws.
    pub generator: Generator,
}

impl Sampler {
    /// Draws among all tokens.
    pub fn new(temperature: f64, seed: u64) -> Self {
        Self { temperature, top_k: None, top_p: 1.0, generator: Generator::new(seed) }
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
        if self.top_k.is_none() && self.top_p >= 1.0 {
            return self.generator.categorical(&logits)?.item();
        }
        let (best, tokens) = logits.topk(0, self.top_k.unwrap_or(usize::MAX).min(logits.numel()))?;
        let totals = best.softmax(0)?.cumsum(0)?;
        let kept = (totals.as_slice::<f64>()?.partition_point(|&total| total < self.top_p) + 1).min(best.numel());
        tokens.get(&[self.generator.categorical(&best.narrow(0, 0, kept)?)?.item::<i64>()? as isize])
    }
}
