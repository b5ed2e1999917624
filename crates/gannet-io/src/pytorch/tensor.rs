//! Tensors as views of storages.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use gannet_core::ir::base::dtype::is_differentiable;
use gannet_core::ir::kernels::{Layout, MAX_RANK};
use gannet_core::ir::{Spec, allocate, view};
use gannet_core::{Dtype, Error, ErrorKind, Result, Tensor};

use super::pickle::{Id, Pickle, Value};
use crate::encoding::{Encoding, blank};
use crate::file::Place;
use crate::input::{Access, Input};
use crate::stream::Stream;

/// PyTorch's keys are numbers. A bound keeps a long one that is used many times from being slow.
const MAX_KEY_BYTES: usize = 64;

pub(super) fn key<'a>(pickle: &Pickle<'a>, id: Id) -> Option<&'a str> {
    str::from_utf8(pickle.text(id).filter(|key| key.len() <= MAX_KEY_BYTES)?).ok()
}

/// A pickle's reference to a storage.
pub(super) struct Storage<'a> {
    pub key: &'a str,
    /// Such as `FloatStorage`.
    class: &'a [u8],
    /// The first element, if this is a part of another storage, as before PyTorch 1.0.
    first: usize,
}

impl<'a> Storage<'a> {
    /// From `("storage", class, key, device, length)`, which old files follow with `(key, first, length)` or `None`.
    pub fn parse(pickle: &Pickle<'a>, id: Id) -> Option<Self> {
        let [tag, class, name, _, _, rest @ ..] = pickle.sequence(id)? else { return None };
        let part = rest.first().and_then(|&part| pickle.sequence(part));
        let first = part.map_or(Some(0), |part| pickle.size(*part.get(1)?))?;
        let storage = Self { key: key(pickle, *name)?, class: pickle.global(*class)?.1, first };
        (pickle.text(*tag)? == b"storage").then_some(storage)
    }

    /// Known also for the types that gannet lacks, so that a reader can pass over their storages.
    pub fn element_size(&self, place: Place) -> Result<usize> {
        Ok(match self.class {
            b"QInt32Storage" => 4,
            b"QInt8Storage" | b"QUInt8Storage" | b"QUInt4x2Storage" | b"QUInt2x4Storage" => 1,
            class => encoding(place, class)?.size,
        })
    }
}

/// From the name of a storage's class or of a dtype.
fn encoding(place: Place, name: &[u8]) -> Result<Encoding> {
    let encoding = match name.strip_suffix(b"Storage").unwrap_or(name) {
        b"Float" | b"float32" => Some(Encoding::of(Dtype::F32)),
        b"Double" | b"float64" => Some(Encoding::of(Dtype::F64)),
        b"Half" | b"float16" => Some(Encoding::of(Dtype::F16)),
        b"BFloat16" | b"bfloat16" => Some(Encoding::of(Dtype::BF16)),
        b"ComplexFloat" | b"complex64" => Some(Encoding::of(Dtype::C64)),
        b"ComplexDouble" | b"complex128" => Some(Encoding::of(Dtype::C128)),
        b"Bool" | b"bool" => Some(Encoding::of(Dtype::Bool)),
        b"Byte" | b"uint8" | b"Untyped" => Encoding::integer(1, true),
        b"uint16" => Encoding::integer(2, true),
        b"uint32" => Encoding::integer(4, true),
        b"uint64" => Encoding::integer(8, true),
        b"Char" | b"int8" => Encoding::integer(1, false),
        b"Short" | b"int16" => Encoding::integer(2, false),
        b"Int" | b"int32" => Encoding::integer(4, false),
        b"Long" | b"int64" => Encoding::integer(8, false),
        _ => None,
    };
    let name = name[..name.len().min(64)].escape_ascii();
    encoding.ok_or_else(|| lacking(place, format_args!("it is of {name}, which gannet lacks")))
}

fn lacking(place: Place, cause: impl std::fmt::Display) -> Error {
    place.error(ErrorKind::Unsupported, cause)
}

/// All the elements in `stream`, as a vector.
pub(super) fn read_storage(stream: &mut Stream, encoding: Encoding) -> Result<Tensor> {
    let spec = Spec::packed(stream.place.op, &[stream.left / encoding.size], encoding.dtype)?;
    encoding.read(stream, &spec)
}

/// Gives the storage with a key, or the cause for which gannet cannot hold it.
type Read<'a> = dyn Fn(&str, Encoding) -> Result<Result<Tensor, String>> + 'a;

/// A file's storages, each read once however many tensors share it.
pub(super) struct Storages<'a> {
    input: &'a Input<'a>,
    read: &'a Read<'a>,
    loaded: HashMap<&'a str, Loaded>,
}

struct Loaded {
    encoding: Encoding,
    elements: Result<Tensor, String>,
    /// The elements negated or conjugated, made for the first view that asks. Converting a view instead could take any amount
    /// of memory, since it may repeat its elements.
    by_flags: HashMap<Flags, Tensor>,
}

