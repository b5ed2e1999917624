//! Conversion of contiguous runs between element types.
//!
//! Floats become integers by truncation, saturating, with NaN as 0; integers narrow by wrapping; anything but 0 is
//! true; a half float is reached through `f32`.

use half::f16;
use half::slice::HalfFloatSliceExt;

use crate::Dtype::{self, BF16, Bool, F16, F32, F64, I32, I64, U8};

/// Converts `len` elements. One of the two types is `F32`, `F64` or `I64`, unless they are equal.
///
/// # Safety
/// Both pointers are aligned and good for `len` elements of their types, and they do not overlap.
#[inline(never)]
pub(crate) unsafe fn run(source: *const u8, from: Dtype, destination: *mut u8, to: Dtype, len: usize) {
    // SAFETY: the caller's promise.
    unsafe {
        match (from, to) {
            _ if from == to => std::ptr::copy_nonoverlapping(source, destination, len * from.size_of()),
            (F16 | BF16, F64 | I64) | (F64 | I64, F16 | BF16) => through_f32(source, from, destination, to, len),
            _ => directly::<f32>(source, from, destination, to, len),
        }
    }
}

unsafe fn through_f32(source: *const u8, from: Dtype, destination: *mut u8, to: Dtype, len: usize) {
    let mut floats = [0f32; 256];
    for start in (0..len).step_by(floats.len()) {
        let len = floats.len().min(len - start);
        // SAFETY: the piece lies inside both runs, and fits `floats`.
        unsafe {
            directly::<f32>(source.add(start * from.size_of()), from, floats.as_mut_ptr().cast(), F32, len);
            directly::<f32>(floats.as_ptr().cast(), F32, destination.add(start * to.size_of()), to, len);
        }
    }
}

/// Rounds to the nearest `bf16`, ties to even, without a branch.
#[inline(always)]
fn bf16_bits(value: f32) -> u16 {
    let bits = value.to_bits();
    let rounded = if value.is_nan() { bits | 0x0040_0000 } else { bits.wrapping_add(0x7fff + (bits >> 16 & 1)) };
    (rounded >> 16) as u16
}

simd! {
    /// The compiler vectorises these loops for each instruction set.
    unsafe fn directly<T, V>(source: *const u8, from: Dtype, destination: *mut u8, to: Dtype, len: usize) {
        macro_rules! slices {
            ($from:ty, $to:ty) => {
                // SAFETY: the caller's promise; the arm that expands this names the two types.
                unsafe {
                    use std::slice::{from_raw_parts, from_raw_parts_mut};
                    (from_raw_parts(source.cast::<$from>(), len), from_raw_parts_mut(destination.cast::<$to>(), len))
                }
            };
        }
        macro_rules! cast {
            ($from:ty, $to:ty) => { cast!($from, $to, |x| x as $to) };
            ($from:ty, $to:ty, |$x:ident| $value:expr) => {{
                let (source, destination) = slices!($from, $to);
                for (slot, &$x) in destination.iter_mut().zip(source) {
                    *slot = $value;
                }
            }};
        }
        match (from, to) {
            (F16, F32) => {
                let (halves, floats) = slices!(f16, f32);
                halves.convert_to_f32_slice(floats);
            }
            (F32, F16) => {
                let (floats, halves) = slices!(f32, f16);
                halves.convert_from_f32_slice(floats);
            }
            (BF16, F32) => cast!(u16, u32, |x| u32::from(x) << 16),
            (F32, BF16) => cast!(f32, u16, |x| bf16_bits(x)),
            (F32, F64) => cast!(f32, f64),
            (F32, I64) => cast!(f32, i64),
            (F32, I32) => cast!(f32, i32),
            (F32, U8) => cast!(f32, u8),
            (F32, Bool) => cast!(f32, u8, |x| (x != 0.0).into()),
            (F64, F32) => cast!(f64, f32),
            (F64, I64) => cast!(f64, i64),
            (F64, I32) => cast!(f64, i32),
            (F64, U8) => cast!(f64, u8),
            (F64, Bool) => cast!(f64, u8, |x| (x != 0.0).into()),
            (I64, F32) => cast!(i64, f32),
            (I64, F64) => cast!(i64, f64),
            (I64, I32) => cast!(i64, i32),
            (I64, U8) => cast!(i64, u8),
            (I64, Bool) => cast!(i64, u8, |x| (x != 0).into()),
            (I32, F32) => cast!(i32, f32),
            (I32, F64) => cast!(i32, f64),
            (I32, I64) => cast!(i32, i64),
            (U8 | Bool, F32) => cast!(u8, f32),
            (U8 | Bool, F64) => cast!(u8, f64),
            (U8 | Bool, I64) => cast!(u8, i64),
            _ => unreachable!("no direct conversion from {from} to {to}"),
        }
    }
}
