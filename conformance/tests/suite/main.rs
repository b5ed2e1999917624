//! Every record crossed with every kind of test, in one binary because linking is most of the wait.
//!
//! `OP=text` keeps the records whose names contain the text.

mod abuse;
mod coverage;
mod derivatives;
mod edges;
mod export;
mod point;
mod runner;
mod saving;
mod transforms;
mod values;

/// A path from the repository's root. `tools/fuzz` builds this suite too, from another depth.
fn in_repository(path: &str) -> std::path::PathBuf {
    let mut folders = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).ancestors();
    folders.find(|folder| folder.join("conformance").is_dir()).unwrap().join(path)
}
