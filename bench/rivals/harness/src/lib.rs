//! The command line, timing and output that the rivals share.

#[path = "../../../src/timing.rs"]
mod timing;

use std::cell::RefCell;
use std::hint::black_box;
use std::num::NonZero;
use std::process::ExitCode;

/// A result with any rival's error.
pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// What is timed.
pub type Step = Box<dyn FnMut() -> Result<()>>;

/// A workload's name, and how to set it up.
pub type Workload = (&'static str, fn() -> Result<Step>);

/// The shape of the operands of the row and reduction workloads.
pub const ROWS: [usize; 2] = [4096, 1024];
/// The shape of the operands of the elementwise workloads.
pub const MILLION: [usize; 1] = [1 << 20];
/// The range of operands that have no other.
pub const UNIT: (f32, f32) = (-1.0, 1.0);

/// A step whose result is dropped, but not optimised away.
pub fn step<R>(mut call: impl FnMut() -> Result<R> + 'static) -> Result<Step> {
    Ok(Box::new(move || call().map(|result| drop(black_box(result)))))
}

/// Times one workload in each library that has it.
pub struct Bench<'a> {
    workload: &'a str,
    /// Whether to time one batch, and not the median of several.
    is_turn: bool,
    scale: f64,
    times: &'a RefCell<Vec<(String, f64)>>,
    /// How many threads the next workload runs on. All cores at first.
    pub threads: usize,
}

impl Bench<'_> {
    /// Sets `workload` up, warms it up and times it, if it is the one that was asked for.
    pub fn time(&self, workload: &str, peer: &str, build: impl FnOnce() -> Result<Step> + Send) -> Result<()> {
        if workload != self.workload {
            return Ok(());
        }
        let Self { is_turn, scale, .. } = *self;
        let timed = move || {
            let (mut step, wait) = (build()?, || Ok(()));
            let timer = timing::Timer::new(&mut step, &wait, scale)?;
            if is_turn { timer.turn(&mut step, &wait) } else { timer.median(&mut step, &wait) }
        };
        // Every rival uses rayon, which hands work over faster from inside its pool than from outside.
        let pool = rayon::ThreadPoolBuilder::new().num_threads(self.threads).stack_size(64 << 20).build()?;
        let seconds = pool.install(timed).map_err(|error| format!("{workload} in {peer}: {error}"))?;
        self.times.borrow_mut().push((peer.to_owned(), seconds));
        Ok(())
    }
}

/// Makes `malloc` keep freed memory, so that a rival's outputs cost no page faults.
fn keep_freed_memory() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    for (setting, bytes) in
        [(libc::M_MMAP_THRESHOLD, 32 << 20), (libc::M_TRIM_THRESHOLD, i32::MAX), (libc::M_TOP_PAD, 64 << 20)]
    {
        // SAFETY: `mallopt` takes no pointers, and refuses values that are out of range.
        unsafe { libc::mallopt(setting, bytes) };
    }
}

/// The whole of a rival's `main`. Call it before starting any thread.
pub fn main(run: impl Fn(Bench) -> Result<()>) -> ExitCode {
    let (flags, names): (Vec<_>, Vec<_>) = std::env::args().skip(1).partition(|argument| argument.starts_with('-'));
    let has = |flag: &str| flags.iter().any(|given| given == flag);
    if flags.iter().any(|flag| flag != "--quick" && flag != "--turns") || names.is_empty() != has("--turns") {
        eprintln!("arguments, as for gannet-bench: [--quick] WORKLOAD... | --turns");
        return ExitCode::from(2);
    }
    let threads = std::thread::available_parallelism().map_or(1, NonZero::get);
    // Without this, candle counts the physical cores again for every product.
    // SAFETY: no other thread has started.
    unsafe { std::env::set_var("RAYON_NUM_THREADS", threads.to_string()) };
    keep_freed_memory();
    let (is_turn, scale) = (has("--turns"), if has("--quick") { 0.2 } else { 1.0 });
    let answer = |workload: String| -> Result<()> {
        let times = RefCell::default();
        run(Bench { workload: workload.trim(), is_turn, scale, times: &times, threads })?;
        println!("{}", timing::json(&times.into_inner()));
        Ok(())
    };
    let outcome = if is_turn {
        std::io::stdin().lines().try_for_each(|line| answer(line?))
    } else {
        names.into_iter().try_for_each(answer)
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{error}");
            ExitCode::FAILURE
        }
    }
}
