//! PyTorch's files. The first byte says whether the rest is a whole file, or a pickle to put into a valid archive.

use gannet::Result;

use crate::files::{format_fixture, load_and_use, members, without_checksums, zip};

pub fn run(input: &[u8]) -> Result<()> {
    let Some((form, rest)) = input.split_first() else { return Ok(()) };
    let byte_order: &[u8] = match form % 4 {
        0 => return load_and_use(rest),
        1 => return load_and_use(&without_checksums(rest)),
        2 => b"little",
        _ => b"big",
    };
    let (storage, names) = (Vec::from_iter(0..=u8::MAX), Vec::from_iter((0..16).map(|key| format!("a/data/{key}"))));
    let storages = names.iter().map(|name| (name.as_str(), &storage[..]));
    load_and_use(&zip(&Vec::from_iter([("a/data.pkl", rest), ("a/byteorder", byte_order)].into_iter().chain(storages))))
}

pub fn seeds() -> Vec<Vec<u8>> {
    let mut seeds = vec![[&[0], &format_fixture("legacy.pt")[..]].concat()];
    for file in ["nested.pt", "module.pt", "protocol4.pt"].map(format_fixture) {
        seeds.extend([[&[1], &file[..]].concat(), [&[2], &members(&file, "data.pkl")[0][..]].concat()]);
    }
    // One tensor, with a stride wide enough for a mutation to make it extreme.
    let storage = b"\x03ctorch._utils\n_rebuild_tensor\n((U\x07storagectorch\nIntStorage\nU\x010NK\x04tQ";
    seeds.push([storage, &b"K\x00K\x02K\x01K\x03\x87K\x06\x8a\x08\x03\0\0\0\0\0\0\0K\x01\x87tR."[..]].concat());
    seeds
}
