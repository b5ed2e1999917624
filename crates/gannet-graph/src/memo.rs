//! What has been worked out for each of a few keys.

use std::sync::{Mutex, PoisonError};

use gannet_core::Result;

/// Keys are patterns of layouts or of gradients, of which a program has a handful.
const CAPACITY: usize = 16;

pub(crate) struct Memo<K, V>(Mutex<Vec<(K, V)>>);

impl<K, V> Default for Memo<K, V> {
    fn default() -> Self {
        Self(Mutex::new(Vec::new()))
    }
}

impl<K, V: Clone> Memo<K, V> {
    /// The value whose key `fits`, or else the one that `make` gives. No lock is held while that runs.
    pub(crate) fn get(&self, fits: impl Fn(&K) -> bool, make: impl FnOnce() -> Result<(K, V)>) -> Result<V> {
        let lock = || self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, value)) = lock().iter().find(|(key, _)| fits(key)) {
            return Ok(value.clone());
        }
        let (key, value) = make()?;
        let mut entries = lock();
        entries.truncate(CAPACITY - 1);
        entries.insert(0, (key, value.clone()));
        Ok(value)
    }
}