impl<'a> Storages<'a> {
    pub fn new(input: &'a Input<'a>, read: &'a Read<'a>) -> Self {
        Self { input, read, loaded: HashMap::new() }
    }

    /// From the arguments of `_rebuild_tensor`: storage, offset, shape and strides; in its second version also
    /// `requires_grad`, hooks and flags; and in its third a dtype before the flags.
    pub fn tensor(&mut self, pickle: &Pickle<'a>, name: &str, arguments: &[Id], has_dtype: bool) -> Result<Tensor> {
        let place = self.input.place;
        let invalid = || place.malformed(format_args!("{name:?} lacks a valid storage, offset, shape or strides"));
        let &[storage, offset, shape, strides, ..] = arguments else { return Err(invalid()) };
        let Value::Persistent(storage) = pickle.values[storage] else { return Err(invalid()) };
        let storage = Storage::parse(pickle, storage).ok_or_else(invalid)?;
        let dtype = || arguments.get(6).and_then(|&id| pickle.global(id)).map(|(_, name)| name).ok_or_else(invalid);
        let encoding = encoding(place, if has_dtype { dtype()? } else { storage.class })?;
        let flags = Flags::parse(place, pickle, arguments.get(6 + usize::from(has_dtype)).copied())?;
        if flags.negated && !is_differentiable(encoding.dtype) {
            return Err(lacking(place, "it is a negated view of integers; save a clone of it"));
        }
        let (shape, strides) = pickle.sequence(shape).zip(pickle.sequence(strides)).ok_or_else(invalid)?;
        let rank = shape.len();
        require!(place, rank == strides.len(), "{name:?} has {rank} axes and {} strides", strides.len());
        if rank > MAX_RANK {
            return Err(lacking(place, format_args!("{rank} axes are more than {MAX_RANK}")));
        }
        let shape: Vec<usize> = shape.iter().map(|&id| pickle.size(id)).collect::<Option<_>>().ok_or_else(invalid)?;
        let stride = |&id: &Id| isize::try_from(pickle.size(id)?).ok();
        let strides: Vec<isize> = strides.iter().map(stride).collect::<Option<_>>().ok_or_else(invalid)?;
        let offset = pickle.size(offset).and_then(|offset| offset.checked_add(storage.first)).ok_or_else(invalid)?;
        let spec = Spec::packed(place.op, &shape, encoding.dtype)
            .map_err(|cause| place.malformed(format_args!("{name:?}: {}", cause.message())))?;
        if spec.layout.numel() == 0 {
            return allocate(place.op, &spec);
        }
        let is_outline = self.input.access == Access::Outline;
        let whole = self.whole(storage.key, encoding, if is_outline { Flags::default() } else { flags })?;
        let layout = Layout::strided(&shape, &strides, offset).filter(|layout| layout.extent() <= whole.numel());
        let layout = layout.ok_or_else(|| {
            let view = format!("{shape:?} with strides {strides:?} from {offset}");
            let len = whole.numel();
            place.malformed(format_args!("{name:?} is {view}, which leaves its storage of {len} elements"))
        })?;
        if is_outline { blank(place, &spec) } else { Ok(view(&whole, layout)) }
    }

    fn whole(&mut self, key: &'a str, encoding: Encoding, flags: Flags) -> Result<Tensor> {
        let place = self.input.place;
        let loaded = match self.loaded.entry(key) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                entry.insert(Loaded { encoding, elements: (self.read)(key, encoding)?, by_flags: HashMap::new() })
            }
        };
        if loaded.encoding != encoding {
            return Err(lacking(place, "it shares its storage with a tensor of another type; save a clone of it"));
        }
        let elements = loaded.elements.as_ref().map_err(|cause| lacking(place, cause))?;
        if let Entry::Vacant(entry) = loaded.by_flags.entry(flags) {
            let signed = if flags.negated { elements.neg()? } else { elements.clone() };
            entry.insert(if flags.conjugated { signed.conj()? } else { signed });
        }
        Ok(loaded.by_flags[&flags].clone())
    }
}

/// What a view stands for, if not the elements of its storage.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
struct Flags {
    negated: bool,
    conjugated: bool,
}

impl Flags {
    fn parse(place: Place, pickle: &Pickle, id: Option<Id>) -> Result<Self> {
        let mut flags = Self::default();
        let Some(Value::Dict(entries)) = id.map(|id| &pickle.values[id]) else { return Ok(flags) };
        let unknown = || lacking(place, "it is a view with flags that gannet does not know; save a clone of it");
        let entries = entries.as_chunks().0;
        if entries.len() > 2 {
            return Err(unknown());
        }
        for &[name, value] in entries {
            match (pickle.text(name), &pickle.values[value]) {
                (Some(b"neg"), &Value::Bool(value)) => flags.negated = value,
                (Some(b"conj"), &Value::Bool(value)) => flags.conjugated = value,
                _ => return Err(unknown()),
            }
        }
        Ok(flags)
    }
}
