//! Quantised matrices in files. Every format has their blocks as GGUF does.

use std::collections::BTreeMap;

use gannet_core::ops::quantized::{outline_matrix, read_blocks};
use gannet_core::{BlockFormat, QuantizedMatrix, Result};

use crate::Archive;
use crate::file::Place;
use crate::input::{Access, Input};

/// The note of a safetensors file that says which of its `U8` tensors are blocks: for each name, the format and whether
/// the matrix is the transpose of those rows.
const KEY: &str = "gannet_quantized";

/// The matrix whose blocks lie in the file from `start` on.
pub(crate) fn read(input: &Input, start: usize, format: BlockFormat, shape: &[usize]) -> Result<QuantizedMatrix> {
    let place = input.place;
    let outline = outline_matrix(place.op, format, shape).map_err(|cause| place.malformed(cause.message()))?;
    if input.access == Access::Outline {
        return Ok(outline);
    }
    read_blocks(place.op, format, shape, &|at, piece| input.read_at(start + at, piece))
}

/// `archive` with its quantised matrices as tensors of bytes, and the note that says so.
pub(crate) fn as_bytes(place: Place, archive: &Archive) -> Result<Archive> {
    let mut plain = Archive { quantized: BTreeMap::new(), ..archive.clone() };
    if archive.quantized.is_empty() {
        return Ok(plain);
    }
    let mut forms = BTreeMap::new();
    for (name, matrix) in &archive.quantized {
        require!(
            place,
            plain.tensors.insert(name.clone(), matrix.to_blocks()?).is_none(),
            "two tensors are named {name:?}"
        );
        forms.insert(name, (matrix.format().name(), matrix.is_transposed()));
    }
    require!(
        place,
        plain.metadata.insert(KEY.into(), serde_json::json!(forms).to_string()).is_none(),
        "a note cannot be named {KEY}"
    );
    Ok(plain)
}

/// Takes that note out of `notes`.
pub(crate) fn take_forms(
    place: Place,
    notes: &mut BTreeMap<String, String>,
) -> Result<BTreeMap<String, (BlockFormat, bool)>> {
    let Some(note) = notes.remove(KEY) else { return Ok(BTreeMap::new()) };
    let forms: BTreeMap<String, (String, bool)> = serde_json::from_str(&note)
        .map_err(|cause| place.malformed(format_args!("its note {KEY} is damaged: {cause}")))?;
    let form = |(name, (format, is_transposed)): (String, (String, bool))| {
        let unknown = || place.malformed(format_args!("{name:?} is in the unknown format {format:.100}"));
        let format = *BlockFormat::ALL.iter().find(|known| known.name() == format).ok_or_else(unknown)?;
        Ok((name, (format, is_transposed)))
    };
    forms.into_iter().map(form).collect()
}
