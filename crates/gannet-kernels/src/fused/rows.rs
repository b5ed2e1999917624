//! Walking rows a vector at a time, through pointers, so that an output may be an input.

use std::marker::PhantomData;
use std::ops::Range;

use crate::pool::Shared;
use crate::simd::{Float, Vector, prefetch_vector};
use crate::{ArrayMut, ArrayRef};

/// The most rows that go through one pass before the next, which hides the wait for their sums across lanes.
pub(super) const GROUP: usize = 16;
/// Rows that share one loop, and so its overhead and whatever is read per column.
pub(super) const QUAD: usize = 4;
/// What a group's rows may take of the first-level cache, per array, unless they are a single quad.
const GROUP_BYTES: usize = 8 << 10;
/// The next group is fetched ahead, as `softmax` and `layer_norm` gain from, only if it is no larger than this.
const AHEAD_BYTES: usize = 128 << 10;
/// Elements that are summed in their own type before the sum moves on to `f64`.
pub(super) const SUM_BLOCK: usize = 2048;

/// One number for each row of a group.
pub(super) type PerRow<T> = [T; GROUP];

/// Cuts `rows` into groups.
#[inline(always)]
pub(super) fn groups<T>(rows: Range<usize>, width: usize) -> impl Iterator<Item = Range<usize>> {
    let fits = |rows: usize| width * size_of::<T>() <= GROUP_BYTES / rows;
    let size = [GROUP, GROUP / 2].into_iter().find(|&rows| fits(rows)).unwrap_or(QUAD);
    let Range { mut start, end } = rows;
    std::iter::from_fn(move || {
        let group = start..end.min(start + size);
        start = group.end;
        (!group.is_empty()).then_some(group)
    })
}

/// Up to [`QUAD`] neighbouring rows of a group. The last stands in for any that are missing, so a pass that only
/// reads need not count them.
#[derive(Clone, Copy)]
pub(super) struct Quad {
    first: usize,
    /// The first row's place in its group.
    at: usize,
    /// The rows from the first to the end of the group.
    pub len: usize,
}

/// Cuts a group into quads.
#[inline(always)]
pub(super) fn quads(group: &Range<usize>) -> impl Iterator<Item = Quad> + use<> {
    let start = group.start;
    let len = group.len().min(GROUP);
    (0..len.div_ceil(QUAD)).map(move |quad| quad * QUAD).map(move |at| Quad { first: start + at, at, len: len - at })
}

impl Quad {
    /// The rows that exist, as a loop of fixed length that the compiler unrolls.
    #[inline(always)]
    pub fn present(self) -> impl Iterator<Item = usize> {
        (0..QUAD).take_while(move |&i| i == 0 || i < self.len)
    }

    #[inline(always)]
    pub fn rows<T: Float>(self, array: Rows<T>) -> [*mut T; QUAD] {
        let mut rows = [array.row(self.first); QUAD];
        for i in 1..QUAD {
            rows[i] = rows[i - 1].wrapping_add(if i < self.len { array.width } else { 0 });
        }
        rows
    }

    /// Each row's number in all the lanes of a vector.
    #[inline(always)]
    pub fn splat<V: Vector>(self, numbers: &PerRow<V::Elem>) -> [V; QUAD] {
        let at = self.at;
        [V::splat(numbers[at]), V::splat(numbers[at + 1]), V::splat(numbers[at + 2]), V::splat(numbers[at + 3])]
    }

    #[inline(always)]
    pub fn set<T: Float>(self, numbers: &mut PerRow<T>, values: [T; QUAD]) {
        numbers[self.at..self.at + QUAD].copy_from_slice(&values);
    }
}

/// The distance in elements at which to fetch the group that follows `group`.
#[inline(always)]
pub(super) fn ahead<T>(group: &Range<usize>, width: usize) -> usize {
    if group.len() * width * size_of::<T>() <= AHEAD_BYTES { group.len() * width } else { 0 }
}

/// Rows of one width, back to back.
#[derive(Clone, Copy)]
pub(super) struct Rows<T> {
    first: Shared<T>,
    pub count: usize,
    pub width: usize,
}

impl<T: Float> Rows<T> {
    /// Panics unless `array` is dense and holds exactly `count` rows of `width`.
    #[inline]
    pub fn reading(array: ArrayRef, count: usize, width: usize) -> Self {
        let layout = array.layout();
        assert!(layout.is_dense() && layout.numel() == count * width, "{layout:?} is not {count} rows of {width}");
        Self { first: Shared::new(array.first()), count, width }
    }

    /// As [`Self::reading`], for rows that may be written.
    #[inline]
    pub fn writing(array: ArrayMut, count: usize, width: usize) -> Self {
        Self::reading(array.view(), count, width)
    }

    /// The rows that fill `elements`, which may be written.
    #[inline]
    pub fn over(elements: &mut [T], width: usize) -> Self {
        Self { count: elements.len().checked_div(width).unwrap_or(0), width, first: Shared::new(elements.as_mut_ptr()) }
    }

    #[inline(always)]
    pub fn row(self, row: usize) -> *mut T {
        self.first.get().wrapping_add(row * self.width)
    }
}

