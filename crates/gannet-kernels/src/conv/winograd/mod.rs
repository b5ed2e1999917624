//! Winograd's F(2x2, 3x3). The target is cut into tiles of 2 by 2 pixels; inputs and weights are each changed into
//! 16 planes; and the planes are multiplied as matrices, a cache-sized block of tiles at a time.
//!
//! With tiles of this size an output is computed from its own window alone, and the only factor is a half, so small
//! integers stay exact. Larger tiles need fewer products, but have neither property.
//!
//! Within a window an infinity can turn into NaN, so results that are not finite are computed again from the
//! definition.

mod forward;
mod gradient;
mod transform;

pub(super) use forward::convolve;
pub(super) use gradient::correlate;

use super::problem::Problem;
use crate::gemm::{Strip, lanes};
use crate::ranges::spaced_stride;
use crate::simd::Float;

/// The side of a tile, and of the square of pixels that it reads.
const TILE: usize = 2;
const SIDE: usize = TILE + 2;
const PLANES: usize = SIDE * SIDE;

/// Roughly the cycles that changing one vector's basis takes, with its traffic to the L2 cache.
const CHANGE_COST: f64 = 50.0;
/// The same for a vector of filters, which in a network must first come from memory.
const FILTER_CHANGE_COST: f64 = 100.0;

/// The tiles down and across an image.
#[inline(always)]
fn tile_grid<T>(problem: &Problem<T>) -> [usize; 2] {
    [problem.axes[0].output.div_ceil(TILE), problem.axes[1].output.div_ceil(TILE)]
}

fn tile_count<T>(problem: &Problem<T>) -> usize {
    let [down, across] = tile_grid(problem);
    problem.batch * down * across
}

/// Whether this method applies, and is expected to take fewer cycles than the direct one.
pub(super) fn suits<T: Float>(problem: &Problem<T>) -> bool {
    if !problem.axes.iter().all(|axis| (axis.taps, axis.stride, axis.dilation) == (3, 1, 1)) || problem.inputs < 8 {
        return false;
    }
    let [input_vectors, output_vectors] =
        [problem.inputs, problem.outputs].map(|len| len.div_ceil(lanes::<T>()) as f64);
    let tiles = tile_count(problem) as f64;
    let filters = problem.inputs as f64 * output_vectors;
    let changes = CHANGE_COST * tiles * (input_vectors + output_vectors) + FILTER_CHANGE_COST * filters;
    changes + 8.0 * tiles * filters < 4.5 * problem.pixels() as f64 * filters
}

/// Matrices of one size. Strides count elements.
#[derive(Clone, Copy)]
struct Planes<T> {
    first: *mut T,
    plane_stride: usize,
    row_stride: usize,
}

impl<T: Float> Planes<T> {
    /// The elements that [`Self::carve`] takes.
    fn len(rows: usize, columns: usize) -> usize {
        PLANES * Self::plane_stride(rows, columns)
    }

    /// An odd number of cache lines, so that the planes fall in different sets of the cache.
    fn plane_stride(rows: usize, columns: usize) -> usize {
        spaced_stride(rows * Self::row_stride(columns))
    }

    fn row_stride(columns: usize) -> usize {
        let padded = columns.next_multiple_of(lanes::<T>());
        if padded.is_multiple_of(256) { padded + 16 } else { padded }
    }

    /// Planes with rows of whole vectors at `room`, which moves past them.
    fn carve(room: &mut *mut T, rows: usize, columns: usize) -> Self {
        let first = std::mem::replace(room, room.wrapping_add(Self::len(rows, columns)));
        Self { first, plane_stride: Self::plane_stride(rows, columns), row_stride: Self::row_stride(columns) }
    }

    #[inline(always)]
    fn at(&self, plane: usize, row: usize) -> *mut T {
        self.first.wrapping_add(plane * self.plane_stride + row * self.row_stride)
    }

    /// The strip that writes or adds `a @ b` to one plane, in whole vectors; `a` is given with its strides.
    #[inline(always)]
    fn product(
        &self,
        plane: usize,
        [rows, columns, depth]: [usize; 3],
        a: (*const T, usize, usize),
        b: &Self,
        accumulate: bool,
    ) -> Strip<T> {
        let out = self.at(plane, 0);
        Strip {
            rows,
            columns,
            depth,
            a: a.0,
            a_row_stride: a.1 as isize,
            a_column_stride: a.2 as isize,
            b: b.at(plane, 0),
            b_stride: b.row_stride as isize,
            out,
            out_stride: self.row_stride as isize,
            alpha: T::ONE,
            addend: if accumulate { out } else { std::ptr::null() },
            addend_stride: self.row_stride as isize,
        }
    }
}
