//! Replacing a file in one step, and reading text. Whenever the process or the machine stops during a replacement, the old
//! content or the new is there whole.
//!
//! This crate is an internal part of `gannet` and makes no promise of stability.

#![forbid(unsafe_code)]

mod temporary;
#[cfg(feature = "text")]
mod text;

use std::fs::{self, File, Metadata};
use std::io::{self, BufWriter, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use temporary::Temporary;
#[cfg(feature = "text")]
pub use text::{read_text, read_text_file};

/// Linux follows as many.
const MAX_LINKS: usize = 40;

/// Replaces the file at `path` by `content`.
pub fn replace(path: &Path, content: &[u8]) -> io::Result<()> {
    let mut draft = Draft::new(path)?;
    draft.write_all(content)?;
    draft.finish()?.commit()
}

/// A file's new content while it is written. Dropping it leaves the file as it was.
pub struct Draft {
    writer: BufWriter<File>,
    staged: Staged,
}

impl Draft {
    /// Starts to replace or to make the file at `path`.
    ///
    /// A link keeps pointing at the file, which keeps its permissions. A read-only file is refused, as a plain write
    /// would be. A pipe or device stays what it is, and is written directly.
    pub fn new(path: &Path) -> io::Result<Self> {
        let old = match fs::metadata(path) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => None,
            old => Some(old?),
        };
        if old.as_ref().is_some_and(|old| !old.is_file()) {
            let staged = Staged { temporary: None, target: path.into() };
            return Ok(Self { writer: BufWriter::new(File::create(path)?), staged });
        }
        let permissions = old.map(|old| old.permissions());
        if permissions.as_ref().is_some_and(fs::Permissions::readonly) {
            return Err(io::Error::new(ErrorKind::PermissionDenied, "the file is read-only"));
        }
        let target = follow_links(path);
        let (file, temporary) = Temporary::create_in(folder_of(&target))?;
        if let Some(permissions) = permissions {
            // Not every file system has them.
            let _ = file.set_permissions(permissions);
        }
        Ok(Self { writer: BufWriter::new(file), staged: Staged { temporary: Some(temporary), target } })
    }

    /// Brings the content to the disk. What remains needs no more room there.
    pub fn finish(mut self) -> io::Result<Staged> {
        self.writer.flush()?;
        if self.staged.temporary.is_some() {
            self.writer.get_ref().sync_all()?;
        }
        Ok(self.staged)
    }
}

impl Write for Draft {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.writer.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.writer.flush()
    }
}

/// A file's whole new content, under a temporary name. Dropping it leaves the file as it was.
#[must_use]
pub struct Staged {
    temporary: Option<Temporary>,
    target: PathBuf,
}

impl Staged {
    /// Puts the new content in the file's place.
    pub fn commit(self) -> io::Result<()> {
        let Some(temporary) = self.temporary else { return Ok(()) };
        temporary.rename(&self.target)?;
        sync_folder_of(&self.target);
        Ok(())
    }
}

/// A new file that gets its name only when it is whole, and never at the cost of another. Dropping it deletes it.
pub struct Unnamed(Temporary);

impl Unnamed {
    /// An empty one in the folder of `path`.
    pub fn beside(path: &Path) -> io::Result<Self> {
        Ok(Self(Temporary::create_in(folder_of(path))?.1))
    }

    /// Where to write it.
    pub fn path(&self) -> &Path {
        self.0.path()
    }

    /// Gives it the first of `names` at which there is nothing, and returns that.
    pub fn name(self, names: impl IntoIterator<Item = PathBuf>) -> io::Result<PathBuf> {
        for name in names {
            match fs::hard_link(self.path(), &name) {
                Ok(()) => sync_folder_of(&name),
                Err(_) if fs::symlink_metadata(&name).is_ok() => continue,
                // Some file systems have no links, and can rename only in the way that replaces.
                Err(_) => Staged { temporary: Some(self.0), target: name.clone() }.commit()?,
            }
            return Ok(name);
        }
        Err(ErrorKind::AlreadyExists.into())
    }
}

