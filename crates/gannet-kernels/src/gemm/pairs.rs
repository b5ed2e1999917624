//! Products of `bf16` by the instruction that adds two terms to each `f32` lane, `vdpbf16ps`.
//!
//! Two neighbouring terms are handled as the 32 bits of one `f32`, so the usual tiles and packing serve. The
//! instruction takes subnormal numbers as zero. This path is tested through an emulation of the instruction, and has
//! not run on a processor that has it.

use super::{Ahead, Matrix, Product, Strip, pack};
use crate::Dtype;
use crate::simd::Float;

/// Whether a product can be computed in pairs on this thread.
#[inline]
pub(super) fn suit<T>(product: &Product<T>) -> bool {
    let pairs_up =
        |matrix: Matrix| matrix.dtype == Dtype::BF16 && (matrix.column_stride == 1 || view(matrix).is_some());
    pairs_up(product.b) && pairs_up(product.a.transposed()) && product.k.is_multiple_of(2) && instruction::is_usable()
}

/// `matrix` with each two rows as one, if they are neighbours in memory.
#[inline]
fn view(matrix: Matrix) -> Option<Matrix> {
    (matrix.row_stride == 1 && matrix.column_stride % 2 == 0 && matrix.address.addr().is_multiple_of(4))
        .then_some(Matrix { dtype: Dtype::F32, column_stride: matrix.column_stride / 2, ..matrix })
}

/// [`pack`] for an even number of rows, each two of which become one.
///
/// # Safety
/// As for [`pack`], the block holds `bf16`, and `T` is `f32`.
pub(super) unsafe fn pack_panel<T: Float>(source: Matrix, rows: usize, columns: usize, packed: *mut T, stride: usize) {
    // SAFETY: the caller's promise.
    unsafe {
        match view(source) {
            Some(pairs) => pack(pairs, rows / 2, columns, packed.cast::<f32>(), stride),
            None => interleave::<f32>(source, rows / 2, columns, packed.cast(), stride),
        }
    }
}

/// A block of `a` with each two columns as one: in place if it can be, else in `area`.
///
/// # Safety
/// As for [`pack_panel`], and `area` has room for half the columns, each padded to whole vectors.
pub(super) unsafe fn band<T: Float>(a: Matrix, rows: usize, columns: usize, area: *mut T) -> Matrix {
    let transposed = view(a.transposed()).unwrap_or_else(|| {
        let stride = rows.next_multiple_of(16);
        // SAFETY: the caller's promise.
        unsafe { pack_panel(a.transposed(), columns, rows, area, stride) };
        Matrix::new(area, stride as isize, 1)
    });
    transposed.transposed()
}

simd! {
    avx512: Always,
    unsafe fn interleave<T, V>(source: Matrix, pairs: usize, columns: usize, packed: *mut u32, stride: usize) {
        for pair in 0..pairs {
            // SAFETY: the caller's promise.
            unsafe {
                let [low, high] = [0, 1].map(|row| source.at(2 * pair + row, 0).address.cast::<u16>());
                let joined = |at: isize| u32::from(*low.offset(at)) | u32::from(*high.offset(at)) << 16;
                let to = std::slice::from_raw_parts_mut(packed.add(pair * stride), columns.next_multiple_of(V::LANES));
                match source.column_stride {
                    1 => (0..columns).for_each(|column| to[column] = joined(column as isize)),
                    step => (0..columns).for_each(|column| to[column] = joined(column as isize * step)),
                }
                to[columns..].fill(0);
            }
        }
    }
}

/// [`Strip::run_with`] for a strip whose operands hold pairs.
///
/// # Safety
/// As for [`Strip::run`], and the strip is part of a product that [`suit`] accepts.
pub(super) unsafe fn run<T: Float>(strip: &Strip<T>, ahead: &mut Ahead) {
    assert!(T::DTYPE == Dtype::F32, "halves are summed in f32");
    // SAFETY: the caller's promise, and `T` is `f32`.
    unsafe { instruction::run(&*std::ptr::from_ref(strip).cast(), ahead) }
}

#[cfg(target_arch = "x86_64")]
pub(super) mod instruction {
    use std::arch::x86_64::*;
    use std::mem::transmute;

    use super::super::tile::{Arithmetic, cover_rows};
    use super::{Ahead, Strip};
    use crate::settings::{Isa, isa};
    use crate::simd::avx512::F32;

    #[cfg(test)]
    thread_local!(pub(crate) static MAY_EMULATE: std::cell::Cell<bool> = const { std::cell::Cell::new(false) });

    pub(super) fn is_usable() -> bool {
        let is_present = is_x86_feature_detected!("avx512bf16");
        #[cfg(test)]
        let is_present = is_present || MAY_EMULATE.get();
        is_present && isa() == Isa::Avx512
    }

    /// Defines a function that runs a strip with `$add` as its arithmetic.
    macro_rules! strip_with {
        ($name:ident, $features:literal, |$sums:ident, $a:ident, $b:ident| $add:expr) => {
            #[target_feature(enable = $features)]
            unsafe fn $name(strip: &Strip<f32>, ahead: &mut Ahead) {
                struct Pairs;
                impl Arithmetic<F32> for Pairs {
                    intrinsics! { fn add_product($sums: F32, $a: F32, $b: F32) -> F32 = $add; }
                }
                // SAFETY: the caller's promise.
                unsafe {
                    match strip.columns.div_ceil(16) {
                        1 => cover_rows::<F32, Pairs, 1>(*strip, ahead, None),
                        2 => cover_rows::<F32, Pairs, 2>(*strip, ahead, None),
                        3 => cover_rows::<F32, Pairs, 3>(*strip, ahead, None),
                        _ => cover_rows::<F32, Pairs, 4>(*strip, ahead, None),
                    }
                }
            }
        };
    }

    strip_with!(native, "avx512f,avx512bw,avx512dq,avx512vl,avx512bf16", |sums, a, b| {
        F32(_mm512_dpbf16_ps(sums.0, transmute::<F32, __m512bh>(a), transmute::<F32, __m512bh>(b)))
    });

    // The instruction adds the product of the high halves, then that of the low ones.
    #[cfg(test)]
    strip_with!(emulated, "avx512f,avx512bw,avx512dq,avx512vl", |sums, a, b| {
        use crate::simd::Real;
        let high = F32::from_bits(0xffff_0000);
        let low = |pairs: F32| transmute::<__m512i, F32>(_mm512_slli_epi32::<16>(transmute::<F32, __m512i>(pairs)));
        low(a).mul_add(low(b), a.and(high).mul_add(b.and(high), sums))
    });

    /// # Safety
    /// As for [`super::run`].
    pub(super) unsafe fn run(strip: &Strip<f32>, ahead: &mut Ahead) {
        // SAFETY: the caller's promise, by which `is_usable` has held.
        unsafe {
            #[cfg(test)]
            if !is_x86_feature_detected!("avx512bf16") {
                return emulated(strip, ahead);
            }
            native(strip, ahead)
        }
    }
}

#[cfg(not(target_arch = "x86_64"))]
mod instruction {
    pub(super) fn is_usable() -> bool {
        false
    }

    pub(super) unsafe fn run(_: &super::Strip<f32>, _: &mut super::Ahead) {
        unreachable!("no product suits an instruction that is missing")
    }
}
