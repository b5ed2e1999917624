//! 128-bit vectors of WebAssembly, for builds with the target feature `simd128`.

use std::arch::wasm32::*;

use super::{Real, Vector};

mask!(Truths(v128): v128_and, v128_or, |x| not v128_not(x), any v128_any_true(x));

macro_rules! vector {
    ($type:ident, [$elem:ident; $lanes:literal], $s:ident, $u:ident, $fraction:literal) => {
        pastey::paste! {
            #[derive(Clone, Copy)]
            #[repr(transparent)]
            pub(crate) struct $type(v128);

            operators!($type: [<$s _add>], [<$s _sub>], [<$s _mul>], [<$s _div>]);

            impl Real for $type {
                type Mask = Truths;
                const DOUBLE: bool = size_of::<$elem>() == 8;
                const FUSED: bool = false;

                intrinsics! {
                    fn constant(value: f64) -> Self = Self::splat(value as $elem);
                    fn from_bits(bits: u64) -> Self = Self([<$u _splat>](bits as _));
                    fn mul_add(self, b: Self, c: Self) -> Self = self * b + c;
                    fn sqrt(self) -> Self = Self([<$s _sqrt>](self.0));
                    // These keep their first operand unless the second is strictly beyond it.
                    fn min(self, b: Self) -> Self = Self([<$s _pmin>](b.0, self.0));
                    fn max(self, b: Self) -> Self = Self([<$s _pmax>](b.0, self.0));
                    fn lt(self, b: Self) -> Truths = Truths([<$s _lt>](self.0, b.0));
                    fn le(self, b: Self) -> Truths = Truths([<$s _le>](self.0, b.0));
                    fn eq(self, b: Self) -> Truths = Truths([<$s _eq>](self.0, b.0));
                    fn select(m: Truths, a: Self, b: Self) -> Self = Self(v128_bitselect(a.0, b.0, m.0));
                    fn and(self, b: Self) -> Self = Self(v128_and(self.0, b.0));
                    fn or(self, b: Self) -> Self = Self(v128_or(self.0, b.0));
                    fn xor(self, b: Self) -> Self = Self(v128_xor(self.0, b.0));
                    fn shift_to_exponent(self) -> Self = Self([<$u _shl>](self.0, $fraction));
                    fn shift_from_exponent(self) -> Self = Self([<$u _shr>](self.0, $fraction));
                    fn round(self) -> Self = Self([<$s _nearest>](self.0));
                    fn floor(self) -> Self = Self([<$s _floor>](self.0));
                    fn ceil(self) -> Self = Self([<$s _ceil>](self.0));
                    fn trunc(self) -> Self = Self([<$s _trunc>](self.0));
                }
            }

            impl $type {
                intrinsics! {
                    fn fold(self, f: fn($elem, $elem) -> $elem) -> $elem =
                        super::fold_halves::<$elem, $lanes>(std::mem::transmute::<v128, [$elem; $lanes]>(self.0), f);
                }
            }

            impl Vector for $type {
                type Elem = $elem;
                const LANES: usize = $lanes;

                intrinsics! {
                    fn splat(value: $elem) -> Self = Self([<$s _splat>](value));
                    fn sum(self) -> $elem = self.fold(|a, b| a + b);
                    fn largest(self) -> $elem = self.fold(|a, b| if a > b { a } else { b });
                }
                intrinsics! {
                    unsafe fn load(source: *const $elem) -> Self = Self(v128_load(source.cast()));
                    unsafe fn store(self, destination: *mut $elem) -> () = v128_store(destination.cast(), self.0);
                }
            }
        }
    };
}

vector!(F32, [f32; 4], f32x4, u32x4, 23);
vector!(F64, [f64; 2], f64x2, u64x2, 52);
