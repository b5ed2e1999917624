//! One libFuzzer binary for all targets. `FUZZ_TARGET` names the one to run, and `FUZZ_FOLDER` holds its `corpus` and
//! its `findings`.

#![no_main]

mod checkpoint;
mod dice;
mod einsum;
mod files;
mod findings;
mod gguf;
mod model;
mod npy;
mod onnx;
mod ops;
mod pytorch;

use std::env;
use std::path::PathBuf;
use std::sync::LazyLock;

use libfuzzer_sys::{fuzz_mutator, fuzz_target, fuzzer_mutate};

struct Target {
    name: &'static str,
    /// An error is a fine answer to any input. A finding is a panic.
    run: fn(&[u8]) -> gannet::Result<()>,
    seeds: fn() -> Vec<Vec<u8>>,
}

const TARGETS: [Target; 8] = [
    Target { name: "pytorch", run: pytorch::run, seeds: pytorch::seeds },
    Target { name: "onnx", run: onnx::run, seeds: onnx::seeds },
    Target { name: "npy", run: npy::run, seeds: npy::seeds },
    Target { name: "gguf", run: gguf::run, seeds: gguf::seeds },
    Target { name: "model", run: model::run, seeds: model::seeds },
    Target { name: "einsum", run: einsum::run, seeds: einsum::seeds },
    Target { name: "checkpoint", run: checkpoint::run, seeds: checkpoint::seeds },
    Target { name: "ops", run: ops::run, seeds: ops::seeds },
];

static TARGET: LazyLock<&Target> = LazyLock::new(|| {
    let name = env::var("FUZZ_TARGET").unwrap_or_default();
    TARGETS.iter().find(|target| target.name == name).expect("FUZZ_TARGET names a target")
});

fn start() {
    let folder = PathBuf::from(env::var_os("FUZZ_FOLDER").expect("FUZZ_FOLDER is set"));
    let corpus = folder.join("corpus");
    if corpus.read_dir().expect("the corpus is a folder").next().is_none() {
        for (number, seed) in (TARGET.seeds)().iter().enumerate() {
            std::fs::write(corpus.join(format!("seed-{number}")), seed).unwrap();
        }
    }
    findings::keep_in(folder.join("findings"));
}

fuzz_target!(init: start(), |input: &[u8]| findings::watch(input, TARGET.run));

fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, seed: u32| {
    let mutated =
        if TARGET.name == "onnx" && !seed.is_multiple_of(4) { onnx::mutated(&data[..size], seed) } else { None };
    match mutated.filter(|model| model.len() <= max_size) {
        Some(model) => {
            data[..model.len()].copy_from_slice(&model);
            model.len()
        }
        None => fuzzer_mutate(data, size, max_size),
    }
});
