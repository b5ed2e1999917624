//! One product on one thread, and the choice of method for it.

use std::ops::Range;

use super::slabs::{self, Ready};
use super::{Words, blocked, dots, pairs, thin};
use crate::simd::Float;
use crate::{Dtype, Result};

/// Multiplications up to which plain loops beat setting up a tile.
const TINY: usize = 32;
/// A matrix of up to this many elements is in cache, where tiles serve even a few rows best.
const CACHED: usize = 8192;
/// From these sizes on, packing everything costs less than it gains (`train_llama`, `train_gpt`).
const LARGE_SIDE: usize = 384;

/// A matrix of no particular size. Strides count elements, and may be anything.
#[derive(Clone, Copy)]
pub(crate) struct Matrix {
    pub address: *const u8,
    pub dtype: Dtype,
    pub row_stride: isize,
    pub column_stride: isize,
}

impl Matrix {
    #[inline]
    pub(crate) fn new<T: Float>(first: *const T, row_stride: isize, column_stride: isize) -> Self {
        Self { address: first.cast(), dtype: T::DTYPE, row_stride, column_stride }
    }

    #[inline]
    pub(crate) fn transposed(self) -> Self {
        Self { row_stride: self.column_stride, column_stride: self.row_stride, ..self }
    }

    /// The part that starts at `row` and `column`.
    #[inline]
    pub(crate) fn at(self, row: usize, column: usize) -> Self {
        self.shifted(row as isize * self.row_stride + column as isize * self.column_stride)
    }

    /// The matrix that lies `elements` further on.
    #[inline]
    pub(crate) fn shifted(self, elements: isize) -> Self {
        Self { address: self.address.wrapping_offset(elements * self.dtype.size_of() as isize), ..self }
    }
}

/// `out = alpha * a @ b + bias`, plus `out` itself if `accumulate`. `a` is `m` by `k`, and `b` is `k` by `n`; they
/// hold `T` or, if that is `f32`, halves.
#[derive(Clone, Copy)]
pub(crate) struct Product<T> {
    pub m: usize,
    pub n: usize,
    pub k: usize,
    pub a: Matrix,
    pub b: Matrix,
    pub out: *mut T,
    pub out_stride: isize,
    pub alpha: T,
    /// Null, or `n` contiguous values.
    pub bias: *const T,
    pub accumulate: bool,
}

/// Told of each finished block's rows and columns.
pub(super) type Finished<'a> = Option<&'a dyn Fn(Range<usize>, Range<usize>)>;

/// A way to compute a product. Each adds an element's terms in its own order, which depends only on `k` and strides.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Method {
    Loops,
    FewRows(Words),
    FewColumns,
    Blocked,
    Slabs { words: Words, is_streamed: bool },
}

/// Where the finished blocks of a product go.
#[derive(Clone, Copy)]
pub(super) enum Sink<'a, T> {
    /// They are in the output.
    Direct(Finished<'a>),
    /// The output is not written. This is given each block's rows and columns, its sums, and the stride of their rows.
    Staged(&'a Deliver<'a, T>),
}

pub(super) type Deliver<'a, T> = dyn Fn(Range<usize>, Range<usize>, &mut [T], usize) + 'a;

impl<T> Sink<'_, T> {
    /// # Safety
    /// The output of `block` is finished, and the caller's to lend.
    pub(super) unsafe fn take(self, block: &Product<T>, rows: Range<usize>, columns: Range<usize>) {
        match self {
            Self::Direct(None) => {}
            Self::Direct(Some(finished)) => finished(rows, columns),
            Self::Staged(deliver) => {
                let stride = block.out_stride as usize;
                // SAFETY: the caller's promise.
                let sums = unsafe { std::slice::from_raw_parts_mut(block.out, (block.m - 1) * stride + block.n) };
                deliver(rows, columns, sums, stride);
            }
        }
    }
}

impl<T: Float> Product<T> {
    /// The plain product of an `[m, k]` and a `[k, n]` matrix.
    #[inline]
    pub(crate) fn new([m, k, n]: [usize; 3], a: Matrix, b: Matrix, out: *mut T, out_stride: isize) -> Self {
        Self { m, n, k, a, b, out, out_stride, alpha: T::ONE, bias: std::ptr::null(), accumulate: false }
    }

    /// The product that gives a block of this one's output.
    #[inline]
    pub(crate) fn part(&self, rows: Range<usize>, columns: Range<usize>) -> Self {
        Self {
            m: rows.len(),
            n: columns.len(),
            a: self.a.at(rows.start, 0),
            b: self.b.at(0, columns.start),
            out: self.out_at(rows.start, columns.start),
            bias: if self.bias.is_null() { self.bias } else { self.bias.wrapping_add(columns.start) },
            ..*self
        }
    }

