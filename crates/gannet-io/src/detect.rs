//! Telling formats apart by their content.

use std::path::Path;

use gannet_core::{ErrorKind, Result};

use crate::file::Place;
use crate::input::{Access, Input};
use crate::zip::Zip;
use crate::{Archive, gguf, numpy, pytorch, safetensors};

/// The files in which a Hugging Face folder keeps its weights, the best first.
pub const WEIGHT_FILES: [&str; 4] =
    ["model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json"];

/// Reads a safetensors, `.npy`, `.npz`, GGUF or PyTorch file, whatever its name; the `.json` index of a sharded one; or the
/// weights in a Hugging Face folder.
///
/// No code in a PyTorch file is run. Its nested names are joined by dots, as in `model.layers.0.weight`, and its
/// numbers and strings become [`Archive::metadata`]. A tensor that is alone in its file is named `value`.
///
/// A tensor that gannet cannot hold, such as a sparse one, is listed in [`Archive::unloaded`], and the rest loads.
///
/// The tensors are read into main memory, so nothing that happens to the file afterwards can reach them.
pub fn load(path: impl AsRef<Path>) -> Result<Archive> {
    read(Place { op: "load", path: path.as_ref() }, Access::Copy)
}

/// [`load`] for a model that is larger than memory. The tensors are read-only views of the memory-mapped file, whose
/// pages the system reads as they are used. Those that are compressed, unaligned, quantised or converted are copies.
///
/// # Safety
/// While any of the tensors or a view of one lives, no program may write to the file or its shards, or shorten them.
/// `torch.save`, `numpy.save` and `cp` all do. The tensors would change, or the process be killed by `SIGBUS`.
/// Deleting the file is harmless, and so is renaming another over it, which is how gannet saves.
#[allow(unsafe_code)]
pub unsafe fn load_mapped(path: impl AsRef<Path>) -> Result<Archive> {
    read(Place { op: "load_mapped", path: path.as_ref() }, Access::Map)
}

/// What [`load`] would give, but in no memory: each tensor has its shape and dtype, and arbitrary elements.
pub fn outline(path: impl AsRef<Path>) -> Result<Archive> {
    read(Place { op: "load", path: path.as_ref() }, Access::Outline)
}

fn read(place: Place, access: Access) -> Result<Archive> {
    if place.path.is_dir() {
        let path = WEIGHT_FILES.iter().map(|name| place.path.join(name)).find(|path| path.is_file());
        let missing =
            || place.error(ErrorKind::Io, format_args!("this folder holds none of {}", WEIGHT_FILES.join(", ")));
        return read(Place { path: &path.ok_or_else(missing)?, ..place }, access);
    }
    Input::read_with(place, access, |input| {
        if input.head.starts_with(gguf::MAGIC) {
            gguf::read(place, access).map(gguf::Gguf::into_archive)
        } else if is_index(&input.head) {
            safetensors::read_shards(input, read_file)
        } else {
            read_file(input)
        }
    })
}

/// Whether a file that starts with `head` is JSON.
fn is_index(head: &[u8]) -> bool {
    let text = head.strip_prefix("\u{feff}".as_bytes()).unwrap_or(head);
    // The length of a safetensors header can begin with a brace too, but has zeros in it.
    text.trim_ascii_start().starts_with(b"{") && !text.iter().take(8).any(|&byte| byte == 0)
}

fn read_file(input: &Input) -> Result<Archive> {
    let head = &input.head[..];
    if head.starts_with(numpy::MAGIC) {
        return numpy::read_file(input);
    }
    if head.starts_with(b"PK\x03\x04") || head.starts_with(b"PK\x05\x06") {
        let zip = Zip::open(input)?;
        let folder = zip.names().filter_map(pytorch::folder_of_pickle).min_by_key(|folder| folder.len());
        return folder.map_or_else(|| numpy::read_zip(&zip), |folder| pytorch::read_zip(&zip, folder));
    }
    if pytorch::is_legacy(head) {
        return pytorch::read_legacy(input);
    }
    if matches!(head, [_, _, _, _, 0, 0, 0, 0, b'{' | b' ' | b'\n', ..]) {
        return safetensors::read_file(input);
    }
    Err(input.place.malformed("this is not a safetensors, GGUF, NumPy or PyTorch file"))
}
