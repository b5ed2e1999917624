//! Fourier transforms, windows and mel filters.

use std::f64::consts::TAU;

use gannet_core::{Dtype, Result, Tensor};
use gannet_science::fft;

use super::Operator::Plain;
use super::shape::padded_with;
use super::{Table, axis_of, dims, expect_rank, length, reshaped, widened};
use crate::call::Call;
use crate::host;
use crate::kind::Kind;
use crate::program::bounded;

pub(super) const OPERATORS: Table = &[
    ("DFT", Plain(fourier_transform)),
    ("STFT", Plain(short_time_transform)),
    ("HannWindow", Plain(|call| cosine_window(call, [0.5, 0.5, 0.0]))),
    ("HammingWindow", Plain(hamming_window)),
    ("BlackmanWindow", Plain(|call| cosine_window(call, [0.42, 0.5, 0.08]))),
    ("MelWeightMatrix", Plain(mel_filters)),
];

/// Complex numbers from a last axis that holds a real part and perhaps an imaginary one.
fn numbers(x: &Tensor) -> Result<Tensor> {
    let last = x.rank() - 1;
    let shape = x.shape();
    require!(matches!(shape[last], 1 | 2), Shape, "the last axis of {shape:?} is neither real nor complex");
    padded_with(&widened(x)?, last, [0, 2 - shape[last] as i64], 0.0)?.view_as_complex()
}

/// The forward transform along `axis`, as pairs. If it is `one_sided`, it ends with the highest frequency.
fn spectrum(x: &Tensor, axis: usize, one_sided: bool) -> Result<Tensor> {
    let len = x.shape()[axis];
    let axis = axis as isize;
    let spectrum = if one_sided && x.shape().last() == Some(&1) {
        fft::rfft(&x.squeeze(-1)?, axis)?
    } else {
        fft::fft(&numbers(x)?, axis)?.narrow(axis, 0, if one_sided { len / 2 + 1 } else { len })?
    };
    spectrum.view_as_real()?.cast(x.dtype())
}

fn fourier_transform(call: &Call) -> Result<Tensor> {
    let x = call.tensor(0)?;
    expect_rank(&x, 2)?;
    let axis = axis_of(if call.opset < 20 { call.int("axis", 1)? } else { call.read_one_or(2, -2)? }, x.rank())?;
    require!(axis < x.rank() - 1, Shape, "the last axis holds the parts of numbers, and cannot be transformed");
    let (inverse, one_sided) = (call.flag("inverse", false)?, call.flag("onesided", false)?);
    let given = x.shape()[axis] as i64;
    let len = call.read_one_or(1, if inverse && one_sided { (given - 1).saturating_mul(2) } else { given })?;
    let len = bounded("the length of the transform", len, 1)?;
    let sized = |len: usize| padded_with(&x, axis, [0, len as i64 - given], 0.0);
    let y = match (inverse, one_sided) {
        (false, _) => spectrum(&sized(len)?, axis, one_sided)?,
        (true, false) => fft::ifft(&numbers(&sized(len)?)?, axis as isize)?.view_as_real()?,
        (true, true) => fft::irfft(&numbers(&sized(len / 2 + 1)?)?, axis as isize, len)?.unsqueeze(-1)?,
    };
    y.cast(x.dtype())
}

fn short_time_transform(call: &Call) -> Result<Tensor> {
    let (signal, window) = (call.tensor(0)?, call.optional(2)?);
    let signal = if signal.rank() == 2 { signal.unsqueeze(2)? } else { signal };
    let len = dims::<3>(&signal)?[1];
    let stride = bounded("frame_step", call.read_one(1)?, 1)?;
    let taps = bounded("frame_length", call.read_one_or(3, window.as_ref().map_or(len, Tensor::numel) as i64)?, 1)?;
    require!(taps <= len, Shape, "a frame of {taps} is longer than the signal's {len}");
    let frames = signal.unfold(1, taps, stride)?.t()?;
    let frames = window.map_or(Ok(frames.clone()), |window| frames.mul(&reshaped(&window, &[taps, 1])?))?;
    spectrum(&frames, 2, call.flag("onesided", true)?)
}

fn typed(call: &Call, x: &Tensor) -> Result<Tensor> {
    x.cast(call.kind("output_datatype")?.map_or(Dtype::F32, Kind::dtype))
}

fn cosine_window(call: &Call, [a, b, c]: [f64; 3]) -> Result<Tensor> {
    let len = length(call.read_one(0)?)?;
    let step = TAU / (if call.flag("periodic", true)? { len } else { len.saturating_sub(1) }).max(1) as f64;
    typed(
        call,
        &host::table(&[len], |place| a - b * (step * place as f64).cos() + c * (2.0 * step * place as f64).cos())?,
    )
}

fn hamming_window(call: &Call) -> Result<Tensor> {
    // Before opset 29 the coefficients were fixed, at the exact Hamming values.
    let [alpha, beta] = if call.opset < 29 { [25.0 / 46.0, 21.0 / 46.0] } else { [0.54, 0.46] };
    cosine_window(call, [call.float("alpha", alpha)?, call.float("beta", beta)?, 0.0])
}

/// Triangles between frequencies that are evenly spaced in mels, and rounded down to bins of the spectrum.
fn mel_filters(call: &Call) -> Result<Tensor> {
    let bands = length(call.read_one(0)?)?;
    let len = length(call.read_one(1)?)?;
    let rate = call.read_one::<f64>(2)?;
    let [low, high] = [call.read_one::<f64>(3)?, call.read_one(4)?].map(|hertz| 2595.0 * (1.0 + hertz / 700.0).log10());
    let edge = |number: usize| {
        let mel = low + number as f64 * (high - low) / (bands as f64 + 2.0);
        ((len as f64 + 1.0) * 700.0 * (10f64.powf(mel / 2595.0) - 1.0) / rate).floor()
    };
    let weight = |place: usize| match ((place / bands) as f64, [0, 1, 2].map(|step| edge(place % bands + step))) {
        (bin, [_, peak, _]) if bin == peak => 1.0,
        (bin, [start, peak, _]) if bin < peak => ((bin - start) / (peak - start)).max(0.0),
        (bin, [_, peak, end]) => ((end - bin) / (end - peak)).max(0.0),
    };
    typed(call, &host::table(&[len / 2 + 1, bands], weight)?)
}
