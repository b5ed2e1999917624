//! WebAssembly's vectors.

use std::arch::wasm32::*;

use super::{Dots, Kernels};
use crate::simd::Float;

pub(super) static BASELINE: Kernels = kernels!(Simd128, 2 x 4);

struct Simd128;

impl Dots for Simd128 {
    type Words = v128;
    type Floats = <f32 as Float>::Baseline;

    words! {
        load(source: *const u8) -> v128 = v128_load(source.cast());
        splat(word: i32) -> v128 = i32x4_splat(word);
        add(a: v128, b: v128) -> v128 = i32x4_add(a, b);
        and(a: v128, b: v128) -> v128 = v128_and(a, b);
        shift(words: v128, left: i32) -> v128 =
            if left < 0 { u32x4_shr(words, left.unsigned_abs()) } else { u32x4_shl(words, left.unsigned_abs()) };
        look_up(table: &[u8; 16], codes: v128) -> v128 = u8x16_swizzle(Self::load(table.as_ptr()), codes);
        to_floats(words: v128) -> Self::Floats = std::mem::transmute_copy(&f32x4_convert_i32x4(words));
    }

    #[inline(always)]
    unsafe fn dot<const BITS: u32>(sums: v128, codes: v128, factors: v128) -> v128 {
        let even = i32x4_dot_i16x8(v128_and(codes, u16x8_splat(0xff)), i16x8_shr(i16x8_shl(factors, 8), 8));
        let odd = i32x4_dot_i16x8(u16x8_shr(codes, 8), i16x8_shr(factors, 8));
        i32x4_add(sums, i32x4_add(even, odd))
    }
}
