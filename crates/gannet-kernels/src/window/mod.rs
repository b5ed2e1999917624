//! Pooling and resizing of `[batch, channels, height, width]` images of `F32` or `F64` that lie
//! [channels-last](crate::image) in memory.

mod filter;
mod max;
mod resample;

use std::ops::Range;

pub use filter::Filter;
pub use max::{max_pool, pick, position_dtype, unpool, window_cells};
pub use resample::{Sampling, resample};

/// How a window moves along one axis. Every window must meet the image.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Slide {
    /// The length of the window.
    pub size: usize,
    /// From one window to the next; at least 1.
    pub stride: usize,
    /// How far before the image the first window starts.
    pub padding: usize,
}

impl Slide {
    /// The cells of window `index` that lie in an axis of `len`.
    #[inline(always)]
    fn cells(&self, index: usize, len: usize) -> Range<usize> {
        let start = index * self.stride;
        start.saturating_sub(self.padding)..(start + self.size - self.padding).min(len)
    }

    /// Those of `count` windows that hold `cell`.
    #[inline(always)]
    fn windows(&self, cell: usize, count: usize) -> Range<usize> {
        let padded = cell + self.padding;
        (padded + 1).saturating_sub(self.size).div_ceil(self.stride)..(padded / self.stride + 1).min(count)
    }

    /// Panics unless each of `count` windows meets an axis of `len`.
    fn check(&self, len: usize, count: usize) {
        let meets = |index: usize| index.checked_mul(self.stride).is_some() && !self.cells(index, len).is_empty();
        let is_sane = self.stride > 0 && self.padding < self.size && self.size <= isize::MAX as usize;
        assert!(is_sane && meets(0) && meets(count.saturating_sub(1)), "{count} of {self:?} do not fit {len}");
    }
}

#[cfg(test)]
mod tests;
