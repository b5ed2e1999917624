//! Feeding a file to the protobuf decoder, so that each tensor's data is read once, into the memory where it stays.

use gannet_core::{Dtype, Error, Result, Tensor, ir};
use prost::bytes::Buf;

use crate::INTERNAL;
use crate::proto::Bytes;

/// The bytes that are read ahead.
const WINDOW: usize = 1 << 16;
/// From this length on, a field gets memory that suits a tensor.
pub(super) const LARGE: usize = 4096;

/// Fills a slice with the bytes from an offset on.
pub(super) type ReadAt<'a> = &'a dyn Fn(usize, &mut [u8]) -> Result<()>;

/// What becomes of the large fields of a message.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Weights {
    Read,
    /// They are left empty.
    Skip,
}

/// The `len` bytes from `start` on, in the memory of a tensor.
pub(super) fn aligned(read_at: ReadAt, start: usize, len: usize) -> Result<Bytes> {
    struct Owner(Tensor);
    impl AsRef<[u8]> for Owner {
        fn as_ref(&self) -> &[u8] {
            self.0.as_slice().unwrap_or_default()
        }
    }
    let mut tensor = ir::allocate(INTERNAL, &ir::Spec::packed(INTERNAL, &[len], Dtype::U8)?)?;
    read_at(start, ir::array_mut(INTERNAL, &mut tensor)?.into_bytes())?;
    Ok(Bytes::from_owner(Owner(tensor)))
}

pub(super) struct Stream<'a> {
    read_at: ReadAt<'a>,
    weights: Weights,
    position: usize,
    len: usize,
    /// The bytes from `window_start` on. It holds the one at `position`, unless that is the end.
    window: Vec<u8>,
    window_start: usize,
    /// The first read that failed. `Buf` cannot report it, so the decoder gets zeros from then on, which it soon
    /// refuses.
    pub(super) failure: Option<Error>,
}

impl<'a> Stream<'a> {
    pub(super) fn new(read_at: ReadAt<'a>, len: usize, weights: Weights) -> Self {
        let mut stream =
            Self { read_at, weights, position: 0, len, window: Vec::new(), window_start: 0, failure: None };
        stream.refill();
        stream
    }

    fn refill(&mut self) {
        self.window_start = self.position;
        self.window.resize(self.remaining().min(WINDOW), 0);
        if self.failure.is_none() {
            self.failure = (self.read_at)(self.position, &mut self.window).err();
        }
        if self.failure.is_some() {
            self.window.fill(0);
        }
    }
}

impl Buf for Stream<'_> {
    fn remaining(&self) -> usize {
        self.len - self.position
    }

    fn chunk(&self) -> &[u8] {
        &self.window[self.position - self.window_start..]
    }

    fn advance(&mut self, count: usize) {
        self.position += count.min(self.remaining());
        if self.position - self.window_start >= self.window.len() {
            self.refill();
        }
    }

    fn copy_to_bytes(&mut self, len: usize) -> Bytes {
        if len < LARGE {
            let mut bytes = vec![0; len];
            self.copy_to_slice(&mut bytes);
            return bytes.into();
        }
        let mut bytes = Bytes::new();
        if self.weights == Weights::Read && self.failure.is_none() {
            match aligned(self.read_at, self.position, len) {
                Ok(read) => bytes = read,
                Err(error) => self.failure = Some(error),
            }
        }
        self.advance(len);
        bytes
    }
}
