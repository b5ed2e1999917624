//! The backward pass of a loop: another loop, in the other direction, over the history of the first.
//!
//! It carries the gradient of the carry, and the running totals of the invariants' gradients. The former has a
//! mask unless every element counts at every step.

use std::ops::Range;
use std::sync::Arc;

use gannet_base::Length;
use gannet_base::dtype::properties;
use gannet_core::autograd::{Backward, Grad, Grads};
use gannet_core::ir::{self, Argument, Func, Producer, Spec};
use gannet_core::ops::{IndexAdd, Scatter};
use gannet_core::{Result, Tensor};

use super::looping::{Body, History, Loop};
use crate::refs;
use crate::subroutine::{packed, splat};
use crate::transform::grad::{self, Arrival, GradientPort, Pullback, Request, Source, pull_back};

/// What the reversed loop is given for one input.
#[derive(Clone, Copy, PartialEq)]
enum Feed {
    /// An input, an output (as `Saved`) or a cotangent of the forward loop.
    From(Source),
    /// The zeros that a total for this input starts from.
    Zeros(usize),
}

pub(super) struct Reversal {
    body: Arc<Body>,
    feeds: Vec<Feed>,
    /// Where each input's gradient is among the reversed loop's outputs.
    found: Vec<Option<GradientPort>>,
}

pub(super) fn backward(forward: &Loop, length: Length, cx: &Backward) -> Result<Grads> {
    let Some(reversal) = reversal(&forward.body, Request::of(cx, 0))? else {
        // A user's derivative reads values or `Var`s, or there is none, which this way is told.
        return cx.through_function(&|inputs| forward.unrolled(inputs, ir::fixed_length(length)));
    };
    let feed = |feed: &Feed| match *feed {
        Feed::From(source) => grad::cotangent(cx, source),
        Feed::Zeros(input) => splat(&total_for(cx.spec(input)), 0.0),
    };
    let inputs = reversal.feeds.iter().map(feed).collect::<Result<Vec<_>>>()?;
    let reversed = Loop { body: reversal.body.clone(), length: Some(length), reverse: !forward.reverse };
    let outputs = reversed.apply(&refs(&inputs))?;
    let grad = |(input, found): (usize, &Option<GradientPort>)| {
        let Some(GradientPort { gradient, mask }) = found.filter(|_| cx.wanted()[input]) else { return Ok(None) };
        let dtype = cx.spec(input).dtype;
        let mask = mask.filter(|_| cx.wants_mask(input)).map(|mask| outputs[mask].detach().cast(dtype)).transpose()?;
        Ok(Some(Grad::masked(outputs[gradient].cast(dtype)?, mask)))
    };
    reversal.found.iter().enumerate().map(grad).collect()
}

/// What `cx` asks of a loop whose body with history is `body`, without the inputs that no gradient reaches.
pub(super) fn reached(body: &Body, cx: &Backward) -> Result<Request> {
    let mut request = Request::of(cx, 0);
    let mut of_steps = request.clone();
    of_steps.arrivals.resize(body.step.func.results.len(), Arrival::Nothing);
    let reversal = match reversal(body, of_steps.clone())? {
        Some(reversal) => reversal,
        // Made again for its error.
        None => Arc::new(reverse(body, of_steps)?),
    };
    request.wanted.iter_mut().zip(&reversal.found).for_each(|(wanted, found)| *wanted &= found.is_some());
    Ok(request)
}

/// `None` if the backward pass of a step cannot be traced by itself.
fn reversal(body: &Body, request: Request) -> Result<Option<Arc<Reversal>>> {
    let make = || Ok((request.clone(), reverse(body, request.clone()).ok().map(Arc::new)));
    body.reversals.get(|known| *known == request, make)
}

/// A half-precision total would stop growing after a few hundred steps.
fn total_for(spec: &Spec) -> Spec {
    Spec { dtype: properties(spec.dtype).compute, ..packed(spec) }
}

/// `total + gradient`. The gradient of a lookup is added only where it is not zero, so a step costs what it looked up.
fn accumulated(total: &Tensor, gradient: &Tensor) -> Result<Tensor> {
    let is_zeros = |x: &Tensor| {
        let first = || (0..x.rank()).try_fold(x.clone(), |x, _| x.select(0, 0))?.item::<f64>();
        ir::symbol(x).is_none() && x.strides().iter().all(|&stride| stride == 0) && first() == Ok(0.0)
    };
    if let Some(Producer { op, inputs }) = ir::producer(gradient)
        && (op.downcast::<IndexAdd>().is_some() || op.downcast::<Scatter>().is_some_and(|scatter| scatter.add))
        && gradient.dtype() == total.dtype()
        && is_zeros(&inputs[0])
    {
        return Ok(ir::apply_shared(op, &[total, &inputs[1], &inputs[2]])?.swap_remove(0));
    }
    total.add(&gradient.cast(total.dtype())?)
}

