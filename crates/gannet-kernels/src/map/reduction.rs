//! A program whose last output is reduced while it is in cache, and never stored.

use super::Job;
use crate::buffer::Scratch;
use crate::pool::{self, Shared};
use crate::reduce::{self, Fold};
use crate::{ArrayMut, ArrayRef, Layout, Result};

/// Elements computed and folded at a time. It is fixed, so that the thread count cannot change a result.
const BLOCK: usize = 4096;

/// The largest `inner` that [`reduce()`] takes: a block holds a few rows even then.
pub const WIDEST_REDUCED_ROW: usize = 1024;

/// Runs `job`, whose elements form `[outer, len, inner]` with none of them 0, and folds its last output over the
/// middle axis into `out`, which is dense and has the job's compute type.
pub fn reduce(job: &Job, fold: Fold, [outer, len, inner]: [usize; 3], mut out: ArrayMut) -> Result {
    let dtype = out.dtype();
    let size = out.dtype().size_of();
    let layout = |shape: [usize; 3]| Layout::contiguous(&shape).expect("it is no larger than the job");
    // A block is several whole slabs of `[len, inner]`, or some rows of one.
    let rows = len.min((BLOCK / inner).max(16));
    let slabs = if rows == len { (BLOCK / (len * inner)).max(1) } else { 1 };
    let pieces = len.div_ceil(rows);
    let mut partial = Scratch::<u8>::new(if pieces > 1 { outer * pieces * inner * size } else { 0 })?;
    let results = Shared::new(if pieces > 1 { partial.as_mut_ptr() } else { out.address() });
    let block = slabs.min(outer) * rows * inner;
    pool::try_for_ranges(outer.div_ceil(slabs) * pieces, block * (job.program.cost() + 1), |blocks| {
        let mut values = Scratch::<u8>::new(block * size)?;
        for index in blocks {
            let (slab, piece) = (index / pieces * slabs, index % pieces);
            let slabs = slabs.min(outer - slab);
            let start = (slab * len + piece * rows) * inner;
            let computed = layout([slabs, rows.min(len - piece * rows), inner]);
            let folded = layout([slabs, 1, inner]);
            // SAFETY: the blocks are disjoint and each fits `values`; each has its own part of the results.
            let result = unsafe {
                job.run_into(&mut std::iter::once(start..start + computed.numel()), Some(values.as_mut_ptr()))?;
                results.slice((slab * pieces + piece) * inner * size, folded.numel() * size)
            };
            reduce::reduce(
                fold,
                ArrayRef::new(&values, dtype, &computed),
                0b010,
                ArrayMut::new(result, dtype, &folded),
            )?;
        }
        Ok(())
    })?;
    if pieces == 1 {
        return Ok(());
    }
    reduce::reduce(fold, ArrayRef::new(&partial, dtype, &layout([outer, pieces, inner])), 0b010, out)
}
