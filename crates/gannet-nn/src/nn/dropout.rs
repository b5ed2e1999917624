//! Dropout.

use gannet_core::{Generator, Result, Tensor, ensure};

use super::{Mode, Module};

/// While training, zeroes each element with a probability and scales up the rest. Otherwise it does nothing.
///
/// It draws from the generator that it was given, which is no part of its state: put that in your checkpoints.
#[derive(Debug, Clone, Module)]
pub struct Dropout {
    probability: f64,
    #[module(skip)]
    generator: Generator,
    mode: Mode,
}

impl Dropout {
    /// A layer that drops with a `probability` from 0 to 1.
    pub fn new(probability: f64, generator: &Generator) -> Result<Self> {
        ensure!((0.0..=1.0).contains(&probability), Domain, "Dropout", "{probability} is not a probability");
        Ok(Self { probability, generator: generator.clone(), mode: Mode::default() })
    }

    /// Its probability and its generator, if it is training.
    pub(super) fn if_training(&self) -> Option<(f64, &Generator)> {
        self.mode.is_training().then_some((self.probability, &self.generator))
    }

    /// Keeps the shape.
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        if self.mode.is_training() { x.dropout(self.probability, &self.generator) } else { Ok(x.clone()) }
    }
}

layers!(Dropout);
