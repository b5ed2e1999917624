//! What the ops on images share: their order in memory, and the ranks that they take.

use std::sync::Arc;

use gannet_base::{Length, Lengths};
use gannet_kernels::Layout;
use gannet_kernels::conv::MAX_STEP;
use gannet_kernels::image::{CHANNELS_LAST, is_channels_last};

use crate::apply::apply_shared;
use crate::autograd::refs;
use crate::ir::Batch;
use crate::op::{Op, Outputs, Spec};
use crate::{Dtype, Result, Tensor};

/// The [`relayout`](crate::kernel::Kernel::relayout) of a batch of images.
pub(super) fn channels_last(input: &Layout) -> Option<Layout> {
    if is_channels_last(input) { None } else { Layout::ordered(input.shape(), &CHANNELS_LAST) }
}

/// A spec of rank 4 whose axes lie in memory in `order`, or `op`'s error if it is too large.
pub(super) fn ordered(op: &'static str, shape: [usize; 4], order: [usize; 4], dtype: Dtype) -> Result<Spec> {
    Spec::packed(op, &shape, dtype)?;
    Ok(Spec::new(dtype, Layout::ordered(&shape, &order).expect("the shape is valid")))
}

/// Channels-last images of `size`, as many and as deep as `like`.
pub(super) fn resized(op: &'static str, like: &Spec, size: [Length; 2]) -> Result<Spec> {
    let [height, width] = size.map(Length::example);
    ordered(op, [like.shape()[0], like.shape()[1], height, width], CHANNELS_LAST, like.dtype)
}

/// The last two lengths.
pub(super) fn size_of_image<L: Copy>(shape: &[L]) -> [L; 2] {
    [shape[shape.len() - 2], shape[shape.len() - 1]]
}

/// The shape of images of `size`, as many and as deep as those of `like`.
pub(super) fn shape_of_images(like: &[Length], size: [Length; 2]) -> Lengths {
    Lengths::from_slice(&[like[0], like[1], size[0], size[1]])
}

/// Applies `op`, which treats each image alone, once to the images of all examples. They are its first `images` inputs.
pub(super) fn on_all_images(op: Arc<dyn Op>, batch: &Batch, images: usize) -> Result<Outputs> {
    let count = batch.example_shape(0)[0];
    let regrouped = |x: &Tensor, leading: &[Length]| x.reshaped(&[leading, &x.lengths()[x.rank() - 3..]].concat());
    let mut inputs: Vec<_> = batch.inputs.iter().copied().cloned().collect();
    for (index, input) in inputs.iter_mut().enumerate().take(images) {
        *input = regrouped(&batch.repeated(index)?, &[batch.size * count])?;
    }
    apply_shared(op, &refs(&inputs))?.iter().map(|output| regrouped(output, &[batch.size, count])).collect()
}

/// Fails as `op` unless each of an option's `values` is from `least` to [`MAX_STEP`].
pub(super) fn check_option(op: &'static str, x: &Tensor, name: &str, values: &[usize], least: usize) -> Result<()> {
    let is_valid = values.iter().all(|value| (least..=MAX_STEP).contains(value));
    ensure!(is_valid, Domain, op, "{:?}: {name} {values:?} must be from {least} to {MAX_STEP}", x.sizes());
    Ok(())
}

impl Tensor {
    /// Fails as `op` unless these are floats with an optional batch axis, channels, and `axes` further axes.
    pub(super) fn expect_images(&self, op: &'static str, axes: usize) -> Result<()> {
        self.expect_float(op)?;
        let shape = self.sizes();
        let sizes = ["length", "height, width", "depth, height, width"][axes - 1];
        let fits = (axes + 1..=axes + 2).contains(&shape.len());
        ensure!(fits, Shape, op, "{shape:?} is neither [batch, channels, {sizes}] nor [channels, {sizes}]");
        Ok(())
    }

    /// What [`Self::expect_images`] accepts, as the kernels take it: with rank 4, and halves widened.
    #[track_caller]
    pub(super) fn as_images(&self, axes: usize) -> Result<Self> {
        let mut shape = self.lengths();
        if axes == 1 {
            shape.insert(shape.len() - 1, Length::ONE);
        }
        if shape.len() == 3 {
            shape.insert(0, Length::ONE);
        }
        self.widened()?.reshaped(&shape)
    }

    /// The same values with the axes in `order` in memory, copied if they are not.
    #[track_caller]
    pub(super) fn in_memory_order(&self, order: [usize; 4]) -> Result<Self> {
        self.permuted(&order)?.to_contiguous()?.permuted(&Layout::inverse_order(&order))
    }

    /// Gives a kernel's result the rank and dtype of the `original` of [`Self::as_images`].
    #[track_caller]
    pub(super) fn like_images(&self, original: &Self, axes: usize) -> Result<Self> {
        let mut shape = self.lengths();
        if axes == 1 {
            shape.remove(2);
        }
        self.reshaped(&shape[shape.len() - original.rank()..])?.cast(original.dtype())
    }
}
