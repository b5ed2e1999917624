//! The backward pass of a loop whose length depends on values, as one op.
//!
//! The history of such a loop has no shape that a plan could know. So the op runs the loop again when it has values,
//! with its history, and then reverses it. Its own backward pass is an op of the same kind.

use std::sync::Arc;

use gannet_core::autograd::{Backward, Grads, Masking, variable, with_recording};
use gannet_core::ir::{self, Batch, Effects, Function, Op, Outputs, Routine, Spec, Specs};
use gannet_core::{Result, Tensor};

use crate::refs;
use crate::subroutine::packed;
use crate::transform::grad::{self, GradientPort, Request};

/// It takes the inputs of an op and then its cotangents, and gives each wanted gradient, with its mask if that is.
#[derive(Debug, Clone)]
struct Deferred {
    /// On values, its decomposition can be differentiated.
    of: Arc<dyn Op>,
    request: Request,
}

pub(super) fn backward(of: Arc<dyn Op>, request: Request, cx: &Backward) -> Result<Grads> {
    let mut inputs = cx.inputs()?;
    for source in request.cotangents() {
        inputs.push(grad::cotangent(cx, source)?);
    }
    let mut found = Vec::new();
    let mut outputs = 0;
    for (&wanted, &wants_mask) in request.wanted.iter().zip(&request.wants_masks) {
        found.push(wanted.then(|| GradientPort::after(&mut outputs, wants_mask)));
    }
    if outputs == 0 {
        return Ok(Grads::new());
    }
    Ok(grad::gradients(&found, &ir::apply_multi(Deferred { of, request }, &refs(&inputs))?))
}

impl Deferred {
    /// Its outputs, from differentiating `forward`.
    fn through(&self, forward: &Function, inputs: &[&Tensor]) -> Result<Vec<Tensor>> {
        let Request { wanted, wants_masks, .. } = &self.request;
        let (inputs, cotangents) = inputs.split_at(wanted.len());
        let own = |(&input, &wanted): (&&Tensor, &bool)| if wanted { variable(input) } else { Ok(input.clone()) };
        let inputs = inputs.iter().zip(wanted).map(own).collect::<Result<Vec<_>>>()?;
        let outputs = with_recording(true, || forward(&refs(&inputs)))?;
        let grads = self.request.pull(outputs, &refs(&inputs), cotangents)?;
        let mut results = Vec::new();
        for (input, grad) in grads.into_iter().enumerate().filter(|&(input, _)| wanted[input]) {
            results.extend(grad::as_tensors(grad, ir::spec(&inputs[input]), wants_masks[input])?);
        }
        Ok(results)
    }

    fn on_values(&self, inputs: &[&Tensor]) -> Result<Vec<Tensor>> {
        self.through(&|inputs| self.of.decompose(inputs).expect("such an op has a decomposition"), inputs)
    }
}

impl PartialEq for Deferred {
    fn eq(&self, other: &Self) -> bool {
        self.of.same_as(&*other.of) && self.request == other.request
    }
}

impl Op for Deferred {
    fn name(&self) -> &'static str {
        "while_loop_backward"
    }

    fn routine(&self) -> Option<&dyn Routine> {
        Some(self)
    }

    fn effects(&self) -> Effects {
        Effects::Allocates
    }

    fn is_always_recorded(&self) -> bool {
        true
    }

    fn batch(&self, batch: &Batch) -> Option<Result<Outputs>> {
        let mapped = vec![true; self.request.wanted.len()];
        let forward = |inputs: &[&Tensor]| Ok(Batch { inputs, mapped: &mapped, ..*batch }.apply(&self.of)?.into_vec());
        Some(batch.all_repeated().and_then(|inputs| Ok(self.through(&forward, &refs(&inputs))?.into())))
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Option<Result<Vec<Tensor>>> {
        inputs.iter().all(|input| ir::symbol(input).is_none()).then(|| self.on_values(inputs))
    }

    fn masking(&self) -> Masking {
        Masking::Handles { needs_mask: true }
    }

    fn backward(&self, cx: &Backward) -> Result<Grads> {
        backward(Arc::new(self.clone()), Request::of(cx, 0), cx)
    }
}

impl Routine for Deferred {
    fn specs(&self, inputs: &[&Spec]) -> Result<Specs> {
        let mut specs = Specs::new();
        for input in (0..self.request.wanted.len()).filter(|&input| self.request.wanted[input]) {
            specs.push(packed(inputs[input]));
            if self.request.wants_masks[input] {
                specs.push(packed(inputs[input]));
            }
        }
        Ok(specs)
    }

    fn call(&self, inputs: &[&Tensor]) -> Result<Outputs> {
        Ok(self.on_values(inputs)?.iter().map(Tensor::detach).collect())
    }
}
