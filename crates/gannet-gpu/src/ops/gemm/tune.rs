//! Choosing a tile: by timing the candidates once for each device and class of product, and remembering the winner.

use std::collections::HashMap;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::{LazyLock, Mutex, PoisonError};
use std::time::{Duration, Instant};

use gannet_kernels::{Dtype, Layout};

use super::matrices::{COLUMN, ROW};
use super::{Multiplication, Panel, TILES, Tile};
use crate::folders::cache_folder;
use crate::ir::Type;
use crate::ops::copy;
use crate::{AdapterKind, Gpu, Result, Script};

/// The multiplications below which a launch takes longer than the kernel, whatever its tile.
const WORTH_TUNING: usize = 1 << 24;
/// About how long one timing is, so that it outlasts the wait for the device.
const TIMING: Duration = Duration::from_millis(5);
/// A run as long as this is timed only once, so that a slow device is not kept tuning.
const LONG_RUN: Duration = Duration::from_millis(100);
/// How much of the file is read. A longer one is started afresh.
const MOST_FILE_BYTES: u64 = 1 << 20;

/// The tile for `product`: a tuned one if it is large and the device is real.
pub(super) fn tile_for(gpu: &'static Gpu, product: &Multiplication) -> Tile {
    static TUNER: LazyLock<Tuner> = LazyLock::new(|| Tuner::new(cache_folder().map(|folder| folder.join("tiles.txt"))));
    let class = Class::of(product);
    let worth_it = gpu.adapter().kind != AdapterKind::Software && class.work() >= WORTH_TUNING;
    // A device that cannot run the candidates, say for want of memory, may still run the product.
    let tuned = if worth_it { TUNER.tile(gpu, class).ok() } else { None };
    tuned.unwrap_or_else(|| class.candidates(gpu).take(2).last().expect("the first tile is always a candidate"))
}

/// Products that are alike enough to share a tile.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Class {
    dtypes: [Dtype; 3],
    /// Whether the terms of each factor are neighbours in memory.
    along_depth: [bool; 2],
    /// The batch, rows, columns and depth of the product that is timed for all.
    sizes: [usize; 4],
}

impl Class {
    /// The class of `product`.
    pub(super) fn of(product: &Multiplication) -> Self {
        let Multiplication { left, right, out, .. } = product;
        // Past these sizes a card is full, and the best tile stays the same.
        let [batch, rows, columns] = out.shape().map(usize::next_power_of_two);
        let depth = product.depth();
        let columns = columns.min(((1 << 22) / rows).max(2048)).min(1 << 16);
        let rows = rows.min((1 << 22) / columns);
        let batch = batch.min((1 << 22) / (rows * columns));
        let depth = depth.next_power_of_two().min((1 << 23) / (batch * rows.max(columns)));
        Self {
            dtypes: [left.dtype(), right.dtype(), out.dtype()],
            along_depth: [left.is_closer_along(COLUMN, ROW), right.is_closer_along(ROW, COLUMN)],
            sizes: [batch, rows, columns, depth],
        }
    }

    fn work(self) -> usize {
        self.sizes.iter().product()
    }

    /// The tiles that fit the device, and that are not mostly outside the output.
    fn candidates(self, gpu: &Gpu) -> impl Iterator<Item = Tile> {
        let filled = move |tile: &Tile| (0..2).all(|side| tile.size[side] as usize <= self.sizes[1 + side].max(32));
        TILES.into_iter().filter(filled).filter(move |tile| tile.fits(gpu.capabilities(), Type::of(self.dtypes[2])))
    }

