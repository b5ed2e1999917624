//! LSTM and GRU layers over a whole sequence, given the input's share of the gates.
//!
//! The weight is packed once for all steps. A step is one hand-off, whose tasks each multiply for a block of units and
//! run the cell on that at once. Arrays are contiguous, and all `F32` or all `F64`.

mod cells;

use std::ops::Range;

use cells::{BackwardRow, ForwardRow};

use crate::buffer::Scratch;
use crate::gemm::{self, Matrix, Product, Strip, pack, panel_width};
use crate::pool::{self, Shared};
use crate::ranges::{spaced_stride, steps};
use crate::reduce::{Fold, reduce};
use crate::simd::Float;
use crate::{ArrayMut, ArrayRef, Layout, Result};

/// The terms summed in registers, whose part of a panel stays in the L1 cache.
const DEPTH: usize = 128;
/// The most rows in a task.
const BAND: usize = 48;

/// Which layer. The gates are in PyTorch's order.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Cell {
    /// It saves the input, forget, cell and output gates, and the cell state.
    Lstm,
    /// It saves the reset, update and new gates, and the hidden state's share of the last.
    Gru,
}

impl Cell {
    /// How many gates each unit has.
    pub fn gates(self) -> usize {
        if self == Self::Lstm { 4 } else { 3 }
    }

    /// How many values a backward pass needs of each unit at each step.
    pub fn saved(self) -> usize {
        self.gates() + 1
    }
}

/// What both passes take.
#[derive(Clone, Copy)]
pub struct Layer<'a> {
    /// Which one.
    pub cell: Cell,
    /// `[units, gates * units]`.
    pub weight: ArrayRef<'a>,
    /// The hidden state before the first step, `[batch, units]`.
    pub hidden: ArrayRef<'a>,
    /// The same of an LSTM's cell state.
    pub memory: Option<ArrayRef<'a>>,
}

/// Where [`forward`] writes.
pub struct Outputs<'a> {
    /// `[batch, length, units]`.
    pub hidden: ArrayMut<'a>,
    /// An LSTM's last cell state.
    pub memory: Option<ArrayMut<'a>>,
    /// `[batch, length, saved * units]`, if there will be a backward pass.
    pub saved: Option<ArrayMut<'a>>,
}

/// Where [`backward`] writes the gradients of [`forward`]'s inputs.
pub struct Gradients<'a> {
    /// Of the input's share of the gates.
    pub driven: ArrayMut<'a>,
    /// Of the first hidden state.
    pub hidden: ArrayMut<'a>,
    /// Of an LSTM's first cell state.
    pub memory: Option<ArrayMut<'a>>,
    /// Of the weight and the bias, if they are wanted.
    pub parameters: Option<[ArrayMut<'a>; 2]>,
}

/// Runs the layer on `driven`, which is `[batch, length, gates * units]` and not empty. Panics if the arrays do not fit.
pub fn forward(layer: Layer, driven: ArrayRef, bias: ArrayRef, out: Outputs) -> Result {
    by_float!(driven.dtype(), forward_as(layer, driven, bias, out))
}

/// The gradients, from the `hidden` and `saved` outputs, the gradient of the former and that of an LSTM's last cell state.
pub fn backward(
    layer: Layer,
    [hidden, saved, grad_hidden]: [ArrayRef; 3],
    at_memory: Option<ArrayRef>,
    out: Gradients,
) -> Result {
    by_float!(hidden.dtype(), backward_as(layer, [hidden, saved, grad_hidden], at_memory, out))
}

/// Evenly spaced rows, which tasks share.
#[derive(Clone, Copy)]
struct Rows<T> {
    first: Shared<T>,
    stride: usize,
}

impl<T: Float> Rows<T> {
    /// Panics unless `array` is `count` contiguous rows of `width`.
    fn of(array: ArrayRef, count: usize, width: usize) -> Self {
        let fits =
            array.layout().is_contiguous() && array.layout().numel() == count * width && array.dtype() == T::DTYPE;
        assert!(fits, "{:?} is not {count} rows of {width}", array.layout());
        Self { first: Shared::new(array.first()), stride: width }
    }

