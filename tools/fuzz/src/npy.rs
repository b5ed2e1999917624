//! NumPy's files. The first byte says whether the rest is a whole file, or is to be given a valid frame.

use gannet::Result;
use gannet::io::load_npy;

use crate::files::{format_fixture, load_and_use, members, without_checksums, written, zip};

pub fn run(input: &[u8]) -> Result<()> {
    let Some((form, rest)) = input.split_first() else { return Ok(()) };
    match form % 4 {
        0 => load_and_use(rest).and(load_npy(written("input", rest)).map(drop)),
        1 => load_and_use(&without_checksums(rest)),
        2 => load_and_use(&zip(&[("a.npy", rest)])),
        // A header alone, with as many bytes after it as small shapes take.
        _ => Result::from_iter([0, 1, 2, 4, 8, 16, 32, 64].map(|len| {
            let start = [&b"\x93NUMPY\x02\x00"[..], &(rest.len() as u32).to_le_bytes(), rest].concat();
            load_and_use(&[start, Vec::from_iter((0..len).map(|byte| byte * 3))].concat())
        })),
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    let stored = format_fixture("stored.npz");
    let arrays = members(&stored, ".npy").into_iter().chain([format_fixture("fortran_big.npy")]);
    let header = |descr| format!("\x03{{'descr': '{descr}', 'fortran_order': True, 'shape': (2, 1, 4), }}").into();
    let mut seeds: Vec<_> = arrays.flat_map(|array| [0, 2].map(|form| [&[form], &array[..]].concat())).collect();
    seeds.extend([stored, format_fixture("compressed.npz")].map(|file| [&[1], &file[..]].concat()));
    seeds.extend(["<f2", ">f8", "|b1", "|i1", ">u2", "<u4", ">u8", "<U1"].map(header));
    seeds
}
