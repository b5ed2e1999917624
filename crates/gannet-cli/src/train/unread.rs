//! Steps whose results have not been read. To read one waits for a GPU, which then idles until the next batch is ready; so
//! there they are read together, about ten times a second.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use gannet::{Device, Tensor};

const BETWEEN_READS: Duration = Duration::from_millis(100);
const MAX_STEPS: usize = 64;

/// What a step gives, on its device.
pub struct Outcome {
    pub loss: Tensor,
    /// How many steps have been skipped so far, as their gradients were not finite.
    pub skipped: Tensor,
}

pub struct Unread {
    outcomes: Vec<Outcome>,
    /// How many to gather before they are read.
    wanted: usize,
    last_read: Instant,
}

impl Unread {
    pub fn new() -> Self {
        Self { outcomes: Vec::new(), wanted: 1, last_read: Instant::now() }
    }

    /// Adds a step, and tells whether it is time to read.
    pub fn push(&mut self, outcome: Outcome) -> bool {
        self.outcomes.push(outcome);
        self.outcomes.len() >= self.wanted
    }

    /// Their losses, given the number of the last. It is an error if one has gone wrong.
    pub fn read(&mut self, last_step: u64) -> Result<Vec<f32>> {
        let outcomes = std::mem::take(&mut self.outcomes);
        let Some(device) = outcomes.first().map(|outcome| outcome.loss.device()) else { return Ok(Vec::new()) };
        let stacked = |part: fn(&Outcome) -> &Tensor| Tensor::stack(&outcomes.iter().map(part).collect::<Vec<_>>(), 0);
        let losses = stacked(|outcome| &outcome.loss)?;
        let skipped = stacked(|outcome| &outcome.skipped)?;
        let losses = losses.to_vec::<f32>()?;
        let skipped = skipped.to_vec::<i64>()?;
        for ((step, loss), skipped) in (last_step + 1 - losses.len() as u64..).zip(&losses).zip(skipped) {
            ensure!(loss.is_finite(), "the loss became {loss} in step {step}; try a lower --rate");
            ensure!(skipped == 0, "the gradients were not finite in step {step}; try a lower --rate");
        }
        if device != Device::Cpu {
            let in_time = BETWEEN_READS.div_duration_f64(self.last_read.elapsed()) * losses.len() as f64;
            self.wanted = (in_time as usize).clamp(1, MAX_STEPS);
            self.last_read = Instant::now();
        }
        Ok(losses)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_step_that_went_wrong_is_named() {
        let read = |steps: &[(f32, i64)]| {
            let mut unread = Unread::new();
            for &(loss, skipped) in steps {
                unread.push(Outcome { loss: Tensor::scalar(loss).unwrap(), skipped: Tensor::scalar(skipped).unwrap() });
            }
            unread.read(20).map_err(|error| error.to_string())
        };
        assert_eq!(read(&[(3.0, 0), (2.0, 0)]), Ok(vec![3.0, 2.0]));
        assert!(read(&[(3.0, 0), (2.0, 1), (f32::NAN, 2)]).unwrap_err().contains("not finite in step 19"));
        assert!(read(&[(f32::NAN, 1), (2.0, 1), (2.0, 1)]).unwrap_err().contains("NaN in step 18"));
    }
}
