//! Copying an array into another layout.

mod rotation;
mod transpose;

use std::ops::Range;

pub use rotation::{Rotation, rotate};
pub use transpose::transpose_small;
use transpose::{Fold, Residence, TILE, folded_axes, transpose};

use crate::pool::{self, Shared};
use crate::ranges::steps;
use crate::strided::{Plane, copy_between, copy_plane, crossing_axis, for_pieces};
use crate::{ArrayMut, ArrayRef, Dims, Dtype, Layout, Result};

/// Rows shorter than this cost more to start than to copy, so the runs go along an outer axis instead.
const SHORT_ROW: usize = 8;
/// The length of those runs, and the most elements inside that axis.
const FEW: usize = 64;
/// The bytes of the destination that [`copy_parts`] fills at a time, so that each part finds its lines in cache.
const STRETCH: usize = 64 << 10;

/// Copies `source`, broadcast if need be, into `destination`, which has the same dtype.
pub fn copy(source: ArrayRef, mut destination: ArrayMut) -> Result {
    assert!(source.dtype() == destination.dtype(), "a copy cannot convert");
    let size = source.dtype().size_of();
    let len = destination.layout().numel();
    let (from, to) = (Shared::new(source.address()), Shared::new(destination.address()));
    if len == 0 {
        return Ok(());
    }
    if source.layout().numel() == len && source.layout().is_contiguous() && destination.layout().is_contiguous() {
        // SAFETY: both arrays are `len` elements in a row, and the ranges are disjoint.
        pool::for_ranges(len, size.div_ceil(4), |range| unsafe {
            std::ptr::copy(from.get().add(range.start * size), to.get().add(range.start * size), range.len() * size);
        });
        return Ok(());
    }
    let transfer = Transfer::new(source, destination);
    // SAFETY: the arrays are still borrowed, and the ranges are disjoint.
    pool::for_ranges(transfer.items, transfer.cost, |items| unsafe { transfer.run(items) });
    Ok(())
}

/// [`copy`] of each source to its window of `destination`. The windows do not overlap.
pub fn copy_parts(
    sources: &[ArrayRef],
    windows: &mut dyn Iterator<Item = Layout>,
    mut destination: ArrayMut,
) -> Result {
    let stretches = destination.layout().numel() * destination.dtype().size_of() / STRETCH;
    let (mut interleaved, mut cost) = (Vec::new(), 0);
    for (&source, window) in sources.iter().zip(windows).filter(|(_, window)| window.numel() > 0) {
        // Taking turns pays only for parts that share pages, and if each has enough to do in its turn.
        if stretches < 2 || window.is_dense() || window.numel() < 16 * stretches {
            copy(source, destination.with_layout(&window))?;
        } else {
            let transfer = Transfer::new(source, destination.with_layout(&window));
            cost += transfer.items * transfer.cost / stretches;
            interleaved.push(transfer);
        }
    }
    // The part that streams best brings in the lines for the others.
    gannet_base::sort_by_number(&mut interleaved, |transfer| u64::MAX - (transfer.items * transfer.cost) as u64);
    if !interleaved.is_empty() {
        pool::for_ranges(stretches, cost, |own| {
            for (stretch, transfer) in own.flat_map(|stretch| interleaved.iter().map(move |x| (stretch, x))) {
                let start = |stretch: usize| (transfer.items as u128 * stretch as u128 / stretches as u128) as usize;
                // SAFETY: the arrays are still borrowed, and the ranges are disjoint.
                unsafe { transfer.run(start(stretch)..start(stretch + 1)) };
            }
        });
    }
    Ok(())
}

/// Sets every element to zero.
pub fn clear(destination: ArrayMut) -> Result {
    copy(ArrayRef::new(&[0u64; 2], destination.dtype(), &Layout::SCALAR), destination)
}

/// A copy between any two layouts, cut into items that can be done in any order.
struct Transfer {
    from: Shared<u8>,
    to: Shared<u8>,
    dtype: Dtype,
    /// The axes that are walked, in the source and in the destination; the method takes care of the others.
    layouts: [Layout; 2],
    method: Method,
    items: usize,
    cost: usize,
}

enum Method {
    /// An item is an element, and runs along the last axis are copied at once.
    Runs,
    /// An item is a few elements, at these distances in the source and the destination.
    Few(Vec<[isize; 2]>),
    /// An item is a tile of a plane whose rows are neighbours in the source, and its columns in the destination.
    Transpose {
        rows: usize,
        columns: usize,
        column_step: isize,
        row_step: isize,
        fold: Option<Fold>,
        residence: Residence,
    },
}

