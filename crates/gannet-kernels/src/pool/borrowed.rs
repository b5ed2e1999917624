//! Threads of another library's pool as workers, so that two sets of spinning threads do not compete for the cores.

use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::workers::pool;
use crate::settings::{MAX_THREADS, with_local};

/// How long an idle borrowed thread sleeps between looks for a job. Nobody can wake it.
const NAP: Duration = Duration::from_micros(50);

thread_local! {
    static IS_IN_USE: Cell<bool> = const { Cell::new(false) };
}

/// Whether this thread is borrowed, or leaves its jobs to such threads.
pub(super) fn is_in_use() -> bool {
    IS_IN_USE.get()
}

/// Runs `f`, whose jobs start and wake none of the pool's own workers. Threads in [`serve_until`] take their place.
pub fn with_borrowed_threads<R>(f: impl FnOnce() -> R) -> R {
    with_local(&IS_IN_USE, true, f)
}

/// Makes this thread the worker `number`, from 1 on, until `is_done`.
pub fn serve_until(number: usize, is_done: &dyn Fn() -> bool) {
    let pool = pool();
    let rest = |seen| {
        while !is_done() && pool.changes.load(Relaxed) == seen {
            std::thread::sleep(NAP);
        }
    };
    if (1..MAX_THREADS).contains(&number) {
        with_borrowed_threads(|| pool.serve_until(number, is_done, rest));
    }
}

#[cfg(all(test, not(gannet_loom)))]
mod tests {
    use std::sync::atomic::AtomicBool;
    use std::thread;
    use std::time::Instant;

    use super::*;

    #[test]
    fn a_borrowed_thread_takes_tasks_and_is_given_back() {
        let has_helped = AtomicBool::new(false);
        let is_done = AtomicBool::new(false);
        let started = Instant::now();
        thread::scope(|scope| {
            let helper = scope.spawn(|| serve_until(1, &|| is_done.load(Relaxed))).thread().id();
            let task = |_| {
                has_helped.fetch_or(thread::current().id() == helper, Relaxed);
                thread::sleep(NAP);
            };
            // Other tests keep the pool's own workers awake, and those may take the tasks first.
            while !has_helped.load(Relaxed) && started.elapsed() < Duration::from_secs(600) {
                with_borrowed_threads(|| crate::settings::with_threads(2, || crate::pool::run(16, task)));
            }
            is_done.store(true, Relaxed);
        });
        assert!(has_helped.load(Relaxed));
    }
}