    /// Two sets of `count` rows of `width`, spaced so that they do not compete for a set of the cache.
    fn two(count: usize, width: usize) -> Result<(Scratch<T>, [Self; 2])> {
        let stride = spaced_stride(width);
        let mut room = Scratch::<T>::new(2 * count * stride)?;
        let first = room.as_mut_ptr();
        Ok((room, [0, 1].map(|side| Self { first: Shared::new(first.wrapping_add(side * count * stride)), stride })))
    }

    fn at(self, row: usize, column: usize) -> *mut T {
        self.first.get().wrapping_add(row * self.stride + column)
    }
}

/// A matrix in panels, each of one block of `units` columns of one of its `parts`.
struct Panels<T> {
    packed: Scratch<T>,
    depth: usize,
    blocks: usize,
}

impl<T: Float> Panels<T> {
    /// # Safety
    /// The matrix has `depth` readable rows of `parts * units`.
    unsafe fn new(matrix: Matrix, depth: usize, parts: usize, units: usize) -> Result<Self> {
        let width = panel_width::<T>();
        let blocks = units.div_ceil(panel_width::<T>());
        let mut packed = Scratch::<T>::new(blocks * parts * depth * width)?;
        let first = Shared::new(packed.as_mut_ptr());
        let source = Shared::new(matrix.address);
        let strides = [matrix.row_stride, matrix.column_stride];
        pool::for_ranges(blocks * parts, depth * width, |panels| {
            for panel in panels {
                let (part, unit) = (panel / blocks, panel % blocks * width);
                let source = Matrix::new(source.get().cast::<T>(), strides[0], strides[1]).at(0, part * units + unit);
                // SAFETY: the caller's promise, and this panel is this task's.
                unsafe { pack(source, depth, width.min(units - unit), first.get().add(panel * depth * width), width) };
            }
        });
        Ok(Self { packed, depth, blocks })
    }

    /// Writes `a @ panel + bias` for these rows and units of one part, in rows of a panel's width.
    ///
    /// # Safety
    /// `a` has the rows, `bias` is null or has the units, and `out` has room.
    unsafe fn multiply(&self, a: Rows<T>, block: &Block, part: usize, bias: *const T, out: *mut T) {
        let width = panel_width::<T>();
        let panel = &self.packed[(part * self.blocks + block.units.start / width) * self.depth * width..];
        for terms in steps(0, self.depth, DEPTH) {
            let a = Matrix::new(a.at(block.rows.start, terms.start), a.stride as isize, 1);
            let b = Matrix::new(panel[terms.start * width..].as_ptr(), width as isize, 1);
            let product = Product::new([block.rows.len(), terms.len(), block.units.len()], a, b, out, width as isize);
            // SAFETY: the caller's promise.
            unsafe { Strip::of(&Product { bias, accumulate: terms.start > 0, ..product }).run() };
        }
    }
}

/// Some units, at most a panel's width, of some items of the batch.
struct Block {
    rows: Range<usize>,
    units: Range<usize>,
}

/// Calls `task` for blocks that cover a step, each with room for its sums of all gates.
fn for_blocks<T: Float>(cell: Cell, batch: usize, units: usize, task: &(dyn Fn(Block, *mut T) + Sync)) -> Result {
    let width = panel_width::<T>();
    let across = units.div_ceil(panel_width::<T>());
    let cost = cell.gates() * width * (units / 16 + 8);
    let wanted = pool::task_count(batch * across, cost).min(pool::threads());
    let down = wanted.div_ceil(across).max(batch.div_ceil(BAND)).min(batch);
    // A thread meets the same units at each step, so its part of the weight stays in its cache.
    pool::try_for_ranges(across * down, batch.div_ceil(down) * cost, |blocks| {
        let mut sums = Scratch::<T>::new(cell.gates() * BAND * width)?;
        for block in blocks {
            let unit = block / down * width;
            task(
                Block { rows: pool::share(batch, down, block % down), units: unit..units.min(unit + width) },
                sums.as_mut_ptr(),
            );
        }
        Ok(())
    })
}

