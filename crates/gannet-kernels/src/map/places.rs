//! Where the values of a running program lie.

use gannet_base::program::{Link, Work};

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

/// Memory that the next block will use: where that begins, and the bytes in an element.
pub(super) type Upcoming = (*const u8, usize);

/// Neighbouring chains on the block that begins with element `start`.
pub(super) struct Chains<'a, T> {
    /// Each with the value that it computes.
    pub list: &'a [(Work, usize)],
    pub places: &'a [Place<T>],
    pub start: usize,
    pub upcoming: &'a [Upcoming],
}

impl<T> Chains<'_, T> {
    #[inline(always)]
    pub(super) fn block_of(&self, value: usize) -> *mut T {
        self.places[value].at(self.start)
    }

    /// Each one's first value, links and result.
    #[inline(always)]
    pub(super) fn iter(&self) -> impl Iterator<Item = (usize, &[Link], usize)> {
        self.list.iter().filter_map(|(work, value)| match work {
            Work::Chain(first, links) => Some((*first, &links[..], *value)),
            Work::Single(..) => None,
        })
    }
}
