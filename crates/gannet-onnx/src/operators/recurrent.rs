//! Recurrent layers. The inputs of all steps are projected in one product.

use gannet_core::autograd::refs;
use gannet_core::{Result, Tensor};
use gannet_graph::scan;

use super::Operator::Several;
use super::elementwise::activate;
use super::index::reversed_within;
use super::{Table, along, dims, plus, product, repeated, stack, widened};
use crate::call::Call;
use crate::host::{like, positions};

pub(super) const OPERATORS: Table = &[
    ("RNN", Several(|call| recur(call, &Cell { gates: 1, states: 1, activations: &["Tanh"], step: simple_step }))),
    (
        "GRU",
        Several(|call| recur(call, &Cell { gates: 3, states: 1, activations: &["Sigmoid", "Tanh"], step: gru_step })),
    ),
    (
        "LSTM",
        Several(|call| {
            recur(call, &Cell { gates: 4, states: 2, activations: &["Sigmoid", "Tanh", "Tanh"], step: lstm_step })
        }),
    ),
];

struct Cell {
    gates: usize,
    states: usize,
    activations: &'static [&'static str],
    /// The new states, from one step's projected input and the old states.
    step: fn(&Direction, &Tensor, &[&Tensor]) -> Result<Vec<Tensor>>,
}

/// An activation's name, alpha and beta.
type Activation<'a> = (&'a str, Option<f64>, Option<f64>);

/// The weights and settings of one direction.
struct Direction<'a> {
    call: &'a Call<'a>,
    hidden: usize,
    /// `[hidden, gates * hidden]`.
    recurrence: Tensor,
    bias: Option<Tensor>,
    peepholes: Option<Tensor>,
    activations: &'a [Activation<'a>],
}

impl Direction<'_> {
    /// The columns of `count` gates from `first` on.
    fn gates(&self, x: &Tensor, first: usize, count: usize) -> Result<Tensor> {
        x.narrow(-1, first * self.hidden, count * self.hidden)
    }

    /// What `state` adds to `count` gates from `first` on.
    fn feedback(&self, state: &Tensor, first: usize, count: usize) -> Result<Tensor> {
        let bias = self.bias.as_ref().map(|bias| self.gates(bias, first, count)).transpose()?;
        state.linear(&self.gates(&self.recurrence, first, count)?, bias.as_ref())
    }

    fn activate(&self, which: usize, x: &Tensor) -> Result<Tensor> {
        let (name, alpha, beta) = self.activations[which];
        match self.call.optional_float("clip")?.filter(|_| which < 2) {
            Some(limit) => activate(name, &x.clamp(-limit, limit)?, alpha, beta),
            None => activate(name, x, alpha, beta),
        }
    }
}

fn simple_step(direction: &Direction, input: &Tensor, states: &[&Tensor]) -> Result<Vec<Tensor>> {
    Ok(vec![direction.activate(0, &input.add(&direction.feedback(states[0], 0, 1)?)?)?])
}

fn gru_step(direction: &Direction, input: &Tensor, states: &[&Tensor]) -> Result<Vec<Tensor>> {
    let state = states[0];
    let resets_after = direction.call.flag("linear_before_reset", false)?;
    let feedback = direction.feedback(state, 0, if resets_after { 3 } else { 2 })?;
    let gate =
        |gate| direction.activate(0, &direction.gates(input, gate, 1)?.add(&direction.gates(&feedback, gate, 1)?)?);
    let (update, reset) = (gate(0)?, gate(1)?);
    let recalled = if resets_after {
        direction.gates(&feedback, 2, 1)?.mul(&reset)?
    } else {
        direction.feedback(&state.mul(&reset)?, 2, 1)?
    };
    let candidate = direction.activate(1, &direction.gates(input, 2, 1)?.add(&recalled)?)?;
    Ok(vec![candidate.add(&state.sub(&candidate)?.mul(&update)?)?])
}

fn lstm_step(direction: &Direction, input: &Tensor, states: &[&Tensor]) -> Result<Vec<Tensor>> {
    let sums = input.add(&direction.feedback(states[0], 0, 4)?)?;
    let cell = states[1];
    let gate = |gate, cell: &Tensor| {
        let peek = direction.peepholes.as_ref().map(|peepholes| direction.gates(peepholes, gate, 1)?.mul(cell));
        direction.activate(0, &plus(direction.gates(&sums, gate, 1)?, peek.transpose()?.as_ref())?)
    };
    let admit = gate(0, cell)?;
    let keep = if direction.call.flag("input_forget", false)? { admit.neg()?.add_scalar(1.0)? } else { gate(2, cell)? };
    let cell = keep.mul(cell)?.add(&admit.mul(&direction.activate(1, &direction.gates(&sums, 3, 1)?)?)?)?;
    Ok(vec![gate(1, &cell)?.mul(&direction.activate(2, &cell)?)?, cell])
}

