//! Fine-tunes MiniLM, imported from ONNX, to tell three topics apart, and exports it with its new head.
//!
//! `hf download Xenova/all-MiniLM-L6-v2 onnx/model.onnx tokenizer.json --local-dir minilm`, and then
//! `cargo run --release -p gannet-cli --example fine_tune_onnx minilm topics.onnx`
//!
//! Beside the model it leaves some inputs and their outputs, which `tools/parity/export.py` gives to ONNX Runtime.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use gannet::io::{Archive, save_safetensors};
use gannet::models::Tokenizer;
use gannet::nn::{Linear, Module};
use gannet::onnx::{Export, Model, Trainable};
use gannet::optim::Group;
use gannet::{AdamW, Dtype, Generator, Reduce, Tensor, compile, no_grad};

/// Sentences on birds, computers and cooking, in turn.
const TRAINING: [&str; 9] = [
    "A gannet plunges into the ocean.",
    "My laptop will not start.",
    "Bake the loaf for forty minutes.",
    "Swallows nest under the roof.",
    "The server ran out of memory.",
    "Fry the onions in butter.",
    "An owl hunts at night.",
    "This compiler is slow.",
    "The soup needs more salt.",
];
const UNSEEN: [&str; 3] = [
    "The heron stood in the shallows and spread its grey wings over the reeds.",
    "Reinstall the graphics driver.",
    "Whisk the eggs with sugar.",
];

#[derive(Module)]
struct Classifier {
    encoder: Trainable,
    head: Linear,
}

impl Classifier {
    /// The logits of the topics, from the mean of the vectors of the tokens that are not padding.
    fn forward(&self, ids: &Tensor, mask: &Tensor) -> gannet::Result<Tensor> {
        let inputs = [("input_ids", ids), ("attention_mask", mask), ("token_type_ids", &ids.zeros_like()?)];
        let (vectors, weights) =
            (&self.encoder.run(&inputs)?["last_hidden_state"], mask.cast(Dtype::F32)?.unsqueeze(2)?);
        self.head.forward(&vectors.mul(&weights)?.sum(Some(&[1]), false)?.div(&weights.sum(Some(&[1]), false)?)?)
    }
}

fn main() -> Result<()> {
    let path = |place| std::env::args_os().nth(place).map(PathBuf::from).context("usage: fine_tune_onnx FOLDER OUT");
    let (folder, out) = (path(1)?, path(2)?);
    let tokenizer = Tokenizer::load(&folder)?;
    let encode = |sentences: &[&str]| {
        let encoded = tokenizer.encode_batch(sentences, 512)?;
        anyhow::Ok((encoded.tokens, encoded.attention_mask.cast(Dtype::I64)?))
    };

    let encoder = Trainable::load(folder.join("onnx/model.onnx"))?;
    let model = Classifier { encoder, head: Linear::new(384, 3, &Generator::new(0))? };
    let optimizer = AdamW::options(1e-2).group(Group::named("encoder").rate_scale(2e-3)).build(&model)?;
    let (ids, mask) = encode(&TRAINING)?;
    let topics = Tensor::from_vec([TRAINING.len()], (0..TRAINING.len() as i64).map(|row| row % 3).collect())?;
    let step = compile(|x| Ok(vec![optimizer.step(model.forward(x[0], x[1])?.cross_entropy(x[2], Reduce::Mean)?)?]));
    for index in 0..8 {
        println!("step {index}: loss {:.3}", step.call(&[&ids, &mask, &topics])?[0].item_f32()?);
    }

    let export = Export::function(|x| Ok(vec![model.forward(x[0], x[1])?]), &[&ids, &mask])
        .input_names(&["input_ids", "attention_mask"])
        .output_names(&["logits"])
        .weight_names(&model);
    let open = |export, input| Export::name_dimension(export, input, 0, "batch").name_dimension(input, 1, "length");
    [0, 1].into_iter().fold(export, open).save(&out)?;

    let (ids, mask) = encode(&UNSEEN)?;
    let (logits, again) = (no_grad(|| model.forward(&ids, &mask))?, Model::load(&out)?.call(&[&ids, &mask])?.remove(0));
    let difference = logits.sub(&again)?.abs()?.flatten()?.amax(0, false)?.item_f32()?;
    println!("{} gives the model's logits to within {difference:.1e}", out.display());
    ensure!(difference < 1e-4, "that is not the same model");
    ensure!(again.argmax(1, false)?.to_vec_i64()? == [0, 1, 2], "it has not learned the topics");
    let mut sample = Archive::default();
    sample.tensors.extend([("input_ids".into(), ids), ("attention_mask".into(), mask), ("logits".into(), logits)]);
    Ok(save_safetensors(out.with_extension("0.safetensors"), &sample)?)
}
