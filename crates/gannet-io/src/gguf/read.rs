//! Reading a file's tensors, and the parts of a split one.

use std::ops::Range;

use gannet_core::Result;

use super::header::{self, Entry, Header};
use super::types::Type;
use super::{Gguf, GgufNote, Notes, PART_COUNT, PART_NUMBER, PART_TENSORS, gguf_parts};
use crate::encoding::packed;
use crate::file::Place;
use crate::input::{Access, Input};
use crate::stream::Stream;
use crate::{Archive, blocks};

/// A tensor of up to this many bytes may be a setting, so even an outline has its elements.
const MAX_SETTING_BYTES: usize = 2048;

pub(crate) fn read(place: Place, access: Access) -> Result<Gguf> {
    let mut whole = Gguf::default();
    // Of a part, only the notes are wanted yet.
    let count = Input::read_with(place, access, |input| {
        let header = header::read(input)?;
        let count = header.notes.get(PART_COUNT).and_then(GgufNote::as_integer).unwrap_or(1);
        if count <= 1 {
            add_tensors(input, &header, &mut whole.weights)?;
            whole.notes = header.notes;
        }
        Ok(count)
    })?;
    if count > 1 {
        whole = read_parts(place, access, count)?;
    }
    whole.notes.retain(|name, _| ![PART_NUMBER, PART_COUNT, PART_TENSORS].contains(&name.as_str()));
    Ok(whole)
}

fn read_parts(place: Place, access: Access, count: i64) -> Result<Gguf> {
    let names = place.path.file_name().and_then(|name| gguf_parts(name.to_str()?));
    let names = names.filter(|names| names.len() as i64 == count).ok_or_else(|| {
        place.malformed(format_args!("it is one of {count} parts, whose names must end like -00001-of-{count:05}.gguf"))
    })?;
    let number = |notes: &Notes, name: &str| notes.get(name).and_then(GgufNote::as_integer);
    let mut whole = Gguf::default();
    for (index, name) in (0..).zip(&names) {
        let place = Place { path: &place.path.with_file_name(name), ..place };
        Input::read_with(place, access, |input| {
            let header = header::read(input)?;
            let is_right =
                [PART_NUMBER, PART_COUNT].map(|name| number(&header.notes, name)) == [Some(index), Some(count)];
            require!(place, is_right, "it is not part {} of {count}, as its name says", index + 1);
            add_tensors(input, &header, &mut whole.weights)?;
            if index == 0 {
                whole.notes = header.notes;
            }
            Ok(())
        })?;
    }
    let found = whole.weights.names().count() as i64;
    let listed = number(&whole.notes, PART_TENSORS).unwrap_or(found);
    require!(place, listed == found, "its parts should have {listed} tensors, and have {found}");
    Ok(whole)
}

/// Where `entry` lies in the file. It is empty if its type is unknown.
fn bytes_of(input: &Input, header: &Header, entry: &Entry) -> Result<Range<usize>> {
    let place = input.place;
    let name = &entry.name;
    let shape = &entry.shape;
    let Some([block_len, block_bytes]) = Type::with(entry.code).and_then(Type::block) else { return Ok(0..0) };
    let is_whole = shape.last().unwrap_or(&1).is_multiple_of(block_len);
    require!(place, is_whole, "{name:.100} is {shape:?}, whose rows are not whole blocks of {block_len}");
    let elements = shape.iter().fold(1usize, |count, &len| count.saturating_mul(len));
    let start = header.data.saturating_add(entry.offset);
    let end = start.saturating_add((elements / block_len).saturating_mul(block_bytes));
    require!(
        place,
        end <= input.len || elements == 0,
        "the file is truncated or corrupt: {name:.100} ends at byte {end} of {}",
        input.len
    );
    Ok(start..end)
}

fn add_tensors(input: &Input, header: &Header, archive: &mut Archive) -> Result<()> {
    let place = input.place;
    let mut entries =
        header.entries.iter().map(|entry| Ok((entry, bytes_of(input, header, entry)?))).collect::<Result<Vec<_>>>()?;
    place.expect_disjoint(entries.iter().map(|(entry, bytes)| (entry.name.as_str(), bytes.clone())).collect())?;
    // In the file's order, which a disk reads fastest.
    gannet_core::ir::base::sort_by_number(&mut entries, |(_, bytes)| bytes.start as u64);
    for (Entry { name, shape, code, .. }, bytes) in entries {
        require!(place, !archive.has(name), "it has {name:.100} twice");
        let lacking = |kind: &str| format!("it is {kind}, which gannet lacks");
        match Type::with(*code) {
            None => archive.add(name, Err(lacking(&format!("of type {code}")))),
            Some(Type::Lacking(kind)) => archive.add(name, Err(lacking(kind))),
            Some(Type::Blocks(format)) if shape.len() != 2 || bytes.is_empty() => {
                archive.add(name, Err(lacking(&format!("a {format} tensor of {shape:?}"))));
            }
            Some(Type::Blocks(format)) => {
                archive.quantized.insert(name.clone(), blocks::read(input, bytes.start, format, shape)?);
            }
            Some(Type::Plain(encoding)) => {
                let mut stream = Stream::plain(input, bytes);
                stream.is_outline &= stream.left > MAX_SETTING_BYTES;
                archive.add(name, Ok(encoding.read(&mut stream, &packed(place, shape, encoding.dtype)?)?));
            }
        }
    }
    Ok(())
}
