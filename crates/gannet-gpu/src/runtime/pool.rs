//! Memory kept for reuse. A device runs commands in order, so a buffer may be handed on while some that use it wait.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Mutex};

use super::lock;
use crate::{Binding, Error, Result};

/// Idle bytes that are always tolerated.
const SLACK: usize = 64 << 20;
/// The share of a device's memory that idle buffers may fill. The rest is for the desktop, and for the driver itself.
const BUDGET_PERCENT: usize = 80;

/// A runtime's handle to memory.
pub(super) trait Handle: Ord + Clone + Send + Sync + 'static {}

impl<Buffer: Ord + Clone + Send + Sync + 'static> Handle for Buffer {}

/// A buffer that returns to its pool.
pub(super) struct Pooled<Buffer: Handle> {
    pub(super) buffer: Buffer,
    size: usize,
    pool: Arc<Pool<Buffer>>,
}

pub(super) struct Pool<Buffer> {
    /// The least and the most bytes in a buffer. The least is a power of two.
    sizes: [usize; 2],
    /// The device's memory. Windows never says that this is full, and pages what is past it, which is far slower.
    capacity: usize,
    state: Mutex<State<Buffer>>,
}

struct State<Buffer> {
    /// The first of a size is handed out, so a step that is repeated gets the same buffers each time.
    idle: HashMap<usize, BTreeSet<Buffer>>,
    idle_bytes: usize,
    used_bytes: usize,
    most_used_bytes: usize,
}

impl<Buffer: Handle> Pool<Buffer> {
    pub(super) fn new(smallest: usize, largest: usize, memory: Option<u64>) -> Arc<Self> {
        let state = State { idle: HashMap::new(), idle_bytes: 0, used_bytes: 0, most_used_bytes: 0 };
        let capacity = memory.and_then(|bytes| usize::try_from(bytes).ok()).unwrap_or(usize::MAX);
        Arc::new(Self { sizes: [smallest, largest], capacity, state: Mutex::new(state) })
    }

    /// The size of the buffer for `bytes`. There are eight to an octave, which wastes at most an eighth.
    fn size_for(&self, bytes: usize) -> Option<usize> {
        let [smallest, largest] = self.sizes;
        let step = (1 << bytes.ilog2().saturating_sub(3)).max(smallest);
        (bytes <= largest).then(|| bytes.next_multiple_of(step).min(largest))
    }

    /// An idle buffer of at least `bytes`, or else one that `create` makes of the size that it is given.
    pub(super) fn take(
        self: &Arc<Self>,
        bytes: usize,
        create: impl FnOnce(usize) -> Result<Buffer>,
    ) -> Result<Pooled<Buffer>> {
        let size = self.size_for(bytes).ok_or(Error::OutOfMemory(bytes))?;
        let mut state = lock(&self.state);
        let buffer = match state.idle.get_mut(&size).and_then(BTreeSet::pop_first) {
            Some(buffer) => {
                state.idle_bytes -= size;
                buffer
            }
            None if size > self.capacity.saturating_sub(state.used_bytes) => return Err(Error::OutOfMemory(bytes)),
            None => create(size)?,
        };
        state.used_bytes += size;
        state.most_used_bytes = state.most_used_bytes.max(state.used_bytes);
        Ok(Pooled { buffer, size, pool: self.clone() })
    }

    /// Whether to [clear](Self::clear) it before `bytes` are taken: sizes that are no longer asked for have piled up, or
    /// a new buffer would pass the budget.
    pub(super) fn should_clear_for(&self, bytes: usize) -> bool {
        let Some(size) = self.size_for(bytes) else { return false };
        let state = lock(&self.state);
        let is_new = state.idle.get(&size).is_none_or(BTreeSet::is_empty);
        let held = state.used_bytes + state.idle_bytes;
        let passes_budget = is_new && held + size > self.capacity / 100 * BUDGET_PERCENT;
        state.idle_bytes > 2 * state.most_used_bytes + SLACK || (passes_budget && state.idle_bytes > 0)
    }

    /// Gives up the idle buffers.
    pub(super) fn clear(&self) -> Vec<Buffer> {
        let mut state = lock(&self.state);
        state.idle_bytes = 0;
        std::mem::take(&mut state.idle).into_values().flatten().collect()
    }
}

impl<Buffer: Handle> Pooled<Buffer> {
    /// The one behind `binding`.
    pub(super) fn of(binding: Binding<'_>) -> &Self {
        binding.block.downcast_ref().expect("a device is given only its own memory")
    }
}

impl<Buffer: Handle> Drop for Pooled<Buffer> {
    fn drop(&mut self) {
        let mut state = lock(&self.pool.state);
        state.used_bytes -= self.size;
        state.idle_bytes += self.size;
        state.idle.entry(self.size).or_default().insert(self.buffer.clone());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn more_than_the_largest_buffer_is_refused() {
        let pool = Pool::<usize>::new(16, 1000, None);
        assert_eq!(pool.take(1000, Ok).unwrap().buffer, 1000);
        assert_eq!(pool.take(1001, Ok).err(), Some(Error::OutOfMemory(1001)));
    }

    #[test]
    fn a_driver_that_never_refuses_is_held_to_its_memory() {
        let pool = Pool::<usize>::new(16, usize::MAX / 4, Some(10_000));
        let take = |bytes| {
            if pool.should_clear_for(bytes) {
                pool.clear();
            }
            pool.take(bytes, Ok)
        };
        let kept = take(4096).unwrap();
        for bytes in (1000..3800).step_by(100) {
            drop(take(bytes).unwrap());
            let state = lock(&pool.state);
            assert!(state.used_bytes + state.idle_bytes <= 8000);
        }
        // What is in use may pass the budget, and a size that is idle is reused even then.
        drop(take(5120).unwrap());
        assert!(!pool.should_clear_for(5120));
        assert_eq!(take(6000).err(), Some(Error::OutOfMemory(6000)));
        drop(kept);
        take(6000).unwrap();
    }
}
