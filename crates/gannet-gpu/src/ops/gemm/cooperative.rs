//! The kernel for cooperative matrices, which is how WGSL reaches a GPU's matrix units. Four subgroups share two panels,
//! and each has a quarter of the group's sums.

use gannet_kernels::Dtype;

use super::matrices::{Bound, Cursor, Fetched};
use super::{BATCH, COLUMN, Matrices, Multiplication, Parts, ROW, Target, tiled};
use crate::ir::{self, Cooperative, Shared, Type, Value};
use crate::{Result, Script};

/// The terms between two barriers.
const DEPTH: u32 = 16;
/// What follows each row of a panel, to spread the rows over the banks. It keeps them aligned to 16 bytes.
const PADDING: u32 = 8;
const SUBGROUPS: u32 = 4;
/// The widths of subgroup that the tiles are made for. Four of the widest are the largest group.
const SUBGROUP_WIDTHS: std::ops::RangeInclusive<u32> = 8..=64;

/// Appends `product` and returns true, if the device has cooperative matrices for it.
pub(super) fn run(script: &mut Script, product: &Multiplication) -> Result<bool> {
    let [halves, singles] = script.capabilities().cooperative;
    let is_f16 = [product.left.dtype(), product.right.dtype()] == [Dtype::F16; 2];
    let offered = if is_f16 { halves.or(singles) } else { singles };
    let Some(matrices) = offered else { return Ok(false) };
    if product.sum_type() != Type::F32 || !SUBGROUP_WIDTHS.contains(&script.capabilities().subgroup) {
        return Ok(false);
    }
    let fast = |script: &mut Script, product: &Multiplication| {
        product.in_parts(script, tiled::span(product), |script, parts| launch(script, parts, matrices))
    };
    // These would show a unit that drops subnormal halves, or that rounds `f32` to fewer bits.
    let sample = if matrices.halves { (Dtype::F16, 0.5f64.powi(24)) } else { (Dtype::F32, 1.0 + 0.5f64.powi(11)) };
    let name = format!("products of {} in cooperative matrices", sample.0);
    if !super::passes_trial(script, &name, sample, [true, false], &fast) {
        return Ok(false);
    }
    fast(script, product).map(|()| true)
}

/// A thread's share in filling a panel with a factor whose columns are terms.
struct Loader {
    factor: Bound,
    /// For each element that it copies: where its line leads, its term, and its place in the panel.
    copies: Vec<(Cursor, Value, Value)>,
}

impl Loader {
    /// For `size` lines from `first`. The panel has `strides` from line to line, and from term to term.
    fn new(factor: &Matrices, batch: Value, first: Value, size: u32, strides: [u32; 2], threads: u32) -> Self {
        let bound = factor.bind();
        let matrix = bound.matrix(batch);
        let last = ir::size(factor.shape()[ROW] - 1);
        let copy = |start: u32| {
            let index = ir::thread() + start;
            let (line, term) = if factor.is_closer_along(COLUMN, ROW) {
                (index / DEPTH, ir::thread() % DEPTH)
            } else {
                (ir::thread() % size, index / size)
            };
            // Lines past the edge repeat the last one, and their sums are dropped.
            (matrix + bound.along(ROW, (first + line).min(last)), term, line * strides[0] + term * strides[1])
        };
        let copies = (0..size * DEPTH).step_by(threads as usize).map(copy).collect();
        Self { factor: bound, copies }
    }

    fn fetch(&self, first: Value, end: Value) -> Vec<Fetched> {
        let fetch = |&(line, term, _): &(Cursor, Value, Value)| {
            let term = first + term;
            self.factor.fetch(line + self.factor.along(COLUMN, term.min(end - 1)), term.lt(end))
        };
        self.copies.iter().map(fetch).collect()
    }
}

fn launch(script: &mut Script, parts: &Parts, matrices: Cooperative) -> Result {
    let product = parts.product;
    let width = script.capabilities().subgroup;
    let side = matrices.side;
    let threads = SUBGROUPS * width;
    let size = if width >= 16 { 64 } else { 32 };
    let batch = product.left.shape()[BATCH];
    let [_, rows, columns] = product.out.shape();
    let tiles = [parts.count, batch, rows.div_ceil(size as usize), columns.div_ceil(size as usize)];
    script.launch("cooperative_product", tiles.iter().product(), threads, || {
        let place = ir::unravel(ir::group(), &tiles);
        let subgroup = ir::thread() / width;
        let half = size / 2;
        let corner = [place[2] * size, place[3] * size];
        let (first, end) = parts.range(place[0]);
        let own = [subgroup / 2 * half, subgroup % 2 * half];
        // Both panels are row-major, so the right one has a row for each term.
        let factors = product.factors();
        let strides = [[DEPTH + PADDING, 1], [1, size + PADDING]];
        let panels = [size * (DEPTH + PADDING), DEPTH * (size + PADDING)].map(|len| Shared::new(Type::F32, len));
        let loaders = [0, 1].map(|at| Loader::new(&factors[at], place[1], corner[at], size, strides[at], threads));
        let fill = |fetched: [Vec<Fetched>; 2]| {
            for ((loader, panel), fetched) in loaders.iter().zip(panels).zip(fetched) {
                for (&(.., index), element) in loader.copies.iter().zip(fetched) {
                    matrices.stage(panel, index, element.value());
                }
            }
            ir::barrier();
        };
        let lines = || (0..half).step_by(side as usize);
        let sums: Vec<Vec<_>> = lines().map(|_| lines().map(|_| matrices.sums()).collect()).collect();

        fill(loaders.each_ref().map(|loader| loader.fetch(first, end)));
        ir::for_range(first, end, DEPTH, |step| {
            let fetched = loaders.each_ref().map(|loader| loader.fetch(step + DEPTH, end));
            for term in (0..DEPTH).step_by(side as usize) {
                let [lefts, rights]: [Vec<_>; 2] = [0, 1].map(|at| {
                    let start = |line: u32| (own[at] + line) * strides[at][0] + term * strides[at][1];
                    let source = |line: u32| panels[at].matrix(start(line), strides[at][at]);
                    lines().map(|line| matrices.factor(at == 0, source(line))).collect()
                });
                for (sums, left) in sums.iter().zip(lefts) {
                    sums.iter().zip(&rights).for_each(|(sums, &right)| sums.add_product(left, right));
                }
            }
            ir::barrier();
            fill(fetched);
        });

        // Only shared memory tells which sum is which. A row of matrices at a time keeps that small.
        let results = Shared::new(Type::F32, SUBGROUPS * side * half);
        let start = subgroup * (side * half);
        let target = Target::new(product);
        let matrix = place[0] * ir::size(batch) + place[1];
        for (line, sums) in lines().zip(&sums) {
            lines().zip(sums).for_each(|(column, sums)| sums.store(results.matrix(start + column, half)));
            ir::barrier();
            ir::for_range(ir::thread() % width, side * half, width, |at| {
                let row = corner[0] + own[0] + line + at / half;
                let column = corner[1] + own[1] + at % half;
                target.store_grid(matrix, [&[row], &[column]], |_, _| results.load(start + at));
            });
            ir::barrier();
        }
    })
}
