//! Switches that code branches on.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::{current, is_intercepted, new_id};

/// A shared switch, such as whether a `Var` is trainable or a layer is training. A trace that reads one holds only
/// while it has that value, and one that sets it does so on every call.
#[derive(Debug, Clone)]
pub struct Flag(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    id: u64,
    value: AtomicBool,
}

impl Flag {
    /// A new switch.
    pub fn new(value: bool) -> Self {
        Self(Arc::new(Shared { id: new_id(), value: value.into() }))
    }

    /// Its value at this point of the program.
    #[inline]
    pub fn get(&self) -> bool {
        if is_intercepted() { current().flag(self) } else { self.stored() }
    }

    /// Sets it from this point of the program on.
    pub fn set(&self, value: bool) {
        if is_intercepted() { current().set_flag(self, value) } else { self.store(value) }
    }

    /// What it really holds, even while a function is being traced.
    #[inline]
    pub fn stored(&self) -> bool {
        self.0.value.load(Ordering::Relaxed)
    }

    pub(crate) fn store(&self, value: bool) {
        self.0.value.store(value, Ordering::Relaxed);
    }

    pub(crate) fn id(&self) -> u64 {
        self.0.id
    }
}
