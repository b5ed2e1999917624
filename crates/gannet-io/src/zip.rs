//! The members of a zip archive, checked before any is expanded.

use std::collections::BTreeMap;
use std::io::Read;
use std::ops::Range;
use std::path::PathBuf;

use gannet_core::{ErrorKind, Result};
use rawzip::{CompressionMethod, MAX_CENTRAL_DIRECTORY_RECORD_SIZE, ZipLocator};

use crate::file::Place;
use crate::input::Input;
use crate::stream::Stream;

/// An archive may expand to this many bytes, plus [`MAX_RATIO`] times its own length.
const FREE_BYTES: u64 = 1 << 30;
const MAX_RATIO: u64 = 100;
/// The most that the deflate format can shrink anything.
const DEFLATE_RATIO: u64 = 1032;

pub(crate) struct Zip<'a> {
    pub input: &'a Input<'a>,
    pub comment: Vec<u8>,
    members: BTreeMap<String, Member>,
}

struct Member {
    stored: Range<usize>,
    /// `None` if it is encrypted.
    method: Option<CompressionMethod>,
    len: usize,
    crc: u32,
}

impl<'a> Zip<'a> {
    pub fn open(input: &'a Input<'a>) -> Result<Self> {
        let place = input.place;
        let broken = |cause| place.malformed(format_args!("the zip archive is truncated or corrupt: {cause}"));
        let mut buffer = place.zeroed(MAX_CENTRAL_DIRECTORY_RECORD_SIZE)?;
        let archive = ZipLocator::new().locate_in_reader(&input.reader, &mut buffer, input.len as u64);
        let archive = archive.map_err(|(_, cause)| broken(cause))?;
        let mut records = archive.entries(&mut buffer);
        let mut members = BTreeMap::new();
        let mut total = 0u64;
        let mut count = 0;
        while let Some(record) = records.next_entry().map_err(broken)? {
            let name = String::from_utf8_lossy(record.file_path().as_ref()).into_owned();
            count += 1;
            // macOS adds these when it compresses a folder.
            if record.is_dir() || name.starts_with("__MACOSX/") || name.ends_with(".DS_Store") {
                continue;
            }
            let method = (!record.flags().is_encrypted()).then(|| record.compression_method());
            let len = record.uncompressed_size_hint();
            let (start, end) = archive.get_entry(record.wayfinder()).map_err(broken)?.compressed_data_range();
            require!(place, end <= input.len as u64, "the zip archive is truncated or corrupt: {name:?} leaves it");
            let possible = match method {
                Some(CompressionMethod::STORE) => len == end - start,
                Some(CompressionMethod::DEFLATE) => len <= (end - start).saturating_mul(DEFLATE_RATIO),
                _ => true,
            };
            require!(place, possible, "{name:?} claims {len} bytes, which its {} in the file cannot hold", end - start);
            require!(place, !members.contains_key(&name), "the zip archive holds {name:?} twice");
            total = total.saturating_add(len);
            let len = usize::try_from(len).unwrap_or(usize::MAX);
            members.insert(name, Member { stored: start as usize..end as usize, method, len, crc: record.crc32() });
        }
        let listed = archive.entries_hint();
        require!(place, count >= listed, "the zip archive is corrupt: it lists {listed} members and has {count}");
        let limit = FREE_BYTES.saturating_add(MAX_RATIO.saturating_mul(input.len as u64));
        require!(
            place,
            total <= limit,
            "it would expand to {total} bytes, past the limit of {limit}; store it uncompressed"
        );
        place.expect_disjoint(members.iter().map(|(name, member)| (name.as_str(), member.stored.clone())).collect())?;
        let mut comment = Vec::new();
        archive.comment().read_to_end(&mut comment).map_err(|cause| place.io(cause))?;
        Ok(Self { input, comment, members })
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.members.keys().map(String::as_str)
    }

    /// What `read` makes of a member, or the cause if gannet lacks something for that. The member is checked to its
    /// end either way, so that damage is not taken for an unknown type.
    pub fn read<T>(&self, name: &str, read: impl FnOnce(&mut Stream) -> Result<T>) -> Result<Result<T, String>> {
        let absent = || self.input.place.malformed(format_args!("the zip archive lacks {name:?}"));
        let member = self.members.get(name).ok_or_else(absent)?;
        let path = PathBuf::from(format!("{}/{}", self.input.place.path.display(), name.escape_debug()));
        let mut stream = match member.method {
            Some(CompressionMethod::STORE) => Stream::plain(self.input, member.stored.clone()),
            Some(CompressionMethod::DEFLATE) => Stream::deflated(self.input, member.stored.clone(), member.len),
            _ => return Ok(Err("it is encrypted, or compressed otherwise than by deflate".into())),
        };
        let place = Place { path: &path, ..self.input.place };
        stream.place = place;
        // PyTorch can be told to leave the checksums at zero.
        if member.crc != 0 {
            stream.expect_checksum(member.crc);
        }
        let outcome = place.or_lacking(read(&mut stream))?;
        stream.finish()?;
        Ok(outcome)
    }

    /// The whole of a member without which the file cannot be read.
    pub fn bytes(&self, name: &str) -> Result<Vec<u8>> {
        let bytes = self.read(name, |stream| stream.bytes(stream.left))?;
        bytes.map_err(|cause| self.input.place.error(ErrorKind::Unsupported, format_args!("{name:?}: {cause}")))
    }
}
