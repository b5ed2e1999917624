//! Safetensors files, indexes of shards, and checkpoints, which are restored and then trained on.

use std::sync::LazyLock;

use gannet::data::{Loader, LoaderOptions};
use gannet::io::{Checkpoint, load, load_safetensors};
use gannet::nn::{BatchNorm, Dropout, KvCache, Linear, Module, Sequential};
use gannet::optim::{Lbfgs, Schedule};
use gannet::{AdamW, AttentionOptions, Dtype, Generator, Result};

use crate::files::{fixture, use_all, vacant, written};

/// One of everything that keeps a count or a position in a checkpoint.
#[derive(Module)]
struct Run {
    model: Sequential,
    optimizer: AdamW,
    line: Linear,
    lbfgs: Lbfgs,
    generator: Generator,
    loader: Loader,
    cache: KvCache,
}

impl Run {
    fn new() -> Result<Self> {
        let generator = Generator::new(0);
        let model = Sequential::new().then(Linear::new(2, 2, &generator)?).then(BatchNorm::new(2)?);
        let (model, line) = (model.then(Dropout::new(0.3, &generator)?), Linear::new(2, 1, &generator)?);
        let loader = Loader::from_fn(10, LoaderOptions::new(4).prefetch(0), |examples, noise| {
            Ok(vec![noise.normal(&[examples.len(), 2], 0.0, 1.0, Dtype::F32)?])
        })?;
        let optimizer = AdamW::new(&model, Schedule::cosine(0.1, 0.0, 9).warm_up(2))?;
        let lbfgs = Lbfgs::options().history(2).iterations(2).build(&line)?;
        Ok(Self { model, optimizer, line, lbfgs, generator, loader, cache: KvCache::new([1, 1, 3, 2], Dtype::F32)? })
    }

    /// Uses each part, whether or not the others fail.
    fn step(&self) -> Result<()> {
        let x = self.generator.normal(&[3, 2], 0.0, 1.0, Dtype::F32)?;
        let token = x.select(0, 0)?.reshape(&[1, 1, 1, 2])?;
        let results = [
            self.loader.next_batch().map(drop),
            self.model.forward(&x).and_then(|y| self.optimizer.step(y.exp()?.mean(None, false)?)).map(drop),
            self.lbfgs.step(|| self.line.forward(&x)?.square()?.mean(None, false)).map(drop),
            self.cache.attend(&token, &token, &token, AttentionOptions::default()).map(drop),
        ];
        results.into_iter().collect()
    }
}

/// The header and the data of a valid checkpoint.
static SAVED: LazyLock<(Vec<u8>, Vec<u8>)> = LazyLock::new(|| {
    let (run, path) = (Run::new().unwrap(), vacant("saved"));
    run.step().and(Checkpoint::save(&path, &run, &[("note", "text")])).unwrap();
    let file = std::fs::read(path).unwrap();
    let (len, rest) = file.split_first_chunk().unwrap();
    let (header, data) = rest.split_at(u64::from_le_bytes(*len) as usize);
    (header.into(), data.into())
});

fn framed(header: &[u8], data: &[u8]) -> Vec<u8> {
    [&(header.len() as u64).to_le_bytes(), header, data].concat()
}

/// The first byte says whether the rest is a whole file, a header, the data, or an index.
pub fn run(input: &[u8]) -> Result<()> {
    let (Some((form, rest)), (header, data)) = (input.split_first(), &*SAVED) else { return Ok(()) };
    let content = match form % 4 {
        0 => rest.to_vec(),
        1 => framed(rest, data),
        2 => framed(header, &[rest, data.get(rest.len()..).unwrap_or_default()].concat()),
        _ => {
            written("shard", &framed(header, data));
            return use_all(load_safetensors(written("index.json", rest))?);
        }
    };
    let path = written("input", &content);
    if form % 4 != 2 {
        _ = load(&path).and_then(use_all);
    }
    let (checkpoint, run) = (Checkpoint::open(&path)?, Run::new()?);
    _ = checkpoint.restore_part("line", &run.line);
    checkpoint.restore(&run)?;
    run.step().and(run.step())
}

pub fn seeds() -> Vec<Vec<u8>> {
    let (header, data) = &*SAVED;
    let single = |dtype, size: usize| {
        let end = 1 + 6 * size;
        format!(r#"{{"x":{{"dtype":"{dtype}","shape":[2,3],"data_offsets":[1,{end}]}},"__metadata__":{{"a":[1]}}}}"#)
    };
    let mut seeds = vec![
        [&[0], &fixture("crates/gannet-cli/tests/suite/format-1.safetensors")[..]].concat(),
        [&[0], &framed(single("I8", 1).as_bytes(), &[7; 7])[..]].concat(),
        [&[1], &header[..]].concat(),
        [&[2], &data[..]].concat(),
        [&[3], &br#"{"weight_map":{"line.bias":"shard","loader":"./shard"}}"#[..]].concat(),
    ];
    let dtypes = [("BOOL", 1), ("U16", 2), ("BF16", 2), ("U32", 4), ("U64", 8), ("F64", 8)];
    seeds.extend(dtypes.map(|(dtype, size)| [&[1], single(dtype, size).as_bytes()].concat()));
    seeds
}
