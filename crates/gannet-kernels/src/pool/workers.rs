//! The worker threads, and how callers hand them jobs.
//!
//! A caller posts its job in a slot of its own and tells all workers with one write. It then works too, and waits for
//! tasks, never for workers, so a sleeping one delays nobody. Workers divide themselves evenly among the jobs that are
//! running, and one stands back for each caller after the first.

use std::panic::resume_unwind;
use std::sync::atomic::AtomicPtr;
use std::sync::{Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use super::prefetching::Prefetcher;
use super::queues::{self, Job, Posting, Queues};
use super::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use super::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, fence};
use super::sync::{Padded, defaults, spin_loop, thread};
use super::{borrowed, share};
use crate::settings::{self, MAX_THREADS};

/// Spins before a waiting thread starts to offer its core to other processes.
const SPINS_BEFORE_YIELD: u32 = 400;
/// Spins for which a caller leaves the workers to finish, before it reads all their queues.
const SPINS_BEFORE_SEARCH: u32 = if cfg!(all(test, gannet_loom)) { 0 } else { 64 };
/// How long an idle worker stays awake: longer than the serial gaps inside a training step.
const AWAKE: Duration = Duration::from_micros(500);
/// Each thread wakes this many others.
const FAN_OUT: usize = if cfg!(all(test, gannet_loom)) { 1 } else { 4 };
/// Callers beyond this many at one time run their tasks themselves.
const SLOTS: usize = u64::BITS as usize;

#[derive(Default)]
pub(super) struct Worker {
    pub thread: OnceLock<thread::Thread>,
    pub is_asleep: AtomicBool,
}

pub(super) struct Pool {
    /// A bit for each slot that a caller holds.
    held: Padded<AtomicU64>,
    /// Counts the changes that workers should look at.
    pub changes: Padded<AtomicUsize>,
    slots: Box<[OnceLock<Queues>]>,
    /// By number. Number 0 is the caller's.
    pub workers: Box<[Padded<Worker>]>,
}

/// Null until it is needed. A pool is never freed.
static POOL: AtomicPtr<Pool> = AtomicPtr::new(std::ptr::null_mut());

#[inline]
pub(super) fn pool() -> &'static Pool {
    // SAFETY: it is null or a leaked pool.
    unsafe { POOL.load(Acquire).as_ref() }.unwrap_or_else(new_pool)
}

#[cold]
fn new_pool() -> &'static Pool {
    static CREATING: Mutex<()> = Mutex::new(());
    let _alone = CREATING.lock().unwrap_or_else(PoisonError::into_inner);
    if POOL.load(Acquire).is_null() {
        POOL.store(Box::into_raw(Box::new(Pool::new(MAX_THREADS))), Release);
    }
    pool()
}

/// Has later jobs start new workers. The child of a `fork` has none of the old ones.
pub fn forget_workers() {
    POOL.store(std::ptr::null_mut(), Release);
}

/// How many callers have a job running.
pub(super) fn callers() -> usize {
    pool().held.load(Relaxed).count_ones() as usize
}

/// Runs `tasks` tasks on up to `threads` threads.
pub(super) fn run(tasks: usize, threads: usize, task: &(dyn Fn(usize) + Sync)) {
    let (pool, limit) = (pool(), settings::threads());
    let needed = if callers() == 0 { threads.min(tasks) } else { limit };
    if pool.workers[needed - 1].thread.get().is_none() && !borrowed::is_in_use() {
        start_workers(pool, needed);
    }
    pool.run(tasks, threads, limit, task);
}

#[cold]
fn start_workers(pool: &'static Pool, threads: usize) {
    static STARTING: Mutex<()> = Mutex::new(());
    let _alone = STARTING.lock().unwrap_or_else(PoisonError::into_inner);
    for number in (1..threads).filter(|&number| pool.workers[number].thread.get().is_none()) {
        // Where threads cannot be made, the ones that exist do the work.
        let Ok(handle) = thread::Builder::new().name(format!("gannet-{number}")).spawn(move || pool.serve(number))
        else {
            return;
        };
        pool.workers[number].thread.get_or_init(|| handle.thread().clone());
    }
}

