//! Writing `.npy` and `.npz`. The same tensors always give the same bytes.

use std::io::Write;
use std::path::Path;

use flate2::Compression;
use flate2::write::DeflateEncoder;
use gannet_core::ir::array;
use gannet_core::{Device, Dtype, ErrorKind, Result, Tensor};
use rawzip::{CompressionMethod, ZipArchiveWriter};

use super::{MAGIC, METADATA_MARK};
use crate::Archive;
use crate::file::Place;

/// What precedes the header: the magic string, the version and the header's length.
const PREFIX_BYTES: usize = MAGIC.len() + 4;
/// NumPy starts the elements at a multiple of this.
const ALIGNMENT: usize = 64;

/// Writes a `.npy` file, replacing any file at `path` in one step. NumPy has no `bf16`, so cast that first.
///
/// A transposed matrix is stored as it lies, in Fortran order.
pub fn save_npy(path: impl AsRef<Path>, tensor: &Tensor) -> Result<()> {
    let place = Place { op: "save_npy", path: path.as_ref() };
    place.replace(&mut |file| write_array(place, "the tensor", tensor, file))
}

/// Writes the tensors as a `.npz` file, like `numpy.savez`. The metadata goes into the zip archive's comment, where
/// [`load`](crate::load) finds it.
pub fn save_npz(path: impl AsRef<Path>, archive: &Archive) -> Result<()> {
    write_zip(Place { op: "save_npz", path: path.as_ref() }, archive, CompressionMethod::STORE)
}

/// [`save_npz`] with compression, like `numpy.savez_compressed`.
pub fn save_npz_compressed(path: impl AsRef<Path>, archive: &Archive) -> Result<()> {
    write_zip(Place { op: "save_npz_compressed", path: path.as_ref() }, archive, CompressionMethod::DEFLATE)
}

fn write_zip(place: Place, archive: &Archive, method: CompressionMethod) -> Result<()> {
    let failed = |cause: rawzip::Error| place.error(ErrorKind::Io, cause);
    archive.expect_whole(place)?;
    if let Some(name) = archive.quantized.keys().next() {
        return Err(
            place.error(ErrorKind::Unsupported, format_args!("{name:?} is quantised, which the format cannot hold"))
        );
    }
    for name in archive.tensors.keys() {
        let plain = name.split('/').all(|part| !matches!(part, "" | "." | "..") && !part.contains(['\\', ':', '\0']));
        require!(place, plain, "{name:?} cannot be the name of a file in a zip archive");
    }
    let comment = comment_of(place, archive)?;
    place.replace(&mut |file| {
        let mut zip = ZipArchiveWriter::new(file);
        zip.set_comment(comment.as_str());
        for (name, tensor) in &archive.tensors {
            let member = format!("{name}.npy");
            let name = format!("{name:?}");
            let (mut entry, config) =
                zip.new_file(member.as_str()).compression_method(method).start().map_err(failed)?;
            let fill = |sink: &mut dyn Write| {
                let mut counted = config.wrap(sink);
                write_array(place, &name, tensor, &mut counted)?;
                Ok(counted.finish().map_err(failed)?.1)
            };
            let summary: Result<_> = if method == CompressionMethod::STORE {
                fill(&mut entry)
            } else {
                let mut encoder = DeflateEncoder::new(&mut entry, Compression::default());
                fill(&mut encoder)
                    .and_then(|summary| encoder.try_finish().map(|()| summary).map_err(|cause| place.io(cause)))
            };
            entry.finish(summary?).map_err(failed)?;
        }
        zip.finish().map(drop).map_err(failed)
    })
}

fn comment_of(place: Place, archive: &Archive) -> Result<String> {
    if archive.metadata.is_empty() {
        return Ok(String::new());
    }
    let comment = format!("{METADATA_MARK}{}", serde_json::json!(archive.metadata));
    let len = comment.len();
    let most = usize::from(u16::MAX);
    let fix = "save as safetensors, or clear the archive's `metadata`";
    require!(place, len <= most, "the metadata takes {len} bytes, and a .npz file holds {most}; {fix}");
    Ok(comment)
}

fn write_array(place: Place, name: &str, tensor: &Tensor, file: &mut dyn Write) -> Result<()> {
    let descr = match tensor.dtype() {
        Dtype::F16 => "<f2",
        Dtype::F32 => "<f4",
        Dtype::F64 => "<f8",
        Dtype::C64 => "<c8",
        Dtype::C128 => "<c16",
        Dtype::I32 => "<i4",
        Dtype::I64 => "<i8",
        Dtype::I8 => "|i1",
        Dtype::U8 => "|u1",
        Dtype::Bool => "|b1",
        dtype => {
            return Err(
                place.error(ErrorKind::Unsupported, format_args!("{name} is {dtype}, which NumPy lacks; cast it"))
            );
        }
    };
    let reversed = tensor.detach().permute(&Vec::from_iter((0..tensor.rank() as isize).rev()))?;
    let (order, elements) = if !tensor.is_contiguous() && reversed.is_contiguous() {
        ("True", reversed)
    } else {
        ("False", tensor.detach().to_contiguous()?)
    };
    let elements = elements.to(Device::Cpu)?;
    let shape: String = tensor.shape().iter().map(|len| format!("{len},")).collect();
    let header = format!("{{'descr': '{descr}', 'fortran_order': {order}, 'shape': ({shape}), }}");
    // Spaces and a line feed fill the header up to where the elements begin.
    let len = (PREFIX_BYTES + header.len() + 1).next_multiple_of(ALIGNMENT) - PREFIX_BYTES;
    let header = format!("{header:0$}\n", len - 1);
    let data = if elements.numel() > 0 { array(place.op, &elements)?.as_bytes() } else { &[] };
    let parts = [MAGIC, &[1, 0], &(len as u16).to_le_bytes(), header.as_bytes(), data];
    parts.iter().try_for_each(|part| file.write_all(part)).map_err(|cause| place.io(cause))
}
