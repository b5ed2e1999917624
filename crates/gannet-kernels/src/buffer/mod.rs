//! Pooled, 64-byte-aligned memory for tensors and for kernels' working space.
//!
//! Memory is zeroed when it first comes from the system, so a buffer is always initialised; a reused one holds
//! whatever was last written to it.

mod block;
mod cache;
mod large;
mod scratch;

use std::mem::ManuallyDrop;

pub use cache::{Usage, usage};
pub use large::release_cached;
pub use scratch::Scratch;

use crate::{Error, Result};
use block::Block;

/// Slack and reuse would hide overruns and uses after free from a sanitizer. For one, each buffer is an allocation of
/// its exact size, and starts as NaNs so that a result that depends on unwritten memory shows.
const UNPOOLED: bool = cfg!(gannet_sanitize);

/// Owned memory that returns to the pool when dropped.
pub struct Buffer {
    block: ManuallyDrop<Block>,
    len: usize,
}

impl Buffer {
    /// `len` bytes of unspecified but initialised content.
    #[inline]
    pub fn new(len: usize) -> Result<Self> {
        let block = cache::take(len).ok_or(Error::OutOfMemory(len))?;
        Ok(Self { block: ManuallyDrop::new(block), len })
    }

    /// The address of the first byte. It may be written through by whoever has sole use of the buffer.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        self.block.start()
    }

    /// The content.
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the block holds at least `len` initialised bytes.
        unsafe { std::slice::from_raw_parts(self.as_ptr(), self.len) }
    }

    /// The content, to write.
    #[inline]
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: the block holds at least `len` initialised bytes, and this borrow is exclusive.
        unsafe { std::slice::from_raw_parts_mut(self.as_ptr(), self.len) }
    }
}

impl Drop for Buffer {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: the block is not used again.
        cache::give_back(unsafe { ManuallyDrop::take(&mut self.block) });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buffers_are_aligned_and_hold_their_length() {
        for len in [0, 1, 64, 65, 1000, 16_384, 16_385, 100_000, 3 << 20] {
            let mut buffer = Buffer::new(len).unwrap();
            buffer.bytes_mut().fill(7);
            assert_eq!((buffer.as_ptr().addr() % 64, buffer.bytes().len()), (0, len));
        }
    }

    #[test]
    fn impossible_sizes_are_errors() {
        for len in [usize::MAX, usize::MAX / 2, 1 << 50] {
            assert_eq!(Buffer::new(len).err(), Some(Error::OutOfMemory(len)));
        }
        assert!(Scratch::<f64>::new(usize::MAX / 4).is_err());
    }

    #[test]
    fn live_scratch_areas_do_not_overlap() {
        let (mut a, mut b) = (Scratch::<u32>::new(5000).unwrap(), Scratch::<u32>::new(5000).unwrap());
        a.fill(1);
        b.fill(2);
        assert!(a.iter().all(|&x| x == 1));
    }
}
