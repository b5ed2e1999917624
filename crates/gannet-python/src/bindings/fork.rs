//! Keeping a forked child, such as a `DataLoader`'s worker, from inheriting a lock that another thread holds.
//!
//! Python forks with the GIL. Whatever gannet does without the GIL holds one of two locks, and a fork waits for both.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{PoisonError, RwLock, RwLockReadGuard};

static WORKING: RwLock<()> = RwLock::new(());
/// Apart from the other, so that freeing a tensor never waits for a long call behind a fork.
static FREEING: RwLock<()> = RwLock::new(());
static IS_CHILD: AtomicBool = AtomicBool::new(false);

/// While it lives, the process does not fork. Its thread must not ask for the GIL.
pub type ForkGuard = RwLockReadGuard<'static, ()>;

pub fn block_forks_while_working() -> ForkGuard {
    WORKING.read().unwrap_or_else(PoisonError::into_inner)
}

pub fn block_forks_while_freeing() -> ForkGuard {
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
        static HELD_ACROSS_FORK: Cell<Option<[RwLockWriteGuard<'static, ()>; 2]>> = const { Cell::new(None) };
    }

    extern "C" fn before() {
        HELD_ACROSS_FORK
            .set(Some([&WORKING, &FREEING].map(|lock| lock.write().unwrap_or_else(PoisonError::into_inner))));
    }

    extern "C" fn in_parent() {
        HELD_ACROSS_FORK.set(None);
    }

    extern "C" fn in_child() {
        IS_CHILD.store(true, Ordering::Relaxed);
        gannet_core::ir::kernels::pool::forget_workers();
        HELD_ACROSS_FORK.set(None);
    }

    static ONCE: Once = Once::new();
    // SAFETY: the handlers take no arguments, and Python never unloads an extension.
    ONCE.call_once(|| _ = unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) });
}

#[cfg(not(unix))]
pub fn register_handlers() {}
