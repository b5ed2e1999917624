//! Keeping a forked child, such as a `DataLoader`'s worker, from inheriting a lock that another thread holds.
//!
//! Python forks with the GIL. Whatever gannet does without the GIL holds one of two gates, and a fork waits for both.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{PoisonError, RwLock, RwLockReadGuard};

static WORKING: RwLock<()> = RwLock::new(());
/// Apart from the other, so that freeing a tensor never waits for a long call behind a fork.
static FREEING: RwLock<()> = RwLock::new(());
static IS_CHILD: AtomicBool = AtomicBool::new(false);

/// While it lives, the process does not fork. Its thread must not ask for the GIL.
pub type Postponement = RwLockReadGuard<'static, ()>;

pub fn postponed_while_working() -> Postponement {
    WORKING.read().unwrap_or_else(PoisonError::into_inner)
}

pub fn postponed_while_freeing() -> Postponement {
    FREEING.read().unwrap_or_else(PoisonError::into_inner)
}

/// Whether this process was forked after gannet was loaded.
pub fn is_child() -> bool {
    IS_CHILD.load(Ordering::Relaxed)
}

#[cfg(unix)]
pub fn register_handlers() {
    use std::cell::Cell;
    use std::sync::{Once, RwLockWriteGuard};

    thread_local! {
        static CLOSED: Cell<Option<[RwLockWriteGuard<'static, ()>; 2]>> = const { Cell::new(None) };
    }

    extern "C" fn before() {
        CLOSED.set(Some([&WORKING, &FREEING].map(|gate| gate.write().unwrap_or_else(PoisonError::into_inner))));
    }

    extern "C" fn in_parent() {
        CLOSED.set(None);
    }

    extern "C" fn in_child() {
        IS_CHILD.store(true, Ordering::Relaxed);
        gannet_core::ir::kernels::pool::forget_workers();
        CLOSED.set(None);
    }

    static ONCE: Once = Once::new();
    // SAFETY: the handlers take no arguments, and Python never unloads an extension.
    ONCE.call_once(|| _ = unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) });
}

#[cfg(not(unix))]
pub fn register_handlers() {}
