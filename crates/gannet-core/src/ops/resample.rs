//! Resizing and averaging of images: linear maps that treat the two axes apart.

use std::sync::Arc;

use gannet_base::length::{any_open, fixed};
use gannet_base::{Length, Lengths};
#[cfg(feature = "any-gpu")]
use gannet_gpu as gpu;
use gannet_kernels::window::{self, Filter, Sampling};
use gannet_kernels::{self as kernels, ArrayMut, ArrayRef, Layout};

use super::image::{channels_last, on_all_images, resized, shape_of_images, size_of_image};
use crate::apply::apply;
use crate::autograd::{Backward, Grads};
use crate::ir::{Batch, fixed_length};
use crate::kernel::Kernel;
use crate::op::{Op, Outputs, Slot, Spec, Specs};
use crate::storage::{allocate, array_mut};
use crate::{Dim, Dtype, Result, Tensor};

/// How [`Tensor::interpolate`] finds values between pixels.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Interpolation {
    /// Output `i` of `m` along an axis is input `i * n / m` of `n`, rounded down.
    Nearest,
    /// The weighted mean of the nearest two inputs along each axis.
    Bilinear,
    /// The cubic through the nearest four inputs along each axis.
    Bicubic,
    /// Bilinear, but shrinking takes in all the inputs that an output covers. It is PyTorch's `antialias`, and Pillow's
    /// filter.
    BilinearAntialiased,
    /// The same for Pillow's cubic.
    BicubicAntialiased,
}

/// Averaging or resizing of `F32` or `F64` tensors of rank 4, or the transpose of that.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Resample {
    /// The method that the user called.
    pub name: &'static str,
    /// The maps down and across.
    pub samplings: [Sampling; 2],
    /// Whether this is the transpose of sampling from the output's size to the input's.
    pub transposed: bool,
    /// The last two lengths of the output.
    pub size: [Length; 2],
}

impl Resample {
    /// The map along one axis of `x`, as a weighted sum of lookups.
    fn filtered(&self, filter: Filter, x: &Tensor, axis: usize) -> Result<Tensor> {
        let mut lengths = [x.lengths()[axis], self.size[axis - 2]].map(fixed_length);
        if self.transposed {
            lengths.reverse();
        }
        let table =
            |dtype| allocate(self.name, &Spec::packed(self.name, &[lengths[1], filter.most_taps(lengths)], dtype)?);
        let (mut cells, mut weights) = (table(Dtype::I64)?, table(Dtype::F64)?);
        let [outputs, taps] = cells.dims()?;
        let all_cells = array_mut(self.name, &mut cells)?.into_slice::<i64>().chunks_exact_mut(taps);
        let all_weights = array_mut(self.name, &mut weights)?.into_slice::<f64>().chunks_exact_mut(taps);
        for (index, (cells, weights)) in all_cells.zip(all_weights).enumerate() {
            let mut own = Vec::with_capacity(taps);
            let span = filter.taps(index, lengths, &mut own);
            own.resize(taps, 0.0);
            weights.copy_from_slice(&own);
            cells.iter_mut().zip(span.start..).for_each(|(slot, cell)| *slot = cell.min(span.end - 1) as i64);
        }
        let cells = cells.to(x.device())?;
        let weights = weights.cast(x.dtype())?.to(x.device())?;
        let lines = x.swap_axes(axis as isize, 3)?;
        if !self.transposed {
            return lines.index_select(3, &cells)?.mul(&weights)?.sum(Some(&[4]), false)?.swap_axes(axis as isize, 3);
        }
        let with_last = |len: usize| [&lines.lengths()[..3], &fixed(&[len])].concat();
        let terms = lines.unsqueeze(4)?.mul(&weights)?.reshaped(&with_last(outputs * taps))?;
        x.new_splat(&with_last(lengths[0]), 0.0)?.index_add(3, &cells.flatten()?, &terms)?.swap_axes(axis as isize, 3)
    }
}

