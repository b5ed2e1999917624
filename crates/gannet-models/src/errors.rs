//! Errors that name a file, and the reading and writing that gives them.

use std::fmt::Display;
use std::io;
use std::path::Path;

use gannet_core::{Error, ErrorKind, Result};
use gannet_io::Archive;

/// The op of an error about a file, until the public function that met it gives its own name.
pub(crate) const PENDING_OP: &str = "read";

/// An error about the file at `path`.
pub(crate) fn fault(kind: ErrorKind, path: &Path, cause: impl Display) -> Error {
    Error::new(kind, PENDING_OP, format!("{}: {cause}", path.display()))
}

/// `error` as one of the public function `op`.
pub(crate) fn blame(op: &'static str, error: Error) -> Error {
    let is_own = [PENDING_OP, op].contains(&error.op());
    Error::new(error.kind(), op, if is_own { error.message().to_owned() } else { error.to_string() })
}

/// `error` with `op` in the place of its own, which would mean nothing to the caller.
pub(crate) fn with_op(op: &'static str, error: Error) -> Error {
    Error::new(error.kind(), op, error.message())
}

/// The text of the file at `path`, which has at most `max_bytes`.
pub(crate) fn read_file(path: &Path, max_bytes: u64) -> Result<String> {
    gannet_fs::read_text_file(path, max_bytes).map_err(|cause| {
        let kind = match cause.kind() {
            io::ErrorKind::InvalidData => ErrorKind::Format,
            io::ErrorKind::OutOfMemory => ErrorKind::OutOfMemory,
            _ => ErrorKind::Io,
        };
        fault(kind, path, cause)
    })
}

/// The tensors in the file at `path`.
pub(crate) fn read_weights(path: &Path) -> Result<Archive> {
    gannet_io::load(path).map_err(|error| with_op(PENDING_OP, error))
}

/// Replaces the file at `path`.
pub(crate) fn write_file(path: &Path, content: &[u8]) -> Result<()> {
    gannet_fs::replace(path, content).map_err(|cause| fault(ErrorKind::Io, path, cause))
}

/// Replaces the file at `path` by indented JSON.
pub(crate) fn write_json(path: &Path, value: &serde_json::Value) -> Result<()> {
    write_file(path, format!("{value:#}\n").as_bytes())
}

/// Refuses to save a model in a `folder` that has one of the files in `names`, which would change what is loaded from it.
pub(crate) fn expect_absent(folder: &Path, names: &[&str]) -> Result<()> {
    let Some(name) = names.iter().find(|name| folder.join(name).exists()) else { return Ok(()) };
    Err(fault(
        ErrorKind::Io,
        folder,
        format_args!("it holds {name}, which would be loaded with this; choose another folder"),
    ))
}
