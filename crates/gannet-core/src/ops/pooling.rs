//! Pooling of images.

use std::sync::Arc;

use gannet_base::length::any_open;
use gannet_base::{Length, Lengths};
#[cfg(feature = "any-gpu")]
use gannet_gpu as gpu;
use gannet_kernels::window::{self, Sampling, Slide};
use gannet_kernels::{self as kernels, ArrayMut, ArrayRef, Layout};
use smallvec::smallvec;

use super::image::{channels_last, check_option, on_all_images, resized, shape_of_images, size_of_image};
use crate::apply::apply;
use crate::autograd::{Backward, Grads, Masking};
use crate::ir::Batch;
use crate::kernel::Kernel;
use crate::op::{Op, Outputs, Slot, Spec, Specs};
use crate::{Dtype, Result, Tensor};

/// How a pooling window moves along `N` axes: down and across an image, or through a volume.
///
/// Each value is at most 2³¹ - 1.
///
/// ```
/// use gannet::{PoolOptions, Tensor};
///
/// let image = Tensor::from_slice(&[1, 2, 4], &[1.0f32, 5.0, 2.0, 0.0, 3.0, 4.0, 8.0, 6.0])?;
/// assert_eq!(image.max_pool2d(PoolOptions::new([2, 2]))?.to_vec::<f32>()?, [5.0, 8.0]);
/// assert_eq!(image.avg_pool2d(PoolOptions::new([2, 2]).stride([1, 1]))?.to_vec::<f32>()?, [3.25, 4.75, 4.0]);
/// # Ok::<(), gannet::Error>(())
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct PoolOptions<const N: usize = 2> {
    /// The size of the window.
    pub kernel: [usize; N],
    /// The distance between windows. It is the window's size by default.
    pub stride: [usize; N],
    /// How far windows reach beyond each side of the image: at most half their size. It is 0 by default.
    pub padding: [usize; N],
    /// Whether a last window that overhangs the padding is kept, if it starts inside the image. By default it is not.
    pub ceil_mode: bool,
    /// Whether an average counts the padding as zeros, as it does by default.
    pub count_include_pad: bool,
}

impl<const N: usize> PoolOptions<N> {
    /// Windows of this size, side by side.
    pub fn new(kernel: [usize; N]) -> Self {
        Self { kernel, stride: kernel, padding: [0; N], ceil_mode: false, count_include_pad: true }
    }

    /// Sets the [`stride`](Self#structfield.stride).
    #[must_use]
    pub fn stride(self, stride: [usize; N]) -> Self {
        Self { stride, ..self }
    }

    /// Sets the [`padding`](Self#structfield.padding).
    #[must_use]
    pub fn padding(self, padding: [usize; N]) -> Self {
        Self { padding, ..self }
    }

    /// Sets [`ceil_mode`](Self#structfield.ceil_mode).
    #[must_use]
    pub fn ceil_mode(self, ceil_mode: bool) -> Self {
        Self { ceil_mode, ..self }
    }

    /// Sets [`count_include_pad`](Self#structfield.count_include_pad).
    #[must_use]
    pub fn count_include_pad(self, count_include_pad: bool) -> Self {
        Self { count_include_pad, ..self }
    }
}

impl PoolOptions {
    /// The windows over `x`, and how many there are down and across.
    fn slides(&self, op: &'static str, x: &Tensor) -> Result<([Slide; 2], [Length; 2])> {
        x.image_size(op)?;
        let Self { kernel, stride, padding, .. } = *self;
        let lengths = size_of_image(&x.lengths());
        let shape = x.sizes();
        check_option(op, x, "kernel", &kernel, 1)?;
        check_option(op, x, "stride", &stride, 1)?;
        let slides = [0, 1].map(|axis| Slide { size: kernel[axis], stride: stride[axis], padding: padding[axis] });
        let is_thin = slides.iter().all(|slide| slide.padding <= slide.size / 2);
        ensure!(is_thin, Domain, op, "{shape:?}: padding {padding:?} is more than half of kernel {kernel:?}");
        let counts = [0, 1].map(|axis| {
            let Slide { size, stride, padding } = slides[axis];
            let len = lengths[axis];
            let room = len + 2 * padding - size;
            if self.ceil_mode {
                ((room + (stride - 1)) / stride + 1).min((len + padding).div_ceil(stride))
            } else {
                room / stride + 1
            }
        });
        ensure!(
            counts.iter().all(|count| count.example() > 0),
            Shape,
            op,
            "kernel {kernel:?} is larger than {shape:?} with padding {padding:?}"
        );
        Ok((slides, counts))
    }
}

/// What a [`MaxPool`] does.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PoolRole {
    /// The largest value of each window, and its position as a second output.
    Choose,
    /// From pooled values and positions, the images that hold those values there and zero elsewhere.
    Unpool,
    /// From images and positions, the values there.
    Pick,
}

/// Max pooling of `F32` or `F64` tensors of rank 4, or one of its derivatives.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct MaxPool {
    /// What is computed.
    pub role: PoolRole,
    /// The windows down and across.
    pub slides: [Slide; 2],
    /// The last two lengths of the output.
    pub size: [Length; 2],
}

