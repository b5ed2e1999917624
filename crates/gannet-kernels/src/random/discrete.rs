//! Integers, permutations, categories and dropout.

use super::for_groups;
use super::philox::{GROUP, Stream};
use crate::math::exp;
use crate::simd::{Float, Mask};
use crate::{ArrayMut, ArrayRef, Dtype, Error, Result, pool};

/// Sets each `out[i]` to a number below `count(i)`, with no bias, by Lemire's multiplication and rejection.
fn below(stream: Stream, out: &mut [u64], count: impl Fn(usize) -> u64 + Sync) -> Result {
    for_groups(out, GROUP / 2, |group, out| {
        let mut pending = u128::MAX >> (GROUP / 2 - out.len());
        for words in stream.attempts().map(|attempt| attempt.wide_words(group)) {
            let waiting = std::mem::take(&mut pending);
            for (i, (out, word)) in out.iter_mut().zip(words).enumerate() {
                if waiting.count_zeros() != 0 && waiting >> i & 1 == 0 {
                    continue;
                }
                let count = count(group * (GROUP / 2) + i);
                let product = u128::from(word) * u128::from(count);
                *out = (product >> 64) as u64;
                if (product as u64) < count && (product as u64) < count.wrapping_neg() % count {
                    pending |= 1 << i;
                }
            }
            if pending == 0 {
                break;
            }
        }
    })
}

/// Fills a dense `I64` array with numbers in `low..high`, which is not empty.
pub fn integers(stream: Stream, low: i64, high: i64, out: ArrayMut) -> Result {
    let out = out.into_slice::<u64>();
    let count = high.abs_diff(low);
    below(stream, out, |_| count)?;
    if low != 0 {
        for_groups(out, GROUP, |_, out| out.iter_mut().for_each(|out| *out = out.wrapping_add_signed(low)))?;
    }
    Ok(())
}

/// Fills a dense `I64` array with its own positions, in an order of which all are equally likely.
pub fn permutation(stream: Stream, out: ArrayMut) -> Result {
    let out = out.into_slice::<u64>();
    below(stream, out, |i| i as u64 + 1)?;
    for i in 0..out.len() {
        let place = out[i] as usize;
        out[i] = out[place];
        out[place] = i as u64;
    }
    Ok(())
}

/// Draws a position in each row of contiguous `F32` or `F64` `logits`, with the probabilities of their softmax.
pub fn categorical(stream: Stream, logits: ArrayRef, out: ArrayMut) -> Result {
    fn typed<T: Float>(stream: Stream, logits: &[T], out: &mut [i64]) -> Result {
        let width = logits.len() / out.len();
        pool::for_rows(out, 1, 12 * width + 200, |rows, out| {
            let (first, mut units) = (rows.start, [0.0; GROUP]);
            for (row, out) in rows.zip(out) {
                if row == first || row % GROUP == 0 {
                    stream.units(row / GROUP, &mut units);
                }
                *out = pick::<T>(&logits[row * width..][..width], units[row % GROUP])? as i64;
            }
            Ok(())
        })
    }
    match logits.dtype() {
        Dtype::F32 => typed::<f32>(stream, logits.as_slice(), out.into_slice()),
        _ => typed::<f64>(stream, logits.as_slice(), out.into_slice()),
    }
}

simd! {
    /// The position at which the cumulative probability passes `unit`. It is never one of probability 0.
    fn pick<T, V>(logits: &[T], unit: f64) -> Result<usize> {
        let impossible = V::constant(f64::NEG_INFINITY);
        let (mut peak, mut undefined) = (impossible, false);
        for at in (0..logits.len()).step_by(V::LANES) {
            let lanes = V::read_or(logits, at, impossible);
            undefined |= lanes.is_nan().any();
            peak = peak.max(lanes);
        }
        if undefined || !peak.largest().to_f64().is_finite() {
            return Err(Error::Domain("a row of logits holds NaN or infinity, or only negative infinity"));
        }
        let peak = V::splat(peak.largest());
        let mut weights = [T::ZERO; GROUP];
        let weigh = |piece: &[T], weights: &mut [T; GROUP]| {
            let mut total = V::constant(0.0);
            for at in (0..piece.len()).step_by(V::LANES) {
                let lanes = exp(V::read_or(piece, at, impossible) - peak);
                lanes.write(weights, at);
                total = total + lanes;
            }
            total.sum().to_f64()
        };
        let mut rest = unit * logits.chunks(GROUP).map(|piece| weigh(piece, &mut weights)).sum::<f64>();
        let mut chosen = 0;
        if logits.len() > GROUP {
            let mut left = rest;
            for (number, piece) in logits.chunks(GROUP).enumerate() {
                let total = weigh(piece, &mut weights);
                if total > 0.0 {
                    (chosen, rest, left) = (number * GROUP, left, left - total);
                }
                if left < 0.0 {
                    break;
                }
            }
            weigh(&logits[chosen..logits.len().min(chosen + GROUP)], &mut weights);
        }
        for (position, weight) in (chosen..logits.len()).zip(weights).filter(|(_, weight)| *weight > T::ZERO) {
            (chosen, rest) = (position, rest - weight.to_f64());
            if rest < 0.0 {
                break;
            }
        }
        Ok(chosen)
    }
}

/// Zeroes each element of a contiguous `F32` or `F64` array with probability `p < 1`, and divides the rest by `1 - p`.
pub fn dropout(stream: Stream, p: f64, input: ArrayRef, out: ArrayMut) -> Result {
    fn typed<T: Float>(stream: Stream, p: f64, input: &[T], out: &mut [T]) -> Result {
        let threshold = (p * 2f64.powi(32)).round() as u32;
        let scale = T::from_f64(1.0 / (1.0 - p));
        for_groups(out, GROUP, |group, out| {
            thin::<T>(&stream.words(group), threshold, scale, &input[group * GROUP..], out)
        })
    }
    match input.dtype() {
        Dtype::F32 => typed::<f32>(stream, p, input.as_slice(), out.into_slice()),
        _ => typed::<f64>(stream, p, input.as_slice(), out.into_slice()),
    }
}

simd! {
    /// The compiler vectorises this loop for each instruction set.
    fn thin<T, V>(words: &[u32; GROUP], threshold: u32, scale: T, input: &[T], out: &mut [T]) {
        for ((out, &x), &word) in out.iter_mut().zip(input).zip(words) {
            *out = if word >= threshold { x * scale } else { T::ZERO };
        }
    }
}
