//! Reading and writing at positions that an `I64` array holds.
//!
//! Writes that may meet are sorted by position first, so that they need no atomics and their result is repeatable.

use gannet_kernels::map::compute_type;
use gannet_kernels::{Dims, Dtype, Layout};

use super::copy::{copy, generate};
use super::lane::{Lane, around, lanes_of, place_in_lane};
use super::scan::Scanner;
use super::sort::Sort;
use crate::ir::{self, Buffer, Local, Type, Value};
use crate::{Array, Result, Script};

/// The most writes to a lane that one thread makes in turn, with no sorting.
const FEW_WRITES: usize = 32;

/// Puts the slices of `source` along `axis` that `index` names into the row-major `output`, where the axes of `index`
/// stand for that one. Negative indices count from the end if `wraps`, and else are errors.
pub fn select(script: &mut Script, source: Array, axis: usize, index: Array, wraps: bool, output: Array) -> Result {
    let [outer, len, inner] = around(source.shape(), axis);
    generate(script, "index_select", output.numel(), &[output], |flat| {
        let (lane, slice) = place_in_lane(flat, [outer, index.numel(), inner]);
        let index = Buffer::new(index);
        let (position, _) = ir::check_index(index.load(index.nth(slice)), len, wraps);
        vec![Lane::new(source, axis, lane).load_bits(position)]
    })
}

/// The lanes along `axis` of `array` that an index of `shape` reaches.
fn reached(array: Array, axis: usize, shape: &[usize]) -> Array {
    let others = (0..shape.len()).filter(|&other| other != axis);
    array.with_layout(others.fold(array.layout, |layout, other| layout.slice(other, 0, shape[other], 1)))
}

/// Puts the elements of `source` at the positions along `axis` in `index` into the row-major `output`.
pub fn gather(script: &mut Script, source: Array, axis: usize, index: Array, output: Array) -> Result {
    let source = reached(source, axis, index.shape());
    let shape = around(index.shape(), axis);
    generate(script, "gather", output.numel(), &[output], |flat| {
        let index = Buffer::new(index);
        let (position, _) = ir::check_index(index.load(index.nth(flat)), source.shape()[axis], true);
        vec![Lane::new(source, axis, place_in_lane(flat, shape).0).load_bits(position)]
    })
}

/// [`scatter`] of whole slices, by a 1-D index. After an error nothing has been written over `initial`.
pub fn scatter_slices(script: &mut Script, add: bool, inputs: [Array; 3], axis: usize, output: Array) -> Result {
    let [initial, index, source] = inputs;
    let mut strides = vec![0; source.layout.rank()];
    strides[axis] = index.layout.strides()[0];
    let layout = Layout::strided(source.shape(), &strides, index.layout.offset()).expect("it repeats the index");
    scatter(script, add, [initial, index.with_layout(layout), source], axis, output)
}

/// `output` is `initial`, which it may be, with each element of `source` at its position along `axis` in `index`, or
/// added there. Of elements written to one position the last stays.
pub fn scatter(script: &mut Script, add: bool, inputs: [Array; 3], axis: usize, output: Array) -> Result {
    let [initial, index, source] = inputs;
    if initial != output {
        copy(script, initial, output)?;
    }
    if source.numel() == 0 {
        return Ok(());
    }
    let writes = Writes { axis, index, source, output: reached(output, axis, source.shape()) };
    // A half float would be rounded after each term.
    if source.shape()[axis] <= FEW_WRITES && !(add && output.dtype.size_of() < 4) {
        return writes.in_turn(script, add);
    }
    let sorted = writes.sorted(script)?;
    if add { writes.add(script, sorted) } else { writes.replace(script, sorted) }
}

/// Three arrays with the same lanes along an axis.
struct Writes {
    axis: usize,
    index: Array,
    source: Array,
    output: Array,
}

impl Writes {
    fn shape(&self) -> [usize; 3] {
        around(self.source.shape(), self.axis)
    }

    fn checked(&self, index: Value) -> (Value, Value) {
        ir::check_index(index, self.output.shape()[self.axis], true)
    }

    fn in_turn(&self, script: &mut Script, add: bool) -> Result {
        let lanes = lanes_of(self.shape());
        script.for_each("scatter", lanes.count, |lane| {
            let [index, source, output] = [self.index, self.source, self.output].map(|x| Lane::new(x, self.axis, lane));
            let len = ir::size(lanes.len);
            let all_valid = Local::new(true.into());
            ir::for_range(0, len, 1, |at| all_valid.set(all_valid.get() & self.checked(index.load(at)).1));
            ir::for_range(0, all_valid.get().select(len, 0), 1, |at| {
                let (position, _) = self.checked(index.load(at));
                if add {
                    let total = output.load(position);
                    output.store(position, total + source.load(at).to(total.ty));
                } else {
                    output.store_bits(position, source.load_bits(at));
                }
            });
        })
    }

