//! Averaging and resizing: linear maps that treat the two axes apart, each output a weighted run of inputs.
//!
//! The runs take 64-bit divisions to find, so small launches put them in tables first.

use gannet_kernels::Dtype;
use gannet_kernels::window::Sampling;

use super::{Span, Windows, cells, size_of};
use crate::ir::{self, Buffer, Type, Value};
use crate::ops::sort::partition_point;
use crate::{Array, Result, Script};

/// A sampling of one axis, and its rows in the tables that both axes share.
struct Axis {
    sampling: Sampling,
    inputs: usize,
    outputs: usize,
    /// For each output its inputs, and then for each input its outputs.
    spans: Array,
    /// For each output the weight of its first input, and that of any other.
    weights: Array,
}

fn load_pair(table: Array, row: Value) -> [Value; 2] {
    let table = Buffer::new(table);
    [0, 1].map(|at| table.load(row * 2 + at))
}

fn store_pair(table: Array, row: Value, pair: [Value; 2]) {
    let table = Buffer::new(table);
    (0..).zip(pair).for_each(|(at, value)| table.store(row * 2 + at, value));
}

impl Axis {
    /// The inputs of output `index`, and their weights.
    fn terms(&self, index: Value) -> (Span, [Value; 2]) {
        let ty = Type::of(self.weights.dtype);
        let long = |len: usize| ir::long(len as i64);
        let at = index.to(Type::I64);
        let from = long(self.inputs);
        let to = long(self.outputs);
        let mean = |span: Span, count: Value| (span, [ir::number(1.0, ty) / count.to(ty); 2]);
        match self.sampling {
            Sampling::Mean { slide, counts_padding } => {
                let [start, end] = cells(slide, index, self.inputs);
                let room = ir::size(self.inputs + 2 * slide.padding) - index * ir::size(slide.stride);
                mean([start, end], if counts_padding { room.min(ir::size(slide.size)) } else { end - start })
            }
            Sampling::Area => {
                let [start, end] = [at * from, (at + 1) * from + to - 1].map(|scaled| (scaled / to).to(Type::U32));
                mean([start, end], end - start)
            }
            Sampling::Nearest => {
                let start = (at * from / to).to(Type::U32);
                ([start, start + 1], [ir::number(1.0, ty); 2])
            }
            Sampling::Linear { align_corners } => {
                let (above, below) = if align_corners {
                    (at * (from - 1), (to - 1).max(1))
                } else {
                    (((at * 2 + 1) * from - to).max(0), to * 2)
                };
                let whole = above / below;
                let start = whole.to(Type::U32);
                let rest = above - whole * below;
                let has_two = rest.ne(0) & start.ne(ir::size(self.inputs - 1));
                let share = has_two.select(rest.to(ty) / below.to(ty), 0);
                ([start, start + 1 + has_two.to(Type::U32)], [-share + 1, share])
            }
            Sampling::Filtered(_) => unreachable!("it has no kernel"),
        }
    }

    /// No fewer than the inputs of any output, or the outputs of any input if `transposed`.
    fn most_terms(&self, transposed: bool) -> usize {
        let Self { inputs, outputs, .. } = *self;
        let most = match (self.sampling, transposed) {
            (Sampling::Mean { slide, .. }, false) => slide.size,
            (Sampling::Mean { slide, .. }, true) => slide.size.div_ceil(slide.stride),
            (Sampling::Area, false) => inputs.div_ceil(outputs) + 1,
            (Sampling::Area | Sampling::Nearest, true) => outputs.div_ceil(inputs) + 1,
            (Sampling::Nearest, false) => 1,
            (Sampling::Linear { .. }, false) => 2,
            (Sampling::Linear { .. }, true) => (2 * outputs).div_ceil((inputs - 1).max(1)) + 1,
            (Sampling::Filtered(_), _) => unreachable!("it has no kernel"),
        };
        most.min(if transposed { outputs } else { inputs })
    }

    fn span(&self, index: Value, transposed: bool) -> Span {
        let row = if transposed { index + ir::size(self.outputs) } else { index };
        load_pair(self.spans, row).map(|bound| bound.to(Type::U32))
    }

    fn weight(&self, output: Value, input: Value) -> Value {
        let [first, other] = load_pair(self.weights, output);
        input.eq(self.span(output, false)[0]).select(first, other)
    }

    fn tabulate(&self, script: &mut Script, transposed: bool) -> Result {
        script.for_each("sampling", self.outputs, |output| {
            let (span, weights) = self.terms(output);
            store_pair(self.spans, output, span);
            store_pair(self.weights, output, weights);
        })?;
        // Spans start and end in rising order, so those that hold an input are a run as well.
        script.for_each("sampling_transposed", if transposed { self.inputs } else { 0 }, |input| {
            let outputs = ir::size(self.outputs);
            let span = [1, 0].map(|bound| partition_point(outputs, |at| self.span(at, false)[bound].le(input)));
            store_pair(self.spans, outputs + input, span);
        })
    }
}

/// Samples `x` to the size of `output`, or applies the transpose of sampling from that size to the size of `x`.
pub fn resample(script: &mut Script, x: Array, output: Array, samplings: [Sampling; 2], transposed: bool) -> Result {
    if samplings.iter().any(|sampling| matches!(sampling, Sampling::Filtered(_))) {
        return Err(crate::Error::NoKernel);
    }
    let [inputs, outputs] = if transposed { [output, x] } else { [x, output] }.map(size_of);
    let rows = [0, 1].map(|axis| outputs[axis] + if transposed { inputs[axis] } else { 0 });
    let spans = script.scratch(Dtype::I32, &[rows[0] + rows[1], 2])?;
    let weights = script.scratch(x.dtype, &[outputs[0] + outputs[1], 2])?;
    let axes = [0, 1].map(|axis| {
        let part =
            |table: Array, rows: [usize; 2]| table.with_layout(table.layout.slice(0, axis * rows[0], rows[axis], 1));
        let (spans, weights) = (part(spans, rows), part(weights, outputs));
        Axis { sampling: samplings[axis], inputs: inputs[axis], outputs: outputs[axis], spans, weights }
    });
    axes.iter().try_for_each(|axis| axis.tabulate(script, transposed))?;
    let most = axes.each_ref().map(|axis| axis.most_terms(transposed));
    Windows { of: output, most, span: &|axis, index| axes[axis].span(index, transposed) }.sum(script, &|pixel, cell| {
        let [outputs, inputs] = if transposed { [cell, pixel.place] } else { [pixel.place, cell] };
        let weight = axes[0].weight(outputs[0], inputs[0]) * axes[1].weight(outputs[1], inputs[1]);
        Buffer::new(x).load(pixel.position(x, cell)) * weight
    })
}
