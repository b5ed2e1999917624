//! Reading and writing at positions that an array holds.
//!
//! Writes are split by destination, and each destination takes its updates in the index's order, so results are the
//! same bits on any number of threads.

mod elements;
mod nonzero;
mod running;
mod slices;

pub use elements::{NARROWEST_SLICE, gather, scatter, scatter_extreme};
pub use nonzero::{count_true, nonzero};
pub use running::running_extreme;
pub use slices::{add_slices, copy_slices, select_slices};

use crate::{ArrayMut, ArrayRef, Error, Result, copy};

/// `index` within `0..len`, counting from the end if negative.
#[inline(always)]
fn position(index: i64, len: usize) -> Result<usize> {
    let wrapped = (index as u64).wrapping_add(if index < 0 { len as u64 } else { 0 });
    if wrapped < len as u64 { Ok(wrapped as usize) } else { Err(Error::Index { index, len }) }
}

/// Makes `out` equal to `initial`, which it may be already.
fn start_from(initial: ArrayRef, out: &mut ArrayMut) -> Result {
    if initial.address() == out.view().address() { Ok(()) } else { copy::copy(initial, out.reborrow()) }
}
