//! Derivatives of functions: products with the Jacobian from either side, and the whole of it.

use std::sync::Arc;

use gannet_base::Length;
use gannet_base::dtype::is_differentiable;
use gannet_base::length::fixed;

use super::ancestry::reaches_outside;
use super::{gradients, is_recording, track, will_record, with_recording};
use crate::apply::apply;
use crate::ops::View;
use crate::{Result, Tensor};

/// One call of a function, recorded so that it can be differentiated with respect to its arguments alone.
pub(super) struct Call {
    op: &'static str,
    /// The arguments, each a variable of its own.
    pub(super) inputs: Vec<Tensor>,
    pub(super) outputs: Vec<Tensor>,
}

/// `x` behind a new node. It is no leaf, so `backward` never reports it.
#[track_caller]
pub fn variable(x: &Tensor) -> Result<Tensor> {
    let same = View::Reshape(x.lengths());
    if will_record(&[x]) {
        return apply(same, &[x]);
    }
    let mut variable = [x.detach()];
    track(Arc::new(same), &[&x.detach()], &mut variable);
    let [variable] = variable;
    Ok(variable)
}

/// The tensors as most functions take them.
pub fn refs(tensors: &[Tensor]) -> Vec<&Tensor> {
    tensors.iter().collect()
}

/// `f` of each of `tensors`. Unlike a `collect` of results, it is compiled once for all its callers.
#[inline(never)]
pub fn map_each(tensors: &[&Tensor], f: &dyn Fn(&Tensor) -> Result<Tensor>) -> Result<Vec<Tensor>> {
    tensors.iter().map(|tensor| f(tensor)).collect()
}

/// Each of `columns` stacked on a new first axis.
pub fn stack_each(columns: &[Vec<Tensor>]) -> Result<Vec<Tensor>> {
    columns.iter().map(|column| Tensor::stack(&refs(column), 0)).collect()
}

/// Fails unless `given` has one tensor like each of `models`.
pub(super) fn check_alike(op: &'static str, what: [&str; 2], given: &[&Tensor], models: &[&Tensor]) -> Result<()> {
    let [noun, owner] = what;
    let count = models.len();
    ensure!(given.len() == count, Shape, op, "{} {noun}s were given for {count} {owner}s", given.len());
    for (i, (given, model)) in given.iter().zip(models).enumerate() {
        let (a, b) = (given.sizes(), model.sizes());
        ensure!(a == b, Shape, op, "{noun} {i} is {a:?}, but its {owner} is {b:?}");
        let (a, b) = (given.dtype(), model.dtype());
        ensure!(a == b, Dtype, op, "{noun} {i} is {a}, but its {owner} is {b}; use cast");
    }
    Ok(())
}

/// Packed tensors, with zeros like its model for each that is missing.
#[track_caller]
fn or_zeros(found: Vec<Option<Tensor>>, models: &[Tensor]) -> Result<Vec<Tensor>> {
    let dense = |(found, model): (Option<Tensor>, &Tensor)| match found {
        Some(found) => found.to_contiguous(),
        None => model.zeros_like(),
    };
    found.into_iter().zip(models).map(dense).collect()
}

impl Call {
    #[track_caller]
    pub(super) fn new(
        op: &'static str,
        f: impl FnOnce(&[&Tensor]) -> Result<Vec<Tensor>>,
        inputs: &[&Tensor],
    ) -> Result<Self> {
        let mut variables = Vec::with_capacity(inputs.len());
        for input in inputs {
            input.expect_differentiable(op)?;
            variables.push(variable(input)?);
        }
        let outputs = with_recording(true, || f(&refs(&variables)))?;
        Ok(Self { op, inputs: variables, outputs })
    }

    /// Fails if the function cut all its results off, as their derivatives would be zeros without a word.
    fn connected(self) -> Result<Self> {
        let mut floats = self.outputs.iter().filter(|output| is_differentiable(output.dtype())).peekable();
        let is_connected = floats.peek().is_none() || floats.any(Tensor::requires_grad);
        let fix = "compute them from its arguments, outside no_grad and without detach; to differentiate a gradient, \
                   take that with grad_tracked in place of grad";
        ensure!(is_connected, Gradient, self.op, "no result of the function is tracked; {fix}");
        Ok(self)
    }

