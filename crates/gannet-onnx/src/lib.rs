//! ONNX models: loaded into a program of nodes, rewritten once, and interpreted in terms of tensor ops.
//!
//! The interpreter runs under `compile`, where an op on constants runs instead of being recorded. So shape arithmetic
//! folds away, and what remains is traced and rewritten like any other code.
//!
//! This crate is an internal part of `gannet`, which re-exports what users may rely on.

#![forbid(unsafe_code)]

/// The error of a node or of a part of a file, to which the caller adds which one it was.
macro_rules! fault {
    ($kind:ident, $($cause:tt)+) => { gannet_core::error!($kind, $crate::INTERNAL, $($cause)+) };
}

/// Returns a [`fault!`] unless the condition holds.
macro_rules! require {
    ($condition:expr, $kind:ident, $($cause:tt)+) => {
        gannet_core::ensure!($condition, $kind, $crate::INTERNAL, $($cause)+)
    };
}

mod budget;
mod call;
mod convert;
mod export;
mod host;
mod interpreter;
mod kind;
mod load;
mod model;
mod operators;
mod port;
mod precision;
mod program;
mod rewrite;
mod summary;
mod trainable;

pub mod proto;

pub use export::Export;
pub use load::load_tensor;
pub use model::{LoadOptions, Model};
pub use operators::operator_names;
pub use port::{Dimension, Port, declaration};
pub use summary::{Summary, inspect};
pub use trainable::Trainable;

use gannet_core::Error;

/// The op of an error until it reaches the function that the user called.
const INTERNAL: &str = "onnx";

/// `error` as that of `op`, with the place where it arose in front.
fn within(op: &'static str, place: impl std::fmt::Display, error: &Error) -> Error {
    let cause = if error.op() == INTERNAL { error.message().to_owned() } else { error.to_string() };
    Error::new(error.kind(), op, format!("{place}: {cause}"))
}
