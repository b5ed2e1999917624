//! GGUF files, sound and damaged.

use std::fs;

use gannet::io::{Gguf, GgufNote, load};
use gannet::{BlockFormat, Dtype, QuantizedMatrix, Result, randn_f32};

use crate::{assert_holds, assert_refused, load_bytes};

fn text(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

/// A file with these notes, each of which is its type and its value, and tensors of a name, lengths, a type and an offset.
fn file(notes: &[(&str, u32, &[u8])], tensors: &[(&str, &[u64], u32, u64)], data: &[u8]) -> Vec<u8> {
    let mut file =
        [&b"GGUF\x03\0\0\0"[..], &(tensors.len() as u64).to_le_bytes(), &(notes.len() as u64).to_le_bytes()].concat();
    for (name, code, value) in notes {
        file.extend([&text(name), &code.to_le_bytes()[..], value].concat());
    }
    for (name, lengths, code, offset) in tensors {
        file.extend([text(name), (lengths.len() as u32).to_le_bytes().into()].concat());
        file.extend(
            lengths.iter().flat_map(|len| len.to_le_bytes()).chain(code.to_le_bytes()).chain(offset.to_le_bytes()),
        );
    }
    file.resize(file.len().next_multiple_of(32), 0);
    [&file, data].concat()
}

fn list(code: u32, count: u64, items: &[u8]) -> Vec<u8> {
    [&code.to_le_bytes()[..], &count.to_le_bytes(), items].concat()
}

fn sample() -> Result<Gguf> {
    let (mut file, x) = (Gguf::default(), randn_f32(&[3, 256], 0)?);
    for &format in BlockFormat::ALL {
        file.weights.quantized.insert(format.name().into(), QuantizedMatrix::new(&x, format)?);
    }
    for dtype in [Dtype::F32, Dtype::F16, Dtype::BF16, Dtype::F64, Dtype::I8, Dtype::I32, Dtype::I64] {
        file.weights.tensors.insert(dtype.name().into(), x.narrow(1, 0, 5)?.t()?.mul_scalar(9.0)?.cast(dtype)?);
    }
    file.weights.tensors.insert("empty".into(), x.narrow(0, 0, 0)?);
    let nested = GgufNote::List(vec![GgufNote::List(vec![GgufNote::Text("é\"".into())]), GgufNote::List(Vec::new())]);
    let notes = [GgufNote::I8(-3), GgufNote::U64(u64::MAX), GgufNote::F32(1e-5), GgufNote::Bool(true), nested];
    file.notes.extend(["a", "b", "c", "d", "e"].map(String::from).into_iter().zip(notes));
    file.notes.insert("general.alignment".into(), GgufNote::U32(64));
    Ok(file)
}

#[test]
fn axes_are_reversed_and_unknown_types_are_named() -> Result<()> {
    let q8_0 = [&[0x00, 0x38][..], &(0..32).map(|code: i8| (-code).cast_unsigned()).collect::<Vec<_>>()].concat();
    let data = [&[1, 0, 2, 0, 3, 0, 0xfc, 0xff, 5, 0, 6, 0][..], &[0; 20], &q8_0].concat();
    let tensors =
        [("short", &[3, 2][..], 25, 0), ("blocks", &[32, 1], 8, 32), ("tiny", &[256], 19, 96), ("new", &[1], 99, 96)];
    let archive =
        load_bytes(&file(&[("name", 8, &text("x")), ("sizes", 9, &list(2, 2, &[1, 0, 0, 1]))], &tensors, &data))?;
    assert_holds(archive.tensor("short")?, Dtype::I32, &[2, 3], &[1.0, 2.0, 3.0, -4.0, 5.0, 6.0]);
    assert_holds(&archive.quantized["blocks"].dequantize()?.narrow(1, 0, 3)?, Dtype::F32, &[1, 3], &[0.0, -0.5, -1.0]);
    assert_eq!([&archive.metadata["name"], &archive.metadata["sizes"]], ["x", "[1, 256]"]);
    assert_refused(archive.tensor("tiny"), "it is IQ1_S");
    assert_refused(archive.tensor("new"), "of type 99");
    Ok(())
}

#[test]
fn what_is_written_whole_or_in_parts_comes_back() -> Result<()> {
    let (folder, sample) = (tempfile::tempdir().unwrap(), sample()?);
    let [whole, again] = ["model.gguf", "again"].map(|name| folder.path().join(name));
    sample.save(&whole)?;
    let first = sample.save_split(&whole, 2500)?;
    let part = |number: usize| folder.path().join(format!("model-{number:05}-of-00003.gguf"));
    assert_eq!(first, part(1));
    for path in [&whole, &first, &part(3)] {
        let loaded = Gguf::load(path)?;
        assert_eq!(loaded.notes, sample.notes);
        assert_eq!(loaded.weights.tensors["i8"].to_vec::<i8>()?, sample.weights.tensors["i8"].to_vec::<i8>()?);
        loaded.save(&again)?;
        assert!(fs::read(&again).unwrap() == fs::read(&whole).unwrap());
    }
    assert_eq!(load(&first)?.metadata["e"], r#"[["é\""], []]"#);

    assert_refused(sample.save_split(&whole, 2500), "remove the old parts first");
    fs::copy(part(1), &again).unwrap();
    assert_refused(load(&again), "one of 3 parts");
    fs::rename(part(3), part(2)).unwrap();
    assert_refused(load(&first), "not part 2 of 3");
    fs::remove_file(part(2)).unwrap();
    assert_refused(load(&first), "model-00002-of-00003.gguf");
    Ok(())
}

#[test]
fn what_the_format_cannot_hold_is_not_written() -> Result<()> {
    let (folder, x) = (tempfile::tempdir().unwrap(), randn_f32(&[1, 32], 0)?);
    let refused = |change: &dyn Fn(&mut Gguf), cause: &str| {
        let mut file = Gguf::default();
        change(&mut file);
        assert_refused(file.save(folder.path().join("file")), cause);
    };
    let (matrix, flags) = (QuantizedMatrix::new(&x, BlockFormat::Q4_0)?, x.cast(Dtype::Bool)?);
    refused(&|file| drop(file.weights.quantized.insert("x".into(), matrix.t())), "run down its columns");
    refused(&|file| drop(file.weights.tensors.insert("x".into(), flags.clone())), "lacks that type");
    refused(&|file| drop(file.weights.tensors.insert("x".repeat(64), x.clone())), "up to 63 bytes");
    let five_axes = x.reshape_to(&[1, 1, 1, 1, 32])?;
    refused(&|file| drop(file.weights.tensors.insert("x".into(), five_axes.clone())), "up to 4 axes");
    refused(
        &|file| drop(file.notes.insert("x".into(), GgufNote::Text("x".repeat(100_000_000)))),
        "longer than 100000000 bytes",
    );
    refused(&|file| drop(file.weights.unloaded.insert("x".into(), "so".into())), "was not loaded");
    refused(
        &|file| drop(file.notes.insert("x".into(), GgufNote::List(vec![GgufNote::U8(0), GgufNote::I8(0)]))),
        "several types",
    );
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 0);
    Ok(())
}

#[test]
fn a_file_that_is_cut_short_or_lies_is_refused() {
    let sound = file(&[("name", 8, &text("x"))], &[("x", &[32, 1], 2, 0)], &[0; 18]);
    assert!(load_bytes(&sound).is_ok() && (0..sound.len()).all(|len| load_bytes(&sound[..len]).is_err()));
    let changed = |at: usize, bytes: &[u8]| [&sound[..at], bytes, &sound[at + bytes.len()..]].concat();
    let deep = (0..9).fold(list(0, 0, &[]), |inner, _| list(9, 1, &inner));
    let one = |lengths: &[u64], code: u32, offset: u64| file(&[], &[("x", lengths, code, offset)], &[0; 64]);
    for (bytes, cause) in [
        (changed(4, &[1]), "version 1"),
        (changed(4, &[0, 0, 0, 3]), "big-endian"),
        (changed(8, &[0xff; 8]), "cannot hold"),
        (changed(24, &[0xff; 8]), "truncated or corrupt"),
        (changed(32, &[0xff]), "not UTF-8"),
        (file(&[("x", 13, &[])], &[], &[]), "unknown type 13"),
        (file(&[("x", 9, &list(0, 1 << 40, &[]))], &[], &[]), "cannot hold"),
        (file(&[("x", 9, &list(0, 5_000_000, &vec![0; 5_000_000]))], &[], &[]), "more than 4194304 values"),
        (file(&[("x", 9, &deep)], &[], &[]), "more than 8 deep"),
        (file(&[("x", 7, &[1]), ("x", 7, &[1])], &[], &[]), "the note x twice"),
        (file(&[("general.alignment", 4, &[0; 4])], &[], &[]), "not a power of two"),
        (file(&[("general.alignment", 4, &(2u32 << 20).to_le_bytes())], &[], &[]), "up to 2^20"),
        (file(&[], &[("x", &[1], 0, 0), ("x", &[1], 0, 32)], &[0; 64]), "x twice"),
        (file(&[], &[("x", &[9], 0, 0), ("y", &[1], 0, 32)], &[0; 64]), "overlap"),
        ([changed(8, &70_000u64.to_le_bytes()), vec![0; 70_000]].concat(), "more than 65536"),
        (one(&[33, 1], 2, 0), "not whole blocks"),
        (one(&[1 << 32, 1 << 32], 2, 0), "truncated or corrupt"),
        (one(&[1], 0, u64::MAX), "truncated or corrupt"),
        (one(&[0, 1 << 63], 0, 0), "can be addressed"),
        (one(&[1; 9], 0, 0), "9 axes"),
    ] {
        assert_refused(load_bytes(&bytes), cause);
    }
}

#[test]
fn a_header_and_the_number_of_parts_are_bounded() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.gguf");
    fs::write(&path, file(&[("x", 8, &100_000_000u64.to_le_bytes())], &[], &[])).unwrap();
    fs::File::options().write(true).open(&path).unwrap().set_len(200_000_000).unwrap();
    assert_refused(load(&path), "header is longer than 100000000 bytes");

    let x = randn_f32(&[1], 0)?;
    let mut many = Gguf::default();
    many.weights.tensors.extend((0..65_536).map(|index| (index.to_string(), x.clone())));
    assert_refused(many.save_split(&path, 1), "over 65,535 parts");
    Ok(())
}
