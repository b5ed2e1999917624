//! The changes of basis. Polynomials are evaluated at 0, ±1 and infinity.
#![allow(clippy::needless_range_loop)]

use std::ops::Range;

use super::{Planes, SIDE, TILE, tile_grid};
use crate::conv::problem::Problem;
use crate::image::{Images, lines};
use crate::simd::{Cache, Float, Mask, Vector, load_some, prefetch, store_some, vectors};

/// How much smaller than another tap's largest gradient that of a tap may be. The rounding errors of each reach the
/// others, so this bounds their share at about 2⁻¹⁷ in `f32`.
const MOST_TAP_RATIO: f64 = 64.0;

/// `x * factor + addend`.
#[inline(always)]
fn fma<V: Vector>(x: V, factor: f64, addend: V) -> V {
    x.mul_add(V::constant(factor), addend)
}

#[inline(always)]
fn of_input<V: Vector>(d: [V; 4]) -> [V; 4] {
    [d[0] - d[2], d[1] + d[2], d[2] - d[1], d[3] - d[1]]
}

#[inline(always)]
fn of_filter<V: Vector>(w: [V; 3]) -> [V; 4] {
    let even = (w[0] + w[2]) * 0.5;
    [w[0], fma(w[1], 0.5, even), fma(w[1], -0.5, even), w[2]]
}

/// The transpose of [`of_filter`].
#[inline(always)]
fn to_filter<V: Vector>(m: [V; 4]) -> [V; 3] {
    let sum = m[1] + m[2];
    [fma(sum, 0.5, m[0]), (m[1] - m[2]) * 0.5, fma(sum, 0.5, m[3])]
}

/// The first result has no part of the last pixel in it, nor the second of the first pixel.
#[inline(always)]
fn to_output<V: Vector>(m: [V; 4]) -> [V; 2] {
    [m[0] + (m[1] + m[2]), (m[1] - m[2]) + m[3]]
}

/// The transpose of [`to_output`].
#[inline(always)]
fn of_output<V: Vector>(y: [V; 2]) -> [V; 4] {
    [y[0], y[0] + y[1], y[0] - y[1], y[1]]
}

/// Applies `$change`, from `$from` vectors to `$to`, down the columns and then along the rows of a square. `$load` is
/// the square's element at `$i` and `$j`, and `$store` puts away the result's `$value` there.
macro_rules! both_ways {
    ($change:ident, [$($from:literal)*] => $to:tt, |$i:ident, $j:ident| $load:expr, |$value:ident| $store:expr) => {
        both_ways!(@with $change, [$($from)*], [$($from)*], $to, $to, $i, $j, $load, $value, $store)
    };
    (@with $change:ident, [$($column:literal)*], $from:tt, [$($row:literal)*], $to:tt, $i:ident, $j:ident, $load:expr, $value:ident, $store:expr) => {{
        let columns = [$({ let $j: usize = $column; $change(both_ways!(@list $from, $i, $load)) }),*];
        $({
            let $i: usize = $row;
            let row = $change(both_ways!(@list $from, $j, columns[$j][$i]));
            both_ways!(@list $to, $j, { let $value = row[$j]; $store });
        })*
    }};
    (@list [$($number:literal)*], $index:ident, $element:expr) => { [$({ let $index: usize = $number; $element }),*] };
}

/// The addresses of a square of pixels from `corner` on, with `outside` for those that images of `size` lack.
#[inline(always)]
fn square<T: Float, const N: usize>(
    images: &Images<T>,
    size: [usize; 2],
    image: usize,
    corner: [isize; 2],
    channel: usize,
    outside: *mut T,
) -> [[*mut T; N]; N] {
    let mut pixels = [[outside; N]; N];
    for i in 0..N {
        let y = (corner[0] + i as isize) as usize;
        if y < size[0] {
            for j in 0..N {
                let x = (corner[1] + j as isize) as usize;
                pixels[i][j] =
                    std::hint::select_unpredictable(x < size[1], images.at(image, y, x).wrapping_add(channel), outside);
            }
        }
    }
    pixels
}

/// Fetches channel `at` of the pixels that are new in the tile below this one.
#[inline(always)]
fn fetch_below<T, const N: usize>(pixels: &[[*mut T; N]; N], at: usize, row_stride: usize) {
    for i in N - TILE..N {
        for j in N - TILE..N {
            prefetch(Cache::Second, pixels[i][j].wrapping_add(at + TILE * row_stride), 1);
        }
    }
}

simd! {
    /// Writes a row of `planes` for each of `tiles`, from those `channels` of the source.
    ///
    /// # Safety
    /// The source is readable, the planes have room for rows of whole vectors, and `zeros` is as long as a row.
    pub(super) unsafe fn spread_inputs<T, V>(problem: &Problem<T>, tiles: Range<usize>, channels: Range<usize>, planes: Planes<T>, zeros: *mut T) {
        let [down, across] = problem.axes;
        let source = problem.source;
        for line in lines(tile_grid(problem), tiles) {
            for (index, x) in line.xs.enumerate() {
                let corner = [down.position(TILE * line.y, 0), across.position(TILE * x, 0)];
                let pixels = square::<T, SIDE>(&source, [down.input, across.input], line.image, corner, channels.start, zeros);
                for (at, left) in vectors::<V>(channels.len()) {
                    let to = planes.at(0, line.before + index).wrapping_add(at);
                    fetch_below(&pixels, at, source.row_stride);
                    // SAFETY: the caller's promise.
                    unsafe {
                        both_ways!(of_input, [0 1 2 3] => [0 1 2 3], |i, j| load_some::<V>(pixels[i][j].add(at), left),
                            |value| value.store(to.add((SIDE * i + j) * planes.plane_stride)))
                    }
                }
            }
        }
    }
}

