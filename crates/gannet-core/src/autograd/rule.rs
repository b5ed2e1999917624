//! What a derivative rule is given and what it returns.

use std::sync::Arc;

use gannet_base::dtype::is_differentiable;
use smallvec::SmallVec;

use super::engine::Pass;
use super::mask::whole_mask;
use super::node::{Edge, Node};
use super::{gradients, is_recording, refs, with_recording};
use crate::apply::apply;
use crate::ir::Function;
use crate::op::{Op, Spec};
use crate::ops::{View, Window};
use crate::storage::Value;
use crate::{Result, Tensor};

/// The gradient for one input. The sparse forms keep a loop over many small parts of a tensor linear.
pub enum Grad {
    /// A tensor of the input's shape and dtype.
    Dense(Tensor),
    /// The same, from a rule that [handles masks](super::Masking::Handles).
    Masked {
        /// It is zero wherever `mask` is.
        gradient: Tensor,
        /// Zero for the elements that take no part in the loss, and positive for the others.
        mask: Tensor,
    },
    /// Zero but for the window of the input that this fills.
    Window(Window, Tensor),
    /// Zero but for the slices of `source` along `axis`, each added at its place in the 1-D `I64` tensor `index`.
    Indexed {
        /// The axis that is indexed.
        axis: usize,
        /// One position per slice; negative ones count from the end.
        index: Tensor,
        /// The input's shape, but as long as `index` on `axis`.
        source: Tensor,
    },
}

impl Grad {
    /// A dense gradient, with its mask if it has one.
    #[inline]
    pub fn masked(gradient: Tensor, mask: Option<Tensor>) -> Self {
        match mask {
            Some(mask) => Self::Masked { gradient, mask },
            None => Self::Dense(gradient),
        }
    }
}

impl From<Tensor> for Grad {
    fn from(tensor: Tensor) -> Self {
        Self::Dense(tensor)
    }
}

/// One entry per input, `None` for zero. Entries may be left off the end.
pub type Grads = SmallVec<[Option<Grad>; 3]>;

/// One node's turn in a backward pass. At least one output has a gradient, and at least one input wants one.
pub struct Backward<'a> {
    pub(super) node: &'a Arc<Node>,
    pub(super) op: &'a dyn Op,
    pub(super) grads: &'a [Option<Tensor>],
    pub(super) masks: &'a [Option<Tensor>],
    pub(super) wanted: &'a [bool],
    pub(super) wants_masks: &'a [bool],
}

