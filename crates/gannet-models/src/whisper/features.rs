//! Whisper's log-mel spectrogram.

use gannet_core::ops::PadMode;
use gannet_core::{Device, Dtype, Result, Tensor, with_default_device};
use gannet_science::fft::{MelOptions, StftOptions, Window, mel_filters, stft};
use serde_json::json;

use crate::Audio;
use crate::config::Config;

/// The samples in a frame, and between the starts of two.
const FRAME: usize = 400;
pub(super) const HOP: usize = 160;
/// The frames that are transformed at once, so that a long recording's spectra are never all held.
const CHUNK_FRAMES: usize = 3000;
/// The decades below the loudest value that are kept.
const RANGE: f64 = 8.0;

/// Refuses a `preprocessor_config.json` that asks for other features.
pub(super) fn check(config: &Config, bands: usize) -> Result<()> {
    config.refuse_other_than(&json!({
        "feature_size": bands, "n_fft": FRAME, "hop_length": HOP, "sampling_rate": Audio::RATE, "dither": 0,
        "padding_value": 0, "padding_side": "right",
    }))
}

/// `[bands, frames]` on the CPU, after silence has been added to make at least `fewest_frames`.
pub(super) fn log_mel(audio: &Audio, bands: usize, fewest_frames: usize) -> Result<Tensor> {
    with_default_device(Device::Cpu, || {
        let samples = Tensor::from_slice(&[audio.samples().len()], audio.samples())?;
        let silence = (fewest_frames * HOP).max(FRAME).saturating_sub(samples.numel());
        let frames = (samples.numel() + silence) / HOP;
        let centred = samples.pad(&[[0, silence]], PadMode::Constant(0.0))?.pad(&[[FRAME / 2; 2]], PadMode::Reflect)?;
        let window = Window::Hann.periodic(FRAME, Dtype::F32)?;
        let filters = mel_filters(MelOptions::new(Audio::RATE.into(), FRAME, bands), Dtype::F32)?;
        let chunk = |first: usize| {
            let part = centred.narrow(0, first * HOP, (CHUNK_FRAMES.min(frames - first) - 1) * HOP + FRAME)?;
            let power = stft(&part, &window, StftOptions::new(HOP).center(false))?.abs()?.square()?;
            filters.matmul(&power)?.clamp(1e-10, f64::INFINITY)?.log10()
        };
        let chunks = (0..frames).step_by(CHUNK_FRAMES).map(chunk).collect::<Result<Vec<_>>>()?;
        let logs = Tensor::cat(&chunks.iter().collect::<Vec<_>>(), 1)?;
        let floor = logs.max_all()?.add_scalar(-RANGE)?;
        // Whisper's own scaling, to about -1 to 1.
        logs.maximum(&floor)?.add_scalar(4.0)?.div_scalar(4.0)
    })
}
