//! Normalisations.

use gannet_base::Lengths;
#[cfg(feature = "any-gpu")]
use gannet_gpu as gpu;
use gannet_kernels::fused::norm::{self, Gradients, Params};
use gannet_kernels::{self as kernels, ArrayMut, ArrayRef};
use smallvec::SmallVec;

use super::overflow::{scale_of_shrunk, shrunk_to_square};
use super::{Fused, Gradient, apply_float, decomposed, is_set, wanted_bits};
use crate::autograd::{Backward, Grads};
use crate::ir::Batch;
use crate::kernel::Kernel;
use crate::op::{Op, Outputs, Spec, Specs};
use crate::{Result, Tensor};

/// Layer or RMS normalisation along the last axis. The gain and the bias, if any, follow the input.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Norm {
    /// Which normalisation.
    pub params: Params,
    /// Whether there is a gain.
    pub gain: bool,
    /// Whether there is a bias.
    pub bias: bool,
}

impl Norm {
    /// The gain and the bias among the op's inputs.
    fn affine<T: Copy>(&self, inputs: &[T]) -> (Option<T>, Option<T>) {
        (self.gain.then(|| inputs[1]), self.bias.then(|| inputs[inputs.len() - 1]))
    }

    /// The gradients of the input, the gain and the bias among the backward op's `outputs`.
    fn gradients<T>(&self, wanted: u8, mut outputs: impl Iterator<Item = T>) -> [Option<T>; 3] {
        [(true, 0), (self.gain, 1), (self.bias, 1 + usize::from(self.gain))]
            .map(|(present, input)| if present && is_set(wanted, input) { outputs.next() } else { None })
    }
}

impl Op for Norm {
    fn name(&self) -> &'static str {
        if self.params.centred { "layer_norm" } else { "rms_norm" }
    }

    fn kernel(&self) -> Option<&dyn Kernel> {
        Some(self)
    }

    fn shape(&self, _: usize, inputs: &[Lengths]) -> Option<Lengths> {
        Some(inputs[0].clone())
    }

    fn batch(&self, batch: &Batch) -> Option<Result<Outputs>> {
        (!batch.mapped[1..].contains(&true)).then(|| batch.on_inputs(*self))
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Option<Result<Vec<Tensor>>> {
        let x = inputs[0];
        let (gain, bias) = self.affine(inputs);
        decomposed(|| {
            let x = if self.params.centred { x.sub(&x.mean(Some(&[-1]), true)?)? } else { x.clone() };
            let [x, factor] = shrunk_to_square(&x, Some(&[-1]))?;
            x.mul(&scale_of_shrunk([&x, &factor], &[-1], self.params.eps)?)?.scaled_and_shifted(gain, bias)
        })
    }

    fn backward(&self, cx: &Backward) -> Result<Grads> {
        Gradient { of: *self, wanted: wanted_bits(cx) }.apply(cx)
    }
}

// SAFETY: a row of the input is read before, or as, it is written.
unsafe impl Kernel for Norm {
    fn infer(&self, inputs: &[&Spec]) -> Result<Specs> {
        Spec::new(inputs[0].dtype, inputs[0].layout.packed()).alone()
    }

    fn run(&self, inputs: &[ArrayRef], outputs: &mut [ArrayMut]) -> kernels::Result {
        let (gain, bias) = self.affine(inputs);
        norm::forward(self.params, inputs[0], gain, bias, outputs[0].reborrow());
        Ok(())
    }

    #[cfg(feature = "any-gpu")]
    fn run_on_gpu(&self, script: &mut gpu::Script, inputs: &[gpu::Array], outputs: &[gpu::Array]) -> gpu::Result {
        let (gain, bias) = self.affine(inputs);
        gpu::ops::norm::Norm { params: self.params, x: inputs[0], gain }.forward(script, bias, outputs[0])
    }

    fn can_overwrite(&self, _: usize, input: usize) -> bool {
        input == 0
    }
}

// SAFETY: a row of the gradient and of the input is read before, or as, it is written.
unsafe impl Fused for Norm {
    const BACKWARD: &'static str = "norm_backward";

    fn run_backward(&self, grad: ArrayRef, saved: &[ArrayRef], wanted: u8, out: &mut [ArrayMut]) -> kernels::Result {
        let [x, gain, bias] = self.gradients(wanted, out.iter_mut().map(ArrayMut::reborrow));
        norm::backward(self.params, grad, saved[0], self.affine(saved).0, Gradients { x, gain, bias })
    }

