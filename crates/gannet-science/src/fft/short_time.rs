//! Spectra of overlapping frames.

use gannet_core::ir::base::Length;
use gannet_core::ir::{composite, dim_of, fixed_length};
use gannet_core::ops::PadMode;
use gannet_core::{Dtype, Result, Tensor, ensure, with_default_device};

use super::transform::{from_real, to_real};
use crate::support::{broadcast, expect_floats, lengths, narrowed, number, reshaped, shape_of, widened};

/// Where the frames of [`stft`] and [`istft`] lie.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct StftOptions {
    /// The samples from the start of one frame to that of the next.
    pub hop_length: usize,
    /// Whether the first frame is centred on the first sample, with the signal mirrored at its ends, as it is by default.
    pub center: bool,
}

impl StftOptions {
    /// Centred frames that start `hop_length` samples apart.
    pub fn new(hop_length: usize) -> Self {
        Self { hop_length, center: true }
    }

    /// Sets [`center`](Self#structfield.center).
    #[must_use]
    pub fn center(self, center: bool) -> Self {
        Self { center, ..self }
    }

    /// The length of a frame, and how far the first starts before the signal.
    #[track_caller]
    fn frame(self, op: &'static str, window: &Tensor) -> Result<(usize, usize)> {
        let shape = shape_of(window);
        ensure!(matches!(shape, [(1..)]), Shape, op, "the window {shape:?} is not a vector with samples");
        let hop = self.hop_length;
        ensure!((1..=i32::MAX as usize).contains(&hop), Domain, op, "the hop {hop} is not from 1 to 2³¹ - 1");
        let len = fixed_length(lengths(window)[0]);
        Ok((len, if self.center { len / 2 } else { 0 }))
    }
}

/// The short-time Fourier transform of real `[.., samples]`, as complex `[.., frequencies, frames]`. Each frame is as long as
/// the `window`, which it is multiplied by.
///
/// ```
/// use gannet::fft::{self, StftOptions, Window};
/// use gannet::{Dtype, randn_f32};
///
/// let (signal, window) = (randn_f32(&[1000], 0)?, Window::Hann.periodic(64, Dtype::F32)?);
/// let spectra = fft::stft(&signal, &window, StftOptions::new(16))?;
/// assert_eq!(spectra.shape(), [33, 63]);
/// let again = fft::istft(&spectra, &window, StftOptions::new(16), Some(1000))?;
/// assert!(again.sub(&signal)?.abs()?.max_all()?.item_f32()? < 1e-5);
/// # Ok::<(), gannet::Error>(())
/// ```
#[track_caller]
pub fn stft(signal: &Tensor, window: &Tensor, options: StftOptions) -> Result<Tensor> {
    let op = "stft";
    let shape = shape_of(signal);
    expect_floats(op, &[signal, window])?;
    let (len, margin) = options.frame(op, window)?;
    let least = if options.center { margin + 1 } else { len };
    ensure!(
        shape.last() >= Some(&least),
        Shape,
        op,
        "{shape:?} has fewer than the {least} samples that a frame of {len} needs"
    );
    composite(op, || {
        let mut widths = vec![[0; 2]; shape.len()];
        widths[shape.len() - 1] = [margin; 2];
        let frames = widened(signal)?.pad(&widths, PadMode::Reflect)?.unfold(-1, len, options.hop_length)?;
        from_real(op, &frames.mul(&widened(window)?)?, &[-1])?.t()
    })
}

/// The real signal whose [`stft`] is nearest to `spectra`. It has `len` samples, with zeros after the last frame, or by default
/// as many as lie between the margins. A sample at which every window is zero cannot be recovered, and is NaN.
#[track_caller]
pub fn istft(spectra: &Tensor, window: &Tensor, options: StftOptions, len: Option<usize>) -> Result<Tensor> {
    let op = "istft";
    let shape = shape_of(spectra);
    expect_floats(op, &[window])?;
    let (width, margin) = options.frame(op, window)?;
    ensure!(matches!(shape, [.., _, (1..)]), Shape, op, "{shape:?} is not [.., frequencies, frames] with a frame");
    composite(op, || {
        let window = widened(window)?;
        let frames = to_real(op, &spectra.t()?, &[-1], width)?.mul(&window)?;
        let count = lengths(spectra)[shape.len() - 1];
        let coverage = overlap_add(&broadcast(&window.square()?, &[count, width.into()])?, options.hop_length)?;
        let whole = lengths(&coverage)[0] - margin;
        let kept = len.map_or(whole - margin, |len| whole.min(len.into()));
        let inner = |x: &Tensor| narrowed(x, x.rank() - 1, margin.into(), kept);
        let signal = inner(&overlap_add(&frames, options.hop_length)?)?.div(&inner(&coverage)?)?;
        let Some(len) = len else { return Ok(signal) };
        let leading = &lengths(&signal)[..signal.rank() - 1];
        let zeros = broadcast(&number(0.0, &signal)?, &[leading, &[Length::from(len) - kept]].concat())?;
        Tensor::cat(&[&signal, &zeros], -1)
    })
}

/// The sum of `[.., count, width]` frames that start `hop` apart.
fn overlap_add(frames: &Tensor, hop: usize) -> Result<Tensor> {
    let shape = lengths(frames);
    let (leading, &[count, width]) = shape.split_last_chunk().expect("frames have two axes");
    let arange = |len| with_default_device(frames.device(), || dim_of(len).arange(Dtype::I64));
    let positions = arange(count)?.mul_scalar(hop as f64)?.unsqueeze(1)?.add(&arange(width)?)?.flatten()?;
    let zeros = broadcast(&number(0.0, frames)?, &[leading, &[(count - 1) * hop + width]].concat())?;
    zeros.index_add(-1, &positions, &reshaped(frames, &[leading, &[count * width]].concat())?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_hop_length_is_from_1_to_2_to_the_31_less_1() -> Result<()> {
        let signal = Tensor::ones(&[8], Dtype::F32)?;
        let window = Tensor::ones(&[4], Dtype::F32)?;
        let with_hop = |hop_length: usize| stft(&signal, &window, StftOptions::new(hop_length));
        let spectra = with_hop(i32::MAX as usize)?;
        assert_eq!(spectra.shape(), [3, 1]);
        for hop_length in [0, 1 << 31] {
            let inverse = istft(&spectra, &window, StftOptions::new(hop_length), None);
            for refused in [with_hop(hop_length), inverse] {
                assert!(refused.unwrap_err().message().contains("is not from 1 to"));
            }
        }
        Ok(())
    }
}
