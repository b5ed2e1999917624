//! Timing each task of work that is cut for more threads than there are, as evidence of how it would scale.

use std::cell::RefCell;
use std::time::{Duration, Instant};

use crate::settings::with_threads;

/// One hand-off to the pool.
pub struct Recorded {
    /// When its first task began.
    pub start: Instant,
    /// The time of each task.
    pub tasks: Vec<Duration>,
}

thread_local!(static JOBS: RefCell<Option<Vec<Recorded>>> = const { RefCell::new(None) });

/// Runs `f` with its work cut for `threads` threads, but all on this one.
pub fn record<R>(threads: usize, f: impl FnOnce() -> R) -> (R, Vec<Recorded>) {
    let outer = JOBS.replace(Some(Vec::new()));
    let result = with_threads(threads, f);
    (result, JOBS.replace(outer).unwrap_or_default())
}

pub(super) fn is_active() -> bool {
    JOBS.try_with(|jobs| jobs.borrow().is_some()).unwrap_or(false)
}

#[cold]
pub(super) fn run(tasks: usize, task: &(dyn Fn(usize) + Sync)) {
    let timed = |index| {
        let start = Instant::now();
        with_threads(1, || task(index));
        start.elapsed()
    };
    let job = Recorded { start: Instant::now(), tasks: (0..tasks).map(timed).collect() };
    JOBS.with_borrow_mut(|jobs| jobs.get_or_insert_default().push(job));
}
