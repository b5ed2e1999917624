//! Where a run's checkpoint goes.
//!
//! A run replaces only what it wrote or resumed itself. The one exception is a finished run, which replaces the
//! checkpoint that `--out` names. In any other case it takes a free name.

use std::ffi::OsStr;
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use gannet::io::Checkpoint;
use gannet_fs::{Draft, Stamp, Unnamed};

use crate::files;
use crate::settings::note;

pub struct Destination {
    wanted: PathBuf,
    /// Whether `--out` named it.
    is_named: bool,
    own: Option<Own>,
}

/// A file that holds this run, unless another has replaced it since.
struct Own {
    path: PathBuf,
    stamp: Option<Stamp>,
}

impl Own {
    fn at(path: &Path) -> Self {
        Self { path: path.into(), stamp: Stamp::at(path) }
    }

    fn is_intact(&self) -> bool {
        Stamp::at(&self.path) == self.stamp
    }
}

impl Destination {
    /// The destination of a run with these flags, which learns `text` or else sums.
    pub fn new(out: Option<&Path>, resumed: Option<&Path>, text: Option<&Path>) -> Self {
        let wanted = out.or(resumed).map(PathBuf::from).unwrap_or_else(|| {
            let mut name = text.and_then(Path::file_stem).unwrap_or(OsStr::new("sums")).to_owned();
            name.push(".safetensors");
            name.into()
        });
        let own = resumed.is_some_and(|resumed| files::is_same(resumed, &wanted)).then(|| Own::at(&wanted));
        Self { wanted, is_named: out.is_some(), own }
    }

    /// Finds out before the training, not after, that its result could not be saved.
    pub fn check(&self, text: Option<&Path>) -> Result<()> {
        let path = if self.is_named || self.own.is_some() { self.wanted.clone() } else { self.first_free() };
        check_writable(&path, text).with_context(|| format!("cannot write {}", path.display()))
    }

    /// What the user should know at the start, if another file is in the way.
    pub fn notice(&self) -> Option<String> {
        let wanted = self.wanted.display();
        let free = self.first_free();
        if self.own.is_some() || free == self.wanted || (self.is_named && is_vacant(&self.wanted)) {
            None
        } else if self.is_named {
            Some(format!("{wanted} is replaced when this run has finished; until then it saves as {}", free.display()))
        } else {
            Some(format!("{wanted} exists, so this run saves as {}", free.display()))
        }
    }

    /// Has `write` save the run, and returns the path that it gave it.
    pub fn save(&mut self, is_finished: bool, write: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
        let own = self.own.take().filter(Own::is_intact).map(|own| own.path);
        let may_take_wanted = if !self.is_named {
            false
        } else if is_finished {
            is_vacant(&self.wanted) || is_checkpoint(&self.wanted)
        } else {
            own.is_none() && is_vacant(&self.wanted)
        };
        let path = if may_take_wanted {
            write(&self.wanted)?;
            // An earlier state of this very run. It does no harm if it has to stay.
            if let Some(own) = own
                && own != self.wanted
            {
                let _ = fs::remove_file(own);
            }
            self.wanted.clone()
        } else if let Some(own) = own {
            write(&own)?;
            own
        } else {
            let failed = || format!("cannot write {}", self.first_free().display());
            let file = Unnamed::beside(&self.wanted).with_context(failed)?;
            write(file.path()).with_context(failed)?;
            file.name(self.names()).with_context(failed)?
        };
        self.own = Some(Own::at(&path));
        Ok(path)
    }

    /// The command that goes on from the unfinished checkpoint at `path`.
    pub fn resume_command(&self, path: &Path) -> String {
        let command = format!("gannet train --resume {}", path.display());
        if self.is_named && path != self.wanted {
            format!("{command} --out {}", self.wanted.display())
        } else {
            command
        }
    }

    /// `book.safetensors`, `book-2.safetensors` and so on.
    fn names(&self) -> impl Iterator<Item = PathBuf> {
        let numbered = |number: u64| {
            let mut name = self.wanted.file_stem().unwrap_or_default().to_owned();
            name.push(format!("-{number}"));
            self.wanted.with_file_name(name).with_added_extension(self.wanted.extension().unwrap_or_default())
        };
        [self.wanted.clone()].into_iter().chain((2..).map(numbered))
    }

    fn first_free(&self) -> PathBuf {
        self.names().find(|name| fs::symlink_metadata(name).is_err()).expect("the numbers do not run out")
    }
}

fn check_writable(path: &Path, text: Option<&Path>) -> Result<()> {
    let is_folder = path.is_dir() || path.to_string_lossy().ends_with(std::path::is_separator);
    ensure!(!is_folder, "it is a folder; name a file");
    ensure!(path.file_name().is_some(), "it names no file");
    ensure!(!text.is_some_and(|text| files::is_same(text, path)), "it is the training text");
    // Opening a pipe would wait for its reader.
    if path.is_file() || !path.exists() {
        Draft::new(path)?;
    }
    let may_go = is_vacant(path) || is_checkpoint(path);
    ensure!(may_go, "it is not a checkpoint of `gannet train`; delete it, or name another file with --out");
    Ok(())
}

/// Whether writing to `path` loses nothing: there is no file, an empty one, or a pipe or device.
fn is_vacant(path: &Path) -> bool {
    match fs::metadata(path) {
        Ok(entry) if entry.is_file() => entry.len() == 0,
        Ok(entry) => !entry.is_dir(),
        Err(cause) => cause.kind() == ErrorKind::NotFound,
    }
}

fn is_checkpoint(path: &Path) -> bool {
    // The notes come first, since another program's weights may be larger than memory.
    let has_task = path.is_file() && gannet_io::outline(path).is_ok_and(|file| note(&file.metadata, "task").is_ok());
    has_task && Checkpoint::open(path).is_ok()
}