    /// Each lane's positions in rising order, with -1 for a bad index, and where along the lane each came from.
    /// Lanes that repeat one index are sorted once.
    fn sorted(&self, script: &mut Script) -> Result<[Array; 2]> {
        let (axis, layout) = (self.axis, self.index.layout);
        let others = || (0..layout.rank()).filter(|&other| other != axis);
        let repeated = others().filter(|&other| layout.strides()[other] == 0);
        let distinct = self.index.with_layout(repeated.fold(layout, |layout, other| layout.slice(other, 0, 1, 1)));
        let rows = Layout::ordered(distinct.shape(), &others().chain([axis]).collect::<Dims>());
        let rows = rows.expect("it is no larger than the index");
        let sorted = [script.scratch_in(Dtype::I32, rows)?, script.scratch_in(Dtype::I32, rows)?];
        let len = layout.shape()[axis];
        let key = |row, at| {
            let (position, valid) = self.checked(Lane::new(distinct, axis, row).load(at));
            valid.select(position.to(Type::I32), -1.0)
        };
        Sort { rows: distinct.numel() / len, len, keep: len, keys: Dtype::I32 }.run(
            script,
            &key,
            &|row, rank, entry| {
                let cell = row * ir::size(len) + rank;
                sorted.into_iter().zip(entry).for_each(|(array, value)| Buffer::new(array).store(cell, value));
            },
        )?;
        Ok(sorted.map(|array| array.with_layout(rows.broadcast_to(layout.shape()).expect("it was cut from that"))))
    }

    fn open(&self, [positions, origins]: [Array; 2], lane: Value) -> [Lane; 4] {
        [positions, origins, self.source, self.output].map(|array| Lane::new(array, self.axis, lane))
    }

    /// Calls `write` with the sorted position at `rank`, if it is the last of its equals and its lane is valid.
    fn if_last(&self, positions: &Lane, rank: Value, write: impl FnOnce(Value)) {
        let position = positions.load(rank);
        let last = ir::size(self.shape()[1] - 1);
        let is_last = rank.eq(last) | positions.load((rank + 1).min(last)).ne(position);
        ir::when(is_last & positions.load(0).ge(0), || write(position.to(Type::U32)));
    }

    fn replace(&self, script: &mut Script, sorted: [Array; 2]) -> Result {
        script.for_each("scatter_sorted", self.source.numel(), |flat| {
            let (lane, rank) = place_in_lane(flat, self.shape());
            let [positions, origins, source, output] = self.open(sorted, lane);
            self.if_last(&positions, rank, |position| {
                output.store_bits(position, source.load_bits(origins.load(rank).to(Type::U32)));
            });
        })
    }

    /// A running sum that starts again at each new position, so the work is spread evenly however they repeat.
    fn add(&self, script: &mut Script, sorted: [Array; 2]) -> Result {
        let dtype = compute_type([self.output.dtype]);
        let combine = |[began, sum]: [Value; 2], [begins, term]: [Value; 2]| {
            [began.max(begins), begins.eq(0).select(sum + term, term)]
        };
        Scanner { dtype, identity: [0.0; 2], combine: &combine }.run(
            script,
            lanes_of(self.shape()),
            &|lane| self.open(sorted, lane),
            &|[positions, origins, source, _], rank| {
                let begins = positions.load(rank).ne(positions.load(rank.max(1) - 1));
                [begins, source.load(origins.load(rank).to(Type::U32))].map(|value| value.to(Type::of(dtype)))
            },
            &|[positions, .., output], rank, [_, [_, sum]]| {
                self.if_last(positions, rank, |position| {
                    output.store(position, output.load(position).to(sum.ty) + sum)
                });
            },
        )
    }
}

/// Writes the indices of the true elements of the row-major `mask` as the rows of `output`, which has one for each.
pub fn nonzero(script: &mut Script, mask: Array, output: Array) -> Result {
    Scanner { dtype: Dtype::I32, identity: [0.0], combine: &|[a], [b]| [a + b] }.run(
        script,
        lanes_of([1, mask.numel(), 1]),
        &|_| Buffer::new(mask),
        &|mask, flat| [mask.load(flat).to(Type::I32)],
        &|_, flat, [[row], [next]]| {
            let row = row.to(Type::U32);
            ir::when(next.to(Type::U32).ne(row) & row.lt(ir::size(output.shape()[0])), || {
                let output = Buffer::new(output);
                let first = row * mask.layout.rank() as u32;
                (0..).zip(ir::unravel(flat, mask.shape())).for_each(|(axis, index)| output.store(first + axis, index));
            });
        },
    )
}
