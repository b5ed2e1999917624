//! Reading a file by parts, each straight into the memory where it stays.

use std::fs::{self, File, Metadata};
use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use gannet_core::ir::kernels::pool;
use gannet_core::ir::{Spec, borrowing};
use gannet_core::{Error, ErrorKind, Result, Tensor};
use gannet_fs::Stamp;
use memmap2::Mmap;
use rawzip::{FileReader, ReaderAt};

use crate::file::Place;

/// The bytes that tell a file's format.
const HEAD_BYTES: usize = 4096;
/// What one thread reads at a time: a huge page, so that no two threads wait for the same one to be cleared.
const THREAD_BYTES: usize = 2 << 20;

/// How the tensors of a file get their elements.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Access {
    Copy,
    /// Only [`load_mapped`](crate::load_mapped) asks for this, since its caller answers for the file.
    Map,
    /// They get none: each repeats one zero.
    Outline,
}

/// An open file.
pub struct Input<'a> {
    pub(crate) place: Place<'a>,
    pub(crate) access: Access,
    pub(crate) reader: FileReader,
    /// The length when it was opened.
    pub len: usize,
    /// The version that was opened.
    pub stamp: Stamp,
    /// The first bytes.
    pub(crate) head: Vec<u8>,
    mapping: Option<Arc<Mmap>>,
}

impl<'a> Input<'a> {
    /// What `read` makes of the file at `place`. It is an error if the file is empty, or is written to meanwhile.
    pub fn read<T>(place: Place<'a>, read: impl FnOnce(&Self) -> Result<T>) -> Result<T> {
        Self::read_with(place, Access::Copy, read)
    }

    pub(crate) fn read_with<T>(place: Place<'a>, access: Access, read: impl FnOnce(&Self) -> Result<T>) -> Result<T> {
        let io = |cause| place.io(cause);
        // Asked before opening, since opening a pipe waits for its writer.
        let kind = fs::metadata(place.path).map_err(io)?.file_type();
        if !kind.is_file() {
            let what = if kind.is_dir() { "a folder" } else { "a pipe or device" };
            return Err(place.error(ErrorKind::Io, format_args!("this is {what}, not a file")));
        }
        let file = File::open(place.path).map_err(io)?;
        let before = file.metadata().map_err(io)?;
        let outcome = Self::open(place, access, &file, &before).and_then(|input| read(&input));
        if Stamp::of(&file.metadata().map_err(io)?) != Stamp::of(&before) {
            return Err(place.changed());
        }
        outcome
    }

    fn open(place: Place<'a>, access: Access, file: &File, metadata: &Metadata) -> Result<Self> {
        let len = metadata.len();
        require!(place, len > 0, "the file is empty");
        let len =
            usize::try_from(len).map_err(|_| place.error(ErrorKind::OutOfMemory, "it is too large to address"))?;
        #[allow(unsafe_code)]
        // SAFETY: the caller of `load_mapped` promises that the file does not change while it is mapped.
        let mapping = (access == Access::Map).then(|| unsafe { Mmap::map(file) });
        let mapping = mapping.transpose().map_err(|cause| place.io(cause))?.map(Arc::new);
        let reader = file.try_clone().map_err(|cause| place.io(cause))?.into();
        let mut input = Self { place, access, reader, len, stamp: Stamp::of(metadata), head: Vec::new(), mapping };
        input.head = input.bytes(0..len.min(HEAD_BYTES))?;
        Ok(input)
    }

    /// Fills `target` with the bytes from `start` on.
    pub fn read_at(&self, start: usize, target: &mut [u8]) -> Result<()> {
        let count = target.len().div_ceil(THREAD_BYTES);
        let pieces = Mutex::new(target.chunks_mut(THREAD_BYTES).enumerate());
        let failure = Mutex::new(None);
        pool::run(count, |_| {
            let Some((index, piece)) = pieces.lock().unwrap_or_else(PoisonError::into_inner).next() else { return };
            if let Err(cause) = self.reader.read_exact_at(piece, start as u64 + (index * THREAD_BYTES) as u64) {
                *failure.lock().unwrap_or_else(PoisonError::into_inner) = Some(cause);
            }
        });
        let failure = failure.into_inner().unwrap_or_else(PoisonError::into_inner);
        failure.map_or(Ok(()), |cause| Err(self.failed(cause)))
    }

    fn failed(&self, cause: io::Error) -> Error {
        match cause.kind() {
            io::ErrorKind::UnexpectedEof => self.place.malformed("the file is truncated"),
            _ => self.place.io(cause),
        }
    }

    pub(crate) fn bytes(&self, range: Range<usize>) -> Result<Vec<u8>> {
        let mut bytes = self.place.zeroed(range.len())?;
        self.read_at(range.start, &mut bytes)?;
        Ok(bytes)
    }

    /// A view of the elements from `start` on, if the file is mapped and they are aligned.
    pub(crate) fn view(&self, start: usize, spec: &Spec) -> Option<Tensor> {
        borrowing(self.mapping.clone()?, start, spec)
    }
}
