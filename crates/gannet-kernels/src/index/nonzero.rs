//! Where booleans are true.

use crate::buffer::Scratch;
use crate::pool::{self, Shared};
use crate::{ArrayMut, ArrayRef, Dims, Result};

/// The elements of one task.
const CHUNK: usize = 1 << 14;

/// For each chunk of the row-major `mask`, and then for its end, how many elements before it are true.
pub fn count_true(mask: ArrayRef) -> Result<Scratch<usize>> {
    let mask = mask.as_bytes();
    let mut counts = Scratch::zeroed(mask.len().div_ceil(CHUNK) + 1)?;
    pool::for_rows(&mut counts[1..], 1, CHUNK / 4, |chunks, counts| {
        for (chunk, count) in mask[chunks.start * CHUNK..].chunks(CHUNK).zip(counts) {
            *count = chunk.iter().map(|&truth| u16::from(truth)).sum::<u16>().into();
        }
        Ok(())
    })?;
    (1..counts.len()).for_each(|chunk| counts[chunk] += counts[chunk - 1]);
    Ok(counts)
}

/// Writes the indices of each true element of the row-major `mask` as a row of the row-major `I64` matrix `out`.
/// `counts` is the result of [`count_true`].
pub fn nonzero(mask: ArrayRef, counts: &[usize], out: ArrayMut) -> Result {
    let shape = mask.shape();
    let mask = mask.as_bytes();
    let out = out.into_slice::<i64>();
    assert!(counts.is_sorted() && out.len() == counts[counts.len() - 1] * shape.len(), "the output does not fit");
    let (Some(last), out) = (shape.len().checked_sub(1), Shared::new(out.as_mut_ptr())) else { return Ok(()) };
    pool::try_for_ranges(counts.len() - 1, 10 * CHUNK, |chunks| {
        let mut hits = Scratch::<u16>::new(CHUNK)?;
        for chunk in chunks.filter(|&chunk| counts[chunk] < counts[chunk + 1]) {
            let mut count = 0;
            for (at, &truth) in mask[chunk * CHUNK..].iter().take(CHUNK).enumerate() {
                hits[count] = at as u16;
                count += usize::from(truth);
            }
            let rows = counts[chunk + 1] - counts[chunk];
            // SAFETY: each chunk has its own rows of `out`.
            let out = unsafe { out.slice(counts[chunk] * shape.len(), rows * shape.len()) };
            let mut indices = Dims::from_elem(0, last);
            let mut row_start = 0;
            for (row, &hit) in out.chunks_exact_mut(shape.len()).zip(&hits[..count]) {
                let flat = chunk * CHUNK + usize::from(hit);
                if flat - row_start >= shape[last] {
                    let mut rest = flat / shape[last];
                    row_start = rest * shape[last];
                    (0..last).rev().for_each(|axis| (indices[axis], rest) = (rest % shape[axis], rest / shape[axis]));
                }
                row.iter_mut().zip(&indices).for_each(|(slot, &index)| *slot = index as i64);
                row[last] = (flat - row_start) as i64;
            }
        }
        Ok(())
    })
}
