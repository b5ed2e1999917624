//! Products of `bf16` by the instruction that adds two terms to each `f32` lane, `vdpbf16ps`.
//!
//! Two neighbouring terms are handled as the 32 bits of one `f32`, so the usual tiles and packing serve. The
//! instruction takes subnormal numbers as zero. Where the processor lacks it, tests run a model of it.

use std::mem::MaybeUninit;

use super::thin::Sweep;
use super::{Ahead, Matrix, Product, Strip, pack};
use crate::Dtype;
use crate::ranges::steps;
use crate::simd::{Cache, Float, prefetch};

/// Whether a product can be computed in pairs on this thread.
#[inline]
pub(super) fn suit<T>(product: &Product<T>) -> bool {
    [product.a.dtype, product.b.dtype] == [Dtype::BF16; 2] && product.k.is_multiple_of(2) && instruction::is_usable()
}

/// `matrix` with each two rows as one, if they are neighbours in memory.
#[inline]
pub(super) fn view(matrix: Matrix) -> Option<Matrix> {
    (matrix.row_stride == 1 && matrix.column_stride % 2 == 0 && matrix.address.addr().is_multiple_of(4))
        .then_some(Matrix { dtype: Dtype::F32, column_stride: matrix.column_stride / 2, ..matrix })
}

/// [`pack`] for twice as many rows as `pairs`, each two of which become one.
///
/// # Safety
/// As for [`pack`], and the block holds `bf16`.
pub(super) unsafe fn pack_panel(source: Matrix, pairs: usize, columns: usize, packed: *mut f32, stride: usize) {
    // SAFETY: the caller's promise.
    unsafe {
        match view(source) {
            Some(words) => pack(words, pairs, columns, packed, stride),
            None => interleave::<f32>(source, pairs, columns, packed.cast(), stride),
        }
    }
}

