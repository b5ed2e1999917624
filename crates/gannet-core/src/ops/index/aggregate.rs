//! Combining the elements that an index sends to one place.

use gannet_base::{Length, Lengths};
use gannet_kernels::map::compute_type;
use gannet_kernels::scan::Rule;
use gannet_kernels::{self as kernels, ArrayMut, ArrayRef, Layout};

use crate::apply::{apply, composite};
use crate::autograd::{Backward, Grads, Masking};
use crate::ir::Batch;
use crate::kernel::Kernel;
use crate::op::{Effects, Op, Outputs, Spec, Specs};
use crate::ops::Scan;
use crate::{Dtype, Result, Tensor};

/// How [`Tensor::scatter_reduce`] and [`Tensor::segment_reduce`] combine elements.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Aggregate {
    /// Their sum.
    Sum,
    /// Their mean, for floats.
    Mean,
    /// Their product, for floats.
    Prod,
    /// The largest, or NaN if one is. Equal ones share the gradient.
    Max,
    /// The smallest, in the same way.
    Min,
}

/// A [`Scatter`](super::Scatter) of `I64`, `F32` or `F64` in which the extreme of each place stays.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
struct ScatterExtreme {
    name: &'static str,
    axis: usize,
    largest: bool,
}

impl ScatterExtreme {
    /// Of duplicates the last stays, so the elements are first put in order, with any NaN at the end.
    fn by_sorting(&self, initial: &Tensor, index: &Tensor, source: &Tensor) -> Result<Tensor> {
        let keys = if self.largest {
            source.clone()
        } else if source.dtype().is_float() {
            source.neg()?
        } else {
            source.bit_not()?
        };
        let axis = self.axis as isize;
        let (_, order) = keys.sort(axis, false)?;
        let found = initial.scatter(axis, &index.gather(axis, &order)?, &source.gather(axis, &order)?)?;
        if self.largest { found.maximum(initial) } else { found.minimum(initial) }
    }
}

impl Op for ScatterExtreme {
    fn name(&self) -> &'static str {
        self.name
    }

    fn kernel(&self) -> Option<&dyn Kernel> {
        Some(self)
    }

    fn shape(&self, _: usize, inputs: &[Lengths]) -> Option<Lengths> {
        Some(inputs[0].clone())
    }

    fn effects(&self) -> Effects {
        Effects::CanFail
    }

    fn batch(&self, batch: &Batch) -> Option<Result<Outputs>> {
        Some(batch.on_repeated(Self { axis: self.axis + 1, ..*self }))
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Option<Result<Vec<Tensor>>> {
        Some(self.by_sorting(inputs[0], inputs[1], inputs[2]).map(|result| vec![result]))
    }

    fn saves(&self, _: crate::op::Slot, _: &[bool]) -> bool {
        true
    }

    fn masking(&self) -> Masking {
        Masking::Selects
    }

    fn backward(&self, cx: &Backward) -> Result<Grads> {
        let index = cx.input(1)?;
        let extremes = cx.output(0)?.detach();
        let axis = self.axis as isize;
        let hits = |x: Tensor, extremes: &Tensor| {
            let formula = formula!("scatter_reduce_backward", |x, extreme| x.eq(extreme) + x.ne(x));
            formula.apply(&[&x.detach(), extremes], &[], x.dtype())
        };
        let own = hits(cx.input(0)?, &extremes)?;
        let sent = hits(cx.input(2)?, &extremes.gather(axis, &index)?)?;
        let share = cx.grad()?.div(&own.scatter_add(axis, &index, &sent)?)?;
        cx.each(|input| {
            let (hits, share) = if input == 0 { (&own, share.clone()) } else { (&sent, share.gather(axis, &index)?) };
            let formula = formula!("scatter_reduce_backward", |hits, share| share.where_positive(hits));
            formula.apply(&[hits, &share], &[], share.dtype())
        })
    }
}

// SAFETY: it promises nothing but to write its own outputs alone.
unsafe impl Kernel for ScatterExtreme {
    fn relayout(&self, _: usize, _: &Layout) -> Option<Layout> {
        None
    }

    fn infer(&self, inputs: &[&Spec]) -> Result<Specs> {
        Spec::new(inputs[0].dtype, inputs[0].layout.packed()).alone()
    }

    fn run(&self, inputs: &[ArrayRef], outputs: &mut [ArrayMut]) -> kernels::Result {
        kernels::index::scatter_extreme(
            self.largest,
            [inputs[0], inputs[1], inputs[2]],
            self.axis,
            outputs[0].reborrow(),
        )
    }
}

impl Tensor {
    /// [`Self::scatter`], but each element is combined with all that are sent to its place.
    #[track_caller]
    pub fn scatter_reduce(&self, axis: isize, index: &Self, source: &Self, aggregate: Aggregate) -> Result<Self> {
        let op = "scatter_reduce";
        let (axis, index) = self.scatter_arguments(op, axis, index, source)?;
        composite(op, || self.aggregated(op, axis, &index, source, aggregate, 1.0))
    }

