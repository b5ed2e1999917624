//! Sums of terms that are never stored.

use gannet_base::Lengths;
#[cfg(feature = "any-gpu")]
use gannet_gpu as gpu;
use gannet_kernels::buffer::Scratch;
use gannet_kernels::math::Function::Exp;
use gannet_kernels::reduce::{Fold, Term};
use gannet_kernels::{self as kernels, ArrayMut, ArrayRef, Layout};

use super::Reduction;
use super::elementwise::Formula;
use crate::apply::apply;
use crate::autograd::{Backward, Grad, Grads, Masking};
use crate::kernel::Kernel;
use crate::op::{Op, Spec, Specs};
use crate::{Dtype, Result, Tensor};

/// The sum over some axes, which stay with length 1, of a term of each element of the first input and its centre in
/// the second. The centres broadcast to the output, and both are `F32` or `F64`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct SumOfTerms {
    name: &'static str,
    term: Term,
    /// One bit per summed axis.
    pub axes: u8,
    /// Whether it is the op of [`Self::shrunk_squares`], with its two further inputs.
    is_shrunk: bool,
}

impl SumOfTerms {
    pub(super) fn new(name: &'static str, term: Term, axes: u8) -> Self {
        Self { name, term, axes, is_shrunk: false }
    }

    /// The sums of the squares of `factors * (x - centres)`, with a factor for each sum. If all factors are 1, the
    /// CPU's kernel copies `known` and does not read `x`, so that a plan pays for a second pass only after an overflow.
    #[track_caller]
    pub(super) fn shrunk_squares(
        name: &'static str,
        axes: u8,
        [x, centres, factors, known]: [&Tensor; 4],
    ) -> Result<Tensor> {
        apply(Self { name, term: Term::Square, axes, is_shrunk: true }, &[x, centres, factors, &known.detach()])
    }

    fn sum(&self) -> Reduction {
        Reduction { fold: Fold::Sum, axes: self.axes, keepdims: true }
    }

    #[track_caller]
    fn terms(&self, inputs: &[&Tensor]) -> Result<Tensor> {
        let (x, centre) = (inputs[0], inputs[1]);
        if self.is_shrunk {
            return shrunk_distance().apply(&inputs[..3], &[], centre.dtype())?.square();
        }
        let formula = match self.term {
            Term::Abs => formula!("norm", |x, centre| (x - centre).abs()),
            Term::Square => formula!("variance", |x, centre| (x - centre) * (x - centre)),
            Term::Exp => formula!("logsumexp", |x, centre| (x - centre).call(Exp)),
        };
        formula.apply(&[x, centre], &[], centre.dtype())
    }

    /// The gradient of each term.
    fn gradient(&self, cx: &Backward, [x, centre, grad, mask]: [&Tensor; 4]) -> Result<Tensor> {
        if self.is_shrunk {
            let formula = formula!("variance_backward", |x, centre, g, mask, factor| {
                (g * factor * (2.0 * (x * factor - centre * factor))).where_positive(mask)
            });
            return formula.apply(&[x, centre, grad, mask, &cx.input(2)?], &[], centre.dtype());
        }
        let formula = match self.term {
            Term::Abs => formula!("norm_backward", |x, centre, g, mask| {
                (g * (x - centre).sign()).where_positive((x - centre).abs()).where_positive(mask)
            }),
            Term::Square => {
                formula!("variance_backward", |x, centre, g, mask| { (g * (2.0 * (x - centre))).where_positive(mask) })
            }
            Term::Exp => formula!("logsumexp_backward", |x, centre, g, mask| {
                x.eq(f64::NEG_INFINITY).select(0.0, g * (x - centre).call(Exp)).where_positive(mask)
            }),
        };
        formula.apply(&[x, centre, grad, mask], &[], centre.dtype())
    }

