//! Files of external data: where they may lie, and how much of them may be read.

use std::collections::HashMap;
use std::fs;
use std::path::{Component, Path, PathBuf};

use gannet_core::{ErrorKind, Result};
use gannet_fs::Stamp;
use gannet_io::Input;
use gannet_io::file::Place;

use super::stream::aligned;
use crate::INTERNAL;
use crate::proto::Bytes;

/// How many times over tensors may use the bytes of a file. Without a limit, a small model could ask for any amount.
const MOST_REUSE: usize = 4;
/// The file by which `huggingface_hub` marks the folder of blobs that all repositories of a cache share.
const SHARED_BLOBS_MARKER: &str = ".huggingface-shared-blobs";

/// Each file that has been read from: its version then, and how many bytes were taken. None is kept open, since a
/// model may have one for every tensor.
#[derive(Default)]
pub(super) struct Files(HashMap<PathBuf, (Stamp, usize)>);

impl Files {
    /// The `len` bytes from `start` on of the file that the model at `model` knows as `location`.
    pub(super) fn read(&mut self, model: &Path, location: &str, start: usize, len: usize) -> Result<Bytes> {
        let path = locate(model, location)?;
        if len == 0 {
            return Ok(Bytes::new());
        }
        let place = Place { op: INTERNAL, path: &path };
        let mut is_open = false;
        let bytes = Input::read(place, |input| {
            is_open = true;
            let size = input.len;
            let (stamp, used) = self.0.entry(path.clone()).or_insert((input.stamp, 0));
            if *stamp != input.stamp {
                return Err(place.changed());
            }
            let fits = start.checked_add(len).is_some_and(|end| end <= size);
            require!(fits, Format, "it takes {len} bytes from {start} on, but {location:?} has {size}");
            *used = used.saturating_add(len);
            let is_within_limit = *used / MOST_REUSE <= size;
            require!(is_within_limit, Format, "tensors use the bytes of {location:?} over {MOST_REUSE} times");
            aligned(&|start, target| input.read_at(start, target), start, len)
        });
        // An empty file, say, is no fault in the model's own format.
        bytes.map_err(|error| match error.kind() {
            ErrorKind::Format if !is_open => fault!(Io, "{}", error.message()),
            _ => error,
        })
    }
}

/// The real path of a file of external data, if a model may read it.
fn locate(model: &Path, location: &str) -> Result<PathBuf> {
    let outside = || fault!(Format, "its external data {location:?} is outside the model's folder");
    // Models written on Windows may separate folders with backslashes.
    let relative = PathBuf::from(location.replace('\\', "/"));
    if !relative.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir)) {
        return Err(outside());
    }
    let real = |path: &Path| fs::canonicalize(path).map_err(|cause| fault!(Io, "{}: {cause}", path.display()));
    let folder = real(model.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new(".")))?;
    let data = real(&folder.join(relative))?;
    let is_inside = data.starts_with(&folder) || data.parent() == real(model)?.parent() || is_blob(&folder, &data);
    if is_inside { Ok(data) } else { Err(outside()) }
}

/// Whether `folder` is in a snapshot in Hugging Face's cache, and `data` is a blob of that repository or of the store
/// that the cache's repositories share. Both paths are real, so no link can pass another folder off as one of these.
fn is_blob(folder: &Path, data: &Path) -> bool {
    let is_snapshots = |path: &&Path| path.file_name().is_some_and(|name| name == "snapshots");
    folder.ancestors().filter(is_snapshots).filter_map(Path::parent).any(|repository| {
        let store = repository.with_file_name("blobs");
        let is_shared = data.starts_with(&store) && store.join(SHARED_BLOBS_MARKER).is_file();
        is_shared || data.parent() == Some(&repository.join("blobs"))
    })
}
