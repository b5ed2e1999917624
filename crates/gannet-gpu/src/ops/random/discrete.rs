//! Integers, permutations, categories and dropout.

use gannet_kernels::Dtype;
use gannet_kernels::reduce::Fold;

use super::ATTEMPTS;
use super::philox::{Stream, fill_by_blocks};
use crate::ir::{self, Buffer, Local, Type, Value};
use crate::ops::copy::{fill, generate};
use crate::ops::lane::{Lane, lanes_of};
use crate::ops::reduce::fold;
use crate::ops::rows::{Rows, probability};
use crate::ops::scan::Scanner;
use crate::ops::sort::Sort;
use crate::{Array, Result, Script};

/// The four words of the product of two numbers of two words, the lowest first.
fn full_product(a: [Value; 2], b: [Value; 2]) -> [Value; 4] {
    let widened = |word: Value| word.to(Type::I64);
    let product = |a: Value, b: Value| Value::join(a * b, a.mul_high(b));
    // None of these sums passes 64 bits.
    let inner = product(a[1], b[0]) + widened(a[0].mul_high(b[0]));
    let middle = product(a[0], b[1]) + widened(inner.to(Type::U32));
    let upper = product(a[1], b[1]) + widened(inner.high()) + widened(middle.high());
    [a[0] * b[0], middle.to(Type::U32), upper.to(Type::U32), upper.high()]
}

/// The `I64` below `count` at `position`, by Lemire's multiplication. `is_biased` judges the product's lower half.
fn below(stream: Stream, position: Value, count: [Value; 2], is_biased: impl Fn([Value; 2]) -> Value) -> Value {
    let drawn = Local::new(Value::constant(0.0, Type::I64));
    ir::for_range(0, ATTEMPTS, 1, |attempt| {
        let product = full_product(stream.attempt(attempt).wide(position), count);
        drawn.set(Value::join(product[2], product[3]));
        ir::leave_if(!is_biased([product[0], product[1]]));
    });
    drawn.get()
}

/// Fills an `I64` array with numbers in `low..high`, which is not empty.
pub fn integers(script: &mut Script, state: Array, low: i64, high: i64, output: Array) -> Result {
    let count = high.abs_diff(low);
    let words = |long: u64| [long as u32, (long >> 32) as u32].map(ir::word);
    generate(script, "integers", output.numel(), &[output], |position| {
        let spare = words(count.wrapping_neg() % count);
        let is_biased = |[low, high]: [Value; 2]| high.lt(spare[1]) | (high.eq(spare[1]) & low.lt(spare[0]));
        vec![below(Stream::of(state), position, words(count), is_biased) + ir::long(low)]
    })
}

/// The slot up to `step` to which that step of a shuffle writes its own number.
fn target_of(state: Array, step: Value) -> Value {
    let count = step + 1;
    let is_biased = |[low, high]: [Value; 2]| {
        let biased = Local::new(false.into());
        ir::when(high.eq(0) & low.lt(count), || {
            // 2^64 modulo the count, from 2^32 modulo it.
            let (root, count) = ((-count % count).to(Type::I64), count.to(Type::I64));
            biased.set(low.to(Type::I64).lt(root * root - root * root / count * count));
        });
        biased.get()
    };
    below(Stream::of(state), step, [count, ir::word(0)], is_biased).to(Type::I32)
}

