//! The one dispatch point: check, then run or record, then attach the derivative.

use std::sync::Arc;

use gannet_kernels::{self as kernels, Layout};
use smallvec::{SmallVec, smallvec};

use crate::autograd::{self, no_grad};
use crate::kernel::Kernel;
use crate::op::{Op, Outputs, Spec, Specs};
use crate::storage::{self, spec, symbol};
use crate::{Device, Error, Result, Tensor, backend, context, ir, nan_check};

/// Applies `op` and returns its first output.
#[inline]
#[track_caller]
pub fn apply(op: impl Op, inputs: &[&Tensor]) -> Result<Tensor> {
    if is_watched(inputs) { apply_for_first(Arc::new(op), inputs) } else { execute_for_first(&op, inputs) }
}

#[inline(never)]
#[track_caller]
fn apply_for_first(op: Arc<dyn Op>, inputs: &[&Tensor]) -> Result<Tensor> {
    Ok(apply_shared(op, inputs)?.swap_remove(0))
}

#[inline(never)]
#[track_caller]
fn execute_for_first(op: &dyn Op, inputs: &[&Tensor]) -> Result<Tensor> {
    Ok(execute(op, inputs, 0)?.swap_remove(0))
}

/// Applies `op` and returns all its outputs.
#[inline]
#[track_caller]
pub fn apply_multi(op: impl Op, inputs: &[&Tensor]) -> Result<Outputs> {
    if is_watched(inputs) { apply_shared(Arc::new(op), inputs) } else { execute(&op, inputs, 0) }
}

/// [`apply`] for an op whose one output is known to be just like its first input, which is packed. That spares tiny
/// tensors the shape rule, which takes longer than their arithmetic.
#[inline]
#[track_caller]
pub(crate) fn apply_like(op: impl Op + Kernel, inputs: &[&Tensor]) -> Result<Tensor> {
    let is_plain = |input: &&Tensor| input.device().is_cpu() && symbol(input).is_none() && !input.dtype().is_complex();
    if !inputs.iter().all(is_plain) || autograd::will_record(inputs) || ir::is_tracing() || nan_check::checks_nan() {
        return apply(op, inputs);
    }
    storage::run_kernel_like(op.name(), &op, inputs)
}

/// [`apply_multi`] for an op that is already behind a pointer.
#[track_caller]
pub fn apply_shared(op: Arc<dyn Op>, inputs: &[&Tensor]) -> Result<Outputs> {
    if let Some(complex) = inputs.iter().find(|input| input.dtype().is_complex())
        && !op.takes_complex()
    {
        return apply_to_complex(&*op, inputs, complex);
    }
    if ir::records(&*op, inputs) {
        return if lacks_kernel(&*op, inputs)? { apply_parts(op, inputs) } else { ir::record(op, inputs) };
    }
    let mut outputs = execute(&*op, inputs, 0)?;
    if autograd::will_record(inputs) {
        autograd::track(op, inputs, &mut outputs);
    }
    Ok(outputs)
}

#[track_caller]
fn apply_to_complex(op: &dyn Op, inputs: &[&Tensor], complex: &Tensor) -> Result<Outputs> {
    let refused = || Err(complex.not_real(op.name()));
    Ok(smallvec![composite(op.name(), || op.on_complex(inputs).unwrap_or_else(refused))?])
}

/// Runs `parts`, the ops that `op` consists of. Their errors, and the NaNs that they make, are put down to it and to
/// the line that called it.
#[inline]
#[track_caller]
pub fn composite<R>(op: &'static str, parts: impl FnOnce() -> Result<R>) -> Result<R> {
    let _blame = nan_check::Blame::call_of(op);
    parts().map_err(|error| error.in_op(op))
}

/// Runs an op's decomposition untracked, and makes the whole one autodiff node.
#[track_caller]
fn apply_parts(op: Arc<dyn Op>, inputs: &[&Tensor]) -> Result<Outputs> {
    let mut outputs = decomposed(&*op, inputs)?;
    if autograd::will_record(inputs) {
        autograd::record(op, inputs, &mut outputs)?;
    }
    Ok(outputs)
}

#[track_caller]
fn decomposed(op: &dyn Op, inputs: &[&Tensor]) -> Result<Outputs> {
    let _blame = nan_check::Blame::call_of(op.name());
    let _exact = context::exact();
    let missing = || error!(Unsupported, op.name(), "it has no kernel for {}", inputs[0].device());
    let outputs = no_grad(|| op.decompose(inputs)).ok_or_else(missing)??;
    Ok(outputs.iter().map(Tensor::detach).collect())
}

