//! A matrix whose rows are walked once for each step of a reduction.
//!
//! The rows are dealt in turn to a number of parts that the shape alone decides. Each part stays in one core's cache from
//! step to step, shrinks as evenly as the others, and adds up its own sums.

use gannet_kernels::Result;
use gannet_kernels::buffer::Scratch;

use crate::batch::for_parts;
use crate::scalar::{CHUNK, Chunk, Scalar};

/// The rows for which another part is worth its sums, and the most parts.
const ROWS_PER_PART: usize = 128;
const MOST_PARTS: usize = 32;
/// The chunks from which a step is worth several threads (`eigh`).
const SHARED_FROM: usize = 2048;

pub(crate) struct CyclicRows<T> {
    /// For each part its sums, and then its rows.
    chunks: Scratch<Chunk<T>>,
    rows: usize,
    /// The chunks of a row.
    width: usize,
    parts: usize,
}

/// The rows of one part that a step visits.
pub(crate) struct Rows<'a, T> {
    chunks: std::slice::ChunksExactMut<'a, Chunk<T>>,
    next: usize,
    apart: usize,
}

impl<'a, T> Iterator for Rows<'a, T> {
    /// The number of a row, and its elements.
    type Item = (usize, &'a mut [Chunk<T>]);

    #[inline(always)]
    fn next(&mut self) -> Option<Self::Item> {
        self.next += self.apart;
        Some((self.next - self.apart, self.chunks.next()?))
    }
}

/// What a step does to some rows, and to their part's sums.
pub(crate) type Visit<'a, T> = dyn Fn(Rows<T>, &mut [Chunk<T>]) + Sync + 'a;

impl<T: Scalar> CyclicRows<T> {
    /// A matrix of zeros.
    pub fn new([rows, columns]: [usize; 2]) -> Result<Self> {
        let width = columns.div_ceil(CHUNK);
        let parts = 1 << (rows / ROWS_PER_PART).clamp(1, MOST_PARTS).ilog2();
        Ok(Self { chunks: Scratch::zeroed(parts * (1 + rows.div_ceil(parts)) * width)?, rows, width, parts })
    }

    /// A vector of zeros that is as long as a row.
    pub fn vector(&self) -> Vec<Chunk<T>> {
        vec![[T::ZERO; CHUNK]; self.width]
    }

    /// A row with its padding.
    pub fn row(&mut self, row: usize) -> &mut [T] {
        let start = row % self.parts * (self.chunks.len() / self.parts) + (1 + row / self.parts) * self.width;
        self.chunks[start..][..self.width].as_flattened_mut()
    }

    /// Visits the rows from `first` on, and adds up the parts' sums in `total`, from the chunk of `column` on.
    pub fn sweep(&mut self, [first, column]: [usize; 2], total: &mut [Chunk<T>], visit: &Visit<T>) -> Result {
        let Self { rows, width, parts, .. } = *self;
        let part_len = self.chunks.len() / parts;
        let live = column / CHUNK..width;
        let visit_part = |(part, chunks): (usize, &mut [Chunk<T>])| {
            let (sums, chunks) = chunks.split_at_mut(width);
            sums[live.clone()].fill([T::ZERO; CHUNK]);
            let [start, end] = [first, rows].map(|row| (row + parts - 1 - part) / parts);
            let chunks = chunks[start * width..end * width].chunks_exact_mut(width);
            visit(Rows { chunks, next: start * parts + part, apart: parts }, sums);
            Ok(())
        };
        let mut all = self.chunks.chunks_exact_mut(part_len).enumerate();
        if (rows - first) * live.len() < SHARED_FROM {
            all.try_for_each(visit_part)?;
        } else {
            for_parts(all, visit_part)?;
        }
        let total = total[live.clone()].as_flattened_mut();
        total.fill(T::ZERO);
        for part in self.chunks.chunks_exact(part_len) {
            total.iter_mut().zip(part[live.clone()].as_flattened()).for_each(|(total, &sum)| *total += sum);
        }
        Ok(())
    }
}
