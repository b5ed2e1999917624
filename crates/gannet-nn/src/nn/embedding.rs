//! Lookup tables.

use gannet_core::{Dtype, Generator, Result, Tensor, Var, ensure};

use super::linear::product;
use super::{Init, Module, Visitor};

/// A table with one vector for each token. It may be [quantised](Module::quantize).
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Embedding {
    /// `[tokens, width]`.
    pub weight: Var,
    /// The token whose vector gets no gradient from being looked up.
    pub padding_idx: Option<usize>,
}

impl Module for Embedding {
    fn visit(&self, visitor: &mut Visitor) {
        visitor.matrix("weight", &self.weight, false);
    }
}

impl Embedding {
    /// A table of standard normal values.
    pub fn new(tokens: usize, width: usize, generator: &Generator) -> Result<Self> {
        Init::Normal(1.0).var(&[tokens, width], generator).map(Self::from_parts)
    }

    /// A layer around a table that you made or loaded.
    pub fn from_parts(weight: Var) -> Self {
        Self { weight, padding_idx: None }
    }

    /// Makes `token` the [`padding_idx`](Self#structfield.padding_idx), and its vector zero.
    pub fn with_padding_idx(self, token: usize) -> Result<Self> {
        let op = "Embedding::with_padding_idx";
        let table = self.weight.get().detach();
        ensure!(self.weight.quantized().is_none(), Dtype, op, "a quantised table cannot be changed; do this before");
        let fits = matches!(*table.shape(), [tokens, _] if token < tokens);
        ensure!(fits, Index, op, "a table of {:?} has no token {token}", table.shape());
        if !super::init::is_without_memory() {
            let tokens = Tensor::arange(0.0, table.shape()[0] as f64, 1.0, Dtype::I64)?.to(table.device())?;
            self.weight.set(&table.mask_fill(&tokens.eq_scalar(token as f64)?.unsqueeze(1)?, 0.0)?)?;
        }
        Ok(Self { padding_idx: Some(token), ..self })
    }

    /// Maps integers of any shape to `[.., width]`, in the table's dtype, or in `f32` if it is quantised.
    #[track_caller]
    pub fn forward(&self, tokens: &Tensor) -> Result<Tensor> {
        if let Some(table) = self.weight.quantized() {
            return table.embedding(tokens);
        }
        let vectors = self.weight.get().embedding(tokens)?;
        match self.padding_idx.filter(|_| vectors.requires_grad()) {
            Some(token) => tokens.eq_scalar(token as f64)?.unsqueeze(-1)?.where_cond(&vectors.detach(), &vectors),
            None => Ok(vectors),
        }
    }

    /// Maps `[.., width]` to `[.., tokens]` through the same table, as [`Linear`](super::Linear) would: an output layer
    /// tied to the input.
    #[track_caller]
    pub fn logits(&self, x: &Tensor) -> Result<Tensor> {
        match self.weight.quantized() {
            Some(table) => table.t().linear(x, None),
            None => product(x, &self.weight.get().t()?, None),
        }
    }
}

layers!(Embedding);
