//! GGUF, llama.cpp's format: typed notes, a table of tensors, and their bytes.

mod header;
mod note;
mod read;
mod types;
mod write;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use gannet_core::Result;

pub use self::note::GgufNote;
pub(crate) use self::read::read;
use crate::Archive;
use crate::file::Place;
use crate::input::Access;

pub(crate) const MAGIC: &[u8; 4] = b"GGUF";

type Notes = BTreeMap<String, GgufNote>;

const ALIGNMENT: &str = "general.alignment";
const DEFAULT_ALIGNMENT: usize = 32;

/// The notes of a file that is one of several parts: its number from 0, how many there are, and the tensors of all.
const PART_NUMBER: &str = "split.no";
const PART_COUNT: &str = "split.count";
const PART_TENSORS: &str = "split.tensors.count";

/// What a GGUF file holds. [`load`](crate::load) gives the same, with the notes as text.
///
/// ```no_run
/// use gannet::io::{Gguf, GgufNote};
///
/// let mut file = Gguf::load("model.gguf")?;
/// file.notes.insert("general.name".into(), GgufNote::Text("renamed".into()));
/// file.save("renamed.gguf")?;
/// # gannet::Result::<()>::Ok(())
/// ```
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Gguf {
    /// The tensors and the quantised matrices, with their axes in gannet's order, which is the reverse of ggml's. Any
    /// `metadata` is saved as further notes.
    pub weights: Archive,
    /// The notes by name.
    pub notes: BTreeMap<String, GgufNote>,
}

impl Gguf {
    /// Reads a file, or all the parts of a split one, given any of them. A tensor in a format that gannet lacks is listed in
    /// [`Archive::unloaded`].
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        read(Place { op: "Gguf::load", path: path.as_ref() }, Access::Copy)
    }

    /// Writes a file, replacing any at `path` in one step.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        write::write(Place { op: "Gguf::save", path: path.as_ref() }, self)
    }

    /// Writes parts of at most `part_bytes` of data each, unless one tensor is larger, and returns the path of the first. For
    /// `model.gguf` they are `model-00001-of-00003.gguf` and so on. It is an error if one of those exists.
    pub fn save_split(&self, path: impl AsRef<Path>, part_bytes: usize) -> Result<PathBuf> {
        write::write_parts(Place { op: "Gguf::save_split", path: path.as_ref() }, self, part_bytes)
    }

    pub(crate) fn into_archive(self) -> Archive {
        Archive {
            metadata: self.notes.into_iter().map(|(name, note)| (name, note.to_string())).collect(),
            ..self.weights
        }
    }
}

/// What [`Gguf::load`] would give, but only its smallest tensors have their elements.
pub fn outline_gguf(path: &Path) -> Result<Gguf> {
    read(Place { op: "Gguf::load", path }, Access::Outline)
}

fn part_name(stem: &str, index: usize, count: usize) -> String {
    format!("{stem}-{:05}-of-{count:05}.gguf", index + 1)
}

/// The names of all the parts of a split file, if `name` is that of one.
pub fn gguf_parts(name: &str) -> Option<Vec<String>> {
    let (rest, count) = name.strip_suffix(".gguf")?.rsplit_once("-of-")?;
    let stem = rest.rsplit_once('-')?.0;
    let count = usize::from(count.parse::<u16>().ok()?);
    let names: Vec<_> = (0..count).map(|index| part_name(stem, index, count)).collect();
    if names.iter().any(|part| part == name) { Some(names) } else { None }
}
