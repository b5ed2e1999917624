//! Losses that compare a prediction with a target element by element.

use gannet_base::Lengths;
#[cfg(feature = "any-gpu")]
use gannet_gpu as gpu;
use gannet_kernels::fused::squared_error;
use gannet_kernels::math::Function::Softplus;
use gannet_kernels::{self as kernels, ArrayMut, ArrayRef, Layout};

use super::{Fused, Gradient, apply_float, decomposed, is_set, wanted_bits};
use crate::autograd::{Backward, Grads};
use crate::axis::transpose_hint;
use crate::kernel::Kernel;
use crate::op::{Op, Spec, Specs};
use crate::ops::elementwise::Formula;
use crate::{Result, Tensor};

/// What a loss makes of its terms.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Reduce {
    /// Their mean, which is NaN if there are none.
    #[default]
    Mean,
    /// Their sum.
    Sum,
    /// The terms themselves.
    None,
}

impl Reduce {
    #[track_caller]
    fn of(self, terms: Tensor) -> Result<Tensor> {
        match self {
            Self::Mean => terms.mean(None, false),
            Self::Sum => terms.sum(None, false),
            Self::None => Ok(terms),
        }
    }
}

/// The sum or the mean of the squared differences of two tensors of one shape.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct SquaredError {
    /// Whether it is the mean.
    pub mean: bool,
}

impl SquaredError {
    fn divisor(&self, input: &Layout) -> f64 {
        if self.mean { input.numel() as f64 } else { 1.0 }
    }
}

impl Op for SquaredError {
    fn name(&self) -> &'static str {
        "mse_loss"
    }

    fn kernel(&self) -> Option<&dyn Kernel> {
        Some(self)
    }

    fn shape(&self, _: usize, _: &[Lengths]) -> Option<Lengths> {
        Some(Lengths::new())
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Option<Result<Vec<Tensor>>> {
        decomposed(|| if self.mean { Reduce::Mean } else { Reduce::Sum }.of(inputs[0].sub(inputs[1])?.square()?))
    }

    fn backward(&self, cx: &Backward) -> Result<Grads> {
        Gradient { of: *self, wanted: wanted_bits(cx) }.apply(cx)
    }
}

// SAFETY: it promises nothing but to write its own outputs alone.
unsafe impl Kernel for SquaredError {
    fn infer(&self, inputs: &[&Spec]) -> Result<Specs> {
        Spec::new(inputs[0].dtype, Layout::SCALAR).alone()
    }

    fn run(&self, inputs: &[ArrayRef], outputs: &mut [ArrayMut]) -> kernels::Result {
        squared_error::forward(inputs[0], inputs[1], self.divisor(inputs[0].layout()), outputs[0].reborrow())
    }

    #[cfg(feature = "any-gpu")]
    fn run_on_gpu(&self, script: &mut gpu::Script, inputs: &[gpu::Array], outputs: &[gpu::Array]) -> gpu::Result {
        gpu::ops::statistics::squared_error(script, [inputs[0], inputs[1]], self.divisor(&inputs[0].layout), outputs[0])
    }
}

// SAFETY: each element is read before its place is written.
unsafe impl Fused for SquaredError {
    const BACKWARD: &'static str = "mse_loss_backward";

    fn run_backward(&self, grad: ArrayRef, saved: &[ArrayRef], wanted: u8, out: &mut [ArrayMut]) -> kernels::Result {
        for (own, out) in (0..2).filter(|&input| is_set(wanted, input)).zip(out) {
            squared_error::backward(
                grad,
                2.0 / self.divisor(saved[0].layout()),
                saved[own],
                saved[1 - own],
                out.reborrow(),
            );
        }
        Ok(())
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
        let factor = 2.0 / self.divisor(&saved[0].layout);
        (0..2).filter(|&input| is_set(wanted, input)).zip(out).try_for_each(|(own, &out)| {
            gpu::ops::statistics::squared_error_backward(script, [grad, saved[own], saved[1 - own]], factor, out)
        })
    }

