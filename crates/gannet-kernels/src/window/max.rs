//! Max pooling, and the two linear maps that its choices define.
//!
//! A choice is stored as a position: the cell's number, in row-major order, within its window cut to the image.

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;
#[cfg(target_arch = "x86_64")]
use std::mem::transmute_copy as cast;
use std::ops::Range;

use super::Slide;
use crate::buffer::Scratch;
use crate::image::{Images, lengths, lines};
use crate::pool;
use crate::simd::{Float, Vector, load_some, prefetch_vector, store_some, vectors};
use crate::{ArrayMut, ArrayRef, Dtype, Result};

/// How many elements ahead of a window its rows are fetched.
const AHEAD: usize = 512;

/// The most cells of an image of `size` that a window holds. For `F32` images it may be at most 2^24.
pub fn window_cells(slides: [Slide; 2], size: [usize; 2]) -> usize {
    slides[0].size.min(size[0]) * slides[1].size.min(size[1])
}

/// The dtype of the positions in windows over an image of `size`.
pub fn position_dtype(slides: [Slide; 2], size: [usize; 2]) -> Dtype {
    if window_cells(slides, size) <= 256 { Dtype::U8 } else { Dtype::I64 }
}

/// The largest value in each window of `x`, and its position: the first of equals, or the last NaN.
/// Panics if the shapes, layouts or dtypes do not fit.
pub fn max_pool(x: ArrayRef, pooled: ArrayMut, positions: ArrayMut, slides: [Slide; 2]) -> Result {
    by_float!(x.dtype(), run(Task::Choose, x, pooled.view(), positions.view(), slides))
}

/// The value of `x` at the given position in each window. Panics as [`max_pool`] does.
pub fn pick(x: ArrayRef, positions: ArrayRef, pooled: ArrayMut, slides: [Slide; 2]) -> Result {
    by_float!(x.dtype(), run(Task::Pick, x, pooled.view(), positions, slides))
}

/// The transpose of [`pick`]: each cell of `x` is the sum of `pooled` over the windows that chose it.
pub fn unpool(pooled: ArrayRef, positions: ArrayRef, x: ArrayMut, slides: [Slide; 2]) -> Result {
    by_float!(x.dtype(), run(Task::Unpool, x.view(), pooled, positions, slides))
}

#[derive(Clone, Copy, PartialEq)]
enum Task {
    Choose,
    Pick,
    Unpool,
}

#[derive(Clone, Copy)]
struct Pooling<T> {
    slides: [Slide; 2],
    size: [usize; 2],
    pooled_size: [usize; 2],
    channels: usize,
    /// What a position grows by from one row of a window to the next.
    pitch: usize,
    x: Images<T>,
    pooled: Images<T>,
    /// Laid out like `pooled`.
    positions: pool::Shared<u8>,
    has_bytes: bool,
}

/// The arrays that `task` writes must be views of an `ArrayMut`.
fn run<T: Float>(task: Task, x: ArrayRef, pooled: ArrayRef, positions: ArrayRef, slides: [Slide; 2]) -> Result {
    let [batch, channels, height, width] = lengths(x);
    let [_, _, rows, columns] = lengths(pooled);
    let size = [height, width];
    let cells = window_cells(slides, [height, width]);
    assert!(pooled.shape()[..2] == [batch, channels] && positions.shape() == pooled.shape(), "the shapes differ");
    assert!(pooled.dtype() == T::DTYPE && positions.dtype() == position_dtype(slides, size), "a wrong dtype");
    assert!(crate::image::is_channels_last(positions.layout()), "the positions are not channels-last");
    assert!(T::DTYPE == Dtype::F64 || cells <= 1 << 24, "f32 cannot count {cells} cells");
    if batch * channels == 0 {
        return Ok(());
    }
    slides[0].check(height, rows);
    slides[1].check(width, columns);
    let pooling = Pooling::<T> {
        slides,
        size,
        pooled_size: [rows, columns],
        channels,
        pitch: slides[1].size.min(width),
        x: Images::of(x),
        pooled: Images::of(pooled),
        positions: pool::Shared::new(positions.address()),
        has_bytes: positions.dtype() == Dtype::U8,
    };
    let cost = channels.next_multiple_of(16);
    if task == Task::Unpool {
        let mut windows = Scratch::<[usize; 2]>::new(width)?;
        for (x, entry) in windows.iter_mut().enumerate() {
            let range = slides[1].windows(x, columns);
            *entry = [range.start, range.end];
        }
        // SAFETY: the arrays fit each other, and the ranges are disjoint.
        pool::for_ranges(batch * height * width, 3 * cost, |pixels| unsafe { spread(&pooling, &windows, pixels) });
    } else {
        // SAFETY: as above.
        pool::for_ranges(batch * rows * columns, cost.saturating_mul(cells + 2), |pixels| unsafe {
            if task == Task::Choose { choose(&pooling, pixels) } else { follow(&pooling, pixels) }
        });
    }
    Ok(())
}

