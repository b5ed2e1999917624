//! The hook through which a graph records ops instead of running them.
//!
//! An op is recorded when one of its inputs is symbolic; on constants alone it just runs. While a tracer is
//! installed, every [`Var`] reads as a symbol.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use crate::op::{Op, Outputs};
use crate::storage::symbol;
use crate::{Result, Tensor, Var};

/// A recorder of ops and of [`Var`] accesses.
pub trait Tracer {
    /// Notes an op and returns its outputs as symbols.
    fn record(&self, op: &Arc<dyn Op>, inputs: &[&Tensor]) -> Result<Outputs>;
    /// The value of `var` at this point of the trace, a leaf if it is trainable.
    fn read(&self, var: &Var) -> Tensor;
    /// Notes that `var` holds `value` from here on.
    fn write(&self, var: &Var, value: Tensor) -> Result<()>;
    /// Notes that the trace holds only while `still_holds` returns true.
    fn guard(&self, still_holds: Box<dyn Fn() -> bool + Send + Sync>);
    /// Notes that an output's shape depends on values, so that the function cannot be planned.
    fn give_up(&self);
    /// Notes that a backward pass is about to find the gradients of `inputs`.
    fn differentiating(&self, _inputs: &[&Tensor]) {}
    /// Fails if the trace cannot hold the user's op of this name, which is about to be applied to traced tensors.
    fn custom_op(&self, _name: &'static str) -> Result<()> {
        Ok(())
    }
}

thread_local! {
    static TRACER: RefCell<Option<Rc<dyn Tracer>>> = const { RefCell::new(None) };
}

/// The tracer installed on this thread.
#[inline]
pub fn current() -> Option<Rc<dyn Tracer>> {
    TRACER.try_with(|tracer| tracer.borrow().clone()).ok().flatten()
}

/// Whether a function is being traced on this thread.
pub fn is_tracing() -> bool {
    current().is_some()
}

/// Runs `f` with `tracer` installed on this thread.
pub fn with_tracer<R>(tracer: Rc<dyn Tracer>, f: impl FnOnce() -> R) -> R {
    struct Restore(Option<Rc<dyn Tracer>>);
    impl Drop for Restore {
        fn drop(&mut self) {
            TRACER.set(self.0.take());
        }
    }
    let _restore = Restore(TRACER.replace(Some(tracer)));
    f()
}

/// Makes the current trace, if any, depend on a condition outside tensors, such as a module's mode.
pub fn guard(still_holds: impl Fn() -> bool + Send + Sync + 'static) {
    if let Some(tracer) = current() {
        tracer.guard(Box::new(still_holds));
    }
}

/// To be called by an op whose output's shape depends on the values of `input`, before it reads them. A compiled
/// function that gets this error runs unplanned instead.
pub fn needs_values(op: &'static str, input: &Tensor) -> Result<()> {
    if symbol(input).is_none() {
        return Ok(());
    }
    current().inspect(|tracer| tracer.give_up());
    Err(error!(Graph, op, "its shape depends on values, so it cannot be a node of a graph; use where_cond or a mask"))
}

pub(crate) fn record(op: &Arc<dyn Op>, inputs: &[&Tensor]) -> Result<Outputs> {
    let escaped =
        || error!(Graph, op.name(), "a traced tensor was used outside its function or thread; return it instead");
    current().ok_or_else(escaped)?.record(op, inputs)
}
