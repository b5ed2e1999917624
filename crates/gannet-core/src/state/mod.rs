//! A program's state: `Var`s and flags, and what may stand between code and their contents.

mod flag;
pub(crate) mod journal;
mod quantized;
mod undo;
mod var;

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::atomic::{AtomicU64, Ordering};

pub use flag::Flag;
pub use quantized::{can_hold, dense_shape, dense_value};
pub use undo::all_or_nothing;
pub use var::*;

use crate::context::THREAD;
use crate::{Result, Tensor};

/// Changes the untracked values of some `Var`s.
pub(crate) type Change<'a> = dyn FnMut(&mut [Tensor]) -> Result<()> + 'a;

/// A way to reach state. A tracer or a journal answers for itself, or asks the one around it.
pub(crate) trait Access {
    fn read(&self, var: &Var) -> Tensor;
    fn modify(&self, vars: &[&Var], change: &mut Change) -> Result<()>;
    fn flag(&self, flag: &Flag) -> bool;
    fn set_flag(&self, flag: &Flag, value: bool);
}

thread_local! {
    static INNERMOST: RefCell<Option<Rc<dyn Access>>> = const { RefCell::new(None) };
}

/// The id of the next `Var` or flag. Newer ones have larger ids.
static NEXT_ID: AtomicU64 = AtomicU64::new(0);

fn new_id() -> u64 {
    NEXT_ID.fetch_add(1, Ordering::Relaxed)
}

/// The least id that a `Var` or a flag made from now on can have.
pub(crate) fn next_id() -> u64 {
    NEXT_ID.load(Ordering::Relaxed)
}

/// Whether a tracer or a journal must see each access that this thread makes.
#[inline]
pub fn is_intercepted() -> bool {
    THREAD.with(|thread| thread.is_intercepted.get())
}

/// This thread's way to reach state.
pub(crate) fn current() -> Rc<dyn Access> {
    INNERMOST.with_borrow(Clone::clone).unwrap_or_else(|| Rc::new(Stored))
}

/// Restores the earlier way to reach state when it is dropped.
pub(crate) struct Intercepted(Option<Rc<dyn Access>>);

/// Sends this thread's accesses to `access`, or with `None` straight to the state, while the guard lives.
pub(crate) fn intercept(access: Option<Rc<dyn Access>>) -> Intercepted {
    THREAD.with(|thread| thread.is_intercepted.set(access.is_some()));
    Intercepted(INNERMOST.replace(access))
}

impl Drop for Intercepted {
    fn drop(&mut self) {
        THREAD.with(|thread| thread.is_intercepted.set(self.0.is_some()));
        INNERMOST.set(self.0.take());
    }
}

/// The state itself.
struct Stored;

impl Access for Stored {
    #[inline]
    fn read(&self, var: &Var) -> Tensor {
        let value = stored_value(var);
        crate::ir::note_untraced_access(std::slice::from_ref(&value));
        value
    }

    fn modify(&self, vars: &[&Var], change: &mut Change) -> Result<()> {
        var::modify_stored(vars, change)
    }

    #[inline]
    fn flag(&self, flag: &Flag) -> bool {
        flag.stored()
    }

    fn set_flag(&self, flag: &Flag, value: bool) {
        flag.store(value);
    }
}