    /// The gradient for each input of the outputs, each weighted by its cotangent.
    pub(super) fn pull(&self, weighted: Vec<(Tensor, Tensor)>) -> Result<Vec<Tensor>> {
        or_zeros(gradients(weighted, &refs(&self.inputs))?, &self.inputs)
    }

    /// The change of each output along `tangents`. A pull-back is linear in its cotangents, so its own pull-back
    /// with respect to them is the Jacobian's product from the other side, whatever their values.
    #[track_caller]
    pub(super) fn push(&self, tangents: &[&Tensor]) -> Result<Vec<Tensor>> {
        check_alike(self.op, ["tangent", "input"], tangents, &refs(&self.inputs))?;
        let mut cotangents = Vec::with_capacity(self.outputs.len());
        for output in &self.outputs {
            cotangents.push(variable(&output.splat_like(0.0)?)?);
        }
        let weighted = self.outputs.iter().cloned().zip(cotangents.iter().cloned()).collect();
        let pulled = with_recording(true, || gradients(weighted, &refs(&self.inputs)))?;
        let weighted = pulled.into_iter().zip(tangents).filter_map(|(g, &tangent)| Some((g?, tangent.clone())));
        or_zeros(gradients(weighted.collect(), &refs(&cotangents))?, &self.outputs)
    }

    /// `results`, tracked only if recording is on and they depend on something that the caller tracks.
    pub(super) fn release(&self, results: Vec<Tensor>) -> Vec<Tensor> {
        let first = self.inputs.first().and_then(|input| input.edge.as_ref());
        let tracked = is_recording() && first.is_none_or(|first| reaches_outside(&results, first));
        if tracked { results } else { results.iter().map(Tensor::detach).collect() }
    }
}

/// Reverse mode: the outputs of `f` at `inputs`, and for each input the gradient of `Σ output · cotangent`.
///
/// The inputs need not be tracked, and it works inside [`no_grad`](super::no_grad). Outside it, the results are
/// tracked if anything that went into them is, so derivatives nest.
///
/// ```
/// use gannet::{Tensor, vjp};
///
/// let (x, weights) = (Tensor::from_vec([2], vec![1.0, 2.0])?, Tensor::from_vec([2], vec![1.0, 10.0])?);
/// let (squares, gradients) = vjp(|x| Ok(vec![x[0].square()?]), &[&x], &[&weights])?;
/// assert_eq!(squares[0].to_vec::<f64>()?, [1.0, 4.0]);
/// assert_eq!(gradients[0].to_vec::<f64>()?, [2.0, 40.0]);
/// # Ok::<(), gannet::Error>(())
/// ```
#[track_caller]
pub fn vjp(
    f: impl FnOnce(&[&Tensor]) -> Result<Vec<Tensor>>,
    inputs: &[&Tensor],
    cotangents: &[&Tensor],
) -> Result<(Vec<Tensor>, Vec<Tensor>)> {
    let call = Call::new("vjp", f, inputs)?.connected()?;
    check_alike("vjp", ["cotangent", "output"], cotangents, &refs(&call.outputs))?;
    let gradients = call.pull(call.outputs.iter().cloned().zip(cotangents.iter().copied().cloned()).collect())?;
    Ok((call.release(call.outputs.clone()), call.release(gradients)))
}

/// The one-element result of `f` at `inputs`, and its gradient for each. Tracking is as for [`vjp`].
#[track_caller]
pub fn value_and_gradients(
    op: &'static str,
    f: impl FnOnce(&[&Tensor]) -> Result<Tensor>,
    inputs: &[&Tensor],
) -> Result<(Tensor, Vec<Tensor>)> {
    let call = Call::new(op, |inputs| Ok(vec![f(inputs)?]), inputs)?.connected()?;
    let gradients = call.pull(vec![(call.outputs[0].clone(), super::seed(op, &call.outputs[0])?)])?;
    Ok((call.release(call.outputs.clone()).remove(0), call.release(gradients)))
}

