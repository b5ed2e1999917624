//! Rotating pairs of each row's elements by angles that depend on the row's position.

use std::ops::Range;

use super::rows::Rows;
use crate::pool::{self, Shared};
use crate::simd::{Float, Vector};
use crate::strided::for_pieces;
use crate::{ArrayMut, ArrayRef, Layout};

/// `out = x cos + partner(x) sin`, where an element's partner is its neighbour if `interleaved`, and else is half a
/// row away. `x` is `[.., length, width]` with an even width and a last stride of 1; `cos` and `sin` are contiguous
/// `[length, width]`, and `out` is contiguous.
pub fn rotate(interleaved: bool, x: ArrayRef, cos: ArrayRef, sin: ArrayRef, out: ArrayMut) {
    by_float!(x.dtype(), rotate_as(interleaved, x, cos, sin, out));
}

fn rotate_as<T: Float>(interleaved: bool, x: ArrayRef, cos: ArrayRef, sin: ArrayRef, out: ArrayMut) {
    let (layout, &[.., length, width]) = (x.layout(), x.shape()) else { panic!("a rotation needs two axes") };
    assert!(width % 2 == 0 && layout.strides()[layout.rank() - 1] == 1, "{layout:?} has no whole rows of pairs");
    let count = layout.numel() / width;
    let x = Shared::new(x.first::<T>());
    let tables = [cos, sin].map(|table| Rows::reading(table, length, width));
    let out = Rows::writing(out, count, width);
    // SAFETY: the arrays have these rows, and no other task has them.
    pool::for_ranges(count, 2 * width + 16, |rows| unsafe { rotate_rows(interleaved, x, layout, tables, rows, out) });
}

/// Each lane exchanged with its neighbour; the compiler makes one shuffle of it.
#[inline(always)]
fn swap_neighbours<V: Vector>(lanes: V) -> V {
    let (mut straight, mut swapped) = ([V::Elem::ZERO; 16], [V::Elem::ZERO; 16]);
    lanes.write(&mut straight, 0);
    for lane in 0..V::LANES {
        swapped[lane] = straight[lane ^ 1];
    }
    V::read(&swapped, 0)
}

simd! {
    /// # Safety
    /// The arrays are as [`rotate`] asks and have these rows, and nothing else is using them in `out`.
    unsafe fn rotate_rows<T, V>(
        interleaved: bool,
        x: Shared<T>,
        layout: &Layout,
        tables: [Rows<T>; 2],
        rows: Range<usize>,
        out: Rows<T>,
    ) {
        let [cos, sin] = tables;
        let width = out.width;
        let (mut position, mut row) = (rows.start % cos.count, rows.start);
        // SAFETY: the caller's promise.
        for_pieces([layout], rows.start * width, rows.len() * width, |[distance], _, _| unsafe {
            let x = x.get().offset(distance);
            let cos = cos.row(position);
            let sin = sin.row(position);
            let out = out.row(row);
            if !interleaved {
                for (own, other) in [(0, width / 2), (width / 2, 0)] {
                    for_spans!(V, 0..width / 2, |span| {
                        let across = span.load(x.add(other)) * span.load(sin.add(own));
                        span.store(out.add(own), span.load(x.add(own)).mul_add(span.load(cos.add(own)), across))
                    });
                }
            } else {
                for_spans!(V, 0..width, |span| {
                    let own = span.load(x);
                    let other = if V::LANES == 1 { V::load(x.add(span.at ^ 1)) } else { swap_neighbours(own) };
                    span.store(out, own.mul_add(span.load(cos), other * span.load(sin)))
                });
            }
            (position, row) = (if position + 1 < tables[0].count { position + 1 } else { 0 }, row + 1);
        });
    }
}
