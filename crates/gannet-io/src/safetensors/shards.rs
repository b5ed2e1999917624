//! Sets of shards: files of tensors, and a JSON index that says which file holds each.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Component, Path, PathBuf};

use gannet_core::{ErrorKind, Result};
use gannet_fs::Stamp;
use serde_json::{Value, json};

use super::read::json_object;
use super::write::stage;
use crate::file::{Place, Staged};
use crate::input::Input;
use crate::weight::{byte_len, shard_ranges};
use crate::{Archive, blocks};

/// The ending of the second name that a shard has while its set is replaced.
const SET_ASIDE: &str = ".gannet-old";

/// The file of each tensor.
type WeightMap = BTreeMap<String, String>;

fn weight_map(index: &Input) -> Result<WeightMap> {
    let place = index.place;
    let Some(Value::Object(map)) = json_object(index, "index", 0..index.len)?.remove("weight_map") else {
        return Err(place.malformed("this is not an index of shards: it has no weight_map"));
    };
    let is_inside = |shard: &&str| {
        Path::new(shard).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
    };
    let mut shards = WeightMap::new();
    for (name, shard) in map {
        let Some(file) = shard.as_str().filter(is_inside) else {
            return Err(place.malformed(format_args!("{name:?} is in {shard}, which is not a file beside the index")));
        };
        shards.insert(name, file.to_owned());
    }
    Ok(shards)
}

/// The files that `map` names, each once.
fn files_in(map: &WeightMap) -> BTreeSet<String> {
    let mut files = BTreeSet::new();
    files.extend(map.values().cloned());
    files
}

pub(crate) fn read_shards(index: &Input, read_file: fn(&Input) -> Result<Archive>) -> Result<Archive> {
    let place = index.place;
    let map = weight_map(index)?;
    let mut whole = Archive::default();
    for shard in &files_in(&map) {
        let path = place.path.with_file_name(shard);
        let part = Input::read_with(Place { path: &path, ..place }, index.access, read_file);
        // A save replaces the index before any shard, so this shard is of the same set as those before it.
        if Stamp::at(place.path) != Some(index.stamp) {
            return Err(place.changed());
        }
        let part = part?;
        whole.tensors.extend(part.tensors.into_iter().filter(|(name, _)| map.get(name) == Some(shard)));
        whole.quantized.extend(part.quantized.into_iter().filter(|(name, _)| map.get(name) == Some(shard)));
        whole.unloaded.extend(part.unloaded.into_iter().filter(|(name, _)| map.get(name) == Some(shard)));
        whole.metadata.extend(part.metadata);
    }
    for (name, shard) in &map {
        require!(place, whole.has(name), "{name:?} is listed in {shard:?}, which does not hold it");
    }
    Ok(whole)
}

/// Writes into an existing `folder` files of at most `shard_bytes` of data each, unless one tensor is larger, and
/// their `model.safetensors.index.json`, as Hugging Face lays them out. Whenever this stops, the index leads to the
/// whole old set or the whole new one.
pub fn save_safetensors_sharded(folder: impl AsRef<Path>, archive: &Archive, shard_bytes: usize) -> Result<()> {
    let place = Place { op: "save_safetensors_sharded", path: folder.as_ref() };
    archive.expect_whole(place)?;
    let archive = &blocks::as_bytes(place, archive)?;
    if place.path.join("model.safetensors").exists() {
        return Err(
            place.error(ErrorKind::Io, "the model.safetensors in this folder would be loaded instead of the shards")
        );
    }
    let shards = split(archive, shard_bytes);
    let count = shards.len();
    let files: Vec<_> = (1..=count).map(|number| format!("model-{number:05}-of-{count:05}.safetensors")).collect();
    let paths: Vec<_> = files.iter().map(|file| place.path.join(file)).collect();
    let mut staged = Vec::new();
    let mut map = WeightMap::new();
    for ((file, path), shard) in files.iter().zip(&paths).zip(shards) {
        staged.push(stage(Place { path, ..place }, &shard)?);
        map.extend(shard.tensors.into_keys().map(|name| (name, file.clone())));
    }
    let total = archive.tensors.values().map(byte_len).fold(0, usize::saturating_add);
    let place = Place { path: &place.path.join("model.safetensors.index.json"), ..place };
    staged.push(stage_index(place, &json!({ "metadata": { "total_size": total }, "weight_map": map }))?);

    let old = set_aside(place, &files)?;
    staged.into_iter().try_for_each(Staged::commit)?;
    remove(&old);
    Ok(())
}

fn split(archive: &Archive, shard_bytes: usize) -> Vec<Archive> {
    let tensors: Vec<_> = archive.tensors.iter().map(|(name, tensor)| (name.clone(), tensor.clone())).collect();
    let sizes: Vec<_> = archive.tensors.values().map(byte_len).collect();
    let mut shards = Vec::new();
    for range in shard_ranges(&sizes, shard_bytes) {
        let mut shard: Archive = tensors[range].iter().cloned().collect();
        shard.metadata = archive.metadata.clone();
        shards.push(shard);
    }
    shards
}

fn stage_index<'a>(place: Place<'a>, index: &Value) -> Result<Staged<'a>> {
    place.stage(&mut |file| writeln!(file, "{index:#}").map_err(|cause| place.io(cause)))
}

/// Makes the old index at `place` do without the `files` that are about to be replaced, by giving them second names.
/// It returns the paths of all such names, also of those from a save that was cut short.
fn set_aside(place: Place, files: &[String]) -> Result<Vec<PathBuf>> {
    // Without a sound index there is no old set to keep.
    let Ok(mut map) = Input::read(place, weight_map) else { return Ok(Vec::new()) };
    let beside = |file: &str| place.path.with_file_name(file);
    let in_use = files_in(&map);
    let mut made = Vec::new();
    let mut attempt = || {
        for file in files.iter().filter(|file| in_use.contains(*file) && beside(file).is_file()) {
            let second = format!("{file}{SET_ASIDE}");
            made.push(beside(&second));
            duplicate(&beside(file), &beside(&second)).map_err(|cause| place.io(cause))?;
            map.values_mut().filter(|shard| *shard == file).for_each(|shard| shard.clone_from(&second));
        }
        stage_index(place, &json!({ "metadata": {}, "weight_map": map }))?.commit()
    };
    attempt().inspect_err(|_| remove(&made))?;
    Ok(files_in(&map).iter().filter(|file| file.ends_with(SET_ASIDE)).map(|file| beside(file)).collect())
}

fn duplicate(file: &Path, second: &Path) -> std::io::Result<()> {
    let _ = fs::remove_file(second);
    // Not every file system has hard links.
    fs::hard_link(fs::canonicalize(file)?, second).or_else(|_| fs::copy(file, second).map(drop))
}

/// The outcome of a save stands even if these have to stay.
fn remove(paths: &[PathBuf]) {
    for path in paths {
        let _ = fs::remove_file(path);
    }
}
