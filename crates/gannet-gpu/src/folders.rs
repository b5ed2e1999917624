//! Where things are kept between runs.

use std::path::PathBuf;

/// `GANNET_CACHE`, or else gannet's folder in the user's cache.
pub(crate) fn cache_folder() -> Option<PathBuf> {
    let named = |name| std::env::var_os(name).filter(|path| !path.is_empty()).map(PathBuf::from);
    let user = || match std::env::consts::OS {
        "windows" => named("LOCALAPPDATA"),
        "macos" => Some(named("HOME")?.join("Library/Caches")),
        _ => named("XDG_CACHE_HOME").or_else(|| Some(named("HOME")?.join(".cache"))),
    };
    named("GANNET_CACHE").or_else(|| Some(user()?.join("gannet")))
}
