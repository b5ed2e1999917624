//! Reading `.npy` and `.npz`.

use std::path::Path;

use gannet_core::{Dtype, ErrorKind, Result, Tensor};

use super::MAGIC;
use crate::Archive;
use crate::archive::ALONE;
use crate::encoding::{Encoding, packed};
use crate::file::Place;
use crate::input::Input;
use crate::stream::Stream;
use crate::zip::Zip;

const MAX_HEADER_BYTES: usize = 1 << 16;

/// Reads a `.npy` file of either order and either endianness. Of arrays that were appended to one file it reads the
/// first, as `numpy.load` does.
///
/// `int16` and `uint16` load as `i32`, and `uint32` and `uint64` as `i64`.
pub fn load_npy(path: impl AsRef<Path>) -> Result<Tensor> {
    Input::read(Place { op: "load_npy", path: path.as_ref() }, |input| Ok(read_first(input)?.0))
}

pub(crate) fn read_file(input: &Input) -> Result<Archive> {
    let (tensor, has_more) = read_first(input)?;
    let mut archive = Archive::from_iter([(ALONE, tensor)]);
    if has_more {
        archive.metadata.insert("rest".into(), "(not loaded: further arrays that were appended to the file)".into());
    }
    Ok(archive)
}

/// The first array of a file, and whether others follow it.
fn read_first(input: &Input) -> Result<(Tensor, bool)> {
    require!(input.place, input.head.starts_with(MAGIC), "this is not a .npy file: it does not start with a header");
    let mut stream = Stream::plain(input, 0..input.len);
    let tensor = Header::parse(&mut stream)?.read(&mut stream)?;
    Ok((tensor, stream.left > 0))
}

pub(crate) fn read_zip(zip: &Zip) -> Result<Archive> {
    let mut archive = Archive::default();
    if let Some(notes) = zip.comment.strip_prefix(super::METADATA_MARK.as_bytes()) {
        let damaged =
            |cause| zip.input.place.malformed(format_args!("the metadata in its comment is damaged: {cause}"));
        archive.metadata = serde_json::from_slice(notes).map_err(damaged)?;
    }
    for member in zip.names() {
        let Some(name) = member.strip_suffix(".npy") else {
            archive.metadata.insert(member.into(), "(not loaded: not an array)".into());
            continue;
        };
        let mut other_content = None;
        let array = zip.read(member, |stream| {
            let header = Header::parse(stream)?;
            other_content = header.other_content();
            header.read(stream)
        })?;
        match other_content {
            Some(content) => drop(archive.metadata.insert(name.into(), format!("(not loaded: an array of {content})"))),
            None => archive.add(name, array),
        }
    }
    let arrays = zip.names().next().is_none() || zip.names().any(|name| name.ends_with(".npy"));
    require!(zip.input.place, arrays, "this zip archive holds neither .npy arrays nor PyTorch's data.pkl");
    Ok(archive)
}

struct Header {
    /// The byte order, kind and size of an element, such as `<f4`. Records have a list instead.
    descr: String,
    fortran_order: bool,
    shape: Vec<usize>,
}

impl Header {
    fn parse(stream: &mut Stream) -> Result<Self> {
        let place = stream.place;
        let start = stream.bytes(stream.left.min(MAGIC.len() + 2))?;
        let width = match start.strip_prefix(MAGIC) {
            Some([1, _]) => 2,
            Some([2 | 3, _]) => 4,
            Some([version, _]) => {
                return Err(place.error(ErrorKind::Unsupported, format_args!("version {version} of .npy is unknown")));
            }
            _ => return Err(place.malformed("the file is truncated or corrupt: it has no .npy header")),
        };
        let mut len = [0; 4];
        stream.read(&mut len[..width])?;
        let len = u32::from_le_bytes(len) as usize;
        let left = stream.left;
        require!(place, len <= left, "the file is truncated or corrupt: a header of {len} bytes in {left}");
        if len > MAX_HEADER_BYTES {
            let cause = format_args!("the header is longer than {MAX_HEADER_BYTES} bytes");
            return Err(place.error(ErrorKind::Unsupported, cause));
        }
        let text = String::from_utf8_lossy(&stream.bytes(len)?).replace('"', "'");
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

    fn read(mut self, stream: &mut Stream) -> Result<Tensor> {
        let place = stream.place;
        let encoding = match self.kind_and_size().as_bytes() {
            b"f2" => Some(Encoding::of(Dtype::F16)),
            b"f4" => Some(Encoding::of(Dtype::F32)),
            b"f8" => Some(Encoding::of(Dtype::F64)),
            b"c8" => Some(Encoding::of(Dtype::C64)),
            b"c16" => Some(Encoding::of(Dtype::C128)),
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
        let spec = packed(place, &self.shape, encoding.dtype)?;
        let needed = spec.layout.numel().saturating_mul(encoding.size);
        let held = stream.left;
        require!(place, needed <= held, "the file is truncated: its shape takes {needed} bytes, and {held} are there");
        let tensor = encoding.read(stream, &spec)?;
        // Only further arrays may follow. Anything else would mean that the header is wrong, or the elements shifted.
        let rest = stream.bytes(stream.left.min(MAGIC.len()))?;
        require!(place, rest.is_empty() || rest == MAGIC, "its shape takes {needed} bytes, but {held} are there");
        if self.fortran_order { tensor.permute(&Vec::from_iter((0..tensor.rank() as isize).rev())) } else { Ok(tensor) }
    }
}