/// What tells one version of a file from the next.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Stamp {
    len: u64,
    modified: Option<SystemTime>,
    /// The clock of a file system is coarse, and a replaced file has another inode.
    #[cfg(unix)]
    inode: u64,
}

impl Stamp {
    /// That of the file which is at `path` now, if there is one.
    pub fn at(path: &Path) -> Option<Self> {
        fs::metadata(path).ok().as_ref().map(Self::of)
    }

    /// That of the file with this `metadata`.
    pub fn of(metadata: &Metadata) -> Self {
        Self {
            len: metadata.len(),
            modified: metadata.modified().ok(),
            #[cfg(unix)]
            inode: std::os::unix::fs::MetadataExt::ino(metadata),
        }
    }
}

/// So that files reach the disk in the order of their commits. Not every system can sync a folder.
fn sync_folder_of(path: &Path) {
    let _ = File::open(folder_of(path)).and_then(|folder| folder.sync_all());
}

/// Where `path` leads, even if nothing is there yet.
fn follow_links(path: &Path) -> PathBuf {
    let mut path = path.to_owned();
    for _ in 0..MAX_LINKS {
        let Ok(next) = fs::read_link(&path) else { break };
        path = folder_of(&path).join(next);
    }
    path
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_changes_until_the_commit() -> io::Result<()> {
        let folder = tempfile::tempdir()?;
        let path = folder.path().join("file");
        replace(&path, b"old")?;
        let stamp = Stamp::at(&path);
        let draft = || {
            let mut draft = Draft::new(&path)?;
            draft.write_all(b"newer").map(|()| draft)
        };
        drop((draft()?, draft()?.finish()?));
        let staged = draft()?.finish()?;
        assert!(fs::read(&path)? == b"old" && Stamp::at(&path) == stamp);
        staged.commit()?;
        assert!(fs::read(&path)? == b"newer" && Stamp::at(&path) != stamp);
        assert_eq!(fs::read_dir(&folder)?.count(), 1);
        Ok(())
    }

    #[test]
    fn a_new_file_takes_the_first_free_name() -> io::Result<()> {
        let folder = tempfile::tempdir()?;
        let names = ["first", "second"].map(|name| folder.path().join(name));
        let create = |content: &[u8]| {
            let file = Unnamed::beside(&names[0])?;
            replace(file.path(), content)?;
            file.name(names.clone())
        };
        assert_eq!([create(b"1")?, create(b"2")?], names);
        assert_eq!(create(b"3").unwrap_err().kind(), ErrorKind::AlreadyExists);
        assert!(fs::read(&names[0])? == b"1" && fs::read(&names[1])? == b"2" && fs::read_dir(&folder)?.count() == 2);
        Ok(())
    }

    #[test]
    #[cfg(unix)]
    fn links_and_permissions_are_kept() -> io::Result<()> {
        use std::os::unix::fs::{PermissionsExt, symlink};

        let folder = tempfile::tempdir()?;
        let [plain, file, link, outer] = ["plain", "file", "link", "outer"].map(|name| folder.path().join(name));
        let mode = |path: &Path| fs::metadata(path).unwrap().permissions().mode() & 0o777;
        symlink("file", &link)?;
        symlink(&link, &outer)?;
        fs::write(&plain, "")?;
        replace(&outer, b"first")?;
        assert_eq!(mode(&file), mode(&plain));

        fs::set_permissions(&file, fs::Permissions::from_mode(0o640))?;
        replace(&outer, b"second")?;
        assert!(outer.is_symlink() && link.is_symlink() && mode(&file) == 0o640);

        fs::set_permissions(&file, fs::Permissions::from_mode(0o444))?;
        assert_eq!(replace(&outer, b"third").unwrap_err().kind(), ErrorKind::PermissionDenied);
        assert_eq!(fs::read(&file)?, b"second");
        Ok(())
    }
}
