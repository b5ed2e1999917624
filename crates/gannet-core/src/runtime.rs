//! Process-wide settings.

use gannet_kernels::settings::{self, MAX_THREADS};

use crate::Result;

/// Sets how many threads CPU ops use, the caller's included: 1 to 256. Results do not depend on it.
///
/// It starts as `GANNET_THREADS`, or else as the number of cores that the process may use.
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