simd! {
    /// [`spread_inputs`] for the target, whose sums over these tiles are added to `totals` unless that is null.
    ///
    /// # Safety
    /// As for [`spread_inputs`], for the target; and `totals` is null or as long as `channels`.
    pub(super) unsafe fn spread_outputs<T, V>(problem: &Problem<T>, tiles: Range<usize>, channels: Range<usize>, planes: Planes<T>, zeros: *mut T, totals: *mut T) {
        let size = problem.axes.map(|axis| axis.output);
        let target = problem.target;
        for line in lines(tile_grid(problem), tiles) {
            for (index, x) in line.xs.enumerate() {
                let pixels = square::<T, TILE>(&target, size, line.image, [(TILE * line.y) as isize, (TILE * x) as isize], channels.start, zeros);
                for (at, left) in vectors::<V>(channels.len()) {
                    let to = planes.at(0, line.before + index).wrapping_add(at);
                    let mut sums = [V::constant(0.0); TILE];
                    fetch_below(&pixels, at, target.row_stride);
                    // SAFETY: the caller's promise.
                    unsafe {
                        both_ways!(of_output, [0 1] => [0 1 2 3],
                            |i, j| {
                                let value = load_some::<V>(pixels[i][j].add(at), left);
                                sums[j] = if i == 0 { value } else { sums[j] + value };
                                value
                            },
                            |value| value.store(to.add((SIDE * i + j) * planes.plane_stride)));
                        if !totals.is_null() {
                            let sum = sums[0] + sums[1];
                            store_some(sum + load_some::<V>(totals.add(at), left), totals.add(at), left);
                        }
                    }
                }
            }
        }
    }
}

simd! {
    /// Writes `rows` rows of `planes` from the nine `taps`, whose rows of `columns` weights lie `stride` apart.
    ///
    /// # Safety
    /// The weights are readable, and the planes have room for rows of whole vectors.
    pub(super) unsafe fn spread_filters<T, V>(taps: &[*const T; 9], stride: isize, rows: usize, columns: usize, planes: Planes<T>) {
        for row in 0..rows {
            for (at, left) in vectors::<V>(columns) {
                let from = row as isize * stride + at as isize;
                let to = planes.at(0, row).wrapping_add(at);
                // SAFETY: the caller's promise.
                unsafe {
                    both_ways!(of_filter, [0 1 2] => [0 1 2 3], |i, j| load_some::<V>(taps[3 * i + j].offset(from), left),
                        |value| value.store(to.add((SIDE * i + j) * planes.plane_stride)))
                }
            }
        }
    }
}

simd! {
    /// The transpose of [`spread_filters`]: `taps` has a plane per tap. It returns whether the results can be
    /// trusted: they are finite, and no tap is so large that its rounding errors would show in another.
    ///
    /// # Safety
    /// The planes are readable in rows of whole vectors, and the taps are writable.
    pub(super) unsafe fn collect_filters<T, V>(planes: Planes<T>, rows: usize, columns: usize, taps: Planes<T>) -> bool {
        let (mut poison, mut largest) = (V::constant(0.0), [V::constant(0.0); 9]);
        for row in 0..rows {
            for (at, left) in vectors::<V>(columns) {
                let from = planes.at(0, row).wrapping_add(at);
                let to = taps.at(0, row).wrapping_add(at);
                let mut sum = V::constant(0.0);
                // SAFETY: the caller's promise.
                unsafe {
                    both_ways!(to_filter, [0 1 2 3] => [0 1 2], |i, j| V::load(from.add((SIDE * i + j) * planes.plane_stride)),
                        |value| {
                            sum = sum + value;
                            largest[3 * i + j] = largest[3 * i + j].max(value.abs());
                            store_some(value, to.add((3 * i + j) * taps.plane_stride), left)
                        })
                }
                poison = fma(sum, 0.0, poison);
            }
        }
        let (mut least, mut most) = (f64::INFINITY, 0f64);
        for tap in largest {
            let size = tap.largest().to_f64();
            (least, most) = (least.min(size), most.max(size));
        }
        !poison.is_nan().any() && most <= least * MOST_TAP_RATIO
    }
}

simd! {
    /// Writes those `channels` of the target's `tiles` from a row of `planes` each, and adds the bias. It returns
    /// whether all results are finite.
    ///
    /// # Safety
    /// The planes are readable in rows of whole vectors; the tiles are writable; and so is a row at `spare`.
    pub(super) unsafe fn collect_outputs<T, V>(problem: &Problem<T>, tiles: Range<usize>, channels: Range<usize>, planes: Planes<T>, spare: *mut T) -> bool {
        let size = problem.axes.map(|axis| axis.output);
        let target = problem.target;
        let bias = problem.bias_from(channels.start);
        let mut poison = V::constant(0.0);
        for line in lines(tile_grid(problem), tiles) {
            for (index, x) in line.xs.enumerate() {
                let pixels = square::<T, TILE>(&target, size, line.image, [(TILE * line.y) as isize, (TILE * x) as isize], channels.start, spare);
                for (at, left) in vectors::<V>(channels.len()) {
                    let from = planes.at(0, line.before + index).wrapping_add(at);
                    fetch_below(&pixels, at, target.row_stride);
                    // SAFETY: the caller's promise.
                    unsafe {
                        let bias = if bias.is_null() { V::constant(0.0) } else { load_some(bias.add(at), left) };
                        both_ways!(to_output, [0 1 2 3] => [0 1], |i, j| V::load(from.add((SIDE * i + j) * planes.plane_stride)),
                            |value| {
                                poison = fma(value, 0.0, poison);
                                store_some(value + bias, pixels[i][j].add(at), left)
                            })
                    }
                }
            }
        }
        !poison.is_nan().any()
    }
}
