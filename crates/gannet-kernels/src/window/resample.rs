//! Averaging and resizing: linear maps that treat the two axes apart, each output a weighted run of inputs.

use std::ops::Range;

use super::{Filter, Slide};
use crate::buffer::Scratch;
use crate::image::{Images, lengths};
use crate::pool;
use crate::ranges::steps;
use crate::simd::{Float, Vector, load_some, store_some, vectors};
use crate::{ArrayMut, ArrayRef, Error, Result};

/// The terms added one after another before their sum joins the total, which keeps long sums from drifting.
const RUN: usize = 512;

/// How the outputs along one axis are made from the inputs.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Sampling {
    /// The mean of each window.
    Mean {
        /// The windows.
        slide: Slide,
        /// Whether cells in the padding, which is as wide after the image as before it, count as zeros.
        counts_padding: bool,
    },
    /// The mean of the inputs that each output overlaps when both span the same length.
    Area,
    /// Input `i * inputs / outputs`.
    Nearest,
    /// The line between the two nearest inputs.
    Linear {
        /// Whether the centres of the first and last cells coincide, rather than their outer edges.
        align_corners: bool,
    },
    /// Any number of inputs, each with a weight of its own.
    Filtered(Filter),
}

impl Sampling {
    /// The inputs of output `index`, and their common factor. If they are weighted apart, it appends their `weights`.
    fn terms(self, index: usize, [inputs, outputs]: [usize; 2], weights: &mut Vec<f64>) -> (Range<usize>, f64) {
        let (at, from, to) = (index as u128, inputs as u128, outputs as u128);
        let mean = |cells: Range<usize>, count: usize| (cells, 1.0 / count as f64);
        match self {
            Self::Mean { slide, counts_padding } => {
                let cells = slide.cells(index, inputs);
                let padded = slide.size.min(inputs + 2 * slide.padding - index * slide.stride);
                mean(cells.clone(), if counts_padding { padded } else { cells.len() })
            }
            Self::Area => {
                let cells = (at * from / to) as usize..((at + 1) * from).div_ceil(to) as usize;
                mean(cells.clone(), cells.len())
            }
            Self::Nearest => mean((at * from / to) as usize..(at * from / to) as usize + 1, 1),
            Self::Linear { align_corners } => {
                let (above, below) = if align_corners {
                    (at * (from - 1), (to - 1).max(1))
                } else {
                    (((2 * at + 1) * from).saturating_sub(to), 2 * to)
                };
                let (first, rest) = ((above / below) as usize, above % below);
                if rest == 0 || first + 1 == inputs {
                    return mean(first..first + 1, 1);
                }
                let share = rest as f64 / below as f64;
                weights.extend([1.0 - share, share]);
                (first..first + 2, 1.0)
            }
            Self::Filtered(filter) => (filter.taps(index, [inputs, outputs], weights), 1.0),
        }
    }
}

/// One output along an axis: `factor` times the sum of `len` inputs from `start` on, weighted from `weights` on.
#[derive(Clone, Copy)]
struct Span<T> {
    start: usize,
    len: usize,
    weights: usize,
    factor: T,
}

/// A sampling or its transpose, worked out for given lengths, in memory linear in them.
struct Table<T> {
    spans: Vec<Span<T>>,
    weights: Vec<T>,
}

fn room_for<E>(len: usize) -> Result<Vec<E>> {
    let mut list = Vec::new();
    list.try_reserve_exact(len).map_err(|_| Error::OutOfMemory(len.saturating_mul(size_of::<E>())))?;
    Ok(list)
}

impl<T: Float> Table<T> {
    fn new(sampling: Sampling, inputs: usize, outputs: usize) -> Result<Self> {
        if let Sampling::Mean { slide, .. } = sampling {
            slide.check(inputs, outputs);
        }
        // Means share one run of ones.
        let taps = if let Sampling::Filtered(filter) = sampling { filter.most_taps([inputs, outputs]) } else { 2 };
        let (mut spans, mut weights) = (room_for(outputs)?, room_for(inputs + taps * outputs)?);
        weights.resize(inputs, T::ONE);
        let mut own = room_for(taps)?;
        for index in 0..outputs {
            let (cells, factor) = sampling.terms(index, [inputs, outputs], &mut own);
            let at = if own.is_empty() { 0 } else { weights.len() };
            weights.extend(own.drain(..).map(T::from_f64));
            spans.push(Span { start: cells.start, len: cells.len(), weights: at, factor: T::from_f64(factor) });
        }
        Ok(Self { spans, weights })
    }

