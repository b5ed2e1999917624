//! Reading safetensors files and sets of shards.

use std::collections::BTreeSet;
use std::ops::Range;
use std::path::{Component, Path};

use gannet_core::ir::Spec;
use gannet_core::{ErrorKind, Result};
use serde_json::{Map, Value};

use super::{DTYPES, MAX_HEADER_BYTES, METADATA};
use crate::Archive;
use crate::detect::mismatch;
use crate::encoding::Encoding;
use crate::file::Place;

/// Reads a safetensors file, the `.json` index of a sharded one, or a folder with `model.safetensors` or its index.
///
/// The tensors are views of the memory-mapped file unless they are unaligned, so loading takes no time and their pages
/// are read as they are used. While they live the file may be deleted or replaced, as gannet does when it saves, but
/// not rewritten in place. `I8`, `I16` and `U16` load as `i32`, and `U32` and `U64` as `i64`.
pub fn load_safetensors(path: impl AsRef<Path>) -> Result<Archive> {
    read(Place { op: "load_safetensors", path: path.as_ref() })
}

pub(crate) fn read(place: Place) -> Result<Archive> {
    if place.path.is_dir() {
        let mut paths =
            ["model.safetensors", "model.safetensors.index.json"].into_iter().map(|name| place.path.join(name));
        let missing = || place.error(ErrorKind::Io, "this folder holds neither model.safetensors nor its index");
        return read(Place { path: &paths.find(|path| path.is_file()).ok_or_else(missing)?, ..place });
    }
    if place.path.extension().is_some_and(|extension| extension == "json") {
        read_shards(place, read_file)
    } else {
        read_file(place)
    }
}

fn json_object(place: Place, what: &str, text: &[u8]) -> Result<Map<String, Value>> {
    require!(place, text.len() <= MAX_HEADER_BYTES, "the {what} is longer than {MAX_HEADER_BYTES} bytes");
    serde_json::from_slice(text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text))
        .map_err(|cause| place.malformed(format_args!("the {what} is not a JSON object: {cause}")))
}

pub(crate) fn read_shards(place: Place, read_file: fn(Place) -> Result<Archive>) -> Result<Archive> {
    let index = json_object(place, "index", &place.map()?)?;
    let map = index.get("weight_map").and_then(Value::as_object);
    let map = map.ok_or_else(|| place.malformed("this is not an index of shards: it has no weight_map"))?;
    let mut shards = BTreeSet::new();
    for (name, shard) in map {
        let inside = |shard: &&str| {
            Path::new(shard).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
        };
        let outside = || place.malformed(format_args!("{name:?} is in {shard}, which is not a file beside the index"));
        shards.insert(shard.as_str().filter(inside).ok_or_else(outside)?);
    }
    let mut whole = Archive::default();
    for shard in shards {
        let part = read_file(Place { path: &place.path.with_file_name(shard), ..place })?;
        whole
            .tensors
            .extend(part.tensors.into_iter().filter(|(name, _)| map.get(name).is_some_and(|file| file == shard)));
        whole.metadata.extend(part.metadata);
    }
    for (name, shard) in map {
        require!(place, whole.tensors.contains_key(name), "{name:?} is listed in {shard}, which does not hold it");
    }
    Ok(whole)
}

pub(crate) fn read_file(place: Place) -> Result<Archive> {
    let bytes = place.map()?;
    let file: &[u8] = &bytes;
    let Some((&length, rest)) =
        file.split_first_chunk::<8>().filter(|(_, rest)| rest.trim_ascii_start().starts_with(b"{"))
    else {
        let cause = mismatch(file);
        return Err(place.malformed(format_args!("this is not a safetensors file: {cause}")));
    };
    let length = usize::try_from(u64::from_le_bytes(length)).unwrap_or(usize::MAX);
    require!(
        place,
        length <= rest.len(),
        "the file is truncated or corrupt: a header of {length} bytes in {}",
        file.len()
    );
    let (mut header, data) = (json_object(place, "header", &rest[..length])?, 8 + length..file.len());

    let mut archive = Archive::default();
    if let Some(Value::Object(notes)) = header.remove(METADATA) {
        let text = |note: Value| note.as_str().map_or_else(|| note.to_string(), String::from);
        archive.metadata = notes.into_iter().map(|(name, note)| (name, text(note))).collect();
    }
    let mut entries = Vec::with_capacity(header.len());
    for (name, entry) in &header {
        entries.push((name, Entry::parse(place, name, entry, &data)?));
    }
    place.expect_disjoint(entries.iter().map(|(name, entry)| (name.as_str(), entry.bytes.clone())).collect())?;
    for (name, entry) in entries {
        archive.tensors.insert(name.clone(), entry.encoding.read(place, &bytes, entry.bytes.start, &entry.spec)?);
    }
    Ok(archive)
}

struct Entry {
    spec: Spec,
    bytes: Range<usize>,
    encoding: Encoding,
}

impl Entry {
    fn parse(place: Place, name: &str, entry: &Value, data: &Range<usize>) -> Result<Self> {
        let sizes = |key: &str| {
            let size = |value: &Value| usize::try_from(value.as_u64()?).ok();
            entry.get(key)?.as_array()?.iter().map(size).collect::<Option<Vec<_>>>()
        };
        let (Some(dtype), Some(shape), Some(&[start, end])) =
            (entry.get("dtype").and_then(Value::as_str), sizes("shape"), sizes("data_offsets").as_deref())
        else {
            return Err(place.malformed(format_args!("{name:?} lacks a valid dtype, shape or data_offsets")));
        };
        let encoding = match (dtype, DTYPES.iter().find(|known| known.0 == dtype)) {
            (_, Some(known)) => Some(Encoding::of(known.1)),
            ("I8", _) => Encoding::integer(1, false),
            ("I16", _) => Encoding::integer(2, false),
            ("U16", _) => Encoding::integer(2, true),
            ("U32", _) => Encoding::integer(4, true),
            ("U64", _) => Encoding::integer(8, true),
            _ => None,
        };
        let lacking = || place.error(ErrorKind::Unsupported, format_args!("{name:?} is {dtype:?}, which gannet lacks"));
        let encoding = encoding.ok_or_else(lacking)?;
        let spec = Spec::packed(place.op, &shape, encoding.dtype)
            .map_err(|cause| place.malformed(format_args!("{name:?}: {}", cause.message())))?;
        let needed = spec.layout.numel().saturating_mul(encoding.size);
        let fits = end.checked_sub(start) == Some(needed);
        require!(place, fits, "{name:?} is {shape:?}, which takes {needed} bytes, but lies at {start}..{end}");
        require!(place, end <= data.len(), "the file is truncated: {name:?} ends at byte {end} of {}", data.len());
        Ok(Self { spec, bytes: data.start + start..data.start + end, encoding })
    }
}
