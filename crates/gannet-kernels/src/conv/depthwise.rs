//! Convolution of each channel by itself, with vectors along the channels.

use std::ops::Range;

use super::Epilogue;
use super::partials::{self, add_rows};
use super::problem::{Problem, clipped};
use crate::Result;
use crate::buffer::Scratch;
use crate::gemm::{Block, Matrix, pack};
use crate::pool;
use crate::ranges::steps;
use crate::simd::{Cache, Float, Vector, load_some, prefetch, store_some, vectors};

/// The elements of the target that are worked on together, in cache.
const BLOCK: usize = 4096;
/// How many elements ahead of a tile its rows are fetched.
const AHEAD: usize = 2048;
/// With fewer channels than this, this many neighbouring pixels are taken as one.
const JOINED: usize = 16;
/// From this many taps across, pixels at the edges share their weights too.
const WIDE_FILTER: usize = 5;

/// # Safety
/// As for [`super::convolve`], and the problem is depthwise or has no terms.
pub(super) unsafe fn convolve<T: Float>(problem: &Problem<T>, epilogue: Epilogue) -> Result {
    let (mut problem, channels) = (*problem, problem.groups * problem.outputs);
    if problem.terms() == 0 {
        (problem.axes[0].taps, problem.axes[1].taps) = (0, 0);
    }
    let [down, across] = problem.axes;
    let stride = channels.next_multiple_of(16);
    let mut weights = Scratch::<T>::new(down.taps * across.taps * stride)?;
    for row in 0..down.taps {
        let taps =
            Matrix { row_stride: across.tap_stride, column_stride: problem.group_stride, ..problem.filter(0, row, 0) };
        // SAFETY: the caller's promise, and there is room for the rows in whole vectors.
        unsafe { pack(taps, across.taps, channels, weights.as_mut_ptr().add(row * across.taps * stride), stride) };
    }
    let can_join = channels < JOINED && across.stride == 1 && problem.target.pixel_stride == channels;
    // The weights of each tap and then the bias, repeated for the joined pixels.
    let mut joined = Scratch::<T>::new(if can_join { (down.taps * across.taps + 1) * JOINED * channels } else { 0 })?;
    for (tap, repeated) in joined.chunks_mut(JOINED * channels).enumerate() {
        let own = match weights.get(tap * stride..tap * stride + channels) {
            Some(own) => own,
            None if problem.bias_from(0).is_null() => continue,
            // SAFETY: the caller's promise.
            None => unsafe { std::slice::from_raw_parts(problem.bias_from(0), channels) },
        };
        repeated.chunks_mut(channels).for_each(|pixel| pixel.copy_from_slice(own));
    }
    let step = (BLOCK / channels).max(1).next_multiple_of(across.output.min(BLOCK));
    pool::for_ranges(problem.pixels(), stride * (2 + problem.terms() / 2), |pixels| {
        for rows in steps(pixels.start, pixels.end, step) {
            // SAFETY: the caller's promise, and the ranges are disjoint.
            unsafe { convolve_pixels(&problem, [&weights, &joined], stride, rows.clone()) };
            if let Some(epilogue) = epilogue {
                epilogue(Block { batch: 0, rows, columns: 0..channels });
            }
        }
    });
    Ok(())
}

