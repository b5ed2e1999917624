//! Compiled kernels on disk. A file is used only if it is whole and holds the very source that is asked for.

use std::fs;
use std::hash::{DefaultHasher, Hasher};
use std::path::PathBuf;

use crate::folders::cache_folder;

/// A folder of files, each of which holds a key, its value, and a hash of both.
pub(super) struct Cache(Option<PathBuf>);

fn hash(bytes: &[u8]) -> u64 {
    let mut hasher = DefaultHasher::new();
    hasher.write(bytes);
    hasher.finish()
}

fn head(key: &str) -> Vec<u8> {
    format!("{}\n{key}", key.len()).into_bytes()
}

impl Cache {
    pub(super) fn of_user() -> Self {
        Self(cache_folder().map(|folder| folder.join("cuda")))
    }

    fn path(&self, key: &str) -> Option<PathBuf> {
        Some(self.0.as_ref()?.join(format!("{:016x}.kernel", hash(key.as_bytes()))))
    }

    pub(super) fn get(&self, key: &str) -> Option<Vec<u8>> {
        let file = fs::read(self.path(key)?).ok()?;
        let (content, sum) = file.split_last_chunk()?;
        content.strip_prefix(&head(key)[..]).filter(|_| hash(content) == u64::from_le_bytes(*sum)).map(Vec::from)
    }

    /// Saves `value` if it can. Readers see the old file or the new one, whoever else is writing.
    pub(super) fn put(&self, key: &str, value: &[u8]) {
        let (Some(folder), Some(path)) = (&self.0, self.path(key)) else { return };
        let mut file = [&head(key), value].concat();
        file.extend(hash(&file).to_le_bytes());
        let _ = fs::create_dir_all(folder).and_then(|()| gannet_fs::replace(&path, &file));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_or_foreign_file_is_a_miss() {
        let folder = tempfile::tempdir().unwrap();
        let cache = Cache(Some(folder.path().join("new")));
        cache.put("key", b"value");
        assert_eq!(cache.get("key").unwrap(), b"value");
        let path = cache.path("key").unwrap();
        let whole = fs::read(&path).unwrap();
        for at in 0..whole.len() {
            let mut flipped = whole.clone();
            flipped[at] ^= 1;
            for damaged in [&flipped[..], &whole[..at]] {
                fs::write(&path, damaged).unwrap();
                assert_eq!(cache.get("key"), None);
            }
        }
        fs::write(cache.path("ke").unwrap(), &whole).unwrap();
        assert_eq!(cache.get("ke"), None);
        cache.put("key", b"again");
        assert_eq!(cache.get("key").unwrap(), b"again");

        let unwritable = Cache(Some(path));
        unwritable.put("key", b"value");
        assert_eq!(unwritable.get("key"), None);
    }

    #[test]
    fn writers_at_once_leave_one_whole_file() {
        let folder = tempfile::tempdir().unwrap();
        let cache = &Cache(Some(folder.path().into()));
        std::thread::scope(|scope| {
            for writer in 1..5 {
                scope.spawn(move || {
                    for _ in 0..20 {
                        cache.put("key", &vec![writer; 10_000 * usize::from(writer)]);
                        let value = cache.get("key").unwrap();
                        assert_eq!(value, vec![value[0]; 10_000 * usize::from(value[0])]);
                    }
                });
            }
        });
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
    }
}
