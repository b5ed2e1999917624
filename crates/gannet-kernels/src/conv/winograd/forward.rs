//! The convolution itself.

use std::ops::Range;

use super::transform::{collect_outputs, spread_filters, spread_inputs};
use super::{PLANES, Planes, TILE, tile_count, tile_grid};
use crate::Result;
use crate::buffer::Scratch;
use crate::conv::Epilogue;
use crate::conv::problem::Problem;
use crate::conv::repair::Outside;
use crate::gemm::{Ahead, Block, Matrix, lanes, pack, panel_width};
use crate::image::lines;
use crate::pool::{self, Shared};
use crate::ranges::{even_step, share_units, steps};
use crate::simd::Float;

/// Up to this many tiles form one block, whose filters are changed as they are needed and never leave the cache.
const FEW_TILES: usize = 64;
/// The size up to which changed filters stay in the L2 cache beside a block of tiles.
const CACHED_FILTER_BYTES: usize = 640 << 10;
/// The tiles in a block beside filters that stay there, and beside those that do not. Half or twice as many are about
/// as fast in the example `conv_layers`.
const SHORT_BLOCK: usize = 48;
const LONG_BLOCK: usize = 96;

/// How one group of a problem is cut. The order of each sum depends only on `depth`.
struct Plan<'a, T> {
    problem: &'a Problem<T>,
    group: usize,
    /// The inputs summed in registers.
    depth: usize,
    /// The most tiles in a block.
    block: usize,
    /// All the changed filters, in pieces of `depth` by one panel; or `None` if tasks make their own.
    filters: Option<Shared<T>>,
}

/// # Safety
/// As for [`crate::conv::convolve`], and the problem [suits](super::suits) this method.
pub(in crate::conv) unsafe fn convolve<T: Float>(problem: &Problem<T>, epilogue: Epilogue) -> Result {
    let Problem { inputs, outputs, groups, .. } = *problem;
    let tiles = tile_count(problem);
    let width = panel_width::<T>();
    let panels = outputs.div_ceil(width);
    let cost = 8 * PLANES * inputs;
    if tiles <= FEW_TILES {
        let wanted = pool::task_count(groups * tiles * panels, cost).min(pool::threads()).div_ceil(groups);
        let column_parts = (1..=wanted.min(panels)).rfind(|parts| panels % parts == 0).unwrap_or(1);
        let parts = column_parts * wanted.div_ceil(column_parts).min(tiles.div_ceil(6));
        return pool::try_run(groups * parts, |task| {
            let plan =
                Plan { problem, group: task / parts, depth: even_step(inputs, 64, 16), block: tiles, filters: None };
            let tiles = share_units(tiles, 6, parts / column_parts, task % parts / column_parts);
            // SAFETY: the caller's promise, and the tasks' blocks are disjoint.
            unsafe { plan.run(tiles, share_units(outputs, width, column_parts, task % column_parts), epilogue) }
        });
    }
    let depth = even_step(inputs, 128, 16);
    let mut filters = Scratch::<T>::new(panels * inputs.div_ceil(depth) * Planes::<T>::len(depth, width.min(outputs)))?;
    let block = if size_of_val(&filters[..]) <= CACHED_FILTER_BYTES { SHORT_BLOCK } else { LONG_BLOCK };
    for group in 0..groups {
        let plan = Plan { problem, group, depth, block, filters: Some(Shared::new(filters.as_mut_ptr())) };
        // `depth` is all the inputs or a multiple of 16, so each run of 16 lies in one piece.
        let runs = inputs.div_ceil(16);
        pool::try_for_ranges(panels * runs, 16 * 8 * PLANES * width / 4, |part| {
            for index in part {
                let (column, input) = (index / runs * width, index % runs * 16);
                let piece = plan.piece(input, column).expect("the filters are shared");
                let planes = Planes { first: piece.at(0, input % depth), ..piece };
                // SAFETY: the caller's promise, and each run has its own rows of the piece.
                unsafe {
                    plan.change_filters(input..inputs.min(input + 16), column..outputs.min(column + width), planes)
                }?;
            }
            Ok(())
        })?;
        let tasks = pool::task_count(tiles, cost * panels)
            .min((tiles / block).max(1).next_multiple_of(pool::threads()))
            .min(tiles.div_ceil(6));
        // SAFETY: the caller's promise, and the tasks' tiles are disjoint.
        pool::try_run(tasks, |task| unsafe { plan.run(share_units(tiles, 6, tasks, task), 0..outputs, epilogue) })?;
    }
    Ok(())
}