impl Backward<'_> {
    /// The gradient of the first output, in any layout; zeros if none arrived.
    pub fn grad(&self) -> Result<Tensor> {
        self.grad_of(0)
    }

    /// The gradient of an output, in any layout; zeros if none arrived.
    pub fn grad_of(&self, output: usize) -> Result<Tensor> {
        let spec = &self.node.outputs[output].spec;
        self.grads[output].clone().map_or_else(|| Tensor::splat_as(spec, 0.0), Ok)
    }

    /// The gradient that arrived at each output.
    pub fn grads(&self) -> &[Option<Tensor>] {
        self.grads
    }

    /// The mask of the first output's gradient, unless every element counts.
    pub fn mask(&self) -> Option<&Tensor> {
        self.masks[0].as_ref()
    }

    /// The mask of each output's gradient, unless every element counts.
    pub fn masks(&self) -> &[Option<Tensor>] {
        self.masks
    }

    /// The mask of an output's gradient, in any layout.
    pub fn mask_or_ones(&self, output: usize) -> Result<Tensor> {
        let spec = &self.node.outputs[output].spec;
        self.masks[output].clone().map_or_else(|| whole_mask(spec), Ok)
    }

    /// Whether an op beneath this input would read the mask of its gradient.
    pub fn wants_mask(&self, input: usize) -> bool {
        self.wants_masks[input]
    }

    /// Whether each input needs a gradient.
    pub fn wanted(&self) -> &[bool] {
        self.wanted
    }

    /// The dtype and layout of an input that is tracked or saved.
    pub fn spec(&self, input: usize) -> &Spec {
        let input = &self.node.inputs[input];
        let saved = input.saved.as_ref().map(|value| &value.spec);
        saved.or(input.edge.as_ref().map(Edge::spec)).expect("a rule asks only about tracked or saved inputs")
    }

    /// An input that [`Op::saves`] asked for.
    pub fn input(&self, index: usize) -> Result<Tensor> {
        let input = &self.node.inputs[index];
        self.restore(&input.saved, || input.edge.clone())
    }

    /// All the inputs, which must all be saved.
    pub fn inputs(&self) -> Result<Vec<Tensor>> {
        (0..self.wanted.len()).map(|index| self.input(index)).collect()
    }

    /// An output that [`Op::saves`] asked for.
    pub fn output(&self, port: usize) -> Result<Tensor> {
        let output = &self.node.outputs[port];
        self.restore(&output.saved, || {
            is_differentiable(output.spec.dtype).then(|| Edge { node: self.node.clone(), port })
        })
    }

    fn restore(&self, saved: &Option<Arc<Value>>, edge: impl FnOnce() -> Option<Edge>) -> Result<Tensor> {
        let value =
            saved.clone().ok_or_else(|| error!(Gradient, self.op.name(), "a value that it needs was not saved"))?;
        Ok(Tensor { value, edge: if is_recording() { edge() } else { None } })
    }

    /// The result of `rule` for each input that needs a gradient.
    pub fn each<G: Into<Grad>>(&self, mut rule: impl FnMut(usize) -> Result<G>) -> Result<Grads> {
        self.each_erased(&mut |index| Ok(rule(index)?.into()))
    }

    #[inline(never)]
    fn each_erased(&self, rule: &mut dyn FnMut(usize) -> Result<Grad>) -> Result<Grads> {
        let grad = |(index, &wanted): (usize, &bool)| wanted.then(|| rule(index)).transpose();
        self.wanted.iter().enumerate().map(grad).collect()
    }

    /// The gradients found by running the op's decomposition again on its saved inputs and differentiating that.
    pub fn through_decomposition(&self) -> Result<Grads> {
        let missing = || Err(error!(Unsupported, self.op.name(), "it has no derivative"));
        self.through_function(&|inputs| self.op.decompose(inputs).unwrap_or_else(missing))
    }

    /// The gradients found by differentiating `function`, which computes the op's outputs from its saved inputs.
    pub fn through_function(&self, function: &Function) -> Result<Grads> {
        let (targets, outputs) = rerun(&refs(&self.inputs()?), self.wanted, function)?;
        self.through(outputs, &targets, 0)
    }

    /// The gradients of `targets`, given `outputs` that were recorded from them again, from `start` on.
    pub(super) fn through(&self, outputs: Vec<Tensor>, targets: &[Tensor], start: u64) -> Result<Grads> {
        let arrived = self.grads.iter().zip(self.masks);
        let seeds = outputs
            .into_iter()
            .zip(arrived)
            .filter_map(|(output, (gradient, mask))| Some((output, Grad::masked(gradient.clone()?, mask.clone()))));
        Pass { inputs: &refs(targets), wants_masks: self.wants_masks, start }.for_rule(seeds.collect())
    }
}

/// Runs `f` on `inputs` and returns the gradients of its outputs, weighted by `cotangents`, for the inputs marked
/// in `wanted`. Each input counts as a variable of its own, even if it is, or depends on, another. The results are
/// tracked if recording is on.
///
/// This is how a fused backward op gives its decomposition: as the pull-back of its forward op's.
pub fn pull_back(
    inputs: &[&Tensor],
    wanted: &[bool],
    cotangents: &[Option<Tensor>],
    f: &Function,
) -> Result<Vec<Option<Tensor>>> {
    let (targets, outputs) = rerun(inputs, wanted, f)?;
    let weighted = outputs.into_iter().zip(cotangents).filter_map(|(output, g)| Some((output, g.clone()?))).collect();
    gradients(weighted, &refs(&targets))
}

/// A variable for each of `inputs`, tracked if it is `wanted`, and the outputs of `f` on them.
fn rerun(inputs: &[&Tensor], wanted: &[bool], f: &Function) -> Result<(Vec<Tensor>, Vec<Tensor>)> {
    let recording = is_recording();
    let probe = |(&input, &wanted): (&&Tensor, &bool)| match (recording && input.requires_grad(), wanted) {
        (true, true) => apply(View::Reshape(input.lengths()), &[input]),
        (true, false) => Ok(input.clone()),
        (false, true) => Ok(input.detach().with_requires_grad()),
        (false, false) => Ok(input.detach()),
    };
    let probes = inputs.iter().zip(wanted).map(probe).collect::<Result<Vec<_>>>()?;
    let outputs = with_recording(true, || f(&refs(&probes)))?;
    let targets = probes.iter().zip(wanted).map(|(x, &wanted)| if wanted { x.clone() } else { x.detach() });
    Ok((targets.collect(), outputs))
}
