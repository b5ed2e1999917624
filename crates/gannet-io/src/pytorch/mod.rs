//! What `torch.save` writes: a pickle, and the storages that its tensors view.

mod extent;
mod flatten;
mod numpy;
mod pickle;
mod tensor;

use std::collections::HashMap;

use gannet_core::Result;

use self::pickle::{Fault, Pickle, Value};
use self::tensor::{Storage, Storages, read_storage};
use crate::Archive;
use crate::encoding::Encoding;
use crate::input::Input;
use crate::stream::Stream;
use crate::zip::Zip;

/// The number that the first pickle of the format from before PyTorch 1.6 holds, as it is spelled there.
const LEGACY_MAGIC: &[u8] = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19.";

/// How much of a file in that format is first taken to hold its pickles.
const FIRST_GUESS: usize = 1 << 20;

/// The folder of a zip archive's `member`, if that is PyTorch's pickle.
pub(crate) fn folder_of_pickle(member: &str) -> Option<&str> {
    member.strip_suffix("data.pkl").filter(|folder| folder.is_empty() || folder.ends_with('/'))
}

pub(crate) fn read_zip(zip: &Zip, folder: &str) -> Result<Archive> {
    let input = zip.input;
    let order = format!("{folder}byteorder");
    let big_endian = zip.names().any(|name| name == order) && zip.bytes(&order)? == b"big";
    let bytes = zip.bytes(&format!("{folder}data.pkl"))?;
    let pickle = Pickle::parse(&mut &bytes[..], input.len).map_err(|fault| fault.at(input.place))?;
    let read = |key: &str, encoding: Encoding| {
        zip.read(&format!("{folder}data/{key}"), |stream| read_storage(stream, encoding.big_endian(big_endian)))
    };
    flatten::flatten(input.place, &pickle, Storages::new(input, &read))
}

pub(crate) fn is_legacy(file: &[u8]) -> bool {
    file.starts_with(&[0x80]) && file.windows(LEGACY_MAGIC.len()).take(12).any(|window| window == LEGACY_MAGIC)
}

/// Five pickles (a magic number, a version, the writer's system, the object, and its storages' keys), and then each
/// storage after its length.
pub(crate) fn read_legacy(input: &Input) -> Result<Archive> {
    // Only parsing the pickles shows where they end, so ever more of the file is tried.
    let mut len = FIRST_GUESS.min(input.len);
    loop {
        let start = input.bytes(0..len)?;
        let mut rest = &start[..];
        let pickles = (0..5).map(|_| Pickle::parse(&mut rest, input.len)).collect::<Result<Vec<_>, _>>();
        match pickles {
            Ok(pickles) => return read_storages(input, &pickles[3], &pickles[4], len - rest.len()),
            Err(Fault::Truncated) if len < input.len => len = len.saturating_mul(4).min(input.len),
            Err(fault) => return Err(fault.at(input.place)),
        }
    }
}

/// The rest of a legacy file, whose storages lie from `start` on in the order of `keys`.
fn read_storages(input: &Input, pickle: &Pickle, keys: &Pickle, start: usize) -> Result<Archive> {
    let place = input.place;
    let mut storages = HashMap::new();
    for value in &pickle.values {
        // A pickled module refers to its class's source in the same way.
        if let Value::Persistent(id) = *value
            && let Some(storage) = Storage::parse(pickle, id)
        {
            storages.insert(storage.key, storage);
        }
    }
    let mut ranges = HashMap::new();
    let mut at = start;
    let unlisted = || place.malformed("the list of storages is corrupt");
    for &key in keys.sequence(keys.root).ok_or_else(unlisted)? {
        let storage = tensor::key(keys, key).and_then(|key| storages.get(key)).ok_or_else(unlisted)?;
        let mut count = [0; 8];
        input.read_at(at, &mut count)?;
        let count = usize::try_from(u64::from_le_bytes(count)).unwrap_or(usize::MAX);
        let end = count.saturating_mul(storage.element_size(place)?).saturating_add(at + 8);
        require!(place, end <= input.len, "the file is truncated inside storage {:?}", storage.key);
        ranges.insert(storage.key, at + 8..end);
        at = end;
    }
    require!(place, at == input.len, "the file is corrupt: {} bytes follow its last storage", input.len - at);
    let read = |key: &str, encoding: Encoding| {
        let mut stream = Stream::plain(input, ranges.get(key).ok_or_else(unlisted)?.clone());
        place.or_lacking(read_storage(&mut stream, encoding))
    };
    flatten::flatten(place, pickle, Storages::new(input, &read))
}
