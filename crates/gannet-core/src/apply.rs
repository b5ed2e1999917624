//! The one dispatch point: check, then run or record, then attach the derivative.

use std::sync::Arc;

use gannet_kernels as kernels;
use smallvec::{SmallVec, smallvec};

use crate::autograd::{self, no_grad};
use crate::op::{Op, Outputs, Spec, Specs};
use crate::storage::{self, spec, symbol};
use crate::{Device, Error, Result, Tensor, backend, nan_check, trace};

/// Applies `op` and returns its first output.
#[inline]
#[track_caller]
pub fn apply(op: impl Op, inputs: &[&Tensor]) -> Result<Tensor> {
    Ok(apply_multi(op, inputs)?.swap_remove(0))
}

/// Applies `op` and returns all its outputs.
#[inline]
#[track_caller]
pub fn apply_multi(op: impl Op, inputs: &[&Tensor]) -> Result<Outputs> {
    if autograd::will_record(inputs) || any_traced(inputs) {
        return apply_shared(Arc::new(op), inputs);
    }
    execute(&op, inputs, 0)
}

/// [`apply`] for an op whose one output is known to be just like its first input, which is packed. That spares tiny
/// tensors the shape rule, which takes longer than their arithmetic.
#[inline]
#[track_caller]
pub(crate) fn apply_like(op: impl Op, inputs: &[&Tensor]) -> Result<Tensor> {
    let on_cpu = inputs.iter().all(|input| input.device().is_cpu());
    if !on_cpu || autograd::will_record(inputs) || any_traced(inputs) || nan_check::checks_nan() {
        return apply(op, inputs);
    }
    storage::run_kernel_like(&op, inputs)
}

/// [`apply_multi`] for an op that is already behind a pointer.
#[track_caller]
pub fn apply_shared(op: Arc<dyn Op>, inputs: &[&Tensor]) -> Result<Outputs> {
    let mut outputs = match any_traced(inputs) {
        true if lacks_kernel(&*op, inputs)? => decomposed(&*op, inputs)?,
        true => trace::record(&op, inputs)?,
        false => execute(&*op, inputs, 0)?,
    };
    if autograd::will_record(inputs) {
        autograd::record(op, inputs, &mut outputs);
    }
    Ok(outputs)
}

/// Applies an op that has no kernel: its decomposition runs untracked, and the whole is one autodiff node.
#[track_caller]
pub fn apply_composite(op: impl Op, inputs: &[&Tensor]) -> Result<Outputs> {
    let mut outputs = decomposed(&op, inputs)?;
    if autograd::will_record(inputs) {
        autograd::record(Arc::new(op), inputs, &mut outputs);
    }
    Ok(outputs)
}

#[track_caller]
fn decomposed(op: &dyn Op, inputs: &[&Tensor]) -> Result<Outputs> {
    let _blame = nan_check::Blame::call_of(op.name());
    let missing = || error!(Unsupported, op.name(), "it has no kernel for {}", inputs[0].device());
    Ok(no_grad(|| op.decompose(inputs)).ok_or_else(missing)??.iter().map(Tensor::detach).collect())
}

/// Applies `op` to `state` followed by `others`, and replaces `state` by the outputs. A tensor that nothing else
/// shares is overwritten where the op allows it; any other is left as it was for those who hold it.
#[track_caller]
pub fn apply_in_place(op: impl Op, state: &mut [Tensor], others: &[&Tensor]) -> Result<()> {
    let inputs: SmallVec<[&Tensor; 4]> = state.iter().chain(others.iter().copied()).collect();
    let outputs = match autograd::will_record(&inputs) || any_traced(&inputs) {
        true => apply_shared(Arc::new(op), &inputs)?,
        false => execute(&op, &inputs, state.len())?,
    };
    drop(inputs);
    state.iter_mut().zip(outputs).for_each(|(old, new)| *old = new);
    Ok(())
}

#[inline]
fn any_traced(inputs: &[&Tensor]) -> bool {
    inputs.iter().any(|input| symbol(input).is_some())
}

/// The device of all of `inputs`, or `op`'s error.
#[inline]
pub(crate) fn common_device(op: &'static str, inputs: &[&Tensor]) -> Result<Device> {
    if inputs.iter().all(|input| input.device().is_cpu()) {
        return Ok(Device::Cpu);
    }
    let (first, device) = (inputs[0].shape(), inputs[0].device());
    match inputs.iter().find(|input| input.device() != device) {
        Some(other) => {
            let (shape, elsewhere) = (other.shape(), other.device());
            Err(error!(Device, op, "{first:?} is on {device} but {shape:?} is on {elsewhere}; move one with `to`"))
        }
        None => Ok(device),
    }
}

