//! A stable merge sort: tiles in shared memory, and then a pass for each doubling.
//!
//! Every entry finds its own place in a merge by bisecting the other run, so no thread waits for another.

use gannet_kernels::Dtype;

use super::lane::Lane;
use crate::ir::{self, Buffer, Local, Operand, Shared, Type, Value};
use crate::{Array, Result, Script};

const THREADS: u32 = 256;
/// The entries that a group sorts by itself: 12 KiB with 64-bit keys.
const TILE: u32 = 1024;

/// The first `U32` below `len` for which `holds` does not, or `len`. It holds for all before that and none after.
pub fn partition_point(len: impl Operand, holds: impl Fn(Value) -> Value) -> Value {
    let low = Local::new(0.into());
    let high = Local::new(len.of_type(Type::U32));
    ir::repeat(|| {
        let (from, to) = (low.get(), high.get());
        ir::leave_if(from.ge(to));
        let middle = (from + to) >> 1;
        let is_before = holds(middle);
        low.set(is_before.select(middle + 1, from));
        high.set(is_before.select(to, middle));
    });
    low.get()
}

/// How many of the `len` keys of the other run come before `key`, which is in the second run if `is_second`.
fn preceding(key: Value, is_second: Value, len: Value, other: impl Fn(Value) -> Value) -> Value {
    partition_point(len, |at| {
        let other = other(at);
        other.lt(key) | (is_second & other.eq(key))
    })
}

/// Rows to sort by rising keys. None of the numbers is 0.
#[derive(Clone, Copy)]
pub struct Sort {
    /// How many rows.
    pub rows: usize,
    /// The keys in each.
    pub len: usize,
    /// How many of the smallest are wanted.
    pub keep: usize,
    /// `I32` or `I64`.
    pub keys: Dtype,
}

/// A key and the index in its row that it came from.
type Entry = [Value; 2];

/// Takes a row, a place in its order, and the entry there.
type Emit<'a> = &'a dyn Fn(Value, Value, Entry);

/// The sorted runs between two passes, each cut to the entries that may still be wanted.
struct Runs {
    /// The keys of a row that each run covers.
    width: usize,
    /// `[rows, runs in a row, entries in a run]`.
    shape: [usize; 3],
    /// Keys and indices, unless each row is one run, which is then the result.
    arrays: Option<[Array; 2]>,
}

impl Runs {
    fn new(script: &mut Script, sort: Sort, width: usize) -> Result<Self> {
        let shape = [sort.rows, sort.len.div_ceil(width), sort.keep.min(width)];
        let mut arrays = None;
        if shape[1] > 1 {
            arrays = Some([script.scratch(sort.keys, &shape)?, script.scratch(Dtype::I32, &shape)?]);
        }
        Ok(Self { width, shape, arrays })
    }

    fn start(&self, row: Value, run: Value) -> Value {
        (row * ir::size(self.shape[1]) + run) * ir::size(self.shape[2])
    }

    fn put(&self, [row, run, rank]: [Value; 3], entry: Entry, emit: Emit) {
        ir::when(rank.lt(ir::size(self.shape[2])), || match self.arrays {
            None => emit(row, rank, entry),
            Some(arrays) => {
                let position = self.start(row, run) + rank;
                arrays.into_iter().zip(entry).for_each(|(array, value)| Buffer::new(array).store(position, value));
            }
        });
    }
}

impl Sort {
    /// Sorts `key(row, index)`, and hands each of the entries kept to `emit`.
    pub fn run(self, script: &mut Script, key: &dyn Fn(Value, Value) -> Value, emit: Emit) -> Result {
        let mut runs = Runs::new(script, self, self.len.next_power_of_two().min(TILE as usize))?;
        self.sort_tiles(script, key, &runs, emit)?;
        while let Some(arrays) = runs.arrays {
            let merged = Runs::new(script, self, 2 * runs.width)?;
            script.for_each("merge", runs.shape.iter().product(), |flat| {
                let place = ir::unravel(flat, &runs.shape);
                let [keys, indices] = arrays.map(Buffer::new);
                let row = place[0];
                let run = place[1];
                let rank = place[2];
                let len = ir::size(self.len);
                let entries = |run: Value| (len - (run * ir::size(runs.width)).min(len)).min(ir::size(runs.shape[2]));
                ir::when(rank.lt(entries(run)), || {
                    let key = keys.load(flat);
                    let other = runs.start(row, run ^ 1);
                    let rank = rank + preceding(key, (run & 1).eq(1), entries(run ^ 1), |at| keys.load(other + at));
                    merged.put([row, run >> 1, rank], [key, indices.load(flat).to(Type::U32)], emit);
                });
            })?;
            runs = merged;
        }
        Ok(())
    }

