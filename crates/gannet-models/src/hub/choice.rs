//! Which of a repository's GGUF files a name means.

use std::fs;
use std::path::Path;

use gannet_io::gguf_parts;

/// `model` as a repository with any revision, and what picks a GGUF file of it: `owner/name:Q4_0`, `owner/name:file.gguf` or
/// `owner/name/file.gguf`. A revision may stand before the choice or after it.
pub(super) fn split(model: &str) -> (String, Option<&str>) {
    let is_path = model.split('@').next().is_some_and(has_gguf_ending);
    let separator = match model.find(':') {
        None if is_path => model.match_indices('/').nth(1).map(|(at, _)| at),
        colon => colon,
    };
    let Some(at) = separator else { return (model.into(), None) };
    let name = &model[..at];
    let choice = &model[at + 1..];
    match choice.split_once('@') {
        Some((choice, revision)) => (format!("{name}@{revision}"), Some(choice)),
        None => (name.into(), Some(choice)),
    }
}

pub(super) fn has_gguf_ending(name: &str) -> bool {
    name.ends_with(".gguf")
}

/// The models among `files`: no later parts of a split one, and no projectors for pictures.
pub(super) fn models(files: Vec<String>) -> Vec<String> {
    let is_first = |file: &String| gguf_parts(file).is_none_or(|parts| parts[0] == *file);
    files.into_iter().filter(|file| has_gguf_ending(file) && !file.contains("mmproj") && is_first(file)).collect()
}

/// The one of `models` whose name ends in this `quantization`. Of several, the others are variants with longer names.
pub(super) fn with_quantization<'a>(models: &'a [String], quantization: &str) -> Option<&'a String> {
    let fits = |file: &&String| {
        let stem = file.trim_end_matches(".gguf");
        let stem = stem.split_once("-00001-of-").map_or(stem, |(stem, _)| stem).to_lowercase();
        stem.strip_suffix(&quantization.to_lowercase())
            .is_some_and(|rest| rest.is_empty() || rest.ends_with(['-', '.', '_', '/']))
    };
    models.iter().filter(fits).min_by_key(|file| (file.len(), *file))
}

/// The files in `folder` and in the folders just beneath it, where split models are kept.
pub(super) fn files_in(folder: &Path) -> Vec<String> {
    let names = |folder: &Path| {
        fs::read_dir(folder).into_iter().flatten().flatten().filter_map(|entry| entry.file_name().into_string().ok())
    };
    let with_inner = |name: String| {
        names(&folder.join(&name)).map(|inner| format!("{name}/{inner}")).chain([name.clone()]).collect::<Vec<_>>()
    };
    names(folder).flat_map(with_inner).collect()
}