impl Pool {
    pub(super) fn new(threads: usize) -> Self {
        Self { held: Padded::default(), changes: Padded::default(), slots: defaults(SLOTS), workers: defaults(threads) }
    }

    pub(super) fn queues(&self, slot: usize) -> &Queues {
        self.slots[slot].get_or_init(|| Queues::new(self.workers.len()))
    }

    /// `limit` is the number of threads for all jobs together.
    pub(super) fn run(&self, tasks: usize, threads: usize, limit: usize, task: &(dyn Fn(usize) + Sync)) {
        let most = threads * queues::LONGEST;
        if tasks > most {
            return self.run(most, threads, limit, &|bundle| share(tasks, most, bundle).for_each(task));
        }
        let take_lowest_free = |held: u64| held.checked_add(1).map(|next| held | next);
        let Ok(others) = self.held.fetch_update(Acquire, Relaxed, take_lowest_free) else {
            return (0..tasks).for_each(task);
        };
        let slot = others.trailing_ones() as usize;
        let queues = self.queues(slot);
        let job = Job { task, isa: settings::isa(), panic: Mutex::new(None) };
        // SAFETY: the slot is this thread's until the job has finished, and the job outlives that.
        let posting = unsafe { queues.post(&job, tasks, threads.min(tasks), limit) };
        self.changes.fetch_add(1, Release);
        self.wake_after(0, last_worker(posting, others.count_ones() as usize + 1));

        help(queues, posting, 0, &|| true);
        let mut spins = 0;
        while !queues.is_finished() {
            if spins == SPINS_BEFORE_SEARCH {
                (1..posting.queues).for_each(|queue| _ = queues.drain(posting, queue, false, &|| true));
            }
            pause(&mut spins);
        }
        if self.held.fetch_and(!(1 << slot), Release) != 1 << slot {
            self.changes.fetch_add(1, Release);
        }
        if let Some(panic) = job.panic.into_inner().unwrap_or_else(PoisonError::into_inner) {
            resume_unwind(panic);
        }
    }

    /// Wakes the workers below thread `own` in a tree, as far as number `last`.
    fn wake_after(&self, own: usize, last: usize) {
        // With the fence in `sleep`: either that thread sees the change, or this one sees it asleep.
        fence(SeqCst);
        for worker in self.workers[..=last].iter().skip(own * FAN_OUT + 1).take(FAN_OUT) {
            if worker.is_asleep.load(Relaxed)
                && !borrowed::is_in_use()
                && let Some(thread) = worker.thread.get()
                && worker.is_asleep.swap(false, Relaxed)
            {
                thread.unpark();
            }
        }
    }

    /// Returns once there has been a change after `seen` and this worker is wanted, or sooner.
    pub(super) fn sleep(&self, own: usize, seen: usize) {
        self.workers[own].is_asleep.store(true, Relaxed);
        fence(SeqCst);
        if self.changes.load(Relaxed) == seen {
            thread::park();
        }
        self.workers[own].is_asleep.store(false, Relaxed);
    }

    /// Works on this worker's job until the next change after `seen`, and says whether it has one.
    pub(super) fn visit(&self, own: usize, seen: usize) -> bool {
        let held = self.held.load(Relaxed);
        let Some((slot, queue)) = assignment(own, held) else { return false };
        let Some(queues) = self.slots[slot].get() else { return false };
        let Some(posting) = queues.latest() else { return false };
        let last = last_worker(posting, held.count_ones() as usize);
        self.wake_after(own, last);
        let is_wanted = own <= last && queue < posting.queues;
        if is_wanted {
            help(queues, posting, queue, &|| self.changes.load(Relaxed) == seen);
        }
        is_wanted
    }

    fn serve(&self, own: usize) {
        self.serve_until(own, || false, |seen| self.sleep(own, seen));
    }

