//! Noticing that a traced function has had another thread read a `Var` for it.
//!
//! That thread has no tracer, so what it computes would be taken for a constant. While any trace is under way, a thread
//! that touches a `Var` therefore stamps the value, and all that it makes from then on.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use super::tracer::{Shared, current, is_tracing};
use crate::Tensor;
use crate::context::THREAD;

static UNDER_WAY: AtomicUsize = AtomicUsize::new(0);
static LATEST: AtomicU64 = AtomicU64::new(0);

/// A trace that is under way, with its number.
pub(super) struct Watch(u64);

impl Watch {
    pub(super) fn begin() -> Self {
        UNDER_WAY.fetch_add(1, Relaxed);
        Self(LATEST.fetch_add(1, Relaxed) + 1)
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        UNDER_WAY.fetch_sub(1, Relaxed);
    }
}

/// To be called by a thread that takes `values` from `Var`s for good, and not for a trace of its own.
#[inline]
pub fn note_untraced_access(values: &[Tensor]) {
    if UNDER_WAY.load(Relaxed) > 0 {
        let latest = LATEST.load(Relaxed);
        THREAD.with(|thread| thread.stamp.set(latest));
        values.iter().for_each(|value| value.value.stamp.store(latest, Relaxed));
    }
}

/// Notes that whatever is being traced depends on the elements of `tensors`.
#[inline]
pub(crate) fn note_constants(tensors: &[&Tensor]) {
    if is_tracing()
        && let Some(tracer) = current()
    {
        tensors.iter().for_each(|tensor| tracer.shared.note_constant(tensor));
    }
}

impl Shared {
    pub(super) fn note_constant(&self, tensor: &Tensor) {
        if self.watch.as_ref().is_some_and(|watch| tensor.value.stamp.load(Relaxed) >= watch.0) {
            self.uses_other_threads.set(true);
        }
    }
}
