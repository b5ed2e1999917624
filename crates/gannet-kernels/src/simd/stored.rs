//! Loads that widen half floats and bytes.
//!
//! A vector's size names its instruction set, so each function picks its instructions when it is compiled.

#[cfg(target_arch = "aarch64")]
use std::arch::aarch64::*;
#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use std::mem::transmute_copy as cast;

use half::{bf16, f16};

use super::{Float, Vector};

/// The most lanes that a vector has.
pub(crate) const MAX_LANES: usize = 16;

/// A type in which an operand is stored, to be computed with as `T`.
pub(crate) trait Stored<T: Float>: Copy + Default {
    fn widen(self) -> T;

    /// # Safety
    /// `V::LANES` elements are readable at `source`.
    unsafe fn load<V: Vector<Elem = T>>(source: *const Self) -> V;

    /// The first `len` lanes from memory, and zeros after them.
    ///
    /// # Safety
    /// `len <= V::LANES` elements are readable at `source`.
    #[inline(always)]
    unsafe fn load_partial<V: Vector<Elem = T>>(source: *const Self, len: usize) -> V {
        let mut padded = [Self::default(); MAX_LANES];
        // SAFETY: the caller's promise, and `padded` holds a whole vector.
        unsafe {
            padded.as_mut_ptr().copy_from_nonoverlapping(source, len);
            Self::load(padded.as_ptr())
        }
    }
}

impl<T: Float> Stored<T> for T {
    #[inline(always)]
    fn widen(self) -> T {
        self
    }

    intrinsics_of! { V: load(source: *const T) = V::load(source) }
    intrinsics_of! { V: load_partial(source: *const T, len: usize) = V::load_partial(source, len) }
}

impl<T: Float> Stored<T> for f16 {
    #[inline(always)]
    fn widen(self) -> T {
        T::from_f64(self.to_f32().into())
    }

    intrinsics_of! { V: load(source: *const f16) = match (size_of::<V>(), V::LANES) {
        #[cfg(target_arch = "x86_64")]
        (64, 16) => cast(&_mm512_cvtph_ps(_mm256_loadu_si256(source.cast()))),
        #[cfg(target_arch = "x86_64")]
        (32, 8) => cast(&_mm256_cvtph_ps(_mm_loadu_si128(source.cast()))),
        #[cfg(target_arch = "aarch64")]
        (16, 4) => {
            let wide: float32x4_t;
            std::arch::asm!("fcvtl {0:v}.4s, {1:v}.4h", lateout(vreg) wide, in(vreg) vld1_u16(source.cast()),
                options(pure, nomem, nostack));
            cast(&wide)
        }
        _ => load_each(source),
    }}
}

impl<T: Float> Stored<T> for bf16 {
    #[inline(always)]
    fn widen(self) -> T {
        T::from_f64(f32::from_bits(u32::from(self.to_bits()) << 16).into())
    }

    intrinsics_of! { V: load(source: *const bf16) = match (size_of::<V>(), V::LANES) {
        #[cfg(target_arch = "x86_64")]
        (64, 16) => cast(&_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(_mm256_loadu_si256(source.cast())))),
        #[cfg(target_arch = "x86_64")]
        (32, 8) => cast(&_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(_mm_loadu_si128(source.cast())))),
        #[cfg(target_arch = "x86_64")]
        (16, 4) => cast(&_mm_unpacklo_epi16(_mm_setzero_si128(), _mm_loadl_epi64(source.cast()))),
        #[cfg(target_arch = "aarch64")]
        (16, 4) => cast(&vshll_n_u16::<16>(vld1_u16(source.cast()))),
        _ => load_each(source),
    }}
}

impl<T: Float> Stored<T> for u8 {
    #[inline(always)]
    fn widen(self) -> T {
        T::from_f64(self.into())
    }

    intrinsics_of! { V: load(source: *const u8) = match (size_of::<V>(), V::LANES) {
        #[cfg(target_arch = "x86_64")]
        (64, 16) => cast(&_mm512_cvtepi32_ps(_mm512_cvtepu8_epi32(_mm_loadu_si128(source.cast())))),
        #[cfg(target_arch = "x86_64")]
        (32, 8) => cast(&_mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadl_epi64(source.cast())))),
        #[cfg(target_arch = "aarch64")]
        (16, 4) => {
            let bytes = vreinterpret_u8_u32(vdup_n_u32(source.cast::<u32>().read_unaligned()));
            cast(&vcvtq_f32_u32(vmovl_u16(vget_low_u16(vmovl_u8(bytes)))))
        }
        _ => load_each(source),
    }}
}

/// Defines a method of [`Stored`] from one expression.
macro_rules! intrinsics_of {
    ($v:ident: $name:ident($($parameters:tt)*) = $body:expr) => {
        #[inline(always)]
        unsafe fn $name<$v: Vector<Elem = T>>($($parameters)*) -> $v {
            // SAFETY: a vector exists only where its instructions do, and the caller vouches for the memory.
            unsafe { $body }
        }
    };
}
use intrinsics_of;

/// Evaluates `$body` with `$s` as the type that stores `$dtype`, which is `$t` or, if that is `f32`, a half.
macro_rules! with_stored {
    ($dtype:expr, $t:ident, |$s:ident| $body:expr) => {
        match $dtype {
            $crate::Dtype::F16 if const { size_of::<$t>() == 4 } => {
                macro_rules! $s {
                    () => {
                        half::f16
                    };
                }
                $body
            }
            $crate::Dtype::BF16 if const { size_of::<$t>() == 4 } => {
                macro_rules! $s {
                    () => {
                        half::bf16
                    };
                }
                $body
            }
            _ => {
                macro_rules! $s {
                    () => {
                        $t
                    };
                }
                $body
            }
        }
    };
}
pub(crate) use with_stored;

/// # Safety
/// `V::LANES` elements are readable at `source`.
#[inline(always)]
unsafe fn load_each<V: Vector, S: Stored<V::Elem>>(source: *const S) -> V {
    let mut wide = [V::Elem::ZERO; MAX_LANES];
    for (lane, value) in wide.iter_mut().enumerate().take(V::LANES) {
        // SAFETY: the caller's promise.
        *value = unsafe { *source.add(lane) }.widen();
    }
    V::read(&wide, 0)
}
