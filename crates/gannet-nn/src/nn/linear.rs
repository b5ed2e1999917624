//! Dense layers and lookup tables.

use gannet_core::{Generator, Result, Tensor, Var};

use super::{Init, Module};

/// `x @ weight + bias` over the last axis.
#[derive(Debug, Clone, Module)]
#[non_exhaustive]
pub struct Linear {
    /// `[in, out]`: the transpose of PyTorch's.
    pub weight: Var,
    /// `[out]`.
    pub bias: Option<Var>,
}

impl Linear {
    /// A layer with weight and bias uniform within `±1 / sqrt(inputs)`.
    pub fn new(inputs: usize, outputs: usize, generator: &Generator) -> Result<Self> {
        let init = Init::for_inputs(inputs);
        Ok(Self { weight: init.var(&[inputs, outputs], generator)?, bias: Some(init.var(&[outputs], generator)?) })
    }

    /// A layer around parameters that you made or loaded.
    pub fn from_parts(weight: Var, bias: Option<Var>) -> Self {
        Self { weight, bias }
    }

    /// The same layer with no bias.
    pub fn without_bias(self) -> Self {
        Self { bias: None, ..self }
    }

    /// Maps `[.., in]` to `[.., out]`.
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        x.linear(&self.weight.get(), self.bias.as_ref().map(Var::get).as_ref())
    }
}

/// A table with one vector for each token.
#[derive(Debug, Clone, Module)]
#[non_exhaustive]
pub struct Embedding {
    /// `[tokens, width]`.
    pub weight: Var,
}

impl Embedding {
    /// A table of standard normal values.
    pub fn new(tokens: usize, width: usize, generator: &Generator) -> Result<Self> {
        Init::Normal(1.0).var(&[tokens, width], generator).map(Self::from_parts)
    }

    /// A layer around a table that you made or loaded.
    pub fn from_parts(weight: Var) -> Self {
        Self { weight }
    }

    /// Maps integers of any shape to `[.., width]`.
    #[track_caller]
    pub fn forward(&self, tokens: &Tensor) -> Result<Tensor> {
        self.weight.get().embedding(tokens)
    }

    /// Maps `[.., width]` to `[.., tokens]` through the same table: an output layer tied to the input.
    #[track_caller]
    pub fn logits(&self, x: &Tensor) -> Result<Tensor> {
        x.linear(&self.weight.get().t()?, None)
    }
}

layers!(Linear, Embedding);
