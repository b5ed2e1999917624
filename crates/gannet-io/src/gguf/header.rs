//! Reading a file's notes and its table of tensors. No count is believed before its items have been read.

use std::io::{BufReader, Read};

use gannet_core::ir::kernels::MAX_RANK;
use gannet_core::{ErrorKind, Result};
use rawzip::{FileReader, RangeReader};

use super::note::{BOOL, LIST, TEXT};
use super::{ALIGNMENT, DEFAULT_ALIGNMENT, GgufNote, MAGIC, Notes};

use crate::file::Place;
use crate::input::Input;

/// Real headers take up to some 20 MB, for a million tokens and merges.
pub(super) const MAX_BYTES: usize = 100_000_000;
const MAX_VALUES: usize = 1 << 22;
const MAX_TENSORS: usize = 1 << 16;
/// How deep lists may be nested.
const MAX_DEPTH: usize = 8;
const MAX_ALIGNMENT: u32 = 1 << 20;

pub(super) struct Header {
    pub notes: Notes,
    pub entries: Vec<Entry>,
    /// Where the tensors' offsets count from.
    pub data: usize,
}

pub(super) struct Entry {
    pub name: String,
    /// With the longest stride first.
    pub shape: Vec<usize>,
    pub code: u32,
    pub offset: usize,
}

struct Reader<'a> {
    place: Place<'a>,
    source: BufReader<RangeReader<&'a FileReader>>,
    position: usize,
    len: usize,
    values_left: usize,
}

pub(super) fn read(input: &Input) -> Result<Header> {
    let place = input.place;
    require!(place, input.head.starts_with(MAGIC), "this is not a GGUF file: it does not start with \"GGUF\"");
    let source = BufReader::new(RangeReader::new(&input.reader, MAGIC.len() as u64..input.len as u64));
    let mut reader = Reader { place, source, position: MAGIC.len(), len: input.len, values_left: MAX_VALUES };
    match reader.word()? {
        2 | 3 => {}
        version if version.swap_bytes() <= 3 && version > 0 => {
            return Err(place.error(ErrorKind::Unsupported, "it is big-endian; convert it with gguf-convert-endian"));
        }
        version => {
            return Err(place.error(ErrorKind::Unsupported, format_args!("it is GGUF version {version}, not 2 or 3")));
        }
    }
    let tensors = reader.count("tensors")?;
    let note_count = reader.count("notes")?;
    require!(place, tensors <= MAX_TENSORS, "it lists {tensors} tensors, which are more than {MAX_TENSORS}");

    let mut notes = Notes::new();
    for _ in 0..note_count {
        let name = reader.text("a note's name")?;
        let code = reader.word()?;
        let note = reader.note(code, &format!("the note {name:.100}"), 0)?;
        require!(place, !notes.contains_key(&name), "it has the note {name:.100} twice");
        notes.insert(name, note);
    }
    let entries = (0..tensors).map(|_| reader.entry()).collect::<Result<_>>()?;
    Ok(Header { data: reader.position.next_multiple_of(alignment(place, &notes)?), notes, entries })
}

/// What the tensors' places are multiples of.
pub(super) fn alignment(place: Place, notes: &Notes) -> Result<usize> {
    match notes.get(ALIGNMENT) {
        None => Ok(DEFAULT_ALIGNMENT),
        Some(&GgufNote::U32(bytes @ ..=MAX_ALIGNMENT)) if bytes.is_power_of_two() => Ok(bytes as usize),
        Some(other) => Err(place.malformed(format_args!(
            "{ALIGNMENT} is {:.100}, not a power of two up to 2^20 as u32",
            other.to_string()
        ))),
    }
}

impl Reader<'_> {
    /// Fails unless the header can have so many more bytes.
    fn expect(&self, bytes: usize) -> Result<()> {
        let position = self.position;
        let len = self.len;
        require!(
            self.place,
            bytes <= len - position,
            "the file is truncated or corrupt: byte {position} of {len} begins {bytes} more"
        );
        require!(self.place, position + bytes <= MAX_BYTES, "the header is longer than {MAX_BYTES} bytes");
        Ok(())
    }

    fn fill(&mut self, target: &mut [u8]) -> Result<()> {
        self.expect(target.len())?;
        self.position += target.len();
        self.source.read_exact(target).map_err(|cause| self.place.io(cause))
    }

    /// So many bytes, and zeros after them.
    fn bytes(&mut self, len: usize) -> Result<[u8; 8]> {
        let mut bytes = [0; 8];
        self.fill(&mut bytes[..len]).map(|()| bytes)
    }

    fn word(&mut self) -> Result<u32> {
        Ok(u64::from_le_bytes(self.bytes(4)?) as u32)
    }

    fn size(&mut self) -> Result<usize> {
        Ok(u64::from_le_bytes(self.bytes(8)?).try_into().unwrap_or(usize::MAX))
    }

    /// The number of some `items`, which count against the limit on values.
    fn count(&mut self, items: &str) -> Result<usize> {
        let count = self.size()?;
        require!(
            self.place,
            count <= self.len - self.position,
            "the file is truncated or corrupt: it cannot hold {count} {items}"
        );
        require!(self.place, count <= self.values_left, "the header has more than {MAX_VALUES} values");
        self.values_left -= count;
        Ok(count)
    }

    fn text(&mut self, what: &str) -> Result<String> {
        let len = self.size()?;
        self.expect(len)?;
        let mut bytes = self.place.zeroed(len)?;
        self.fill(&mut bytes)?;
        String::from_utf8(bytes).map_err(|cause| self.place.malformed(format_args!("{what} is not UTF-8: {cause}")))
    }

    fn note(&mut self, code: u32, what: &str, depth: usize) -> Result<GgufNote> {
        match code {
            BOOL => Ok(GgufNote::Bool(self.bytes(1)?[0] != 0)),
            TEXT => self.text(what).map(GgufNote::Text),
            LIST => {
                require!(self.place, depth < MAX_DEPTH, "{what} has lists more than {MAX_DEPTH} deep");
                let code = self.word()?;
                let count = self.count("items of a list")?;
                (0..count).map(|_| self.note(code, what, depth + 1)).collect::<Result<_>>().map(GgufNote::List)
            }
            _ => {
                let unknown = || self.place.malformed(format_args!("{what} has the unknown type {code}"));
                let (size, decode) = GgufNote::number_with(code).ok_or_else(unknown)?;
                self.bytes(size).map(decode)
            }
        }
    }

    fn entry(&mut self) -> Result<Entry> {
        let name = self.text("a tensor's name")?;
        let rank = self.word()?;
        require!(self.place, rank as usize <= MAX_RANK, "{name:.100} has {rank} axes");
        let mut shape = (0..rank).map(|_| self.size()).collect::<Result<Vec<_>>>()?;
        shape.reverse();
        Ok(Entry { name, shape, code: self.word()?, offset: self.size()? })
    }
}
