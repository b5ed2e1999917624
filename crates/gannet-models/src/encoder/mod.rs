//! BERT (Devlin and others, 2018), RoBERTa and DistilBERT.

mod embedder;
mod heads;
mod load;
mod pooling;

use gannet_core::{Device, Dtype, Generator, Result, Tensor, ensure};

pub use self::embedder::Embedder;
pub use self::heads::Head;
use self::heads::Output;
use crate::Source;
use crate::block::{Block, dropped, positions, rows};
use crate::nn::{Dropout, Embedding, LayerNorm, Module};

/// A text encoder of the BERT family, with one of its usual heads. It is loaded in evaluation mode.
#[derive(Debug, Clone, Module)]
pub struct Encoder {
    tokens: Embedding,
    positions: Embedding,
    /// RoBERTa's positions count on from the number of its padding token.
    padding: Option<usize>,
    types: Option<Embedding>,
    norm: LayerNorm,
    dropout: Option<Dropout>,
    blocks: Vec<Block>,
    head: Option<Output>,
    labels: Vec<String>,
    generator: Generator,
}

impl Encoder {
    /// Loads a model with the head that its configuration names.
    pub fn load(source: impl Into<Source>) -> Result<Self> {
        source.into().read("Encoder::load", |files| load::read(files, None))
    }

    /// Loads a model with `head`. A classifier that has `labels` is a new one, to be trained; with none, and for the other
    /// heads, it is the file's.
    pub fn load_with_head(source: impl Into<Source>, head: Head, labels: &[&str]) -> Result<Self> {
        let op = "Encoder::load_with_head";
        let classifies = matches!(head, Head::Sequence | Head::Token | Head::Answer);
        ensure!(classifies || labels.is_empty(), Domain, op, "the head {head:?} has no labels");
        ensure!(head != Head::Answer || [0, 2].contains(&labels.len()), Domain, op, "an answer has a start and an end");
        source.into().read(op, |files| load::read(files, Some((head, labels))))
    }

    /// The names of a classifier's outputs.
    pub fn labels(&self) -> &[String] {
        &self.labels
    }

    /// The most tokens in a row.
    pub fn context(&self) -> usize {
        rows(&self.positions).saturating_sub(self.padding.map_or(0, |padding| padding + 1))
    }

    /// What its [`Head`] gives. The arguments are those of an [`Encoded`](crate::Encoded); without `types`, all are 0.
    pub fn forward(&self, tokens: &Tensor, attention_mask: &Tensor, types: Option<&Tensor>) -> Result<Tensor> {
        let hidden = match (&self.head, self.blocks.split_last()) {
            // That head reads only the first token of the last block.
            (Some(Output::Sequence { .. }), Some((last, earlier))) => {
                last.forward_first(&self.run_blocks(earlier, tokens, attention_mask, types)?, attention_mask)?
            }
            _ => self.hidden(tokens, attention_mask, types)?,
        };
        match &self.head {
            Some(head) => head.forward(&hidden),
            None => Ok(hidden),
        }
    }

    /// The last layer's `[batch, length, width]`.
    pub fn hidden(&self, tokens: &Tensor, attention_mask: &Tensor, types: Option<&Tensor>) -> Result<Tensor> {
        self.run_blocks(&self.blocks, tokens, attention_mask, types)
    }

    fn run_blocks(
        &self,
        blocks: &[Block],
        tokens: &Tensor,
        attention_mask: &Tensor,
        types: Option<&Tensor>,
    ) -> Result<Tensor> {
        let shape = attention_mask.shape_dims();
        let dtype = attention_mask.dtype();
        let fits = shape.len() == 2 && dtype == Dtype::Bool;
        ensure!(fits, Shape, "Encoder", "the attention mask is {shape:?} {dtype}, not [batch, length] bool");
        let x = self.embed(tokens, types)?;
        blocks.iter().try_fold(x, |x, block| block.forward(&x, Some(attention_mask)))
    }

    fn embed(&self, tokens: &Tensor, types: Option<&Tensor>) -> Result<Tensor> {
        let op = "Encoder";
        let shape = tokens.shape_dims();
        let context = self.context();
        ensure!(shape.len() == 2, Shape, op, "the tokens are {shape:?}, not [batch, length]");
        let fits = shape[1].known().is_none_or(|length| length <= context);
        ensure!(fits, Shape, op, "the tokens are {shape:?}, and this model sees at most {context}");
        let places = match self.padding {
            Some(padding) => {
                let counts = tokens.ne_scalar(padding as f64)?.cast(Dtype::I64)?;
                counts.cumsum(1)?.mul(&counts)?.add_scalar(padding as f64)?
            }
            None => positions(tokens, None)?,
        };
        let look_up =
            |table: &Embedding, indices: &Tensor| table.forward(indices)?.cast(self.norm.weight.get().dtype());
        let mut x = look_up(&self.tokens, tokens)?;
        if let Some(table) = &self.types {
            let types = match types {
                Some(types) => types.clone(),
                None => tokens.zeros_like()?,
            };
            x = x.add(&look_up(table, &types)?)?;
        }
        let x = x.add(&look_up(&self.positions, &places)?)?;
        dropped(&self.dropout, self.norm.forward(&x)?)
    }

    fn device(&self) -> Device {
        self.tokens.weight.get().device()
    }

    fn width(&self) -> usize {
        self.norm.weight.get().numel()
    }
}