fn forward_as<T: Float>(layer: Layer, driven: ArrayRef, bias: ArrayRef, out: Outputs) -> Result {
    let (cell, &[batch, length, units]) = (layer.cell, out.hidden.shape()) else { panic!("the output has three axes") };
    let wide = cell.gates() * units;
    let width = panel_width::<T>();
    let is_lstm = cell == Cell::Lstm;
    assert!(layer.memory.is_some() == is_lstm && out.memory.is_some() == is_lstm, "only an LSTM has a cell state");
    let (driven, bias) = (Rows::<T>::of(driven, batch * length, wide), Rows::<T>::of(bias, 1, wide));
    let first = Rows::of(layer.hidden, batch, units);
    let hidden = Rows::<T>::of(out.hidden.view(), batch * length, units);
    let saved = out.saved.map(|saved| Rows::<T>::of(saved.view(), batch * length, cell.saved() * units));
    let memories =
        layer.memory.zip(out.memory).map(|(old, new)| [old, new.view()].map(|x| Rows::<T>::of(x, batch, units)));
    let weight = Matrix::new(Rows::<T>::of(layer.weight, units, wide).at(0, 0), wide as isize, 1);
    // SAFETY: the weight's shape has been checked.
    let panels = unsafe { Panels::<T>::new(weight, units, cell.gates(), units)? };
    let (_room, states) = Rows::<T>::two(batch, units)?;
    for step in 0..length {
        let (before, after) = (if step == 0 { first } else { states[step % 2] }, states[1 - step % 2]);
        let [old_memory, memory] =
            memories.map_or([after; 2], |[first, last]| [if step == 0 { first } else { last }, last]);
        // SAFETY: the shapes have been checked; a block writes only its own units, and reads others only of `before`.
        for_blocks::<T>(cell, batch, units, &|block, sums| unsafe {
            let unit = block.units.start;
            for gate in 0..cell.gates() {
                panels.multiply(before, &block, gate, bias.at(0, gate * units + unit), sums.add(gate * BAND * width));
            }
            for (place, row) in block.rows.enumerate() {
                let line = row * length + step;
                cells::forward(&ForwardRow {
                    cell,
                    len: block.units.len(),
                    apart: units,
                    driven: driven.at(line, unit),
                    recurrent: sums.add(place * width),
                    recurrent_apart: BAND * width,
                    old: if is_lstm { old_memory } else { before }.at(row, unit),
                    memory: memory.at(row, unit),
                    hidden: [hidden.at(line, unit), after.at(row, unit)],
                    saved: saved.map(|saved| saved.at(line, unit)),
                });
            }
        })?;
    }
    Ok(())
}

