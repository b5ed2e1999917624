//! Losses of rows of scores against one right class each, with their sum or mean.

use super::rows::{GROUP, Rows, groups};
use super::softmax::{exponentials, logarithms, rescale, row_cost};
use crate::buffer::Scratch;
use crate::simd::Float;
use crate::{ArrayMut, ArrayRef, Error, Result, pool};

/// What becomes of the rows' losses.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Total {
    /// Each is a result.
    None,
    /// Their sum.
    Sum,
    /// Their sum over that of the weights' sizes. With no rows that count it is NaN, but 0 if weights are given.
    Mean,
}

/// Which loss.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Params {
    /// Whether the scores are logits, not yet log-probabilities.
    pub logits: bool,
    /// The target that gives its row a weight of zero.
    pub ignored: Option<i64>,
    /// The share of each target that is spread evenly over the classes.
    pub smoothing: f64,
    /// What becomes of the rows' losses.
    pub total: Total,
}

/// The contiguous arguments of a loss.
#[derive(Clone, Copy)]
pub struct Batch<'a> {
    /// The classes lie along the last axis.
    pub scores: ArrayRef<'a>,
    /// One `I64` class per row.
    pub targets: ArrayRef<'a>,
    /// One factor per row. A row of weight zero counts for nothing, whatever its scores and target.
    pub weights: Option<ArrayRef<'a>>,
}

/// Writes the loss. A target that is not a class is an error.
pub fn forward(params: Params, batch: Batch, out: ArrayMut) -> Result {
    by_float!(out.dtype(), forward_as(params, batch, out))
}

/// Writes the scores' gradient, given the loss's. `out` may be the scores.
pub fn backward(params: Params, gradient: ArrayRef, batch: Batch, out: ArrayMut) -> Result {
    by_float!(out.dtype(), backward_as(params, gradient, batch, out))
}

struct Problem<'a, T> {
    scores: Rows<T>,
    targets: &'a [i64],
    weights: Option<&'a [T]>,
    params: Params,
}

impl<'a, T: Float> Problem<'a, T> {
    fn new(params: Params, Batch { scores, targets, weights }: Batch<'a>) -> Self {
        let targets = targets.as_slice();
        let classes = scores.shape()[scores.shape().len() - 1];
        let weights = weights.map(|weights| weights.as_slice());
        Self { scores: Rows::reading(scores, targets.len(), classes), targets, weights, params }
    }

    #[inline]
    fn weight(&self, row: usize) -> f64 {
        let given = self.weights.map_or(1.0, |weights| weights[row].to_f64());
        if Some(self.targets[row]) == self.params.ignored { 0.0 } else { given }
    }

    #[inline]
    fn class(&self, row: usize) -> Result<usize> {
        let (index, len) = (self.targets[row], self.scores.width);
        usize::try_from(index).ok().filter(|&class| class < len).ok_or(Error::Index { index, len })
    }

    /// What the sum of the losses is divided by.
    fn divisor(&self) -> f64 {
        let sizes = || (0..self.targets.len()).map(|row| self.weight(row).abs()).sum();
        match (self.params.total, self.weights, self.params.ignored) {
            (Total::Mean, None, None) => self.targets.len() as f64,
            (Total::Mean, None, _) => sizes(),
            (Total::Mean, ..) => Some(sizes()).filter(|&sizes| sizes != 0.0).unwrap_or(1.0),
            _ => 1.0,
        }
    }

