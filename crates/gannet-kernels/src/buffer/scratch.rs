//! Working space that stays with its thread, and so in that core's cache.

use std::cell::RefCell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use bytemuck::Pod;

use super::{Buffer, UNPOOLED};
use crate::{Error, Result};

/// Larger areas go back to the shared pool instead of staying with the thread.
const LARGEST_KEPT: usize = 2 << 20;
const SMALLEST: usize = 32 << 10;

thread_local! {
    /// As deep as the deepest nesting of areas so far.
    static KEPT: RefCell<Vec<Buffer>> = const { RefCell::new(Vec::new()) };
}

/// A 64-byte-aligned slice of unspecified but initialised content, for the length of a kernel call or task.
pub struct Scratch<T> {
    buffer: Option<Buffer>,
    start: *mut T,
    len: usize,
    element: PhantomData<T>,
}

// SAFETY: a shared `Scratch` gives only shared access to its elements.
unsafe impl<T: Sync> Sync for Scratch<T> {}

impl<T: Pod> Scratch<T> {
    /// Room for `len` elements.
    #[inline]
    pub fn new(len: usize) -> Result<Self> {
        let buffer = take(len.checked_mul(size_of::<T>()).ok_or(Error::OutOfMemory(usize::MAX))?)?;
        Ok(Self { start: buffer.as_ptr().cast(), buffer: Some(buffer), len, element: PhantomData })
    }

    /// `len` zeros.
    #[inline]
    pub fn zeroed(len: usize) -> Result<Self> {
        let mut scratch = Self::new(len)?;
        scratch.fill(T::zeroed());
        Ok(scratch)
    }
}

#[inline(never)]
fn take(bytes: usize) -> Result<Buffer> {
    if bytes > LARGEST_KEPT || UNPOOLED {
        return Buffer::new(bytes);
    }
    match KEPT.try_with(|kept| kept.borrow_mut().pop()) {
        Ok(Some(buffer)) if buffer.len >= bytes => Ok(buffer),
        _ => Buffer::new(bytes.max(SMALLEST).next_power_of_two()),
    }
}

#[inline(never)]
fn give_back(slot: &mut Option<Buffer>) {
    if let Some(buffer) = slot.take().filter(|buffer| buffer.len <= LARGEST_KEPT && !UNPOOLED) {
        let _ = KEPT.try_with(|kept| kept.borrow_mut().push(buffer));
    }
}

impl<T> Drop for Scratch<T> {
    fn drop(&mut self) {
        give_back(&mut self.buffer);
    }
}

impl<T: Pod> Deref for Scratch<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        // SAFETY: the buffer holds `len` aligned, initialised elements, and any bits are a valid `T`.
        unsafe { std::slice::from_raw_parts(self.start, self.len) }
    }
}

impl<T: Pod> DerefMut for Scratch<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as for `deref`, and this borrow is exclusive.
        unsafe { std::slice::from_raw_parts_mut(self.start, self.len) }
    }
}
