//! Keeping the memory busy between jobs.
//!
//! Decoding is bound by reading weights, and the small steps between two products run on one thread. Meanwhile each idle
//! worker fetches the start of its share of the next weight. It is only advice: nothing is dereferenced.

use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::share;
use crate::simd::{Cache, prefetch};
use crate::{host, settings};

/// What a worker fetches between two looks for a job.
const STRETCH_BYTES: usize = 1024;

/// Its fields may be those of different calls, which only wastes a fetch.
#[repr(align(128))]
struct Expected {
    start: AtomicUsize,
    bytes: AtomicUsize,
    threads: AtomicUsize,
}

static EXPECTED: Expected =
    Expected { start: AtomicUsize::new(0), bytes: AtomicUsize::new(0), threads: AtomicUsize::new(1) };

/// Announces that the next large job reads these `bytes` once, each thread one stretch of them.
pub fn expect_to_read(start: *const u8, bytes: usize) {
    EXPECTED.threads.store(settings::threads(), Relaxed);
    EXPECTED.bytes.store(bytes, Relaxed);
    EXPECTED.start.store(start.addr(), Relaxed);
}

/// Starts to fetch `items` for this thread.
#[inline]
pub fn fetch<T>(items: &[T]) {
    prefetch(Cache::Second, items.as_ptr(), size_of_val(items));
}

/// A worker's progress through its share of what is expected.
#[derive(Default)]
pub(super) struct Prefetcher {
    start: usize,
    left: Range<usize>,
}

impl Prefetcher {
    /// Fetches a little for worker `own`, and says whether anything was left.
    pub(super) fn advance(&mut self, own: usize) -> bool {
        let start = EXPECTED.start.load(Relaxed);
        if start != std::mem::replace(&mut self.start, start) {
            let (bytes, threads) = (EXPECTED.bytes.load(Relaxed), EXPECTED.threads.load(Relaxed));
            let part = if own < threads { share(bytes, threads, own) } else { 0..0 };
            self.left = part.start..part.end.min(part.start + host::second_cache_bytes() * 3 / 4);
        }
        if self.left.is_empty() {
            return false;
        }
        let place = std::ptr::without_provenance::<u8>(start.wrapping_add(self.left.start));
        prefetch(Cache::Second, place, STRETCH_BYTES);
        self.left.start += STRETCH_BYTES;
        true
    }
}
