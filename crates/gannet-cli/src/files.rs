//! What the commands that write files share.

use std::path::Path;

/// Whether two paths lead to one file, however they are spelled or linked.
pub fn is_same(first: &Path, second: &Path) -> bool {
    // The comparison opens them, and opening a pipe would wait for its writer.
    first.is_file() && second.is_file() && same_file::is_same_file(first, second).unwrap_or(false)
}
