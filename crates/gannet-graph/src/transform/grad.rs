//! The backward pass of a function, as a function.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;

use gannet_core::autograd::{self, Backward, Grad, Grads, is_recording, with_recording};
use gannet_core::ir::{self, Action, Argument, Func, Slot, ValueId};
use gannet_core::{Result, Tensor};

use crate::refs;
use crate::subroutine::{Subroutine, packed, splat};

/// What has come back to one result.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Arrival {
    Nothing,
    /// A gradient in which every element counts.
    Whole,
    /// A gradient and its mask.
    Masked,
}

/// All that a backward pass depends on, besides values.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Request {
    pub(crate) arrivals: Vec<Arrival>,
    /// For each input, whether its gradient is wanted, and whether with its mask.
    pub(crate) wanted: Vec<bool>,
    pub(crate) wants_masks: Vec<bool>,
    /// Whether it will be differentiated in turn.
    pub(crate) is_recorded: bool,
    checks_nan: bool,
}

/// What a backward pass takes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Source {
    /// The forward function's input at this place.
    Input(usize),
    /// The value at this place among those that were saved.
    Saved(usize),
    /// The gradient of the result at this place.
    Gradient(usize),
    Mask(usize),
}

/// Where the gradient of one input is among a backward pass's results.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct GradientPort {
    pub(crate) gradient: usize,
    pub(crate) mask: Option<usize>,
}

impl GradientPort {
    /// The places that follow `count` results, which it adds to that.
    pub(crate) fn after(count: &mut usize, has_mask: bool) -> Self {
        let gradient = *count;
        *count += if has_mask { 2 } else { 1 };
        Self { gradient, mask: has_mask.then_some(gradient + 1) }
    }
}

/// A backward pass.
pub(crate) struct Pullback {
    pub(crate) body: Subroutine,
    pub(crate) sources: Vec<Source>,
    /// For each input of the forward function; `None` where no gradient arrives.
    pub(crate) found: Vec<Option<GradientPort>>,
}

impl Request {
    /// What `cx` asks of an op whose inputs from `first` on are those of a function.
    pub(crate) fn of(cx: &Backward, first: usize) -> Self {
        let arrival = |(gradient, mask): (&Option<Tensor>, &Option<Tensor>)| match (gradient, mask) {
            (None, _) => Arrival::Nothing,
            (Some(_), None) => Arrival::Whole,
            (Some(_), Some(_)) => Arrival::Masked,
        };
        Self {
            arrivals: cx.grads().iter().zip(cx.masks()).map(arrival).collect(),
            wanted: cx.wanted()[first..].to_vec(),
            wants_masks: (first..cx.wanted().len()).map(|input| cx.wants_mask(input)).collect(),
            is_recorded: is_recording(),
            checks_nan: ir::checks_nan(),
        }
    }

    /// The gradients and masks that have arrived, in order.
    pub(crate) fn cotangents(&self) -> Vec<Source> {
        let mut sources = Vec::new();
        for (port, &arrival) in self.arrivals.iter().enumerate() {
            if arrival != Arrival::Nothing {
                sources.push(Source::Gradient(port));
            }
            if arrival == Arrival::Masked {
                sources.push(Source::Mask(port));
            }
        }
        sources
    }

    /// The gradients of `inputs`, given `outputs` that were recorded from them and tensors for [`Self::cotangents`].
    pub(crate) fn pull(&self, outputs: Vec<Tensor>, inputs: &[&Tensor], cotangents: &[&Tensor]) -> Result<Grads> {
        let mut cotangents = cotangents.iter().copied().cloned();
        let mut seeds = Vec::new();
        for (output, &arrival) in outputs.into_iter().zip(&self.arrivals) {
            if arrival != Arrival::Nothing
                && let Some(gradient) = cotangents.next()
            {
                let mask = if arrival == Arrival::Masked { cotangents.next() } else { None };
                seeds.push((output, Grad::masked(gradient, mask.map(|mask| mask.detach()))));
            }
        }
        let target = |(&input, &wanted): (&&Tensor, &bool)| if wanted { input.clone() } else { input.detach() };
        let targets: Vec<_> = inputs.iter().zip(&self.wanted).map(target).collect();
        autograd::pull(seeds, &refs(&targets), &self.wants_masks)
    }
}

/// A whole gradient, and its mask unless every element counts.
fn into_parts(grad: Grad) -> (Tensor, Option<Tensor>) {
    match grad {
        Grad::Dense(gradient) => (gradient, None),
        Grad::Masked { gradient, mask } => (gradient, Some(mask)),
        Grad::Window(..) | Grad::Indexed { .. } => unreachable!("a backward pass gives dense gradients"),
    }
}

/// The gradient of an input like `spec` and, if `with_mask`, its mask. Where they go without saying, they are made.
pub(crate) fn as_tensors(grad: Option<Grad>, spec: &ir::Spec, with_mask: bool) -> Result<Vec<Tensor>> {
    Ok(match (grad.map(into_parts), with_mask) {
        (None, false) => vec![splat(spec, 0.0)?],
        (None, true) => vec![splat(spec, 0.0)?, splat(spec, 0.0)?],
        (Some((gradient, _)), false) => vec![gradient],
        (Some((gradient, None)), true) => vec![gradient, autograd::whole_mask(spec)?],
        // Masks add up along a loop, and must not overflow.
        (Some((gradient, Some(mask))), true) => vec![gradient, mask.detach().sign()?],
    })
}

