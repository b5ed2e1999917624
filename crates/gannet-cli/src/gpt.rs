//! The character-level GPT.

use anyhow::{Context, Result, ensure};
use gannet::io::Checkpoint;
use gannet::nn::{Embedding, Init, LayerNorm, Module, MultiHeadAttention, Sampler, TransformerBlock};
use gannet::{Generator, Tensor};

use crate::alphabet::Alphabet;
use crate::memory::with_room;
use crate::settings::{Settings, note};

#[derive(Module)]
pub struct Gpt {
    /// Also the output layer.
    tokens: Embedding,
    positions: Embedding,
    blocks: Vec<TransformerBlock>,
    norm: LayerNorm,
}

impl Gpt {
    /// A model with normal matrices, biases of 0 and gains of 1.
    pub fn new(settings: &Settings, vocabulary: usize, generator: &Generator) -> Result<Self> {
        let Settings { layers, heads, width, context, .. } = *settings;
        ensure!(width.is_multiple_of(heads), "--heads {heads} does not divide --width {width}");
        let block =
            |_| TransformerBlock::new(MultiHeadAttention::new(width, heads, generator)?.causal(true), generator);
        let model = Self {
            tokens: Embedding::new(vocabulary, width, generator)?,
            positions: Embedding::new(context, width, generator)?,
            blocks: (0..layers).map(block).collect::<gannet::Result<_>>()?,
            norm: LayerNorm::new(width)?,
        };
        for (name, var) in model.named_parameters() {
            match var.get().rank() {
                2 => Init::Normal(0.02).fill(&var, generator)?,
                _ if name.ends_with(".bias") => Init::Constant(0.0).fill(&var, generator)?,
                _ => {}
            }
        }
        Ok(model)
    }

    /// How many numbers are in the matrices of a model of this size.
    pub fn size(settings: &Settings, vocabulary: usize) -> f64 {
        let width = settings.width as f64;
        width * (12.0 * width * settings.layers as f64 + (vocabulary + settings.context) as f64)
    }

    /// The logits of the token after each of `[batch, length]` tokens.
    pub fn forward(&self, tokens: &Tensor) -> gannet::Result<Tensor> {
        let positions = self.positions.weight.get().narrow(0, 0, tokens.shape()[1])?;
        let mut x = self.tokens.forward(tokens)?.add(&positions)?;
        for block in &self.blocks {
            x = block.forward(&x)?;
        }
        self.tokens.logits(&self.norm.forward(&x)?)
    }
}

/// A model with what it takes to use it on text.
pub struct CharacterModel {
    pub gpt: Gpt,
    pub alphabet: Alphabet,
    pub settings: Settings,
}

impl CharacterModel {
    /// The model in a checkpoint of `gannet train`.
    pub fn load(checkpoint: &Checkpoint) -> Result<Self> {
        let archive = checkpoint.archive();
        let settings = Settings::from_notes(&archive.metadata)?;
        let alphabet = Alphabet::of(note(&archive.metadata, "alphabet")?)?;
        let held: f64 = archive.tensors.values().map(|tensor| tensor.numel() as f64).sum();
        ensure!(
            Gpt::size(&settings, alphabet.len()) <= held,
            "it is corrupt: it describes a larger model than it holds"
        );
        let gpt = Gpt::new(&settings, alphabet.len(), &Generator::new(0))?;
        checkpoint.restore_part("model", &gpt)?;
        Ok(Self { gpt, alphabet, settings })
    }

    /// Where its weights are.
    pub fn device(&self) -> gannet::Device {
        self.gpt.parameters()[0].get().device()
    }

    /// The characters that follow `prompt`, without end. A `temperature` of 0 takes the likeliest each time.
    pub fn sample(&self, prompt: &str, sampler: Sampler) -> Result<impl Iterator<Item = Result<char>>> {
        let mut window = self.alphabet.encode(prompt)?;
        if window.is_empty() {
            window = self.alphabet.encode("\n").unwrap_or(vec![0]);
        }
        Ok(std::iter::repeat_with(move || {
            window.drain(..window.len().saturating_sub(self.settings.context));
            let tokens = token_tensor(&window, window.len())?.to(self.device())?;
            let logits = gannet::no_grad(|| self.gpt.forward(&tokens)?.select(1, -1)?.squeeze(0))?;
            let token = sampler.pick(&logits).context("the model's weights are broken")? as u16;
            window.push(token);
            Ok(self.alphabet.character(token))
        }))
    }
}

/// `tokens` as rows of `length`.
pub fn token_tensor(tokens: &[u16], length: usize) -> Result<Tensor> {
    let mut wide = with_room(tokens.len())?;
    wide.extend(tokens.iter().map(|&token| i64::from(token)));
    Ok(Tensor::from_vec([tokens.len() / length, length], wide)?)
}
