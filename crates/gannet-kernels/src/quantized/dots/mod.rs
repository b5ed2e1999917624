//! Each processor's way to add up products of bytes, and the choice among them.

/// Implements the methods of [`Dots`] that move bits, from one expression for each.
macro_rules! words {
    ($($name:ident($($parameters:tt)*) -> $result:ty = $body:expr;)*) => {$(
        #[inline(always)]
        #[allow(unused_unsafe)]
        unsafe fn $name($($parameters)*) -> $result {
            // SAFETY: the caller's promise.
            unsafe { $body }
        }
    )*};
}

/// The [`Kernels`] of `$dots`, with tiles of so many rows and vectors, compiled with any `$features`.
macro_rules! kernels {
    ($dots:ty, $rows:literal x $vectors:literal $(, $features:literal)?) => {{
        use $crate::quantized::tiles::{self, ByteSweep, Row, Sweep, Widening};
        $(#[target_feature(enable = $features)])?
        unsafe fn row(row: &Row) -> [f32; $crate::quantized::PANEL] {
            // SAFETY: the caller's promise.
            unsafe { tiles::row::<$dots, { $crate::quantized::PANEL / <$dots as Dots>::LANES }>(row) }
        }
        $(#[target_feature(enable = $features)])?
        unsafe fn widen(widening: &Widening) {
            // SAFETY: the caller's promise.
            unsafe { tiles::widen::<$dots>(widening) }
        }
        $(#[target_feature(enable = $features)])?
        unsafe fn sweep(sweep: &Sweep) {
            // SAFETY: the caller's promise.
            unsafe { tiles::sweep::<$dots, $rows, $vectors>(sweep) }
        }
        $(#[target_feature(enable = $features)])?
        unsafe fn sweep_bytes(sweep: &ByteSweep) {
            // SAFETY: the caller's promise.
            unsafe { tiles::sweep_bytes::<$dots, $rows, $vectors>(sweep) }
        }
        let panels = $vectors * <$dots as Dots>::LANES / $crate::quantized::PANEL;
        super::Kernels { name: stringify!($dots), panels, is_signed: <$dots as Dots>::IS_SIGNED, row, widen, sweep, sweep_bytes }
    }};
}

#[cfg(target_arch = "aarch64")]
mod neon;
#[cfg(not(any(target_arch = "x86_64", target_feature = "simd128")))]
mod scalar;
#[cfg(target_feature = "simd128")]
mod wasm;
#[cfg(target_arch = "x86_64")]
mod x86;

#[cfg(not(any(target_arch = "x86_64", target_feature = "simd128")))]
use scalar::BASELINE;
#[cfg(target_feature = "simd128")]
use wasm::BASELINE;
#[cfg(target_arch = "x86_64")]
use x86::BASELINE;

use super::tiles::{ByteSweep, Row, Sweep, Widening};
use super::{PANEL, VECTOR_BYTES};
use crate::settings::{Isa, isa};
use crate::simd::Vector;

/// Vectors of 32-bit lanes, each of which holds a quad of codes or a sum.
///
/// `BITS` is 4, 7 or 8: no code has more. A sum that [`Self::settle`] has not seen holds at most one group, unless `BITS`
/// is 8.
///
/// # Safety
/// Every method needs the processor to have the instructions, and its pointers to be good for what it moves.
pub(super) trait Dots {
    type Words: Copy;
    type Floats: Vector<Elem = f32>;
    const LANES: usize = Self::Floats::LANES;
    /// Whether narrow codes are any faster.
    const TELLS_WIDTHS: bool = false;
    /// Whether codes of 8 bits count as 128 less.
    const IS_SIGNED: bool = false;
    /// Whether sums are plain integers all along, so that they can start from any.
    const HAS_PLAIN_SUMS: bool = true;
    /// Whether the registers hold a tile's totals in floats beside its sums.
    const HAS_ROOM_FOR_TOTALS: bool = false;

    unsafe fn load(source: *const u8) -> Self::Words;
    unsafe fn splat(word: i32) -> Self::Words;
    unsafe fn add(a: Self::Words, b: Self::Words) -> Self::Words;
    unsafe fn and(a: Self::Words, b: Self::Words) -> Self::Words;
    /// Each lane shifted left, or right by a negative count.
    unsafe fn shift(words: Self::Words, left: i32) -> Self::Words;
    /// The entry of `table` for each byte, which is below 16.
    unsafe fn look_up(table: &[u8; 16], codes: Self::Words) -> Self::Words;
    unsafe fn to_floats(words: Self::Words) -> Self::Floats;

    /// Adds to each lane the four products of its unsigned codes and its signed factors.
    unsafe fn dot<const BITS: u32>(sums: Self::Words, codes: Self::Words, factors: Self::Words) -> Self::Words;

    /// What [`Self::dot`] has added up, as plain integers.
    #[inline(always)]
    unsafe fn settle<const BITS: u32>(sums: Self::Words) -> Self::Words {
        sums
    }

    /// Adds eight terms to a tile of an even number of rows. Each of `codes` leads to the quads of two vectors in a row, and
    /// the rows' `factors` are `pitch` apart.
    #[inline(always)]
    unsafe fn dot_tile<const BITS: u32, const ROWS: usize, const VECTORS: usize>(
        sums: &mut [[Self::Words; VECTORS]; ROWS],
        codes: [*const u8; VECTORS],
        factors: *const i8,
        pitch: usize,
    ) {
        // SAFETY: the caller's promise.
        unsafe {
            for quad in 0..2 {
                let mut own = [Self::splat(0); VECTORS];
                for vector in 0..VECTORS {
                    own[vector] = Self::load(codes[vector].add(quad * VECTOR_BYTES));
                }
                for (row, sums) in sums.iter_mut().enumerate() {
                    let factors = Self::splat(factors.add(row * pitch + 4 * quad).cast::<i32>().read_unaligned());
                    for vector in 0..VECTORS {
                        sums[vector] = Self::dot::<BITS>(sums[vector], own[vector], factors);
                    }
                }
            }
        }
    }

    /// [`Self::settle`] after [`Self::dot_tile`].
    #[inline(always)]
    unsafe fn settle_tile<const BITS: u32, const ROWS: usize, const VECTORS: usize>(
        sums: &mut [[Self::Words; VECTORS]; ROWS],
    ) {
        for row in sums {
            for sum in row {
                // SAFETY: the caller's promise.
                *sum = unsafe { Self::settle::<BITS>(*sum) };
            }
        }
    }
}

/// The functions of `tiles` for one kind of [`Dots`]. Only [`Self::usable`] and [`Self::best`] hand them out.
pub(super) struct Kernels {
    #[cfg_attr(not(test), expect(dead_code))]
    pub name: &'static str,
    /// How many a sweep covers.
    pub panels: usize,
    pub is_signed: bool,
    pub row: unsafe fn(&Row) -> [f32; PANEL],
    pub widen: unsafe fn(&Widening),
    pub sweep: unsafe fn(&Sweep),
    pub sweep_bytes: unsafe fn(&ByteSweep),
}

impl Kernels {
    /// Those that this processor has within `isa`, the fastest first.
    pub fn usable(isa: Isa) -> impl Iterator<Item = &'static Self> {
        #[cfg(target_arch = "x86_64")]
        let own = x86::candidates(isa);
        #[cfg(target_arch = "aarch64")]
        let own = neon::candidates(isa);
        #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
        let own = [(isa == Isa::Baseline, &BASELINE); 0];
        own.into_iter().filter(|(is_usable, _)| *is_usable).map(|(_, kernels)| kernels).chain([&BASELINE])
    }

    pub fn best() -> &'static Self {
        Self::usable(isa()).next().unwrap_or(&BASELINE)
    }
}