impl Transfer {
    /// The destination is not empty.
    fn new(source: ArrayRef, mut destination: ArrayMut) -> Self {
        assert!(source.dtype() == destination.dtype(), "a copy cannot convert");
        let size = source.dtype().size_of();
        let order = destination.layout().memory_order();
        let stretched = source.layout().broadcast_to(destination.shape()).expect("the source broadcasts");
        let mut layouts = Layout::merge_axes([&stretched.permute(&order), &destination.layout().permute(&order)]);
        let [from, to] = layouts;
        let last = layouts[1].rank() - 1;
        let shape = to.shape();
        let width = to.shape()[last];
        let from_step = from.strides()[last];
        let to_step = to.strides()[last];
        let part = |axes: Dims| [from.permute(&axes), to.permute(&axes)];
        let moves_whole_rows = matches!((from_step, to_step), (0 | 1, 1)) && width * size >= 8;
        let has_short_rows = last > 0 && width < SHORT_ROW && !moves_whole_rows && to.numel() >= 8 * FEW;
        let crossing = folded_axes(&from)
            .map(|[inner, outer]| (inner, Some(outer)))
            .or(crossing_axis(&from).map(|axis| (axis, None)));
        let (method, items, cost) = if let Some((across, outer)) = crossing.filter(|_| to_step == 1) {
            layouts = part((0..last).filter(|&axis| axis != across && Some(axis) != outer).collect());
            let rows = shape[across] * outer.map_or(1, |outer| shape[outer]);
            let row_step = to.strides()[across];
            let fold = outer.map(|outer| Fold { rows: shape[across], step: to.strides()[outer] });
            let tiles = layouts[1].numel() * rows.div_ceil(TILE) * width.div_ceil(TILE);
            let residence = Residence::of(to.numel() * size);
            let method = Method::Transpose { rows, columns: width, column_step: from_step, row_step, fold, residence };
            (method, tiles, 3 * rows.min(TILE) * width.min(TILE))
        } else if has_short_rows {
            let is_few = |&axis: &usize| shape[axis..].iter().product::<usize>() <= FEW;
            let first = (1..last).find(is_few).unwrap_or(last);
            let inner = part((first..=last).collect());
            layouts = part((0..first).collect());
            let distances = (0..inner[0].numel()).map(|at| [inner[0].distance(at), inner[1].distance(at)]);
            (Method::Few(distances.collect()), layouts[1].numel(), 4 * inner[0].numel())
        } else {
            (Method::Runs, to.numel(), 2)
        };
        let (from, to) = (Shared::new(source.address()), Shared::new(destination.address()));
        Self { from, to, dtype: source.dtype(), layouts, method, items, cost }
    }

    /// # Safety
    /// The arrays are still borrowed, and nothing else is running these items.
    unsafe fn run(&self, items: Range<usize>) {
        // SAFETY: the caller's promise, and the elements have this size.
        by_size!(self.dtype, E => unsafe { self.run_as::<E>(items) });
    }

