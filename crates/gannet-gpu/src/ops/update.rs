//! Optimiser steps and the global norm. Counts, rates and norms stay on the device, so a step reads nothing back.

use std::ops::Range;

use gannet_kernels::math::Function;
use gannet_kernels::reduce::Fold;
use gannet_kernels::update::Rule;

use super::{copy, reduce};
use crate::ir::{self, Buffer, Local, Type, Value};
use crate::{Array, Result, Script};

/// What the first launch leaves for each counter.
const RATE: u32 = 0;
const CLIPPING: u32 = 1;
const FIRST_CORRECTION: u32 = 2;
const ROOT_OF_SECOND_CORRECTION: u32 = 3;
const FACTORS: u32 = 4;

/// What the parameters of one step share.
pub struct Shared<'a> {
    /// How gradients move a parameter.
    pub rule: &'a Rule,
    /// The `I64` counts of updates, before and after.
    pub counts: [Array; 2],
    /// The learning rate.
    pub rate: Array,
    /// The limit on the gradients' norm, and that norm.
    pub clip: Option<(f64, Array)>,
}

/// One parameter. All its arrays are contiguous.
pub struct Parameter<'a> {
    /// The place of its count, which is not 0.
    pub counter: usize,
    /// What it multiplies the rate by.
    pub rate_scale: f64,
    /// Its weight decay.
    pub decay: f64,
    /// Its gradient.
    pub gradient: Array,
    /// Its values, and then its moments.
    pub old: &'a [Array],
    /// The same after the step; each may be the very array in `old`.
    pub new: &'a [Array],
}

/// Raises count 0 and those of `parameters`, which rise, and updates each parameter.
pub fn update(script: &mut Script, shared: &Shared, parameters: &[Parameter]) -> Result {
    let [old, new] = shared.counts;
    let factors = script.scratch(shared.rate.dtype, &[old.numel(), FACTORS as usize])?;
    if old != new && parameters.len() + 1 < old.numel() {
        copy::copy(script, old, new)?;
    }
    let counters: Vec<_> = [0].into_iter().chain(parameters.iter().map(|parameter| parameter.counter)).collect();
    for run in counters.chunk_by(|a, b| a + 1 == *b) {
        count(script, shared, run[0]..run[0] + run.len(), factors)?;
    }
    parameters.iter().try_for_each(|parameter| step(script, shared.rule, parameter, factors))
}

fn count(script: &mut Script, shared: &Shared, counters: Range<usize>, factors: Array) -> Result {
    script.for_each("count_updates", counters.len(), |index| {
        let (counter, ty) = (ir::size(counters.start) + index, Type::of(factors.dtype));
        let count = Buffer::new(shared.counts[0]).load(counter).min(Value::constant(f64::MAX, Type::I64) - 1) + 1;
        Buffer::new(shared.counts[1]).store(counter, count);
        let one = Value::constant(1.0, ty);
        let clipping = shared.clip.map_or(one, |(limit, norm)| {
            let share = ir::number(limit, ty) / (Buffer::new(norm).load(0).to(ty) + 1e-6);
            // The NaN of a broken gradient is passed on.
            share.gt(1.0).select(one, share)
        });
        // `1 - beta^count`, without the cancellation that `f32` could not afford.
        let correction =
            |beta: f64| -(ir::number(beta.ln().max(-1e4), ty) * count.max(1).to(ty)).call(Function::Expm1, &[]);
        let [first, second] = if let Rule::Adam { betas, .. } = shared.rule { betas.map(correction) } else { [one; 2] };
        let (factors, rate) = (Buffer::new(factors), Buffer::new(shared.rate).load(0));
        for (at, value) in
            [(RATE, rate), (CLIPPING, clipping), (FIRST_CORRECTION, first), (ROOT_OF_SECOND_CORRECTION, second.sqrt())]
        {
            factors.store(counter * FACTORS + at, value);
        }
    })
}

