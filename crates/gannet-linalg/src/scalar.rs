//! The four element types, and loops that the compiler vectorises for each instruction set.

use std::ops::{Add, AddAssign, Mul, Neg, Sub};

use gannet_kernels::Dtype;
use num_complex::Complex;

/// A real or complex float.
pub(crate) trait Scalar:
    bytemuck::Pod
    + Send
    + Sync
    + PartialEq
    + Add<Output = Self>
    + AddAssign
    + Sub<Output = Self>
    + Mul<Output = Self>
    + Neg<Output = Self>
{
    /// The type of its parts.
    type Part: Scalar;

    const PART_DTYPE: Dtype;
    const IS_COMPLEX: bool;
    const ZERO: Self;
    const ONE: Self;
    const EPSILON: f64;
    /// A sum of squares below this may have lost digits to underflow.
    const SMALLEST_SQUARE: f64;

    /// A real type drops `im`.
    fn new(re: f64, im: f64) -> Self;
    fn re(self) -> f64;
    fn im(self) -> f64;
    fn conj(self) -> Self;
    fn over(self, divisor: Self) -> Self;
    /// `self * factor + addend`, in one rounding if `FUSED`.
    fn mul_add<const FUSED: bool>(self, factor: Self, addend: Self) -> Self;

    #[inline(always)]
    fn real(value: f64) -> Self {
        Self::new(value, 0.0)
    }

    /// Exact for a power of two, even one that this type cannot hold.
    #[inline(always)]
    fn scaled(self, factor: f64) -> Self {
        Self::new(self.re() * factor, self.im() * factor)
    }

    /// The magnitude, within a factor of √2.
    #[inline(always)]
    fn size(self) -> f64 {
        if Self::IS_COMPLEX { self.re().abs() + self.im().abs() } else { self.re().abs() }
    }
}

macro_rules! scalars {
    ($($part:ident: $dtype:ident),*) => {$(
        impl Scalar for $part {
            type Part = Self;

            const PART_DTYPE: Dtype = Dtype::$dtype;
            const IS_COMPLEX: bool = false;
            const ZERO: Self = 0.0;
            const ONE: Self = 1.0;
            const EPSILON: f64 = $part::EPSILON as f64;
            const SMALLEST_SQUARE: f64 = ($part::MIN_POSITIVE / $part::EPSILON) as f64;

            #[inline(always)]
            fn new(re: f64, _: f64) -> Self {
                re as $part
            }

            #[inline(always)]
            fn re(self) -> f64 {
                self.into()
            }

            #[inline(always)]
            fn im(self) -> f64 {
                0.0
            }

            #[inline(always)]
            fn conj(self) -> Self {
                self
            }

            #[inline(always)]
            fn over(self, divisor: Self) -> Self {
                self / divisor
            }

            #[inline(always)]
            fn mul_add<const FUSED: bool>(self, factor: Self, addend: Self) -> Self {
                if FUSED { $part::mul_add(self, factor, addend) } else { self * factor + addend }
            }
        }

        impl Scalar for Complex<$part> {
            type Part = $part;

            const PART_DTYPE: Dtype = Dtype::$dtype;
            const IS_COMPLEX: bool = true;
            const ZERO: Self = Complex::new(0.0, 0.0);
            const ONE: Self = Complex::new(1.0, 0.0);
            const EPSILON: f64 = <$part as Scalar>::EPSILON;
            const SMALLEST_SQUARE: f64 = <$part as Scalar>::SMALLEST_SQUARE;

            #[inline(always)]
            fn new(re: f64, im: f64) -> Self {
                Complex::new(re as $part, im as $part)
            }

            #[inline(always)]
            fn re(self) -> f64 {
                self.re.into()
            }

            #[inline(always)]
            fn im(self) -> f64 {
                self.im.into()
            }

            #[inline(always)]
            fn conj(self) -> Self {
                Complex::new(self.re, -self.im)
            }

            #[inline(always)]
            fn over(self, divisor: Self) -> Self {
                // In units of the larger part, the square of the divisor neither overflows nor underflows.
                let unit = divisor.re.abs().max(divisor.im.abs());
                let direction = divisor / unit;
                self * Scalar::conj(direction) / (direction.norm_sqr() * unit)
            }

            #[inline(always)]
            fn mul_add<const FUSED: bool>(self, factor: Self, addend: Self) -> Self {
                let step = <$part as Scalar>::mul_add::<FUSED>;
                Complex::new(
                    step(self.re, factor.re, step(self.im, -factor.im, addend.re)),
                    step(self.im, factor.re, step(self.re, factor.im, addend.im)),
                )
            }
        }
    )*};
}

scalars!(f32: F32, f64: F64);

