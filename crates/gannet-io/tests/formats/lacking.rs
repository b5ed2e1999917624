//! What gannet cannot hold is left out by name, and the rest of its file loads.

use gannet::Dtype::F32;
use gannet::io::*;
use gannet::nn::{Module, Visitor};
use gannet::{Complex, Dtype, ErrorKind, Result, Tensor, Var};

use crate::faults::load_pickle;
use crate::{assert_holds, assert_refused, fixture, load_bytes};

fn mixed_safetensors() -> Vec<u8> {
    let header = r#"{"complex": {"dtype": "C64", "shape": [1], "data_offsets": [0, 8]},
        "huge": {"dtype": "U64", "shape": [1], "data_offsets": [8, 16]},
        "deep": {"dtype": "U8", "shape": [1, 1, 1, 1, 1, 1, 1, 1, 1], "data_offsets": [16, 17]},
        "eight_bits": {"dtype": "F8_E4M3", "shape": [2], "data_offsets": [17, 19]},
        "weight": {"dtype": "F32", "shape": [2], "data_offsets": [19, 27]}}"#;
    let weight = [1f32.to_le_bytes(), 2f32.to_le_bytes()];
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &[0xff; 19], weight.as_flattened()].concat()
}

#[test]
fn every_format_loads_around_a_tensor_that_gannet_lacks() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let index = r#"{"weight_map": {"complex": "one", "deep": "one", "huge": "one", "weight": "one"}}"#;
    std::fs::write(folder.path().join("one"), mixed_safetensors()).unwrap();
    std::fs::write(folder.path().join("model.safetensors.index.json"), index).unwrap();
    let of_pytorch = ["meta", "quantised", "sparse"];
    for (path, others) in [
        (fixture("mixed.npz"), vec![]),
        (folder.path().into(), vec![]),
        (folder.path().join("one"), vec!["eight_bits"]),
        (fixture("mixed_legacy.pt"), of_pytorch.into()),
        (fixture("mixed.pt"), [&of_pytorch[..], &["eight_bits"]].concat()),
    ] {
        let archive = load(&path)?;
        assert_holds(archive.tensor("weight")?, F32, &[2], &[1.0, 2.0]);
        let mut lacking = [&["deep", "huge"][..], &others].concat();
        lacking.sort_unstable();
        assert!(archive.unloaded.keys().eq(lacking), "{path:?}: {:?}", archive.unloaded);
        assert_eq!(archive.tensor("complex")?.dtype(), Dtype::C64);
        assert_refused(archive.tensor("deep"), "9 axes are more than 8");
        assert_refused(archive.tensor("huge"), "too large for i64");
        assert_refused(archive.tensor("absent"), "is named \"absent\"");
    }
    Ok(())
}

#[test]
fn arrays_that_were_appended_to_a_npy_file_are_noted() -> Result<()> {
    let array = crate::faults::npy("|u1", "", &[7]);
    assert!(load_bytes(&array)?.metadata.is_empty());
    assert!(load_bytes(&array.repeat(2))?.metadata["rest"].starts_with("(not loaded: further arrays"));
    Ok(())
}

