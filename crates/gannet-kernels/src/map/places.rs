//! Where the values of a running program lie.

use gannet_base::program::Link;

/// Where a value's current block lies.
#[derive(Clone, Copy)]
pub(super) struct Place<T> {
    first: *mut T,
    /// All ones if the block moves along an array, else 0. Moving on to the next block then writes nothing.
    moves: usize,
}

impl<T> Place<T> {
    pub(super) fn array(first: *mut T) -> Self {
        Self { first, moves: usize::MAX }
    }

    pub(super) fn block(first: *mut T) -> Self {
        Self { first, moves: 0 }
    }

    pub(super) fn is_array(&self) -> bool {
        self.moves != 0
    }

    /// The block that begins with element `start` of the job.
    #[inline(always)]
    pub(super) fn at(&self, start: usize) -> *mut T {
        self.first.wrapping_add(start & self.moves)
    }
}

/// A chain of links on the block that begins with element `start`.
pub(super) struct Chain<'a, T> {
    pub first: usize,
    pub links: &'a [Link],
    pub places: &'a [Place<T>],
    pub start: usize,
}

impl<T> Chain<'_, T> {
    #[inline(always)]
    pub(super) fn block_of(&self, value: usize) -> *const T {
        self.places[value].at(self.start)
    }
}