simd! {
    unsafe fn convolve_pixels<T, V>(problem: &Problem<T>, weights: [&[T]; 2], stride: usize, pixels: Range<usize>) {
        let [weights, joined] = weights;
        let Problem { axes: [down, across], source, target, .. } = *problem;
        let interior = if across.taps == 0 { 0..across.output } else { across.interior(0..across.taps) };
        let channels = problem.groups * problem.outputs;
        for line in problem.lines(pixels) {
            let inside = clipped(&line.xs, &interior);
            let rows = down.taps_inside(line.y);
            let mut x = line.xs.start;
            while x < line.xs.end {
                let columns = across.taps_inside(x);
                let left = if inside.contains(&x) { inside.end - x } else { 0 };
                let corner = [down.position(line.y, rows.start), across.position(x, columns.start)];
                let tile = Tile {
                    source: source.at(line.image, corner[0] as usize, corner[1] as usize),
                    source_steps: [down.dilation.wrapping_mul(source.row_stride), across.dilation * channels],
                    weights: weights.as_ptr().wrapping_add((rows.start * across.taps + columns.start) * stride),
                    weight_steps: [across.taps * stride, stride],
                    taps: [rows.len(), columns.len()],
                    bias: problem.bias_from(0),
                    target: target.at(line.image, line.y, x),
                    pixel_steps: [across.stride * channels, target.pixel_stride],
                    channels,
                };
                // SAFETY: the caller's promise; a tile of several pixels lies in the interior, or knows their taps.
                x += unsafe {
                    match left {
                        1.. if !joined.is_empty() && inside.len() >= JOINED => {
                            // The last tile steps back to be whole.
                            let wide = JOINED * channels;
                            let back = JOINED.saturating_sub(left);
                            let bias = joined[joined.len() - wide..].as_ptr();
                            let tile = Tile {
                                source: tile.source.wrapping_sub(back * channels),
                                weights: joined[rows.start * across.taps * wide..].as_ptr(),
                                weight_steps: [across.taps * wide, wide],
                                bias: if tile.bias.is_null() { tile.bias } else { bias },
                                target: tile.target.wrapping_sub(back * channels),
                                pixel_steps: [wide; 2],
                                channels: wide,
                                ..tile
                            };
                            JOINED * if left >= 4 * JOINED { tile.run::<V, 4, 2>(None) } else { tile.run::<V, 1, 4>(None) } - back
                        }
                        ..4 if across.taps >= WIDE_FILTER && joined.is_empty() && x + 4 <= line.xs.end => {
                            let own: [_; 4] = std::array::from_fn(|pixel| across.taps_inside(x + pixel));
                            let (first, back) = (own[3].start, columns.start - own[3].start);
                            let tile = Tile {
                                source: tile.source.wrapping_sub(back * tile.source_steps[1]),
                                weights: tile.weights.wrapping_sub(back * stride),
                                taps: [rows.len(), columns.end - first],
                                ..tile
                            };
                            tile.run::<V, 4, 2>(Some(&own.map(|own| own.start - first..own.end - first)))
                        }
                        4.. => tile.run::<V, 4, 2>(None),
                        2.. => tile.run::<V, 2, 2>(None),
                        _ => tile.run::<V, 1, 4>(None),
                    }
                };
            }
        }
    }
}

/// Neighbouring pixels, and the taps that lie inside the source for them. Steps count elements, down and across.
struct Tile<T> {
    source: *const T,
    source_steps: [usize; 2],
    /// Padded to whole vectors.
    weights: *const T,
    weight_steps: [usize; 2],
    taps: [usize; 2],
    /// Null for none.
    bias: *const T,
    target: *mut T,
    /// From one pixel to the next, in the source and in the target.
    pixel_steps: [usize; 2],
    channels: usize,
}

#[allow(clippy::needless_range_loop)]
impl<T: Float> Tile<T> {
    /// Computes `PIXELS` pixels, `VECTORS` vectors of channels at a time, and returns their number. Each takes
    /// only its `own` columns of the taps, if those are given.
    ///
    /// # Safety
    /// The tile has those pixels.
    #[inline(always)]
    unsafe fn run<V: Vector<Elem = T>, const PIXELS: usize, const VECTORS: usize>(
        &self,
        own: Option<&[Range<usize>; PIXELS]>,
    ) -> usize {
        let whole = self.channels - self.channels % (VECTORS * V::LANES);
        // SAFETY: the caller's promise.
        unsafe {
            for block in 0..whole / (VECTORS * V::LANES) {
                self.run_channels::<V, PIXELS, VECTORS>(block * VECTORS * V::LANES, V::LANES, own);
            }
            for (at, left) in vectors::<V>(self.channels - whole) {
                self.run_channels::<V, PIXELS, 1>(whole + at, left, own);
            }
        }
        PIXELS
    }

