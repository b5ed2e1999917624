//! What follows an encoder's last layer.

use gannet_core::{Result, Tensor, Var};
use serde_json::Value;

use super::load::{Family, Loader};
use crate::block::{Activation, dropped};
use crate::config::Config;
use crate::nn::{Dropout, Embedding, Init, LayerNorm, Linear, Module};

/// What an [`Encoder`](super::Encoder) gives.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Head {
    /// The last layer's `[batch, length, width]`.
    None,
    /// Logits for each text or pair, `[batch, labels]`: sequence classification, and reranking.
    Sequence,
    /// Logits for each token, `[batch, length, labels]`, as for named entities.
    Token,
    /// Logits that an answer starts and that it ends at each token, `[batch, length, 2]`.
    Answer,
    /// Logits of the word at each position, `[batch, length, vocabulary]`: a masked language model.
    MaskedWord,
}

impl Head {
    pub(super) fn named_in(config: &Config) -> Result<Self> {
        let names = config.list("architectures", "texts", Value::as_str)?.unwrap_or_default();
        let Some(name) = names.first() else { return Ok(Self::None) };
        match name.split_once("For").map(|(_, task)| task) {
            None if !name.contains("Head") => Ok(Self::None),
            Some("SequenceClassification") => Ok(Self::Sequence),
            Some("TokenClassification") => Ok(Self::Token),
            Some("QuestionAnswering") => Ok(Self::Answer),
            Some("MaskedLM" | "PreTraining") => Ok(Self::MaskedWord),
            _ => Err(config.refusal(&format!("architectures names {name:?}, whose head gannet does not have"))),
        }
    }
}

#[derive(Debug, Clone, Module)]
pub(super) enum Output {
    /// On the first token.
    Sequence {
        first_dropout: Option<Dropout>,
        dense: Linear,
        #[module(skip)]
        activation: Activation,
        dropout: Option<Dropout>,
        out: Linear,
    },
    EachToken {
        dropout: Option<Dropout>,
        out: Linear,
    },
    MaskedWord {
        dense: Linear,
        #[module(skip)]
        activation: Activation,
        norm: LayerNorm,
        words: Embedding,
        bias: Var,
    },
}

impl Output {
    pub fn forward(&self, hidden: &Tensor) -> Result<Tensor> {
        match self {
            Self::Sequence { first_dropout, dense, activation, dropout, out } => {
                let pooled = activation(&dense.forward(&dropped(first_dropout, hidden.select(1, 0)?)?)?)?;
                out.forward(&dropped(dropout, pooled)?)
            }
            Self::EachToken { dropout, out } => out.forward(&dropped(dropout, hidden.clone())?),
            Self::MaskedWord { dense, activation, norm, words, bias } => {
                words.logits(&norm.forward(&activation(&dense.forward(hidden)?)?)?)?.add(&bias.get())
            }
        }
    }
}

/// Where a family's file has the output table of a masked language model, if that is not tied.
pub(super) fn word_table(family: Family) -> &'static str {
    match family {
        Family::Bert => "cls.predictions.decoder",
        Family::Roberta => "lm_head.decoder",
        Family::Distilbert => "vocab_projector",
    }
}

impl Loader<'_> {
    /// The bias of a masked language model's words, which leaves the file before its table does.
    pub fn word_bias(&self) -> Result<Var> {
        let own = format!("{}.bias", word_table(self.family));
        let name = match self.family {
            Family::Bert if self.weights.peek(&own).is_none() => "cls.predictions.bias",
            Family::Roberta if self.weights.peek(&own).is_none() => "lm_head.bias",
            _ => &own,
        };
        self.weights.tensor(name, &[self.config.size("vocab_size", None)?])
    }

    pub fn masked_word_head(&self, words: Embedding, bias: Var) -> Result<Output> {
        let Self { weights, width, .. } = *self;
        let (dense, activation, norm): (_, Activation, _) = match self.family {
            Family::Bert => ("cls.predictions.transform.dense", self.activation, "cls.predictions.transform.LayerNorm"),
            Family::Roberta => ("lm_head.dense", Tensor::gelu_erf, "lm_head.layer_norm"),
            Family::Distilbert => ("vocab_transform", self.activation, "vocab_layer_norm"),
        };
        let dense = weights.linear(dense, [width, width], true)?;
        let norm = weights.layer_norm(norm, width, self.eps)?;
        Ok(Output::MaskedWord { dense, activation, norm, words, bias })
    }

    /// The head for so many `labels`, whose last layer `is_new` or else is the file's.
    pub fn classifier(&self, head: Head, labels: usize, is_new: bool) -> Result<Output> {
        let Self { family, config, weights, width, .. } = *self;
        let last =
            |path: &str| if is_new { self.new_layer(labels) } else { weights.linear(path, [width, labels], true) };
        let probability = match (family, head) {
            (Family::Distilbert, Head::Sequence) => config.probability("seq_classif_dropout", 0.2)?,
            (Family::Distilbert, Head::Answer) => config.probability("qa_dropout", 0.1)?,
            (_, Head::Answer) => 0.0,
            _ => config.probability("classifier_dropout", self.dropout)?,
        };
        let dropout = weights.dropout(probability)?;
        if head != Head::Sequence {
            return Ok(Output::EachToken {
                dropout,
                out: last(if head == Head::Answer { "qa_outputs" } else { "classifier" })?,
            });
        }
        let (dense, activation, out): (_, Activation, _) = match family {
            Family::Bert => ("bert.pooler.dense", Tensor::tanh, "classifier"),
            Family::Roberta => ("classifier.dense", Tensor::tanh, "classifier.out_proj"),
            Family::Distilbert => ("pre_classifier", Tensor::relu, "classifier"),
        };
        Ok(Output::Sequence {
            first_dropout: if family == Family::Roberta { dropout.clone() } else { None },
            dense: if is_new && !weights.has(dense) {
                self.new_layer(width)?
            } else {
                weights.linear(dense, [width, width], true)?
            },
            activation,
            dropout,
            out: last(out)?,
        })
    }

    /// A layer on the hidden states, initialised as in transformers.
    fn new_layer(&self, outputs: usize) -> Result<Linear> {
        let generator = &self.weights.generator;
        let weight = Init::Normal(self.config.number("initializer_range", Some(0.02))?)
            .var(&[self.width, outputs], generator)?;
        Ok(Linear::from_parts(weight, Some(Init::Constant(0.0).var(&[outputs], generator)?)))
    }
}
