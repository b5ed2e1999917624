//! A model's files, each of which is fetched when a loader first asks for it.

use std::cell::OnceCell;
use std::collections::BTreeSet;
use std::fs::File;
use std::path::{Path, PathBuf};

use gannet_core::{Error, ErrorKind, Result};
use gannet_io::Archive;

use super::cache::{Repository, is_plain, make_folder_of};
use super::client::Client;
use super::{Access, blob};
use crate::config::Config;
use crate::errors::fault;

pub(crate) const CONFIG: &str = "config.json";

/// The files in which weights come, the best first. An index lists further ones.
const WEIGHTS: [&str; 4] =
    ["model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json"];

pub(crate) struct Files<'a>(Place<'a>);

enum Place<'a> {
    Folder(&'a Path),
    Cache {
        repository: &'a Repository,
        commit: String,
    },
    /// The commit is the one that the hub names for the first file.
    Hub {
        repository: &'a Repository,
        client: Client<'a>,
        commit: OnceCell<String>,
    },
}

impl<'a> Files<'a> {
    pub(super) fn in_folder(folder: &'a Path) -> Self {
        Self(Place::Folder(folder))
    }

    pub(super) fn in_cache(repository: &'a Repository) -> Self {
        Self(Place::Cache { repository, commit: repository.latest_commit() })
    }

    pub(super) fn on_hub(repository: &'a Repository, access: &'a Access, is_patient: bool) -> Result<Self> {
        let client = Client::new(&repository.name, access, is_patient)?;
        Ok(Self(Place::Hub { repository, client, commit: OnceCell::new() }))
    }

    /// The branch moves last, so that it never names a snapshot with files missing.
    pub(super) fn finish(&self) -> Result<()> {
        match &self.0 {
            Place::Hub { repository, commit, .. } => {
                commit.get().map_or(Ok(()), |commit| repository.move_branch(commit))
            }
            _ => Ok(()),
        }
    }

    /// Where the files lie that have been asked for.
    pub fn folder(&self) -> PathBuf {
        match &self.0 {
            Place::Folder(folder) => folder.into(),
            Place::Cache { repository, commit } => repository.snapshot(commit),
            Place::Hub { repository, commit, .. } => repository.snapshot(commit.get().unwrap_or(&repository.revision)),
        }
    }

    /// What finds this model again from anywhere: a whole path, or a name and a commit.
    pub fn address(&self) -> (String, Option<String>) {
        match &self.0 {
            Place::Folder(folder) => (std::path::absolute(folder).unwrap_or(folder.into()).display().to_string(), None),
            Place::Cache { repository, commit } => (repository.name.clone(), Some(commit.clone())),
            Place::Hub { repository, commit, .. } => (repository.name.clone(), commit.get().cloned()),
        }
    }

    /// The path of `file`, if the model has it.
    pub fn find(&self, file: &str) -> Result<Option<PathBuf>> {
        if !is_plain(file) {
            return Err(fault(ErrorKind::Format, &self.folder(), format_args!("{file:?} cannot be a model's file")));
        }
        if let Place::Hub { repository, client, commit } = &self.0 {
            fetch(repository, client, commit, file)?;
        }
        let path = self.folder().join(file);
        // A link that leads nowhere is an error, not an absent file.
        match path.symlink_metadata() {
            Err(_) => Ok(None),
            Ok(_) if path.is_file() => Ok(Some(path)),
            Ok(_) => Err(fault(ErrorKind::Io, &path, "this is not a file")),
        }
    }

    /// Whether the model is sure to lack `file`. The cache alone may not know.
    pub fn surely_lacks(&self, file: &str) -> Result<bool> {
        match &self.0 {
            Place::Cache { repository, commit } => Ok(repository.absence_mark(commit, file).is_file()),
            _ => Ok(self.find(file)?.is_none()),
        }
    }

    pub fn require(&self, file: &str) -> Result<PathBuf> {
        self.find(file)?.ok_or_else(|| self.lack(file))
    }

    /// The error for a model without `what`.
    pub fn lack(&self, what: &str) -> Error {
        match &self.0 {
            Place::Hub { client, commit, .. } if commit.get().is_none() => {
                client.failure(format_args!("has no such model or revision, or it has no {what}"))
            }
            _ => fault(ErrorKind::Io, &self.folder(), format_args!("it has no {what}")),
        }
    }

    pub fn config(&self, file: &str) -> Result<Config> {
        Config::read(&self.require(file)?)
    }

    pub fn optional_config(&self, file: &str) -> Result<Option<Config>> {
        self.find(file)?.map(|path| Config::read(&path)).transpose()
    }

    pub fn config_or_empty(&self, file: &str) -> Result<Config> {
        Ok(self.optional_config(file)?.unwrap_or_else(|| Config::empty(self.folder().join(file))))
    }

    /// The weights in the folder `within`, which is empty or ends in a slash, and their file.
    pub fn weights(&self, within: &str) -> Result<(Archive, PathBuf)> {
        for name in WEIGHTS {
            let Some(path) = self.find(&format!("{within}{name}"))? else { continue };
            if name.ends_with(".json") && matches!(self.0, Place::Hub { .. }) {
                let index = Config::read(&path)?;
                let shards = index.value("weight_map").and_then(|map| map.as_object()).into_iter().flatten();
                for shard in shards.filter_map(|(_, shard)| shard.as_str()).collect::<BTreeSet<_>>() {
                    self.require(&format!("{within}{shard}"))?;
                }
            }
            return Ok((gannet_io::load(&path)?, path));
        }
        Err(self.lack(&format!("weights: none of {}", WEIGHTS.join(", "))))
    }
}

/// Brings `file` into the snapshot, if the model has it.
fn fetch(repository: &Repository, client: &Client, commit: &OnceCell<String>, file: &str) -> Result<()> {
    let is_settled = |commit: &String| {
        repository.snapshot(commit).join(file).is_file() || repository.absence_mark(commit, file).is_file()
    };
    if commit.get().is_some_and(is_settled) {
        return Ok(());
    }
    let Some(description) = client.describe(commit.get().unwrap_or(&repository.revision), file)? else {
        if let Some(mark) = commit.get().map(|commit| repository.absence_mark(commit, file)) {
            // It only saves asking again, so a cache that cannot be written does no harm.
            let _ = make_folder_of(&mark).and_then(|()| File::create(&mark));
        }
        return Ok(());
    };
    let commit = commit.get_or_init(|| description.commit.clone());
    let link = repository.snapshot(commit).join(file);
    if link.is_file() {
        return Ok(());
    }
    blob::download(client, commit, file, &description, &repository.blob(&description.hash))?;
    repository.link(commit, file, &description.hash).map_err(|cause| fault(ErrorKind::Io, &link, cause))
}
