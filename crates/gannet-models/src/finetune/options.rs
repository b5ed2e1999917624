//! The settings of a fine-tuning run, which its checkpoints record.

use std::collections::BTreeMap;
use std::path::Path;
use std::str::FromStr;

use gannet_core::{Dtype, Error, Result, ensure, error};
use gannet_io::Checkpoint;

/// No run needs a larger rank or batch, and sizes below this cannot overflow.
const MAX_SIZE: usize = 1 << 20;
/// How a checkpoint records an option that is `None`.
const DEFAULT: &str = "the default";

/// How a [`FineTuning`](super::FineTuning) goes.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct FineTuningOptions {
    /// The rank of the LoRA adapters on all linear layers of the blocks; by default 16. With 0, all weights are trained.
    pub rank: usize,
    /// An adapter is scaled by `alpha / rank`. By default that is 2.
    pub alpha: Option<f64>,
    /// The peak learning rate of AdamW; by default 2e-4 for adapters, and 2e-5 for all weights.
    pub learning_rate: Option<f64>,
    /// The steps of the whole run; by default three passes over the data, but at most 1,000.
    pub steps: Option<u64>,
    /// The examples in a step; by default 4.
    pub batch_size: usize,
    /// The most tokens in an example; by default 512, or the model's context if that is less.
    pub length: Option<usize>,
    /// The share of the examples, from the file's end, that is kept for validation; by default a tenth, but at most 64.
    pub held_out: f64,
    /// Whether each pass takes the examples in a new order, as it does by default.
    pub shuffle: bool,
    /// The seed of the adapters, the order and dropout.
    pub seed: u64,
    /// `BF16` takes products in that type, as under `mixed_precision`; by default none.
    pub precision: Option<Dtype>,
    /// Whether the command has called `set_tf32` for this run. It is only recorded, so that a resumed run does the same.
    #[doc(hidden)]
    pub tf32: bool,
}

impl Default for FineTuningOptions {
    fn default() -> Self {
        Self {
            rank: 16,
            alpha: None,
            learning_rate: None,
            steps: None,
            batch_size: 4,
            length: None,
            held_out: 0.1,
            shuffle: true,
            seed: 0,
            precision: None,
            tf32: false,
        }
    }
}

impl FineTuningOptions {
    setters!(rank: usize, batch_size: usize, held_out: f64, shuffle: bool, seed: u64);
    optional_setters!(alpha: f64, learning_rate: f64, steps: u64, length: usize, precision: Dtype);

    /// The options of the run that wrote the checkpoint at `path`.
    pub fn from_checkpoint(path: impl AsRef<Path>) -> Result<Self> {
        let checkpoint = Checkpoint::open(&path)?;
        Self::from_notes(&checkpoint.archive().metadata)
            .ok_or_else(|| not_a_run("FineTuningOptions::from_checkpoint", path.as_ref()))
    }

    /// Each option as text, from which a float comes back with the same bits.
    pub(super) fn to_notes(&self) -> BTreeMap<&'static str, String> {
        BTreeMap::from([
            ("rank", self.rank.to_string()),
            ("alpha", optional_text(self.alpha)),
            ("learning_rate", optional_text(self.learning_rate)),
            ("steps", optional_text(self.steps)),
            ("batch_size", self.batch_size.to_string()),
            ("length", optional_text(self.length)),
            ("held_out", self.held_out.to_string()),
            ("shuffle", self.shuffle.to_string()),
            ("seed", self.seed.to_string()),
            ("precision", optional_text(self.precision)),
            ("tf32", self.tf32.to_string()),
        ])
    }

    fn from_notes(notes: &BTreeMap<String, String>) -> Option<Self> {
        let precision = notes.get("precision")?;
        Some(Self {
            rank: notes.get("rank")?.parse().ok()?,
            alpha: parse_optional(notes.get("alpha")?).ok()?,
            learning_rate: parse_optional(notes.get("learning_rate")?).ok()?,
            steps: parse_optional(notes.get("steps")?).ok()?,
            batch_size: notes.get("batch_size")?.parse().ok()?,
            length: parse_optional(notes.get("length")?).ok()?,
            held_out: notes.get("held_out")?.parse().ok()?,
            shuffle: notes.get("shuffle")?.parse().ok()?,
            seed: notes.get("seed")?.parse().ok()?,
            precision: [None, Some(Dtype::BF16)].into_iter().find(|&known| optional_text(known) == *precision)?,
            tf32: notes.get("tf32")?.parse().ok()?,
        })
    }

    pub(super) fn check(&self, op: &'static str, context: usize) -> Result<()> {
        let Self { rank, batch_size, held_out, .. } = *self;
        ensure!(rank <= MAX_SIZE, Domain, op, "the rank is {rank}, not from 0 to {MAX_SIZE}");
        ensure!(
            (1..=MAX_SIZE).contains(&batch_size),
            Domain,
            op,
            "the batch size is {batch_size}, not from 1 to {MAX_SIZE}"
        );
        ensure!(
            (0.0..1.0).contains(&held_out),
            Domain,
            op,
            "the share that is held out is {held_out}, not from 0 to under 1"
        );
        if let Some(length) = self.length {
            ensure!(
                (1..=context).contains(&length),
                Domain,
                op,
                "the length is {length}, and this model sees from 1 to {context}"
            );
        }
        if let Some(dtype) = self.precision {
            // In f16, small gradients would vanish without loss scaling.
            ensure!(dtype == Dtype::BF16, Dtype, op, "the precision is {dtype}, not bf16 or none");
        }
        Ok(())
    }
}

fn optional_text(value: Option<impl ToString>) -> String {
    value.map_or_else(|| DEFAULT.into(), |value| value.to_string())
}

fn parse_optional<T: FromStr>(text: &str) -> Result<Option<T>, T::Err> {
    if text == DEFAULT { Ok(None) } else { text.parse().map(Some) }
}

pub(super) fn not_a_run(op: &'static str, path: &Path) -> Error {
    error!(Format, op, "{}: this is not the checkpoint of a fine-tuning", path.display())
}
