//! Finding a model by its Hugging Face name, in the cache that Hugging Face's own tools use.
//!
//! `HF_HOME`, `HF_HUB_CACHE`, `HF_ENDPOINT`, `HF_HUB_OFFLINE`, `HF_TOKEN` and `HF_TOKEN_PATH` mean what they mean
//! there. Without the feature `hub`, nothing is downloaded.

#[cfg(feature = "hub")]
mod download;
#[cfg(feature = "hub")]
mod tokenizer;

use std::collections::BTreeSet;
use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

#[cfg(feature = "hub")]
pub use self::tokenizer::tokenizer;
use crate::config::Config;
use crate::generation;

/// The files in which weights come, the best first. An index lists further ones.
const WEIGHTS: [&str; 4] =
    ["model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json"];

/// The file that [`tokenizer()`] needs.
pub const TOKENIZER: &str = "tokenizer.json";

/// The files that it also reads, if they are there.
pub(crate) const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
const SPECIAL_TOKENS: &str = "special_tokens_map.json";
const ADDED_TOKENS: &str = "added_tokens.json";

/// The folder with the configuration, the weights and the `further` files of `model`, which is a folder already or a
/// name such as `distilbert/distilgpt2` or `owner/name@revision`. What the cache lacks is downloaded.
///
/// If `owner` is a folder here and the cache has no such model, `owner/name` is taken for a mistyped path.
pub fn fetch(model: impl AsRef<Path>, further: &[&str]) -> Result<PathBuf> {
    if model.as_ref().is_dir() {
        return Ok(model.as_ref().into());
    }
    let model = model.as_ref().to_string_lossy();
    ensure!(is_name(&model), "{model}: there is no such folder");
    let repository = Repository::new(&model)?;
    let is_path = !model.contains('@') && model.split_once('/').is_some_and(|(owner, _)| Path::new(owner).is_dir());
    ensure!(
        !is_path || repository.folder.is_dir(),
        "{model}: there is no such file or folder; for the Hugging Face model of that name, write {model}@main"
    );
    let offline = ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"].into_iter().find(|name| {
        variable(name).is_some_and(|value| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str()))
    });
    let cause = match offline {
        Some(name) => anyhow::anyhow!("{name} is set"),
        #[cfg(feature = "hub")]
        None => match download::update(&repository, further) {
            Ok(folder) => return Ok(folder),
            Err(cause) => cause,
        },
        #[cfg(not(feature = "hub"))]
        None => anyhow::anyhow!("this build lacks the feature `hub`"),
    };
    repository.cached(further).ok_or(cause).with_context(|| {
        format!(
            "{model}: there is no such file or folder, and no model of that name is whole in {} or can be downloaded",
            repository.folder.display()
        )
    })
}

/// The path of `file` of the Hugging Face model `name`, if the cache has it.
pub fn cached_file(name: &str, file: &str) -> Option<PathBuf> {
    let path = Repository::new(name).ok()?.latest_snapshot().join(file);
    (is_name(name) && is_plain(file) && path.is_file()).then_some(path)
}

/// Whether `model` has the form of a Hugging Face name.
pub fn is_name(model: &str) -> bool {
    let (name, revision) = split(model);
    name.split('/').count() <= 2 && !name.contains("--") && is_plain(name) && is_plain(revision)
}

fn split(model: &str) -> (&str, &str) {
    model.split_once('@').unwrap_or((model, "main"))
}

/// Whether `path` can go into a URL as it is, and stays beneath any folder to which it is joined.
fn is_plain(path: &str) -> bool {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    path.split('/').all(|part| !part.is_empty() && !part.starts_with('.') && part.chars().all(allowed))
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

/// The path in the first of these variables that is set, with a leading `~` expanded.
fn path_variable(names: &[&str]) -> Option<PathBuf> {
    let path = PathBuf::from(names.iter().find_map(|name| env::var_os(name).filter(|value| !value.is_empty()))?);
    Some(path.strip_prefix("~").ok().and_then(|rest| Some(env::home_dir()?.join(rest))).unwrap_or(path))
}

fn home() -> Option<PathBuf> {
    let caches = || path_variable(&["XDG_CACHE_HOME"]).or_else(|| Some(env::home_dir()?.join(".cache")));
    path_variable(&["HF_HOME"]).or_else(|| Some(caches()?.join("huggingface")))
}

/// A model's part of the cache: `blobs` has contents by hash, `snapshots` links to them by commit and file name, and
/// `refs` has each branch's commit.
struct Repository<'a> {
    #[cfg_attr(not(feature = "hub"), expect(dead_code))]
    name: &'a str,
    revision: &'a str,
    folder: PathBuf,
}

impl<'a> Repository<'a> {
    fn new(model: &'a str) -> Result<Self> {
        let (name, revision) = split(model);
        let cache = path_variable(&["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"]).or_else(|| Some(home()?.join("hub")));
        let folder =
            cache.context("there is no home folder; set HF_HOME")?.join(format!("models--{}", name.replace('/', "--")));
        Ok(Self { name, revision, folder })
    }

    fn reference(&self) -> PathBuf {
        self.folder.join("refs").join(self.revision)
    }

    fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    /// The snapshot that the revision last named.
    fn latest_snapshot(&self) -> PathBuf {
        self.snapshot(std::fs::read_to_string(self.reference()).unwrap_or_else(|_| self.revision.into()).trim())
    }

    fn cached(&self, further: &[&str]) -> Option<PathBuf> {
        let snapshot = self.latest_snapshot();
        gather(&snapshot, further, &mut |file| Ok(snapshot.join(file).is_file())).is_ok().then_some(snapshot)
    }
}

/// Calls `get` for each file that a model needs, which says whether `snapshot` then has it.
fn gather(snapshot: &Path, further: &[&str], get: &mut dyn FnMut(&str) -> Result<bool>) -> Result<()> {
    for file in ["config.json"].iter().chain(further) {
        ensure!(get(file)?, "it has no {file}");
    }
    if further.contains(&TOKENIZER) {
        get(generation::FILE)?;
        // Few models have all of these. The last shows that the others have been asked for, which saves doing so again.
        if !snapshot.join(TOKENIZER_CONFIG).is_file() {
            for optional in [SPECIAL_TOKENS, ADDED_TOKENS, TOKENIZER_CONFIG] {
                get(optional)?;
            }
        }
    }
    for weights in WEIGHTS {
        if !get(weights)? {
            continue;
        }
        let index = weights.ends_with(".json").then(|| Config::read(&snapshot.join(weights))).transpose()?;
        let map = index.as_ref().and_then(|index| index.value("weight_map")?.as_object());
        for shard in map.into_iter().flatten().filter_map(|(_, shard)| shard.as_str()).collect::<BTreeSet<_>>() {
            ensure!(is_plain(shard) && get(shard)?, "it has no {shard:?}, which its index lists");
        }
        return Ok(());
    }
    bail!("it has none of {}", WEIGHTS.join(", "))
}