/// What `cx` has for a gradient or a mask. Where no gradient arrived, both are zeros.
pub(crate) fn cotangent(cx: &Backward, source: Source) -> Result<Tensor> {
    match source {
        Source::Mask(port) if cx.grads()[port].is_some() => cx.mask_or_ones(port),
        Source::Gradient(port) | Source::Mask(port) => cx.grad_of(port),
        Source::Input(input) => cx.input(input),
        Source::Saved(port) => cx.output(port),
    }
}

/// The gradients among `results`.
pub(crate) fn gradients(found: &[Option<GradientPort>], results: &[Tensor]) -> Grads {
    let grad =
        |GradientPort { gradient, mask }| Grad::masked(results[gradient].clone(), mask.map(|at| results[at].detach()));
    found.iter().map(|found| found.map(grad)).collect()
}

/// The computed values that the derivatives of `func` read.
pub(crate) fn values_to_save(func: &Func) -> Vec<ValueId> {
    let mut is_saved = vec![false; func.specs.len()];
    for node in &func.nodes {
        let (op, inputs) = match &node.action {
            Action::Op(op) => (op, &node.operands[..]),
            Action::Derivative(op) => (op, &node.operands[..node.operands.len() - node.results.len()]),
            _ => continue,
        };
        let tracked: Vec<_> = inputs.iter().map(|input| input.flows).collect();
        let inputs = inputs.iter().enumerate().map(|(index, input)| (Slot::Input(index), input.value));
        let outputs = node.results.clone().enumerate().map(|(port, value)| (Slot::Output(port), value));
        for (slot, value) in inputs.chain(outputs) {
            if tracked.contains(&true) && op.saves(slot, &tracked) {
                is_saved[func.base_of(value)] = true;
            }
        }
    }
    (0..func.specs.len())
        .filter(|&value| is_saved[value] && matches!(func.producer(value).action, Action::Op(_)))
        .collect()
}

/// The backward pass of `func`. It takes the values in `saved`, and computes any others that it needs again.
pub(crate) fn pull_back(func: &Func, request: &Request, saved: &[ValueId]) -> Result<Pullback> {
    let mut sources: Vec<_> = (0..func.inputs.len()).map(Source::Input).collect();
    sources.extend(request.cotangents());
    let argument = |source: &Source| match *source {
        Source::Gradient(port) | Source::Mask(port) => {
            Argument { spec: packed(&func.specs[func.results[port].value]), tracked: request.is_recorded }
        }
        Source::Input(at) | Source::Saved(at) => {
            Argument { spec: func.specs[func.inputs[at]].rebased(), tracked: request.is_recorded || request.wanted[at] }
        }
    };
    let arguments: Vec<_> = sources.iter().map(argument).collect();

    // Both passes are traced as one function, from which the saved values then cut the forward one off.
    let replayed = RefCell::new(HashMap::new());
    let found = RefCell::new(Vec::new());
    let last_forward = Cell::new(0);
    let both = Func::closed_whole(&arguments, &|arguments| {
        let (inputs, cotangents) = arguments.split_at(func.inputs.len());
        let mut forward = |node: &ir::Node, operands: &[&Tensor]| {
            let results = node.apply(operands)?;
            for (value, symbol) in node.results.clone().zip(results.iter().map(ir::symbol)) {
                let Some(symbol) = symbol else { continue };
                replayed.borrow_mut().insert(value, symbol.value);
                last_forward.update(|last| last.max(symbol.value));
            }
            Ok(results)
        };
        let context = ir::Context { recording: true, checks_nan: false, ..ir::Context::current() };
        let outputs = context.scope(|| func.interpret(inputs, &mut forward))?;
        let mut results = Vec::new();
        for grad in with_recording(request.is_recorded, || request.pull(outputs, inputs, cotangents))? {
            found.borrow_mut().push(grad.map(into_parts).map(|(gradient, mask)| {
                let found = GradientPort { gradient: results.len(), mask: mask.as_ref().map(|_| results.len() + 1) };
                results.push(if request.is_recorded { gradient } else { gradient.detach() });
                results.extend(mask.map(|mask| mask.detach()));
                found
            }));
        }
        Ok(results)
    })?;

    let mut source_of: HashMap<_, _> = both.inputs.iter().copied().zip(sources).collect();
    let mut given = Vec::new();
    for (place, value) in saved.iter().enumerate() {
        if let Some(&value) = replayed.borrow().get(value) {
            source_of.entry(value).or_insert(Source::Saved(place));
            given.push(value);
        }
    }
    let backward_nodes = both.producers.get(last_forward.get()).map_or(0, |node| node + 1)..both.nodes.len();
    let part = both.extract(&[], &given, &both.results, backward_nodes);
    let sources = part.inputs.iter().map(|value| source_of[value]).collect();
    Ok(Pullback { body: Subroutine::new(part.func), sources, found: found.take() })
}
