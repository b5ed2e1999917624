//! Optimiser steps and the global norm, each over many arrays in one hand-off to the pool.

mod norm;
mod rules;

use std::ops::Range;

use smallvec::SmallVec;

use crate::pool::{self, Shared};
use crate::{ArrayMut, ArrayRef, Dtype, Result, convert, copy};

pub use norm::global_norm;
pub use rules::second_moment;
use rules::{Factors, Streams};

/// Elements that tasks are cut at, and that half floats are widened by.
const BLOCK: usize = 512;

/// How gradients move a parameter.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Rule {
    /// Gradient descent, with one moment unless `momentum` is 0. Decay is added to the gradient.
    Sgd {
        /// The share of its velocity that a parameter keeps.
        momentum: f64,
        /// Whether the step looks ahead along the velocity.
        nesterov: bool,
    },
    /// Adam, with two moments.
    Adam {
        /// The shares of the first and the second moment that are kept.
        betas: [f64; 2],
        /// Added to the root of the second moment.
        epsilon: f64,
        /// Whether decay shrinks the parameter directly, as in AdamW, instead of being added to the gradient.
        decoupled: bool,
    },
}

impl Rule {
    /// How many arrays of state each parameter has.
    pub fn moments(&self) -> usize {
        match *self {
            Self::Sgd { momentum, .. } => usize::from(momentum != 0.0),
            Self::Adam { .. } => 2,
        }
    }
}

/// The settings of one parameter in one step.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Step {
    /// The learning rate.
    pub rate: f64,
    /// The weight decay.
    pub decay: f64,
    /// How many updates the parameter has had, this one included.
    pub count: i64,
}

/// The dtype in which a parameter is updated and its moments are kept.
pub fn working_dtype(parameter: Dtype) -> Dtype {
    if parameter == Dtype::F64 || parameter.is_complex() { parameter } else { Dtype::F32 }
}

/// Whether a parameter's values are also kept in `f32`, so that updates too small for its own dtype add up.
pub fn has_master(parameter: Dtype) -> bool {
    matches!(parameter, Dtype::F16 | Dtype::BF16)
}

/// How many arrays a parameter of this dtype has: its values, its moments, and its master copy if it has one.
pub fn state_len(rule: &Rule, parameter: Dtype) -> usize {
    1 + rule.moments() + usize::from(has_master(parameter))
}

/// One parameter's arrays, and its place among the blocks of all.
struct Work {
    streams: Streams<u8>,
    /// The master copy before and after.
    master: Option<[Shared<f32>; 2]>,
    dtype: Dtype,
    len: usize,
    blocks: Range<usize>,
    factors: Factors,
}

