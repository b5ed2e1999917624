//! Sums, products and extremes over any set of axes.
//!
//! Long axes are folded in pieces of a fixed length, and the pieces' results are folded in turn. That tree keeps
//! rounding errors small and gives the same bits on any number of threads.

mod extreme;
mod loops;
mod source;

use smallvec::SmallVec;

use crate::buffer::Scratch;
use crate::pool::{self, Shared};
use crate::{ArrayMut, ArrayRef, Dims, Dtype, Layout, MAX_RANK, Result, copy};
pub use extreme::locate;
use loops::{Foldable, Step, sum_halves};
use source::{Source, with_source};

/// The longest piece of a contiguous axis, and of one whose elements are rows.
const PIECE: usize = 4096;
const PIECE_OF_ROWS: usize = 64;
/// Columns folded together: their running results stay in the first-level cache.
const COLUMNS: usize = 2048;
/// Rows of at most this width are laid side by side, this many at a time, so that they fill whole vectors.
const NARROW: usize = 16;
/// Short rows that have to be packed first are taken together, up to this many elements.
const STAGED_ROWS: usize = 2048;
/// From this length on, a row of half floats is summed where it lies.
const LONG_HALVES: usize = 512;

/// How elements are combined. The extremes propagate NaN, and integers wrap.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Fold {
    /// Their sum.
    Sum,
    /// Their product.
    Product,
    /// The largest.
    Max,
    /// The smallest.
    Min,
}

impl Fold {
    /// The fold of no elements.
    pub fn identity(self) -> f64 {
        match self {
            Self::Sum => 0.0,
            Self::Product => 1.0,
            Self::Max => f64::NEG_INFINITY,
            Self::Min => f64::INFINITY,
        }
    }
}

/// What [`sum_terms`] adds up, for an element `x` and its centre `c`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Term {
    /// `|x - c|`.
    Abs,
    /// `(x - c)²`.
    Square,
    /// `exp(x - c)`.
    Exp,
}

/// Neighbours in memory that are all kept or all folded, as one axis.
#[derive(Clone, Copy)]
struct Run {
    len: usize,
    folded: bool,
}

/// At least one of the runs is folded.
fn runs_of(layout: &Layout, axes: u8) -> SmallVec<[Run; MAX_RANK]> {
    let mut runs = SmallVec::<[Run; MAX_RANK]>::new();
    for axis in layout.memory_order() {
        match (layout.shape()[axis], axes >> axis & 1 == 1, runs.last_mut()) {
            (1, ..) => {}
            (len, folded, Some(run)) if run.folded == folded => run.len *= len,
            (len, folded, _) => runs.push(Run { len, folded }),
        }
    }
    if !runs.iter().any(|run| run.folded) {
        runs.insert(0, Run { len: 1, folded: true });
    }
    runs
}

/// Folds the axes of `input` whose bits are set in `axes`. `out` holds the other axes densely in the same memory order,
/// and has the same dtype or a wider one, to which the elements are converted as they are read.
pub fn reduce(fold: Fold, input: ArrayRef, axes: u8, out: ArrayMut) -> Result {
    fn typed<T: Foldable>(fold: Fold, input: ArrayRef, axes: u8, out: ArrayMut) -> Result {
        let runs = &mut runs_of(input.layout(), axes);
        with_source::<T>(input, out.dtype(), |source| reduce_runs(fold, source, runs, out.into_slice()))
    }
    match out.dtype() {
        Dtype::F32 => typed::<f32>(fold, input, axes, out),
        Dtype::F64 => typed::<f64>(fold, input, axes, out),
        Dtype::I64 => typed::<i64>(fold, input, axes, out),
        Dtype::I32 => typed::<i32>(fold, input, axes, out),
        Dtype::I8 => typed::<i8>(fold, input, axes, out),
        // The least of no booleans is true, not 255.
        Dtype::Bool if input.layout().numel() == 0 && fold == Fold::Min => typed::<u8>(Fold::Product, input, axes, out),
        Dtype::U8 | Dtype::Bool => typed::<u8>(fold, input, axes, out),
        other => unreachable!("nothing is reduced to {other}"),
    }
}

