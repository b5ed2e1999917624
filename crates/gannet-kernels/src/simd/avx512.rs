//! 512-bit vectors.

use std::arch::x86_64::*;
use std::ops::{BitAnd, BitOr};

use super::{Real, Vector};

const QUIET: i32 = _MM_FROUND_NO_EXC;

macro_rules! vector {
    ($type:ident($raw:ty), $mask:ident($bits:ty), [$elem:ident; $lanes:literal], $s:ident, $i:ident, $fraction:literal) => {
        pastey::paste! {
            #[derive(Clone, Copy)]
            #[repr(transparent)]
            pub(crate) struct $type(pub(crate) $raw);

            mask!($mask($bits): BitAnd::bitand, BitOr::bitor, |x| not !x, any x != 0);
            operators!($type: [<_mm512_add_ $s>], [<_mm512_sub_ $s>], [<_mm512_mul_ $s>], [<_mm512_div_ $s>]);

            impl Real for $type {
                type Mask = $mask;
                const DOUBLE: bool = size_of::<$elem>() == 8;
                const FUSED: bool = true;
                const SCALES_AT_ONCE: bool = true;

                outlined_with!("avx512f,avx512bw,avx512dq,avx512vl,avx2,fma,f16c");

                intrinsics! {
                    fn constant(value: f64) -> Self = Self::splat(value as $elem);
                    fn from_bits(bits: u64) -> Self = Self::splat($elem::from_bits(bits as _));
                    fn mul_add(self, b: Self, c: Self) -> Self = Self([<_mm512_fmadd_ $s>](self.0, b.0, c.0));
                    fn sqrt(self) -> Self = Self([<_mm512_sqrt_ $s>](self.0));
                    fn quick_sqrt(self) -> Self = if Self::DOUBLE { self.sqrt() } else {
                        // One Newton step from a 14-bit estimate keeps the divider free.
                        let inverse = Self([<_mm512_rsqrt14_ $s>](self.0));
                        let root = self * inverse;
                        (-root).mul_add(root, self).mul_add(inverse * 0.5, root)
                    };
                    fn min(self, b: Self) -> Self = Self([<_mm512_min_ $s>](self.0, b.0));
                    fn max(self, b: Self) -> Self = Self([<_mm512_max_ $s>](self.0, b.0));
                    fn lt(self, b: Self) -> $mask = $mask([<_mm512_cmp_ $s _mask>]::<_CMP_LT_OQ>(self.0, b.0));
                    fn le(self, b: Self) -> $mask = $mask([<_mm512_cmp_ $s _mask>]::<_CMP_LE_OQ>(self.0, b.0));
                    fn eq(self, b: Self) -> $mask = $mask([<_mm512_cmp_ $s _mask>]::<_CMP_EQ_OQ>(self.0, b.0));
                    fn select(m: $mask, a: Self, b: Self) -> Self = Self([<_mm512_mask_blend_ $s>](m.0, b.0, a.0));
                    fn and(self, b: Self) -> Self = Self([<_mm512_and_ $s>](self.0, b.0));
                    fn or(self, b: Self) -> Self = Self([<_mm512_or_ $s>](self.0, b.0));
                    fn xor(self, b: Self) -> Self = Self([<_mm512_xor_ $s>](self.0, b.0));
                    fn shift_to_exponent(self) -> Self =
                        Self([<_mm512_castsi512_ $s>]([<_mm512_slli_ $i>]::<$fraction>([<_mm512_cast $s _si512>](self.0))));
                    fn shift_from_exponent(self) -> Self =
                        Self([<_mm512_castsi512_ $s>]([<_mm512_srli_ $i>]::<$fraction>([<_mm512_cast $s _si512>](self.0))));
                    fn round(self) -> Self = Self([<_mm512_roundscale_ $s>]::<{ _MM_FROUND_TO_NEAREST_INT | QUIET }>(self.0));
                    fn floor(self) -> Self = Self([<_mm512_roundscale_ $s>]::<{ _MM_FROUND_TO_NEG_INF | QUIET }>(self.0));
                    fn ceil(self) -> Self = Self([<_mm512_roundscale_ $s>]::<{ _MM_FROUND_TO_POS_INF | QUIET }>(self.0));
                    fn trunc(self) -> Self = Self([<_mm512_roundscale_ $s>]::<{ _MM_FROUND_TO_ZERO | QUIET }>(self.0));
                    fn scale(self, exponent: Self) -> Self = Self([<_mm512_scalef_ $s>](self.0, exponent.0));
                    fn scale_normal(self, exponent: Self) -> Self = self.scale(exponent);
                    fn scale_unless(self, vanishes: $mask, exponent: Self) -> Self =
                        Self([<_mm512_maskz_scalef_ $s>](!vanishes.0, self.0, exponent.0));
                    fn split(self) -> (Self, Self) = (
                        Self([<_mm512_getmant_ $s>]::<_MM_MANT_NORM_1_2, _MM_MANT_SIGN_ZERO>(self.0)),
                        Self([<_mm512_getexp_ $s>](self.0)),
                    );
                }
            }

            impl Vector for $type {
                type Elem = $elem;
                const LANES: usize = $lanes;

                intrinsics! {
                    fn splat(value: $elem) -> Self = Self([<_mm512_set1_ $s>](value));
                    fn sum(self) -> $elem = [<_mm512_reduce_add_ $s>](self.0);
                    fn largest(self) -> $elem = [<_mm512_reduce_max_ $s>](self.0);
                    fn first_lanes(len: usize) -> $mask = $mask(((1u32 << len.min($lanes)) - 1) as $bits);
                }
                intrinsics! {
                    unsafe fn load(source: *const $elem) -> Self = Self([<_mm512_loadu_ $s>](source));
                    unsafe fn store(self, destination: *mut $elem) -> () = [<_mm512_storeu_ $s>](destination, self.0);
                    unsafe fn load_partial(source: *const $elem, len: usize) -> Self =
                        Self([<_mm512_maskz_loadu_ $s>](Self::first_lanes(len).0, source));
                    unsafe fn store_partial(self, destination: *mut $elem, len: usize) -> () =
                        [<_mm512_mask_storeu_ $s>](destination, Self::first_lanes(len).0, self.0);
                }
            }
        }
    };
}

vector!(F32(__m512), Mask32(u16), [f32; 16], ps, epi32, 23);
vector!(F64(__m512d), Mask64(u8), [f64; 8], pd, epi64, 52);
