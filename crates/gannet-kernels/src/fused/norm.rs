//! Layer and RMS normalisation.
//!
//! The variance takes a pass of its own after the mean. The backward kernel finds both again, which costs less than
//! keeping them: it has to read the row anyway.

use std::ops::Range;

use super::rows::{GROUP, PerRow, QUAD, Rows, Span, ahead, groups, quads};
use crate::buffer::Scratch;
use crate::reduce::{Fold, reduce};
use crate::simd::{Float, Vector};
use crate::{ArrayMut, ArrayRef, Dtype, Layout, Result, pool};

mod overflow;

/// The chunks of rows whose sums are kept apart, unless they would be long.
const MOST_CHUNKS: usize = 256;

/// Which normalisation.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Params {
    /// Whether the mean is taken away first, as in layer normalisation.
    pub centred: bool,
    /// What is added to the mean square, under the root.
    pub eps: f64,
}

/// A power of two that keeps the sum of the squares of any 2³¹ numbers of `dtype`, `F32` or `F64`, finite.
pub fn shrink_factor(dtype: Dtype) -> f64 {
    2f64.powi(if dtype == Dtype::F64 { -528 } else { -80 })
}

/// Where [`backward`] writes; what is `None` is not computed.
pub struct Gradients<'a> {
    /// For the input. It may be the input or the output's gradient.
    pub x: Option<ArrayMut<'a>>,
    /// For the gain.
    pub gain: Option<ArrayMut<'a>>,
    /// For the bias.
    pub bias: Option<ArrayMut<'a>>,
}

/// Normalises each row of the contiguous `x`, then multiplies by `gain` and adds `bias`. `out` may be `x`.
pub fn forward(params: Params, x: ArrayRef, gain: Option<ArrayRef>, bias: Option<ArrayRef>, out: ArrayMut) {
    by_float!(x.dtype(), forward_as(params, x, gain, bias, out));
}

/// The gradients of [`forward`], given the gradient `dy` of its result.
pub fn backward(params: Params, dy: ArrayRef, x: ArrayRef, gain: Option<ArrayRef>, out: Gradients) -> Result {
    by_float!(x.dtype(), backward_as(params, dy, x, gain, out))
}

#[derive(Clone, Copy)]
struct Problem<T> {
    params: Params,
    x: Rows<T>,
    gain: Option<Rows<T>>,
}

impl<T: Float> Problem<T> {
    fn new(params: Params, x: ArrayRef, gain: Option<ArrayRef>) -> Self {
        let width = x.shape()[x.shape().len() - 1];
        let x = Rows::reading(x, x.layout().numel().checked_div(width).unwrap_or(0), width);
        Self { params, x, gain: gain.map(|gain| Rows::reading(gain, 1, width)) }
    }

    /// What is taken away from each row of `group`.
    ///
    /// # Safety
    /// `x` has these rows.
    #[inline(always)]
    unsafe fn centres<V: Vector<Elem = T>>(&self, group: &Range<usize>) -> PerRow<T> {
        let mut totals = [T::ZERO; GROUP];
        if !self.params.centred {
            return totals;
        }
        for quad in quads(group) {
            let x = quad.rows(self.x);
            // SAFETY: the caller's promise.
            let [sums] = unsafe { sums!(V, QUAD, self.x.width, |span, i, [sum]| [sum + span.load(x[i])]) };
            quad.set(&mut totals, sums);
        }
        per_row!(V, |totals| totals / V::constant(self.x.width as f64))
    }

    /// The factors on rows whose squares, after centring, add up to `squares`.
    #[inline(always)]
    fn scales<V: Vector<Elem = T>>(&self, squares: PerRow<T>) -> PerRow<T> {
        let (share, eps) = (1.0 / self.x.width as f64, self.params.eps);
        per_row!(V, |squares| V::constant(1.0) / (squares * share + eps).sqrt())
    }
}

#[inline(always)]
fn are_finite<T: Float>(squares: &PerRow<T>) -> bool {
    let infinity = T::from_f64(f64::INFINITY);
    squares.iter().fold(true, |all, &sum| all & (sum < infinity))
}

