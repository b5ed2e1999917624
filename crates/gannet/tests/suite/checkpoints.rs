//! Safetensors files and checkpoints.

use std::fs;

use gannet::data::{Loader, LoaderOptions};
use gannet::io::{Archive, Checkpoint, load_safetensors, save_safetensors, save_safetensors_sharded};
use gannet::nn::{BatchNorm, Dropout, Linear, Module, Sequential};
use gannet::optim::Schedule;
use gannet::*;
use tempfile::tempdir;

use crate::modules::values;

fn file(header: &str, data: &[u8]) -> Vec<u8> {
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), data].concat()
}

fn load(bytes: &[u8]) -> Result<Archive> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    load_safetensors(&file)
}

fn contents(archive: &Archive) -> Vec<(&String, Dtype, &[usize], Vec<f64>)> {
    archive.tensors.iter().map(|(name, x)| (name, x.dtype(), x.shape(), values(x))).collect()
}

#[test]
fn every_dtype_and_layout_comes_back_whole_or_in_shards() -> Result<()> {
    let (folder, x) = (tempdir().unwrap(), arange_f32(0.0, 15.0, 1.0)?.reshape(&[3, 5])?);
    let dtypes = [Dtype::Bool, Dtype::F32, Dtype::F64, Dtype::F16, Dtype::BF16, Dtype::I64, Dtype::I32, Dtype::U8];
    let mut archive: Archive =
        dtypes.iter().map(|&dtype| Ok((dtype.name(), x.cast(dtype)?.t()?))).collect::<Result<_>>()?;
    archive.tensors.extend([("\"é\n".into(), x.select(0, 1)?.select(0, 2)?), ("empty".into(), x.narrow(0, 0, 0)?)]);
    archive.metadata.insert("note".into(), "a \"quote\"".into());
    let path = folder.path().join("whole.safetensors");
    save_safetensors(&path, &archive).and(save_safetensors_sharded(&folder, &archive, 100))?;
    assert!(fs::read_dir(&folder).unwrap().count() > 4);
    for loaded in [load_safetensors(&path)?, load_safetensors(&folder)?] {
        // Saving over a file leaves those who have loaded it their values.
        save_safetensors(&path, &Archive::default())?;
        assert_eq!((contents(&loaded), &loaded.metadata), (contents(&archive), &archive.metadata));
    }
    Ok(())
}

#[test]
fn unaligned_tensors_odd_booleans_and_narrow_integers_load() -> Result<()> {
    let header = r#"{"b":{"dtype":"BOOL","shape":[3],"data_offsets":[0,3]},"i":{"dtype":"I16","shape":[1],"data_offsets":[7,9]},
        "f":{"dtype":"F32","shape":[],"data_offsets":[3,7]}}"#;
    for padding in 0..4 {
        let archive =
            load(&file(&(header.to_owned() + &" ".repeat(padding)), &[0, 1, 7, 0, 0, 0xc0, 0x3f, 0xfe, 0xff]))?;
        assert_eq!(archive.tensors.values().flat_map(values).collect::<Vec<_>>(), [0.0, 1.0, 1.0, 1.5, -2.0]);
    }
    Ok(())
}

