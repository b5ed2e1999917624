//! The kernel for NVIDIA's tensor cores. It takes what the library does not, which is above all convolutions.

use gannet_kernels::Dtype;

use super::fragments::{Copier, SharedTile, Side, WarpSums, in_quad, pipeline};
use super::{BATCH, COLUMN, Matrices, Multiplication, Parts, ROW, Target, tiled};
use crate::ir::{self, WARP};
use crate::{Result, Script};

/// A group has two warps down and two across.
const THREADS: u32 = 4 * WARP;
/// The sides of a group's tile, which is tall or short.
const TALL_ROWS: u32 = 128;
const SHORT_ROWS: u32 = 64;
const COLUMNS: u32 = 64;
/// The fragments along the terms of a stage. Three such stages of the taller tile just fit in shared memory.
const STEPS: u32 = 2;
const STAGES: u32 = 3;
/// With as many groups of the taller tile, a large card is busy.
const BUSY_GROUPS: usize = 256;
/// The largest copy of a factor that cannot be read where it is.
const MOST_GATHERED: usize = 1 << 28;

/// What tells one such kernel from another.
#[derive(Clone, Copy)]
struct Variant {
    dtype: Dtype,
    /// Whether the terms of each factor are neighbours in memory.
    along_depth: [bool; 2],
    /// The rows of a group.
    rows: u32,
}

/// Appends `product` and returns true, if it suits tensor cores.
pub(super) fn run(script: &mut Script, product: &Multiplication) -> Result<bool> {
    let dtype = product.left.dtype();
    let [batch, rows, columns] = product.out.shape();
    let is_offered = matches!(dtype, Dtype::F16 | Dtype::BF16) || (dtype == Dtype::F32 && script.tf32);
    if !(script.capabilities().tensor_cores && is_offered && dtype == product.right.dtype()) {
        return Ok(false);
    }
    let factors = product.factors();
    let tall_groups = batch * rows.div_ceil(TALL_ROWS as usize) * columns.div_ceil(COLUMNS as usize);
    let variant = Variant {
        dtype,
        along_depth: factors.each_ref().map(|factor| factor.is_closer_along(COLUMN, ROW)),
        rows: if tall_groups >= BUSY_GROUPS { TALL_ROWS } else { SHORT_ROWS },
    };
    let can_read = |factor: &Matrices| factor.has_runs(script) || factor.numel() <= MOST_GATHERED;
    let name = format!(
        "products of {dtype} on tensor cores ({} rows, terms adjacent {:?})",
        variant.rows, variant.along_depth
    );
    let fast = |script: &mut Script, product: &Multiplication| variant.run(script, product);
    let is_readable = variant.as_stored(factors).iter().all(can_read);
    if !is_readable || !super::passes_trial(script, &name, (dtype, 1.0), variant.along_depth, &fast) {
        return Ok(false);
    }
    variant.run(script, product).map(|()| true)
}

impl Variant {
    /// Factors whose columns are terms, transposed so that their rows lie along memory.
    fn as_stored(self, [left, right]: [Matrices; 2]) -> [Matrices; 2] {
        let stored_as = |factor: Matrices, along_depth: bool| if along_depth { factor } else { factor.transposed() };
        [stored_as(left, self.along_depth[0]), stored_as(right, self.along_depth[1])]
    }

    fn run(self, script: &mut Script, product: &Multiplication) -> Result {
        let [left, right] = self.as_stored(product.factors());
        let stored = [left.in_runs(script)?, right.in_runs(script)?];
        product.in_parts(script, tiled::span(product), |script, parts| self.launch(script, parts, &stored))
    }

    fn launch(self, script: &mut Script, parts: &Parts, stored: &[Matrices; 2]) -> Result {
        let product = parts.product;
        let size = [self.rows, COLUMNS];
        let depth = 2 * STEPS * in_quad(self.dtype);
        let batch = product.left.shape()[BATCH];
        let [_, rows, columns] = product.out.shape();
        let tiles = [parts.count, batch, rows.div_ceil(size[0] as usize), columns.div_ceil(size[1] as usize)];
        script.launch("tensor_product", tiles.iter().product(), THREADS, || {
            let place = ir::unravel(ir::group(), &tiles);
            let warp = ir::thread() / WARP;
            let corner = [place[2] * size[0], place[3] * size[1]];
            let (first, end) = parts.range(place[0]);
            // The warp's first line of each factor.
            let own = [warp / 2 * (size[0] / 2), warp % 2 * (size[1] / 2)];
            let shared = [0, 1].map(|side| {
                let shape = if self.along_depth[side] { [size[side], depth] } else { [depth, size[side]] };
                SharedTile::new(self.dtype, shape, STAGES)
            });
            let copiers = [0, 1].map(|side| {
                let swept = if self.along_depth[side] { COLUMN } else { ROW };
                Copier::new(shared[side], &stored[side], place[1], swept, corner[side], THREADS)
            });
            let row_of_sums = |_| (0..size[1] / 2 / 8).map(|_| WarpSums::zeros()).collect();
            let sums: Vec<Vec<_>> = (0..size[0] / 2 / 16).map(row_of_sums).collect();

            pipeline(&copiers, STAGES, first..end, depth, |stage, _| {
                for step in 0..STEPS {
                    let fragments = |side: usize, role: Side| -> Vec<_> {
                        let fragment =
                            |line| shared[side].fragment(stage, self.along_depth[side], own[side] + line, step, role);
                        (0..size[side] / 2).step_by(16).map(fragment).collect()
                    };
                    let (lefts, rights) = (fragments(0, Side::Left), fragments(1, Side::Right));
                    for (sums, left) in sums.iter().zip(lefts) {
                        for (pair, &right) in sums.chunks(2).zip(&rights) {
                            WarpSums::add_products(pair, self.dtype, left, right);
                        }
                    }
                }
            });

            // A thread's sums make a grid, with two rows of each 16 and two columns of each 8.
            let line =
                |side: usize, first: u32, at: usize| corner[side] + own[side] + first + WarpSums::place(at)[side];
            let rows = (0..size[0] / 2).step_by(16).flat_map(|first| [0, 2].map(|at| line(0, first, at)));
            let columns = (0..size[1] / 2).step_by(8).flat_map(|first| [0, 1].map(|at| line(1, first, at)));
            let sum = |row: usize, column: usize| sums[row / 2][column / 2].0[row % 2 * 2 + column % 2].get();
            let matrix = place[0] * ir::size(batch) + place[1];
            Target::new(product).store_grid(matrix, [&rows.collect::<Vec<_>>(), &columns.collect::<Vec<_>>()], sum);
        })
    }
}
