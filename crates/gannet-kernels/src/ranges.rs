//! Cutting a length into pieces, and spacing rows in a cache.

use std::ops::Range;

use crate::pool::share;

/// Ranges of `step` that cover `start..end`; unlike `step_by`, it costs no division.
#[inline]
pub(crate) fn steps(mut start: usize, end: usize, step: usize) -> impl Iterator<Item = Range<usize>> {
    std::iter::from_fn(move || {
        let range = start..end.min(start + step);
        start = range.end;
        (!range.is_empty()).then_some(range)
    })
}

/// The size of the nearly equal pieces, each a multiple of `unit` and at most `most`, that cover `len`.
#[inline]
pub(crate) fn even_step(len: usize, most: usize, unit: usize) -> usize {
    if len <= most { len } else { len.div_ceil(len.div_ceil(most)).next_multiple_of(unit) }
}

/// The `index`-th of `parts` nearly equal pieces of `0..len` that start at multiples of `unit`.
#[inline]
pub(crate) fn share_units(len: usize, unit: usize, parts: usize, index: usize) -> Range<usize> {
    let units = share(len.div_ceil(unit), parts, index);
    units.start * unit..len.min(units.end * unit)
}

/// The distance between rows of `len` floats: an odd number of the widest vectors, so that they fall in different sets of
/// the cache.
#[inline]
pub(crate) fn spaced_stride(len: usize) -> usize {
    len.next_multiple_of(16) | 16
}
