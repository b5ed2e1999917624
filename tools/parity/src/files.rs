//! gannet's side of `files.py`: `parity-files FILE OUTPUT` writes a file in the format that the output's name says.

use gannet::Result;
use gannet::io::{self, Archive};

fn main() -> Result<()> {
    let [_, file, output] = &std::env::args().collect::<Vec<_>>()[..] else { panic!("run this through files.py") };
    let archive: Archive = io::load(file)?;
    match output.rsplit(['/', '\\']).next().and_then(|name| Some(name.split_once('.')?.1)) {
        Some("npy") => archive.tensors.values().try_for_each(|tensor| io::save_npy(output, tensor)),
        Some("npz") => io::save_npz(output, &archive),
        Some("deflated.npz") => io::save_npz_compressed(output, &archive),
        _ => io::save_safetensors(output, &archive),
    }
}
