//! Elements moved along an axis, with those that leave one end entering at the other.

use std::ops::Range;

use crate::pool::{self, Shared};
use crate::strided::{Plane, copy_plane};
use crate::{ArrayMut, ArrayRef};

/// In each run of `period` elements, element `i` is taken from place `(i + first) % period`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Rotation {
    /// The length of the axis, times the elements inside it.
    pub period: usize,
    /// Less than the period.
    pub first: usize,
}

impl Rotation {
    pub(crate) fn fits(self, len: usize) -> bool {
        self.first < self.period && len.is_multiple_of(self.period)
    }

    fn position(self, element: usize) -> (usize, usize) {
        let place = element % self.period;
        let taken =
            if place + self.first < self.period { place + self.first } else { place + self.first - self.period };
        (element - place + taken, self.period - place.max(taken))
    }

    /// The position of elements `start..start + len`, if they lie in a row.
    pub(crate) fn run_at(self, start: usize, len: usize) -> Option<usize> {
        let (position, in_a_row) = self.position(start);
        (len <= in_a_row).then_some(position)
    }

    /// Packs `elements` of `size` bytes into `run`.
    ///
    /// # Safety
    /// The rotation [fits](Self::fits) an array at `first` that holds them, and `run` has room for them elsewhere.
    pub(crate) unsafe fn gather(self, first: *const u8, size: usize, elements: Range<usize>, run: *mut u8) {
        let copy = |position: usize, element: usize, shape| {
            let plane = |base, at: usize| Plane::new(base, size, at as isize, [self.period as isize, 1]);
            // SAFETY: the caller's promise.
            unsafe { copy_plane(plane(first, position), plane(run, element - elements.start), size, shape) };
        };
        let mut at = elements.start;
        while at < elements.end {
            let (position, in_a_row) = self.position(at);
            let left = elements.end - at;
            if left >= self.period && at.is_multiple_of(self.period) {
                let rows = left / self.period;
                copy(position, at, [rows, in_a_row]);
                copy(at, at + in_a_row, [rows, self.first]);
                at += rows * self.period;
            } else {
                copy(position, at, [1, in_a_row.min(left)]);
                at += in_a_row.min(left);
            }
        }
    }
}

/// Writes `source` rotated to `out`. Both are contiguous, and of one length and dtype.
pub fn rotate(source: ArrayRef, rotation: Rotation, out: ArrayMut) {
    let size = source.dtype().size_of();
    let source = source.as_bytes();
    let out = out.into_bytes();
    assert!(source.len() == out.len() && rotation.fits(out.len() / size), "the rotation does not fit");
    let to = Shared::new(out.as_mut_ptr());
    // SAFETY: the arrays have been checked, and the ranges are disjoint.
    pool::for_ranges(source.len() / size, size.div_ceil(4), |range| unsafe {
        rotation.gather(source.as_ptr(), size, range.clone(), to.get().add(range.start * size));
    });
}
