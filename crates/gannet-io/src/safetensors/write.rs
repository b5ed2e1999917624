//! Writing safetensors files. The same tensors and notes always give the same bytes.

use std::collections::BTreeMap;
use std::path::Path;

use gannet_core::ir::array;
use gannet_core::{Device, ErrorKind, Result};
use serde_json::json;

use super::{DTYPES, MAX_HEADER_BYTES, METADATA};
use crate::file::{Place, Staged};
use crate::weight::byte_len;
use crate::{Archive, blocks};

/// Writes a safetensors file, replacing any file at `path` in one step. The tensors may have any layout.
///
/// ```no_run
/// use gannet::io::{Archive, load_safetensors, save_safetensors};
///
/// let ones = gannet::Tensor::ones(&[2, 3], gannet::Dtype::F32)?;
/// save_safetensors("ones.safetensors", &Archive::from_iter([("ones", ones)]))?;
/// assert_eq!(load_safetensors("ones.safetensors")?.tensors["ones"].shape(), [2, 3]);
/// # gannet::Result::<()>::Ok(())
/// ```
pub fn save_safetensors(path: impl AsRef<Path>, archive: &Archive) -> Result<()> {
    write(Place { op: "save_safetensors", path: path.as_ref() }, archive)
}

pub(crate) fn write(place: Place, archive: &Archive) -> Result<()> {
    stage(place, &blocks::as_bytes(place, archive)?)?.commit()
}

pub(super) fn stage<'a>(place: Place<'a>, archive: &Archive) -> Result<Staged<'a>> {
    archive.expect_whole(place)?;
    require!(place, !archive.tensors.contains_key(METADATA), "a tensor cannot be named {METADATA}");
    // With the widest elements first, every tensor is aligned.
    let mut tensors: Vec<_> = archive.tensors.iter().collect();
    gannet_core::ir::base::sort_by_number(&mut tensors, |(_, tensor)| u64::MAX - tensor.dtype().size_of() as u64);
    let mut header = BTreeMap::new();
    let mut end = 0usize;
    if !archive.metadata.is_empty() {
        header.insert(METADATA, json!(archive.metadata));
    }
    for &(name, tensor) in &tensors {
        let lacking = || place.error(ErrorKind::Unsupported, format_args!("the format has no {}", tensor.dtype()));
        let (dtype, _) = DTYPES.iter().find(|known| known.1 == tensor.dtype()).ok_or_else(lacking)?;
        let start = end;
        end = end.saturating_add(byte_len(tensor));
        header.insert(name, json!({ "data_offsets": [start, end], "dtype": dtype, "shape": tensor.shape() }));
    }
    let mut header = json!(header).to_string().into_bytes();
    header.resize((header.len() + 8).next_multiple_of(64) - 8, b' ');
    require!(place, header.len() <= MAX_HEADER_BYTES, "the header would be longer than {MAX_HEADER_BYTES} bytes");
    place.stage(&mut |file| {
        let mut put = |bytes: &[u8]| file.write_all(bytes).map_err(|cause| place.io(cause));
        put(&(header.len() as u64).to_le_bytes())?;
        put(&header)?;
        for (_, tensor) in tensors.iter().filter(|(_, tensor)| tensor.numel() > 0) {
            put(array(place.op, &tensor.detach().to_contiguous()?.to(Device::Cpu)?)?.as_bytes())?;
        }
        Ok(())
    })
}
