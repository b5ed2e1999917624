//! Products of integers, which wrap.

use std::ops::Range;

use bytemuck::Pod;

use super::Matrix;
use super::split::Call;
use crate::buffer::Scratch;
use crate::ranges::steps;
use crate::{Result, pool};

/// The rows and columns of a block of `b` that is copied to stay in cache.
const BLOCK: usize = 256;

pub(super) trait Integer: Pod {
    /// `self + a * b`, wrapped.
    fn add_product(self, a: Self, b: Self) -> Self;
    const ONE: Self;
}

macro_rules! integers {
    ($($type:ty),*) => {$(
        impl Integer for $type {
            const ONE: Self = 1;

            #[inline(always)]
            fn add_product(self, a: Self, b: Self) -> Self {
                self.wrapping_add(a.wrapping_mul(b))
            }
        }
    )*};
}

integers!(i64, i32, u8);

pub(super) fn run<I: Integer>(call: &Call) -> Result {
    let Call { m, n, k, batch, .. } = *call;
    pool::try_for_ranges(batch * m, n.saturating_mul(k.max(1)), |all| {
        let mut block = Scratch::<I>::new(k.min(BLOCK) * n.min(BLOCK))?;
        for item in all.start / m..all.end.div_ceil(m) {
            let rows = all.start.saturating_sub(item * m)..m.min(all.end - item * m);
            // SAFETY: the call's arrays hold `I`, and no other task has these rows.
            with_vectors(
                #[inline(always)]
                || unsafe { multiply_rows(call, item, rows.clone(), &mut block) },
            );
            call.finish(item, rows, 0..n);
        }
        Ok(())
    })
}

/// Runs `work`, which must be inlined, where the compiler may use wide vectors.
fn with_vectors(work: impl FnOnce()) {
    #[cfg(target_arch = "x86_64")]
    {
        use crate::settings::{Isa, isa};
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
        fn avx512(work: impl FnOnce()) {
            work()
        }
        #[target_feature(enable = "avx2")]
        fn avx2(work: impl FnOnce()) {
            work()
        }
        // SAFETY: `isa` names only an instruction set that the processor has.
        unsafe {
            match isa() {
                Isa::Avx512 => return avx512(work),
                Isa::Avx2 => return avx2(work),
                _ => {}
            }
        }
    }
    work()
}

/// # Safety
/// The call's arrays hold `I`, and these rows of the item's output are this task's.
#[inline(always)]
unsafe fn multiply_rows<I: Integer>(call: &Call, item: usize, rows: Range<usize>, block: &mut [I]) {
    let [a, b, out] = call.item(item);
    let element = |matrix: Matrix, row: usize, column: usize| {
        matrix
            .address
            .cast::<I>()
            .wrapping_offset(row as isize * matrix.row_stride + column as isize * matrix.column_stride)
    };
    // SAFETY: the caller's promise.
    unsafe {
        let line = |row: usize| std::slice::from_raw_parts_mut(element(out, row, 0).cast_mut(), call.n);
        for line in rows.clone().map(line) {
            if !call.options.accumulate {
                line.fill(I::zeroed());
            }
            if let Some(bias) = call.options.bias {
                for (column, sum) in line.iter_mut().enumerate() {
                    *sum = sum
                        .add_product(I::ONE, *bias.first::<I>().offset(column as isize * bias.layout().strides()[0]));
                }
            }
        }
        for columns in steps(0, call.n, BLOCK) {
            for terms in steps(0, call.k, BLOCK) {
                for (term, copy) in terms.clone().zip(block.chunks_mut(columns.len())) {
                    columns.clone().zip(copy).for_each(|(column, value)| *value = *element(b, term, column));
                }
                for row in rows.clone() {
                    let sums = &mut line(row)[columns.clone()];
                    for (term, values) in terms.clone().zip(block.chunks(columns.len())) {
                        let factor = *element(a, row, term);
                        for (sum, &value) in sums.iter_mut().zip(values) {
                            *sum = sum.add_product(factor, value);
                        }
                    }
                }
            }
        }
    }
}
