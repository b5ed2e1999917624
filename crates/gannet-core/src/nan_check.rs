//! The debugging switch that stops at the first NaN.

use std::cell::Cell;
use std::panic::Location;
use std::sync::LazyLock;

use gannet_base::dtype::is_differentiable;
use smallvec::smallvec;

use crate::apply::MOST_OPERANDS_SHOWN;
use crate::context::Context;
use crate::ir::{self, Batch};
use crate::kernel::Routine;
use crate::op::{Effects, Op, Outputs, Spec, Specs};
use crate::storage::symbol;
use crate::{Dtype, Result, Tensor};

static FROM_ENVIRONMENT: LazyLock<bool> = LazyLock::new(|| {
    let value = std::env::var_os("GANNET_CHECK_NAN").unwrap_or_default().to_string_lossy().trim().to_ascii_lowercase();
    !["", "0", "false", "off", "no"].contains(&&*value)
});

/// A place in the user's source.
pub type Line = &'static Location<'static>;

/// The op that a NaN is put down to.
#[derive(Debug, Clone, Copy, PartialEq)]
struct Culprit {
    op: &'static str,
    /// The line that applied it.
    line: Line,
    /// The words for the part of it that is running: the call, or its gradient.
    what: &'static str,
}

thread_local! {
    /// The op whose derivative or decomposition is running.
    static CULPRIT: Cell<Option<Culprit>> = const { Cell::new(None) };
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
    Context { checks_nan: true, ..Context::current() }.scope(f)
}

/// Whether ops on this thread are checked for making NaN.
#[inline]
pub fn checks_nan() -> bool {
    Context::current().checks_nan || *FROM_ENVIRONMENT
}

fn any_nan(tensors: &[&Tensor]) -> Result<bool> {
    for tensor in tensors.iter().filter(|x| is_differentiable(x.dtype())) {
        let flags = tensor.detach().is_nan()?.on_host("is_nan")?;
        if crate::storage::array("is_nan", &flags)?.as_bytes().contains(&1) {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Fails if `outputs` hold a NaN and `inputs` hold none. On traced tensors it does so when the trace runs.
#[cold]
#[track_caller]
pub(crate) fn check(op: &'static str, inputs: &[&Tensor], outputs: &[Tensor]) -> Result<()> {
    if !outputs.iter().any(|output| is_differentiable(output.dtype())) {
        return Ok(());
    }
    let culprit = CULPRIT.get().unwrap_or(Culprit { op, line: Location::caller(), what: "the call" });
    let check = CheckNan { culprit, inputs: inputs.len() };
    let operands: Vec<_> = inputs.iter().copied().chain(outputs).map(Tensor::detach).collect();
    let operands = crate::autograd::refs(&operands);
    let is_traced = operands.iter().any(|operand| symbol(operand).is_some());
    let outcome = if is_traced { ir::apply_multi(check, &operands) } else { check.call(&operands) };
    outcome.map(drop)
}

/// The check of one op, whose inputs and then outputs it takes. Its own output is empty.
#[derive(Debug, Clone, Copy, PartialEq)]
struct CheckNan {
    culprit: Culprit,
    inputs: usize,
}

impl Op for CheckNan {
    fn name(&self) -> &'static str {
        "check_nan"
    }

    fn routine(&self) -> Option<&dyn Routine> {
        Some(self)
    }

    fn effects(&self) -> Effects {
        Effects::Observed
    }

    fn batch(&self, batch: &Batch) -> Option<Result<Outputs>> {
        Some(batch.on_inputs(*self).and_then(|empty| Ok(smallvec![batch.spread(&empty[0])?])))
    }
}

impl Routine for CheckNan {
    fn specs(&self, _: &[&Spec]) -> Result<Specs> {
        Spec::packed(self.culprit.op, &[0], Dtype::Bool)?.alone()
    }

    fn call(&self, operands: &[&Tensor]) -> Result<Outputs> {
        let Culprit { op, line, what } = self.culprit;
        let (inputs, outputs) = operands.split_at(self.inputs);
        if any_nan(outputs)? && !any_nan(inputs)? {
            let shapes: Vec<_> = inputs.iter().take(MOST_OPERANDS_SHOWN).map(|input| input.sizes()).collect();
            return Err(error!(Domain, op, "{what} at {line} made a NaN, from shapes {shapes:?}"));
        }
        Ok(smallvec![ir::allocate(op, &self.specs(&[])?[0])?])
    }
}

/// The user's line that is responsible for the op being applied.
#[inline]
#[track_caller]
pub(crate) fn line() -> Line {
    if checks_nan()
        && let Some(culprit) = CULPRIT.get()
    {
        return culprit.line;
    }
    Location::caller()
}

/// While it lives, a NaN is put down to another op than the one that makes it.
pub(crate) struct Blame(Option<Culprit>);

impl Blame {
    /// Blames the derivative of `op`, unless that is itself part of a derivative.
    #[inline]
    pub(crate) fn derivative_of(op: &dyn Op, line: Line) -> Option<Self> {
        Self::outermost(op.name(), line, "the gradient of the call")
    }

    /// Blames the caller of `op` for the ops that it consists of.
    #[inline]
    #[track_caller]
    pub(crate) fn call_of(op: &'static str) -> Option<Self> {
        Self::outermost(op, Location::caller(), "the call")
    }

    /// Blames the line that a traced op was applied at, while it is applied again.
    pub(crate) fn call_at(op: &'static str, line: Line) -> Option<Self> {
        Self::outermost(op, line, "the call")
    }

    #[inline]
    fn outermost(op: &'static str, line: Line, what: &'static str) -> Option<Self> {
        checks_nan().then(|| Self(CULPRIT.replace(CULPRIT.get().or(Some(Culprit { op, line, what })))))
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
