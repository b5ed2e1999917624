//! Vectors of floats for each instruction set, and the choice among them at run time.
//!
//! The vector types are private to this crate and are named only by [`simd!`], which runs a body with them after
//! the processor is known to have their instructions. That is why their arithmetic can be safe functions.

#[macro_use]
mod intrinsics;

#[cfg(target_arch = "x86_64")]
pub(crate) mod avx2;
#[cfg(target_arch = "x86_64")]
pub(crate) mod avx512;
#[cfg(target_arch = "aarch64")]
pub(crate) mod neon;
mod prefetch;
#[cfg(any(test, not(any(target_arch = "x86_64", target_feature = "simd128"))))]
mod scalar;
#[cfg(target_arch = "x86_64")]
mod sse2;
mod stored;
mod tails;
mod transpose;
mod twice;
#[cfg(target_feature = "simd128")]
mod wasm;

use std::fmt::Debug;
use std::ops::{Add, AddAssign, Div, Mul, Neg, Sub};

pub(crate) use gannet_base::math::{Mask, Real};
pub(crate) use prefetch::{Cache, LINE, STREAMED_FROM, can_stream, finish_streams, prefetch, prefetch_vector, stream};
pub(crate) use stored::{MAX_LANES, Stored, with_stored};
pub(crate) use tails::{load_some, store_some, vectors};
pub(crate) use transpose::{group, transpose, zip};
pub(crate) use twice::Twice;

/// A [`Real`] that lives in a register and can be moved to and from memory.
pub(crate) trait Vector: Real {
    type Elem: Float;
    const LANES: usize;

    fn splat(value: Self::Elem) -> Self;

    /// # Safety
    /// `LANES` elements are readable at `source`, at any alignment.
    unsafe fn load(source: *const Self::Elem) -> Self;

    /// # Safety
    /// `LANES` elements are writable at `destination`, at any alignment.
    unsafe fn store(self, destination: *mut Self::Elem);

    /// The first `len` lanes from memory, and zeros after them.
    ///
    /// # Safety
    /// `len <= LANES` elements are readable at `source`.
    #[inline(never)]
    unsafe fn load_partial(source: *const Self::Elem, len: usize) -> Self {
        let mut lanes = Self::constant(0.0);
        for lane in 0..Self::LANES {
            if lane < len {
                // SAFETY: the caller's promise; a vector is `LANES` elements in a row.
                unsafe { *(&raw mut lanes).cast::<Self::Elem>().add(lane) = *source.add(lane) };
            }
        }
        lanes
    }

    /// # Safety
    /// `len <= LANES` elements are writable at `destination`.
    #[inline(never)]
    unsafe fn store_partial(self, destination: *mut Self::Elem, len: usize) {
        for lane in 0..Self::LANES {
            if lane < len {
                // SAFETY: the caller's promise; a vector is `LANES` elements in a row.
                unsafe { *destination.add(lane) = *(&raw const self).cast::<Self::Elem>().add(lane) };
            }
        }
    }

    /// The sum of the lanes, in an order fixed for the type.
    fn sum(self) -> Self::Elem;

    /// The largest lane; unspecified if one is NaN.
    fn largest(self) -> Self::Elem;

    /// 0, 1, 2, and so on.
    #[inline(always)]
    fn lane_numbers() -> Self {
        Self::read(Self::Elem::LANE_NUMBERS, 0)
    }

    /// The vector at `source[at..]`, with zeros for lanes past the end.
    #[inline(always)]
    fn read(source: &[Self::Elem], at: usize) -> Self {
        let rest = &source[at..];
        // SAFETY: each branch reads only elements of `rest`.
        unsafe {
            if rest.len() >= Self::LANES {
                Self::load(rest.as_ptr())
            } else {
                Self::load_partial(rest.as_ptr(), rest.len())
            }
        }
    }

    /// The vector at `source[at..]`, with `filler` for lanes past the end.
    #[inline(always)]
    fn read_or(source: &[Self::Elem], at: usize, filler: Self) -> Self {
        let lanes = Self::read(source, at);
        let len = source.len() - at;
        if len >= Self::LANES { lanes } else { Self::select(Self::first_lanes(len), lanes, filler) }
    }

