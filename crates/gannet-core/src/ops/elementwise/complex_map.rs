//! Formulas on complex tensors, each as one pass over their parts.

use gannet_base::dtype::part_type;
use gannet_base::{Length, Lengths};
#[cfg(feature = "any-gpu")]
use gannet_gpu as gpu;
use gannet_kernels::{self as kernels, ArrayMut, ArrayRef, Layout};
use smallvec::SmallVec;

use super::complex_program::{Signature, Translation};
use super::derivative::{Derived, Source};
use super::{Map, result_layout};
use crate::apply::{apply, apply_multi};
use crate::autograd::{Backward, Grad, Grads, Masking, map_each, no_grad, refs};
use crate::ir::Batch;
use crate::kernel::Kernel;
use crate::op::{Effects, Op, Outputs, Slot, Spec, Specs};
use crate::ops::{bit_set, is_set};
use crate::storage::spec;
use crate::{Result, Tensor};

/// A formula on tensors whose last axis holds the parts of each number: two if it is complex, and one if it is real.
#[derive(Clone, Copy)]
struct ComplexMap {
    /// Its dtype is that of the result's parts.
    map: Map,
    translation: &'static Translation,
}

/// `map` on `inputs`, of which some are complex.
pub(super) fn apply_to_complex(map: &Map, inputs: &[&Tensor]) -> Result<Tensor> {
    result_layout(map.name(), &inputs.iter().map(|input| spec(input)).collect::<SmallVec<[_; 4]>>())?;
    let with_parts =
        |input: &Tensor| if input.dtype().is_complex() { input.view_as_real() } else { input.unsqueeze(-1) };
    let parts = map_each(inputs, &with_parts)?;
    let signature = Signature { gives_complex: map.dtype.is_complex(), ..Signature::default() };
    let result = on_parts(Map { dtype: part_type(map.dtype), ..*map }, signature, &refs(&parts))?;
    if signature.gives_complex { result.view_as_complex() } else { result.squeeze(-1) }
}

/// Applies a [`ComplexMap`]. The inputs themselves tell which of them are complex.
fn on_parts(map: Map, signature: Signature, inputs: &[&Tensor]) -> Result<Tensor> {
    let complex = bit_set(inputs.iter().map(|input| is_complex(spec(input))));
    let missing = || error!(Dtype, map.name(), "it has no form for complex numbers");
    let translation = map.formula.translated(Signature { complex, ..signature }).ok_or_else(missing)?;
    if translation.is_separable { apply(map, inputs) } else { apply(ComplexMap { map, translation }, inputs) }
}

fn is_complex(parts: &Spec) -> bool {
    parts.shape().last() == Some(&2)
}

/// The layouts of the real and the imaginary parts. A real operand has only the first, which stands for both.
fn planes(parts: &Layout) -> [Layout; 2] {
    let last = parts.rank() - 1;
    [0, parts.shape()[last] - 1].map(|part| parts.select(last, part))
}

impl Tensor {
    /// The complex conjugate. A real tensor is its own.
    #[track_caller]
    pub fn conj(&self) -> Result<Self> {
        if !self.dtype().is_complex() {
            return Ok(self.clone());
        }
        let map = formula!("conj", |z| z).op(&[], part_type(self.dtype()));
        let signature = Signature { gives_complex: true, conjugates_result: true, ..Signature::default() };
        Ok(blame!("conj", on_parts(map, signature, &[&blame!("conj", self.view_as_real())])?.view_as_complex()))
    }
}

impl PartialEq for ComplexMap {
    fn eq(&self, other: &Self) -> bool {
        self.map == other.map && std::ptr::eq(self.translation, other.translation)
    }
}

impl std::fmt::Debug for ComplexMap {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "complex {:?}", self.map)
    }
}

