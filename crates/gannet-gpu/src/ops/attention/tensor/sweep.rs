//! What the forward and backward kernels share: a warp's scores with a block of lines, and its sums.

use super::super::visibility::{Visibility, masked};
use super::super::{Problem, split_sweep};
use super::{FRAGMENT, Pass, Variant};
use crate::ir::{self, Local, Type, Value, WARP};
use crate::ops::gemm::{COLUMN, Copier, Matrices, ROW, SharedTile, Side, WarpSums, pipeline};
use crate::{Result, Script};

const STAGES: u32 = 2;
/// About how many warps keep a large card busy.
const BUSY_WARPS: usize = 1000;

/// How a launch is dealt to groups.
#[derive(Clone, Copy)]
pub(super) struct Plan {
    variant: Variant,
    /// Whether a group owns keys and sweeps over queries, rather than the reverse.
    owns_keys: bool,
    warps: u32,
    /// The lines in a block that is swept.
    block: u32,
    /// The matrices, and the groups of each.
    groups: [usize; 2],
    /// The parts into which a sweep is cut, and the lines in each.
    pub(super) parts: usize,
    span: usize,
}

impl Plan {
    pub(super) fn new(variant: Variant, problem: &Problem, owns_keys: bool) -> Self {
        let [batch, rows, _] = problem.by_query(problem.q).shape();
        let keys = problem.k.shape()[2];
        let (own, swept) = if owns_keys { (keys, rows) } else { (rows, keys) };
        let warps = if variant.pass == Pass::Decoding { 1 } else { 4 };
        let is_wide = variant.widths.iter().any(|&width| width > 64);
        // As many lines as shared memory and the registers hold.
        let block = match variant.pass {
            Pass::Forward if !is_wide => 64,
            Pass::Backward if is_wide && owns_keys => 16,
            _ => 32,
        };
        let groups = [batch, own.div_ceil((warps * FRAGMENT) as usize)];
        let (parts, span) = split_sweep(swept, block as usize, BUSY_WARPS / (groups[0] * groups[1] * warps as usize));
        Self { variant, owns_keys, warps, block, groups, parts, span }
    }

    pub(super) fn launch(
        self,
        script: &mut Script,
        name: &'static str,
        problem: &Problem,
        write: impl FnOnce(&Sweep),
    ) -> Result {
        let groups = self.parts * self.groups[0] * self.groups[1];
        script.launch(name, groups, self.warps * WARP, || write(&Sweep::new(self, problem)))
    }
}

/// A thread's scores, or what is made from them: for each 8 swept lines, four as [`WarpSums`] has them.
pub(super) type Scores = Vec<[Value; 4]>;

/// Those with `cell(tile, at)` for each tile of 8 lines of `model`.
pub(super) fn scores_like(model: &Scores, cell: impl Fn(usize, usize) -> Value) -> Scores {
    (0..model.len()).map(|tile| [0, 1, 2, 3].map(|at| cell(tile, at))).collect()
}

/// The rows of a factor for the block that is being swept.
#[derive(Clone, Copy)]
pub(super) struct Block {
    tile: SharedTile,
    stage: Value,
}

/// A warp at work.
pub(super) struct Sweep<'a> {
    plan: Plan,
    problem: &'a Problem,
    visibility: Visibility,
    part: Value,
    pub(super) batch: Value,
    /// The warp's first line.
    first: Value,
    /// The thread's two lines, which may be past the last.
    pub(super) own: [Value; 2],
}

