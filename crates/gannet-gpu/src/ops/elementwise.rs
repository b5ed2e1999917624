//! Kernels that make each element of their outputs from the same element of their inputs, 16 bytes at a time if they can.

use gannet_kernels::Layout;

use super::copy::generate;
use crate::ir::{self, Buffer, RowMajor, Value};
use crate::{ALIGNMENT, Array, Result, Script};

/// With fewer elements, a thread for each is needed to fill a card.
const LEAST_FOR_RUNS: usize = 1 << 16;

/// How the elements of a thread lie in an array.
#[derive(Clone, Copy, PartialEq)]
enum Run {
    /// Side by side, and aligned.
    Packed,
    /// They are one and the same.
    Repeated,
    Scattered,
}

impl Run {
    fn of(script: &Script, array: &Array, len: usize) -> Self {
        let [merged] = Layout::merge_axes([&array.layout]);
        let (&stride, outer) = merged.strides().split_last().expect("an axis remains");
        let stays_in_a_row = outer.is_empty() || merged.shape()[outer.len()].is_multiple_of(len);
        let is_aligned = script.starts_aligned(array, len) && outer.iter().all(|stride| stride % len as isize == 0);
        match stride {
            0 if stays_in_a_row => Self::Repeated,
            1 if stays_in_a_row && is_aligned && len * array.dtype.size_of() <= ALIGNMENT => Self::Packed,
            _ => Self::Scattered,
        }
    }
}

/// Writes the `len` elements of `outputs`. They correspond to those of `inputs` in row-major order, and an output may be
/// the very same array as an input. `formula` gives a function from the inputs' bits to the outputs'.
pub fn elementwise<F: Fn(&[Value]) -> Vec<Value>>(
    script: &mut Script,
    name: &'static str,
    len: usize,
    [inputs, outputs]: [&[Array]; 2],
    formula: impl Fn() -> F,
) -> Result {
    let one = |flat: Value| {
        let load = |&input: &Array| {
            let buffer = Buffer::new(input);
            buffer.load_bits(buffer.nth(flat))
        };
        formula()(&inputs.iter().map(load).collect::<Vec<_>>())
    };
    let Some(run) = run_length(script, len, inputs, outputs) else { return generate(script, name, len, outputs, one) };
    let runs: Vec<_> = inputs.iter().map(|input| Run::of(script, input, run)).collect();
    script.for_each(name, len / run, |index| {
        let first = index * run as u32;
        let formula = formula();
        let loaded: Vec<_> = inputs.iter().zip(runs).map(|(&input, kind)| load(input, kind, first, run)).collect();
        let element = |at: usize| formula(&loaded.iter().map(|bits| bits[at]).collect::<Vec<_>>());
        let results: Vec<_> = (0..run).map(element).collect();
        for (port, &output) in outputs.iter().enumerate() {
            let buffer = Buffer::new(output);
            buffer.store_run(buffer.nth(first), &results.iter().map(|bits| bits[port]).collect::<Vec<_>>());
        }
    })?;
    script.for_each(name, len % run, |index| {
        let flat = ir::size(len / run * run) + index;
        for (&output, bits) in outputs.iter().zip(one(flat)) {
            let buffer = Buffer::new(output);
            buffer.store_bits(buffer.nth(flat), bits);
        }
    })
}

/// The elements for each thread, if it can store them at once.
fn run_length(script: &Script, len: usize, inputs: &[Array], outputs: &[Array]) -> Option<usize> {
    if !script.capabilities().wide_accesses || len < LEAST_FOR_RUNS {
        return None;
    }
    let mut varying = inputs.iter().filter(|input| !input.layout.repeats_one_element()).chain(outputs);
    // As many half floats, or else as many `f32`s, as fill the widest access.
    let run = if varying.all(|array| array.dtype.size_of() <= 2) { ALIGNMENT / 2 } else { ALIGNMENT / 4 };
    if outputs.iter().all(|output| Run::of(script, output, run) == Run::Packed) { Some(run) } else { None }
}

fn load(input: Array, kind: Run, first: Value, len: usize) -> Vec<Value> {
    let buffer = Buffer::new(input);
    let order = RowMajor::new(&input.layout);
    match kind {
        Run::Packed => buffer.load_run(order.nth(first), len),
        Run::Repeated => vec![buffer.load_bits(order.nth(first)); len],
        Run::Scattered => (0..len as u32).map(|at| buffer.load_bits(order.nth(first + at))).collect(),
    }
}
