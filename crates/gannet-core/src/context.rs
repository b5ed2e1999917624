//! The modes in which a thread's ops run.

use std::cell::Cell;
use std::marker::PhantomData;

use crate::{Device, Dtype, Result};

/// Every mode that changes what tensor code does. A plan belongs to the context that it was traced in, and whatever
/// runs again later, as a checkpoint does, first enters the one that it saved.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Context {
    /// Whether ops on tracked tensors are recorded for a backward pass.
    pub recording: bool,
    /// The dtype to which the factors of products are rounded, if any.
    pub precision: Option<Dtype>,
    /// Whether the first op to make a NaN fails.
    pub checks_nan: bool,
    /// Where new tensors are made, if not where the whole process makes them.
    pub device: Option<Device>,
}

/// A thread's context, and who watches its ops. It has no destructor, so reaching it takes one instruction.
pub(crate) struct Thread {
    context: Cell<Context>,
    /// Whether a tracer is installed.
    pub(crate) is_tracing: Cell<bool>,
    /// Whether anything stands between it and the contents of `Var`s.
    pub(crate) is_intercepted: Cell<bool>,
    pub(crate) is_profiling: Cell<bool>,
    /// The latest trace, on any thread, during which this one has touched a `Var`.
    pub(crate) stamp: Cell<u64>,
    /// Says whether the user wants long work to stop.
    is_interrupted: Cell<Option<fn() -> bool>>,
}

thread_local! {
    pub(crate) static THREAD: Thread = const {
        Thread {
            context: Cell::new(Context::DEFAULT),
            is_tracing: Cell::new(false),
            is_intercepted: Cell::new(false),
            is_profiling: Cell::new(false),
            stamp: Cell::new(0),
            is_interrupted: Cell::new(None),
        }
    };
}

/// Restores the earlier [`Context`] when it is dropped.
#[must_use = "the context ends when this is dropped"]
pub struct Entered {
    earlier: Context,
    same_thread: PhantomData<*const ()>,
}

impl Context {
    /// That of a new thread.
    pub const DEFAULT: Self = Self { recording: true, precision: None, checks_nan: false, device: None };

    /// This thread's.
    #[inline]
    pub fn current() -> Self {
        THREAD.with(|thread| thread.context.get())
    }

    /// This thread's, with what it leaves to the process filled in, so that it means the same later.
    #[inline]
    pub fn settled() -> Self {
        Self { device: Some(crate::default_device()), ..Self::current() }
    }

    /// Makes it this thread's, for as long as the guard lives.
    #[inline]
    pub fn enter(self) -> Entered {
        Entered { earlier: THREAD.with(|thread| thread.context.replace(self)), same_thread: PhantomData }
    }

    /// Runs `f` in it.
    #[inline]
    pub fn scope<R>(self, f: impl FnOnce() -> R) -> R {
        let _entered = self.enter();
        f()
    }
}

impl Drop for Entered {
    #[inline]
    fn drop(&mut self) {
        THREAD.with(|thread| thread.context.set(self.earlier));
    }
}

/// Has this thread's plans and imported models ask `is_interrupted` between their steps, and gives the earlier
/// function.
pub fn set_interrupt(is_interrupted: Option<fn() -> bool>) -> Option<fn() -> bool> {
    THREAD.with(|thread| thread.is_interrupted.replace(is_interrupted))
}

/// Fails as `op` if the function given to [`set_interrupt`] says so. The caller holds no lock.
#[inline]
pub fn check_interrupt(op: &'static str) -> Result<()> {
    let is_interrupted = THREAD.with(|thread| thread.is_interrupted.get());
    ensure!(!is_interrupted.is_some_and(|ask| ask()), Graph, op, "it was interrupted");
    Ok(())
}

/// Ends mixed precision for ops that stand for one which has been applied already: its parts, or its derivative.
#[inline]
pub fn exact() -> Entered {
    Context { precision: None, ..Context::current() }.enter()
}

/// The dtype to which a product on an input of dtype `input` rounds its factors, if any.
#[inline]
pub fn product_dtype(input: Dtype) -> Option<Dtype> {
    Context::current().precision.filter(|_| input.is_float())
}

/// Runs `f` with this thread's matrix products, convolutions and attention taken in `dtype`.
///
/// Each rounds its factors to `dtype` and gives a result in the dtype of its input. Parameters, their gradients, the
/// optimiser and all other ops keep their own precision, so `f32` parameters are the master weights. `BF16` has the
/// range of `f32`. `F16` needs loss scaling, as in PyTorch: multiply the loss, and divide what an optimiser's
/// `gradients` gives. A step that overflows is skipped.
pub fn mixed_precision<R>(dtype: Dtype, f: impl FnOnce() -> Result<R>) -> Result<R> {
    ensure!(dtype.is_float(), Dtype, "mixed_precision", "{dtype} is not a float");
    Context { precision: Some(dtype), ..Context::current() }.scope(f)
}
