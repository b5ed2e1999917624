//! The one error type.

use std::borrow::Cow;
use std::fmt;

/// What kind of thing went wrong.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// Shapes or ranks do not fit, or an axis does not exist.
    Shape,
    /// An operand has the wrong element type.
    Dtype,
    /// A device is missing, or operands are on different ones.
    Device,
    /// An index is out of range.
    Index,
    /// An argument has a value for which there is no result.
    Domain,
    /// A write needs storage that nothing else shares.
    NotUnique,
    /// A write went to a view that repeats elements.
    Overlap,
    /// The request makes sense, but gannet does not offer it.
    Unsupported,
    /// Memory could not be allocated.
    OutOfMemory,
    /// A file could not be read or written.
    Io,
    /// A file's content is not what its format requires.
    Format,
    /// A gradient was asked for that cannot be given, or tracking forbids the call.
    Gradient,
    /// A graph or a traced function was used wrongly.
    Graph,
}

/// A failure, with the op that met it and its cause.
#[derive(Clone, PartialEq, Eq)]
pub struct Error(Box<Details>);

#[derive(Clone, PartialEq, Eq)]
struct Details {
    kind: ErrorKind,
    op: Cow<'static, str>,
    message: String,
    /// Whether a kernel found it earlier, so that the op which reports it is not to blame.
    deferred: bool,
}

/// A value, or gannet's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    /// An error of `op`, for use in your own ops, kernels and modules.
    #[cold]
    pub fn new(kind: ErrorKind, op: impl Into<Cow<'static, str>>, message: impl Into<String>) -> Self {
        Self(Box::new(Details { kind, op: op.into(), message: message.into(), deferred: false }))
    }

    /// What kind of thing went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The name of the op or function that failed.
    pub fn op(&self) -> &str {
        &self.0.op
    }

    /// The cause, with the shapes or file involved.
    pub fn message(&self) -> &str {
        &self.0.message
    }

    /// Blames the op that the user called, where an op inside it failed.
    #[cold]
    pub(crate) fn in_op(mut self, op: &'static str) -> Self {
        if !self.0.deferred {
            self.0.op = op.into();
        }
        self
    }

    /// This error of an op that ran on a GPU, as a later read finds it.
    #[cfg(feature = "any-gpu")]
    pub(crate) fn deferred(mut self) -> Self {
        self.0.message += " (found on the GPU, and reported by a later read)";
        self.0.deferred = true;
        self
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.op(), self.message())
    }
}

// A `main` that returns an error prints this form, so it reads as a sentence too.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self} ({:?})", self.kind())
    }
}

impl std::error::Error for Error {}

/// What `error!` calls, so that each of its many uses is little code.
#[cold]
#[inline(never)]
pub fn formatted(kind: ErrorKind, op: impl Into<Cow<'static, str>>, message: fmt::Arguments) -> Error {
    Error::new(kind, op, fmt::format(message))
}

/// Makes an [`Error`]: `error!(Shape, "matmul", "inner sizes {a} and {b} differ")`.
#[macro_export]
macro_rules! error {
    ($kind:ident, $op:expr, $($message:tt)+) => {
        $crate::ir::formatted($crate::ErrorKind::$kind, $op, format_args!($($message)+))
    };
}

/// Returns an `error!` unless the condition holds.
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $($error:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::error!($($error)+));
        }
    };
}