struct Named(&'static str, Var);

impl Module for Named {
    fn visit(&self, visitor: &mut Visitor) {
        visitor.field(self.0, &self.1);
    }
}

#[test]
fn a_module_is_refused_only_if_it_needs_what_was_left_out() -> Result<()> {
    let archive = load_bytes(&mixed_safetensors())?.rename(|name| (name != "complex").then(|| name.to_uppercase()))?;
    let var = Var::new(Tensor::zeros(&[2], F32)?);
    let needy = Named("EIGHT_BITS", var.clone());
    assert_refused(archive.load_into(&needy), "\"EIGHT_BITS\" is in the file, but was not loaded: it is F8_E4M3");
    assert_refused(archive.share_with(&needy), "F8_E4M3");
    archive.load_into(&Named("WEIGHT", var.clone()))?;
    assert_holds(&var.get(), F32, &[2], &[1.0, 2.0]);
    Ok(())
}

#[test]
fn a_save_does_not_lose_what_was_left_out_without_a_word() -> Result<()> {
    let (folder, mut archive) = (tempfile::tempdir().unwrap(), load(fixture("mixed.npz"))?);
    let path = folder.path().join("file");
    assert_refused(save_safetensors(&path, &archive), "\"deep\" was not loaded");
    assert_refused(save_npz(&path, &archive), "\"deep\" was not loaded");
    assert_refused(save_safetensors_sharded(&folder, &archive, 100), "\"deep\" was not loaded");
    archive.unloaded.clear();
    save_safetensors(&path, &archive)
}

#[test]
fn damage_is_not_taken_for_a_type_that_gannet_lacks() {
    let whole = mixed_safetensors();
    assert_eq!(load_bytes(&whole[..whole.len() - 9]).unwrap_err().kind(), ErrorKind::Format);
    let mut archive = crate::faults::zip(&[("a.npy", &crate::faults::npy("<f4", "", &[0; 4]))], false);
    let at = archive.windows(3).position(|window| window == b"<f4").unwrap();
    archive[at + 1] = b'c';
    assert_refused(load_bytes(&archive), "checksum");
}

#[test]
fn negated_and_conjugated_views_and_numpy_scalars_have_their_values() -> Result<()> {
    for name in ["mixed.pt", "mixed_legacy.pt"] {
        let archive = load(fixture(name))?;
        assert_holds(archive.tensor("negated")?, F32, &[2], &[-2.0, 4.0]);
        assert_eq!(archive.tensor("conjugated")?.to_vec::<Complex<f64>>()?, [Complex::new(1.0, -2.0)]);
        assert_eq!(archive.tensor("complex")?.to_vec::<Complex<f32>>()?, [Complex::i()]);
        assert_eq!(archive.metadata["scalars"], "[0.25, 0.1, -2.0, -3, 9223372036854775808, True]");
        assert_eq!(archive.metadata["best.7"], "época");
        assert_refused(archive.tensor("best.7"), "not a tensor, but the note época");
    }
    Ok(())
}

const TENSOR: &[u8] = b"ctorch._utils\n_rebuild_tensor\n((U\x07storagectorch\nFloatStorage\nU\x010NK\x04tQK\x00))tR";

/// `{"log": [entry] * steps, "epoch": 3, "weight": tensor}`, from the instructions for an entry.
fn load_log(entry: &[u8], steps: usize) -> Result<Archive> {
    load_pickle(&[b"}(U\x03log](", &entry.repeat(steps), b"eU\x05epochK\x03U\x06weight", TENSOR, b"u."])
}

#[test]
fn a_log_of_any_length_leaves_the_rest_readable() -> Result<()> {
    let entry = b"}(U\x04stepK\x01U\x04lossK\x02u";
    assert_eq!(load_log(entry, 1000)?.metadata["log.999.loss"], "2");
    for (entry, steps) in [(&entry[..], 700_000), (b"K\x01", 5_000_000)] {
        let archive = load_log(entry, steps)?;
        assert!(archive.tensors.keys().eq(["weight"]) && archive.metadata.keys().eq(["epoch", "log"]));
        assert!(archive.metadata["log"].starts_with(&format!("(not loaded: {steps} items")));
    }
    // Tensors are never left out for their number.
    let archive = load_log(&[b"}(U\x04stepK\x01U\x04loss", TENSOR, b"u"].concat(), 250_000)?;
    assert_eq!((archive.tensors.len(), &*archive.metadata["epoch"]), (250_001, "3"));
    Ok(())
}

#[test]
fn a_legacy_file_may_have_long_pickles() -> Result<()> {
    let file = std::fs::read(fixture("legacy.pt")).unwrap();
    // The second pickle is a version, in front of which goes a long text that is dropped again.
    let at = file.iter().position(|&byte| byte == b'.').unwrap() + 1;
    let text = [b"X", &(5u32 << 20).to_le_bytes()[..], &vec![b'a'; 5 << 20], b"0"].concat();
    let archive = load_bytes(&[&file[..at], &text, &file[at..]].concat())?;
    assert_holds(archive.tensor("views.window")?, F32, &[2, 2], &[5.0, 7.0, 9.0, 11.0]);
    Ok(())
}