impl<'a> Sweep<'a> {
    fn new(plan: Plan, problem: &'a Problem) -> Self {
        let group = ir::unravel(ir::group(), &[plan.parts, plan.groups[0], plan.groups[1]]);
        let lines = plan.warps * FRAGMENT;
        // In causal attention the last queries have the longest sweeps, which should not start last.
        let number = if plan.owns_keys { group[2] } else { ir::size(plan.groups[1] - 1) - group[2] };
        let corner = number * lines;
        let first = corner + ir::thread() / WARP * FRAGMENT;
        let span = ir::size(plan.span);
        let own_lines = corner..corner + lines;
        let part = group[0] * span..(group[0] + 1) * span;
        let visibility = Visibility::new(problem, plan.owns_keys, group[1], own_lines, part);
        let own = [0, 2].map(|at| first + WarpSums::place(at)[0]);
        Self { plan, problem, visibility, part: group[0], batch: group[1], first, own }
    }

    /// What belongs to the queries and what to the keys, from what belongs to the own and the swept lines; or the reverse.
    fn by_role<T>(&self, first: T, second: T) -> [T; 2] {
        if self.plan.owns_keys { [second, first] } else { [first, second] }
    }

    /// The warp's rows of `factor` as left fragments. `which` is `LIKE_KEYS` or `LIKE_VALUES`, and gives their width.
    pub(super) fn own_rows(&self, factor: &Matrices, which: usize) -> Vec<[Value; 4]> {
        let bound = factor.bind();
        let [_, height, width] = factor.shape().map(ir::size);
        let matrix = bound.matrix(self.by_role(self.batch, self.visibility.key_batch)[0]);
        let rows = self.own.map(|line| (matrix + bound.along(ROW, line), line.lt(height)));
        let fragment = |first: u32| {
            [0, 1, 2, 3].map(|at: usize| {
                let column = WarpSums::place(0)[1] + (first + 8 * (at as u32 / 2));
                let (row, exists) = rows[at % 2];
                bound.fetch_word(row + bound.along(COLUMN, column), exists & column.lt(width))
            })
        };
        (0..self.plan.variant.widths[which]).step_by(FRAGMENT as usize).map(fragment).collect()
    }

    /// Runs `body` with the first line of each block that is swept, and that block of two `factors`: one as wide as the
    /// keys, and one as the values.
    pub(super) fn for_blocks(&self, factors: [&Matrices; 2], body: impl FnOnce(Value, [Block; 2])) {
        let Plan { variant, block, warps, .. } = self.plan;
        let [_, batch] = self.by_role(self.batch, self.visibility.key_batch);
        let tiles = variant.widths.map(|width| SharedTile::new(variant.dtype, [block, width], STAGES));
        let copiers = [0, 1].map(|at| Copier::new(tiles[at], factors[at], batch, ROW, 0.into(), warps * WARP));
        pipeline(&copiers, STAGES, self.visibility.swept.clone(), block, |stage, first| {
            body(first, tiles.map(|tile| Block { tile, stage }));
        });
    }

    /// The lines of the block from `first` with which the thread has scores.
    pub(super) fn swept_lines(&self, first: Value) -> Vec<Value> {
        own_columns(first, self.plan.block)
    }

    /// The dot products of the warp's `own` rows with those of `block`.
    pub(super) fn dots(&self, own: &[[Value; 4]], block: Block) -> Scores {
        let sums: Vec<_> = (0..self.plan.block / 8).map(|_| WarpSums::zeros()).collect();
        for (step, &left) in (0..).zip(own) {
            for (line, pair) in (0..).step_by(FRAGMENT as usize).zip(sums.chunks(2)) {
                let right = block.tile.fragment(block.stage, true, line.into(), step, Side::Right);
                WarpSums::add_products(pair, self.plan.variant.dtype, left, right);
            }
        }
        sums.iter().map(|sums| sums.0.map(Local::get)).collect()
    }

