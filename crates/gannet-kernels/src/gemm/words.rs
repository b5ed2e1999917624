//! What tiles multiply: floats, or pairs of `bf16` in the place of `f32`.

use super::{Ahead, Matrix, Product, Strip, pack, pairs, panel_width};
use crate::ranges::steps;
use crate::simd::{Cache, Float, prefetch};

/// The rows of a panel that are packed before the next panel's, so that the source is read along its rows.
const PACKED_TOGETHER: usize = 8;

/// How a product's terms are held. A word has the size of the type that is summed.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Words {
    Floats,
    Pairs,
}

impl Words {
    #[inline]
    pub(super) fn of<T>(product: &Product<T>) -> Self {
        if pairs::suit(product) { Self::Pairs } else { Self::Floats }
    }

    /// The terms in a word.
    #[inline]
    pub(super) fn terms(self) -> usize {
        if self == Self::Pairs { 2 } else { 1 }
    }

    /// The longest run of words that is summed in registers. The sums of halves can afford more rounding.
    #[inline]
    pub(super) fn depth(self) -> usize {
        if self == Self::Pairs { 512 } else { 256 }
    }

    /// `a` as rows of words, if it lies so.
    #[inline]
    pub(super) fn rows_in_place<T: Float>(self, a: Matrix) -> Option<Matrix> {
        match self {
            Self::Floats => (a.dtype == T::DTYPE && a.column_stride == 1).then_some(a),
            Self::Pairs => pairs::view(a.transposed()).map(Matrix::transposed),
        }
    }

    /// Packs `rows` rows of `a`, of `words` words each, `stride` apart.
    ///
    /// # Safety
    /// As for [`pack`], and these are the words of a product that `a` is part of.
    pub(super) unsafe fn pack_rows<T: Float>(
        self,
        a: Matrix,
        rows: usize,
        words: usize,
        packed: *mut T,
        stride: usize,
    ) {
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Self::Pairs => pairs::pack_rows(a, rows, words, packed.cast(), stride),
                Self::Floats if a.column_stride == 1 => pack(a, rows, words, packed, stride),
                Self::Floats => {
                    for terms in steps(0, words, 16) {
                        for band in steps(0, rows, 128) {
                            fetch(a.at(band.start, terms.end).transposed(), 16, band.len());
                            pack(
                                a.at(band.start, terms.start),
                                band.len(),
                                terms.len(),
                                packed.add(band.start * stride + terms.start),
                                stride,
                            );
                        }
                    }
                }
            }
        }
    }

    /// Packs `columns` of `b`, of `words` words each, as panels of full width that lie `apart`.
    ///
    /// # Safety
    /// As for [`Self::pack_rows`].
    pub(super) unsafe fn pack_panels<T: Float>(
        self,
        b: Matrix,
        words: usize,
        columns: usize,
        packed: *mut T,
        apart: usize,
    ) {
        let width = panel_width::<T>();
        let together = if b.column_stride == 1 { PACKED_TOGETHER } else { words };
        for rows in steps(0, words, together) {
            for (panel, columns) in steps(0, columns, width).enumerate() {
                let from = b.at(rows.start * self.terms(), columns.start);
                let to = packed.wrapping_add(panel * apart + rows.start * width);
                fetch(from.at(2 * together * self.terms(), 0), rows.len() * self.terms(), columns.len());
                // SAFETY: the caller's promise.
                unsafe { self.pack_panel(from, rows.len(), columns.len(), to, width) };
            }
        }
    }

    /// Packs `columns` of `b`, of `words` words each, in rows `stride` apart.
    ///
    /// # Safety
    /// As for [`Self::pack_rows`].
    #[inline]
    pub(super) unsafe fn pack_panel<T: Float>(
        self,
        b: Matrix,
        words: usize,
        columns: usize,
        packed: *mut T,
        stride: usize,
    ) {
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Self::Floats => pack(b, words, columns, packed, stride),
                Self::Pairs => pairs::pack_panel(b, words, columns, packed.cast(), stride),
            }
        }
    }

    /// [`Strip::run_with`] on these words.
    ///
    /// # Safety
    /// As for that, and they are the words of a product that the strip is part of.
    #[inline]
    pub(crate) unsafe fn run<T: Float>(self, strip: &Strip<T>, ahead: &mut Ahead) {
        // SAFETY: the caller's promise.
        unsafe { if self == Self::Pairs { pairs::run(strip, ahead) } else { strip.run_with(ahead, None) } }
    }
}

/// Asks for a block, if its rows are contiguous.
#[inline]
fn fetch(block: Matrix, rows: usize, columns: usize) {
    if block.column_stride == 1 {
        let size = block.dtype.size_of();
        (0..rows as isize).for_each(|row| {
            prefetch(
                Cache::Second,
                block.address.wrapping_offset(row * block.row_stride * size as isize),
                columns * size,
            )
        });
    }
}