/// Updates each parameter that has a step by its gradient times `scale`, and leaves the others as they are.
///
/// `old` and `new` hold the [`state_len`] arrays of each parameter in turn. All are contiguous, and one in `new` may be
/// the very array at its position in `old`. A gradient has its parameter's float dtype, and the moments and master copy
/// its [`working_dtype`].
pub fn update(
    rule: &Rule,
    scale: f64,
    steps: &[Option<Step>],
    gradients: &[ArrayRef],
    mut old: &[ArrayRef],
    mut new: &mut [ArrayMut],
) -> Result {
    let arrays: usize = gradients.iter().map(|gradient| state_len(rule, gradient.dtype())).sum();
    assert!(old.len() == arrays && new.len() == arrays && gradients.len() == steps.len());
    let mut works = SmallVec::<[Work; 8]>::with_capacity(steps.len());
    let mut blocks = 0;
    let mut last_factors: Option<(Step, Factors)> = None;
    for (&step, gradient) in steps.iter().zip(gradients) {
        let dtype = gradient.dtype();
        let len = gradient.layout().numel();
        let own = ..state_len(rule, dtype);
        let (old, new) = old.split_off(own).zip(new.split_off_mut(own)).expect("the arrays were counted");
        let fits = |x: ArrayRef, dtype| x.dtype() == dtype && x.layout().numel() == len && x.layout().is_dense();
        assert!(dtype.is_float() && gradient.layout().is_dense());
        let mut streams = Streams::all_at(Shared::new(gradient.address()));
        let mut master = None;
        for (role, (old, new)) in old.iter().zip(new).enumerate() {
            let dtype = if role == 0 { dtype } else { working_dtype(dtype) };
            assert!(fits(*old, dtype) && fits(new.view(), dtype), "state does not match its gradient");
            let addresses = [old.address(), new.address()];
            if step.is_none() && addresses[0] != addresses[1] {
                copy::copy(*old, new.reborrow())?;
            } else if role <= rule.moments() {
                [streams.old[role], streams.new[role]] = addresses.map(Shared::new);
            } else {
                master = Some(addresses.map(|address| Shared::new(address.cast())));
            }
        }
        let Some(step) = step else { continue };
        let factors = match last_factors {
            Some((last, factors)) if last == step => factors,
            _ => Factors::new(rule, scale, step),
        };
        last_factors = Some((step, factors));
        let first = blocks;
        blocks += len.div_ceil(BLOCK);
        works.push(Work { streams, master, dtype, len, blocks: first..blocks, factors });
    }
    pool::for_ranges(blocks, BLOCK * (2 + rule.moments()), |range| {
        let first = works.partition_point(|work| work.blocks.end <= range.start);
        for work in works[first..].iter().take_while(|work| work.blocks.start < range.end) {
            let element = |block: usize| (block.saturating_sub(work.blocks.start) * BLOCK).min(work.len);
            // SAFETY: the arrays were checked above, and the tasks' ranges of them are disjoint.
            unsafe { work.run(rule, element(range.start)..element(range.end)) };
        }
    });
    Ok(())
}

impl Work {
    /// # Safety
    /// Nothing else touches these elements of the arrays meanwhile.
    unsafe fn run(&self, rule: &Rule, range: Range<usize>) {
        // SAFETY: the streams hold `len` elements of these types; the caller vouches for the rest.
        unsafe {
            match self.dtype {
                Dtype::F32 => rules::run::<f32>(rule, &self.factors, self.streams.skip(range.start), range.len()),
                Dtype::F64 => rules::run::<f64>(rule, &self.factors, self.streams.skip(range.start), range.len()),
                _ => self.run_on_halves(rule, range),
            }
        }
    }

    /// # Safety
    /// As for [`Self::run`].
    unsafe fn run_on_halves(&self, rule: &Rule, range: Range<usize>) {
        let [old_master, new_master] = self.master.expect("half floats have a master copy");
        let (mut values, mut gradient, mut rounded) = ([0f32; BLOCK], [0f32; BLOCK], [0u16; BLOCK]);
        for start in range.clone().step_by(BLOCK) {
            let len = BLOCK.min(range.end - start);
            let halves = self.streams.skip::<u16>(start);
            let mut streams = self.streams.skip::<f32>(start);
            // SAFETY: the piece lies inside the range and fits the blocks on the stack; the moments are `f32`.
            unsafe {
                let stored = std::slice::from_raw_parts(halves.old[0].get(), len);
                let master = std::slice::from_raw_parts(old_master.get().add(start), len);
                convert::run(stored.as_ptr().cast(), self.dtype, values.as_mut_ptr().cast(), Dtype::F32, len);
                convert::run(master.as_ptr().cast(), Dtype::F32, rounded.as_mut_ptr().cast(), self.dtype, len);
                // A master that does not round to its value is out of date, as the parameter has been set since.
                for at in 0..len {
                    values[at] = if rounded[at] == stored[at] { master[at] } else { values[at] };
                }
                convert::run(halves.gradient.get().cast(), self.dtype, gradient.as_mut_ptr().cast(), Dtype::F32, len);
                streams.gradient = Shared::new(gradient.as_mut_ptr());
                streams.old[0] = Shared::new(values.as_mut_ptr());
                streams.new[0] = Shared::new(new_master.get().add(start));
                let updated = streams.new[0].get();
                rules::run(rule, &self.factors, streams, len);
                convert::run(updated.cast(), Dtype::F32, halves.new[0].get().cast(), self.dtype, len);
            }
        }
    }
}

#[cfg(test)]
mod tests;