impl Op for MaxPool {
    fn name(&self) -> &'static str {
        "max_pool2d"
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

    fn saves(&self, slot: Slot, _: &[bool]) -> bool {
        matches!(slot, Slot::Input(1) | Slot::Output(1))
    }

    fn masking(&self) -> Masking {
        Masking::Selects
    }

    fn backward(&self, cx: &Backward) -> Result<Grads> {
        let positions = if self.role == PoolRole::Choose { cx.output(1)? } else { cx.input(1)? };
        let role = if self.role == PoolRole::Unpool { PoolRole::Pick } else { PoolRole::Unpool };
        cx.each(|_| {
            apply(Self { role, size: size_of_image(&cx.spec(0).lengths()), ..*self }, &[&cx.grad()?, &positions])
        })
    }
}

// SAFETY: it promises nothing but to write its own outputs alone.
unsafe impl Kernel for MaxPool {
    fn relayout(&self, _: usize, input: &Layout) -> Option<Layout> {
        channels_last(input)
    }

    fn infer(&self, inputs: &[&Spec]) -> Result<Specs> {
        let values = resized(self.name(), inputs[0], self.size)?;
        if self.role != PoolRole::Choose {
            return values.alone();
        }
        let dtype = window::position_dtype(self.slides, size_of_image(inputs[0].shape()));
        Ok(smallvec![values, Spec { dtype, ..values }])
    }

    fn run(&self, inputs: &[ArrayRef], outputs: &mut [ArrayMut]) -> kernels::Result {
        match (self.role, outputs) {
            (_, [pooled, positions]) => {
                window::max_pool(inputs[0], pooled.reborrow(), positions.reborrow(), self.slides)
            }
            (PoolRole::Unpool, out) => window::unpool(inputs[0], inputs[1], out[0].reborrow(), self.slides),
            (_, out) => window::pick(inputs[0], inputs[1], out[0].reborrow(), self.slides),
        }
    }

    #[cfg(feature = "any-gpu")]
    fn run_on_gpu(&self, script: &mut gpu::Script, inputs: &[gpu::Array], outputs: &[gpu::Array]) -> gpu::Result {
        use gpu::ops::window;
        match self.role {
            PoolRole::Choose => window::max_pool(script, inputs[0], [outputs[0], outputs[1]], self.slides),
            PoolRole::Unpool => window::unpool(script, [inputs[0], inputs[1]], outputs[0], self.slides),
            PoolRole::Pick => window::pick(script, [inputs[0], inputs[1]], outputs[0], self.slides),
        }
    }
}

impl Tensor {
    /// The largest value in each window of `[batch, channels, height, width]`, whose batch axis may be left out.
    /// A NaN is the largest of all. The gradient goes to the first of equal values.
    #[track_caller]
    pub fn max_pool2d(&self, options: PoolOptions) -> Result<Self> {
        let name = "max_pool2d";
        let (slides, size) = options.slides(name, self)?;
        let mut x = blame!(name, self.as_images(2));
        // The CPU's kernel counts a window's cells in the dtype of the values.
        let cells = window::window_cells(slides, size_of_image(self.sizes()));
        if x.device().is_cpu() && cells > 1 << f32::MANTISSA_DIGITS {
            x = blame!(name, x.cast(Dtype::F64));
        }
        Ok(blame!(name, apply(MaxPool { role: PoolRole::Choose, slides, size }, &[&x])?.like_images(self, 2)))
    }

    /// The mean of each window of `[batch, channels, height, width]`, whose batch axis may be left out.
    /// Cells beyond the padding never count.
    #[track_caller]
    pub fn avg_pool2d(&self, options: PoolOptions) -> Result<Self> {
        let (slides, size) = options.slides("avg_pool2d", self)?;
        let samplings = slides.map(|slide| Sampling::Mean { slide, counts_padding: options.count_include_pad });
        self.resampled("avg_pool2d", samplings, size)
    }

    /// Images of `size`, each pixel of which is the mean of those of `[batch, channels, height, width]` that it
    /// overlaps. The batch axis may be left out.
    #[track_caller]
    pub fn adaptive_avg_pool2d(&self, size: [usize; 2]) -> Result<Self> {
        let op = "adaptive_avg_pool2d";
        self.image_size(op)?;
        // Whole planes are summed where they lie, and need no copy with the channels last.
        if size == [1, 1] && self.is_contiguous() {
            return Ok(blame!(op, self.mean(Some(&[-2, -1]), true)));
        }
        self.resampled(op, [Sampling::Area; 2], size.map(Length::from))
    }

    /// The height and width, or `op`'s error unless these are images with pixels.
    pub(super) fn image_size(&self, op: &'static str) -> Result<[usize; 2]> {
        self.expect_images(op, 2)?;
        let size = size_of_image(self.sizes());
        ensure!(!size.contains(&0), Shape, op, "the images of {:?} have no pixels", self.sizes());
        Ok(size)
    }
}