    unsafe fn run_as<E: Copy>(&self, items: Range<usize>) {
        let from = self.from.get().cast::<E>();
        let to = self.to.get().cast::<E>();
        let layouts = self.layouts.each_ref();
        let [from_step, to_step] = layouts.map(|layout| layout.strides().last().copied().unwrap_or(0));
        let start = items.start;
        let len = items.len();
        let size = size_of::<E>();
        // SAFETY: the caller's promise; each layout is a rearrangement of its array's, and no two items overlap.
        unsafe {
            match self.method {
                Method::Runs => copy_between(from.cast(), to.cast(), size, layouts, start, len),
                Method::Few(ref distances) => for_pieces(layouts, start, len, |[source, destination], _, len| {
                    for run in steps(0, len, FEW) {
                        let from = from.offset(source + run.start as isize * from_step);
                        let to = to.offset(destination + run.start as isize * to_step);
                        for &[source, destination] in distances {
                            let from = Plane::new(from.cast(), size, source, [0, from_step]);
                            copy_plane(
                                from,
                                Plane::new(to.cast(), size, destination, [0, to_step]),
                                size,
                                [1, run.len()],
                            );
                        }
                    }
                }),
                Method::Transpose { rows, columns, column_step, row_step, fold, residence } => {
                    let (bands, tiles_across) = (rows.div_ceil(TILE), columns.div_ceil(TILE));
                    for tile in items {
                        let (plane, band) = (tile / tiles_across / bands, tile / tiles_across % bands);
                        let (row, column) = (band * TILE, tile % tiles_across * TILE);
                        let source = from.offset(layouts[0].distance(plane) + column as isize * column_step).add(row);
                        let top = to.offset(layouts[1].distance(plane)).add(column);
                        let shape = [TILE.min(rows - row), TILE.min(columns - column)];
                        match fold {
                            None => transpose(
                                source,
                                column_step,
                                top.offset(row as isize * row_step),
                                row_step,
                                shape,
                                residence,
                            ),
                            Some(fold) => fold.transpose(source, column_step, (top, row), row_step, shape),
                        }
                    }
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::settings::{Isa, with_isa, with_threads};

    fn check<E: bytemuck::Pod + PartialEq + std::fmt::Debug>(dtype: Dtype, element: fn(usize) -> E) {
        let base = Layout::contiguous(&[3, 67, 150]).unwrap();
        let data: Vec<E> = (0..base.numel()).map(element).collect();
        let orders = [[0, 1, 2], [0, 2, 1], [2, 1, 0], [1, 2, 0], [1, 0, 2]];
        let parts = [
            base,
            base.slice(2, 149, 75, -2),
            base.slice(1, 2, 5, 3),
            base.slice(1, 0, 1, 1).broadcast_to(base.shape()).unwrap(),
            base.slice(2, 9, 3, -1),
            base.slice(2, 9, 13, 1),
            base.slice(2, 9, 1, 1).broadcast_to(&[3, 67, 5]).unwrap(),
            base.slice(2, 9, 1, 1).broadcast_to(&[3, 67, 17]).unwrap(),
        ];
        for layout in parts.iter().flat_map(|part| orders.map(|order| part.permute(&order))) {
            let mut copied = vec![E::zeroed(); layout.numel()];
            let packed = layout.packed();
            with_threads(3, || copy(ArrayRef::new(&data, dtype, &layout), ArrayMut::new(&mut copied, dtype, &packed)))
                .unwrap();
            let expected = (0..layout.numel()).map(|i| data[layout.offset().wrapping_add_signed(layout.distance(i))]);
            assert!(expected.eq(copied), "{layout:?}");
        }
    }

    #[test]
    fn weights_reach_the_order_of_convolutions() {
        for shape in [[70, 33, 3, 3], [16, 5, 1, 3], [130, 64, 5, 5], [64, 1, 3, 3]] {
            let turned = Layout::contiguous(&shape).unwrap().permute(&[2, 3, 1, 0]);
            let data: Vec<u32> = (0..turned.numel() as u32).collect();
            let mut copied = vec![0u32; data.len()];
            let packed = turned.packed();
            copy(ArrayRef::new(&data, Dtype::F32, &turned), ArrayMut::new(&mut copied, Dtype::F32, &packed)).unwrap();
            assert!(copied.iter().enumerate().all(|(at, &x)| x as isize == turned.distance(at)), "{shape:?}");
        }
    }

    #[test]
    fn large_transposes_are_right_whether_or_not_their_rows_are_aligned() {
        for shape in [[2048, 1601], [2001, 1600], [800, 700]] {
            let turned = Layout::contiguous(&shape).unwrap().swap_axes(0, 1);
            let data: Vec<u32> = (0..turned.numel() as u32).collect();
            let mut copied = crate::buffer::Scratch::<u32>::new(data.len()).unwrap();
            let packed = turned.packed();
            copy(ArrayRef::new(&data, Dtype::F32, &turned), ArrayMut::new(&mut copied, Dtype::F32, &packed)).unwrap();
            assert!(copied.iter().enumerate().all(|(at, &x)| x as isize == turned.distance(at)), "{shape:?}");
        }
    }

    #[test]
    fn parts_that_interleave_each_reach_their_window() {
        for (shape, cuts) in [([5, 700, 3, 11], [0, 1, 3, 11]), ([2, 3, 91, 200], [0, 7, 7, 200])] {
            let whole = Layout::contiguous(&shape).unwrap();
            let data: Vec<u32> = (0..whole.numel() as u32).collect();
            let windows = [0, 1, 2].map(|part| whole.slice(3, cuts[part], cuts[part + 1] - cuts[part], 1));
            let sources = windows.each_ref().map(|window| ArrayRef::new(&data, Dtype::F32, window));
            let mut joined = vec![0u32; data.len()];
            let out = ArrayMut::new(&mut joined, Dtype::F32, &whole);
            with_threads(3, || copy_parts(&sources, &mut windows.into_iter(), out)).unwrap();
            assert!(joined == data, "{shape:?}");
        }
    }

    #[test]
    fn any_view_of_any_element_size_is_packed() {
        for isa in Isa::available() {
            with_isa(isa, || {
                check(Dtype::U8, |i| (i % 251) as u8);
                check(Dtype::F16, |i| i as u16);
                check(Dtype::F32, |i| i as u32);
                check(Dtype::I64, |i| i as u64);
                check(Dtype::C128, |i| [i as u64, !(i as u64)]);
            });
        }
    }
}