    fn backward_can_overwrite(wanted: u8, _: usize, input: usize) -> bool {
        wanted.count_ones() == 1 && input > 0
    }
}

impl Tensor {
    /// The squared differences from `target`. In this and the other elementwise losses the target may broadcast to
    /// the prediction, but not the other way: `[n, 1]` against `[n]` is an error, not a table of all the pairs.
    ///
    /// ```
    /// use gannet::{Reduce, Tensor};
    /// let (guess, truth) = (Tensor::from_vec([2], vec![1.0, 4.0])?, Tensor::from_vec([2], vec![1.0, 2.0])?);
    /// assert_eq!(guess.mse_loss(&truth, Reduce::Mean)?.item::<f64>()?, 2.0);
    /// # Ok::<(), gannet::Error>(())
    /// ```
    #[track_caller]
    pub fn mse_loss(&self, target: &Self, reduce: Reduce) -> Result<Self> {
        if reduce == Reduce::None || !crate::storage::spec(self).has_shape_of(crate::storage::spec(target)) {
            return self.loss("mse_loss", formula!("mse_loss", |x, y| (x - y) * (x - y)), target, &[], reduce);
        }
        self.expect_target("mse_loss", target)?;
        apply_float(SquaredError { mean: reduce == Reduce::Mean }, &[self, target])
    }

    /// The absolute differences from `target`.
    #[track_caller]
    pub fn l1_loss(&self, target: &Self, reduce: Reduce) -> Result<Self> {
        self.loss("l1_loss", formula!("l1_loss", |x, y| (x - y).abs()), target, &[], reduce)
    }

    /// Half the squared difference from `target` up to a distance of `delta`, and growing in a straight line beyond.
    #[track_caller]
    pub fn huber_loss(&self, target: &Self, delta: f64, reduce: Reduce) -> Result<Self> {
        ensure!(delta > 0.0, Domain, "huber_loss", "{:?}: delta is {delta}, not above zero", self.sizes());
        let formula = formula!("huber_loss", |x, y; delta| {
            (x - y).abs().lt(delta).select((x - y) * (x - y) * 0.5, ((x - y).abs() - delta * 0.5) * delta)
        });
        self.loss("huber_loss", formula, target, &[delta], reduce)
    }

    /// The binary cross-entropy of `sigmoid(self)` against the probabilities `target`, without overflow.
    #[track_caller]
    pub fn bce_with_logits(&self, target: &Self, reduce: Reduce) -> Result<Self> {
        // Both branches are the same smooth function, so every derivative is right at zero.
        let formula = formula!("bce_with_logits", |x, y| {
            (x.gt(0.0).select(1.0, 0.0) - y).chain(x) + x.gt(0.0).select(-x, x).call(Softplus)
        });
        self.loss("bce_with_logits", formula, target, &[], reduce)
    }

    #[track_caller]
    fn loss(
        &self,
        op: &'static str,
        term: &'static Formula,
        target: &Self,
        with: &[f64],
        reduce: Reduce,
    ) -> Result<Self> {
        self.expect_target(op, target)?;
        let stored = if reduce == Reduce::None { self.dtype() } else { kernels::map::compute_type([self.dtype()]) };
        reduce.of(term.apply(&[self, target], with, stored)?)?.cast(self.dtype())
    }

    #[inline]
    fn expect_target(&self, op: &'static str, target: &Self) -> Result<()> {
        self.expect_float(op)?;
        let (own, given) = (self.sizes(), target.sizes());
        let fits = own == given || target.layout().broadcast_to(own).is_some();
        ensure!(
            fits,
            Shape,
            op,
            "a target of {given:?} does not fit a prediction of {own:?}; reshape one of them{}",
            transpose_hint(own, given)
        );
        self.expect_same_dtype(op, target)
    }
}