    /// # Safety
    /// As for [`Self::run`], and there are `VECTORS` vectors from channel `first` on, each of at least `left` lanes
    /// or of all.
    #[inline(always)]
    unsafe fn run_channels<V: Vector<Elem = T>, const PIXELS: usize, const VECTORS: usize>(
        &self,
        first: usize,
        left: usize,
        own: Option<&[Range<usize>; PIXELS]>,
    ) {
        let mut sums = [[V::constant(0.0); PIXELS]; VECTORS];
        // SAFETY: the caller's promise.
        unsafe {
            for vector in 0..if self.bias.is_null() { 0 } else { VECTORS } {
                sums[vector] = [load_some(self.bias.add(first + vector * V::LANES), left); PIXELS];
            }
            for row in 0..self.taps[0] {
                let mut from = self.source.wrapping_add(row * self.source_steps[0] + first);
                let mut weights = self.weights.wrapping_add(row * self.weight_steps[0] + first);
                for column in 0..self.taps[1] {
                    let mut factors = [V::constant(0.0); VECTORS];
                    for vector in 0..VECTORS {
                        factors[vector] = V::load(weights.add(vector * V::LANES));
                    }
                    for pixel in 0..PIXELS {
                        if own.is_some_and(|own| !own[pixel].contains(&column)) {
                            continue;
                        }
                        for vector in 0..VECTORS {
                            let at = from.wrapping_add(pixel * self.pixel_steps[0] + vector * V::LANES);
                            sums[vector][pixel] =
                                load_some::<V>(at, left).mul_add(factors[vector], sums[vector][pixel]);
                        }
                    }
                    (from, weights) =
                        (from.wrapping_add(self.source_steps[1]), weights.wrapping_add(self.weight_steps[1]));
                }
            }
            for pixel in 0..PIXELS {
                for vector in 0..VECTORS {
                    let at = pixel * self.pixel_steps[1] + first + vector * V::LANES;
                    store_some(sums[vector][pixel], self.target.add(at), left);
                    // The pixels' channels are met out of order, which the processor's own prefetching cannot follow.
                    let lowest = self.taps[0].saturating_sub(1) * self.source_steps[0] + pixel * self.pixel_steps[0];
                    prefetch(Cache::Second, self.source.wrapping_add(lowest + first + vector * V::LANES + AHEAD), 1);
                    prefetch(Cache::Second, self.target.wrapping_add(at + AHEAD), 1);
                }
            }
        }
    }
}

/// # Safety
/// As for [`super::correlate`], and the problem is depthwise.
pub(super) unsafe fn correlate<T: Float>(problem: &Problem<T>, weights: &mut [T], bias: Option<&mut [T]>) -> Result {
    let (channels, len) = (problem.groups, weights.len());
    let step = (BLOCK / channels).max(16).next_multiple_of(problem.axes[1].output.min(64));
    partials::sum(problem.pixels(), step, 1, weights, bias, |pixels, _, weights, bias| {
        // SAFETY: the caller's promise, and this task has its sums to itself.
        unsafe {
            weights.write_bytes(0, len);
            for block in steps(pixels.start, pixels.end, step) {
                correlate_pixels(problem, block.clone(), weights);
                if let Some(bias) = bias {
                    add_rows(
                        problem.target.at(0, 0, block.start),
                        channels,
                        block.len(),
                        channels,
                        bias,
                        block.start > pixels.start,
                    );
                }
            }
        }
        Ok(())
    })
}

