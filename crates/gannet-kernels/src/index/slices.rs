//! One index per slice of an axis.

use std::ops::Range;

use super::{position, start_from};
use crate::buffer::Scratch;
use crate::pool::{self, Shared};
use crate::strided::{SMALLEST_PIECE, copy_between, copy_bytes};
use crate::{ArrayMut, ArrayRef, Dims, Dtype, Error, Layout, Result, convert, map};

/// Columns added up together: their totals stay in the first-level cache.
const STRIP: usize = 1024;
/// More terms than this in one place are added in `f64`, so that the total does not drift.
const MOST_SINGLE_TERMS: usize = 1024;

/// Slices from this size on are worth a call to the system's copy.
const LONG_SLICE_BYTES: usize = 128;

/// The checked positions that the `I64` array `index` holds, in row-major order.
fn positions(index: ArrayRef, len: usize, wraps: bool) -> Result<Scratch<usize>> {
    let layout = index.layout();
    let first = Shared::new(index.first::<i64>());
    let mut positions = Scratch::new(layout.numel())?;
    let out = Shared::new(positions.as_mut_ptr());
    pool::try_for_ranges(layout.numel(), 2, |range| {
        // SAFETY: the range lies inside both arrays, and is this task's.
        let (indices, own) = unsafe {
            let first = first.get();
            let own = out.slice(range.start, range.len());
            (range.clone().map(move |flat| *first.offset(layout.distance(flat))), own)
        };
        if layout.is_contiguous() && all_inside::<f32>(&index.as_slice()[range], len, own) {
            return Ok(());
        }
        for (slot, index) in own.iter_mut().zip(indices) {
            *slot = if index < 0 && !wraps { Err(Error::Index { index, len }) } else { position(index, len) }?;
        }
        Ok(())
    })?;
    Ok(positions)
}

simd! {
    /// Copies `indices` to `positions`, and says whether all are from 0 to below `len`.
    fn all_inside<T, V>(indices: &[i64], len: usize, positions: &mut [usize]) -> bool {
        let mut largest = 0;
        for (position, &index) in positions.iter_mut().zip(indices) {
            *position = index as usize;
            largest = largest.max(index as u64);
        }
        largest < len as u64
    }
}

/// Moves slices between two arrays whose shapes agree but for one axis.
struct Mover<E> {
    from: Shared<E>,
    to: Shared<E>,
    /// The axes before that one and after it, and its stride: each in the source and in the destination.
    outer: [Layout; 2],
    inner: [Layout; 2],
    strides: [isize; 2],
}

impl<E: bytemuck::Pod> Mover<E> {
    /// Neither array is empty.
    fn new(source: ArrayRef, out: &mut ArrayMut, axis: usize) -> Self {
        assert!(source.dtype() == out.dtype(), "a copy cannot convert");
        let layouts = [source.layout(), out.layout()];
        let part = |axes: Dims| Layout::merge_axes(layouts.map(|layout| layout.permute(&axes)).each_ref());
        Self {
            from: Shared::new(source.first()),
            to: Shared::new(out.first()),
            outer: part((0..axis).collect()),
            inner: part((axis + 1..layouts[0].rank()).collect()),
            strides: layouts.map(|layout| layout.strides()[axis]),
        }
    }

    fn cost(&self) -> usize {
        self.inner[0].numel() + 8
    }

    /// Copies slices, given as positions in the source and the destination, at one place of the outer axes.
    ///
    /// # Safety
    /// The positions are in range, and nothing else touches those of the destination.
    #[inline(always)]
    unsafe fn copy(&self, outer: usize, pairs: impl Iterator<Item = (usize, usize)>) {
        let len = self.inner[0].numel();
        let steps = self.inner.each_ref().map(|part| part.strides()[part.rank() - 1]);
        // SAFETY: the caller's promise.
        unsafe {
            let from = self.from.get().offset(self.outer[0].distance(outer));
            let to = self.to.get().offset(self.outer[1].distance(outer));
            let strides = self.strides;
            let slices = pairs.map(|(i, j)| (from.offset(i as isize * strides[0]), to.offset(j as isize * strides[1])));
            let size = size_of::<E>();
            let inner = self.inner.each_ref();
            if len == 1 {
                slices.for_each(|(from, to)| *to = *from);
            } else if inner[0].rank() == 1
                && steps == [1, 1]
                && (SMALLEST_PIECE..LONG_SLICE_BYTES).contains(&(len * size))
            {
                by_piece!(len * size, PIECE => slices.for_each(|(from, to)| copy_bytes::<PIECE>(from.cast(), to.cast(), len * size)));
            } else if inner[0].rank() == 1 && steps == [1, 1] {
                slices.for_each(|(from, to)| to.copy_from_nonoverlapping(from, len));
            } else {
                slices.for_each(|(from, to)| copy_between(from.cast(), to.cast(), size, inner, 0, len));
            }
        }
    }
}

