//! Freed blocks, kept for reuse: small ones per thread without a lock, [`large`] ones for the whole process.

use std::cell::{Cell, RefCell};

use super::block::Block;
use super::{UNPOOLED, large};

/// Small blocks come in powers of two from 64 bytes to this size.
const LARGEST_SMALL: usize = 16 << 10;
const SMALL_CLASSES: usize = small_class(LARGEST_SMALL) + 1;
const SMALL_BLOCKS_KEPT: usize = 64;

thread_local! {
    static SMALL: RefCell<[Vec<Block>; SMALL_CLASSES]> = const { RefCell::new([const { Vec::new() }; SMALL_CLASSES]) };
    static REQUESTS: Cell<u64> = const { Cell::new(0) };
    static TAKEN: Cell<u64> = const { Cell::new(0) };
    static RETURNED: Cell<u64> = const { Cell::new(0) };
}

const fn small_class(len: usize) -> usize {
    (usize::BITS - (len.saturating_sub(1) >> 6).leading_zeros()) as usize
}

#[inline]
fn count(counter: &Cell<u64>, more: usize) {
    counter.set(counter.get().wrapping_add(more as u64));
}

#[inline]
pub(super) fn take(len: usize) -> Option<Block> {
    REQUESTS.with(|requests| count(requests, 1));
    let block = match len {
        _ if UNPOOLED => Block::new(len),
        0..=LARGEST_SMALL => take_small(len),
        _ => large::take(len),
    }?;
    TAKEN.with(|taken| count(taken, block.capacity()));
    Some(block)
}

#[inline]
fn take_small(len: usize) -> Option<Block> {
    let class = small_class(len);
    SMALL.try_with(|small| small.borrow_mut()[class].pop()).ok().flatten().or_else(|| Block::new(64 << class))
}

#[inline]
pub(super) fn give_back(block: Block) {
    RETURNED.with(|returned| count(returned, block.capacity()));
    if UNPOOLED {
        return;
    }
    if block.capacity() > LARGEST_SMALL {
        return large::give_back(block);
    }
    // While the thread is ending, the block is freed with the closure.
    let _ = SMALL.try_with(|small| {
        let kept = &mut small.borrow_mut()[small_class(block.capacity())];
        if kept.len() < SMALL_BLOCKS_KEPT {
            kept.push(block);
        }
    });
}

/// A reading of the pool's counters.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Usage {
    /// Bytes in live buffers above 16 KiB, in the whole process.
    pub in_use: usize,
    /// The most that `in_use` has been since the cache was last released.
    pub peak: usize,
    /// Bytes kept for reuse.
    pub cached: usize,
    /// Buffers of any size that this thread has asked for.
    pub requests: u64,
    /// Bytes in all those buffers together.
    pub taken: u64,
    /// Bytes in the buffers that this thread has dropped.
    pub returned: u64,
}

/// Reads the pool's counters.
pub fn usage() -> Usage {
    let [in_use, peak, cached] = large::counters();
    let (requests, taken, returned) = (REQUESTS.get(), TAKEN.get(), RETURNED.get());
    Usage { in_use, peak, cached, requests, taken, returned }
}
