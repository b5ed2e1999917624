//! Files that are damaged, lie, or pass a limit.

use std::io::Write;

use gannet::io::{Archive, load, save_safetensors};
use gannet::{Dtype, ErrorKind, Generator, Result};
use rawzip::{CompressionMethod, ZipArchive, ZipArchiveWriter};

use crate::{assert_refused, fixture, load_bytes};

pub fn npy(descr: &str, shape: &str, data: &[u8]) -> Vec<u8> {
    let header = format!("{{\"shape\" : ({shape}), 'descr': '{descr}', 'fortran_order': False}}\n");
    [b"\x93NUMPY\x02\x00", &(header.len() as u32).to_le_bytes()[..], header.as_bytes(), data].concat()
}

/// With `deflated`, the members' bytes are taken to be compressed already.
pub fn zip(members: &[(&str, &[u8])], deflated: bool) -> Vec<u8> {
    let method = if deflated { CompressionMethod::DEFLATE } else { CompressionMethod::STORE };
    let mut zip = ZipArchiveWriter::new(Vec::new());
    for &(name, bytes) in members {
        let (mut entry, config) = zip.new_file(name).compression_method(method).start().unwrap();
        let mut counted = config.wrap(&mut entry);
        counted.write_all(bytes).unwrap();
        let summary = counted.finish().unwrap().1;
        entry.finish(summary).unwrap();
    }
    zip.finish().unwrap()
}

/// An archive of one compressed member.
fn deflated_zip(name: &str, content: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::DeflateEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(content).unwrap();
    let archive = zip(&[(name, &encoder.finish().unwrap())], true);
    patched(patched(archive, EXPANDED_SIZE, content.len() as u32), CHECKSUM, 0)
}

/// Changes a field of the last entry of a zip archive's directory.
fn patched(mut zip: Vec<u8>, field: usize, value: u32) -> Vec<u8> {
    let at = zip.windows(4).rposition(|window| window == b"PK\x01\x02").unwrap() + field;
    zip[at..at + 4].copy_from_slice(&value.to_le_bytes());
    zip
}

const CHECKSUM: usize = 16;
const EXPANDED_SIZE: usize = 24;
const HEADER_OFFSET: usize = 42;

pub fn load_pickle(parts: &[&[u8]]) -> Result<Archive> {
    load_bytes(&zip(&[("a/data.pkl", &parts.concat()), ("a/data/0", &[0; 16])], false))
}

/// A tensor over a storage of four floats, from the instructions for its offset, shape and strides.
fn load_view(class: &str, view: &[u8]) -> Result<Archive> {
    let storage = format!("ctorch._utils\n_rebuild_tensor\n((U\x07storagectorch\n{class}Storage\nU\x010NK\x04tQ");
    load_pickle(&[storage.as_bytes(), view, b"tR."])
}

#[test]
fn what_is_not_a_tensor_file_is_refused() {
    let cases: [(&[u8], &str); 4] = [
        (b"", "empty"),
        (b"Entry not found", "not a safetensors, GGUF, NumPy or PyTorch file"),
        (b"{\"error\": \"Invalid username or password.\"}", "no weight_map"),
        (&zip(&[("notes.txt", b"hello")], false), "neither .npy arrays nor"),
    ];
    cases.iter().for_each(|(bytes, cause)| assert_refused(load_bytes(bytes), cause));
}

#[test]
fn npy_limits_and_lies() {
    assert_refused(load_bytes(&npy("<f4", "1000000, 1000000", &[0; 4])), "takes 4000000000000 bytes, and 4 are there");
    assert_refused(load_bytes(&npy("<f4", "1,", &[0; 5])), "takes 4 bytes, but 5 are there");
    assert_refused(load_bytes(&npy("<f4", &"4294967295,".repeat(3), &[])), "more elements than can be addressed");
    assert_refused(load_bytes(&npy("<f4", &"1,".repeat(9), &[0; 4])), "9 axes are more than 8");
    assert_refused(load_bytes(&npy("<f4", &"(".repeat(60_000), &[])), "valid shape");
    assert_refused(load_bytes(&npy("<f4", &" ".repeat(65_536), &[0; 4])), "longer than 65536 bytes");
    assert_refused(load_bytes(&npy("|O", "", &[])), "pickled Python objects");
    assert_refused(load_bytes(&npy("<c32", "", &[0; 32])), "\"<c32\", which gannet lacks");
    assert_refused(load_bytes(&npy("<u8", "", &[0xff; 8])), "too large for i64");
}

