//! Where the values of a running program lie.

use gannet_base::program::{Link, Work};

use crate::Dtype;

/// The most bytes of a value that chains work on at a time.
pub(super) const PIECE_BYTES: usize = 1024;

/// Where a value's current block lies.
#[derive(Clone, Copy)]
pub(super) struct Place<T> {
    first: *mut T,
    /// A mask for a piece's start: all ones, 0 if each piece takes the place of the last, or 1 if they are all alike.
    moves: usize,
}

impl<T> Place<T> {
    pub(super) fn block(first: *mut T) -> Self {
        Self { first, moves: usize::MAX }
    }

    /// Only chains on floats take these.
    pub(super) fn piece(first: *mut T) -> Self {
        Self { first, moves: 0 }
    }

    /// A register that is filled with one number.
    pub(super) fn uniform(first: *mut T) -> Self {
        Self { first, moves: 1 }
    }

    #[inline(always)]
    pub(super) fn is_uniform(&self) -> bool {
        self.moves == 1
    }

    /// The piece that begins with element `start` of the block.
    #[inline(always)]
    pub(super) fn at(&self, start: usize) -> *mut T {
        self.first.wrapping_add(start & self.moves)
    }
}

/// Memory that will be used soon: where that begins, and the bytes in an element.
pub(super) type Upcoming = (*const u8, usize);

/// A value, and the block of an array that it is converted from or to.
pub(super) type Conversion = (usize, *mut u8, Dtype);

/// Neighbouring chains on a block.
pub(super) struct Chains<'a, T> {
    /// Each with the value that it computes.
    pub list: &'a [(Work, usize)],
    pub places: &'a [Place<T>],
    pub upcoming: &'a [Upcoming],
    /// What is converted before the chains and after them, piece by piece. Only chains on floats have these.
    pub loads: &'a [Conversion],
    pub stores: &'a [Conversion],
}

impl<T> Chains<'_, T> {
    /// # Safety
    /// The value is one of the program's.
    #[inline(always)]
    pub(super) unsafe fn place(&self, value: usize) -> &Place<T> {
        // SAFETY: each value has a place.
        unsafe { self.places.get_unchecked(value) }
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