    /// Spans start and end in rising order, so those that hold an input are a run as well.
    fn transposed(&self, inputs: usize) -> Result<Self> {
        let old = &self.spans;
        let are_means = self.weights.len() == inputs;
        let mut spans = room_for(inputs)?;
        let mut weights = room_for(self.weights.len() + old.len())?;
        if are_means {
            weights.extend(old.iter().map(|span| span.factor));
        }
        let (mut start, mut end) = (0, 0);
        for input in 0..inputs {
            start += old[start..].iter().take_while(|span| span.start + span.len <= input).count();
            end += old[end..].iter().take_while(|span| span.start <= input).count();
            spans.push(Span {
                start,
                len: end - start,
                weights: if are_means { start } else { weights.len() },
                factor: T::ONE,
            });
            if !are_means {
                weights.extend(old[start..end].iter().map(|span| self.weights[span.weights + input - span.start]));
            }
        }
        Ok(Self { spans, weights })
    }
}

/// Samples `source` down and across to the size of `target`; or, if `transposed`, applies the transpose of sampling
/// from the size of `target` to that of `source`. Panics if the shapes, layouts or dtypes do not fit.
pub fn resample(source: ArrayRef, target: ArrayMut, samplings: [Sampling; 2], transposed: bool) -> Result {
    by_float!(source.dtype(), resample_as(source, target, samplings, transposed))
}

fn resample_as<T: Float>(source: ArrayRef, target: ArrayMut, samplings: [Sampling; 2], transposed: bool) -> Result {
    let from = lengths(source);
    let to @ [batch, channels, height, width] = lengths(target.view());
    assert!(from[..2] == to[..2] && target.dtype() == T::DTYPE, "{from:?} and {to:?} do not fit");
    if target.layout().numel() == 0 {
        return Ok(());
    }
    assert!(source.layout().numel() > 0, "there is nothing to sample");
    let table = |axis: usize| {
        if transposed {
            Table::new(samplings[axis], to[2 + axis], from[2 + axis])?.transposed(to[2 + axis])
        } else {
            Table::<T>::new(samplings[axis], from[2 + axis], to[2 + axis])
        }
    };
    let down = table(0)?;
    let across = table(1)?;
    let source = Images::<T>::of(source);
    let target = Images::<T>::of(target.view());
    let cost = source.row_stride * down.spans[height / 2].len + 2 * width * channels.next_multiple_of(16);
    pool::try_for_ranges(batch * height, cost, |rows| {
        let mut mixed = Scratch::<T>::new(source.row_stride)?;
        for row in rows {
            let (image, y) = (row / height, row % height);
            // SAFETY: the spans lie inside the source, and the rows are disjoint.
            unsafe {
                mix(&down, y..y + 1, source.at(image, 0, 0), source.row_stride, mixed.as_mut_ptr());
                mix(&across, 0..width, mixed.as_ptr(), channels, target.at(image, y, 0));
            }
        }
        Ok(())
    })
}

simd! {
    /// Writes `outputs` of `table` one after another, where each input and output is `len` contiguous elements.
    unsafe fn mix<T, V>(table: &Table<T>, outputs: Range<usize>, source: *const T, len: usize, target: *mut T) {
        for (index, span) in table.spans[outputs].iter().enumerate() {
            let weights = &table.weights[span.weights..][..span.len];
            let (from, to) = (source.wrapping_add(span.start * len), target.wrapping_add(index * len));
            // SAFETY: the caller's promise.
            unsafe {
                match *weights {
                    [a] => weigh::<V>(&[a], span.factor, from, len, to),
                    [a, b] => weigh::<V>(&[a, b], span.factor, from, len, to),
                    _ => weigh::<V>(weights, span.factor, from, len, to),
                }
            }
        }
    }
}

/// # Safety
/// `from` holds `len` elements for each weight, and `to` has room for `len`.
#[inline(always)]
unsafe fn weigh<V: Vector>(weights: &[V::Elem], factor: V::Elem, from: *const V::Elem, len: usize, to: *mut V::Elem) {
    let zero = V::constant(0.0);
    for (at, left) in vectors::<V>(len) {
        let mut total = zero;
        // SAFETY: the caller's promise.
        unsafe {
            for run in steps(0, weights.len(), RUN) {
                let mut sum = zero;
                for input in run {
                    sum = load_some::<V>(from.add(input * len + at), left).mul_add(V::splat(weights[input]), sum);
                }
                total = total + sum;
            }
            store_some(total * V::splat(factor), to.add(at), left);
        }
    }
}
