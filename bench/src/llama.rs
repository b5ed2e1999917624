//! A training step of four Llama layers: the model of `peers/models_peer.py`.

use gannet::nn::{Embedding, Init, Linear, Module, MultiHeadAttention, RmsNorm, mixed_precision};
use gannet::{Dtype, Generator, Reduce, Result, RopeOptions, Tensor};

use crate::training::training;
use crate::{Entry, Workload};

pub const WORKLOADS: &[Entry] = &[
    ("train_llama", || llama(2, None)),
    ("train_llama_bf16", || llama(2, Some(Dtype::BF16))),
    ("train_llama_batch_8", || llama(8, None)),
];

const VOCABULARY: usize = 8192;
const WIDTH: usize = 512;
const HIDDEN: usize = 1408;
const HEADS: usize = 8;
const KEY_HEADS: usize = 2;
const LAYERS: usize = 4;
const LENGTH: usize = 512;

#[derive(Module)]
struct Block {
    norm1: RmsNorm,
    attention: MultiHeadAttention,
    norm2: RmsNorm,
    gate: Linear,
    up: Linear,
    down: Linear,
}

impl Block {
    fn new(generator: &Generator) -> Result<Self> {
        let linear = |inputs, outputs| Linear::new(inputs, outputs, generator).map(Linear::without_bias);
        let qkv = linear(WIDTH, WIDTH / HEADS * (HEADS + 2 * KEY_HEADS))?;
        let attention = MultiHeadAttention::from_parts(qkv, linear(WIDTH, WIDTH)?, HEADS, KEY_HEADS)?;
        Ok(Self {
            norm1: RmsNorm::new(WIDTH)?,
            attention: attention.causal(true).rotary(RopeOptions::default()),
            norm2: RmsNorm::new(WIDTH)?,
            gate: linear(WIDTH, HIDDEN)?,
            up: linear(WIDTH, HIDDEN)?,
            down: linear(HIDDEN, WIDTH)?,
        })
    }

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let x = x.add(&self.attention.forward(&self.norm1.forward(x)?)?)?;
        let normed = self.norm2.forward(&x)?;
        let gated = self.gate.forward(&normed)?.silu()?.mul(&self.up.forward(&normed)?)?;
        x.add(&self.down.forward(&gated)?)
    }
}

#[derive(Module)]
struct Llama {
    tokens: Embedding,
    blocks: Vec<Block>,
    norm: RmsNorm,
}

impl Llama {
    fn loss(&self, tokens: &Tensor, targets: &Tensor) -> Result<Tensor> {
        let mut hidden = self.tokens.forward(tokens)?;
        for block in &self.blocks {
            hidden = block.forward(&hidden)?;
        }
        let logits = self.tokens.logits(&self.norm.forward(&hidden)?)?;
        logits.reshape(&[-1, VOCABULARY as isize])?.cross_entropy(&targets.flatten()?, Reduce::Mean)
    }
}

fn llama(batch: usize, products: Option<Dtype>) -> Result<Workload> {
    let generator = &Generator::new(0);
    let model = Llama {
        tokens: Embedding::from_parts(Init::Normal(0.02).var(&[VOCABULARY, WIDTH], generator)?),
        blocks: (0..LAYERS).map(|_| Block::new(generator)).collect::<Result<_>>()?,
        norm: RmsNorm::new(WIDTH)?,
    };
    let tokens = || generator.integers(&[batch, LENGTH], 0, VOCABULARY as i64);
    training(model, vec![tokens()?, tokens()?], move |model, x| match products {
        Some(dtype) => mixed_precision(dtype, || model.loss(x[0], x[1])),
        None => model.loss(x[0], x[1]),
    })
}
