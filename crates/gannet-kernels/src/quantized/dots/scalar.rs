//! One lane, for targets with no vector instructions of their own here.

use super::{Dots, Kernels};
use crate::simd::{Float, Vector};

pub(super) static BASELINE: Kernels = kernels!(Scalar, 2 x 16);

struct Scalar;

impl Dots for Scalar {
    type Words = i32;
    type Floats = <f32 as Float>::Baseline;

    words! {
        load(source: *const u8) -> i32 = source.cast::<i32>().read_unaligned();
        splat(word: i32) -> i32 = word;
        add(a: i32, b: i32) -> i32 = a.wrapping_add(b);
        and(a: i32, b: i32) -> i32 = a & b;
        shift(word: i32, left: i32) -> i32 = if left < 0 { (word.cast_unsigned() >> -left).cast_signed() } else { word << left };
        look_up(table: &[u8; 16], codes: i32) -> i32 =
            i32::from_le_bytes(codes.to_le_bytes().map(|code| table[usize::from(code % 16)]));
        to_floats(word: i32) -> Self::Floats = Vector::splat(word as f32);
    }

    #[inline(always)]
    unsafe fn dot<const BITS: u32>(sum: i32, codes: i32, factors: i32) -> i32 {
        let pairs = codes.to_le_bytes().into_iter().zip(factors.to_le_bytes());
        pairs.fold(sum, |sum, (code, factor)| sum.wrapping_add(i32::from(code) * i32::from(factor.cast_signed())))
    }
}