impl ComplexMap {
    /// The gradient of one input. For an analytic function it is the one that arrived times the conjugate of the slope,
    /// which is the conjugate of what the real rule gives for the conjugate.
    fn pull(&self, cx: &Backward, input: usize) -> Result<Option<Grad>> {
        let Some(derivative) = self.map.formula.derivative(input)? else { return Ok(None) };
        let own = self.translation.signature;
        let wanted = cx.spec(input);
        // A number takes part if either of its parts does.
        let arrived = || no_grad(|| cx.mask_or_ones(0)?.sum(Some(&[-1]), true));
        let fetch = |source: &Source| match *source {
            Source::Saved(Slot::Input(index)) => Ok((cx.input(index)?, is_set(own.conjugated, index))),
            Source::Saved(Slot::Output(port)) => Ok((cx.output(port)?, own.conjugates_result)),
            Source::Gradient => Ok((cx.grad()?, !own.conjugates_result)),
            Source::Mask => Ok((arrived()?, false)),
        };
        let evaluate = |Derived { formula, sources }: &'static Derived, gives_complex: bool| {
            let (operands, flags): (Vec<_>, Vec<_>) = sources.iter().map(fetch).collect::<Result<_>>()?;
            let conjugated = bit_set(flags.into_iter());
            let conjugates_result = !is_set(own.conjugated, input);
            let signature = Signature { complex: 0, conjugated, gives_complex, conjugates_result };
            on_parts(formula.op(&self.map.parameters, wanted.dtype), signature, &refs(&operands))
        };
        let is_masked = cx.mask().is_some();
        let needs_mask = is_masked && !derivative.is_finite_with(&self.map.parameters);
        let rule = if needs_mask { &derivative.masked_gradient } else { &derivative.gradient };
        let gradient = evaluate(rule, is_complex(wanted))?.sum_as(wanted)?;
        if !(cx.wants_mask(input) && (is_masked || derivative.selects)) {
            return Ok(Some(gradient.into()));
        }
        let mut shape = wanted.lengths();
        shape[wanted.layout.rank() - 1] = Length::ONE;
        let mask = no_grad(|| evaluate(&derivative.mask, false)?.sum_to(&shape)?.broadcasted(&wanted.lengths()))?;
        Ok(Some(Grad::masked(gradient, Some(mask.detach()))))
    }

    fn in_parts(&self, inputs: &[&Tensor]) -> Result<Tensor> {
        let planes =
            inputs.iter().flat_map(|input| [0, -1].map(|part| input.select(-1, part))).collect::<Result<Vec<_>>>()?;
        let part = |formula| apply(super::Formula::op(formula, &self.map.parameters, self.map.dtype), &refs(&planes));
        let parts = self.translation.parts.iter().map(part).collect::<Result<Vec<_>>>()?;
        Tensor::stack(&refs(&parts), -1)
    }
}

impl Op for ComplexMap {
    fn name(&self) -> &'static str {
        self.map.name()
    }

    fn kernel(&self) -> Option<&dyn Kernel> {
        Some(self)
    }

    fn shape(&self, output: usize, inputs: &[Lengths]) -> Option<Lengths> {
        let mut shape = self.map.shape(output, inputs)?;
        *shape.last_mut()? = self.translation.parts.len().into();
        Some(shape)
    }

    fn effects(&self) -> Effects {
        Effects::None
    }

    fn batch(&self, batch: &Batch) -> Option<Result<Outputs>> {
        Some(super::aligned(batch).and_then(|inputs| apply_multi(*self, &refs(&inputs))))
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Option<Result<Vec<Tensor>>> {
        Some(self.in_parts(inputs).map(|result| vec![result]))
    }

    fn saves(&self, slot: Slot, tracked: &[bool]) -> bool {
        self.map.saves(slot, tracked)
    }

    fn masking(&self) -> Masking {
        self.map.masking()
    }

    fn backward(&self, cx: &Backward) -> Result<Grads> {
        let for_input = |(input, &wanted): (usize, &bool)| if wanted { self.pull(cx, input) } else { Ok(None) };
        cx.wanted().iter().enumerate().map(for_input).collect()
    }
}

// SAFETY: it promises nothing but to write its own outputs alone.
unsafe impl Kernel for ComplexMap {
    fn relayout(&self, _: usize, _: &Layout) -> Option<Layout> {
        None
    }

    fn infer(&self, inputs: &[&Spec]) -> Result<Specs> {
        let mut shape = kernels::Dims::from_slice(result_layout(self.name(), inputs)?.shape());
        shape.pop();
        shape.push(self.translation.parts.len());
        Spec::packed(self.name(), &shape, self.map.dtype)?.alone()
    }

    fn run(&self, inputs: &[ArrayRef], outputs: &mut [ArrayMut]) -> kernels::Result {
        let layouts: SmallVec<[_; 3]> = inputs.iter().map(|input| planes(input.layout())).collect();
        let sources: SmallVec<[_; 6]> = inputs
            .iter()
            .zip(&layouts)
            .flat_map(|(input, planes)| planes.iter().map(|plane| input.with_layout(plane)))
            .collect();
        let out = outputs[0].layout();
        let dtype = outputs[0].dtype();
        let base = outputs[0].address().wrapping_sub(out.offset() * dtype.size_of());
        let planes = planes(out);
        // SAFETY: the planes are disjoint parts of the output, which is borrowed exclusively and not otherwise used.
        let target = |plane| unsafe { ArrayMut::from_raw(base, dtype, plane) };
        let mut targets: SmallVec<[_; 2]> = planes[..self.translation.parts.len()].iter().map(target).collect();
        kernels::map::run(&self.translation.program, &self.map.parameters, &sources, &mut targets)
    }

    #[cfg(feature = "any-gpu")]
    fn run_on_gpu(&self, script: &mut gpu::Script, inputs: &[gpu::Array], outputs: &[gpu::Array]) -> gpu::Result {
        let planes = |array: &gpu::Array| planes(&array.layout).map(|plane| array.with_layout(plane));
        let sources: Vec<_> = inputs.iter().flat_map(planes).collect();
        let targets = &planes(&outputs[0])[..self.translation.parts.len()];
        gpu::ops::map::run(script, &self.translation.program, &self.map.parameters, &sources, targets)
    }
}