    #[cfg(feature = "any-gpu")]
    fn run_backward_on_gpu(
        &self,
        script: &mut gpu::Script,
        grad: gpu::Array,
        saved: &[gpu::Array],
        wanted: u8,
        out: &[gpu::Array],
    ) -> gpu::Result {
        let [x, gain, bias] = self.gradients(wanted, out.iter().copied());
        let norm = gpu::ops::norm::Norm { params: self.params, x: saved[0], gain: self.affine(saved).0 };
        norm.backward(script, grad, gpu::ops::norm::Gradients { x, gain, bias })
    }

    fn backward_can_overwrite(wanted: u8, output: usize, input: usize) -> bool {
        is_set(wanted, 0) && output == 0 && input <= 1
    }
}

pub(super) fn check_eps(op: &'static str, x: &Tensor, eps: f64) -> Result<()> {
    ensure!(eps >= 0.0, Domain, op, "{:?}: eps is {eps}, not zero or more", x.sizes());
    Ok(())
}

impl Tensor {
    /// `(self - mean) / sqrt(variance + eps)` along the last axis.
    ///
    /// ```
    /// let x = gannet::from_slice_f32(&[1.0, 5.0, 30.0, 10.0], &[2, 2])?;
    /// assert_eq!(format!("{:.3}", x.layer_norm(1e-5)?), "[[-1.  1.]\n [ 1. -1.]]");
    /// # Ok::<(), gannet::Error>(())
    /// ```
    #[track_caller]
    pub fn layer_norm(&self, eps: f64) -> Result<Self> {
        self.layer_norm_with(None, None, eps)
    }

    /// [`Self::layer_norm`] times `gain` plus `bias`, which are as long as the last axis, in one pass.
    #[track_caller]
    pub fn layer_norm_with(&self, gain: Option<&Self>, bias: Option<&Self>, eps: f64) -> Result<Self> {
        self.normalised("layer_norm", Params { centred: true, eps }, gain, bias)
    }

    /// `self / sqrt(mean(self²) + eps)` along the last axis.
    #[track_caller]
    pub fn rms_norm(&self, eps: f32) -> Result<Self> {
        self.rms_norm_with(None, eps.into())
    }

    /// [`Self::rms_norm`] times `gain`, which is as long as the last axis, in one pass.
    #[track_caller]
    pub fn rms_norm_with(&self, gain: Option<&Self>, eps: f64) -> Result<Self> {
        self.normalised("rms_norm", Params { centred: false, eps }, gain, None)
    }

    /// `(self - mean) / (stddev + 1e-8)` over all the elements.
    #[track_caller]
    pub fn whiten(&self) -> Result<Self> {
        self.expect_float("whiten")?;
        let wide = self.widened()?;
        let [centred, factor] = shrunk_to_square(&wide.sub(&wide.mean(None, false)?)?, None)?;
        let variance = centred.square()?.mean(None, false)?;
        // Equal values have no spread to divide by, and the root has no slope there.
        let scale = formula!("whiten", |variance, factor| {
            1.0 / (variance.eq(0.0).select(0.0, variance.sqrt()) + factor * 1e-8)
        });
        centred.mul(&scale.apply(&[&variance, &factor], &[], wide.dtype())?)?.cast(self.dtype())
    }

    #[track_caller]
    fn normalised(&self, op: &'static str, params: Params, gain: Option<&Self>, bias: Option<&Self>) -> Result<Self> {
        self.expect_affine(op, gain, bias, self.row_width(op)?)?;
        check_eps(op, self, params.eps)?;
        let inputs: SmallVec<[&Self; 3]> = [self].into_iter().chain(gain).chain(bias).collect();
        apply_float(Norm { params, gain: gain.is_some(), bias: bias.is_some() }, &inputs)
    }

    pub(super) fn expect_affine(
        &self,
        op: &'static str,
        gain: Option<&Self>,
        bias: Option<&Self>,
        len: usize,
    ) -> Result<()> {
        gain.map_or(Ok(()), |gain| self.expect_operand(op, "the gain", gain, &[len]))?;
        bias.map_or(Ok(()), |bias| self.expect_operand(op, "the bias", bias, &[len]))
    }

    #[track_caller]
    fn scaled_and_shifted(&self, gain: Option<&Self>, bias: Option<&Self>) -> Result<Self> {
        match (gain, bias) {
            (Some(gain), Some(bias)) => {
                formula!("mul_add", |x, gain, bias| x * gain + bias).apply(&[self, gain, bias], &[], self.dtype())
            }
            (Some(gain), None) => self.mul(gain),
            (None, Some(bias)) => self.add(bias),
            (None, None) => Ok(self.clone()),
        }
    }
}
