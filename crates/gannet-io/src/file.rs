//! Mapping files to read them, and replacing them in one step.

use std::fmt::Display;
use std::fs::{self, File, OpenOptions};
use std::io::{self, BufWriter, Read, Write};
use std::ops::{Deref, Range};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use gannet_core::{Error, ErrorKind, Result};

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

/// A file's content, which tensors can borrow.
pub type Bytes = Arc<Content>;

pub enum Content {
    Mapped(memmap2::Mmap),
    Owned(Vec<u8>),
}

impl Content {
    /// Lets go of the pages of a part that has been read, which come back from the file if they are needed again.
    #[allow(unsafe_code)]
    #[cfg_attr(not(unix), expect(unused_variables))]
    pub fn release(&self, start: usize, len: usize) {
        #[cfg(unix)]
        if let Self::Mapped(mapping) = self
            && len >= 1 << 16
        {
            // SAFETY: the mapping is shared and only read, so its content stays the file's.
            let _ = unsafe { mapping.unchecked_advise_range(memmap2::UncheckedAdvice::DontNeed, start, len) };
        }
    }
}

impl Deref for Content {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::Mapped(mapping) => mapping,
            Self::Owned(bytes) => bytes,
        }
    }
}

impl AsRef<[u8]> for Content {
    fn as_ref(&self) -> &[u8] {
        self
    }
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

    /// The content, mapped into memory. An empty file and a Git LFS pointer are errors.
    #[allow(unsafe_code)]
    pub fn map(self) -> Result<Bytes> {
        // Asked before opening, since opening a pipe waits for its writer.
        let metadata = fs::metadata(self.path).map_err(|cause| self.io(cause))?;
        if !metadata.is_file() {
            let what = if metadata.is_dir() { "a folder" } else { "a pipe or device" };
            return Err(self.error(ErrorKind::Io, format_args!("this is {what}, not a file")));
        }
        require!(self, metadata.len() > 0, "the file is empty");
        let file = File::open(self.path).map_err(|cause| self.io(cause))?;
        // SAFETY: the mapping is only read. The loaders' docs ask that no program rewrite the file in place meanwhile.
        let bytes: Bytes = match unsafe { memmap2::Mmap::map(&file) } {
            Ok(mapping) => Arc::new(Content::Mapped(mapping)),
            // Some network and virtual file systems cannot map.
            Err(_) => {
                let (len, mut bytes) = (metadata.len(), Vec::new());
                if bytes.try_reserve_exact(len.try_into().unwrap_or(usize::MAX)).is_err() {
                    return Err(self.error(ErrorKind::OutOfMemory, format_args!("{len} bytes could not be allocated")));
                }
                file.take(len).read_to_end(&mut bytes).map_err(|cause| self.io(cause))?;
                Arc::new(Content::Owned(bytes))
            }
        };
        let pointer = bytes.starts_with(b"version https://git-lfs");
        require!(self, !pointer, "this is a Git LFS pointer, not the data; fetch that with `git lfs pull`");
        Ok(bytes)
    }

    /// Were overlapping parts allowed, a small file could ask for any number of copies of itself.
    pub fn expect_disjoint(self, mut parts: Vec<(&str, Range<usize>)>) -> Result<()> {
        parts.retain(|(_, bytes)| !bytes.is_empty());
        parts.sort_by_key(|(_, bytes)| bytes.start);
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
    pub(crate) fn stage(self, write: &mut dyn FnMut(&mut dyn Write) -> Result<()>) -> Result<Staged<'a>> {
        let io = |cause| self.io(cause);
        let mut fill = |file: &File| {
            let mut writer = BufWriter::new(file);
            write(&mut writer)?;
            writer.flush().map_err(io)
        };
        // A link keeps pointing at the file, and a pipe or device stays what it is.
        let target = fs::canonicalize(self.path).unwrap_or_else(|_| self.path.into());
        let old = fs::metadata(&target).ok();
        if old.as_ref().is_some_and(|old| !old.is_file()) {
            fill(&File::create(&target).map_err(io)?)?;
            return Ok(Staged { place: self, target, temporary: None });
        }
        static SERIAL: AtomicU64 = AtomicU64::new(0);
        let (file, temporary) = loop {
            // WebAssembly has no process numbers, and asking for one would panic.
            let process = if cfg!(target_family = "wasm") { 0 } else { std::process::id() };
            let name = format!(".gannet-{process}-{}.partial", SERIAL.fetch_add(1, Ordering::Relaxed));
            let temporary = target.with_file_name(name);
            match OpenOptions::new().write(true).create_new(true).open(&temporary) {
                Err(cause) if cause.kind() == io::ErrorKind::AlreadyExists => {}
                file => break (file.map_err(io)?, temporary),
            }
        };
        if let Some(old) = old {
            // Not every file system has permissions.
            let _ = file.set_permissions(old.permissions());
        }
        let staged = Staged { place: self, target, temporary: Some(temporary) };
        let written = fill(&file).and_then(|()| file.sync_all().map_err(io));
        drop(file);
        written.map(|()| staged)
    }
}

/// A file's new content, under a temporary name. Dropping it leaves the file as it was.
pub(crate) struct Staged<'a> {
    place: Place<'a>,
    target: PathBuf,
    temporary: Option<PathBuf>,
}

impl Staged<'_> {
    pub(crate) fn commit(mut self) -> Result<()> {
        if let Some(temporary) = &self.temporary {
            fs::rename(temporary, &self.target).map_err(|cause| self.place.io(cause))?;
        }
        self.temporary = None;
        Ok(())
    }
}

impl Drop for Staged<'_> {
    fn drop(&mut self) {
        let _ = self.temporary.as_ref().map(fs::remove_file);
    }
}
