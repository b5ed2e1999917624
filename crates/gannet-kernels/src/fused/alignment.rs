//! Connectionist temporal classification: the sum over all ways to align labels with frames.
//!
//! A row's states are its labels with a blank before, between and after them. A path starts in one of the first two, ends
//! in one of the last two, and at each frame stays, moves on by one, or skips a blank. Sums are logarithms in `f64`.

use crate::buffer::Scratch;
use crate::math::{exp, log};
use crate::simd::Float;
use crate::{ArrayMut, ArrayRef, Result, pool};

const NEVER: f64 = f64::NEG_INFINITY;
/// The time for one state at one frame, in the pool's units.
const COST: usize = 30;

/// A batch of rows. All arrays are row-major.
#[derive(Clone, Copy)]
pub struct Alignments<'a> {
    /// `[batch, frames, states]`: the log probability of each state's class, in `F32` or `F64`.
    pub emissions: ArrayRef<'a>,
    /// `[batch, states]`, in the same dtype: 0 where a path may skip into a state, and else -∞.
    pub skips: ArrayRef<'a>,
    /// `[batch]`: the `I64` number of frames that count.
    pub frames: ArrayRef<'a>,
    /// `[batch]`: the `I64` number of labels that count.
    pub labels: ArrayRef<'a>,
}

/// One row, cut to the frames and states that count.
struct Row<'a, T> {
    emissions: &'a [T],
    /// From one frame's emissions to the next.
    stride: usize,
    frames: usize,
    states: usize,
    /// With two more that are -∞.
    skips: Scratch<f64>,
}

impl<'a, T: Float> Row<'a, T> {
    fn new(batch: Alignments<'a>, row: usize) -> Result<Self> {
        let &[_, longest, stride] = batch.emissions.shape() else { panic!("emissions have three axes") };
        let count = |counts: ArrayRef, most: usize| counts.as_slice::<i64>()[row].clamp(0, most as i64) as usize;
        let states = 2 * count(batch.labels, stride / 2) + 1;
        let mut skips = Scratch::new(states + 2)?;
        skips.fill(NEVER);
        widen(&batch.skips.as_slice::<T>()[row * stride..], &mut skips[..states]);
        let emissions = &batch.emissions.as_slice()[row * longest * stride..];
        Ok(Self { emissions, stride, frames: count(batch.frames, longest), states, skips })
    }

    fn add_emissions(&self, frame: usize, sums: &mut [f64]) {
        let emissions = &self.emissions[frame * self.stride..][..self.states];
        sums.iter_mut().zip(emissions).for_each(|(sum, emission)| *sum += emission.to_f64());
    }

    /// The log probability of all paths. `visit` is shown that of reaching each state at each frame.
    fn forward(&self, mut visit: impl FnMut(usize, &[f64])) -> Result<f64> {
        // Two states that are never reached stand before the first.
        let (mut reached, mut next) = (Scratch::new(self.states + 2)?, Scratch::new(self.states)?);
        reached.fill(NEVER);
        reached[2] = 0.0;
        for frame in 0..self.frames {
            merge::<f64>([&reached[2..], &reached[1..], &reached], &self.skips, &mut next);
            self.add_emissions(frame, &mut next);
            visit(frame, &next);
            reached[2..].copy_from_slice(&next);
        }
        let (ends, mut total) = (&reached[self.states..], [0.0]);
        merge::<f64>([ends, &ends[1..], &[NEVER]], &[NEVER], &mut total);
        Ok(total[0])
    }

    /// Writes `factor` times the share of all paths that is in each state at each frame.
    fn shares(&self, factor: f64, out: &mut [T]) -> Result {
        let states = self.states;
        let mut reached = Scratch::<f64>::new(self.frames * states)?;
        let total = self.forward(|frame, sums| reached[frame * states..][..states].copy_from_slice(sums))?;
        out.fill(T::ZERO);
        if total == NEVER {
            return Ok(());
        }
        // The log probability of finishing from each state, before and after its own emission.
        let (mut later, mut rest) = (Scratch::new(states + 2)?, Scratch::new(states)?);
        later.fill(NEVER);
        later[states - 1] = 0.0;
        for frame in (0..self.frames).rev() {
            merge::<f64>([&later, &later[1..], &later[2..]], &self.skips[2..], &mut rest);
            let shares = &mut reached[frame * states..][..states];
            exponentiate::<f64>(shares, &rest, total);
            out[frame * self.stride..]
                .iter_mut()
                .zip(shares)
                .for_each(|(slot, share)| *slot = T::from_f64(*share * factor));
            self.add_emissions(frame, &mut rest);
            later[..states].copy_from_slice(&rest);
        }
        Ok(())
    }
}

fn widen<T: Float>(source: &[T], target: &mut [f64]) {
    target.iter_mut().zip(source).for_each(|(slot, value)| *slot = value.to_f64());
}

simd! {
    /// `out = log(e^stays + e^moves + e^(skips + allowed))`.
    fn merge<T, V>(sources: [&[T]; 3], allowed: &[T], out: &mut [T]) {
        let [stays, moves, skips] = sources;
        for at in (0..out.len()).step_by(V::LANES) {
            let a = V::read(stays, at);
            let b = V::read(moves, at);
            let c = V::read(skips, at) + V::read(allowed, at);
            let shift = a.max(b).max(c).max(V::constant(f64::MIN));
            (log(exp(a - shift) + exp(b - shift) + exp(c - shift)) + shift).write(out, at);
        }
    }
}

simd! {
    /// `sums = e^(sums + rest - total)`.
    fn exponentiate<T, V>(sums: &mut [T], rest: &[T], total: T) {
        for at in (0..sums.len()).step_by(V::LANES) {
            exp(V::read(sums, at) + V::read(rest, at) - V::splat(total)).write(sums, at);
        }
    }
}

/// The negative log probability of each row's labels; +∞ if it has too few frames for them.
pub fn ctc_loss(batch: Alignments, out: ArrayMut) -> Result {
    fn typed<T: Float>(batch: Alignments, out: ArrayMut) -> Result {
        let cost = COST * batch.emissions.shape()[1..].iter().product::<usize>();
        pool::for_rows(out.into_slice::<T>(), 1, cost, |rows, losses| {
            for (row, loss) in rows.zip(losses) {
                *loss = T::from_f64(0.0 - Row::<T>::new(batch, row)?.forward(|_, _| {})?);
            }
            Ok(())
        })
    }
    by_float!(out.dtype(), typed(batch, out))
}

/// The gradient of the emissions, given that of each row's loss. A row whose loss is infinite gets zeros.
pub fn ctc_loss_backward(batch: Alignments, grad: ArrayRef, out: ArrayMut) -> Result {
    fn typed<T: Float>(batch: Alignments, grad: ArrayRef, out: ArrayMut) -> Result {
        let len = batch.emissions.shape()[1..].iter().product::<usize>();
        let grad = grad.as_slice::<T>();
        pool::for_rows(out.into_slice::<T>(), len, 2 * COST * len, |rows, out| {
            let mut rows = rows.zip(out.chunks_exact_mut(len));
            rows.try_for_each(|(row, out)| Row::new(batch, row)?.shares(-grad[row].to_f64(), out))
        })
    }
    by_float!(out.dtype(), typed(batch, grad, out))
}
