//! Pretrained models, as `peers/models_peer.py`, `peers/llama_peer.py` and `peers/torch_peer.py` run them.

use gannet::models::{Batch, Encoder, GenerationOptions, LanguageModel, Prompt, Transcriber};
use gannet::nn::Module;
use gannet::{AdamW, Dtype, Generator, Reduce, Result, Tensor, compile, no_grad};

use crate::{Entry, Step, Workload};

pub const WORKLOADS: &[Entry] = &[
    ("decode_distilgpt2", || generating(language_model("distilbert/distilgpt2", None)?, 16, 64)),
    ("prefill_smollm2_bf16", || prefill("smollm2-bf16")),
    ("decode_smollm2_bf16", || decode("smollm2-bf16")),
    ("prefill_smollm2_q8_0", || prefill("smollm2-q8_0")),
    ("decode_smollm2_q8_0", || decode("smollm2-q8_0")),
    ("prefill_smollm2_q4_0", || prefill("smollm2-q4_0")),
    ("decode_smollm2_q4_0", || decode("smollm2-q4_0")),
    ("prefill_wide_q4_k_m", || prefill("wide-q4_k_m")),
    ("decode_wide_q4_k_m", || decode("wide-q4_k_m")),
    ("decode_smollm2_q4_0_16_prompts", || batching(from_gguf("smollm2-q4_0")?, 16)),
    ("prefill_smollm2_f32", || generating(language_model(SMOLLM2, None)?, 256, 1)),
    ("decode_smollm2_f32", || generating(language_model(SMOLLM2, None)?, 1, 65)),
    ("decode_smollm2_16_prompts", || batching(language_model(SMOLLM2, None)?, 16)),
    ("finetune_distilbert", finetune_distilbert),
    ("whisper_tiny", whisper_tiny),
];

const SMOLLM2: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

/// It lives as long as the process, as the steps that borrow it do.
fn language_model(name: &str, precision: Option<Dtype>) -> Result<&'static LanguageModel> {
    let mut model = LanguageModel::load(name)?;
    model.precision = precision;
    Ok(Box::leak(Box::new(model)))
}

/// One of the files that `peers/llama_peer.py --files` writes. Like llama.cpp, it multiplies `bf16` weights in `bf16`.
fn from_gguf(name: &str) -> Result<&'static LanguageModel> {
    let path = std::env::home_dir().unwrap_or_default().join(format!(".cache/gannet-bench/{name}.gguf"));
    let precision = if name.ends_with("bf16") { Some(Dtype::BF16) } else { None };
    language_model(&path.to_string_lossy(), precision)
}

fn prefill(name: &str) -> Result<Workload> {
    generating(from_gguf(name)?, 256, 1)
}

/// The peer feeds its prompt and then 64 tokens, and picks one after each.
fn decode(name: &str) -> Result<Workload> {
    generating(from_gguf(name)?, 1, 65)
}

/// Generates exactly `count` greedy tokens after each of `prompts`.
fn generate(batch: &mut Batch, prompts: &[Vec<u32>], count: usize) -> Result<()> {
    let options = GenerationOptions::greedy().min_tokens(count).max_tokens(count);
    prompts.iter().try_for_each(|prompt| batch.add(Prompt::Tokens(prompt), &options).map(drop))?;
    batch.try_for_each(|piece| piece.map(drop))
}

fn generating(model: &'static LanguageModel, given: u32, count: usize) -> Result<Workload> {
    let mut batch = model.batch(1)?;
    let prompts = [(100..100 + given).collect()];
    Ok(Workload::Step("gannet", Box::new(move || generate(&mut batch, &prompts, count))))
}

/// The tokens that are generated after each prompt of a batch.
const BATCHED_TOKENS: usize = 128;

/// Generates after so many prompts at once, of 8 to 23 tokens.
fn batch_step(model: &'static LanguageModel, rows: usize) -> Result<Step> {
    let prompt = |row: u32| {
        let first = 100 * (row + 1);
        let len = 8 + (row + 8) % 16;
        (first..first + len).collect()
    };
    let prompts: Vec<_> = (0..rows as u32).map(prompt).collect();
    let mut batch = model.batch(rows)?;
    Ok(Box::new(move || generate(&mut batch, &prompts, BATCHED_TOKENS)))
}

