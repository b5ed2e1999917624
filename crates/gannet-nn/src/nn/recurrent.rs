//! Recurrent layers, with PyTorch's gates in PyTorch's order. For depth put several in a `Vec`; for the other
//! direction, `flip` the input and the output.

use gannet_core::ir::{dense_shape, spec};
use gannet_core::{Generator, Result, Tensor, ensure, error, with_default_device};
use gannet_graph::Cell;

use super::{Init, Linear, Module};

/// The projections of the input and of the hidden state to `gates` gates.
fn projections(inputs: usize, hidden: usize, gates: usize, generator: &Generator) -> Result<[Linear; 2]> {
    let init = Init::for_inputs(hidden);
    let outputs = hidden.saturating_mul(gates);
    let linear = |inputs| -> Result<_> {
        Ok(Linear::from_parts(init.var(&[inputs, outputs], generator)?, Some(init.var(&[outputs], generator)?)))
    };
    Ok([linear(inputs)?, linear(hidden)?])
}

/// Every hidden state and the last state, from a first one whose missing parts are zeros.
#[track_caller]
fn recur(
    op: &'static str,
    [input, hidden]: [&Linear; 2],
    x: &Tensor,
    first: &[Option<&Tensor>],
    cell: Cell,
) -> Result<(Tensor, Vec<Tensor>)> {
    let &[batch, _, _] = &x.shape_dims()[..] else {
        return Err(error!(Shape, op, "{:?} is not [batch, length, inputs]", x.shape_dims()));
    };
    let width = dense_shape(&hidden.weight).first().copied().unwrap_or(0);
    // The input's share of the gates is one product for all steps.
    let driven = input.forward(x)?;
    let zeros =
        with_default_device(driven.device(), || Tensor::full_dims(&[batch, width.into()], 0.0, driven.dtype()))?;
    let first: Vec<_> = first.iter().map(|part| part.unwrap_or(&zeros)).collect();
    for part in &first {
        let fits = spec(part).shape() == spec(&zeros).shape();
        ensure!(fits, Shape, op, "the state is {:?}, not [{batch}, {width}]", part.shape_dims());
    }
    if driven.shape_dims().iter().any(|len| len.known() == Some(0)) {
        return Ok((driven.narrow(2, 0, width)?, first.into_iter().cloned().collect()));
    }
    let weight = hidden.adapted_weight()?.cast(driven.dtype())?;
    let bias = hidden.bias.as_ref().map(|bias| bias.get().cast(driven.dtype())).transpose()?;
    gannet_graph::recur(cell, &driven, &weight, bias.as_ref(), &first)
}

/// A long short-term memory layer. Its gates are input, forget, cell and output.
#[derive(Debug, Clone, Module)]
#[non_exhaustive]
pub struct Lstm {
    /// From the input to the gates.
    pub input: Linear,
    /// From the hidden state to the gates.
    pub hidden: Linear,
}

impl Lstm {
    /// A layer with all parameters uniform within `±1 / sqrt(hidden)`.
    pub fn new(inputs: usize, hidden: usize, generator: &Generator) -> Result<Self> {
        projections(inputs, hidden, 4, generator).map(|[input, hidden]| Self { input, hidden })
    }

    /// Maps `[batch, length, inputs]` to every hidden state, `[batch, length, hidden]`, starting from zeros.
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        Ok(self.forward_from(x, None)?.0)
    }

    /// [`Self::forward`] from a hidden and a cell state of `[batch, hidden]`. It also returns the last of those.
    #[track_caller]
    pub fn forward_from(&self, x: &Tensor, state: Option<[Tensor; 2]>) -> Result<(Tensor, [Tensor; 2])> {
        let first = state.as_ref().map_or([None; 2], |state| state.each_ref().map(Some));
        let (outputs, last) = recur("Lstm", [&self.input, &self.hidden], x, &first, Cell::Lstm)?;
        Ok((outputs, [last[0].clone(), last[1].clone()]))
    }
}

/// A gated recurrent unit layer. Its gates are reset, update and new.
#[derive(Debug, Clone, Module)]
#[non_exhaustive]
pub struct Gru {
    /// From the input to the gates.
    pub input: Linear,
    /// From the hidden state to the gates.
    pub hidden: Linear,
}

impl Gru {
    /// A layer with all parameters uniform within `±1 / sqrt(hidden)`.
    pub fn new(inputs: usize, hidden: usize, generator: &Generator) -> Result<Self> {
        projections(inputs, hidden, 3, generator).map(|[input, hidden]| Self { input, hidden })
    }

    /// Maps `[batch, length, inputs]` to every hidden state, `[batch, length, hidden]`, starting from zeros.
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        Ok(self.forward_from(x, None)?.0)
    }

    /// [`Self::forward`] from a hidden state of `[batch, hidden]`. It also returns the last one.
    #[track_caller]
    pub fn forward_from(&self, x: &Tensor, state: Option<Tensor>) -> Result<(Tensor, Tensor)> {
        let (outputs, last) = recur("Gru", [&self.input, &self.hidden], x, &[state.as_ref()], Cell::Gru)?;
        Ok((outputs, last[0].clone()))
    }
}

layers!(Lstm, Gru);
