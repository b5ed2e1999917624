//! Where a model's weights come from, and what becomes of them when their files change.

use std::fs;
use std::path::Path;

use gannet_core::{Result, Tensor};
use gannet_onnx::proto::{EXTERNAL, Message, StringStringEntryProto, TensorProto};
use gannet_onnx::{LoadOptions, Model, Trainable, inspect, load_tensor};

use crate::assert_refused;
use crate::build::{floats, graph, model};

/// More than the decoder reads ahead.
const LEN: usize = 50_000;

fn weights() -> Vec<f32> {
    (0..LEN).map(|index| index as f32).collect()
}

fn weight() -> TensorProto {
    floats("w", &[LEN as i64], &weights())
}

/// A model that multiplies by `w`, and the content of that, which is at `location` if there is one.
fn product(location: Option<&str>) -> (Vec<u8>, Vec<u8>) {
    let (mut graph, mut weight) = (graph("x:1", "y = Mul x w", "y"), weight());
    let data = weight.raw_data.as_deref().unwrap().to_vec();
    if let Some(location) = location {
        let external_data = vec![StringStringEntryProto { key: "location".into(), value: location.into() }];
        weight = TensorProto { raw_data: None, external_data, data_location: EXTERNAL, ..weight };
    }
    graph.initializer.push(weight);
    (model(graph, 13).encode_to_vec(), data)
}

fn weights_of(path: &Path) -> Result<Vec<f32>> {
    Model::load(path)?.call(&[&Tensor::scalar(1f32)?])?[0].to_vec()
}

#[test]
fn a_loaded_model_does_not_follow_its_files() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let [path, data_path, tensor_path] = ["model", "data", "tensor"].map(|name| folder.path().join(name));
    for location in [None, Some("data")] {
        let (content, data) = product(location);
        let files = [(&path, content), (&data_path, data), (&tensor_path, weight().encode_to_vec())];
        files.iter().for_each(|(path, content)| fs::write(path, content).unwrap());
        assert_eq!(inspect(&path)?.weights, LEN as u64);
        let (model, trainable, mut tensor) = (Model::load(&path)?, Trainable::load(&path)?, load_tensor(&tensor_path)?);
        files.iter().for_each(|(path, _)| fs::write(path, "short").unwrap());
        let one = Tensor::scalar(1f32)?;
        tensor.add_scalar_assign(0.0)?;
        for found in [&model.call(&[&one])?[0], &trainable.call(&[&one])?[0], &tensor] {
            assert!(found.to_vec::<f32>()? == weights());
        }
    }
    Ok(())
}

#[test]
fn an_initializer_of_a_type_that_gannet_lacks_matters_only_if_it_is_read() {
    const COMPLEX: i32 = 14;
    let load = |nodes: &str| {
        let mut graph = graph("x:1 w:14", nodes, "y");
        graph.initializer.push(TensorProto { data_type: COMPLEX, ..floats("w", &[1], &[0.0; 2]) });
        Model::from_bytes(&model(graph, 13).encode_to_vec(), LoadOptions::default())
    };
    assert_eq!(load("y = Neg x").unwrap().inputs().len(), 1);
    assert_refused(load("y = Mul x w"), "tensor \"w\": element type 14 (complex64)");
}

/// A cache of Hugging Face's with one model, of which either file may be in the store that repositories share.
#[cfg(unix)]
fn cache(root: &Path, shared: [bool; 2]) -> std::path::PathBuf {
    use std::os::unix::fs::symlink;

    let (snapshot, blobs) = (root.join("models--a--b/snapshots/c/onnx"), root.join("models--a--b/blobs"));
    let (model, data) = product(Some("data"));
    fs::create_dir_all(&snapshot).and(fs::create_dir(&blobs)).and(fs::create_dir(root.join("blobs"))).unwrap();
    fs::write(root.join("blobs/.huggingface-shared-blobs"), "1\n").unwrap();
    for (name, content, is_shared) in [("model", model, shared[0]), ("data", data, shared[1])] {
        symlink(format!("../../../blobs/{name}"), snapshot.join(name)).unwrap();
        if is_shared {
            let prefix = &name[..2];
            fs::create_dir(root.join("blobs").join(prefix)).unwrap();
            symlink(format!("../../blobs/{prefix}/{name}"), blobs.join(name)).unwrap();
        }
        fs::write(blobs.join(name), content).unwrap();
    }
    snapshot.join("model")
}

#[test]
#[cfg(unix)]
fn external_data_loads_from_every_layout_of_hugging_faces_cache() -> Result<()> {
    for shared in [[false, false], [false, true], [true, false], [true, true]] {
        let root = tempfile::tempdir().unwrap();
        assert!(weights_of(&cache(root.path(), shared))? == weights(), "{shared:?}");
    }
    Ok(())
}

#[test]
#[cfg(unix)]
fn no_link_in_the_cache_leads_out_of_it() {
    // Each of these in turn is moved out of the cache, and a link takes its place.
    for moved in ["models--a--b/blobs/data", "blobs/da/data", "blobs/da", "blobs"] {
        let root = tempfile::tempdir().unwrap();
        let (hub, outside) = (root.path().join("hub"), root.path().join("outside"));
        let model = cache(&hub, [false, true]);
        fs::rename(hub.join(moved).canonicalize().unwrap(), &outside).unwrap();
        let _ = fs::remove_file(hub.join(moved));
        std::os::unix::fs::symlink(&outside, hub.join(moved)).unwrap();
        assert_refused(weights_of(&model), "outside the model's folder");
    }
    let root = tempfile::tempdir().unwrap();
    let model = cache(root.path(), [true, true]);
    fs::remove_file(root.path().join("blobs/.huggingface-shared-blobs")).unwrap();
    assert_refused(weights_of(&model), "outside the model's folder");
}
