//! The input of a reduction, a block at a time.

use bytemuck::Pod;

use super::Block;
use crate::buffer::Scratch;
use crate::{ArrayRef, Dtype, Layout, Result, convert, strided};

/// Elements of the type `T`, numbered in memory order.
#[derive(Clone, Copy)]
pub(super) enum Source<'a, T> {
    Packed(&'a [T]),
    /// An array with gaps or of another dtype than this one, with its axes in memory order and merged. Its blocks are
    /// packed where they are folded, in cache.
    Staged(ArrayRef<'a>, Dtype),
}

/// Calls `f` with `input` as elements of `dtype`.
pub(super) fn with_source<T: Pod>(input: ArrayRef, dtype: Dtype, f: impl FnOnce(Source<T>) -> Result) -> Result {
    let layout = input.layout();
    if layout.numel() == 0 {
        return f(Source::Packed(&[]));
    }
    if input.dtype() == dtype && layout.is_dense() {
        return f(Source::Packed(input.as_slice()));
    }
    assert!(size_of::<T>() == dtype.size_of() && input.dtype().size_of() <= size_of::<T>(), "{dtype} does not fit");
    let [merged] = Layout::merge_axes([&layout.permute(&layout.memory_order())]);
    f(Source::Staged(input.with_layout(&merged), dtype))
}

impl<'a, T: Pod> Source<'a, T> {
    pub(super) fn len(self) -> usize {
        match self {
            Self::Packed(elements) => elements.len(),
            Self::Staged(array, _) => array.layout().numel(),
        }
    }

    /// The array, if it is half floats without gaps.
    pub(super) fn packed_halves(self) -> Option<ArrayRef<'a>> {
        let Self::Staged(array, _) = self else { return None };
        (matches!(array.dtype(), Dtype::F16 | Dtype::BF16) && array.layout().is_contiguous()).then_some(array)
    }

    /// The room that reading `len` elements at once needs.
    pub(super) fn stage(self, len: usize) -> Result<Option<Scratch<T>>> {
        matches!(self, Self::Staged(..)).then(|| Scratch::new(2 * len)).transpose()
    }

    /// `len` elements from `start` on.
    pub(super) fn run<'b>(self, start: usize, len: usize, stage: &'b mut Option<Scratch<T>>) -> &'b [T]
    where
        'a: 'b,
    {
        self.rows(start, [1, len], len, stage).0
    }

    /// The rows of `block`, which are `inner` elements apart, and how far apart they are in the result.
    pub(super) fn block<'b>(self, block: &Block, inner: usize, stage: &'b mut Option<Scratch<T>>) -> (&'b [T], usize)
    where
        'a: 'b,
    {
        if block.width == inner {
            (self.run(block.start, block.rows * inner, stage), inner)
        } else {
            self.rows(block.start, [block.rows, block.width], inner, stage)
        }
    }

    fn rows<'b>(
        self,
        start: usize,
        [rows, width]: [usize; 2],
        apart: usize,
        stage: &'b mut Option<Scratch<T>>,
    ) -> (&'b [T], usize)
    where
        'a: 'b,
    {
        let end = start + (rows - 1) * apart + width;
        let (array, dtype) = match self {
            Self::Packed(elements) => return (&elements[start..end], apart),
            Self::Staged(array, dtype) => (array, dtype),
        };
        assert!(end <= self.len(), "the rows leave the array");
        let (packed, spare) = stage.as_mut().expect("a staged source has a stage").split_at_mut(rows * width);
        let layout = array.layout();
        let size = array.dtype().size_of();
        let spare = spare[..width].as_mut_ptr().cast::<u8>();
        for (row, first) in packed.chunks_exact_mut(width).zip((start..).step_by(apart)) {
            let row = row.as_mut_ptr().cast::<u8>();
            // SAFETY: the elements lie inside the array; `row` and `spare` have room for them in either dtype.
            unsafe {
                match (strided::run_at(layout, first, width), array.dtype() == dtype) {
                    (Some(distance), true) if rows == 1 => {
                        return (std::slice::from_raw_parts(array.first::<T>().offset(distance), width), width);
                    }
                    (Some(distance), _) => {
                        convert::run(
                            array.address().offset(distance * size as isize),
                            array.dtype(),
                            row,
                            dtype,
                            width,
                        );
                    }
                    (None, true) => strided::gather(array.address(), array.dtype(), layout, first, width, row),
                    (None, false) => {
                        strided::gather(array.address(), array.dtype(), layout, first, width, spare);
                        convert::run(spare, array.dtype(), row, dtype, width);
                    }
                }
            }
        }
        (packed, width)
    }
}
