//! Optimiser steps and the global norm. Counts, rates and norms stay on the device, so a step reads nothing back.

use std::ops::Range;

use gannet_kernels::math::Function;
use gannet_kernels::update::{Rule, second_moment};

use super::elementwise::elementwise;
use super::{copy, reduce};
use crate::ir::{self, Buffer, Exact, Local, Type, Value};
use crate::{Array, Result, Script};

/// What the first launch leaves for each counter.
const RATE: u32 = 0;
const CLIPPING: u32 = 1;
const FIRST_CORRECTION: u32 = 2;
const ROOT_OF_SECOND_CORRECTION: u32 = 3;
/// 1 if the parameter is updated, else 0.
const IS_DUE: u32 = 4;
const FACTORS: u32 = 5;

/// What is added to the gradients' norm before the limit is divided by it, as in PyTorch.
const CLIP_EPSILON: f64 = 1e-6;
/// What stands for the logarithm of a beta of 0, so that no product with it is NaN.
const LEAST_LOG_BETA: f64 = -1e4;

/// What the parameters of one step share.
pub struct Shared<'a> {
    /// How gradients move a parameter.
    pub rule: &'a Rule,
    /// The `I64` counts of updates, before and after.
    pub counts: [Array; 2],
    /// The `I64` count of skipped steps, before and after.
    pub skipped: [Array; 2],
    /// The learning rate.
    pub rate: Array,
    /// The limit on the gradients' norm.
    pub clip: Option<f64>,
    /// Whether the parameter of each counter, from 1 on, takes part. Without it, all that are given do.
    pub used: Option<Array>,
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
    /// Its values, its moments, and its master copy if it has one.
    pub old: &'a [Array],
    /// The same after the step; each may be the very array in `old`.
    pub new: &'a [Array],
}

/// Increments count 0 and those of `parameters`, which are in ascending order, and updates each parameter. If a
/// gradient is not finite, it only counts the step as skipped. After a [failure](ir::has_failed) it changes nothing.
pub fn update(script: &mut Script, shared: &Shared, parameters: &[Parameter]) -> Result {
    let [old, new] = shared.counts;
    let factors = script.scratch(shared.rate.dtype, &[old.numel(), FACTORS as usize])?;
    let norm = script.scratch(shared.rate.dtype, &[])?;
    global_norm(script, &parameters.iter().map(|parameter| parameter.gradient).collect::<Vec<_>>(), norm)?;
    if old != new && parameters.len() + 1 < old.numel() {
        copy::copy(script, old, new)?;
    }
    let counters: Vec<_> = [0].into_iter().chain(parameters.iter().map(|parameter| parameter.counter)).collect();
    for run in counters.chunk_by(|a, b| a + 1 == *b) {
        count(script, shared, run[0]..run[0] + run.len(), norm, factors)?;
    }
    parameters.iter().try_for_each(|parameter| step(script, shared.rule, parameter, factors))
}

fn count(script: &mut Script, shared: &Shared, counters: Range<usize>, norm: Array, factors: Array) -> Result {
    script.for_each("count_updates", counters.len(), |index| {
        let counter = ir::size(counters.start) + index;
        let ty = Type::of(factors.dtype);
        let norm = Buffer::new(norm).load(0);
        let is_finite = norm.lt(f64::INFINITY);
        let is_used = shared.used.map_or(true.into(), |used| Buffer::new(used).load(counter.max(1) - 1).to(ty).ne(0));
        let is_healthy = !ir::has_failed();
        let is_due = is_healthy & is_finite & (is_used | counter.eq(0));
        let increment = |[old, new]: [Array; 2], at: Value, by: Value| {
            let count = Buffer::new(old).load(at).min(Value::constant(f64::MAX, Type::I64) - 1) + by.to(Type::I64);
            Buffer::new(new).store(at, count);
            count
        };
        let count = increment(shared.counts, counter, is_due);
        ir::when(counter.eq(0), || _ = increment(shared.skipped, counter, is_healthy & !is_finite));
        let one = Value::constant(1.0, ty);
        let clipping = shared.clip.map_or(one, |limit| {
            let share = ir::number(limit, ty) / (norm + CLIP_EPSILON);
            share.gt(1.0).select(one, share)
        });
        // `1 - beta^count`, without the cancellation that `f32` could not afford.
        let correction = |beta: f64| {
            -(ir::number(beta.ln().max(LEAST_LOG_BETA), ty) * count.max(1).to(ty)).call(Function::Expm1, &[])
        };
        let [first, second] = if let Rule::Adam { betas, .. } = shared.rule { betas.map(correction) } else { [one; 2] };
        let factors = Buffer::new(factors);
        let rate = Buffer::new(shared.rate).load(0);
        for (at, value) in [
            (RATE, rate),
            (CLIPPING, clipping),
            (FIRST_CORRECTION, first),
            (ROOT_OF_SECOND_CORRECTION, second.sqrt()),
            (IS_DUE, is_due.to(ty)),
        ] {
            factors.store(counter * FACTORS + at, value);
        }
    })
}