/// The rows that `range` meets in a grid of `width` columns, each with its columns inside the range.
fn rows_of(range: Range<usize>, width: usize) -> impl Iterator<Item = (usize, Range<usize>)> {
    let columns = move |row: usize| range.start.saturating_sub(row * width)..width.min(range.end - row * width);
    (range.start / width..range.end.div_ceil(width)).map(move |row| (row, columns(row)))
}

/// Puts the slices of `source` along `axis` that the `I64` array `index` names into the row-major `out`, where the
/// axes of `index` stand for that one. Negative indices count from the end if `wraps`, and else are errors.
pub fn select_slices(source: ArrayRef, axis: usize, index: ArrayRef, wraps: bool, mut out: ArrayMut) -> Result {
    let positions = &positions(index, source.shape()[axis], wraps)?[..];
    let mut shape = Dims::from_slice(source.shape());
    shape[axis] = positions.len();
    let Some(flat) = out.layout().reshape(&shape).filter(|flat| flat.numel() > 0) else { return Ok(()) };
    by_size!(source.dtype(), E => {
        let mover = Mover::<E>::new(source, &mut out.with_layout(&flat), axis);
        pool::for_ranges(mover.outer[0].numel() * positions.len(), mover.cost(), |range| {
            for (outer, slices) in rows_of(range, positions.len()) {
                // SAFETY: the positions are checked, and the tasks' ranges are disjoint.
                unsafe { mover.copy(outer, positions[slices.clone()].iter().copied().zip(slices)) };
            }
        });
    });
    Ok(())
}

/// `out` is `initial`, with each slice of `source` along `axis` at its position in the 1-D `I64` array `index`; of
/// those at one position the last stays. Any layouts will do. `out` may be the very same array as `initial`, and is
/// then untouched after an error.
pub fn copy_slices([initial, index, source]: [ArrayRef; 3], axis: usize, mut out: ArrayMut) -> Result {
    let len = out.shape()[axis];
    let positions = &positions(index, len, true)?[..];
    assert!(positions.len() == source.shape()[axis], "each slice needs one position");
    start_from(initial, &mut out)?;
    if source.layout().numel() == 0 {
        return Ok(());
    }
    by_size!(source.dtype(), E => {
        let mover = Mover::<E>::new(source, &mut out, axis);
        let outer = mover.outer[0].numel();
        // Tasks that share a place of the outer axes each read the whole index, which pays only for long slices.
        let most = if mover.inner[0].numel() < 16 { outer } else { outer * len };
        let tasks = pool::task_count(outer * positions.len(), mover.cost()).min(most);
        pool::run(tasks, |task| {
            for (outer, own) in rows_of(pool::share(outer * len, tasks, task), len) {
                let pairs = positions.iter().copied().enumerate().filter(|(_, position)| own.contains(position));
                // SAFETY: the positions are checked, and each task writes only its own.
                unsafe { mover.copy(outer, pairs) };
            }
        });
    });
    Ok(())
}

