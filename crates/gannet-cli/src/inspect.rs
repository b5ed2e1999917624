//! `gannet inspect`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::Result;
use gannet::io::Archive;
use indicatif::HumanBytes;

use crate::output::one_line;

/// The characters shown of a note.
const NOTE_WIDTH: usize = 100;
/// A longer name does not widen the column of names.
const MAX_NAME_WIDTH: usize = 80;

#[derive(clap::Args)]
pub struct Arguments {
    /// A safetensors, GGUF, NumPy, PyTorch or ONNX file, a checkpoint, or a Hugging Face folder
    file: PathBuf,
}

pub fn run(arguments: Arguments) -> Result<()> {
    let archive = gannet_io::outline(&arguments.file);
    #[cfg(feature = "onnx")]
    if archive.is_err() {
        // ONNX files have no signature, so a damaged one is known only by its name.
        let is_named_so = arguments.file.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("onnx"));
        match gannet::onnx::inspect(&arguments.file) {
            Err(_) if !is_named_so => {}
            summary => return crate::onnx::describe(&summary?),
        }
    }
    let archive = archive?;
    let mut entries = entries(&archive);
    entries.sort_by_cached_key(|entry| natural_order(entry.name));
    let width = entries.iter().map(|entry| entry.name.chars().count()).fold(0, usize::max).min(MAX_NAME_WIDTH);
    let mut elements = 0u64;
    let mut bytes = 0u64;
    for Entry { name, kind, shape, block_len, block_bytes } in &entries {
        say!("{:width$}  {kind:4}  {shape:?}", one_line(name))?;
        let count = shape.iter().fold(1u64, |count, &len| count.saturating_mul(len as u64));
        elements = elements.saturating_add(count);
        bytes = bytes.saturating_add((count / *block_len as u64).saturating_mul(*block_bytes as u64));
    }
    for (name, cause) in &archive.unloaded {
        say!("{:width$}  (not loaded: {})", one_line(name), one_line(cause))?;
    }
    print_notes(&archive.metadata)?;
    let unloaded = match archive.unloaded.len() {
        0 => String::new(),
        count => format!(", not loaded: {count}"),
    };
    say!("tensors: {}, elements: {elements}, size: {}{unloaded}", entries.len(), HumanBytes(bytes))
}

/// A tensor, or a quantised matrix. A tensor's blocks are its elements.
struct Entry<'a> {
    name: &'a str,
    kind: &'static str,
    shape: Vec<usize>,
    block_len: usize,
    block_bytes: usize,
}

fn entries(archive: &Archive) -> Vec<Entry<'_>> {
    let plain = archive.tensors.iter().map(|(name, x)| Entry {
        name,
        kind: x.dtype().name(),
        shape: x.shape().to_vec(),
        block_len: 1,
        block_bytes: x.dtype().size_of(),
    });
    let quantized = archive.quantized.iter().map(|(name, matrix)| Entry {
        name,
        kind: matrix.format().name(),
        shape: matrix.shape().to_vec(),
        block_len: matrix.format().block_len(),
        block_bytes: matrix.format().block_bytes(),
    });
    plain.chain(quantized).collect()
}

pub fn print_notes(notes: &BTreeMap<String, String>) -> Result<()> {
    notes.iter().try_for_each(|(name, note)| {
        let (shown, cut) = note.split_at(note.char_indices().nth(NOTE_WIDTH).map_or(note.len(), |(at, _)| at));
        say!("{} = {}{}", one_line(name), one_line(shown), if cut.is_empty() { "" } else { "..." })
    })
}

/// Puts `layers.2` before `layers.10`.
fn natural_order(name: &str) -> Vec<(Option<u64>, String)> {
    name.split('.').map(|part| (part.parse().ok(), part.into())).collect()
}
