//! The batched form of each op. An op with no rule here is mapped through its decomposition, or example by example.

use std::sync::Arc;

use gannet_core::ir::{self, Op};
use gannet_core::ops::elementwise::Map;
use gannet_core::ops::{
    Assemble, ConvRole, Convolution, IndexSelect, MatMul, MaxPool, Resample, View, Window, assemble,
};
use gannet_core::{Result, Tensor, error};
use gannet_kernels::{Dims, MAX_RANK};

use crate::tracer::{self, Vars};
use crate::vmap::{Batch, with_axis_first};
use crate::{refs, replay};

/// The outputs of `op` for every example, on their first axis. At least one input is mapped.
pub(crate) fn apply(op: &Arc<dyn Op>, batch: &Batch) -> Result<Vec<Tensor>> {
    let first = &batch.inputs[0];
    let output = if op.downcast::<Map>().is_some() {
        let rank = (0..batch.inputs.len()).map(|input| batch.example_shape(input).len()).max().unwrap_or(0);
        let inputs = (0..batch.inputs.len()).map(|input| aligned(batch, input, rank)).collect::<Result<Vec<_>>>()?;
        return replay::apply(op, &refs(&inputs));
    } else if let Some(view) = op.downcast::<View>() {
        match view {
            View::Broadcast(shape) => {
                aligned(batch, 0, shape.len())?.broadcast_to(&with_examples(batch.size, shape)?)?
            }
            _ => ir::apply(shifted(view, batch.size)?, &[first])?,
        }
    } else if let Some(batched) = op.batched() {
        return replay::apply(&batched.into(), &refs(&all_repeated(batch)?));
    } else if let (Some(lookup), false) = (op.downcast::<IndexSelect>(), batch.mapped[0]) {
        let found = replay::apply(op, &refs(batch.inputs))?.swap_remove(0);
        with_axis_first(&found, lookup.axis as isize)?
    } else if let Some(images) = image_operands(&**op, batch) {
        return as_more_images(op, batch, images);
    } else if op.downcast::<MatMul>().is_some() {
        product(batch)?
    } else if let Some(whole) = op.downcast::<Assemble>() {
        let window = |window: &Window| {
            window.views().iter().map(|view| shifted(view, batch.size)).collect::<Result<Vec<_>>>().map(Window::of)
        };
        let parts = all_repeated(batch)?;
        let windows = whole.windows.iter().map(window).collect::<Result<_>>()?;
        assemble(op.name(), &with_examples(batch.size, &whole.shape)?, windows, &refs(&parts))?
    } else {
        return without_rule(op, batch);
    };
    Ok(vec![output])
}

fn all_repeated(batch: &Batch) -> Result<Vec<Tensor>> {
    (0..batch.inputs.len()).map(|input| batch.repeated(input)).collect()
}

/// How many leading operands are stacks of images, if `op` treats each image alone and the rest are shared.
fn image_operands(op: &dyn Op, batch: &Batch) -> Option<usize> {
    if op.downcast::<MaxPool>().is_some() || op.downcast::<Resample>().is_some() {
        return Some(batch.inputs.len());
    }
    let per_image =
        op.downcast::<Convolution>().is_some_and(|conv| matches!(conv.role, ConvRole::Forward | ConvRole::Transposed));
    (per_image && !batch.mapped[1..].contains(&true)).then_some(1)
}

/// Runs `op` once, on the images of all examples.
fn as_more_images(op: &Arc<dyn Op>, batch: &Batch, images: usize) -> Result<Vec<Tensor>> {
    let (count, mut inputs) = (batch.example_shape(0)[0], batch.inputs.to_vec());
    let reshaped = |x: &Tensor, leading: &[usize]| {
        ir::apply(View::Reshape(leading.iter().chain(&x.shape()[x.rank() - 3..]).copied().collect()), &[x])
    };
    for (index, input) in inputs.iter_mut().enumerate().take(images) {
        let repeated = batch.repeated(index)?;
        *input = reshaped(&repeated, &[batch.size * count])?;
    }
    replay::apply(op, &refs(&inputs))?.iter().map(|output| reshaped(output, &[batch.size, count])).collect()
}

fn with_examples(size: usize, shape: &[usize]) -> Result<Dims> {
    let shape: Dims = [size].into_iter().chain(shape.iter().copied()).collect();
    (shape.len() <= MAX_RANK)
        .then_some(shape)
        .ok_or_else(|| error!(Shape, "vmap", "a batched tensor would have more than {MAX_RANK} axes"))
}

/// An input with axes of length 1 after the examples, so that it broadcasts as one of `rank` axes would.
fn aligned(batch: &Batch, input: usize, rank: usize) -> Result<Tensor> {
    let missing = if batch.mapped[input] { rank - batch.example_shape(input).len() } else { 0 };
    (0..missing).try_fold(batch.inputs[input].clone(), |tensor, _| tensor.unsqueeze(1))
}

/// A view that is not a broadcast, leaving a new first axis alone.
fn shifted(view: &View, size: usize) -> Result<View> {
    Ok(match view {
        View::Reshape(shape) => View::Reshape(with_examples(size, shape)?),
        View::Permute(order) => View::Permute([0].into_iter().chain(order.iter().map(|axis| axis + 1)).collect()),
        &View::Slice { axis, start, len, step } => View::Slice { axis: axis + 1, start, len, step },
        other => other.clone(),
    })
}

fn product(batch: &Batch) -> Result<Tensor> {
    let rank = batch.example_shape(0).len().max(batch.example_shape(1).len());
    let (a, b) = (aligned(batch, 0, rank)?, aligned(batch, 1, rank)?);
    match batch.inputs.get(2) {
        None => a.matmul(&b),
        Some(bias) if !batch.mapped[2] => a.linear(&b, Some(bias)),
        Some(_) => a.matmul(&b)?.add(&aligned(batch, 2, rank)?),
    }
}

fn without_rule(op: &Arc<dyn Op>, batch: &Batch) -> Result<Vec<Tensor>> {
    let direct = |inputs: &[Tensor]| replay::apply(op, &refs(inputs));
    let mut arguments = batch.example_arguments()?;
    arguments.iter_mut().for_each(|argument| argument.tracked = false);
    let specs = tracer::trace(&arguments, Vars::ReadOnly, &direct)?.specs();
    if batch.size == 0 {
        return specs
            .iter()
            .map(|spec| {
                gannet_core::with_default_device(spec.device, || {
                    Tensor::zeros(&with_examples(0, spec.shape())?, spec.dtype)
                })
            })
            .collect();
    }
    // A decomposition serves if it gives every output, and not through the op itself.
    let decomposed = |inputs: &[Tensor]| op.decompose(&refs(inputs)).unwrap_or_else(|| Ok(Vec::new()));
    let serves = tracer::trace(&arguments, Vars::ReadOnly, &decomposed).is_ok_and(|trace| {
        let alike = |(a, b): (&ir::Spec, &ir::Spec)| (a.dtype, a.shape()) == (b.dtype, b.shape());
        trace.results.len() == specs.len()
            && trace.specs().iter().zip(&specs).all(alike)
            && trace.graph.nodes().all(|node| node.name() != op.name())
    });
    if serves { batch.map(&decomposed) } else { batch.one_by_one(&direct) }
}
