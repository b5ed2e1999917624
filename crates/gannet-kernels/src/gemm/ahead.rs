//! Memory that is wanted soon, which tiles fetch a little at a time while their arithmetic runs.

use super::Matrix;

/// Places a fixed number of bytes apart, at each of which a segment is fetched.
#[derive(Clone, Copy)]
pub(super) struct Run {
    pub start: *const u8,
    pub stride: isize,
    pub len: usize,
}

/// Rows of contiguous bytes, fetched a column of segments at a time.
#[derive(Clone, Copy)]
struct Region {
    rows: Run,
    bytes: usize,
    /// The rows of the first column that have been handed out.
    taken: usize,
}

/// A stack of blocks to fetch into the L2 cache, the latest first. It is only advice: nothing is dereferenced.
pub(crate) struct Ahead {
    regions: [std::mem::MaybeUninit<Region>; 8],
    len: usize,
}

impl Ahead {
    #[inline]
    pub(crate) fn new() -> Self {
        Self { regions: [std::mem::MaybeUninit::uninit(); _], len: 0 }
    }

    /// Asks for a block, unless it is contiguous in neither direction or the stack is full.
    #[inline]
    pub(crate) fn push(&mut self, matrix: Matrix, rows: usize, columns: usize) {
        let (stride, len, width) = match (matrix.row_stride, matrix.column_stride) {
            (stride, 1) => (stride, rows, columns),
            (1, stride) => (stride, columns, rows),
            _ => return,
        };
        if let Some(place) = self.regions.get_mut(self.len) {
            let size = matrix.dtype.size_of();
            let rows = Run { start: matrix.address, stride: stride * size as isize, len };
            place.write(Region { rows, bytes: width * size, taken: 0 });
            self.len += 1;
        }
    }

    /// Hands out at most `most` segments of `segment` bytes.
    #[inline(always)]
    pub(super) fn take(&mut self, most: usize, segment: usize) -> Option<Run> {
        // SAFETY: the first `len` regions have been written.
        let region = unsafe { self.regions.get_mut(self.len.wrapping_sub(1))?.assume_init_mut() };
        let Run { start, stride, len } = region.rows;
        let run = Run {
            start: start.wrapping_offset(region.taken as isize * stride),
            stride,
            len: most.min(len - region.taken),
        };
        region.taken += run.len;
        if region.taken == len {
            (region.rows.start, region.taken) = (start.wrapping_add(segment), 0);
            region.bytes = region.bytes.saturating_sub(segment);
            self.len -= usize::from(region.bytes == 0);
        }
        Some(run)
    }
}