    fn fastest(self, gpu: &'static Gpu) -> Result<Tile> {
        let [batch, rows, columns, depth] = self.sizes;
        let shapes = [[batch, rows, depth], [batch, depth, columns], [batch, rows, columns]];
        let row_major = [self.along_depth[0], !self.along_depth[1], true];
        let operands = |script: &mut Script| {
            let mut given = |at: usize| {
                let layout = Layout::ordered(&shapes[at], if row_major[at] { &[0, 1, 2] } else { &[0, 2, 1] });
                script.given_whole(self.dtypes[at], layout.expect("a class is small"))
            };
            Ok([given(0)?, given(1)?, given(2)?])
        };
        let (mut filling, mut memories) = (Script::new(gpu), Vec::new());
        for array in operands(&mut filling)? {
            memories.push(gpu.allocate(array.numel() * array.dtype.size_of())?);
            copy::fill(&mut filling, 1.0, array)?;
        }
        let regions: Vec<_> = memories.iter().map(|memory| memory.at(0)).collect();
        gpu.run(&filling, &regions)?;

        let time = |script: &Script, runs: usize| {
            let start = Instant::now();
            (0..runs).try_for_each(|_| gpu.run(script, &regions))?;
            gpu.runtime().synchronize().map(|()| start.elapsed())
        };
        let mut timed = Vec::new();
        for tile in self.candidates(gpu) {
            let mut script = Script::new(gpu);
            let [a, b, out] = operands(&mut script)?;
            Multiplication::of(a, b, None, out)?.run_tiled(&mut script, tile, Panel::unrolled_on(gpu))?;
            time(&script, 1)?;
            timed.push((Duration::MAX, tile, script));
        }
        let one_run = time(&timed[0].2, 1)?;
        let runs = (TIMING.div_duration_f32(one_run) as usize).clamp(1, 16);
        // In rounds, so that a clock that is still rising favours no candidate.
        for _ in 0..if one_run < LONG_RUN { 3 } else { 1 } {
            for (best, _, script) in &mut timed {
                *best = time(script, runs)?.min(*best);
            }
        }
        Ok(timed.iter().min_by_key(|entry| entry.0).expect("the first tile is always a candidate").1)
    }
}

/// The tiles that have won, in memory and as lines of a file. Trouble with that file only costs another timing.
pub(super) struct Tuner {
    file: Option<PathBuf>,
    /// The name of the tile for each device and class.
    known: Mutex<HashMap<String, String>>,
}

fn name(Tile { size, block, depth }: Tile) -> String {
    format!("{}x{}x{depth} by {}x{}", size[0], size[1], block[0], block[1])
}

/// The start of the file at `path`, or nothing if it cannot be read.
fn read(path: &Path) -> Vec<u8> {
    let mut bytes = Vec::new();
    if path.is_file() {
        let _ = std::fs::File::open(path).and_then(|file| file.take(MOST_FILE_BYTES).read_to_end(&mut bytes));
    }
    bytes
}

impl Tuner {
    /// A tuner that knows what `file` says.
    pub(super) fn new(file: Option<PathBuf>) -> Self {
        let bytes = file.as_deref().map(read).unwrap_or_default();
        let text = String::from_utf8_lossy(&bytes);
        let entries = text.lines().filter_map(|line| line.rsplit_once(" = "));
        Self { file, known: Mutex::new(entries.map(|(key, tile)| (key.into(), tile.into())).collect()) }
    }

    /// The fastest tile for `class` on `gpu`, which is timed unless it is known.
    pub(super) fn tile(&self, gpu: &'static Gpu, class: Class) -> Result<Tile> {
        let adapter = gpu.adapter();
        let Class { dtypes, along_depth, sizes } = class;
        let version = env!("CARGO_PKG_VERSION");
        let key = format!("{version} {:?} {:?} {dtypes:?} {along_depth:?} {sizes:?}", adapter.name, adapter.driver);
        // Held while timing, so that two timings do not disturb each other.
        let mut known = self.known.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(tile) = known.get(&key).and_then(|known| class.candidates(gpu).find(|&tile| name(tile) == *known)) {
            return Ok(tile);
        }
        let tile = class.fastest(gpu)?;
        let _ = self.append(&format!("{key} = {}\n", name(tile)));
        known.insert(key, name(tile));
        Ok(tile)
    }

    /// The file is read anew, to keep what other processes have added to it.
    fn append(&self, line: &str) -> std::io::Result<()> {
        let Some(path) = self.file.as_ref().filter(|path| path.is_file() || !path.exists()) else { return Ok(()) };
        path.parent().map_or(Ok(()), std::fs::create_dir_all)?;
        let mut lines = read(path);
        if lines.len() as u64 == MOST_FILE_BYTES {
            lines.clear();
        }
        lines.extend(line.bytes());
        gannet_fs::replace(path, &lines)
    }
}
