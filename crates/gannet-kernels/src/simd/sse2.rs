//! 128-bit vectors that every x86-64 processor has.

use std::arch::x86_64::*;

use super::{Real, Vector, fold_halves};

macro_rules! vector {
    ($type:ident($raw:ty), $mask:ident, [$elem:ident; $lanes:literal], $s:ident, $i:ident, $fraction:literal) => {
        pastey::paste! {
            #[derive(Clone, Copy)]
            #[repr(transparent)]
            pub(crate) struct $type(pub(crate) $raw);

            mask!($mask($raw): [<_mm_and_ $s>], [<_mm_or_ $s>],
                |x| not [<_mm_xor_ $s>](x, $type::from_bits(u64::MAX).0), any [<_mm_movemask_ $s>](x) != 0);
            operators!($type: [<_mm_add_ $s>], [<_mm_sub_ $s>], [<_mm_mul_ $s>], [<_mm_div_ $s>]);

            impl Real for $type {
                type Mask = $mask;
                const DOUBLE: bool = size_of::<$elem>() == 8;
                const FUSED: bool = false;

                intrinsics! {
                    fn constant(value: f64) -> Self = Self::splat(value as $elem);
                    fn from_bits(bits: u64) -> Self = Self::splat($elem::from_bits(bits as _));
                    fn mul_add(self, b: Self, c: Self) -> Self = self * b + c;
                    fn sqrt(self) -> Self = Self([<_mm_sqrt_ $s>](self.0));
                    fn min(self, b: Self) -> Self = Self([<_mm_min_ $s>](self.0, b.0));
                    fn max(self, b: Self) -> Self = Self([<_mm_max_ $s>](self.0, b.0));
                    fn lt(self, b: Self) -> $mask = $mask([<_mm_cmplt_ $s>](self.0, b.0));
                    fn le(self, b: Self) -> $mask = $mask([<_mm_cmple_ $s>](self.0, b.0));
                    fn eq(self, b: Self) -> $mask = $mask([<_mm_cmpeq_ $s>](self.0, b.0));
                    fn select(m: $mask, a: Self, b: Self) -> Self =
                        Self([<_mm_or_ $s>]([<_mm_and_ $s>](m.0, a.0), [<_mm_andnot_ $s>](m.0, b.0)));
                    fn and(self, b: Self) -> Self = Self([<_mm_and_ $s>](self.0, b.0));
                    fn or(self, b: Self) -> Self = Self([<_mm_or_ $s>](self.0, b.0));
                    fn xor(self, b: Self) -> Self = Self([<_mm_xor_ $s>](self.0, b.0));
                    fn shift_to_exponent(self) -> Self =
                        Self([<_mm_castsi128_ $s>]([<_mm_slli_ $i>]::<$fraction>([<_mm_cast $s _si128>](self.0))));
                    fn shift_from_exponent(self) -> Self =
                        Self([<_mm_castsi128_ $s>]([<_mm_srli_ $i>]::<$fraction>([<_mm_cast $s _si128>](self.0))));
                }
            }

            impl Vector for $type {
                type Elem = $elem;
                const LANES: usize = $lanes;

                intrinsics! {
                    fn splat(value: $elem) -> Self = Self([<_mm_set1_ $s>](value));
                    fn sum(self) -> $elem = fold_halves::<$elem, $lanes>(bytemuck::cast(self.0), |a, b| a + b);
                    fn largest(self) -> $elem =
                        fold_halves::<$elem, $lanes>(bytemuck::cast(self.0), |a, b| if a > b { a } else { b });
                }
                intrinsics! {
                    unsafe fn load(source: *const $elem) -> Self = Self([<_mm_loadu_ $s>](source));
                    unsafe fn store(self, destination: *mut $elem) -> () = [<_mm_storeu_ $s>](destination, self.0);
                }
            }
        }
    };
}

vector!(F32(__m128), Mask32, [f32; 4], ps, epi32, 23);
vector!(F64(__m128d), Mask64, [f64; 2], pd, epi64, 52);
