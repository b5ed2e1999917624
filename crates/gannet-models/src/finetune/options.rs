//! The settings of a fine-tuning run, which its checkpoints record.

use std::collections::BTreeMap;
use std::path::Path;

use gannet_core::{Dtype, Result, ensure, error};
use gannet_io::Checkpoint;
use serde_json::{Value, from_value, json};

use super::NOTE;

/// No run needs more, and sizes below this cannot overflow.
const MOST: usize = 1 << 20;

macro_rules! options {
    ($($(#[$doc:meta])* $name:ident: $type:ty = $default:expr,)*) => {
        /// How a [`FineTuning`](super::FineTuning) goes.
        #[derive(Debug, Clone, PartialEq)]
        #[non_exhaustive]
        pub struct FineTuningOptions {$($(#[$doc])* pub $name: $type,)*}

        impl Default for FineTuningOptions {
            fn default() -> Self {
                Self {$($name: $default,)*}
            }
        }

        impl FineTuningOptions {
            pub(super) fn to_json(&self) -> BTreeMap<String, Value> {
                [$((stringify!($name).into(), json!(self.$name)),)*].into()
            }

            fn from_json(saved: &Value) -> Option<Self> {
                Some(Self {$($name: from_value(saved.get(stringify!($name))?.clone()).ok()?,)*})
            }
        }
    };
}

options! {
    /// The rank of the LoRA adapters on all linear layers of the blocks; 16 at first. With 0, all weights are trained.
    rank: usize = 16,
    /// An adapter is scaled by `alpha / rank`. By default that is 2.
    alpha: Option<f64> = None,
    /// The peak learning rate of AdamW; by default 2e-4 for adapters, and 2e-5 for all weights.
    rate: Option<f64> = None,
    /// The steps of the whole run; by default three passes over the data, but at most 1,000.
    steps: Option<u64> = None,
    /// The examples in a step; 4 at first.
    batch: usize = 4,
    /// The most tokens in an example; by default 512, or the model's context if that is less.
    length: Option<usize> = None,
    /// The share of the examples, from the file's end, that is not trained on; a tenth at first, but at most 64.
    held_out: f64 = 0.1,
    /// Whether each pass takes the examples in a new order, as at first.
    shuffle: bool = true,
    /// The seed of the adapters, the order and dropout.
    seed: u64 = 0,
    /// Whether products are taken in `bf16`, as under `mixed_precision`; not at first.
    bf16: bool = false,
    /// Whether the run uses TF32 on a CUDA card; not at first. It is only kept for a resume, which calls `set_tf32` too.
    tf32: bool = false,
}

impl FineTuningOptions {
    /// Those of the run that wrote the checkpoint at `path`.
    pub fn of_checkpoint(path: impl AsRef<Path>) -> Result<Self> {
        Self::from_json(&saved_run(&Checkpoint::open(&path)?, path.as_ref())?).ok_or_else(|| foreign(path.as_ref()))
    }

    pub(super) fn check(&self, op: &'static str, context: usize) -> Result<()> {
        let Self { rank, batch, held_out, .. } = *self;
        ensure!(rank <= MOST, Domain, op, "the rank is {rank}, not from 0 to {MOST}");
        ensure!((1..=MOST).contains(&batch), Domain, op, "the batch is {batch}, not from 1 to {MOST}");
        ensure!(
            (0.0..1.0).contains(&held_out),
            Domain,
            op,
            "the share that is held out is {held_out}, not from 0 to under 1"
        );
        let length = self.length.unwrap_or(1);
        ensure!(
            (1..=context).contains(&length),
            Domain,
            op,
            "the length is {length}, and this model sees from 1 to {context}"
        );
        Ok(())
    }

    pub(super) fn precision(&self) -> Option<Dtype> {
        self.bf16.then_some(Dtype::BF16)
    }
}

/// What a checkpoint notes of its run.
pub(super) fn saved_run(checkpoint: &Checkpoint, path: &Path) -> Result<Value> {
    checkpoint
        .archive()
        .metadata
        .get(NOTE)
        .and_then(|note| serde_json::from_str(note).ok())
        .ok_or_else(|| foreign(path))
}

fn foreign(path: &Path) -> gannet_core::Error {
    error!(Format, "FineTuning::resume", "{}: this is not the checkpoint of a fine-tuning", path.display())
}
