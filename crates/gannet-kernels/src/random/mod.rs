//! Counter-based random numbers: each element is a function of a key, a counter and its own position.

mod continuous;
mod discrete;
mod philox;

pub use continuous::{Continuous, Standard, continuous};
pub use discrete::{categorical, dropout, integers, permutation};
pub use philox::Stream;

use crate::Result;
use crate::pool::{self, Shared};

/// The cost of a random element, in the pool's units.
const COST: usize = 6;

/// Hands `task` each run of `len` elements of `out` with its number, on the pool. The last may be shorter.
fn for_groups<T: Send>(out: &mut [T], len: usize, task: impl Fn(usize, &mut [T]) + Sync) -> Result {
    let total = out.len();
    let base = Shared::new(out.as_mut_ptr());
    pool::for_ranges(total.div_ceil(len), COST * len, |groups| {
        // SAFETY: the runs are disjoint and lie inside `out`, which is borrowed for the whole call.
        groups.for_each(|group| task(group, unsafe { base.slice(group * len, len.min(total - group * len)) }));
    });
    Ok(())
}

#[cfg(test)]
mod tests {
    /// The known answers published with Random123.
    #[test]
    fn philox_gives_the_published_words() {
        use super::philox::block;
        assert_eq!(block(0, 0, 0), [0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8]);
        assert_eq!(block(u64::MAX, u64::MAX, u64::MAX), [0x408f276d, 0x41c83b0e, 0xa20bc7c6, 0x6d5451fd]);
        assert_eq!(
            block(0x299f31d0_a4093822, 0x03707344_13198a2e, 0x85a308d3_243f6a88),
            [0xd16cfe09, 0x94fdcceb, 0x5001e420, 0x24126ea1]
        );
    }
}