impl Op for Resample {
    fn name(&self) -> &'static str {
        self.name
    }

    fn kernel(&self) -> Option<&dyn Kernel> {
        Some(self)
    }

    fn shape(&self, _: usize, inputs: &[Lengths]) -> Option<Lengths> {
        Some(shape_of_images(&inputs[0], self.size))
    }

    fn is_always_recorded(&self) -> bool {
        any_open(&self.size)
    }

    fn batch(&self, batch: &Batch) -> Option<Result<Outputs>> {
        Some(on_all_images(Arc::new(*self), batch, batch.inputs.len()))
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Option<Result<Vec<Tensor>>> {
        let [Sampling::Filtered(down), Sampling::Filtered(across)] = self.samplings else { return None };
        Some(self.filtered(down, inputs[0], 2).and_then(|rows| Ok(vec![self.filtered(across, &rows, 3)?])))
    }

    fn saves(&self, _: Slot, _: &[bool]) -> bool {
        false
    }

    fn backward(&self, cx: &Backward) -> Result<Grads> {
        let transpose = Self { transposed: !self.transposed, size: size_of_image(&cx.spec(0).lengths()), ..*self };
        cx.each(|_| apply(transpose, &[&cx.grad()?]))
    }
}

// SAFETY: it promises nothing but to write its own outputs alone.
unsafe impl Kernel for Resample {
    fn relayout(&self, _: usize, input: &Layout) -> Option<Layout> {
        channels_last(input)
    }

    fn infer(&self, inputs: &[&Spec]) -> Result<Specs> {
        resized(self.name, inputs[0], self.size)?.alone()
    }

    fn run(&self, inputs: &[ArrayRef], outputs: &mut [ArrayMut]) -> kernels::Result {
        window::resample(inputs[0], outputs[0].reborrow(), self.samplings, self.transposed)
    }

    #[cfg(feature = "any-gpu")]
    fn run_on_gpu(&self, script: &mut gpu::Script, inputs: &[gpu::Array], outputs: &[gpu::Array]) -> gpu::Result {
        gpu::ops::window::resample(script, inputs[0], outputs[0], self.samplings, self.transposed)
    }
}

impl Tensor {
    /// `[batch, channels, height, width]`, whose batch axis may be left out, resized to `size`. With `align_corners`,
    /// which only `Bilinear` and `Bicubic` take, the centres of the corner pixels stay in place, and not their edges.
    #[track_caller]
    pub fn interpolate(&self, size: [usize; 2], mode: Interpolation, align_corners: bool) -> Result<Self> {
        self.interpolate_dims(size.map(Dim::from), mode, align_corners)
    }

    /// [`Self::interpolate`] to a size that may be open.
    #[track_caller]
    pub fn interpolate_dims(&self, size: [Dim; 2], mode: Interpolation, align_corners: bool) -> Result<Self> {
        let op = "interpolate";
        let aligns = matches!(mode, Interpolation::Bilinear | Interpolation::Bicubic);
        ensure!(aligns || !align_corners, Domain, op, "{:?}: align_corners is for Bilinear and Bicubic", self.sizes());
        let sampling = match mode {
            Interpolation::Nearest => Sampling::Nearest,
            Interpolation::Bilinear => Sampling::Linear { align_corners },
            Interpolation::Bicubic => Sampling::Filtered(Filter::Cubic { align_corners }),
            Interpolation::BilinearAntialiased => Sampling::Filtered(Filter::WideLinear),
            Interpolation::BicubicAntialiased => Sampling::Filtered(Filter::WideCubic),
        };
        self.resampled(op, [sampling; 2], size.map(crate::dim::length_of))
    }

    #[track_caller]
    pub(super) fn resampled(&self, name: &'static str, samplings: [Sampling; 2], size: [Length; 2]) -> Result<Self> {
        self.image_size(name)?;
        ensure!(
            size.iter().all(|len| len.example() > 0),
            Shape,
            name,
            "{:?} cannot be resized to {size:?}, which has no pixels",
            self.sizes()
        );
        let x = blame!(name, self.as_images(2));
        Ok(blame!(name, apply(Resample { name, samplings, transposed: false, size }, &[&x])?.like_images(self, 2)))
    }
}
