//! The instruction set and the thread count that kernels use.

use std::cell::Cell;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

/// The most threads that the pool runs.
pub const MAX_THREADS: usize = 256;

/// A family of vector instructions.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Isa {
    /// x86-64 with AVX-512 F, BW, DQ and VL.
    Avx512,
    /// x86-64 with AVX2, FMA and F16C.
    Avx2,
    /// 64-bit Arm.
    Neon,
    /// What every processor of the target has: SSE2 on x86-64, WebAssembly's vectors if enabled, or plain arithmetic.
    Baseline,
}

impl Isa {
    /// The instruction sets that this processor has, fastest first.
    pub fn available() -> Vec<Self> {
        [Self::Avx512, Self::Avx2, Self::Neon, Self::Baseline].into_iter().filter(|isa| isa.is_present()).collect()
    }

    /// The name that `GANNET_ISA` takes.
    pub fn name(self) -> &'static str {
        match self {
            Self::Avx512 => "avx512",
            Self::Avx2 => "avx2",
            Self::Neon => "neon",
            Self::Baseline => "baseline",
        }
    }

    fn is_present(self) -> bool {
        #[cfg(target_arch = "x86_64")]
        use std::is_x86_feature_detected as has;
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => {
                Self::Avx2.is_present() && has!("avx512f") && has!("avx512bw") && has!("avx512dq") && has!("avx512vl")
            }
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => has!("avx2") && has!("fma") && has!("f16c"),
            Self::Neon => cfg!(all(target_arch = "aarch64", target_feature = "neon")),
            _ => self == Self::Baseline,
        }
    }
}

struct Environment {
    isa: Isa,
    threads: usize,
    problem: Option<String>,
}

#[inline]
fn environment() -> &'static Environment {
    static ENVIRONMENT: OnceLock<Environment> = OnceLock::new();
    ENVIRONMENT.get_or_init(read_environment)
}

fn read_environment() -> Environment {
    let variable = |name| Some(std::env::var_os(name)?.to_string_lossy().trim().to_owned()).filter(|v| !v.is_empty());
    let available = Isa::available();
    let cores = crate::cores::worth_using().min(MAX_THREADS);
    let mut environment = Environment { isa: available[0], threads: cores, problem: None };
    if let Some(name) = variable("GANNET_ISA") {
        match available.iter().find(|isa| isa.name().eq_ignore_ascii_case(&name)) {
            Some(&isa) => environment.isa = isa,
            None => {
                let names = available.iter().map(|isa| isa.name()).collect::<Vec<_>>().join(", ");
                environment.problem = Some(format!("GANNET_ISA is {name:?}, but this processor offers {names}"));
            }
        }
    }
    if let Some(count) = variable("GANNET_THREADS") {
        match count.parse() {
            Ok(threads @ 1..=MAX_THREADS) => environment.threads = threads,
            _ => {
                environment.problem = Some(format!("GANNET_THREADS is {count:?}, not a number from 1 to {MAX_THREADS}"))
            }
        }
    }
    environment
}

/// What is wrong with `GANNET_ISA` or `GANNET_THREADS`, if anything. Kernels ignore a wrong value.
#[inline]
pub fn problem() -> Option<&'static str> {
    environment().problem.as_deref()
}

/// Zero leaves the choice to the environment.
static THREADS: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static LOCAL_ISA: Cell<Option<Isa>> = const { Cell::new(None) };
    static LOCAL_THREADS: Cell<Option<usize>> = const { Cell::new(None) };
}

/// The instruction set that kernels called from this thread use. The processor always has it.
#[inline(never)]
pub fn isa() -> Isa {
    LOCAL_ISA.get().unwrap_or_else(|| environment().isa)
}

/// How many threads, the caller included, a kernel called from this thread may use.
#[inline(never)]
pub fn threads() -> usize {
    LOCAL_THREADS.get().unwrap_or_else(|| match THREADS.load(Ordering::Relaxed) {
        0 => environment().threads,
        threads => threads,
    })
}

/// The thread count that `GANNET_THREADS` or else the machine gives.
pub fn default_threads() -> usize {
    environment().threads
}

/// Sets the thread count for the whole process, within `1..=MAX_THREADS`.
pub fn set_threads(threads: usize) {
    THREADS.store(threads.clamp(1, MAX_THREADS), Ordering::Relaxed);
}

type Local<T> = std::thread::LocalKey<Cell<T>>;

/// Runs `f` with a thread-local value replaced, and restores it even if `f` panics.
#[inline]
pub fn with_local<T: Copy, R>(key: &'static Local<T>, value: T, f: impl FnOnce() -> R) -> R {
    struct Restore<T: Copy + 'static>(&'static Local<T>, T);
    impl<T: Copy> Drop for Restore<T> {
        fn drop(&mut self) {
            self.0.set(self.1);
        }
    }
    let _restore = Restore(key, key.replace(value));
    f()
}

/// Runs `f` with this thread's kernels on `isa`. Panics if the processor lacks it.
pub fn with_isa<R>(isa: Isa, f: impl FnOnce() -> R) -> R {
    assert!(isa.is_present(), "this processor has no {}", isa.name());
    with_local(&LOCAL_ISA, Some(isa), f)
}

/// Runs `f` with this thread's kernels on `threads` threads, within `1..=MAX_THREADS`.
#[inline]
pub fn with_threads<R>(threads: usize, f: impl FnOnce() -> R) -> R {
    with_local(&LOCAL_THREADS, Some(threads.clamp(1, MAX_THREADS)), f)
}