#[test]
fn zip_limits_and_lies() {
    let array = npy("|u1", "100000,", &[0; 100_000]);
    let small = deflated_zip("a.npy", &array);
    assert_refused(load_bytes(&patched(small.clone(), EXPANDED_SIZE, 100)), "truncated");
    assert_refused(load_bytes(&patched(small.clone(), EXPANDED_SIZE, 100_200)), "does not expand to the 100200 bytes");
    let longer = deflated_zip("a.npy", &[&array[..], b"more"].concat());
    assert_refused(load_bytes(&patched(longer, EXPANDED_SIZE, array.len() as u32)), "does not expand to the");
    assert_refused(load_bytes(&patched(small, EXPANDED_SIZE, 1 << 30)), "cannot hold");
    let large = zip(&[("a.npy", &vec![0; 2 << 20])], true);
    assert_refused(load_bytes(&patched(large, EXPANDED_SIZE, 2 << 30)), "would expand to 2147483648 bytes");

    let two = zip(&[("a.npy", &array), ("b.npy", &array)], false);
    assert_eq!(load_bytes(&two).unwrap().tensors.len(), 2);
    assert_refused(load_bytes(&patched(two.clone(), HEADER_OFFSET, 0)), "overlap");
    assert_refused(load_bytes(&zip(&[("a.npy", &array), ("a.npy", &array)], false)), "twice");
    let mut flipped = two;
    flipped[5000] = 1;
    assert_refused(load_bytes(&flipped), "checksum");
}

#[test]
fn pickle_limits_and_lies() {
    assert!(load_pickle(&[b")", &[0x85; 63], b"."]).is_ok());
    for depth in [64, 300_000] {
        let notes = load_pickle(&[b")", &vec![0x85; depth], b"."]).unwrap().metadata;
        assert!(notes.values().eq(["(not loaded: it is nested more than 64 deep)"]));
    }
    let endless = deflated_zip("a/data.pkl", &[&vec![b'('; 5 << 20][..], b"N."].concat());
    assert_refused(load_bytes(&endless), &format!("more than {} instructions", (1 << 22) + endless.len()));
    assert_refused(load_pickle(&[b"}", &b"2\x86".repeat(60), b"."]), "names and notes come to more than");
    assert_refused(load_pickle(&[b"\x8d", &[0xff; 8], b"."]), "ends early");
    assert_eq!(load_pickle(&[b"]2a."]).unwrap().metadata["0"], "(not loaded: it contains itself)");

    assert_eq!(load_view("Float", b"K\x01K\x03\x85K\x01\x85").unwrap().tensors["value"].shape(), [3]);
    assert_refused(load_view("Float", b"K\x02K\x03\x85K\x01\x85"), "leaves its storage of 4 elements");
    assert_refused(load_view("Float", b"K\x00K\x02\x85J\xff\xff\xff\x7f\x85"), "leaves its storage");
    assert_refused(load_view("Float", b"K\x03K\x02\x85J\xff\xff\xff\xff\x85"), "lacks a valid");
}

#[test]
fn a_storage_key_has_64_bytes() {
    let load_keyed = |len: u8| {
        let key = "0".repeat(len.into());
        let head = b"ctorch._utils\n_rebuild_tensor\n((U\x07storagectorch\nFloatStorage\nU";
        let pickle = [&head[..], &[len], key.as_bytes(), b"NK\x01tQK\x00))tR."].concat();
        load_bytes(&zip(&[("a/data.pkl", &pickle), (&format!("a/data/{key}"), &[0; 4])], false))
    };
    load_keyed(64).unwrap();
    assert_refused(load_keyed(65), "lacks a valid");
}

/// One of each format, with a function that makes a file of it.
type Sample = (Vec<u8>, Box<dyn Fn(&[u8]) -> Vec<u8>>);