/// The specs of `inputs` as the kernel of `op` gets them.
fn readable_specs(op: &dyn Op, inputs: &[&Tensor]) -> Vec<Spec> {
    let readable = |(index, spec): (usize, &Spec)| Spec {
        layout: op.relayout(index, &spec.layout).unwrap_or(spec.layout),
        ..*spec
    };
    inputs.iter().map(|input| spec(input)).enumerate().map(readable).collect()
}

/// What `op` gives on `inputs`, without running it.
pub fn output_specs(op: &dyn Op, inputs: &[&Tensor]) -> Result<Specs> {
    if let [input] = inputs
        && let Some(layout) = op.view(&spec(input).layout)
    {
        return Spec { layout, ..*spec(input) }.alone();
    }
    let device = op.destination().unwrap_or(common_device(op.name(), inputs)?);
    let specs = op.infer(&readable_specs(op, inputs).iter().collect::<Vec<_>>())?;
    Ok(specs.iter().map(|spec| spec.on(device)).collect())
}

/// Whether `op` has to be traced as its decomposition.
fn lacks_kernel(op: &dyn Op, inputs: &[&Tensor]) -> Result<bool> {
    let is_view = || matches!(inputs, [input] if op.view(&spec(input).layout).is_some());
    if common_device(op.name(), inputs)?.is_cpu() || op.destination().is_some() || is_view() {
        return Ok(false);
    }
    Ok(!backend::has_kernel(op, &readable_specs(op, inputs), &output_specs(op, inputs)?)?)
}

#[track_caller]
fn execute(op: &dyn Op, inputs: &[&Tensor], mut donated: usize) -> Result<Outputs> {
    if let [input] = inputs
        && let Some(layout) = op.view(&spec(input).layout)
    {
        return Ok(smallvec![storage::view(input, layout)]);
    }
    if cfg!(feature = "any-gpu")
        && let Some(device) = op.destination()
    {
        return Ok(smallvec![storage::moved(op.name(), inputs[0], device)?]);
    }
    let device = common_device(op.name(), inputs)?;
    if inputs.iter().enumerate().any(|(index, input)| op.relayout(index, &spec(input).layout).is_some()) {
        return execute_on_copies(op, inputs);
    }
    let checks_nan = nan_check::checks_nan();
    if checks_nan {
        // Nothing is overwritten, so that the inputs can be examined and a failure loses nothing.
        donated = 0;
    }
    let outputs = match device.is_cpu() {
        true => {
            let specs: SmallVec<[&Spec; 4]> = inputs.iter().map(|input| spec(input)).collect();
            storage::run_kernel(op, inputs, &op.infer(&specs)?, donated)
        }
        false => {
            backend::run(op, inputs, &output_specs(op, inputs)?, donated)?.map_or_else(|| decomposed(op, inputs), Ok)
        }
    };
    if checks_nan && let Ok(outputs) = &outputs {
        nan_check::check(op.name(), inputs, outputs)?;
    }
    outputs
}

#[track_caller]
fn execute_on_copies(op: &dyn Op, inputs: &[&Tensor]) -> Result<Outputs> {
    let readable = |(index, &input): (usize, &&Tensor)| match op.relayout(index, &spec(input).layout) {
        Some(layout) => storage::relaid(op.name(), input, layout),
        None => Ok(input.detach()),
    };
    let copies = inputs.iter().enumerate().map(readable).collect::<Result<Vec<_>>>()?;
    execute(op, &copies.iter().collect::<Vec<_>>(), 0)
}

/// The shapes of the first few of `operands`, for an error.
pub(crate) fn shapes_of(operands: &[&Spec]) -> String {
    operands.iter().take(4).map(|operand| format!("{:?}", operand.shape())).collect::<Vec<_>>().join(", ")
}

/// A kernel's failure as the error of `op` on these operands.
#[cold]
pub fn kernel_error(op: &'static str, operands: &[&Spec], error: kernels::Error) -> Error {
    let shapes = shapes_of(operands);
    match error {
        kernels::Error::OutOfMemory(bytes) => error!(OutOfMemory, op, "{shapes}: {bytes} bytes could not be allocated"),
        kernels::Error::Index { index, len } => {
            // Data sets made for PyTorch mark the labels to leave out with this number.
            let hint =
                if index == -100 { "; to skip such labels, give cross_entropy_with ignore_index(-100)" } else { "" };
            error!(Index, op, "{shapes}: index {index} is out of range for an axis of length {len}{hint}")
        }
        kernels::Error::Full { capacity } => {
            error!(Domain, op, "the cache is full at its capacity of {capacity} tokens; clear it or make a larger one")
        }
        kernels::Error::Domain(cause) => error!(Domain, op, "{shapes}: {cause}"),
    }
}