/// [`pack`] for twice as many columns as `pairs`, each two of which become one.
///
/// # Safety
/// As for [`pack_panel`].
pub(super) unsafe fn pack_rows(source: Matrix, rows: usize, pairs: usize, packed: *mut f32, stride: usize) {
    const SHAPE: [usize; 2] = [128, 16];
    #[repr(align(64))]
    struct Area(#[allow(dead_code, reason = "it is reached by pointer")] [f32; SHAPE[0] * SHAPE[1]]);
    let mut area = MaybeUninit::<Area>::uninit();
    let area = area.as_mut_ptr().cast::<f32>();
    for words in steps(0, pairs, SHAPE[1]) {
        for band in steps(0, rows, SHAPE[0]) {
            let block = source.at(band.start, 2 * words.start).transposed();
            for line in 2 * SHAPE[1]..4 * SHAPE[1] {
                prefetch(Cache::Second, block.at(line, 0).address, 2 * band.len());
            }
            // SAFETY: the caller's promise; the second call reads only what the first wrote.
            unsafe {
                interleave::<f32>(block, words.len(), band.len(), area.cast(), SHAPE[0]);
                let turned = Matrix::new(area.cast_const(), 1, SHAPE[0] as isize);
                pack(turned, band.len(), words.len(), packed.add(band.start * stride + words.start), stride);
            }
        }
    }
}

simd! {
    unsafe fn interleave<T, V>(source: Matrix, pairs: usize, columns: usize, packed: *mut u32, stride: usize) {
        let whole = if source.column_stride == 1 { columns - columns % 16 } else { 0 };
        for pair in 0..pairs {
            let low = source.address.cast::<u16>().wrapping_offset(2 * pair as isize * source.row_stride);
            let high = low.wrapping_offset(source.row_stride);
            // SAFETY: the caller's promise.
            unsafe {
                let to = packed.add(pair * stride);
                for at in steps(0, whole, 16).map(|part| part.start) {
                    let [low, high] = [low.add(at).cast::<[u16; 16]>().read(), high.add(at).cast::<[u16; 16]>().read()];
                    let mut words = [0; 16];
                    for (lane, word) in words.iter_mut().enumerate() {
                        *word = u32::from(low[lane]) | u32::from(high[lane]) << 16;
                    }
                    to.add(at).cast::<[u32; 16]>().write(words);
                    // This keeps the compiler from vectorising across the parts.
                    std::hint::black_box(());
                }
                for column in whole..columns {
                    let at = column as isize * source.column_stride;
                    *to.add(column) = u32::from(*low.offset(at)) | u32::from(*high.offset(at)) << 16;
                }
                (columns..columns.next_multiple_of(V::LANES)).for_each(|column| *to.add(column) = 0);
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
    unsafe { instruction::run(Task::Strip(&*std::ptr::from_ref(strip).cast(), ahead)) }
}

/// [`super::dots::run`] for factors that are pairs.
///
/// # Safety
/// As for that; the sweep is part of a product that [`suit`] accepts; and [`view`] accepts its matrix.
pub(super) unsafe fn run_dots<T: Float>(sweep: &Sweep<T>) {
    assert!(T::DTYPE == Dtype::F32, "halves are summed in f32");
    let matrix = view(sweep.matrix).expect("the whole matrix lies in pairs");
    // SAFETY: the caller's promise, and `T` is `f32`.
    unsafe { instruction::run(Task::Dots(Sweep { matrix, ..*std::ptr::from_ref(sweep).cast() })) }
}

#[cfg_attr(not(target_arch = "x86_64"), expect(dead_code))]
enum Task<'a> {
    Strip(&'a Strip<f32>, &'a mut Ahead),
    Dots(Sweep<f32>),
}

#[cfg(target_arch = "x86_64")]
pub(super) mod instruction {
    use std::arch::x86_64::*;
    use std::mem::transmute;

    use super::super::dots;
    use super::super::tile::{Arithmetic, cover_rows};
    use super::Task;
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

    /// Defines a function that runs a task with `$add` as its arithmetic.
    macro_rules! task_with {
        ($name:ident, $features:literal, |$sums:ident, $a:ident, $b:ident| $add:expr) => {
            #[target_feature(enable = $features)]
            unsafe fn $name(task: Task) {
                struct Pairs;
                impl Arithmetic<F32> for Pairs {
                    intrinsics! { fn add_product($sums: F32, $a: F32, $b: F32) -> F32 = $add; }
                }
                // SAFETY: the caller's promise.
                unsafe {
                    match task {
                        Task::Dots(sweep) => dots::cover::<F32, Pairs, f32>(sweep),
                        Task::Strip(strip, ahead) => match strip.columns.div_ceil(16) {
                            1 => cover_rows::<F32, Pairs, 1>(*strip, ahead, None),
                            2 => cover_rows::<F32, Pairs, 2>(*strip, ahead, None),
                            3 => cover_rows::<F32, Pairs, 3>(*strip, ahead, None),
                            _ => cover_rows::<F32, Pairs, 4>(*strip, ahead, None),
                        },
                    }
                }
            }
        };
    }

    task_with!(native, "avx512f,avx512bw,avx512dq,avx512vl,avx512bf16", |sums, a, b| {
        F32(_mm512_dpbf16_ps(sums.0, transmute::<F32, __m512bh>(a), transmute::<F32, __m512bh>(b)))
    });

    // The instruction adds the product of the high halves, then that of the low ones.
    #[cfg(test)]
    task_with!(emulated, "avx512f,avx512bw,avx512dq,avx512vl", |sums, a, b| {
        use crate::simd::Real;
        let high = F32::from_bits(0xffff_0000);
        let low = |pairs: F32| transmute::<__m512i, F32>(_mm512_slli_epi32::<16>(transmute::<F32, __m512i>(pairs)));
        low(a).mul_add(low(b), a.and(high).mul_add(b.and(high), sums))
    });

    /// # Safety
    /// As for [`super::run`] or [`super::run_dots`].
    pub(super) unsafe fn run(task: Task) {
        // SAFETY: the caller's promise, by which `is_usable` has held.
        unsafe {
            #[cfg(test)]
            if !is_x86_feature_detected!("avx512bf16") {
                return emulated(task);
            }
            native(task)
        }
    }
}

#[cfg(not(target_arch = "x86_64"))]
mod instruction {
    pub(super) fn is_usable() -> bool {
        false
    }

    pub(super) unsafe fn run(_: super::Task) {
        unreachable!("no product suits an instruction that is missing")
    }
}