/// A vector's place in a row: all its lanes, or the few that are left at the end.
#[derive(Clone, Copy)]
pub(super) struct Span<V> {
    pub at: usize,
    tail: Option<usize>,
    vector: PhantomData<V>,
}

impl<V: Vector> Span<V> {
    #[inline(always)]
    pub fn new(at: usize, tail: Option<usize>) -> Self {
        Self { at, tail, vector: PhantomData }
    }

    /// This part of `row`, with zeros past its end.
    ///
    /// # Safety
    /// The span lies in the row.
    #[inline(always)]
    pub unsafe fn load(self, row: *const V::Elem) -> V {
        // SAFETY: the caller's promise.
        unsafe {
            match self.tail {
                None => V::load(row.add(self.at)),
                Some(len) => V::load_partial(row.add(self.at), len),
            }
        }
    }

    /// This part of four rows. Reading them all before any store keeps a load from waiting on a store that lies a
    /// multiple of 4 KiB away, as those of rows of 1024 `f32` do.
    ///
    /// # Safety
    /// The span lies in the rows.
    #[inline(always)]
    pub unsafe fn load_quad(self, rows: [*mut V::Elem; QUAD]) -> [V; QUAD] {
        // SAFETY: the caller's promise.
        unsafe { [self.load(rows[0]), self.load(rows[1]), self.load(rows[2]), self.load(rows[3])] }
    }

    /// # Safety
    /// The span lies in the row, which nothing else is using.
    #[inline(always)]
    pub unsafe fn store(self, row: *mut V::Elem, lanes: V) {
        // SAFETY: the caller's promise.
        unsafe {
            match self.tail {
                None => lanes.store(row.add(self.at)),
                Some(len) => lanes.store_partial(row.add(self.at), len),
            }
        }
    }

    /// Asks for this part of `row`, which need not exist, to be brought into the cache.
    #[inline(always)]
    pub fn prefetch(self, row: *const V::Elem) {
        prefetch_vector::<V>(row.wrapping_add(self.at));
    }

    /// `inside` for the lanes in the row, and `outside` for those past its end.
    #[inline(always)]
    pub fn select(self, inside: V, outside: V) -> V {
        match self.tail {
            None => inside,
            Some(len) => V::select(V::first_lanes(len), inside, outside),
        }
    }
}

/// Runs `$body` for each [`Span`] of a range of columns.
macro_rules! for_spans {
    ($vector:ident, $columns:expr, |$span:ident| $body:expr) => {{
        let std::ops::Range::<usize> { start: mut at, end } = $columns;
        let whole = end - (end - at) % $vector::LANES;
        while at < whole {
            let $span = super::rows::Span::<$vector>::new(at, None);
            $body;
            at += $vector::LANES;
        }
        if whole < end {
            let $span = super::rows::Span::<$vector>::new(whole, Some(end - whole));
            $body;
        }
    }};
}

/// Sums along `$rows` rows at once, as `[[T; $rows]; sums]`. `$body` gives the running sums of row `$row` with one more
/// span in them. `let lanes = …` is what all the rows do together first.
macro_rules! sums {
    ($vector:ident, $rows:expr, $width:expr, $(let $lanes:ident = $together:expr,)? |$span:ident, $row:ident, [$($sum:ident),+]| $body:expr) => {{
        use crate::simd::Float;
        const SUMS: usize = [$(stringify!($sum)),+].len();
        let (mut start, width) = (0, $width);
        let (mut totals, mut results) = ([[0.0; $rows]; SUMS], [[<$vector::Elem as Float>::ZERO; $rows]; SUMS]);
        loop {
            let stop = width.min(start + super::rows::SUM_BLOCK);
            let mut running = [[$vector::constant(0.0); SUMS]; $rows];
            for_spans!($vector, start..stop, |$span| {
                $(let $lanes = $together;)?
                for $row in 0..$rows {
                    let [$($sum),+] = running[$row];
                    let grown: [$vector; SUMS] = $body;
                    for sum in 0..SUMS {
                        running[$row][sum] = $span.select(grown[sum], running[$row][sum]);
                    }
                }
            });
            for sum in 0..SUMS {
                for row in 0..$rows {
                    results[sum][row] = running[row][sum].sum();
                }
            }
            if width > super::rows::SUM_BLOCK {
                super::rows::carry(results.as_flattened_mut(), totals.as_flattened_mut());
            }
            if stop == width {
                break results;
            }
            start = stop;
        }
    }};
}

/// Adds `sums` to `totals`, and replaces them by those.
#[inline(always)]
pub(super) fn carry<T: Float>(sums: &mut [T], totals: &mut [f64]) {
    for (sum, total) in sums.iter_mut().zip(totals) {
        *total += sum.to_f64();
        *sum = T::from_f64(*total);
    }
}

/// A [`PerRow`] computed a vector at a time from others, whose names stand for vectors in `$body`.
macro_rules! per_row {
    ($vector:ident, |$($numbers:ident),+| $body:expr) => {{
        let mut results = [<$vector::Elem as crate::simd::Float>::ZERO; super::rows::GROUP];
        for at in (0..super::rows::GROUP).step_by($vector::LANES) {
            $(let $numbers = $vector::read(&$numbers, at);)+
            $body.write(&mut results, at);
        }
        results
    }};
}
