//! The one representation of traced code, and the other inner workings that gannet's crates share.
//!
//! A [`Func`] is made by [`trace`] or [`region`], and every transform maps it to another by replaying it under a
//! tracer.

mod batch;
mod extract;
mod func;
mod open;
mod print;
mod record;
mod region;
mod replay;
mod threads;
mod tracer;
mod vars;

pub use gannet_base as base;
#[cfg(feature = "any-gpu")]
pub use gannet_gpu as gpu;
pub use gannet_kernels as kernels;

pub use batch::{Batch, with_axis_first};
pub use extract::Part;
pub use func::{Action, Func, Node, Operand, ValueId};
pub use open::{Obstacles, fixed_length};
pub(crate) use open::{note_custom_op, pin};
pub use record::{Producer, Rewrite, Rewriter, give_up, is_same_value, observe, producer};
pub(crate) use record::{attach, enter_backward, record, records};
pub use region::{Region, RegionKind, region};
pub(crate) use threads::note_constants;
pub use threads::note_untraced_access;
pub use tracer::{Argument, Function, Observer, Options, Trace, is_tracing, node_of, trace, untraced, with_new_input};

pub use crate::apply::{apply, apply_in_place, apply_multi, apply_shared, composite, kernel_error};
pub use crate::axis::transpose_hint;
pub use crate::backend::await_checks;
pub use crate::context::{Context, Entered, check_interrupt, exact, product_dtype, set_interrupt};
pub use crate::dim::{dim_of, length_of};
pub use crate::element::bytes_of;
pub use crate::error::formatted;
pub use crate::kernel::{Epilogue, Kernel, Routine};
pub use crate::nan_check::checks_nan;
pub use crate::op::{Effects, Op, Outputs, Slot, Spec, Specs};
pub use crate::state::{
    Flag, Taken, all_or_nothing, can_hold, dense_shape, dense_value, inspect_var, is_generator, is_intercepted,
    is_leaf_in_use, is_sole_handle, modify_vars, modify_vars_in_place, prepared, stored_generation, stored_leaf,
    stored_untracked, stored_value, update_vars, var_id,
};
pub use crate::storage::{
    Symbol, allocate, array, array_mut, borrowing, is_unique, memory_id, moved, relaid, spec, symbol, symbolic, view,
};
#[cfg(feature = "any-gpu")]
pub use crate::{backend::gpu_error, backend::gpu_of, backend::run_script, storage::device_memory};
