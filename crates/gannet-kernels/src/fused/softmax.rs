//! Softmax and its logarithm.

use std::ops::Range;

use super::rows::{GROUP, PerRow, QUAD, Rows, Span, ahead, groups, quads};
use crate::math::{exp, log};
use crate::simd::{Float, Twice, Vector};
use crate::{ArrayMut, ArrayRef, pool};

/// The softmax of each run of `width` elements, or its logarithm. `out` may be `x`.
///
/// A row that holds NaN or +∞, or nothing but -∞, gives NaN throughout.
pub fn forward(logarithm: bool, x: ArrayRef, width: usize, out: ArrayMut) {
    by_float!(x.dtype(), forward_as(logarithm, x, width, out));
}

/// The gradient of [`forward`] from its result `y` and the gradient `dy` of that. `dx` may be either of them.
pub fn backward(logarithm: bool, dy: ArrayRef, y: ArrayRef, width: usize, dx: ArrayMut) {
    by_float!(y.dtype(), backward_as(logarithm, dy, y, width, dx));
}

/// What a row's exponentials cost, in the pool's units.
pub(super) fn row_cost(width: usize) -> usize {
    4 * width + 64
}

fn forward_as<T: Float>(logarithm: bool, x: ArrayRef, width: usize, out: ArrayMut) {
    let count = x.layout().numel().checked_div(width).unwrap_or(0);
    let x = Rows::<T>::reading(x, count, width);
    let out = Rows::<T>::writing(out, count, width);
    pool::for_ranges(count, row_cost(width), |rows| {
        for group in groups::<T>(rows, width) {
            // SAFETY: both arrays have these rows, and no other task has them.
            unsafe {
                let (largest, sums) = exponentials(x, group.clone(), f64::NEG_INFINITY, (!logarithm).then_some(out));
                if logarithm {
                    rescale(x, group, &largest, &[T::ONE; GROUP], &logarithms(sums), out)
                } else {
                    rescale(out, group, &[T::ZERO; GROUP], &sums.map(|s| T::ONE / s), &[T::ZERO; GROUP], out)
                }
            }
        }
    });
}

simd! {
    /// For each row of `group`, its largest element and the sum of `exp(x - largest)`, whose terms go to `out`.
    /// A term whose exponent is below `floor` is 0.
    ///
    /// # Safety
    /// The arrays have these rows and one width, and nothing else is using them in `out`.
    pub(super) unsafe fn exponentials<T, V>(x: Rows<T>, group: Range<usize>, floor: f64, out: Option<Rows<T>>) -> (PerRow<T>, PerRow<T>) {
        let mut largest = [T::ZERO; GROUP];
        let mut sums = [T::ONE; GROUP];
        let least = V::constant(f64::NEG_INFINITY);
        // SAFETY: the caller's promise.
        unsafe {
            for quad in quads(&group) {
                let source = quad.rows(x);
                let mut running = [least; QUAD];
                // A NaN is passed over here and comes back in the sum.
                for_spans!(V, 0..x.width, |span| for i in 0..QUAD {
                    running[i] = span.select(span.load(source[i]), least).max(running[i]);
                });
                quad.set(&mut largest, [running[0].largest(), running[1].largest(), running[2].largest(), running[3].largest()]);
            }
            let ahead = ahead::<T>(&group, x.width);
            for quad in quads(&group) {
                let source = quad.rows(x);
                let target = quad.rows(out.unwrap_or(x));
                let largest = quad.splat::<V>(&largest);
                let [totals] = sums!(V, QUAD, x.width, let terms = terms(span, source, quad.len, largest, floor), |span, i, [sum]| {
                    if i > 0 && i >= quad.len {
                        break;
                    }
                    span.prefetch(source[i].wrapping_add(ahead));
                    if out.is_some() {
                        span.prefetch(target[i].wrapping_add(ahead));
                        span.store(target[i], terms[i]);
                    }
                    [sum + terms[i]]
                });
                quad.set(&mut sums, totals);
            }
        }
        (largest, sums)
    }
}

