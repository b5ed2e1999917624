//! Teaches distilgpt2 a sentence through low-rank adapters (LoRA; Hu and others, 2021), leaving its weights frozen.
//!
//! `cargo run --release -p gannet-cli --example lora`

use std::sync::Arc;

use anyhow::{Error, Result, ensure};
use gannet::nn::{Init, Linear, Module, Sequential};
use gannet::{AdamW, Generator, Reduce, Tensor, compile};
use gannet_cli::{Decoder, Gpt2, LanguageModel, Sampler, hub};

const PROMPT: &str = "The gannet is";
const ENDING: &str = " a tensor library that folds its wings and dives at gradients.";
const RANK: usize = 8;

fn main() -> Result<()> {
    let folder = hub::fetch("distilbert/distilgpt2", &[hub::TOKENIZER])?;
    let (mut model, tokenizer, generator) = (Gpt2::load(&folder)?, hub::tokenizer(&folder)?, Generator::new(0));
    let encode = |text: &str| {
        let encoded = tokenizer.encode(text, false).map_err(Error::from_boxed)?;
        anyhow::Ok(encoded.get_ids().iter().map(|&id| i64::from(id)).collect::<Vec<_>>())
    };
    let (prompt, ending) = (encode(PROMPT)?, encode(ENDING)?);

    for projection in model.h.iter_mut().map(|block| &mut block.attn.c_attn) {
        let shape = projection.weight.get().shape().to_vec();
        // Starting at zero, the adapter changes nothing until it is trained.
        let up = Linear::from_parts(Init::Constant(0.0).var(&[RANK, shape[1]], &generator)?, None);
        let down = Linear::new(shape[0], RANK, &generator)?.without_bias();
        projection.adapter = Some(Box::new(Sequential::new().then(down).then(up)));
    }
    let model = Arc::new(model);
    let adapters: Vec<_> = model.h.iter().map(|block| &block.attn.c_attn.adapter).collect();
    println!("training {} of {} parameters", adapters.parameter_count(), model.parameter_count());

    let decoder = Decoder::new(model.clone(), prompt.len() + ending.len())?;
    let complete = || {
        let (mut text, mut seen) = (prompt.clone(), 0);
        decoder.clear()?;
        for _ in &ending {
            let token = Sampler::greedy().pick(&decoder.feed(&text[seen..])?)?;
            seen = text.len();
            text.push(token);
        }
        tokenizer.decode(&text.iter().map(|&id| id as u32).collect::<Vec<_>>(), false).map_err(Error::from_boxed)
    };
    println!("before: {:?}", complete()?);

    let text = Tensor::from_vec([1, prompt.len() + ending.len()], [&prompt[..], &ending].concat())?;
    let optimizer = AdamW::new(&adapters, 5e-3)?;
    let step = compile(|text| {
        let hidden = model.hidden(text[0], &[])?.squeeze(0)?.narrow(0, prompt.len() - 1, ending.len())?;
        let targets = text[0].squeeze(0)?.narrow(0, prompt.len(), ending.len())?;
        Ok(vec![optimizer.step(model.logits(&hidden)?.cross_entropy(&targets, Reduce::Mean)?)?])
    });
    for index in 0..=20 {
        let loss = step.call(&[&text])?[0].item_f32()?;
        if index % 5 == 0 {
            println!("step {index}: loss {loss:.3}");
        }
    }

    let after = complete()?;
    println!("after: {after:?}");
    ensure!(after == [PROMPT, ENDING].concat(), "that is not the sentence");
    Ok(())
}