fn samples() -> Vec<Sample> {
    let file = tempfile::NamedTempFile::new().unwrap();
    save_safetensors(&file, &load(fixture("nested.pt")).unwrap()).unwrap();
    let names = ["fortran_big.npy", "compressed.npz", "stored.npz", "nested.pt", "legacy.pt", "mixed_legacy.pt"];
    let paths = names.map(fixture).into_iter().chain([file.path().into()]);
    let mut samples: Vec<Sample> =
        paths.map(|path| (std::fs::read(path).unwrap(), Box::new(<[u8]>::to_vec) as _)).collect();
    // Inside an archive, the checksum would keep a changed pickle from its parser.
    for name in ["protocol4.pt", "module.pt", "mixed.pt"] {
        let archive = ZipArchive::from_slice(std::fs::read(fixture(name)).unwrap()).unwrap();
        let member = |record: rawzip::ZipFileHeaderRecord| {
            let name = String::from_utf8(record.file_path().as_ref().to_vec()).unwrap();
            (name, archive.get_entry(record.wayfinder()).unwrap().data().to_vec())
        };
        let members: Vec<_> = archive.entries().map(|record| member(record.unwrap())).collect();
        assert!(members[0].0.ends_with("data.pkl"));
        let pickle = members[0].1.clone();
        let wrap = move |pickle: &[u8]| {
            let mut members: Vec<_> = members.iter().map(|(name, bytes)| (name.as_str(), &bytes[..])).collect();
            members[0].1 = pickle;
            zip(&members, false)
        };
        samples.push((pickle, Box::new(wrap)));
    }
    samples
}

#[test]
fn every_truncation_is_refused() {
    for (bytes, wrap) in samples() {
        for len in (0..bytes.len()).rev().step_by(17) {
            assert_eq!(load_bytes(&wrap(&bytes[..len])).unwrap_err().kind(), ErrorKind::Format);
        }
    }
}

/// `GANNET_MUTATIONS` sets the rounds for each sample.
#[test]
fn mutated_files_give_an_error_or_readable_tensors() -> Result<()> {
    let rounds = std::env::var("GANNET_MUTATIONS").map_or(400, |rounds| rounds.parse().unwrap());
    let generator = Generator::new(7);
    for (original, wrap) in samples() {
        let mut loaded = 0;
        for round in 0..rounds {
            let mut bytes = original.clone();
            for draws in generator.integers(&[1 + round % 4, 4], 0, 1 << 30)?.to_vec_i64()?.chunks(4) {
                let (at, other, byte) =
                    (draws[0] as usize % bytes.len(), draws[1] as usize % bytes.len(), draws[2] as u8);
                let (run, source) =
                    (at..bytes.len().min(at + usize::from(byte % 9)), other..bytes.len().min(other + 12));
                match draws[3] % 7 {
                    0 => bytes[at] = byte,
                    1 => bytes[at] ^= 1 << (byte % 8),
                    2 => bytes[at] = bytes[other],
                    3 => bytes[run].fill(0xff),
                    4 => bytes[run].fill(0),
                    5 => drop(bytes.drain(run)),
                    _ => drop(bytes.splice(run, bytes[source].to_vec())),
                }
            }
            match load_bytes(&wrap(&bytes)) {
                Ok(archive) => {
                    loaded += 1;
                    for x in archive.tensors.values().filter(|x| x.numel() < 1 << 20) {
                        assert_eq!(x.real()?.cast(Dtype::F64)?.to_vec_f64()?.len(), x.numel());
                    }
                }
                Err(error) => assert!(matches!(error.kind(), ErrorKind::Format | ErrorKind::Unsupported), "{error:?}"),
            }
        }
        assert!(0 < loaded && loaded < rounds, "{loaded} of {rounds} loaded");
    }
    Ok(())
}

#[test]
fn safetensors_limits() {
    let header = |text: &str| load_bytes(&[&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat());
    let long = format!("{{{}}}", " ".repeat(100_000_000));
    assert_refused(header(&long), "header is longer than 100000000 bytes");
    assert_refused(load_bytes(long.as_bytes()), "index is longer than 100000000 bytes");
    assert_refused(header(&format!("{{\"a\": {}", "[".repeat(100_000))), "recursion limit");
}
