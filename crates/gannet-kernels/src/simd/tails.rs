//! Walking a run of elements by vectors, of which the last may be partial.

use super::Vector;

/// A vector of the first `left` elements at `source`, or of as many as it holds.
///
/// # Safety
/// Those elements are readable.
#[inline(always)]
pub(crate) unsafe fn load_some<V: Vector>(source: *const V::Elem, left: usize) -> V {
    // SAFETY: the caller's promise. With mask registers a partial access costs no more than a branch.
    unsafe {
        if size_of::<V>() < 64 && left >= V::LANES {
            V::load(source)
        } else {
            V::load_partial(source, left.min(V::LANES))
        }
    }
}

/// Stores the first `left` lanes of `value`, or all.
///
/// # Safety
/// Those elements are writable.
#[inline(always)]
pub(crate) unsafe fn store_some<V: Vector>(value: V, destination: *mut V::Elem, left: usize) {
    // SAFETY: the caller's promise.
    unsafe {
        if size_of::<V>() < 64 && left >= V::LANES {
            value.store(destination)
        } else {
            value.store_partial(destination, left.min(V::LANES))
        }
    }
}

/// The start of each vector of `V` in `len` elements, with the number of elements from there on.
#[inline(always)]
pub(crate) fn vectors<V: Vector>(len: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..len.div_ceil(V::LANES)).map(move |index| (index * V::LANES, len - index * V::LANES))
}
