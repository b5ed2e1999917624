//! Versioned snapshots of a training run.

use std::path::{Path, PathBuf};

use gannet_core::ir::stored_untracked;
use gannet_core::{Dtype, ErrorKind, Result};
use gannet_nn::nn::Module;

use crate::archive::ALONE;
use crate::arrangement::Arrangement;
use crate::file::Place;
use crate::weight::Weight;
use crate::{Archive, assign, safetensors};

/// The note that marks a safetensors file as a checkpoint, and the newest format.
const FORMAT_KEY: &str = "gannet_checkpoint";
const FORMAT: u32 = 2;
/// The note that lists the `C128` tensors. Safetensors lacks that type, so they are stored as pairs of `F64`.
const PAIRS_KEY: &str = "gannet_c128";

/// The exact state of a module, in a safetensors file that every later release opens.
///
/// Optimisers, generators and batch loaders are modules too, so one struct of them all is a whole run.
///
/// ```no_run
/// use gannet::nn::{Linear, Module};
/// use gannet::{AdamW, Generator, io::Checkpoint};
///
/// #[derive(Module)]
/// struct Run {
///     model: Linear,
///     optimizer: AdamW,
///     generator: Generator,
/// }
///
/// let generator = Generator::new(0);
/// let model = Linear::new(3, 1, &generator)?;
/// let run = Run { optimizer: AdamW::new(&model, 1e-3)?, model, generator };
/// Checkpoint::save("run.safetensors", &run, &[("data", "version 2")])?;
/// Checkpoint::open("run.safetensors")?.restore(&run)?;
/// # gannet::Result::<()>::Ok(())
/// ```
#[derive(Debug, Clone)]
pub struct Checkpoint {
    path: PathBuf,
    archive: Archive,
    /// Format 1 has none.
    arrangement: Option<Arrangement>,
}

impl Checkpoint {
    /// Writes the parameters and buffers of `module` with your `notes`, replacing any file at `path` in one step.
    pub fn save(path: impl AsRef<Path>, module: &impl Module, notes: &[(&str, &str)]) -> Result<()> {
        let place = Place { op: "Checkpoint::save", path: path.as_ref() };
        let mut archive = Archive::of(module)?;
        archive.metadata.extend(notes.iter().map(|&(name, note)| (name.into(), note.into())));
        let own = [(FORMAT_KEY, FORMAT.to_string()), (PAIRS_KEY, split_into_pairs(&mut archive)?)];
        for (key, note) in Arrangement::of(module).notes().into_iter().chain(own) {
            let taken = archive.metadata.insert(key.into(), note);
            require!(place, taken.is_none(), "a note cannot be named {key}");
        }
        safetensors::write(place, &archive)
    }

    /// Opens what [`Self::save`] wrote.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let place = Place { op: "Checkpoint::open", path: path.as_ref() };
        let mut archive = safetensors::read(place)?;
        let Some(format) = archive.metadata.remove(FORMAT_KEY) else {
            return Err(place.malformed("this safetensors file is not a gannet checkpoint"));
        };
        let Ok(format @ 1..=FORMAT) = format.parse() else {
            let cause = format_args!("its format is {format:?}, and this release reads up to {FORMAT}; update gannet");
            return Err(place.error(ErrorKind::Unsupported, cause));
        };
        if format > 1 {
            join_pairs(place, &mut archive)?;
        }
        let arrangement = (format > 1).then(|| Arrangement::take(place, &mut archive.metadata)).transpose()?;
        Ok(Self { path: place.path.into(), archive, arrangement })
    }

    /// The tensors, and the notes as `metadata`.
    pub fn archive(&self) -> &Archive {
        &self.archive
    }

    /// Copies the state into `module`, and freezes and unfreezes its parameters as they were. If any name, shape or
    /// dtype differs, the error lists them and nothing changes.
    pub fn restore(&self, module: &impl Module) -> Result<()> {
        self.restore_part("", module)
    }

    /// [`Self::restore`] for the part that was saved at `path`, such as `"model"`.
    pub fn restore_part(&self, path: &str, module: &impl Module) -> Result<()> {
        let within = |name: &str| match name.strip_prefix(path)? {
            _ if path.is_empty() => Some(name.to_owned()),
            "" => Some(ALONE.to_owned()),
            rest => rest.strip_prefix('.').map(String::from),
        };
        let op = "Checkpoint::restore";
        let tensors = self.archive.weights(op)?.into_iter().filter_map(|(name, x)| Some((within(&name)?, x))).collect();
        let saved_name = |name: &str| match path {
            "" => name.to_owned(),
            _ if self.archive.tensors.contains_key(path) => path.to_owned(),
            _ => format!("{path}.{name}"),
        };
        let pairs = assign::pair(Place { op, path: &self.path }, module, tensors, false)?;
        // Copies can be updated in place.
        let mut copies = Vec::with_capacity(pairs.len());
        for (name, var, weight) in &pairs {
            let device = stored_untracked(var).device();
            copies.push(match (weight, &self.arrangement) {
                (Weight::Quantized(matrix), _) => Weight::Quantized(matrix.to(device)?),
                (Weight::Plain(x), Some(arrangement)) => {
                    Weight::Plain(arrangement.copy(&saved_name(name), &x.to(device)?)?)
                }
                (Weight::Plain(x), None) => Weight::Plain(x.to(device)?.copy()?),
            });
        }
        pairs.iter().zip(copies).try_for_each(|((_, var, _), copy)| copy.store_in(var))?;
        if let Some(Arrangement { frozen, .. }) = &self.arrangement {
            for (name, var) in module.named_parameters() {
                var.set_trainable(!frozen.contains(&saved_name(&name)));
            }
        }
        Ok(())
    }
}

/// Replaces the `C128` tensors by their pairs, and returns the note that names them.
fn split_into_pairs(archive: &mut Archive) -> Result<String> {
    let mut names = Vec::new();
    for (name, tensor) in archive.tensors.iter_mut().filter(|(_, tensor)| tensor.dtype() == Dtype::C128) {
        *tensor = tensor.view_as_real()?;
        names.push(name);
    }
    Ok(serde_json::json!(names).to_string())
}

/// The reverse of [`split_into_pairs`].
fn join_pairs(place: Place, archive: &mut Archive) -> Result<()> {
    let Some(note) = archive.metadata.remove(PAIRS_KEY) else { return Ok(()) };
    let damaged = || place.malformed(format_args!("its note {PAIRS_KEY} does not list tensors of pairs"));
    for name in serde_json::from_str::<Vec<String>>(&note).map_err(|_| damaged())? {
        let pairs = archive.tensors.get_mut(&name).ok_or_else(damaged)?;
        *pairs = pairs.view_as_complex().map_err(|_| damaged())?;
    }
    Ok(())
}