/// Fills an `I64` array with the CPU's shuffle of its own positions.
///
/// There step `i` moves what its target holds to slot `i`, and writes `i` to the target. So a slot ends with the last
/// step that aimed at it, or else with what its own step found: the step before that had the same target, or else
/// what the target's own step found, and so on down a chain whose length is about the logarithm of the array's.
pub fn permutation(script: &mut Script, state: Array, output: Array) -> Result {
    let len = output.numel();
    let mut table = || script.scratch(Dtype::I32, &[len]);
    let [targets, sorted_targets, sorted_steps, previous, last] = [table()?, table()?, table()?, table()?, table()?];
    let load = |table, at: Value| Buffer::new(table).load(at);
    let store = |table, at, x| Buffer::new(table).store(at, x);
    generate(script, "shuffle_targets", len, &[targets], |step| vec![target_of(state, step)])?;
    let sort = Sort { rows: 1, len, keep: len, keys: Dtype::I32 };
    sort.run(script, &|_, step| load(targets, step), &|_, rank, [target, step]| {
        store(sorted_targets, rank, target);
        store(sorted_steps, rank, step);
    })?;
    fill(script, -1.0, last)?;
    script.for_each("shuffle_links", len, |rank| {
        let (target, step) = (load(sorted_targets, rank), load(sorted_steps, rank));
        let before = rank.max(1) - 1;
        let after = (rank + 1).min(ir::size(len - 1));
        let shares_target = |other: Value| other.ne(rank) & load(sorted_targets, other).eq(target);
        store(previous, step.to(Type::U32), shares_target(before).select(load(sorted_steps, before), -1.0));
        ir::when(!shares_target(after), || store(last, target.to(Type::U32), step));
    })?;
    script.for_each("shuffle", len, |slot| {
        let found = Local::new(load(last, slot));
        let step = Local::new(slot);
        ir::repeat(|| {
            ir::leave_if(found.get().ge(0));
            found.set(load(previous, step.get()));
            step.set(load(targets, step.get()).to(Type::U32));
        });
        store(output, slot, found.get());
    })
}

/// Draws a position in each row of row-major `F32` or `F64` `logits`, with the probabilities of their softmax.
pub fn categorical(script: &mut Script, state: Array, logits: Array, output: Array) -> Result {
    let rows @ Rows { count, width, dtype } = Rows::of(logits, logits.numel() / output.numel());
    let [peaks, units] = [script.scratch(dtype, &[count])?, script.scratch(dtype, &[count])?];
    rows.run(script, "categorical", &|row| {
        let peak = row.largest(&Buffer::new(logits));
        row.once(|| {
            ir::check(peak.abs().lt(f64::INFINITY), "a row of logits holds NaN or infinity, or only negative infinity");
            Buffer::new(peaks).store(row.number, peak);
            Buffer::new(units).store(row.number, Stream::of(state).fine_unit(row.number, peak.ty));
        });
    })?;
    let sums = script.scratch(dtype, &[count, width])?;
    let lanes = lanes_of([count, width, 1]);
    let weight = |row: Value, column: Value| {
        probability(Buffer::new(logits).load(row * ir::size(width) + column) - Buffer::new(peaks).load(row))
    };
    Scanner { dtype, identity: [0.0], combine: &|[a], [b]| [a + b] }.run(
        script,
        lanes,
        &|row| row,
        &|&row, column| [weight(row, column)],
        &|&row, column, [_, [sum]]| Lane::new(sums, 1, row).store(column, sum),
    )?;
    // Of the possible positions the first whose sum passes the mark wins, or the last if rounding leaves none.
    let merit = |row: Value, column: Value| {
        let sums = Lane::new(sums, 1, row);
        let from_end = (ir::size(width) - column).to(Type::I32);
        let passes = sums.load(column).gt(Buffer::new(units).load(row) * sums.load(ir::size(width - 1)));
        weight(row, column).gt(0).select(passes.select(from_end, -from_end), -ir::size(width).to(Type::I32))
    };
    fold(script, (Fold::Max, Dtype::I32), lanes, &merit, &|row, merit| {
        Buffer::new(output).store(row, ir::size(width).to(Type::I32) - merit.max(-merit));
    })
}

/// Zeroes each element of a row-major `F32` or `F64` array with probability `p < 1`, and divides the rest by `1 - p`.
pub fn dropout(script: &mut Script, state: Array, p: f64, input: Array, output: Array) -> Result {
    let threshold = (p * 2f64.powi(32)).round() as u32;
    let thinned = |position: Value, word: Value| {
        let x = Buffer::new(input).load(position);
        word.ge(ir::word(threshold)).select(x * ir::number(1.0 / (1.0 - p), x.ty), 0)
    };
    fill_by_blocks(script, "dropout", output, |block| Stream::of(state).words(block), thinned)
}