impl<T: Float> Pooling<T> {
    /// The address of a pooled value's position if positions are bytes, and if they are words.
    #[inline(always)]
    fn position_of(&self, value: *const T) -> (*mut u8, *mut i64) {
        let first = self.positions.get();
        let index = (value.addr() - self.pooled.first.get().addr()) / size_of::<T>();
        (first.wrapping_add(index), first.cast::<i64>().wrapping_add(index))
    }

    /// The positions that belong to the first `left` of the pooled values from `value` on, as floats.
    ///
    /// # Safety
    /// The pooled array has those values, and the positions are readable.
    #[inline(always)]
    unsafe fn load_positions<V: Vector<Elem = T>>(&self, value: *const T, left: usize) -> V {
        // SAFETY: the caller's promise, and a vector exists only where its instructions do.
        unsafe {
            let (bytes, words) = self.position_of(value);
            #[cfg(target_arch = "x86_64")]
            match (size_of::<V>(), V::LANES) {
                (64, 16) if self.has_bytes => {
                    let bytes = _mm_maskz_loadu_epi8(((1u32 << left.min(16)) - 1) as u16, bytes.cast());
                    return cast(&_mm512_cvtepi32_ps(_mm512_cvtepu8_epi32(bytes)));
                }
                (32, 8) if self.has_bytes && left >= 8 => {
                    return cast(&_mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadl_epi64(bytes.cast()))));
                }
                _ => {}
            }
            let mut lanes = [T::ZERO; 16];
            if self.has_bytes && left >= V::LANES {
                (0..V::LANES).for_each(|lane| lanes[lane] = T::from_f64(f32::from(*bytes.add(lane)).into()));
            } else {
                for (lane, place) in lanes.iter_mut().enumerate().take(left.min(V::LANES)) {
                    *place =
                        T::from_f64(if self.has_bytes { (*bytes.add(lane)).into() } else { *words.add(lane) as f64 });
                }
            }
            V::read(&lanes, 0)
        }
    }

    /// The reverse of [`Self::load_positions`].
    ///
    /// # Safety
    /// The pooled array has those values, the positions are writable, and each lane is a position.
    #[inline(always)]
    unsafe fn store_positions<V: Vector<Elem = T>>(&self, positions: V, value: *const T, left: usize) {
        // SAFETY: the caller's promise, and a vector exists only where its instructions do.
        unsafe {
            let (bytes, words) = self.position_of(value);
            #[cfg(target_arch = "x86_64")]
            match (size_of::<V>(), V::LANES) {
                (64, 16) if self.has_bytes => {
                    let narrow = _mm512_cvtepi32_epi8(_mm512_cvttps_epi32(cast(&positions)));
                    return _mm_mask_storeu_epi8(bytes.cast(), ((1u32 << left.min(16)) - 1) as u16, narrow);
                }
                (32, 8) if self.has_bytes && left >= 8 => {
                    let wide = _mm256_cvttps_epi32(cast(&positions));
                    let halves = _mm_packs_epi32(_mm256_castsi256_si128(wide), _mm256_extracti128_si256::<1>(wide));
                    return _mm_storel_epi64(bytes.cast(), _mm_packus_epi16(halves, halves));
                }
                _ => {}
            }
            let mut lanes = [T::ZERO; 16];
            positions.write(&mut lanes, 0);
            if self.has_bytes && left >= V::LANES {
                (0..V::LANES).for_each(|lane| *bytes.add(lane) = lanes[lane].to_f64().to_int_unchecked());
            } else {
                for (lane, position) in lanes.iter().enumerate().take(left.min(V::LANES)) {
                    let position = position.to_f64() as i64;
                    if self.has_bytes { *bytes.add(lane) = position as u8 } else { *words.add(lane) = position }
                }
            }
        }
    }

    /// Calls `f(window, pooled, left)` for each vector of channels of the pooled `pixels`.
    #[inline(always)]
    fn for_windows<V: Vector<Elem = T>>(&self, pixels: Range<usize>, f: impl Fn(Window<T>, *mut T, usize)) {
        for line in lines(self.pooled_size, pixels) {
            let ys = self.slides[0].cells(line.y, self.size[0]);
            for x in line.xs {
                let xs = self.slides[1].cells(x, self.size[1]);
                let corner = self.x.at(line.image, ys.start, xs.start);
                let pooled = self.pooled.at(line.image, line.y, x);
                macro_rules! each_vector {
                    ($size:expr) => {
                        for (at, left) in vectors::<V>(self.channels) {
                            f(Window { corner: corner.wrapping_add(at), size: $size }, pooled.wrapping_add(at), left);
                        }
                    };
                }
                // The usual windows are unrolled.
                match [ys.len(), xs.len()] {
                    [2, 2] => each_vector!([2, 2]),
                    [3, 3] => each_vector!([3, 3]),
                    size => each_vector!(size),
                }
            }
        }
    }

    /// Calls `f(values, position)` for each cell of `window`.
    ///
    /// # Safety
    /// The window is one from [`Self::for_windows`], with its `left`.
    #[inline(always)]
    unsafe fn for_cells<V: Vector<Elem = T>>(&self, window: Window<T>, left: usize, mut f: impl FnMut(V, V)) {
        let (pitch, mut first) = (V::constant(self.pitch as i64 as f64), V::constant(0.0));
        for y in 0..window.size[0] {
            let mut position = first;
            for x in 0..window.size[1] {
                let cell = window.corner.wrapping_add(y * self.x.row_stride + x * self.channels);
                if y + 2 >= window.size[0] && x + 2 >= window.size[1] {
                    prefetch_vector::<V>(cell.wrapping_add(AHEAD));
                }
                // SAFETY: the caller's promise.
                f(unsafe { load_some(cell, left) }, position);
                position = position + 1.0;
            }
            first = first + pitch;
        }
    }
}