/// The activations of all directions. Only those that have an alpha or a beta use up one from the node's lists.
fn activations<'a>(call: &'a Call, cell: &Cell, directions: usize) -> Result<Vec<Activation<'a>>> {
    let count = cell.activations.len() * directions;
    let names: Vec<_> = match call.texts("activations")? {
        Some(names) => names.iter().map(String::as_str).collect(),
        None => cell.activations.repeat(directions),
    };
    require!(names.len() >= count, Format, "it names {} activations, not {count}", names.len());
    let list = |name| call.floats(name).map(|list| list.unwrap_or_default().iter().copied().map(f64::from));
    let (mut alphas, mut betas) = (list("activation_alpha")?, list("activation_beta")?);
    let with_parameters = |name: &'a str| match &*name.to_ascii_lowercase() {
        "affine" | "scaledtanh" | "hardsigmoid" => (name, alphas.next(), betas.next()),
        "leakyrelu" | "thresholdedrelu" | "elu" => (name, alphas.next(), None),
        _ => (name, None, None),
    };
    Ok(names.into_iter().map(with_parameters).collect())
}

fn recur(call: &Call, cell: &Cell) -> Result<Vec<Tensor>> {
    let batch_first = call.flag("layout", false)?;
    let batch_second = |x: Tensor| if batch_first { x.swap_axes(0, 1) } else { Ok(x) };
    let x = batch_second(widened(&call.tensor(0)?)?)?;
    let lengths = call.optional(4)?;
    let [steps, batch, _] = dims(&x)?;
    let [directions, rows, hidden] = dims(&call.tensor(2)?)?;
    let backwards: &[bool] = match call.choice("direction", &["forward", "reverse", "bidirectional"])? {
        "bidirectional" => &[false, true],
        way => &[way == "reverse"],
    };
    let fits = directions == backwards.len()
        && rows == product(&[cell.gates, hidden])
        && dims::<3>(&call.tensor(1)?)?[1] == rows;
    require!(fits, Shape, "its weights are not those of {} directions of {} gates", backwards.len(), cell.gates);
    let activations = activations(call, cell, directions)?;
    let mut results = vec![Vec::new(); 1 + cell.states];
    call.interpreter.budget.spend(product(&[steps, directions]) as u64)?;
    for (number, &is_backward) in backwards.iter().enumerate() {
        let own = |x: Tensor| widened(&x.select(0, number as isize)?);
        let part = |index| call.optional(index)?.map(own).transpose();
        let bias = |half| part(3)?.map(|bias| bias.narrow(0, half * rows, rows)).transpose();
        let activations = &activations[number * cell.activations.len()..];
        let direction = Direction {
            call,
            hidden,
            recurrence: own(call.tensor(2)?)?.t()?,
            bias: bias(1)?,
            peepholes: part(7)?,
            activations,
        };
        let initial = |state| match call.optional(5 + state)? {
            Some(given) => own(batch_second(given)?)?.broadcast_to(&[batch, hidden]),
            None => repeated(0.0, &[batch, hidden], &x),
        };
        let in_order = |x: Tensor| match &lengths {
            _ if !is_backward => Ok(x),
            Some(lengths) => reversed_within(&x, 0, 1, lengths),
            None => x.flip(&[0]),
        };
        let inputs = in_order(x.linear(&own(call.tensor(1)?)?.t()?, bias(0)?.as_ref())?)?;
        let first = (0..cell.states).map(initial).collect::<Result<Vec<_>>>()?;
        let (history, states) = run_steps(cell, &direction, &inputs, &first)?;
        results.iter_mut().zip([in_order(history)?].into_iter().chain(states)).for_each(|(all, own)| all.push(own));
    }
    let output = |(index, parts): (usize, &Vec<Tensor>)| {
        let joined = match (index, batch_first) {
            (0, true) => stack(parts, 2)?.swap_axes(0, 1)?,
            _ => stack(parts, usize::from(index == 0 || batch_first))?,
        };
        joined.cast(call.kind_at(0)?.dtype())
    };
    results.iter().enumerate().map(output).collect()
}

/// The first state after each step, and all the last states. Past its length a sequence gives zeros and keeps its states.
fn run_steps(cell: &Cell, direction: &Direction, inputs: &Tensor, first: &[Tensor]) -> Result<(Tensor, Vec<Tensor>)> {
    let steps = inputs.shape()[0];
    let mut scanned = vec![inputs.clone()];
    if let Some(lengths) = direction.call.optional(4)? {
        let numbers = like(&positions(steps, &lengths)?, &lengths)?;
        scanned.push(along(&lengths, 1, 3)?.le(&along(&numbers, 0, 3)?)?);
    }
    let step = |states: &[&Tensor], rows: &[&Tensor]| {
        let mut next = (cell.step)(direction, rows[0], states)?;
        let mut output = next[0].clone();
        if let Some(is_over) = rows.get(1) {
            output = output.mask_fill(is_over, 0.0)?;
            next = states.iter().zip(&next).map(|(old, new)| is_over.where_cond(old, new)).collect::<Result<_>>()?;
        }
        Ok((next, vec![output]))
    };
    let (last, mut history) = scan(step, &refs(first), &refs(&scanned), steps)?;
    Ok((history.swap_remove(0), last))
}
