//! Files that are saved again while their tensors live, or while they are read.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use gannet::io::*;
use gannet::{Dtype, Result, Tensor, Var};

use crate::{assert_refused, fixture};

/// Several of the pieces that threads share, and a part of one.
const LEN: usize = 1_300_001;

fn values(archive: &Archive) -> BTreeMap<String, Vec<f64>> {
    let reals = |x: &Tensor| if x.dtype().is_complex() { x.view_as_real() } else { Ok(x.clone()) };
    let values = |x: &Tensor| reals(x).and_then(|x| x.cast(Dtype::F64)?.to_vec_f64()).unwrap();
    archive.tensors.iter().map(|(name, x)| (name.clone(), values(x))).collect()
}

/// Overwrites every file in `folder` in place and then empties it, as `cp`, NumPy and PyTorch do.
fn ruin(folder: &Path) {
    for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        fs::write(&path, vec![0x55; fs::metadata(&path).unwrap().len() as usize]).unwrap();
        fs::write(&path, "").unwrap();
    }
}

#[test]
fn loaded_tensors_are_the_programs_own() -> Result<()> {
    let x = Tensor::arange(0.0, LEN as f64, 1.0, Dtype::F32)?;
    let archive = Archive::from_iter([("value", x.clone())]);
    let folder = tempfile::tempdir().unwrap();
    let path = |name: &str| folder.path().join(name);
    save_npy(path("npy"), &x)?;
    save_npz(path("npz"), &archive)?;
    save_safetensors(path("safetensors"), &archive)?;
    save_safetensors_sharded(&folder, &archive, 100)?;
    Checkpoint::save(path("checkpoint"), &Var::new(x), &[])?;
    let mut loaded = vec![
        Archive::from_iter([("value", load_npy(path("npy"))?)]),
        load(path("npz"))?,
        load(&folder)?,
        load_safetensors(path("safetensors"))?,
        Checkpoint::open(path("checkpoint"))?.archive().clone(),
    ];
    ruin(folder.path());
    for each in &mut loaded {
        assert!(values(each) == values(&archive));
        each.tensors.get_mut("value").unwrap().add_scalar_assign(1.0)?;
    }
    for name in ["nested.pt", "legacy.pt"] {
        fs::copy(fixture(name), path(name)).unwrap();
        let loaded = load(path(name))?;
        ruin(folder.path());
        assert_eq!(values(&loaded), values(&load(fixture(name))?));
    }
    Ok(())
}

#[test]
fn mapped_tensors_are_views_with_the_same_values() -> Result<()> {
    for name in ["fortran_big.npy", "compressed.npz", "stored.npz", "nested.pt", "legacy.pt", "mixed.pt"] {
        // SAFETY: nothing writes to the fixtures.
        let mapped = unsafe { load_mapped(fixture(name)) }?;
        assert_eq!(values(&mapped), values(&load(fixture(name))?), "{name}");
    }
    let folder = tempfile::tempdir().unwrap();
    let filled = |value| Ok::<_, gannet::Error>(Archive::from_iter([("x", Tensor::full(&[9], value, Dtype::F32)?)]));
    save_safetensors_sharded(&folder, &filled(1.0)?, 100)?;
    // SAFETY: the folder is this test's own, and gannet saves by renaming.
    let mut mapped = unsafe { load_mapped(&folder) }?;
    assert_refused(mapped.tensors.get_mut("x").unwrap().add_scalar_assign(1.0), "or a file");
    // Windows does not let a mapped file be replaced.
    if cfg!(unix) {
        save_safetensors_sharded(&folder, &filled(2.0)?, 100)?;
    }
    assert_eq!(values(&mapped)["x"], [1.0; 9]);
    Ok(())
}

#[test]
fn a_file_that_is_written_while_it_is_read_is_an_error() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, [1; 10_000]).unwrap();
    let place = gannet_io::file::Place { op: "load", path: file.path() };
    for len in [20_000, 10] {
        let outcome = gannet_io::Input::read(place, |input| {
            fs::write(&file, vec![2; len]).unwrap();
            input.read_at(5000, &mut [0; 100])
        });
        assert_refused(outcome, "changed while it was read");
    }
}

#[test]
#[cfg(unix)]
fn shards_are_never_found_half_replaced() -> Result<()> {
    use std::sync::atomic::{AtomicBool, Ordering};

    let folder = tempfile::tempdir().unwrap();
    let save = |version: u32| {
        let x = Tensor::scalar(version as f32)?;
        save_safetensors_sharded(&folder, &(0..8).map(|name| (name.to_string(), x.clone())).collect(), 4)
    };
    save(0)?;
    let is_done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Ordering::Relaxed) {
                match load(&folder).as_ref().map(values) {
                    Ok(found) => assert!(found.values().all(|each| *each == found["0"]), "{found:?}"),
                    Err(error) => {
                        assert!(error.kind() == gannet::ErrorKind::Io && error.message().contains("changed while"))
                    }
                }
            }
        });
        let saved = (1..=30).try_for_each(save);
        is_done.store(true, Ordering::Relaxed);
        saved
    })?;
    assert_eq!((&values(&load(&folder)?)["7"], fs::read_dir(&folder).unwrap().count()), (&vec![30.0], 9));
    Ok(())
}