/// The backward pass of one step, and the request for it in which all that can arrive at the carry has.
fn of_one_step(body: &Body, history: &History, mut request: Request) -> Result<(Pullback, Request)> {
    let func = &body.step.func;
    let carry = body.carry();
    body.propagate(&mut request.wanted, &|marks| func.tracked_results(marks));
    for (port, input) in carry.clone().enumerate() {
        request.wants_masks[input] = request.wanted[input];
        if !request.wanted[input] {
            request.arrivals[port] = Arrival::Nothing;
        }
    }
    // What will be differentiated again must be computed from the carry, through which gradients flow.
    let saved: Vec<_> = history.saved.iter().filter(|_| !request.is_recorded).map(|saved| saved.0).collect();
    loop {
        let pullback = pull_back(func, &request, &saved)?;
        let mut is_settled = true;
        for (arrival, found) in request.arrivals.iter_mut().zip(&pullback.found[carry.clone()]) {
            let stays = match *arrival {
                Arrival::Nothing => found.is_none(),
                Arrival::Whole => found.is_some_and(|found| found.mask.is_none()),
                Arrival::Masked => true,
            };
            if !stays {
                *arrival = Arrival::Masked;
                is_settled = false;
            }
        }
        if is_settled {
            return Ok((pullback, request));
        }
    }
}

/// Where each input's gradient is among the reversed loop's outputs, and what that loop's carry starts from.
///
/// It carries the totals for the invariants and then the gradients of the `carry`. It stacks the gradients of the rows.
fn place_gradients(
    pullback: &Pullback,
    request: &Request,
    carry: Range<usize>,
) -> (Vec<Option<GradientPort>>, Vec<Feed>) {
    let mut ports = vec![None; pullback.found.len()];
    let mut carried = Vec::new();
    let mut count = 0;
    for (input, (port, of_step)) in ports.iter_mut().zip(&pullback.found).enumerate() {
        if carry.contains(&input) {
            let output = input - carry.start;
            let arrival = request.arrivals[output];
            if arrival != Arrival::Nothing {
                *port = Some(GradientPort::after(&mut count, arrival == Arrival::Masked));
                carried.push(Feed::From(Source::Gradient(output)));
            }
            if arrival == Arrival::Masked {
                carried.push(Feed::From(Source::Mask(output)));
            }
        } else if let Some(of_step) = of_step {
            *port = Some(GradientPort::after(&mut count, of_step.mask.is_some()));
            if input < carry.start {
                carried.resize(count, Feed::Zeros(input));
            }
        }
    }
    (ports, carried)
}

fn reverse(body: &Body, request: Request) -> Result<Reversal> {
    let func = &body.step.func;
    let carry = body.carry();
    let history = body.history.as_ref().expect("a loop that is reversed has kept its history");
    let (pullback, request) = of_one_step(body, history, request)?;
    let input_specs = func.input_specs();
    let (found, carried) = place_gradients(&pullback, &request, carry.clone());

    let feed_of = |source: &Source| match *source {
        Source::Input(input) if carry.contains(&input) => Source::Saved(history.carries[input - carry.start]),
        Source::Saved(place) => Source::Saved(history.saved[place].1),
        other => other,
    };
    let needed: Vec<_> = pullback.sources.iter().map(feed_of).map(Feed::From).collect();
    let is_invariant = |feed: &&Feed| matches!(feed, Feed::From(Source::Input(input)) if *input < carry.start);
    let mut feeds: Vec<_> = needed.iter().filter(is_invariant).copied().collect();
    let invariants = feeds.len();
    feeds.extend(&carried);
    feeds.extend(needed.iter().filter(|feed| !is_invariant(feed) && !carried.contains(feed)));

    let argument = |feed: &Feed| {
        let spec = match *feed {
            Feed::Zeros(input) => total_for(&input_specs[input]),
            Feed::From(Source::Input(input)) => input_specs[input].rebased(),
            Feed::From(Source::Saved(port) | Source::Gradient(port) | Source::Mask(port)) => {
                packed(&func.specs[func.results[port].value])
            }
        };
        Argument { spec, tracked: request.is_recorded }
    };
    let step = Func::closed_whole(&feeds.iter().map(argument).collect::<Vec<_>>(), &|arguments| {
        let given =
            |feed: &Feed| arguments[feeds.iter().position(|own| own == feed).expect("all that is needed is fed")];
        let pulled = pullback.body.func.call(&needed.iter().map(given).collect::<Vec<_>>())?;
        let mut results = Vec::new();
        for (input, grad) in grad::gradients(&pullback.found, &pulled).into_iter().enumerate() {
            let Some(GradientPort { mask, .. }) = found[input] else { continue };
            for part in grad::as_tensors(grad, &input_specs[input], mask.is_some())? {
                if input < carry.start {
                    let total = arguments[invariants + results.len()];
                    results.push(accumulated(total, &part)?);
                } else {
                    results.push(part);
                }
            }
        }
        Ok(results)
    })?;
    // The forward loop has checked every index.
    let step = step.extract(&step.inputs, &[], &step.results, 0..0).func;
    Ok(Reversal { body: Body::new(step, invariants, carried.len(), None), feeds, found })
}
