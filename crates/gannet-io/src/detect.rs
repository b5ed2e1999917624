//! Telling formats apart by their content.

use std::path::Path;

use gannet_core::{ErrorKind, Result};

use crate::file::Place;
use crate::zip::Zip;
use crate::{Archive, numpy, pytorch, safetensors};

/// The files in which a Hugging Face folder keeps its weights, the best first.
const WEIGHTS: [&str; 4] =
    ["model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json"];

/// The name of a tensor that is alone in its file, and of a `Var` that is outside any field.
pub(crate) const ALONE: &str = "value";

/// Reads a safetensors, `.npy`, `.npz` or PyTorch file, whatever its name; the `.json` index of a sharded one; or the
/// weights in a Hugging Face folder.
///
/// No code in a PyTorch file is run. Its nested names are joined by dots, as in `model.layers.0.weight`, and its
/// numbers and strings become [`Archive::metadata`]. A tensor that is alone in its file is named `value`.
///
/// Where they can be, the tensors are views of the memory-mapped file. While they live the file may be deleted or
/// replaced, as gannet does when it saves, but not rewritten in place.
pub fn load(path: impl AsRef<Path>) -> Result<Archive> {
    let place = Place { op: "load", path: path.as_ref() };
    if place.path.is_dir() {
        let path = WEIGHTS.iter().map(|name| place.path.join(name)).find(|path| path.is_file());
        let missing = || place.error(ErrorKind::Io, format_args!("this folder holds none of {}", WEIGHTS.join(", ")));
        return load(path.ok_or_else(missing)?);
    }
    let bytes = place.map()?;
    let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
    // The length of a safetensors header can begin with a brace too, but has zeros in it.
    let is_index = text.trim_ascii_start().starts_with(b"{") && !text.iter().take(8).any(|&byte| byte == 0);
    if is_index { safetensors::read_shards(place, read_file) } else { read_file(place) }
}

fn read_file(place: Place) -> Result<Archive> {
    let bytes = place.map()?;
    let file = &bytes[..];
    if file.starts_with(numpy::MAGIC) {
        return Ok(Archive::from_iter([(ALONE, numpy::read_array(place, &bytes, 0..file.len())?)]));
    }
    if file.starts_with(b"PK\x03\x04") || file.starts_with(b"PK\x05\x06") {
        let zip = Zip::open(place, &bytes)?;
        let folder = zip.names().filter_map(pytorch::folder_of_pickle).min_by_key(|folder| folder.len());
        return folder.map_or_else(|| numpy::read_zip(place, &zip), |folder| pytorch::read_zip(place, &zip, folder));
    }
    if pytorch::is_legacy(file) {
        return pytorch::read_legacy(place, &bytes);
    }
    if matches!(file, [_, _, _, _, 0, 0, 0, 0, b'{' | b' ' | b'\n', ..]) {
        return safetensors::read_file(place);
    }
    Err(place.malformed(format_args!("this is not a safetensors, NumPy or PyTorch file: {}", mismatch(file))))
}

/// Why a file that is not of the wanted format is not.
pub(crate) fn mismatch(file: &[u8]) -> &'static str {
    resemblance(file).unwrap_or("it does not start with a header")
}

/// What a file that is not of the wanted format seems to be, if its start shows that.
pub fn resemblance(file: &[u8]) -> Option<&'static str> {
    let start = &file[..file.len().min(256)];
    Some(match start.strip_prefix("\u{feff}".as_bytes()).unwrap_or(start).trim_ascii_start() {
        [b'P', b'K', 3, 4, ..] => "it is a zip archive, such as PyTorch and NumPy write, which `load` reads",
        [0x93, b'N', b'U', b'M', b'P', b'Y', ..] => "it is a NumPy array, which `load` reads",
        [0x1f, 0x8b, ..] => "it is compressed with gzip; unpack it first",
        [b'G', b'G', b'U', b'F', ..] => "it is a GGUF file",
        [0x89, b'H', b'D', b'F', ..] => "it is an HDF5 file",
        [0x80, 2..=5, ..] => "it is a Python pickle",
        [b'<', ..] => "it looks like a web page, as from a failed download",
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => "it is UTF-16 text, as when PowerShell redirects a download",
        text if text.iter().all(|byte| byte.is_ascii_graphic() || byte.is_ascii_whitespace()) => "it is text",
        _ => return None,
    })
}
