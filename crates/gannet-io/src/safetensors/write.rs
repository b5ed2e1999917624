//! Writing safetensors files. The same tensors and notes always give the same bytes.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::path::Path;

use gannet_core::ir::array;
use gannet_core::{Device, ErrorKind, Result, Tensor};
use serde_json::json;

use super::{DTYPES, MAX_HEADER_BYTES, METADATA};
use crate::Archive;
use crate::file::{Place, Staged};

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

/// Writes into an existing `folder` files of at most `shard_bytes` of data each, unless one tensor is larger, and
/// then their `model.safetensors.index.json`, as Hugging Face lays them out. No file is replaced until all are
/// written, so a full disk leaves the old set. A crash while they are being renamed can leave a mix of the two.
pub fn save_safetensors_sharded(folder: impl AsRef<Path>, archive: &Archive, shard_bytes: usize) -> Result<()> {
    let place = Place { op: "save_safetensors_sharded", path: folder.as_ref() };
    if place.path.join("model.safetensors").exists() {
        return Err(
            place.error(ErrorKind::Io, "the model.safetensors in this folder would be loaded instead of the shards")
        );
    }
    let (mut shards, mut room, mut total) = (vec![Archive::default()], shard_bytes, 0usize);
    for (name, tensor) in &archive.tensors {
        if byte_len(tensor) > room && total > 0 {
            shards.push(Archive::default());
            room = shard_bytes;
        }
        (room, total) = (room.saturating_sub(byte_len(tensor)), total.saturating_add(byte_len(tensor)));
        shards.last_mut().map(|shard| shard.tensors.insert(name.clone(), tensor.clone()));
    }
    let count = shards.len();
    let files: Vec<_> = (1..=count).map(|number| format!("model-{number:05}-of-{count:05}.safetensors")).collect();
    let paths: Vec<_> = files.iter().map(|file| place.path.join(file)).collect();
    let (mut staged, mut weight_map) = (Vec::new(), BTreeMap::new());
    for ((file, path), mut shard) in files.iter().zip(&paths).zip(shards) {
        shard.metadata.clone_from(&archive.metadata);
        staged.push(stage(Place { path, ..place }, &shard)?);
        weight_map.extend(shard.tensors.into_keys().map(|name| (name, file)));
    }
    let index = json!({ "metadata": { "total_size": total }, "weight_map": weight_map });
    let place = Place { path: &place.path.join("model.safetensors.index.json"), ..place };
    let index = place.stage(&mut |file| writeln!(file, "{index:#}").map_err(|cause| place.io(cause)))?;
    staged.into_iter().try_for_each(Staged::commit)?;
    index.commit()
}

fn byte_len(tensor: &Tensor) -> usize {
    tensor.numel().saturating_mul(tensor.dtype().size_of())
}

pub(crate) fn write(place: Place, archive: &Archive) -> Result<()> {
    stage(place, archive)?.commit()
}

fn stage<'a>(place: Place<'a>, archive: &Archive) -> Result<Staged<'a>> {
    require!(place, !archive.tensors.contains_key(METADATA), "a tensor cannot be named {METADATA}");
    // With the widest elements first, every tensor is aligned.
    let mut tensors: Vec<_> = archive.tensors.iter().collect();
    tensors.sort_by_key(|(_, tensor)| Reverse(tensor.dtype().size_of()));
    let (mut header, mut end) = (BTreeMap::new(), 0usize);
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
