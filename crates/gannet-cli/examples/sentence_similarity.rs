//! Finds each sentence's paraphrase by the cosine of MiniLM's embeddings.
//!
//! `cargo run --release -p gannet-cli --example sentence_similarity`

use anyhow::{Result, ensure};
use gannet::models::Embedder;
use gannet::{Dtype, Tensor};

const PAIRS: [[&str; 2]; 3] = [
    ["The bird dived into the sea for a fish.", "A gannet plunges into the ocean to catch its dinner."],
    ["My laptop will not start.", "I can't get this computer to boot."],
    ["Bake the loaf for forty minutes.", "Leave the bread in the oven for a bit under an hour."],
];

fn main() -> Result<()> {
    let sentences = PAIRS.as_flattened();
    let vectors = Embedder::load("sentence-transformers/all-MiniLM-L6-v2")?.embed(sentences)?;

    let cosines = vectors.matmul(&vectors.t()?)?.mask_fill(&Tensor::eye(sentences.len(), Dtype::Bool)?, -1.0)?;
    for (index, nearest) in cosines.argmax(1, false)?.to_vec_i64()?.into_iter().enumerate() {
        let cosine: f32 = cosines.get(&[index as isize, nearest as isize])?;
        println!("{cosine:.2}  {}  ->  {}", sentences[index], sentences[nearest as usize]);
        ensure!(nearest as usize == index ^ 1, "that is not its paraphrase");
    }
    Ok(())
}
