//! A collective as two ops: one starts it, and the other waits for its results.
//!
//! Each replaces the value of the world's `turn`, a `Var` that holds nothing of interest. In a trace that chains all
//! of them from an input to an output, so no pass can fold, drop, merge or reorder one: every rank makes the same
//! calls in the same order, whatever its plan, and whether or not it has one.

use std::fmt;
use std::sync::{Arc, Mutex, PoisonError};

use gannet_core::ir::kernels::{self, ArrayMut, ArrayRef};
use gannet_core::ir::{Effects, Kernel, Op, Outputs, Spec, Specs, apply_multi, modify_vars};
use gannet_core::ops::{from_parts, to_parts};
use gannet_core::{Device, Dtype, Result, Tensor, error};

use crate::World;
use crate::link::{Promise, failure};
use crate::protocol::{Action, blank, bytes, bytes_mut};

const NO_MEMORY: kernels::Error = kernels::Error::Domain("there is no memory for the message");

/// What the two ops share.
struct Call {
    world: World,
    op: &'static str,
    description: Arc<str>,
    action: Action,
    results: Vec<Spec>,
    /// Set between the two. Runs of one plan cannot overlap, as each holds the turn.
    promise: Mutex<Option<Promise>>,
}

/// A collective that has been started.
#[must_use]
pub(crate) struct Started {
    call: Arc<Call>,
    /// Where the results go.
    devices: Vec<Device>,
    /// Complex numbers travel as their parts.
    dtypes: Vec<Dtype>,
}

/// Starts `action` on `tensors`, which have one dtype, as one message. The ranks compare `description`, which must
/// settle the action, the shapes and the dtype.
pub(crate) fn start(
    world: &World,
    op: &'static str,
    description: String,
    action: Action,
    tensors: &[Tensor],
) -> Result<Started> {
    let dtypes = tensors.iter().map(Tensor::dtype).collect();
    let tensors = tensors.iter().map(|x| to_parts(&x.detach())).collect::<Result<Vec<_>>>()?;
    let result = |x: &Tensor| match action {
        Action::Gather => Spec::packed(op, &[&[world.size()], x.shape()].concat(), x.dtype()),
        _ => Spec::packed(op, x.shape(), x.dtype()),
    };
    let results = tensors.iter().map(result).collect::<Result<_>>()?;
    let (world, description) = (world.clone(), description.into());
    let call = Arc::new(Call { world, op, description, action, results, promise: Mutex::new(None) });
    let staged = tensors.iter().map(|x| x.to(Device::Cpu)).collect::<Result<Vec<_>>>()?;
    take_turn(Half { call: call.clone(), finishes: false }, &staged)?;
    Ok(Started { call, devices: tensors.iter().map(Tensor::device).collect(), dtypes })
}

impl Started {
    /// Waits for one untracked result per tensor.
    pub(crate) fn finish(self) -> Result<Vec<Tensor>> {
        let results = take_turn(Half { call: self.call, finishes: true }, &[])?;
        let wanted = self.devices.into_iter().zip(self.dtypes);
        results.iter().zip(wanted).map(|(result, (device, dtype))| from_parts(&result.to(device)?, dtype)).collect()
    }
}

/// Applies `half` to the turn and `operands`, and returns its outputs after the new turn.
fn take_turn(half: Half, operands: &[Tensor]) -> Result<Outputs> {
    let (call, op) = (half.call.clone(), half.call.op);
    let outputs = modify_vars(op, &[call.world.turn()], |turn| {
        let mut outputs = apply_multi(half, &turn.iter().chain(operands).collect::<Vec<_>>())?;
        turn[0] = outputs.remove(0);
        Ok(outputs)
    });
    outputs.map_err(|other| failure().map_or(other, |cause| error!(Domain, op, "{cause}")))
}

struct Half {
    call: Arc<Call>,
    finishes: bool,
}

impl PartialEq for Half {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

impl fmt::Debug for Half {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl Op for Half {
    fn name(&self) -> &'static str {
        if self.finishes { "finish_collective" } else { "start_collective" }
    }

    fn kernel(&self) -> Option<&dyn Kernel> {
        Some(self)
    }

    fn effects(&self) -> Effects {
        Effects::Observed
    }
}

#[allow(unsafe_code)]
// SAFETY: it promises nothing but to write its own outputs alone, with bytes that another rank had in the same dtype.
unsafe impl Kernel for Half {
    fn infer(&self, inputs: &[&Spec]) -> Result<Specs> {
        let results = if self.finishes { &self.call.results[..] } else { &[] };
        Ok([inputs[0]].into_iter().chain(results).copied().collect())
    }

    fn run(&self, inputs: &[ArrayRef], outputs: &mut [ArrayMut]) -> kernels::Result {
        let Call { world, description, action, promise, .. } = &*self.call;
        let mut promise = promise.lock().unwrap_or_else(PoisonError::into_inner);
        outputs[0].as_mut_slice::<i64>().fill(0);
        if !self.finishes {
            let parts = if matches!(action, Action::Reduce(_)) { world.size() } else { 1 };
            let message = pack(&inputs[1..], parts).map_err(|_| NO_MEMORY)?;
            *promise = Some(world.link().start(description.clone(), *action, message));
            return Ok(());
        }
        let promise = promise.take().ok_or(kernels::Error::Domain("it was not started"))?;
        let answer = world.link().wait(promise).map_err(kernels::Error::Domain)?;
        let mut rest = bytes(&answer).map_err(|_| NO_MEMORY)?;
        for output in outputs[1..].iter_mut().map(|output| output.reborrow().into_bytes()) {
            let (part, later) = rest.split_at(output.len());
            output.copy_from_slice(part);
            rest = later;
        }
        Ok(())
    }
}

/// The elements of `arrays` end to end, with zeros after them up to a multiple of `parts`.
fn pack(arrays: &[ArrayRef], parts: usize) -> Result<Tensor> {
    let len = arrays.iter().map(|array| array.layout().numel()).sum::<usize>().next_multiple_of(parts);
    let mut message = blank(&[len], arrays.first().map_or(Dtype::I64, ArrayRef::dtype))?;
    let mut rest = bytes_mut(&mut message)?;
    for source in arrays.iter().map(ArrayRef::as_bytes) {
        let (part, later) = rest.split_at_mut(source.len());
        part.copy_from_slice(source);
        rest = later;
    }
    rest.fill(0);
    Ok(message)
}
