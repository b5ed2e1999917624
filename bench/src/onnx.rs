//! Running ONNX models: the files that `peers/onnxruntime_peer.py --files` fetches and names.

use gannet::models::Source;
use gannet::onnx::Model;
use gannet::{Dtype, Error, ErrorKind, Generator, Result, Tensor};

use crate::{Entry, Workload, refs};

pub const WORKLOADS: &[Entry] = &[
    ("onnx_minilm", || minilm("model")),
    ("onnx_minilm_int8", || minilm("model_quantized")),
    ("onnx_minilm_lengths", minilm_lengths),
    ("onnx_resnet18", resnet18),
    ("onnx_piper", piper),
    ("onnx_kokoro", kokoro),
];

const HINT: &str = "`python bench/peers/onnxruntime_peer.py --files` fetches the models";

fn load_minilm(name: &str) -> Result<Model> {
    Model::load(Source::from("Xenova/all-MiniLM-L6-v2").file(&format!("onnx/{name}.onnx"))?)
}

fn sentences(batch: usize, length: usize) -> Result<Vec<Tensor>> {
    let ids = Generator::new(0).integers(&[batch, length], 1000, 20000)?;
    Ok(vec![ids.clone(), ids.ones_like()?, ids.zeros_like()?])
}

fn running(model: Model, inputs: Vec<Tensor>) -> Workload {
    Workload::Step("gannet", Box::new(move || model.call(&refs(&inputs)).map(drop)))
}

fn minilm(name: &str) -> Result<Workload> {
    Ok(running(load_minilm(name)?, sentences(8, 128)?))
}

fn minilm_lengths() -> Result<Workload> {
    let model = load_minilm("model")?;
    let requests = (0..64).map(|n| sentences(1, 8 + n * 37 % 64)).collect::<Result<Vec<_>>>()?;
    let step = move || requests.iter().try_for_each(|inputs| model.call(&refs(inputs)).map(drop));
    Ok(Workload::Step("gannet", Box::new(step)))
}

fn phonemes(first: i64, count: usize) -> Result<Tensor> {
    Tensor::from_vec([1, count], (0..count as i64).map(|n| first + n * 7 % 25).collect())
}

fn piper() -> Result<Workload> {
    let model =
        Model::load(Source::from("rhasspy/piper-voices").file("en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")?)?;
    let (length, scales) = (Tensor::from_vec([1], vec![100i64])?, Tensor::from_vec([3], vec![0f32, 1.0, 0.0])?);
    Ok(running(model, vec![phonemes(14, 100)?, length, scales]))
}

fn kokoro() -> Result<Workload> {
    let model = Model::load(Source::from("onnx-community/Kokoro-82M-v1.0-ONNX").file("onnx/model.onnx")?)?;
    let style = Tensor::zeros(&[1, 256], Dtype::F32)?;
    let speed = Tensor::ones(&[1], Dtype::F32)?;
    Ok(running(model, vec![phonemes(43, 16)?, style, speed]))
}

fn resnet18() -> Result<Workload> {
    let path = std::env::home_dir().unwrap_or_default().join(".cache/gannet-bench/resnet18.onnx");
    if !path.exists() {
        return Err(Error::new(ErrorKind::Io, "onnx", format!("a model is missing; {HINT}")));
    }
    let model = Model::load(path)?;
    Ok(running(model, vec![Generator::new(0).normal(&[1, 3, 224, 224], 0.0, 1.0, Dtype::F32)?]))
}

/// Prints the resident memory while MiniLM serves 10,000 sentences of 1 to 64 tokens.
pub fn report_memory() -> Result<()> {
    let model = load_minilm("model")?;
    let lengths = Generator::new(1).integers(&[10_000], 1, 65)?.to_vec_i64()?;
    println!("| calls | resident memory |\n|---|---|");
    for (call, length) in (1..).zip(lengths) {
        model.call(&refs(&sentences(1, length as usize)?))?;
        if call == 100 || call % 1000 == 0 {
            let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
            let resident = status.lines().find_map(|line| line.strip_prefix("VmRSS:"));
            println!("| {call} | {} |", resident.unwrap_or("known only on Linux").trim());
        }
    }
    Ok(())
}
