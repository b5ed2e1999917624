//! Running sums and products.

use gannet_base::dtype::is_half;
use gannet_base::{Length, Lengths};
#[cfg(feature = "any-gpu")]
use gannet_gpu as gpu;
use gannet_kernels::math::Function::Exp;
use gannet_kernels::scan::Rule;
use gannet_kernels::{self as kernels, ArrayMut, ArrayRef, Layout};

use super::complex::{on_pairs, running_product};
use super::reduce::total_dtype;
use crate::apply::apply;
use crate::autograd::{Backward, Grads, Masking};
use crate::ir::Batch;
use crate::kernel::Kernel;
use crate::op::{Op, Outputs, Slot, Spec, Specs};
use crate::{Result, Tensor, axis};

/// The state after each element along an axis. [`Rule::Linear`] has its factors as a second input of the same shape,
/// and gives the derivatives of all the rules without a division.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Scan {
    /// How the state takes in an element.
    pub rule: Rule,
    /// The axis.
    pub axis: usize,
    /// Whether it runs from the end.
    pub reverse: bool,
}

impl Scan {
    /// What reaches each state from those after it, given how much each state moves with the one before.
    fn carried_back(&self, grad: &Tensor, slopes: &Tensor) -> Result<Tensor> {
        let Self { axis, reverse, .. } = *self;
        apply(Self { rule: Rule::Linear, axis, reverse: !reverse }, &[grad, &slopes.delayed(axis, !reverse, 0.0)?])
    }
}

impl Op for Scan {
    fn name(&self) -> &'static str {
        match self.rule {
            Rule::Sum => "cumsum",
            Rule::Product => "cumprod",
            Rule::LogSumExp => "logcumsumexp",
            Rule::Linear => "linear_scan",
        }
    }

    fn kernel(&self) -> Option<&dyn Kernel> {
        Some(self)
    }

    fn shape(&self, _: usize, inputs: &[Lengths]) -> Option<Lengths> {
        Some(inputs[0].clone())
    }

    fn on_complex(&self, inputs: &[&Tensor]) -> Option<Result<Tensor>> {
        match self.rule {
            Rule::Sum => Some(on_pairs(*self, inputs)),
            Rule::Product if !self.reverse => Some(running_product(inputs[0], self.axis)),
            _ => None,
        }
    }

    fn batch(&self, batch: &Batch) -> Option<Result<Outputs>> {
        Some(batch.on_repeated(Self { axis: self.axis + 1, ..*self }))
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Option<Result<Vec<Tensor>>> {
        let &[x] = inputs else { return None };
        is_half(x.dtype()).then(|| Ok(vec![apply(*self, &[&x.widened()?])?.cast(x.dtype())?]))
    }

    fn saves(&self, slot: Slot, _: &[bool]) -> bool {
        self.rule != Rule::Sum && (self.rule, slot) != (Rule::Linear, Slot::Input(0))
    }

    fn masking(&self) -> Masking {
        if self.rule == Rule::Sum { Masking::Passes } else { Masking::Ends }
    }

    fn backward(&self, cx: &Backward) -> Result<Grads> {
        let grad = cx.grad()?;
        let Self { rule, axis, reverse } = *self;
        let states_before = |first: f64| cx.output(0)?.delayed(axis, reverse, first);
        match rule {
            Rule::Sum => cx.each(|_| grad.scanned(rule, axis, !reverse)),
            // These read the states, which were stored rounded.
            Rule::Product | Rule::LogSumExp if is_half(grad.dtype()) => cx.through_decomposition(),
            Rule::Product => cx.each(|_| self.carried_back(&grad, &cx.input(0)?)?.mul(&states_before(1.0)?)),
            Rule::LogSumExp => {
                let share = formula!("logcumsumexp_backward", |part, whole, amount| {
                    part.eq(f64::NEG_INFINITY).select(0.0, amount * (part - whole).call(Exp))
                });
                let share =
                    |part: Tensor, amount: Tensor| share.apply(&[&part, &cx.output(0)?, &amount], &[], grad.dtype());
                let slopes = share(states_before(f64::NEG_INFINITY)?, grad.new_splat(&[], 1.0)?)?;
                cx.each(|_| share(cx.input(0)?, self.carried_back(&grad, &slopes)?))
            }
            Rule::Linear => {
                let carried = self.carried_back(&grad, &cx.input(1)?)?;
                cx.each(|input| if input == 0 { Ok(carried.clone()) } else { carried.mul(&states_before(0.0)?) })
            }
        }
    }
}

