//! The mel filter bank: triangular filters that are evenly spaced in pitch.

use gannet_core::{Dtype, Result, Tensor, ensure};

use super::rfftfreq;
use crate::support::table;

/// Slaney's scale is linear up to this frequency, which is this many mels.
const KNEE_HERTZ: f64 = 1000.0;
const KNEE_MELS: f64 = 15.0;
/// Above that, the frequency rises by this factor in each so many mels.
const FACTOR: f64 = 6.4;
const MELS_PER_FACTOR: f64 = 27.0;
/// HTK's scale is the logarithm of 1 plus the frequency over this.
const HTK_HERTZ: f64 = 700.0;

/// What [`mel_filters`] makes. The defaults are librosa's, which Whisper uses.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct MelOptions {
    /// The samples in a second.
    pub sample_rate: f64,
    /// The samples in a frame of the transform, which is the length of its window.
    pub n_fft: usize,
    /// The number of filters, or mel bands.
    pub n_mels: usize,
    /// Where the first filter begins and the last ends, in hertz: librosa's `fmin` and `fmax`. By default that is 0 and
    /// half the sample rate.
    pub range: [f64; 2],
    /// Whether the scale is HTK's and each peak is 1, as in torchaudio. By default it is Slaney's and the areas are equal.
    pub htk: bool,
}

impl MelOptions {
    /// `n_mels` filters over all frequencies.
    pub fn new(sample_rate: f64, n_fft: usize, n_mels: usize) -> Self {
        Self { sample_rate, n_fft, n_mels, range: [0.0, sample_rate / 2.0], htk: false }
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
            (hertz / HTK_HERTZ).ln_1p()
        } else if hertz < KNEE_HERTZ {
            hertz / KNEE_HERTZ * KNEE_MELS
        } else {
            KNEE_MELS + MELS_PER_FACTOR * (hertz / KNEE_HERTZ).log(FACTOR)
        }
    }

    fn hertz(self, mels: &Tensor) -> Result<Tensor> {
        if self.htk {
            return mels.expm1()?.mul_scalar(HTK_HERTZ);
        }
        let high =
            mels.add_scalar(-KNEE_MELS)?.mul_scalar(FACTOR.ln() / MELS_PER_FACTOR)?.exp()?.mul_scalar(KNEE_HERTZ)?;
        mels.lt_scalar(KNEE_MELS)?.where_cond(&mels.mul_scalar(KNEE_HERTZ / KNEE_MELS)?, &high)
    }
}

/// Triangular filters as `[n_mels, n_fft / 2 + 1]`. Their product with the squared magnitudes of an
/// [`stft`](super::stft) is a mel spectrogram.
#[track_caller]
pub fn mel_filters(options: MelOptions, dtype: Dtype) -> Result<Tensor> {
    let op = "mel_filters";
    let MelOptions { sample_rate, n_fft, n_mels, range: [low, high], htk } = options;
    let fits = 0.0 <= low && low < high && high <= sample_rate / 2.0 && sample_rate.is_finite();
    ensure!(fits, Domain, op, "{low} to {high} Hz is not a range below half the sample rate of {sample_rate}");
    table(op, dtype, || {
        let mels = Tensor::linspace(options.mels(low), options.mels(high), n_mels.saturating_add(2), Dtype::F64)?;
        let edges = options.hertz(&mels)?;
        let column = |first: usize| edges.narrow(0, first, n_mels)?.unsqueeze(1);
        let (start, peak, end) = (column(0)?, column(1)?, column(2)?);
        let hertz = rfftfreq(n_fft, 1.0 / sample_rate, Dtype::F64)?;
        let rising = hertz.sub(&start)?.div(&peak.sub(&start)?)?;
        let falling = end.sub(&hertz)?.div(&end.sub(&peak)?)?;
        let triangles = rising.minimum(&falling)?.relu()?;
        if htk { Ok(triangles) } else { triangles.mul_scalar(2.0)?.div(&end.sub(&start)?) }
    })
}
