//! The Rust types of elements.

use std::convert::identity;

use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};
use half::{bf16, f16};
use num_complex::Complex;

use crate::Dtype;

/// A Rust type that tensors can hold: `f32`, `f64`, [`f16`](struct@f16), [`bf16`], `i64`, `i32`, `i8`, `u8`, `bool`,
/// or a [`Complex`] of `f32` or `f64`.
pub trait Element: sealed::Sealed + Copy + PartialEq + std::fmt::Debug + Send + Sync + 'static {
    /// The matching dtype.
    const DTYPE: Dtype;
}

pub(crate) mod sealed {
    /// Lets elements be viewed as bytes and back, and keeps other crates from adding element types.
    pub trait Sealed: Sized {
        /// A type with the same bytes. The half floats' own conversions would cost a second parser of Rust to build.
        type Bits: bytemuck::NoUninit + bytemuck::CheckedBitPattern;

        fn as_bits(elements: &[Self]) -> &[Self::Bits];
        fn of_bits(bits: &[Self::Bits]) -> &[Self];
        fn of_bits_mut(bits: &mut [Self::Bits]) -> &mut [Self];
    }
}

/// The bytes of `elements`.
#[inline]
pub fn bytes_of<E: Element>(elements: &[E]) -> &[u8] {
    bytemuck::cast_slice(E::as_bits(elements))
}

macro_rules! elements {
    ($($type:ty => $dtype:ident as $bits:ty: $to:expr, $from:expr, $from_mut:expr;)*) => {$(
        impl sealed::Sealed for $type {
            type Bits = $bits;

            #[inline]
            fn as_bits(elements: &[Self]) -> &[$bits] {
                $to(elements)
            }

            #[inline]
            fn of_bits(bits: &[$bits]) -> &[Self] {
                $from(bits)
            }

            #[inline]
            fn of_bits_mut(bits: &mut [$bits]) -> &mut [Self] {
                $from_mut(bits)
            }
        }

        impl Element for $type {
            const DTYPE: Dtype = Dtype::$dtype;
        }
    )*};
    (plain $($type:ty => $dtype:ident),*) => {
        elements!($($type => $dtype as $type: identity, identity, identity;)*);
    };
    (halves $($type:ty => $dtype:ident),*) => {
        elements!($($type => $dtype as u16: HalfFloatSliceExt::reinterpret_cast, HalfBitsSliceExt::reinterpret_cast,
            HalfBitsSliceExt::reinterpret_cast_mut;)*);
    };
}

elements!(plain f32 => F32, f64 => F64, i64 => I64, i32 => I32, i8 => I8, u8 => U8, bool => Bool);
elements!(plain Complex<f32> => C64, Complex<f64> => C128);
elements!(halves f16 => F16, bf16 => BF16);