    #[inline]
    pub(super) fn out_at(&self, row: usize, column: usize) -> *mut T {
        self.out.wrapping_offset(row as isize * self.out_stride + column as isize)
    }

    #[inline]
    pub(super) fn method(&self) -> Method {
        let Self { m, n, k, a, b, .. } = *self;
        let is_plain = a.dtype == T::DTYPE && b.dtype == T::DTYPE;
        if k == 0 || ((m * n).saturating_mul(k) <= TINY && is_plain) {
            Method::Loops
        } else if m > 1 && b.column_stride == 1 && k.saturating_mul(n) <= CACHED && n >= 16 && is_plain {
            Method::Blocked
        } else if b.row_stride == 1 && dots::reads_columns_in_place(m, k) && n >= m {
            Method::FewRows(if pairs::view(b).is_some() { Words::of(self) } else { Words::Floats })
        } else if thin::suits(m, k, b) && (n > 64 || b.row_stride == 1) {
            Method::FewRows(Words::Floats)
        } else if thin::suits(n, k, a.transposed()) && m > 4 && k >= 16 {
            Method::FewColumns
        } else if !is_plain || m.min(n).min(k) >= LARGE_SIDE {
            Method::Slabs { words: Words::of(self), is_streamed: slabs::is_streamed(self) }
        } else {
            Method::Blocked
        }
    }

    /// Tiles add either the bias or what the output holds, so for both the bias goes there first.
    ///
    /// # Safety
    /// As for [`multiply`].
    #[inline]
    pub(super) unsafe fn add_bias_if_accumulating(&self) {
        if self.accumulate && !self.bias.is_null() {
            for row in 0..self.m {
                // SAFETY: the caller's promise.
                (0..self.n).for_each(|column| unsafe { *self.out_at(row, column) += *self.bias.add(column) });
            }
        }
    }

    /// # Safety
    /// As for [`multiply`]; `method` is that of a product that this is a part of; and the output is not empty.
    #[inline]
    pub(super) unsafe fn run(&self, method: Method, finished: Finished) -> Result {
        // SAFETY: the caller's promise.
        unsafe {
            match method {
                Method::Loops => self.loops(),
                Method::FewRows(words) => thin::run(self, false, words)?,
                Method::FewColumns => thin::run(self, true, Words::Floats)?,
                Method::Blocked => return blocked::run(self, finished),
                Method::Slabs { words, is_streamed } => {
                    return slabs::run(self, words, is_streamed, Ready::default(), Sink::Direct(finished));
                }
            }
        }
        if let Some(finished) = finished {
            finished(0..self.m, 0..self.n);
        }
        Ok(())
    }

    /// # Safety
    /// As for [`multiply`], and the operands hold `T` unless `k` is 0.
    unsafe fn loops(&self) {
        let (a, b) = (self.a.address.cast::<T>(), self.b.address.cast::<T>());
        for row in 0..self.m as isize {
            for column in 0..self.n as isize {
                let mut sum = T::ZERO;
                // SAFETY: the caller's promise.
                unsafe {
                    for step in 0..self.k as isize {
                        sum += *a.offset(row * self.a.row_stride + step * self.a.column_stride)
                            * *b.offset(step * self.b.row_stride + column * self.b.column_stride);
                    }
                    self.store(row as usize, column as usize, sum);
                }
            }
        }
    }

    /// Finishes one element, given its sum of products.
    ///
    /// # Safety
    /// As for [`multiply`], and the output has that element.
    #[inline(always)]
    pub(super) unsafe fn store(&self, row: usize, column: usize, sum: T) {
        let out = self.out_at(row, column);
        let mut value = sum * self.alpha;
        // SAFETY: the caller's promise.
        unsafe {
            if !self.bias.is_null() {
                value += *self.bias.add(column);
            }
            *out = if self.accumulate { *out + value } else { value };
        }
    }
}

/// Computes a product on this thread. Any size may be 0. The order of an element's sum depends on the shape, so a
/// caller that cuts a larger product into these must cut it alike on any number of threads.
///
/// # Safety
/// The operands and the bias are readable, and the output is writable and apart from them.
#[inline]
pub(crate) unsafe fn multiply<T: Float>(product: &Product<T>) -> Result {
    // SAFETY: the caller's promise.
    if product.m == 0 || product.n == 0 { Ok(()) } else { unsafe { product.run(product.method(), None) } }
}
