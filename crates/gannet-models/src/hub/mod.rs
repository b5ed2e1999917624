//! Where a model comes from: a folder, or Hugging Face's hub through the cache that its own tools use.

mod blob;
mod cache;
mod choice;
mod client;
mod files;

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use gannet_core::{Error, ErrorKind, Result};

use self::cache::{Repository, is_name, is_plain, offline_variable};
pub(crate) use self::files::{CONFIG, Files};
use crate::errors::{blame, fault};

/// A model's folder, or its name on Hugging Face's hub, such as `openai/whisper-tiny` or `owner/name@revision`.
///
/// A language model may be a GGUF file too: its path, or on the hub `owner/name:Q4_K_M` or `owner/name:file.gguf`.
///
/// Any path or string converts into one. What the cache lacks is downloaded when it is needed.
#[derive(Clone)]
pub struct Source {
    model: PathBuf,
    access: Access,
}

/// How the hub is reached.
#[derive(Clone, Default)]
struct Access {
    token: Option<String>,
    report: Option<Arc<Report>>,
}

type Report = dyn Fn(Download) + Send + Sync;

/// How far the download of a file has come.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Download<'a> {
    /// Its name in the model's repository.
    pub file: &'a str,
    /// The bytes so far, with those of an earlier try.
    pub received: u64,
    /// All its bytes, if the hub has said. In the last report they equal `received`.
    pub total: Option<u64>,
}

impl<P: AsRef<Path>> From<P> for Source {
    fn from(model: P) -> Self {
        Self { model: model.as_ref().into(), access: Access::default() }
    }
}

impl fmt::Debug for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Source").field(&self.model).finish()
    }
}

impl Source {
    /// Calls `report` as each file is downloaded.
    #[must_use]
    pub fn on_progress(mut self, report: impl Fn(Download) + Send + Sync + 'static) -> Self {
        self.access.report = Some(Arc::new(report));
        self
    }

    /// Sends this access token, in place of the one in `HF_TOKEN` or the saved one.
    #[must_use]
    pub fn token(mut self, token: impl Into<String>) -> Self {
        self.access.token = Some(token.into());
        self
    }

    /// The path of any one of its files, such as `onnx/model.onnx`.
    pub fn file(&self, name: &str) -> Result<PathBuf> {
        self.read("Source::file", |files| files.require(name))
    }

    /// Another model that is reached in the same way.
    pub(crate) fn beside(&self, model: &str) -> Self {
        Self { model: model.into(), access: self.access.clone() }
    }

    /// What `read` makes of its files, for the public function `op`.
    pub(crate) fn read<T>(&self, op: &'static str, read: impl Fn(&Files) -> Result<T>) -> Result<T> {
        let mut result = None;
        let outcome = self.visit(&mut |files| read(files).map(|value| result = Some(value)));
        outcome.map(|()| result.expect("a read that succeeds has a result")).map_err(|error| blame(op, error))
    }

    fn visit(&self, read: &mut dyn FnMut(&Files) -> Result<()>) -> Result<()> {
        if self.model.is_dir() {
            return read(&Files::in_folder(&self.model));
        }
        if self.model.is_file() {
            return read(&Files::in_gguf(&self.model));
        }
        let repository = self.repository()?;
        let lacking = |cause: &str| {
            let cache = repository.folder.display();
            let lack = format!("there is no such file or folder, and no model of that name is whole in {cache}");
            fault(ErrorKind::Io, &self.model, format_args!("{lack} or can be downloaded: {cause}"))
        };
        let is_lack = |error: &Error| error.kind() == ErrorKind::Io;
        if let Some(variable) = offline_variable() {
            let explained = |error: Error| lacking(&format!("{variable} is set, and {}", error.message()));
            return read(&Files::in_cache(&repository))
                .map_err(|error| if is_lack(&error) { explained(error) } else { error });
        }
        let online = |retries: bool, read: &mut dyn FnMut(&Files) -> Result<()>| {
            let files = Files::on_hub(&repository, &self.access, retries)?;
            read(&files).and_then(|()| files.finish())
        };
        // A cached copy is used at once if the hub fails, and the hub is waited for only if that copy will not do.
        if repository.latest_snapshot().is_dir() {
            match online(false, read) {
                Err(error) if is_lack(&error) => {}
                outcome => return outcome,
            }
            if read(&Files::in_cache(&repository)).is_ok() {
                return Ok(());
            }
        }
        online(true, read).map_err(|error| if is_lack(&error) { lacking(error.message()) } else { error })
    }

    fn repository(&self) -> Result<Repository> {
        let missing =
            |more: &str| fault(ErrorKind::Io, &self.model, format_args!("there is no such file or folder{more}"));
        let (model, choice) = choice::split(self.model.to_str().ok_or_else(|| missing(""))?);
        let is_valid = match choice {
            Some(choice) => is_plain(choice),
            None => !choice::has_gguf_ending(&model),
        };
        if !is_name(&model) || !is_valid {
            return Err(missing(""));
        }
        let repository = Repository::new(&model, choice)?;
        // Beside a folder of its owner's name, it is likelier to be a mistyped path.
        let is_path = !model.contains('@') && model.split_once('/').is_some_and(|(owner, _)| Path::new(owner).is_dir());
        if is_path && !repository.folder.is_dir() {
            return Err(missing(&format!(
                "; for the Hugging Face model of that name, write {}@main",
                self.model.display()
            )));
        }
        Ok(repository)
    }
}