    /// The mask of the lanes numbered below `len`.
    #[inline(always)]
    fn first_lanes(len: usize) -> Self::Mask {
        Self::lane_numbers().lt(Self::constant(len.min(Self::LANES) as u8 as f64))
    }

    /// Writes to `destination[at..]` as many lanes as fit.
    #[inline(always)]
    fn write(self, destination: &mut [Self::Elem], at: usize) {
        let rest = &mut destination[at..];
        // SAFETY: each branch writes only elements of `rest`.
        unsafe {
            if rest.len() >= Self::LANES {
                self.store(rest.as_mut_ptr())
            } else {
                self.store_partial(rest.as_mut_ptr(), rest.len())
            }
        }
    }
}

/// Combines the lanes of 128 bits.
#[cfg(any(target_arch = "x86_64", target_feature = "simd128"))]
#[inline(always)]
fn fold_halves<T: Copy, const N: usize>(lanes: [T; N], f: impl Fn(T, T) -> T) -> T {
    if N == 2 { f(lanes[0], lanes[1]) } else { f(f(lanes[0], lanes[N / 2]), f(lanes[1], lanes[N - 1])) }
}

/// `f32` or `f64`, with its vector type in each instruction set.
pub(crate) trait Float:
    bytemuck::Pod
    + Send
    + Sync
    + Debug
    + Default
    + PartialOrd
    + Add<Output = Self>
    + AddAssign
    + Sub<Output = Self>
    + Mul<Output = Self>
    + Div<Output = Self>
    + Neg<Output = Self>
{
    #[cfg(target_arch = "x86_64")]
    type Avx512: Vector<Elem = Self>;
    #[cfg(target_arch = "x86_64")]
    type Avx2: Vector<Elem = Self>;
    #[cfg(target_arch = "aarch64")]
    type Neon: Vector<Elem = Self>;
    type Baseline: Vector<Elem = Self>;

    const DTYPE: crate::Dtype;
    const ZERO: Self;
    const ONE: Self;
    const LANE_NUMBERS: &'static [Self];

    fn from_f64(value: f64) -> Self;
    fn to_f64(self) -> f64;
}

macro_rules! float {
    ($elem:ident, $vector:ident) => {
        impl Float for $elem {
            #[cfg(target_arch = "x86_64")]
            type Avx512 = avx512::$vector;
            #[cfg(target_arch = "x86_64")]
            type Avx2 = avx2::$vector;
            #[cfg(target_arch = "aarch64")]
            type Neon = neon::$vector;
            #[cfg(target_arch = "x86_64")]
            type Baseline = sse2::$vector;
            #[cfg(target_feature = "simd128")]
            type Baseline = wasm::$vector;
            #[cfg(not(any(target_arch = "x86_64", target_feature = "simd128")))]
            type Baseline = scalar::$vector;

            const DTYPE: crate::Dtype = crate::Dtype::$vector;
            const ZERO: Self = 0.0;
            const ONE: Self = 1.0;
            const LANE_NUMBERS: &'static [Self] =
                &[0., 1., 2., 3., 4., 5., 6., 7., 8., 9., 10., 11., 12., 13., 14., 15.];

            #[inline(always)]
            fn from_f64(value: f64) -> Self {
                value as $elem
            }

            #[inline(always)]
            fn to_f64(self) -> f64 {
                self.into()
            }
        }
    };
}

float!(f32, F32);
float!(f64, F64);

/// Calls a function that is generic over `f32` and `f64` with the type of a dtype. Panics on any other.
macro_rules! by_float {
    ($dtype:expr, $function:ident($($argument:expr),*)) => {
        match $dtype {
            $crate::Dtype::F32 => $function::<f32>($($argument),*),
            $crate::Dtype::F64 => $function::<f64>($($argument),*),
            other => panic!("this kernel takes f32 or f64, not {other}"),
        }
    };
}

