//! A part of a file that is read from its start to its end: a tensor's bytes, or a member of a zip archive.

use std::io::{self, BufReader, Read};
use std::ops::Range;

use flate2::Crc;
use flate2::bufread::DeflateDecoder;
use gannet_core::ir::Spec;
use gannet_core::{Result, Tensor};
use rawzip::{FileReader, RangeReader};

use crate::file::Place;
use crate::input::{Access, Input};

/// The bytes that are held at a time of what is converted, or only checked.
pub(crate) const PIECE: usize = 1 << 20;

pub(crate) struct Stream<'a> {
    pub input: &'a Input<'a>,
    /// What errors name.
    pub place: Place<'a>,
    /// The bytes that are yet to come.
    pub left: usize,
    /// Whether a tensor in it gets no elements.
    pub is_outline: bool,
    source: Source<'a>,
    /// The checksum so far, and what it must come to.
    checksum: Option<(Crc, u32)>,
}

enum Source<'a> {
    /// The place of the next byte in the file.
    Plain(usize),
    Deflated {
        decoder: Box<DeflateDecoder<BufReader<RangeReader<&'a FileReader>>>>,
        len: usize,
    },
}

impl<'a> Stream<'a> {
    pub fn plain(input: &'a Input<'a>, range: Range<usize>) -> Self {
        Self::new(input, range.len(), Source::Plain(range.start))
    }

    /// The `len` bytes that those in `range` expand to.
    pub fn deflated(input: &'a Input<'a>, range: Range<usize>, len: usize) -> Self {
        let stored = RangeReader::new(&input.reader, range.start as u64..range.end as u64);
        let decoder = Box::new(DeflateDecoder::new(BufReader::new(stored)));
        Self::new(input, len, Source::Deflated { decoder, len })
    }

    fn new(input: &'a Input<'a>, left: usize, source: Source<'a>) -> Self {
        Self { input, place: input.place, left, is_outline: input.access == Access::Outline, source, checksum: None }
    }

    /// Makes [`Self::finish`] fail unless the bytes have this CRC-32.
    pub fn expect_checksum(&mut self, checksum: u32) {
        self.checksum = Some((Crc::new(), checksum));
    }

    pub fn read(&mut self, target: &mut [u8]) -> Result<()> {
        let place = self.place;
        self.take(target.len())?;
        match &mut self.source {
            Source::Plain(at) => {
                self.input.read_at(*at, target)?;
                *at += target.len();
            }
            Source::Deflated { decoder, len } => decoder.read_exact(target).map_err(|cause| match cause.kind() {
                io::ErrorKind::UnexpectedEof => wrong_length(place, *len),
                _ => corrupt(place, cause),
            })?,
        }
        if let Some((crc, _)) = &mut self.checksum {
            crc.update(target);
        }
        Ok(())
    }

    pub fn bytes(&mut self, len: usize) -> Result<Vec<u8>> {
        let mut bytes = self.place.zeroed(len)?;
        self.read(&mut bytes)?;
        Ok(bytes)
    }

    /// Passes over bytes, and reads them only if they must be expanded or checked.
    pub fn skip(&mut self, len: usize) -> Result<()> {
        if let (Source::Plain(at), None) = (&mut self.source, &self.checksum) {
            *at = at.saturating_add(len);
            return self.take(len);
        }
        let mut scratch = self.place.zeroed(len.min(PIECE))?;
        (0..len).step_by(PIECE).try_for_each(|done| self.read(&mut scratch[..PIECE.min(len - done)]))
    }

    /// A view of the next elements, if they can stay in a mapped file.
    pub fn view(&self, spec: &Spec) -> Option<Tensor> {
        if let Source::Plain(at) = self.source { self.input.view(at, spec) } else { None }
    }

    /// Checks the length and the checksum of the whole.
    pub fn finish(mut self) -> Result<()> {
        let place = self.place;
        self.skip(self.left)?;
        if let Source::Deflated { decoder, len } = &mut self.source
            && decoder.read(&mut [0]).map_err(|cause| corrupt(place, cause))? > 0
        {
            return Err(wrong_length(place, *len));
        }
        let matches = self.checksum.is_none_or(|(crc, wanted)| crc.sum() == wanted);
        require!(place, matches, "it is corrupt: its checksum does not match");
        Ok(())
    }

    fn take(&mut self, len: usize) -> Result<()> {
        require!(
            self.place,
            len <= self.left,
            "the file is truncated: {len} bytes are needed, and {} remain",
            self.left
        );
        self.left -= len;
        Ok(())
    }
}

fn wrong_length(place: Place, len: usize) -> gannet_core::Error {
    place.malformed(format_args!("it does not expand to the {len} bytes that it claims"))
}

fn corrupt(place: Place, cause: io::Error) -> gannet_core::Error {
    match cause.raw_os_error() {
        Some(_) => place.io(cause),
        None => place.malformed(format_args!("it is corrupt: {cause}")),
    }
}
