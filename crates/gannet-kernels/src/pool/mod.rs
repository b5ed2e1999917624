//! The thread pool, and ways to split work for it.
//!
//! How work is split may depend on the thread count only where that cannot change a result. Whatever is summed
//! across tasks is cut by its shape alone and combined in a fixed order.

mod borrowed;
mod prefetching;
mod queues;
mod record;
mod sync;
mod workers;

use std::ops::Range;
use std::sync::{Mutex, PoisonError};

pub use borrowed::{serve_until, with_borrowed_threads};
pub use prefetching::{expect_to_read, fetch};
pub use record::{Recorded, record};
pub use workers::forget_workers;

use crate::{Error, Result, settings};

/// Work, in units of about one streamed element (a tenth of a nanosecond), below which a hand-off does not pay.
const MIN_PARALLEL_COST: usize = 24 << 10;

/// Ranges per thread: enough for a thread that is ahead to relieve one that was interrupted.
const RANGES_PER_THREAD: usize = 4;

/// How many threads to cut work for: this caller's share, while others have jobs running.
#[inline(never)]
pub fn threads() -> usize {
    match settings::threads() {
        1 => 1,
        // With one, the work would never reach the pool, and the others would not learn of this caller.
        all => (all / (workers::callers() + 1)).max(2),
    }
}

/// How many tasks repay their hand-off, for work that is `grains` times the least that repays one to a second thread.
/// The more threads it has to reach, the longer a hand-off takes.
#[inline]
pub fn repaid(grains: usize, threads: usize) -> usize {
    grains / (threads.min(grains).max(4).ilog2() as usize / 2)
}

/// Calls `task` once for each index below `tasks`, on the pool's threads and the caller's.
///
/// Each thread starts on its own contiguous share, so kernels that split alike find their data in the same cache.
/// A call from inside a task runs inline.
#[inline]
pub fn run(tasks: usize, task: impl Fn(usize) + Sync) {
    run_erased(tasks, &task);
}

// Here and below a task is taken by pointer, so that it is compiled once and the pool's code is not copied for it.
#[inline(never)]
fn run_erased(tasks: usize, task: &(dyn Fn(usize) + Sync)) {
    match tasks {
        0 => {}
        1 => task(0),
        _ => match threads() {
            1 => (0..tasks).for_each(task),
            _ if record::is_active() => record::run(tasks, task),
            threads => workers::run(tasks, threads, task),
        },
    }
}

/// [`run`] for tasks that can fail. It returns the error of the lowest index.
#[inline]
pub fn try_run(tasks: usize, task: impl Fn(usize) -> Result + Sync) -> Result {
    try_run_erased(tasks, &task)
}

#[inline(never)]
fn try_run_erased(tasks: usize, task: &(dyn Fn(usize) -> Result + Sync)) -> Result {
    if tasks == 1 {
        return task(0);
    }
    let first: Mutex<Option<(usize, Error)>> = Mutex::new(None);
    run(tasks, |index| {
        if let Err(error) = task(index) {
            let mut first = first.lock().unwrap_or_else(PoisonError::into_inner);
            if first.is_none_or(|(earliest, _)| index < earliest) {
                *first = Some((index, error));
            }
        }
    });
    first.into_inner().unwrap_or_else(PoisonError::into_inner).map_or(Ok(()), |(_, error)| Err(error))
}

/// How many tasks are worth making of `items` independent items of `cost` units each.
#[inline]
pub fn task_count(items: usize, cost: usize) -> usize {
    let worthwhile = items.saturating_mul(cost) / (MIN_PARALLEL_COST / 2);
    let threads = if worthwhile < 2 { 1 } else { threads() };
    if threads == 1 {
        return items.min(1);
    }
    let tasks = repaid(worthwhile, threads).min(items).min(threads * RANGES_PER_THREAD);
    if tasks > threads { tasks - tasks % threads } else { tasks }
}

/// The `index`-th of `parts` nearly equal pieces of `0..len`.
#[inline]
pub fn share(len: usize, parts: usize, index: usize) -> Range<usize> {
    let start = |index: usize| len / parts * index + index.min(len % parts);
    if parts == 1 { 0..len } else { start(index)..start(index + 1) }
}

/// Covers `0..items` with ranges, in parallel if items of `cost` units each make that worthwhile.
/// The ranges depend on the thread count, so each item's result must not depend on them.
#[inline]
pub fn for_ranges(items: usize, cost: usize, task: impl Fn(Range<usize>) + Sync) {
    for_ranges_erased(items, cost, &task);
}

#[inline(never)]
fn for_ranges_erased(items: usize, cost: usize, task: &(dyn Fn(Range<usize>) + Sync)) {
    let tasks = task_count(items, cost);
    run(tasks, |index| task(share(items, tasks, index)));
}

/// [`for_ranges`] for tasks that can fail.
#[inline]
pub fn try_for_ranges(items: usize, cost: usize, task: impl Fn(Range<usize>) -> Result + Sync) -> Result {
    try_for_ranges_erased(items, cost, &task)
}

#[inline(never)]
fn try_for_ranges_erased(items: usize, cost: usize, task: &(dyn Fn(Range<usize>) -> Result + Sync)) -> Result {
    let tasks = task_count(items, cost);
    try_run(tasks, |index| task(share(items, tasks, index)))
}

/// A pointer that tasks share, each touching its own elements.
pub(crate) struct Shared<T>(*mut T);

// SAFETY: only the address crosses threads; whoever dereferences it states why the accesses do not race.
unsafe impl<T> Send for Shared<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Shared<T> {}

impl<T> Copy for Shared<T> {}
impl<T> Clone for Shared<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Shared<T> {
    /// Shares `pointer`; it may be written through only if it came from a mutable borrow.
    #[inline]
    pub(crate) fn new(pointer: *const T) -> Self {
        Self(pointer.cast_mut())
    }

    #[inline]
    pub(crate) fn get(self) -> *mut T {
        self.0
    }

    /// # Safety
    /// The range lies inside a mutable borrow that outlives `'a`, and nothing else touches it meanwhile.
    #[inline]
    pub(crate) unsafe fn slice<'a>(self, start: usize, len: usize) -> &'a mut [T] {
        // SAFETY: the caller's promise.
        unsafe { std::slice::from_raw_parts_mut(self.0.add(start), len) }
    }
}

/// Splits `out` into rows of `width` and hands each task its range of rows and their elements.
pub(crate) fn for_rows<T: Send>(
    out: &mut [T],
    width: usize,
    row_cost: usize,
    task: impl Fn(Range<usize>, &mut [T]) -> Result + Sync,
) -> Result {
    let rows = out.len().checked_div(width).unwrap_or(0);
    let base = Shared::new(out.as_mut_ptr());
    try_for_ranges(rows, row_cost, |rows| {
        // SAFETY: the ranges are disjoint and lie inside `out`, which is borrowed for the whole call.
        task(rows.clone(), unsafe { base.slice(rows.start * width, rows.len() * width) })
    })
}

#[cfg(all(test, gannet_loom))]
mod loom_tests;
#[cfg(test)]
mod tests;