fn backward_as<T: Float>(
    layer: Layer,
    [hidden, saved, grad_hidden]: [ArrayRef; 3],
    at_memory: Option<ArrayRef>,
    out: Gradients,
) -> Result {
    let (cell, &[batch, length, units]) = (layer.cell, hidden.shape()) else { panic!("the output has three axes") };
    let wide = cell.gates() * units;
    let width = panel_width::<T>();
    let lines = batch * length;
    let is_lstm = cell == Cell::Lstm;
    let has_memory = [layer.memory.is_some(), at_memory.is_some(), out.memory.is_some()];
    assert!(has_memory == [is_lstm; 3], "only an LSTM has a cell state");
    let of_batch = |array: ArrayRef| Rows::<T>::of(array, batch, units);
    let [hidden, grad_hidden] = [hidden, grad_hidden].map(|x| Rows::<T>::of(x, lines, units));
    let saved = Rows::<T>::of(saved, lines, cell.saved() * units);
    let first = of_batch(layer.hidden);
    let for_first = of_batch(out.hidden.view());
    let for_driven = Rows::<T>::of(out.driven.view(), lines, wide);
    let first_memory = layer.memory.map_or(first, of_batch);
    // What passes from step to step without the weight: the gradient of the cell state, or a GRU's of the kept state.
    let direct = out.memory.map_or(for_first, |memory| of_batch(memory.view()));
    let last_direct = at_memory.map(of_batch);
    let weight = Matrix::new(Rows::<T>::of(layer.weight, units, wide).at(0, 0), 1, wide as isize);
    // SAFETY: the weight's shape has been checked.
    let panels = unsafe { Panels::<T>::new(weight, wide, 1, units)? };
    let (_room, slopes) = Rows::<T>::two(batch, wide)?;
    let mut earlier = Scratch::<T>::new(lines * units)?;
    let mut own_slopes = Scratch::<T>::new(if is_lstm { 0 } else { lines * wide })?;
    let before = Rows { first: Shared::new(earlier.as_mut_ptr()), stride: units };
    let for_recurrent =
        if is_lstm { for_driven } else { Rows { first: Shared::new(own_slopes.as_mut_ptr()), stride: wide } };
    for step in (0..length).rev() {
        let is_last = step + 1 == length;
        // SAFETY: the shapes have been checked; a block writes only its own units, and reads others only of a later step.
        for_blocks::<T>(cell, batch, units, &|block, sums| unsafe {
            let (unit, len) = (block.units.start, block.units.len());
            if !is_last {
                panels.multiply(slopes[1 - step % 2], &block, 0, std::ptr::null(), sums);
            }
            for (place, row) in block.rows.enumerate() {
                let line = row * length + step;
                let old_hidden = if step == 0 { first.at(row, unit) } else { hidden.at(line - 1, unit) };
                let old_memory = if step == 0 { first_memory.at(row, unit) } else { saved.at(line - 1, wide + unit) };
                before.at(line, unit).copy_from_nonoverlapping(old_hidden, len);
                cells::backward(&BackwardRow {
                    cell,
                    len,
                    apart: units,
                    saved: saved.at(line, unit),
                    old: if is_lstm { old_memory } else { old_hidden },
                    grad_hidden: grad_hidden.at(line, unit),
                    grad_through_weight: (!is_last).then(|| sums.add(place * width).cast_const()),
                    old_direct: if is_last { last_direct } else { Some(direct) }
                        .map(|rows| rows.at(row, unit).cast_const()),
                    direct: direct.at(row, unit),
                    driven: for_driven.at(line, unit),
                    recurrent: [for_recurrent.at(line, unit), slopes[step % 2].at(row, unit)],
                });
            }
        })?;
    }
    // SAFETY: as above.
    for_blocks::<T>(cell, batch, units, &|block, sums| unsafe {
        panels.multiply(slopes[0], &block, 0, std::ptr::null(), sums);
        for (place, row) in block.rows.enumerate() {
            for (column, unit) in block.units.clone().enumerate() {
                let sum = *sums.add(place * width + column);
                let total = for_first.at(row, unit);
                *total = if is_lstm { sum } else { *total + sum };
            }
        }
    })?;

    let Some([for_weight, for_bias]) = out.parameters else { return Ok(()) };
    let matrix = |width| Layout::contiguous(&[lines, width]).expect("it is as large as an array");
    let states_layout = matrix(units).swap_axes(0, 1);
    let slopes_layout = matrix(wide);
    // SAFETY: the steps have written these rows.
    let all_slopes = unsafe { ArrayRef::from_raw(for_recurrent.at(0, 0).cast(), T::DTYPE, &slopes_layout) };
    gemm::matmul(ArrayRef::new(&earlier, T::DTYPE, &states_layout), all_slopes, for_weight, Default::default())?;
    reduce(Fold::Sum, all_slopes, 1, for_bias)
}
