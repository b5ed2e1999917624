//! Zeroed memory from the system.

use std::alloc::{self, Layout};
use std::ptr::NonNull;

use super::UNPOOLED;

const ALIGN: usize = 64;

/// The size of a huge page. Blocks of at least this size start on such a boundary.
const HUGE: usize = 2 << 20;

/// One allocation, over-sized so that it can be aligned by hand: the system zeroes lazily only at low alignments.
pub(super) struct Block {
    allocation: NonNull<u8>,
    capacity: usize,
}

// SAFETY: a block is plain memory with one owner.
unsafe impl Send for Block {}
// SAFETY: a shared block hands out only its address.
unsafe impl Sync for Block {}

#[inline]
fn alignment(capacity: usize) -> usize {
    if capacity >= HUGE && cfg!(target_os = "linux") && !UNPOOLED { HUGE } else { ALIGN }
}

fn layout(capacity: usize) -> Option<Layout> {
    if UNPOOLED {
        return Layout::from_size_align(capacity.max(1), alignment(capacity)).ok();
    }
    Layout::from_size_align(capacity.checked_add(alignment(capacity))?, 1).ok()
}

impl Block {
    pub(super) fn new(capacity: usize) -> Option<Self> {
        // SAFETY: the layout's size is not zero.
        let block = Self { allocation: NonNull::new(unsafe { alloc::alloc_zeroed(layout(capacity)?) })?, capacity };
        if UNPOOLED {
            // SAFETY: the block holds `capacity` bytes.
            unsafe { block.start().write_bytes(0xff, capacity) };
        }
        #[cfg(target_os = "linux")]
        if capacity >= HUGE {
            // SAFETY: the range lies inside the allocation, and this advice changes no content.
            unsafe { libc::madvise(block.start().cast(), capacity, libc::MADV_HUGEPAGE) };
        }
        Some(block)
    }

    #[inline]
    pub(super) fn start(&self) -> *mut u8 {
        let address = self.allocation.as_ptr();
        address.wrapping_add(address.addr().wrapping_neg() & (alignment(self.capacity) - 1))
    }

    #[inline]
    pub(super) fn capacity(&self) -> usize {
        self.capacity
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        if let Some(layout) = layout(self.capacity) {
            // SAFETY: `new` made the allocation with this same layout.
            unsafe { alloc::dealloc(self.allocation.as_ptr(), layout) };
        }
    }
}
