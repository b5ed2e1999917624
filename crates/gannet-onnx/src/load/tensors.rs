//! The data of tensors, inside the model's file or beside it.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fs;
use std::path::{Component, Path, PathBuf};

use gannet_core::ir::kernels::MAX_RANK;
use gannet_core::{Dtype, Result};

use super::{Source, mapped};
use crate::kind::Kind;
use crate::program::Value;
use crate::proto::{Bytes, EXTERNAL, TensorProto};
use crate::{INTERNAL, within};

/// How many times over tensors may use the bytes of a file. Without a limit, a small model could ask for any amount.
const MOST_REUSE: usize = 4;

pub(super) struct Reader<'a> {
    op: &'static str,
    source: Source<'a>,
    /// Each file of external data, and how many bytes of it have been read.
    files: HashMap<PathBuf, (Bytes, usize)>,
}

impl<'a> Reader<'a> {
    pub(super) fn new(op: &'static str, source: Source<'a>) -> Self {
        Self { op, source, files: HashMap::new() }
    }

    pub(super) fn read(&mut self, proto: &TensorProto) -> Result<Value> {
        self.decode(proto).map_err(|error| within(INTERNAL, format_args!("tensor {:?}", proto.name), &error))
    }

    fn decode(&mut self, proto: &TensorProto) -> Result<Value> {
        let (kind, dims) = (Kind::from_code(proto.data_type.into())?, &proto.dims);
        require!(dims.len() <= MAX_RANK, Shape, "{} axes are more than {MAX_RANK}", dims.len());
        let shape: Result<Vec<_>, _> = dims.iter().map(|&len| usize::try_from(len)).collect();
        let shape = shape.map_err(|_| fault!(Format, "its shape is {dims:?}"))?;
        let bytes = match &proto.raw_data {
            _ if proto.data_location == EXTERNAL => self.external(proto, kind, &shape)?,
            Some(bytes) if !bytes.is_empty() => bytes.clone(),
            _ => listed_bytes(proto, kind).into(),
        };
        Ok(Value::Tensor(kind.decode(&shape, &bytes)?, kind))
    }

    fn external(&mut self, proto: &TensorProto, kind: Kind, shape: &[usize]) -> Result<Bytes> {
        let entry = |key: &str| proto.external_data.iter().find(|entry| entry.key == key).map(|entry| &*entry.value);
        let number = |key: &str| {
            let wrong = |text| fault!(Format, "the {key} of its external data is {text:?}");
            entry(key).map(|text| text.parse::<usize>().map_err(|_| wrong(text))).transpose()
        };
        let location = entry("location").ok_or_else(|| fault!(Format, "its external data has no location"))?;
        let needed = shape.iter().fold(kind.bits() as usize, |bits, &len| bits.saturating_mul(len)).div_ceil(8);
        let (start, len) = (number("offset")?.unwrap_or(0), number("length")?.unwrap_or(needed));
        let path = self.locate(location)?;
        if len == 0 {
            return Ok(Bytes::new());
        }
        let (bytes, used) = match self.files.entry(path) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let bytes = mapped(self.op, entry.key()).map_err(|error| match error.kind() {
                    gannet_core::ErrorKind::OutOfMemory => error,
                    _ => fault!(Io, "{}", error.message()),
                })?;
                entry.insert((bytes, 0))
            }
        };
        let size = bytes.len();
        let fits = start.checked_add(len).is_some_and(|end| end <= size);
        require!(fits, Format, "it takes {len} bytes from {start} on, but {location:?} has {size}");
        *used += len;
        require!(*used / MOST_REUSE <= size, Format, "tensors use the bytes of {location:?} over {MOST_REUSE} times");
        Ok(bytes.slice(start..start + len))
    }

    /// The real path of a file of external data, if it lies in the model's folder.
    fn locate(&self, location: &str) -> Result<PathBuf> {
        let Source::File(model) = self.source else {
            return Err(fault!(Unsupported, "its data is in the file {location:?}; load the model from its path"));
        };
        let outside = || fault!(Format, "its external data {location:?} is outside the model's folder");
        // Models written on Windows may separate folders with backslashes.
        let relative = PathBuf::from(location.replace('\\', "/"));
        if !relative.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir)) {
            return Err(outside());
        }
        let real = |path: &Path| fs::canonicalize(path).map_err(|cause| fault!(Io, "{}: {cause}", path.display()));
        let folder = model.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
        let data = real(&folder.join(relative))?;
        // In Hugging Face's cache both files are links, into one folder of blobs.
        let is_inside = data.starts_with(real(folder)?) || data.parent() == real(model)?.parent();
        if is_inside { Ok(data) } else { Err(outside()) }
    }
}

/// The elements of a tensor that lists them as numbers, as `raw_data` would hold them.
fn listed_bytes(proto: &TensorProto, kind: Kind) -> Vec<u8> {
    let size = kind.bits().div_ceil(8) as usize;
    match kind {
        Kind::Native(Dtype::F32) => bytemuck::cast_slice(&proto.float_data).to_vec(),
        Kind::Native(Dtype::F64) => bytemuck::cast_slice(&proto.double_data).to_vec(),
        Kind::Native(Dtype::I64) => bytemuck::cast_slice(&proto.int64_data).to_vec(),
        Kind::Integer { bits: 32.., .. } => {
            proto.uint64_data.iter().flat_map(|word| word.to_le_bytes().into_iter().take(size)).collect()
        }
        _ => proto.int32_data.iter().flat_map(|word| word.to_le_bytes().into_iter().take(size)).collect(),
    }
}
