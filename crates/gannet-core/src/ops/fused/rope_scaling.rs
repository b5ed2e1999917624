//! How models for long contexts slow their rotary positions.

use std::f64::consts::TAU;

/// A blend whose ends meet is given this width, so that nothing is divided by 0.
const NARROWEST_RAMP: f64 = 1e-3;

/// How [`Tensor::rope`](crate::Tensor::rope) reaches `factor` times the `context` that a model was first trained on.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
#[non_exhaustive]
pub enum RopeScaling {
    /// It does not.
    #[default]
    None,
    /// Every pair turns more slowly: position interpolation (Chen and others, 2023).
    Linear {
        /// How many times as slowly.
        factor: f64,
    },
    /// Once the last position of a call is past the context, the base grows with it: dynamic NTK scaling.
    Dynamic {
        /// How steeply it grows.
        factor: f64,
        /// The positions that are left as they are.
        context: usize,
    },
    /// Llama 3.1's, in which a pair is slowed by how seldom it turns within the context.
    Llama3 {
        /// How many times as slowly the slowest pairs turn.
        factor: f64,
        /// The first context.
        context: usize,
        /// A pair with fewer turns than the first is slowed fully, and one with more than the second not at all.
        turns: [f64; 2],
    },
    /// YaRN (Peng and others, 2023), which blends by a pair's number, and lengthens the vectors.
    Yarn {
        /// How many times as slowly the slowest pairs turn.
        factor: f64,
        /// The first context.
        context: usize,
        /// As for `Llama3`; the paper has 1 and 32.
        turns: [f64; 2],
        /// Whether the blend begins and ends at whole pairs, as it usually does.
        whole_pairs: bool,
        /// The factor on the result; the paper has `1 + 0.1 ln(factor)`.
        gain: f64,
    },
}

impl RopeScaling {
    pub(super) fn is_valid(self) -> bool {
        let are_positive = |numbers: &[f64]| numbers.iter().all(|&number| number > 0.0 && number.is_finite());
        match self {
            Self::None => true,
            Self::Linear { factor } => are_positive(&[factor]),
            Self::Dynamic { factor, context } => are_positive(&[factor, context as f64]),
            Self::Llama3 { factor, context, turns: [few, many] } => {
                are_positive(&[factor, context as f64, few, many]) && few <= many
            }
            Self::Yarn { factor, context, turns: [few, many], gain, .. } => {
                are_positive(&[factor, context as f64, few, many, gain]) && few <= many
            }
        }
    }

    pub(super) fn gain(self) -> f64 {
        if let Self::Yarn { gain, .. } = self { gain } else { 1.0 }
    }

    /// The radians per position of `pair` in a row of `width`.
    pub(super) fn rate(self, base: f64, pair: usize, width: usize) -> f64 {
        let plain = base.powf(-2.0 * pair as f64 / width as f64);
        // How far `x` is from `start` to `end`.
        let ramp = |x: f64, start: f64, end: f64| ((x - start) / (end - start).max(NARROWEST_RAMP)).clamp(0.0, 1.0);
        let (factor, slowed) = match self {
            Self::None | Self::Dynamic { .. } => return plain,
            Self::Linear { factor } => (factor, 1.0),
            Self::Llama3 { factor, context, turns: [few, many] } => {
                (factor, 1.0 - ramp(context as f64 * plain / TAU, few, many))
            }
            Self::Yarn { factor, context, turns: [few, many], whole_pairs, .. } => {
                let pair_with = |turns: f64| width as f64 / 2.0 * (context as f64 / (turns * TAU)).log(base);
                let (start, end) = (pair_with(many), pair_with(few));
                let (start, end) = if whole_pairs { (start.floor(), end.ceil()) } else { (start, end) };
                (factor, ramp(pair as f64, start.max(0.0), end.min(width as f64 - 1.0)))
            }
        };
        plain * (1.0 - slowed + slowed / factor)
    }
}

/// How many times as slowly each pair in a row of `width` turns under `scaling`.
pub fn rope_slowing(scaling: RopeScaling, base: f64, width: usize) -> Vec<f32> {
    (0..width / 2)
        .map(|pair| (RopeScaling::None.rate(base, pair, width) / scaling.rate(base, pair, width)) as f32)
        .collect()
}
