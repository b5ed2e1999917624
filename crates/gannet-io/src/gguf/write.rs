//! Writing GGUF files. The same tensors and notes always give the same bytes.

use std::path::PathBuf;

use gannet_core::ir::array;
use gannet_core::{Device, ErrorKind, Result};

use super::header::{MAX_BYTES, alignment};
use super::note::encode_text;
use super::types::Type;
use super::{ALIGNMENT, Gguf, GgufNote, MAGIC, Notes, PART_COUNT, PART_NUMBER, PART_TENSORS, part_name};
use crate::encoding::Encoding;
use crate::file::{Place, Staged};
use crate::weight::{Weight, shard_ranges};

const VERSION: u32 = 3;
/// The format's limits.
const MAX_AXES: usize = 4;
const MAX_NAME_BYTES: usize = 63;

struct Entry {
    name: String,
    weight: Weight,
    code: u32,
}

fn entries(place: Place, file: &Gguf) -> Result<Vec<Entry>> {
    file.weights.expect_whole(place)?;
    let entry = |(name, weight): (String, Weight)| {
        let refusal =
            |cause: &str| place.error(ErrorKind::Unsupported, format_args!("{name:?} is {weight}, and {cause}"));
        let code = match &weight {
            Weight::Plain(tensor) => Type::Plain(Encoding::of(tensor.dtype())).code(),
            Weight::Quantized(matrix) if matrix.is_transposed() => {
                return Err(refusal("its blocks run down its columns; use Archive::transpose_for"));
            }
            Weight::Quantized(matrix) => Type::Blocks(matrix.format()).code(),
        };
        if weight.shape().len() > MAX_AXES || name.len() > MAX_NAME_BYTES {
            return Err(refusal(&format!(
                "the format has up to {MAX_AXES} axes, and names of up to {MAX_NAME_BYTES} bytes"
            )));
        }
        Ok(Entry { code: code.ok_or_else(|| refusal("the format lacks that type"))?, name, weight })
    };
    file.weights.weights(place.op)?.into_iter().map(entry).collect()
}

fn notes(place: Place, file: &Gguf) -> Result<Notes> {
    let mut notes = file.notes.clone();
    for (name, text) in &file.weights.metadata {
        require!(
            place,
            notes.insert(name.clone(), GgufNote::Text(text.clone())).is_none(),
            "two notes are named {name}"
        );
    }
    for name in [PART_NUMBER, PART_COUNT, PART_TENSORS] {
        require!(place, !notes.contains_key(name), "a note cannot be named {name}");
    }
    Ok(notes)
}

pub(super) fn write(place: Place, file: &Gguf) -> Result<()> {
    stage(place, &notes(place, file)?, &entries(place, file)?)?.commit()
}

pub(super) fn write_parts(place: Place, file: &Gguf, part_bytes: usize) -> Result<PathBuf> {
    let entries = entries(place, file)?;
    let mut notes = notes(place, file)?;
    let sizes: Vec<_> = entries.iter().map(|entry| entry.weight.bytes()).collect();
    let ranges = shard_ranges(&sizes, part_bytes);
    let count =
        u16::try_from(ranges.len()).map_err(|_| place.error(ErrorKind::Domain, "that would be over 65,535 parts"))?;
    let name = place.path.file_name().unwrap_or_default().to_string_lossy();
    let path = |index| place.path.with_file_name(part_name(name.trim_end_matches(".gguf"), index, count.into()));
    let paths: Vec<_> = (0..ranges.len()).map(path).collect();
    // Parts cannot be replaced all at once, and nothing would tell the old ones from the new.
    if let Some(path) = paths.iter().find(|path| path.exists()) {
        return Err(Place { path, ..place }.error(ErrorKind::Io, "it exists; remove the old parts first"));
    }

    let mut staged = Vec::new();
    for ((index, path), range) in (0..).zip(&paths).zip(ranges) {
        let own = [
            (PART_NUMBER, GgufNote::U16(index)),
            (PART_COUNT, GgufNote::U16(count)),
            (PART_TENSORS, GgufNote::I32(entries.len() as i32)),
        ];
        notes.extend(own.map(|(name, note)| (name.to_owned(), note)));
        staged.push(stage(Place { path, ..place }, &notes, &entries[range])?);
        notes.retain(|name, _| name == ALIGNMENT);
    }
    staged.into_iter().try_for_each(Staged::commit)?;
    Ok(path(0))
}

fn stage<'a>(place: Place<'a>, notes: &Notes, entries: &[Entry]) -> Result<Staged<'a>> {
    let alignment = alignment(place, notes)?;
    let mut header = [*MAGIC, VERSION.to_le_bytes()].concat();
    header.extend([entries.len(), notes.len()].into_iter().flat_map(|count| (count as u64).to_le_bytes()));
    for (name, note) in notes {
        encode_text(name, &mut header);
        header.extend(note.code().to_le_bytes());
        require!(place, note.encode(&mut header), "the note {name} is a list of several types");
    }
    let mut offset = 0u64;
    for Entry { name, weight, code } in entries {
        encode_text(name, &mut header);
        header.extend((weight.shape().len() as u32).to_le_bytes());
        header.extend(weight.shape().iter().rev().flat_map(|&len| (len as u64).to_le_bytes()));
        header.extend(code.to_le_bytes());
        header.extend(offset.to_le_bytes());
        offset =
            offset.saturating_add((weight.bytes() as u64).div_ceil(alignment as u64).saturating_mul(alignment as u64));
    }
    require!(place, header.len() <= MAX_BYTES, "the header would be longer than {MAX_BYTES} bytes");
    let padding = vec![0; alignment];
    place.stage(&mut |file| {
        let mut put = |bytes: &[u8]| {
            let rest = &padding[..bytes.len().next_multiple_of(alignment) - bytes.len()];
            file.write_all(bytes).and_then(|()| file.write_all(rest)).map_err(|cause| place.io(cause))
        };
        put(&header)?;
        for entry in entries.iter().filter(|entry| entry.weight.bytes() > 0) {
            put(array(place.op, &entry.weight.stored()?.to_contiguous()?.to(Device::Cpu)?)?.as_bytes())?;
        }
        Ok(())
    })
}
