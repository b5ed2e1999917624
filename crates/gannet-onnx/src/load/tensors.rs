//! The data of tensors, inside the model's file or beside it.

use std::sync::Arc;

use gannet_core::ir::kernels::MAX_RANK;
use gannet_core::ir::{Spec, borrowing};
use gannet_core::{Dtype, Result, Tensor};

use super::Source;
use super::external::Files;
use super::stream::LARGE;
use crate::kind::Kind;
use crate::program::Value;
use crate::proto::{Bytes, EXTERNAL, TensorProto};
use crate::{INTERNAL, host, within};

pub(super) struct Reader<'a> {
    source: Source<'a>,
    files: Files,
}

impl<'a> Reader<'a> {
    pub(super) fn new(source: Source<'a>) -> Self {
        Self { source, files: Files::default() }
    }

    pub(super) fn read(&mut self, proto: &TensorProto) -> Result<Value> {
        self.decode(proto).map_err(|error| within(INTERNAL, format_args!("tensor {:?}", proto.name), &error))
    }

    fn decode(&mut self, proto: &TensorProto) -> Result<Value> {
        let kind = Kind::from_code(proto.data_type.into())?;
        let dims = &proto.dims;
        require!(dims.len() <= MAX_RANK, Shape, "{} axes are more than {MAX_RANK}", dims.len());
        let shape: Result<Vec<_>, _> = dims.iter().map(|&len| usize::try_from(len)).collect();
        let shape = shape.map_err(|_| fault!(Format, "its shape is {dims:?}"))?;
        let bytes = match &proto.raw_data {
            _ if proto.data_location == EXTERNAL => self.external(proto, kind, &shape)?,
            Some(bytes) if !bytes.is_empty() => bytes.clone(),
            _ => listed_bytes(proto, kind).into(),
        };
        let tensor = in_place(kind, &shape, &bytes).map_or_else(|| kind.decode(&shape, &bytes), Ok)?;
        Ok(Value::Tensor(tensor, kind))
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
        let Source::File(model) = self.source else {
            return Err(fault!(Unsupported, "its data is in the file {location:?}; load the model from its path"));
        };
        self.files.read(model, location, start, len)
    }
}

/// The tensor over `bytes` themselves, if they are large and are just its elements.
fn in_place(kind: Kind, shape: &[usize], bytes: &Bytes) -> Option<Tensor> {
    let Kind::Native(dtype) = kind else { return None };
    host::check_size(shape).ok()?;
    let spec = Spec::packed(INTERNAL, shape, dtype).ok()?;
    if bytes.len() < LARGE || spec.layout.numel().checked_mul(dtype.size_of()) != Some(bytes.len()) {
        return None;
    }
    borrowing(Arc::new(bytes.clone()), 0, &spec)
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