fn step(script: &mut Script, rule: &Rule, parameter: &Parameter, factors: Array) -> Result {
    let inputs = [parameter.old, &[parameter.gradient]].concat();
    elementwise(script, "update", parameter.gradient.numel(), [&inputs, parameter.new], || {
        let factors = Buffer::new(factors);
        let first = ir::size(parameter.counter) * FACTORS;
        let ty = Type::of(parameter.gradient.dtype);
        let factors: [_; FACTORS as usize] = std::array::from_fn(|at| factors.load(first + at as u32).to(ty));
        let inputs = &inputs;
        move |bits: &[Value]| {
            let values: Vec<_> = bits.iter().zip(inputs).map(|(&bits, input)| ir::decode(bits, input.dtype)).collect();
            let (&gradient, old) = values.split_last().expect("there is the gradient");
            let new = updated(rule, parameter, &factors, gradient, old);
            let is_due = factors[IS_DUE as usize].ne(0);
            let kept =
                |((new, array), &old): ((Value, &Array), &Value)| is_due.select(ir::encode(new, array.dtype), old);
            new.into_iter().zip(parameter.new).zip(bits).map(kept).collect()
        }
    })
}

/// An element of a parameter, of its moments and of its master copy after a step.
fn updated(rule: &Rule, parameter: &Parameter, factors: &[Value], gradient: Value, old: &[Value]) -> Vec<Value> {
    let ty = gradient.ty;
    let factor = |at: u32| factors[at as usize];
    let number = |value: f64| ir::number(value, ty);
    let rate = factor(RATE) * number(parameter.rate_scale);
    let decay = number(parameter.decay);
    let master = old.get(1 + rule.moments());
    // A master that does not round to its value is out of date, as the parameter has been set since.
    let is_current = |master: Value| master.cast(parameter.gradient.dtype).to(ty).eq(old[0]);
    let value = master.map_or(old[0], |&master| is_current(master).select(master, old[0]));
    let mut gradient = gradient * factor(CLIPPING);
    if parameter.decay != 0.0 && !matches!(rule, Rule::Adam { decoupled: true, .. }) {
        gradient = value.mul_add(decay, gradient);
    }
    let mut new = match *rule {
        Rule::Sgd { momentum: 0.0, .. } => vec![gradient.mul_add(-rate, value)],
        Rule::Sgd { momentum, nesterov } => {
            let velocity = old[1].mul_add(number(momentum), gradient);
            let direction = if nesterov { velocity.mul_add(number(momentum), gradient) } else { velocity };
            vec![direction.mul_add(-rate, value), velocity]
        }
        Rule::Adam { betas: [beta1, beta2], epsilon, decoupled } => {
            let first = old[1].mul_add(number(beta1), gradient * number(1.0 - beta1));
            let operands = [old[2], gradient, number(beta2), number(1.0 - beta2)];
            let [second, size] =
                if ty == Type::F64 { second_moment_in::<true>(operands) } else { second_moment_in::<false>(operands) };
            let root = factor(ROOT_OF_SECOND_CORRECTION);
            let direction = first / number(epsilon).mul_add(root, size);
            let kept = if decoupled { value.mul_add(-rate * decay, value) } else { value };
            vec![direction.mul_add(-rate * root / factor(FIRST_CORRECTION), kept), first, second]
        }
    };
    if master.is_some() {
        new.push(new[0]);
    }
    new
}

