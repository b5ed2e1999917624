use std::sync::atomic::{AtomicU32, Ordering};

use super::*;
use crate::settings::{Isa, isa, with_isa, with_threads};

#[test]
fn competing_and_nested_callers_run_every_task_once() {
    std::thread::scope(|scope| {
        for threads in [1, 2, 3, 5, 19] {
            scope.spawn(move || {
                for tasks in (0..3000).map(|round| round % 37) {
                    let counts: Vec<_> = (0..tasks * 2).map(|_| AtomicU32::new(0)).collect();
                    let count = |slot: usize| _ = counts[slot].fetch_add(1, Ordering::Relaxed);
                    with_threads(threads, || run(tasks, |outer| run(2, |inner| count(outer * 2 + inner))));
                    assert!(counts.iter().all(|count| count.load(Ordering::Relaxed) == 1));
                }
            });
        }
    });
}

#[test]
fn a_panic_reaches_the_caller_and_the_pool_goes_on() {
    with_threads(3, || {
        assert!(std::panic::catch_unwind(|| run(9, |index| assert_ne!(index, 7))).is_err());
        let failing = |index| if index % 4 == 3 { Err(Error::OutOfMemory(index)) } else { Ok(()) };
        assert_eq!(try_run(20, failing), Err(Error::OutOfMemory(3)));
    });
}

#[test]
fn workers_use_the_callers_instruction_set() {
    with_threads(4, || with_isa(Isa::Baseline, || run(10_000, |_| assert_eq!(isa(), Isa::Baseline))));
}

#[test]
fn more_tasks_than_the_queues_hold_each_run_once() {
    let counts: Vec<_> = (0..5000).map(|_| AtomicU32::new(0)).collect();
    with_threads(3, || run(counts.len(), |task| _ = counts[task].fetch_add(1, Ordering::Relaxed)));
    assert!(counts.iter().all(|count| count.load(Ordering::Relaxed) == 1));
}

#[test]
fn shares_tile_the_range() {
    for (len, parts) in [(0, 3), (7, 7), (10, 4), (3, 8)] {
        let covered: Vec<_> = (0..parts).flat_map(|index| share(len, parts, index)).collect();
        assert_eq!(covered, (0..len).collect::<Vec<_>>());
    }
}
