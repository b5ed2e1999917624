//! The two ops of an optimiser's step, each over all parameters at once.

use gannet_core::autograd::no_grad;
#[cfg(feature = "any-gpu")]
use gannet_core::ir::gpu;
use gannet_core::ir::kernels::update::{self, Rule, Step};
use gannet_core::ir::kernels::{self, ArrayMut, ArrayRef};
use gannet_core::ir::{Op, Spec, Specs, apply};
use gannet_core::{Dtype, Result, Tensor, ensure};
use smallvec::SmallVec;

/// A parameter's settings, and the place of its count of updates.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) struct Member {
    pub counter: usize,
    pub rate_scale: f64,
    pub decay: f64,
}

/// One step for all parameters.
///
/// The inputs are the counters, each parameter followed by its moments, the gradients, the rate and, with `clip`, the
/// gradients' norm. The outputs replace those before the gradients. Counter 0 counts steps.
#[derive(Debug, PartialEq)]
pub(super) struct Update {
    pub rule: Rule,
    pub clip: Option<f64>,
    pub members: SmallVec<[Member; 8]>,
}

impl Update {
    fn state_len(&self) -> usize {
        1 + self.members.len() * (1 + self.rule.moments())
    }
}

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

    fn infer(&self, inputs: &[&Spec]) -> Result<Specs> {
        let packed = |input: &&Spec| Spec::new(input.dtype, input.layout.packed());
        Ok(inputs[..self.state_len()].iter().map(packed).collect())
    }

    fn can_overwrite(&self, output: usize, input: usize) -> bool {
        output == input
    }

    fn run(&self, inputs: &[ArrayRef], outputs: &mut [ArrayMut]) -> kernels::Result {
        let (state, others) = inputs.split_at(self.state_len());
        let (gradients, scalars) = others.split_at(self.members.len());
        let rate = scalar(&scalars[0]);
        // Unlike `min`, `clamp` passes on the NaN of a broken gradient.
        let scale = self.clip.map_or(1.0, |limit| (limit / (scalar(&scalars[1]) + 1e-6)).clamp(0.0, 1.0));
        let mut counts = SmallVec::<[i64; 32]>::from_slice(state[0].as_slice());
        let mut count = |counter: usize| {
            counts[counter] = counts[counter].saturating_add(1);
            counts[counter]
        };
        count(0);
        let step = |member: &Member| Step {
            rate: rate * member.rate_scale,
            decay: member.decay,
            count: count(member.counter),
        };
        let steps: SmallVec<[Step; 8]> = self.members.iter().map(step).collect();
        outputs[0].as_mut_slice().copy_from_slice(&counts);
        update::update(&self.rule, scale, &steps, gradients, &state[1..], &mut outputs[1..]);
        Ok(())
    }

    #[cfg(feature = "any-gpu")]
    fn run_on_gpu(&self, script: &mut gpu::Script, inputs: &[gpu::Array], outputs: &[gpu::Array]) -> gpu::Result {
        use gpu::ops::update::{Parameter, Shared, update};
        let (state, others) = inputs.split_at(self.state_len());
        let (gradients, scalars) = others.split_at(self.members.len());
        let clip = self.clip.map(|limit| (limit, scalars[1]));
        let shared = Shared { rule: &self.rule, counts: [state[0], outputs[0]], rate: scalars[0], clip };
        let arrays = 1 + self.rule.moments();
        let parameter = |(index, &Member { counter, rate_scale, decay }): (usize, &Member)| {
            let [old, new] = [state, outputs].map(|all| &all[1 + index * arrays..][..arrays]);
            Parameter { counter, rate_scale, decay, gradient: gradients[index], old, new }
        };
        update(script, &shared, &self.members.iter().enumerate().map(parameter).collect::<Vec<_>>())
    }
}

#[derive(Debug, PartialEq)]
struct GlobalNorm;

impl Op for GlobalNorm {
    fn name(&self) -> &'static str {
        "global_norm"
    }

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
pub(super) fn scalar_dtype(mut parameters: impl Iterator<Item = Dtype>) -> Dtype {
    if parameters.any(|dtype| dtype == Dtype::F64) { Dtype::F64 } else { Dtype::F32 }
}

/// The Euclidean norm of all elements of these float tensors together, untracked: what clipping compares to its limit.
/// It is `f64` if any of them is, and otherwise `f32`.
#[track_caller]
pub fn global_norm(tensors: &[&Tensor]) -> Result<Tensor> {
    for x in tensors {
        ensure!(x.dtype().is_float(), Dtype, "global_norm", "{:?} is {}, not a float; use cast", x.shape(), x.dtype());
    }
    no_grad(|| apply(GlobalNorm, tensors))
}
