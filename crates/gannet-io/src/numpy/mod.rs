//! NumPy's formats: `.npy` is a header in Python's syntax and the elements, and `.npz` a zip archive of those.

mod read;
mod write;

pub use read::load_npy;
pub(crate) use read::{read_file, read_zip};
pub use write::{save_npy, save_npz, save_npz_compressed};

pub(crate) const MAGIC: &[u8] = b"\x93NUMPY";

/// Begins the comment of a `.npz` file that has metadata, which follows as JSON. NumPy does not read the comment.
const METADATA_MARK: &str = "gannet metadata ";