fn second_moment_in<const DOUBLE: bool>(operands: [Value; 4]) -> [Value; 2] {
    let [old, gradient, keep, share] = operands.map(Exact::<DOUBLE>);
    second_moment(old, gradient, [keep, share]).map(|result| result.0)
}

/// The root of the sum of the squares of all elements of these contiguous float arrays. The sum is also taken in
/// larger units, in case it overflows.
pub fn global_norm(script: &mut Script, arrays: &[Array], norm: Array) -> Result {
    let ty = Type::of(norm.dtype);
    let sums = script.scratch(norm.dtype, &[arrays.iter().map(pieces).sum(), 2])?;
    let mut rest: Vec<_> = arrays.iter().rev().filter(|array| array.numel() > 0).copied().collect();
    let mut done = 0;
    while !rest.is_empty() {
        let count = bindable(script, rest.iter().rev());
        let batch = rest.split_off(rest.len() - count);
        sum_squares(script, &batch, sums, done)?;
        done += batch.iter().map(pieces).sum::<usize>();
    }
    if done == 0 {
        return copy::fill(script, 0.0, norm);
    }
    let folds = reduce::Folds { count: 1, len: done, along_memory: true };
    let load = |_, piece: Value| [0, 1].map(|at: u32| Buffer::new(sums).load(piece * 2 + at));
    let finish = |_, [plain, scaled]: [Value; 2]| {
        Buffer::new(norm).store(0, plain.lt(f64::INFINITY).select(plain.sqrt(), scaled.sqrt().pin() * large_unit(ty)));
    };
    reduce::Folder { dtypes: [norm.dtype; 2], identity: [0.0; 2], combine: &add_pairs }
        .run(script, folds, &load, &finish)
}

/// The threads of a group that sums squares, and the elements of its piece of an array.
const THREADS: u32 = 256;
const PIECE: usize = 32 * THREADS as usize;

fn pieces(array: &Array) -> usize {
    array.numel().div_ceil(PIECE)
}

/// The unit of the second sum, in which the square of any float of this type is finite.
fn large_unit(ty: Type) -> f64 {
    2f64.powi(if ty == Type::F64 { 514 } else { 66 })
}

fn add_pairs(a: [Value; 2], b: [Value; 2]) -> [Value; 2] {
    [a[0] + b[0], a[1] + b[1]]
}

/// How many of `arrays` go into one launch, since most are small: as many as any device can bind, and at least one.
fn bindable<'a>(script: &Script, arrays: impl Iterator<Item = &'a Array>) -> usize {
    const BINDINGS_OF_EVERY_DEVICE: usize = 8;
    let mut bindings = 0;
    let fits = |array: &&Array| {
        let is_first = bindings == 0;
        bindings += script.capabilities().bindings_for(script.slots()[array.slot].bytes);
        is_first || bindings < BINDINGS_OF_EVERY_DEVICE
    };
    arrays.take_while(fits).count()
}

/// Writes both sums of squares for each piece of `arrays`, to the rows of `sums` from `first_row` on.
fn sum_squares(script: &mut Script, arrays: &[Array], sums: Array, first_row: usize) -> Result {
    let ty = Type::of(sums.dtype);
    script.launch("sum_squares", arrays.iter().map(pieces).sum(), THREADS, || {
        let partial = [(); 2].map(|()| Local::new(Value::constant(0.0, ty)));
        let mut first = 0;
        for array in arrays {
            let piece = ir::group() - ir::size(first);
            let buffer = Buffer::new(*array);
            let is_own = piece.lt(ir::size(pieces(array)));
            let end = is_own.select(((piece + 1) * PIECE as u32).min(ir::size(array.numel())), 0);
            ir::for_range(piece * PIECE as u32 + ir::thread(), end, THREADS, |index| {
                let element = buffer.load(index).to(ty);
                for (sum, term) in partial.iter().zip([element, (element * (1.0 / large_unit(ty))).pin()]) {
                    sum.set(term.mul_add(term, sum.get()));
                }
            });
            first += pieces(array);
        }
        let totals = ir::across(THREADS, 1, partial.map(Local::get), add_pairs);
        ir::when(ir::thread().eq(0), || {
            let place = (ir::size(first_row) + ir::group()) * 2;
            Buffer::new(sums).store(place, totals[0]);
            Buffer::new(sums).store(place + 1, totals[1]);
        });
    })
}
