//! The arithmetic on a buffer of points: Cooley and Tukey's decimation in frequency.

use std::ops::{Add, Sub};

use crate::gemm::lanes;
use crate::simd::{Float, Vector};

/// A block of at most this many points stays in the first-level cache through all its passes (`fft_batch`).
const CACHED_POINTS: usize = 256;

/// One complex number of each line.
#[derive(Clone, Copy)]
struct Point<V> {
    re: V,
    im: V,
}

impl<V: Vector> Point<V> {
    /// # Safety
    /// The buffer has this point.
    #[inline(always)]
    unsafe fn load(buffer: *const V::Elem, index: usize) -> Self {
        // SAFETY: the caller's promise.
        unsafe {
            Self { re: V::load(buffer.add(2 * index * V::LANES)), im: V::load(buffer.add((2 * index + 1) * V::LANES)) }
        }
    }

    /// # Safety
    /// As for [`Self::load`].
    #[inline(always)]
    unsafe fn store(self, buffer: *mut V::Elem, index: usize) {
        // SAFETY: the caller's promise.
        unsafe {
            self.re.store(buffer.add(2 * index * V::LANES));
            self.im.store(buffer.add((2 * index + 1) * V::LANES));
        }
    }

    #[inline(always)]
    fn times(self, [re, im]: [V::Elem; 2]) -> Self {
        let (re, im) = (V::splat(re), V::splat(im));
        Self { re: self.re.mul_add(re, -(self.im * im)), im: self.re.mul_add(im, self.im * re) }
    }

    #[inline(always)]
    fn scaled(self, factor: f64) -> Self {
        Self { re: self.re * V::constant(factor), im: self.im * V::constant(factor) }
    }

    #[inline(always)]
    fn conj(self) -> Self {
        Self { re: self.re, im: -self.im }
    }

    /// `[self - i other, self + i other]`.
    #[inline(always)]
    fn with_turned(self, other: Self) -> [Self; 2] {
        [
            Self { re: self.re + other.im, im: self.im - other.re },
            Self { re: self.re - other.im, im: self.im + other.re },
        ]
    }
}

impl<V: Vector> Add for Point<V> {
    type Output = Self;

    #[inline(always)]
    fn add(self, other: Self) -> Self {
        Self { re: self.re + other.re, im: self.im + other.im }
    }
}

impl<V: Vector> Sub for Point<V> {
    type Output = Self;

    #[inline(always)]
    fn sub(self, other: Self) -> Self {
        Self { re: self.re - other.re, im: self.im - other.im }
    }
}

/// The transform of 2, 3, 4 or 5 points.
#[inline(always)]
fn butterfly<V: Vector>(x: &mut [Point<V>]) {
    const SIN_THIRD: f64 = 0.866_025_403_784_438_6;
    const COS_FIFTHS: [f64; 2] = [0.309_016_994_374_947_45, -0.809_016_994_374_947_5];
    const SIN_FIFTHS: [f64; 2] = [0.951_056_516_295_153_5, 0.587_785_252_292_473_1];
    match *x {
        [a, b] => (x[0], x[1]) = (a + b, a - b),
        [a, b, c] => {
            x[0] = a + (b + c);
            [x[1], x[2]] = (a - (b + c).scaled(0.5)).with_turned((b - c).scaled(SIN_THIRD));
        }
        [a, b, c, d] => {
            (x[0], x[2]) = ((a + c) + (b + d), (a + c) - (b + d));
            [x[1], x[3]] = (a - c).with_turned(b - d);
        }
        [a, b, c, d, e] => {
            let [cos1, cos2] = COS_FIFTHS;
            let [sin1, sin2] = SIN_FIFTHS;
            let (sums, differences) = ([b + e, c + d], [b - e, c - d]);
            x[0] = a + (sums[0] + sums[1]);
            [x[1], x[4]] = (a + sums[0].scaled(cos1) + sums[1].scaled(cos2))
                .with_turned(differences[0].scaled(sin1) + differences[1].scaled(sin2));
            [x[2], x[3]] = (a + sums[0].scaled(cos2) + sums[1].scaled(cos1))
                .with_turned(differences[0].scaled(sin2) - differences[1].scaled(sin1));
        }
        _ => unreachable!("there is no such radix"),
    }
}

/// Splits each block of `len` points into `RADIX` shorter transforms. `roots` are those of a multiple of `len`.
#[inline(always)]
fn split_blocks<V: Vector, const RADIX: usize>(buffer: &mut [V::Elem], len: usize, roots: &[[V::Elem; 2]]) {
    let part = len / RADIX;
    let stride = roots.len() / len;
    for block in buffer.chunks_exact_mut(len * 2 * V::LANES) {
        let block = block.as_mut_ptr();
        for first in 0..part {
            let mut points = [Point { re: V::constant(0.0), im: V::constant(0.0) }; RADIX];
            for (branch, point) in points.iter_mut().enumerate() {
                // SAFETY: the index is below `len`.
                *point = unsafe { Point::load(block, first + branch * part) };
            }
            butterfly(&mut points);
            for (branch, point) in points.into_iter().enumerate() {
                let turned =
                    if first == 0 || branch == 0 { point } else { point.times(roots[first * branch * stride]) };
                // SAFETY: as above.
                unsafe { turned.store(block, first + branch * part) };
            }
        }
    }
}

simd! {
    avx512: Always,
    fn pass<T, V>(buffer: &mut [T], len: usize, radix: usize, roots: &[[T; 2]]) {
        match radix {
            2 => split_blocks::<V, 2>(buffer, len, roots),
            3 => split_blocks::<V, 3>(buffer, len, roots),
            4 => split_blocks::<V, 4>(buffer, len, roots),
            _ => split_blocks::<V, 5>(buffer, len, roots),
        }
    }
}

/// The forward transform of the whole buffer. The frequencies end up with their digits reversed.
pub(super) fn decimate<T: Float>(buffer: &mut [T], radices: &[usize], roots: &[[T; 2]]) {
    let mut len = buffer.len() / (2 * lanes::<T>());
    if len > CACHED_POINTS {
        pass(buffer, len, radices[0], roots);
        let part = buffer.len() / radices[0];
        return buffer.chunks_exact_mut(part).for_each(|block| decimate(block, &radices[1..], roots));
    }
    for &radix in radices {
        pass(buffer, len, radix, roots);
        len /= radix;
    }
}

simd! {
    avx512: Always,
    /// From the transform of a real signal's pairs, at these `places`, to twice its own. Without them it is the reverse, on
    /// points in their order.
    pub(super) fn untangle<T, V>(buffer: &mut [T], places: Option<&[u32]>, roots: &[[T; 2]]) {
        let (half, points) = (roots.len() / 2, buffer.len() / (2 * V::LANES));
        for (frequency, &[cos, sin]) in roots[..=half / 2].iter().enumerate() {
            let mirrored = [frequency, half - frequency];
            let [low, high] = places.map_or(mirrored, |places| mirrored.map(|at| places[at] as usize));
            assert!(low < points && high < points);
            // SAFETY: both are in the buffer.
            unsafe {
                let a = Point::<V>::load(buffer.as_ptr(), low);
                let b = Point::load(buffer.as_ptr(), high).conj();
                let odd = (a - b).times([sin, if places.is_some() { -cos } else { cos }]);
                (a + b - odd).conj().store(buffer.as_mut_ptr(), high);
                (a + b + odd).store(buffer.as_mut_ptr(), low);
            }
        }
    }
}