/// [`copy_slices`], but adding. `source` and `out` are row-major, and hold numbers of one dtype.
pub fn add_slices([initial, index, source]: [ArrayRef; 3], axis: usize, mut out: ArrayMut) -> Result {
    let len = out.shape()[axis];
    let dtype = out.dtype();
    let positions = positions(index, len, true)?;
    assert!(positions.len() == source.shape()[axis] && source.dtype() == dtype, "the source does not fit");
    start_from(initial, &mut out)?;
    if source.layout().numel() == 0 {
        return Ok(());
    }
    // A counting sort: the slices for position `p` become `sorted[starts[p]..starts[p + 1]]`.
    let mut starts = Scratch::<usize>::zeroed(len + 2)?;
    let mut sorted = Scratch::<usize>::new(positions.len())?;
    positions.iter().for_each(|&position| starts[position + 2] += 1);
    (2..len + 2).for_each(|position| starts[position] += starts[position - 1]);
    for (slice, &position) in positions.iter().enumerate() {
        sorted[starts[position + 1]] = slice;
        starts[position + 1] += 1;
    }
    let (starts, sorted, positions) = (&starts[..], &sorted[..], &positions[..]);

    let count = sorted.len();
    let size = dtype.size_of();
    let inner = out.shape()[axis + 1..].iter().product::<usize>();
    let source = source.as_bytes();
    let out = Shared::new(out.into_bytes().as_mut_ptr());
    // Tasks take equal numbers of sorted slices, and a position belongs to the one that has its first slice.
    pool::try_for_ranges(source.len() / size / inner, inner + 16, |range| {
        let mut scratch = Scratch::<u64>::new(2 * STRIP)?;
        for (outer, own) in rows_of(range, count) {
            for (at, position) in own.map(|at| (at, positions[sorted[at]])) {
                let slices = if at == starts[position] { &sorted[at..starts[position + 1]] } else { continue };
                for column in (0..inner).step_by(STRIP) {
                    let bytes = STRIP.min(inner - column) * size;
                    // SAFETY: the strip lies inside `out`, and its position is this task's alone.
                    let total = unsafe { out.slice(((outer * len + position) * inner + column) * size, bytes) };
                    let terms =
                        Terms { first: &source[(outer * count * inner + column) * size..], inner, slices, dtype };
                    terms.add_to(total, &mut scratch);
                }
            }
        }
        Ok(())
    })
}

/// Some rows of a matrix with `inner` columns, from one column on.
#[derive(Clone, Copy)]
struct Terms<'a> {
    first: &'a [u8],
    inner: usize,
    slices: &'a [usize],
    dtype: Dtype,
}

impl Terms<'_> {
    fn add_to(self, total: &mut [u8], scratch: &mut [u64]) {
        match map::compute_type([self.dtype]) {
            Dtype::I64 => self.add_as(Dtype::I64, total, scratch, i64::wrapping_add),
            Dtype::F32 if self.slices.len() <= MOST_SINGLE_TERMS => add_floats::<f32>(self, total, scratch),
            _ => add_floats::<f64>(self, total, scratch),
        }
    }

    /// Adds in the type `T`, which is `wide`, and rounds once.
    #[inline(always)]
    fn add_as<T: bytemuck::Pod>(self, wide: Dtype, total: &mut [u8], scratch: &mut [u64], add: impl Fn(T, T) -> T) {
        let (size, bytes) = (self.dtype.size_of(), total.len());
        if self.dtype == wide {
            let total = bytemuck::cast_slice_mut::<u8, T>(total);
            for &slice in self.slices {
                let row = bytemuck::cast_slice(&self.first[slice * self.inner * size..][..bytes]);
                total.iter_mut().zip(row).for_each(|(sum, &x)| *sum = add(*sum, x));
            }
            return;
        }
        let (sums, term) = bytemuck::cast_slice_mut::<u64, T>(scratch)[..2 * bytes / size].split_at_mut(bytes / size);
        // SAFETY: in each conversion both runs are aligned, apart and as long as `sums`.
        unsafe {
            convert::run(total.as_ptr(), self.dtype, sums.as_mut_ptr().cast(), wide, sums.len());
            for &slice in self.slices {
                let row = &self.first[slice * self.inner * size..][..bytes];
                convert::run(row.as_ptr(), self.dtype, term.as_mut_ptr().cast(), wide, sums.len());
                sums.iter_mut().zip(&*term).for_each(|(sum, &x)| *sum = add(*sum, x));
            }
            convert::run(sums.as_ptr().cast(), wide, total.as_mut_ptr(), self.dtype, sums.len());
        }
    }
}

simd! {
    fn add_floats<T, V>(terms: Terms, total: &mut [u8], scratch: &mut [u64]) {
        terms.add_as(T::DTYPE, total, scratch, |a: T, b: T| a + b);
    }
}
