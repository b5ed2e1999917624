//! The kernel language: typed scalar values, structured control flow, buffers, shared memory and barriers.
//!
//! A kernel is written as ordinary Rust inside [`Script::launch`](crate::Script::launch), and each operation on a
//! [`Value`] records a statement. Rust's own loops therefore unroll, and its constants specialise the kernel. What
//! should vary between launches of one compiled kernel enters through [`size`] and [`number`].
//!
//! A value can be used only inside the block that computed it; a [`Local`] carries one out.

mod builder;
mod convert;
mod cooperative;
mod cost;
mod group;
mod kernel;
mod math;
mod memory;
mod value;
mod warp;

pub(crate) use builder::record;
pub use builder::{
    Local, barrier, branch, check, check_index, check_with, for_range, group, has_failed, leave_if, long, number,
    repeat, size, thread, when, word,
};
pub use convert::{decode, encode, encode_pair};
pub use cooperative::{Cooperative, CooperativeStatement, InShared};
pub use cost::work_of_group;
pub use group::across;
pub use kernel::{Binary, BufferUse, Expression, Kernel, Place, Routine, Source, Statement, Type, Unary, Value};
pub use math::{Exact, routine};
pub use memory::{Buffer, Quads, RowMajor, Shared, unravel};
pub use value::Operand;
pub use warp::{CudaStatement, WARP, commit_copies, multiply_add, round_to_tf32, wait_for_copies};
