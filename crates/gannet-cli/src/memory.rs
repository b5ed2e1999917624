//! Vectors whose size the user sets, for which a lack of memory must be an error and not an abort.

use anyhow::{Result, ensure};

/// An empty vector with room for `len` items.
pub fn with_room<T>(len: usize) -> Result<Vec<T>> {
    let mut items = Vec::new();
    ensure!(
        items.try_reserve_exact(len).is_ok(),
        "{} bytes could not be allocated",
        len.saturating_mul(size_of::<T>())
    );
    Ok(items)
}