simd! {
    unsafe fn correlate_pixels<T, V>(problem: &Problem<T>, pixels: Range<usize>, weights: *mut T) {
        let Problem { axes: [down, across], source, target, groups: channels, .. } = *problem;
        let lines = problem.lines(pixels);
        let steps = [across.stride * channels, channels];
        for column in 0..across.taps {
            let interior = across.interior(column..column + 1);
            for line in lines.clone() {
                let xs = clipped(&line.xs, &interior);
                let mut rows = down.taps_inside(line.y);
                while !rows.is_empty() {
                    let corner = [down.position(line.y, rows.start), across.position(xs.start, column)];
                    let run = Run {
                        source: source.at(line.image, corner[0] as usize, corner[1] as usize),
                        target: target.at(line.image, line.y, xs.start),
                        pixels: xs.len(),
                        pixel_steps: steps,
                        weights: weights.wrapping_add((rows.start * across.taps + column) * channels),
                        tap_steps: [down.dilation.wrapping_mul(source.row_stride), across.taps * channels],
                    };
                    // SAFETY: the caller's promise; these taps of these pixels lie inside the source.
                    rows.start += unsafe {
                        match rows.len() {
                            1 => run.add::<V, 1>(channels),
                            2 | 4 => run.add::<V, 2>(channels),
                            _ => run.add::<V, 3>(channels),
                        }
                    };
                }
            }
        }
    }
}

/// Neighbouring pixels of the target, and what some taps in one column of the filter read for them.
struct Run<T> {
    source: *const T,
    target: *const T,
    pixels: usize,
    /// From one pixel to the next, in the source and in the target.
    pixel_steps: [usize; 2],
    weights: *mut T,
    /// From one tap to the next, in the source and in the weights.
    tap_steps: [usize; 2],
}

#[allow(clippy::needless_range_loop)]
impl<T: Float> Run<T> {
    /// Adds to the gradients of `TAPS` taps, and returns their number.
    ///
    /// # Safety
    /// The run has those taps and channels.
    #[inline(always)]
    unsafe fn add<V: Vector<Elem = T>, const TAPS: usize>(&self, channels: usize) -> usize {
        let whole = channels - channels % (2 * V::LANES);
        // SAFETY: the caller's promise.
        unsafe {
            for pair in 0..whole / (2 * V::LANES) {
                self.add_channels::<V, TAPS, 2>(pair * 2 * V::LANES, V::LANES);
            }
            for (at, left) in vectors::<V>(channels - whole) {
                self.add_channels::<V, TAPS, 1>(whole + at, left);
            }
        }
        TAPS
    }

    /// # Safety
    /// As for [`Self::add`] and [`Tile::run_channels`].
    #[inline(always)]
    unsafe fn add_channels<V: Vector<Elem = T>, const TAPS: usize, const VECTORS: usize>(
        &self,
        first: usize,
        left: usize,
    ) {
        let mut sums = [[V::constant(0.0); VECTORS]; TAPS];
        // SAFETY: the caller's promise.
        unsafe {
            for pixel in 0..self.pixels {
                for vector in 0..VECTORS {
                    let at = first + vector * V::LANES;
                    let gradient = load_some::<V>(self.target.add(pixel * self.pixel_steps[1] + at), left);
                    prefetch(
                        Cache::Second,
                        self.target.wrapping_add((pixel + self.pixels) * self.pixel_steps[1] + at),
                        1,
                    );
                    prefetch(
                        Cache::Second,
                        self.source.wrapping_add(pixel * self.pixel_steps[0] + TAPS * self.tap_steps[0] + at),
                        1,
                    );
                    for tap in 0..TAPS {
                        let value = load_some::<V>(
                            self.source.add(pixel * self.pixel_steps[0] + tap * self.tap_steps[0] + at),
                            left,
                        );
                        sums[tap][vector] = value.mul_add(gradient, sums[tap][vector]);
                    }
                }
            }
            for tap in 0..TAPS {
                for vector in 0..VECTORS {
                    let total = self.weights.add(tap * self.tap_steps[1] + first + vector * V::LANES);
                    store_some(load_some::<V>(total, left) + sums[tap][vector], total, left);
                }
            }
        }
    }
}
