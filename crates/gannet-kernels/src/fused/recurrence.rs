//! The gated recurrence `h[t] = a[t] h[t - 1] + b[t]`, over contiguous `[batch, time, width]` arrays.

use std::ops::Range;

use super::rows::Rows;
use crate::simd::Float;
use crate::{ArrayMut, ArrayRef, pool};

/// The most columns that go through time together.
const STRIP: usize = 512;
/// Strips start at multiples of this, so that threads share few cache lines.
const STRIP_UNIT: usize = 32;
/// How many of a strip's elements ahead its rows are fetched (`train_scan`).
const AHEAD: usize = 512;

/// Writes every `h`, starting from zero. `h` may be `a` or `b`.
pub fn forward(a: ArrayRef, b: ArrayRef, h: ArrayMut) {
    by_float!(a.dtype(), forward_as(a, b, h));
}

/// The gradients of [`forward`], given its result and that result's gradient. Either may be `dh` or `a`.
pub fn backward(dh: ArrayRef, a: ArrayRef, h: ArrayRef, db: ArrayMut, da: Option<ArrayMut>) {
    by_float!(a.dtype(), backward_as(dh, a, h, db, da));
}

/// The rows of all the sequences, and their width.
fn rows_of(a: ArrayRef) -> (usize, usize) {
    (a.shape()[0] * a.shape()[1], a.shape()[2])
}

/// Covers the arrays with calls of `task` on the rows of one sequence and a strip of their columns.
fn for_strips(shape: &[usize], element_cost: usize, task: &(dyn Fn(Range<usize>, Range<usize>) + Sync)) {
    let &[batch, time, width] = shape else { panic!("a recurrence has three axes") };
    if shape.contains(&0) {
        return;
    }
    // Whole rows stream best, so they are cut only as far as the threads need.
    let tasks = pool::task_count(batch * width.div_ceil(STRIP_UNIT), time * STRIP_UNIT * element_cost);
    let parts = tasks.min(pool::threads()).div_ceil(batch);
    let strip = width.div_ceil(parts).next_multiple_of(STRIP_UNIT).min(STRIP);
    let strips = width.div_ceil(strip);
    pool::for_ranges(batch * strips, time * (strip.min(width) * element_cost + 32), |items| {
        for (sequence, start) in items.map(|item| (item / strips, item % strips * strip)) {
            task(sequence * time..(sequence + 1) * time, start..width.min(start + strip));
        }
    });
}

fn forward_as<T: Float>(a: ArrayRef, b: ArrayRef, h: ArrayMut) {
    let shape = a.shape();
    let (count, width) = rows_of(a);
    let [a, b] = [a, b].map(|x| Rows::<T>::reading(x, count, width));
    let h = Rows::writing(h, count, width);
    // SAFETY: the arrays have this strip, and no other task has it.
    for_strips(shape, 2, &|rows, columns| unsafe { forward_strip(a, b, rows, columns, h) });
}

simd! {
    /// # Safety
    /// The arrays have this strip, and nothing else is using it in `h`.
    unsafe fn forward_strip<T, V>(a: Rows<T>, b: Rows<T>, rows: Range<usize>, columns: Range<usize>, h: Rows<T>) {
        let mut states = std::mem::MaybeUninit::<[V; STRIP]>::uninit();
        // SAFETY: the caller's promise; a strip fills no more vectors than it has columns.
        unsafe {
            let states = cleared(&mut states, columns.len().div_ceil(V::LANES));
            let ahead = AHEAD.div_ceil(columns.len()) * a.width;
            for row in rows {
                let a = a.row(row);
                let b = b.row(row);
                let h = h.row(row);
                let mut state = states;
                for_spans!(V, columns.clone(), |span| {
                    for row in [a, b, h] {
                        span.prefetch(row.wrapping_add(ahead));
                    }
                    *state = span.load(a).mul_add(*state, span.load(b));
                    span.store(h, *state);
                    #[allow(unused_assignments)]
                    { state = state.add(1); }
                });
            }
        }
    }
}

/// The first `len` of `vectors`, as zeros.
#[inline(always)]
fn cleared<V>(vectors: &mut std::mem::MaybeUninit<[V; STRIP]>, len: usize) -> *mut V {
    let first = vectors.as_mut_ptr().cast::<V>();
    // SAFETY: no more than `STRIP` vectors are written.
    unsafe { first.write_bytes(0, len.min(STRIP)) };
    first
}

fn backward_as<T: Float>(dh: ArrayRef, a: ArrayRef, h: ArrayRef, db: ArrayMut, da: Option<ArrayMut>) {
    let shape = a.shape();
    let (count, width) = rows_of(a);
    let inputs = [dh, a, h].map(|x| Rows::<T>::reading(x, count, width));
    let db = Rows::writing(db, count, width);
    let da = da.map(|da| Rows::writing(da, count, width));
    // SAFETY: the arrays have this strip, and no other task has it.
    for_strips(shape, 3, &|rows, columns| unsafe { backward_strip(inputs, rows, columns, db, da) });
}

simd! {
    /// # Safety
    /// The arrays have this strip, and nothing else is using it in `db` or `da`.
    unsafe fn backward_strip<T, V>(
        inputs: [Rows<T>; 3],
        rows: Range<usize>,
        columns: Range<usize>,
        db: Rows<T>,
        da: Option<Rows<T>>,
    ) {
        let [dh, a, h] = inputs;
        let mut carries = std::mem::MaybeUninit::<[V; STRIP]>::uninit();
        // SAFETY: the caller's promise; a strip fills no more vectors than it has columns.
        unsafe {
            let carries = cleared(&mut carries, columns.len().div_ceil(V::LANES));
            let ahead = AHEAD.div_ceil(columns.len()) * a.width;
            for row in rows.clone().rev() {
                let mut carry = carries;
                for_spans!(V, columns.clone(), |span| {
                    for rows in [dh, a, h, db, da.unwrap_or(db)] {
                        span.prefetch(rows.row(row).wrapping_sub(ahead));
                    }
                    let total = span.load(dh.row(row)) + *carry;
                    *carry = total * span.load(a.row(row));
                    span.store(db.row(row), total);
                    if let Some(da) = da {
                        let slope = if row > rows.start { total * span.load(h.row(row - 1)) } else { V::constant(0.0) };
                        span.store(da.row(row), slope);
                    }
                    #[allow(unused_assignments)]
                    { carry = carry.add(1); }
                });
            }
        }
    }
}
