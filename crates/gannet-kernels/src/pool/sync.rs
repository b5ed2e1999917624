//! The primitives that the pool is built on: the standard library's, or `loom`'s when that checks it.

#[cfg(all(test, gannet_loom))]
pub(super) use loom::{hint::spin_loop, sync::atomic, thread};
#[cfg(not(all(test, gannet_loom)))]
pub(super) use std::{hint::spin_loop, sync::atomic, thread};

/// A value on cache lines of its own.
#[derive(Default)]
#[repr(align(128))]
pub(super) struct Padded<T>(T);

impl<T> std::ops::Deref for Padded<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

pub(super) fn defaults<T: Default>(len: usize) -> Box<[T]> {
    std::iter::repeat_with(T::default).take(len).collect()
}
