//! The safetensors format: the length of a JSON header, the header, and the tensors' bytes.

mod read;
mod shards;
mod write;

use gannet_core::Dtype;

pub use read::load_safetensors;
pub(crate) use read::{read, read_file};
pub(crate) use shards::read_shards;
pub use shards::save_safetensors_sharded;
pub use write::save_safetensors;
pub(crate) use write::write;

/// The header's entry that is not a tensor.
const METADATA: &str = "__metadata__";
/// As in the format's own library, so that whatever it writes can be read.
const MAX_HEADER_BYTES: usize = 100_000_000;

const DTYPES: [(&str, Dtype); 10] = [
    ("F32", Dtype::F32),
    ("F64", Dtype::F64),
    ("F16", Dtype::F16),
    ("BF16", Dtype::BF16),
    ("C64", Dtype::C64),
    ("I64", Dtype::I64),
    ("I32", Dtype::I32),
    ("I8", Dtype::I8),
    ("U8", Dtype::U8),
    ("BOOL", Dtype::Bool),
];
