//! Process-wide settings.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering};

use gannet_kernels::settings::{self, MAX_THREADS};

use crate::Result;

/// Sets how many threads CPU ops use, the caller's included: 1 to 256. Results do not depend on it.
///
/// It starts as `GANNET_THREADS`, or else as the number of cores that the process may use. Beyond four threads, a
/// core's second thread and efficiency cores do not count.
pub fn set_threads(threads: usize) -> Result<()> {
    ensure!((1..=MAX_THREADS).contains(&threads), Domain, "set_threads", "{threads} is not from 1 to {MAX_THREADS}");
    settings::set_threads(threads);
    Ok(())
}

/// How many threads CPU ops use.
pub fn threads() -> usize {
    settings::threads()
}

/// The vector instructions in use: `"avx512"`, `"avx2"`, `"neon"` or `"baseline"`. `GANNET_ISA` forces one.
pub fn instruction_set() -> &'static str {
    settings::isa().name()
}

/// Returns to the system the memory that freed tensors left in gannet's pool.
pub fn release_memory() {
    gannet_kernels::buffer::release_cached();
    crate::backend::release_memory();
}

static OFFLOAD: LazyLock<AtomicBool> =
    LazyLock::new(|| std::env::var_os("GANNET_OFFLOAD").is_none_or(|value| value != "0").into());

/// Sets whether large `f32` matrix products of CPU tensors are shared with GPUs. That happens only with the `gpu`
/// feature and a real GPU, and it starts switched on unless `GANNET_OFFLOAD` is `0`.
///
/// The shares follow measured speeds, so the last bits of such a product may differ from run to run.
pub fn set_offload(offload: bool) {
    OFFLOAD.store(offload, Ordering::Relaxed);
}

#[cfg(feature = "gpu")]
pub(crate) fn offloads() -> bool {
    OFFLOAD.load(Ordering::Relaxed)
}