/// A sum as in [`reduce`] of one `term` per element of floats. `centres` broadcasts to `out`, and both are `F32` or
/// `F64`.
pub fn sum_terms(term: Term, input: ArrayRef, centres: ArrayRef, axes: u8, mut out: ArrayMut) -> Result {
    fn typed<T: Foldable>(term: Term, input: ArrayRef, centres: ArrayRef, axes: u8, out: &mut ArrayMut) -> Result {
        let mut runs = runs_of(input.layout(), axes);
        if input.layout().numel() == 0 {
            return reduce_runs::<T>(Fold::Sum, Source::Packed(&[]), &mut runs, out.as_mut_slice());
        }
        let mut packed = Scratch::<T>::new(out.layout().numel())?;
        copy::copy(centres, ArrayMut::new(&mut packed, out.dtype(), &out.layout().packed_in_order()))?;
        // All that lies inside the innermost folded run is kept, so its centres are a row.
        let run = runs.iter().rposition(|run| run.folded).expect("one run is folded");
        let lengths = |length: fn(&Run) -> usize| runs[..run].iter().map(length).collect::<Dims>();
        let rows = Layout::contiguous(&lengths(|run| if run.folded { 1 } else { run.len }))
            .and_then(|kept| kept.broadcast_to(&lengths(|run| run.len)))
            .expect("it is no larger than the input");
        let centres = Centres { values: &packed, rows: &rows };
        with_source(input, out.dtype(), |input| {
            reduce_run(Step::Term(term), input, centres, &mut runs, run, out.as_mut_slice())
        })
    }
    match out.dtype() {
        Dtype::F32 => typed::<f32>(term, input, centres, axes, &mut out),
        _ => typed::<f64>(term, input, centres, axes, &mut out),
    }
}

/// The centres of terms; a plain fold has none.
#[derive(Clone, Copy)]
struct Centres<'a, T> {
    values: &'a [T],
    /// Which row of `values` belongs to each position outside the folded run.
    rows: &'a Layout,
}

impl<'a, T> Centres<'a, T> {
    /// The centres from `column` on in the row of position `outer`.
    fn from(self, outer: usize, inner: usize, column: usize) -> &'a [T] {
        if self.values.is_empty() { &[] } else { &self.values[self.rows.distance(outer) as usize * inner + column..] }
    }
}

fn reduce_runs<T: Foldable>(fold: Fold, input: Source<T>, runs: &mut [Run], out: &mut [T]) -> Result {
    if input.len() == 0 {
        out.fill(T::identity(fold));
        return Ok(());
    }
    let run = (0..runs.len()).filter(|&run| runs[run].folded).max_by_key(|&run| runs[run].len).expect("one is folded");
    reduce_run(Step::Fold(fold), input, Centres { values: &[], rows: &Layout::SCALAR }, runs, run, out)
}

/// Folds one run into its pieces, and then all that is left.
fn reduce_run<T: Foldable>(
    step: Step,
    input: Source<T>,
    centres: Centres<T>,
    runs: &mut [Run],
    run: usize,
    out: &mut [T],
) -> Result {
    let pieces = Pieces::new(runs[run].len, runs[run + 1..].iter().map(|run| run.len).product());
    runs[run].len = pieces.count;
    let left = input.len() / pieces.len * pieces.count;
    if left == out.len() {
        return fold_pieces(step, input, centres, pieces, out);
    }
    let mut partial = Scratch::new(left)?;
    fold_pieces(step, input, centres, pieces, &mut partial)?;
    reduce_runs(step.fold(), Source::Packed(&partial), runs, out)
}

/// How `[outer, len, inner]` is cut into blocks, whose results make up `[outer, count, inner]`.
#[derive(Clone, Copy)]
struct Pieces {
    len: usize,
    inner: usize,
    /// The length of all pieces but the last.
    piece: usize,
    count: usize,
}

/// Up to [`COLUMNS`] columns of one piece.
struct Block {
    outer: usize,
    first_row: usize,
    rows: usize,
    column: usize,
    width: usize,
    /// Where it starts in the input, and where its results do.
    start: usize,
    result: usize,
}

impl Pieces {
    fn new(len: usize, inner: usize) -> Self {
        let piece = match inner {
            1 => PIECE,
            2..=NARROW => PIECE_OF_ROWS * NARROW,
            _ => PIECE_OF_ROWS,
        };
        Self { len, inner, piece, count: len.div_ceil(piece) }
    }

