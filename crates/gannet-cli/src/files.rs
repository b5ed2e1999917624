//! What the commands that write files share.

use std::path::Path;

/// Whether two paths lead to one file, however they are spelled or linked.
pub fn is_same(first: &Path, second: &Path) -> bool {
    // The comparison opens them, and opening a pipe would wait for its writer.
    first.is_file() && second.is_file() && same_file::is_same_file(first, second).unwrap_or(false)
}

/// Whether there is a file at `path` with anything but a NumPy array in it.
#[cfg(any(feature = "hub", feature = "onnx"))]
pub fn holds_other_than_npy(path: &Path) -> std::io::Result<bool> {
    use std::io::Read;

    const NPY_MAGIC: &[u8] = b"\x93NUMPY";
    let mut start = Vec::new();
    if path.is_file() {
        std::fs::File::open(path)?.take(NPY_MAGIC.len() as u64).read_to_end(&mut start)?;
    }
    Ok(!NPY_MAGIC.starts_with(&start))
}
