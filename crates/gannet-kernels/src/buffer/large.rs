//! Freed blocks that any thread may reuse. Each size has a lock of its own, and none is held while the system is asked
//! for memory or given it.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::block::Block;

/// Blocks in use and cached together stay within a quarter over the most ever in use, plus this much.
const HEADROOM: usize = 16 << 20;
/// The most that is cached, until memory that was let go for that reason is asked for again.
const FIRST_ALLOWANCE: usize = if usize::BITS > 32 { 4 << 30 } else { 256 << 20 };
/// Sizes per doubling, which let nearby requests share blocks.
const SIZES: usize = 8;

/// The free blocks of each size, oldest first, each with the time at which it was freed.
static FREE: [Mutex<VecDeque<(u64, Block)>>; usize::BITS as usize * SIZES] = [const { Mutex::new(VecDeque::new()) }; _];
static CLOCK: AtomicU64 = AtomicU64::new(0);
static IN_USE: AtomicUsize = AtomicUsize::new(0);
static PEAK: AtomicUsize = AtomicUsize::new(0);
static CACHED: AtomicUsize = AtomicUsize::new(0);
static ALLOWANCE: AtomicUsize = AtomicUsize::new(FIRST_ALLOWANCE);
/// Bytes that were let go because the allowance was used up.
static REFUSED: AtomicUsize = AtomicUsize::new(0);

fn free_of(size: usize) -> MutexGuard<'static, VecDeque<(u64, Block)>> {
    FREE[size].lock().unwrap_or_else(PoisonError::into_inner)
}

fn size_of_block(capacity: usize) -> usize {
    capacity.ilog2() as usize * SIZES + (capacity >> (capacity.ilog2() - SIZES.ilog2())) % SIZES
}

/// Frees the oldest blocks until at most `bytes` are cached, and returns how many bytes that was.
fn trim_to(bytes: usize) -> usize {
    if CACHED.load(Relaxed) <= bytes {
        return 0;
    }
    let mut ages = Vec::new();
    (0..FREE.len()).for_each(|size| ages.extend(free_of(size).iter().map(|&(time, _)| (time, size))));
    gannet_base::sort_by_number(&mut ages, |age| age.0);
    let mut freed = 0;
    for (_, size) in ages.into_iter().take_while(|_| CACHED.load(Relaxed) > bytes) {
        let Some((_, block)) = free_of(size).pop_front() else { continue };
        CACHED.fetch_sub(block.capacity(), Relaxed);
        freed += block.capacity();
    }
    freed
}

pub(super) fn take(len: usize) -> Option<Block> {
    let capacity = len.checked_next_multiple_of(1 << (len.ilog2() - SIZES.ilog2()))?;
    // The newest block is the likeliest to be in a processor cache.
    let newest = free_of(size_of_block(capacity)).pop_back();
    let block = match newest {
        Some((_, block)) => {
            CACHED.fetch_sub(capacity, Relaxed);
            block
        }
        None => from_system(capacity)?,
    };
    let in_use = IN_USE.fetch_add(capacity, Relaxed) + capacity;
    if in_use > PEAK.load(Relaxed) {
        PEAK.fetch_max(in_use, Relaxed);
    }
    Some(block)
}

fn from_system(capacity: usize) -> Option<Block> {
    let in_use = IN_USE.load(Relaxed).checked_add(capacity)?;
    let peak = PEAK.load(Relaxed).max(in_use);
    trim_to((peak - in_use + peak / 4).saturating_add(HEADROOM));
    let block = Block::new(capacity).or_else(|| {
        trim_to(0);
        Block::new(capacity)
    })?;
    // A step that needs more than the allowance would otherwise map its memory anew each time.
    let refused = REFUSED.fetch_update(Relaxed, Relaxed, |refused| Some(refused.saturating_sub(capacity)));
    ALLOWANCE.fetch_add(refused.unwrap_or(0).min(capacity), Relaxed);
    Some(block)
}

pub(super) fn give_back(block: Block) {
    let capacity = block.capacity();
    IN_USE.fetch_sub(capacity, Relaxed);
    let cached = CACHED.fetch_add(capacity, Relaxed) + capacity;
    free_of(size_of_block(capacity)).push_back((CLOCK.fetch_add(1, Relaxed), block));
    let allowance = ALLOWANCE.load(Relaxed);
    if cached > allowance {
        // A little more than is needed, so that not every block that follows starts a search.
        REFUSED.fetch_add(trim_to(allowance - allowance / 16), Relaxed);
    }
}

/// Returns the cached large blocks to the system.
pub fn release_cached() {
    trim_to(0);
    // glibc keeps what is freed in the middle of its heap.
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: it only gives back pages that no allocation has.
    unsafe {
        libc::malloc_trim(0);
    }
    PEAK.store(IN_USE.load(Relaxed), Relaxed);
    ALLOWANCE.store(FIRST_ALLOWANCE, Relaxed);
    REFUSED.store(0, Relaxed);
}

/// The bytes in use, the most that have been, and those cached.
pub(super) fn counters() -> [usize; 3] {
    [&IN_USE, &PEAK, &CACHED].map(|counter| counter.load(Relaxed))
}
