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

/// Each way with its name, and with the flag for it in older files. Their results are joined in this order.
const WAYS: [(Pooling, &str, &str); 6] = [
    (Pooling::First, "cls", "pooling_mode_cls_token"),
    (Pooling::Max, "max", "pooling_mode_max_tokens"),
    (Pooling::Mean, "mean", "pooling_mode_mean_tokens"),
    (Pooling::MeanByRoot, "mean_sqrt_len_tokens", "pooling_mode_mean_sqrt_len_tokens"),
    (Pooling::WeightedMean, "weightedmean", "pooling_mode_weightedmean_tokens"),
    (Pooling::Last, "lasttoken", "pooling_mode_lasttoken"),
];

impl Pooling {
    pub fn read(config: &Config) -> Result<Vec<Self>> {
        let named = |name: &Value| WAYS.iter().find(|way| name == way.1).map(|way| way.0);
        let mut ways = Vec::new();
        match config.list("pooling_mode", "known ways to pool", named)? {
            Some(listed) => ways = listed,
            None => {
                for (way, _, flag) in WAYS {
                    if config.flag(flag, false)? {
                        ways.push(way);
                    }
                }
            }
        }
        config.require(!ways.is_empty(), "it names no way to pool")?;
        Ok(ways)
    }

    /// From `[batch, length, width]` to `[batch, width]`. Rows are padded at their ends, where `present` is false.
    pub fn apply(self, hidden: &Tensor, present: &Tensor) -> Result<Tensor> {
        let counted = present.cast(hidden.dtype())?;
        let weighted = |weights: &Tensor| hidden.mul(&weights.unsqueeze(-1)?)?.sum(Some(&[1]), false);
        let total = |weights: &Tensor| weights.sum(Some(&[1]), true)?.clamp(1e-9, f64::INFINITY);
        let ranks = || positions(present, None)?.add_scalar(1.0);
        match self {
            Self::First => hidden.select(1, 0),
            Self::Max => hidden.mask_fill(&present.not()?.unsqueeze(-1)?, f64::NEG_INFINITY)?.amax(1, false),
            Self::Mean => weighted(&counted)?.div(&total(&counted)?),
            Self::MeanByRoot => weighted(&counted)?.div(&total(&counted)?.sqrt()?),
            Self::WeightedMean => {
                let weights = counted.mul(&ranks()?.cast(hidden.dtype())?)?;
                weighted(&weights)?.div(&total(&weights)?)
            }
            Self::Last => {
                let lengths = present.cast(Dtype::I64)?.sum(Some(&[1]), true)?;
                weighted(&ranks()?.eq(&lengths)?.cast(hidden.dtype())?)
            }
        }
    }
}
