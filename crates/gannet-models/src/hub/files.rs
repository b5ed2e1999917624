//! A model's files, each of which is fetched when a loader first asks for it.

use std::cell::OnceCell;
use std::collections::BTreeSet;
use std::fs::File;
use std::path::{Path, PathBuf};

use gannet_core::{Error, ErrorKind, Result};
use gannet_io::{Archive, WEIGHT_FILES, gguf_parts};

use super::cache::{Repository, is_plain, make_folder_of};
use super::client::Client;
use super::{Access, blob, choice};
use crate::config::Config;
use crate::errors::{fault, read_weights};
use crate::gguf::GgufModel;

pub(crate) const CONFIG: &str = "config.json";

pub(crate) struct Files<'a> {
    location: Location<'a>,
    gguf: OnceCell<GgufModel>,
}

enum Location<'a> {
    Folder(&'a Path),
    Gguf(&'a Path),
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
    fn new(location: Location<'a>) -> Self {
        Self { location, gguf: OnceCell::new() }
    }

    pub(super) fn in_gguf(file: &'a Path) -> Self {
        Self::new(Location::Gguf(file))
    }

    pub(super) fn in_folder(folder: &'a Path) -> Self {
        Self::new(Location::Folder(folder))
    }

    pub(super) fn in_cache(repository: &'a Repository) -> Self {
        Self::new(Location::Cache { repository, commit: repository.latest_commit() })
    }

    pub(super) fn on_hub(repository: &'a Repository, access: &'a Access, retries: bool) -> Result<Self> {
        let client = Client::new(&repository.name, access, retries)?;
        Ok(Self::new(Location::Hub { repository, client, commit: OnceCell::new() }))
    }

    /// The branch moves last, so that it never names a snapshot with files missing.
    pub(super) fn finish(&self) -> Result<()> {
        match &self.location {
            Location::Hub { repository, commit, .. } => {
                commit.get().map_or(Ok(()), |commit| repository.move_branch(commit))
            }
            _ => Ok(()),
        }
    }

    /// Where the files lie that have been asked for.
    pub fn folder(&self) -> PathBuf {
        match &self.location {
            Location::Folder(path) | Location::Gguf(path) => path.into(),
            Location::Cache { repository, commit } => repository.snapshot(commit),
            Location::Hub { repository, commit, .. } => {
                repository.snapshot(commit.get().unwrap_or(&repository.revision))
            }
        }
    }

    /// What finds this model again from anywhere: a whole path, or a name and a commit.
    pub fn address(&self) -> Result<(String, Option<String>)> {
        let (repository, commit) = match &self.location {
            Location::Folder(path) | Location::Gguf(path) => {
                return Ok((std::path::absolute(path).unwrap_or(path.into()).display().to_string(), None));
            }
            Location::Cache { repository, commit } => (repository, Some(commit)),
            Location::Hub { repository, commit, .. } => (repository, commit.get()),
        };
        let file = self.gguf()?.and_then(|model| model.path.strip_prefix(self.folder()).ok());
        let file = file.map(|file| format!(":{}", file.display()).replace('\\', "/")).unwrap_or_default();
        Ok((format!("{}{file}", repository.name), commit.cloned()))
    }

    /// The model's GGUF file, if it is one.
    pub fn gguf(&self) -> Result<Option<&GgufModel>> {
        if self.gguf.get().is_none() {
            let path = match (&self.location, self.choice()) {
                (Location::Gguf(path), _) => path.into(),
                (_, Some(choice)) => self.fetch_gguf(choice)?,
                (_, None) => return Ok(None),
            };
            let _ = self.gguf.set(GgufModel::open(&path)?);
        }
        Ok(self.gguf.get())
    }

    fn choice(&self) -> Option<&str> {
        match &self.location {
            Location::Folder(_) | Location::Gguf(_) => None,
            Location::Cache { repository, .. } | Location::Hub { repository, .. } => repository.choice.as_deref(),
        }
    }

    /// The path of the repository's file of this name or quantisation, beside which any further parts then lie.
    fn fetch_gguf(&self, choice: &str) -> Result<PathBuf> {
        let file = match &self.location {
            _ if choice::has_gguf_ending(choice) => choice.to_owned(),
            Location::Hub { repository, client, .. } => {
                let models = choice::models(client.list(&repository.revision)?);
                let lack = || format!("it has no GGUF file for {choice}, but these: {}", models.join(", "));
                let found = choice::with_quantization(&models, choice);
                found.ok_or_else(|| fault(ErrorKind::Domain, repository.name.as_ref(), lack()))?.clone()
            }
            _ => {
                let models = choice::models(choice::files_in(&self.folder()));
                choice::with_quantization(&models, choice)
                    .ok_or_else(|| self.lack(&format!("GGUF file for {choice}")))?
                    .clone()
            }
        };
        let fetch = |file: &String| self.locate(file)?.ok_or_else(|| self.lack(file));
        gguf_parts(&file).into_iter().flatten().try_for_each(|part| fetch(&part).map(drop))?;
        fetch(&file)
    }

    /// The path of `file`, if the model has it.
    pub fn find(&self, file: &str) -> Result<Option<PathBuf>> {
        if matches!(self.location, Location::Gguf(_)) || self.choice().is_some() {
            let cause = "name the model's folder; only a language model can be one file, in GGUF";
            return Err(fault(ErrorKind::Unsupported, &self.folder(), cause));
        }
        self.locate(file)
    }

    fn locate(&self, file: &str) -> Result<Option<PathBuf>> {
        if !is_plain(file) {
            return Err(fault(ErrorKind::Format, &self.folder(), format_args!("{file:?} cannot be a model's file")));
        }
        if let Location::Hub { repository, client, commit } = &self.location {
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
        match &self.location {
            Location::Cache { repository, commit } => Ok(repository.absence_mark(commit, file).is_file()),
            _ => Ok(self.find(file)?.is_none()),
        }
    }

    pub fn require(&self, file: &str) -> Result<PathBuf> {
        self.find(file)?.ok_or_else(|| self.lack(file))
    }

    /// The error for a model without `what`.
    pub fn lack(&self, what: &str) -> Error {
        let hint = if what == CONFIG {
            "; for a GGUF file, add its name or quantisation, as in owner/name:Q4_K_M"
        } else {
            ""
        };
        match &self.location {
            Location::Hub { client, commit, .. } if commit.get().is_none() => {
                client.failure(format_args!("has no such model or revision, or it has no {what}{hint}"))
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
        for name in WEIGHT_FILES {
            let Some(path) = self.find(&format!("{within}{name}"))? else { continue };
            if name.ends_with(".json") {
                self.fetch_shards(within, &Config::read(&path)?)?;
            }
            return Ok((read_weights(&path)?, path));
        }
        Err(self.lack(&format!("weights: none of {}", WEIGHT_FILES.join(", "))))
    }

    /// Downloads the files that an `index` in the folder `within` lists.
    fn fetch_shards(&self, within: &str, index: &Config) -> Result<()> {
        if !matches!(self.location, Location::Hub { .. }) {
            return Ok(());
        }
        let entries = index.value("weight_map").and_then(|map| map.as_object()).into_iter().flatten();
        for shard in entries.filter_map(|(_, shard)| shard.as_str()).collect::<BTreeSet<_>>() {
            self.require(&format!("{within}{shard}"))?;
        }
        Ok(())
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
