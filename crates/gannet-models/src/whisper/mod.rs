//! Whisper (Radford and others, 2022).

mod features;
mod load;
mod session;
mod timestamps;
mod transcriber;

use gannet_core::ir::dense_value;
use gannet_core::{Dtype, Generator, Result, Tensor, ensure};

pub use self::transcriber::{Segment, Transcriber, Transcript, TranscriptionOptions};
use crate::Source;
use crate::block::{Attention, Block, Residual, dropped, positions, rows};
use crate::nn::{Conv1d, Dropout, Embedding, KvCache, LayerNorm, Module};

/// The network of a Whisper model: an encoder of sound and a decoder of text. It is loaded in evaluation mode.
#[derive(Debug, Clone, Module)]
pub struct Whisper {
    encoder: AudioEncoder,
    decoder: TextDecoder,
    dropout: Option<Dropout>,
    generator: Generator,
}

#[derive(Debug, Clone, Module)]
struct AudioEncoder {
    convolutions: [Conv1d; 2],
    /// Sines and cosines, which are not trained.
    #[module(buffer)]
    positions: Embedding,
    blocks: Vec<Block>,
    norm: LayerNorm,
}

#[derive(Debug, Clone, Module)]
struct TextDecoder {
    tokens: Embedding,
    positions: Embedding,
    blocks: Vec<CrossBlock>,
    norm: LayerNorm,
    head: Embedding,
}

/// A block that attends to the sound between its two halves.
#[derive(Debug, Clone, Module)]
struct CrossBlock {
    #[module(rename = "")]
    own: Block,
    cross: Residual<Attention>,
}

/// The keys and values of the encoded sound and of the text so far, for each block of a [`Whisper`]'s decoder.
#[derive(Debug, Clone, Module)]
pub struct WhisperCache {
    sound: Vec<KvCache>,
    text: Vec<KvCache>,
}

impl WhisperCache {
    /// Forgets the text, and keeps the sound.
    fn clear_text(&self) -> Result<()> {
        self.text.iter().try_for_each(KvCache::clear)
    }
}

impl Whisper {
    /// Loads a model.
    pub fn load(source: impl Into<Source>) -> Result<Self> {
        source.into().read("Whisper::load", load::read)
    }

    /// The logits of the token after each of `tokens`, `[batch, length]`, for the `features` of 30 s of sound.
    pub fn forward(&self, features: &Tensor, tokens: &Tensor) -> Result<Tensor> {
        let encoded = self.encode(features)?;
        let mut x = self.embed(tokens, None)?;
        for CrossBlock { own, cross } in &self.decoder.blocks {
            x = own.attention.forward(&x, |attention, x| attention.forward(x))?;
            x = own.feed_forward(&cross.forward(&x, |attention, x| attention.forward_cross(x, &encoded, None))?)?;
        }
        self.decoder.head.logits(&self.decoder.norm.forward(&x)?)
    }

    /// The encoder's `[batch, 1500, width]` for log-mel `features`, `[batch, bands, 3000]`, as
    /// [`Transcriber::features`] gives them.
    pub fn encode(&self, features: &Tensor) -> Result<Tensor> {
        let AudioEncoder { convolutions, positions, blocks, norm } = &self.encoder;
        let shape = features.shape_dims();
        let frames = self.frames();
        let fits = shape.len() == 3 && shape[2].known().is_none_or(|given| given == frames);
        ensure!(fits, Shape, "Whisper", "the features are {shape:?}, not [batch, bands, {frames}]");
        let x = convolutions.iter().try_fold(features.clone(), |x, layer| layer.forward(&x)?.gelu_erf())?;
        let x = x.swap_axes(1, 2)?.add(&dense_value(&positions.weight)?.detach().cast(x.dtype())?)?;
        norm.forward(&blocks.iter().try_fold(dropped(&self.dropout, x)?, |x, block| block.forward(&x, None))?)
    }

    /// An empty cache for `batch` recordings.
    pub fn cache(&self, batch: usize) -> Result<WhisperCache> {
        let dtype = self.dtype();
        let blocks = || self.decoder.blocks.iter();
        Ok(WhisperCache {
            sound: blocks()
                .map(|block| block.cross.layer.cache_with_dtype(batch, rows(&self.encoder.positions), dtype))
                .collect::<Result<_>>()?,
            text: blocks()
                .map(|block| block.own.attention.layer.cache_with_dtype(batch, self.context(), dtype))
                .collect::<Result<_>>()?,
        })
    }

    /// Runs the encoder on `features`, and makes `cache` hold its result and no text, for [`Self::forward_cached`].
    pub fn encode_cached(&self, features: &Tensor, cache: &WhisperCache) -> Result<()> {
        self.expect_own(cache)?;
        let encoded = self.encode(features)?;
        let mut blocks = self.decoder.blocks.iter().zip(&cache.sound);
        blocks.try_for_each(|(block, cache)| block.cross.layer.cache_context(&encoded, cache))?;
        cache.clear_text()
    }

    /// The logits, `[batch, vocabulary]`, after `tokens` that follow those in `cache`, to which they are added.
    pub fn forward_cached(&self, tokens: &Tensor, cache: &WhisperCache) -> Result<Tensor> {
        self.expect_own(cache)?;
        let mut x = self.embed(tokens, Some(&cache.text[0].lengths()?))?;
        for (index, CrossBlock { own, cross }) in self.decoder.blocks.iter().enumerate() {
            x = own.attention.forward(&x, |attention, x| attention.forward_cached(x, &cache.text[index]))?;
            x = cross.forward(&x, |attention, x| attention.forward_cross_cached(x, &cache.sound[index]))?;
            x = own.feed_forward(&x)?;
        }
        self.decoder.head.logits(&self.decoder.norm.forward(&x.select(1, -1)?)?)
    }

    fn embed(&self, tokens: &Tensor, starts: Option<&Tensor>) -> Result<Tensor> {
        ensure!(tokens.rank() == 2, Shape, "Whisper", "the tokens are {:?}, not [batch, length]", tokens.shape_dims());
        let places = self.decoder.positions.forward(&positions(tokens, starts)?)?.cast(self.dtype())?;
        dropped(&self.dropout, self.decoder.tokens.forward(tokens)?.cast(self.dtype())?.add(&places)?)
    }

    fn expect_own(&self, cache: &WhisperCache) -> Result<()> {
        ensure!(cache.sound.len() == self.decoder.blocks.len(), Shape, "Whisper", "the cache is another model's");
        Ok(())
    }

    fn dtype(&self) -> Dtype {
        self.decoder.norm.weight.get().dtype()
    }

    /// The frames of features that it takes at once.
    fn frames(&self) -> usize {
        2 * rows(&self.encoder.positions)
    }

    /// The most tokens that it writes for them.
    fn context(&self) -> usize {
        rows(&self.decoder.positions)
    }
}
