//! A factor on its way to tensor cores: copied to shared memory in the background, and read from there as fragments.

use gannet_kernels::Dtype;

use super::matrices::{Bound, COLUMN, Cursor, Matrices, ROW};
use crate::ALIGNMENT;
use crate::ir::{self, Local, Quads, Type, Value, WARP};

/// The elements of `dtype` in a quad.
pub(crate) fn in_quad(dtype: Dtype) -> u32 {
    (ALIGNMENT / dtype.size_of()) as u32
}

/// Which factor of [`ir::multiply_add`] a fragment is.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Side {
    Left,
    /// The first two words are one factor, and the last two that of the next 8 lines.
    Right,
}

/// Shared memory for several stages of a tile, whose rows lie as they do in the factor's own memory.
#[derive(Clone, Copy)]
pub(crate) struct SharedTile {
    shared: Quads,
    dtype: Dtype,
    rows: u32,
    /// The quads in a row, which are an even number. A spare one follows, so that 8 rows fall in different banks.
    quads: u32,
}

impl SharedTile {
    pub(crate) fn new(dtype: Dtype, [rows, columns]: [u32; 2], stages: u32) -> Self {
        let quads = columns / in_quad(dtype);
        Self { shared: Quads::new(Type::U32, stages * rows * (quads + 1)), dtype, rows, quads }
    }

    fn place(self, stage: Value, row: Value, quad: Value) -> Value {
        (stage * self.rows + row) * (self.quads + 1) + quad
    }

    /// For a warp: 16 lines from `line`, over the `step`-th 32 bytes' worth of terms. The lines are the tile's rows if the
    /// terms lie `along_rows`, and else its columns.
    pub(crate) fn fragment(self, stage: Value, along_rows: bool, line: Value, step: u32, side: Side) -> [Value; 4] {
        let lane = ir::thread() % WARP;
        let unit = in_quad(self.dtype);
        // A block's first line, and its quad of terms.
        let corner = |block: Value| {
            let (down, across) = if side == Side::Left { (block % 2, block / 2) } else { (block / 2, block % 2) };
            (line + down * 8, across + 2 * step)
        };
        let (line, terms) = corner(lane / 8);
        let words = if along_rows {
            self.shared.load_blocks(self.place(stage, line + lane % 8, terms), false)
        } else if unit == 8 {
            self.shared.load_blocks(self.place(stage, terms * unit + lane % 8, line / unit), true)
        } else {
            // No instruction transposes words.
            [0, 1, 2, 3].map(|block| {
                let (line, terms) = corner(block.into());
                let row = terms * unit + lane % 4;
                let column = line + lane / 4;
                self.shared.load_word(self.place(stage, row, column / unit), column % unit)
            })
        };
        if self.dtype == Dtype::F32 { words.map(ir::round_to_tf32) } else { words }
    }
}

/// A thread's share in filling a tile from a factor whose rows are [runs](Matrices::has_runs).
pub(crate) struct Copier {
    tile: SharedTile,
    source: Bound,
    /// The index that moves on from one stage to the next.
    swept: usize,
    copies: Vec<QuadCopy>,
}

struct QuadCopy {
    /// Its row and its quad in the tile.
    place: [Value; 2],
    /// Whether the tile has such a quad, as the threads may not divide them.
    is_needed: Value,
    /// How far it is along the swept index.
    ahead: Value,
    /// Where its other indices lead, and whether they are in range.
    fixed: Cursor,
    exists: Value,
}

impl Copier {
    /// For one matrix of `factor`, in a group of `threads`. The index that is not `swept` starts from `first`.
    pub(crate) fn new(
        tile: SharedTile,
        factor: &Matrices,
        batch: Value,
        swept: usize,
        first: Value,
        threads: u32,
    ) -> Self {
        let source = factor.bind();
        let other = if swept == ROW { COLUMN } else { ROW };
        let total = tile.rows * tile.quads;
        let matrix = source.matrix(batch);
        let len = ir::size(factor.shape()[other]);
        let copy = |start: u32| {
            let index = ir::thread() + start;
            let place @ [row, quad] = [index / tile.quads, index % tile.quads];
            let column = quad * in_quad(tile.dtype);
            let (ahead, line) = if swept == ROW { (row, first + column) } else { (column, first + row) };
            let is_needed = if start + threads <= total { true.into() } else { index.lt(total) };
            QuadCopy { place, is_needed, ahead, fixed: matrix + source.along(other, line), exists: line.lt(len) }
        };
        let copies = (0..total).step_by(threads as usize).map(copy).collect();
        Self { tile, source, swept, copies }
    }

    /// Starts to fill `stage` from `first` of the swept index. From `end` on, and outside the factor, it gets zeros.
    fn start(&self, stage: Value, first: Value, end: Value) {
        for copy in &self.copies {
            ir::when(copy.is_needed, || {
                let at = first + copy.ahead;
                let target = self.tile.place(stage, copy.place[0], copy.place[1]);
                let cursor = copy.fixed + self.source.along(self.swept, at);
                self.source.copy_quad(cursor, copy.exists & at.lt(end), self.tile.shared, target);
            });
        }
    }
}

/// Runs `body` with the stage and the start of each `step` of `range`, while the next steps' tiles are on their way.
pub(crate) fn pipeline(
    copiers: &[Copier],
    stages: u32,
    range: std::ops::Range<Value>,
    step: u32,
    body: impl FnOnce(Value, Value),
) {
    let start = |stage: Value, first: Value| {
        copiers.iter().for_each(|copier| copier.start(stage, first, range.end));
        ir::commit_copies();
    };
    (0..stages - 1).for_each(|stage| start(stage.into(), range.start + stage * step));
    let stage = Local::new(0.into());
    ir::for_range(range.start, range.end, step, |first| {
        ir::wait_for_copies(stages - 2);
        // It also tells that all have read the stage before, which is filled next.
        ir::barrier();
        let now = stage.get();
        start((now + (stages - 1)) % stages, first + (stages - 1) * step);
        body(now, first);
        stage.set((now + 1) % stages);
    });
    ir::wait_for_copies(0);
}

/// The sums that a warp has for 16 rows and 8 columns; see [`ir::multiply_add`].
#[derive(Clone, Copy)]
pub(crate) struct WarpSums(pub(crate) [Local; 4]);

impl WarpSums {
    pub(crate) fn zeros() -> Self {
        Self([(); 4].map(|()| Local::new(Value::constant(0.0, Type::F32))))
    }

    /// Adds to each of `pair` the product of `left` with its half of a right fragment.
    pub(crate) fn add_products(pair: &[Self], dtype: Dtype, left: [Value; 4], right: [Value; 4]) {
        for (Self(sums), right) in pair.iter().zip(right.as_chunks().0) {
            let results = ir::multiply_add(dtype, left, *right, sums.map(Local::get));
            sums.iter().zip(results).for_each(|(sum, result)| sum.set(result));
        }
    }

    /// The row and the column of the thread's sum number `at`.
    pub(crate) fn place(at: usize) -> [Value; 2] {
        let lane = ir::thread() % WARP;
        [lane / 4 + 8 * (at as u32 / 2), lane % 4 * 2 + at as u32 % 2]
    }
}
