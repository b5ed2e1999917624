//! The tiled kernel. A group copies a panel of each factor to shared memory, and each of its threads adds their
//! product to a block of sums in registers while the next panels are on their way.

use super::matrices::{Bound, COLUMN, Cursor, Fetched, Matrices, ROW};
use super::{Multiplication, Parts, Target};
use crate::ir::{self, Local, Quads, Type, Value};
use crate::{Capabilities, Result, Script};

/// A multiple of every tile's depth. Parts are padded to it, so that all tiles add the very same terms.
const DEEPEST: usize = 16;
/// The fewest terms that pay for a part of their own, and the most that stay within the limit on a thread's turns.
const SHORTEST_SPAN: usize = 256;
const LONGEST_SPAN: usize = 1 << 17;
/// About how many sums keep a large card busy.
const BUSY_SUMS: usize = 1 << 20;

/// How the output is dealt to groups and threads. It has no effect on the result.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Tile {
    /// The rows and columns of a group.
    pub(super) size: [u32; 2],
    /// The rows and columns of a thread: multiples of 4.
    pub(super) block: [u32; 2],
    /// The terms between two barriers.
    pub(super) depth: u32,
}

/// The tiles to choose from, smallest first. The first fits every device.
pub const TILES: [Tile; 7] = [
    Tile { size: [32, 32], block: [4, 4], depth: 16 },
    Tile { size: [64, 64], block: [4, 4], depth: 16 },
    Tile { size: [128, 32], block: [8, 4], depth: 16 },
    Tile { size: [128, 64], block: [8, 8], depth: 8 },
    Tile { size: [64, 128], block: [8, 8], depth: 8 },
    Tile { size: [128, 128], block: [8, 8], depth: 8 },
    Tile { size: [128, 128], block: [8, 8], depth: 16 },
];

impl Tile {
    fn threads(self) -> u32 {
        self.size[0] / self.block[0] * (self.size[1] / self.block[1])
    }

    /// The shared memory of one pair of panels.
    fn bytes(self, ty: Type) -> u32 {
        self.depth * (self.size[0] + self.size[1] + 8) * ty.size()
    }

    /// Whether a device has the shared memory for it, and the registers for its sums of `ty`.
    pub fn fits(self, capabilities: &Capabilities, ty: Type) -> bool {
        self.bytes(ty) <= capabilities.shared_bytes && self.block[0] * self.block[1] * ty.size() <= 256
    }
}

/// The terms in each part of `product`.
pub(super) fn span(product: &Multiplication) -> usize {
    let ([batch, rows, columns], depth) = (product.out.shape(), product.depth());
    let sums = batch.saturating_mul(rows.next_multiple_of(32) * columns.next_multiple_of(32));
    let parts = (BUSY_SUMS / sums).min(depth / SHORTEST_SPAN).max(depth.div_ceil(LONGEST_SPAN));
    depth.div_ceil(parts).next_multiple_of(DEEPEST)
}

/// A factor's lines, which are the left one's rows or the right one's columns, over one step of the depth.
///
/// Each term is a run of quads, and a quad holds lines that are a quarter of the tile apart. Neighbouring threads
/// thus have neighbouring lines, so that their loads and stores coalesce.
struct Panel {
    factor: Bound,
    shared: Quads,
    /// The quads of a term, and from one term to the next. The spare one spreads the terms over the banks.
    quads: u32,
    pitch: u32,
    depth: u32,
    /// The terms that this thread copies.
    terms: Vec<Value>,
    /// For each quad that it copies: which of those terms, its place in the panel, and its lines.
    copies: Vec<(usize, Value, [Cursor; 4])>,
}

impl Panel {
    /// The panel of the `size` rows of `factor` from `first`, with room for `stages` steps.
    fn new(factor: &Matrices, batch: Value, first: Value, size: u32, tile: Tile, ty: Type, stages: u32) -> Self {
        let (bound, quads, depth, threads) = (factor.bind(), size / 4, tile.depth, tile.threads());
        let (matrix, last) = (bound.matrix(batch), ir::size(factor.shape()[ROW] - 1));
        // Lines past the edge repeat the last one, and their sums are dropped.
        let lines =
            |quad: Value| [0, 1, 2, 3].map(|at| matrix + bound.along(ROW, (first + quad + at * quads).min(last)));
        let (turns, pitch) = (0..quads * depth / threads, quads + 1);
        let (terms, copies) = if factor.is_closer_along(COLUMN, ROW) {
            let (term, quad) = (ir::thread() % depth, ir::thread() / depth);
            let own = turns.map(|turn| quad + turn * (threads / depth));
            (vec![term], own.map(|quad| (0, term * pitch + quad, lines(quad))).collect())
        } else {
            let (term, quad) = (ir::thread() / quads, ir::thread() % quads);
            let (terms, lines): (Vec<_>, _) =
                (turns.map(|turn| term + turn * (threads / quads)).collect(), lines(quad));
            let copies = terms.iter().enumerate().map(|(at, &term)| (at, term * pitch + quad, lines)).collect();
            (terms, copies)
        };
        Self { shared: Quads::new(ty, stages * depth * pitch), factor: bound, quads, pitch, depth, terms, copies }
    }