/// Calls `$function::<T>` for the type of `$dtype`.
macro_rules! by_scalar {
    ($dtype:expr, $function:ident($($argument:expr),*)) => {
        match $dtype {
            gannet_kernels::Dtype::F32 => $function::<f32>($($argument),*),
            gannet_kernels::Dtype::F64 => $function::<f64>($($argument),*),
            gannet_kernels::Dtype::C64 => $function::<num_complex::Complex<f32>>($($argument),*),
            gannet_kernels::Dtype::C128 => $function::<num_complex::Complex<f64>>($($argument),*),
            other => panic!("a matrix of {other} cannot be factorised"),
        }
    };
}

/// Defines a function whose body is compiled once for each instruction set. In it, `FUSED` tells whether that set
/// multiplies and adds in one instruction. What it calls in its loops must be `#[inline(always)]`.
macro_rules! vectorised {
    ($(#[$attribute:meta])* $visibility:vis fn $name:ident<$t:ident: $bound:path>($($arg:ident: $type:ty),* $(,)?) $(-> $result:ty)? $body:block) => {
        $(#[$attribute])*
        #[inline(never)]
        $visibility fn $name<$t: $bound>($($arg: $type),*) $(-> $result)? {
            #[inline(always)]
            fn body<$t: $bound, const FUSED: bool>($($arg: $type),*) $(-> $result)? $body

            #[cfg(target_arch = "x86_64")]
            {
                #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx2,fma")]
                fn avx512<$t: $bound>($($arg: $type),*) $(-> $result)? {
                    body::<$t, true>($($arg),*)
                }
                #[target_feature(enable = "avx2,fma")]
                fn avx2<$t: $bound>($($arg: $type),*) $(-> $result)? {
                    body::<$t, true>($($arg),*)
                }
                // SAFETY: `isa` names only an instruction set that the processor has.
                unsafe {
                    match gannet_kernels::settings::isa() {
                        gannet_kernels::settings::Isa::Avx512 => return avx512::<$t>($($arg),*),
                        gannet_kernels::settings::Isa::Avx2 => return avx2::<$t>($($arg),*),
                        _ => {}
                    }
                }
            }
            body::<$t, { cfg!(target_arch = "aarch64") }>($($arg),*)
        }
    };
}

/// The elements of a [`Chunk`].
pub(crate) const CHUNK: usize = 16;

/// Rows are padded with zeros to whole chunks, so that loops have no tails, and sums a fixed order.
pub(crate) type Chunk<T> = [T; CHUNK];

/// Called in a loop over chunks, it makes the compiler vectorise within each chunk. It might otherwise do so across them,
/// with gathers, which is eight times slower (`svd`).
#[inline(always)]
pub(crate) fn keep_chunks_apart() {
    std::hint::black_box(());
}

/// The sum of a chunk, in a tree.
#[inline(always)]
pub(crate) fn total<T: Scalar>(mut sums: Chunk<T>) -> T {
    for half in [8, 4, 2, 1] {
        for lane in 0..half {
            sums[lane] += sums[lane + half];
        }
    }
    sums[0]
}

vectorised! {
    /// `Σ conj(a) b`.
    pub(crate) fn dot<T: Scalar>(a: &[Chunk<T>], b: &[Chunk<T>]) -> T {
        // Runs of a bounded length keep a long sum from drifting.
        const RUN: usize = 64;
        let (mut re, mut im) = (0.0, 0.0);
        for (a, b) in a.chunks(RUN).zip(b.chunks(RUN)) {
            let mut sums = [T::ZERO; CHUNK];
            for (a, b) in a.iter().zip(b) {
                for lane in 0..CHUNK {
                    sums[lane] = a[lane].conj().mul_add::<FUSED>(b[lane], sums[lane]);
                }
            }
            let sum = total(sums);
            (re, im) = (re + sum.re(), im + sum.im());
        }
        T::new(re, im)
    }
}

vectorised! {
    /// `target += source * factor`.
    pub(crate) fn add_multiple<T: Scalar>(target: &mut [T], source: &[T], factor: T) {
        for (target, source) in target.iter_mut().zip(source) {
            *target = source.mul_add::<FUSED>(factor, *target);
        }
    }
}

vectorised! {
    /// The largest [`Scalar::size`], or NaN if there is one.
    pub(crate) fn largest<T: Scalar>(values: &[T]) -> f64 {
        // The bits of sizes are in their order, with NaN last.
        let mut bits = 0;
        for value in values {
            bits = bits.max(value.size().to_bits() as i64 & i64::MAX);
        }
        f64::from_bits(bits as u64)
    }
}

/// The power of two that brings a finite `size` near 1. Its reciprocal is finite too.
#[inline(always)]
pub(crate) fn normalising(size: f64) -> f64 {
    let exponent = (size.to_bits() >> 52 & 0x7ff).clamp(1, 0x7fd);
    f64::from_bits((0x7fe - exponent) << 52)
}

/// `target = source * factor`, as far as both go.
pub(crate) fn copy_scaled<T: Scalar>(target: &mut [T], source: &[T], factor: f64) {
    target.iter_mut().zip(source).for_each(|(target, source)| *target = source.scaled(factor));
}