/// Applies `op` to `state` followed by `others`, and replaces `state` by the outputs. A tensor that nothing else
/// shares is overwritten where the op allows it; any other is left as it was for those who hold it.
#[track_caller]
pub fn apply_in_place(op: impl Op, state: &mut [Tensor], others: &[&Tensor]) -> Result<()> {
    let mut inputs = SmallVec::<[&Tensor; 4]>::with_capacity(state.len() + others.len());
    state.iter().for_each(|value| inputs.push(value));
    inputs.extend_from_slice(others);
    let outputs =
        if is_watched(&inputs) { apply_shared(Arc::new(op), &inputs)? } else { execute(&op, &inputs, state.len())? };
    drop(inputs);
    replace_all(state, outputs);
    Ok(())
}

fn replace_all(state: &mut [Tensor], outputs: Outputs) {
    state.iter_mut().zip(outputs).for_each(|(old, new)| *old = new);
}

/// Whether an op on `inputs` may need more than its kernel: autodiff or a tracer may want it, or they are complex.
fn is_watched(inputs: &[&Tensor]) -> bool {
    let is_special = |input: &&Tensor| symbol(input).is_some() || input.dtype().is_complex();
    autograd::will_record(inputs) || ir::is_tracing() || inputs.iter().any(is_special)
}

/// The device of all of `inputs`, or `op`'s error.
#[inline]
pub(crate) fn common_device(op: &'static str, inputs: &[&Tensor]) -> Result<Device> {
    if inputs.iter().all(|input| input.device().is_cpu()) {
        return Ok(Device::Cpu);
    }
    let first = inputs[0].sizes();
    let device = inputs[0].device();
    match inputs.iter().find(|input| input.device() != device) {
        Some(other) => {
            let (shape, elsewhere) = (other.sizes(), other.device());
            Err(error!(Device, op, "{first:?} is on {device} but {shape:?} is on {elsewhere}; move one with `to`"))
        }
        None => Ok(device),
    }
}

fn specs_of<'a>(inputs: &[&'a Tensor]) -> SmallVec<[&'a Spec; 4]> {
    inputs.iter().map(|input| spec(input)).collect()
}

/// The specs of `inputs` as `kernel` gets them.
fn readable_specs(kernel: &dyn Kernel, inputs: &[&Tensor]) -> Vec<Spec> {
    let readable = |(index, spec): (usize, &Spec)| Spec {
        layout: kernel.relayout(index, &spec.layout).unwrap_or(spec.layout),
        ..*spec
    };
    inputs.iter().map(|input| spec(input)).enumerate().map(readable).collect()
}

/// The layout of the output, if `op` only views its one input.
#[inline]
fn view_of(op: &dyn Op, inputs: &[&Tensor]) -> Option<Layout> {
    if let [input] = inputs { op.view(&spec(input).layout) } else { None }
}

/// What `op`, which needs no decomposition, gives on `inputs`.
pub(crate) fn output_specs(op: &dyn Op, inputs: &[&Tensor]) -> Result<Specs> {
    if let Some(layout) = view_of(op, inputs) {
        return Spec { layout, ..*spec(inputs[0]) }.alone();
    }
    if let Some(routine) = op.routine() {
        return routine.specs(&specs_of(inputs));
    }
    let kernel = op.kernel().ok_or_else(|| error!(Unsupported, op.name(), "this op has no kernel"))?;
    let device = common_device(op.name(), inputs)?;
    let mut specs = kernel.infer(&readable_specs(kernel, inputs).iter().collect::<Vec<_>>())?;
    specs.iter_mut().for_each(|spec| spec.device = device);
    Ok(specs)
}

/// Whether `op` has to be traced as its decomposition.
fn lacks_kernel(op: &dyn Op, inputs: &[&Tensor]) -> Result<bool> {
    if op.routine().is_some() || view_of(op, inputs).is_some() {
        return Ok(false);
    }
    let Some(kernel) = op.kernel() else { return Ok(true) };
    if common_device(op.name(), inputs)?.is_cpu() {
        return Ok(false);
    }
    Ok(!backend::has_kernel(kernel, &readable_specs(kernel, inputs), &output_specs(op, inputs)?)?)
}

