//! Conversion of contiguous runs between element types.
//!
//! Floats become integers by truncation, saturating, with NaN as 0; integers narrow by wrapping; anything but 0 is
//! true; a half float is reached through `f32`.

use half::f16;
use half::slice::HalfFloatSliceExt;

use crate::Dtype::{self, BF16, Bool, F16, F32, F64, I8, I32, I64, U8};
use crate::simd::Vector;

/// Converts `len` elements.
///
/// # Safety
/// Both pointers are aligned and good for `len` elements of their types, and they do not overlap.
#[inline(never)]
pub(crate) unsafe fn run(source: *const u8, from: Dtype, destination: *mut u8, to: Dtype, len: usize) {
    // SAFETY: the caller's promise.
    unsafe {
        match (from, to) {
            (Bool | I8, U8) | (Bool | U8, I8) => std::ptr::copy_nonoverlapping(source, destination, len),
            _ if from == to => std::ptr::copy_nonoverlapping(source, destination, len * from.size_of()),
            (F16 | BF16, other) | (other, F16 | BF16) if other != F32 => {
                through_f32(source, from, destination, to, len)
            }
            _ => directly::<f32>(source, from, destination, to, len),
        }
    }
}

/// [`run`] for a few vectors, with no call between `f32` and half floats.
///
/// # Safety
/// As for [`run`].
#[inline(always)]
pub(crate) unsafe fn run_piece<V: Vector>(source: *const u8, from: Dtype, destination: *mut u8, to: Dtype, len: usize) {
    use std::slice::{from_raw_parts, from_raw_parts_mut};
    #[inline(always)]
    fn each<A: Copy, B>(source: &[A], destination: &mut [B], f: impl Fn(A) -> B) {
        destination.iter_mut().zip(source).for_each(|(slot, &x)| *slot = f(x));
    }
    let is_whole = !V::DOUBLE && len > V::LANES;
    // SAFETY: the caller's promise.
    unsafe {
        match (from, to) {
            (BF16, F32) if is_whole => {
                let widen = |x: u16| u32::from(x) << 16;
                each(from_raw_parts(source.cast(), len), from_raw_parts_mut(destination.cast(), len), widen);
            }
            (F32, BF16) if is_whole => {
                let narrow = |x: f32| (bf16_bits(x) >> 16) as u16;
                each(from_raw_parts(source.cast(), len), from_raw_parts_mut(destination.cast(), len), narrow);
            }
            (F16, F32) if is_whole && f16_by_instruction::<V>(source, destination, true, len) == len => {}
            (F32, F16) if is_whole && f16_by_instruction::<V>(source, destination, false, len) == len => {}
            _ => run(source, from, destination, to, len),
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

/// The bits of the nearest `bf16`, ties to even, as an `f32`. It has no branch.
#[inline(always)]
pub(crate) fn bf16_bits(value: f32) -> u32 {
    let bits = value.to_bits();
    let rounded = if value.is_nan() { bits | 0x0040_0000 } else { bits.wrapping_add(0x7fff + (bits >> 16 & 1)) };
    rounded & 0xffff_0000
}

/// `$x as $to`, in a form that the compiler vectorises. The first whole number above `$to`'s is `$limit`.
macro_rules! saturating {
    ($x:ident as $to:ty, $limit:expr) => {{
        let is_inside = $x >= <$to>::MIN as _ && $x < $limit;
        // SAFETY: the value is in the type's range.
        let inside = unsafe { (if is_inside { $x } else { 0.0 }).to_int_unchecked::<$to>() };
        let outside = if $x >= $limit {
            <$to>::MAX
        } else if $x < 0.0 {
            <$to>::MIN
        } else {
            0
        };
        if is_inside { inside } else { outside }
    }};
}

/// Converts as many whole vectors as the processor has an instruction for, and returns how many elements that was.
///
/// # Safety
/// As for [`run`], from `f16` to `f32` if it `widens`, and else back.
#[inline(always)]
unsafe fn f16_by_instruction<V: Vector>(
    _source: *const u8,
    _destination: *mut u8,
    _widens: bool,
    _len: usize,
) -> usize {
    #[cfg(target_arch = "x86_64")]
    if const { size_of::<V>() >= 32 } {
        use std::arch::x86_64::*;
        const NEAREST: i32 = _MM_FROUND_TO_NEAREST_INT;
        let (from, to) = (_source, _destination);
        for at in (0.._len / V::LANES).map(|vector| vector * V::LANES) {
            // SAFETY: the caller's promise, and a vector exists only where its instructions do.
            unsafe {
                match (size_of::<V>(), _widens) {
                    (64, true) => _mm512_storeu_ps(
                        to.add(4 * at).cast(),
                        _mm512_cvtph_ps(_mm256_loadu_si256(from.add(2 * at).cast())),
                    ),
                    (64, false) => _mm256_storeu_si256(
                        to.add(2 * at).cast(),
                        _mm512_cvtps_ph::<NEAREST>(_mm512_loadu_ps(from.add(4 * at).cast())),
                    ),
                    (_, true) => _mm256_storeu_ps(
                        to.add(4 * at).cast(),
                        _mm256_cvtph_ps(_mm_loadu_si128(from.add(2 * at).cast())),
                    ),
                    (_, false) => _mm_storeu_si128(
                        to.add(2 * at).cast(),
                        _mm256_cvtps_ph::<NEAREST>(_mm256_loadu_ps(from.add(4 * at).cast())),
                    ),
                }
            }
        }
        return _len - _len % V::LANES;
    }
    0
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
                // SAFETY: the caller's promise.
                let done = unsafe { f16_by_instruction::<V>(source, destination, true, len) };
                let (halves, floats) = slices!(f16, f32);
                halves[done..].convert_to_f32_slice(&mut floats[done..]);
            }
            (F32, F16) => {
                // SAFETY: the caller's promise.
                let done = unsafe { f16_by_instruction::<V>(source, destination, false, len) };
                let (floats, halves) = slices!(f32, f16);
                halves[done..].convert_from_f32_slice(&floats[done..]);
            }
            (BF16, F32) => cast!(u16, u32, |x| u32::from(x) << 16),
            (F32, BF16) => cast!(f32, u16, |x| (bf16_bits(x) >> 16) as u16),
            (F32, F64) => cast!(f32, f64),
            (F32, I64) => cast!(f32, i64, |x| saturating!(x as i64, 9_223_372_036_854_775_808f32)),
            (F32, I32) => cast!(f32, i32, |x| saturating!(x as i32, 2_147_483_648f32)),
            (F32, U8) => cast!(f32, u8, |x| saturating!(x as i32, 2_147_483_648f32).clamp(0, 255) as u8),
            (F32, I8) => cast!(f32, i8, |x| saturating!(x as i32, 2_147_483_648f32).clamp(-128, 127) as i8),
            (F32, Bool) => cast!(f32, u8, |x| (x != 0.0).into()),
            (F64, F32) => cast!(f64, f32),
            (F64, I64) => cast!(f64, i64, |x| saturating!(x as i64, 9_223_372_036_854_775_808f64)),
            (F64, I32) => cast!(f64, i32, |x| saturating!(x as i32, 2_147_483_648f64)),
            (F64, U8) => cast!(f64, u8, |x| saturating!(x as i32, 2_147_483_648f64).clamp(0, 255) as u8),
            (F64, I8) => cast!(f64, i8, |x| saturating!(x as i32, 2_147_483_648f64).clamp(-128, 127) as i8),
            (F64, Bool) => cast!(f64, u8, |x| (x != 0.0).into()),
            (I64, F32) => cast!(i64, f32),
            (I64, F64) => cast!(i64, f64),
            (I64, I32) => cast!(i64, i32),
            (I64, I8 | U8) => cast!(i64, u8),
            (I64, Bool) => cast!(i64, u8, |x| (x != 0).into()),
            (I32, F32) => cast!(i32, f32),
            (I32, F64) => cast!(i32, f64),
            (I32, I64) => cast!(i32, i64),
            (I32, I8 | U8) => cast!(i32, u8),
            (I32, Bool) => cast!(i32, u8, |x| (x != 0).into()),
            (U8 | Bool, F32) => cast!(u8, f32),
            (U8 | Bool, F64) => cast!(u8, f64),
            (U8 | Bool, I64) => cast!(u8, i64),
            (U8 | Bool, I32) => cast!(u8, i32),
            (I8, F32) => cast!(i8, f32),
            (I8, F64) => cast!(i8, f64),
            (I8, I64) => cast!(i8, i64),
            (I8, I32) => cast!(i8, i32),
            (I8 | U8, Bool) => cast!(u8, u8, |x| (x != 0).into()),
            _ => unreachable!("no direct conversion from {from} to {to}"),
        }
    }
}
