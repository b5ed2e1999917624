//! Files that are deleted unless they get a name. The `tempfile` crate would slow every cold build.

use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, ErrorKind};
use std::path::{self, Path, PathBuf};

/// A name is 64 random bits, so a second try is needed only if something is badly wrong.
const MAX_TRIES: u32 = 16;

pub(crate) struct Temporary {
    /// Absolute, so that it outlasts a change of the working folder.
    path: PathBuf,
    is_renamed: bool,
}

impl Temporary {
    pub(crate) fn create_in(folder: &Path) -> io::Result<(File, Self)> {
        let folder = path::absolute(folder)?;
        let random = RandomState::new();
        for attempt in 0..MAX_TRIES {
            let path = folder.join(format!(".gannet-{:016x}.partial", random.hash_one(attempt)));
            match File::create_new(&path) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
                created => return Ok((created?, Self { path, is_renamed: false })),
            }
        }
        Err(ErrorKind::AlreadyExists.into())
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    /// Moves the file to `target`, in place of whatever is there.
    pub(crate) fn rename(mut self, target: &Path) -> io::Result<()> {
        fs::rename(&self.path, target)?;
        self.is_renamed = true;
        Ok(())
    }
}

impl Drop for Temporary {
    fn drop(&mut self) {
        if !self.is_renamed {
            let _ = fs::remove_file(&self.path);
        }
    }
}
