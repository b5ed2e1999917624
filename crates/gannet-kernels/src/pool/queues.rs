//! The tasks of one caller's job, dealt into one queue per thread.
//!
//! Posting writes no queue. Each bears the number of the last job that used it, and one with an older number stands for
//! its whole share of the tasks. A thread takes from the front of its own queue, and from the backs of the others.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, PoisonError};

use super::share;
use super::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use super::sync::atomic::{AtomicPtr, AtomicU64, AtomicUsize};
use super::sync::{Padded, defaults};
use crate::settings::{self, Isa};

/// The most tasks in a queue.
pub(super) const LONGEST: usize = u8::MAX as usize;
/// So many queues count their finished tasks together, so that not all threads meet at one counter.
const GROUP: usize = if cfg!(all(test, gannet_loom)) { 2 } else { 8 };

pub(super) struct Job<'a> {
    pub task: &'a (dyn Fn(usize) + Sync),
    pub isa: Isa,
    pub panic: Mutex<Option<Box<dyn Any + Send>>>,
}

/// A job's number above two bytes. At a million jobs a second, the numbers last for nine years.
fn packed(number: u64, [low, high]: [usize; 2]) -> u64 {
    number << 16 | (high as u64) << 8 | low as u64
}

fn unpacked(word: u64) -> (u64, [usize; 2]) {
    (word >> 16, [word as u8 as usize, (word >> 8) as u8 as usize])
}

/// What a thread has seen of a job, which may have ended since.
#[derive(Clone, Copy)]
pub(super) struct Posting {
    number: u64,
    tasks: usize,
    pub queues: usize,
    /// How many threads its caller lets all jobs have together.
    pub threads: usize,
}

#[derive(Default)]
struct Header {
    /// The job's number, its last queue and its last thread.
    posting: AtomicU64,
    tasks: AtomicUsize,
    job: AtomicPtr<Job<'static>>,
}

pub(super) struct Queues {
    header: Padded<Header>,
    unfinished: Padded<AtomicUsize>,
    finished_in_group: Box<[Padded<AtomicUsize>]>,
    /// A job's number, and the range of the queue's share that is unclaimed.
    unclaimed: Box<[Padded<AtomicU64>]>,
}

impl Queues {
    pub(super) fn new(most: usize) -> Self {
        Self {
            header: Padded::default(),
            unfinished: Padded::default(),
            finished_in_group: defaults(most.div_ceil(GROUP)),
            unclaimed: defaults(most),
        }
    }

    /// Each queue gets from 1 to [`LONGEST`] tasks.
    ///
    /// # Safety
    /// The last job has finished, no other thread is posting, and `job` lives until this one [is](Self::is_finished).
    pub(super) unsafe fn post(&self, job: &Job, tasks: usize, queues: usize, threads: usize) -> Posting {
        let number = unpacked(self.header.posting.load(Relaxed)).0 + 1;
        self.unfinished.store(tasks, Relaxed);
        self.header.job.store(std::ptr::from_ref(job).cast_mut().cast(), Relaxed);
        self.header.tasks.store(tasks, Relaxed);
        self.header.posting.store(packed(number, [queues - 1, threads - 1]), Release);
        Posting { number, tasks, queues, threads }
    }

    /// The count of tasks may be a later job's, but then no task of this one is left to claim.
    pub(super) fn latest(&self) -> Option<Posting> {
        let (number, [last_queue, last_thread]) = unpacked(self.header.posting.load(Acquire));
        let tasks = self.header.tasks.load(Relaxed);
        (number > 0).then_some(Posting { number, tasks, queues: last_queue + 1, threads: last_thread + 1 })
    }

    pub(super) fn is_finished(&self) -> bool {
        self.unfinished.load(Acquire) == 0
    }

    /// The place in its queue's share of a task that is now this thread's.
    fn claim(&self, posting: Posting, queue: usize, len: usize, from_front: bool) -> Option<usize> {
        let mut place = 0;
        let take = |word: u64| {
            let (number, range) = unpacked(word);
            let [start, end] = if number < posting.number { [0, len] } else { range };
            if number > posting.number || start == end {
                return None;
            }
            place = if from_front { start } else { end - 1 };
            Some(packed(posting.number, if from_front { [start + 1, end] } else { [start, end - 1] }))
        };
        self.unclaimed[queue].fetch_update(AcqRel, Acquire, take).ok().map(|_| place)
    }

    /// Runs tasks of one queue until it is empty or this thread is not to `go_on`, and says whether it ran any.
    pub(super) fn drain(&self, posting: Posting, queue: usize, is_own: bool, go_on: &dyn Fn() -> bool) -> bool {
        let tasks = share(posting.tasks, posting.queues, queue);
        let mut finished = 0;
        while go_on()
            && let Some(place) = self.claim(posting, queue, tasks.len(), is_own)
        {
            // SAFETY: the job cannot finish before the claimed task is reported below, so it is the posted one and alive.
            let job = unsafe { &*self.header.job.load(Relaxed) };
            let task = || settings::with_isa(job.isa, || settings::with_threads(1, || (job.task)(tasks.start + place)));
            if let Err(panic) = catch_unwind(AssertUnwindSafe(task)) {
                job.panic.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert(panic);
            }
            finished += 1;
        }
        if finished > 0 {
            self.report(posting, queue, finished);
        }
        finished > 0
    }

    fn report(&self, posting: Posting, queue: usize, mut finished: usize) {
        if posting.queues > GROUP {
            let group = queue / GROUP;
            let tasks_of = |queue: usize| share(posting.tasks, posting.queues, queue.min(posting.queues - 1));
            let tasks = tasks_of(group * GROUP + GROUP - 1).end - tasks_of(group * GROUP).start;
            if self.finished_in_group[group].fetch_add(finished, AcqRel) + finished < tasks {
                return;
            }
            self.finished_in_group[group].store(0, Relaxed);
            finished = tasks;
        }
        self.unfinished.fetch_sub(finished, Release);
    }
}
