//! Freed blocks, kept for reuse: small ones per thread without a lock, large ones for the whole process.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::UNPOOLED;
use super::block::Block;

/// Small blocks come in powers of two from 64 bytes to this size.
const LARGEST_SMALL: usize = 16 << 10;
const SMALL_CLASSES: usize = small_class(LARGEST_SMALL) + 1;
const SMALL_BLOCKS_KEPT: usize = 64;

/// Large blocks in use and cached together stay within a quarter over the most ever in use, plus this much.
const HEADROOM: usize = 16 << 20;
const MOST_CACHED_BYTES: usize = if usize::BITS > 32 { 4 << 30 } else { 256 << 20 };
/// This bounds the search for a block of the right size.
const MOST_CACHED_BLOCKS: usize = 4096;

thread_local! {
    static SMALL: RefCell<[Vec<Block>; SMALL_CLASSES]> = const { RefCell::new([const { Vec::new() }; SMALL_CLASSES]) };
    static REQUESTS: Cell<u64> = const { Cell::new(0) };
    static TAKEN: Cell<u64> = const { Cell::new(0) };
    static RETURNED: Cell<u64> = const { Cell::new(0) };
}

struct Large {
    /// Oldest first.
    free: VecDeque<Block>,
    cached: usize,
    in_use: usize,
    peak: usize,
}

fn large() -> MutexGuard<'static, Large> {
    static LARGE: Mutex<Large> = Mutex::new(Large { free: VecDeque::new(), cached: 0, in_use: 0, peak: 0 });
    LARGE.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Large {
    fn trim_to(&mut self, bytes: usize) {
        while self.cached > bytes || self.free.len() > MOST_CACHED_BLOCKS {
            self.cached -= self.free.pop_front().map_or(self.cached, |block| block.capacity());
        }
    }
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
        _ => take_large(len),
    }?;
    TAKEN.with(|taken| count(taken, block.capacity()));
    Some(block)
}

#[inline]
fn take_small(len: usize) -> Option<Block> {
    let class = small_class(len);
    SMALL.try_with(|small| small.borrow_mut()[class].pop()).ok().flatten().or_else(|| Block::new(64 << class))
}

fn take_large(len: usize) -> Option<Block> {
    // Eight sizes per doubling let nearby sizes share blocks.
    let capacity = len.checked_next_multiple_of(1 << (len.ilog2() - 3))?;
    let mut large = large();
    let in_use = large.in_use.checked_add(capacity)?;
    let peak = large.peak.max(in_use);
    // The newest block is the likeliest to be in a processor cache.
    let block = match large.free.iter().rposition(|block| block.capacity() == capacity) {
        Some(position) => {
            large.cached -= capacity;
            large.free.remove(position)?
        }
        None => {
            large.trim_to(peak - in_use + peak / 4 + HEADROOM);
            Block::new(capacity).or_else(|| {
                large.trim_to(0);
                Block::new(capacity)
            })?
        }
    };
    (large.in_use, large.peak) = (in_use, peak);
    Some(block)
}

#[inline]
pub(super) fn give_back(block: Block) {
    RETURNED.with(|returned| count(returned, block.capacity()));
    if UNPOOLED {
        return;
    }
    if block.capacity() > LARGEST_SMALL {
        return give_back_large(block);
    }
    // While the thread is ending, the block is freed with the closure.
    let _ = SMALL.try_with(|small| {
        let kept = &mut small.borrow_mut()[small_class(block.capacity())];
        if kept.len() < SMALL_BLOCKS_KEPT {
            kept.push(block);
        }
    });
}

fn give_back_large(block: Block) {
    let mut large = large();
    large.in_use -= block.capacity();
    large.cached += block.capacity();
    large.free.push_back(block);
    large.trim_to(MOST_CACHED_BYTES);
}

/// Returns the cached large blocks to the system.
pub fn release_cached() {
    let mut large = large();
    large.trim_to(0);
    large.peak = large.in_use;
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
    let large = large();
    let (requests, taken, returned) = (REQUESTS.get(), TAKEN.get(), RETURNED.get());
    Usage { in_use: large.in_use, peak: large.peak, cached: large.cached, requests, taken, returned }
}
