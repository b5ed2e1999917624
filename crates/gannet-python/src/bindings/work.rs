//! Running gannet without the GIL, in a way that Ctrl-C can stop.

use std::cell::RefCell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

use gannet_core::ir::kernels::settings::{self, MAX_THREADS};
use gannet_core::{Result, ir};
use pyo3::prelude::*;

use super::fork::{self, ForkGuard};
use super::{GannetError, exception, openmp};

/// Between two checks for a signal. Each may wait 5 ms for the GIL, if another thread is running Python.
const SIGNAL_CHECK_INTERVAL: Duration = Duration::from_millis(100);

/// How many threads a call uses.
#[derive(Clone, Copy)]
pub enum Threads {
    /// As many as PyTorch has, and its own if it lends them.
    OfPyTorch(usize),
    Own(usize),
}

/// A call in progress on this thread.
struct Working {
    _no_fork: ForkGuard,
    last_check: Instant,
    /// What a signal's handler has raised.
    raised: Option<PyErr>,
}

impl Working {
    fn new(raised: Option<PyErr>) -> Self {
        Self { _no_fork: fork::block_forks_while_working(), last_check: Instant::now(), raised }
    }
}

thread_local! {
    static WORKING: RefCell<Option<Working>> = const { RefCell::new(None) };
}

fn is_interrupted() -> bool {
    let is_due =
        |working: &mut Working| working.raised.is_none() && working.last_check.elapsed() > SIGNAL_CHECK_INTERVAL;
    // The state is put aside meanwhile, since a handler may fork or call gannet.
    if WORKING.with_borrow_mut(|working| working.take_if(is_due)).is_some() {
        let raised = ir::untraced(&|| Python::try_attach(|py| py.check_signals().err()).flatten());
        WORKING.set(Some(Working::new(raised)));
    }
    WORKING.with_borrow(|working| working.as_ref().is_some_and(|working| working.raised.is_some()))
}

/// Runs `work` without the GIL. It must not drop the last handle to a tensor over Python's memory.
pub fn detached<R: Send>(py: Python, threads: Threads, work: impl FnOnce() -> Result<R> + Send) -> PyResult<R> {
    let (Threads::OfPyTorch(count) | Threads::Own(count)) = threads;
    let watched = || {
        WORKING.set(Some(Working::new(None)));
        let earlier = ir::set_interrupt(Some(is_interrupted));
        let outcome = catch_unwind(AssertUnwindSafe(|| settings::with_threads(count, work)));
        ir::set_interrupt(earlier);
        (outcome, WORKING.take().and_then(|working| working.raised))
    };
    let (outcome, raised) = py.detach(|| match threads {
        Threads::OfPyTorch(count) if count <= MAX_THREADS => openmp::with_team(count, watched),
        _ => watched(),
    });
    match (raised, outcome) {
        (Some(raised), _) => Err(raised),
        (None, Ok(result)) => result.map_err(exception),
        (None, Err(_)) => Err(GannetError::new_err("gannet has met a fault of its own, which it has printed")),
    }
}
