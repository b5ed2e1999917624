//! Transposition in registers.
//!
//! A vector's size names its instruction set, so each function picks its instructions when it is compiled.

#[cfg(target_arch = "aarch64")]
use std::arch::aarch64::*;
#[cfg(target_feature = "simd128")]
use std::arch::wasm32::{u32x4_shuffle, u64x2_shuffle};
#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64", target_feature = "simd128"))]
use std::mem::transmute_copy as cast;

use super::Vector;

/// How many elements [`transpose`] takes from each line: those in 128 bits.
pub(crate) const fn group<V: Vector>() -> usize {
    if V::LANES == 1 { 1 } else { 16 / size_of::<V::Elem>() }
}

/// Vector `i`, for `i` below [`group`], holds element `i` of each of the lines that start at `line(lane)`.
///
/// # Safety
/// [`group`] elements are readable at `line(lane)` for every lane.
#[inline(always)]
pub(crate) unsafe fn transpose<V: Vector>(line: impl Fn(usize) -> *const V::Elem + Copy) -> [V; 4] {
    // SAFETY: the caller's promise.
    unsafe {
        match group::<V>() {
            4 => {
                let (even_low, even_high) = zip(load_groups::<V>(line, 0), load_groups(line, 2));
                let (odd_low, odd_high) = zip(load_groups::<V>(line, 1), load_groups(line, 3));
                let (low, high) = (zip(even_low, odd_low), zip(even_high, odd_high));
                [low.0, low.1, high.0, high.1]
            }
            2 => {
                let (low, high) = zip(load_groups::<V>(line, 0), load_groups(line, 1));
                [low, high, low, high]
            }
            _ => [V::load(line(0)); 4],
        }
    }
}

/// A vector of 128 bits from each of lines `first`, `first + group`, and so on. Crossing between the 128-bit parts
/// while loading spares the one port that shuffles.
///
/// # Safety
/// As for [`transpose`].
#[inline(always)]
unsafe fn load_groups<V: Vector>(line: impl Fn(usize) -> *const V::Elem, first: usize) -> V {
    // SAFETY: the caller's promise, and a vector exists only where its instructions do.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        if const { size_of::<V>() >= 32 } {
            let step = group::<V>();
            let low = _mm256_loadu2_m128(line(first + step).cast(), line(first).cast());
            if const { size_of::<V>() == 32 } {
                return cast(&low);
            }
            let most =
                _mm512_insertf32x4::<2>(_mm512_castps256_ps512(low), _mm_loadu_ps(line(first + 2 * step).cast()));
            return cast(&_mm512_insertf32x4::<3>(most, _mm_loadu_ps(line(first + 3 * step).cast())));
        }
        V::load(line(first))
    }
}

/// Interleaves the low halves, and the high halves, within each 128 bits.
#[inline(always)]
pub(crate) fn zip<V: Vector>(a: V, b: V) -> (V, V) {
    #[allow(unused_macros)]
    macro_rules! both {
        ($low:expr, $high:expr) => {
            // SAFETY: the sizes match, and a vector exists only where its instructions do.
            unsafe { (cast(&$low(cast(&a), cast(&b))), cast(&$high(cast(&a), cast(&b)))) }
        };
    }
    #[cfg(target_arch = "x86_64")]
    match (size_of::<V>(), V::DOUBLE) {
        (64, false) => both!(_mm512_unpacklo_ps, _mm512_unpackhi_ps),
        (64, true) => both!(_mm512_unpacklo_pd, _mm512_unpackhi_pd),
        (32, false) => both!(_mm256_unpacklo_ps, _mm256_unpackhi_ps),
        (32, true) => both!(_mm256_unpacklo_pd, _mm256_unpackhi_pd),
        (_, false) => both!(_mm_unpacklo_ps, _mm_unpackhi_ps),
        (_, true) => both!(_mm_unpacklo_pd, _mm_unpackhi_pd),
    }
    #[cfg(target_arch = "aarch64")]
    match (size_of::<V>(), V::DOUBLE) {
        (16, false) => both!(vzip1q_f32, vzip2q_f32),
        (16, true) => both!(vzip1q_f64, vzip2q_f64),
        _ => (a, b),
    }
    #[cfg(target_feature = "simd128")]
    if V::DOUBLE {
        both!(u64x2_shuffle::<0, 2>, u64x2_shuffle::<1, 3>)
    } else {
        both!(u32x4_shuffle::<0, 4, 1, 5>, u32x4_shuffle::<2, 6, 3, 7>)
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64", target_feature = "simd128")))]
    (a, b)
}