/// This part of a gain or bias, or `neutral` if there is none.
///
/// # Safety
/// The span lies in the row.
#[inline(always)]
unsafe fn load_or<V: Vector>(span: Span<V>, row: Option<Rows<V::Elem>>, neutral: f64) -> V {
    match row {
        // SAFETY: the caller's promise.
        Some(row) => unsafe { span.load(row.row(0)) },
        None => V::constant(neutral),
    }
}

fn forward_as<T: Float>(params: Params, x: ArrayRef, gain: Option<ArrayRef>, bias: Option<ArrayRef>, out: ArrayMut) {
    let problem = Problem::<T>::new(params, x, gain);
    let Rows { count, width, .. } = problem.x;
    let bias = bias.map(|bias| Rows::reading(bias, 1, width));
    let out = Rows::writing(out, count, width);
    // SAFETY: the arrays have these rows, and no other task has them.
    pool::for_ranges(count, 2 * width + 48, |rows| unsafe { forward_rows(problem, bias, rows, out) });
}

simd! {
    /// # Safety
    /// The arrays have these rows and one width, and nothing else is using them in `out`.
    unsafe fn forward_rows<T, V>(problem: Problem<T>, bias: Option<Rows<T>>, rows: Range<usize>, out: Rows<T>) {
        let Problem { x, gain, .. } = problem;
        // SAFETY: the caller's promise.
        unsafe {
            for group in groups::<T>(rows, x.width) {
                let means = problem.centres::<V>(&group);
                let mut squares = [T::ZERO; GROUP];
                for quad in quads(&group) {
                    let source = quad.rows(x);
                    let target = quad.rows(out);
                    let mean = quad.splat::<V>(&means);
                    let [sums] = sums!(V, QUAD, x.width, |span, i, [sum]| {
                        span.prefetch(target[i]);
                        let centred = span.load(source[i]) - mean[i];
                        [centred.mul_add(centred, sum)]
                    });
                    quad.set(&mut squares, sums);
                }
                if !are_finite(&squares) {
                    overflow::forward(problem, bias, group, out);
                    continue;
                }
                let scales = problem.scales::<V>(squares);
                let ahead = ahead::<T>(&group, x.width);
                for quad in quads(&group) {
                    let (source, target) = (quad.rows(x), quad.rows(out));
                    let (mean, scale) = (quad.splat::<V>(&means), quad.splat::<V>(&scales));
                    for_spans!(V, 0..x.width, |span| {
                        let lanes = span.load_quad(source);
                        let gain = load_or(span, gain, 1.0);
                        let bias = load_or(span, bias, -0.0);
                        for i in quad.present() {
                            span.prefetch(source[i].wrapping_add(ahead));
                            span.store(target[i], ((lanes[i] - mean[i]) * scale[i]).mul_add(gain, bias));
                        }
                    });
                }
            }
        }
    }
}

fn backward_as<T: Float>(params: Params, dy: ArrayRef, x: ArrayRef, gain: Option<ArrayRef>, out: Gradients) -> Result {
    let problem = Problem::<T>::new(params, x, gain);
    let Rows { count, width, .. } = problem.x;
    let dy = Rows::reading(dy, count, width);
    let dx = out.x.map(|dx| Rows::writing(dx, count, width));
    let row_cost = 4 * width + 64;
    if out.gain.is_none() && out.bias.is_none() {
        // SAFETY: the arrays have these rows, and no other task has them.
        pool::for_ranges(count, row_cost, |rows| unsafe { backward_rows(problem, dy, rows, dx, None) });
        return Ok(());
    }
    // The rows are summed in chunks that depend on the shape alone, and then the chunks' sums are.
    let chunk_rows = count.div_ceil(MOST_CHUNKS).next_multiple_of(GROUP).clamp(2 * GROUP, 256);
    let chunks = count.div_ceil(chunk_rows);
    let mut partial = Scratch::<T>::new(2 * chunks * width)?;
    let (for_gain, for_bias) = partial.split_at_mut(chunks * width);
    let sums = [Rows::over(for_gain, width), Rows::over(for_bias, width)];
    pool::for_ranges(chunks, chunk_rows * row_cost, |chunks| {
        for chunk in chunks {
            let rows = chunk * chunk_rows..count.min((chunk + 1) * chunk_rows);
            let sums = sums.map(|s| s.row(chunk));
            // SAFETY: the arrays have these rows and this chunk, and no other task has them.
            unsafe {
                sums.iter().for_each(|sum| sum.write_bytes(0, width));
                backward_rows(problem, dy, rows, dx, Some(sums));
            }
        }
    });
    let layout = Layout::contiguous(&[chunks, width]).expect("it is no larger than the input");
    for (sums, total) in [(for_gain, out.gain), (for_bias, out.bias)] {
        total.map_or(Ok(()), |total| reduce(Fold::Sum, ArrayRef::new(sums, T::DTYPE, &layout), 1, total))?;
    }
    Ok(())
}

