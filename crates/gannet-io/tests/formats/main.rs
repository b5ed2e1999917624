//! GGUF, and NumPy's and PyTorch's formats. `tools/parity/fixtures.py` wrote the files in `data`.

mod adapting;
mod faults;
mod gguf;
mod lacking;
mod reading;
mod rewriting;

use std::path::{Path, PathBuf};

use gannet::io::{Archive, load};
use gannet::{Dtype, Result, Tensor};

fn fixture(name: &str) -> PathBuf {
    // By way of the repository's root, as `tools/fuzz` builds this suite too.
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../crates/gannet-io/tests/formats/data").join(name)
}

/// Loads a file of this content, whose name says nothing of its format.
fn load_bytes(bytes: &[u8]) -> Result<Archive> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    load(&file)
}

#[track_caller]
fn assert_holds(x: &Tensor, dtype: Dtype, shape: &[usize], values: &[f64]) {
    assert_eq!((x.dtype(), x.shape()), (dtype, shape));
    assert_eq!(x.cast(Dtype::F64).unwrap().to_vec_f64().unwrap(), values);
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: Result<T>, cause: &str) {
    let message = result.unwrap_err().to_string();
    assert!(message.contains(cause), "{message:?} does not say {cause:?}");
}
