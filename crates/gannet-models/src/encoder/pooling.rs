//! One vector for a text from those of its tokens, as sentence-transformers' files ask.

use gannet_core::{Dtype, Result, Tensor};
use serde_json::Value;

use crate::block::positions;
use crate::config::Config;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Pooling {
    First,
    Max,
    Mean,
    /// The sum over the root of the count.
    MeanByRoot,
    /// Later tokens weigh more.
    WeightedMean,
    Last,
}

/// Each mode with its name, and with the flag for it in older files. Their results are joined in this order.
const MODES: [(Pooling, &str, &str); 6] = [
    (Pooling::First, "cls", "pooling_mode_cls_token"),
    (Pooling::Max, "max", "pooling_mode_max_tokens"),
    (Pooling::Mean, "mean", "pooling_mode_mean_tokens"),
    (Pooling::MeanByRoot, "mean_sqrt_len_tokens", "pooling_mode_mean_sqrt_len_tokens"),
    (Pooling::WeightedMean, "weightedmean", "pooling_mode_weightedmean_tokens"),
    (Pooling::Last, "lasttoken", "pooling_mode_lasttoken"),
];

impl Pooling {
    pub fn read(config: &Config) -> Result<Vec<Self>> {
        let named = |name: &Value| MODES.iter().find(|mode| name == mode.1).map(|mode| mode.0);
        let modes = match config.list("pooling_mode", "known pooling modes", named)? {
            Some(listed) => listed,
            None => Self::flagged(config)?,
        };
        config.require(!modes.is_empty(), "it names no pooling mode")?;
        Ok(modes)
    }

    fn flagged(config: &Config) -> Result<Vec<Self>> {
        let mut modes = Vec::new();
        for (mode, _, flag) in MODES {
            if config.flag(flag, false)? {
                modes.push(mode);
            }
        }
        Ok(modes)
    }

    /// From `[batch, length, width]` to `[batch, width]`. Rows are padded at their ends, where `attention_mask` is false.
    pub fn apply(self, hidden: &Tensor, attention_mask: &Tensor) -> Result<Tensor> {
        let counted = attention_mask.cast(hidden.dtype())?;
        let weighted = |weights: &Tensor| hidden.mul(&weights.unsqueeze(-1)?)?.sum(Some(&[1]), false);
        // The floor is that of sentence-transformers, for a text without tokens.
        let total = |weights: &Tensor| weights.sum(Some(&[1]), true)?.clamp(1e-9, f64::INFINITY);
        let ranks = || positions(attention_mask, None)?.add_scalar(1.0);
        match self {
            Self::First => hidden.select(1, 0),
            Self::Max => hidden.mask_fill(&attention_mask.not()?.unsqueeze(-1)?, f64::NEG_INFINITY)?.amax(1, false),
            Self::Mean => weighted(&counted)?.div(&total(&counted)?),
            Self::MeanByRoot => weighted(&counted)?.div(&total(&counted)?.sqrt()?),
            Self::WeightedMean => {
                let weights = counted.mul(&ranks()?.cast(hidden.dtype())?)?;
                weighted(&weights)?.div(&total(&weights)?)
            }
            Self::Last => {
                let lengths = attention_mask.cast(Dtype::I64)?.sum(Some(&[1]), true)?;
                weighted(&ranks()?.eq(&lengths)?.cast(hidden.dtype())?)
            }
        }
    }
}
