//! Counter-based random numbers, the same as the CPU's: integers and masks exactly, and floats to rounding.
//!
//! Each function takes a generator's state, and fills a row-major array.

mod continuous;
mod discrete;
mod philox;

pub use continuous::continuous;
pub use discrete::{categorical, dropout, integers, permutation};

/// The most tries of a rejection sampler. Each succeeds more than a third of the time.
const ATTEMPTS: u32 = 512;