    /// The scores with the block from `first`, which are -∞ where a key is hidden and past the end of the sweep.
    pub(super) fn scores(&self, first: Value, dots: &Scores) -> Scores {
        let (problem, visibility) = (self.problem, &self.visibility);
        let scale = ir::number(problem.params.scale, Type::F32);
        let scores: Vec<_> = dots.iter().map(|dots| dots.map(|dot| Local::new(dot * scale))).collect();
        // Most blocks hide nothing, and to look at each score would take as long as the products.
        let [(first_row, _), (first_key, keys)] = self.by_role((self.first, FRAGMENT), (first, self.plan.block));
        let is_whole =
            (first + self.plan.block).le(visibility.swept.end) & visibility.sees_all(first_row, first_key + (keys - 1));
        let may_hide = if problem.mask.is_some() { true.into() } else { !is_whole };
        ir::when(may_hide, || {
            let mask = problem.mask.map(|mask| problem.by_query(mask));
            let mask = mask.map(|mask| (mask.dtype(), mask.bind(), mask.shape().map(|len| ir::size(len - 1))));
            for (scores, lines) in scores.iter().zip(self.swept_lines(first).chunks(2)) {
                for (at, score) in scores.iter().enumerate() {
                    let line = lines[at % 2];
                    let [row, key] = self.by_role(self.own[at / 2], line);
                    let element = mask.as_ref().map(|(dtype, bound, last)| {
                        let cursor = bound.element(&[self.batch, row.min(last[ROW]), key.min(last[COLUMN])]);
                        (*dtype, bound.fetch(cursor, true.into()).value())
                    });
                    let seen = line.lt(visibility.swept.end) & visibility.sees(visibility.horizon(row), key);
                    score.set(masked(score.get(), seen, element));
                }
            }
        });
        scores.iter().map(|scores| scores.map(Local::get)).collect()
    }

    /// Sums that are zero. `which` is `LIKE_KEYS` or `LIKE_VALUES`, and gives their width.
    pub(super) fn sums(&self, which: usize) -> Vec<WarpSums> {
        (0..self.plan.variant.widths[which] / 8).map(|_| WarpSums::zeros()).collect()
    }

    /// Adds the product of `weights` with the rows of `block` to `sums`.
    pub(super) fn add(&self, sums: &[WarpSums], weights: &Scores, block: Block) {
        let dtype = self.plan.variant.dtype;
        for (step, weights) in (0..).zip(weights.chunks(2)) {
            // The sums of 16 columns lie in the threads just as a left factor does.
            let left = [0, 1, 2, 3].map(|at| ir::encode_pair(weights[at / 2].as_chunks().0[at % 2], dtype));
            for (column, pair) in (0..).step_by(FRAGMENT as usize).zip(sums.chunks(2)) {
                let right = block.tile.fragment(block.stage, false, column.into(), step, Side::Right);
                WarpSums::add_products(pair, dtype, left, right);
            }
        }
    }

    /// Stores `sums`, times the factor of each own line, in `out`, which has a batch for each part.
    pub(super) fn store(&self, out: &Matrices, sums: &[WarpSums], factors: [Value; 2]) {
        let columns = own_columns(0.into(), 8 * sums.len() as u32);
        self.store_grid(out, &columns, |own, column| sums[column / 2].0[2 * own + column % 2].get() * factors[own]);
    }

    /// Stores a value for each own line in `out`, which has one column.
    pub(super) fn store_column(&self, out: &Matrices, values: [Value; 2]) {
        self.store_grid(out, &[WarpSums::place(0)[1]], |own, _| values[own]);
    }

    fn store_grid(&self, out: &Matrices, columns: &[Value], value: impl Fn(usize, usize) -> Value) {
        out.store_grid(self.part * ir::size(self.plan.groups[0]) + self.batch, [&self.own, columns], value);
    }
}

/// Of `count` columns from `first`, the two in each 8 in which the thread has sums.
fn own_columns(first: Value, count: u32) -> Vec<Value> {
    (0..count).step_by(8).flat_map(|tile| [0, 1].map(|at| first + WarpSums::place(at)[1] + tile)).collect()
}

/// `exp(score - level)`. CUDA's arithmetic needs no help with infinities and NaN.
pub(super) fn weight(score: Value, level: Value) -> Value {
    ((score - level) * std::f64::consts::LOG2_E).quick_exp2()
}
