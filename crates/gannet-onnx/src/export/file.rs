//! Writing a model, and beside it the weights that do not fit.
//!
//! The second file is named after its content and put in place first. So replacing the model's own file is the one step
//! that changes what a loader finds. No second file is ever deleted, since a copy of an earlier model may use it.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Write};
use std::path::Path;

use gannet_core::{Result, ensure, error};
use gannet_io::file::{Place, Staged};

use crate::proto::{Bytes, EXTERNAL, GraphProto, Message, ModelProto, StringStringEntryProto, TensorProto};

/// Smaller tensors, such as shapes, stay in the model, where tools need them.
const SMALLEST_EXTERNAL: usize = 1024;
/// A page, so that a runtime can map each tensor.
const ALIGNMENT: usize = 4096;
const SUFFIX: &str = ".data";

pub(super) fn encode(op: &'static str, model: &ModelProto, most_bytes: usize) -> Result<Vec<u8>> {
    let (len, mut bytes) = (model.encoded_len(), Vec::new());
    ensure!(len <= most_bytes, Unsupported, op, "the model takes {len} bytes, and one file holds {most_bytes}");
    ensure!(bytes.try_reserve_exact(len).is_ok(), OutOfMemory, op, "{len} bytes could not be allocated");
    model.encode(&mut bytes).map_err(|cause| error!(OutOfMemory, op, "{cause}"))?;
    Ok(bytes)
}

pub(super) fn save(op: &'static str, path: &Path, mut model: ModelProto, largest: usize) -> Result<()> {
    let place = Place { op, path };
    let is_large = model.encoded_len() > largest;
    let mut external: Vec<_> = model.graph.iter_mut().filter(|_| is_large).flat_map(tensors).collect();
    external.retain(|tensor| tensor.raw_data.as_ref().is_some_and(|bytes| bytes.len() >= SMALLEST_EXTERNAL));
    let (data, parts) = if external.is_empty() {
        (None, Vec::new())
    } else {
        move_out(place, external).map(|(name, parts)| (Some(name), parts))?
    };
    let bytes = encode(op, &model, i32::MAX as usize)?;

    // Both are written before either is put in place, so that a failure leaves nothing behind.
    let data_path = data.map(|name| path.with_file_name(name));
    let mut staged = Vec::new();
    if let Some(path) = &data_path {
        let place = Place { op, path };
        staged.push(place.stage(&mut |file| write_padded(&parts, file).map_err(|cause| place.io(cause)))?);
    }
    staged.push(place.stage(&mut |file| file.write_all(&bytes).map_err(|cause| place.io(cause)))?);
    staged.into_iter().try_for_each(Staged::commit)
}

fn write_padded(parts: &[Bytes], file: &mut dyn Write) -> io::Result<()> {
    for part in parts {
        file.write_all(part)?;
        file.write_all(&[0; ALIGNMENT][..part.len().next_multiple_of(ALIGNMENT) - part.len()])?;
    }
    Ok(())
}

fn tensors(graph: &mut GraphProto) -> impl Iterator<Item = &mut TensorProto> {
    let attributes = graph.node.iter_mut().flat_map(|node| &mut node.attribute);
    graph.initializer.iter_mut().chain(attributes.filter_map(|attribute| attribute.t.as_deref_mut()))
}

/// Points `tensors` at a file, and returns its name and the data that it must hold.
fn move_out(model: Place, mut tensors: Vec<&mut TensorProto>) -> Result<(String, Vec<Bytes>)> {
    let parts: Vec<_> = tensors.iter_mut().filter_map(|tensor| tensor.raw_data.take()).collect();
    let mut hasher = DefaultHasher::new();
    parts.hash(&mut hasher);
    let unfit = || model.error(gannet_core::ErrorKind::Io, "a model with external data needs a file name in UTF-8");
    let stem = model.path.file_name().and_then(|name| name.to_str()).ok_or_else(unfit)?;
    let name = format!("{stem}.{:016x}{SUFFIX}", hasher.finish());
    let mut offset = 0;
    for (tensor, part) in tensors.into_iter().zip(&parts) {
        let entries = [("location", name.clone()), ("offset", offset.to_string()), ("length", part.len().to_string())];
        tensor.external_data = entries.map(|(key, value)| StringStringEntryProto { key: key.into(), value }).into();
        tensor.data_location = EXTERNAL;
        offset += part.len().next_multiple_of(ALIGNMENT);
    }
    Ok((name, parts))
}