#[track_caller]
fn execute(op: &dyn Op, inputs: &[&Tensor], mut donated: usize) -> Result<Outputs> {
    if let Some(layout) = view_of(op, inputs) {
        return Ok(smallvec![storage::view(inputs[0], layout)]);
    }
    let Some(kernel) = op.kernel() else { return execute_without_kernel(op, inputs) };
    let device = common_device(op.name(), inputs)?;
    if inputs.iter().enumerate().any(|(index, input)| kernel.relayout(index, &spec(input).layout).is_some()) {
        return execute_on_copies(op, kernel, inputs);
    }
    let checks_nan = nan_check::checks_nan();
    if checks_nan {
        // Nothing is overwritten, so that the inputs can be examined and a failure loses nothing.
        donated = 0;
    }
    let outputs = if device.is_cpu() {
        storage::run_kernel(op.name(), kernel, inputs, &kernel.infer(&specs_of(inputs))?, donated)
    } else {
        let started = backend::run(op.name(), kernel, inputs, &output_specs(op, inputs)?, donated)?;
        started.map_or_else(|| decomposed(op, inputs), Ok)
    };
    if checks_nan && let Ok(outputs) = &outputs {
        nan_check::check(op.name(), inputs, outputs)?;
    }
    outputs
}

#[track_caller]
fn execute_without_kernel(op: &dyn Op, inputs: &[&Tensor]) -> Result<Outputs> {
    let Some(routine) = op.routine() else { return decomposed(op, inputs) };
    let inputs: Vec<_> = inputs.iter().map(|input| input.detach()).collect();
    ir::untraced(&|| routine.call(&autograd::refs(&inputs)))
}

#[track_caller]
fn execute_on_copies(op: &dyn Op, kernel: &dyn Kernel, inputs: &[&Tensor]) -> Result<Outputs> {
    let mut copies = Vec::with_capacity(inputs.len());
    for (index, input) in inputs.iter().enumerate() {
        copies.push(match kernel.relayout(index, &spec(input).layout) {
            Some(layout) => storage::relaid(op.name(), input, layout)?,
            None => input.detach(),
        });
    }
    execute(op, &autograd::refs(&copies), 0)
}

/// Messages show the shapes of this many operands at most.
pub(crate) const MOST_OPERANDS_SHOWN: usize = 4;

/// Data sets made for PyTorch mark the labels to leave out with this number.
const PYTORCH_IGNORE_INDEX: i64 = -100;

/// The shapes of the first few of `operands`, for an error.
pub(crate) fn shapes_of(operands: &[&Spec]) -> String {
    operands
        .iter()
        .take(MOST_OPERANDS_SHOWN)
        .map(|operand| format!("{:?}", operand.shape()))
        .collect::<Vec<_>>()
        .join(", ")
}

/// A kernel's failure as the error of `op` on these operands.
#[cold]
pub fn kernel_error(op: &'static str, operands: &[&Spec], error: kernels::Error) -> Error {
    let shapes = shapes_of(operands);
    match error {
        kernels::Error::OutOfMemory(bytes) => error!(OutOfMemory, op, "{shapes}: {bytes} bytes could not be allocated"),
        kernels::Error::Index { index, len } => {
            let hint = if index == PYTORCH_IGNORE_INDEX {
                "; to skip such labels, give cross_entropy_with ignore_index(-100)"
            } else {
                ""
            };
            error!(Index, op, "{shapes}: index {index} is out of range for an axis of length {len}{hint}")
        }
        kernels::Error::Full { capacity } => {
            error!(Domain, op, "the cache is full at its capacity of {capacity} tokens; clear it or grow it")
        }
        kernels::Error::Matrix { index, fault } => {
            let batch =
                operands.first().and_then(|a| a.shape().split_last_chunk::<2>()).map_or(&[][..], |split| split.0);
            if batch.is_empty() {
                return error!(Domain, op, "{shapes}: the matrix {fault}");
            }
            let along = |axis: usize| index / batch[axis + 1..].iter().product::<usize>() % batch[axis];
            let place: Vec<_> = (0..batch.len()).map(along).collect();
            error!(Domain, op, "{shapes}: matrix {place:?} of the batch {fault}")
        }
        kernels::Error::Domain(cause) => error!(Domain, op, "{shapes}: {cause}"),
    }
}