    /// Whether the blocks are contiguous rows of one length.
    fn are_rows(self) -> bool {
        self.inner == 1 && (self.count == 1 || self.len.is_multiple_of(self.piece))
    }

    /// How many blocks give this many results.
    fn blocks(self, results: usize) -> usize {
        results / self.inner * self.inner.div_ceil(COLUMNS)
    }

    fn block_cost(self) -> usize {
        self.len.min(self.piece) * self.inner.min(COLUMNS) + 16
    }

    fn block(self, number: usize) -> Block {
        let strips = self.inner.div_ceil(COLUMNS);
        let (result_row, column) = (number / strips, number % strips * COLUMNS);
        let (outer, first_row) = (result_row / self.count, result_row % self.count * self.piece);
        Block {
            outer,
            first_row,
            rows: self.piece.min(self.len - first_row),
            column,
            width: COLUMNS.min(self.inner - column),
            start: (outer * self.len + first_row) * self.inner + column,
            result: result_row * self.inner + column,
        }
    }
}

fn fold_pieces<T: Foldable>(
    step: Step,
    input: Source<T>,
    centres: Centres<T>,
    pieces: Pieces,
    out: &mut [T],
) -> Result {
    let Pieces { len, inner, piece, .. } = pieces;
    let results = Shared::new(out.as_mut_ptr());
    pool::try_for_ranges(pieces.blocks(out.len()), pieces.block_cost() * step.cost(), |blocks| {
        if let (Step::Fold(Fold::Sum), 1, LONG_HALVES.., Some(halves)) = (step, inner, len, input.packed_halves()) {
            for block in blocks.map(|number| pieces.block(number)) {
                // SAFETY: each block has its own part of `out`.
                let out = bytemuck::cast_slice_mut(unsafe { results.slice(block.result, 1) });
                out[0] = sum_halves::<f32>(&halves.as_slice()[block.start..][..block.rows], halves.dtype());
            }
            return Ok(());
        }
        let stage = &mut input.stage(PIECE.max(len.min(piece) * inner.min(COLUMNS)))?;
        // Pieces share a centre, so only those of a plain fold can pass for rows.
        if pieces.are_rows() && centres.rows.is_contiguous() && (pieces.count == 1 || centres.values.is_empty()) {
            let len = len.min(piece);
            let batch = if stage.is_some() { (STAGED_ROWS / len).max(1) } else { blocks.len() };
            for first in blocks.clone().step_by(batch) {
                // SAFETY: the tasks' ranges are disjoint parts of `out`.
                let out = unsafe { results.slice(first, batch.min(blocks.end - first)) };
                T::fold_rows(step, input.run(first * len, out.len() * len, stage), len, centres.from(first, 1, 0), out);
            }
            return Ok(());
        }
        for block in blocks.map(|number| pieces.block(number)) {
            // SAFETY: each block has its own part of `out`.
            let out = unsafe { results.slice(block.result, block.width) };
            let (rows, stride) = input.block(&block, inner, stage);
            let centres = centres.from(block.outer, inner, block.column);
            match inner {
                1 => T::fold_rows(step, rows, block.rows, centres, out),
                2..=NARROW if block.rows >= 4 * NARROW => fold_narrow(step, rows, centres, out)?,
                _ => T::fold_columns(step, rows, block.rows, stride, centres, out),
            }
        }
        Ok(())
    })
}

/// Folds the rows of `input`, which are as wide as `out`, with [`NARROW`] of them side by side.
fn fold_narrow<T: Foldable>(step: Step, input: &[T], centres: &[T], out: &mut [T]) -> Result {
    let (width, wide) = (out.len(), out.len() * NARROW);
    let mut scratch = Scratch::<T>::new(3 * wide)?;
    let rest = input.len() % wide;
    let (repeated, partial) = scratch.split_at_mut(wide);
    if !centres.is_empty() {
        repeated.chunks_exact_mut(width).for_each(|row| row.copy_from_slice(&centres[..width]));
    }
    T::fold_columns(step, input, input.len() / wide, wide, repeated, &mut partial[..wide]);
    T::fold_columns(step, &input[input.len() - rest..], 1, wide, repeated, &mut partial[wide..wide + rest]);
    T::fold_columns(Step::Fold(step.fold()), partial, (wide + rest) / width, width, &[], out);
    Ok(())
}

#[cfg(test)]
mod tests;