/// `exp(x - largest)` for a span of a quad that has `count` rows, or 0 where the exponent is below `floor`. The rows go
/// through it in step, as one alone would wait on its own latency.
///
/// # Safety
/// The span lies in the rows.
#[inline(always)]
unsafe fn terms<V: Vector>(
    span: Span<V>,
    rows: [*mut V::Elem; QUAD],
    count: usize,
    largest: [V; QUAD],
    floor: f64,
) -> [V; QUAD] {
    // SAFETY: the caller's promise.
    let mut exponents = unsafe { span.load_quad(rows) };
    for (exponent, largest) in exponents.iter_mut().zip(largest) {
        // Lanes past the end are thrown away, and a zero there keeps `exp` on its quick path.
        let shifted = span.select(*exponent - largest, V::constant(0.0));
        *exponent = V::select(shifted.lt(V::constant(floor)), V::constant(f64::NEG_INFINITY), shifted);
    }
    if count == 1 { [exp(exponents[0]); QUAD] } else { exp(Twice::join(exponents)).parts() }
}

simd! {
    pub(super) fn logarithms<T, V>(values: PerRow<T>) -> PerRow<T> {
        per_row!(V, |values| log(values))
    }
}

simd! {
    /// `out = (x - before) * factor - after`, with three numbers for each row of `group`.
    ///
    /// # Safety
    /// As for [`exponentials`].
    pub(super) unsafe fn rescale<T, V>(
        x: Rows<T>,
        group: Range<usize>,
        before: &PerRow<T>,
        factor: &PerRow<T>,
        after: &PerRow<T>,
        out: Rows<T>,
    ) {
        for quad in quads(&group) {
            let (before, factor, after) = (quad.splat::<V>(before), quad.splat::<V>(factor), quad.splat::<V>(after));
            let (source, target) = (quad.rows(x), quad.rows(out));
            // SAFETY: the caller's promise.
            for_spans!(V, 0..x.width, |span| unsafe {
                let lanes = span.load_quad(source);
                for i in quad.present() {
                    span.store(target[i], (lanes[i] - before[i]).mul_add(factor[i], -after[i]));
                }
            });
        }
    }
}

fn backward_as<T: Float>(logarithm: bool, dy: ArrayRef, y: ArrayRef, width: usize, dx: ArrayMut) {
    let count = y.layout().numel().checked_div(width).unwrap_or(0);
    let [dy, y] = [dy, y].map(|x| Rows::<T>::reading(x, count, width));
    let dx = Rows::writing(dx, count, width);
    // SAFETY: the arrays have these rows, and no other task has them.
    pool::for_ranges(count, row_cost(width), |rows| unsafe { backward_rows(logarithm, dy, y, rows, dx) });
}

simd! {
    /// # Safety
    /// The arrays have these rows and one width, and nothing else is using them in `dx`.
    unsafe fn backward_rows<T, V>(logarithm: bool, dy: Rows<T>, y: Rows<T>, rows: Range<usize>, dx: Rows<T>) {
        let width = y.width;
        let zero = V::constant(0.0);
        // SAFETY: the caller's promise.
        unsafe {
            for group in groups::<T>(rows, width) {
                let mut totals = [T::ZERO; GROUP];
                for quad in quads(&group) {
                    let (dy, y) = (quad.rows(dy), quad.rows(y));
                    let [sums] = sums!(V, QUAD, width, |span, i, [sum]| {
                        let y = if logarithm { V::constant(1.0) } else { span.load(y[i]) };
                        [span.load(dy[i]).mul_add(y, sum)]
                    });
                    quad.set(&mut totals, sums);
                }
                for (row, total) in group.zip(totals) {
                    let dy = dy.row(row);
                    let y = y.row(row);
                    let dx = dx.row(row);
                    let total = V::splat(-total);
                    if logarithm {
                        for_spans!(V, 0..width, |span| {
                            // A row that no gradient reached gets none, even if it is NaN.
                            let spread = V::select(total.eq(zero), zero, exp(span.load(y)));
                            span.store(dx, spread.mul_add(total, span.load(dy)))
                        });
                    } else {
                        for_spans!(V, 0..width, |span| span.store(dx, (span.load(dy) + total) * span.load(y)));
                    }
                }
            }
        }
    }
}