#[test]
fn a_broken_file_gets_an_error_that_names_the_cause() {
    let entry = |shape: &str, offsets: &str| format!(r#"{{"dtype":"F32","shape":{shape},"data_offsets":{offsets}}}"#);
    let one = |shape, offsets| file(&format!(r#"{{"x":{}}}"#, entry(shape, offsets)), &[0; 8]);
    let cases = [
        (vec![], "empty"),
        (b"Entry not found".to_vec(), "not a safetensors file"),
        ([&u64::MAX.to_le_bytes()[..], b"{}"].concat(), "truncated"),
        (file(&"{\"a\":".repeat(100_000), &[]), "recursion"),
        (one("[1000000000000]", "[0,4000000000000]"), "truncated"),
        (one("[1000000000000]", "[0,8]"), "takes 4000000000000 bytes"),
        (one("[4294967296,4294967296]", "[0,0]"), "more elements"),
        (one("[-1]", "[0,4]"), "shape"),
        (one("[1]", "[8,4]"), "lies at"),
        (file(&format!(r#"{{"x":{},"y":{}}}"#, entry("[2]", "[0,8]"), entry("[1]", "[4,8]")), &[0; 8]), "overlap"),
    ];
    for (bytes, cause) in cases {
        let error = load(&bytes).unwrap_err();
        assert!(error.kind() == ErrorKind::Format && error.message().contains(cause), "{error} lacks {cause}");
    }
    let whole = one("[2]", "[0,8]");
    assert!(load(&whole).is_ok() && (0..whole.len()).all(|len| load(&whole[..len]).is_err()));

    let folder = tempdir().unwrap();
    fs::write(folder.path().join("model.safetensors.index.json"), r#"{"weight_map":{"x":"../other"}}"#).unwrap();
    assert!(load_safetensors(&folder).unwrap_err().message().contains("beside the index"));
}

#[test]
fn a_failed_save_leaves_the_old_file_and_nothing_else() -> Result<()> {
    let (folder, one) = (tempdir().unwrap(), Tensor::scalar(1f32)?);
    let path = folder.path().join("weights");
    save_safetensors(&path, &Archive::from_iter([("x", one.clone())]))?;
    assert!(save_safetensors(&path, &Archive::from_iter([("x", one.broadcast_to(&[1 << 55])?)])).is_err());
    assert_eq!(
        (values(&load_safetensors(&path)?.tensors["x"]), fs::read_dir(&folder).unwrap().count()),
        (vec![1.0], 1)
    );
    Ok(())
}

#[derive(Module)]
struct Run {
    model: Sequential,
    optimizer: AdamW,
    generator: Generator,
    loader: Loader,
}

impl Run {
    fn new(seed: u64) -> Result<Self> {
        let generator = Generator::new(seed);
        let model = Sequential::new().then(Linear::new(3, 4, &generator)?).then(BatchNorm::new(4)?);
        let model = model.then(Dropout::new(0.3, &generator)?);
        let loader = Loader::from_fn(10, LoaderOptions::new(4).seed(seed), |examples, noise| {
            Ok(vec![noise.normal(&[examples.len(), 3], examples[0] as f64, 1.0, Dtype::F32)?])
        })?;
        Ok(Self { optimizer: AdamW::new(&model, Schedule::cosine(0.1, 0.0, 9))?, model, generator, loader })
    }

    fn train(&self, steps: usize) -> Result<()> {
        let loss = || self.model.forward(&self.loader.next_batch()?[0])?.exp()?.mean(None, false);
        (0..steps).try_for_each(|_| self.optimizer.step(loss()?).map(drop))
    }
}

#[test]
fn a_restored_run_goes_on_bit_for_bit() -> Result<()> {
    let (folder, original, other) = (tempdir().unwrap(), Run::new(0)?, Run::new(1)?);
    let path = folder.path().join("run");
    original.train(4).and(other.train(1))?;
    Checkpoint::save(&path, &original, &[("note", "kept")])?;
    let checkpoint = Checkpoint::open(&path)?;
    checkpoint.restore(&other)?;
    original.train(5).and(other.train(5))?;
    assert_eq!(contents(&Archive::of(&original)?), contents(&Archive::of(&other)?));
    assert_eq!(checkpoint.archive().metadata["note"], "kept");

    let unlike = [
        Linear::new(3, 5, &other.generator)?,
        Linear::new(1, 1, &other.generator)?,
        Linear::new(1, 1, &other.generator)?,
    ];
    let error = checkpoint.restore_part("model", &unlike).unwrap_err().to_string();
    assert!(
        ["missing: 2.weight", "unused: 1.num_batches", "0.weight ([3, 4] f32"].iter().all(|part| error.contains(part)),
        "{error}"
    );

    let mut future = Archive::default();
    future.metadata.insert("gannet_checkpoint".into(), "3".into());
    save_safetensors(&path, &future)?;
    assert_eq!(Checkpoint::open(&path).unwrap_err().kind(), ErrorKind::Unsupported);
    Ok(())
}
