//! Errors that name a file.

use std::fmt::Display;
use std::path::Path;

use gannet_core::{Error, ErrorKind, Result};

/// The op of an error about a file, until the public function that met it gives its own name.
pub(crate) const READ: &str = "read";

/// An error about the file at `path`.
pub(crate) fn fault(kind: ErrorKind, path: &Path, cause: impl Display) -> Error {
    Error::new(kind, READ, format!("{}: {cause}", path.display()))
}

/// `error` as one of the public function `op`.
pub(crate) fn blame(op: &'static str, error: Error) -> Error {
    let is_own = [READ, op].contains(&error.op());
    Error::new(error.kind(), op, if is_own { error.message().to_owned() } else { error.to_string() })
}

/// The text of the file at `path`, which has at most `most_bytes`.
pub(crate) fn read_file(path: &Path, most_bytes: u64) -> Result<String> {
    gannet_fs::read_text_file(path, most_bytes).map_err(|cause| {
        fault(
            if cause.kind() == std::io::ErrorKind::InvalidData { ErrorKind::Format } else { ErrorKind::Io },
            path,
            cause,
        )
    })
}

/// Replaces the file at `path`.
pub(crate) fn write_file(path: &Path, content: &[u8]) -> Result<()> {
    gannet_fs::replace(path, content).map_err(|cause| fault(ErrorKind::Io, path, cause))
}
