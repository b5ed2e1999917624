//! `gannet generate` with a pretrained model.

use std::path::Path;

use anyhow::{Error, Result, ensure};
use gannet_cli::{Decoder, Generation, Sampling, Sizes, TextStream, hub, load_language_model};

use crate::generate::DEFAULT_TOKENS;
use crate::output::{complain, print, printable};

/// Prints `prompt` and then up to `count` tokens as they come. The model's own settings fill in what is not given.
pub fn run(model: &Path, prompt: &str, count: Option<usize>, sampling: Sampling) -> Result<()> {
    let folder = hub::fetch(model, &[hub::TOKENIZER])?;
    let generation = Generation::load(&folder)?;
    let sampler = generation.sampler(sampling)?;
    let model = load_language_model(&folder)?;
    let tokenizer = hub::tokenizer(&folder)?;
    let mut stream = TextStream::new(&tokenizer, &folder)?;

    let encoded = tokenizer.encode_fast(prompt, true).map_err(Error::from_boxed)?;
    let mut text: Vec<i64> = encoded.get_ids().iter().map(|&id| id.into()).collect();
    if text.is_empty() {
        // A model without a start token was trained on texts that follow the end of another.
        text.extend(generation.start.or(generation.ends.first().copied()));
    }
    let given = text.len();
    let Sizes { context, context_setting, .. } = model.sizes();
    let limit = format!("this model sees at most {context}, by its {context_setting}");
    ensure!(given > 0, "this model needs a --prompt");
    ensure!(given <= context, "--prompt is {given} tokens, and {limit}");
    let count = match count {
        Some(count) => count,
        None => generation.most_tokens(given)?.unwrap_or(DEFAULT_TOKENS),
    };
    let room = context - given + 1;
    let decoder = Decoder::new(model, given + count.min(room).saturating_sub(1))?;

    print(&printable(stream.start(prompt, encoded.get_ids())?))?;
    let mut fed = 0;
    let mut has_ended = false;
    while !has_ended && text.len() < given + count.min(room) {
        let logits = decoder.feed(&text[fed..])?;
        let token = sampler.pick(&generation.adjust(&logits, &text, given)?)?;
        fed = text.len();
        text.push(token);
        print(&printable(&stream.push(token as u32)?))?;
        has_ended = generation.ends.contains(&token);
    }
    print(&(printable(&stream.held_back()?) + "\n"))?;
    if !has_ended && count > room {
        let note = format!("stopped after {room} tokens, since {limit}");
        // A window would slide on in transformers, so this text is not the model's whole answer.
        ensure!(context_setting != "sliding_window", note);
        complain(&note);
    }
    Ok(())
}