    /// Makes the first runs. Short rows share a tile, each padded with keys that stay last.
    fn sort_tiles(self, script: &mut Script, key: &dyn Fn(Value, Value) -> Value, runs: &Runs, emit: Emit) -> Result {
        let in_tile = TILE as usize / runs.width;
        script.launch("sort", (self.rows * runs.shape[1]).div_ceil(in_tile), THREADS, || {
            let (ty, width) = (Type::of(self.keys), ir::size(runs.width));
            let (keys, indices) = (Shared::new(ty, TILE), Shared::new(Type::U32, TILE));
            let for_cells = |body: &dyn Fn(Value, [Value; 3], Value, Value)| {
                ir::for_range(ir::thread(), TILE, THREADS, |cell| {
                    let place = ir::unravel(ir::group() * ir::size(in_tile) + cell / width, &runs.shape[..2]);
                    let rank = cell & (width - 1);
                    let index = place[1] * width + rank;
                    let exists = place[0].lt(ir::size(self.rows)) & index.lt(ir::size(self.len));
                    body(cell, [place[0], place[1], rank], index, exists);
                });
            };
            for_cells(&|cell, [row, ..], index, exists| {
                ir::branch(exists, || keys.store(cell, key(row, index)), || keys.store(cell, f64::INFINITY));
                indices.store(cell, index);
            });
            ir::barrier();
            ir::for_range(0, ir::word(runs.width.ilog2()), 1, |level| {
                let len = Value::from(1) << level;
                let moved = |cell: Value| {
                    let key = keys.load(cell);
                    let rank = cell & (len - 1);
                    let (own, other) = (cell - rank, (cell - rank) ^ len);
                    let rank = rank + preceding(key, own.gt(other), len, |at| keys.load(other + at));
                    (own.min(other) + rank, key, indices.load(cell))
                };
                let moves: Vec<_> = (0..TILE).step_by(THREADS as usize).map(|at| moved(ir::thread() + at)).collect();
                ir::barrier();
                for (cell, key, index) in moves {
                    keys.store(cell, key);
                    indices.store(cell, index);
                }
                ir::barrier();
            });
            for_cells(&|cell, place, _, exists| {
                ir::when(exists, || runs.put(place, [keys.load(cell), indices.load(cell)], emit));
            });
        })
    }
}

/// A signed integer that orders as `value` does, with NaN largest and the zeros equal.
fn key_of(value: Value) -> Value {
    if !value.ty.is_float() {
        return value;
    }
    // From the bits alone, as a comparison may take subnormal numbers for zero.
    let (low, high, ty) = match value.ty {
        Type::F32 => (None, value.bitcast(Type::U32), Type::I32),
        _ => {
            let bits = value.bitcast(Type::U64);
            (Some(bits.to(Type::U32)), (bits >> 32).to(Type::U32), Type::I64)
        }
    };
    let size = low.map_or_else(|| (high & 0x7fff_ffff).to(ty), |low| Value::join(low, high & 0x7fff_ffff));
    value.is_nan().select(Value::constant(f64::INFINITY, ty), (high >> 31).eq(1).select(-size, size))
}

/// Writes to the `I64` array `output` the first positions along `axis` in the order of `input`'s values, as many as
/// fit. Equal values keep their order, and NaN is largest. `input` is `F32`, `F64` or `I64`.
pub fn argsort(script: &mut Script, input: Array, axis: usize, descending: bool, output: Array) -> Result {
    let (len, keep) = (input.shape()[axis], output.shape()[axis]);
    let keys = if input.dtype == Dtype::F32 { Dtype::I32 } else { Dtype::I64 };
    let key = |row, index| {
        let key = key_of(Lane::new(input, axis, row).load(index));
        key ^ ir::number(if descending { -1.0 } else { 0.0 }, key.ty)
    };
    let emit = |row, rank, [_, index]: Entry| Lane::new(output, axis, row).store(rank, index);
    Sort { rows: input.numel() / len, len, keep, keys }.run(script, &key, &emit)
}
