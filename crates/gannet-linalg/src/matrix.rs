//! Borrowed parts of matrices, and matrices to work in.

use std::marker::PhantomData;
use std::ops::Range;

use gannet_kernels::buffer::Scratch;
use gannet_kernels::copy::transpose_small;
use gannet_kernels::{Error, Result};

use crate::scalar::{CHUNK, Chunk, Scalar};

/// A matrix to read.
#[derive(Clone, Copy)]
pub(crate) struct Mat<'a, T> {
    first: *const T,
    shape: [usize; 2],
    strides: [usize; 2],
    conjugated: bool,
    borrow: PhantomData<&'a [T]>,
}

/// A matrix to write, whose rows are contiguous.
pub(crate) struct MatMut<'a, T> {
    view: Mat<'a, T>,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: a `Mat` is a shared borrow of its elements, and a `MatMut` an exclusive one.
unsafe impl<T: Scalar> Send for Mat<'_, T> {}
// SAFETY: as above.
unsafe impl<T: Scalar> Sync for Mat<'_, T> {}

impl<'a, T: Scalar> Mat<'a, T> {
    /// Rows that begin `stride` apart in `elements`.
    pub fn spaced(elements: &'a [T], shape @ [rows, columns]: [usize; 2], stride: usize) -> Self {
        assert!(columns <= stride && rows * stride <= elements.len(), "{shape:?} overruns its memory");
        Self { first: elements.as_ptr(), shape, strides: [stride, 1], conjugated: false, borrow: PhantomData }
    }

    pub fn new(elements: &'a [T], shape: [usize; 2]) -> Self {
        Self::spaced(elements, shape, shape[1])
    }

    pub fn rows(&self) -> usize {
        self.shape[0]
    }

    pub fn columns(&self) -> usize {
        self.shape[1]
    }

    pub fn strides(&self) -> [usize; 2] {
        self.strides
    }

    /// Whether it stands for the conjugates of what its memory holds.
    pub fn is_conjugated(&self) -> bool {
        self.conjugated
    }

    pub fn as_ptr(&self) -> *const T {
        self.first
    }

    pub fn transposed(self) -> Self {
        let [rows, columns] = self.shape;
        let [down, across] = self.strides;
        Self { shape: [columns, rows], strides: [across, down], ..self }
    }

    pub fn adjoint(self) -> Self {
        Self { conjugated: !self.conjugated, ..self.transposed() }
    }

    pub fn part(self, rows: Range<usize>, columns: Range<usize>) -> Self {
        assert!(rows.end <= self.rows() && columns.end <= self.columns(), "a part leaves its matrix");
        let first = self.first.wrapping_add(rows.start * self.strides[0] + columns.start * self.strides[1]);
        Self { first, shape: [rows.len(), columns.len()], ..self }
    }

    #[inline(always)]
    pub fn get(&self, row: usize, column: usize) -> T {
        assert!(row < self.rows() && column < self.columns());
        // SAFETY: the element is part of the borrow.
        let stored = unsafe { *self.first.add(row * self.strides[0] + column * self.strides[1]) };
        if self.conjugated { stored.conj() } else { stored }
    }

    /// A row of a matrix that is neither transposed nor conjugated.
    #[inline(always)]
    pub fn row(&self, row: usize) -> &'a [T] {
        assert!(row < self.rows() && self.strides[1] == 1 && !self.conjugated);
        // SAFETY: the row is contiguous, and part of the borrow.
        unsafe { std::slice::from_raw_parts(self.first.wrapping_add(row * self.strides[0]), self.columns()) }
    }
}

impl<'a, T: Scalar> MatMut<'a, T> {
    /// Rows that begin `stride` apart in `elements`.
    pub fn spaced(elements: &'a mut [T], shape: [usize; 2], stride: usize) -> Self {
        let strides = Mat::spaced(elements, shape, stride).strides;
        let view = Mat { first: elements.as_mut_ptr(), shape, strides, conjugated: false, borrow: PhantomData };
        Self { view, borrow: PhantomData }
    }

    pub fn new(elements: &'a mut [T], shape: [usize; 2]) -> Self {
        Self::spaced(elements, shape, shape[1])
    }

    pub fn rows(&self) -> usize {
        self.view.rows()
    }

    pub fn columns(&self) -> usize {
        self.view.columns()
    }