    /// Works as number `own`. After a while without work it calls `rest`, with the last change that it has seen.
    pub(super) fn serve_until(&self, own: usize, is_done: impl Fn() -> bool, rest: impl Fn(usize)) {
        let (mut seen, mut spins, mut yielding_since) = (0, 0, None);
        let mut prefetcher = Prefetcher::default();
        while !is_done() {
            let changes = self.changes.load(Acquire);
            if changes != std::mem::replace(&mut seen, changes) && self.visit(own, seen) {
                (spins, yielding_since) = (0, None);
            } else if spins == SPINS_BEFORE_YIELD && yielding_since.get_or_insert_with(Instant::now).elapsed() > AWAKE {
                rest(seen);
                (spins, yielding_since) = (0, None);
            } else if !prefetcher.advance(own) {
                pause(&mut spins);
            }
        }
    }
}

/// The slot whose job a worker serves while these are `held`, and its queue there.
fn assignment(worker: usize, held: u64) -> Option<(usize, usize)> {
    let jobs = held.count_ones() as usize;
    let later = (0..(worker - 1).checked_rem(jobs)?).fold(held, |slots, _| slots & (slots - 1));
    Some((later.trailing_zeros() as usize, 1 + (worker - 1) / jobs))
}

/// The last worker that may be needed while `jobs` jobs are running.
fn last_worker(posting: Posting, jobs: usize) -> usize {
    if jobs == 1 { posting.queues - 1 } else { posting.threads.saturating_sub(jobs) }
}

/// Drains a thread's own queue, and those 1, 2, 4 and so on after it. Only if they had tasks left does it read them all.
fn help(queues: &Queues, posting: Posting, own: usize, go_on: &dyn Fn() -> bool) {
    queues.drain(posting, own, true, go_on);
    let steal = |distance: usize| queues.drain(posting, (own + distance) % posting.queues, false, go_on);
    let mut has_stolen = false;
    for power in 0..posting.queues.next_power_of_two().ilog2() {
        has_stolen |= steal(1 << power);
    }
    if has_stolen {
        (3..posting.queues).for_each(|distance| _ = steal(distance));
    }
}

fn pause(spins: &mut u32) {
    if *spins < SPINS_BEFORE_YIELD {
        *spins += 1;
        spin_loop();
    } else {
        thread::yield_now();
    }
}

#[cfg(all(test, not(gannet_loom)))]
mod tests {
    use super::*;

    #[test]
    fn idle_workers_go_to_sleep() {
        // Other tests keep the pool busy for a while.
        let started = Instant::now();
        settings::with_threads(4, || run(4, 4, &|_| {}));
        for worker in &pool().workers[1..4] {
            while !worker.is_asleep.load(SeqCst) {
                assert!(started.elapsed() < Duration::from_secs(600), "a worker is still awake");
                thread::sleep(AWAKE);
            }
        }
    }

    #[test]
    fn workers_divide_evenly_among_the_jobs() {
        let held = 0b10_0101;
        for slot in [0, 2, 5] {
            let own = (1..=12).filter_map(|worker| assignment(worker, held)).filter(|place| place.0 == slot);
            assert_eq!(own.map(|place| place.1).collect::<Vec<_>>(), [1, 2, 3, 4]);
        }
        assert_eq!(assignment(1, 0), None);
    }

    #[test]
    fn a_second_caller_gets_workers_while_the_first_is_busy() {
        let pool: &Pool = Box::leak(Box::new(Pool::new(6)));
        for number in 1..6 {
            pool.workers[number].thread.get_or_init(|| thread::spawn(move || pool.serve(number)).thread().clone());
        }
        let has_begun = AtomicBool::new(false);
        let arrived = AtomicUsize::new(0);
        let started = Instant::now();
        let wait_for = |is_so: &dyn Fn() -> bool| {
            while !is_so() {
                assert!(started.elapsed() < Duration::from_secs(600), "no worker has come");
                thread::yield_now();
            }
        };
        thread::scope(|scope| {
            scope.spawn(|| {
                pool.run(1, 1, 6, &|_| {
                    has_begun.store(true, SeqCst);
                    wait_for(&|| arrived.load(SeqCst) == 3);
                })
            });
            wait_for(&|| has_begun.load(SeqCst));
            // These tasks end only once three threads are inside them.
            pool.run(3, 3, 6, &|_| {
                arrived.fetch_add(1, SeqCst);
                wait_for(&|| arrived.load(SeqCst) == 3);
            });
        });
    }
}
