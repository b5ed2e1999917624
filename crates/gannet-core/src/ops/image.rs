//! What the ops on images share: their order in memory, and the ranks that they take.

use gannet_kernels::conv::MAX_STEP;
use gannet_kernels::image::{CHANNELS_LAST, is_channels_last};
use gannet_kernels::{Dims, Layout};

use crate::op::Spec;
use crate::{Dtype, Result, Tensor};

/// The [`Op::relayout`](crate::op::Op::relayout) of a batch of images.
pub(super) fn channels_last(input: &Layout) -> Option<Layout> {
    if is_channels_last(input) { None } else { Layout::ordered(input.shape(), &CHANNELS_LAST) }
}

/// A spec of rank 4 whose axes lie in memory in `order`, or `op`'s error if it is too large.
pub(super) fn ordered(op: &'static str, shape: [usize; 4], order: [usize; 4], dtype: Dtype) -> Result<Spec> {
    Spec::packed(op, &shape, dtype)?;
    Ok(Spec::new(dtype, Layout::ordered(&shape, &order).expect("the shape is valid")))
}

/// Channels-last images of `size`, as many and as deep as `like`.
pub(super) fn resized(op: &'static str, like: &Spec, [height, width]: [usize; 2]) -> Result<Spec> {
    ordered(op, [like.shape()[0], like.shape()[1], height, width], CHANNELS_LAST, like.dtype)
}

/// The last two lengths.
pub(super) fn size_of_image(shape: &[usize]) -> [usize; 2] {
    [shape[shape.len() - 2], shape[shape.len() - 1]]
}

/// Fails as `op` unless each of an option's `values` is from `least` to [`MAX_STEP`].
pub(super) fn check_option(op: &'static str, x: &Tensor, name: &str, values: &[usize], least: usize) -> Result<()> {
    let is_valid = values.iter().all(|value| (least..=MAX_STEP).contains(value));
    ensure!(is_valid, Domain, op, "{:?}: {name} {values:?} must be from {least} to {MAX_STEP}", x.shape());
    Ok(())
}

impl Tensor {
    /// Fails as `op` unless these are floats with an optional batch axis, channels, and `axes` further axes.
    pub(super) fn expect_images(&self, op: &'static str, axes: usize) -> Result<()> {
        self.expect_float(op)?;
        let (shape, sizes) = (self.shape(), if axes == 1 { "length" } else { "height, width" });
        let fits = (axes + 1..=axes + 2).contains(&shape.len());
        ensure!(fits, Shape, op, "{shape:?} is neither [batch, channels, {sizes}] nor [channels, {sizes}]");
        Ok(())
    }

    /// What [`Self::expect_images`] accepts, as the kernels take it: with rank 4, and halves widened.
    #[track_caller]
    pub(super) fn as_images(&self, axes: usize) -> Result<Self> {
        let mut shape = Dims::from_slice(self.shape());
        if axes == 1 {
            shape.insert(shape.len() - 1, 1);
        }
        if shape.len() == 3 {
            shape.insert(0, 1);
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
        let mut shape = Dims::from_slice(self.shape());
        if axes == 1 {
            shape.remove(2);
        }
        self.reshaped(&shape[shape.len() - original.rank()..])?.cast(original.dtype())
    }
}
