//! Elements as files store them.

use gannet_core::ir::kernels::{MAX_RANK, part_type};
use gannet_core::ir::{Spec, allocate, array_mut};
use gannet_core::{Dtype, ErrorKind, Result, Tensor};

use crate::file::Place;
use crate::stream::{PIECE, Stream};

/// An element type of a file, and the dtype that holds it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Encoding {
    pub dtype: Dtype,
    /// The bytes of an element in the file.
    pub size: usize,
    unsigned: bool,
    big_endian: bool,
}

impl Encoding {
    pub const fn of(dtype: Dtype) -> Self {
        Self { dtype, size: dtype.size_of(), unsigned: false, big_endian: false }
    }

    /// Integers of `size` bytes, in the narrowest dtype that holds them.
    pub const fn integer(size: usize, unsigned: bool) -> Option<Self> {
        let dtype = match (size, unsigned) {
            (1, true) => return Some(Self::of(Dtype::U8)),
            (1, false) => return Some(Self::of(Dtype::I8)),
            (2, _) | (4, false) => Dtype::I32,
            (4 | 8, _) => Dtype::I64,
            _ => return None,
        };
        Some(Self { dtype, size, unsigned, big_endian: false })
    }

    pub fn big_endian(self, big_endian: bool) -> Self {
        Self { big_endian: big_endian && self.size > 1, ..self }
    }

    /// The tensor of the dense `spec` whose elements come next in `stream`. It passes over them all, even if gannet
    /// turns out to lack one.
    pub fn read(self, stream: &mut Stream, spec: &Spec) -> Result<Tensor> {
        let place = stream.place;
        let len = spec.layout.numel().saturating_mul(self.size);
        let shape = spec.shape();
        let left = stream.left;
        require!(place, len <= left, "the file is truncated: {shape:?} takes {len} bytes, and {left} remain");
        let is_native = self == Self::of(self.dtype) && self.dtype != Dtype::Bool;
        let may_overflow = self.unsigned && self.size == 8;
        if stream.is_outline && !may_overflow {
            return stream.skip(len).and_then(|()| blank(place, spec));
        }
        if is_native && let Some(tensor) = stream.view(spec) {
            return stream.skip(len).map(|()| tensor);
        }
        let mut tensor = allocate(place.op, spec)?;
        let elements = array_mut(place.op, &mut tensor)?.into_bytes();
        if is_native {
            stream.read(elements)?;
        } else {
            self.read_converted(stream, len, elements)?;
        }
        if may_overflow && elements.chunks_exact(8).any(|element| element[7] >= 0x80) {
            return Err(place.error(ErrorKind::Unsupported, "an unsigned 64-bit integer is too large for i64"));
        }
        Ok(tensor)
    }

    /// Converts `len` bytes piece by piece, so that they need their memory only once.
    fn read_converted(self, stream: &mut Stream, len: usize, elements: &mut [u8]) -> Result<()> {
        if self.dtype.is_complex() {
            // Each part has its own bytes in the other order.
            return Self::of(part_type(self.dtype)).big_endian(self.big_endian).read_converted(stream, len, elements);
        }
        let wide = self.dtype.size_of();
        let mut scratch = stream.place.zeroed(len.min(PIECE))?;
        for target in elements.chunks_mut(PIECE / self.size * wide) {
            let source = &mut scratch[..target.len() / wide * self.size];
            stream.read(source)?;
            match (self.dtype, self.size, wide) {
                (Dtype::Bool, ..) => target.iter_mut().zip(source).for_each(|(slot, byte)| *slot = (*byte != 0).into()),
                (_, 2, 2) => self.convert::<2, 2>(source, target),
                (_, 2, _) => self.convert::<2, 4>(source, target),
                (_, 4, 4) => self.convert::<4, 4>(source, target),
                (_, 4, _) => self.convert::<4, 8>(source, target),
                _ => self.convert::<8, 8>(source, target),
            }
        }
        Ok(())
    }

    fn convert<const FROM: usize, const TO: usize>(self, source: &[u8], target: &mut [u8]) {
        for (slot, &(mut element)) in target.as_chunks_mut::<TO>().0.iter_mut().zip(source.as_chunks::<FROM>().0) {
            if self.big_endian {
                element.reverse();
            }
            *slot = [if !self.unsigned && element[FROM - 1] >= 0x80 { 0xff } else { 0 }; TO];
            slot[..FROM].copy_from_slice(&element);
        }
    }
}

/// The dense spec of a tensor in a file. Too many axes are something that gannet lacks, and too many elements a lie.
pub(crate) fn packed(place: Place, shape: &[usize], dtype: Dtype) -> Result<Spec> {
    let kind = if shape.len() > MAX_RANK { ErrorKind::Unsupported } else { ErrorKind::Format };
    Spec::packed(place.op, shape, dtype).map_err(|cause| place.error(kind, cause.message()))
}

/// A tensor of the shape and dtype of `spec` that repeats one zero.
pub(crate) fn blank(place: Place, spec: &Spec) -> Result<Tensor> {
    let mut zero = allocate(place.op, &Spec::packed(place.op, &[], spec.dtype)?)?;
    array_mut(place.op, &mut zero)?.into_bytes().fill(0);
    zero.broadcast_to(spec.shape())
}