fn step(script: &mut Script, rule: &Rule, parameter: &Parameter, factors: Array) -> Result {
    script.for_each("update", parameter.gradient.numel(), |index| {
        let ty = Type::of(parameter.gradient.dtype);
        let (factors, first_factor) = (Buffer::new(factors), ir::size(parameter.counter) * FACTORS);
        let (factor, number) = (|at: u32| factors.load(first_factor + at).to(ty), |value: f64| ir::number(value, ty));
        let old: Vec<_> = parameter.old.iter().map(|&array| Buffer::new(array).load(index)).collect();
        let (rate, decay) = (factor(RATE) * number(parameter.rate_scale), number(parameter.decay));
        let mut gradient = Buffer::new(parameter.gradient).load(index) * factor(CLIPPING);
        if parameter.decay != 0.0 && !matches!(rule, Rule::Adam { decoupled: true, .. }) {
            gradient = old[0].mul_add(decay, gradient);
        }
        let new = match *rule {
            Rule::Sgd { momentum: 0.0, .. } => vec![gradient.mul_add(-rate, old[0])],
            Rule::Sgd { momentum, nesterov } => {
                let velocity = old[1].mul_add(number(momentum), gradient);
                let direction = if nesterov { velocity.mul_add(number(momentum), gradient) } else { velocity };
                vec![direction.mul_add(-rate, old[0]), velocity]
            }
            Rule::Adam { betas: [beta1, beta2], epsilon, decoupled } => {
                // The CPU's floor and ceiling: an epsilon of 0 divides by no zero, and a moment can recover.
                let (floor, ceiling) = if ty == Type::F64 { (1e-140, f64::MAX) } else { (1e-16, 1e38) };
                let size = gradient.abs().lt(floor).select(Value::constant(floor, ty), gradient);
                let first = old[1].mul_add(number(beta1), gradient * number(1.0 - beta1));
                let second = old[2].mul_add(number(beta2), (size * number(1.0 - beta2)).pin() * size);
                let second = second.gt(ceiling).select(Value::constant(ceiling, ty), second);
                let root = factor(ROOT_OF_SECOND_CORRECTION);
                let direction = first / number(epsilon).mul_add(root, second.sqrt());
                let kept = if decoupled { old[0].mul_add(-rate * decay, old[0]) } else { old[0] };
                vec![direction.mul_add(-rate * root / factor(FIRST_CORRECTION), kept), first, second]
            }
        };
        parameter.new.iter().zip(new).for_each(|(&array, value)| Buffer::new(array).store(index, value));
    })
}

/// The root of the sum of the squares of all elements of these contiguous float arrays.
pub fn global_norm(script: &mut Script, arrays: &[Array], norm: Array) -> Result {
    const THREADS: u32 = 256;
    const PIECE: usize = 32 * THREADS as usize;
    let (pieces, ty) = (|array: &Array| array.numel().div_ceil(PIECE), Type::of(norm.dtype));
    let sums = script.scratch(norm.dtype, &[arrays.iter().map(pieces).sum()])?;
    let (mut rest, mut done): (Vec<_>, _) =
        (arrays.iter().rev().filter(|array| array.numel() > 0).copied().collect(), 0);
    while !rest.is_empty() {
        // As many arrays to a launch as any device can bind, since most are small.
        let mut bindings = 0;
        let fits = |array: &&Array| {
            let is_first = bindings == 0;
            bindings += script.capabilities().bindings_for(script.slots()[array.slot].bytes);
            is_first || bindings < 8
        };
        let count = rest.iter().rev().take_while(fits).count();
        let batch = rest.split_off(rest.len() - count);
        let groups = batch.iter().map(pieces).sum();
        script.launch("sum_squares", groups, THREADS, || {
            let (sum, mut first) = (Local::new(Value::constant(0.0, ty)), 0);
            for array in &batch {
                let (piece, buffer) = (ir::group() - ir::size(first), Buffer::new(*array));
                let end = piece
                    .lt(ir::size(pieces(array)))
                    .select(((piece + 1) * PIECE as u32).min(ir::size(array.numel())), 0);
                ir::for_range(piece * PIECE as u32 + ir::thread(), end, THREADS, |index| {
                    let element = buffer.load(index).to(ty);
                    sum.set(element.mul_add(element, sum.get()));
                });
                first += pieces(array);
            }
            let [total] = ir::across(THREADS, 1, [sum.get()], |[a], [b]| [a + b]);
            ir::when(ir::thread().eq(0), || Buffer::new(sums).store(ir::size(done) + ir::group(), total));
        })?;
        done += groups;
    }
    if done == 0 {
        return copy::fill(script, 0.0, norm);
    }
    let folds = reduce::Folds { count: 1, len: done, along_memory: true };
    let finish = |_, total: Value| Buffer::new(norm).store(0, total.sqrt());
    reduce::fold(script, (Fold::Sum, norm.dtype), folds, &|_, index| Buffer::new(sums).load(index), &finish)
}
