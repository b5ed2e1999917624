//! `gannet inspect`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::Result;
use indicatif::HumanBytes;

use crate::output::one_line;

/// The characters shown of a note.
const NOTE_WIDTH: usize = 100;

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
    let plain =
        archive.tensors.iter().map(|(name, x)| (name, x.dtype().name(), x.shape().to_vec(), [1, x.dtype().size_of()]));
    let quantized = archive.quantized.iter().map(|(name, matrix)| {
        let format = matrix.format();
        (name, format.name(), matrix.shape().to_vec(), [format.block_len(), format.block_bytes()])
    });
    let mut tensors: Vec<_> = plain.chain(quantized).collect();
    tensors.sort_by_cached_key(|(name, ..)| natural_order(name));
    let width = tensors.iter().map(|(name, ..)| name.chars().count()).fold(0, usize::max).min(80);
    let (mut elements, mut bytes) = (0u64, 0u64);
    for (name, kind, shape, [block_len, block_bytes]) in &tensors {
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
    say!("tensors: {}, elements: {elements}, size: {}{unloaded}", tensors.len(), HumanBytes(bytes))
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
