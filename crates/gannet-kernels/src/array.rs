//! Borrowed strided arrays: the arguments of every kernel.

use std::marker::PhantomData;

use bytemuck::Pod;

use crate::{Dtype, Layout};

/// An array to read. Its layout is known to lie inside its memory.
#[derive(Clone, Copy)]
pub struct ArrayRef<'a> {
    base: *const u8,
    dtype: Dtype,
    layout: &'a Layout,
}

/// An array to write. Its layout is known to lie inside its memory and to address no element twice.
pub struct ArrayMut<'a> {
    view: ArrayRef<'a>,
    exclusive: PhantomData<&'a mut [u8]>,
}

// SAFETY: an `ArrayRef` is a shared borrow of plain numbers, and an `ArrayMut` an exclusive one.
unsafe impl Send for ArrayRef<'_> {}
// SAFETY: as above.
unsafe impl Sync for ArrayRef<'_> {}

fn check_fit(bytes: &[u8], dtype: Dtype, layout: &Layout) {
    assert!(layout.extent() * dtype.size_of() <= bytes.len(), "{layout:?} of {dtype} overruns {} bytes", bytes.len());
    assert!(bytes.as_ptr().addr().is_multiple_of(dtype.size_of().min(8)), "misaligned {dtype} array");
}

impl<'a> ArrayRef<'a> {
    /// Views `data` as elements of `dtype`. Panics if `layout` reaches outside it.
    pub fn new<T: Pod>(data: &'a [T], dtype: Dtype, layout: &'a Layout) -> Self {
        check_fit(bytemuck::cast_slice(data), dtype, layout);
        Self { base: data.as_ptr().cast(), dtype, layout }
    }

    /// Views memory that the caller vouches for.
    ///
    /// # Safety
    /// `base` is aligned for `dtype`, and for `'a` every position in `layout` is initialised and not written, except
    /// through an output that a kernel documents as allowed to be this same array.
    #[inline]
    pub unsafe fn from_raw(base: *const u8, dtype: Dtype, layout: &'a Layout) -> Self {
        Self { base, dtype, layout }
    }

    /// The same memory under a layout that reaches no further. Panics otherwise.
    pub fn with_layout<'b>(&self, layout: &'b Layout) -> ArrayRef<'b>
    where
        'a: 'b,
    {
        assert!(layout.extent() <= self.layout.extent(), "{layout:?} reaches past {:?}", self.layout);
        ArrayRef { base: self.base, dtype: self.dtype, layout }
    }

    /// The element type.
    #[inline]
    pub fn dtype(&self) -> Dtype {
        self.dtype
    }

    /// Shape, strides and offset.
    #[inline]
    pub fn layout(&self) -> &'a Layout {
        self.layout
    }

    /// The length of each axis.
    #[inline]
    pub fn shape(&self) -> &'a [usize] {
        self.layout.shape()
    }

    /// The address of the element whose indices are all 0.
    #[inline]
    pub fn address(&self) -> *const u8 {
        self.base.wrapping_add(self.layout.offset() * self.dtype.size_of())
    }

    /// [`Self::address`] as a pointer to `T`, which must have the size of an element.
    #[inline]
    pub(crate) fn first<T: Pod>(&self) -> *const T {
        assert!(size_of::<T>() == self.dtype.size_of(), "wrong element type for {}", self.dtype);
        self.address().cast()
    }

    /// The elements in memory order. Panics unless the layout is dense and `T` has the size of an element.
    #[inline]
    pub fn as_slice<T: Pod>(&self) -> &'a [T] {
        assert!(self.layout.is_dense(), "{:?} has gaps", self.layout);
        // SAFETY: a dense layout covers exactly `numel` positions from its offset on, all inside the memory.
        unsafe { std::slice::from_raw_parts(self.first(), self.layout.numel()) }
    }

    /// The bytes of the elements in memory order. Panics unless the layout is dense.
    #[inline]
    pub fn as_bytes(&self) -> &'a [u8] {
        by_size!(self.dtype, E => bytemuck::cast_slice(self.as_slice::<E>()))
    }
}

impl<'a> ArrayMut<'a> {
    /// Views `data` as elements of `dtype`. Panics if `layout` reaches outside it or is not dense.
    pub fn new<T: Pod>(data: &'a mut [T], dtype: Dtype, layout: &'a Layout) -> Self {
        check_fit(bytemuck::cast_slice(data), dtype, layout);
        assert!(layout.is_dense(), "{layout:?} has gaps");
        // SAFETY: the layout lies inside `data`, which is borrowed exclusively, and a dense one has no repeats.
        unsafe { Self::from_raw(data.as_mut_ptr().cast(), dtype, layout) }
    }

    /// Views memory that the caller vouches for.
    ///
    /// # Safety
    /// `base` is aligned for `dtype`; `layout` addresses no position twice; and for `'a` all its positions are
    /// initialised and not otherwise accessed, except through an input that a kernel documents as allowed to be
    /// this same array.
    #[inline]
    pub unsafe fn from_raw(base: *mut u8, dtype: Dtype, layout: &'a Layout) -> Self {
        Self { view: ArrayRef { base, dtype, layout }, exclusive: PhantomData }
    }

    /// A part of this array, chosen by `part` from its layout. Panics if it repeats elements or reaches further.
    pub fn with_layout<'b>(&'b mut self, part: &'b Layout) -> ArrayMut<'b> {
        assert!(part.is_disjoint(), "{part:?} repeats elements");
        ArrayMut { view: self.view.with_layout(part), exclusive: PhantomData }
    }

    /// A shorter borrow of the same array.
    #[inline]
    pub fn reborrow(&mut self) -> ArrayMut<'_> {
        ArrayMut { view: self.view, exclusive: PhantomData }
    }

    /// The same array, to read.
    #[inline]
    pub fn view(&self) -> ArrayRef<'_> {
        self.view
    }

    /// The element type.
    #[inline]
    pub fn dtype(&self) -> Dtype {
        self.view.dtype
    }

    /// Shape, strides and offset.
    #[inline]
    pub fn layout(&self) -> &'a Layout {
        self.view.layout
    }

    /// The length of each axis.
    #[inline]
    pub fn shape(&self) -> &'a [usize] {
        self.view.shape()
    }

    /// The address of the element whose indices are all 0.
    #[inline]
    pub fn address(&mut self) -> *mut u8 {
        self.view.address().cast_mut()
    }

    /// [`Self::address`] as a pointer to `T`, which must have the size of an element.
    #[inline]
    pub(crate) fn first<T: Pod>(&mut self) -> *mut T {
        self.view.first::<T>().cast_mut()
    }

    /// The elements in memory order. Panics unless the layout is dense and `T` has the size of an element.
    #[inline]
    pub fn as_mut_slice<T: Pod>(&mut self) -> &mut [T] {
        self.reborrow().into_slice()
    }

    /// [`Self::as_mut_slice`] for the whole borrow.
    #[inline]
    pub fn into_slice<T: Pod>(mut self) -> &'a mut [T] {
        assert!(self.layout().is_dense(), "{:?} has gaps", self.layout());
        // SAFETY: a dense layout covers exactly `numel` positions from its offset on, all borrowed exclusively.
        unsafe { std::slice::from_raw_parts_mut(self.first(), self.layout().numel()) }
    }

    /// The bytes of the elements in memory order. Panics unless the layout is dense.
    #[inline]
    pub fn into_bytes(self) -> &'a mut [u8] {
        by_size!(self.dtype(), E => bytemuck::cast_slice_mut(self.into_slice::<E>()))
    }
}