    /// Starts to load this thread's quads of the step from `first`. Terms from `end` on are zero.
    fn fetch(&self, first: Value, end: Value) -> Vec<[Fetched; 4]> {
        let term = |&term: &Value| {
            let term = first + term;
            (self.factor.along(COLUMN, term.min(end - 1)), term.lt(end))
        };
        let terms: Vec<_> = self.terms.iter().map(term).collect();
        let quad = |(term, counts), lines: [Cursor; 4]| lines.map(|line| self.factor.fetch(line + term, counts));
        self.copies.iter().map(|&(at, _, lines)| quad(terms[at], lines)).collect()
    }

    fn store(&self, stage: Value, fetched: Vec<[Fetched; 4]>) {
        for (&(_, place, _), quad) in self.copies.iter().zip(fetched) {
            self.shared.store(stage * (self.depth * self.pitch) + place, quad.map(Fetched::value));
        }
    }

    /// From a thread's first quad to each of those of its `block` lines.
    fn own_quads(&self, block: u32) -> impl Iterator<Item = u32> + use<> {
        (0..self.quads).step_by((self.quads * 4 / block) as usize)
    }

    /// One term of the `block` lines of the thread whose first quad is at `place`.
    fn load(&self, place: Value, term: u32, block: u32) -> Vec<Value> {
        self.own_quads(block).flat_map(|quad| self.shared.load(place + (term * self.pitch + quad))).collect()
    }

    /// The numbers of those lines, from that of the first.
    fn lines(&self, first: Value, block: u32) -> Vec<Value> {
        self.own_quads(block).flat_map(|quad| [0, 1, 2, 3].map(|at| first + (quad + at * self.quads))).collect()
    }
}

pub(super) fn launch(script: &mut Script, parts: &Parts, tile: Tile) -> Result {
    let (product, ty, Tile { size, block, depth }) = (parts.product, parts.product.sum_type(), tile);
    let (batch, [_, rows, columns]) = (product.left.shape()[0], product.out.shape());
    let tiles = [parts.count, batch, rows.div_ceil(size[0] as usize), columns.div_ceil(size[1] as usize)];
    // With room for two steps, the next is stored while others still read this one, which saves a barrier.
    let stages = if 2 * tile.bytes(ty) <= script.capabilities().shared_bytes { 2 } else { 1 };
    script.launch("product", tiles.iter().product(), tile.threads(), || {
        let place = ir::unravel(ir::group(), &tiles);
        let (corner, (first, end)) = ([place[2] * size[0], place[3] * size[1]], parts.range(place[0]));
        let factors = [&product.left, &product.right.clone().transposed()];
        let panels = [0, 1].map(|side| Panel::new(factors[side], place[1], corner[side], size[side], tile, ty, stages));
        let own = [ir::thread() / (size[1] / block[1]), ir::thread() % (size[1] / block[1])];
        let sums: Vec<_> = (0..block[0] * block[1]).map(|_| Local::new(Value::constant(0.0, ty))).collect();

        let stage = Local::new(0.into());
        panels.iter().for_each(|panel| panel.store(0.into(), panel.fetch(first, end)));
        ir::barrier();
        ir::for_range(first, (end + (DEEPEST as u32 - 1)) & !(DEEPEST as u32 - 1), depth, |step| {
            let (fetched, now) = (panels.each_ref().map(|panel| panel.fetch(step + depth, end)), stage.get());
            let places = [0, 1].map(|side| now * (depth * panels[side].pitch) + own[side]);
            let mut values: Vec<_> = sums.iter().map(|sum| sum.get()).collect();
            for term in 0..depth {
                let [left, right] = [0, 1].map(|side| panels[side].load(places[side], term, block[side]));
                for (at, value) in values.iter_mut().enumerate() {
                    *value = left[at / right.len()].mul_add(right[at % right.len()], *value);
                }
            }
            sums.iter().zip(values).for_each(|(sum, value)| sum.set(value));
            if stages == 1 {
                ir::barrier();
            }
            let next = (now + 1) % stages;
            panels.iter().zip(fetched).for_each(|(panel, fetched)| panel.store(next, fetched));
            stage.set(next);
            ir::barrier();
        });

        let (target, height, width) = (Target::new(product), ir::size(rows), ir::size(columns));
        let matrix = target.matrix(place[0] * ir::size(batch) + place[1]);
        let [rows, columns] = [0, 1].map(|side| panels[side].lines(corner[side] + own[side], block[side]));
        let columns: Vec<_> = columns.into_iter().map(|column| (column.lt(width), target.column(column))).collect();
        for (row, sums) in rows.into_iter().zip(sums.chunks(columns.len())) {
            ir::when(row.lt(height), || {
                let row = target.row(matrix, row);
                for (&(exists, column), sum) in columns.iter().zip(sums) {
                    ir::when(exists, || target.store(row, column, sum.get()));
                }
            });
        }
    })
}
