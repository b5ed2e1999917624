//! Recurrent layers, with PyTorch's gates in PyTorch's order. For depth put several in a `Vec`; for the other
//! direction, `flip` the input and the output.

use gannet_core::ir::stored_value;
use gannet_core::{Generator, Result, Tensor, ensure, error, with_default_device};

use super::{Init, Linear, Module};

/// The projections of the input and of the hidden state to `gates` gates.
fn projections(inputs: usize, hidden: usize, gates: usize, generator: &Generator) -> Result<[Linear; 2]> {
    let (init, outputs) = (Init::for_inputs(hidden), hidden.saturating_mul(gates));
    let linear = |inputs| -> Result<_> {
        Ok(Linear::from_parts(init.var(&[inputs, outputs], generator)?, Some(init.var(&[outputs], generator)?)))
    };
    Ok([linear(inputs)?, linear(hidden)?])
}

/// One step: from the two projections and the state before, the state after, whose first tensor is the output.
type Cell<const N: usize> = fn(Tensor, Tensor, &[Tensor; N], usize) -> Result<[Tensor; N]>;

#[track_caller]
fn unroll<const N: usize>(
    op: &'static str,
    [input, hidden]: [&Linear; 2],
    x: &Tensor,
    state: Option<[Tensor; N]>,
    cell: Cell<N>,
) -> Result<(Tensor, [Tensor; N])> {
    let &[batch, length, _] = x.shape() else {
        return Err(error!(Shape, op, "{:?} is not [batch, length, inputs]", x.shape()));
    };
    let width = stored_value(&hidden.weight).shape().first().copied().unwrap_or(0);
    // The input's share of the gates is one product for all steps.
    let driven = input.forward(x)?;
    let zeros = with_default_device(driven.device(), || Tensor::zeros(&[batch, width], driven.dtype()))?;
    let mut state = state.unwrap_or_else(|| std::array::from_fn(|_| zeros.clone()));
    for part in &state {
        ensure!(part.shape() == [batch, width], Shape, op, "the state is {:?}, not [{batch}, {width}]", part.shape());
    }
    if driven.numel() == 0 {
        return Ok((driven.narrow(2, 0, width)?, state));
    }
    let mut outputs = Vec::new();
    for step in 0..length {
        state = cell(driven.select(1, step as isize)?, hidden.forward(&state[0])?, &state, width)?;
        outputs.push(state[0].clone());
    }
    Ok((Tensor::stack(&outputs.iter().collect::<Vec<_>>(), 1)?, state))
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
        unroll("Lstm", [&self.input, &self.hidden], x, state, |driven, recurrent, [_, cell], width| {
            let gates = driven.add(&recurrent)?;
            let gate = |index: usize| gates.narrow(1, index * width, width);
            let cell = gate(1)?.sigmoid()?.mul(cell)?.add(&gate(0)?.sigmoid()?.mul(&gate(2)?.tanh()?)?)?;
            Ok([gate(3)?.sigmoid()?.mul(&cell.tanh()?)?, cell])
        })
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
        let cell: Cell<1> = |driven, recurrent, [old], width| {
            let gates = driven.narrow(1, 0, 2 * width)?.add(&recurrent.narrow(1, 0, 2 * width)?)?.sigmoid()?;
            let recalled = gates.narrow(1, 0, width)?.mul(&recurrent.narrow(1, 2 * width, width)?)?;
            let new = driven.narrow(1, 2 * width, width)?.add(&recalled)?.tanh()?;
            Ok([new.add(&gates.narrow(1, width, width)?.mul(&old.sub(&new)?)?)?])
        };
        let (outputs, [last]) = unroll("Gru", [&self.input, &self.hidden], x, state.map(|state| [state]), cell)?;
        Ok((outputs, last))
    }
}

layers!(Lstm, Gru);
