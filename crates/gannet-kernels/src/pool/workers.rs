//! The worker threads and the hand-off of one job at a time.
//!
//! A job's tasks are dealt into one queue per thread. A thread takes from the front of its own queue and then from
//! the backs of the others. The caller waits for tasks, never for workers, so a sleeping worker delays nobody.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
use std::sync::{Mutex, PoisonError, TryLockError};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use super::share;
use crate::settings::{self, Isa, MAX_THREADS};

/// Spins before a waiting thread starts to offer its core to other processes.
const SPINS_BEFORE_YIELD: u32 = 400;

/// How long an idle worker stays awake: longer than the serial gaps inside a training step.
const AWAKE: Duration = Duration::from_micros(500);

struct Job<'a> {
    task: &'a (dyn Fn(usize) + Sync),
    isa: Isa,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

/// One thread's state, on cache lines of its own.
#[repr(align(128))]
struct Seat {
    /// The unclaimed tasks: the first in the low half, one past the last in the high half.
    queue: AtomicU64,
    asleep: AtomicBool,
}

#[repr(align(128))]
struct Board {
    job: AtomicPtr<Job<'static>>,
    seats_in_use: AtomicUsize,
    unfinished: AtomicUsize,
}

static SEATS: [Seat; MAX_THREADS] =
    [const { Seat { queue: AtomicU64::new(0), asleep: AtomicBool::new(false) } }; MAX_THREADS];
static BOARD: Board = Board {
    job: AtomicPtr::new(std::ptr::null_mut()),
    seats_in_use: AtomicUsize::new(0),
    unfinished: AtomicUsize::new(0),
};
/// The workers of seats 1, 2, and so on. Holding the lock is the right to post a job.
static WORKERS: Mutex<Vec<Thread>> = Mutex::new(Vec::new());

impl Seat {
    fn has_tasks(&self) -> bool {
        let queue = self.queue.load(SeqCst);
        (queue as u32) < (queue >> 32) as u32
    }

    fn claim(&self, from_front: bool) -> Option<usize> {
        let take = |queue: u64| {
            ((queue as u32) < (queue >> 32) as u32).then(|| if from_front { queue + 1 } else { queue - (1 << 32) })
        };
        let queue = self.queue.fetch_update(AcqRel, Acquire, take).ok()?;
        Some(if from_front { queue as u32 } else { (queue >> 32) as u32 - 1 } as usize)
    }
}

pub(super) fn run(tasks: usize, task: &(dyn Fn(usize) + Sync)) {
    let inline = || (0..tasks).for_each(task);
    let wanted = settings::threads().min(tasks);
    if wanted == 1 || u32::try_from(tasks).is_err() {
        return inline();
    }
    let mut workers = match WORKERS.try_lock() {
        Ok(workers) => workers,
        Err(TryLockError::Poisoned(poisoned)) => poisoned.into_inner(),
        Err(TryLockError::WouldBlock) => return inline(),
    };
    while workers.len() + 1 < wanted {
        let seat = workers.len() + 1;
        // Where threads cannot be made, the ones that exist do the work.
        let Ok(handle) = thread::Builder::new().name(format!("gannet-{seat}")).spawn(move || serve(seat)) else {
            break;
        };
        workers.push(handle.thread().clone());
    }
    let seats = wanted.min(workers.len() + 1);
    let job = Job { task, isa: settings::isa(), panic: Mutex::new(None) };
    BOARD.job.store((&raw const job).cast_mut().cast(), Relaxed);
    BOARD.seats_in_use.store(seats, Relaxed);
    BOARD.unfinished.store(tasks, Relaxed);
    for seat in (0..seats).rev() {
        let range = share(tasks, seats, seat);
        // Sequential consistency pairs with `serve`: either it sees these tasks or this thread sees it asleep.
        SEATS[seat].queue.store(range.start as u64 | (range.end as u64) << 32, SeqCst);
        if SEATS[seat].asleep.load(SeqCst) {
            workers[seat - 1].unpark();
        }
    }
    work(0);
    let mut spins = 0;
    while BOARD.unfinished.load(Acquire) != 0 {
        pause(&mut spins);
    }
    drop(workers);
    if let Some(panic) = job.panic.into_inner().unwrap_or_else(PoisonError::into_inner) {
        resume_unwind(panic);
    }
}

/// Runs tasks until none is left to claim.
fn work(own: usize) {
    let mut finished = 0;
    let mut drain = |seat: usize| {
        while let Some(index) = SEATS[seat].claim(seat == own) {
            // SAFETY: the job was posted before the claimed task was, and its caller keeps it alive until that task
            // is counted as finished below.
            let job = unsafe { &*BOARD.job.load(Relaxed) };
            let task = || settings::with_isa(job.isa, || settings::with_threads(1, || (job.task)(index)));
            if let Err(panic) = catch_unwind(AssertUnwindSafe(task)) {
                job.panic.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert(panic);
            }
            finished += 1;
        }
    };
    drain(own);
    let seats = BOARD.seats_in_use.load(Relaxed);
    (own + 1..seats).chain(0..own.min(seats)).for_each(drain);
    if finished > 0 {
        BOARD.unfinished.fetch_sub(finished, Release);
    }
}

fn serve(own: usize) {
    let seat = &SEATS[own];
    loop {
        let (mut spins, mut yielding_since) = (0, None);
        while !seat.has_tasks() {
            pause(&mut spins);
            if spins == SPINS_BEFORE_YIELD && yielding_since.get_or_insert_with(Instant::now).elapsed() > AWAKE {
                seat.asleep.store(true, SeqCst);
                if !seat.has_tasks() {
                    thread::park();
                }
                seat.asleep.store(false, SeqCst);
                (spins, yielding_since) = (0, None);
            }
        }
        work(own);
    }
}

fn pause(spins: &mut u32) {
    if *spins < SPINS_BEFORE_YIELD {
        *spins += 1;
        std::hint::spin_loop();
    } else {
        thread::yield_now();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn idle_workers_go_to_sleep() {
        // Other tests keep the pool busy for a while, and a call that meets one of theirs runs inline.
        let started = Instant::now();
        while WORKERS.lock().unwrap().len() < 3 {
            settings::with_threads(4, || run(4, &|_| {}));
        }
        for seat in &SEATS[1..4] {
            while !seat.asleep.load(SeqCst) {
                assert!(started.elapsed() < Duration::from_secs(600), "a worker is still awake");
                thread::sleep(AWAKE);
            }
        }
    }
}
