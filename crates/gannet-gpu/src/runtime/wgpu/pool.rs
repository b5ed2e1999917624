//! Buffers kept for reuse. The queue runs in order, so one may be handed on while commands that use it still wait.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use super::{Guarded, lock};
use crate::{Error, Result};

/// Idle bytes that are always tolerated.
const SLACK: usize = 64 << 20;

/// A buffer that returns to its pool.
pub(super) struct Pooled {
    pub(super) buffer: wgpu::Buffer,
    pool: Arc<Pool>,
}

pub(super) struct Pool {
    guarded: Guarded,
    largest: usize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    idle: HashMap<usize, Vec<wgpu::Buffer>>,
    idle_bytes: usize,
    used_bytes: usize,
    most_used_bytes: usize,
}

/// Eight sizes to an octave, which wastes at most an eighth.
fn size_class(bytes: usize) -> usize {
    bytes.next_multiple_of((1 << bytes.ilog2().saturating_sub(3)).max(256))
}

impl Pool {
    pub(super) fn new(guarded: Guarded) -> Self {
        let largest = usize::try_from(guarded.device.limits().max_buffer_size).unwrap_or(usize::MAX / 2) / 16 * 16;
        Self { guarded, largest, state: Mutex::default() }
    }

    pub(super) fn take(self: &Arc<Self>, bytes: usize) -> Result<Pooled> {
        if bytes > self.largest {
            return Err(Error::OutOfMemory(bytes));
        }
        let (size, mut state) = (size_class(bytes).min(self.largest), lock(&self.state));
        let buffer = match state.idle.get_mut(&size).and_then(Vec::pop) {
            Some(buffer) => {
                state.idle_bytes -= size;
                buffer
            }
            None => {
                use wgpu::BufferUsages as Usage;
                self.guarded.buffer(size, Usage::STORAGE | Usage::COPY_SRC | Usage::COPY_DST)?
            }
        };
        state.used_bytes += size;
        state.most_used_bytes = state.most_used_bytes.max(state.used_bytes);
        Ok(Pooled { buffer, pool: self.clone() })
    }

    /// Whether sizes that are no longer asked for have piled up.
    pub(super) fn is_bloated(&self) -> bool {
        let state = lock(&self.state);
        state.idle_bytes > 2 * state.most_used_bytes + SLACK
    }

    pub(super) fn clear(&self) {
        let mut state = lock(&self.state);
        (state.idle, state.idle_bytes) = Default::default();
    }
}

impl Drop for Pooled {
    fn drop(&mut self) {
        let (size, mut state) = (self.buffer.size() as usize, lock(&self.pool.state));
        state.used_bytes -= size;
        state.idle_bytes += size;
        state.idle.entry(size).or_default().push(self.buffer.clone());
    }
}