    fn run_shrunk(&self, [x, centres, factors, known]: [ArrayRef; 4], output: ArrayMut) -> kernels::Result {
        let dtype = output.dtype();
        let is_plain = match dtype {
            Dtype::F64 => factors.as_slice::<f64>().iter().all(|&factor| factor == 1.0),
            _ => factors.as_slice::<f32>().iter().all(|&factor| factor == 1.0),
        };
        if is_plain {
            return kernels::copy::copy(known, output);
        }
        let layout = x.layout().packed_in_order();
        let mut distances = Scratch::<u8>::new(layout.numel() * dtype.size_of())?;
        let written = &mut [ArrayMut::new(&mut distances, dtype, &layout)];
        kernels::map::run(shrunk_distance().program(), &[], &[x, centres, factors], written)?;
        let scalar = Layout::contiguous(&[]).expect("it has one element");
        let zero = ArrayRef::new(&[0u64], dtype, &scalar);
        kernels::reduce::sum_terms(self.term, ArrayRef::new(&distances, dtype, &layout), zero, self.axes, output)
    }
}

/// The difference is taken last, as it could overflow too.
fn shrunk_distance() -> &'static Formula {
    formula!("variance", |x, centre, factor| x * factor - centre * factor)
}

impl Op for SumOfTerms {
    fn name(&self) -> &'static str {
        self.name
    }

    fn kernel(&self) -> Option<&dyn Kernel> {
        Some(self)
    }

    fn shape(&self, _: usize, inputs: &[Lengths]) -> Option<Lengths> {
        Some(self.sum().reduced_shape(&inputs[0]))
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Option<Result<Vec<Tensor>>> {
        Some(self.terms(inputs).and_then(|terms| Ok(vec![apply(self.sum(), &[&terms])?])))
    }

    fn masking(&self) -> Masking {
        Masking::Handles { needs_mask: true }
    }

    fn backward(&self, cx: &Backward) -> Result<Grads> {
        let x = cx.input(0)?;
        let centre = cx.input(1)?;
        let arrived = cx.mask_or_ones(0)?;
        let grad = self.gradient(cx, [&x, &centre, &cx.grad()?, &arrived])?;
        // An element of -∞ is left unmasked: it may be the logarithm of a zero, whose slope is not 0.
        let mask = || match self.term {
            Term::Abs => formula!("norm_backward", |x, centre, mask| mask.where_positive((x - centre).abs()))
                .apply(&[&x.detach(), &centre.detach(), &arrived], &[], arrived.dtype())
                .map(Some),
            Term::Square | Term::Exp => cx.mask().map(|mask| mask.broadcasted(&x.lengths())).transpose(),
        };
        cx.each(|input| {
            let spec = cx.spec(input);
            let fitted = |whole: &Tensor| whole.sum_as(spec)?.cast(spec.dtype);
            let gradient = if input == 0 { fitted(&grad)? } else { fitted(&grad)?.neg()? };
            let mask = if cx.wants_mask(input) { mask()? } else { None };
            Ok(Grad::masked(gradient, mask.as_ref().map(fitted).transpose()?))
        })
    }
}

// SAFETY: it promises nothing but to write its own outputs alone.
unsafe impl Kernel for SumOfTerms {
    fn relayout(&self, index: usize, input: &Layout) -> Option<Layout> {
        match index {
            0 => self.sum().relayout(index, input),
            2 => (!input.is_contiguous()).then(|| input.packed()),
            _ => None,
        }
    }

    fn infer(&self, inputs: &[&Spec]) -> Result<Specs> {
        self.sum().infer(inputs)
    }

    fn run(&self, inputs: &[ArrayRef], outputs: &mut [ArrayMut]) -> kernels::Result {
        let output = outputs[0].reborrow();
        match *inputs {
            [x, centres, factors, known] => self.run_shrunk([x, centres, factors, known], output),
            _ => kernels::reduce::sum_terms(self.term, inputs[0], inputs[1], self.axes, output),
        }
    }

    #[cfg(feature = "any-gpu")]
    fn run_on_gpu(&self, script: &mut gpu::Script, inputs: &[gpu::Array], outputs: &[gpu::Array]) -> gpu::Result {
        let factors = inputs.get(2).copied();
        gpu::ops::statistics::sum_terms(script, self.term, [inputs[0], inputs[1]], factors, self.axes, outputs[0])
    }
}
