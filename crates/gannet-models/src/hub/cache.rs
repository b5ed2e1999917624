//! The layout of Hugging Face's cache, and the variables that say where it is.

use std::path::{Path, PathBuf};
use std::{env, fs, io};

use gannet_core::{ErrorKind, Result};

use crate::errors::fault;

/// Whether `model` has the form of a Hugging Face name.
pub(super) fn is_name(model: &str) -> bool {
    let (name, revision) = split(model);
    name.split('/').count() <= 2 && !name.contains("--") && is_plain(name) && is_plain(revision)
}

fn split(model: &str) -> (&str, &str) {
    model.split_once('@').unwrap_or((model, "main"))
}

/// Whether `path` can go into a URL as it is, and stays beneath any folder to which it is joined.
pub(super) fn is_plain(path: &str) -> bool {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    path.split('/').all(|part| !part.is_empty() && !part.starts_with('.') && part.chars().all(allowed))
}

pub(super) fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

pub(super) fn is_set(name: &str) -> bool {
    variable(name).is_some_and(|value| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str()))
}

/// The variable that forbids downloads, if one does.
pub(super) fn offline_variable() -> Option<&'static str> {
    ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"].into_iter().find(|name| is_set(name))
}

/// The path in the first of these variables that is set, with a leading `~` expanded.
pub(super) fn path_variable(names: &[&str]) -> Option<PathBuf> {
    let path = PathBuf::from(names.iter().find_map(|name| env::var_os(name).filter(|value| !value.is_empty()))?);
    Some(path.strip_prefix("~").ok().and_then(|rest| Some(env::home_dir()?.join(rest))).unwrap_or(path))
}

pub(super) fn home() -> Option<PathBuf> {
    let caches = || path_variable(&["XDG_CACHE_HOME"]).or_else(|| Some(env::home_dir()?.join(".cache")));
    path_variable(&["HF_HOME"]).or_else(|| Some(caches()?.join("huggingface")))
}

/// A model's part of the cache: `blobs` has contents by hash, `snapshots` links to them by commit and file name, `refs`
/// has each branch's commit, and `.no_exist` marks the files that a commit is known to lack.
pub(super) struct Repository {
    pub name: String,
    pub revision: String,
    pub folder: PathBuf,
    /// The name or the quantisation of the GGUF file that is wanted of it.
    pub choice: Option<String>,
}

impl Repository {
    pub fn new(model: &str, choice: Option<&str>) -> Result<Self> {
        let (name, revision) = split(model);
        let cache = path_variable(&["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"]).or_else(|| Some(home()?.join("hub")));
        let cache =
            cache.ok_or_else(|| fault(ErrorKind::Io, model.as_ref(), "there is no home folder; set HF_HOME"))?;
        let folder = cache.join(format!("models--{}", name.replace('/', "--")));
        Ok(Self { name: name.into(), revision: revision.into(), folder, choice: choice.map(String::from) })
    }

    /// The commit that the revision last named.
    pub fn latest_commit(&self) -> String {
        fs::read_to_string(self.reference()).map_or_else(|_| self.revision.clone(), |commit| commit.trim().into())
    }

    pub fn latest_snapshot(&self) -> PathBuf {
        self.snapshot(&self.latest_commit())
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    pub fn blob(&self, hash: &str) -> PathBuf {
        self.folder.join("blobs").join(hash)
    }

    pub fn absence_mark(&self, commit: &str, file: &str) -> PathBuf {
        self.folder.join(".no_exist").join(commit).join(file)
    }

    fn reference(&self) -> PathBuf {
        self.folder.join("refs").join(&self.revision)
    }

    /// Makes the revision name `commit`.
    pub fn move_branch(&self, commit: &str) -> Result<()> {
        if self.latest_commit() == commit {
            return Ok(());
        }
        let path = self.reference();
        let moved = make_folder_of(&path).and_then(|()| gannet_fs::replace(&path, commit.as_bytes()));
        moved.map_err(|cause| fault(ErrorKind::Io, &path, cause))
    }

    /// Makes `file` of the snapshot of `commit` lead to the blob `hash`.
    pub fn link(&self, commit: &str, file: &str, hash: &str) -> io::Result<()> {
        let link = self.snapshot(commit).join(file);
        make_folder_of(&link)?;
        #[cfg(unix)]
        {
            let up = "../".repeat(file.split('/').count() + 1);
            if std::os::unix::fs::symlink(format!("{up}blobs/{hash}"), &link).is_ok() {
                return Ok(());
            }
        }
        // Another program may just have made the link. Where there can be none, the snapshot holds the content itself.
        if link.is_file() {
            return Ok(());
        }
        fs::rename(self.blob(hash), &link).or_else(|cause| if link.is_file() { Ok(()) } else { Err(cause) })
    }
}

pub(super) fn make_folder_of(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}
