//! Reading safetensors files.

use std::ops::Range;
use std::path::Path;

use gannet_core::{BlockFormat, ErrorKind, QuantizedMatrix, Result, Tensor};
use serde_json::{Map, Value};

use super::{DTYPES, MAX_HEADER_BYTES, METADATA, read_shards};

use crate::encoding::{Encoding, packed};
use crate::file::Place;
use crate::input::Input;
use crate::stream::Stream;
use crate::{Archive, blocks};

/// Reads a safetensors file, the `.json` index of a sharded one, or a folder with `model.safetensors` or its index.
///
/// The tensors are read as by [`load`](crate::load). `I16` and `U16` load as `i32`, and `U32` and `U64` as `i64`.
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
        Input::read(place, |index| read_shards(index, read_file))
    } else {
        Input::read(place, read_file)
    }
}

/// The object in a `range` of the file, which users know as `what`.
pub(super) fn json_object(input: &Input, what: &str, range: Range<usize>) -> Result<Map<String, Value>> {
    require!(input.place, range.len() <= MAX_HEADER_BYTES, "the {what} is longer than {MAX_HEADER_BYTES} bytes");
    let text = input.bytes(range)?;
    serde_json::from_slice(text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&text))
        .map_err(|cause| input.place.malformed(format_args!("the {what} is not a JSON object: {cause}")))
}

pub(crate) fn read_file(input: &Input) -> Result<Archive> {
    let place = input.place;
    let start = input.head.split_first_chunk::<8>().filter(|(_, rest)| rest.trim_ascii_start().starts_with(b"{"));
    let Some((&length, _)) = start else {
        return Err(place.malformed("this is not a safetensors file: it does not start with a header"));
    };
    let length = usize::try_from(u64::from_le_bytes(length)).unwrap_or(usize::MAX);
    let fits = length <= input.len - 8;
    require!(place, fits, "the file is truncated or corrupt: a header of {length} bytes in {}", input.len);
    let mut header = json_object(input, "header", 8..8 + length)?;
    let data = 8 + length..input.len;

    let mut archive = Archive::default();
    if let Some(Value::Object(notes)) = header.remove(METADATA) {
        let text = |note: Value| note.as_str().map_or_else(|| note.to_string(), String::from);
        archive.metadata.extend(notes.into_iter().map(|(name, note)| (name, text(note))));
    }
    let forms = blocks::take_forms(place, &mut archive.metadata)?;
    let mut entries = Vec::with_capacity(header.len());
    for (name, entry) in &header {
        entries.push((name, Entry::parse(place, name, entry, &data)?));
    }
    place.expect_disjoint(entries.iter().map(|(name, entry)| (name.as_str(), entry.bytes.clone())).collect())?;
    // In the file's order, which a disk reads fastest.
    gannet_core::ir::base::sort_by_number(&mut entries, |(_, entry)| entry.bytes.start as u64);
    for (name, entry) in entries {
        match forms.get(name) {
            Some(&form) => drop(archive.quantized.insert(name.clone(), entry.read_blocks(input, name, form)?)),
            None => archive.add(name, place.or_lacking(entry.read(input))?),
        }
    }
    Ok(archive)
}

struct Entry<'a> {
    dtype: &'a str,
    shape: Vec<usize>,
    bytes: Range<usize>,
}

impl<'a> Entry<'a> {
    fn parse(place: Place, name: &str, entry: &'a Value, data: &Range<usize>) -> Result<Self> {
        let sizes = |key: &str| {
            let size = |value: &Value| usize::try_from(value.as_u64()?).ok();
            entry.get(key)?.as_array()?.iter().map(size).collect::<Option<Vec<_>>>()
        };
        let (Some(dtype), Some(shape), Some(&[start, end])) =
            (entry.get("dtype").and_then(Value::as_str), sizes("shape"), sizes("data_offsets").as_deref())
        else {
            return Err(place.malformed(format_args!("{name:?} lacks a valid dtype, shape or data_offsets")));
        };
        require!(place, start <= end, "{name:?} lies at {start}..{end}");
        if let Some(encoding) = encoding(dtype) {
            let needed = shape.iter().try_fold(encoding.size, |bytes, &len| bytes.checked_mul(len));
            let endless = || place.malformed(format_args!("{name:?} has more elements than can be addressed"));
            let needed = needed.ok_or_else(endless)?;
            let fits = end - start == needed;
            require!(place, fits, "{name:?} is {shape:?}, which takes {needed} bytes, but lies at {start}..{end}");
        }
        require!(place, end <= data.len(), "the file is truncated: {name:?} ends at byte {end} of {}", data.len());
        Ok(Self { dtype, shape, bytes: data.start + start..data.start + end })
    }

    fn read_blocks(
        self,
        input: &Input,
        name: &str,
        (format, is_transposed): (BlockFormat, bool),
    ) -> Result<QuantizedMatrix> {
        let fits =
            matches!(self.shape[..], [_, bytes] if bytes.is_multiple_of(format.block_bytes())) && self.dtype == "U8";
        require!(input.place, fits, "{name:?} is not rows of {format} blocks, as a note says");
        let shape = [self.shape[0], (self.shape[1] / format.block_bytes()).saturating_mul(format.block_len())];
        let matrix = blocks::read(input, self.bytes.start, format, &shape)?;
        Ok(if is_transposed { matrix.t() } else { matrix })
    }

    fn read(self, input: &Input) -> Result<Tensor> {
        let place = input.place;
        let lacking =
            || place.error(ErrorKind::Unsupported, format_args!("it is {:.64}, which gannet lacks", self.dtype));
        let encoding = encoding(self.dtype).ok_or_else(lacking)?;
        encoding.read(&mut Stream::plain(input, self.bytes), &packed(place, &self.shape, encoding.dtype)?)
    }
}

fn encoding(dtype: &str) -> Option<Encoding> {
    match dtype {
        "I16" => Encoding::integer(2, false),
        "U16" => Encoding::integer(2, true),
        "U32" => Encoding::integer(4, true),
        "U64" => Encoding::integer(8, true),
        _ => DTYPES.iter().find(|known| known.0 == dtype).map(|known| Encoding::of(known.1)),
    }
}