    /// Writes each row's weighted loss.
    fn losses(&self, out: &mut [T]) -> Result {
        let scores = self.scores;
        let Params { logits, smoothing, .. } = self.params;
        assert!(out.len() == scores.count, "there is not one loss per row");
        pool::for_rows(out, 1, if logits { row_cost(scores.width) } else { 32 }, |rows, out| {
            for group in groups::<T>(rows.clone(), scores.width) {
                let (mut largest, mut log_sums) = ([T::ZERO; GROUP], [T::ZERO; GROUP]);
                if logits {
                    // SAFETY: the scores have these rows.
                    (largest, log_sums) = unsafe { exponentials(scores, group.clone(), negligible::<T>(), None) };
                    log_sums = logarithms(log_sums);
                }
                for (i, row) in group.enumerate() {
                    let weight = self.weight(row);
                    let out = &mut out[row - rows.start];
                    if weight == 0.0 {
                        *out = T::ZERO;
                        continue;
                    }
                    // SAFETY: the scores have this row, and nothing writes them during the forward pass.
                    let scores = unsafe { std::slice::from_raw_parts(scores.row(row), scores.width) };
                    let mut gap = largest[i].to_f64() - scores[self.class(row)?].to_f64();
                    if smoothing != 0.0 {
                        let own = if smoothing == 1.0 { 0.0 } else { (1.0 - smoothing) * gap };
                        gap = own + smoothing * total_gap(largest[i], scores) / scores.len() as f64;
                    }
                    *out = T::from_f64(weight * (gap + log_sums[i].to_f64()));
                }
            }
            Ok(())
        })
    }
}

simd! {
    /// The sum of `from - value`.
    fn total_gap<T, V>(from: T, values: &[T]) -> f64 {
        // SAFETY: the spans lie in `values`.
        let [[sum]] = unsafe { sums!(V, 1, values.len(), |span, _row, [sum]| [sum + (V::splat(from) - span.load(values.as_ptr()))]) };
        sum.to_f64()
    }
}

fn forward_as<T: Float>(params: Params, batch: Batch, out: ArrayMut) -> Result {
    let problem = Problem::<T>::new(params, batch);
    let out = out.into_slice::<T>();
    if params.total == Total::None {
        return problem.losses(out);
    }
    let mut losses = Scratch::new(problem.targets.len())?;
    problem.losses(&mut losses)?;
    out[0] = T::from_f64((0.0 - total_gap(T::ZERO, &losses)) / problem.divisor());
    Ok(())
}

/// The logarithm of a probability too small to matter. Kept, it would make subnormal gradients, and those slow the
/// products that follow some fortyfold.
fn negligible<T: Float>() -> f64 {
    if size_of::<T>() == 4 { -60.0 } else { -600.0 }
}

fn backward_as<T: Float>(params: Params, gradient: ArrayRef, batch: Batch, out: ArrayMut) -> Result {
    let problem = Problem::<T>::new(params, batch);
    let gradient = gradient.as_slice::<T>();
    let Rows { count, width, .. } = problem.scores;
    let out = Rows::<T>::writing(out, count, width);
    let share = 1.0 / problem.divisor();
    let spread = T::from_f64(params.smoothing / width as f64);
    pool::try_for_ranges(count, row_cost(width), |rows| {
        for group in groups::<T>(rows, width) {
            let mut factors = [T::ZERO; GROUP];
            for (row, factor) in group.clone().zip(&mut factors).filter(|(row, _)| problem.weight(*row) != 0.0) {
                let gradient = gradient[if params.total == Total::None { row } else { 0 }];
                *factor = T::from_f64(gradient.to_f64() * problem.weight(row) * share);
            }
            if params.logits {
                // SAFETY: the arrays have these rows, and no other task has them.
                unsafe {
                    let (_, sums) = exponentials(problem.scores, group.clone(), negligible::<T>(), Some(out));
                    let scales = std::array::from_fn(|i| factors[i] / sums[i]);
                    rescale(out, group.clone(), &[T::ZERO; GROUP], &scales, &factors.map(|f| f * spread), out);
                }
            }
            for (row, factor) in group.zip(factors) {
                // SAFETY: as above, and the scores of this row have been read.
                let out = unsafe { std::slice::from_raw_parts_mut(out.row(row), width) };
                if factor == T::ZERO {
                    out.fill(T::ZERO);
                    continue;
                }
                if !params.logits {
                    out.fill(T::ZERO - factor * spread);
                }
                out[problem.class(row)?] += factor * T::from_f64(params.smoothing - 1.0);
            }
        }
        Ok(())
    })
}
