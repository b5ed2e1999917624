//! The debugging switch that stops at the first NaN.

use std::cell::Cell;
use std::panic::Location;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::{Result, Tensor};

/// Not zero while any thread may want the check: the open scopes, and one for the environment until it says no.
static INTEREST: AtomicUsize = AtomicUsize::new(1);

static FROM_ENVIRONMENT: LazyLock<bool> = LazyLock::new(|| {
    let value = std::env::var_os("GANNET_CHECK_NAN").unwrap_or_default().to_string_lossy().trim().to_ascii_lowercase();
    let on = !["", "0", "false", "off", "no"].contains(&&*value);
    INTEREST.fetch_sub(usize::from(!on), Ordering::Relaxed);
    on
});

type Line = &'static Location<'static>;

/// The op whose derivative or decomposition is running, the line that applied it, and the words for which it is.
type Culprit = Option<(&'static str, Line, &'static str)>;

thread_local! {
    static IN_SCOPE: Cell<bool> = const { Cell::new(false) };
    static CULPRIT: Cell<Culprit> = const { Cell::new(None) };
}

/// Runs `f` so that on this thread the first op to make a NaN, forward or backward, fails with its name and the
/// line that called it. `GANNET_CHECK_NAN=1` does the same for a whole program.
///
/// An op that is given a NaN may pass it on. Every result is read once more, so this is slow.
///
/// ```
/// use gannet::{Tensor, with_nan_check};
///
/// let x = Tensor::scalar(-1.0)?;
/// let error = with_nan_check(|| x.abs()?.neg()?.sqrt()?.exp()).unwrap_err();
/// assert_eq!(error.op(), "sqrt");
/// # Ok::<(), gannet::Error>(())
/// ```
pub fn with_nan_check<R>(f: impl FnOnce() -> R) -> R {
    struct Scope;
    impl Drop for Scope {
        fn drop(&mut self) {
            INTEREST.fetch_sub(1, Ordering::Relaxed);
        }
    }
    INTEREST.fetch_add(1, Ordering::Relaxed);
    let _scope = Scope;
    gannet_kernels::settings::with_local(&IN_SCOPE, true, f)
}

/// Whether ops on this thread are checked for making NaN.
#[inline]
pub fn checks_nan() -> bool {
    #[cold]
    fn on_this_thread() -> bool {
        *FROM_ENVIRONMENT || IN_SCOPE.get()
    }
    INTEREST.load(Ordering::Relaxed) != 0 && on_this_thread()
}

fn any_nan<'a>(tensors: impl IntoIterator<Item = &'a Tensor>) -> Result<bool> {
    // A traced tensor has no values to look at.
    for tensor in tensors.into_iter().filter(|x| x.dtype().is_float() && crate::storage::symbol(x).is_none()) {
        if crate::storage::array("is_nan", &tensor.detach().is_nan()?.on_host("is_nan")?)?.as_bytes().contains(&1) {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Fails if `outputs` hold a NaN and `inputs` hold none.
#[cold]
#[track_caller]
pub(crate) fn check(op: &'static str, inputs: &[&Tensor], outputs: &[Tensor]) -> Result<()> {
    if !any_nan(outputs)? || any_nan(inputs.iter().copied())? {
        return Ok(());
    }
    let shapes: Vec<_> = inputs.iter().take(4).map(|input| input.shape()).collect();
    Err(match CULPRIT.get() {
        Some((op, line, what)) => error!(Domain, op, "{what} at {line} made a NaN, from shapes {shapes:?}"),
        None => error!(Domain, op, "the call at {} made a NaN, from shapes {shapes:?}", Location::caller()),
    })
}

/// The user's line that is responsible for the op being applied.
#[inline]
#[track_caller]
pub(crate) fn line() -> Line {
    match checks_nan().then(|| CULPRIT.get()) {
        Some(Some((_, line, _))) => line,
        _ => Location::caller(),
    }
}

/// While it lives, a NaN is put down to another op than the one that makes it.
pub(crate) struct Blame(Culprit);

impl Blame {
    /// Blames the derivative of `op`, unless that is itself part of a derivative.
    #[inline]
    pub(crate) fn derivative_of(op: &dyn crate::op::Op, line: Line) -> Option<Self> {
        Self::outermost(op.name(), line, "the gradient of the call")
    }

    /// Blames the caller of `op` for the ops that it consists of.
    #[inline]
    #[track_caller]
    pub(crate) fn call_of(op: &'static str) -> Option<Self> {
        Self::outermost(op, Location::caller(), "the call")
    }

    #[inline]
    fn outermost(op: &'static str, line: Line, what: &'static str) -> Option<Self> {
        checks_nan().then(|| Self(CULPRIT.replace(CULPRIT.get().or(Some((op, line, what))))))
    }

    /// Lets ops answer for themselves again, while a derivative runs the user's own code.
    pub(crate) fn nobody() -> Self {
        Self(CULPRIT.take())
    }
}

impl Drop for Blame {
    fn drop(&mut self) {
        CULPRIT.set(self.0);
    }
}