/// A window cut to the image, from some channel on.
#[derive(Clone, Copy)]
struct Window<T> {
    corner: *const T,
    size: [usize; 2],
}

simd! {
    unsafe fn choose<T, V>(pooling: &Pooling<T>, pixels: Range<usize>) {
        let pooling = *pooling;
        // SAFETY: the caller's promise.
        pooling.for_windows::<V>(pixels, #[inline(always)] |window, pooled, left| unsafe {
            let (mut best, mut chosen) = (V::constant(f64::NEG_INFINITY), V::constant(0.0));
            pooling.for_cells::<V>(window, left, #[inline(always)] |value, position| {
                let wins = value.gt(best) | value.is_nan();
                (best, chosen) = (V::select(wins, value, best), V::select(wins, position, chosen));
            });
            store_some(best, pooled, left);
            pooling.store_positions(chosen, pooled, left);
        });
    }
}

simd! {
    unsafe fn follow<T, V>(pooling: &Pooling<T>, pixels: Range<usize>) {
        // SAFETY: the caller's promise.
        pooling.for_windows::<V>(pixels, #[inline(always)] |window, pooled, left| unsafe {
            let mut picked = V::constant(0.0);
            let chosen = pooling.load_positions::<V>(pooled, left);
            pooling.for_cells::<V>(window, left, #[inline(always)] |value, position| picked = V::select(position.eq(chosen), value, picked));
            store_some(picked, pooled, left);
        });
    }
}

simd! {
    /// `windows` holds the start and end of the windows across that hold each column.
    unsafe fn spread<T, V>(pooling: &Pooling<T>, windows: &[[usize; 2]], pixels: Range<usize>) {
        let pooling = *pooling;
        let zero = V::constant(0.0);
        let Pooling { slides: [down, across], size: [height, width], channels, .. } = pooling;
        for line in lines(pooling.size, pixels) {
            let rows = down.windows(line.y, pooling.pooled_size[0]);
            for x in line.xs {
                let cell = pooling.x.at(line.image, line.y, x);
                let mut is_first = true;
                // SAFETY: the caller's promise.
                unsafe {
                    for row in rows.clone() {
                        let before = (line.y - down.cells(row, height).start) * pooling.pitch;
                        for column in windows[x][0]..windows[x][1] {
                            let position = V::constant((before + x - across.cells(column, width).start) as i64 as f64);
                            let pooled = pooling.pooled.at(line.image, row, column);
                            for (at, left) in vectors::<V>(channels) {
                                let is_chosen = pooling.load_positions::<V>(pooled.add(at), left).eq(position);
                                let value = V::select(is_chosen, load_some(pooled.add(at), left), zero);
                                let sum = if is_first { value } else { value + load_some::<V>(cell.add(at), left) };
                                store_some(sum, cell.add(at), left);
                            }
                            is_first = false;
                        }
                    }
                    if is_first {
                        cell.write_bytes(0, channels);
                    }
                }
            }
        }
    }
}
