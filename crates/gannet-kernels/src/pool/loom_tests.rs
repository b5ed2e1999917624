//! Every interleaving of a few threads, up to a bound on preemptions. `.ci/run` has the command.

use std::sync::Arc;

use loom::cell::UnsafeCell;

use super::sync::atomic::AtomicUsize;
use super::sync::atomic::Ordering::{Acquire, Relaxed};
use super::sync::thread;
use super::workers::Pool;

fn check(threads: usize, test: fn(Arc<Pool>)) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound.get_or_insert(2);
    model.check(move || {
        let pool = Arc::new(Pool::new(threads));
        // `loom` cannot see that a `OnceLock` orders the making of these before their use.
        (0..2).for_each(|slot| _ = pool.queues(slot));
        test(pool)
    });
}

/// A count that `loom` lets only threads touch whose accesses are ordered.
struct Count(UnsafeCell<usize>);

// SAFETY: `loom` fails the test where this is untrue.
unsafe impl Sync for Count {}

fn runs_each_task_once(pool: &Pool, tasks: usize, threads: usize) {
    let counts: Vec<_> = (0..tasks).map(|_| Count(UnsafeCell::new(0))).collect();
    // SAFETY: `loom` checks each access.
    pool.run(tasks, threads, pool.workers.len(), &|task| counts[task].0.with_mut(|count| unsafe { *count += 1 }));
    // SAFETY: as above.
    assert!(counts.iter().all(|count| count.0.with(|count| unsafe { *count }) == 1));
}

fn visiting(pool: &Arc<Pool>, own: usize) -> thread::JoinHandle<bool> {
    let pool = pool.clone();
    thread::spawn(move || pool.visit(own, pool.changes.load(Acquire)))
}

#[test]
fn a_late_worker_takes_nothing_from_the_next_job_for_the_last() {
    check(2, |pool| {
        let worker = visiting(&pool, 1);
        runs_each_task_once(&pool, 2, 2);
        runs_each_task_once(&pool, 4, 2);
        worker.join().unwrap();
    });
}

#[test]
fn groups_of_queues_report_once() {
    check(3, |pool| {
        let workers = [visiting(&pool, 1), visiting(&pool, 2)];
        runs_each_task_once(&pool, 3, 3);
        workers.into_iter().for_each(|worker| _ = worker.join().unwrap());
    });
}

#[test]
fn two_callers_share_a_worker() {
    check(3, |pool| {
        let (worker, shared) = (visiting(&pool, 1), pool.clone());
        let other = thread::spawn(move || runs_each_task_once(&shared, 2, 2));
        runs_each_task_once(&pool, 2, 2);
        other.join().unwrap();
        worker.join().unwrap();
    });
}

#[test]
fn no_worker_sleeps_through_a_job() {
    check(2, |pool| {
        let (shared, woken) = (pool.clone(), Arc::new(AtomicUsize::new(0)));
        let count = woken.clone();
        let worker = thread::spawn(move || {
            shared.sleep(1, 0);
            count.fetch_add(1, Relaxed);
        });
        pool.workers[1].thread.get_or_init(|| worker.thread().clone());
        runs_each_task_once(&pool, 2, 2);
        // A lost wake would show here as a deadlock.
        while woken.load(Relaxed) == 0 {
            thread::yield_now();
        }
    });
}
