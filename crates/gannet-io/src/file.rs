//! The file that a call is about: its errors, and replacing it in one step.

use std::fmt::Display;
use std::io::{self, Write};
use std::ops::Range;
use std::path::Path;

use gannet_core::{Error, ErrorKind, Result};
use gannet_fs::Draft;

#[cfg(target_endian = "big")]
compile_error!("gannet's files are read in place, which needs a little-endian processor");

/// Returns a `Format` error about a [`Place`] unless the condition holds.
macro_rules! require {
    ($place:expr, $condition:expr, $($cause:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($place.malformed(format_args!($($cause)+)));
        }
    };
}

/// A file and the function that the user called on it, which every error names.
#[derive(Clone, Copy)]
pub struct Place<'a> {
    pub op: &'static str,
    pub path: &'a Path,
}

impl<'a> Place<'a> {
    pub fn error(self, kind: ErrorKind, cause: impl Display) -> Error {
        Error::new(kind, self.op, format!("{}: {cause}", self.path.display()))
    }

    pub fn io(self, cause: io::Error) -> Error {
        let kind = if cause.kind() == io::ErrorKind::OutOfMemory { ErrorKind::OutOfMemory } else { ErrorKind::Io };
        self.error(kind, cause)
    }

    pub fn malformed(self, cause: impl Display) -> Error {
        self.error(ErrorKind::Format, cause)
    }

    pub fn changed(self) -> Error {
        self.error(ErrorKind::Io, "it changed while it was read; load it again")
    }

    pub(crate) fn zeroed(self, len: usize) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        if bytes.try_reserve_exact(len).is_err() {
            return Err(self.error(ErrorKind::OutOfMemory, format_args!("{len} bytes could not be allocated")));
        }
        bytes.resize(len, 0);
        Ok(bytes)
    }

    /// Sets apart the failure for something that gannet lacks, as its cause. Such a part of a file is left out, and the
    /// rest loads.
    pub(crate) fn or_lacking<T>(self, outcome: Result<T>) -> Result<Result<T, String>> {
        match outcome {
            Err(error) if error.kind() == ErrorKind::Unsupported => {
                let message = error.message();
                Ok(Err(message.strip_prefix(&format!("{}: ", self.path.display())).unwrap_or(message).into()))
            }
            outcome => outcome.map(Ok),
        }
    }

    /// Were overlapping parts allowed, a small file could ask for any number of copies of itself.
    pub fn expect_disjoint(self, mut parts: Vec<(&str, Range<usize>)>) -> Result<()> {
        parts.retain(|(_, bytes)| !bytes.is_empty());
        gannet_core::ir::base::sort_by_number(&mut parts, |(_, bytes)| bytes.start as u64);
        for ((first, before), (second, after)) in parts.iter().zip(parts.iter().skip(1)) {
            require!(self, before.end <= after.start, "the bytes of {first:?} and {second:?} overlap");
        }
        Ok(())
    }

    /// Replaces the file by what `write` writes. Whenever this stops, the old content or the new is there whole.
    pub fn replace(self, write: &mut dyn FnMut(&mut dyn Write) -> Result<()>) -> Result<()> {
        self.stage(write)?.commit()
    }

    /// The first half of [`Self::replace`], which does all the writing.
    pub fn stage(self, write: &mut dyn FnMut(&mut dyn Write) -> Result<()>) -> Result<Staged<'a>> {
        let mut draft = Draft::new(self.path).map_err(|cause| self.io(cause))?;
        write(&mut draft)?;
        Ok(Staged { place: self, content: draft.finish().map_err(|cause| self.io(cause))? })
    }
}

/// A file's new content, under a temporary name. Dropping it leaves the file as it was.
pub struct Staged<'a> {
    place: Place<'a>,
    content: gannet_fs::Staged,
}

impl Staged<'_> {
    pub fn commit(self) -> Result<()> {
        self.content.commit().map_err(|cause| self.place.io(cause))
    }
}
