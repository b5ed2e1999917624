//! An optimiser's step and the global norm, each as one op over all parameters.

use gannet_base::Lengths;
use gannet_base::dtype::part_type;
#[cfg(feature = "any-gpu")]
use gannet_gpu as gpu;
use gannet_kernels::update::{self, Rule, Step};
use gannet_kernels::{self as kernels, ArrayMut, ArrayRef};
use smallvec::SmallVec;

use crate::apply::apply;
use crate::autograd::{map_each, refs};
use crate::kernel::Kernel;
use crate::op::{Effects, Op, Spec, Specs};
use crate::{Dtype, Result, Tensor};

/// A parameter's settings, and the place of its count of updates.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Member {
    /// Its place among the counters.
    pub counter: usize,
    /// The factor on the rate.
    pub rate_scale: f64,
    /// The weight decay.
    pub decay: f64,
}

/// One step for all parameters.
///
/// The inputs are the counters, the count of skipped steps, each parameter followed by its moments and master copy, the
/// gradients, the rate and, if some parameters may be idle, whether each is used. The outputs replace those before the
/// gradients. Counter 0 counts steps. If a gradient is not finite, only the count of skipped steps changes.
#[derive(Debug, PartialEq)]
pub struct Update {
    /// The formula.
    pub rule: Rule,
    /// The limit on the global norm of the gradients.
    pub clip: Option<f64>,
    /// The parameters.
    pub members: SmallVec<[Member; 8]>,
    /// How many inputs come before the gradients.
    pub state_len: usize,
}

/// The inputs of an [`Update`] that come before the parameters.
pub const COUNTERS: usize = 2;

/// Added to the norm that clipping divides by, as in PyTorch's `clip_grad_norm_`.
const CLIP_EPS: f64 = 1e-6;

fn scalar(array: &ArrayRef) -> f64 {
    if array.dtype() == Dtype::F64 { array.as_slice()[0] } else { array.as_slice::<f32>()[0].into() }
}

impl Op for Update {
    fn name(&self) -> &'static str {
        match self.rule {
            Rule::Sgd { .. } => "sgd_step",
            Rule::Adam { .. } => "adam_step",
        }
    }

    fn kernel(&self) -> Option<&dyn Kernel> {
        Some(self)
    }

    fn effects(&self) -> Effects {
        Effects::None
    }
}

// SAFETY: each element of the state is read before its own place is written.
unsafe impl Kernel for Update {
    fn infer(&self, inputs: &[&Spec]) -> Result<Specs> {
        let packed = |input: &&Spec| Spec::new(input.dtype, input.layout.packed());
        Ok(inputs[..self.state_len].iter().map(packed).collect())
    }

    fn can_overwrite(&self, output: usize, input: usize) -> bool {
        output == input
    }

    fn run(&self, inputs: &[ArrayRef], outputs: &mut [ArrayMut]) -> kernels::Result {
        let (state, others) = inputs.split_at(self.state_len);
        let (gradients, scalars) = others.split_at(self.members.len());
        let rate = scalar(&scalars[0]);
        let used = scalars.get(1).map(|used| used.as_slice::<u8>());
        let norm = update::global_norm(gradients)?;
        let is_finite = norm.is_finite();
        let scale = self.clip.map_or(1.0, |limit| (limit / (norm + CLIP_EPS)).min(1.0));
        let mut counts = SmallVec::<[i64; 32]>::from_slice(state[0].as_slice());
        let skipped = state[1].as_slice::<i64>()[0].saturating_add((!is_finite).into());
        counts[0] = counts[0].saturating_add(is_finite.into());
        let step = |&Member { counter, rate_scale, decay }: &Member| {
            let is_due = is_finite && used.is_none_or(|used| used[counter - 1] != 0);
            counts[counter] = counts[counter].saturating_add(is_due.into());
            is_due.then_some(Step { rate: rate * rate_scale, decay, count: counts[counter] })
        };
        let steps: SmallVec<[Option<Step>; 8]> = self.members.iter().map(step).collect();
        outputs[0].as_mut_slice().copy_from_slice(&counts);
        outputs[1].as_mut_slice()[0] = skipped;
        update::update(&self.rule, scale, &steps, gradients, &state[COUNTERS..], &mut outputs[COUNTERS..])
    }

    #[cfg(feature = "any-gpu")]
    fn run_on_gpu(&self, script: &mut gpu::Script, inputs: &[gpu::Array], outputs: &[gpu::Array]) -> gpu::Result {
        use gpu::ops::update::{Parameter, Shared, update};
        let (state, others) = inputs.split_at(self.state_len);
        let (gradients, scalars) = others.split_at(self.members.len());
        let shared = Shared {
            rule: &self.rule,
            counts: [state[0], outputs[0]],
            skipped: [state[1], outputs[1]],
            rate: scalars[0],
            clip: self.clip,
            used: scalars.get(1).copied(),
        };
        let mut end = COUNTERS;
        let parameter = |(&Member { counter, rate_scale, decay }, &gradient): (&Member, &gpu::Array)| {
            let own = end..end + kernels::update::state_len(&self.rule, gradient.dtype);
            end = own.end;
            Parameter { counter, rate_scale, decay, gradient, old: &state[own.clone()], new: &outputs[own] }
        };
        update(script, &shared, &self.members.iter().zip(gradients).map(parameter).collect::<Vec<_>>())
    }
}

/// The op of [`global_norm`].
#[derive(Debug, PartialEq)]
pub struct GlobalNorm;

impl Op for GlobalNorm {
    fn name(&self) -> &'static str {
        "global_norm"
    }

    fn kernel(&self) -> Option<&dyn Kernel> {
        Some(self)
    }

    fn shape(&self, _: usize, _: &[Lengths]) -> Option<Lengths> {
        Some(Lengths::new())
    }
}

// SAFETY: it promises nothing but to write its own outputs alone.
unsafe impl Kernel for GlobalNorm {
    fn infer(&self, inputs: &[&Spec]) -> Result<Specs> {
        Spec::packed(self.name(), &[], scalar_dtype(inputs.iter().map(|input| input.dtype)))?.alone()
    }

    fn run(&self, inputs: &[ArrayRef], outputs: &mut [ArrayMut]) -> kernels::Result {
        let norm = update::global_norm(inputs)?;
        match outputs[0].dtype() {
            Dtype::F64 => outputs[0].as_mut_slice()[0] = norm,
            _ => outputs[0].as_mut_slice()[0] = norm as f32,
        }
        Ok(())
    }

    #[cfg(feature = "any-gpu")]
    fn run_on_gpu(&self, script: &mut gpu::Script, inputs: &[gpu::Array], outputs: &[gpu::Array]) -> gpu::Result {
        gpu::ops::update::global_norm(script, inputs, outputs[0])
    }
}

/// The dtype of rates and norms that go with parameters of these dtypes.
pub fn scalar_dtype(mut parameters: impl Iterator<Item = Dtype>) -> Dtype {
    if parameters.any(|dtype| part_type(dtype) == Dtype::F64) { Dtype::F64 } else { Dtype::F32 }
}

/// The Euclidean norm of all elements of these float or complex tensors together, untracked: what clipping compares
/// to its limit. It is `f64` if any of them is, and otherwise `f32`.
#[track_caller]
pub fn global_norm(tensors: &[&Tensor]) -> Result<Tensor> {
    tensors.iter().try_for_each(|x| x.expect_differentiable("global_norm"))?;
    let parts = map_each(tensors, &|x| super::to_parts(&x.detach()))?;
    apply(GlobalNorm, &refs(&parts))
}
