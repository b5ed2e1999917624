//! Sorting. The values are gathered by their order, which gives their derivatives.

use gannet_base::{Length, Lengths};
#[cfg(feature = "any-gpu")]
use gannet_gpu as gpu;
use gannet_kernels::{self as kernels, ArrayMut, ArrayRef, Dims, Layout};

use crate::apply::apply;
use crate::ir::Batch;
use crate::kernel::Kernel;
use crate::op::{Op, Outputs, Spec, Specs};
use crate::{Dtype, Result, Tensor, axis};

/// The first positions of an axis of an `F32`, `F64` or `I64` tensor, in the stable order of its values.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ArgSort {
    name: &'static str,
    /// The axis.
    pub axis: usize,
    /// How many positions.
    pub count: Length,
    /// Whether the largest comes first.
    pub descending: bool,
}

impl Op for ArgSort {
    fn name(&self) -> &'static str {
        self.name
    }

    fn kernel(&self) -> Option<&dyn Kernel> {
        Some(self)
    }

    fn shape(&self, _: usize, inputs: &[Lengths]) -> Option<Lengths> {
        let mut shape = inputs[0].clone();
        shape[self.axis] = self.count;
        Some(shape)
    }

    fn batch(&self, batch: &Batch) -> Option<Result<Outputs>> {
        Some(batch.on_repeated(Self { axis: self.axis + 1, ..*self }))
    }
}

// SAFETY: it promises nothing but to write its own outputs alone.
unsafe impl Kernel for ArgSort {
    fn relayout(&self, _: usize, input: &Layout) -> Option<Layout> {
        // A broadcast tensor too large to exist is refused, not walked.
        input.is_broadcast().then(|| input.packed())
    }

    fn infer(&self, inputs: &[&Spec]) -> Result<Specs> {
        let mut shape = Dims::from_slice(inputs[0].shape());
        shape[self.axis] = self.count.example();
        Spec::packed(self.name, &shape, Dtype::I64)?.alone()
    }

    fn run(&self, inputs: &[ArrayRef], outputs: &mut [ArrayMut]) -> kernels::Result {
        kernels::sort::argsort(inputs[0], self.axis, self.descending, outputs[0].reborrow())
    }

    #[cfg(feature = "any-gpu")]
    fn run_on_gpu(&self, script: &mut gpu::Script, inputs: &[gpu::Array], outputs: &[gpu::Array]) -> gpu::Result {
        gpu::ops::sort::argsort(script, inputs[0], self.axis, self.descending, outputs[0])
    }
}

impl Tensor {
    /// The values in order along `axis`, and the `I64` position that each had. Equal values keep their order, and NaN
    /// is largest.
    ///
    /// ```
    /// let (values, positions) = gannet::Tensor::from_vec([3], vec![2f32, 0., 1.])?.sort(0, false)?;
    /// assert_eq!((values.to_vec::<f32>()?, positions.to_vec::<i64>()?), (vec![0., 1., 2.], vec![1, 2, 0]));
    /// # Ok::<(), gannet::Error>(())
    /// ```
    #[track_caller]
    pub fn sort(&self, axis: isize, descending: bool) -> Result<(Self, Self)> {
        let axis = axis::axis("sort", self.sizes(), axis)?;
        self.ordered(ArgSort { name: "sort", axis, count: self.lengths()[axis], descending })
    }

    /// The first `k` of a descending [`Self::sort`], found without sorting the rest.
    #[track_caller]
    pub fn topk(&self, axis: isize, k: usize) -> Result<(Self, Self)> {
        let shape = self.sizes();
        let axis = axis::axis("topk", self.sizes(), axis)?;
        ensure!(k <= shape[axis], Index, "topk", "axis {axis} of {shape:?} has fewer than {k} elements");
        self.ordered(ArgSort { name: "topk", axis, count: k.into(), descending: true })
    }

    #[track_caller]
    fn ordered(&self, op: ArgSort) -> Result<(Self, Self)> {
        self.expect_real(op.name)?;
        let keys = blame!(op.name, self.detach().cast(kernels::map::compute_type([self.dtype()])));
        let positions = apply(op, &[&keys])?;
        Ok((self.gathered(op.name, op.axis, &positions)?, positions))
    }
}
