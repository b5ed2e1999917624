//! The weights of cubic and antialiased resizing, as PyTorch and Pillow have them.

use std::ops::Range;

/// How the inputs around an output are weighted.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Filter {
    /// The cubic through the nearest four, where the edge stands in for those beyond it.
    Cubic {
        /// Whether the centres of the first and last cells coincide, rather than their outer edges.
        align_corners: bool,
    },
    /// A triangle that is widened by as much as the axis shrinks.
    WideLinear,
    /// A cubic that is widened in the same way.
    WideCubic,
}

/// Keys's cubic at `distance`, with the given slope at 1.
fn cubic(distance: f64, slope: f64) -> f64 {
    match distance.abs() {
        x @ ..1.0 => ((slope + 2.0) * x - (slope + 3.0)) * x * x + 1.0,
        x @ ..2.0 => (((x - 5.0) * x + 8.0) * x - 4.0) * slope,
        _ => 0.0,
    }
}

impl Filter {
    /// How far it reaches to each side, in inputs.
    fn reach(self, [inputs, outputs]: [usize; 2]) -> f64 {
        let widening = (inputs as f64 / outputs as f64).max(1.0);
        match self {
            Self::Cubic { .. } => 2.0,
            Self::WideLinear => widening,
            Self::WideCubic => 2.0 * widening,
        }
    }

    /// No output has more inputs than this.
    pub fn most_taps(self, lengths: [usize; 2]) -> usize {
        ((2.0 * self.reach(lengths)).ceil() as usize + 1).min(lengths[0])
    }

    /// The inputs of output `index`, whose `weights` it appends. Both ends rise with the index.
    pub fn taps(self, index: usize, lengths @ [inputs, outputs]: [usize; 2], weights: &mut Vec<f64>) -> Range<usize> {
        let centre = (index as f64 + 0.5) * inputs as f64 / outputs as f64;
        let first = weights.len();
        if let Self::Cubic { align_corners } = self {
            let aligned = index as f64 * (inputs - 1) as f64 / (outputs - 1).max(1) as f64;
            let place = if align_corners { aligned } else { centre - 0.5 };
            let taps = [-1.0, 0.0, 1.0, 2.0].map(|step| place.floor() + step);
            let cells = taps.map(|tap| (tap as usize).min(inputs - 1));
            weights.resize(first + cells[3] + 1 - cells[0], 0.0);
            for (tap, cell) in taps.into_iter().zip(cells) {
                weights[first + cell - cells[0]] += cubic(tap - place, -0.75);
            }
            return cells[0]..cells[3] + 1;
        }
        let reach = self.reach(lengths);
        let cells = (centre - reach + 0.5) as usize..((centre + reach + 0.5) as usize).min(inputs);
        weights.extend(cells.clone().map(|cell| {
            let distance = (cell as f64 + 0.5 - centre) / reach;
            if self == Self::WideCubic { cubic(2.0 * distance, -0.5) } else { (1.0 - distance.abs()).max(0.0) }
        }));
        let total: f64 = weights[first..].iter().sum();
        weights[first..].iter_mut().for_each(|weight| *weight /= total);
        cells
    }
}
