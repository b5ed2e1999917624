//! Reverse-mode automatic differentiation.
//!
//! Each tracked op leaves a node that points at the nodes of its inputs. Derivatives are tensor ops themselves, so
//! a backward pass that runs while recording can be differentiated again.

/// Gives an op that holds the user's code what `Op` asks of it: it is equal only to itself, and prints its name.
macro_rules! opaque_op {
    ($type:ty) => {
        impl PartialEq for $type {
            fn eq(&self, other: &Self) -> bool {
                std::ptr::eq(self, other)
            }
        }

        impl std::fmt::Debug for $type {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str(self.name())
            }
        }
    };
}

mod checkpoint;
mod custom;
mod engine;
mod gradcheck;
mod node;
mod rule;
mod sum;
mod transform;

use std::cell::Cell;

use gannet_kernels::settings::with_local;

pub use checkpoint::checkpoint;
pub(crate) use custom::note_read;
pub use custom::{CustomBackward, CustomOp, apply_custom};
pub use engine::{Receiver, gradients, gradients_as_ready, recorded_ops};
pub use gradcheck::gradcheck;
pub(crate) use node::Edge;
pub use node::{Origin, origin, record};
pub use rule::{Backward, Grad, Grads, pull_back};
pub use transform::{hessian, jacobian, jvp, refs, vjp};

use crate::{Result, Tensor};

thread_local! {
    static RECORDING: Cell<bool> = const { Cell::new(true) };
}

/// Whether ops on tracked tensors are being recorded on this thread.
#[inline]
pub fn is_recording() -> bool {
    RECORDING.get()
}

/// Runs `f` with recording switched on or off on this thread.
#[inline]
pub fn with_recording<R>(recording: bool, f: impl FnOnce() -> R) -> R {
    with_local(&RECORDING, recording, f)
}

/// Runs `f` without tracking gradients on this thread, which saves the memory that a backward pass would need.
#[inline]
pub fn no_grad<R>(f: impl FnOnce() -> R) -> R {
    with_recording(false, f)
}

/// Whether an op on `inputs` would be tracked.
#[inline]
pub fn will_record(inputs: &[&Tensor]) -> bool {
    inputs.iter().any(|input| input.requires_grad()) && is_recording()
}

impl Tensor {
    /// The same values as a leaf whose gradient can be asked for. A tensor that is already tracked stays as it is,
    /// and so does one that is not a float.
    pub fn with_requires_grad(&self) -> Self {
        match self.edge.is_none() && self.dtype().is_float() {
            true => Self { value: self.value.clone(), edge: Some(Edge::leaf(self)) },
            false => self.clone(),
        }
    }

    /// [`backward`] of this loss.
    pub fn backward(&self) -> Result<Vec<(Self, Self)>> {
        backward(self)
    }

    /// What [`backward`] has added up in this leaf since [`zero_grad`].
    pub fn grad(&self) -> Option<Self> {
        self.edge.as_ref()?.accumulator()?.clone()
    }
}

/// The gradient of a one-element `loss` with respect to itself.
pub fn seed(op: &'static str, loss: &Tensor) -> Result<Tensor> {
    loss.expect_float(op)?;
    ensure!(loss.numel() == 1, Shape, op, "the loss is {:?}, not one element; take its sum or mean", loss.shape());
    loss.uniform_beside(loss.shape(), 1.0)
}

/// The gradients of `outputs`, weighted by their cotangents, as users get them: one per input, packed, zeros where
/// nothing arrives. They are tracked if recording is on.
pub(crate) fn dense_gradients(
    op: &'static str,
    outputs: Vec<(Tensor, Tensor)>,
    inputs: &[&Tensor],
) -> Result<Vec<Tensor>> {
    for (index, input) in inputs.iter().enumerate() {
        input.expect_float(op)?;
        ensure!(
            input.requires_grad(),
            Gradient,
            op,
            "input {index} ({:?}) is not tracked; compute the loss from x.with_requires_grad(), outside no_grad",
            input.shape()
        );
    }
    let densify = |(gradient, input): (Option<Tensor>, &&Tensor)| match gradient {
        Some(gradient) => gradient.to_contiguous(),
        None => input.zeros_like(),
    };
    gradients(outputs, inputs)?.into_iter().zip(inputs).map(densify).collect()
}

/// The gradient of a one-element `loss` with respect to each of `inputs`, which may be intermediate results.
///
/// It changes nothing, so it can be called again. An input that the loss does not reach gets zeros; one that is
/// not tracked is an error. The results are not tracked: see [`grad_tracked`].
pub fn grad(loss: &Tensor, inputs: &[&Tensor]) -> Result<Vec<Tensor>> {
    no_grad(|| dense_gradients("grad", vec![(loss.clone(), seed("grad", loss)?)], inputs))
}

/// [`grad`] with results that are tracked, so that they can be differentiated in turn.
pub fn grad_tracked(loss: &Tensor, inputs: &[&Tensor]) -> Result<Vec<Tensor>> {
    with_recording(true, || dense_gradients("grad_tracked", vec![(loss.clone(), seed("grad_tracked", loss)?)], inputs))
}

/// Adds the gradient of a one-element `loss` into every leaf that it reaches, and returns each such leaf, oldest
/// first, with what has been added up in it since [`zero_grad`].
pub fn backward(loss: &Tensor) -> Result<Vec<(Tensor, Tensor)>> {
    let cotangent = seed("backward", loss)?;
    ensure!(
        !crate::trace::is_tracing(),
        Graph,
        "backward",
        "leaves cannot accumulate in a traced function; use grad or an optimiser"
    );
    let Some(root) = &loss.edge else {
        return Err(error!(
            Gradient,
            "backward", "the loss is not tracked; compute it from x.with_requires_grad(), outside no_grad"
        ));
    };
    let leaves = engine::leaves(root);
    no_grad(|| {
        let fresh = dense_gradients("backward", vec![(loss.clone(), cotangent)], &leaves.iter().collect::<Vec<_>>())?;
        let accumulate = |(leaf, mut total): (Tensor, Tensor)| {
            if let Some(mut accumulator) = leaf.edge.as_ref().and_then(Edge::accumulator) {
                if let Some(earlier) = &*accumulator {
                    total = earlier.add(&total)?;
                }
                *accumulator = Some(total.clone());
            }
            Ok((leaf, total))
        };
        leaves.into_iter().zip(fresh).map(accumulate).collect()
    })
}

/// Forgets what [`backward`] has added up in these leaves.
pub fn zero_grad(leaves: &[&Tensor]) {
    for mut accumulator in leaves.iter().filter_map(|leaf| leaf.edge.as_ref()?.accumulator()) {
        *accumulator = None;
    }
}