impl<T: Float> Plan<'_, T> {
    /// The piece of the shared filters that holds this input and output.
    fn piece(&self, input: usize, column: usize) -> Option<Planes<T>> {
        let width = panel_width::<T>().min(self.problem.outputs);
        let index = column / width * self.problem.inputs.div_ceil(self.depth) + input / self.depth;
        let mut room = self.filters?.get().wrapping_add(index * Planes::<T>::len(self.depth, width));
        Some(Planes::carve(&mut room, self.depth, width))
    }

    fn tap(&self, tap: usize, input: usize, column: usize) -> Matrix {
        self.problem.filter(self.group, tap / 3, tap % 3).at(input, column)
    }

    /// # Safety
    /// The weights are readable, and `planes` has room for these rows and columns.
    unsafe fn change_filters(&self, inputs: Range<usize>, columns: Range<usize>, planes: Planes<T>) -> Result {
        let (rows, stride) = (inputs.len(), planes.row_stride);
        let taps: [Matrix; 9] = std::array::from_fn(|tap| self.tap(tap, inputs.start, columns.start));
        // SAFETY: the caller's promise, and the scratch area holds nine packed taps.
        unsafe {
            if self.problem.output_stride == 1 {
                spread_filters(
                    &taps.map(|tap| tap.address.cast()),
                    self.problem.input_stride,
                    rows,
                    columns.len(),
                    planes,
                );
                return Ok(());
            }
            let mut scratch = Scratch::<T>::new(9 * (rows * stride + 16))?;
            let first = scratch.as_mut_ptr();
            let packed: [*mut T; 9] = std::array::from_fn(|tap| first.add(tap * (rows * stride + 16)));
            taps.into_iter().zip(packed).for_each(|(tap, packed)| pack(tap, rows, columns.len(), packed, stride));
            spread_filters(&packed.map(<*mut T>::cast_const), stride as isize, rows, columns.len(), planes);
        }
        Ok(())
    }

    /// # Safety
    /// As for [`convolve`]; the shared filters, if any, are written; and nothing else touches this part of the target.
    unsafe fn run(&self, tiles: Range<usize>, all_columns: Range<usize>, epilogue: Epilogue) -> Result {
        let problem = self.problem;
        let inputs = self.problem.inputs;
        let lanes = lanes::<T>();
        let block = even_step(tiles.len(), self.block, 6);
        let width = panel_width::<T>().min(problem.outputs);
        let own_rows = if self.filters.is_some() { 0 } else { self.depth };
        let shapes = [(block, inputs), (block, width), (own_rows, width)];
        let planes_len: usize = shapes.iter().map(|&(rows, columns)| Planes::<T>::len(rows, columns)).sum();
        let mut scratch = Scratch::<T>::new(planes_len + inputs + width)?;
        scratch[planes_len..].fill(T::ZERO);
        let mut room = scratch.as_mut_ptr();
        let [changed, sums, own_filters] = shapes.map(|(rows, columns)| Planes::carve(&mut room, rows, columns));
        let zeros = room;
        let spare = room.wrapping_add(inputs);
        let (first_input, channel) = (self.group * inputs, self.group * problem.outputs);

        for block in steps(tiles.start, tiles.end, block) {
            // SAFETY: the caller's promise; each step reads the planes that the one before has written.
            unsafe {
                spread_inputs(problem, block.clone(), first_input..first_input + inputs, changed, zeros);
                for columns in steps(all_columns.start, all_columns.end, width) {
                    for terms in steps(0, inputs, self.depth) {
                        let filters = self.piece(terms.start, columns.start).unwrap_or(own_filters);
                        if self.filters.is_none() {
                            self.change_filters(terms.clone(), columns.clone(), filters)?;
                        }
                        let (next_term, next_column) =
                            if terms.end < inputs { (terms.end, columns.start) } else { (0, columns.end) };
                        let size = [block.len(), columns.len().next_multiple_of(lanes), terms.len()];
                        let mut ahead = Ahead::new();
                        for plane in 0..PLANES {
                            if self.filters.is_none() && plane < 9 && next_column < all_columns.end {
                                let rows = self.depth.min(inputs - next_term);
                                ahead.push(
                                    self.tap(plane, next_term, next_column),
                                    rows,
                                    width.min(all_columns.end - next_column),
                                );
                            } else if self.block > SHORT_BLOCK && self.filters.is_some() {
                                ahead = Ahead::new();
                                ahead.push(
                                    Matrix::new(filters.at(plane + 1, 0).cast_const(), filters.row_stride as isize, 1),
                                    terms.len(),
                                    width,
                                );
                            }
                            let a = (changed.at(plane, 0).add(terms.start).cast_const(), changed.row_stride, 1);
                            sums.product(plane, size, a, &filters, terms.start > 0).run_with(&mut ahead, None);
                        }
                    }
                    if !collect_outputs(
                        problem,
                        block.clone(),
                        channel + columns.start..channel + columns.end,
                        sums,
                        spare,
                    ) {
                        self.for_pixels(block.clone(), &|pixels| {
                            problem.repair(self.group, pixels, columns.clone(), Outside::Zero)
                        });
                    }
                }
            }
            if let Some(epilogue) = epilogue {
                let columns = channel + all_columns.start..channel + all_columns.end;
                self.for_pixels(block, &|rows| epilogue(Block { batch: 0, rows, columns: columns.clone() }));
            }
        }
        Ok(())
    }

    /// Covers the pixels of `tiles` with ranges that are as long as can be.
    fn for_pixels(&self, tiles: Range<usize>, f: &dyn Fn(Range<usize>)) {
        let [height, width] = self.problem.axes.map(|axis| axis.output);
        let mut open = 0..0;
        for line in lines(tile_grid(self.problem), tiles) {
            for y in TILE * line.y..height.min(TILE * (line.y + 1)) {
                let row = (line.image * height + y) * width;
                let start = row + TILE * line.xs.start;
                let end = row + width.min(TILE * line.xs.end);
                if start != open.end && !open.is_empty() {
                    f(open.clone());
                }
                open = if start == open.end { open.start..end } else { start..end };
            }
        }
        f(open);
    }
}
