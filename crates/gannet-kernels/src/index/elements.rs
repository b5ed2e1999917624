//! One index per element.

use std::slice::{from_raw_parts, from_raw_parts_mut};

use super::{add_slices, position, start_from};
use crate::buffer::Scratch;
use crate::pool::{self, Shared};
use crate::strided::for_pieces;
use crate::{ArrayMut, ArrayRef, Dtype, Layout, Result, map};

/// The time to follow one index, in the units of [`pool::task_count`].
const COST: usize = 10;
/// More `f32` terms than this could meet in one place only with drift, so they are added in `f64`.
const MOST_SINGLE_TERMS: usize = 4096;
/// Narrower slices are added faster element by element than by sorting their positions.
pub const NARROWEST_SLICE: usize = 8;

/// `layout` under the shape of `index`, held at position 0 of `axis`.
fn under(layout: &Layout, axis: usize, index: &Layout) -> Layout {
    let len = |other: usize| if other == axis { 1 } else { index.shape()[other] };
    let part = (0..layout.rank()).fold(*layout, |part, other| part.slice(other, 0, len(other), 1));
    part.broadcast_to(index.shape()).expect("only the indexed axis is stretched")
}

/// Calls `visit(place, element, len)` for elements `start..start + count` in row-major order; for `len` of them at once if
/// they share an index and are neighbours in both arrays. `layouts` are those of the
/// indexed array from [`under`], of `index` and of one more array; `place` and `element` are distances in the first
/// and last of these.
///
/// # Safety
/// `index` is the first element of its layout.
#[inline(always)]
unsafe fn walk(
    layouts: &[Layout; 3],
    index: *const i64,
    (len, stride): (usize, isize),
    (start, count): (usize, usize),
    visit: impl Fn(isize, isize, usize),
) -> Result {
    let steps = layouts.each_ref().map(|layout| layout.strides()[layout.rank() - 1]);
    let mut result = Ok(());
    for_pieces(layouts.each_ref(), start, count, |[indexed, at, other], _, count| {
        // SAFETY: the piece lies inside the index.
        let place =
            |i: isize| position(unsafe { *index.offset(at + i * steps[1]) }, len).map(|place| place as isize * stride);
        let visit_all = || {
            if steps == [1, 0, 1] {
                return place(0).map(|place| visit(indexed + place, other, count));
            }
            if (steps, stride) == ([0, 1, 1], 1) {
                // SAFETY: the piece lies inside the index.
                for (&index, other) in unsafe { from_raw_parts(index.offset(at), count) }.iter().zip(other..) {
                    visit(indexed + position(index, len)? as isize, other, 1);
                }
                return Ok(());
            }
            for i in 0..count as isize {
                visit(indexed + i * steps[0] + place(i)?, other + i * steps[2], 1);
            }
            Ok(())
        };
        result = result.and_then(|()| visit_all());
    });
    result
}

/// `out[.., j, ..] = source[.., index[.., j, ..], ..]` with `j` on `axis`, which is not empty in `source`. `index`
/// is `I64`, has the shape of `out`, and is no longer than `source` on the other axes. Any layouts will do.
pub fn gather(source: ArrayRef, axis: usize, index: ArrayRef, mut out: ArrayMut) -> Result {
    assert!(source.dtype() == out.dtype(), "a gather cannot convert");
    let layouts = Layout::merge_axes([&under(source.layout(), axis, index.layout()), index.layout(), out.layout()]);
    let along = (source.shape()[axis], source.layout().strides()[axis]);
    by_size!(source.dtype(), E => {
        let (from, to) = (Shared::new(source.first::<E>()), Shared::new(out.first::<E>()));
        // SAFETY: `walk` gives checked places, and the tasks' ranges of `out` are disjoint.
        pool::try_for_ranges(layouts[0].numel(), COST, |range| unsafe {
            let (from, to) = (from.get(), to.get());
            let read = |place, element, len| to.offset(element).copy_from_nonoverlapping(from.offset(place), len);
            walk(&layouts, index.first(), along, (range.start, range.len()), read)
        })
    })
}