fn batching(model: &'static LanguageModel, rows: usize) -> Result<Workload> {
    Ok(Workload::Step("gannet", batch_step(model, rows)?))
}

/// Prints how many times as many tokens a second 16 prompts at once give as one, prompts included.
pub fn report_batching() -> Result<()> {
    const TURNS: usize = 5;
    for precision in [None, Some(Dtype::BF16)] {
        let model = language_model(SMOLLM2, precision)?;
        let (mut one, mut many) = (batch_step(model, 1)?, batch_step(model, 16)?);
        let tokens_a_second = |step: &mut Step, rows: usize| {
            let start = std::time::Instant::now();
            step().map(|()| (rows * BATCHED_TOKENS) as f64 / start.elapsed().as_secs_f64())
        };
        one()?;
        many()?;
        let mut turns = Vec::new();
        for _ in 0..TURNS {
            turns.push([tokens_a_second(&mut one, 1)?, tokens_a_second(&mut many, 16)?]);
        }
        turns.sort_by(|a, b| (a[1] / a[0]).total_cmp(&(b[1] / b[0])));
        let [alone, together] = turns[TURNS / 2];
        let name = precision.unwrap_or(Dtype::F32);
        println!(
            "{name}: one prompt {alone:.0} tokens/s, sixteen {together:.0} tokens/s, {:.2} times as many",
            together / alone
        );
    }
    Ok(())
}

fn finetune_distilbert() -> Result<Workload> {
    const LENGTHS: [usize; 6] = [37, 64, 45, 91, 52, 78];
    let model = Encoder::load("distilbert/distilbert-base-uncased-finetuned-sst-2-english")?;
    let generator = Generator::new(0);
    model.train();
    let batch = |length: usize| {
        let present = [10, 9, 8, 7].into_iter().flat_map(|tenths| (0..length).map(move |at| at < length * tenths / 10));
        let present = Tensor::from_vec([4, length], present.collect())?;
        Ok([generator.integers(&[4, length], 1000, 20000)?.mul(&present.cast(Dtype::I64)?)?, present])
    };
    let batches = LENGTHS.into_iter().map(batch).collect::<Result<Vec<_>>>()?;
    let labels = generator.integers(&[4], 0, 2)?;
    let optimizer = AdamW::options(1e-4).decay(0.01).build(&model)?;
    let step = compile(move |x| {
        Ok(vec![optimizer.step(model.forward(x[0], x[1], None)?.cross_entropy(x[2], Reduce::Mean)?)?])
    });
    let pass =
        move || batches.iter().try_for_each(|[tokens, present]| step.call(&[tokens, present, &labels]).map(drop));
    Ok(Workload::Step("gannet", Box::new(pass)))
}

fn whisper_tiny() -> Result<Workload> {
    let model = Transcriber::load("openai/whisper-tiny")?.whisper;
    let features = Generator::new(0).normal(&[1, 80, 3000], 0.0, 1.0, Dtype::F32)?;
    let cache = model.cache(1)?;
    let (encoder, encoder_cache) = (model.clone(), cache.clone());
    let encode = compile(move |x| no_grad(|| encoder.encode_cached(x[0], &encoder_cache)).map(|()| Vec::new()));
    let decode = compile(move |x| Ok(vec![no_grad(|| model.forward_cached(x[0], &cache))?.argmax(1, true)?]));
    let step = move || {
        encode.call(&[&features])?;
        // The start of a transcript, English, the task of transcribing, and no timestamps.
        let prompt = Tensor::from_vec([1, 4], vec![50258i64, 50259, 50359, 50363])?;
        (0..32).try_fold(prompt, |tokens, _| Ok(decode.call(&[&tokens])?.remove(0))).map(drop)
    };
    Ok(Workload::Step("gannet", Box::new(step)))
}
