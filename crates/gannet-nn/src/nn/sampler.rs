//! Choosing the next token.

use gannet_core::{Device, Dtype, Generator, Result, Tensor, ensure, with_default_device};

/// Lower temperatures count as this, so that dividing by one gives a finite factor.
const LOWEST_TEMPERATURE: f64 = 1e-30;

/// Draws tokens from a language model's logits.
///
/// ```
/// use gannet::{from_slice_f32, nn::Sampler};
///
/// let mut sampler = Sampler::new(0.8, 0);
/// sampler.top_k = Some(2);
/// assert_ne!(sampler.pick(&from_slice_f32(&[1.0, 0.5, 2.0], &[3])?)?, 1);
/// # gannet::Result::<()>::Ok(())
/// ```
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Sampler {
    /// What the logits are divided by; 0 always takes the likeliest, which is greedy decoding.
    pub temperature: f64,
    /// How many of the likeliest tokens stay in the draw.
    pub top_k: Option<usize>,
    /// Of those, the fewest likeliest stay whose probabilities add up to this: nucleus sampling.
    pub top_p: f64,
    /// Of those, the ones stay that are at least this fraction as likely as the likeliest.
    pub min_p: f64,
    /// The source of the draws.
    pub generator: Generator,
}

impl Sampler {
    /// Draws among all tokens.
    pub fn new(temperature: f64, seed: u64) -> Self {
        let generator = with_default_device(Device::Cpu, || Generator::new(seed));
        Self { temperature, top_k: None, top_p: 1.0, min_p: 0.0, generator }
    }

    /// Draws an index into the vector `logits`. It reads values, so call it outside a compiled function.
    pub fn pick(&self, logits: &Tensor) -> Result<usize> {
        let op = "Sampler::pick";
        let &Self { temperature, top_k, top_p, min_p, .. } = self;
        ensure!(logits.rank() == 1, Shape, op, "the logits are {:?}, not a vector", logits.shape());
        ensure!(logits.dtype().is_float(), Dtype, op, "the logits are {}, not floats; use cast", logits.dtype());
        ensure!(temperature >= 0.0 && temperature.is_finite(), Domain, op, "the temperature is {temperature}");
        ensure!(top_k != Some(0), Domain, op, "a top_k of 0 leaves no token");
        for (name, share) in [("top_p", top_p), ("min_p", min_p)] {
            ensure!((0.0..=1.0).contains(&share), Domain, op, "{name} is {share}, not from 0 to 1");
        }
        let logits = logits.detach().to(Device::Cpu)?;
        let likeliest = logits.argmax(0, false)?.item::<i64>()?;
        let largest = logits.select(0, likeliest as isize)?;
        let value = largest.cast(Dtype::F64)?.item::<f64>()?;
        ensure!(value.is_finite(), Domain, op, "the largest logit is {value}");
        if temperature == 0.0 {
            return Ok(likeliest as usize);
        }
        // With the largest at 0, no temperature is so low that it overflows.
        let logits = logits.sub(&largest)?.cast(Dtype::F64)?.mul_scalar(temperature.max(LOWEST_TEMPERATURE).recip())?;
        if top_k.is_none() && top_p == 1.0 && min_p == 0.0 {
            return self.draw(&logits);
        }
        let (best, tokens) = logits.topk(0, top_k.unwrap_or(usize::MAX).min(logits.numel()))?;
        let totals = best.softmax(0)?.cumsum(0)?;
        let within_top_p = totals.as_slice::<f64>()?.partition_point(|&total| total < top_p) + 1;
        let least = min_p.ln();
        let kept = within_top_p.min(best.to_vec::<f64>()?.partition_point(|&logit| logit >= least)).max(1);
        let drawn = self.draw(&best.narrow(0, 0, kept)?)?;
        Ok(tokens.get::<i64>(&[drawn as isize])? as usize)
    }

    fn draw(&self, logits: &Tensor) -> Result<usize> {
        Ok(self.generator.categorical(logits)?.item::<i64>()? as usize)
    }
}
