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

mod ancestry;
mod checkpoint;
mod custom;
mod engine;
mod gradcheck;
mod mask;
mod node;
mod rule;
mod sum;
mod transform;

pub use ancestry::{find_replaced, recorded_ops};
pub(crate) use ancestry::{older_than, reaches_plain_leaf};
pub use checkpoint::{Barrier, checkpoint};
pub(crate) use custom::note_read;
pub use custom::{CustomBackward, CustomOp, apply_custom};
pub use engine::{Receiver, gradients, gradients_as_ready, pull};
pub use gradcheck::gradcheck;
pub use mask::{Masking, whole_mask};
pub(crate) use node::{Edge, next_id, track};
pub use node::{Origin, origin, record};
pub use rule::{Backward, Grad, Grads, pull_back};
pub use transform::{hessian, jacobian, jvp, map_each, refs, stack_each, value_and_gradients, variable, vjp};

use crate::context::Context;
use crate::{Result, Tensor};
use gannet_base::dtype::is_differentiable;

/// Whether ops on tracked tensors are being recorded on this thread.
#[inline]
pub fn is_recording() -> bool {
    Context::current().recording
}

/// Runs `f` with recording switched on or off on this thread.
#[inline]
pub fn with_recording<R>(recording: bool, f: impl FnOnce() -> R) -> R {
    Context { recording, ..Context::current() }.scope(f)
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
    /// and so does one that is neither a float nor complex.
    pub fn with_requires_grad(&self) -> Self {
        self.tracked_as(None)
    }

    /// [`Self::with_requires_grad`], for the value of the `Var` with this id if there is one.
    pub(crate) fn tracked_as(&self, var: Option<u64>) -> Self {
        if self.edge.is_some() || !is_differentiable(self.dtype()) {
            return self.clone();
        }
        Self { value: self.value.clone(), edge: Some(Edge::leaf(self, var)) }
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
    ensure!(loss.size() == 1, Shape, op, "the loss is {:?}, not one element; take its sum or mean", loss.sizes());
    loss.splat_like(1.0)
}

/// What to do about a value that ought to be tracked.
const HOW_TO_TRACK: &str = "compute it from x.with_requires_grad() or a trainable Var, outside no_grad and without \
                            detach; to differentiate a gradient, take that with grad_tracked in place of grad";

/// The gradients of a one-element `loss` as users get them: one per input, packed, zeros where nothing arrives. They
/// are tracked if recording is on.
pub(crate) fn dense_gradients(op: &'static str, loss: &Tensor, inputs: &[&Tensor]) -> Result<Vec<Tensor>> {
    let cotangent = seed(op, loss)?;
    for (index, input) in inputs.iter().enumerate() {
        input.expect_differentiable(op)?;
        ensure!(
            input.requires_grad(),
            Gradient,
            op,
            "input {index} ({:?}) is not tracked; compute the loss from x.with_requires_grad(), outside no_grad",
            input.sizes()
        );
    }
    ensure!(loss.requires_grad(), Gradient, op, "the loss is not tracked; {HOW_TO_TRACK}");
    let found = gradients(vec![(loss.clone(), cotangent)], inputs)?;
    let unreached: Vec<_> = (0..inputs.len()).filter(|&index| found[index].is_none()).collect();
    if !unreached.is_empty()
        && let Some(place) = find_replaced(loss, &unreached.iter().map(|&index| inputs[index]).collect::<Vec<_>>())
    {
        let index = unreached[place];
        let fix = "ask for the tensor that `get` gave then, or compute the loss again";
        return Err(error!(
            Gradient,
            op, "the loss was computed from an earlier value of the Var of input {index}; {fix}"
        ));
    }
    let densify = |(gradient, &input): (Option<Tensor>, &&Tensor)| {
        let gradient = gradient.map_or_else(|| input.zeros_like(), |gradient| gradient.to_contiguous())?;
        if is_recording() { gradient.tracked_beside(input) } else { Ok(gradient) }
    };
    found.into_iter().zip(inputs).map(densify).collect()
}

/// The gradient of a one-element `loss` with respect to each of `inputs`, which may be intermediate results.
///
/// It changes nothing, so it can be called again. An input that the loss does not reach gets zeros. A loss or an
/// input that is not tracked is an error. The results are not tracked: see [`grad_tracked`].
pub fn grad(loss: &Tensor, inputs: &[&Tensor]) -> Result<Vec<Tensor>> {
    no_grad(|| dense_gradients("grad", loss, inputs))
}

/// [`grad`] with results that are tracked, even where they are constant, so that they can be differentiated in turn.
pub fn grad_tracked(loss: &Tensor, inputs: &[&Tensor]) -> Result<Vec<Tensor>> {
    with_recording(true, || dense_gradients("grad_tracked", loss, inputs))
}

/// Adds the gradient of a one-element `loss` into every leaf that it reaches, and returns each such leaf, oldest
/// first, with what has been added up in it since [`zero_grad`].
pub fn backward(loss: &Tensor) -> Result<Vec<(Tensor, Tensor)>> {
    seed("backward", loss)?;
    ensure!(
        !crate::ir::is_tracing(),
        Graph,
        "backward",
        "leaves cannot accumulate in a traced function; use grad or an optimiser"
    );
    let Some(root) = &loss.edge else {
        return Err(error!(Gradient, "backward", "the loss is not tracked; {HOW_TO_TRACK}"));
    };
    let leaves = ancestry::leaves(root);
    no_grad(|| {
        let fresh = dense_gradients("backward", loss, &leaves.iter().collect::<Vec<_>>())?;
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