simd! {
    /// Writes `rows` of `dx`, and adds their parts of the gain's and the bias's gradients to the two rows `sums`.
    ///
    /// # Safety
    /// The arrays have these rows and one width, and nothing else is using them in `dx` or `sums`.
    unsafe fn backward_rows<T, V>(
        problem: Problem<T>,
        dy: Rows<T>,
        rows: Range<usize>,
        dx: Option<Rows<T>>,
        sums: Option<[*mut T; 2]>,
    ) {
        let Problem { x, gain, params } = problem;
        let width = x.width;
        let share = 1.0 / x.width as f64;
        let zero = V::constant(0.0);
        // SAFETY: the caller's promise.
        unsafe {
            for group in groups::<T>(rows, width) {
                // With n as the normalised row and g as its gradient, dx = (g - mean(g) - n mean(g n)) scale.
                let means = problem.centres::<V>(&group);
                let [mut squares, mut totals, mut along] = [[T::ZERO; GROUP]; 3];
                let ahead = ahead::<T>(&group, width);
                for quad in quads(&group) {
                    let x = quad.rows(x);
                    let dy = quad.rows(dy);
                    let mean = quad.splat::<V>(&means);
                    let sums = sums!(V, QUAD, width, |span, i, [squares, total, along]| {
                        span.prefetch(x[i].wrapping_add(ahead));
                        let centred = span.load(x[i]) - mean[i];
                        let g = span.load(dy[i]) * load_or(span, gain, 1.0);
                        [centred.mul_add(centred, squares), total + g, g.mul_add(centred, along)]
                    });
                    quad.set(&mut squares, sums[0]);
                    quad.set(&mut totals, sums[1]);
                    quad.set(&mut along, sums[2]);
                }
                if !are_finite(&squares) {
                    overflow::backward(problem, dy, group, dx, sums);
                    continue;
                }
                let scales = problem.scales::<V>(squares);
                let shifts = if params.centred { per_row!(V, |totals| totals * -share) } else { [T::ZERO; GROUP] };
                let slopes = per_row!(V, |along, scales| along * scales * -share);
                for quad in quads(&group) {
                    let source = quad.rows(x);
                    let dy = quad.rows(dy);
                    let target = quad.rows(dx.unwrap_or(x));
                    let (mean, scale) = (quad.splat::<V>(&means), quad.splat::<V>(&scales));
                    let (shift, slope) = (quad.splat::<V>(&shifts), quad.splat::<V>(&slopes));
                    for_spans!(V, 0..width, |span| {
                        let gain = load_or(span, gain, 1.0);
                        let mut for_gain = zero;
                        let mut for_bias = zero;
                        let (lanes, grads) = (span.load_quad(source), span.load_quad(dy));
                        for i in quad.present() {
                            span.prefetch(dy[i].wrapping_add(ahead));
                            let (normal, dy) = ((lanes[i] - mean[i]) * scale[i], grads[i]);
                            (for_gain, for_bias) = (dy.mul_add(normal, for_gain), dy + for_bias);
                            if dx.is_some() {
                                // Rounded as in the sum behind `shift`, so that the two cancel where they should.
                                span.store(target[i], normal.mul_add(slope[i], dy * gain + shift[i]) * scale[i]);
                            }
                        }
                        if let Some(sums) = sums {
                            span.store(sums[0], span.load(sums[0]) + for_gain);
                            span.store(sums[1], span.load(sums[1]) + for_bias);
                        }
                    });
                }
            }
        }
    }
}
