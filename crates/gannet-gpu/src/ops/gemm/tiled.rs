//! The tiled kernel. A group copies a panel of each factor to shared memory, and each of its threads adds their
//! product to a block of sums in registers while the next panels are on their way.

use super::{Loader, Multiplication, Panel, Parts, Target};
use crate::ir::{self, Local, Type, Value};
use crate::{Capabilities, Result, Script};

/// The fewest terms that pay for a part of their own, and the most that stay within the limit on a thread's turns.
const SHORTEST_SPAN: usize = 256;
const LONGEST_SPAN: usize = 1 << 16;
/// About how many sums keep a large card busy.
const BUSY_SUMS: usize = 1 << 20;

/// How the output is dealt to groups and threads. It has no effect on the result.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Tile {
    /// The rows and columns of a group.
    pub(super) size: [u32; 2],
    /// The rows and columns of a thread: multiples of 4.
    pub(super) block: [u32; 2],
    /// The terms between two barriers.
    pub(super) depth: u32,
}

/// The tiles to choose from, smallest first. The first fits every device.
pub(super) const TILES: [Tile; 7] = [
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
    pub(super) fn fits(self, capabilities: &Capabilities, ty: Type) -> bool {
        self.bytes(ty) <= capabilities.shared_bytes && self.block[0] * self.block[1] * ty.size() <= 256
    }
}

/// The terms in each part of `product`.
pub(super) fn span(product: &Multiplication) -> usize {
    let [batch, rows, columns] = product.out.shape();
    let depth = product.depth();
    let sums = batch.saturating_mul(rows.next_multiple_of(32) * columns.next_multiple_of(32));
    let parts = (BUSY_SUMS / sums).min(depth / SHORTEST_SPAN).max(depth.div_ceil(LONGEST_SPAN));
    depth.div_ceil(parts).next_multiple_of(Panel::DEEPEST as usize)
}

pub(super) fn launch(script: &mut Script, parts: &Parts, tile: Tile, unrolled: u32) -> Result {
    let product = parts.product;
    let ty = parts.product.sum_type();
    let Tile { size, block, depth } = tile;
    let batch = product.left.shape()[0];
    let [_, rows, columns] = product.out.shape();
    let tiles = [parts.count, batch, rows.div_ceil(size[0] as usize), columns.div_ceil(size[1] as usize)];
    // With room for two steps, the next is stored while others still read this one, which saves a barrier.
    let stages = if 2 * tile.bytes(ty) <= script.capabilities().shared_bytes { 2 } else { 1 };
    script.launch("product", tiles.iter().product(), tile.threads(), || {
        let place = ir::unravel(ir::group(), &tiles);
        let corner = [place[2] * size[0], place[3] * size[1]];
        let (first, end) = parts.range(place[0]);
        let factors = product.factors();
        let panels = [0, 1].map(|side| Panel::new(ty, size[side], block[side], depth, stages));
        let loaders =
            [0, 1].map(|side| Loader::new(panels[side], &factors[side], place[1], corner[side], tile.threads()));
        let own = [ir::thread() / (size[1] / block[1]), ir::thread() % (size[1] / block[1])];
        let sums: Vec<_> = (0..block[0] * block[1]).map(|_| Local::new(Value::constant(0.0, ty))).collect();

        let stage = Local::new(0.into());
        loaders.iter().for_each(|loader| loader.store(0.into(), loader.fetch(first, end)));
        ir::barrier();
        // Padded alike for all tiles, so that they add the very same terms.
        ir::for_range(first, (end + (Panel::DEEPEST - 1)) & !(Panel::DEEPEST - 1), depth, |step| {
            let fetched = loaders.each_ref().map(|loader| loader.fetch(step + depth, end));
            let now = stage.get();
            Panel::multiply(panels, now, own, &sums, unrolled);
            if stages == 1 {
                ir::barrier();
            }
            let next = (now + 1) % stages;
            loaders.iter().zip(fetched).for_each(|(loader, fetched)| loader.store(next, fetched));
            stage.set(next);
            ir::barrier();
        });

        let [rows, columns] = [0, 1].map(|side| panels[side].lines(corner[side] + own[side]));
        let sum = |row: usize, column: usize| sums[row * columns.len() + column].get();
        Target::new(product).store_grid(place[0] * ir::size(batch) + place[1], [&rows, &columns], sum);
    })
}
