//! Ops that users define, with their own derivatives.

use std::cell::Cell;
use std::sync::Arc;

use gannet_base::dtype::is_differentiable;
use gannet_kernels::settings::with_local;

use super::ancestry::depends_on;
use super::transform::{check_alike, refs, variable};
use super::{Backward, Grad, Grads, is_recording, record, will_record};
use crate::op::{Op, Slot};
use crate::{Result, Tensor, nan_check};

/// An op with a derivative of your own, for [`apply_custom`]. It is one node however much it computes.
///
/// If [`Self::backward`] is written in tensor ops, `jvp` and higher derivatives follow from it. If it reads floats
/// out of tensors, or its results are cut off from the gradients that it was given, asking for those is an error.
///
/// ```
/// use gannet::{CustomBackward, CustomOp, Result, Tensor, apply_custom, grad};
///
/// /// Rounds, but lets the gradient through as if it did not.
/// struct StraightThrough;
///
/// impl CustomOp for StraightThrough {
///     fn name(&self) -> &'static str {
///         "straight_through"
///     }
///
///     fn forward(&self, inputs: &[&Tensor]) -> Result<Vec<Tensor>> {
///         Ok(vec![inputs[0].round()?])
///     }
///
///     fn backward(&self, cx: &CustomBackward) -> Result<Vec<Option<Tensor>>> {
///         Ok(vec![Some(cx.grads[0].clone())])
///     }
/// }
///
/// let x = Tensor::scalar(2.7)?.with_requires_grad();
/// let loss = apply_custom(StraightThrough, &[&x])?[0].square()?;
/// assert_eq!(grad(&loss, &[&x])?[0].item::<f64>()?, 6.0);
/// # Ok::<(), gannet::Error>(())
/// ```
pub trait CustomOp: Send + Sync + 'static {
    /// The name in errors.
    fn name(&self) -> &'static str;

    /// The outputs, from untracked `inputs`. To keep an intermediate result for the derivative, return it too.
    fn forward(&self, inputs: &[&Tensor]) -> Result<Vec<Tensor>>;

    /// One gradient per input, of its shape and dtype; `None` for zero, or where none is wanted.
    fn backward(&self, cx: &CustomBackward) -> Result<Vec<Option<Tensor>>>;
}

/// What [`CustomOp::backward`] is given.
#[derive(Debug)]
#[non_exhaustive]
pub struct CustomBackward {
    /// The op's inputs.
    pub inputs: Vec<Tensor>,
    /// The op's outputs.
    pub outputs: Vec<Tensor>,
    /// The gradient of each output, in any layout; zeros for one that the loss does not use.
    pub grads: Vec<Tensor>,
    /// Whether each input's gradient is needed.
    pub wanted: Vec<bool>,
}

thread_local! {
    static FLOATS_READ: Cell<bool> = const { Cell::new(false) };
}

/// Notes that values have left `tensor`, where no derivative can follow them.
#[inline]
pub(crate) fn note_read(tensor: &Tensor) {
    if is_differentiable(tensor.dtype()) {
        FLOATS_READ.set(true);
    }
}

/// Applies a [`CustomOp`]. Whatever needs a gradient must be among `inputs`: it is an error if the outputs depend on
/// any other tracked tensor.
#[track_caller]
pub fn apply_custom(op: impl CustomOp, inputs: &[&Tensor]) -> Result<Vec<Tensor>> {
    Custom(Box::new(op)).apply(inputs)
}

struct Custom(Box<dyn CustomOp>);

opaque_op!(Custom);

impl Custom {
    #[track_caller]
    fn apply(self, inputs: &[&Tensor]) -> Result<Vec<Tensor>> {
        let name = self.name();
        let untracked = inputs.iter().map(|input| input.detach()).collect::<Vec<_>>();
        if inputs.iter().any(|input| crate::storage::symbol(input).is_some()) {
            crate::ir::note_custom_op(name);
        }
        // This op answers for what it reads, even inside the derivative of another.
        let outputs = with_local(&FLOATS_READ, false, || self.0.forward(&refs(&untracked)))?;
        ensure!(
            !will_record(&refs(&outputs)),
            Gradient,
            name,
            "its forward used a tracked tensor or Var that would get no gradient; make that an input, or detach it"
        );
        let mut outputs: Vec<_> = outputs.iter().map(Tensor::detach).collect();
        if nan_check::checks_nan() {
            nan_check::check(name, inputs, &outputs)?;
        }
        if will_record(inputs) {
            record(Arc::new(self), inputs, &mut outputs)?;
        }
        Ok(outputs)
    }
}

impl Op for Custom {
    fn name(&self) -> &'static str {
        self.0.name()
    }

    fn is_opaque(&self) -> bool {
        true
    }

    fn saves(&self, _: Slot, _: &[bool]) -> bool {
        true
    }

    fn backward(&self, cx: &Backward) -> Result<Grads> {
        let name = self.name();
        let ports = 0..cx.grads().len();
        // As variables, the gradients show whether the results were computed from them in tensor ops.
        let watched = |grad: Tensor| if is_recording() { variable(&grad) } else { Ok(grad) };
        let given = CustomBackward {
            inputs: cx.inputs()?,
            outputs: ports.clone().map(|port| cx.output(port)).collect::<Result<_>>()?,
            grads: ports.map(|port| cx.grad_of(port).and_then(watched)).collect::<Result<_>>()?,
            wanted: cx.wanted().to_vec(),
        };
        let (results, floats_read) = with_local(&FLOATS_READ, false, || (self.0.backward(&given), FLOATS_READ.get()));
        let results = results?;
        let count = given.inputs.len();
        let returned = results.len();
        ensure!(returned == count, Gradient, name, "its backward gave {returned} gradients for {count} inputs");
        let present: Vec<_> = results.iter().zip(&given.inputs).map(|(grad, x)| grad.as_ref().unwrap_or(x)).collect();
        check_alike(name, ["gradient", "input"], &present, &refs(&given.inputs))?;

        let everything: Vec<_> = given.inputs.iter().chain(&given.outputs).chain(&given.grads).collect();
        let mut grads = Grads::new();
        for result in results {
            let Some(mut grad) = result else {
                grads.push(None);
                continue;
            };
            if nan_check::checks_nan() {
                nan_check::check(name, &everything, std::slice::from_ref(&grad))?;
            }
            if !is_recording() {
                grad = grad.detach();
            } else if floats_read || !depends_on(&grad, &given.grads) {
                grad = grad.detach();
                record(Arc::new(FirstOrderOnly(name)), &everything, std::slice::from_mut(&mut grad))?;
            }
            grads.push(Some(Grad::Dense(grad)));
        }
        Ok(grads)
    }
}

/// Stands behind a gradient that was not computed in tensor ops, and fails if it is differentiated.
#[derive(Debug, PartialEq)]
struct FirstOrderOnly(&'static str);

impl Op for FirstOrderOnly {
    fn name(&self) -> &'static str {
        self.0
    }

    fn is_opaque(&self) -> bool {
        true
    }

    fn saves(&self, _: Slot, _: &[bool]) -> bool {
        false
    }

    fn backward(&self, _: &Backward) -> Result<Grads> {
        Err(error!(
            Gradient,
            self.0,
            "jvp and higher derivatives need its backward in tensor ops on the gradients that it is given: with no \
             values read out, vjp or grad_tracked in place of grad, and None for zero"
        ))
    }
}
