//! Teaches distilgpt2 a sentence through low-rank adapters (LoRA; Hu and others, 2021), leaving its weights frozen.
//!
//! `cargo run --release -p gannet-cli --example lora`

use anyhow::{Result, ensure};
use gannet::models::{GenerationOptions, LanguageModel};
use gannet::{AdamW, Reduce, Tensor, compile};

const PROMPT: &str = "The gannet is";
const ENDING: &str = " a tensor library that folds its wings and dives at gradients.";

fn main() -> Result<()> {
    let mut model = LanguageModel::load("distilbert/distilgpt2")?;
    model.decoder.add_adapters(8, 16.0)?;
    let (prompt, ending) = (model.tokenizer.encode(PROMPT)?, model.tokenizer.encode(ENDING)?);
    let complete = || {
        model.generate(PROMPT, &GenerationOptions::greedy().max_tokens(ending.len())).map(|completion| completion.text)
    };
    println!("before: {:?}", complete()?);

    let text = Tensor::from_vec(
        [prompt.len() + ending.len()],
        prompt.iter().chain(&ending).map(|&token| i64::from(token)).collect(),
    )?;
    // The optimiser trains what is not frozen, which is the adapters.
    let optimizer = AdamW::new(&model, 2e-3)?;
    let step = compile(|text| {
        let hidden =
            model.decoder.hidden(&text[0].unsqueeze(0)?)?.squeeze(0)?.narrow(0, prompt.len() - 1, ending.len())?;
        let targets = text[0].narrow(0, prompt.len(), ending.len())?;
        Ok(vec![optimizer.step(model.decoder.loss(&hidden, &targets, Reduce::Mean)?)?])
    });
    for index in 0..=20 {
        let loss = step.call(&[&text])?[0].item_f32()?;
        if index % 5 == 0 {
            println!("step {index}: loss {loss:.3}");
        }
    }

    let after = complete()?;
    println!("after: {after:?}");
    ensure!(after == ENDING, "that is not the sentence");
    Ok(())
}
