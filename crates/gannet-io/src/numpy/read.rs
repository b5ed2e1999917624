//! Reading `.npy` and `.npz`.

use std::ops::Range;
use std::path::Path;

use gannet_core::ir::Spec;
use gannet_core::{Dtype, ErrorKind, Result, Tensor};

use super::MAGIC;
use crate::Archive;
use crate::detect::mismatch;
use crate::encoding::Encoding;
use crate::file::{Bytes, Place};
use crate::zip::Zip;

const MAX_HEADER_BYTES: usize = 1 << 16;

/// Reads a `.npy` file of either order and either endianness, mapped as by [`load`](crate::load).
///
/// `int8`, `int16` and `uint16` load as `i32`, and `uint32` and `uint64` as `i64`.
pub fn load_npy(path: impl AsRef<Path>) -> Result<Tensor> {
    let place = Place { op: "load_npy", path: path.as_ref() };
    let bytes = place.map()?;
    require!(place, bytes.starts_with(MAGIC), "this is not a .npy file: {}", mismatch(&bytes));
    read_array(place, &bytes, 0..bytes.len())
}

pub(crate) fn read_array(place: Place, bytes: &Bytes, range: Range<usize>) -> Result<Tensor> {
    Header::parse(place, &bytes[range.clone()])?.read(place, bytes, range)
}

pub(crate) fn read_zip(place: Place, zip: &Zip) -> Result<Archive> {
    let mut archive = Archive::default();
    for member in zip.names() {
        let Some(name) = member.strip_suffix(".npy") else {
            archive.metadata.insert(member.into(), "(not loaded: not an array)".into());
            continue;
        };
        let (bytes, range) = zip.read(member)?;
        let place =
            Place { path: &place.path.join(member.trim_start_matches('/').escape_debug().to_string()), ..place };
        let header = Header::parse(place, &bytes[range.clone()])?;
        match header.other_content() {
            Some(content) => drop(archive.metadata.insert(name.into(), format!("(not loaded: an array of {content})"))),
            None => drop(archive.tensors.insert(name.into(), header.read(place, &bytes, range)?)),
        }
    }
    let arrays = zip.names().next().is_none() || zip.names().any(|name| name.ends_with(".npy"));
    require!(place, arrays, "this zip archive holds neither .npy arrays nor PyTorch's data.pkl");
    Ok(archive)
}

struct Header {
    /// The byte order, kind and size of an element, such as `<f4`. Records have a list instead.
    descr: String,
    fortran_order: bool,
    shape: Vec<usize>,
    len: usize,
}

impl Header {
    fn parse(place: Place, file: &[u8]) -> Result<Self> {
        let (len, rest) = match file.strip_prefix(MAGIC) {
            Some([1, _, a, b, rest @ ..]) => (u16::from_le_bytes([*a, *b]).into(), rest),
            Some([2 | 3, _, a, b, c, d, rest @ ..]) => (u32::from_le_bytes([*a, *b, *c, *d]) as usize, rest),
            Some([version @ (0 | 4..), ..]) => {
                return Err(place.error(ErrorKind::Unsupported, format_args!("version {version} of .npy is unknown")));
            }
            _ => return Err(place.malformed("the file is truncated or corrupt: it has no .npy header")),
        };
        require!(
            place,
            len <= rest.len(),
            "the file is truncated or corrupt: a header of {len} bytes in {}",
            file.len()
        );
        require!(place, len <= MAX_HEADER_BYTES, "the header is longer than {MAX_HEADER_BYTES} bytes");
        let text = String::from_utf8_lossy(&rest[..len]).replace('"', "'");
        let field = |key: &str| {
            let mut mentions = text.match_indices(key);
            mentions.find_map(|(at, _)| text[at + key.len()..].trim_start().strip_prefix(':')).map(str::trim_start)
        };
        let invalid = |key: &str| place.malformed(format_args!("the header lacks a valid {key}"));
        let descr = field("'descr'").and_then(|rest| match rest.strip_prefix('\'') {
            Some(rest) => Some(rest.split_once('\'')?.0),
            None => rest.starts_with('[').then_some("[]"),
        });
        let order = field("'fortran_order'").filter(|rest| rest.starts_with("True") || rest.starts_with("False"));
        let shape = field("'shape'").and_then(|rest| {
            let lengths = rest.strip_prefix('(')?.split_once(')')?.0.trim().split_terminator(',');
            // Python 2 put an L after long integers.
            lengths.map(|len| len.trim().trim_end_matches('L').parse().ok()).collect()
        });
        Ok(Self {
            descr: descr.ok_or_else(|| invalid("descr"))?.into(),
            fortran_order: order.ok_or_else(|| invalid("fortran_order"))?.starts_with("True"),
            shape: shape.ok_or_else(|| invalid("shape"))?,
            len: file.len() - rest.len() + len,
        })
    }

    fn kind_and_size(&self) -> &str {
        self.descr.strip_prefix(['<', '>', '|', '=']).unwrap_or(&self.descr)
    }

    /// What the elements are, if not numbers.
    fn other_content(&self) -> Option<&'static str> {
        match self.kind_and_size().bytes().next()? {
            b'O' => Some("pickled Python objects"),
            b'U' | b'S' => Some("strings"),
            b'M' | b'm' => Some("times"),
            b'[' | b'V' => Some("records"),
            _ => None,
        }
    }

    fn read(mut self, place: Place, bytes: &Bytes, range: Range<usize>) -> Result<Tensor> {
        let encoding = match self.kind_and_size().as_bytes() {
            b"f2" => Some(Encoding::of(Dtype::F16)),
            b"f4" => Some(Encoding::of(Dtype::F32)),
            b"f8" => Some(Encoding::of(Dtype::F64)),
            b"b1" | b"?" => Some(Encoding::of(Dtype::Bool)),
            [kind @ (b'i' | b'u'), size @ b'1'..=b'8'] => Encoding::integer((size - b'0').into(), *kind == b'u'),
            _ => None,
        };
        let Some(encoding) = encoding.map(|encoding| encoding.big_endian(self.descr.starts_with('>'))) else {
            let content = self.other_content().map_or_else(|| format!("{:?}", self.descr), String::from);
            return Err(
                place.error(ErrorKind::Unsupported, format_args!("it is an array of {content}, which gannet lacks"))
            );
        };
        if self.fortran_order {
            self.shape.reverse();
        }
        let spec =
            Spec::packed(place.op, &self.shape, encoding.dtype).map_err(|cause| place.malformed(cause.message()))?;
        let (needed, held) = (spec.layout.numel().saturating_mul(encoding.size), range.len() - self.len);
        require!(place, needed <= held, "the file is truncated: its shape takes {needed} bytes, and {held} are there");
        // Only further arrays may follow. Anything else would mean that the header is wrong, or the elements shifted.
        let rest = &bytes[range.start + self.len + needed..range.end];
        require!(
            place,
            rest.is_empty() || rest.starts_with(MAGIC),
            "its shape takes {needed} bytes, but {held} are there"
        );
        let tensor = encoding.read(place, bytes, range.start + self.len, &spec)?;
        if self.fortran_order { tensor.permute(&Vec::from_iter((0..tensor.rank() as isize).rev())) } else { Ok(tensor) }
    }
}