/// Forward mode: the outputs of `f` at `inputs`, and how fast each changes as the inputs move along `tangents`.
///
/// Tracking is as for [`vjp`]. It costs one call of `f` and two backward passes.
///
/// ```
/// use gannet::{Tensor, jvp};
///
/// let (x, direction) = (Tensor::scalar(3.0)?, Tensor::scalar(0.5)?);
/// let (_, rates) = jvp(|x| Ok(vec![x[0].square()?]), &[&x], &[&direction])?;
/// assert_eq!(rates[0].item::<f64>()?, 3.0);
/// # Ok::<(), gannet::Error>(())
/// ```
#[track_caller]
pub fn jvp(
    f: impl FnOnce(&[&Tensor]) -> Result<Vec<Tensor>>,
    inputs: &[&Tensor],
    tangents: &[&Tensor],
) -> Result<(Vec<Tensor>, Vec<Tensor>)> {
    let call = Call::new("jvp", f, inputs)?.connected()?;
    let rates = call.push(tangents)?;
    Ok((call.release(call.outputs.clone()), call.release(rates)))
}

impl Call {
    /// The Jacobian of one output for each input, with the output's axes first.
    #[track_caller]
    pub(super) fn jacobians(&self, output: &Tensor) -> Result<Vec<Tensor>> {
        output.expect_float(self.op)?;
        let count = output.numel();
        let mut shapes = Vec::with_capacity(self.inputs.len());
        for input in &self.inputs {
            let shape = [output.shape(), input.shape()].concat();
            // What cannot be stored is refused before any row is computed.
            crate::storage::allocate(self.op, &crate::op::Spec::packed(self.op, &shape, input.dtype())?)?;
            shapes.push(shape);
        }
        if count == 0 || self.inputs.iter().all(|input| input.numel() == 0) {
            return shapes.iter().zip(&self.inputs).map(|(shape, x)| x.new_splat(&fixed(shape), 0.0)?.copy()).collect();
        }
        let elements = with_recording(true, || output.flatten())?;
        let one = output.new_splat(&[Length::ONE], 1.0)?;
        let mut rows = vec![Vec::with_capacity(count); self.inputs.len()];
        for row in 0..count {
            // As a slice and not a one-hot cotangent, it is not spoiled by infinite slopes of the other elements.
            let element = with_recording(true, || elements.narrow(0, row, 1))?;
            for (rows, gradient) in rows.iter_mut().zip(self.pull(vec![(element, one.clone())])?) {
                rows.push(gradient.flatten()?);
            }
        }
        rows.iter().zip(&shapes).map(|(rows, shape)| Tensor::cat(&refs(rows), 0)?.reshaped(&fixed(shape))).collect()
    }
}

#[track_caller]
fn jacobian_as(op: &'static str, f: impl FnOnce(&Tensor) -> Result<Tensor>, x: &Tensor) -> Result<Tensor> {
    let call = Call::new(op, |x| Ok(vec![f(x[0])?]), &[x])?.connected()?;
    Ok(call.release(call.jacobians(&call.outputs[0])?).remove(0))
}

/// Every derivative of `f` at `x`: the result's shape is that of `f(x)` followed by that of `x`.
///
/// It costs one backward pass per element of `f(x)`. Tracking is as for [`vjp`].
///
/// ```
/// use gannet::{Tensor, jacobian};
///
/// let x = Tensor::from_vec([2], vec![1.0, 2.0])?;
/// assert_eq!(jacobian(|x| x.square(), &x)?.to_vec::<f64>()?, [2.0, 0.0, 0.0, 4.0]);
/// # Ok::<(), gannet::Error>(())
/// ```
#[track_caller]
pub fn jacobian(f: impl FnOnce(&Tensor) -> Result<Tensor>, x: &Tensor) -> Result<Tensor> {
    jacobian_as("jacobian", f, x)
}

/// Every second derivative of a one-element `f` at `x`: the result's shape is that of `x`, twice.
///
/// It costs one backward pass per element of `x`. Tracking is as for [`vjp`].
#[track_caller]
pub fn hessian(f: impl FnOnce(&Tensor) -> Result<Tensor>, x: &Tensor) -> Result<Tensor> {
    let gradient = |x: &Tensor| Ok(super::dense_gradients("hessian", &f(x)?, &[x])?.remove(0));
    jacobian_as("hessian", gradient, x)
}
