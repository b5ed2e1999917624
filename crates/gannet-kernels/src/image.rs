//! Batches of images whose channels lie next to each other: what convolution and pooling read and write.

use std::ops::Range;

use bytemuck::Pod;

use crate::pool::Shared;
use crate::{ArrayRef, Layout};

/// The order in memory, outermost first, of the axes of a `[batch, channels, height, width]` array.
pub const CHANNELS_LAST: [usize; 4] = [0, 2, 3, 1];

/// Whether a `[batch, channels, height, width]` layout lies in [`CHANNELS_LAST`] order without gaps.
#[inline]
pub fn is_channels_last(layout: &Layout) -> bool {
    layout.permute(&CHANNELS_LAST).is_contiguous()
}

/// The lengths of an array of rank 4.
#[inline]
pub(crate) fn lengths(array: ArrayRef) -> [usize; 4] {
    array.shape().try_into().expect("the array has four axes")
}

/// Pixels whose channels are contiguous. Strides count elements.
#[derive(Clone, Copy)]
pub(crate) struct Images<T> {
    pub first: Shared<T>,
    pub image_stride: usize,
    pub row_stride: usize,
    pub pixel_stride: usize,
}

impl<T: Pod> Images<T> {
    /// Panics unless `array` is channels-last. It may be written only if it is the view of an `ArrayMut`.
    pub(crate) fn of(array: ArrayRef) -> Self {
        assert!(is_channels_last(array.layout()), "{:?} is not channels-last", array.layout());
        let [_, channels, height, width] = lengths(array);
        let first = Shared::new(array.first());
        let row_stride = width * channels;
        Self { first, image_stride: height * row_stride, row_stride, pixel_stride: channels }
    }

    /// The address of a pixel's first channel. The pixel need not exist.
    #[inline(always)]
    pub(crate) fn at(&self, image: usize, y: usize, x: usize) -> *mut T {
        let row =
            self.first.get().wrapping_add(image * self.image_stride).wrapping_add(y.wrapping_mul(self.row_stride));
        row.wrapping_add(x.wrapping_mul(self.pixel_stride))
    }
}

/// Neighbouring cells in one row of a batch of grids.
pub(crate) struct Line {
    pub image: usize,
    pub y: usize,
    pub xs: Range<usize>,
    /// How many cells the lines before this one hold.
    pub before: usize,
}

/// The lines that make up `cells`, which are counted in row-major order through grids of `height` by `width`.
#[inline(always)]
pub(crate) fn lines([height, width]: [usize; 2], cells: Range<usize>) -> impl Iterator<Item = Line> + Clone {
    let row = cells.start / width;
    let mut x = cells.start % width;
    let mut before = 0;
    let mut image = row / height;
    let mut y = row % height;
    let len = cells.len();
    std::iter::from_fn(move || {
        let line = Line { image, y, xs: x..width.min(x + len - before), before };
        (x, before) = (0, before + line.xs.len());
        (image, y) = if y + 1 == height { (image + 1, 0) } else { (image, y + 1) };
        (!line.xs.is_empty()).then_some(line)
    })
}
