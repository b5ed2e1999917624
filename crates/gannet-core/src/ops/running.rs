//! Running extremes. The values are gathered from where they were found, which gives their derivatives.

use gannet_base::Lengths;
use gannet_kernels::{self as kernels, ArrayMut, ArrayRef};

use super::count::positions;
use crate::apply::{apply, composite};
use crate::ir::{Batch, fixed_length};
use crate::kernel::Kernel;
use crate::op::{Op, Outputs, Spec, Specs};
use crate::{Dtype, Result, Tensor, axis};

/// For each element of an `F32`, `F64` or `I64` tensor, the position along an axis of the last extreme up to it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
struct RunningExtreme {
    axis: usize,
    largest: bool,
}

impl RunningExtreme {
    /// Each round doubles how far back an element has looked.
    fn by_doubling(&self, x: &Tensor) -> Result<Tensor> {
        let axis = self.axis as isize;
        let len = fixed_length(x.lengths()[self.axis]);
        let mut places =
            positions(self.name(), len.into(), x.device())?.along(self.axis, x.rank())?.broadcasted(&x.lengths())?;
        for reach in (0..usize::BITS).map(|round| 1 << round).take_while(|&reach| reach < len) {
            let earlier = Tensor::cat(&[&places.narrow(axis, 0, reach)?, &places.narrow(axis, 0, len - reach)?], axis)?;
            let (new, old) = (x.gather(axis, &places)?, x.gather(axis, &earlier)?);
            let wins = if self.largest { new.ge(&old)? } else { new.le(&old)? };
            places = wins.or(&new.is_nan()?)?.where_cond(&places, &earlier)?;
        }
        places.to_contiguous()
    }
}

impl Op for RunningExtreme {
    fn name(&self) -> &'static str {
        if self.largest { "cummax" } else { "cummin" }
    }

    fn kernel(&self) -> Option<&dyn Kernel> {
        Some(self)
    }

    fn shape(&self, _: usize, inputs: &[Lengths]) -> Option<Lengths> {
        Some(inputs[0].clone())
    }

    fn batch(&self, batch: &Batch) -> Option<Result<Outputs>> {
        Some(batch.on_inputs(Self { axis: self.axis + 1, ..*self }))
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Option<Result<Vec<Tensor>>> {
        Some(self.by_doubling(inputs[0]).map(|places| vec![places]))
    }
}

// SAFETY: it promises nothing but to write its own outputs alone.
unsafe impl Kernel for RunningExtreme {
    fn infer(&self, inputs: &[&Spec]) -> Result<Specs> {
        Spec::packed(self.name(), inputs[0].shape(), Dtype::I64)?.alone()
    }

    fn run(&self, inputs: &[ArrayRef], outputs: &mut [ArrayMut]) -> kernels::Result {
        kernels::index::running_extreme(self.largest, inputs[0], self.axis, outputs[0].reborrow())
    }
}

impl Tensor {
    /// The running maximum along `axis`, which is NaN from the first NaN on. The last of equals gets the gradient.
    #[track_caller]
    pub fn cummax(&self, axis: isize) -> Result<Self> {
        self.running_extreme("cummax", axis, true)
    }

    /// [`Self::cummax`] for the minimum.
    #[track_caller]
    pub fn cummin(&self, axis: isize) -> Result<Self> {
        self.running_extreme("cummin", axis, false)
    }

    #[track_caller]
    fn running_extreme(&self, op: &'static str, axis: isize, largest: bool) -> Result<Self> {
        let axis = axis::axis(op, self.sizes(), axis)?;
        composite(op, || {
            let keys = self.detach().cast(kernels::map::compute_type([self.dtype()]))?;
            self.gathered(op, axis, &apply(RunningExtreme { axis, largest }, &[&keys])?)
        })
    }
}
