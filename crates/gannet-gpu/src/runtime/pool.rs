//! Memory kept for reuse. A device runs commands in order, so a buffer may be handed on while some that use it wait.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Mutex};

use super::lock;
use crate::{Binding, Error, Result};

/// Idle bytes that are always tolerated.
const SLACK: usize = 64 << 20;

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
    pub(super) fn new(smallest: usize, largest: usize) -> Arc<Self> {
        let state = State { idle: HashMap::new(), idle_bytes: 0, used_bytes: 0, most_used_bytes: 0 };
        Arc::new(Self { sizes: [smallest, largest], state: Mutex::new(state) })
    }

    /// An idle buffer of at least `bytes`, or else one that `create` makes of the size that it is given.
    pub(super) fn take(
        self: &Arc<Self>,
        bytes: usize,
        create: impl FnOnce(usize) -> Result<Buffer>,
    ) -> Result<Pooled<Buffer>> {
        let [smallest, largest] = self.sizes;
        if bytes > largest {
            return Err(Error::OutOfMemory(bytes));
        }
        // Eight sizes to an octave, which wastes at most an eighth.
        let size = bytes.next_multiple_of((1 << bytes.ilog2().saturating_sub(3)).max(smallest)).min(largest);
        let mut state = lock(&self.state);
        let buffer = match state.idle.get_mut(&size).and_then(BTreeSet::pop_first) {
            Some(buffer) => {
                state.idle_bytes -= size;
                buffer
            }
            None => create(size)?,
        };
        state.used_bytes += size;
        state.most_used_bytes = state.most_used_bytes.max(state.used_bytes);
        Ok(Pooled { buffer, size, pool: self.clone() })
    }

    /// Whether sizes that are no longer asked for have piled up.
    pub(super) fn is_bloated(&self) -> bool {
        let state = lock(&self.state);
        state.idle_bytes > 2 * state.most_used_bytes + SLACK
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
        let pool = Pool::<usize>::new(16, 1000);
        assert_eq!(pool.take(1000, Ok).unwrap().buffer, 1000);
        assert_eq!(pool.take(1001, Ok).err(), Some(Error::OutOfMemory(1001)));
    }
}