    pub fn view(&self) -> Mat<'_, T> {
        self.view
    }

    pub fn reborrow(&mut self) -> MatMut<'_, T> {
        MatMut { view: self.view, borrow: PhantomData }
    }

    pub fn part(self, rows: Range<usize>, columns: Range<usize>) -> Self {
        Self { view: self.view.part(rows, columns), ..self }
    }

    /// The rows before `row`, and the others.
    pub fn split_rows(self, row: usize) -> (Self, Self) {
        let part = |rows| Self { view: self.view.part(rows, 0..self.columns()), borrow: PhantomData };
        (part(0..row), part(row..self.rows()))
    }

    /// The columns before `column`, and the others.
    pub fn split_columns(self, column: usize) -> (Self, Self) {
        let part = |columns| Self { view: self.view.part(0..self.rows(), columns), borrow: PhantomData };
        (part(0..column), part(column..self.columns()))
    }

    /// The top left, top right, bottom left and bottom right parts, which meet on the diagonal at `at`.
    pub fn quarters(self, at: usize) -> [Self; 4] {
        let (top, bottom) = self.split_rows(at);
        let (a, b) = top.split_columns(at);
        let (c, d) = bottom.split_columns(at);
        [a, b, c, d]
    }

    #[inline(always)]
    pub fn into_row(self, row: usize) -> &'a mut [T] {
        assert!(row < self.rows());
        let first = self.view.first.wrapping_add(row * self.view.strides[0]).cast_mut();
        // SAFETY: the row is contiguous, and part of the exclusive borrow, which this gives up.
        unsafe { std::slice::from_raw_parts_mut(first, self.columns()) }
    }

    #[inline(always)]
    pub fn row(&mut self, row: usize) -> &mut [T] {
        self.reborrow().into_row(row)
    }

    /// Two different rows.
    #[inline(always)]
    pub fn two_rows(&mut self, first: usize, second: usize) -> [&mut [T]; 2] {
        assert!(first != second);
        [first, second].map(|row| MatMut { view: self.view, borrow: PhantomData }.into_row(row))
    }

    /// Takes the values of a matrix of the same shape, which may be transposed or conjugated.
    pub fn copy_from(&mut self, source: Mat<T>) {
        assert!(source.shape == self.view.shape, "the shapes differ");
        if source.strides[1] == 1 {
            let stored = Mat { conjugated: false, ..source };
            (0..self.rows()).for_each(|row| self.row(row).copy_from_slice(stored.row(row)));
        } else {
            assert!(source.strides[0] == 1, "neither rows nor columns are contiguous");
            let steps = [source.strides[1], self.view.strides[0]];
            // SAFETY: each has the elements of this shape, and this one is borrowed exclusively.
            unsafe {
                transpose_small(
                    size_of::<T>(),
                    source.first.cast(),
                    self.view.first.cast_mut().cast(),
                    steps,
                    source.shape,
                )
            };
        }
        if T::IS_COMPLEX && source.conjugated {
            (0..self.rows()).for_each(|row| self.row(row).iter_mut().for_each(|value| *value = value.conj()));
        }
    }

    /// Ones on the diagonal, and zeros elsewhere.
    pub fn set_identity(&mut self) {
        for row in 0..self.rows() {
            let values = self.row(row);
            values.fill(T::ZERO);
            if let Some(diagonal) = values.get_mut(row) {
                *diagonal = T::ONE;
            }
        }
    }
}

/// Ranges of `step` that cover `0..len`.
pub(crate) fn runs(len: usize, step: usize) -> impl DoubleEndedIterator<Item = Range<usize>> {
    (0..len.div_ceil(step)).map(move |run| run * step..len.min((run + 1) * step))
}

/// Where a recursion divides `len`: near the middle, and where it can at a multiple of a vector's length.
pub(crate) fn middle(len: usize) -> usize {
    let unit = [32, 8].into_iter().find(|unit| len >= 2 * unit).unwrap_or(1);
    (len / 2).next_multiple_of(unit)
}

/// A matrix of its own, whose rows are padded to whole chunks.
pub(crate) struct MatBuf<T> {
    elements: Scratch<T>,
    shape: [usize; 2],
    stride: usize,
}

impl<T: Scalar> MatBuf<T> {
    /// Its values and its padding are unspecified.
    pub fn new(shape @ [rows, columns]: [usize; 2]) -> Result<Self> {
        // With an odd number of chunks, the rows of a column fall in different sets of the cache.
        let stride = (columns.div_ceil(CHUNK) | 1) * CHUNK;
        let len = rows.checked_mul(stride).ok_or(Error::OutOfMemory(usize::MAX))?;
        Ok(Self { elements: Scratch::new(len)?, shape, stride })
    }

    pub fn zeroed(shape: [usize; 2]) -> Result<Self> {
        let mut work = Self::new(shape)?;
        work.elements.fill(T::ZERO);
        Ok(work)
    }

    pub fn identity(n: usize) -> Result<Self> {
        let mut work = Self::new([n, n])?;
        work.view_mut().set_identity();
        Ok(work)
    }

    pub fn view(&self) -> Mat<'_, T> {
        Mat::spaced(&self.elements, self.shape, self.stride)
    }

    pub fn view_mut(&mut self) -> MatMut<'_, T> {
        MatMut::spaced(&mut self.elements, self.shape, self.stride)
    }

    pub fn row(&mut self, row: usize) -> &mut [T] {
        self.view_mut().into_row(row)
    }

    /// A row with its padding.
    pub fn chunks(&self, row: usize) -> &[Chunk<T>] {
        &self.elements[row * self.stride..].as_chunks().0[..self.shape[1].div_ceil(CHUNK)]
    }

    pub fn chunks_mut(&mut self, row: usize) -> &mut [Chunk<T>] {
        &mut self.elements[row * self.stride..].as_chunks_mut().0[..self.shape[1].div_ceil(CHUNK)]
    }
}
