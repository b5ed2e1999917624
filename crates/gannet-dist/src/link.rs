//! The thread that makes every MPI call, so that messages move while the others compute.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};

use gannet_core::ir::kernels::settings::with_threads;
use gannet_core::{Result, Tensor, error};
use mpi::Threading;

use crate::placement::Placement;
use crate::protocol::{Action, Peers};

const OP: &str = "World::init";

/// Why no more collectives can run. MPI starts once in a process, so there is at most one reason.
static FAILURE: OnceLock<String> = OnceLock::new();

/// What ended the collectives of this process, if anything has.
pub(crate) fn failure() -> Option<&'static str> {
    FAILURE.get().map(String::as_str)
}

struct Job {
    description: Arc<str>,
    action: Action,
    message: Tensor,
    reply: Sender<Tensor>,
}

/// The answer to a collective that is under way.
pub(crate) struct Promise(Receiver<Tensor>);

pub(crate) struct Link {
    pub(crate) placement: Placement,
    /// Taken when the link is dropped.
    thread: Option<(Sender<Job>, JoinHandle<()>)>,
    /// How many threads have nothing to do until an answer comes.
    waiting: Arc<AtomicUsize>,
}

impl Link {
    pub(crate) fn open() -> Result<Self> {
        let (jobs, queue) = channel();
        let (report, started) = channel();
        let waiting = Arc::new(AtomicUsize::new(0));
        let shared = waiting.clone();
        // Its sums run on one thread, so that it never takes the pool from the training step.
        let thread = thread::Builder::new()
            .name("gannet-mpi".into())
            .spawn(move || with_threads(1, || serve(&report, &queue, &shared)))
            .map_err(|cause| error!(Io, OP, "no thread could be started: {cause}"))?;
        let placement = started.recv().map_err(|_| error!(Io, OP, "MPI did not start"))??;
        Ok(Self { placement, thread: Some((jobs, thread)), waiting })
    }

    /// Queues a collective. It runs only if all ranks give the same `description`.
    pub(crate) fn start(&self, description: Arc<str>, action: Action, message: Tensor) -> Promise {
        let (reply, answer) = channel();
        if let Some((jobs, _)) = &self.thread {
            // If the thread has ended, the promise is broken, and that reports it.
            let _ = jobs.send(Job { description, action, message, reply });
        }
        Promise(answer)
    }

    pub(crate) fn wait(&self, promise: Promise) -> Result<Tensor, &'static str> {
        self.waiting.fetch_add(1, Ordering::Relaxed);
        self.thread.iter().for_each(|(_, handle)| handle.thread().unpark());
        let answer = promise.0.recv();
        self.waiting.fetch_sub(1, Ordering::Relaxed);
        answer.map_err(|_| failure().unwrap_or("the thread that calls MPI has ended"))
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        if let Some((jobs, thread)) = self.thread.take() {
            drop(jobs);
            let _ = thread.join();
        }
    }
}

fn serve(report: &Sender<Result<Placement>>, queue: &Receiver<Job>, waiting: &AtomicUsize) {
    let Some((universe, _)) = mpi::initialize_with_threading(Threading::Funneled) else {
        let _ = report.send(Err(error!(Unsupported, OP, "MPI starts only once in a process; keep the first World")));
        return;
    };
    // Ending MPI waits for all ranks. A process that exits without doing so makes the launcher end the job instead,
    // which is all that is left if this rank fails, or panics, in the middle of an exchange.
    let universe = std::mem::ManuallyDrop::new(universe);
    let peers = Peers::new(universe.world(), waiting);
    let _ = report.send(Ok(Placement::find(&peers)));
    let mut in_step = true;
    for Job { description, action, message, reply } in queue.iter().filter(|_| failure().is_none()) {
        let outcome = peers.agree(&description).and_then(|()| {
            peers.perform(action, message).inspect_err(|_| in_step = false).map_err(|error| error.to_string())
        });
        match outcome {
            Ok(answer) => drop(reply.send(answer)),
            Err(cause) => drop(FAILURE.set(cause)),
        }
    }
    if failure().is_none() {
        peers.leave();
    }
    if in_step {
        drop(peers);
        drop(std::mem::ManuallyDrop::into_inner(universe));
    }
}