/// When a kernel has a copy for AVX-512. Without one it runs its copy for AVX2.
#[cfg(target_arch = "x86_64")]
pub(crate) enum Avx512 {
    Always,
    ForF32,
    Never,
}

#[cfg(target_arch = "x86_64")]
impl Avx512 {
    pub(crate) const fn serves<T>(self) -> bool {
        matches!((self, size_of::<T>()), (Self::Always, _) | (Self::ForF32, 4))
    }
}

/// Defines `fn name<T: Float>(..)` from a body that is compiled once per instruction set, with `V` as that set's
/// vector of `T`. Closures written in the body share its instructions; other functions that it calls with vectors
/// must be `#[inline(always)]`, and so must closures written inside those.
///
/// No copy is inlined, or a kernel that calls another would compile it again.
///
/// Each copy costs compile time, so only `f32` has one for AVX-512 unless `avx512: Always,` comes first. A kernel
/// needs that if its callers count on [`lanes`](crate::gemm::lanes).
macro_rules! simd {
    (avx512: $avx512:ident, $(#[$attribute:meta])* $visibility:vis fn $name:ident<$t:ident, $v:ident>($($arg:ident: $type:ty),* $(,)?) $(-> $result:ty)? $body:block) => {
        simd!(@define $avx512 [$(#[$attribute])* $visibility] [] $name $t $v [$($arg: $type),*] [$($result)?] $body);
    };
    (avx512: $avx512:ident, $(#[$attribute:meta])* $visibility:vis unsafe fn $name:ident<$t:ident, $v:ident>($($arg:ident: $type:ty),* $(,)?) $(-> $result:ty)? $body:block) => {
        simd!(@define $avx512 [$(#[$attribute])* $visibility] [unsafe] $name $t $v [$($arg: $type),*] [$($result)?] $body);
    };
    (@define $avx512:ident [$($head:tt)*] [$($unsafe:tt)?] $name:ident $t:ident $v:ident [$($arg:ident: $type:ty),*] [$($result:ty)?] $body:block) => {
        #[allow(clippy::extra_unused_type_parameters)]
        $($head)* $($unsafe)? fn $name<$t: $crate::simd::Float>($($arg: $type),*) $(-> $result)? {
            #[cfg(target_arch = "x86_64")]
            #[inline(never)]
            #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx2,fma,f16c")]
            unsafe fn avx512<$t: $crate::simd::Float, $v: $crate::simd::Vector<Elem = $t>>($($arg: $type),*) $(-> $result)? $body
            #[cfg(target_arch = "x86_64")]
            #[inline(never)]
            #[target_feature(enable = "avx2,fma,f16c")]
            unsafe fn avx2<$t: $crate::simd::Float, $v: $crate::simd::Vector<Elem = $t>>($($arg: $type),*) $(-> $result)? $body
            #[inline(never)]
            unsafe fn native<$t: $crate::simd::Float, $v: $crate::simd::Vector<Elem = $t>>($($arg: $type),*) $(-> $result)? $body

            // SAFETY: `isa` names only an instruction set that the processor has; any other condition is the caller's.
            unsafe {
                match $crate::settings::isa() {
                    #[cfg(target_arch = "x86_64")]
                    $crate::settings::Isa::Avx512 => {
                        if const { $crate::simd::Avx512::$avx512.serves::<$t>() } {
                            avx512::<$t, $t::Avx512>($($arg),*)
                        } else {
                            avx2::<$t, $t::Avx2>($($arg),*)
                        }
                    }
                    #[cfg(target_arch = "x86_64")]
                    $crate::settings::Isa::Avx2 => avx2::<$t, $t::Avx2>($($arg),*),
                    #[cfg(target_arch = "aarch64")]
                    $crate::settings::Isa::Neon => native::<$t, $t::Neon>($($arg),*),
                    _ => native::<$t, $t::Baseline>($($arg),*),
                }
            }
        }
    };
    ($($kernel:tt)*) => {
        simd!(avx512: ForF32, $($kernel)*);
    };
}

#[cfg(test)]
mod tests;
