//! Groups with a row whose squares do not add up to a finite number, which would make its scale 0.
//!
//! Such a row is shrunk and normalised in `f64`. The others go back to the usual kernel one by one, so that their bits do
//! not depend on how threads have cut the groups.

use std::ops::Range;

use super::{Problem, backward_rows, forward_rows, shrink_factor};
use crate::fused::rows::Rows;
use crate::simd::Float;

/// The statistics of a row after it is shrunk.
struct Shrunk<T> {
    x: *const T,
    factor: f64,
    mean: f64,
    scale: f64,
}

impl<T: Float> Shrunk<T> {
    /// # Safety
    /// `x` has this row.
    unsafe fn new(Problem { params, x, .. }: Problem<T>, row: usize) -> Self {
        let factor = shrink_factor(T::DTYPE);
        let width = x.width as f64;
        // SAFETY: the caller's promise.
        let values = (0..x.width).map(|column| unsafe { read(x.row(row), column) } * factor);
        let mean = if params.centred { values.clone().sum::<f64>() / width } else { 0.0 };
        let variance = values.map(|value| (value - mean).powi(2)).sum::<f64>() / width;
        // A row of equal numbers gets here if their sum overflows, and then `eps` is all that there is.
        let scale = 1.0 / variance.sqrt().hypot(params.eps.sqrt() * factor);
        Self { x: x.row(row), factor, mean, scale }
    }

    /// # Safety
    /// The row has this column.
    unsafe fn normalised(&self, column: usize) -> f64 {
        // SAFETY: the caller's promise.
        (unsafe { read(self.x, column) } * self.factor - self.mean) * self.scale
    }
}

/// # Safety
/// The row has this column.
unsafe fn read<T: Float>(row: *const T, column: usize) -> f64 {
    // SAFETY: the caller's promise.
    unsafe { row.add(column).read() }.to_f64()
}

/// # Safety
/// That of [`forward_rows`].
#[cold]
#[inline(never)]
pub(super) unsafe fn forward<T: Float>(problem: Problem<T>, bias: Option<Rows<T>>, group: Range<usize>, out: Rows<T>) {
    // SAFETY: the caller's promise.
    unsafe {
        if group.len() > 1 {
            return group.for_each(|row| forward_rows(problem, bias, row..row + 1, out));
        }
        let row = Shrunk::new(problem, group.start);
        for column in 0..out.width {
            let gain = problem.gain.map_or(1.0, |gain| read(gain.row(0), column));
            let bias = bias.map_or(-0.0, |bias| read(bias.row(0), column));
            out.row(group.start).add(column).write(T::from_f64(row.normalised(column) * gain + bias));
        }
    }
}

/// # Safety
/// That of [`backward_rows`].
#[cold]
#[inline(never)]
pub(super) unsafe fn backward<T: Float>(
    problem: Problem<T>,
    dy: Rows<T>,
    group: Range<usize>,
    dx: Option<Rows<T>>,
    sums: Option<[*mut T; 2]>,
) {
    // SAFETY: the caller's promise.
    unsafe {
        if group.len() > 1 {
            return group.for_each(|row| backward_rows(problem, dy, row..row + 1, dx, sums));
        }
        let row = Shrunk::new(problem, group.start);
        let width = dy.width;
        let dy = |column| read(dy.row(group.start), column);
        let gained = |column| dy(column) * problem.gain.map_or(1.0, |gain| read(gain.row(0), column));
        let shift = if problem.params.centred { (0..width).map(gained).sum::<f64>() / width as f64 } else { 0.0 };
        let slope = (0..width).map(|column| gained(column) * row.normalised(column)).sum::<f64>() / width as f64;
        for column in 0..width {
            let normal = row.normalised(column);
            for (sum, term) in sums.into_iter().flatten().zip([dy(column) * normal, dy(column)]) {
                sum.add(column).write(T::from_f64(read(sum, column) + term));
            }
            if let Some(dx) = dx {
                let gradient = (gained(column) - shift - normal * slope) * (row.scale * row.factor);
                dx.row(group.start).add(column).write(T::from_f64(gradient));
            }
        }
    }
}