// SAFETY: it promises nothing but to write its own outputs alone.
unsafe impl Kernel for Scan {
    fn relayout(&self, _: usize, input: &Layout) -> Option<Layout> {
        match self.rule {
            Rule::Linear => (!input.is_contiguous()).then(|| input.packed()),
            _ => (!input.is_dense()).then(|| input.packed_in_order()),
        }
    }

    fn infer(&self, inputs: &[&Spec]) -> Result<Specs> {
        Spec::new(total_dtype(inputs[0].dtype), inputs[0].layout.packed_in_order()).alone()
    }

    fn run(&self, inputs: &[ArrayRef], outputs: &mut [ArrayMut]) -> kernels::Result {
        kernels::scan::scan(self.rule, inputs, self.axis, self.reverse, outputs[0].reborrow())
    }

    #[cfg(feature = "any-gpu")]
    fn run_on_gpu(&self, script: &mut gpu::Script, inputs: &[gpu::Array], outputs: &[gpu::Array]) -> gpu::Result {
        gpu::ops::scan::scan(script, self.rule, inputs, self.axis, self.reverse, outputs[0])
    }
}

impl Tensor {
    /// The running sum along `axis`. Floats are added in `f64`, or on a GPU in a tree. The dtype is as for
    /// [`Self::sum`].
    ///
    /// ```
    /// let x = gannet::Tensor::from_vec([4], vec![1i64, 2, 3, 4])?;
    /// assert_eq!(x.cumsum(0)?.to_vec::<i64>()?, [1, 3, 6, 10]);
    /// # Ok::<(), gannet::Error>(())
    /// ```
    #[track_caller]
    pub fn cumsum(&self, axis: isize) -> Result<Self> {
        self.running("cumsum", Rule::Sum, axis)
    }

    /// The running product along `axis`. Floats are multiplied in `f64`, or on a GPU with their exponents kept apart.
    /// The dtype is as for [`Self::sum`].
    #[track_caller]
    pub fn cumprod(&self, axis: isize) -> Result<Self> {
        self.running("cumprod", Rule::Product, axis)
    }

    /// The running [`Self::logsumexp`] along `axis`. An element of -∞ gets a gradient of 0.
    #[track_caller]
    pub fn logcumsumexp(&self, axis: isize) -> Result<Self> {
        self.expect_float("logcumsumexp")?;
        self.running("logcumsumexp", Rule::LogSumExp, axis)
    }

    #[track_caller]
    fn running(&self, op: &'static str, rule: Rule, axis: isize) -> Result<Self> {
        self.scanned(rule, axis::axis(op, self.sizes(), axis)?, false)
    }

    /// A [`Scan`] of one input.
    #[track_caller]
    pub(crate) fn scanned(&self, rule: Rule, axis: usize, reverse: bool) -> Result<Self> {
        apply(Scan { rule, axis, reverse }, &[self])
    }

    /// At each position of `axis`, the element that a scan meets just before it, or `first` if there is none.
    #[track_caller]
    pub(crate) fn delayed(&self, axis: usize, reverse: bool, first: f64) -> Result<Self> {
        let mut shape = self.lengths();
        let len = std::mem::replace(&mut shape[axis], Length::ONE);
        if len == Length::ZERO {
            return Ok(self.clone());
        }
        let first = self.new_splat(&shape, first)?;
        if reverse {
            Self::cat(&[&self.stepped(axis, Length::ONE, len - 1, 1)?, &first], axis as isize)
        } else {
            Self::cat(&[&first, &self.stepped(axis, Length::ZERO, len - 1, 1)?], axis as isize)
        }
    }
}