/// The reverse of [`gather`]: `out` is `initial`, with each element of `source` written at its place, or added there
/// if `add`. Of those written at one place the last stays. To add, they are `I64`, `F32` or `F64`.
pub fn scatter(add: bool, [initial, index, source]: [ArrayRef; 3], axis: usize, mut out: ArrayMut) -> Result {
    if index.layout().numel() == 0 {
        return start_from(initial, &mut out);
    }
    let is_dense = source.layout().is_contiguous() && out.layout().is_contiguous();
    if let Some(positions) = positions_of_slices(index.layout(), axis, out.shape()).filter(|_| add && is_dense) {
        return add_slices([initial, index.with_layout(&positions), source], axis, out);
    }
    if add && out.dtype() == Dtype::F32 && index.shape()[axis] > MOST_SINGLE_TERMS {
        let layout = out.layout().packed();
        let mut totals = Scratch::<f64>::new(out.layout().numel())?;
        map::cast(initial, ArrayMut::new(&mut totals, Dtype::F64, &layout))?;
        let job = Scatter { axis, index, source, out: ArrayMut::new(&mut totals, Dtype::F64, &layout) };
        job.run(|total: f64, x: f32| total + f64::from(x))?;
        return map::cast(ArrayRef::new(&totals, Dtype::F64, &layout), out);
    }
    start_from(initial, &mut out)?;
    let job = Scatter { axis, index, source, out };
    match (add, source.dtype()) {
        (false, dtype) => by_size!(dtype, E => job.run(|_: E, new: E| new)),
        (_, Dtype::F32) => job.run(|total: f32, x: f32| total + x),
        (_, Dtype::F64) => job.run(|total: f64, x: f64| total + x),
        _ => job.run(i64::wrapping_add),
    }
}

/// [`scatter`], where the largest of all that meet in one place stays if `largest`, and else the smallest. A NaN wins
/// over any number. They are `I64`, `F32` or `F64`.
pub fn scatter_extreme(
    largest: bool,
    [initial, index, source]: [ArrayRef; 3],
    axis: usize,
    mut out: ArrayMut,
) -> Result {
    fn run<T: bytemuck::Pod + PartialOrd>(job: Scatter, largest: bool) -> Result {
        job.run(|old: T, new: T| if beats(new, old, largest) { new } else { old })
    }
    start_from(initial, &mut out)?;
    if index.layout().numel() == 0 {
        return Ok(());
    }
    let job = Scatter { axis, index, source, out };
    match source.dtype() {
        Dtype::F32 => run::<f32>(job, largest),
        Dtype::F64 => run::<f64>(job, largest),
        _ => run::<i64>(job, largest),
    }
}

/// Whether `new` is NaN, or at least as far out as `old`.
#[inline(always)]
pub(super) fn beats<T: PartialOrd>(new: T, old: T, largest: bool) -> bool {
    new.partial_cmp(&new).is_none() | if largest { new >= old } else { new <= old }
}

/// The index along `axis` alone, if it is the same throughout each slice of `shape`, and the slices are wide.
fn positions_of_slices(index: &Layout, axis: usize, shape: &[usize]) -> Option<Layout> {
    let repeats = |(other, (len, stride))| other == axis || (len == shape[other] && (stride == 0 || len == 1));
    let is_wide = shape[axis + 1..].iter().product::<usize>() >= NARROWEST_SLICE;
    (is_wide && index.axes().enumerate().all(repeats)).then(|| index.permute(&[axis]))
}

struct Scatter<'a> {
    axis: usize,
    index: ArrayRef<'a>,
    source: ArrayRef<'a>,
    out: ArrayMut<'a>,
}

impl Scatter<'_> {
    /// Tasks divide another axis than the indexed one, along which places never meet.
    fn run<T: bytemuck::Pod, S: bytemuck::Pod>(mut self, update: impl Fn(T, S) -> T + Sync) -> Result {
        let (axis, index, out) = (self.axis, self.index, self.out.layout());
        let along = (out.shape()[axis], out.strides()[axis]);
        let shape = index.shape();
        let whole = [under(out, axis, index.layout()), *index.layout(), *self.source.layout()];
        // Tasks that shared cache lines of the output would slow each other down.
        let parts = |other: usize| match out.strides()[other].unsigned_abs() {
            _ if other == axis => 1,
            stride => (shape[other] * stride.min(32) / 32).max(1),
        };
        let wanted = pool::task_count(index.layout().numel(), COST);
        let divided = (0..shape.len()).rev().max_by_key(|&other| parts(other).min(wanted)).unwrap_or(axis);
        let tasks = parts(divided).min(if divided > axis { wanted.min(pool::threads()) } else { wanted });
        let (from, to) = (Shared::new(self.source.first::<S>()), Shared::new(self.out.first::<T>()));
        pool::try_run(tasks, |task| {
            let share = pool::share(shape[divided], tasks, task);
            let part = whole.map(|layout| layout.slice(divided, share.start, share.len(), 1));
            let skipped = whole.map(|layout| share.start as isize * layout.strides()[divided]);
            // SAFETY: `walk` gives checked places, and those of different tasks differ on the divided axis.
            unsafe {
                let to = to.get().offset(skipped[0]);
                let index = index.first::<i64>().offset(skipped[1]);
                let from = from.get().offset(skipped[2]);
                let write = |place, element, len| {
                    let totals = from_raw_parts_mut(to.offset(place), len);
                    let terms = from_raw_parts(from.offset(element), len);
                    totals.iter_mut().zip(terms).for_each(|(total, &term)| *total = update(*total, term));
                };
                walk(&Layout::merge_axes(part.each_ref()), index, along, (0, part[0].numel()), write)
            }
        })
    }
}
