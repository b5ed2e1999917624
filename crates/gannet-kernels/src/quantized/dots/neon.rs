//! NEON with i8mm, with dotprod, and with neither. Their bytes are all signed.
//!
//! Stable Rust has no intrinsics for the two extensions.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected as has};

use super::{Dots, Kernels, VECTOR_BYTES};
use crate::settings::Isa;
use crate::simd::neon::F32;

static I8MM: Kernels = kernels!(I8mm, 4 x 4, "dotprod,i8mm");
static DOTPROD: Kernels = kernels!(Dotprod, 4 x 4, "dotprod");
static PLAIN: Kernels = kernels!(Plain, 4 x 4);

/// Each with whether it can be used.
pub(super) fn candidates(isa: Isa) -> [(bool, &'static Kernels); 3] {
    let has_dotprod = isa == Isa::Neon && has!("dotprod");
    [(has_dotprod && has!("i8mm"), &I8MM), (has_dotprod, &DOTPROD), (isa == Isa::Neon, &PLAIN)]
}

macro_rules! common {
    () => {
        type Words = int32x4_t;
        type Floats = F32;
        const TELLS_WIDTHS: bool = true;
        const IS_SIGNED: bool = true;

        words! {
            load(source: *const u8) -> int32x4_t = vreinterpretq_s32_u8(vld1q_u8(source));
            splat(word: i32) -> int32x4_t = vdupq_n_s32(word);
            add(a: int32x4_t, b: int32x4_t) -> int32x4_t = vaddq_s32(a, b);
            and(a: int32x4_t, b: int32x4_t) -> int32x4_t = vandq_s32(a, b);
            shift(words: int32x4_t, left: i32) -> int32x4_t =
                vreinterpretq_s32_u32(vshlq_u32(vreinterpretq_u32_s32(words), vdupq_n_s32(left)));
            look_up(table: &[u8; 16], codes: int32x4_t) -> int32x4_t =
                vreinterpretq_s32_u8(vqtbl1q_u8(vld1q_u8(table.as_ptr()), vreinterpretq_u8_s32(codes)));
            to_floats(words: int32x4_t) -> F32 = F32(vcvtq_f32_s32(words));
        }
    };
}

#[inline(always)]
fn signed<const BITS: u32>(codes: int32x4_t) -> int32x4_t {
    // SAFETY: the target has NEON.
    if BITS == 8 { unsafe { veorq_s32(codes, vreinterpretq_s32_u8(vdupq_n_u8(0x80))) } } else { codes }
}

#[inline]
#[target_feature(enable = "dotprod")]
fn sdot(mut sums: int32x4_t, a: int32x4_t, b: int32x4_t) -> int32x4_t {
    // SAFETY: it touches only these registers.
    unsafe {
        asm!("sdot {0:v}.4s, {1:v}.16b, {2:v}.16b", inout(vreg) sums, in(vreg) a, in(vreg) b, options(pure, nomem, nostack))
    };
    sums
}

/// Adds the 2 by 2 products of two rows of eight bytes with two columns of eight.
#[inline]
#[target_feature(enable = "i8mm")]
fn smmla(mut sums: int32x4_t, rows: int32x4_t, columns: int32x4_t) -> int32x4_t {
    // SAFETY: it touches only these registers.
    unsafe {
        asm!("smmla {0:v}.4s, {1:v}.16b, {2:v}.16b", inout(vreg) sums, in(vreg) rows, in(vreg) columns, options(pure, nomem, nostack));
    }
    sums
}

struct Plain;

impl Dots for Plain {
    common!();

    #[inline(always)]
    unsafe fn dot<const BITS: u32>(sums: int32x4_t, codes: int32x4_t, factors: int32x4_t) -> int32x4_t {
        // SAFETY: the target has NEON.
        unsafe {
            let codes = vreinterpretq_s8_s32(signed::<BITS>(codes));
            let factors = vreinterpretq_s8_s32(factors);
            let low = vmull_s8(vget_low_s8(codes), vget_low_s8(factors));
            let high = vmull_high_s8(codes, factors);
            match BITS {
                8 => vaddq_s32(sums, vpaddq_s32(vpaddlq_s16(low), vpaddlq_s16(high))),
                _ => vpadalq_s16(sums, vpaddq_s16(low, high)),
            }
        }
    }
}

struct Dotprod;

impl Dots for Dotprod {
    common!();

    #[inline(always)]
    unsafe fn dot<const BITS: u32>(sums: int32x4_t, codes: int32x4_t, factors: int32x4_t) -> int32x4_t {
        // SAFETY: the caller's promise.
        unsafe { sdot(sums, signed::<BITS>(codes), factors) }
    }
}

/// In its tiles, each two rows share their sums: the first has two lanes of both, and the second the other two.
struct I8mm;

impl Dots for I8mm {
    const HAS_PLAIN_SUMS: bool = false;

    common!();

    #[inline(always)]
    unsafe fn dot<const BITS: u32>(sums: int32x4_t, codes: int32x4_t, factors: int32x4_t) -> int32x4_t {
        // SAFETY: the caller's promise.
        unsafe { Dotprod::dot::<BITS>(sums, codes, factors) }
    }

    #[inline(always)]
    unsafe fn dot_tile<const BITS: u32, const ROWS: usize, const VECTORS: usize>(
        sums: &mut [[int32x4_t; VECTORS]; ROWS],
        codes: [*const u8; VECTORS],
        factors: *const i8,
        pitch: usize,
    ) {
        // SAFETY: the caller's promise.
        unsafe {
            for vector in 0..VECTORS {
                let first = signed::<BITS>(Self::load(codes[vector]));
                let second = signed::<BITS>(Self::load(codes[vector].add(VECTOR_BYTES)));
                for row in (0..ROWS).step_by(2) {
                    let rows = vcombine_s8(vld1_s8(factors.add(row * pitch)), vld1_s8(factors.add((row + 1) * pitch)));
                    let rows = vreinterpretq_s32_s8(rows);
                    sums[row][vector] = smmla(sums[row][vector], rows, vzip1q_s32(first, second));
                    sums[row + 1][vector] = smmla(sums[row + 1][vector], rows, vzip2q_s32(first, second));
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn settle_tile<const BITS: u32, const ROWS: usize, const VECTORS: usize>(
        sums: &mut [[int32x4_t; VECTORS]; ROWS],
    ) {
        for [first, second] in sums.as_chunks_mut::<2>().0 {
            for (first, second) in first.iter_mut().zip(second) {
                // SAFETY: the target has NEON.
                unsafe {
                    let (left, right) = (vreinterpretq_s64_s32(*first), vreinterpretq_s64_s32(*second));
                    *first = vreinterpretq_s32_s64(vzip1q_s64(left, right));
                    *second = vreinterpretq_s32_s64(vzip2q_s64(left, right));
                }
            }
        }
    }
}
