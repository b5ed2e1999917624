//! AVX-512 VNNI, AVX-VNNI, AVX2 and SSE2.

use std::arch::x86_64::*;
use std::is_x86_feature_detected as has;
use std::mem::transmute;

use super::{Dots, Kernels};
use crate::settings::Isa;
use crate::simd::Float;

static AVX512_VNNI: Kernels =
    kernels!(Avx512Vnni, 4 x 3, "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,avx2,fma,f16c");
static AVX_VNNI: Kernels = kernels!(AvxVnni, 6 x 2, "avxvnni,avx2,fma,f16c");
static AVX2: Kernels = kernels!(Avx2, 4 x 2, "avx2,fma,f16c");
pub(super) static BASELINE: Kernels = kernels!(Sse2, 2 x 4);

/// Each with whether it can be used.
pub(super) fn candidates(isa: Isa) -> [(bool, &'static Kernels); 3] {
    let has_avx2 = matches!(isa, Isa::Avx512 | Isa::Avx2);
    [
        (isa == Isa::Avx512 && has!("avx512vnni"), &AVX512_VNNI),
        (has_avx2 && has!("avxvnni"), &AVX_VNNI),
        (has_avx2, &AVX2),
    ]
}

/// What the widths have in common, with `$look_up` on a table of 128 bits.
macro_rules! common {
    ($words:ty, $floats:ident, $p:ident, $s:ident, |$table:ident, $codes:ident| $look_up:expr) => {
        pastey::paste! {
            type Words = $words;
            type Floats = <f32 as Float>::$floats;

            words! {
                load(source: *const u8) -> $words = [<$p _loadu_ $s>](source.cast());
                splat(word: i32) -> $words = [<$p _set1_epi32>](word);
                add(a: $words, b: $words) -> $words = [<$p _add_epi32>](a, b);
                and(a: $words, b: $words) -> $words = [<$p _and_ $s>](a, b);
                shift(words: $words, left: i32) -> $words = {
                    let count = _mm_cvtsi32_si128(left.abs());
                    if left < 0 { [<$p _srl_epi32>](words, count) } else { [<$p _sll_epi32>](words, count) }
                };
                look_up($table: &[u8; 16], $codes: $words) -> $words = $look_up;
                to_floats(words: $words) -> Self::Floats = std::mem::transmute_copy(&[<$p _cvtepi32_ps>](words));
            }
        }
    };
}

/// [`Dots::dot`] on even and odd bytes that are widened to 16 bits, so that nothing saturates.
macro_rules! widening_dot {
    ($p:ident, $sums:expr, $codes:expr, $factors:expr) => {
        pastey::paste! {{
            let even_factors = [<$p _srai_epi16>]::<8>([<$p _slli_epi16>]::<8>($factors));
            let even = [<$p _madd_epi16>](Self::and($codes, Self::splat(0x00ff_00ff)), even_factors);
            let odd = [<$p _madd_epi16>]([<$p _srli_epi16>]::<8>($codes), [<$p _srai_epi16>]::<8>($factors));
            Self::add($sums, Self::add(even, odd))
        }}
    };
}

struct Avx512Vnni;

impl Dots for Avx512Vnni {
    const HAS_ROOM_FOR_TOTALS: bool = true;

    common!(__m512i, Avx512, _mm512, si512, |table, codes| {
        _mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128(table.as_ptr().cast())), codes)
    });

    #[inline(always)]
    unsafe fn dot<const BITS: u32>(sums: __m512i, codes: __m512i, factors: __m512i) -> __m512i {
        // SAFETY: the caller's promise.
        unsafe { _mm512_dpbusd_epi32(sums, codes, factors) }
    }
}

struct AvxVnni;

impl Dots for AvxVnni {
    common!(__m256i, Avx2, _mm256, si256, |table, codes| Avx2::look_up(table, codes));

    #[inline(always)]
    unsafe fn dot<const BITS: u32>(sums: __m256i, codes: __m256i, factors: __m256i) -> __m256i {
        // SAFETY: the caller's promise.
        unsafe { _mm256_dpbusd_avx_epi32(sums, codes, factors) }
    }
}

/// Its instruction adds pairs of products in 16 bits. Those of 7-bit codes fit, and so does a whole group of 4-bit ones.
struct Avx2;

impl Dots for Avx2 {
    const TELLS_WIDTHS: bool = true;
    const HAS_PLAIN_SUMS: bool = false;

    common!(__m256i, Avx2, _mm256, si256, |table, codes| {
        _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128(table.as_ptr().cast())), codes)
    });

    #[inline(always)]
    unsafe fn dot<const BITS: u32>(sums: __m256i, codes: __m256i, factors: __m256i) -> __m256i {
        // SAFETY: the caller's promise.
        unsafe {
            match BITS {
                4 => _mm256_add_epi16(sums, _mm256_maddubs_epi16(codes, factors)),
                7 => Self::add(sums, Self::settle::<4>(_mm256_maddubs_epi16(codes, factors))),
                _ => widening_dot!(_mm256, sums, codes, factors),
            }
        }
    }

    #[inline(always)]
    unsafe fn settle<const BITS: u32>(sums: __m256i) -> __m256i {
        // SAFETY: the caller's promise.
        if BITS == 4 { unsafe { _mm256_madd_epi16(sums, _mm256_set1_epi16(1)) } } else { sums }
    }
}

struct Sse2;

impl Dots for Sse2 {
    common!(__m128i, Baseline, _mm, si128, |table, codes| {
        transmute::<[u8; 16], __m128i>(transmute::<__m128i, [u8; 16]>(codes).map(|code| table[usize::from(code % 16)]))
    });

    #[inline(always)]
    unsafe fn dot<const BITS: u32>(sums: __m128i, codes: __m128i, factors: __m128i) -> __m128i {
        // SAFETY: the caller's promise.
        unsafe { widening_dot!(_mm, sums, codes, factors) }
    }
}
