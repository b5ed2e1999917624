//! What the targets that read files share.

use std::io::Write;
use std::path::{Path, PathBuf};

use conformance::array::Array;
use gannet::io::{Archive, load};
use gannet::{Dtype, Result, Tensor};
use rawzip::{ZipArchive, ZipArchiveWriter};

/// A path of this process's own, with nothing at it.
pub fn vacant(name: &str) -> PathBuf {
    let folder = std::env::temp_dir().join(format!("gannet-fuzz-{}", std::process::id()));
    if std::fs::remove_file(folder.join(name)).is_err() {
        std::fs::create_dir_all(&folder).unwrap();
    }
    folder.join(name)
}

pub fn written(name: &str, content: &[u8]) -> PathBuf {
    let path = vacant(name);
    std::fs::write(&path, content).unwrap();
    path
}

pub fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(path)
}

/// A file of the repository.
pub fn fixture(path: &str) -> Vec<u8> {
    std::fs::read(in_repository(path)).unwrap()
}

pub fn format_fixture(name: &str) -> Vec<u8> {
    fixture(&format!("crates/gannet-io/tests/formats/data/{name}"))
}

pub fn zip(members: &[(&str, &[u8])]) -> Vec<u8> {
    let mut zip = ZipArchiveWriter::new(Vec::new());
    for &(name, bytes) in members {
        let (mut entry, config) = zip.new_file(name).start().unwrap();
        let mut counted = config.wrap(&mut entry);
        counted.write_all(bytes).unwrap();
        let summary = counted.finish().unwrap().1;
        entry.finish(summary).unwrap();
    }
    zip.finish().unwrap()
}

/// The members of an uncompressed archive whose names end in `suffix`.
pub fn members(zip: &[u8], suffix: &str) -> Vec<Vec<u8>> {
    let archive = ZipArchive::from_slice(zip).unwrap();
    let records = archive.entries().map(|record| record.unwrap());
    let named = records.filter(|record| record.file_path().as_ref().ends_with(suffix.as_bytes()));
    named.map(|record| archive.get_entry(record.wayfinder()).unwrap().data().to_vec()).collect()
}

/// A zip archive with the checksums of its directory at zero, which stands for none.
pub fn without_checksums(zip: &[u8]) -> Vec<u8> {
    let mut unchecked = zip.to_vec();
    for (at, _) in zip.windows(20).enumerate().filter(|(_, record)| record.starts_with(b"PK\x01\x02")) {
        unchecked[at + 16..at + 20].fill(0);
    }
    unchecked
}

pub fn load_and_use(content: &[u8]) -> Result<()> {
    use_all(load(written("input", content))?)
}

pub fn use_all(archive: Archive) -> Result<()> {
    archive.tensors.into_values().take(8).try_for_each(use_tensor)
}

/// A file can give a tensor a layout that no op does, so ops must be seen to cope with it.
fn use_tensor(mut x: Tensor) -> Result<()> {
    _ = x.to_string();
    if x.numel() > 1 << 12 {
        return Ok(());
    }
    let copy = x.copy()?;
    let ops: [fn(&Tensor) -> Result<Tensor>; 4] = [
        |x| x.flip(&[0])?.flatten(),
        |x| x.diagonal(0),
        |x| x.cast(Dtype::I64)?.amax(-1, false),
        |x| x.narrow(0, 1, 0),
    ];
    let printed = |x: Result<Tensor>| format!("{:?}", x.and_then(|x| Array::of(&x)).ok());
    ops.iter().for_each(|op| assert_eq!(printed(op(&x)), printed(op(&copy))));
    if x.add_scalar_assign(1.0).is_ok() {
        assert_eq!(printed(Ok(x)), printed(copy.add_scalar(1.0)));
    }
    Ok(())
}
