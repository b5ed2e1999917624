//! Sound files.

use gannet::Dtype::*;
use gannet::io::*;
use gannet::{Result, Tensor};

use crate::{assert_holds, assert_refused, fixture, load_bytes};

const VALUES: [f64; 6] = [-2.0, -1.0, 0.0, 1.0, 2.0, 3.0];

#[test]
fn numpy_in_every_order_and_type() -> Result<()> {
    let counting: Vec<f64> = (0..24).map(f64::from).collect();
    assert_holds(&load_npy(fixture("fortran_big.npy"))?, F32, &[2, 3, 4], &counting);
    let Archive { tensors, metadata, .. } = load(fixture("compressed.npz"))?;
    for (code, dtype) in [("i1", I8), ("i2", I32), ("i4", I32), ("i8", I64), ("f2", F16), ("f4", F32), ("f8", F64)] {
        for order in ["le", "be"] {
            assert_holds(&tensors[&format!("{order}_{code}")], dtype, &[2, 3], &VALUES);
        }
    }
    for (code, dtype, shift) in [("u1", U8, 252.0), ("u2", I32, 60002.0), ("u4", I64, 60002.0), ("u8", I64, 60002.0)] {
        assert_holds(&tensors[code], dtype, &[2, 3], &VALUES.map(|value| value + shift));
    }
    assert_holds(&tensors["mask"], Bool, &[2, 3], &[0.0, 0.0, 0.0, 1.0, 1.0, 1.0]);
    assert_holds(&tensors["scalar"], F64, &[], &[2.5]);
    assert_holds(&tensors["empty"], F64, &[0, 3], &[]);
    assert_eq!(metadata["names"], "(not loaded: an array of strings)");
    assert_holds(&load(fixture("stored.npz"))?.tensors["b"], I64, &[3, 2], &[-2.0, 1.0, -1.0, 2.0, 0.0, 3.0]);
    Ok(())
}

#[test]
fn what_is_written_is_read_back() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("file");
    let mut archive = Archive::default();
    for dtype in [F16, F32, F64, I8, I32, I64, U8, Bool] {
        let x = Tensor::arange(0.0, 24.0, 1.0, F32)?.cast(dtype)?.reshape(&[2, 3, 4])?;
        let one = x.flatten()?.select(0, 5)?;
        let views = [
            x.permute(&[2, 1, 0])?,
            x.flip(&[1])?,
            x.select(0, 1)?,
            x.narrow(1, 0, 0)?,
            one.broadcast_to(&[3])?,
            one,
            x,
        ];
        archive.tensors.extend(views.into_iter().enumerate().map(|(index, x)| (format!("{dtype}/é.{index}"), x)));
    }
    let check = |read: &Tensor, x: &Tensor| {
        assert_holds(read, x.dtype(), x.shape(), &x.cast(F64).unwrap().to_vec_f64().unwrap());
    };
    for x in archive.tensors.values() {
        save_npy(&path, x)?;
        check(&load(&path)?.tensors["value"], x);
    }
    for save in [save_npz, save_npz_compressed, save_safetensors] {
        save(path.clone(), &archive)?;
        let read = load(&path)?.tensors;
        assert!(read.keys().eq(archive.tensors.keys()));
        read.values().zip(archive.tensors.values()).for_each(|(read, x)| check(read, x));
    }
    let half = Tensor::ones(&[1], BF16)?;
    assert_refused(save_npy(&path, &half), "bf16, which NumPy lacks");
    assert_refused(save_npz(&path, &Archive::from_iter([("../up", half)])), "cannot be the name");
    assert_eq!(load(&path)?.tensors.len(), archive.tensors.len());
    Ok(())
}

#[test]
fn a_large_array_is_converted_across_pieces() -> Result<()> {
    let values: Vec<i16> = (0..2_200_000).map(|index: i32| (index * 7) as i16).collect();
    let data: Vec<u8> = values.iter().flat_map(|value| value.to_be_bytes()).collect();
    let read = load_bytes(&crate::faults::npy(">i2", "2200000L,", &data))?;
    assert!(read.tensors["value"].to_vec::<i32>()?.into_iter().eq(values.into_iter().map(i32::from)));
    Ok(())
}

#[test]
fn pytorch_views_nesting_and_notes() -> Result<()> {
    for name in ["nested.pt", "legacy.pt", "protocol4.pt"] {
        let Archive { tensors, metadata, .. } = load(fixture(name))?;
        assert_eq!(tensors.len(), 10);
        assert_holds(&tensors["views.window"], F32, &[2, 2], &[5.0, 7.0, 9.0, 11.0]);
        assert_holds(&tensors["views.repeated"], F32, &[2, 2], &[8.0, 9.0, 8.0, 9.0]);
        assert_holds(&tensors["views.transposed"].select(0, 1)?, F32, &[3], &[1.0, 5.0, 9.0]);
        let shared = tensors["views.transposed"].t()?;
        assert!(std::ptr::eq(shared.as_slice::<f32>()?, tensors["views.base"].as_slice()?));
        assert_holds(&tensors["others.0"], BF16, &[4], &[0.0, 1.0, 2.0, 3.0]);
        assert_holds(&tensors["others.1"], Bool, &[4], &[0.0, 0.0, 1.0, 1.0]);
        assert_holds(&tensors["others.2"], I8, &[1], &[-3.0]);
        assert_holds(&tensors["others.3"], F32, &[0, 2], &[]);
        assert_holds(&tensors["parameter"], F64, &[4], &[4.0, 5.0, 6.0, 7.0]);
        assert_holds(&tensors["7"], I64, &[], &[5.0]);
        let notes = ["epoch", "betas", "args.name", "trap"].map(|name| &metadata[name]);
        assert_eq!(notes, ["3", "[0.9, 0.999]", "run", "(not loaded: a call of posix.mkdir)"]);
        assert!(!std::path::Path::new("made-by-a-pickle").exists());
    }
    Ok(())
}

#[test]
fn a_folder_of_pytorch_shards() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    assert_refused(load(&folder), "holds none of model.safetensors");
    std::fs::copy(fixture("legacy.pt"), folder.path().join("one.bin")).unwrap();
    std::fs::copy(fixture("module.pt"), folder.path().join("two.bin")).unwrap();
    let index = "\u{feff}\r\n{\"weight_map\": {\"parameter\": \"one.bin\", \"0.bias\": \"two.bin\"}}";
    std::fs::write(folder.path().join("pytorch_model.bin.index.json"), index).unwrap();
    assert!(load(&folder)?.tensors.keys().eq(["0.bias", "parameter"]));
    Ok(())
}

#[test]
fn every_format_of_archives_keeps_the_metadata() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("file");
    let mut archive = Archive::from_iter([("x", Tensor::ones(&[2], F32)?)]);
    archive.metadata.insert("epoch".into(), "3".into());
    // The second line is the mark that ends a zip archive.
    archive.metadata.insert("é \"note\"".into(), "one\nPK\x05\x06".into());
    for save in [save_safetensors, save_npz, save_npz_compressed] {
        save(path.clone(), &archive)?;
        assert_eq!(load(&path)?.metadata, archive.metadata);
    }
    let saved = archive.metadata.clone();
    archive.metadata.insert("log".into(), "x".repeat(1 << 16));
    assert_refused(save_npz(&path, &archive), "a .npz file holds 65535");
    assert_eq!(load(&path)?.metadata, saved);
    Ok(())
}