    /// Combines the slices of the first axis that have the same number in `segments`, which has one from `0..count` for
    /// each, in any order. The result has `count` slices.
    ///
    /// An empty segment has a sum and a mean of 0, and a product of 1. Its maximum is -∞ or the smallest integer, and
    /// its minimum the reverse.
    ///
    /// ```
    /// use gannet::{Aggregate, Tensor};
    ///
    /// let (scores, nodes) = (Tensor::from_vec([3], vec![1f32, 5.0, 2.0])?, Tensor::from_vec([3], vec![1, 0, 1])?);
    /// assert_eq!(scores.segment_reduce(&nodes, 2, Aggregate::Max)?.to_vec_f32()?, [5.0, 2.0]);
    /// # Ok::<(), gannet::Error>(())
    /// ```
    #[track_caller]
    pub fn segment_reduce(&self, segments: &Self, count: usize, aggregate: Aggregate) -> Result<Self> {
        let op = "segment_reduce";
        let shape = self.sizes();
        let given = segments.sizes();
        let fits = given.len() == 1 && shape.first() == given.first();
        ensure!(fits, Shape, op, "{given:?} is not one segment for each slice of the first axis of {shape:?}");
        let start = match aggregate {
            Aggregate::Sum | Aggregate::Mean => 0.0,
            Aggregate::Prod => 1.0,
            Aggregate::Max => f64::NEG_INFINITY,
            Aggregate::Min => f64::INFINITY,
        };
        composite(op, || {
            let index = segments.checked_positions(op, count.into(), false)?.along(0, self.rank())?;
            let initial = self.new_splat(&[&[Length::from(count)], &self.lengths()[1..]].concat(), start)?;
            initial.aggregated(op, 0, &index.broadcasted(&self.lengths())?, self, aggregate, 0.0)
        })
    }

    /// How often each of the numbers below `len` occurs among these integers, as `I64`. Any other is an error.
    #[track_caller]
    pub fn bincount(&self, len: usize) -> Result<Self> {
        let op = "bincount";
        self.expect_integer(op)?;
        composite(op, || {
            let index = self.cast(Dtype::I64)?.flatten()?.checked_positions(op, len.into(), false)?;
            index.new_splat(&[len.into()], 0.0)?.scatter_added(op, 0, &index, &index.splat_like(1.0)?)
        })
    }

    /// The scatter of checked arguments. In a mean, each element of this tensor counts as `weight` elements.
    fn aggregated(
        &self,
        op: &'static str,
        axis: usize,
        index: &Self,
        source: &Self,
        aggregate: Aggregate,
        weight: f64,
    ) -> Result<Self> {
        match aggregate {
            Aggregate::Sum => self.expect_number(op)?,
            Aggregate::Mean | Aggregate::Prod => self.expect_float(op)?,
            Aggregate::Max | Aggregate::Min => self.expect_real(op).and(self.expect_number(op))?,
        }
        let wide = if self.dtype().is_complex() { self.dtype() } else { compute_type([self.dtype()]) };
        let (initial, source) = (self.cast(wide)?, source.cast(wide)?);
        let result = match aggregate {
            Aggregate::Sum => initial.scatter_added(op, axis, index, &source)?,
            Aggregate::Mean => {
                let counts = initial.splat_like(weight)?.scatter_added(op, axis, index, &source.splat_like(1.0)?)?;
                initial.scatter_added(op, axis, index, &source)?.div(&counts.clamp(1.0, f64::INFINITY)?)?
            }
            Aggregate::Prod => initial.mul(&initial.products_sent(op, axis, index, &source)?)?,
            Aggregate::Max | Aggregate::Min => {
                let largest = aggregate == Aggregate::Max;
                apply(ScatterExtreme { name: op, axis, largest }, &[&initial, index, &source])?
            }
        };
        result.cast(self.dtype())
    }

    /// The product of what is sent to each place. In the order of their places, the elements run through a scan that
    /// starts afresh at each, so nothing is divided and zeros are no special case.
    fn products_sent(&self, op: &'static str, axis: usize, index: &Self, source: &Self) -> Result<Self> {
        let (places, order) = index.checked_positions(op, self.lengths()[axis], true)?.sort(axis as isize, false)?;
        let values = source.gather(axis as isize, &order)?;
        let starts = places.ne(&places.delayed(axis, false, -1.0)?)?;
        let terms = values.mask_fill(&starts.not()?, 0.0)?;
        let factors = values.mask_fill(&starts, 0.0)?;
        let running = apply(Scan { rule: Rule::Linear, axis, reverse: false }, &[&terms, &factors])?;
        let products = self.splat_like(1.0)?.scatter(axis as isize, &places, &running)?;

        // The scan lets a zero win over a NaN or an infinity, whose product with it is NaN.
        let not_finite = source.is_finite()?.not()?.cast(source.dtype())?;
        let counts = self.splat_like(0.0)?.scatter_added(op, axis, index, &not_finite)?;
        let lost_nans = formula!("scatter_reduce", |product, count| (product.eq(0.0) * count).select(f64::NAN, -0.0));
        products.add(&lost_nans.apply(&[&products.detach(), &counts], &[], source.dtype())?)
    }
}
