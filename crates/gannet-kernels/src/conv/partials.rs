//! Weight gradients as sums over slices of the pixels. The slices depend on the shapes alone, and are added in order.

use std::ops::Range;

use crate::Result;
use crate::buffer::Scratch;
use crate::pool::{self, Shared};
use crate::simd::{Float, load_some, store_some, vectors};

/// The number of tasks beyond which the pixels are not cut further.
const ENOUGH_TASKS: usize = 32;
/// The same where the slices' sums take no more room than this together, and so cost little to add.
const AMPLE_TASKS: usize = 256;
const SMALL_SUMS_BYTES: usize = 2 << 20;

/// Cuts `items` into slices of at least `shortest`, and calls `task(slice, block, weights, bias)` for each slice and
/// each of `blocks`. The tasks of a slice must between them write every element at the two addresses once; the sums
/// of those over the slices go to `weights` and `bias`.
pub(super) fn sum<T: Float>(
    items: usize,
    shortest: usize,
    blocks: usize,
    weights: &mut [T],
    bias: Option<&mut [T]>,
    task: impl Fn(Range<usize>, usize, *mut T, Option<*mut T>) -> Result + Sync,
) -> Result {
    // A power of two divides evenly among the usual numbers of threads.
    let affordable = (SMALL_SUMS_BYTES / size_of_val(weights).max(1)).min(AMPLE_TASKS.div_ceil(blocks));
    let most = ENOUGH_TASKS.div_ceil(blocks).next_power_of_two().max(affordable);
    let slices = 1 << (items / shortest).clamp(1, most).ilog2();
    let weights_len = weights.len();
    let bias_len = bias.as_ref().map_or(0, |bias| bias.len());
    let stride = (weights_len + bias_len).next_multiple_of(16);
    let mut scratch = Scratch::<T>::new(if slices == 1 { 0 } else { slices * stride })?;
    let partials = Shared::new(scratch.as_mut_ptr());
    let weights = Shared::new(weights.as_mut_ptr());
    let bias = bias.map(|bias| Shared::new(bias.as_mut_ptr()));
    pool::try_run(slices * blocks, |index| {
        let (slice, block) = (index / blocks, index % blocks);
        if slices == 1 {
            return task(0..items, block, weights.get(), bias.map(Shared::get));
        }
        let own = partials.get().wrapping_add(slice * stride);
        task(pool::share(items, slices, slice), block, own, bias.map(|_| own.wrapping_add(weights_len)))
    })?;
    if slices > 1 {
        // SAFETY: each slice has written its weights and bias, and the ranges are disjoint.
        let add = |from: usize, len: usize, to: *mut T| unsafe {
            add_rows(partials.get().add(from), stride, slices, len, to, false)
        };
        pool::for_ranges(weights_len, 2 * slices, |part| {
            add(part.start, part.len(), weights.get().wrapping_add(part.start))
        });
        bias.into_iter().for_each(|bias| add(weights_len, bias_len, bias.get()));
    }
    Ok(())
}

simd! {
    /// Writes to `sums`, or adds to them, the sums down `columns` columns of `rows` rows that lie `stride` apart.
    ///
    /// # Safety
    /// The rows are readable and the sums writable.
    pub(super) unsafe fn add_rows<T, V>(first: *const T, stride: usize, rows: usize, columns: usize, sums: *mut T, accumulate: bool) {
        for (at, left) in vectors::<V>(columns) {
            // SAFETY: the caller's promise.
            unsafe {
                let mut parts = [V::constant(0.0); 4];
                for four in 0..rows / 4 {
                    for (row, part) in parts.iter_mut().enumerate() {
                        *part = *part + load_some::<V>(first.add((4 * four + row) * stride + at), left);
                    }
                }
                for row in rows - rows % 4..rows {
                    parts[0] = parts[0] + load_some::<V>(first.add(row * stride + at), left);
                }
                let sum = (parts[0] + parts[1]) + (parts[2] + parts[3]);
                store_some(if accumulate { sum + load_some::<V>(sums.add(at), left) } else { sum }, sums.add(at), left);
            }
        }
    }
}
