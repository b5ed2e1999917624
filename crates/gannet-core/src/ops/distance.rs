//! Distances between all pairs of points.

use gannet_base::Lengths;
use gannet_base::length::broadcast;
use gannet_kernels::distance::{squared_distances, weighted_differences};
use gannet_kernels::{self as kernels, ArrayMut, ArrayRef, Dims};

use crate::apply::{apply, composite};
use crate::autograd::{Backward, Grads};
use crate::ir::Batch;
use crate::kernel::Kernel;
use crate::op::{Op, Outputs, Spec, Specs};
use crate::ops::fused::shrink_for;
use crate::ops::statistics::is_known_to_be_finite;
use crate::{Dtype, Result, Tensor, axis};

/// A sum over the differences of `[.., n, d]` points and `[.., d, m]` others, which have the same leading axes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Differences {
    /// `[.., n, m]`: their squares, over the coordinates.
    Squared,
    /// `[.., n, d]`: each times its weight in a third input of `[.., n, m]`, over the others.
    Weighted,
}

impl Differences {
    fn spelled_out(self, inputs: &[&Tensor]) -> Result<Tensor> {
        let differences = inputs[0].unsqueeze(-1)?.sub(&inputs[1].unsqueeze(-3)?)?;
        match self {
            Self::Squared => differences.square()?.sum(Some(&[-2]), false),
            Self::Weighted => differences.mul(&inputs[2].unsqueeze(-2)?)?.sum(Some(&[-1]), false),
        }
    }

    fn output_shape<L: Copy, S: FromIterator<L>>(self, points: &[L], others: &[L]) -> S {
        let last = points.len() - 1;
        let len = if self == Self::Squared { others[last] } else { points[last] };
        points[..last].iter().copied().chain([len]).collect()
    }
}

impl Op for Differences {
    fn name(&self) -> &'static str {
        if *self == Self::Squared { "cdist" } else { "cdist_backward" }
    }

    fn kernel(&self) -> Option<&dyn Kernel> {
        Some(self)
    }

    fn shape(&self, _: usize, inputs: &[Lengths]) -> Option<Lengths> {
        Some(self.output_shape(&inputs[0], &inputs[1]))
    }

    fn batch(&self, batch: &Batch) -> Option<Result<Outputs>> {
        Some(batch.on_repeated(*self))
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Option<Result<Vec<Tensor>>> {
        Some(self.spelled_out(inputs).map(|result| vec![result]))
    }

    fn backward(&self, cx: &Backward) -> Result<Grads> {
        if *self == Self::Weighted {
            return cx.through_decomposition();
        }
        let points = cx.input(0)?;
        let others = cx.input(1)?;
        let weights = cx.grad()?.mul_scalar(2.0)?;
        cx.each(|input| match input {
            0 => apply(Self::Weighted, &[&points, &others, &weights]),
            _ => apply(Self::Weighted, &[&others.t()?, &points.t()?, &weights.t()?])?.t(),
        })
    }
}

// SAFETY: it promises nothing but to write its own outputs alone.
unsafe impl Kernel for Differences {
    fn infer(&self, inputs: &[&Spec]) -> Result<Specs> {
        let shape: Dims = self.output_shape(inputs[0].shape(), inputs[1].shape());
        Spec::packed(self.name(), &shape, inputs[0].dtype)?.alone()
    }

    fn run(&self, inputs: &[ArrayRef], outputs: &mut [ArrayMut]) -> kernels::Result {
        match self {
            Self::Squared => squared_distances(inputs[0], inputs[1], outputs[0].reborrow()),
            Self::Weighted => weighted_differences(inputs[0], inputs[1], inputs[2], outputs[0].reborrow()),
        }
    }
}

impl Tensor {
    /// The Euclidean distance from each of these `[.., n, d]` points to each of the `[.., m, d]` in `other`, as
    /// `[.., n, m]`. Leading axes broadcast. Near points keep their digits wherever they lie, and the gradient at a
    /// distance of 0 is 0.
    #[track_caller]
    pub fn cdist(&self, other: &Self) -> Result<Self> {
        composite("cdist", || {
            let squares = self.squared_differences("cdist", other)?;
            let root = formula!("cdist", |x| x.eq(0.0).select(0.0, x).sqrt());
            let near = root.apply(&[&squares], &[], self.dtype())?;
            if self.dtype() == Dtype::F16 || is_known_to_be_finite(&squares) {
                return Ok(near);
            }
            // Pairs whose squares overflow are measured again at a smaller scale, at which the others would lose digits.
            let factor = shrink_for(&squares.detach().sum(None, false)?)?;
            let shrunk = self.widened()?.mul(&factor)?.squared_differences("cdist", &other.widened()?.mul(&factor)?)?;
            let far = root.apply(&[&shrunk], &[], shrunk.dtype())?.div(&factor)?.cast(self.dtype())?;
            squares.is_finite()?.where_cond(&near, &far)
        })
    }

    /// The squares of [`Self::cdist`], which are smooth at 0 too.
    #[track_caller]
    pub fn cdist_squared(&self, other: &Self) -> Result<Self> {
        composite("cdist_squared", || self.squared_differences("cdist_squared", other)?.cast(self.dtype()))
    }

    fn squared_differences(&self, op: &'static str, others: &Self) -> Result<Self> {
        let (a, b) = (self.sizes(), others.sizes());
        self.expect_float(op).and(self.expect_same_dtype(op, others))?;
        let fits = a.len() >= 2 && b.len() >= 2 && a.last() == b.last();
        ensure!(fits, Shape, op, "{a:?} and {b:?} are not rows of points with as many coordinates");
        axis::broadcast(op, &a[..a.len() - 2], &b[..b.len() - 2])?;
        let batch = broadcast(&self.lengths()[..a.len() - 2], &others.lengths()[..b.len() - 2]);
        let whole = |x: &Self| x.widened()?.broadcasted(&[&batch, &x.lengths()[x.rank() - 2..]].concat());
        apply(Differences::Squared, &[&whole(self)?, &whole(others)?.t()?])
    }
}
