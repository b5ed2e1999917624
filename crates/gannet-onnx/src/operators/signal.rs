//! Fourier transforms, windows and mel filters.

use std::f64::consts::TAU;

use gannet_core::{Dtype, Result, Tensor};

use super::Operator::Plain;
use super::index::take_slices;
use super::shape::padded_with;
use super::window::Slide;
use super::{Table, axis_of, cat, dims, expect_rank, length, moved, product, reshaped, widened};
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

/// Up to this length, one product with the transform's matrix beats splitting it.
const LONGEST_DIRECT: usize = 64;

/// The real and imaginary parts of `e^(-2πi · row · column / len)`.
fn roots(shape: [usize; 2], len: usize, like: &Tensor) -> Result<[Tensor; 2]> {
    let angle = |place: usize| -TAU * ((place / shape[1]) * (place % shape[1]) % len) as f64 / len as f64;
    // Exact zeros keep the bins of a real signal that must be real from getting a phase of either sign.
    let part = |function: fn(f64) -> f64| {
        let exact = |place| Some(function(angle(place))).filter(|value| value.abs() > 1e-15).unwrap_or(0.0);
        host::like(&host::table(&shape, exact)?, like)
    };
    Ok([part(f64::cos)?, part(f64::sin)?])
}

/// A complex product from the real one.
fn complex(
    [a, b]: &[Tensor; 2],
    [c, d]: &[Tensor; 2],
    times: fn(&Tensor, &Tensor) -> Result<Tensor>,
) -> Result<[Tensor; 2]> {
    Ok([times(a, c)?.sub(&times(b, d)?)?, times(a, d)?.add(&times(b, c)?)?])
}

/// The transform of each row of the real and imaginary matrices `x`. Cooley and Tukey's split makes two shorter ones.
fn transform_rows(x: &[Tensor; 2]) -> Result<[Tensor; 2]> {
    let [rows, len] = dims(&x[0])?;
    let factor = (2..=len.isqrt()).rev().find(|&factor| len.is_multiple_of(factor)).filter(|_| len > LONGEST_DIRECT);
    let Some(short) = factor else { return complex(x, &roots([len, len], len, &x[0])?, Tensor::matmul) };
    let long = len / short;
    let regrouped = |x: &[Tensor; 2], [outer, inner]: [usize; 2], shape: [usize; 2]| {
        let each = |x: &Tensor| reshaped(&reshaped(x, &[rows, outer, inner])?.t()?, &shape);
        Ok::<_, gannet_core::Error>([each(&x[0])?, each(&x[1])?])
    };
    let [real, imaginary] = transform_rows(&regrouped(x, [long, short], [rows * short, long])?)?;
    let partial = [reshaped(&real, &[rows, short, long])?, reshaped(&imaginary, &[rows, short, long])?];
    let turned = complex(&partial, &roots([short, long], len, &real)?, Tensor::mul)?;
    regrouped(&transform_rows(&regrouped(&turned, [short, long], [rows * long, short])?)?, [long, short], [rows, len])
}

/// The transform along the axis before the last, which holds a real part and perhaps an imaginary one.
fn transform(x: &Tensor, inverse: bool) -> Result<Tensor> {
    let (last, shape) = (x.rank() - 1, x.shape());
    require!(matches!(shape[last], 1 | 2), Shape, "the last axis of {shape:?} is neither real nor complex");
    let len = bounded("the length of the transform", shape[last - 1] as i64, 1)?;
    let pairs = padded_with(&widened(x)?, last, [0, 2 - shape[last] as i64], 0.0)?;
    // The inverse is the transform with the two parts exchanged, before and after.
    let exchanged = |pairs: Tensor| if inverse { pairs.flip(&[-1]) } else { Ok(pairs) };
    let rows = exchanged(reshaped(&pairs, &[product(&shape[..last - 1]), len, 2])?)?;
    let y = exchanged(super::stack(&transform_rows(&[rows.select(2, 0)?, rows.select(2, 1)?])?, 2)?)?;
    reshaped(&if inverse { y.div_scalar(len as f64)? } else { y }, pairs.shape())?.cast(x.dtype())
}

fn fourier_transform(call: &Call) -> Result<Tensor> {
    let x = call.tensor(0)?;
    expect_rank(&x, 2)?;
    let axis = axis_of(if call.opset < 20 { call.int("axis", 1)? } else { call.read_one_or(2, -2)? }, x.rank())?;
    require!(axis < x.rank() - 1, Shape, "the last axis holds the parts of numbers, and cannot be transformed");
    let (inverse, one_sided, time) = (call.flag("inverse", false)?, call.flag("onesided", false)?, x.rank() - 2);
    let (x, given) = (moved(&x, axis, time)?, x.shape()[axis] as i64);
    let len = call.read_one_or(1, if inverse && one_sided { (given - 1).saturating_mul(2) } else { given })?;
    let len = bounded("the length of the transform", len, 1)?;
    let sized = |len: usize| padded_with(&x, time, [0, len as i64 - given], 0.0);
    let y = match (one_sided, inverse) {
        (false, _) => transform(&sized(len)?, inverse)?,
        (true, false) => transform(&sized(len)?, false)?.narrow(-2, 0, len / 2 + 1)?,
        (true, true) => {
            // The spectrum of a real signal is its own conjugate mirror image.
            let half = sized(len / 2 + 1)?;
            let signs = host::like(&host::list(&[1.0, -1.0])?, &x)?.narrow(0, 0, x.shape()[time + 1].min(2))?;
            let mirror = half.narrow(-2, 1, (len - 1) / 2)?.flip(&[-2])?.mul(&signs)?;
            transform(&cat(&[half, mirror], time)?, true)?.narrow(-1, 0, 1)?
        }
    };
    moved(&y, time, axis)
}

fn short_time_transform(call: &Call) -> Result<Tensor> {
    let (signal, window) = (call.tensor(0)?, call.optional(2)?);
    let signal = if signal.rank() == 2 { signal.unsqueeze(2)? } else { signal };
    let (len, stride) = (dims::<3>(&signal)?[1], bounded("frame_step", call.read_one(1)?, 1)?);
    let taps = bounded("frame_length", call.read_one_or(3, window.as_ref().map_or(len, Tensor::numel) as i64)?, 1)?;
    require!(taps <= len, Shape, "a frame of {taps} is longer than the signal's {len}");
    let frames = take_slices(
        &signal,
        1,
        &Slide { len, count: (len - taps) / stride + 1, taps, stride, ..Slide::UNIT }.positions()?,
    )?;
    let frames = window.map_or(Ok(frames.clone()), |window| frames.mul(&reshaped(&window, &[taps, 1])?))?;
    transform(&frames, false)?.narrow(2, 0, if call.flag("onesided", true)? { taps / 2 + 1 } else { taps })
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
    let (bands, len, rate) = (length(call.read_one(0)?)?, length(call.read_one(1)?)?, call.read_one::<f64>(2)?);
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
