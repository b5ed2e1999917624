//! Kernels as the source text of each target. No text of a user's reaches it.

pub mod cuda;
mod ptx;
pub mod wgsl;

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::PathBuf;
use std::sync::LazyLock;

use crate::{Error, Result};

/// Saves a kernel's source in the folder that `GANNET_DUMP_KERNELS` names, if it names one.
pub fn dump(name: &str, extension: &str, source: &str) -> Result {
    static FOLDER: LazyLock<Option<PathBuf>> =
        LazyLock::new(|| std::env::var_os("GANNET_DUMP_KERNELS").filter(|path| !path.is_empty()).map(PathBuf::from));
    let Some(folder) = &*FOLDER else { return Ok(()) };
    let mut hasher = DefaultHasher::new();
    source.hash(&mut hasher);
    let path = folder.join(format!("{name}-{:016x}.{extension}", hasher.finish()));
    std::fs::create_dir_all(folder)
        .and_then(|()| std::fs::write(&path, source))
        .map_err(|cause| Error::Device(format!("GANNET_DUMP_KERNELS: cannot write {}: {cause}", path.display())))
}
