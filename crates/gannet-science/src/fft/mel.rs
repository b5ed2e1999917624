//! Filters that are evenly spaced in pitch.

use gannet_core::{Dtype, Result, Tensor, ensure};

use super::rfftfreq;
use crate::support::table;

/// Slaney's scale is linear up to this frequency, which is this many mels, and then rises by a factor in each 27.
const KNEE_HERTZ: f64 = 1000.0;
const KNEE_MELS: f64 = 15.0;
const FACTOR: f64 = 6.4;

/// What [`mel_filters`] makes. The defaults are librosa's, which Whisper uses.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct MelOptions {
    /// The samples in a second.
    pub sample_rate: f64,
    /// The samples in a frame.
    pub frame: usize,
    /// The number of filters.
    pub bands: usize,
    /// Where the first filter begins and the last ends, in hertz. By default that is 0 and half the sample rate.
    pub range: [f64; 2],
    /// Whether the scale is HTK's and each peak is 1, as in torchaudio. By default it is Slaney's and the areas are equal.
    pub htk: bool,
}

impl MelOptions {
    /// `bands` filters over all frequencies.
    pub fn new(sample_rate: f64, frame: usize, bands: usize) -> Self {
        Self { sample_rate, frame, bands, range: [0.0, sample_rate / 2.0], htk: false }
    }

    /// Sets the [`range`](Self#structfield.range).
    #[must_use]
    pub fn range(self, range: [f64; 2]) -> Self {
        Self { range, ..self }
    }

    /// Sets [`htk`](Self#structfield.htk).
    #[must_use]
    pub fn htk(self, htk: bool) -> Self {
        Self { htk, ..self }
    }

    fn mels(self, hertz: f64) -> f64 {
        if self.htk {
            (hertz / 700.0).ln_1p()
        } else if hertz < KNEE_HERTZ {
            hertz / KNEE_HERTZ * KNEE_MELS
        } else {
            KNEE_MELS + 27.0 * (hertz / KNEE_HERTZ).log(FACTOR)
        }
    }

    fn hertz(self, mels: &Tensor) -> Result<Tensor> {
        if self.htk {
            return mels.expm1()?.mul_scalar(700.0);
        }
        let high = mels.add_scalar(-KNEE_MELS)?.mul_scalar(FACTOR.ln() / 27.0)?.exp()?.mul_scalar(KNEE_HERTZ)?;
        mels.lt_scalar(KNEE_MELS)?.where_cond(&mels.mul_scalar(KNEE_HERTZ / KNEE_MELS)?, &high)
    }
}

/// Triangular filters as `[bands, frequencies]`. Their product with the squared sizes of an [`stft`](super::stft) is a mel
/// spectrogram.
#[track_caller]
pub fn mel_filters(options: MelOptions, dtype: Dtype) -> Result<Tensor> {
    let (op, MelOptions { sample_rate, frame, bands, range: [low, high], htk }) = ("mel_filters", options);
    let fits = 0.0 <= low && low < high && high <= sample_rate / 2.0 && sample_rate.is_finite();
    ensure!(fits, Domain, op, "{low} to {high} Hz is not a range below half the sample rate of {sample_rate}");
    table(op, dtype, || {
        let edges = options.hertz(&Tensor::linspace(
            options.mels(low),
            options.mels(high),
            bands.saturating_add(2),
            Dtype::F64,
        )?)?;
        let [start, peak, end] = [0, 1, 2].map(|first| edges.narrow(0, first, bands)?.unsqueeze(1));
        let (start, peak, end, hertz) = (start?, peak?, end?, rfftfreq(frame, 1.0 / sample_rate, Dtype::F64)?);
        let (rising, falling) = (hertz.sub(&start)?.div(&peak.sub(&start)?)?, end.sub(&hertz)?.div(&end.sub(&peak)?)?);
        let triangles = rising.minimum(&falling)?.relu()?;
        if htk { Ok(triangles) } else { triangles.mul_scalar(2.0)?.div(&end.sub(&start)?) }
    })
}
